"""Rate shifts.

Each node stores one message per possible class of its branch, so that one sweep draws each branch's optimum shift and
rate shift jointly from their exact conditional.
"""

import math
from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import inline, inline_no_refcount, kernel, to_signed
from ou_pymc.kernels.binary_tree import CHILD, FORK
from ou_pymc.kernels.relaxed import methods
from ou_pymc.kernels.relaxed.branches import (
    CHILD_COUNT,
    FIRST_CHILD,
    MAX_MOVES,
    Branches,
    RatePrior,
    ReferenceDistribution,
    ascend_later_node,
    compute_rate_shift_probability,
    find_nonzero_nodes,
    propose_nearby_branch,
)
from ou_pymc.kernels.relaxed.messages import (
    SAFE_HALF,
    Message,
    MessageState,
    compute_root_log_likelihood,
    condition_prediction,
    join_messages,
    load_message,
    load_prediction,
    load_root_prediction,
    load_tip_message,
    marginalize_shift,
    propagate_message,
    propagate_prediction,
    store_row,
)
from ou_pymc.kernels.relaxed.methods import ShiftIndicatorArrays
from ou_pymc.kernels.scalar.events import (
    BRANCH_FACTOR,
    CLASS_COUNT,
    CLASS_WEIGHTS,
    RATE_FACTORS,
    ROOT_CLASS,
    get_parent,
)
from ou_pymc.kernels.scalar.gaussian_tree import V
from ou_pymc.kernels.walk import draw_index

# Exponents, divisors and a buffer for weights, each indexed by (shift kind, class). The likelihood is exp(exponent) /
# sqrt(divisor).
type ChoiceTables = tuple[np.ndarray, np.ndarray, np.ndarray]


@inline
def get_class_row(node: int, rate_class: int) -> Any:
    return np.uint64(node) * np.uint64(CLASS_COUNT) + np.uint64(rate_class - 1)


@inline
def load_class_message(
    messages: np.ndarray, node: int, inherited: int, indicators: ShiftIndicatorArrays, variance: float
) -> Message:
    """Return the message of `node` above its shifts, given that its parent has class `inherited`."""
    shifted, classes = indicators
    message = load_message(messages, get_class_row(node, classes[node] if classes[node] else inherited))
    return marginalize_shift(message, shifted[node], variance)


@inline
def update_fork_class_messages(
    work: np.ndarray, messages: np.ndarray, node: int, left: int, indicators: ShiftIndicatorArrays, variance: float
) -> None:
    for rate_class in range(1, CLASS_COUNT + 1):
        joined = join_messages(
            load_class_message(messages, left, rate_class, indicators, variance),
            load_class_message(messages, left + 1, rate_class, indicators, variance),
        )
        store_row(
            messages, get_class_row(node, rate_class), propagate_message(work, node, joined, RATE_FACTORS[rate_class])
        )


