"""Quantities derived from the relaxed model's draws: shift sizes and leave-one-out densities."""

import math
from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel
from ou_pymc.kernels.binary_tree import CHILD, LEAF
from ou_pymc.kernels.methods import VALUE
from ou_pymc.kernels.relaxed import methods
from ou_pymc.kernels.relaxed.branches import RatePrior, compute_rate_shift_probability
from ou_pymc.kernels.relaxed.messages import (
    THETA,
    allocate_state,
    condition_prediction,
    join_messages,
    load_marginal_message,
    load_message,
    load_prediction,
    load_root_prediction,
    propagate_prediction,
    store_row,
)
from ou_pymc.kernels.relaxed.methods import ShiftIndicatorArrays
from ou_pymc.kernels.relaxed.rates import draw_categorical
from ou_pymc.kernels.scalar.events import (
    BRANCH_FACTOR,
    CLASS_COUNT,
    CLASS_WEIGHTS,
    RATE_FACTORS,
    expand_rate_classes,
    get_parent,
)
from ou_pymc.kernels.scalar.gaussian_tree import V, compute_normal_logpdf
from ou_pymc.kernels.scalar.likelihood import LikelihoodData
from ou_pymc.kernels.scalar.process import EXPECTED_SHIFTS
from ou_pymc.kernels.scalar.simulate import ProcessDraws


@kernel
def evaluate_draw(data: Any, draws: ProcessDraws, s: int, state: Any) -> tuple[float, ShiftIndicatorArrays]:
    """Return the log-likelihood of draw `s`, with shift sizes integrated out, and its indicators. Fills `state`."""
    node_count = data.forest.sizes[0]
    indicators = np.zeros(node_count, np.int8), expand_rate_classes(draws.rates[s], node_count)
    for i, node in enumerate(draws.nodes[s]):
        if node >= 0:
            indicators[0][node] = draws.kinds[s, i] if draws.kinds.size else 1
    return methods.compute_collapsed_log_likelihood(data, draws.p[s], indicators, state), indicators


@kernel
def compute_collapsed_log_likelihoods(data: Any, draws: ProcessDraws) -> np.ndarray:
    state, out = methods.allocate_state(data, np.bool_(False)), np.empty(draws.members.size)
    for s in range(out.size):
        out[s] = evaluate_draw(data, draws, s, state)[0]
    return out


