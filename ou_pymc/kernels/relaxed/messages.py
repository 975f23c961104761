"""The relaxed OU model with the shift sizes integrated out: message passing on (trait, optimum).

A clade's likelihood at the top of its branch is a message of eight numbers: an observation `m = g * x + f * theta +
N(0, s)`, a factor `exp(h * theta - j * theta^2 / 2)`, and a constant `exp(c) / sqrt(d)`. The data outside the clade
give a prediction: two means and three covariances. Traits and optima are relative to the root optimum's prior mean. A
tip observes its trait plus `p[SHAPE]` times its optimum: with `p[SHAPE] = 1` and alpha = 0, a shift is a jump in the
trait.
"""

import math
from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel
from ou_pymc.kernels.binary_tree import FORK, LEAF
from ou_pymc.kernels.relaxed import methods
from ou_pymc.kernels.relaxed.methods import ShiftIndicatorArrays
from ou_pymc.kernels.scalar.events import CLASS_COUNT, scale_rates
from ou_pymc.kernels.scalar.gaussian_tree import (
    LOG_2PI,
    A,
    B,
    V,
    allocate_workspace,
    compute_normal_logpdf,
    merge_observations,
)
from ou_pymc.kernels.scalar.least_squares import copy_with_unit_optima
from ou_pymc.kernels.scalar.likelihood import (
    LikelihoodData,
    compute_replicate_log_density,
    compute_tip_observations,
    is_admissible,
)
from ou_pymc.kernels.scalar.process import ALPHA, FREE, SHAPE, SHIFT_SD, THETA_SD, WITHIN, X0, fill_transitions

type Message = tuple[float, float, float, float, float, float, float, float]
type Prediction = tuple[float, float, float, float, float]

THETA = ALPHA + 2
# The term that a shift explains cancels a term of `c`. At extremely small variances both are huge, and cancellation
# error could appear as a high likelihood. Use 0.5 - 1e-14, so that it can only decrease the log-likelihood.
SAFE_HALF = 0.5 - 1e-14


class MessageState(NamedTuple):
    branches: np.ndarray  # the scalar work array at theta = 1, so that row B is 1 - a
    tips: np.ndarray  # (nodes, 4): m, g, f and s at a tip
    messages: np.ndarray  # (nodes, 8), at the top of each branch but below its shift
    root: np.ndarray  # the root's prediction, the variance of a shift, and the likelihood's constant
    class_messages: np.ndarray  # the messages, for every node and class


@methods.allocate_state.register(LikelihoodData)
@kernel
def allocate_state(data: LikelihoodData, with_rates: bool) -> MessageState:
    node_count = data.forest.sizes[0]
    tips = np.zeros((node_count, 4))
    tips[:, 3] = 1.0
    return MessageState(
        allocate_workspace(node_count),
        tips,
        np.empty((node_count, 8)),
        np.empty(7),
        np.empty((node_count * CLASS_COUNT * with_rates, 8)),
    )


@inline
def store_row(rows: np.ndarray, node: int, values: tuple) -> None:
    for i in range(len(values)):
        rows[node, i] = values[i]


@inline
def load_message(rows: np.ndarray, i: int) -> Message:
    return rows[i, 0], rows[i, 1], rows[i, 2], rows[i, 3], rows[i, 4], rows[i, 5], rows[i, 6], rows[i, 7]


@inline
def load_prediction(rows: np.ndarray, i: int) -> Prediction:
    return rows[i, 0], rows[i, 1], rows[i, 2], rows[i, 3], rows[i, 4]


@inline
def load_root_prediction(root: np.ndarray) -> Prediction:
    return root[0], root[1], root[2], root[3], root[4]


@inline
def load_tip_message(tips: np.ndarray, node: int) -> Message:
    return tips[node, 0], tips[node, 1], tips[node, 2], tips[node, 3], 0.0, 0.0, 0.0, 1.0


@inline
def marginalize_shift(message: Message, shifted: bool, variance: float) -> Message:
    """Return `message` with the size of the branch's shift integrated out, if it is `shifted`."""
    if not shifted:
        return message
    m, g, f, s, j, h, c, d = message
    k = 1 / (1 + variance * j)
    posterior_variance = variance * k
    return (
        m - f * posterior_variance * h,
        g,
        f * k,
        s + f * f * posterior_variance,
        j * k,
        h * k,
        c + SAFE_HALF * posterior_variance * h * h,
        d / k,
    )


@inline
def load_marginal_message(messages: np.ndarray, node: int, shifted: np.ndarray, variance: float) -> Message:
    return marginalize_shift(load_message(messages, node), shifted[node], variance)


@inline
def join_messages(first: Message, second: Message) -> Message:
    m1, g1, f1, s1, j1, t1, c1, d1 = first
    m2, g2, f2, s2, j2, t2, c2, d2 = second
    h1, h2, variance, w1, w2 = merge_observations(g1, s1, g2, s2)
    precision = 1 / variance
    contrast, loading = h2 * m1 - h1 * m2, h2 * f1 - h1 * f2
    c, d = c1 + c2 - 0.5 * contrast * contrast * precision, d1 * d2 * variance
    if not 1e-80 < d < 1e80:
        c, d = c - 0.5 * math.log(d), 1.0
    return (
        (w1 * m1 + w2 * m2) * precision,
        max(g1, g2),
        (w1 * f1 + w2 * f2) * precision,
        s1 * precision * s2,
        j1 + j2 + loading * loading * precision,
        t1 + t2 + loading * contrast * precision,
        c,
        d,
    )


