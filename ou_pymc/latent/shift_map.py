"""Posterior summaries by branch of shifts in the optimum or the rate, and of jumps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import scipy
from scipy.sparse import csc_array

from ou_pymc.core.draws import Sample, format_row_name
from ou_pymc.core.findings import Finding, Note
from ou_pymc.core.intervals import get_interval_levels
from ou_pymc.display import Part, Result
from ou_pymc.files import PathLike
from ou_pymc.phylo import Dataset, Painting, Tree
from ou_pymc.phylo.painting import paint_shifts

# Adjacent branches are alternative locations of one shift if P(both) / (P(first) P(second)) is below this ratio.
MAX_COOCCURRENCE_RATIO = 0.4
MIN_INTERVAL_DRAWS = 20  # An interval from fewer draws is reported as NaN.
INTERVAL_SUFFIXES = ("", "_lower", "_upper")


@dataclass(frozen=True)
class ShiftsFromPrior(Finding):
    """The mean numbers of shifts, and the highest probability of one, under the posterior and under the prior."""

    shifts: float
    prior_shifts: float
    max_probability: float
    prior_probability: float
    event_name: str

    kind = Note.FROM_PRIOR

    @property
    def comparison(self) -> str:
        return (
            f"The posterior has {self.shifts:.1f} {self.event_name}s against the prior's {self.prior_shifts:.1f}, "
            f"and no branch is above probability {self.max_probability:.3f} (prior {self.prior_probability:.3f})."
        )

    @property
    def message(self) -> str:
        return (
            f"The data say nothing about shifts: the shifts come from the prior. {self.comparison} Do not "
            "interpret the branch optima."
        )


def find_inherited_values(tree: Tree, nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the value of each shift's nearest ancestral shift, or 0. `nodes` and `values` are (draws, shifts)."""
    inherited_values, nearest_nodes = np.zeros_like(values), np.zeros_like(nodes)
    for candidate, value in zip(nodes.T[..., None], values.T[..., None], strict=True):
        is_nearer = (nearest_nodes < candidate) & (candidate < nodes) & (nodes < tree.clade_end[candidate])
        inherited_values = np.where(is_nearer, value, inherited_values)
        nearest_nodes = np.where(is_nearer, candidate, nearest_nodes)
    return inherited_values


def format_directions(traits: Sequence[str], signs: np.ndarray) -> str:
    """List the traits with a nonzero sign, as in "mass +, length -"."""
    return ", ".join(f"{trait} {'+' if sign > 0 else '-'}" for trait, sign in zip(traits, signs, strict=True) if sign)


class SlopeShifts(NamedTuple):
    """The shifts in the slopes. The first two arrays follow `ShiftMap.nodes`."""

    predictors: tuple[str, ...]
    is_present: np.ndarray
    sizes: np.ndarray  # with a last axis of predictors
    pivots: np.ndarray  # (nodes, predictors): each clade's mean minus the mean over all species


