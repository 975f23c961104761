"""Message passing for the linear Gaussian model on a tree, `child = a * parent + b + N(0, v)`.

In the upward pass, a clade's data are summarized as one observation `m = g * x + N(0, s)` of its ancestor `x`. Both `g`
(no dependence on the ancestor) and `s` (a tip at distance zero) may be zero, which neither the information form nor the
moment form allows. A tip without a value observes 0 with `g = 0, s = 1`, which is uninformative and adds only a
constant to the log-density. The root is a branch with `a = 0`.
"""

import math

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel
from ou_pymc.kernels.binary_tree import FORK, LEAF

# Rows of the work array: the transition of the branch above each node; the observation at the node; the mean and
# variance of its parent given all data outside the node's clade; and, for the gradient of a diffusion, the branch's
# alpha * t, its mean of exp(-alpha * t) and its theta.
A, B, V, M, G, S, OUT_MEAN, OUT_VAR, DECAY, MEAN_DECAY, BRANCH_THETA = range(11)
LOG_2PI = math.log(2 * math.pi)


@inline
def allocate_workspace(node_count: int) -> np.ndarray:
    return np.empty((BRANCH_THETA + 1, node_count))


@inline
def merge_observations(g1: float, s1: float, g2: float, s2: float) -> tuple[float, float, float, float, float]:
    """Rotate two observations into a contrast and one observation of the same ancestor.

    The contrast is `h2 * m1 - h1 * m2` with variance `d`. The observation is `(w1 * m1 + w2 * m2) / d`,
    with `g = max(g1, g2)` and `s = s1 * s2 / d`. Returns `h1, h2, d, w1, w2`.
    """
    ratio = min(g1, g2) / (max(g1, g2) + 1e-300)
    h1 = 1.0 if g1 >= g2 else ratio
    h2 = ratio if g1 >= g2 else 1.0
    return h1, h2, h2 * h2 * s1 + h1 * h1 * s2, h1 * s2, h2 * s1


@inline
def propagate_to_parent(work: np.ndarray, node: int) -> tuple[float, float, float]:
    """Return the observation `m, g, s` at `node` as an observation of its parent."""
    g = work[G, node]
    return work[M, node] - g * work[B, node], g * work[A, node], work[S, node] + g * g * work[V, node]


@inline
def predict_node(work: np.ndarray, node: int) -> tuple[float, float]:
    """Return the mean and variance of `node` given all data outside its clade. Requires `run_downward_pass`."""
    a = work[A, node]
    return a * work[OUT_MEAN, node] + work[B, node], a * a * work[OUT_VAR, node] + work[V, node]


@inline
def compute_innovation(work: np.ndarray, node: int) -> tuple[float, float]:
    """Return the residual of the observation at `node`, given all data outside its clade, and its variance."""
    mean, variance = predict_node(work, node)
    g = work[G, node]
    return work[M, node] - g * mean, work[S, node] + g * g * variance


@inline
def condition_on_observation(mean: float, variance: float, m: float, g: float, s: float) -> tuple[float, float]:
    """Update N(mean, variance) with the observation `m = g * x + N(0, s)`."""
    kalman_gain = variance / (s + g * g * variance + 1e-300)
    return mean + kalman_gain * g * (m - g * mean), kalman_gain * s


@inline
def update_fork_observation(work: np.ndarray, node: int, left: int) -> tuple[float, float]:
    """Recompute the observation at fork `node`; return its squared standardized contrast and the contrast variance."""
    (m1, g1, s1), (m2, g2, s2) = propagate_to_parent(work, left), propagate_to_parent(work, left + np.uint32(1))
    h1, h2, d, w1, w2 = merge_observations(g1, s1, g2, s2)
    precision = 1 / d
    work[M, node], work[G, node], work[S, node] = (w1 * m1 + w2 * m2) * precision, max(g1, g2), s1 * precision * s2
    return (h2 * m1 - h1 * m2) ** 2 * precision, d


@inline
def compute_normal_logpdf(residual: float, variance: float) -> float:
    return -0.5 * (LOG_2PI + math.log(variance) + residual * residual / variance)