@inline
def propagate_message(branches: np.ndarray, node: int, message: Message, factor: float) -> Message:
    m, g, f, s, j, h, c, d = message
    if node == 0:
        return message
    return m, g * branches[A, node], f + g * branches[B, node], s + g * g * branches[V, node] * factor, j, h, c, d


@inline
def update_fork_message(
    branches: np.ndarray, messages: np.ndarray, node: int, left: int, shifted: np.ndarray, variance: float
) -> None:
    """Recompute the message of fork `node` from those of its children, `left` and `left + 1`."""
    first = load_marginal_message(messages, left, shifted, variance)
    second = load_marginal_message(messages, left + np.uint32(1), shifted, variance)
    store_row(messages, node, propagate_message(branches, node, join_messages(first, second), 1.0))


@inline
def condition_prediction(prediction: Prediction, message: Message) -> tuple[Prediction, float, float, float, float]:
    """Condition `prediction` on `message`.

    Returns the updated prediction; the message's score and information for the optimum's mean; and the residual and
    variance of its observation.
    """
    x, t, xx, xt, tt = prediction
    m, g, f, s, j, h, _, _ = message
    k = 1 / (1 + j * tt)
    score, information = (h - j * t) * k, j * k
    loading = f * k - g * xt * information
    x, t, xx, xt, tt = x + xt * score, t + tt * score, xx - xt * xt * information, xt * k, tt * k
    covariance_x, covariance_t = g * xx + f * xt, g * xt + f * tt
    residual, variance = m - g * x - f * t, s + max(g * covariance_x + f * covariance_t, 0.0)
    precision = 1 / variance
    gain_x, gain_t = covariance_x * precision, covariance_t * precision
    updated = (
        x + gain_x * residual,
        t + gain_t * residual,
        xx - gain_x * covariance_x,
        xt - gain_x * covariance_t,
        tt - gain_t * covariance_t,
    )
    score += loading * residual * precision
    return updated, score, information + loading * loading * precision, residual, variance


@inline
def propagate_prediction(
    branches: np.ndarray, node: int, prediction: Prediction, variance: float, factor: float
) -> Prediction:
    """Return the prediction at `node`, from that at the top of its branch and the `variance` of a shift there."""
    x, t, xx, xt, tt = prediction
    a, b = branches[A, node], branches[B, node]
    tt += variance
    covariance_t = a * xt + b * tt
    return a * x + b * t, t, a * (a * xx + b * xt) + b * covariance_t + branches[V, node] * factor, covariance_t, tt


@inline
def compute_root_log_likelihood(root: np.ndarray, message: Message) -> float:
    """Return the log-likelihood, given the root's `message`."""
    _, _, _, residual, variance = condition_prediction(load_root_prediction(root), message)
    _, _, _, _, j, h, c, d = message
    variance_ratio = 1 + j * root[4]
    value = root[6] + c + SAFE_HALF * h * h * root[4] / variance_ratio - 0.5 * math.log(d * variance_ratio)
    value += compute_normal_logpdf(residual, variance)
    return value if math.isfinite(value) else -np.inf


@methods.compute_collapsed_log_likelihood.register(LikelihoodData)
@kernel
def compute_collapsed_log_likelihood(
    data: LikelihoodData, p: np.ndarray, indicators: ShiftIndicatorArrays, state: MessageState
) -> float:
    process, links, node_count = data.process, data.forest.links[0], data.forest.sizes[0]
    if not is_admissible(process, p):
        return -np.inf
    (branches, tips, messages, root, _), (shifted, classes) = state, indicators
    fill_transitions(process, copy_with_unit_optima(process, p), links, data.forest.spans[0], node_count, branches)
    if classes.size:
        scale_rates(links, node_count, classes, branches)
    y, error = compute_tip_observations(data, p)
    for i in range(y.size):
        store_row(tips, links[LEAF, i], (y[i] - p[THETA], 1.0, p[SHAPE], error[i]))
    root_covariance = 0.0 if process.root == FREE else p[THETA_SD] ** 2
    root[0], root[1] = p[X0] - p[THETA] if process.root == FREE else 0.0, 0.0
    root[2], root[3], root[4] = root_covariance + branches[V, 0], root_covariance, p[THETA_SD] ** 2
    root[5] = variance = p[SHIFT_SD] ** 2
    root[6] = compute_replicate_log_density(data.tips, p[WITHIN])[0] - 0.5 * (y.size - 1) * LOG_2PI

    for node in range(np.uint32(node_count)):
        store_row(messages, node, propagate_message(branches, node, load_tip_message(tips, node), 1.0))
    for j in range(node_count // 2 - 1, -1, -1):
        update_fork_message(branches, messages, links[FORK, j], np.uint32(2 * j + 1), shifted, variance)
    return compute_root_log_likelihood(root, load_message(messages, 0))
