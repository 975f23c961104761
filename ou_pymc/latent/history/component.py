"""The history of the regimes as a latent variable."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws, Quantity, Sample, Scale, flatten_chains, pad_by_draw
from ou_pymc.core.settings import Settings, Stream
from ou_pymc.core.spec import LikelihoodKind
from ou_pymc.core.types import Evidence
from ou_pymc.display import format_number
from ou_pymc.kernels.binary_tree import CHILD, build_euler_tour
from ou_pymc.kernels.markov.history import MarkovPrior, draw_history, uniformize_at_rates
from ou_pymc.kernels.markov.run import (
    compute_history_leave_one_out,
    compute_history_log_likelihoods,
    compute_state_frequencies,
    draw_conditional_rates,
)
from ou_pymc.kernels.scalar.events import BRANCH_FRACTION, NODE, STATE
from ou_pymc.latent.base import GibbsComponent
from ou_pymc.latent.history.chain import HamiltonianHistoryChain, HistoryChain, estimate_history_evidence
from ou_pymc.latent.history.moves import compute_level_directions, find_optimum_coordinates
from ou_pymc.layout import encode_regimes, get_binary_tree_nodes
from ou_pymc.parameters.declared import DeclaredParameters
from ou_pymc.phylo import Painting
from ou_pymc.phylo.markov import MarkovModel
from ou_pymc.samplers.gibbs import ChainRun

if TYPE_CHECKING:
    import xarray as xr

MEAN_CHANGE_COUNT = 2.0  # along one lineage over the tree's height, under the prior


class RegimeHistory(GibbsComponent):
    """Its draws are the Markov model's `change_rate` and, for each change, padded with -1: `change_node`, the tree's
    node below it; `change_share`, its fraction of the way down the branch; and `change_state`, the new state's index.
    The first change is the root's state."""

    @property
    def states(self) -> MarkovModel:
        assert self.spec.histories.sampled
        return self.spec.histories.sampled

    @property
    def is_multivariate(self) -> bool:
        return self.spec.likelihood_kind is LikelihoodKind.MULTIVARIATE

    # Kernel inputs

    @property
    def links(self) -> np.ndarray:
        return self.likelihood.likelihood_data.forest.links[0]

    @cached_property
    def binary_tree_nodes(self) -> np.ndarray:
        """The binary tree's node at each node of the tree."""
        return get_binary_tree_nodes(self.likelihood.sources[0])

    @cached_property
    def markov(self) -> MarkovPrior:
        states, histories, names = self.states, self.spec.histories, self.states.states.names
        allowed, times = np.ones((self.links.shape[1], len(names))), np.zeros(self.links.shape[1])
        allowed[self.binary_tree_nodes], times[self.binary_tree_nodes[1:]] = np.exp(states.tips), states.times[1:]
        is_allowed = states.rates > 0
        rate_indices = np.cumsum(is_allowed).reshape(is_allowed.shape) - 1 if states.model == "free" else 0
        regimes = encode_regimes(map((histories.unmerged or {}).get, names, names, strict=True), histories.regimes)
        mean_rate, order = MEAN_CHANGE_COUNT / is_allowed.sum(1).mean(), build_euler_tour(self.links[CHILD])
        return MarkovPrior(allowed, times, np.where(is_allowed, rate_indices, -1), mean_rate, regimes, order)

    @cached_property
    def level_directions(self) -> np.ndarray:
        return compute_level_directions(cast(DeclaredParameters, self.parameters))

    @cached_property
    def optimum_coordinates(self) -> np.ndarray | None:
        return find_optimum_coordinates(self.likelihood)

    def draw_prior_history(self, rng: np.random.Generator) -> np.ndarray:
        """A history given the tips' states alone."""
        markov = self.markov
        rates = np.full(markov.kinds.max() + 1, min(self.states.rates.max(), 5 * markov.mean_rate))
        return draw_history(self.links, markov, uniformize_at_rates(markov, rates), np.zeros(0, np.uint32), 0.0, rng)

    def build_histories(self, draws: Draws) -> np.ndarray:
        """In the kernels' format, (draws, changes, fields)."""
        nodes, states = draws["change_node"], draws["change_state"]
        nodes = np.where(nodes < 0, -1, self.binary_tree_nodes[nodes])
        return _sort_changes(np.stack([nodes, draws["change_share"], states, self.markov.regimes[states]], -1))

    def add_to_chain(self, chain_draws: Any, draws: Draws) -> Any:
        return chain_draws._replace(histories=self.build_histories(draws))

    # Densities

    def compute_log_likelihoods(self, draws: Draws) -> np.ndarray:
        chain_draws = self.add_to_chain(self.likelihood.build_chain_draws(draws), draws)
        if not self.is_multivariate:
            return compute_history_log_likelihoods(self.likelihood.likelihood_data, chain_draws)
        from ou_pymc.kernels.traits.multivariate_draws import compute_conditional_log_likelihoods

        return compute_conditional_log_likelihoods(self.likelihood.likelihood_data, chain_draws)

    def fill_pointwise(
        self, draws: Draws, log_densities: np.ndarray, replicas: np.ndarray, rng: np.random.Generator
    ) -> None:
        """With multiple traits the changes on a species' own branch are conditioned on."""
        likelihood_data = self.likelihood.likelihood_data
        chain_draws = self.add_to_chain(self.likelihood.build_chain_draws(draws), draws)
        if self.is_multivariate:
            from ou_pymc.kernels.traits.multivariate_draws import compute_multivariate_leave_one_out

            compute_multivariate_leave_one_out(
                likelihood_data, chain_draws, log_densities, np.empty((0, 0)), replicas, rng
            )
        else:
            rates = draws["change_rate"] * self.spec.histories.height
            compute_history_leave_one_out(
                likelihood_data, chain_draws, self.markov, rates, log_densities, replicas, rng
            )

    def estimate_evidence(self, sample: Sample, settings: Settings) -> Evidence:
        return estimate_history_evidence(self, sample, settings)

    # Sampling

    @property
    def chain_type(self) -> type[HistoryChain]:
        """Multiple traits have too many parameters for a random walk."""
        if not self.is_multivariate:
            return HistoryChain
        import ou_pymc.kernels.traits.collapsed_history  # noqa: F401  It registers the kernels of `MultivariateData`.

        return HamiltonianHistoryChain

    def start_chain(self, rng: np.random.Generator, prior_only: bool = False) -> HistoryChain:
        u = cast(DeclaredParameters, self.parameters).draw_start(rng)
        return self.chain_type.from_state(self, u, self.draw_prior_history(rng), rng, prior_only)

    def resume_chain(self, draw: Draws, rng: np.random.Generator) -> HistoryChain:
        (history,), u = self.build_histories(draw), self.parameters.compute_coordinates(draw)[0]
        return self.chain_type.from_state(self, u, history[history[:, NODE] >= 0], rng)

    def collect_sample(self, runs: list[ChainRun], stats: Mapping[str, np.ndarray], settings: Settings) -> Sample:
        run = ChainRun.concatenate(runs)
        histories = pad_by_draw(run.draw, run.events, len(run.u))
        return self._complete_sample(self.parameters.to_draws(run.u), histories, stats, settings)

    def read_posterior(self, posterior: "xr.Dataset", stats: Mapping[str, np.ndarray], settings: Settings) -> Sample:
        histories = flatten_chains(posterior["history"].to_numpy())
        return self._complete_sample(self.parameters.read_posterior(posterior), histories, stats, settings)

    def _complete_sample(
        self, draws: Draws, histories: np.ndarray, stats: Mapping[str, np.ndarray], settings: Settings
    ) -> Sample:
        """Name the kernels' `histories`, and draw the Markov model's rates from their conditional."""
        rates = draw_conditional_rates(self.links, self.markov, histories, settings.rng(Stream.LATENT))
        changes = histories[:, : (histories[..., NODE] >= 0).sum(1).max()].copy()
        changes[..., NODE] = np.append(self.likelihood.sources[0], -1)[changes[..., NODE].astype(int)]
        changes = _sort_changes(changes)
        draws = {
            **draws,
            "change_rate": rates / self.spec.histories.height,
            "change_node": changes[..., NODE].astype(int),
            "change_share": changes[..., BRANCH_FRACTION],
            "change_state": changes[..., STATE].astype(int),
        }
        series = [_count_changes(draws), self.markov.regimes[draws["change_state"][:, 0]], *rates.T]
        convergence = self.parameters.assess_convergence(draws, stats, settings.chains, series)
        return Sample(settings.chains, draws, convergence, stats)

    def define_variables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        from ou_pymc.pymc_ops.history import add_history_variable

        start = self.draw_prior_history(np.random.default_rng(0))
        leaf_count = len(self.spec.data.values[self.likelihood.select_leaves(False)])
        return {"forest": add_history_variable(self.likelihood.likelihood_data.forest, self.markov, start, leaf_count)}

    # Reporting

    @property
    def citations(self) -> list[str]:
        return ["Histories of the regimes were sampled jointly with the trait."]

    def extend_priors(self, table: pd.DataFrame) -> pd.DataFrame:
        mean = self.markov.mean_rate / self.spec.histories.height
        table.loc["change_rate"] = f"exponential, mean {format_number(mean)}, from one state to another"
        return table

    def extend_quantities(self, quantities: dict[str, Quantity], draws: Draws) -> dict[str, Quantity]:
        names, rates = self.states.states.names, draws["change_rate"]
        rate = Quantity("change_rate", rates[:, 0], scale=Scale.LOG, minor=True)
        if self.states.model == "free":
            labels = tuple(f"{names[i]} to {names[j]}" for i, j in np.argwhere(self.markov.kinds >= 0))
            rate = replace(rate, values=rates, dim="change", labels=labels)
        change_count = Quantity("n_changes", _count_changes(draws), scale=Scale.COUNT, minor=True)
        return quantities | {"n_changes": change_count, "change_rate": rate}

    def compute_node_regimes(self, draws: Draws) -> np.ndarray:
        """The probability of each regime at each node of the tree."""
        probabilities = compute_state_frequencies(self.links, self.markov, self.build_histories(draws))
        return probabilities[self.binary_tree_nodes] @ np.eye(len(self.spec.histories.regimes))[self.markov.regimes]

    def build_paintings(self, draws: Draws) -> list[Painting]:
        data, names = self.spec.data, np.array(self.spec.histories.regimes, dtype=object)[self.markov.regimes]
        source = f"the posterior of {self.spec.hypothesis.label} for {data.label}"
        histories = zip(draws["change_node"], draws["change_share"], draws["change_state"], strict=True)
        return [
            Painting.from_changes(
                data.tree, nodes[nodes >= 0], fractions[nodes >= 0], names[states[nodes >= 0]], source, True
            )
            for nodes, fractions, states in histories
        ]


def _count_changes(draws: Draws) -> np.ndarray:
    return (draws["change_node"] > 0).sum(1)


def _sort_changes(histories: np.ndarray) -> np.ndarray:
    """Each draw's rows by node, with the padding last. The rows of one node stay in order of time."""
    order = np.argsort(np.where(histories[..., NODE] < 0, np.inf, histories[..., NODE]), axis=1, kind="stable")
    return np.take_along_axis(histories, order[..., None], 1)