@dataclass(frozen=True, eq=False, repr=False)
class ShiftMap(Result):
    """The posterior of one kind of shift. Arrays by node describe the branch above the node.

    A shift adds its size to the `level` that a branch inherits. For rate shifts both are stored as logarithms, and are
    reported as a factor and a rate.
    """

    data: Dataset
    event_name: str  # "shift", "jump" or "rate shift"
    level: str  # "optimum", "rate", or "" for jumps
    nodes: np.ndarray  # (draws, any), padded with -1
    sizes: np.ndarray
    root: np.ndarray  # draws of the level at the root
    chain_probabilities: np.ndarray  # (chains, branches), the probability of a shift
    prior_counts: np.ndarray  # draws of the expected number of shifts under the prior
    converged: bool
    slope_shifts: SlopeShifts | None = None  # If given, the level is evaluated at the predictors' means.
    alpha: np.ndarray | None = None  # the draws of alpha, if the level is an optimum
    root_offset: np.ndarray | float = 0.0  # x0 minus the root optimum, if the root is free

    @classmethod
    def from_optimum_shifts(cls, data: Dataset, sample: Sample, prior_counts: np.ndarray) -> Self:
        nodes, sizes, root = (sample.draws[name] for name in ("shift_node", "shift_size", "root_optimum"))
        chain_probabilities, converged = sample.averages["shift"], not sample.convergence.faults
        return cls(data, "shift", "optimum", nodes, sizes, root, chain_probabilities, prior_counts, converged)

    @classmethod
    def from_jumps(cls, data: Dataset, sample: Sample, prior_counts: np.ndarray) -> Self:
        return replace(cls.from_optimum_shifts(data, sample, prior_counts), event_name="jump", level="")

    @classmethod
    def from_rate_shifts(cls, data: Dataset, sample: Sample, prior_counts: np.ndarray) -> Self:
        nodes = sample.draws["rate_node"]
        log_factors = np.log(np.where(nodes < 0, 1, sample.draws["rate_factor"]))
        root, chain_probabilities = np.log(sample.draws["sigma2"]), sample.averages["rate_shift"]
        converged = not sample.convergence.faults
        return cls(
            data,
            "rate shift",
            "rate",
            nodes,
            log_factors - find_inherited_values(data.tree, nodes, log_factors),
            root,
            chain_probabilities,
            prior_counts,
            converged,
        )

    @cached_property
    def realized(self) -> ShiftMap:
        """A copy whose sizes are the shifts' effects on the expected tip value, at each clade's mean tip depth."""
        if self.alpha is None:
            return self
        tree, nodes, alpha = self.tree, np.maximum(self.nodes, 0), self.alpha[:, None]
        depth_sums = np.append(0, np.cumsum(tree.depth[tree.tip_nodes]))[tree.tip_range]
        times = np.diff(depth_sums)[:, 0] / tree.clade_size - tree.depth + tree.length
        fractions, root = (
            -np.expm1(-alpha * times[nodes]),
            self.root + self.root_offset * np.exp(-self.alpha * times[0]),
        )
        slope_shifts = self.slope_shifts and self.slope_shifts._replace(
            sizes=self.slope_shifts.sizes * fractions[..., None]
        )
        return replace(self, sizes=self.sizes * fractions, root=root, slope_shifts=slope_shifts, alpha=None)

    def _add_effect_columns(
        self, table: pd.DataFrame, build_table: Callable[[ShiftMap], pd.DataFrame], suffixes: Sequence[str]
    ) -> pd.DataFrame:
        """Insert the `effect` columns before `size`, which is an extrapolation when alpha is small."""
        for suffix, realized_table in (
            zip(suffixes, repeat(build_table(self.realized))) if self.alpha is not None else ()
        ):
            table.insert(list(table).index("size"), f"effect{suffix}", realized_table[f"size{suffix}"])
        return table

    def _to_display_scale(self, values: np.ndarray) -> np.ndarray:
        return np.exp(values) if self.level == "rate" else values

    @property
    def _size_column(self) -> str:
        return "factor" if self.level == "rate" else "size"

    @property
    def tree(self) -> Tree:
        return self.data.tree

    @cached_property
    def probability(self) -> np.ndarray:
        return np.append(0, self.chain_probabilities.mean(0))

    @property
    def prior_count(self) -> float:
        return float(self.prior_counts.mean())

    @property
    def prior_probability(self) -> float:
        return self.prior_count / (self.tree.num_nodes - 1)

    @cached_property
    def bayes_factor(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return self.probability / (1 - self.probability) * (1 / self.prior_probability - 1)

    @cached_property
    def counts(self) -> pd.DataFrame:
        """The probability of each number of shifts, under the posterior and the prior."""
        branch_count, sampled_counts = self.tree.num_nodes - 1, (self.nodes >= 0).sum(1)
        max_count = max(sampled_counts.max(), scipy.stats.binom.ppf(0.999, branch_count, self.prior_probability))
        shift_counts = np.arange(int(max_count) + 1)
        posterior = np.bincount(sampled_counts, minlength=shift_counts.size) / sampled_counts.size
        prior = scipy.stats.binom.pmf(shift_counts[:, None], branch_count, self.prior_counts / branch_count).mean(1)
        return pd.DataFrame({"posterior": posterior, "prior": prior}, pd.Index(shift_counts, name="shifts"))

    @cached_property
    def _sizes(self) -> csc_array:
        """The shifts as a sparse matrix, draws by nodes."""
        nodes = self.nodes
        entries = self.sizes[nodes >= 0], (np.nonzero(nodes >= 0)[0], nodes[nodes >= 0])
        return csc_array(entries, shape=(len(nodes), self.tree.num_nodes))

    def _get_node_draws(self, node: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the draws with a shift above `node`, and the shifts' sizes."""
        span = slice(*self._sizes.indptr[node : node + 2])
        return self._sizes.indices[span], self._sizes.data[span]

    def _build_indicators(self, nodes: np.ndarray) -> np.ndarray:
        columns = self._sizes[:, nodes]
        columns.data[:] = 1  # A shift to the inherited rate is stored with size 0.
        return columns.toarray() > 0

    @cached_property
    def optimum(self) -> np.ndarray:
        """The posterior median of each branch's optimum, or of its rate in a map of those."""
        return self._compute_level_quantiles(np.arange(self.tree.num_nodes), [0.5])[:, 0]

    def _compute_level_quantiles(self, nodes: np.ndarray, levels: list[float]) -> np.ndarray:
        """Return the level's quantiles at `nodes`, from a preorder traversal that updates one vector of draws."""
        level_draws, path = self.root.copy(), [0]
        ranks = np.round(np.array(levels) * (level_draws.size - 1)).astype(int)
        quantiles, is_computed = np.empty((self.tree.num_nodes, len(levels))), np.zeros(self.tree.num_nodes, bool)
        is_requested, shift_counts = np.isin(np.arange(is_computed.size), nodes), np.diff(self._sizes.indptr)
        for node, parent in enumerate(self.tree.parent.tolist()):
            while self.tree.clade_end[path[-1]] <= node:
                rows, sizes = self._get_node_draws(path.pop())
                level_draws[rows] -= sizes
            if shift_counts[node]:
                rows, sizes = self._get_node_draws(node)
                level_draws[rows] += sizes
                path.append(node)
            if node and is_computed[parent] and not shift_counts[node]:
                quantiles[node], is_computed[node] = quantiles[parent], True
            elif is_requested[node]:
                quantiles[node], is_computed[node] = np.sort(level_draws)[ranks], True
        return self._to_display_scale(quantiles[nodes])

    @cached_property
    def groups(self) -> list[np.ndarray]:
        """Supported branches, grouped as alternative locations of one shift. Both levels are sorted by probability."""
        nodes = np.flatnonzero((self.probability > 0.05) & (self.bayes_factor > 3))
        nodes = nodes[np.argsort(-self.probability[nodes], kind="stable")]
        indicators, parents = self._build_indicators(nodes), self.tree.parent[nodes]
        is_adjacent = (parents[:, None] == parents) | (parents[:, None] == nodes) | (nodes[:, None] == parents)
        groups: list[list[int]] = []
        for i, has_shift in enumerate(indicators.T):
            for group in groups:
                if is_adjacent[i, group].any():
                    group_has_shift = indicators[:, group].any(1)
                    if (
                        np.mean(has_shift & group_has_shift)
                        < MAX_COOCCURRENCE_RATIO * has_shift.mean() * group_has_shift.mean()
                    ):
                        group.append(i)
                        break
            else:
                groups.append([i])
        return sorted((nodes[group] for group in groups), key=lambda group: -self.compute_group_probability(group))

    def compute_group_probability(self, group: np.ndarray) -> float:
        """Return the probability of a shift on at least one branch in `group`."""
        return max(self._build_indicators(group).any(1).mean() if len(group) > 1 else 0, self.probability[group].max())

    @cached_property
    def placements(self) -> pd.DataFrame:
        """`probability` is that of a shift on at least one of the `branches`; `shifts` is their mean number."""
        rows = [
            {
                "probability": self.compute_group_probability(group),
                "shifts": self.probability[group].sum(),
                self._size_column: self._to_display_scale(np.median(self._get_node_draws(group[0])[1])),
                "species": len(self.tree.clade(group[0])),
                "branches": " or ".join(self.tree.branch_name(node) for node in group),
            }
            for group in self.groups
        ]
        index = pd.RangeIndex(1, len(rows) + 1, name="placement")
        table = pd.DataFrame(rows, index, ["probability", "shifts", self._size_column, "species", "branches"])
        return self._add_effect_columns(
            self._add_slope_columns(table, self.groups, [0.5]),
            lambda realized: realized.placements,
            INTERVAL_SUFFIXES[:1],
        )

    def _add_slope_columns(
        self, table: pd.DataFrame, groups: Sequence[np.ndarray], levels: Sequence[float]
    ) -> pd.DataFrame:
        """Add each group's probability of a slope shift, and the quantiles of the sizes on its first branch."""
        if self.slope_shifts is None:
            return table
        (draw, column), (labels, is_present, slope_sizes, pivots) = np.nonzero(self.nodes >= 0), self.slope_shifts
        entries = pd.Series(draw).groupby(self.nodes[draw, column]).indices
        probabilities, sizes = np.zeros(len(groups)), np.full((len(groups), 1 + len(labels), len(levels)), np.nan)
        for row, group in enumerate(groups):
            node_entries = [entries.get(node, np.empty(0, int)) for node in group]
            slope_entries = [rows[is_present[draw[rows], column[rows]]] for rows in node_entries]
            probabilities[row] = np.unique(draw[np.concatenate(slope_entries)]).size / len(self.nodes)
            if (cells := (draw[node_entries[0]], column[node_entries[0]]))[0].size >= MIN_INTERVAL_DRAWS:
                sizes[row, 0] = np.quantile(self.sizes[cells] + slope_sizes[cells] @ pivots[group[0]], levels).round(12)
            if slope_entries[0].size >= MIN_INTERVAL_DRAWS:
                sizes[row, 1:] = np.quantile(
                    slope_sizes[draw[slope_entries[0]], column[slope_entries[0]]], levels, axis=0
                ).T
        table.insert(1, "slope_probability", probabilities)
        for name, values in zip(
            [self._size_column, *(format_row_name("slope", label) for label in labels)],
            sizes.swapaxes(0, 1),
            strict=True,
        ):
            table[[name + suffix for suffix in INTERVAL_SUFFIXES[: len(levels)]]] = values
        return table

    def table(self, min_probability: float, prob: float) -> pd.DataFrame:
        """`effect` and `size` are medians given a shift. `chain_range` is the probability's range over chains."""
        nodes = np.flatnonzero(self.probability[1:] >= min_probability) + 1
        nodes = nodes[np.argsort(-self.probability[nodes], kind="stable")]
        levels = np.array([0.5, *get_interval_levels(prob)])
        table = pd.DataFrame({"tips": [self.tree.clade(node) for node in nodes.tolist()]}, pd.Index(nodes, name="node"))
        table["probability"], table["prior"] = self.probability[nodes], self.prior_probability
        table["bayes_factor"] = self.bayes_factor[nodes]
        sizes = np.full((nodes.size, 3), np.nan)
        for row, node in zip(sizes, nodes.tolist(), strict=True):
            if (node_sizes := self._get_node_draws(node)[1]).size >= MIN_INTERVAL_DRAWS:
                row[:] = np.quantile(node_sizes, levels)
        table[[self._size_column + suffix for suffix in INTERVAL_SUFFIXES]] = self._to_display_scale(sizes)
        if self.level:
            table[[self.level + suffix for suffix in INTERVAL_SUFFIXES]] = self._compute_level_quantiles(
                nodes, list(levels)
            )
        placement = {node: index for index, group in enumerate(self.groups, 1) for node in group}
        table["placement"] = pd.array([placement.get(node) for node in nodes], dtype="Int64")
        table["chain_range"] = np.ptp(self.chain_probabilities[:, nodes - 1], axis=0)
        table = self._add_slope_columns(table, list(nodes[:, None]), list(levels))
        return self._add_effect_columns(
            table, lambda realized: replace(realized, level="").table(min_probability, prob), INTERVAL_SUFFIXES
        )

    def supported(self, threshold: float) -> list[int]:
        """Return the most probable branch of each placement whose probability is at least `threshold`."""
        return [int(group[0]) for group in self.groups if self.compute_group_probability(group) >= threshold]

    def painting(self, threshold: float) -> Painting:
        source = f"{self.event_name}s in {self.data.label} with posterior probability at least {threshold:g}"
        return paint_shifts(self.tree, self.supported(threshold), source)

    def write(self, path: PathLike) -> None:
        annotations = ({self.level: self.optimum} if self.level else {}) | {"probability": self.probability}
        self.tree.write(path, annotations)

    @cached_property
    def from_prior(self) -> bool:
        """Whether both the branch probabilities and the mean shift count are close to the prior's."""
        branch_differences = np.abs(self.probability[1:] - self.prior_probability)
        count_z_score = abs(self.probability.sum() - self.prior_count) / np.sqrt(
            self.prior_count + self.prior_counts.var()
        )
        return bool(
            not self.groups and count_z_score < 0.25 and branch_differences.mean() < 0.25 * self.prior_probability
        )

    @property
    def _prior_comparison(self) -> ShiftsFromPrior:
        posterior = self.probability
        return ShiftsFromPrior(
            ("n_shifts",), posterior.sum(), self.prior_count, posterior.max(), self.prior_probability, self.event_name
        )

    @property
    def findings(self) -> list[Finding]:
        return [self._prior_comparison] if self.from_prior else []

    @property
    def verdict(self) -> str:
        if self.from_prior and self.level == "optimum":
            return self._prior_comparison.message
        if not (supported_count := len(self.supported(0.5))):
            return f"No {self.event_name} is supported. {self._prior_comparison.comparison}"
        return (
            f"Placements with probability 0.5 or more: {supported_count}. The posterior has "
            f"{self.probability.sum():.1f} {self.event_name}s against the prior's {self.prior_count:.1f}."
        )

    def parts(self) -> list[Part]:
        warning = [] if self.converged else ["This fit did NOT converge."]
        placements = self.placements[self.placements.probability >= 0.2]
        return [
            f"Shifts in the {self.level}" if self.level else "Jumps",
            *warning,
            self.verdict,
            *([placements] if len(placements) else []),
        ]
