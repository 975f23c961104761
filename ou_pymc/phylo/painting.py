"""A history of selective regimes on a tree."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.display import Part, Result, format_count, format_list, format_number
from ou_pymc.errors import InputError
from ou_pymc.files import PathLike
from ou_pymc.phylo import newick, write
from ou_pymc.phylo.names import find_duplicates, find_name_indices, match_names, normalize_name, to_name
from ou_pymc.phylo.tree import Tree

# Tolerance on branch lengths, as a fraction of the tree height, to allow for rounding in files.
LENGTH_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False, repr=False)
class Painting(Result):
    """The regime at every point of a tree.

    The branch above a node has the segments `offsets[node]:offsets[node + 1]`, from its root end to its tip end;
    `segment_regime` indexes `regimes`. The root has one segment, of length zero. `chosen_from_data` is True if the
    painting was selected using the trait values.

    `unstated` is set for a painting read from internal node labels: the fraction of each branch, at its tip end, that
    defaults to the parent's regime until a table supplies the tip's. `renamed` holds each regime's (original, current)
    names after `relabel`. `contradiction` describes where the tip regimes disagree with the table.
    """

    tree: Tree
    regimes: tuple[str, ...]
    offsets: np.ndarray
    segment_regime: np.ndarray
    segment_length: np.ndarray
    source: str = ""
    chosen_from_data: bool = False
    uncertainty: str = ""
    unstated: np.ndarray | None = None
    renamed: tuple[tuple[str, str], ...] = ()
    contradiction: str = ""

    @classmethod
    def from_segments(
        cls,
        tree: Tree,
        node: np.ndarray,
        regime: Sequence[object] | np.ndarray,
        length: np.ndarray,
        **metadata: Any,
    ) -> Painting:
        """Build from each segment's `node`, `regime` name and `length`, in order. Adjacent equal regimes merge."""
        codes, labels = pd.factorize(np.asarray(regime, dtype=object))
        if (codes < 0).any():
            raise InputError(f"The branch to {tree.branch_name(node[codes < 0][0])} needs a regime.")
        names = np.array([to_name(label) for label in labels])
        # Keep a zero-length segment only at the end of a branch, where it defines the node's regime.
        keep_mask = (length > 0) | (np.diff(node, append=-1) != 0)
        node, codes, length = node[keep_mask], codes[keep_mask], length[keep_mask]
        regimes, codes = np.unique(names[codes], return_inverse=True)
        starts = np.flatnonzero(np.diff(node, prepend=-1) | np.diff(codes, prepend=-1))
        offsets = np.searchsorted(node[starts], np.arange(tree.num_nodes + 1))
        lengths = np.add.reduceat(length, starts)
        return cls(tree, tuple(regimes.tolist()), offsets, codes[starts], lengths, **metadata)

    @classmethod
    def from_nodes(
        cls,
        tree: Tree,
        regimes: Sequence[object] | np.ndarray,
        source: str = "",
        chosen_from_data: bool = False,
    ) -> Painting:
        """Build from one regime per node, which also applies to the branch above that node."""
        if len(regimes) != tree.num_nodes:
            raise InputError(f"Give one regime for each of the {tree.num_nodes} nodes, not {len(regimes)}.")
        nodes = np.arange(tree.num_nodes)
        return cls.from_segments(tree, nodes, regimes, tree.length, source=source, chosen_from_data=chosen_from_data)

    @classmethod
    def from_changes(
        cls, tree: Tree, node: np.ndarray, share: np.ndarray, regime: np.ndarray, source: str, chosen_from_data: bool
    ) -> Painting:
        """Build from a sorted list of regime changes, whose first entry is the root.

        For each change, `node` is the node below it, `share` its position as a fraction of the branch from the root
        end, and `regime` the new regime.
        """
        end_regimes = np.empty(tree.num_nodes, dtype=object)
        for change_node, name in zip(node.tolist(), regime, strict=True):
            end_regimes[change_node : tree.clade_end[change_node]] = name
        nodes = np.r_[np.arange(tree.num_nodes), node[1:]]
        order = np.argsort(nodes, kind="stable")
        nodes, starts = nodes[order], np.r_[np.zeros(tree.num_nodes), share[1:]][order]
        stops = np.where(np.diff(nodes, append=-1) == 0, np.roll(starts, -1), 1)
        regimes = np.r_[end_regimes[np.maximum(tree.parent, 0)], regime[1:]][order]
        lengths = (stops - starts) * tree.length[nodes]
        return cls.from_segments(tree, nodes, regimes, lengths, source=source, chosen_from_data=chosen_from_data)

    @classmethod
    def from_clades(cls, tree: Tree, clades: Mapping[str, Any], base: str = "other", stem: bool = True) -> Painting:
        """Paint the smallest clade that contains each list of species; a regime may have multiple lists.

        With `stem` the regime starts at the root end of the clade's stem branch, otherwise at its crown node. A nested
        clade keeps its regime.
        """
        regime_by_node: dict[int, str] = {}
        for regime, groups in clades.items():
            groups = [groups] if isinstance(groups, str) else list(groups)
            for group in [groups] if all(isinstance(name, str) for name in groups) else groups:
                node = tree.mrca(group)
                if regime_by_node.setdefault(node, regime) != regime:
                    raise InputError(f"{regime_by_node[node]} and {regime} name the same clade. Keep one of them.")
                if not stem and tree.clade_end[node] == node + 1:
                    raise InputError(f"{tree.branch_name(node)} alone has no crown. Use stem=True.")
        regimes = np.full(tree.num_nodes, base, dtype=object)
        for node in sorted(regime_by_node):
            regimes[node + (not stem) : tree.clade_end[node]] = regime_by_node[node]
        return cls.from_nodes(tree, regimes, f"named clades, from their {'stems' if stem else 'crowns'}")

    @property
    def root(self) -> str:
        """The regime at the root."""
        return self.regimes[self.segment_regime[0]]

    def _find_predecessors(self) -> np.ndarray:
        """Return the index of each segment's predecessor on the path from the root; 0 for the root segment."""
        predecessor = np.arange(self.segment_regime.size) - 1
        predecessor[self.offsets[1:-1]], predecessor[0] = self.offsets[self.tree.parent[1:] + 1] - 1, 0
        return predecessor

    def count_origins(self, species: Iterable[str]) -> Counter[str]:
        """Count the origins of each regime that persist to one of `species`. The root regime is not an origin.

        A time boundary, at which all lineages of a clade change simultaneously, counts as one origin.
        """
        regime, predecessor = self.segment_regime, self._find_predecessors()
        start = np.where(regime[predecessor] == regime, predecessor, np.arange(regime.size))
        while (start[start] != start).any():
            start = start[start]
        tips = self.tree.tip_nodes[pd.Index(self.tree.tips).get_indexer(list(species))]
        changes = np.setdiff1d(start[self.offsets[tips + 1] - 1], 0)
        events = self._group_simultaneous(start, predecessor)[changes]
        return Counter(self.regimes[code] for code in regime[np.unique(events)])

    def _group_simultaneous(self, start: np.ndarray, predecessor: np.ndarray) -> np.ndarray:
        """Map each segment that begins a regime to one representative of its time boundary, and others to themselves.

        `start` is the index of the first segment of each segment's connected component, and `predecessor` the index of
        its preceding segment.
        """
        tree, node, tolerance = self.tree, self.segment_node, LENGTH_TOLERANCE * self.tree.height
        elapsed = np.cumsum(self.segment_length)
        end_time = tree.depth[node] - (elapsed[self.offsets[node + 1] - 1] - elapsed)
        event = np.arange(node.size)
        changes = np.flatnonzero(start == event)[1:]
        component, regime, time = (
            start[predecessor[changes]],
            self.segment_regime[changes],
            end_time[predecessor[changes]],
        )
        order = np.lexsort((time, regime, component))
        is_boundary = (
            (np.diff(component[order]) != 0) | (np.diff(regime[order]) != 0) | (np.diff(time[order]) > tolerance)
        )
        for group in np.split(changes[order], np.flatnonzero(is_boundary) + 1):
            if group.size < 2:
                continue
            ancestor = node[group].min()
            while tree.clade_end[ancestor] <= node[group].max():
                ancestor = tree.parent[ancestor]
            clade, previous = slice(*self.offsets[[ancestor, tree.clade_end[ancestor]]]), predecessor[group]
            # If the previous regime persists anywhere in their clade, the times merely coincide.
            if end_time[clade][start[clade] == start[previous[0]]].max() <= end_time[previous].max() + tolerance:
                event[group] = group[0]
        return event

    @cached_property
    def segment_node(self) -> np.ndarray:
        """The node below each segment."""
        return np.repeat(np.arange(self.tree.num_nodes), np.diff(self.offsets))

    @cached_property
    def node_regime(self) -> np.ndarray:
        return self.segment_regime[self.offsets[1:] - 1]

    @cached_property
    def tip_regimes(self) -> pd.Series:
        """The regime at each tip, indexed by species."""
        names = np.array(self.regimes)[self.node_regime[self.tree.tip_nodes]]
        return pd.Series(names, pd.Index(self.tree.tips, name="species"), name="regime")

    @cached_property
    def origins(self) -> np.ndarray:
        """The number of connected components of the tree that each regime covers."""
        previous_regime = self.segment_regime[self._find_predecessors()]
        previous_regime[0] = -1
        return np.bincount(self.segment_regime[previous_regime != self.segment_regime], minlength=len(self.regimes))

    @property
    def num_changes(self) -> int:
        """The number of regime changes on the tree."""
        return int(self.origins.sum()) - 1

    def relabel(self, names: Mapping[Any, Any]) -> Painting:
        """Rename regimes; those given the same name merge."""
        if duplicates := find_duplicates(map(to_name, names)):
            raise InputError(f"The regime {format_list(duplicates)} is relabelled twice. Give it one new name.")
        labels = np.array(self.regimes, dtype=object)
        labels[find_name_indices(names, self.regimes, "regime")] = [to_name(name) for name in names.values()]
        if collisions := find_duplicates(map(normalize_name, set(labels))):
            raise InputError(f"Relabelling leaves two spellings of {format_list(collisions)}. Spell them alike.")
        current_names = dict(zip(self.regimes, labels.tolist(), strict=True))
        renamed = tuple((old, current_names.get(new, new)) for old, new in self.present_names.items())
        segments = self.segment_node, labels[self.segment_regime], self.segment_length
        return self.rebuilt(self.tree, *segments, renamed=renamed)

    @property
    def present_names(self) -> dict[str, str]:
        """The mapping from each original regime name to its current name."""
        return dict(self.renamed or zip(self.regimes, self.regimes, strict=True))

    @property
    def segment_names(self) -> np.ndarray:
        return np.array(self.regimes, dtype=object)[self.segment_regime]

    def ending_in(self, regimes: np.ndarray, share: np.ndarray | float) -> Painting:
        """Repaint the fraction `share` of each branch, at its tip end and within its last segment, with `regimes`."""
        last_segment, nodes = self.offsets[1:] - 1, np.arange(self.tree.num_nodes)
        length = self.segment_length.copy()
        end_length = np.minimum(share * self.tree.length, length[last_segment])
        length[last_segment] -= end_length
        node = np.insert(self.segment_node, last_segment + 1, nodes)
        names, length = (
            np.insert(self.segment_names, last_segment + 1, regimes),
            np.insert(length, last_segment + 1, end_length),
        )
        return self.rebuilt(self.tree, node, names, length, unstated=None)

    def subtree(self, names: Iterable[str]) -> Painting:
        """Return the painting restricted to the tips `names`, rooted at their most recent common ancestor."""
        tree, branch = self.tree.prune(names)
        node = branch[self.segment_node]
        length = np.where(node == 0, 0.0, self.segment_length)
        unstated = self.unstated
        if unstated is not None:
            time = np.bincount(branch[branch >= 0], (unstated * self.tree.length)[branch >= 0])
            unstated = np.divide(time, tree.length, np.zeros(tree.num_nodes), where=tree.length > 0)
        keep_mask = node >= 0
        return self.rebuilt(tree, node[keep_mask], self.segment_names[keep_mask], length[keep_mask], unstated=unstated)

    def rebuilt(
        self, tree: Tree, node: np.ndarray, regime: np.ndarray, length: np.ndarray, **overrides: Any
    ) -> Painting:
        """Build a painting from new segments, copying this painting's metadata except for `overrides`."""
        metadata_fields = ("source", "chosen_from_data", "uncertainty", "unstated", "renamed", "contradiction")
        return Painting.from_segments(
            tree, node, regime, length, **{key: getattr(self, key) for key in metadata_fields} | overrides
        )

    def _with_ancestors(self, names: Iterable[str]) -> Painting:
        """Add the sampled ancestors `names` as tips, each in the regime of its node."""
        tree, original_nodes = self.tree.with_ancestors(names)
        added_nodes = np.flatnonzero(np.diff(original_nodes, prepend=-1) == 0)
        insert_indices = self.offsets[original_nodes[added_nodes] + 1]
        return self.rebuilt(
            tree,
            np.insert(np.searchsorted(original_nodes, self.segment_node), insert_indices, added_nodes),
            np.insert(self.segment_names, insert_indices, self.segment_names[insert_indices - 1]),
            np.insert(self.segment_length, insert_indices, 0.0),
            unstated=None if self.unstated is None else self.unstated[original_nodes],
        )

    def on(self, tree: Tree) -> Painting:
        """Map this painting onto `tree`, which must have the same clades and proportional branch lengths."""
        if tree is self.tree:
            return self
        ancestor_names = list(self.tree.named_ancestors)
        if fossils := [
            name for name, tip in zip(ancestor_names, match_names(ancestor_names, tree.tips), strict=True) if tip >= 0
        ]:
            return self._with_ancestors(fossils).on(tree)
        node_map = self._match_nodes(tree)
        source_lengths = self.tree.length[node_map]
        scale = tree.length.sum() / source_lengths.sum()
        difference = np.abs(source_lengths * scale - tree.length)
        if difference.max() > LENGTH_TOLERANCE * tree.height:
            node = int(difference.argmax())
            raise InputError(
                f"The painting's branch lengths are not proportional to the tree's: the branch to "
                f"{tree.branch_name(node)} is {format_number(tree.length[node])} long but would be painted "
                f"{format_number(source_lengths[node] * scale)}. Load the data with the painting's own tree."
            )
        segment_counts = np.diff(self.offsets)[node_map]
        offsets = np.append(0, np.cumsum(segment_counts))
        segments = np.arange(offsets[-1]) + np.repeat(self.offsets[node_map] - offsets[:-1], segment_counts)
        branch_lengths = np.repeat(source_lengths, segment_counts)
        fraction = np.divide(
            self.segment_length[segments],
            branch_lengths,
            1 / np.repeat(segment_counts, segment_counts),
            where=branch_lengths > 0,
        )
        return replace(
            self,
            tree=tree,
            offsets=offsets,
            segment_regime=self.segment_regime[segments],
            segment_length=fraction * np.repeat(tree.length, segment_counts),
            unstated=None if self.unstated is None else self.unstated[node_map],
        )

    def _match_nodes(self, tree: Tree) -> np.ndarray:
        """Return, for each node of `tree`, the node of `self.tree` with the same clade."""
        source_tree = self.tree
        tip_map = match_names(source_tree.tips, tree.tips)
        if missing_tips := [tree.tips[i] for i in np.setdiff1d(np.arange(tree.num_tips), tip_map)]:
            raise InputError(f"The painting lacks {format_list(missing_tips)}. Paint the tree that the data are on.")
        if extra_tips := [source_tree.tips[i] for i in np.flatnonzero(tip_map < 0)]:
            raise InputError(
                f"The painting has {format_list(extra_tips)}, which the tree lacks. Trim it with "
                "painting.subtree(tree.tips), or load the data with the painting's own tree."
            )
        reason = "they have different numbers of nodes"
        if source_tree.num_nodes == tree.num_nodes:
            node_map = np.empty_like(tree.parent)
            node_map[tree.canonical_order] = source_tree.order_by(tree.tip_rank[tip_map])
            is_mismatch = np.append(False, source_tree.parent[node_map[1:]] != node_map[tree.parent[1:]])
            is_mismatch[tree.tip_nodes[tip_map]] |= node_map[tree.tip_nodes[tip_map]] != source_tree.tip_nodes
            if not is_mismatch.any():
                return node_map
            first_mismatch = tree.canonical_order[is_mismatch[tree.canonical_order]][0]
            reason = f"they differ near {tree.branch_name(first_mismatch)}"
        raise InputError(
            f"The painting and the tree do not have the same clades: {reason}. "
            "Load the data with the painting's own tree."
        )

    def to_simmap(self) -> str:
        """Serialize to phytools' SIMMAP format, with each branch's segments from its tip end to its root end."""
        spelling = write.sanitize_simmap_names(self.tree.tips, self.regimes)
        return self._format_simmap([spelling[tip] for tip in self.tree.tips], spelling)

    def _format_simmap(self, tips: Iterable[str], spelling: Mapping[str, str]) -> str:
        names = [spelling[regime] for regime in self.regimes]
        regime, length = self.segment_regime.tolist(), self.segment_length.tolist()
        offsets, node_texts = self.offsets.tolist(), self.tree.node_labels(tips)
        parent_regime = self.node_regime[self.tree.parent].tolist()
        for node in range(1, self.tree.num_nodes):
            start, stop = offsets[node : node + 2]
            segments = [f"{names[regime[i]]},{length[i]!r}" for i in reversed(range(start, stop))]
            if regime[start] != parent_regime[node]:  # SIMMAP cannot represent a change at a node
                segments.append(f"{names[parent_regime[node]]},0")
            node_texts[node] += ":{" + ":".join(segments) + "}"
        return newick.format_spelling_comment(spelling) + newick.format_newick(self.tree.parent.tolist(), node_texts)

    def write(self, path: PathLike) -> None:
        """Save as SIMMAP, for phytools' `read.simmap`.

        Parameters
        ----------
        path
            The file, in the format that phytools calls "nexus" if the suffix is `.nex` or `.nexus`, and
            otherwise in its "phylip".
        """
        if write.is_nexus_path(path):
            spelling = write.sanitize_simmap_names(self.tree.tips, self.regimes)
            text = self._format_simmap(map(str, range(1, self.tree.num_tips + 1)), spelling)
            write.save_text(path, write.format_nexus(text, self.tree.tips, self.tree.name, spelling))
        else:
            write.save_text(path, self.to_simmap())

    def describe(self) -> str:
        """Describe the painting's source, root regime, number of changes and uncertainty."""
        changes = format_count(self.num_changes, "change")
        origin = f"Regimes from {self.source}" if self.source else "Regimes as given"
        uncertainty = self.uncertainty or "This history is taken as known."
        if self.unstated is not None:
            uncertainty += " Each tip has its parent's regime, for want of a column of the table with these regimes."
        return f"{origin}: {self.root} at the root, and {changes}. {uncertainty} {self.contradiction}".strip()

    def parts(self) -> list[Part]:
        regime_count = len(self.regimes)
        regime_lengths = np.bincount(self.segment_regime, self.segment_length, regime_count)
        tip_counts = np.bincount(self.node_regime[self.tree.tip_nodes], minlength=regime_count)
        table = pd.DataFrame(
            {"tips": tip_counts, "share of tree": regime_lengths / regime_lengths.sum()}, pd.Index(self.regimes)
        )
        return [f"Painting of {self.tree.num_tips:,} tips", self.describe(), table.rename_axis("regime")]


def paint_shifts(tree: Tree, nodes: list[int], source: str) -> Painting:
    """Paint one regime per shift, numbered in the order of `nodes`, with `chosen_from_data=True`."""
    regimes = np.full(tree.num_nodes, "root", dtype=object)
    for node, rank in sorted(zip(nodes, range(1, len(nodes) + 1), strict=True)):
        regimes[node : tree.clade_end[node]] = f"shift {rank}"
    return Painting.from_nodes(tree, regimes, source, chosen_from_data=True)
