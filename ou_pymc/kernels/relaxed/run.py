"""MCMC for the relaxed model: Gibbs sweeps over the shifts, alternating with a random walk on the parameters."""

import math
from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel
from ou_pymc.kernels.prior import Prior, allocate_prior_workspace, apply_prior
from ou_pymc.kernels.relaxed.branches import (
    Branches,
    RatePrior,
    ReferenceDistribution,
    compute_rate_placement_log_prior,
)
from ou_pymc.kernels.relaxed.gibbs import move_shifts
from ou_pymc.kernels.relaxed.methods import (
    ShiftIndicatorArrays,
    allocate_state,
    compute_collapsed_log_likelihood,
    sweep_classes,
    sweep_shifts,
)
from ou_pymc.kernels.relaxed.rates import compute_class_log_densities, move_classes, propose_class_rebase
from ou_pymc.kernels.scalar.process import EXPECTED_SHIFTS
from ou_pymc.kernels.walk import compute_log_reference, count_walk_steps, propose_walk_step, temper_log_ratio

RATE_SWEEP_INTERVAL = 4  # in sweeps; a sweep over the rates costs about this many sweeps over the optimum shifts


@inline
def compute_placement_log_prior(p: np.ndarray, shift_count: int, branch_count: int) -> float:
    """Return the log prior probability of one placement of `shift_count` shifts."""
    probability = p[EXPECTED_SHIFTS] / branch_count
    if not 0 < probability < 1:
        return -np.inf
    return shift_count * math.log(probability) + (branch_count - shift_count) * math.log1p(-probability)


@kernel
def run_shift_chain(
    data: Any,
    prior: Prior,
    rate_prior: RatePrior,
    branches: Branches,
    reference: ReferenceDistribution,
    u: np.ndarray,
    indicators: ShiftIndicatorArrays,
    step_matrix: np.ndarray,
    sweeps_per_draw: int,
    rng: np.random.Generator,
    draws: np.ndarray,
    log_ratios: np.ndarray,
    probabilities: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Advance `u` and `indicators`, writing a row of `draws` after every `sweeps_per_draw` sweeps.

    `log_ratios` receives the log ratio of posterior to reference, both unnormalized. `probabilities` accumulates each
    node's conditional probabilities of an optimum shift (row 0) and a rate shift (row 1). The kinds of optimum shift
    are equally probable under both the prior and the reference.

    Returns a row (draw, node, shift kind, rate class) for each branch with a shift, and the random walk's acceptance
    rate.
    """
    (shifted, classes), tempering = indicators, reference.tempering
    links, branch_count = data.forest.links[0], branches.nodes.size
    state, proposal_state = allocate_state(data, classes.size > 0), allocate_state(data, classes.size > 0)
    p, proposed_p, proposed_u, rebased = np.empty(prior.size), np.empty(prior.size), np.empty(u.size), classes.copy()
    work, walk_step_count = allocate_prior_workspace(prior), count_walk_steps(u.size)
    log_prior = apply_prior(prior, u, p, work)
    compute_collapsed_log_likelihood(data, p, indicators, state)
    shift_rows, entry_count, accepted_count = np.empty(32 * draws.shape[0], np.int64), 0, 0
    for draw in range(draws.shape[0]):
        for sweep_index in range(draw * sweeps_per_draw, (draw + 1) * sweeps_per_draw):
            prior_log_odds = math.log(p[EXPECTED_SHIFTS] / (branch_count - p[EXPECTED_SHIFTS]))
            with_rates = classes.size > 0 and sweep_index % RATE_SWEEP_INTERVAL == 0
            if with_rates:
                sweep_classes(
                    state, links, branches, indicators, prior_log_odds, rate_prior, reference, rng, probabilities[1]
                )
                move_classes(state, links, branches, indicators, reference, rng)
                compute_collapsed_log_likelihood(data, p, indicators, state)
            sweep_shifts(state, links, branches, indicators, prior_log_odds, reference, rng, probabilities[0])
            current_log_likelihood = move_shifts(state, links, branches, indicators, reference, rng)
            shift_count = np.count_nonzero(shifted)
            log_posterior = (
                log_prior
                + compute_placement_log_prior(p, shift_count, branch_count)
                + (current_log_likelihood if tempering.with_likelihood else 0.0)
            )
            for step in range(walk_step_count + 3 * with_rates):
                proposed_classes, class_log_ratio, class_change = (
                    classes,
                    0.0,
                    0.0 if step < walk_step_count else propose_class_rebase(branches, classes, rng, rebased),
                )
                if step < walk_step_count:
                    propose_walk_step(u, step_matrix, rng, proposed_u)
                elif class_change:
                    for c in range(u.size):
                        proposed_u[c] = u[c] + class_change * rate_prior.sigma2_direction[c]
                    proposed_classes = rebased
                    new = compute_class_log_densities(rebased, reference)
                    old = compute_class_log_densities(classes, reference)
                    class_log_ratio = tempering.inverse_temperature * (new[0] - old[0]) + (
                        1 - tempering.inverse_temperature
                    ) * (new[1] - old[1])
                else:
                    continue
                proposed_log_prior = apply_prior(prior, proposed_u, proposed_p, work)
                proposed_log_posterior = compute_collapsed_log_likelihood(
                    data, proposed_p, (shifted, proposed_classes), proposal_state
                )
                proposed_log_posterior = proposed_log_posterior if tempering.with_likelihood else 0.0
                proposed_log_posterior += proposed_log_prior + compute_placement_log_prior(
                    proposed_p, shift_count, branch_count
                )
                if rng.random() < math.exp(
                    class_log_ratio + temper_log_ratio(tempering, u, proposed_u, proposed_log_posterior - log_posterior)
                ):
                    state, proposal_state, p, proposed_p = proposal_state, state, proposed_p, p
                    log_prior, log_posterior, accepted_count = (
                        proposed_log_prior,
                        proposed_log_posterior,
                        accepted_count + (step < walk_step_count),
                    )
                    for c in range(u.size):
                        u[c] = proposed_u[c]
                    for node in range(0 if step < walk_step_count else classes.size):
                        classes[node] = rebased[node]

        for c in range(u.size):
            draws[draw, c] = u[c]
        class_log_prior, class_log_reference = compute_class_log_densities(classes, reference)
        class_log_prior += (
            compute_rate_placement_log_prior(rate_prior, np.count_nonzero(classes)) if classes.size else 0.0
        )
        log_ratios[draw] = log_posterior + class_log_prior - class_log_reference - compute_log_reference(tempering, u)
        for node in range(shifted.size):
            rate_class = classes[node] if classes.size else 0
            if shifted[node] or rate_class:
                if entry_count == shift_rows.size:
                    shift_rows = np.concatenate((shift_rows, shift_rows))
                (
                    shift_rows[entry_count],
                    shift_rows[entry_count + 1],
                    shift_rows[entry_count + 2],
                    shift_rows[entry_count + 3],
                ) = draw, node, shifted[node], rate_class
                entry_count += 4
                log_ratios[draw] -= reference.log_odds[node] * (shifted[node] > 0)
    return shift_rows[:entry_count].reshape(-1, 4), accepted_count / (
        max(walk_step_count, 1) * sweeps_per_draw * draws.shape[0]
    )
