"""The Gibbs chain of `BranchShifts`, for the posterior and for the marginal likelihood."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import scipy

from ou_pymc.core.draws import Draws, Sample
from ou_pymc.core.settings import Settings
from ou_pymc.core.types import Evidence
from ou_pymc.kernels.prior import apply_prior_to_draws
from ou_pymc.kernels.relaxed.branches import ReferenceDistribution
from ou_pymc.kernels.relaxed.rates import ShiftIndicatorArrays
from ou_pymc.kernels.relaxed.run import RATE_SWEEP_INTERVAL, run_shift_chain
from ou_pymc.kernels.scalar.events import CLASS_COUNT, CLASS_WEIGHTS, expand_rate_classes
from ou_pymc.kernels.scalar.process import EXPECTED_SHIFTS
from ou_pymc.kernels.scalar.simulate import ProcessDraws
from ou_pymc.kernels.walk import Tempering
from ou_pymc.parameters.priors import draw_dispersed_start
from ou_pymc.samplers.gibbs import INITIAL_STEP_SIZE, Chain, ChainRun
from ou_pymc.samplers.tempering import estimate_tempered_evidence

if TYPE_CHECKING:
    from ou_pymc.latent.shifts.component import BranchShifts


@dataclass
class ShiftChain(Chain):
    component: "BranchShifts"
    shift_indicators: ShiftIndicatorArrays
    tempering: Tempering
    reference_log_odds: tuple[np.ndarray, np.ndarray]  # of each node's event and of its rate classes

    @classmethod
    def from_prior(cls, component: "BranchShifts", rng: np.random.Generator, prior_only: bool = False) -> Self:
        prior, is_branch = (
            component.parameters.build_kernel_prior(prior_only),
            component.likelihood.branches.is_original,
        )
        u = draw_dispersed_start(prior, rng)
        probability = apply_prior_to_draws(prior, u[None])[0][0, EXPECTED_SHIFTS] / is_branch.sum()
        kinds, classes = (is_branch & (rng.random(is_branch.size) < probability)).astype(np.int8), np.zeros(0, np.int8)
        if component.rates.probability:
            classes = (is_branch * component.rates.draw_prior_classes(is_branch.shape, rng)).astype(np.int8)
        return cls.from_state(component, u, (kinds, classes), rng, prior_only)

    @classmethod
    def from_draw(cls, component: "BranchShifts", draw: Draws, rng: np.random.Generator) -> Self:
        shift_indicators = _build_indicators(component, component.build_collapsed_draws(draw), 0)
        return cls.from_state(component, component.parameters.compute_coordinates(draw)[0], shift_indicators, rng)

    @classmethod
    def from_state(
        cls,
        component: "BranchShifts",
        u: np.ndarray,
        shift_indicators: ShiftIndicatorArrays,
        rng: np.random.Generator,
        prior_only: bool = False,
    ) -> Self:
        tempering, log_odds, class_log_odds = ReferenceDistribution.for_posterior(
            shift_indicators[0].size, u.size, not prior_only
        )
        return cls(
            component,
            u,
            INITIAL_STEP_SIZE * np.eye(u.size),
            rng,
            shift_indicators,
            tempering,
            (log_odds, class_log_odds),
        )

    def run_chunk(self, draws: int, sweeps: int) -> ChainRun:
        """For events and for rate shifts it sums the nodes' probabilities and, at the root, the number of sweeps."""
        component, sums = self.component, np.zeros((2, self.shift_indicators[0].size))
        u, log_ratios = np.empty((draws, self.u.size)), np.empty(draws)
        events, acceptance_rate = run_shift_chain(
            component.collapsed, component.parameters.build_kernel_prior(not self.tempering.with_likelihood),
            component.rate_prior, component.likelihood.branches,
            ReferenceDistribution(self.tempering, *self.reference_log_odds), self.u, self.shift_indicators,
            self.steps, sweeps,
            self.rng, u, log_ratios, sums,
        )  # fmt: skip
        sums[:, 0] = draws * sweeps, -(-draws * sweeps // RATE_SWEEP_INTERVAL)
        return ChainRun(u, acceptance_rate, log_ratios, events[:, 0], events[:, 1:], sums)


def _build_indicators(component: "BranchShifts", draws: ProcessDraws, row: int) -> ShiftIndicatorArrays:
    """Each node's kind of event and rate class in one draw."""
    node_count, is_event = component.likelihood.branches.is_original.size, draws.nodes[row] >= 0
    kinds = np.zeros(node_count, np.int8)
    kinds[draws.nodes[row, is_event]] = draws.kinds[row, is_event] if component.slope_count else 1
    return kinds, expand_rate_classes(draws.rates[row], node_count)


def estimate_shift_evidence(component: "BranchShifts", sample: Sample, settings: Settings) -> Evidence:
    """In the reference distribution the branches shift independently, with their posterior probabilities."""
    branches, draws = component.likelihood.branches, component.build_collapsed_draws(sample.draws)
    node_count, min_probability = branches.is_original.size, 1e-3 / branches.nodes.size
    log_odds, class_log_odds = np.zeros(node_count), np.zeros((node_count, CLASS_COUNT + 1))
    log_odds[branches.nodes] = scipy.special.logit(np.clip(sample.averages["shift"].mean(0), min_probability, 0.99))
    log_constant = -np.logaddexp(0, log_odds[branches.nodes]).sum()
    if component.rates.probability:
        class_counts = np.tile(3 * CLASS_WEIGHTS[1:], (node_count, 1))
        nodes, classes = draws.rates[draws.rates[..., 0] >= 0].T
        np.add.at(class_counts, (nodes, classes - 1), 1)
        class_log_odds[:, 1:] = np.log(class_counts / class_counts.sum(1, keepdims=True))
        probabilities = np.clip(sample.averages["rate_shift"].mean(0), min_probability, 0.99)
        class_log_odds[branches.nodes, 1:] += scipy.special.logit(probabilities)[:, None]
        log_constant += np.log1p(-probabilities).sum()

    def resume_chain(row: int, u: np.ndarray, steps: np.ndarray, rng: np.random.Generator) -> ShiftChain:
        shift_indicators = _build_indicators(component, draws, row)
        return ShiftChain(
            component, u, steps, rng, shift_indicators, Tempering.for_posterior(u.size), (log_odds, class_log_odds)
        )

    return estimate_tempered_evidence(
        component, sample, settings, resume_chain, max(sample.sweeps // 32, 1), log_constant
    )