@inline
def marginalize_terminal_branch(
    residual: float,
    kind_variances: np.ndarray,
    branch_rate: tuple[float, float],
    probability: float,
    rate_prior: RatePrior,
    other_shift_count: int,
    mixture: np.ndarray,
    draw_replicate: int,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Return a species' log-density, summed over its branch's indicators, and a residual drawn if `draw_replicate`.

    `branch_rate` is (the branch's variance at the root's rate, the inherited factor). Each mixture component's variance
    is `kind_variances[kind]` plus that branch variance times the inherited or shifted factor. `other_shift_count` is
    the number of rate shifts on other branches, or -1 if the rate is constant.
    """
    rate_shift_probability, component_count, max_variance = (
        compute_rate_shift_probability(rate_prior, other_shift_count) if other_shift_count >= 0 else 0.0,
        0,
        0.0,
    )
    for rate_class in range(CLASS_COUNT + 1 if other_shift_count >= 0 else 1):
        for kind in range(kind_variances.size):
            mixture[0, component_count] = kind_variances[kind] + branch_rate[0] * (
                RATE_FACTORS[rate_class] if rate_class else branch_rate[1]
            )
            mixture[1, component_count] = (
                rate_shift_probability * CLASS_WEIGHTS[rate_class] if rate_class else 1 - rate_shift_probability
            )
            mixture[1, component_count] *= probability / (kind_variances.size - 1) if kind else 1 - probability
            component_count, max_variance = component_count + 1, max(max_variance, mixture[0, component_count])
    total = 0.0
    for k in range(component_count):
        exponent = 0.5 * residual * residual * (1 / max_variance - 1 / mixture[0, k])
        total += mixture[1, k] * math.sqrt(max_variance / mixture[0, k]) * math.exp(exponent)
    noise = (
        math.sqrt(mixture[0, draw_categorical(mixture[1, :component_count], 1.0, rng)]) * rng.standard_normal()
        if draw_replicate
        else 0.0
    )
    return compute_normal_logpdf(residual, max_variance) + math.log(total), noise


@methods.compute_relaxed_leave_one_out.register(LikelihoodData)
@kernel
def compute_leave_one_out(
    data: LikelihoodData,
    draws: ProcessDraws,
    rate_prior: RatePrior,
    out: np.ndarray,
    replicates: np.ndarray,
    rng: np.random.Generator,
) -> None:
    links, node_count, state = data.forest.links[0], data.forest.sizes[0], allocate_state(data, np.bool_(False))
    work, _, messages, root, _ = state
    predictions = np.empty((node_count, 5))  # At the top of a tip's branch; at the bottom of a fork's.
    kind_variances, mixture = np.empty(2), np.empty((2, 2 * (CLASS_COUNT + 1)))
    for s in range(out.shape[0]):
        shifted, classes = evaluate_draw(data, draws, s, state)[1]
        variance, probability, rate_shift_count = (
            root[5],
            draws.p[s, EXPECTED_SHIFTS] / rate_prior.branches,
            np.count_nonzero(classes),
        )
        store_row(predictions, 0, load_root_prediction(root))
        for node in range(1, node_count):
            parent_prediction = load_prediction(predictions, get_parent(links, node))
            prediction = condition_prediction(
                parent_prediction, load_marginal_message(messages, ((node - 1) ^ 1) + 1, shifted, variance)
            )[0]
            if links[CHILD, node]:
                prediction = propagate_prediction(work, node, prediction, variance * shifted[node], 1.0)
            store_row(predictions, node, prediction)
        for i in range(out.shape[1]):
            tip = links[LEAF, i]
            m, g, f, _, j, h, c, d = load_message(messages, tip)
            tip_message = m, g, f, state.tips[tip, 3], j, h, c, d  # excludes the terminal branch's variance
            _, _, _, residual, base_variance = condition_prediction(load_prediction(predictions, tip), tip_message)
            kind_variances[0], kind_variances[1], branch_rate, other_shift_count = (
                base_variance,
                base_variance + f * f * variance,
                (work[V, tip], 1.0),
                -1,
            )
            if classes.size:
                branch_rate = work[V, tip] / work[BRANCH_FACTOR, tip], work[BRANCH_FACTOR, get_parent(links, tip)]
                other_shift_count = rate_shift_count - (classes[tip] > 0)
            out[s, i], noise = marginalize_terminal_branch(
                residual,
                kind_variances,
                branch_rate,
                probability,
                rate_prior,
                other_shift_count,
                mixture,
                replicates.size,
                rng,
            )
            if replicates.size:
                replicates[s, i] = data.tips[VALUE, i] - residual + noise


@methods.draw_shift_sizes.register(LikelihoodData)
@kernel
def draw_shift_sizes(
    data: LikelihoodData, draws: ProcessDraws, with_likelihood: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    links, node_count, state = data.forest.links[0], data.forest.sizes[0], allocate_state(data, np.bool_(False))
    work, _, messages, root, _ = state
    flat_message = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
    node_values, change = np.empty((node_count, 2)), np.empty(node_count)  # Trait and optimum; the optimum's change.
    nodes = draws.nodes
    optimum, sizes = np.empty(nodes.shape[0]), np.full(nodes.shape, np.nan)
    for s in range(optimum.size):
        shifted = evaluate_draw(data, draws, s, state)[1][0]
        for node in range(node_count):
            left = links[CHILD, node]
            if node == 0:
                prediction = load_root_prediction(root)
            else:
                parent = get_parent(links, node)
                prediction = (node_values[parent, 0], node_values[parent, 1], 0.0, 0.0, root[5] * shifted[node])
            if node == 0 or shifted[node]:
                _, t, _, _, tt = condition_prediction(
                    prediction, load_message(messages, node) if with_likelihood else flat_message
                )[0]
                t += math.sqrt(max(tt, 0.0)) * rng.standard_normal()
                change[node] = t - prediction[1]
                slope = prediction[3] / prediction[4] if prediction[4] > 0 else 0.0
                prediction = (prediction[0] + slope * change[node], t, prediction[2] - slope * prediction[3], 0.0, 0.0)
            if left:
                prediction = propagate_prediction(work, node, prediction, 0.0, 1.0) if node else prediction
                first = load_marginal_message(messages, left, shifted, root[5])
                clade_message = join_messages(first, load_marginal_message(messages, left + 1, shifted, root[5]))
                x, t, xx, _, _ = condition_prediction(prediction, clade_message if with_likelihood else flat_message)[0]
                store_row(node_values, node, (x + math.sqrt(max(xx, 0.0)) * rng.standard_normal(), t))
        optimum[s] = draws.p[s, THETA] + change[0]
        for i in range(nodes.shape[1]):
            if nodes[s, i] >= 0:
                sizes[s, i] = change[nodes[s, i]]
    return optimum, sizes, np.empty((*nodes.shape, 0))
