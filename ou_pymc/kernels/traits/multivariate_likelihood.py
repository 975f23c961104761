"""The multivariate likelihood, averaged over a forest or conditional on a sampled regime history."""

import math
from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel
from ou_pymc.kernels import methods
from ou_pymc.kernels.binary_tree import LEAF, START
from ou_pymc.kernels.markov import history as sampled
from ou_pymc.kernels.markov.run import expand_history
from ou_pymc.kernels.methods import NEGLIGIBLE_LOG_RATIO, accumulate_density
from ou_pymc.kernels.scalar.process import ProcessConfig
from ou_pymc.kernels.traits import coupled, eigenbasis
from ou_pymc.kernels.traits.matrix_algebra import apply_matrix_tape, backpropagate_matrix_tape
from ou_pymc.kernels.traits.multivariate_data import (
    TRAIT_COUNT,
    Lineages,
    MultivariateData,
    ParameterMatrices,
    get_lineages,
    get_matrices,
)


@inline
def compute_lineages_log_density(
    process: ProcessConfig,
    tips: np.ndarray,
    matrices: ParameterMatrices,
    lineages: Lineages,
    state: Any,
    out: ParameterMatrices,
    with_gradient: bool,
) -> float:
    """Return the log-density on one binary tree. If `with_gradient`, add its gradient to `out`."""
    if state is None:
        return eigenbasis.compute_log_density(process, tips, matrices, lineages, out, with_gradient)
    return coupled.compute_log_density(process, tips, matrices, lineages, state, out, with_gradient)


@inline
def simulate_nodes(
    process: ProcessConfig,
    tips: np.ndarray,
    matrices: ParameterMatrices,
    lineages: Lineages,
    state: Any,
    stochastic: bool,
    rng: Any,
) -> Any:
    if state is None:
        return eigenbasis.simulate_nodes(process, matrices, lineages, stochastic, rng)
    return coupled.simulate_nodes(process, tips, matrices, lineages, state, stochastic, False, rng)


@inline
def compute_derived_parameters(data: MultivariateData, p: np.ndarray) -> np.ndarray:
    return apply_matrix_tape(data.matrix_tape, data.offsets[TRAIT_COUNT], p)


@methods.compute_log_likelihood.register(MultivariateData)
@kernel
def compute_log_likelihood(data: MultivariateData, p: np.ndarray, dp: np.ndarray) -> float:
    q, dq, forest, max_log_density, total = (
        compute_derived_parameters(data, p),
        np.zeros(p.size),
        data.forest,
        -np.inf,
        0.0,
    )
    matrices, d_matrices = get_matrices(data, q), get_matrices(data, dq)
    dp[:] = 0.0
    for k in range(forest.sizes.size):
        dq[:] = 0.0
        value = compute_lineages_log_density(
            data.process, data.tips, matrices, get_lineages(forest, k), data.state, d_matrices, dp.size > 0
        )
        if value + forest.spans[k, START, 0] > max_log_density - NEGLIGIBLE_LOG_RATIO:
            max_log_density, total, weight = accumulate_density(
                max_log_density, total, value + forest.spans[k, START, 0]
            )
            for index in range(dp.size):
                dp[index] += weight * (dq[index] - dp[index])
    if dp.size:
        backpropagate_matrix_tape(data.matrix_tape, data.offsets[TRAIT_COUNT], q, dp)
    return max_log_density + math.log(total / forest.sizes.size)


@sampled.apply_history.register(MultivariateData)
@kernel
def apply_history(data: MultivariateData, history: np.ndarray) -> MultivariateData:
    forest = expand_history(data.forest, data.tips.shape[1], history, True)[0]
    return MultivariateData(data.process, forest, data.tips, data.offsets, data.matrix_tape, data.state)


@methods.allocate_work.register(MultivariateData)
@inline
def allocate_work(data: MultivariateData) -> np.ndarray:
    return np.empty(0)


@methods.compute_tree_log_likelihood.register(MultivariateData)
@kernel
def compute_tree_log_likelihood(
    data: MultivariateData, p: np.ndarray, k: int, links: np.ndarray, history: np.ndarray, work: np.ndarray
) -> float:
    forest = apply_history(data, history).forest if len(history) else data.forest
    matrices = get_matrices(data, compute_derived_parameters(data, p))
    return compute_lineages_log_density(
        data.process, data.tips, matrices, get_lineages(forest, k), data.state, matrices, False
    )


sampled.exchange_components.register(MultivariateData)(sampled.exchange_by_density)


@sampled.compute_tip_regression.register(MultivariateData)
@kernel
def compute_tip_means(
    data: MultivariateData, p: np.ndarray, history: np.ndarray, work: np.ndarray, rng: Any
) -> np.ndarray:
    lineages, matrices = (
        get_lineages(apply_history(data, history).forest, 0),
        get_matrices(data, compute_derived_parameters(data, p)),
    )
    node_values = simulate_nodes(data.process, data.tips, matrices, lineages, data.state, False, rng)
    means = np.zeros(len(matrices.noise))
    for i, c in np.ndindex(data.tips.shape[1], means.size):
        means[c] += node_values[lineages.links[LEAF, i], c] / data.tips.shape[1]
    return means
