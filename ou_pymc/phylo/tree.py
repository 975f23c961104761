"""A rooted tree as a few parallel arrays."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.display import Part, Result, format_list, format_number
from ou_pymc.errors import InputError
from ou_pymc.files import PathLike
from ou_pymc.phylo import newick, nexus, write
from ou_pymc.phylo.dating import is_dated
from ou_pymc.phylo.names import find_duplicates, find_name_indices
from ou_pymc.phylo.text import quote_name

type Annotations = Mapping[str, Sequence[Any] | np.ndarray]

# A negative length within this fraction of the tree height is rounding error from subtracting node ages.
NEGATIVE_LENGTH_TOLERANCE = 1e-6


@kernel
def _sum_from_root(parent: np.ndarray, length: np.ndarray) -> np.ndarray:
    total = np.zeros(len(parent))
    for node in range(1, len(parent)):
        total[node] = total[parent[node]] + length[node]
    return total


@kernel
def _compute_clade_maximum(parent: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Overwrite each node's entry in `values` with the maximum over its clade."""
    for node in range(len(parent) - 1, 0, -1):
        values[parent[node]] = max(values[parent[node]], values[node])
    return values


@dataclass(frozen=True, eq=False, repr=False)
class Tree(Result):
    """A rooted tree with nodes numbered in preorder, so that a clade is a contiguous range of nodes and of tips.

    `parent` is -1 and `length` 0 at the root, node 0. `tips` names the tips in the same order.
    `inner_labels` has the label of every node, "" for the tips, or is empty if no internal node has one.
    """

    parent: np.ndarray
    length: np.ndarray
    tips: tuple[str, ...]
    name: str | None = None
    inner_labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "parent", np.ascontiguousarray(self.parent, np.int64))
        object.__setattr__(self, "length", np.ascontiguousarray(self.length, np.float64))
        object.__setattr__(self, "tips", tuple(self.tips))
        object.__setattr__(self, "inner_labels", tuple(self.inner_labels) if any(self.inner_labels) else ())

    @classmethod
    def from_newick(cls, text: str, *, rooted: bool = False) -> Tree:
        """Parse a single tree from a string. Its root is accepted unless it is flagged `[&U]` and is not dated.

        Parameters
        ----------
        text
            Newick or NEXUS.
        rooted
            Accept the root regardless of the `[&U]` flag.

        Returns
        -------
        Tree
        """
        trees = nexus.parse_trees(text)
        if len(trees) > 1:
            raise InputError(f"The text holds {len(trees)} trees. Give one at a time.")
        return cls.from_parsed(trees[0], rooted or trees[0].rooted is None)

    @classmethod
    def from_parsed(cls, parsed: newick.ParsedTree, rooted: bool = False) -> Tree:
        """Build from `parsed`, validating tip names, branch lengths and, unless `rooted`, that the tree is rooted."""
        parent, inner_labels, tips = np.array(parsed.parent), list(parsed.label), []
        for node in _find_tip_nodes(parent).tolist():
            tips.append(inner_labels[node])
            inner_labels[node] = ""
        if not all(tip.strip() for tip in tips):
            raise InputError("a tip has no name. Name every tip, and look for a doubled comma.")
        if duplicates := find_duplicates(tips):
            raise InputError(f"more than one tip is called {format_list(duplicates)}. Give each tip its own name.")
        lengths = [0.0, *parsed.length[1:]]
        length = np.array(lengths, dtype=float)
        if (length < 0).any():
            length[(length < 0) & (length > -NEGATIVE_LENGTH_TOLERANCE * _sum_from_root(parent, length).max())] = 0.0
        tree = cls(parent, length, tuple(tips), parsed.name, tuple(inner_labels))
        if lengths.count(None) == len(lengths) - 1:
            raise InputError("the tree has no branch lengths. Give a tree with lengths in units of time.")
        for is_invalid, defect, remedy in [
            (np.array([length is None for length in lengths]), "no length", "Give every branch a length."),
            (~np.isfinite(tree.length), "a length that is not finite", "Correct it in the tree."),
            (tree.length < 0, "a negative length", "Set it to 0, or summarise with common-ancestor heights."),
        ]:
            if len(nodes := np.flatnonzero(is_invalid)):
                count_suffix = f" (as do {len(nodes) - 1} more)" if len(nodes) > 1 else ""
                raise InputError(f"the branch to {tree.branch_name(nodes[0])} has {defect}{count_suffix}. {remedy}")
        if not 0 < sum(tree.length.tolist()) < math.inf:
            raise InputError("the branch lengths are all zero or overflow. Give lengths in units of time.")
        is_flagged_unrooted = parsed.rooted is False
        if not (rooted or parsed.rooted) and (tree.looks_unrooted or (is_flagged_unrooted and not tree.is_dated)):
            reason = "it is marked so" if is_flagged_unrooted else "it begins with a polytomy"
            raise InputError(
                f"the tree seems to be unrooted: {reason}, and its tips are not level. These models run in time "
                "from a root, so root and date it, or take the root as written with rooted=True."
            )
        return tree

    @property
    def num_nodes(self) -> int:
        """The number of nodes, including the tips and the root."""
        return len(self.parent)

    @property
    def num_tips(self) -> int:
        return len(self.tips)

    @cached_property
    def tip_nodes(self) -> np.ndarray:
        """The node of each tip."""
        return _find_tip_nodes(self.parent)

    @cached_property
    def depth(self) -> np.ndarray:
        """The time from the root to each node."""
        return _sum_from_root(self.parent, self.length)

    @cached_property
    def height(self) -> float:
        """The time from the root to the latest tip."""
        return float(self.depth.max())

    @cached_property
    def is_dated(self) -> bool:
        """Whether the extant tips have equal depth, as they do when branch lengths are times."""
        return is_dated(self.parent, self.depth, self.tip_nodes, self.tip_range)

    @property
    def looks_unrooted(self) -> bool:
        """Whether the tree is undated and has a basal polytomy, the conventional encoding of an unrooted tree."""
        child_counts = self.num_children
        return child_counts[np.argmax(child_counts > 1)] > 2 and not self.is_dated

    @cached_property
    def num_children(self) -> np.ndarray:
        return np.bincount(self.parent[1:], minlength=self.num_nodes)

    @cached_property
    def named_ancestors(self) -> dict[str, int]:
        """The node of each possible sampled ancestor, by label: a unique label on a node with one child."""
        nodes = np.flatnonzero(self.num_children == 1).tolist() if self.inner_labels else []
        excluded_labels = {"", *find_duplicates([*self.inner_labels, *self.tips])} if nodes else set()
        return {self.inner_labels[node]: node for node in nodes if self.inner_labels[node] not in excluded_labels}

    def with_ancestors(self, names: Iterable[str]) -> tuple[Tree, np.ndarray]:
        """Return the tree with `names` from `named_ancestors` as zero-length tips, and each node's original index."""
        fossils = {self.named_ancestors[name]: name for name in names}
        if not fossils:
            return self, np.arange(self.num_nodes)
        copy_counts = 1 + np.isin(np.arange(self.num_nodes), list(fossils))
        original_nodes, new_nodes = (
            np.repeat(np.arange(self.num_nodes), copy_counts),
            np.cumsum(copy_counts) - copy_counts,
        )
        is_added = np.diff(original_nodes, prepend=-1) == 0  # each follows its node, as the first child
        parent = np.append(-1, new_nodes[np.where(is_added, original_nodes, self.parent[original_nodes])[1:]])
        tips = dict(zip(self.tip_nodes.tolist(), self.tips, strict=True)) | fossils
        labels = tuple("" if node in fossils else self.inner_labels[node] for node in original_nodes.tolist())
        length = np.where(is_added, 0.0, self.length[original_nodes])
        return Tree(parent, length, tuple(tips[node] for node in sorted(tips)), self.name, labels), original_nodes

    @cached_property
    def shortest_tip(self) -> float:
        """The length of the shortest branch that ends in a tip."""
        return float(self.length[self.tip_nodes].min())

    @cached_property
    def clade_end(self) -> np.ndarray:
        """The clade of a node is the nodes `node:clade_end[node]`."""
        return _compute_clade_maximum(self.parent, np.arange(1, self.num_nodes + 1))

    @cached_property
    def tip_range(self) -> np.ndarray:
        """The start and stop of the slice of `tips` below each node."""
        return np.searchsorted(self.tip_nodes, np.column_stack([np.arange(self.num_nodes), self.clade_end]))

    @cached_property
    def clade_size(self) -> np.ndarray:
        """The number of tips below each node."""
        return np.diff(self.tip_range)[:, 0]

    @cached_property
    def tip_rank(self) -> np.ndarray:
        """The index of each tip in the sorted tip names."""
        return np.argsort(sorted(range(self.num_tips), key=self.tips.__getitem__))

    @cached_property
    def canonical_order(self) -> np.ndarray:
        """The nodes, parents before children, in an order that is invariant to the order of children."""
        return self.order_by(self.tip_rank)

    def order_by(self, rank: np.ndarray) -> np.ndarray:
        """Return the nodes sorted by the minimum `rank` among their tips, parents first."""
        negated_rank = np.full(self.num_nodes, -self.num_tips)
        negated_rank[self.tip_nodes] = -rank
        return np.argsort(-_compute_clade_maximum(self.parent, negated_rank), kind="stable")

    def same_as(self, other: Tree) -> bool:
        """Return whether `other` is equal up to the order of children and a relative length tolerance of 1e-6."""
        if self.num_nodes != other.num_nodes or set(self.tips) != set(other.tips):
            return False
        self_order, other_order = self.canonical_order, other.canonical_order
        node_map = np.empty_like(self_order)
        node_map[self_order] = other_order
        if not np.array_equal(node_map[self.parent[1:]], other.parent[node_map[1:]]):
            return False
        return np.allclose(self.length[self_order], other.length[other_order], rtol=1e-6, atol=0)

    def clade(self, node: int) -> tuple[str, ...]:
        """Return the names of the tips below `node`."""
        return self.tips[slice(*self.tip_range[node])]

    def branch_name(self, node: int) -> str:
        """Describe `node` by its species, or as the ancestor of the first and last tips of its clade."""
        tips = self.clade(node)
        return tips[0] if len(tips) == 1 else f"the ancestor of {tips[0]} and {tips[-1]}"

    def mrca(self, names: Iterable[str]) -> int:
        """Return the most recent common ancestor of the tips `names`."""
        nodes = self.tip_nodes[find_name_indices(names, self.tips, "species in the tree")]
        if not len(nodes):
            raise InputError("A clade needs at least one species. Name the species that span it.")
        return int(np.flatnonzero(self.clade_end[: nodes.min() + 1] > nodes.max())[-1])

    def subtree(self, names: Iterable[str]) -> Tree:
        """Return the tree restricted to the tips `names`, rooted at their most recent common ancestor."""
        return self.prune(names)[0]

    def prune(self, names: Iterable[str]) -> tuple[Tree, np.ndarray]:
        """Return the subtree of `names`, and for each original branch the new branch that contains it, or -1."""
        tip_indices = np.unique(find_name_indices(names, self.tips, "species in the tree"))
        if len(tip_indices) < 2:
            raise InputError("A subtree needs at least two species. Name more.")
        tip_counts = np.diff(np.searchsorted(tip_indices, self.tip_range))[:, 0]
        is_used = tip_counts > 0
        child_counts = np.bincount(self.parent[1:][is_used[1:]], minlength=self.num_nodes)
        keep_mask = is_used & (child_counts != 1)
        # In preorder, one-child nodes directly precede the retained node whose branch they merge into.
        branch = np.where(is_used, np.cumsum(keep_mask) - keep_mask, -1)
        branch[: np.argmax(keep_mask)] = -1
        is_used = branch >= 0
        _, first_indices = np.unique(branch[is_used], return_index=True)
        parent = branch[self.parent[is_used][first_indices]]
        length = np.bincount(branch[is_used], self.length[is_used])
        parent[0], length[0] = -1, 0.0
        labels = tuple(compress(self.inner_labels, keep_mask.tolist()))
        return Tree(parent, length, tuple(self.tips[tip] for tip in tip_indices), self.name, labels), branch

    def node_labels(self, tips: Iterable[str] | None = None) -> list[str]:
        """Return one label per node: "" for internal nodes, and for tips the quoted name or the entry in `tips`."""
        labels = dict(zip(self.tip_nodes.tolist(), map(quote_name, self.tips) if tips is None else tips, strict=True))
        return [labels.get(node, "") for node in range(self.num_nodes)]

    def to_newick(self, annotations: Annotations | None = None) -> str:
        """Serialize to Newick at full precision. `annotations` has one value per node, written as `[&key=value]`."""
        return self._format_root_flag() + self._format_newick(self.node_labels(), annotations)

    def _format_root_flag(self) -> str:
        return "[&R]" if self.looks_unrooted else ""

    def _format_newick(self, node_texts: list[str], annotations: Annotations | None) -> str:
        columns = {key: np.asarray(values, dtype=object) for key, values in (annotations or {}).items()}
        if invalid_keys := [key for key, values in columns.items() if len(values) != self.num_nodes]:
            raise InputError(f"Give {format_list(invalid_keys)} one value for each of the {self.num_nodes} nodes.")
        for node, length in enumerate(self.length.tolist()):
            node_texts[node] += newick.format_annotation({key: values[node] for key, values in columns.items()})
            node_texts[node] += f":{length!r}" if node else ""
        return newick.format_newick(self.parent.tolist(), node_texts)

    def write(self, path: PathLike, annotations: Annotations | None = None) -> None:
        """Save the tree and its inner labels, for FigTree, ape and others.

        Parameters
        ----------
        path
            The file, which is NEXUS if the suffix is `.nex` or `.nexus`, and otherwise Newick.
        annotations
            For each key a value for each node, written as `[&key=value]`.
        """
        is_nexus, inner_labels = write.is_nexus_path(path), list(filter(None, self.inner_labels))
        spelling = write.sanitize_newick_names(inner_labels if is_nexus else [*self.tips, *inner_labels])
        tips = map(str, range(1, self.num_tips + 1)) if is_nexus else map(spelling.__getitem__, self.tips)
        node_texts = self.node_labels(tips)
        for node, label in enumerate(self.inner_labels):
            node_texts[node] += label and spelling[label]
        text = newick.format_spelling_comment(spelling) + self._format_newick(node_texts, annotations)
        if is_nexus:
            write.save_text(path, write.format_nexus(text, self.tips, self.name))
        else:
            write.save_text(path, self._format_root_flag() + text)

    def describe(self) -> str:
        """Describe the tip count, height and shape in one sentence."""
        min_tip_depth = self.depth[self.tip_nodes].min()
        is_ultrametric = min_tip_depth > self.height * (1 - 1e-4)
        shape = "ultrametric" if is_ultrametric else f"with tips from depth {format_number(min_tip_depth)}"
        polytomy_count = int((self.num_children > 2).sum())
        polytomy_note = f"; polytomies: {polytomy_count:,}" if polytomy_count else ""
        return f"{self.num_tips:,} tips, height {format_number(self.height)}, {shape}{polytomy_note}."

    def parts(self) -> list[Part]:
        return [f"Tree {self.name or ''}".strip(), self.describe(), f"Tips: {format_list(self.tips)}."]


def _find_tip_nodes(parent: np.ndarray) -> np.ndarray:
    """Return the tip nodes. In preorder, an internal node is directly followed by its first child."""
    return np.flatnonzero(np.append(parent[1:], -1) != np.arange(len(parent)))
