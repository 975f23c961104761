"""Transitions of the vector model of a trait (coordinate 0) and its latent predictors.

The predictors are Brownian, plus covariate effects. The trait's (a, b, v) come from the scalar model. A tracked
predictor adds the lag behind a moving optimum (Hansen, Pienaar and Orzack 2008). A direct slope approaches its regime's
slope at the rate at which the mean approaches the optimum.
"""

from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline_no_refcount, jit_no_refcount
from ou_pymc.compilation.intrinsics import get_block
from ou_pymc.kernels.binary_tree import CHILD, LEAF, LENGTH, REGIME, Forest
from ou_pymc.kernels.scalar import process as scalar
from ou_pymc.kernels.scalar.events import BRANCH_FRACTION, NEW_REGIME, NODE, get_parent
from ou_pymc.kernels.scalar.gaussian_tree import DECAY, MEAN_DECAY, A, B, V
from ou_pymc.kernels.scalar.process import (
    ALPHA,
    DECAY_SERIES,
    DIFFUSION,
    FREE,
    STATIONARY,
    ProcessConfig,
    compute_mean_decay,
    get_beta_offset,
)
from ou_pymc.kernels.vector.blocks import State, clear_block
from ou_pymc.kernels.vector.vector_messages import VectorModel

CONSTANT_TERM, LOADING, EXPECTED_VALUE = range(3)  # first axis of `RegressionData.columns`


class RegressionData(NamedTuple):
    """Likelihood data of a regression. Leaves are ordered with the species that have a trait value first."""

    process: ProcessConfig
    forest: Forest
    tips: np.ndarray  # tip table of the species with a trait value, without predictors
    state: State
    # (3, direct predictors, leaves): each is CONSTANT_TERM + LOADING * a state coordinate, with mean EXPECTED_VALUE.
    columns: np.ndarray
    sources: np.ndarray  # the state coordinate of each direct predictor
    measured: np.ndarray  # (2, latent predictors, leaves): values (NaN if missing) and their error variances
    covariates: np.ndarray  # (covariates, leaves), on which the latent predictors are regressed
    tracked: int  # the number of tracked predictors, which come first among the latent predictors
    workspace_pool: np.ndarray


class RegressionWork(NamedTuple):
    trait: np.ndarray  # work array of the trait's scalar model
    vector_model: VectorModel
    slopes: np.ndarray  # (nodes, direct predictors)


def get_regression_parameter_range(
    role: str, regime_count: int, direct_count: int, tracked_count: int, latent_count: int, covariate_count: int
) -> range:
    """Return the indices of `role` in `p`.

    The scalar process's parameters are followed by each regime's slopes, direct slopes first. The kernels read the
    predictors' covariance, not the rates and partial correlations from which it is computed.
    """
    sizes = {
        "beta": regime_count * (direct_count + tracked_count),
        "predictor_x0": latent_count,
        "predictor_noise": latent_count,
        "predictor_covariance": latent_count * latent_count,
        "slope_sd": direct_count,
        "predictor_beta": latent_count * covariate_count,
        "indirect_beta": regime_count * covariate_count,  # on the trait, through the tracked predictors
        "predictor_sigma2": latent_count,
        "predictor_correlation": latent_count * (latent_count - 1) // 2,
    }
    role = role or list(sizes)[-1]
    if role not in sizes:
        return scalar.get_parameter_indices(role, regime_count)
    offset = scalar.get_parameter_indices("beta", regime_count).start + sum(
        list(sizes.values())[: list(sizes).index(role)]
    )
    return range(offset, offset + sizes[role])


@inline_no_refcount
def get_slope_offset(data: RegressionData, regime: int) -> int:
    return get_beta_offset(data.process) + regime * (data.sources.size + data.tracked)


@inline_no_refcount
def get_latent_offsets(data: RegressionData) -> tuple[int, int, int, int]:
    """Return the offsets in `p` of the predictors' root values, noise and covariance, and of the slope shifts' sds."""
    offset, q = get_slope_offset(data, data.process.regimes), len(data.state) - 1
    return offset, offset + q, offset + 2 * q, offset + (2 + q) * q


