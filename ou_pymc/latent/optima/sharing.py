"""Convergent evolution: groups of species that share an optimum, their origin counts, and the Bayes factor."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from ou_pymc.core.draws import Draws, Sample, count_draws, format_row_name, select_draws
from ou_pymc.core.settings import Settings, Stream
from ou_pymc.core.types import STRONG_EVIDENCE, Evidence
from ou_pymc.display import Part, Result, format_count
from ou_pymc.errors import InputError
from ou_pymc.latent.optima.evidence import estimate_sharing_bayes_factor
from ou_pymc.latent.optima.groups import compute_sharing_probabilities, find_node_optima
from ou_pymc.parameters.base import PRIOR_DRAW_COUNT
from ou_pymc.phylo import Painting

if TYPE_CHECKING:
    from ou_pymc.latent.optima.component import SharedOptima

MAX_SPECIES, MAX_CELL_COUNT = 10_000, 2e7  # for a table of all pairs; and nodes times draws
REGIME_CHANGE_COST = 0.3  # in a painting, in units of a node's probability of group membership


class OptimumGroup(NamedTuple):
    species: np.ndarray  # indices into the tree's tips
    optimum: np.ndarray  # for each draw, the index of the group's most frequent optimum
    origins: np.ndarray  # for each draw, the number of independent origins of that optimum


@dataclass(frozen=True, eq=False, repr=False)
class SharedOptimaResult(Result):
    """The posterior of convergent evolution under `Shifts(convergent=True)`.

    Attributes
    ----------
    probability : for each pair of species, the probability that they have the same optimum.
    counts : the probability of each number of optima, under the posterior and the prior.
    evidence : the log Bayes factor for convergence against separate optima, with its Monte Carlo error.
    supported : whether the log Bayes factor is at least 3.
    """

    component: "SharedOptima"
    sample: Sample
    settings: Settings

    @cached_property
    def probability(self) -> pd.DataFrame:
        data = self.component.spec.data
        if data.n > MAX_SPECIES:
            raise InputError(f"A table of all pairs is limited to {MAX_SPECIES:,} species. Use shifts().")
        species = pd.Index(data.species, name="species")
        probabilities = compute_sharing_probabilities(data.tree, self.sample.draws, data.tree.tip_nodes[data.observed])
        return pd.DataFrame(probabilities, species, species.rename(None))

    @cached_property
    def _thinned_draws(self) -> Draws:
        step = int(count_draws(self.sample.draws) * self.component.spec.data.tree.num_nodes / MAX_CELL_COUNT) + 1
        return select_draws(self.sample.draws, slice(None, None, step))

    @cached_property
    def _node_optima(self) -> tuple[np.ndarray, np.ndarray]:
        tree = self.component.spec.data.tree
        return find_node_optima(tree, self._thinned_draws, np.arange(tree.num_nodes))

    def _cluster_species(self, threshold: float) -> list[OptimumGroup]:
        """Cluster species by average linkage, while the mean sharing probability is at least `threshold`."""
        data, groups = self.component.spec.data, []
        dendrogram = linkage(squareform(1 - self.probability.to_numpy(), checks=False).clip(0), "average")
        labels = fcluster(dendrogram, 1 - threshold, "distance")
        for label in pd.Series(labels).value_counts().index:
            species = np.flatnonzero(data.observed)[labels == label]
            optima, origins = (values[:, data.tree.tip_nodes[species]] for values in self._node_optima)
            modal_optimum = np.array([(optima == k).sum(1) for k in range(optima.max() + 1)]).argmax(0)
            is_new_origin = np.diff(np.sort(np.where(optima == modal_optimum[:, None], origins, -1)), prepend=-1) > 0
            groups.append(OptimumGroup(species, modal_optimum, is_new_origin.sum(1)))
        return groups

    def painting(self, threshold: float = 0.5) -> Painting:
        """The groups as regimes. Ancestors maximize their membership probability, with a penalty on each change."""
        tree, groups, optima = self.component.spec.data.tree, self._cluster_species(threshold), self._node_optima[0]
        scores = np.column_stack([(optima == group.optimum[:, None]).mean(0) for group in groups])
        for index, group in enumerate(groups):
            scores[tree.tip_nodes[group.species], index] = tree.num_nodes
        for node in range(tree.num_nodes - 1, 0, -1):
            scores[tree.parent[node]] += np.maximum(scores[node] - scores[node].max(), -REGIME_CHANGE_COST)
        group_indices = scores.argmax(1)
        for node in range(1, tree.num_nodes):
            parent_group = group_indices[tree.parent[node]]
            group_indices[node] = (
                parent_group
                if scores[node, parent_group] + REGIME_CHANGE_COST >= scores[node].max()
                else group_indices[node]
            )
        source = f"optima of {self.component.spec.data.label} that are shared with probability {threshold:g}"
        return Painting.from_nodes(
            tree, np.array(_format_group_names(groups), object)[group_indices], source, chosen_from_data=True
        )

    def groups(self, threshold: float = 0.5) -> pd.DataFrame:
        """A row for each group, by decreasing size.

        `probability` is the mean sharing probability over the group's pairs. `origins` is the median number of
        independent origins of its optimum, and `convergent` the probability of more than one. `clades` has the species
        of each origin in `painting()`.
        """
        data, groups, rows = self.component.spec.data, self._cluster_species(threshold), []
        tree, probabilities, node_regimes = data.tree, self.probability.to_numpy(), self.painting(threshold).node_regime
        origin, position = np.arange(tree.num_nodes), np.cumsum(data.observed) - 1
        for node in range(1, tree.num_nodes):
            origin[node] = origin[tree.parent[node]] if node_regimes[node] == node_regimes[tree.parent[node]] else node
        for species, optimum, origins in groups:
            species_count, names = species.size, pd.Series(np.array(tree.tips, object)[species])
            mean_probability = (probabilities[np.ix_(position[species], position[species])].sum() - species_count) / (
                species_count * (species_count - 1) or np.nan
            )
            values = np.median(self._thinned_draws["optimum"][np.arange(optimum.size), optimum], axis=0)
            labels = [format_row_name("optimum", trait if len(data.traits) > 1 else None) for trait in data.traits]
            rows.append(
                {
                    "species": species_count,
                    "probability": mean_probability,
                    "origins": int(np.median(origins)),
                    "convergent": np.mean(origins > 1),
                }
                | dict(zip(labels, values, strict=True))
                | {
                    "tips": tuple(names),
                    "clades": [tuple(clade) for _, clade in names.groupby(origin[tree.tip_nodes[species]])],
                }
            )
        return pd.DataFrame(rows, pd.Index(_format_group_names(groups), name="group"))

    @cached_property
    def counts(self) -> pd.DataFrame:
        component = self.component
        rng = self.settings.rng(Stream.LATENT, 1)
        branch_count = self.component.spec.data.tree.num_nodes - 1
        expected = np.resize(component.parameters.draw_expected_counts(self.sample.draws), 10 * PRIOR_DRAW_COUNT)
        shift_counts = rng.binomial(branch_count, expected / branch_count)
        pool_sizes = rng.choice(component.pool_sizes, expected.size)
        prior_counts = 1
        for shift in range(shift_counts.max() + 1):
            prior_counts = prior_counts + (
                (shift < shift_counts) & (rng.random(shift_counts.size) * (pool_sizes - 1) < pool_sizes - prior_counts)
            )
        optimum_counts = {"posterior": self.sample.draws["shift_optimum"].max(1).clip(0) + 1, "prior": prior_counts}
        table = pd.DataFrame(
            {name: pd.Series(counts).value_counts(normalize=True) for name, counts in optimum_counts.items()}
        )
        return table.reindex(pd.RangeIndex(1, table.index.max() + 1, name="optima")).fillna(0.0)

    @property
    def evidence(self) -> Evidence:
        if self.settings.prior_only:
            raise InputError("A prior-only run has no evidence for convergence. Fit without prior_only.")
        return estimate_sharing_bayes_factor(self.component, self.sample, self.settings)

    @property
    def supported(self) -> bool:
        return self.evidence.log >= STRONG_EVIDENCE

    @property
    def verdict(self) -> str:
        posterior, prior = self.counts.index.to_numpy() @ self.counts.to_numpy()
        comparison = f"The posterior has {posterior:.1f} optima against the prior's {prior:.1f}."
        if self.settings.prior_only:
            return comparison
        factor = f"log Bayes factor {self.evidence.log:.1f} ± {self.evidence.error:.1f} against separate optima"
        if not self.supported:
            return f"There is no clear evidence of convergence ({factor}). {comparison}"
        convergent_groups = format_count(int((self.groups().convergent >= 0.95).sum()), "group")
        return (
            f"The data support convergence ({factor}), with more than one origin in {convergent_groups}. {comparison}"
        )

    def parts(self) -> list[Part]:
        warning = ["This fit did NOT converge."] if self.sample.convergence.faults else []
        table = [self.groups().drop(columns=["tips", "clades"])] if self.component.spec.data.n <= MAX_SPECIES else []
        return ["Shared optima", *warning, self.verdict, *table]


def _format_group_names(groups: list[OptimumGroup]) -> list[str]:
    return [f"optimum {rank:0{len(str(len(groups)))}}" for rank in range(1, len(groups) + 1)]
