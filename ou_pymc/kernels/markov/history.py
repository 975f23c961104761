"""Joint sampling of the regime history and the trait, in linear time.

A proposal history is drawn from the Markov model, given the tips and the states of some fixed nodes. It differs from
the current history in connected components. Exchanging one component preserves the product of their prior densities, so
it is accepted on the trait likelihood alone, which the Gaussian messages give in constant time. A component may be one
branch or the whole backbone.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel, method, to_signed
from ou_pymc.kernels.binary_tree import CHILD, LEAF
from ou_pymc.kernels.markov.paths import (
    UniformizedChain,
    draw_changes,
    draw_end_state,
    draw_event_count,
    draw_root_state,
    uniformize_chain,
)
from ou_pymc.kernels.methods import compute_tree_log_likelihood
from ou_pymc.kernels.scalar.events import (
    BRANCH_FRACTION,
    NEW_REGIME,
    NODE,
    STATE,
    compose_branch_transition,
    fill_history_transitions,
    fill_node_states,
    get_parent,
    paint_links,
)
from ou_pymc.kernels.scalar.gaussian_tree import (
    OUT_MEAN,
    OUT_VAR,
    A,
    B,
    M,
    S,
    V,
    compute_innovation,
    condition_on_observation,
    predict_node,
    propagate_to_parent,
    simulate_nodes,
    update_fork_observation,
)
from ou_pymc.kernels.scalar.likelihood import LikelihoodData

FIXED_NODE_FRACTIONS = (0.0, 0.3, 0.6, 0.85)  # used cyclically; fixing more nodes gives smaller components
MAX_COMPONENTS = 12  # expected proposals per sweep, if each costs a pass over the whole tree


class MarkovPrior(NamedTuple):
    """The Markov model on a binary tree. Each transition rate has an exponential prior."""

    allowed: np.ndarray  # (nodes, states): 1 where a node may be in a state
    times: np.ndarray  # each branch's length in tree heights
    kinds: np.ndarray  # (states, states): index of the rate of each transition, or -1
    mean_rate: float
    regimes: np.ndarray  # regime of each state
    euler_tour: np.ndarray  # from `build_euler_tour`


@kernel
def build_rate_matrix(markov: MarkovPrior, rates: np.ndarray) -> np.ndarray:
    matrix = np.zeros(markov.kinds.shape)
    for i, j in np.ndindex(matrix.shape):
        matrix[i, j] = rates[markov.kinds[i, j]] if markov.kinds[i, j] >= 0 else 0.0
    return matrix


@kernel
def compute_node_states(links: np.ndarray, markov: MarkovPrior, history: np.ndarray) -> np.ndarray:
    states = np.empty(markov.times.size, np.uint32)
    fill_node_states(links, states.size, history, STATE, states)
    return states


@kernel
def compute_rate_posterior(
    links: np.ndarray, markov: MarkovPrior, history: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the shape and inverse scale of each rate's gamma distribution given `history`."""
    states, dwell_times = compute_node_states(links, markov, history), np.zeros(len(markov.kinds))
    shape, exposure = np.ones(markov.kinds.max() + 1), np.full(markov.kinds.max() + 1, 1 / markov.mean_rate)
    row = 1
    for node in range(1, states.size):
        state, start = to_signed(states[get_parent(links, node)]), 0.0
        while row < len(history) and history[row, NODE] == node:
            dwell_times[state] += (history[row, BRANCH_FRACTION] - start) * markov.times[node]
            shape[markov.kinds[state, int(history[row, STATE])]] += 1
            state, start, row = int(history[row, STATE]), history[row, BRANCH_FRACTION], row + 1
        dwell_times[state] += (1 - start) * markov.times[node]
    for i, j in np.ndindex(markov.kinds.shape):
        if markov.kinds[i, j] >= 0:
            exposure[markov.kinds[i, j]] += dwell_times[i]
    return shape, exposure