@inline_no_refcount
def get_covariate_offset(data: RegressionData, coordinate: int, regime: int) -> int:
    """The index in `p` of the first covariate's coefficient for one coordinate of a leaf in `regime`."""
    row = coordinate - 1 if coordinate else len(data.state) - 1 + regime
    return get_latent_offsets(data)[3] + data.sources.size + row * len(data.covariates)


@inline_no_refcount
def add_covariate_effects(
    data: RegressionData, p: np.ndarray, links: np.ndarray, leaf: int, work: RegressionWork
) -> None:
    """Add the covariates' effects to the mean of the transition on the terminal branch of `leaf`."""
    d, tip = len(data.state), links[LEAF, leaf]
    for coordinate in range(d):
        offset = get_covariate_offset(data, coordinate, np.int64(links[REGIME, tip]))
        for j in range(len(data.covariates)):
            work.vector_model.innovations[tip, coordinate, d] += p[offset + j] * data.covariates[j, leaf]


@inline_no_refcount
def add_covariate_gradient(
    data: RegressionData, leaf: int, regime: int, d_innovation: np.ndarray, out: np.ndarray
) -> None:
    d = len(data.state)
    for coordinate in range(d):
        offset = get_covariate_offset(data, coordinate, regime)
        for j in range(len(data.covariates)):
            out[offset + j] += d_innovation[coordinate, d] * data.covariates[j, leaf]


@inline_no_refcount
def compute_lag_means(x: float, average_decay: float) -> tuple[float, float]:
    """Return the means of 1 - exp(-t) and of its square over t in [0, x], given `average_decay = (1 - exp(-x)) / x`."""
    if x > 0.2:
        return 1 - average_decay, 1 - average_decay * (1 + 0.5 * x * average_decay)
    remainder = 0.0
    for i in range(len(DECAY_SERIES) - 1, 1, -1):
        remainder = DECAY_SERIES[i] - x * remainder
    mean = x * (0.5 - x * remainder)
    return mean, mean * mean + average_decay * x * x * (0.25 - remainder * (1 + 0.5 * x))


@inline_no_refcount
def compute_optimum_covariance(data: RegressionData, p: np.ndarray, regime: int, c: int) -> float:
    """Return the covariance per unit time of the optimum of `regime` with latent predictor `c`."""
    slope_offset, covariance_offset = get_slope_offset(data, regime) + data.sources.size, get_latent_offsets(data)[2]
    total, q = 0.0, len(data.state) - 1
    for k in range(q):
        total += p[slope_offset + k] * p[covariance_offset + c * q + k] if k < data.tracked else 0.0
    return total


@inline_no_refcount
def get_reversion_fraction(data: RegressionData, trait_work: np.ndarray, node: int) -> float:
    """Return 1 - a for the branch above `node`, without cancellation error."""
    return (
        trait_work[DECAY, node] * trait_work[MEAN_DECAY, node]
        if data.process.kind == DIFFUSION
        else 1 - trait_work[A, node]
    )


@inline_no_refcount
def initialize_branch(
    data: RegressionData, p: np.ndarray, links: np.ndarray, length: float, node: int, work: RegressionWork
) -> None:
    """Initialize the transition above `node`, without the predictors' effects on the trait."""
    state, q, (_, noise_offset, covariance_offset, _) = data.state, len(data.state) - 1, get_latent_offsets(data)
    transition_matrix, innovation = (
        get_block(state, work.vector_model.transition_matrices, node),
        get_block(state, work.vector_model.innovations, node),
    )
    clear_block(transition_matrix)
    clear_block(innovation)
    transition_matrix[0, 0], innovation[0, q + 1] = work.trait[A, node], work.trait[B, node]
    for r in range(q):
        transition_matrix[1 + r, 1 + r] = 1.0
        for c in range(q):
            innovation[1 + r, 1 + c] = length * p[covariance_offset + r * q + c]
        innovation[1 + r, 1 + r] += p[noise_offset + r] if links[CHILD, node] == 0 else 0.0
    for c in range(data.sources.size):
        work.slopes[node, c] = work.slopes[get_parent(links, node), c]


