"""MCMC moves with the optima marginalized out, using Gram matrices of the tips' whitened weights on the optima."""

import math
from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.kernels.binary_tree import LEAF
from ou_pymc.kernels.optima.cluster_gibbs import renumber_optima
from ou_pymc.kernels.optima.shift_likelihood import ShiftIndicators, compute_log_mean_partition_prior
from ou_pymc.kernels.scalar.events import get_parent
from ou_pymc.kernels.scalar.gaussian_tree import A, B, allocate_workspace, whiten_columns
from ou_pymc.kernels.traits.eigenbasis import Eigenbasis, compute_axis_log_density
from ou_pymc.kernels.traits.matrix_algebra import (
    add_scaled_matrix,
    compute_cholesky,
    compute_gram_matrix,
    transpose_matrix,
)
from ou_pymc.kernels.traits.multivariate_data import Lineages, ParameterMatrices
from ou_pymc.kernels.walk import draw_index

PROPOSAL_COUNT, REASSIGN_PROBABILITY = 30, 0.3  # proposals per call; probability of reassigning one origin


@kernel
def compute_optimum_prior(basis: Eigenbasis, matrices: ParameterMatrices) -> np.ndarray:
    """Return the prior mean and variance of an optimum on each axis, (axes, 2). `matrices.theta[0]` is the mean."""
    prior = np.zeros((len(basis.noise_variances), 2))
    for c in range(len(prior)):
        prior[c, 1] = matrices.shift_scales[0] + matrices.shift_scales[1] * basis.noise_variances[c]
        for r in range(len(prior)):
            prior[c, 0] += basis.transform[c, r] * matrices.theta[0, r]
    return prior


