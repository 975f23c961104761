"""Conversion of named trees and paintings to the arrays that the kernels read."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.kernels.binary_tree import CHILD, Forest, build_binary_tree, build_euler_tour, stack_binary_trees
from ou_pymc.kernels.relaxed.branches import CHILD_COUNT, FIRST_CHILD, PARENT_BRANCH, Branches
from ou_pymc.kernels.scalar.process import ROOTS
from ou_pymc.phylo import Painting, Tree

type History = Tree | Painting


def get_tree(history: History) -> Tree:
    return history.tree if isinstance(history, Painting) else history


def get_root_code(root: str) -> int:
    """Return the kernels' integer code for the root convention `root`."""
    if root not in ROOTS:
        raise InputError(f"There is no root convention {root!r}. Use one of {format_list(ROOTS)}.")
    return ROOTS.index(root)


def collect_regimes(paintings: Iterable[Painting]) -> list[str]:
    """Return the sorted regimes that occur in any of `paintings`."""
    return sorted({name for painting in paintings for name in painting.regimes})


def encode_regimes(names: Iterable[str], regimes: Sequence[str]) -> np.ndarray:
    """Return each name's index in `regimes`, or 0 if it is absent (such as an ancestral regime under NP)."""
    indices = {name: index for index, name in enumerate(regimes)}
    return np.array([indices.get(name, 0) for name in names])


def paint_single_regime(tree: Tree, regime: str = "all") -> Painting:
    """Return a painting that assigns `regime` to every branch of `tree`."""
    return Painting(tree, (regime,), np.arange(tree.num_nodes + 1), np.zeros(tree.num_nodes, np.int64), tree.length)


def paint_by_segment(painting: Painting) -> Painting:
    """Give each segment of `painting` a distinct regime, so that the kernels can take per-segment parameters."""
    segments = np.arange(painting.segment_regime.size)
    return replace(painting, regimes=tuple(map(str, segments.tolist())), segment_regime=segments)


def reorder_to_tree_tips(tree: Tree, tips: tuple[str, ...], values: np.ndarray) -> np.ndarray:
    """Reorder `values` from the order of `tips` to that of `tree.tips`."""
    return values if tree.tips is tips or tree.tips == tips else values[np.argsort(tips)][tree.tip_rank]


def get_species_columns(tree: Tree, tips: tuple[str, ...], observed: np.ndarray) -> np.ndarray:
    """For each tip of `tree`, return its index among the `observed` (a mask or indices) of `tips`, or -1."""
    columns, observed_indices = np.full(len(tips), -1), np.flatnonzero(observed) if observed.dtype == bool else observed
    columns[observed_indices] = np.arange(observed_indices.size)
    return reorder_to_tree_tips(tree, tips, columns)


def build_forest(
    histories: Sequence[History],
    regimes: Sequence[str],
    tips: tuple[str, ...],
    observed: np.ndarray,
    *,
    prune: bool = True,
    file_order: bool = False,
) -> tuple[Forest, list[np.ndarray]]:
    """Return the forest for the `observed` subset of `tips`, and each binary tree's map to original nodes.

    Unless `file_order` is set, children are sorted by tip name, so the result does not depend on their input order.
    """
    binary_trees = []
    for history in histories:
        tree = get_tree(history)
        if isinstance(history, Painting):
            codes = encode_regimes(history.regimes, regimes)
            segments = history.offsets, codes[history.segment_regime], history.segment_length
        else:
            segments = np.arange(tree.num_nodes + 1), np.zeros(tree.num_nodes, np.int64), tree.length
        order = np.arange(tree.num_tips) if file_order else tree.tip_rank
        binary_trees.append(
            build_binary_tree(
                tree.parent, *segments, tree.tip_nodes, order, get_species_columns(tree, tips, observed), prune
            )
        )
    return stack_binary_trees(binary_trees), [source for _, _, source in binary_trees]


def get_binary_tree_nodes(source: np.ndarray) -> np.ndarray:
    """Invert `source` for an unpruned binary tree: return the binary tree node of each original node."""
    mapped_nodes = np.flatnonzero(source >= 0)
    return mapped_nodes[np.argsort(source[mapped_nodes])]


def build_branches(tree: Tree, forest: Forest, source: np.ndarray) -> Branches:
    """Map the branches of `tree`, in the order of its nodes 1, 2, ..., onto its unpruned binary tree."""
    binary_nodes, node_count = get_binary_tree_nodes(source), source.size
    adjacency = np.zeros((3, node_count), np.int64)
    adjacency[PARENT_BRANCH, binary_nodes[1:]] = binary_nodes[tree.parent[1:]]
    nodes = np.sort(binary_nodes[1:])
    adjacency[CHILD_COUNT] = np.bincount(adjacency[PARENT_BRANCH, nodes], minlength=node_count)
    adjacency[FIRST_CHILD] = np.cumsum(adjacency[CHILD_COUNT]) - adjacency[CHILD_COUNT]
    children = nodes[np.argsort(adjacency[PARENT_BRANCH, nodes], kind="stable")]
    return Branches(binary_nodes[1:], source > 0, adjacency, children, build_euler_tour(forest.links[0, CHILD]))
