"""MCMC moves for shifts in the optimum: a Gibbs sweep, and Metropolis moves to nearby branches."""

import math
from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import kernel, to_signed
from ou_pymc.kernels.binary_tree import CHILD
from ou_pymc.kernels.relaxed import methods
from ou_pymc.kernels.relaxed.branches import (
    MAX_MOVES,
    Branches,
    ReferenceDistribution,
    ascend_later_node,
    find_nonzero_nodes,
    propose_nearby_branch,
)
from ou_pymc.kernels.relaxed.messages import (
    MessageState,
    compute_root_log_likelihood,
    condition_prediction,
    load_marginal_message,
    load_message,
    load_prediction,
    load_root_prediction,
    propagate_prediction,
    store_row,
    update_fork_message,
)
from ou_pymc.kernels.relaxed.methods import ShiftIndicatorArrays
from ou_pymc.kernels.scalar.events import get_parent
from ou_pymc.kernels.walk import draw_index


@methods.sweep_shifts.register(MessageState)
@kernel
def sweep_shifts(
    state: MessageState,
    links: np.ndarray,
    branches: Branches,
    indicators: ShiftIndicatorArrays,
    prior_log_odds: float,
    reference: ReferenceDistribution,
    rng: np.random.Generator,
    probabilities: np.ndarray,
) -> None:
    (work, _, messages, root, _), shifted = state, indicators[0]
    is_original, log_odds, inverse_temperature, variance = (
        branches.is_original,
        reference.log_odds,
        reference.tempering.inverse_temperature,
        root[5],
    )
    effective_variance = variance if reference.tempering.with_likelihood else 0.0
    predictions = np.empty((shifted.size, 5))
    store_row(predictions, 0, load_root_prediction(root))
    for step in branches.euler_tour:
        node = np.uint32(abs(step))
        if step <= 0:
            update_fork_message(work, messages, node, links[CHILD, node], shifted, variance)
            continue
        parent_prediction = load_prediction(predictions, get_parent(links, step))
        prediction = condition_prediction(
            parent_prediction, load_marginal_message(messages, np.uint32(((step - 1) ^ 1) + 1), shifted, variance)
        )[0]
        if is_original[node]:
            _, score, information, _, _ = condition_prediction(prediction, load_message(messages, node))
            variance_ratio = 1 + effective_variance * information
            exponent = prior_log_odds + 0.5 * effective_variance * score * score / variance_ratio
            if inverse_temperature == 1:
                inverse_odds = math.sqrt(variance_ratio) * math.exp(-exponent)
            else:
                inverse_odds = math.exp(
                    inverse_temperature * (0.5 * math.log(variance_ratio) - exponent)
                    - (1 - inverse_temperature) * log_odds[node]
                )
            probability = 1 / (1 + inverse_odds)
            probabilities[node] += probability
            shifted[node] = rng.random() < probability
        if links[CHILD, node]:
            store_row(
                predictions, node, propagate_prediction(work, node, prediction, variance if shifted[node] else 0.0, 1.0)
            )


@methods.update_paths.register(MessageState)
@kernel
def update_paths(
    state: MessageState, links: np.ndarray, indicators: ShiftIndicatorArrays, first: int, second: int
) -> float:
    (work, _, messages, root, _), shifted = state, indicators[0]
    first, second = to_signed(get_parent(links, first)), to_signed(get_parent(links, second))
    while True:
        node = max(first, second)
        update_fork_message(work, messages, np.uint32(node), links[CHILD, node], shifted, root[5])
        if node == 0:
            return compute_root_log_likelihood(root, load_message(messages, 0))
        first, second = ascend_later_node(links, first, second)


@kernel
def move_shifts(
    state: Any,
    links: np.ndarray,
    branches: Branches,
    indicators: ShiftIndicatorArrays,
    reference: ReferenceDistribution,
    rng: np.random.Generator,
) -> float:
    """Propose moving shifts to nearby branches; return the log-likelihood."""
    shifted, inverse_temperature, root_child = indicators[0], reference.tempering.inverse_temperature, to_signed(1)
    current_log_likelihood, shift_nodes = (
        methods.update_paths(state, links, indicators, root_child, root_child),
        find_nonzero_nodes(shifted),
    )
    for _ in range(min(2 * shift_nodes.size, MAX_MOVES)):
        index = draw_index(rng, shift_nodes.size)
        old_node = shift_nodes[index]
        new_node, hastings_ratio = propose_nearby_branch(branches, old_node, rng)
        if new_node == 0 or shifted[new_node]:
            continue
        shifted[old_node], shifted[new_node] = 0, shifted[old_node]
        proposed_log_likelihood = methods.update_paths(state, links, indicators, old_node, new_node)
        log_ratio = (
            inverse_temperature * (proposed_log_likelihood - current_log_likelihood)
            if reference.tempering.with_likelihood
            else 0.0
        )
        log_ratio += (1 - inverse_temperature) * (reference.log_odds[new_node] - reference.log_odds[old_node])
        if rng.random() < hastings_ratio * math.exp(log_ratio):
            shift_nodes[index], current_log_likelihood = new_node, proposed_log_likelihood
        else:
            shifted[old_node], shifted[new_node] = shifted[new_node], 0
            methods.update_paths(state, links, indicators, old_node, new_node)
    return current_log_likelihood