@kernel
def run_upward_pass(links: np.ndarray, node_count: int, y: np.ndarray, error: np.ndarray, work: np.ndarray) -> float:
    """Return the log-density of tip values `y` with error variances `error`; -inf if the covariance is singular."""
    for node in range(node_count if node_count >= 2 * y.size else 0):  # Otherwise there are no dummy tips.
        work[M, node], work[G, node], work[S, node] = 0.0, 0.0, 1.0
    for i in range(y.size):
        tip = links[LEAF, i]
        work[M, tip], work[G, tip], work[S, tip] = y[i], 1.0, error[i]

    total, determinant = 0.0, 1.0
    for j in range(node_count // 2 - 1, -1, -1):
        m1, g1, s1 = propagate_to_parent(work, np.uint32(2 * j + 1))
        m2, g2, s2 = propagate_to_parent(work, np.uint32(2 * j + 2))
        h1, h2, d, w1, w2 = merge_observations(g1, s1, g2, s2)
        precision = 1.0 / d
        node = links[FORK, j]
        work[M, node] = (w1 * m1 + w2 * m2) * precision
        work[G, node] = max(g1, g2)
        work[S, node] = s1 * precision * s2
        total += (h2 * m1 - h1 * m2) ** 2 * precision
        determinant *= d
        if not 1e-150 < determinant < 1e150:  # Take the logarithm only near overflow or underflow.
            total += math.log(determinant)
            determinant = 1.0
    m, _, s = propagate_to_parent(work, 0)
    total += m * m / s + math.log(determinant * s) + y.size * LOG_2PI
    return -0.5 * total if math.isfinite(total) else -np.inf


@kernel
def run_downward_pass(links: np.ndarray, node_count: int, work: np.ndarray) -> None:
    """After `run_upward_pass`, predict each node's parent from the data outside the node's clade."""
    work[OUT_MEAN, 0] = work[OUT_VAR, 0] = 0.0
    for j in range(node_count // 2):
        mean, variance = predict_node(work, links[FORK, j])
        left, right = np.uint32(2 * j + 1), np.uint32(2 * j + 2)
        m, g, s = propagate_to_parent(work, right)
        work[OUT_MEAN, left], work[OUT_VAR, left] = condition_on_observation(mean, variance, m, g, s)
        m, g, s = propagate_to_parent(work, left)
        work[OUT_MEAN, right], work[OUT_VAR, right] = condition_on_observation(mean, variance, m, g, s)


@kernel
def whiten_columns(links: np.ndarray, node_count: int, work: np.ndarray, columns: np.ndarray, out: np.ndarray) -> float:
    """Write the standardized contrasts of zero-mean `columns` to `out`; return the covariance's log determinant.

    Requires `run_upward_pass`. `columns` has shape (node_count, any), holds the tips' values and zeros at dummy tips,
    and is overwritten at forks. `out` has one row per fork and a last row for the root.
    """
    log_determinant, determinant = 0.0, 1.0
    for j in range(node_count // 2 - 1, -1, -1):
        left, right, node = np.uint32(2 * j + 1), np.uint32(2 * j + 2), links[FORK, j]
        _, g1, s1 = propagate_to_parent(work, left)
        _, g2, s2 = propagate_to_parent(work, right)
        h1, h2, d, w1, w2 = merge_observations(g1, s1, g2, s2)
        scale = 1.0 / math.sqrt(d)
        h1, h2, w1, w2 = h1 * scale, h2 * scale, w1 * scale * scale, w2 * scale * scale
        for c in range(columns.shape[1]):
            m1, m2 = columns[left, c], columns[right, c]
            out[np.uint32(j), c] = h2 * m1 - h1 * m2
            columns[node, c] = w1 * m1 + w2 * m2
        determinant *= d
        if not 1e-150 < determinant < 1e150:
            log_determinant += math.log(determinant)
            determinant = 1.0
    s = propagate_to_parent(work, 0)[2]
    for c in range(columns.shape[1]):
        out[node_count // 2, c] = columns[0, c] / math.sqrt(s)
    return log_determinant + math.log(determinant * s)


@kernel
def simulate_nodes(links: np.ndarray, node_count: int, work: np.ndarray, normals: np.ndarray, out: np.ndarray) -> None:
    """Simulate node values from the root into `out`, given one standard normal per node. Zeros give the means."""
    out[0] = work[B, 0] + math.sqrt(work[V, 0]) * normals[0]
    for j in range(node_count // 2):
        parent = links[FORK, j]
        for node in (np.uint32(2 * j + 1), np.uint32(2 * j + 2)):
            out[node] = work[A, node] * out[parent] + work[B, node] + math.sqrt(work[V, node]) * normals[node]
