"""The joint density of a trait and its latent predictors, and its gradient."""

import math

import numpy as np

from ou_pymc.compilation.decorators import inline, inline_no_refcount, jit_no_refcount, kernel
from ou_pymc.compilation.intrinsics import get_block, stack_block
from ou_pymc.kernels import methods
from ou_pymc.kernels.binary_tree import CHILD, LEAF, LENGTH, REGIME, START
from ou_pymc.kernels.methods import COUNT, NEGLIGIBLE_LOG_RATIO, accumulate_density
from ou_pymc.kernels.regression.regression_transitions import (
    CONSTANT_TERM,
    LOADING,
    RegressionData,
    RegressionWork,
    add_branch_gradient,
    add_covariate_gradient,
    add_root_gradient,
    fill_regression_transitions,
    get_latent_offsets,
    get_reversion_fraction,
    get_slope_offset,
)
from ou_pymc.kernels.scalar.events import fill_history_transitions, get_parent
from ou_pymc.kernels.scalar.gaussian_tree import BRANCH_THETA, MEAN_DECAY
from ou_pymc.kernels.scalar.likelihood import (
    LikelihoodData,
    compute_replicate_log_density,
    compute_tip_observations,
    is_admissible,
)
from ou_pymc.kernels.scalar.process import NOISE, WITHIN, add_gradient, get_beta_offset
from ou_pymc.kernels.vector.blocks import State
from ou_pymc.kernels.vector.vector_messages import (
    VectorModel,
    compute_node_posterior,
    compute_node_residuals,
    compute_transition_scores,
    get_vector_model_size,
    reset_observations,
    run_downward_pass,
    run_upward_pass,
    set_observation,
    view_vector_model,
)
from ou_pymc.kernels.vector.workspace_pool import HEADER_SIZE, acquire_workspace, release_workspace

TRAIT_ROW_COUNT = BRANCH_THETA + 1


@kernel
def get_work_size(state: State, node_count: int, direct_count: int) -> int:
    return get_vector_model_size(state, node_count) + node_count * (TRAIT_ROW_COUNT + direct_count)


@kernel
def view_work(data: RegressionData, memory: np.ndarray) -> RegressionWork:
    node_count, direct_count = data.forest.links.shape[2], data.sources.size
    trait_offset, slopes_offset = (
        get_vector_model_size(data.state, node_count),
        get_vector_model_size(data.state, node_count) + node_count * TRAIT_ROW_COUNT,
    )
    slopes = memory[slopes_offset : slopes_offset + node_count * direct_count].reshape(node_count, direct_count)
    return RegressionWork(
        memory[trait_offset:slopes_offset].reshape(TRAIT_ROW_COUNT, node_count),
        view_vector_model(data.state, memory[:trait_offset]),
        slopes,
    )


@methods.allocate_work.register(RegressionData)
@inline
def allocate_work(data: RegressionData) -> RegressionWork:
    return view_work(data, np.empty(get_work_size(data.state, data.forest.links.shape[2], data.sources.size)))


