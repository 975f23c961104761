"""The Gibbs chain of `RegimeHistory`, for the posterior and for the marginal likelihood."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from ou_pymc.core.draws import Sample, select_draws
from ou_pymc.core.settings import Settings
from ou_pymc.core.types import Evidence
from ou_pymc.kernels.hamiltonian import compute_log_target
from ou_pymc.kernels.markov.history import apply_history
from ou_pymc.kernels.markov.run import run_history_chain
from ou_pymc.kernels.scalar.events import NODE
from ou_pymc.kernels.walk import Tempering
from ou_pymc.samplers.gibbs import INITIAL_STEP_SIZE, Chain, ChainRun
from ou_pymc.samplers.hamiltonian import HamiltonianChain
from ou_pymc.samplers.tempering import estimate_tempered_evidence

if TYPE_CHECKING:
    from ou_pymc.latent.history.component import RegimeHistory


@dataclass
class HistoryChain(Chain):
    component: "RegimeHistory"
    history: np.ndarray
    tempering: Tempering

    @classmethod
    def from_state(
        cls,
        component: "RegimeHistory",
        u: np.ndarray,
        history: np.ndarray,
        rng: np.random.Generator,
        prior_only: bool = False,
    ) -> Self:
        return cls(
            component,
            u,
            INITIAL_STEP_SIZE * np.eye(u.size),
            rng,
            history,
            Tempering.for_posterior(u.size, not prior_only),
        )

    def run_chunk(self, draws: int, sweeps: int) -> ChainRun:
        component, u, log_ratios = self.component, np.empty((draws, self.u.size)), np.empty(draws)
        changes, self.history, acceptance_rate = run_history_chain(
            component.likelihood.likelihood_data, component.parameters.build_kernel_prior(), component.markov,
            component.level_directions, self.tempering, self.u, self.history, self.steps, sweeps, self.rng, u,
            log_ratios, self.leapfrog_steps, component.optimum_coordinates,
        )  # fmt: skip
        return ChainRun(u, acceptance_rate, log_ratios, np.cumsum(changes[:, NODE] == 0) - 1, changes, 0)


class HamiltonianHistoryChain(HamiltonianChain, HistoryChain):
    def compute_gradient(self, u: np.ndarray) -> np.ndarray:
        likelihood_data = apply_history(self.component.likelihood.likelihood_data, self.history)
        gradient = np.empty(u.size)
        compute_log_target(likelihood_data, self.component.parameters.build_kernel_prior(), self.tempering, u, gradient)
        return gradient


def estimate_history_evidence(component: "RegimeHistory", sample: Sample, settings: Settings) -> Evidence:
    """Estimate log p(traits | tip states). The reference distribution of the history is p(history | tip states)."""

    def resume_chain(row: int, u: np.ndarray, steps: np.ndarray, rng: np.random.Generator) -> HistoryChain:
        chain = component.resume_chain(select_draws(sample.draws, np.array([row])), rng)
        chain.u, chain.steps = u, steps
        return chain.prepare_resume()

    return estimate_tempered_evidence(component, sample, settings, resume_chain, max(sample.sweeps // 8, 2))
