"""The transition `(a, b, v)` of each branch as a function of the parameters, and its gradient.

Every kernel takes one vector `p`: the scalars below, then alpha, sigma2 and theta for each regime, then the predictors'
coefficients, and optionally an extra offset and error variance for each species. Outside the kernels, only
`get_parameter_indices` defines this layout. BM is OU with alpha = 0 and a free root.
"""

import math
from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline, jit_reassociate, kernel
from ou_pymc.kernels.binary_tree import CHILD, LENGTH, REGIME, START
from ou_pymc.kernels.scalar.gaussian_tree import (
    BRANCH_THETA,
    DECAY,
    MEAN_DECAY,
    OUT_MEAN,
    OUT_VAR,
    A,
    B,
    G,
    V,
    compute_innovation,
)

# SHAPE is EB's rate, Pagel's lambda, or 1 if shifts are jumps. THETA_SD is the prior sd of a root optimum that is
# integrated out.
X0, SHAPE, NOISE, WITHIN, SHIFT_SD, EXPECTED_SHIFTS, THETA_SD, ALPHA = range(8)
DIFFUSION, EARLY_BURST, LAMBDA, INDEPENDENT = range(4)
ROOTS = ("stationary", "optimum", "free")
STATIONARY, OPTIMUM, FREE = range(3)
DECAY_SERIES = tuple(1 / math.factorial(i + 1) for i in range(12))


class ProcessConfig(NamedTuple):
    kind: int
    root: int
    regimes: int


SCALAR_ROLES = ("x0", "shape", "noise", "within", "shift_sd", "expected", "theta_sd")
BLOCK_ROLES = ("alpha", "sigma2", "theta", "beta")


def get_parameter_indices(role: str, regime_count: int, predictor_count: int = 0) -> range:
    """Return the indices in `p` of `role`, one of `SCALAR_ROLES` or `BLOCK_ROLES`. An empty `role` means "beta"."""
    role = role or BLOCK_ROLES[-1]
    if role in SCALAR_ROLES:
        return range(SCALAR_ROLES.index(role), SCALAR_ROLES.index(role) + 1)
    first = ALPHA + regime_count * BLOCK_ROLES.index(role)
    return range(first, first + (predictor_count if role == "beta" else regime_count))


@inline
def get_theta_offset(process: ProcessConfig) -> int:
    return ALPHA + 2 * process.regimes


@inline
def get_beta_offset(process: ProcessConfig) -> int:
    return ALPHA + 3 * process.regimes


@inline
def compute_mean_decay(x: float) -> float:
    """Return (1 - exp(-x)) / x for x >= 0, to rounding error. Uses a series and argument doubling, which vectorize."""
    half = (x if x < 40.0 else 40.0) / 256
    square = 4 * half * half
    even = odd = 0.0
    for i in range(len(DECAY_SERIES) - 2, -1, -2):
        even, odd = even * square + DECAY_SERIES[i], odd * square + DECAY_SERIES[i + 1]
    r = even - 2 * half * odd
    for _ in range(7):
        r -= half * r * r
        half += half
    return r if x < 40.0 else 1.0 / x


@inline
def compute_decay_derivative(x: float, end: float, mean: float) -> float:
    """Return the derivative of `mean = compute_mean_decay(x)`, given `end = exp(-x)`."""
    return (end - mean) / x if x > 1e-3 else -0.5 + x * (1 / 3 - x * (1 / 8 - x / 30))


@inline
def compute_effective_length(
    kind: int, shape: float, links: np.ndarray, spans: np.ndarray, node: int
) -> tuple[float, float]:
    """Return the variance per unit sigma2 that the branch above `node` adds, and its derivative in `shape`."""
    length, start = spans[LENGTH, node], spans[START, node]
    if kind == LAMBDA:
        tip_depth = start + length if links[CHILD, node] == 0 else 0.0
        return shape * length + (1 - shape) * tip_depth, length - tip_depth
    if kind == EARLY_BURST:
        x = -shape * length
        mean = math.expm1(-x) / -x if x != 0 else 1.0
        derivative = compute_decay_derivative(x, 1 - x * mean, mean) if x > -1e-3 else (1 - x * mean - mean) / x
        scale = length * math.exp(shape * start)
        return scale * mean, scale * (start * mean - length * derivative)
    return 1.0, 0.0


@kernel
def fill_transitions(
    process: ProcessConfig, p: np.ndarray, links: np.ndarray, spans: np.ndarray, node_count: int, work: np.ndarray
) -> None:
    """Fill rows A, B and V of `work` (and DECAY, MEAN_DECAY and BRANCH_THETA, for a diffusion)."""
    alpha = p[ALPHA:]
    sigma2, theta = alpha[process.regimes :], alpha[2 * process.regimes :]
    if process.kind == DIFFUSION:
        decay, branch_theta, variance, lengths = work[DECAY], work[BRANCH_THETA], work[V], spans[LENGTH]
        for node in range(node_count):
            # With one regime, LLVM eliminates the lookup.
            regime = np.int64(links[REGIME, node]) if process.regimes > 1 else 0
            decay[node], branch_theta[node], variance[node] = (
                alpha[regime] * lengths[node],
                theta[regime],
                sigma2[regime],
            )
        for node in range(node_count):  # Separate from the lookups, so that it vectorizes.
            average_decay = work[MEAN_DECAY, node] = compute_mean_decay(decay[node])
            reversion = decay[node] * average_decay
            work[A, node] = 1.0 - reversion if reversion < 1.0 else 0.0
            work[B, node] = reversion * branch_theta[node]
            variance[node] *= lengths[node] * average_decay * (1.0 - 0.5 * reversion)
    else:
        reversion = 1.0 if process.kind == INDEPENDENT else 0.0
        for node in range(node_count):
            regime = links[REGIME, node]
            work[A, node] = 1.0 - reversion
            work[B, node] = reversion * theta[regime]
            work[V, node] = sigma2[regime] * compute_effective_length(process.kind, p[SHAPE], links, spans, node)[0]
    regime = links[REGIME, 0]
    work[A, 0] = 0.0
    work[B, 0] = p[X0] if process.root == FREE else theta[regime]
    work[V, 0] = sigma2[regime] / (2 * alpha[regime]) if process.root == STATIONARY else 0.0


