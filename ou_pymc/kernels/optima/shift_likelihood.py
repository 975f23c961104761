"""Multivariate traits with optimum shifts or jumps, and rate shifts, on any branch.

Each node has an optimum index, that of the branch above it. Each branch shifts independently, to any of the other K - 1
optima in a pool of size K. Only optima that some lineage uses are stored. With K infinite, no optimum is reached twice.
Optima are normal with mean `theta[0]` and a covariance that keeps the axes independent.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel
from ou_pymc.kernels import methods
from ou_pymc.kernels.relaxed.branches import RatePrior, compute_rate_placement_log_prior
from ou_pymc.kernels.scalar.events import CLASS_WEIGHTS, get_parent
from ou_pymc.kernels.scalar.gaussian_tree import LOG_2PI
from ou_pymc.kernels.traits.matrix_algebra import (
    add_scaled_matrix,
    backpropagate_matrix_tape,
    compute_cholesky,
    compute_congruence,
    invert_lower_triangular,
    multiply_matrices,
    transpose_matrix,
)
from ou_pymc.kernels.traits.multivariate_data import (
    EXPECTED,
    Lineages,
    MultivariateData,
    ParameterMatrices,
    get_lineages,
    get_matrices,
    replace_optima,
)
from ou_pymc.kernels.traits.multivariate_draws import compute_rate_factors
from ou_pymc.kernels.traits.multivariate_likelihood import compute_derived_parameters, compute_lineages_log_density

INFINITE_POOL_SIZE = 1e30  # effectively infinite, so that no optimum is shared


class ShiftIndicators(NamedTuple):
    """Arrays indexed by node. Optimum indices are numbered in order of first occurrence."""

    optimum_indices: np.ndarray
    jumped: np.ndarray
    classes: np.ndarray


class MismatchPenalty(NamedTuple):
    """Each indicator that differs from these reference values lowers the log posterior by `strength`."""

    strength: float
    shifted: np.ndarray  # whether each node has an optimum shift or a jump
    classes: np.ndarray


class ShiftData(NamedTuple):
    """Likelihood data with fixed shift indicators. Its likelihood includes the priors of optima and shift locations."""

    data: MultivariateData
    shift_indicators: ShiftIndicators
    deviations: np.ndarray  # optima minus their prior mean; zero rows in a model with jumps
    branches: int


@kernel
def build_shift_lineages(data: MultivariateData, indicators: ShiftIndicators) -> Lineages:
    links, spans, node_count, _, _, _ = get_lineages(data.forest, 0)
    return Lineages(
        links,
        spans,
        node_count,
        indicators.optimum_indices,
        compute_rate_factors(links, indicators.classes),
        indicators.jumped,
    )


@kernel
def apply_optimum_deviations(matrices: ParameterMatrices, deviations: np.ndarray) -> ParameterMatrices:
    """Return `matrices` with theta set to `theta[0] + deviations`."""
    theta = np.empty((max(len(deviations), 1), deviations.shape[1]))
    for k, c in np.ndindex(theta.shape):
        theta[k, c] = matrices.theta[0, c] + (deviations[k, c] if len(deviations) else 0.0)
    return replace_optima(matrices, theta)


@inline
def has_shift(links: np.ndarray, indicators: ShiftIndicators, node: int) -> bool:
    return (
        indicators.jumped[node] > 0
        or indicators.optimum_indices[node] != indicators.optimum_indices[get_parent(links, node)]
    )


@kernel
def count_shifts(links: np.ndarray, indicators: ShiftIndicators) -> int:
    shift_count = 0
    for node in range(1, indicators.optimum_indices.size):
        shift_count += has_shift(links, indicators, node)
    return shift_count


@inline
def compute_log_placement_prior(expected_count: float, shift_count: int, branch_count: int) -> tuple[float, float]:
    """Return the log prior of one placement of `shift_count` shifts, and its derivative in `expected_count`."""
    if not 0 < expected_count < branch_count:
        return -np.inf, 0.0
    value = shift_count * math.log(expected_count / branch_count) + (branch_count - shift_count) * math.log1p(
        -expected_count / branch_count
    )
    return value, shift_count / expected_count - (branch_count - shift_count) / (branch_count - expected_count)


@kernel
def compute_log_partition_prior(pool_size: float, shift_count: int, optimum_count: int) -> float:
    """Return the log probability of one partition of the root and `shift_count` shifts into `optimum_count` optima.

    The optima are drawn from a pool of `pool_size`.
    """
    probability = 1.0
    for k in range(2, optimum_count):
        probability *= max(pool_size - k, 0.0) / (pool_size - 1)
    return math.log(probability) - (shift_count + 1 - optimum_count) * math.log(pool_size - 1)


@kernel
def compute_log_mean_partition_prior(pool_sizes: np.ndarray, shift_count: int, optimum_count: int) -> float:
    """Return the log of the partition prior averaged over `pool_sizes`."""
    total = -np.inf
    for pool_size in pool_sizes:
        total = (
            np.logaddexp(total, compute_log_partition_prior(pool_size, shift_count, optimum_count))
            if pool_size >= optimum_count
            else total
        )
    return total - math.log(pool_sizes.size)


@kernel
def compute_log_rate_class_prior(rate_prior: RatePrior, classes: np.ndarray) -> float:
    """Return the log prior of the rate shifts in `classes`."""
    value = compute_rate_placement_log_prior(rate_prior, np.count_nonzero(classes)) if rate_prior.probability else 0.0
    for rate_class in classes:
        value += math.log(CLASS_WEIGHTS[rate_class]) if rate_class else 0.0
    return value


@kernel
def count_mismatches(links: np.ndarray, indicators: ShiftIndicators, penalty: MismatchPenalty) -> int:
    mismatch_count = 0
    for node in range(1, indicators.optimum_indices.size):
        mismatch_count += (has_shift(links, indicators, node) != penalty.shifted[node]) + (
            indicators.classes[node] != penalty.classes[node]
        )
    return mismatch_count


@methods.compute_log_likelihood.register(ShiftData)
@kernel
def compute_log_likelihood(shift_data: ShiftData, p: np.ndarray, dp: np.ndarray) -> float:
    (data, indicators, deviations, branch_count), dq = shift_data, np.zeros(p.size)
    q, (optimum_count, d) = compute_derived_parameters(data, p), deviations.shape
    matrices = apply_optimum_deviations(get_matrices(data, q), deviations)
    d_matrices = get_matrices(data, dq)
    lineages = build_shift_lineages(data, indicators)
    d_theta, expected_index = np.zeros(matrices.theta.shape), data.offsets[EXPECTED]
    value = compute_lineages_log_density(
        data.process, data.tips, matrices, lineages, data.state, replace_optima(d_matrices, d_theta), dp.size > 0
    )
    log_placement_prior, dq[expected_index] = compute_log_placement_prior(
        q[expected_index], count_shifts(lineages.links, indicators), branch_count
    )
    for k, c in np.ndindex(d_theta.shape):
        d_matrices.theta[0, c] += d_theta[k, c]
    if optimum_count:
        covariance = np.zeros((d, d))
        add_scaled_matrix(matrices.sigma2[0], matrices.shift_scales[0], covariance)
        add_scaled_matrix(matrices.noise, matrices.shift_scales[1], covariance)
        whitening = invert_lower_triangular(compute_cholesky(covariance))
        whitened = multiply_matrices(whitening, transpose_matrix(deviations))
        excess = multiply_matrices(whitened, transpose_matrix(whitened))
        for c in range(d):
            value += optimum_count * (math.log(whitening[c, c]) - 0.5 * LOG_2PI) - 0.5 * excess[c, c]
            excess[c, c] -= optimum_count
        d_covariance = compute_congruence(transpose_matrix(whitening), excess)
        add_scaled_matrix(d_covariance, 0.5 * matrices.shift_scales[0], d_matrices.sigma2[0])
        add_scaled_matrix(d_covariance, 0.5 * matrices.shift_scales[1], d_matrices.noise)
        for r, c in np.ndindex(d, d):
            d_matrices.shift_scales[0] += 0.5 * d_covariance[r, c] * matrices.sigma2[0, r, c]
            d_matrices.shift_scales[1] += 0.5 * d_covariance[r, c] * matrices.noise[r, c]
    if dp.size:
        backpropagate_matrix_tape(data.matrix_tape, d, q, dq)
    for index in range(dp.size):
        dp[index] = dq[index]
    return value + log_placement_prior if math.isfinite(value) else -np.inf


@kernel
def compute_shift_log_likelihoods(shift_data: ShiftData, draws: np.ndarray, deviations: np.ndarray) -> Any:
    """Return the log-likelihood at each `draws[s]` with optimum deviations `deviations[s]`."""
    out = np.empty(len(draws))
    for s in range(out.size):
        out[s] = compute_log_likelihood(
            ShiftData(shift_data.data, shift_data.shift_indicators, deviations[s], shift_data.branches),
            draws[s],
            np.empty(0),
        )
    return out
