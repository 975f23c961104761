"""The densities of a draw whose latent variables are indexed by the original tree's branches."""

from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.kernels.optima.shift_likelihood import compute_log_mean_partition_prior
from ou_pymc.kernels.traits.matrix_algebra import backpropagate_matrix_tape
from ou_pymc.kernels.traits.multivariate_data import TRAIT_COUNT, MultivariateData, get_matrices, replace_optima
from ou_pymc.kernels.traits.multivariate_draws import MultivariateDraws, build_member_lineages
from ou_pymc.kernels.traits.multivariate_likelihood import compute_derived_parameters, compute_lineages_log_density


@kernel
def build_branch_draw(
    nodes: np.ndarray,
    p: np.ndarray,
    optima: np.ndarray,
    optimum_indices: np.ndarray,
    shifts: np.ndarray,
    classes: np.ndarray,
) -> MultivariateDraws:
    """Return one draw, from arrays by branch. `nodes` are the branches' binary tree nodes.

    `shifts` indicates jumps if `optima` has no rows.
    """
    shift_nodes, rates = np.empty((1, nodes.size), np.int64), np.empty((1, nodes.size, 2), np.int64)
    for branch, node in enumerate(nodes):
        shift_nodes[0, branch] = node if shifts[branch] else -1
        rates[0, branch, 0], rates[0, branch, 1] = node, classes[branch]
    return MultivariateDraws(
        p.reshape(1, p.size),
        np.zeros(1, np.int64),
        shift_nodes,
        optimum_indices.reshape(1, nodes.size),
        optima.reshape(1, optima.shape[0], optima.shape[1]),
        rates,
        np.empty((1, 0, 4)),
    )


@kernel
def compute_draw_log_density(data: MultivariateData, draw: MultivariateDraws) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the log-likelihood of the single `draw`, and its gradients with respect to `p` and to the optima."""
    q, dq, d_optima = (
        compute_derived_parameters(data, draw.p[0]),
        np.zeros(draw.p.size),
        np.zeros(draw.optima.shape[1:]),
    )
    matrices, d_matrices = get_matrices(data, q), get_matrices(data, dq)
    if d_optima.size:
        matrices, d_matrices = replace_optima(matrices, draw.optima[0]), replace_optima(d_matrices, d_optima)
    lineages = build_member_lineages(data, draw, 0)
    value = compute_lineages_log_density(
        data.process, data.tips, matrices, lineages, data.state, d_matrices, dq.size > 0
    )
    backpropagate_matrix_tape(data.matrix_tape, data.offsets[TRAIT_COUNT], q, dq)
    return value, dq, d_optima


@kernel
def compute_log_index_prior(
    optimum_indices: np.ndarray, shifts: np.ndarray, parents: np.ndarray, pool_sizes: np.ndarray
) -> float:
    """Return the log prior of each branch's optimum index given `shifts`, averaged over `pool_sizes`.

    The root has index 0, and the others must be numbered in order of first occurrence. `parents` are tree nodes.
    """
    shift_count, optimum_count = 0, 1
    for branch, index in enumerate(optimum_indices):
        inherited_index = optimum_indices[parents[branch] - 1] if parents[branch] else 0
        if not 0 <= index <= optimum_count or (index != inherited_index) != (shifts[branch] > 0):
            return -np.inf
        shift_count, optimum_count = shift_count + (shifts[branch] > 0), max(optimum_count, index + 1)
    return compute_log_mean_partition_prior(pool_sizes, shift_count, optimum_count)


def draw_prior_indices(shifts: np.ndarray, parents: np.ndarray, pool_sizes: np.ndarray, rng: Any) -> np.ndarray:
    """Draw from the distribution of `compute_log_index_prior`."""
    indices, optimum_count, pool_size = np.zeros(shifts.size + 1, np.int64), 1, rng.choice(pool_sizes)
    for node, (is_shifted, parent) in enumerate(zip(shifts, parents, strict=True), 1):
        indices[node] = indices[parent]
        if is_shifted:  # Select among the pool without the parent's optimum. Any unused optimum takes the next index.
            choice = int(rng.random() * (pool_size - 1))
            indices[node] = min(choice + (choice >= int(indices[parent])), optimum_count)
            optimum_count = max(optimum_count, int(indices[node]) + 1)
    return indices[1:]
