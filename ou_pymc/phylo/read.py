"""Trees and paintings from files and from DendroPy."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ou_pymc.display import format_list
from ou_pymc.errors import InputError, prefix_errors
from ou_pymc.files import PathLike
from ou_pymc.phylo.labels import paint_from_labels
from ou_pymc.phylo.names import find_duplicates, normalize_name, select_by_title
from ou_pymc.phylo.newick import ParsedTree, get_annotation
from ou_pymc.phylo.nexus import parse_trees
from ou_pymc.phylo.painting import LENGTH_TOLERANCE, Painting
from ou_pymc.phylo.r_data import is_r_data, read_r_trees
from ou_pymc.phylo.source import read_text, resolve_file_path
from ou_pymc.phylo.text import NUMBER
from ou_pymc.phylo.tree import Tree
from ou_pymc.phylo.xml_trees import from_dendropy, is_xml, parse_xml


def read_trees(path: PathLike, *, rooted: bool = False) -> list[Tree]:
    """Read every tree in a file.

    Parameters
    ----------
    path
        Newick, NEXUS, SIMMAP, NeXML, PhyloXML or a RevBayes tree trace, perhaps compressed; or R's .rds or .RData.
    rooted
        Accept the root in the file even if the tree appears to be unrooted.

    Returns
    -------
    list of Tree
    """
    return _read_all(path, partial(Tree.from_parsed, rooted=rooted))


def read_tree(path: PathLike, clade: str | None = None, *, rooted: bool = False) -> Tree:
    """Read a single tree from a file.

    Parameters
    ----------
    path, rooted
        As in `read_trees`.
    clade
        The name of the tree in a file with multiple trees, or its 1-based number.

    Returns
    -------
    Tree
    """
    remedy = "Pick one by name or number with clade=NAME, or in Python read the sample with read_trees."
    return _require_single(_read_all(path, partial(Tree.from_parsed, rooted=rooted), clade), path, remedy)


def read_paintings(path: PathLike, *, root_first: bool = False) -> list[Painting]:
    """Read every painting in a file.

    Parameters
    ----------
    path
        Trees in SIMMAP, with `[&regime=NAME]` on every node, or with a label on every internal node. Labels
        do not cover the tips, whose regimes come from the table when the painting is fitted. An .rds or .RData file
        may contain phytools' stochastic character maps.
    root_first
        SIMMAP segments run from the root end of a branch, and not from its tip end as phytools has them.

    Returns
    -------
    list of Painting
    """
    return _read_all(path, lambda parsed: _build_painting(parsed, Path(path).name, root_first))


def read_painting(path: PathLike, *, root_first: bool = False) -> Painting:
    """Read a single painting from a file.

    Parameters
    ----------
    path, root_first
        As in `read_paintings`.

    Returns
    -------
    Painting
    """
    return _require_single(read_paintings(path, root_first=root_first), path, "Read a sample with read_paintings.")


def as_tree(tree: Any, rooted: bool = False) -> Tree:
    """Convert a path, a `Tree` or a DendroPy tree to a `Tree`."""
    if isinstance(tree, Tree):
        return tree
    if not hasattr(tree, "preorder_node_iter"):
        return read_tree(tree, rooted=rooted)
    with prefix_errors("The DendroPy tree"):
        return Tree.from_parsed(from_dendropy(tree), rooted)


def _parse_file(path: Path, tree_name: str | None) -> list[ParsedTree]:
    if is_r_data(path):
        trees = read_r_trees(path)
    elif not is_xml(text := read_text(path)):
        return parse_trees(text, tree_name)
    elif not (trees := parse_xml(text)):
        raise InputError("no tree was found in the XML. Give the file that holds the tree.")
    if tree_name is None or len(trees) == 1:
        return trees
    index, name = select_by_title(tree_name, [tree.name for tree in trees], "tree")
    return [replace(trees[index], name=name)]


def _read_all[T](path: PathLike, build: Callable[[ParsedTree], T], tree_name: str | None = None) -> list[T]:
    resolved_path = resolve_file_path(path)
    with prefix_errors(path):
        trees = _parse_file(resolved_path, tree_name)
    results = []
    for number, parsed in enumerate(trees, 1):
        with prefix_errors(f"{path}, tree {number}" if len(trees) > 1 else path):
            results.append(build(parsed))
    return results


def _require_single[T](items: list[T], path: PathLike, remedy: str) -> T:
    if len(items) > 1:
        raise InputError(f"{path} holds {len(items)} trees where one is expected. {remedy}")
    return items[0]


def _build_painting(parsed: ParsedTree, source: str, root_first: bool) -> Painting:
    tree = Tree.from_parsed(parsed, rooted=True)  # a regime history implies a root
    annotated_regimes = [get_annotation(parsed.comments.get(node, ()), "regime") for node in range(tree.num_nodes)]
    for node, comments in parsed.comments.items():
        if node and (history := get_annotation(comments, "map")):
            parsed.segments[node] = _parse_map_annotation(history, tree, node)
    if parsed.segments:
        painting = _build_simmap_painting(parsed, tree, annotated_regimes[0], source, root_first)
    elif any(annotated_regimes):
        _require_all_nodes(annotated_regimes, tree, "[&regime=NAME] comment")
        painting = Painting.from_nodes(tree, annotated_regimes, source)
    elif tree.inner_labels:
        painting = paint_from_labels(tree, f"the node labels of {source}")
    else:
        raise InputError(
            "the tree has no regimes. Give SIMMAP, [&regime=NAME] comments or node labels, or reconstruct "
            "them from a column of tip states with data.paint(column)."
        )
    if collisions := find_duplicates(map(normalize_name, painting.regimes)):
        spellings = [repr(regime) for regime in painting.regimes if normalize_name(regime) in collisions]
        raise InputError(f"the regimes {format_list(spellings)} differ only in case or blanks. Spell them alike.")
    return painting


def _parse_map_annotation(history: str, tree: Tree, node: int) -> list[tuple[str, float]]:
    """Parse SIMMAP 1.5's `{a,0.2,b}`, in which the last segment has the remaining branch length."""
    tokens = [token.strip() for token in history.strip("{}").split(",")]
    lengths = [float(token) if NUMBER.fullmatch(token) else np.nan for token in tokens[1::2]]
    remaining_length = tree.length[node] - sum(lengths)
    if not (
        len(tokens) % 2
        and all(tokens)
        and remaining_length > -LENGTH_TOLERANCE * tree.height
        and min([0, *lengths]) == 0
    ):
        raise InputError(
            f"the map {history[:60]} does not fit the branch to {tree.branch_name(node)}. "
            "Export the painting again with phytools' write.simmap."
        )
    return list(zip(tokens[::2], [*lengths, max(remaining_length, 0.0)], strict=True))