@kernel
def compute_history_log_prior(links: np.ndarray, markov: MarkovPrior, history: np.ndarray) -> float:
    """Return the log-density of `history` and the tip states, with rates integrated out and time in tree heights."""
    for node, state in enumerate(compute_node_states(links, markov, history)):
        if not markov.allowed[node, state]:
            return -np.inf
    (shape, exposure), total = compute_rate_posterior(links, markov, history), -math.log(len(markov.kinds))
    for kind in range(shape.size):
        total += math.lgamma(shape[kind]) - shape[kind] * math.log(exposure[kind]) - math.log(markov.mean_rate)
    return total


@kernel
def draw_rates(links: np.ndarray, markov: MarkovPrior, history: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    shape, exposure = compute_rate_posterior(links, markov, history)
    for kind in range(shape.size):
        shape[kind] = rng.standard_gamma(shape[kind]) / exposure[kind]
    return shape


@kernel
def uniformize_at_rates(markov: MarkovPrior, rates: np.ndarray) -> UniformizedChain:
    return uniformize_chain(build_rate_matrix(markov, rates), markov.times)


@inline
def append_change(
    rows: np.ndarray, row_count: int, node: int, fraction: float, state: int, markov: MarkovPrior
) -> np.ndarray:
    if row_count == len(rows):
        rows = np.concatenate((rows, rows))
    rows[row_count, NODE], rows[row_count, BRANCH_FRACTION] = node, fraction
    rows[row_count, STATE], rows[row_count, NEW_REGIME] = state, markov.regimes[state]
    return rows


@kernel
def draw_history(
    links: np.ndarray,
    markov: MarkovPrior,
    uniformized: UniformizedChain,
    states: np.ndarray,
    fixed_probability: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw a history given the tips, fixing each node at its entry in `states` with `fixed_probability`."""
    partial_likelihoods, node_count, state_count = markov.allowed.copy(), markov.times.size, len(markov.kinds)
    for node in range(node_count - 1, -1, -1):
        is_fixed, largest = fixed_probability > 0 and rng.random() < fixed_probability, 0.0
        for j in range(state_count):
            partial_likelihoods[node, j] = 0.0 if is_fixed and j != states[node] else partial_likelihoods[node, j]
            largest = max(largest, partial_likelihoods[node, j])
        parent, scale = get_parent(links, max(node, 1)), 1 / largest
        for i in range(state_count if node else 0):
            total = 0.0
            for j in range(state_count):
                total += uniformized.transition[node, i, j] * partial_likelihoods[node, j]
            partial_likelihoods[parent, i] *= total * scale

    new_states = np.empty(node_count, np.int64)
    new_states[0] = draw_root_state(rng, partial_likelihoods)
    rows, row_count = append_change(np.empty((64, 4)), 0, 0, 0.0, new_states[0], markov), 1
    for node in range(1, node_count):
        start = new_states[get_parent(links, node)]
        end = new_states[node] = draw_end_state(rng, uniformized, node, start, partial_likelihoods)
        event_count = draw_event_count(rng, uniformized, node, start, end)
        if event_count:
            for fraction, state in draw_changes(rng, uniformized.powers, start, end, event_count):
                rows, row_count = append_change(rows, row_count, node, fraction, int(state), markov), row_count + 1
    return rows[:row_count]


@method
def compute_tip_regression(data: Any, p: np.ndarray, history: np.ndarray, work: Any, rng: np.random.Generator) -> Any:
    """Return the species' mean expected value at the means of the direct predictors, followed by the mean slopes on
    those predictors if they can differ.

    Requires `compute_tree_log_likelihood`.
    """


@compute_tip_regression.register(LikelihoodData)
@kernel
def compute_tip_mean(
    data: LikelihoodData, p: np.ndarray, history: np.ndarray, work: np.ndarray, rng: Any
) -> np.ndarray:
    links, node_count, total = data.forest.links[0], data.forest.sizes[0], 0.0
    means = np.empty(node_count)
    simulate_nodes(links, node_count, work, np.zeros(node_count), means)
    for i in range(data.tips.shape[1]):
        total += means[links[LEAF, i]]
    return np.full(1, total / data.tips.shape[1])


@method
def apply_history(data: Any, history: np.ndarray) -> Any:
    """Return the likelihood data on a binary tree that is painted with `history`."""


@method
def move_changes(data: Any, p: np.ndarray, links: np.ndarray, history: np.ndarray, row: int, i: int, work: Any) -> Any:
    """Update `work` for `compute_loo_residual` after moving the changes on the terminal branch of species `i`.

    Those changes start at `history[row]`.
    """


@move_changes.register(LikelihoodData)
@inline
def move_scalar_changes(
    data: LikelihoodData, p: np.ndarray, links: np.ndarray, history: np.ndarray, row: int, i: int, work: np.ndarray
) -> None:
    tip, spans = links[LEAF, i], data.forest.spans[0]
    work[A, tip], work[B, tip], work[V, tip], _ = compose_branch_transition(data.process, p, links, spans, history, row)


@inline
def compute_normal_log_ratio(new: tuple[float, float], old: tuple[float, float]) -> float:
    """Return the normal log-density of `new` minus that of `old`; each is (squared z-score, variance)."""
    return 0.5 * (old[0] - new[0] + math.log(old[1] / new[1]))


@inline
def compute_squared_innovation(work: np.ndarray, node: int) -> tuple[float, float]:
    residual, variance = compute_innovation(work, node)
    return residual * residual / variance, variance


@inline
def copy_rows(source: np.ndarray, target: np.ndarray, node: int, first: int, last: int) -> None:
    for row in range(first, last + 1):
        target[row, node] = source[row, node]


@inline
def find_components(
    links: np.ndarray, markov: MarkovPrior, history: np.ndarray, proposal: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return masks of the nodes at which `history` and `proposal` differ, and at which a component starts.

    A component starts on a branch that has a change and whose parent has the same state in both.
    """
    differs = compute_node_states(links, markov, history) != compute_node_states(links, markov, proposal)
    starts = np.zeros(differs.size, np.bool_)
    for rows in (history, proposal):
        for row in range(1, len(rows)):
            starts[int(rows[row, NODE])] = not differs[get_parent(links, int(rows[row, NODE]))]
    return differs, starts


@method
def exchange_components(
    data: Any,
    p: np.ndarray,
    markov: MarkovPrior,
    history: np.ndarray,
    proposal: np.ndarray,
    inverse_temperature: float,
    work: Any,
    proposal_work: Any,
    rng: np.random.Generator,
) -> Any:
    """Return `history` with the accepted components of `proposal`, excluding the root's component.

    `work` must hold the messages of `history`. Both `work` and `proposal_work` are overwritten.
    """


@method
def exchange_with_optima(
    data: Any,
    prior: Any,
    optima: np.ndarray,
    u: np.ndarray,
    markov: MarkovPrior,
    history: np.ndarray,
    proposal: np.ndarray,
    rng: Any,
) -> Any:
    """Like `exchange_components` at inverse temperature 1, for every component, with the optima integrated out.

    The coordinates `u[optima]` are then redrawn.
    """


@kernel
def exchange_by_density(
    data: Any,
    p: np.ndarray,
    markov: MarkovPrior,
    history: np.ndarray,
    proposal: np.ndarray,
    inverse_temperature: float,
    work: Any,
    proposal_work: Any,
    rng: np.random.Generator,
) -> np.ndarray:
    """Implement `exchange_components` by full likelihood evaluations, if a change has effects beyond the messages."""
    links, node_count = data.forest.links[0], markov.times.size
    (differs, starts), from_proposal = find_components(links, markov, history, proposal), np.zeros(node_count, np.bool_)
    current_log_likelihood, probability = (
        compute_tree_log_likelihood(data, p, 0, paint_links(links, node_count, history), history, work),
        MAX_COMPONENTS / starts.sum(),
    )
    for start in range(node_count):
        if starts[start] and rng.random() < probability:
            for node in range(node_count):
                parent = get_parent(links, max(node, 1))
                from_proposal[node] = node == start or (node > start and from_proposal[parent] and differs[parent])
            candidate = merge_histories(history, proposal, from_proposal)
            proposed_log_likelihood = compute_tree_log_likelihood(
                data, p, 0, paint_links(links, node_count, candidate), candidate, work
            )
            if rng.random() < math.exp(inverse_temperature * (proposed_log_likelihood - current_log_likelihood)):
                history, current_log_likelihood = candidate, proposed_log_likelihood
    return history


@exchange_components.register(LikelihoodData)
@kernel
def exchange_by_messages(
    data: LikelihoodData,
    p: np.ndarray,
    markov: MarkovPrior,
    history: np.ndarray,
    proposal: np.ndarray,
    inverse_temperature: float,
    work: np.ndarray,
    proposal_work: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    links, node_count = data.forest.links[0], markov.times.size
    fill_history_transitions(
        data.process, p, data.forest, 0, paint_links(links, node_count, proposal), proposal, proposal_work
    )
    (differs, starts), from_proposal, clade_log_ratios = (
        find_components(links, markov, history, proposal),
        np.zeros(node_count, np.bool_),
        np.zeros(node_count),
    )
    for node in range(node_count - 1, -1, -1):
        left = links[CHILD, node]
        if left and differs[node]:
            clade_log_ratios[node] = (
                clade_log_ratios[left]
                + clade_log_ratios[left + 1]
                + compute_normal_log_ratio(
                    update_fork_observation(proposal_work, node, left), update_fork_observation(work, node, left)
                )
            )
        else:
            copy_rows(work, proposal_work, node, M, S)

    work[OUT_MEAN, 0] = work[OUT_VAR, 0] = 0.0
    for step in markov.euler_tour[:-1]:
        node = abs(step)
        left = links[CHILD, node]
        if step < 0:
            update_fork_observation(work, node, left)
            continue
        if left or starts[node]:
            mean, variance = predict_node(work, get_parent(links, step))
            m, g, s = propagate_to_parent(work, np.uint32(((step - 1) ^ 1) + 1))
            work[OUT_MEAN, node], work[OUT_VAR, node] = condition_on_observation(mean, variance, m, g, s)
        if starts[node]:
            copy_rows(work, proposal_work, node, OUT_MEAN, OUT_VAR)
            log_acceptance_ratio = clade_log_ratios[node] + compute_normal_log_ratio(
                compute_squared_innovation(proposal_work, node), compute_squared_innovation(work, node)
            )
            from_proposal[node] = rng.random() < math.exp(inverse_temperature * log_acceptance_ratio)
            if from_proposal[node]:
                copy_rows(proposal_work, work, node, A, S)
        for child in range(left, left + 2 if left and differs[node] and from_proposal[node] else 0):
            copy_rows(proposal_work, work, child, A, S)
            from_proposal[child] = True
    return merge_histories(history, proposal, from_proposal)


@kernel
def exchange_root_component(
    links: np.ndarray, markov: MarkovPrior, history: np.ndarray, proposal: np.ndarray
) -> np.ndarray:
    """Return `history` with the component of `proposal` that contains the root."""
    differs = compute_node_states(links, markov, history) != compute_node_states(links, markov, proposal)
    from_proposal = differs.copy()
    for node in range(1, from_proposal.size):
        from_proposal[node] = from_proposal[get_parent(links, node)] and differs[get_parent(links, node)]
    return merge_histories(history, proposal, from_proposal)


@kernel
def merge_histories(history: np.ndarray, proposal: np.ndarray, from_proposal: np.ndarray) -> np.ndarray:
    """Return the changes of `proposal` on branches where `from_proposal` is true, and those of `history` elsewhere."""
    merged, row_count, history_row, proposal_row = np.empty((len(history) + len(proposal), 4)), 0, 0, 0
    while history_row < len(history) or proposal_row < len(proposal):
        is_proposal_row = history_row == len(history) or (
            proposal_row < len(proposal) and proposal[proposal_row, NODE] < history[history_row, NODE]
        )
        row = proposal[proposal_row] if is_proposal_row else history[history_row]
        if from_proposal[int(row[NODE])] == is_proposal_row:
            merged[row_count], row_count = row, row_count + 1
        history_row, proposal_row = history_row + (not is_proposal_row), proposal_row + is_proposal_row
    return merged[:row_count]