@kernel
def fill_class_messages(links: np.ndarray, state: MessageState, indicators: ShiftIndicatorArrays) -> None:
    """Fill the messages for every class. This divides the rate factors out of `state`, which must be refilled later."""
    work, tips, _, root, messages = state
    for node in range(tips.shape[0]):
        work[V, node] /= work[BRANCH_FACTOR, node]
        for rate_class in range(1, 1 if links[CHILD, node] else CLASS_COUNT + 1):
            store_row(
                messages,
                get_class_row(node, rate_class),
                propagate_message(work, node, load_tip_message(tips, node), RATE_FACTORS[rate_class]),
            )
    for j in range(tips.shape[0] // 2 - 1, -1, -1):
        update_fork_class_messages(work, messages, links[FORK, j], 2 * j + 1, indicators, root[5])


@inline_no_refcount
def draw_categorical(weights: np.ndarray, total: float, rng: np.random.Generator) -> int:
    remainder, choice = rng.random() * total, 0
    while choice < weights.size - 1 and (remainder := remainder - weights.flat[choice]) >= 0:
        choice += 1
    return choice


@inline_no_refcount
def draw_indicators(
    choice_tables: ChoiceTables,
    node: int,
    inherited: int,
    indicators: ShiftIndicatorArrays,
    rate_shift_count: int,
    prior_log_odds: float,
    prior: RatePrior,
    reference: ReferenceDistribution,
    rng: np.random.Generator,
    probabilities: np.ndarray,
) -> int:
    """Redraw the shift kind and rate class of `node`; return the updated `rate_shift_count`."""
    (exponents, divisors, weights), (shifted, classes), inverse_temperature = (
        choice_tables,
        indicators,
        reference.tempering.inverse_temperature,
    )
    other_shift_count, max_exponent, kind_count = rate_shift_count - (classes[node] > 0), -np.inf, len(weights)
    probability, odds = (
        compute_rate_shift_probability(prior, other_shift_count),
        math.exp(inverse_temperature * prior_log_odds + (1 - inverse_temperature) * reference.log_odds[node]),
    )
    for rate_class in range(1, CLASS_COUNT + 1):
        max_exponent = max(max_exponent, exponents[kind_count - 1, rate_class])
    for kind in range(kind_count):
        for rate_class in range(1, CLASS_COUNT + 1):
            exponent = exponents[kind, rate_class] - max_exponent
            if inverse_temperature == 1:
                weight = math.exp(exponent) / math.sqrt(divisors[kind, rate_class])
            else:
                weight = math.exp(inverse_temperature * (exponent - 0.5 * math.log(divisors[kind, rate_class])))
            weights[kind, rate_class] = weight * odds / (kind_count - 1) if kind else weight
        weights[kind, 0] = weights[kind, inherited]
    total = inherited_weight = 0.0
    for rate_class in range(CLASS_COUNT + 1):
        class_weight = probability * CLASS_WEIGHTS[rate_class] if rate_class else 1 - probability
        if inverse_temperature != 1:
            class_weight = math.exp(
                inverse_temperature * math.log(class_weight)
                + (1 - inverse_temperature) * reference.class_log_odds[node, rate_class]
            )
        for kind in range(kind_count):
            weights[kind, rate_class] *= class_weight
            total += weights[kind, rate_class]
        inherited_weight = inherited_weight if rate_class else total
    if 0 < total < np.inf:
        probabilities[node] += 1 - inherited_weight / total
        shifted[node], classes[node] = divmod(draw_categorical(weights, total, rng), CLASS_COUNT + 1)
    return other_shift_count + (classes[node] > 0)


@methods.sweep_classes.register(MessageState)
@kernel
def sweep_classes(
    state: MessageState,
    links: np.ndarray,
    branches: Branches,
    indicators: ShiftIndicatorArrays,
    prior_log_odds: float,
    prior: RatePrior,
    reference: ReferenceDistribution,
    rng: np.random.Generator,
    probabilities: np.ndarray,
) -> None:
    (work, _, _, root, messages), (shifted, classes) = state, indicators
    with_likelihood, variance, rate_shift_count = (
        reference.tempering.with_likelihood,
        root[5],
        np.count_nonzero(classes),
    )
    predictions, effective_classes = np.empty((shifted.size, 5)), np.empty(shifted.size, np.int8)
    exponents, divisors, weights = (
        np.zeros((2, CLASS_COUNT + 1)),
        np.ones((2, CLASS_COUNT + 1)),
        np.empty((2, CLASS_COUNT + 1)),
    )
    fill_class_messages(links, state, indicators)
    store_row(predictions, 0, load_root_prediction(root))
    effective_classes[0] = ROOT_CLASS
    for step in branches.euler_tour:
        node = np.uint32(abs(step))
        if step <= 0:
            update_fork_class_messages(work, messages, node, links[CHILD, node], indicators, variance)
            continue
        parent = get_parent(links, step)
        inherited = effective_classes[parent]
        sibling_message = load_class_message(messages, ((step - 1) ^ 1) + 1, inherited, indicators, variance)
        prediction = condition_prediction(load_prediction(predictions, parent), sibling_message)[0]
        if branches.is_original[node]:
            t, tt = prediction[1], prediction[4]
            for rate_class in range(1, CLASS_COUNT + 1 if with_likelihood else 1):
                message = load_message(messages, get_class_row(node, rate_class))
                _, score, information, residual, residual_variance = condition_prediction(prediction, message)
                j, h, c, d = message[4:]
                variance_ratio = 1 + j * tt
                exponents[0, rate_class] = (
                    c
                    + t * (h - 0.5 * j * t)
                    + SAFE_HALF * (h - j * t) ** 2 * tt / variance_ratio
                    - 0.5 * residual**2 / residual_variance
                )
                divisors[0, rate_class] = d * residual_variance * variance_ratio
                exponents[1, rate_class] = exponents[0, rate_class] + 0.5 * variance * score * score / (
                    1 + variance * information
                )
                divisors[1, rate_class] = divisors[0, rate_class] * (1 + variance * information)
            choice_tables = exponents, divisors, weights
            rate_shift_count = draw_indicators(
                choice_tables,
                node,
                inherited,
                indicators,
                rate_shift_count,
                prior_log_odds,
                prior,
                reference,
                rng,
                probabilities,
            )
        rate_class = effective_classes[node] = classes[node] if classes[node] else inherited
        if links[CHILD, node]:
            store_row(
                predictions,
                node,
                propagate_prediction(
                    work, node, prediction, variance if shifted[node] else 0.0, RATE_FACTORS[rate_class]
                ),
            )


@methods.update_class_paths.register(MessageState)
@kernel
def update_class_paths(
    state: MessageState, links: np.ndarray, indicators: ShiftIndicatorArrays, first: int, second: int
) -> float:
    first, second = to_signed(get_parent(links, first)), to_signed(get_parent(links, second))
    while True:
        node = max(first, second)
        update_fork_class_messages(
            state.branches, state.class_messages, node, links[CHILD, node], indicators, state.root[5]
        )
        if node == 0:
            return compute_root_log_likelihood(
                state.root, load_message(state.class_messages, get_class_row(0, ROOT_CLASS))
            )
        first, second = ascend_later_node(links, first, second)


@kernel
def move_classes(
    state: Any,
    links: np.ndarray,
    branches: Branches,
    indicators: ShiftIndicatorArrays,
    reference: ReferenceDistribution,
    rng: np.random.Generator,
) -> None:
    """Propose moving rate shifts to nearby branches, with probability 0.3 also to an adjacent class."""
    classes, inverse_temperature, root_child = indicators[1], reference.tempering.inverse_temperature, to_signed(1)
    current_log_likelihood, shift_nodes = (
        methods.update_class_paths(state, links, indicators, root_child, root_child),
        find_nonzero_nodes(classes),
    )
    for _ in range(min(6 * shift_nodes.size, MAX_MOVES)):
        index = draw_index(rng, shift_nodes.size)
        old_node = shift_nodes[index]
        (new_node, hastings_ratio), rate_class = propose_nearby_branch(branches, old_node, rng), classes[old_node]
        proposed_class = rate_class + (0 if rng.random() < 0.7 else 2 * draw_index(rng, 2) - 1)
        if new_node == 0 or classes[new_node] or not 0 < proposed_class <= CLASS_COUNT:
            continue
        classes[old_node], classes[new_node] = 0, proposed_class
        proposed_log_likelihood = methods.update_class_paths(state, links, indicators, old_node, new_node)
        log_ratio = proposed_log_likelihood - current_log_likelihood if reference.tempering.with_likelihood else 0.0
        log_ratio = inverse_temperature * (
            log_ratio + math.log(CLASS_WEIGHTS[proposed_class] / CLASS_WEIGHTS[rate_class])
        )
        log_ratio += (1 - inverse_temperature) * (
            reference.class_log_odds[new_node, proposed_class] - reference.class_log_odds[old_node, rate_class]
        )
        if rng.random() < hastings_ratio * math.exp(log_ratio):
            shift_nodes[index], current_log_likelihood = new_node, proposed_log_likelihood
        else:
            classes[old_node], classes[new_node] = rate_class, 0
            methods.update_class_paths(state, links, indicators, old_node, new_node)


@kernel
def propose_class_rebase(branches: Branches, classes: np.ndarray, rng: np.random.Generator, out: np.ndarray) -> float:
    """Write proposed classes to `out`; return the compensating increase of sigma2 in classes, or 0 for no proposal.

    There are three symmetric moves: one clade's rate changes and sigma2 partly compensates; only the root's rate
    changes; or a shift on one of the root's two branches becomes the opposite shift on the other.
    """
    shift_nodes, move_kind, class_change = find_nonzero_nodes(classes), draw_index(rng, 3), 2 * draw_index(rng, 2) - 1
    if shift_nodes.size == 0:
        return 0.0
    for node in range(classes.size):
        out[node] = classes[node]
    fraction = 1.0
    if move_kind == 0:
        shift_nodes, fraction = shift_nodes[draw_index(rng, shift_nodes.size) :][:1], rng.random()
    elif move_kind == 1:
        root_children = branches.children[branches.adjacency[FIRST_CHILD, 0] :]
        if branches.adjacency[CHILD_COUNT, 0] != 2 or (classes[root_children[0]] == 0) == (
            classes[root_children[1]] == 0
        ):
            return 0.0
        old_node, new_node = (
            (root_children[0], root_children[1]) if classes[root_children[0]] else (root_children[1], root_children[0])
        )
        class_change, out[old_node], out[new_node] = classes[old_node] - ROOT_CLASS, 0, ROOT_CLASS
        shift_nodes = find_nonzero_nodes(out)
    for node in shift_nodes:
        out[node] -= class_change
        if not 0 < out[node] <= CLASS_COUNT:
            return 0.0
    return fraction * class_change


@inline
def compute_class_log_densities(classes: np.ndarray, reference: ReferenceDistribution) -> tuple[float, float]:
    """Return the log prior of `classes` given the shift locations, and their reference log odds against no shifts."""
    log_prior = reference_log_odds = 0.0
    for node in range(classes.size):
        if classes[node]:
            log_prior += math.log(CLASS_WEIGHTS[classes[node]])
            reference_log_odds += reference.class_log_odds[node, classes[node]]
    return log_prior, reference_log_odds