@inline
def compute_trait_terms(data: RegressionData, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the species' trait values and their error variances."""
    return compute_tip_observations(
        LikelihoodData(data.process, data.forest, data.tips), p[: get_beta_offset(data.process)]
    )


@inline_no_refcount
def set_leaf_observations(
    data: RegressionData, slopes: np.ndarray, tip: int, i: int, y: float, error_variance: float, rows: np.ndarray
) -> None:
    """Write the observations of leaf `i`, at node `tip`, to `rows`. The trait is unobserved if `y` is NaN."""
    d = len(data.state)
    reset_observations(rows)
    set_observation(rows, 0, y, error_variance)
    for c in range(0 if math.isnan(y) else data.sources.size):
        rows[0, d] -= slopes[tip, c] * data.columns[CONSTANT_TERM, c, i]
        rows[0, data.sources[c]] += slopes[tip, c] * data.columns[LOADING, c, i]
    for c in range(1, d):
        set_observation(rows, c, data.measured[0, c - 1, i], data.measured[1, c - 1, i])


@inline_no_refcount
def count_observed_values(data: RegressionData) -> int:
    observed_count = data.tips.shape[1]
    for c in range(len(data.state) - 1):
        for i in range(data.measured.shape[2]):
            observed_count += not math.isnan(data.measured[0, c, i])
    return observed_count


@jit_no_refcount
def run_regression_upward_pass(
    data: RegressionData,
    links: np.ndarray,
    node_count: int,
    y: np.ndarray,
    error_variances: np.ndarray,
    work: RegressionWork,
) -> float:
    """Given filled transitions, return the joint log-density of the predictors and `y`, which may be empty."""
    state, leaf_count = data.state, data.measured.shape[2]
    for node in range(node_count if node_count >= 2 * leaf_count else 0):  # Only then do tips without data exist.
        reset_observations(get_block(state, work.vector_model.observations, node))
    for i in range(leaf_count):
        value, variance, tip = (
            (y[i], error_variances[i], links[LEAF, i]) if i < y.size else (np.nan, 0.0, links[LEAF, i])
        )
        set_leaf_observations(
            data, work.slopes, tip, i, value, variance, get_block(state, work.vector_model.observations, tip)
        )
    return run_upward_pass(work.vector_model, links, node_count, count_observed_values(data))


@methods.compute_tree_log_likelihood.register(RegressionData)
@kernel
def compute_tree_log_likelihood(
    data: RegressionData, p: np.ndarray, k: int, links: np.ndarray, history: np.ndarray, work: RegressionWork
) -> float:
    if not is_admissible(data.process, p):
        return -np.inf
    fill_history_transitions(data.process, p, data.forest, k, links, history, work.trait)
    fill_regression_transitions(data, p, k, links, history, work)
    y, error_variances = compute_trait_terms(data, p)
    return (
        run_regression_upward_pass(data, links, data.forest.sizes[k], y, error_variances, work)
        + compute_replicate_log_density(data.tips, p[WITHIN])[0]
    )


@methods.propagate_from_root.register(RegressionData)
@inline_no_refcount
def propagate_from_root(data: RegressionData, links: np.ndarray, node_count: int, work: RegressionWork) -> None:
    run_downward_pass(work.vector_model, links, node_count)


@methods.compute_loo_residual.register(RegressionData)
@inline_no_refcount
def compute_loo_residual(data: RegressionData, work: RegressionWork, tip: int) -> tuple[float, float]:
    """Return the trait's leave-one-out residual and its variance. The species' predictors remain observed."""
    residuals = stack_block(data.state)
    compute_node_residuals(work.vector_model, tip, residuals)
    return residuals[0, len(data.state)], residuals[0, len(data.state) + 1]


@kernel
def compute_gradient(data: RegressionData, p: np.ndarray, k: int, work: RegressionWork, out: np.ndarray) -> None:
    """After `run_downward_pass`, write the gradient of the log-density on binary tree `k` to `out`."""
    state, d, model = data.state, len(data.state), work.vector_model
    links, spans, node_count = data.forest.links[k], data.forest.spans[k], data.forest.sizes[k]
    residuals, d_transition, d_innovation, posterior = (
        stack_block(state),
        stack_block(state),
        stack_block(state),
        stack_block(state),
    )
    d_trait, d_slopes, noise_offset = (
        np.empty((3, node_count)),
        np.zeros(work.slopes.shape),
        get_latent_offsets(data)[1],
    )
    leaf_indices = np.full(node_count, -1)
    for i in range(data.measured.shape[2]):
        leaf_indices[links[LEAF, i]] = i
    out[:] = 0.0
    for node in range(node_count - 1, -1, -1):
        regime, i = np.int64(links[REGIME, node]), leaf_indices[node]
        compute_node_residuals(model, node, residuals)
        compute_transition_scores(model, node, residuals, d_transition, d_innovation)
        d_trait[0, node], d_trait[1, node], d_trait[2, node] = (
            d_transition[0, 0],
            d_innovation[0, d],
            d_innovation[0, 0],
        )
        if i >= 0 and len(data.covariates):
            add_covariate_gradient(data, i, regime, d_innovation, out)
        if 0 <= i < data.tips.shape[1]:
            out[NOISE] += d_innovation[0, 0]
            out[WITHIN] += d_innovation[0, 0] / max(data.tips[COUNT, i], 1.0)
            if d > 1 and data.sources.size:
                compute_node_posterior(model, node, posterior)
            for c in range(data.sources.size):
                d_slopes[node, c] = d_innovation[0, d] * data.columns[CONSTANT_TERM, c, i]
                if d > 1 and data.sources[c]:
                    d_loading = compute_loading_derivative(model, node, residuals, posterior, data.sources[c])
                    d_slopes[node, c] += d_loading * data.columns[LOADING, c, i]
        if node == 0:
            add_root_gradient(data, p, regime, d_innovation, out)
        else:
            add_branch_gradient(
                data, p, regime, spans[LENGTH, node], work.trait[MEAN_DECAY, node], d_transition, d_innovation, out
            )
            for c in range(d - 1 if links[CHILD, node] == 0 else 0):
                out[noise_offset + c] += d_innovation[1 + c, 1 + c]
        reversion, parent = (
            get_reversion_fraction(data, work.trait, node) if node else 1.0,
            get_parent(links, max(node, 1)),
        )
        for c in range(data.sources.size):
            slope_index = get_slope_offset(data, regime) + c
            out[slope_index] += reversion * d_slopes[node, c]
            if node:
                d_slopes[parent, c] += (1 - reversion) * d_slopes[node, c]
                d_trait[0, node] += d_slopes[node, c] * (work.slopes[parent, c] - p[slope_index])
    add_gradient(data.process, p, links, spans, node_count, work.trait, d_trait, 1.0, out)
    out[WITHIN] += compute_replicate_log_density(data.tips, p[WITHIN])[1]


@inline_no_refcount
def compute_loading_derivative(
    model: VectorModel, tip: int, residuals: np.ndarray, posterior: np.ndarray, c: int
) -> float:
    """Return the log-density's derivative in the loading of a tip's trait on coordinate `c`.

    It uses the tip's predicted distribution and its `posterior` given all the data.
    """
    d, predicted = len(residuals), get_block(model.state, model.predicted, tip)
    total = residuals[0, d] * posterior[c, d]
    for k in range(d):
        total -= residuals[0, k] * predicted[k, c]
    return total / residuals[0, d + 1]


@methods.compute_log_likelihood.register(RegressionData)
@kernel
def compute_log_likelihood(data: RegressionData, p: np.ndarray, dp: np.ndarray) -> float:
    forest, empty_history, tree_gradient = data.forest, np.empty((0, 4)), np.empty(dp.size)
    memory = acquire_workspace(data.workspace_pool, get_work_size(data.state, forest.links.shape[2], data.sources.size))
    work, max_log_density, total = view_work(data, memory[HEADER_SIZE:]), -np.inf, 0.0
    dp[:] = 0.0
    for k in range(forest.sizes.size):
        value = (
            compute_tree_log_likelihood(data, p, k, forest.links[k], empty_history, work) + forest.spans[k, START, 0]
        )
        if not value > max_log_density - NEGLIGIBLE_LOG_RATIO:
            continue
        max_log_density, total, weight = accumulate_density(max_log_density, total, value)
        if dp.size:
            run_downward_pass(work.vector_model, forest.links[k], forest.sizes[k])
            compute_gradient(data, p, k, work, tree_gradient)
            for index in range(dp.size):
                dp[index] += weight * (tree_gradient[index] - dp[index])
    release_workspace(memory)
    return max_log_density + math.log(total / forest.sizes.size)