@inline_no_refcount
def propagate_lag(
    data: RegressionData,
    p: np.ndarray,
    node: int,
    regime: int,
    times: tuple[float, float],
    average_decay: float,
    work: RegressionWork,
) -> None:
    """Propagate the lag through one branch segment in `regime`. `times` is (time before the segment, its duration)."""
    state, (elapsed, duration), slope_offset = data.state, times, get_slope_offset(data, regime) + data.sources.size
    transition_matrix, innovation, x = (
        get_block(state, work.vector_model.transition_matrices, node),
        get_block(state, work.vector_model.innovations, node),
        p[ALPHA + regime] * duration,
    )
    reversion, (mean, mean_square) = x * average_decay, compute_lag_means(x, average_decay)
    innovation[0, 0] *= (1 - reversion) ** 2
    for c in range(len(state) - 1):
        slope, optimum_covariance = (
            p[slope_offset + c] if c < data.tracked else 0.0,
            compute_optimum_covariance(data, p, regime, c),
        )
        decayed_covariance = (1 - reversion) * innovation[0, 1 + c]
        transition_matrix[0, 1 + c] = (1 - reversion) * transition_matrix[0, 1 + c] + reversion * slope
        innovation[0, 0] += slope * (
            2 * reversion * decayed_covariance
            + optimum_covariance * (reversion * reversion * elapsed + mean_square * duration)
        )
        innovation[0, 1 + c] = innovation[1 + c, 0] = decayed_covariance + optimum_covariance * (
            reversion * elapsed + mean * duration
        )


@inline_no_refcount
def update_direct_slopes(
    data: RegressionData, p: np.ndarray, node: int, regime: int, reversion: float, work: RegressionWork
) -> None:
    for c in range(data.sources.size):
        work.slopes[node, c] += reversion * (p[get_slope_offset(data, regime) + c] - work.slopes[node, c])


@jit_no_refcount
def fill_multiregime_branch(
    data: RegressionData, p: np.ndarray, links: np.ndarray, history: np.ndarray, row: int, work: RegressionWork
) -> int:
    """Fill the transition of the branch whose regime changes start at `history[row]`. Return the row after them."""
    node = int(history[row, NODE])
    regime, length = np.int64(links[REGIME, get_parent(links, node)]), data.forest.spans[0, LENGTH, node]
    initialize_branch(data, p, links, length, node, work)
    start = 0.0
    while True:
        has_change = row < len(history) and history[row, NODE] == node
        end = length * history[row, BRANCH_FRACTION] if has_change else length
        average_decay = compute_mean_decay(p[ALPHA + regime] * (end - start))
        propagate_lag(data, p, node, regime, (start, end - start), average_decay, work)
        update_direct_slopes(data, p, node, regime, p[ALPHA + regime] * (end - start) * average_decay, work)
        if not has_change:
            work.vector_model.innovations[node, 0, 0] += work.trait[V, node]
            return row
        regime, start, row = np.int64(history[row, NEW_REGIME]), end, row + 1


@jit_no_refcount
def fill_regression_transitions(
    data: RegressionData, p: np.ndarray, k: int, links: np.ndarray, history: np.ndarray, work: RegressionWork
) -> None:
    """Fill the vector model and the slopes on binary tree `k`. `work.trait` must hold the trait's transitions."""
    state, d, root, regime = data.state, len(data.state), data.process.root, np.int64(links[REGIME, 0])
    innovation, slope_offset, x0_offset = (
        get_block(state, work.vector_model.innovations, 0),
        get_slope_offset(data, regime),
        get_latent_offsets(data)[0],
    )
    clear_block(get_block(state, work.vector_model.transition_matrices, 0))
    clear_block(innovation)
    innovation[0, 0], innovation[0, d] = work.trait[V, 0], work.trait[B, 0]
    for c in range(d - 1):
        innovation[1 + c, d] = p[x0_offset + c]
    for c in range(data.tracked):
        slope = p[slope_offset + data.sources.size + c]
        innovation[0, d] += 0.0 if root == FREE else slope * p[x0_offset + c]
        innovation[0, 0] += (
            slope * compute_optimum_covariance(data, p, regime, c) / (2 * p[ALPHA + regime])
            if root == STATIONARY
            else 0.0
        )
    for c in range(data.sources.size):
        work.slopes[0, c] = p[slope_offset + c]

    row = 1
    for node in range(1, data.forest.sizes[k]):
        if row < len(history) and history[row, NODE] == node:
            row = fill_multiregime_branch(data, p, links, history, row, work)
            continue
        regime, length = np.int64(links[REGIME, node]), data.forest.spans[k, LENGTH, node]
        initialize_branch(data, p, links, length, node, work)
        if data.tracked:
            propagate_lag(data, p, node, regime, (0.0, length), work.trait[MEAN_DECAY, node], work)
        update_direct_slopes(data, p, node, regime, get_reversion_fraction(data, work.trait, node), work)
        get_block(state, work.vector_model.innovations, node)[0, 0] += work.trait[V, node]
    for leaf in range(data.covariates.shape[1] if len(data.covariates) else 0):
        add_covariate_effects(data, p, links, leaf, work)