def _require_all_nodes(regimes: list, tree: Tree, description: str) -> None:
    if missing_nodes := [node for node, regime in enumerate(regimes) if not regime]:
        raise InputError(f"{tree.branch_name(missing_nodes[0])} has no {description}. Give every node one.")


def _build_simmap_painting(
    parsed: ParsedTree, tree: Tree, root_regime: str | None, source: str, root_first: bool
) -> Painting:
    step = 1 if root_first else -1
    branches = [parsed.segments.get(node, [])[::step] for node in range(tree.num_nodes)]
    _require_all_nodes([True, *branches[1:]], tree, "SIMMAP history")
    if not _is_continuous(parsed.parent, branches, 0) and _is_continuous(parsed.parent, branches, -1):
        raise InputError(
            "the histories of neighbouring branches join up only if their segments are read in the other "
            f"direction. Read the file {'without' if root_first else 'with'} root_first=True."
        )
    start_regimes = sorted({branches[node][0][0] for node in np.flatnonzero(tree.parent == 0)})
    if root_regime is None and len(start_regimes) > 1 and not branches[0]:
        raise InputError(
            f"the root's branches begin in different regimes ({format_list(start_regimes)}). Name the root's own "
            "by putting [&regime=NAME] before the final semicolon."
        )
    branches[0] = [(root_regime or (start_regimes[0] if len(start_regimes) == 1 else branches[0][-1][0]), 0.0)]
    regime, length = zip(*(segment for branch in branches for segment in branch), strict=True)
    node = np.repeat(np.arange(tree.num_nodes), [len(branch) for branch in branches])
    return Painting.from_segments(tree, node, regime, np.array(length), source=source)


def _is_continuous(parent: list[int], branches: list[list[tuple[str, float]]], root_end_index: int) -> bool:
    """Return whether all branches at each node agree on its regime. `root_end_index` is 0 or -1."""
    regime = {node: branches[node][-1 - root_end_index][0] for node in range(1, len(parent))}
    starts = ((parent[node], branches[node][root_end_index][0]) for node in range(1, len(parent)))
    return all(regime.setdefault(node, start) == start for node, start in starts)
