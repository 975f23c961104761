"""The Gibbs chain of `SharedOptima`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from ou_pymc.core.draws import Draws
from ou_pymc.kernels.conditional.state import SamplerInputs, build_sampler_state
from ou_pymc.kernels.hamiltonian import compute_log_target
from ou_pymc.kernels.optima.optima_mcmc import DRAW, OptimaSamplerConfig, run_optima_mcmc
from ou_pymc.kernels.optima.shift_likelihood import MismatchPenalty, ShiftData, ShiftIndicators
from ou_pymc.kernels.traits.multivariate_data import MultivariateData
from ou_pymc.kernels.walk import Tempering
from ou_pymc.likelihoods.multivariate import use_vector_state
from ou_pymc.samplers.gibbs import INITIAL_STEP_SIZE, ChainRun
from ou_pymc.samplers.hamiltonian import HamiltonianChain

if TYPE_CHECKING:
    from ou_pymc.latent.optima.component import SharedOptima

# These mix slowly given the optima, so they also have Metropolis updates with the optima marginalized.
COLLAPSED_PARAMETERS = "alpha", "separation", "log_noise_ratio", "x0", "expected"
NEGLIGIBLE_ERROR = 1e-4  # an error variance relative to the trait's, such as that of rounding
IMPUTATION_INTERVAL, LONG_IMPUTATION_INTERVAL = 2, 16  # in sweeps; the latter if only negligible errors are imputed
MIN_CORRELATION = 0.3  # among warm-up draws, for a proposal direction to include a coordinate


def build_sampler_inputs(component: "SharedOptima", prior_only: bool = False) -> SamplerInputs:
    """Missing values start at the traits' means."""
    likelihood = component.likelihood
    likelihood_data, d, branches = likelihood.likelihood_data, likelihood.trait_count, likelihood.branches
    tips, is_unobserved = likelihood_data.tips.copy(), np.isnan(likelihood_data.tips[:d]).all(0) | prior_only
    tips[:d] = np.where(np.isnan(tips[:d]), np.nanmean(tips[:d], axis=1, keepdims=True), tips[:d])
    tips[:d, is_unobserved], tips[d : 2 * d] = np.nan, 0.0
    imputed = likelihood_data._replace(tips=tips, state=None)
    is_complete = prior_only or np.array_equal(tips, likelihood_data.tips, equal_nan=True)
    errors, variances = likelihood_data.tips[d : 2 * d].max(1), np.nanvar(likelihood_data.tips[:d], axis=1)
    is_nearly_exact = likelihood.is_present.all() and (errors < NEGLIGIBLE_ERROR * variances).all()
    interval = LONG_IMPUTATION_INTERVAL if is_nearly_exact else IMPUTATION_INTERVAL
    penalty = MismatchPenalty(0.0, *np.zeros((2, branches.is_original.size), np.int8))
    config = OptimaSamplerConfig(branches, component.rate_prior, component.pool_sizes, penalty, interval)
    return SamplerInputs(imputed, imputed if is_complete else use_vector_state(likelihood_data), config)


@dataclass
class OptimaChain(HamiltonianChain):
    component: "SharedOptima"
    state: ShiftData  # with missing values and measurement errors imputed
    data: MultivariateData
    config: OptimaSamplerConfig
    proposal_directions: np.ndarray

    @classmethod
    def from_state(
        cls,
        component: "SharedOptima",
        u: np.ndarray,
        shift_indicators: ShiftIndicators,
        deviations: np.ndarray,
        rng: np.random.Generator,
        prior_only: bool = False,
    ) -> Self:
        imputed, data, config = build_sampler_inputs(component, prior_only)
        steps = INITIAL_STEP_SIZE * np.eye(u.size)
        state = ShiftData(imputed, shift_indicators, deviations, config.branches.nodes.size)
        return cls(component, u, steps, rng, state, data, config, steps[_find_collapsed_coordinates(component)])

    @classmethod
    def from_prior(cls, component: "SharedOptima", rng: np.random.Generator, prior_only: bool = False) -> Self:
        node_count = int(component.likelihood.likelihood_data.forest.sizes[0])
        shift_indicators = ShiftIndicators(
            np.zeros(node_count, np.uint32), np.zeros(node_count, np.int8), np.zeros(node_count, np.int8)
        )
        deviations = np.zeros((min(component.pool_sizes.size, 1), component.likelihood.trait_count))
        chain = cls.from_state(
            component, component.parameters.draw_start(rng), shift_indicators, deviations, rng, prior_only
        )
        # Start without rate shifts, or shifts next to the root would compensate for a poor start and then persist.
        chain.config = chain.config._replace(rates=component.rate_prior._replace(probability=0.0))
        chain.prepare_resume()
        chain.config = chain.config._replace(rates=component.rate_prior)
        return chain

    @classmethod
    def from_draw(cls, component: "SharedOptima", draw: Draws, rng: np.random.Generator) -> Self:
        shift_indicators, deviations = build_sampler_state(
            component.likelihood.likelihood_data, component.build_chain_draws(draw)
        )
        return cls.from_state(
            component, component.parameters.compute_coordinates(draw)[0], shift_indicators, deviations, rng
        ).prepare_resume()

    def compute_gradient(self, u: np.ndarray) -> np.ndarray:
        gradient = np.empty(u.size)
        compute_log_target(
            self.state, self.component.parameters.build_kernel_prior(), Tempering.for_posterior(u.size), u, gradient
        )
        return gradient

    def adapt_to_draws(self, u: np.ndarray) -> None:
        """Each collapsed coordinate's proposal also moves the coordinates that are correlated with it."""
        sd = u.std(0) + 1e-9
        correlations = (u - u.mean(0)).T @ (u - u.mean(0)) / len(u) / sd / sd[:, None]
        if len(u) > 100:
            directions = np.where(np.abs(correlations) > MIN_CORRELATION, correlations, 0) * sd
            self.proposal_directions = np.ascontiguousarray(directions[_find_collapsed_coordinates(self.component)])

    def run_chunk(self, draws: int, sweeps: int) -> ChainRun:
        """For events and rate shifts it counts the sweeps in which each node has one and, at the root, all sweeps."""
        u, mismatches = np.empty((draws, self.u.size)), np.empty(draws)
        sums = np.zeros((2, self.state.shift_indicators.optimum_indices.size))
        events, deviations, acceptance_rate = run_optima_mcmc(
            self.state, self.data, self.component.parameters.build_kernel_prior(), self.config,
            Tempering.for_posterior(self.u.size), self.u, self.steps, self.leapfrog_steps, self.proposal_directions,
            sweeps, self.rng, u, mismatches, sums,
        )  # fmt: skip
        self.state, sums[:, 0] = self.state._replace(deviations=deviations), draws * sweeps
        return ChainRun(u, acceptance_rate, mismatches, events[:, DRAW].astype(int), events, sums)


def _find_collapsed_coordinates(component: "SharedOptima") -> list[int]:
    base_names = (component.parameters.get_base_name(name) for name, _, _ in component.parameters.priors.free)
    return [index for index, name in enumerate(base_names) if name in COLLAPSED_PARAMETERS]
