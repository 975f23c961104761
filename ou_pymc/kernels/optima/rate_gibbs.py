"""A Gibbs sweep over the rate shifts and jumps, conditional on the optima.

As in the univariate sampler, each node stores its observations once for every rate class that its branch could have.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline_no_refcount, jit_no_refcount, kernel, to_signed
from ou_pymc.kernels.binary_tree import CHILD, FORK
from ou_pymc.kernels.optima.shift_likelihood import MismatchPenalty, ShiftIndicators
from ou_pymc.kernels.relaxed.branches import Branches, RatePrior, compute_rate_shift_probability
from ou_pymc.kernels.relaxed.rates import draw_categorical
from ou_pymc.kernels.scalar.events import CLASS_COUNT, CLASS_WEIGHTS, RATE_FACTORS, ROOT_CLASS, get_parent
from ou_pymc.kernels.scalar.gaussian_tree import (
    OUT_MEAN,
    OUT_VAR,
    A,
    B,
    G,
    M,
    S,
    V,
    condition_on_observation,
    merge_observations,
    predict_node,
)


class RateClassMessages(NamedTuple):
    axis_work: np.ndarray  # (axes, rows, nodes)
    base_variances: np.ndarray  # each branch's variance at the root's rate
    jump_variance: float  # the variance of one jump
    shift_indicators: ShiftIndicators
    observations: np.ndarray  # (nodes, classes, axes, 3): m, g and s
    clade_log_densities: np.ndarray  # (nodes, classes): the log-density of the contrasts within the clade
    current_classes: np.ndarray  # each node's rate class, once it has been sampled
    weights: np.ndarray


@inline_no_refcount
def get_parent_observation(
    state: RateClassMessages, c: int, node: int, rate_class: int, jumped: int
) -> tuple[float, float, float]:
    m, g, s = (
        state.observations[node, rate_class, c, 0],
        state.observations[node, rate_class, c, 1],
        state.observations[node, rate_class, c, 2],
    )
    variance = state.base_variances[node] * RATE_FACTORS[rate_class] + jumped * state.jump_variance
    return m - g * state.axis_work[c, B, node], g * state.axis_work[c, A, node], s + g * g * variance


@inline_no_refcount
def get_rate_class(state: RateClassMessages, node: int, inherited_class: int) -> int:
    return to_signed(state.shift_indicators.classes[node]) if state.shift_indicators.classes[node] else inherited_class


@jit_no_refcount
def update_internal_node(state: RateClassMessages, node: int, left: int) -> None:
    jumped = state.shift_indicators.jumped
    for rate_class in range(1, CLASS_COUNT + 1):
        left_class, right_class, sum_of_squares, determinant = (
            get_rate_class(state, left, rate_class),
            get_rate_class(state, left + 1, rate_class),
            0.0,
            1.0,
        )
        for c in range(len(state.axis_work)):
            m1, g1, s1 = get_parent_observation(state, c, left, left_class, jumped[left])
            m2, g2, s2 = get_parent_observation(state, c, left + 1, right_class, jumped[left + 1])
            h1, h2, d, w1, w2 = merge_observations(g1, s1, g2, s2)
            precision = 1 / d
            state.observations[node, rate_class, c, 0], state.observations[node, rate_class, c, 1] = (
                (w1 * m1 + w2 * m2) * precision,
                max(g1, g2),
            )
            state.observations[node, rate_class, c, 2] = s1 * precision * s2
            sum_of_squares, determinant = sum_of_squares + (h2 * m1 - h1 * m2) ** 2 * precision, determinant * d
            if not 1e-150 < determinant < 1e150:
                sum_of_squares, determinant = sum_of_squares + math.log(determinant), 1.0
        state.clade_log_densities[node, rate_class] = (
            state.clade_log_densities[left, left_class]
            + state.clade_log_densities[left + 1, right_class]
            - 0.5 * (sum_of_squares + math.log(determinant))
        )


@inline_no_refcount
def compute_class_log_likelihood(state: RateClassMessages, node: int, rate_class: int, jumped: int) -> float:
    sum_of_squares, determinant = 0.0, 1.0
    for c in range(len(state.axis_work)):
        m, g, s = get_parent_observation(state, c, node, rate_class, jumped)
        variance = s + g * g * state.axis_work[c, OUT_VAR, node]
        sum_of_squares = sum_of_squares + (m - g * state.axis_work[c, OUT_MEAN, node]) ** 2 / variance
        determinant = determinant * variance
        if not 1e-150 < determinant < 1e150:
            sum_of_squares, determinant = sum_of_squares + math.log(determinant), 1.0
    return state.clade_log_densities[node, rate_class] - 0.5 * (sum_of_squares + math.log(determinant))


@jit_no_refcount
def resample_rate_classes(
    state: RateClassMessages,
    links: np.ndarray,
    branches: Branches,
    jump_log_odds: float,
    rate_prior: RatePrior,
    penalty: MismatchPenalty,
    rate_shift_count: int,
    rng: Any,
) -> None:
    axis_work, weights, (_, jumped, classes), jump_state_count = (
        state.axis_work,
        state.weights,
        state.shift_indicators,
        len(state.weights),
    )
    for j in range(classes.size // 2 - 1, -1, -1):
        update_internal_node(state, np.int64(links[FORK, j]), 2 * j + 1)
    for step in branches.euler_tour:
        node = abs(step)
        if step <= 0:
            update_internal_node(state, node, np.int64(links[CHILD, node]))
            continue
        parent, sibling = get_parent(links, step), ((step - 1) ^ 1) + 1
        inherited_class = state.current_classes[parent]
        for c in range(len(axis_work)):
            mean, variance = predict_node(axis_work[c], parent)
            m, g, s = get_parent_observation(
                state, c, sibling, get_rate_class(state, sibling, inherited_class), jumped[sibling]
            )
            axis_work[c, OUT_MEAN, node], axis_work[c, OUT_VAR, node] = condition_on_observation(
                mean, variance, m, g, s
            )
        if branches.is_original[node]:
            rate_shift_count -= classes[node] > 0
            shift_probability, max_log_weight, total = (
                compute_rate_shift_probability(rate_prior, rate_shift_count),
                -np.inf,
                0.0,
            )
            for jump_state in range(jump_state_count):
                for rate_class in range(1, CLASS_COUNT + 1):
                    weights[jump_state, rate_class] = compute_class_log_likelihood(state, node, rate_class, jump_state)
                weights[jump_state, 0] = weights[jump_state, inherited_class]
                for rate_class in range(CLASS_COUNT + 1):
                    mismatch_count = (rate_class != penalty.classes[node]) + (
                        jump_state_count > 1 and jump_state != penalty.shifted[node]
                    )
                    weights[jump_state, rate_class] += jump_state * jump_log_odds - penalty.strength * mismatch_count
                    max_log_weight = (
                        max(max_log_weight, weights[jump_state, rate_class])
                        if shift_probability or not rate_class
                        else max_log_weight
                    )
            for jump_state in range(jump_state_count):
                for rate_class in range(CLASS_COUNT + 1):
                    prior_probability = (
                        shift_probability * CLASS_WEIGHTS[rate_class] if rate_class else 1 - shift_probability
                    )
                    weights[jump_state, rate_class] = prior_probability * math.exp(
                        min(weights[jump_state, rate_class] - max_log_weight, 0.0)
                    )
                    total += weights[jump_state, rate_class]
            if 0 < total < np.inf:
                jumped[node], classes[node] = divmod(draw_categorical(weights, total, rng), CLASS_COUNT + 1)
            rate_shift_count += classes[node] > 0
        rate_class = state.current_classes[node] = get_rate_class(state, node, inherited_class)
        for c in range(len(axis_work)):
            axis_work[c, V, node] = (
                state.base_variances[node] * RATE_FACTORS[rate_class] + jumped[node] * state.jump_variance
            )


@kernel
def sweep_rates(
    axis_work: np.ndarray,
    base_variances: np.ndarray,
    jump_variance: float,
    links: np.ndarray,
    branches: Branches,
    indicators: ShiftIndicators,
    jump_log_odds: float,
    rate_prior: RatePrior,
    penalty: MismatchPenalty,
    rng: Any,
) -> None:
    """Resample the rate classes and, unless `jump_variance` is 0, the jumps in `indicators`.

    `axis_work` holds each axis's scalar model after its upward pass. Its messages are stale on return.
    """
    d, node_count = len(axis_work), indicators.classes.size
    observations, clade_log_densities = (
        np.empty((node_count, CLASS_COUNT + 1, d, 3)),
        np.zeros((node_count, CLASS_COUNT + 1)),
    )
    for node in range(node_count):
        for rate_class, c in np.ndindex(0 if links[CHILD, node] else CLASS_COUNT + 1, d):
            observations[node, rate_class, c, 0], observations[node, rate_class, c, 1] = (
                axis_work[c, M, node],
                axis_work[c, G, node],
            )
            observations[node, rate_class, c, 2] = axis_work[c, S, node]
    for c in range(d):
        axis_work[c, OUT_MEAN, 0] = axis_work[c, OUT_VAR, 0] = 0.0
    weights = np.empty((2 if jump_variance else 1, CLASS_COUNT + 1))
    state = RateClassMessages(
        axis_work,
        base_variances,
        jump_variance,
        indicators,
        observations,
        clade_log_densities,
        np.full(node_count, ROOT_CLASS),
        weights,
    )
    resample_rate_classes(
        state, links, branches, jump_log_odds, rate_prior, penalty, np.count_nonzero(indicators.classes), rng
    )
