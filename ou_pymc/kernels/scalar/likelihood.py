"""The likelihood of a data set: tip error, replicates, predictors, and the average over a forest."""

import math
from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel
from ou_pymc.kernels import methods
from ou_pymc.kernels.binary_tree import LEAF, START, Forest
from ou_pymc.kernels.methods import COUNT, ERROR, NEGLIGIBLE_LOG_RATIO, PREDICTORS, SQUARES, VALUE, accumulate_density
from ou_pymc.kernels.scalar.events import fill_history_transitions
from ou_pymc.kernels.scalar.gaussian_tree import (
    LOG_2PI,
    allocate_workspace,
    compute_innovation,
    run_downward_pass,
    run_upward_pass,
)
from ou_pymc.kernels.scalar.process import (
    ALPHA,
    NOISE,
    WITHIN,
    ProcessConfig,
    add_gradient,
    compute_branch_scores,
    fill_transitions,
    get_beta_offset,
    get_theta_offset,
)


class LikelihoodData(NamedTuple):
    """All inputs of the likelihood except the parameters."""

    process: ProcessConfig
    forest: Forest
    tips: np.ndarray  # float64 (4 + predictors, species)


@inline
def is_admissible(process: ProcessConfig, p: np.ndarray) -> bool:
    """Return whether no rate or variance in `p` is negative or NaN."""
    valid = p[NOISE] >= 0 and p[WITHIN] >= 0
    for i in range(ALPHA, get_theta_offset(process)):
        valid &= p[i] >= 0
    return valid


@inline
def scale_values(values: np.ndarray, factor: float) -> None:
    for i in range(values.size):
        values[i] *= factor


@kernel
def compute_forest_log_density(
    process: ProcessConfig,
    forest: Forest,
    p: np.ndarray,
    y: np.ndarray,
    error: np.ndarray,
    dp: np.ndarray,
    d_tips: np.ndarray,
) -> float:
    """Return the log of the density averaged over `forest`.

    Writes its gradient to `dp`, and to the two rows of `d_tips` (in `y` and in `error`), unless these are empty.
    """
    dp[:] = 0.0
    d_tips[:] = 0.0
    if not is_admissible(process, p):
        return -np.inf
    work = allocate_workspace(forest.links.shape[2])
    log_scale, total = -np.inf, 0.0
    for k in range(forest.sizes.size):
        links, spans, node_count = forest.links[k], forest.spans[k], forest.sizes[k]
        fill_transitions(process, p, links, spans, node_count, work)
        tree_log_density = run_upward_pass(links, node_count, y, error, work) + spans[START, 0]
        if not tree_log_density > log_scale - NEGLIGIBLE_LOG_RATIO:
            continue
        log_scale, total, fraction = accumulate_density(log_scale, total, tree_log_density)
        if dp.size == 0:
            continue
        if k > 0:
            scale_values(dp, 1 - fraction)
            scale_values(d_tips.reshape(-1), 1 - fraction)
        run_downward_pass(links, node_count, work)
        add_gradient(process, p, links, spans, node_count, work, compute_branch_scores(node_count, work), fraction, dp)
        for i in range(d_tips.shape[1]):
            residual, variance = compute_innovation(work, links[LEAF, i])
            precision = 1.0 / variance
            d_tips[0, i] -= fraction * residual * precision
            d_tips[1, i] += fraction * 0.5 * precision * (residual * residual * precision - 1.0)
    return log_scale + math.log(total / forest.sizes.size)


@kernel
def compute_tip_observations(data: LikelihoodData, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the tips' values minus the predictors' effects, and their error variances."""
    tips = data.tips
    y, error = np.empty(tips.shape[1]), np.empty(tips.shape[1])
    for i in range(y.size):
        y[i] = tips[VALUE, i]
        error[i] = tips[ERROR, i] + p[NOISE] + p[WITHIN] / max(tips[COUNT, i], 1.0)
    coefficients, predictor_count = p[get_beta_offset(data.process) :], tips.shape[0] - PREDICTORS
    for c in range(predictor_count):
        for i in range(y.size):
            y[i] -= coefficients[c] * tips[PREDICTORS + c, i]
    for i in range(y.size if coefficients.size > predictor_count else 0):
        y[i] -= coefficients[predictor_count + i]
        error[i] += coefficients[predictor_count + y.size + i]
    return y, error


@kernel
def compute_replicate_log_density(tips: np.ndarray, within: float) -> tuple[float, float]:
    """Return the log-density of replicates given their species' means, and its derivative in the variance `within`."""
    if tips.size == 0 or tips[COUNT, 0] == 0:
        return 0.0, 0.0
    degrees_of_freedom = sum_of_squares = log_jacobian = 0.0
    for i in range(tips.shape[1]):
        if tips[COUNT, i] > 1:
            degrees_of_freedom += tips[COUNT, i] - 1
            sum_of_squares += tips[SQUARES, i]
            log_jacobian += math.log(tips[COUNT, i])
    value = -0.5 * (degrees_of_freedom * (LOG_2PI + math.log(within)) + sum_of_squares / within + log_jacobian)
    return value, 0.5 * (sum_of_squares / within - degrees_of_freedom) / within


@methods.compute_log_likelihood.register(LikelihoodData)
@kernel
def compute_log_likelihood(data: LikelihoodData, p: np.ndarray, dp: np.ndarray) -> float:
    tips = data.tips
    y, error = compute_tip_observations(data, p)
    beta_offset = get_beta_offset(data.process)
    needs_tip_gradient = dp.size > 0 and (p[NOISE] > 0 or p[WITHIN] > 0 or p.size > beta_offset)
    d_tips = np.empty((2, y.size if needs_tip_gradient else 0))
    value = compute_forest_log_density(data.process, data.forest, p, y, error, dp, d_tips)
    replicate_log_density, d_within = compute_replicate_log_density(tips, p[WITHIN])
    if needs_tip_gradient:
        d_noise = 0.0
        for i in range(y.size):
            d_noise += d_tips[1, i]
            d_within += d_tips[1, i] / max(tips[COUNT, i], 1.0)
            for c in range(tips.shape[0] - PREDICTORS):
                dp[beta_offset + c] -= d_tips[0, i] * tips[PREDICTORS + c, i]
        dp[NOISE], dp[WITHIN] = d_noise, d_within
    return value + replicate_log_density


@methods.allocate_work.register(LikelihoodData)
@inline
def allocate_work(data: LikelihoodData) -> np.ndarray:
    return allocate_workspace(data.forest.links.shape[2])


@methods.compute_tree_log_likelihood.register(LikelihoodData)
@kernel
def compute_tree_log_likelihood(
    data: LikelihoodData, p: np.ndarray, k: int, links: np.ndarray, history: np.ndarray, work: np.ndarray
) -> float:
    if not is_admissible(data.process, p):
        return -np.inf
    fill_history_transitions(data.process, p, data.forest, k, links, history, work)
    y, error = compute_tip_observations(data, p)
    return (
        run_upward_pass(links, data.forest.sizes[k], y, error, work)
        + compute_replicate_log_density(data.tips, p[WITHIN])[0]
    )


@methods.propagate_from_root.register(LikelihoodData)
@inline
def propagate_from_root(data: LikelihoodData, links: np.ndarray, node_count: int, work: np.ndarray) -> None:
    run_downward_pass(links, node_count, work)


@methods.compute_loo_residual.register(LikelihoodData)
@inline
def compute_loo_residual(data: LikelihoodData, work: np.ndarray, tip: int) -> tuple[float, float]:
    return compute_innovation(work, tip)
