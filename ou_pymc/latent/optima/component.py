"""Shifts or jumps that multiple traits share, and shifts that converge on the same optimum."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws, Quantity, Sample, Scale, count_draws, flatten_chains, pad_by_draw
from ou_pymc.core.settings import Settings, Stream
from ou_pymc.core.types import Evidence, MarginalStatistics
from ou_pymc.display import format_list
from ou_pymc.kernels.conditional.density import build_branch_draw
from ou_pymc.kernels.conditional.state import build_sampler_state, draw_event_table
from ou_pymc.kernels.optima.optima_mcmc import CLASS, NODE, OPTIMUM_INDEX, VALUES, sample_pool_size
from ou_pymc.kernels.optima.shift_leave_one_out import compute_shift_leave_one_out
from ou_pymc.kernels.optima.shift_likelihood import INFINITE_POOL_SIZE
from ou_pymc.kernels.prior import LOG_NORMAL
from ou_pymc.kernels.relaxed.branches import RatePrior
from ou_pymc.kernels.scalar.events import CLASS_STEP
from ou_pymc.kernels.traits.multivariate_data import EXPECTED, SHIFT_SCALES
from ou_pymc.kernels.traits.multivariate_draws import MultivariateDraws, compute_conditional_log_likelihoods
from ou_pymc.latent.events import EventComponent
from ou_pymc.latent.optima.chain import OptimaChain, build_sampler_inputs
from ou_pymc.latent.optima.evidence import estimate_optima_evidence
from ou_pymc.latent.optima.groups import compute_pair_range
from ou_pymc.latent.optima.sharing import SharedOptimaResult
from ou_pymc.latent.optima.shift_map import build_shared_shift_map
from ou_pymc.latent.optima.statistics import compute_directional_statistics, draw_optima
from ou_pymc.latent.shift_map import ShiftMap, find_inherited_values
from ou_pymc.likelihoods.multivariate import MultivariateLikelihood, use_vector_state
from ou_pymc.parameters.event_scales import get_event_scale
from ou_pymc.parameters.multivariate import MultivariateParameters
from ou_pymc.samplers.gibbs import ChainRun

if TYPE_CHECKING:
    import xarray as xr

    from ou_pymc.model.model import Model

POOL_SIZES = (2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 75, 100, 150, 200)  # of optima that shifts can reach


@dataclass(frozen=True, eq=False)
class SharedOptima(EventComponent):
    """With shifts, its draws also have each `optimum`, the root's first; `shift_optimum`, the index of the one that
    each shift reaches; and, if they converge, the size of the `pool`. `theta` is the mean of the optima's prior."""

    likelihood: MultivariateLikelihood
    has_separate_optima: bool = False  # to override convergence, for the evidence

    @property
    def parameters(self) -> MultivariateParameters:
        return cast(MultivariateParameters, self.likelihood.parameters)

    @cached_property
    def pool_sizes(self) -> np.ndarray:
        """The possible sizes of the pool of optima. Jumps have none."""
        is_convergent = self.events.is_convergent and not self.has_separate_optima
        return np.array([] if self.events.is_jump else POOL_SIZES if is_convergent else [INFINITE_POOL_SIZE], float)

    # Kernel inputs

    @cached_property
    def rate_prior(self) -> RatePrior:
        parameters, relative_scales = self.parameters, ("log_noise_ratio", get_event_scale(self.events).name)
        signs = [
            (variable.family == LOG_NORMAL and parameters.get_base_name(name) == "sigma2") - (name in relative_scales)
            for name, _, variable in parameters.priors.free
        ]
        return self.rates.build_prior(np.array(signs, float) * CLASS_STEP / 2)

    def compute_optimum_scale(self, draws: Draws) -> np.ndarray:
        """The optima's sd in units of the tips' sd."""
        if self.events.is_jump:
            return np.ones(count_draws(draws))
        return np.sqrt(self.parameters.to_vectors(draws)[:, self.parameters.offsets[SHIFT_SCALES] + 1])

    def add_to_chain(self, chain_draws: MultivariateDraws, draws: Draws) -> MultivariateDraws:
        chain_draws = self.locate_events(chain_draws, draws)
        if self.events.is_jump:
            return chain_draws
        return chain_draws._replace(
            optimum_indices=draws["shift_optimum"], optima=np.ascontiguousarray(draws["optimum"])
        )

    def build_chain_draws(self, draws: Draws) -> MultivariateDraws:
        return self.add_to_chain(self.likelihood.build_chain_draws(draws), draws)

    # Densities

    def compute_log_likelihoods(self, draws: Draws) -> np.ndarray:
        return compute_conditional_log_likelihoods(self.likelihood.likelihood_data, self.build_chain_draws(draws))

    def fill_pointwise(
        self, draws: Draws, log_densities: np.ndarray, replicas: np.ndarray, rng: np.random.Generator
    ) -> None:
        likelihood_data = use_vector_state(self.likelihood.likelihood_data)
        pool_sizes = draws.get("pool", np.full(count_draws(draws), INFINITE_POOL_SIZE))
        compute_shift_leave_one_out(
            likelihood_data, self.build_chain_draws(draws), pool_sizes, self.rate_prior, log_densities, replicas, rng
        )

    def estimate_evidence(self, sample: Sample, settings: Settings) -> Evidence:
        return estimate_optima_evidence(self, sample, settings)

    # Sampling

    def start_chain(self, rng: np.random.Generator, prior_only: bool = False) -> OptimaChain:
        return OptimaChain.from_prior(self, rng, prior_only)

    def resume_chain(self, draw: Draws, rng: np.random.Generator) -> OptimaChain:
        return OptimaChain.from_draw(self, draw, rng)

    def name_draws(self, run: ChainRun) -> dict[str, np.ndarray]:
        return self.parameters.to_draws(run.u) | self.name_events(len(run.u), run.draw, run.events)

    def name_events(self, draw_count: int, draw_indices: np.ndarray, events: np.ndarray) -> dict[str, np.ndarray]:
        """Named draws from the concatenated event tables, whose rows belong to the draws `draw_indices`."""
        nodes, values = self.likelihood.sources[0][events[:, NODE].astype(int)], events[:, VALUES:]
        indices, has_optimum = events[:, OPTIMUM_INDEX].astype(int), events[:, OPTIMUM_INDEX] >= 0
        is_event = has_optimum & (nodes > 0)
        draws = self.name_locations(draw_count, draw_indices, nodes, is_event, events[:, CLASS].astype(int))
        sizes = pad_by_draw(draw_indices[is_event], values[is_event], draw_count)
        if self.pool_sizes.size:
            optima = np.zeros((draw_count, indices.max() + 1, self.likelihood.trait_count))
            optima[draw_indices[has_optimum], indices[has_optimum]] = values[has_optimum]
            optimum_indices = pad_by_draw(draw_indices[is_event], indices[is_event], draw_count)
            previous = find_inherited_values(self.spec.data.tree, draws["shift_node"], optimum_indices)
            sizes = sizes - np.take_along_axis(optima, previous[..., None], 1)
            draws |= {"optimum": optima, "shift_optimum": optimum_indices}
        squeeze = self.likelihood.squeeze_traits
        return draws | {"shift_size": squeeze(sizes), "root_optimum": squeeze(values[nodes == 0])}

    def collect_sample(self, runs: list[ChainRun], stats: Mapping[str, np.ndarray], settings: Settings) -> Sample:
        sums = np.swapaxes([run.accumulators for run in runs], 0, 1)
        probabilities = sums[..., self.likelihood.branches.nodes] / sums[..., :1]
        return self.complete_sample(self.name_draws(ChainRun.concatenate(runs)), probabilities, stats, settings)

    def read_posterior(self, posterior: "xr.Dataset", stats: Mapping[str, np.ndarray], settings: Settings) -> Sample:
        """The sizes of jumps are drawn from their conditional."""
        draws, shifts = self.parameters.read_posterior(posterior), posterior[self.events.name].to_numpy()
        classes = posterior["rate_class"].to_numpy() if self.rates.probability else np.zeros_like(shifts)
        if self.events.is_jump:
            optima, indices = np.empty((*shifts.shape[:2], 0, self.likelihood.trait_count)), np.zeros_like(shifts)
        else:
            optima, indices = posterior["optimum"].to_numpy().astype(float), posterior["optimum_index"].to_numpy()
        (imputed, observed, config), tables = build_sampler_inputs(self), []
        rng, latent = settings.rng(Stream.LATENT, 1), map(flatten_chains, (optima, indices, shifts, classes))
        for p, *values in zip(self.parameters.to_vectors(draws), *latent, strict=True):
            state = build_sampler_state(observed, build_branch_draw(config.branches.nodes, p, *map(np.array, values)))
            tables.append(draw_event_table(imputed, observed, p, *state, rng))
        draw_indices = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        draws |= self.name_events(len(tables), draw_indices, np.concatenate(tables))
        return self.complete_sample(draws, np.array([shifts.mean(1), (classes > 0).mean(1)]), stats, settings)

    def complete_sample(
        self, draws: dict[str, np.ndarray], probabilities: Any, stats: Mapping[str, np.ndarray], settings: Settings
    ) -> Sample:
        """Draw the pool's size from its conditional. `probabilities` are (events and rate shifts, chains, branches)."""
        series, branch_gap, pair_range = self.list_diagnostic_series(draws, probabilities), 0.0, 0.0
        if self.pool_sizes.size > 1:
            optimum_counts, rng = _count_optima(draws), settings.rng(Stream.LATENT)
            pairs = zip(series[0], optimum_counts, strict=True)
            draws["pool"] = np.array([sample_pool_size(self.pool_sizes, *counts, rng) for counts in pairs])
            series, pair_range = [*series, optimum_counts], compute_pair_range(self.spec.data, draws, settings.chains)
        elif self.pool_sizes.size:
            branch_gap = float(np.ptp(probabilities[0], axis=0).max())
        convergence = self.parameters.assess_convergence(draws, stats, settings.chains, series, branch_gap)
        convergence = convergence._replace(pair_gap=pair_range)
        return Sample(settings.chains, draws, convergence, stats, self.name_averages(probabilities))

    def define_variables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        import pymc as pm

        from ou_pymc.pymc_ops.multivariate import stack_slots
        from ou_pymc.pymc_ops.optima import SharedIndicators, SharedLayout, add_optimum_variables

        data, tree, layout = self.likelihood.likelihood_data, self.spec.data.tree, self.parameters.layout
        p = stack_slots(dict(layout.iterate_values(values)), layout.size)
        shifts = SharedIndicators(self.events.name, tree, p[data.offsets[EXPECTED]], dims="branch")
        pm.Deterministic(f"n_{self.events.name}s", shifts.sum())
        optima, indices = np.empty((0, self.likelihood.trait_count)), np.zeros(tree.num_nodes - 1, np.int64)
        if not self.events.is_jump:
            optima, indices = add_optimum_variables(data, tree, self.pool_sizes, p, values["separation"][0], shifts)
        return {
            "layout": SharedLayout(data, sampler_inputs=build_sampler_inputs(self)),
            "shared_events": (optima, indices, shifts),
        }

    # Adequacy

    def redraw_events(self, draws: Draws, rng: np.random.Generator) -> Draws:
        redrawn = self.redraw_locations(draws, draws["expected"], rng)
        if self.events.is_jump:
            return redrawn
        return {**redrawn, **draw_optima(self.likelihood, draws, redrawn["shift_node"], rng)}

    def compute_marginal_statistics(
        self, model: "Model", draws: Draws, traits: np.ndarray | None
    ) -> MarginalStatistics:
        return compute_directional_statistics(model, draws, traits)

    # Reporting

    @property
    def citations(self) -> list[str]:
        return ["Lineages may reach the same optimum, as in Ingram and Mahler 2013."] * self.events.is_convergent

    def extend_quantities(self, quantities: dict[str, Quantity], draws: Draws) -> dict[str, Quantity]:
        name, traits = get_event_scale(self.events).name, self.spec.data.traits
        quantities[name] = Quantity(name, draws[name], scale=Scale.LOG, parameter=True, minor=True)
        if self.parameters.is_free("expected") and np.ptp(draws["expected"]):
            quantities["expected"] = Quantity("expected", draws["expected"], scale=Scale.LOG, parameter=True)
        quantities = super().extend_quantities(quantities, draws)
        if not self.events.is_jump:
            axes = {"regime": self.spec.histories.regimes} | ({"trait": traits} if len(traits) > 1 else {})
            quantities["theta"] = Quantity.from_axes(
                "theta", draws["root_optimum"], axes, parameter=True, headline=True
            )
        if self.events.is_convergent:
            quantities = self.rates.extend_quantities(quantities, draws)  # A summary lists those counts first.
            quantities["n_optima"] = Quantity("n_optima", _count_optima(draws), scale=Scale.COUNT)
        return quantities

    def extend_priors(self, table: pd.DataFrame) -> pd.DataFrame:
        if self.events.is_jump:
            return self.describe_jumps(table, "like the drift of one tree height times jump_size")
        choices = self.parameters.priors.entries
        table = table.drop([each.label for each in choices if self.parameters.get_base_name(each.parameter) == "theta"])
        table.loc["optima"] = (
            "normal about the traits' means: what a lineage reaches in one tree height has the covariance of drift and "
            "noise, times separation squared"
        )
        if self.events.is_convergent:
            pool_sizes = format_list(list(map(str, POOL_SIZES)), 20)
            table.loc["sharing"] = f"a shift leads to any other of K optima, with K one of {pool_sizes}"
        return table

    def summarize_sharing(self, sample: Sample, settings: Settings) -> SharedOptimaResult | None:
        return SharedOptimaResult(self, sample, settings) if self.events.is_convergent else None

    def build_map(self, sample: Sample) -> ShiftMap:
        draws, data = sample.draws, self.spec.data
        expected_counts, root = self.parameters.draw_expected_counts(draws), draws["root_optimum"]
        if self.events.is_jump:
            return build_shared_shift_map(data, sample, expected_counts, event_name="jump", level="")
        start = 0 * root
        if self.spec.root == "free":
            start = self.likelihood.squeeze_traits(self.likelihood.compute_matrices(draws).x0[:, 0]) - root
        return build_shared_shift_map(data, sample, expected_counts, alpha=draws["alpha"], root_offset=start)


def _count_optima(draws: Draws) -> np.ndarray:
    return draws["shift_optimum"].max(1).clip(0) + 1