@inline_no_refcount
def add_branch_gradient(
    data: RegressionData,
    p: np.ndarray,
    regime: int,
    length: float,
    average_decay: float,
    d_transition: np.ndarray,
    d_innovation: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to `out` the gradient through the predictors' covariance and the lag, on a branch with one regime."""
    q, covariance_offset = len(data.state) - 1, get_latent_offsets(data)[2]
    for r in range(q):
        for c in range(q):
            out[covariance_offset + r * q + c] += length * d_innovation[1 + r, 1 + c]
    if not (data.tracked and length):
        return
    x, slope_offset = p[ALPHA + regime] * length, get_slope_offset(data, regime) + data.sources.size
    reversion, (mean, mean_square), inverse_x = x * average_decay, compute_lag_means(x, average_decay), 1 / (x + 1e-300)
    d_x = 0.0
    for c in range(q):
        slope, optimum_covariance = (
            p[slope_offset + c] if c < data.tracked else 0.0,
            compute_optimum_covariance(data, p, regime, c),
        )
        d_variance, d_cross_covariance = d_innovation[0, 0] * length, 2 * d_innovation[0, 1 + c] * length
        d_x += d_transition[0, 1 + c] * slope * (1 - reversion)
        d_x += (
            optimum_covariance
            * (d_variance * slope * (reversion * reversion - mean_square) + d_cross_covariance * (reversion - mean))
            * inverse_x
        )
        if c < data.tracked:
            out[slope_offset + c] += d_transition[0, 1 + c] * reversion + d_variance * mean_square * optimum_covariance
        add_optimum_covariance_gradient(
            data, p, regime, c, d_variance * mean_square * slope + d_cross_covariance * mean, out
        )
    out[ALPHA + regime] += d_x * length


@inline_no_refcount
def add_optimum_covariance_gradient(
    data: RegressionData, p: np.ndarray, regime: int, c: int, d_covariance: float, out: np.ndarray
) -> None:
    slope_offset, covariance_offset = get_slope_offset(data, regime) + data.sources.size, get_latent_offsets(data)[2]
    q = len(data.state) - 1
    for k in range(min(q, data.tracked)):
        out[slope_offset + k] += d_covariance * p[covariance_offset + c * q + k]
        out[covariance_offset + c * q + k] += d_covariance * p[slope_offset + k]


@inline_no_refcount
def add_root_gradient(
    data: RegressionData, p: np.ndarray, regime: int, d_innovation: np.ndarray, out: np.ndarray
) -> None:
    d, x0_offset, slope_offset = (
        len(data.state),
        get_latent_offsets(data)[0],
        get_slope_offset(data, regime) + data.sources.size,
    )
    for c in range(d - 1):
        out[x0_offset + c] += d_innovation[1 + c, d]
    for c in range(0 if data.process.root == FREE else data.tracked):
        out[x0_offset + c] += d_innovation[0, d] * p[slope_offset + c]
        out[slope_offset + c] += d_innovation[0, d] * p[x0_offset + c]
        if data.process.root == STATIONARY:
            d_stationary, optimum_covariance = (
                d_innovation[0, 0] / (2 * p[ALPHA + regime]),
                compute_optimum_covariance(data, p, regime, c),
            )
            out[slope_offset + c] += d_stationary * optimum_covariance
            out[ALPHA + regime] -= d_stationary * optimum_covariance * p[slope_offset + c] / p[ALPHA + regime]
            add_optimum_covariance_gradient(data, p, regime, c, d_stationary * p[slope_offset + c], out)
