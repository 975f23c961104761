"""MCMC for a trait with a sampled regime history, and quantities derived from its draws."""

import math
from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.kernels.binary_tree import LEAF, LENGTH, REGIME, Forest, build_binary_tree
from ou_pymc.kernels.hamiltonian import take_hamiltonian_step
from ou_pymc.kernels.markov.history import (
    FIXED_NODE_FRACTIONS,
    MarkovPrior,
    apply_history,
    build_rate_matrix,
    compute_node_states,
    compute_tip_regression,
    draw_history,
    draw_rates,
    exchange_components,
    exchange_root_component,
    exchange_with_optima,
    move_changes,
    uniformize_at_rates,
)
from ou_pymc.kernels.methods import (
    VALUE,
    allocate_work,
    compute_loo_residual,
    compute_tree_log_likelihood,
    propagate_from_root,
)
from ou_pymc.kernels.prior import Prior, allocate_prior_workspace, apply_prior
from ou_pymc.kernels.scalar.events import BRANCH_FRACTION, NEW_REGIME, NODE, STATE, get_parent, paint_links
from ou_pymc.kernels.scalar.gaussian_tree import compute_normal_logpdf
from ou_pymc.kernels.scalar.simulate import ProcessDraws, get_draw_links
from ou_pymc.kernels.walk import Tempering, compute_log_reference, count_walk_steps, propose_walk_step, temper_log_ratio

CHANGE_POSITION_COUNT = 8  # positions of a terminal branch's last change that leave-one-out sums over


