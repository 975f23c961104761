"""Shifts in the optimum, or jumps, of one trait."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws, Quantity, Sample, flatten_chains
from ou_pymc.core.settings import Settings, Stream
from ou_pymc.core.spec import LikelihoodKind
from ou_pymc.core.types import Evidence, MarginalStatistics
from ou_pymc.kernels.prior import LOG_NORMAL
from ou_pymc.kernels.relaxed.branches import RatePrior
from ou_pymc.kernels.relaxed.draws import compute_collapsed_log_likelihoods
from ou_pymc.kernels.relaxed.messages import THETA
from ou_pymc.kernels.relaxed.methods import compute_relaxed_leave_one_out, draw_shift_sizes
from ou_pymc.kernels.scalar.events import CLASS_STEP
from ou_pymc.kernels.scalar.process import ALPHA, EXPECTED_SHIFTS, X0
from ou_pymc.kernels.scalar.simulate import ProcessDraws
from ou_pymc.kernels.vector.blocks import make_static_state
from ou_pymc.latent.events import EventComponent
from ou_pymc.latent.rates import count_events
from ou_pymc.latent.shift_map import ShiftMap, SlopeShifts
from ou_pymc.latent.shifts.chain import ShiftChain, estimate_shift_evidence
from ou_pymc.latent.shifts.statistics import compute_marginal_statistics
from ou_pymc.parameters.univariate import UnivariateParameters
from ou_pymc.samplers.gibbs import ChainRun

if TYPE_CHECKING:
    import xarray as xr

    from ou_pymc.model.model import Model


class BranchShifts(EventComponent):
    """The sampler and the likelihood marginalize the sizes, and the root optimum if its prior is normal.

    If slopes shift, the draws also have `shift_kind` and `shift_slope`, and `shift_size` is the intercept's change.
    """

    # Kernel inputs

    @cached_property
    def rate_prior(self) -> RatePrior:
        """The default prior of sigma2 is on the logarithm of a standard deviation."""
        if not isinstance(self.parameters, UnivariateParameters):
            return self.rates.build_prior(np.zeros(len(self.parameters.build_kernel_prior().coordinates)))
        is_rate = [(name, each.family) == ("sigma2", LOG_NORMAL) for name, _, each in self.parameters.priors.free]
        return self.rates.build_prior(np.array(is_rate, float) * CLASS_STEP / 2)

    @cached_property
    def pivots(self) -> np.ndarray:
        """For each node of the tree, the mean over its clade of each predictor whose slope shifts."""
        tree, observed = self.spec.data.tree, self.spec.data.observed
        rows = np.vstack([cast(UnivariateParameters, self.parameters).predictor_table[: self.slope_count], observed])
        sums = np.cumsum(np.pad(np.where(observed, rows, 0), ((0, 0), (1, 0))), axis=1)
        totals = sums[:, tree.tip_range[:, 1]] - sums[:, tree.tip_range[:, 0]]
        return (totals[:-1] / np.maximum(totals[-1], 1)).T

    @cached_property
    def collapsed(self) -> Any:
        """The kernels' data for the likelihood in which the sizes are marginalized."""
        likelihood_data = self.likelihood.likelihood_data
        if self.spec.likelihood_kind is LikelihoodKind.UNIVARIATE:
            return likelihood_data
        from ou_pymc.kernels.lines import regression_gibbs as gibbs

        state = make_static_state(2 + 2 * self.slope_count + self.spec.terms.latent)
        line = make_static_state(1 + self.slope_count)
        pivots = np.ascontiguousarray(self.pivots[self.likelihood.sources[0]])
        return gibbs.RegressionShiftData(likelihood_data, likelihood_data.forest, state, line, pivots)

    def build_collapsed_draws(self, draws: Draws) -> ProcessDraws:
        """With the events' branches and kinds, but neither their sizes nor the root optimum."""
        chain_draws = self.locate_events(self.likelihood.build_chain_draws(draws), draws)
        return chain_draws._replace(kinds=draws["shift_kind"]) if self.slope_count else chain_draws

    def add_to_chain(self, chain_draws: ProcessDraws, draws: Draws) -> ProcessDraws:
        p = chain_draws.p.copy()
        p[:, THETA] = draws["root_optimum"]
        nodes = self.likelihood.map_to_binary_tree(draws["shift_node"])
        slopes = {"kinds": draws["shift_kind"], "slope_shifts": draws["shift_slope"]} if self.slope_count else {}
        return chain_draws._replace(p=p, nodes=nodes, sizes=draws["shift_size"], **slopes)

    # Densities

    def compute_log_likelihoods(self, draws: Draws) -> np.ndarray:
        return compute_collapsed_log_likelihoods(self.collapsed, self.build_collapsed_draws(draws))

    def fill_pointwise(
        self, draws: Draws, log_densities: np.ndarray, replicas: np.ndarray, rng: np.random.Generator
    ) -> None:
        rate_prior = self.rates.build_prior(np.empty(0))
        compute_relaxed_leave_one_out(
            self.collapsed, self.build_collapsed_draws(draws), rate_prior, log_densities, replicas, rng
        )

    def estimate_evidence(self, sample: Sample, settings: Settings) -> Evidence:
        return estimate_shift_evidence(self, sample, settings)

    # Sampling

    def start_chain(self, rng: np.random.Generator, prior_only: bool = False) -> ShiftChain:
        return ShiftChain.from_prior(self, rng, prior_only)

    def resume_chain(self, draw: Draws, rng: np.random.Generator) -> ShiftChain:
        return ShiftChain.from_draw(self, draw, rng)

    def collect_sample(self, runs: list[ChainRun], stats: Mapping[str, np.ndarray], settings: Settings) -> Sample:
        run, sums = ChainRun.concatenate(runs), np.swapaxes([each.accumulators for each in runs], 0, 1)
        nodes, kinds, classes = run.events.T
        locations = self.name_locations(len(run.u), run.draw, self.likelihood.sources[0][nodes], kinds, classes)
        probabilities = sums[..., self.likelihood.branches.nodes] / sums[..., :1]
        return self._complete_sample(self.parameters.to_draws(run.u) | locations, probabilities, stats, settings)

    def read_posterior(self, posterior: "xr.Dataset", stats: Mapping[str, np.ndarray], settings: Settings) -> Sample:
        kinds = posterior[self.parameters.get_event_variable(self.events.name)].to_numpy()
        classes = posterior["rate_class"].to_numpy() if self.rates.probability else np.zeros_like(kinds)
        draws = self.parameters.read_posterior(posterior) | self.name_dense_locations(
            flatten_chains(kinds), flatten_chains(classes)
        )
        return self._complete_sample(draws, np.array([(kinds > 0).mean(1), (classes > 0).mean(1)]), stats, settings)

    def _complete_sample(
        self, draws: Draws, probabilities: Any, stats: Mapping[str, np.ndarray], settings: Settings
    ) -> Sample:
        """Draw the sizes from their conditional. `probabilities` are (events and rate shifts, chains, branches)."""

        def draw_block(block: Draws, rows: slice) -> tuple[np.ndarray, ...]:
            rng = settings.rng(Stream.LATENT, rows.start)
            return draw_shift_sizes(self.collapsed, self.build_collapsed_draws(block), not settings.prior_only, rng)

        roots, sizes, slopes = map(np.concatenate, zip(*self.likelihood.map_blocks(draw_block, draws), strict=True))
        draws = {**draws, "shift_size": sizes, "root_optimum": roots}
        draws |= {"shift_slope": slopes} if self.slope_count else {}
        # Shifts in the optimum are the result, so their probabilities must agree closely.
        branch_gap = 0.0 if self.events.is_jump else float(np.ptp(probabilities[0], axis=0).max())
        series = [*self.list_diagnostic_series(draws, probabilities), roots]
        convergence = self.parameters.assess_convergence(draws, stats, settings.chains, series, branch_gap)
        return Sample(settings.chains, draws, convergence, stats, self.name_averages(probabilities))

    def define_variables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        import pymc as pm

        from ou_pymc.pymc_ops.relaxed import ShiftIndicators, ShiftKinds, ShiftSizes

        tree, distribution = self.spec.data.tree, ShiftKinds if self.slope_count else ShiftIndicators
        shifts = distribution(self.events.name, tree, values["expected"][0], dims="branch")
        pm.Deterministic(f"n_{self.events.name}s", pm.math.gt(shifts, 0).sum())
        return {"shifts": shifts, "shift_sizes": ShiftSizes("y_sizes", tree.num_nodes * (1 + self.slope_count))}

    # Adequacy

    def redraw_events(self, draws: Draws, rng: np.random.Generator) -> Draws:
        draws = self.redraw_locations(draws, self.parameters.to_vectors(draws)[:, EXPECTED_SHIFTS], rng)
        _, sizes, slopes = draw_shift_sizes(self.collapsed, self.build_collapsed_draws(draws), False, rng)
        return {**draws, "shift_size": sizes} | ({"shift_slope": slopes} if self.slope_count else {})

    def compute_marginal_statistics(
        self, model: "Model", draws: Draws, traits: np.ndarray | None
    ) -> MarginalStatistics:
        return compute_marginal_statistics(model.build_chains(draws), traits)

    # Reporting

    def extend_quantities(self, quantities: dict[str, Quantity], draws: Draws) -> dict[str, Quantity]:
        if isinstance(self.parameters, UnivariateParameters) and not self.parameters.is_free("expected"):
            del quantities["expected"]
        if self.slope_count:
            quantities["slope_sd"] = replace(quantities["slope_sd"], minor=True)
            quantities |= count_events("n_slope_shifts", draws["shift_kind"] - 2)
        return super().extend_quantities(quantities, draws)

    def extend_priors(self, table: pd.DataFrame) -> pd.DataFrame:
        return self.describe_jumps(table, "normal with sd jump_sd") if self.events.is_jump else table

    def build_map(self, sample: Sample) -> ShiftMap:
        draws, data = sample.draws, self.spec.data
        expected_counts = self.parameters.draw_expected_counts(draws)
        if self.events.is_jump:
            shifts = ShiftMap.from_jumps(data, sample, expected_counts)
        else:
            p, shifts = self.parameters.to_vectors(draws), ShiftMap.from_optimum_shifts(data, sample, expected_counts)
            shifts = replace(
                shifts, alpha=p[:, ALPHA], root_offset=(p[:, X0] - shifts.root) * (self.spec.root == "free")
            )
        if not self.slope_count:
            return shifts
        # Sizes are reported at the clade's mean predictors, and levels at the means over all species.
        means, slopes = self.pivots[0], draws["shift_slope"]
        slope_shifts = SlopeShifts(self.spec.terms.labels, draws["shift_kind"] & 2 > 0, slopes, self.pivots - means)
        return replace(
            shifts,
            sizes=shifts.sizes + slopes @ means,
            root=shifts.root + draws["beta"] @ means,
            slope_shifts=slope_shifts,
        )