@kernel
def compute_gram_matrices(
    basis: Eigenbasis, lineages: Lineages, component_indices: np.ndarray, component_count: int
) -> tuple[np.ndarray, float]:
    """Return one Gram matrix per axis, and the log-density at the prior mean of the optima.

    The columns are the whitened weights of each tree component and, last, the whitened residuals. `basis.theta` holds
    the prior means: one for all components, or one per component.
    """
    links, spans, node_count, _, factors, jumped = lineages
    unit_work, last_column, species_count = basis.unit_model.work, component_count, basis.values.shape[1]
    weights, columns = np.zeros((node_count, last_column + 1)), np.zeros((node_count, last_column + 1))
    weights[0, last_column if basis.x0.size else component_indices[0]] = 1.0
    for node in range(1, node_count):
        parent = get_parent(links, node)
        for k in range(last_column + 1):
            weights[node, k] = unit_work[A, node] * weights[parent, k]
        weights[node, component_indices[node]] += unit_work[B, node]
    for tip in links[LEAF, :species_count]:
        for k in range(last_column):
            columns[tip, k] = weights[tip, k]
    prior_lineages = Lineages(
        links,
        spans,
        node_count,
        component_indices if basis.theta.shape[1] > 1 else np.zeros(node_count, np.uint32),
        factors,
        jumped,
    )
    work = allocate_workspace(node_count)
    gram_matrices, whitened, value = (
        np.zeros((len(basis.noise_variances), last_column + 1, last_column + 1)),
        np.empty((node_count // 2 + 1, last_column + 1)),
        0.0,
    )
    for c in range(len(gram_matrices)):
        value += compute_axis_log_density(basis, c, prior_lineages, work)
        for i in range(species_count):
            tip, residual = links[LEAF, i], basis.values[c, i] - basis.theta[c, 0]
            residual -= weights[tip, last_column] * (basis.x0[c, 0] - basis.theta[c, 0]) if basis.x0.size else 0.0
            for k in range(1, basis.theta.shape[1]):
                residual -= weights[tip, k] * (basis.theta[c, k] - basis.theta[c, 0])
            columns[tip, last_column] = 0.0 if math.isnan(residual) else residual
        whiten_columns(links, node_count, work, columns, whitened)
        add_scaled_matrix(compute_gram_matrix(transpose_matrix(whitened)), 1.0, gram_matrices[c])
    return gram_matrices, value


@kernel
def factorize_optimum_precision(
    gram_matrix: np.ndarray, optimum_indices: np.ndarray, optimum_count: int, variance: float
) -> np.ndarray:
    """Return the lower Cholesky factor of the optima's precision, given each component's `optimum_indices`.

    An extra last row holds the whitened posterior mean.
    """
    augmented_precision, component_count = np.zeros((optimum_count + 1, optimum_count + 1)), optimum_indices.size
    for r in range(component_count):
        augmented_precision[optimum_count, optimum_indices[r]] += gram_matrix[component_count, r]
        for c in range(component_count):
            augmented_precision[optimum_indices[r], optimum_indices[c]] += gram_matrix[r, c]
    for k in range(optimum_count):
        augmented_precision[k, k] += 1 / variance
    return compute_cholesky(augmented_precision)


@kernel
def compute_log_marginal_ratio(gram_matrices: np.ndarray, optimum_indices: np.ndarray, prior: np.ndarray) -> float:
    """Return the change in log-likelihood from marginalizing over the optima. An unused optimum index contributes 0."""
    optimum_count, value = optimum_indices.max() + 1, 0.0
    for c in range(len(gram_matrices)):
        factor, sd, scale = (
            factorize_optimum_precision(gram_matrices[c], optimum_indices, optimum_count, prior[c, 1]),
            math.sqrt(prior[c, 1]),
            1.0,
        )
        for k in range(optimum_count):
            value, scale = value + 0.5 * factor[optimum_count, k] ** 2, scale * factor[k, k] * sd
            if scale > 1e150:
                value, scale = value - math.log(scale), 1.0
        value -= math.log(scale)
    return value if math.isfinite(value) else -np.inf


@kernel
def sample_optimum_deviations(
    basis: Eigenbasis, gram_matrices: np.ndarray, optimum_indices: np.ndarray, prior: np.ndarray, rng: Any
) -> np.ndarray:
    optimum_count = optimum_indices.max() + 1
    deviations, axis_deviations = np.zeros((optimum_count, len(gram_matrices))), np.empty(optimum_count)
    for c in range(len(gram_matrices)):
        factor = factorize_optimum_precision(gram_matrices[c], optimum_indices, optimum_count, prior[c, 1])
        for k in range(optimum_count - 1, -1, -1):
            axis_deviations[k] = factor[optimum_count, k] + rng.standard_normal()
            for later in range(k + 1, optimum_count):
                axis_deviations[k] -= factor[later, k] * axis_deviations[later]
            axis_deviations[k] /= factor[k, k]
            for r in range(len(gram_matrices)):
                deviations[k, r] += basis.inverse_transform[r, c] * axis_deviations[k]
    return deviations


@kernel
def split_merge_optima(
    basis: Eigenbasis,
    lineages: Lineages,
    indicators: ShiftIndicators,
    prior: np.ndarray,
    pool_sizes: np.ndarray,
    rng: Any,
) -> None:
    """Run Metropolis-Hastings updates of the optimum indices, with the shift locations fixed.

    Each update selects two origins (the root or shifts). It proposes to split the optimum that they share, to merge
    their optima, or to reassign one origin to the optimum of the other.
    """
    links, component_indices, component_count = lineages.links, np.zeros(lineages.size, np.uint32), 1
    optimum_indices, parent_components = np.zeros(lineages.size, np.int64), np.zeros(lineages.size, np.int64)
    for node in range(1, lineages.size):
        component_indices[node] = component_indices[get_parent(links, node)]
        if indicators.optimum_indices[node] != indicators.optimum_indices[get_parent(links, node)]:
            (
                parent_components[component_count],
                optimum_indices[component_count],
                component_indices[node],
                component_count,
            ) = component_indices[node], indicators.optimum_indices[node], component_count, component_count + 1
    if component_count < 3:
        return
    optimum_indices, gram_matrices = (
        optimum_indices[:component_count],
        compute_gram_matrices(basis, lineages, component_indices, component_count)[0],
    )
    value, optimum_count = compute_log_marginal_ratio(gram_matrices, optimum_indices, prior), optimum_indices.max() + 1
    proposal, log_partition_priors = optimum_indices.copy(), np.full(component_count + 2, np.nan)
    for _ in range(PROPOSAL_COUNT):
        first, other_member_count, is_valid, count_change = draw_index(rng, component_count), -2, True, 0
        second = (first + 1 + draw_index(rng, component_count - 1)) % component_count
        first_optimum, second_optimum, free_index, member_counts = (
            optimum_indices[first],
            optimum_indices[second],
            0,
            np.zeros(component_count + 1, np.int64),
        )
        for component in range(component_count):
            proposal[component] = optimum_indices[component]
            member_counts[optimum_indices[component]] += 1
        while member_counts[free_index]:
            free_index += 1
        if rng.random() < REASSIGN_PROBABILITY:
            if first_optimum == second_optimum or member_counts[second_optimum] == 1:
                continue
            proposal[second], ratio = first_optimum, (member_counts[second_optimum] - 1) / member_counts[first_optimum]
        else:
            count_change, other_member_count = (
                1 if first_optimum == second_optimum else -1,
                member_counts[first_optimum] + member_counts[second_optimum] * (first_optimum != second_optimum) - 2,
            )
            for component in range(component_count):
                if optimum_indices[component] == second_optimum and (
                    count_change < 0 or (component != first and (component == second or rng.random() < 0.5))
                ):
                    proposal[component] = free_index if count_change > 0 else first_optimum
            for candidate_count in (optimum_count, optimum_count + count_change):
                log_partition_priors[candidate_count] = (
                    compute_log_mean_partition_prior(pool_sizes, component_count - 1, candidate_count)
                    if math.isnan(log_partition_priors[candidate_count])
                    else log_partition_priors[candidate_count]
                )
            ratio = 2.0 ** (count_change * other_member_count) * math.exp(
                log_partition_priors[optimum_count + count_change] - log_partition_priors[optimum_count]
            )
        for component in range(1, component_count):
            is_valid &= proposal[component] != proposal[parent_components[component]]
        proposed_value = compute_log_marginal_ratio(gram_matrices, proposal, prior) if is_valid else -np.inf
        if rng.random() < ratio * math.exp(proposed_value - value):
            optimum_indices, proposal, value, optimum_count = (
                proposal,
                optimum_indices,
                proposed_value,
                optimum_count + count_change,
            )
    for node in range(lineages.size):
        indicators.optimum_indices[node] = optimum_indices[component_indices[node]]
    renumber_optima(indicators.optimum_indices)