@kernel
def run_history_chain(
    data: Any,
    prior: Prior,
    markov: MarkovPrior,
    level_directions: np.ndarray,
    tempering: Tempering,
    u: np.ndarray,
    history: np.ndarray,
    step_matrix: np.ndarray,
    sweeps_per_draw: int,
    rng: np.random.Generator,
    draws: np.ndarray,
    log_ratios: np.ndarray,
    leapfrog_steps: int | None,
    optima: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Advance `u` and `history`, writing a row of `draws` after every `sweeps_per_draw` sweeps.

    The rows of `level_directions` are the changes in `u` that increase all optima by one, and then each slope. Under
    weak mean reversion the root's regime determines the regression line of the whole tree, so a new root regime is
    proposed together with the move along these directions that preserves the tips' line.

    Under the reference, the history follows the Markov model given the tips. `log_ratios` receives the log ratio of
    posterior to reference. Unless `leapfrog_steps` is None, an HMC step replaces the random walk. `optima` holds the
    optima's coordinate indices if they can be integrated out, and is None otherwise.

    Returns the concatenated histories of the draws, the last history, and the acceptance rate of the updates of `u`.
    """
    base_links, node_count = data.forest.links[0], markov.times.size
    p, proposed_p, proposed_u = np.empty(prior.size), np.empty(prior.size), np.empty(u.size)
    work, proposal_work, registers, walk_step_count = (
        allocate_work(data),
        allocate_work(data),
        allocate_prior_workspace(prior),
        count_walk_steps(u.size),
    )
    log_prior, with_likelihood = apply_prior(prior, u, p, registers), tempering.with_likelihood
    log_posterior = log_prior + compute_tree_log_likelihood(
        data, p, 0, paint_links(base_links, node_count, history), history, work
    )
    uniformized, inverse_temperature = (
        uniformize_at_rates(markov, draw_rates(base_links, markov, history, rng)),
        tempering.inverse_temperature * with_likelihood,
    )
    history_rows, row_count, accepted_count = np.empty((16 * len(draws), 4)), 0, 0
    for draw in range(len(draws)):
        for sweep_index in range(draw * sweeps_per_draw, (draw + 1) * sweeps_per_draw):
            if sweep_index % len(FIXED_NODE_FRACTIONS) == len(FIXED_NODE_FRACTIONS) - 1:
                uniformized = uniformize_at_rates(markov, draw_rates(base_links, markov, history, rng))
            fixed_probability = (
                FIXED_NODE_FRACTIONS[sweep_index % len(FIXED_NODE_FRACTIONS)] if inverse_temperature else 0.0
            )
            proposal = draw_history(
                base_links,
                markov,
                uniformized,
                compute_node_states(base_links, markov, history),
                fixed_probability,
                rng,
            )
            exchanged = False
            if optima is not None:  # noqa: SIM102 - Numba prunes a branch only if this is its whole condition
                if inverse_temperature == 1:
                    history = exchange_with_optima(data, prior, optima, u, markov, history, proposal, rng)
                    exchanged = True
            if inverse_temperature and not exchanged and proposal[0, STATE] != history[0, STATE]:
                root_proposal = exchange_root_component(base_links, markov, history, proposal)
                links = paint_links(base_links, node_count, root_proposal)
                compute_tree_log_likelihood(data, p, 0, links, root_proposal, proposal_work)
                before, after = (
                    compute_tip_regression(data, p, history, work, rng),
                    compute_tip_regression(data, p, root_proposal, proposal_work, rng),
                )
                for c in range(u.size):
                    proposed_u[c] = u[c]
                    for row in range(len(level_directions)):
                        proposed_u[c] += (before[row] - after[row]) * level_directions[row, c]
                proposed_log_prior = apply_prior(prior, proposed_u, proposed_p, registers)
                proposed_log_posterior = proposed_log_prior + compute_tree_log_likelihood(
                    data, proposed_p, 0, links, root_proposal, proposal_work
                )
                if rng.random() < math.exp(
                    temper_log_ratio(tempering, u, proposed_u, proposed_log_posterior - log_posterior)
                ):
                    work, proposal_work, p, proposed_p, log_prior, history = (
                        proposal_work,
                        work,
                        proposed_p,
                        p,
                        proposed_log_prior,
                        root_proposal,
                    )
                    for c in range(u.size):
                        u[c] = proposed_u[c]
            if not exchanged:
                history = (
                    exchange_components(
                        data, p, markov, history, proposal, inverse_temperature, work, proposal_work, rng
                    )
                    if inverse_temperature
                    else proposal
                )
            if leapfrog_steps is not None:
                accepted_count += walk_step_count * take_hamiltonian_step(
                    apply_history(data, history), prior, tempering, u, step_matrix, leapfrog_steps, rng
                )
                log_prior = apply_prior(prior, u, p, registers)
            links = paint_links(base_links, node_count, history)
            log_posterior = log_prior + (
                compute_tree_log_likelihood(data, p, 0, links, history, work) if with_likelihood else 0.0
            )
            for _ in range(walk_step_count if leapfrog_steps is None else 0):
                propose_walk_step(u, step_matrix, rng, proposed_u)
                proposed_log_prior = apply_prior(prior, proposed_u, proposed_p, registers)
                proposed_log_posterior = proposed_log_prior + (
                    compute_tree_log_likelihood(data, proposed_p, 0, links, history, proposal_work)
                    if with_likelihood
                    else 0.0
                )
                if rng.random() < math.exp(
                    temper_log_ratio(tempering, u, proposed_u, proposed_log_posterior - log_posterior)
                ):
                    work, proposal_work, p, proposed_p = proposal_work, work, proposed_p, p
                    log_prior, log_posterior, accepted_count = (
                        proposed_log_prior,
                        proposed_log_posterior,
                        accepted_count + 1,
                    )
                    for c in range(u.size):
                        u[c] = proposed_u[c]

        for c in range(u.size):
            draws[draw, c] = u[c]
        log_ratios[draw] = log_posterior - compute_log_reference(tempering, u)
        while row_count + len(history) > len(history_rows):
            history_rows = np.concatenate((history_rows, history_rows))
        for row, column in np.ndindex(history.shape):
            history_rows[row_count + row, column] = history[row, column]
        row_count += len(history)
    return history_rows[:row_count], history, accepted_count / (max(walk_step_count, 1) * sweeps_per_draw * len(draws))


@kernel
def draw_conditional_rates(
    links: np.ndarray, markov: MarkovPrior, histories: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw the Markov rates from their exact conditional, one row for each of `histories`."""
    out = np.empty((len(histories), markov.kinds.max() + 1))
    for s in range(len(out)):
        for kind, rate in enumerate(draw_rates(links, markov, histories[s], rng)):
            out[s, kind] = rate
    return out


@kernel
def compute_state_frequencies(links: np.ndarray, markov: MarkovPrior, histories: np.ndarray) -> np.ndarray:
    """Return the fraction of `histories` in which each node is in each state; shape (nodes, states)."""
    counts = np.zeros(markov.allowed.shape)
    for history in histories:
        for node, state in enumerate(compute_node_states(links, markov, history)):
            counts[node, state] += 1
    return counts / len(histories)


@kernel
def compute_history_log_likelihoods(data: Any, draws: ProcessDraws) -> np.ndarray:
    work, out = allocate_work(data), np.empty(draws.members.size)
    for s in range(out.size):
        out[s] = compute_tree_log_likelihood(
            data, draws.p[s], 0, get_draw_links(data.forest, draws, s), draws.histories[s], work
        )
    return out


@kernel
def compute_history_leave_one_out(
    data: Any,
    draws: ProcessDraws,
    markov: MarkovPrior,
    rates: np.ndarray,
    out: np.ndarray,
    replicates: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Like `compute_leave_one_out`, with sampled histories.

    Only the held-out species informs the position of the last change on its terminal branch, so that position is summed
    over an evenly spaced grid that includes the sampled value.
    """
    node_count = data.forest.sizes[0]
    work, last_rows = allocate_work(data), np.empty(node_count, np.int64)
    for s in range(len(out)):
        p, history, links = draws.p[s], draws.histories[s].copy(), get_draw_links(data.forest, draws, s)
        compute_tree_log_likelihood(data, p, 0, links, history, work)
        propagate_from_root(data, links, node_count, work)
        states, exit_rates = (
            compute_node_states(links, markov, history),
            build_rate_matrix(markov, rates[s]).sum(axis=1),
        )
        last_rows[:] = 0
        for row in range(len(history)):
            last_rows[max(int(history[row, NODE]), 0)] = row
        for i in range(out.shape[1]):
            tip = links[LEAF, i]
            first = row = last_rows[tip]
            while row and history[first - 1, NODE] == tip:
                first -= 1
            low, position = history[row - 1, BRANCH_FRACTION] if first < row else 0.0, history[row, BRANCH_FRACTION]
            previous_state = int(history[row - 1, STATE]) if first < row else np.int64(states[get_parent(links, tip)])
            total = total_weight = 0.0
            for k in range(CHANGE_POSITION_COUNT if row else 1):
                weight = 1.0
                if row:
                    history[row, BRANCH_FRACTION] = low + (position - low + (1 - low) * k / CHANGE_POSITION_COUNT) % (
                        1 - low
                    )
                    move_changes(data, p, links, history, first, i, work)
                    time_shift = (history[row, BRANCH_FRACTION] - position) * markov.times[tip]
                    weight = math.exp((exit_rates[states[tip]] - exit_rates[previous_state]) * time_shift)
                residual, variance = compute_loo_residual(data, work, tip)
                log_predictive, total_weight = compute_normal_logpdf(residual, variance), total_weight + weight
                total = np.logaddexp(total, log_predictive + math.log(weight)) if k else log_predictive
                if replicates.size and (k == 0 or rng.random() * total_weight < weight):
                    replicates[s, i] = data.tips[VALUE, i] - residual + math.sqrt(variance) * rng.standard_normal()
            out[s, i] = total - math.log(total_weight) if row else total


@kernel
def expand_history(forest: Forest, species_count: int, history: np.ndarray, prune: bool) -> tuple[Forest, np.ndarray]:
    """Return a binary tree with a node at each change of `history`, and the node in `forest` of each of its nodes.

    This serves the kernels that do not take a history.
    """
    node_count, links = forest.sizes[0], paint_links(forest.links[0], forest.sizes[0], history)
    parent, offsets = np.zeros(node_count, np.int64), np.zeros(node_count + 1, np.int64)
    regimes, lengths = np.empty(node_count + len(history), np.int64), np.zeros(node_count + len(history))
    regimes[0], offsets[1], segment_count, row = links[REGIME, 0], 1, 1, 1
    for node in range(1, node_count):
        parent[node], start = get_parent(links, node), 0.0
        regimes[segment_count] = links[REGIME, parent[node]]
        while row < len(history) and history[row, NODE] == node:
            lengths[segment_count] = (history[row, BRANCH_FRACTION] - start) * forest.spans[0, LENGTH, node]
            regimes[segment_count + 1], start, segment_count, row = (
                history[row, NEW_REGIME],
                history[row, BRANCH_FRACTION],
                segment_count + 1,
                row + 1,
            )
        lengths[segment_count] = (1 - start) * forest.spans[0, LENGTH, node]
        offsets[node + 1] = segment_count = segment_count + 1
    tips, order = links[LEAF, :species_count].astype(np.int64), np.arange(species_count)
    links, spans, source = build_binary_tree(
        parent, offsets, regimes[:segment_count], lengths[:segment_count], tips, order, order, prune
    )
    return Forest(links.reshape(1, 4, -1), spans.reshape(1, 2, -1), np.full(1, source.size)), source