@inline
def compute_branch_score(work: np.ndarray, node: int) -> tuple[float, float, float]:
    """Return the log-density's derivatives in a, b and v of the branch above `node`. Requires `run_downward_pass`."""
    residual, variance = compute_innovation(work, node)
    weight = work[G, node] / variance
    db = weight * residual
    twice_dv = db * db - weight * work[G, node]
    return db * work[OUT_MEAN, node] + twice_dv * work[A, node] * work[OUT_VAR, node], db, 0.5 * twice_dv


@kernel
def compute_branch_scores(node_count: int, work: np.ndarray) -> np.ndarray:
    """Return `compute_branch_score` for every branch; shape (3, node_count)."""
    out = np.empty((3, node_count))
    for node in range(node_count):
        out[0, node], out[1, node], out[2, node] = compute_branch_score(work, node)
    return out


@kernel
def compute_diffusion_gradients(
    lengths: np.ndarray, node_count: int, work: np.ndarray, adjoints: np.ndarray
) -> np.ndarray:
    """Return each branch's contribution to the gradient; shape (4, node_count).

    The rows are the derivatives in alpha through a and b; in alpha through v, divided by sigma2; in sigma2; and in
    theta, divided by alpha. The loop has no lookup by regime, so it vectorizes.
    """
    gradients = np.empty((4, node_count))
    for node in range(node_count):
        da, db, dv = adjoints[0, node], adjoints[1, node], adjoints[2, node]
        length, a, x, average_decay = lengths[node], work[A, node], work[DECAY, node], work[MEAN_DECAY, node]
        mean = average_decay * (1.0 - 0.5 * x * average_decay)
        gradients[0, node] = length * a * (db * work[BRANCH_THETA, node] - da)
        gradients[1, node] = 2 * length * length * dv * compute_decay_derivative(2 * x, a * a, mean)
        gradients[2, node] = length * dv * mean
        gradients[3, node] = length * db * average_decay
    return gradients


@jit_reassociate
def sum_by_regime(branch_values: np.ndarray, regimes: np.ndarray, regime_count: int) -> np.ndarray:
    """Sum each row of `branch_values` over the branches of each regime, skipping the root; shape (regimes, rows)."""
    sums = np.zeros((regime_count, branch_values.shape[0]))
    if regime_count > 4:
        for node in range(1, branch_values.shape[1]):
            for row in range(branch_values.shape[0]):
                sums[regimes[node], row] += branch_values[row, node]
        return sums
    for regime in range(regime_count):  # For few regimes, one vectorized pass per regime is faster.
        for row in range(branch_values.shape[0]):
            total, values, branch_regimes = 0.0, branch_values[row, 1:], regimes[1:]
            for node in range(values.size):
                total += values[node] if branch_regimes[node] == regime else 0.0
            sums[regime, row] = total
    return sums


@kernel
def add_gradient(
    process: ProcessConfig,
    p: np.ndarray,
    links: np.ndarray,
    spans: np.ndarray,
    node_count: int,
    work: np.ndarray,
    adjoints: np.ndarray,
    weight: float,
    out: np.ndarray,
) -> None:
    """Add `weight` times the gradient in `p` to `out`, given the `adjoints` of each branch's a, b and v."""
    alpha, d_alpha = p[ALPHA:], out[ALPHA:]
    sigma2 = alpha[process.regimes :]
    d_sigma2, d_theta = d_alpha[process.regimes :], d_alpha[2 * process.regimes :]
    if process.kind == DIFFUSION:
        gradients = compute_diffusion_gradients(spans[LENGTH], node_count, work, adjoints)
        sums = sum_by_regime(gradients, links[REGIME], process.regimes)
        for regime in range(process.regimes):
            d_alpha[regime] += weight * (sums[regime, 0] + sums[regime, 1] * sigma2[regime])
            d_sigma2[regime] += weight * sums[regime, 2]
            d_theta[regime] += weight * sums[regime, 3] * alpha[regime]
    else:
        for node in range(1, node_count):
            regime, db, dv = links[REGIME, node], adjoints[1, node], adjoints[2, node]
            time, derivative = compute_effective_length(process.kind, p[SHAPE], links, spans, node)
            out[SHAPE] += weight * dv * sigma2[regime] * derivative
            d_sigma2[regime] += weight * dv * time
            d_theta[regime] += weight * db * (1.0 - work[A, node])

    regime, db, dv = links[REGIME, 0], adjoints[1, 0], adjoints[2, 0]
    out[X0 if process.root == FREE else get_theta_offset(process) + regime] += weight * db
    if process.root == STATIONARY:
        d_sigma2[regime] += weight * dv / (2 * alpha[regime])
        d_alpha[regime] -= weight * dv * work[V, 0] / alpha[regime]
