"""Updates of a sampled regime history with the optima marginalized out, for traits that decouple in the eigenbasis.

The longer lineages have been in a regime, the closer its optimum must be to their values. Multiple traits constrain
this trade-off so tightly that updates of the history with fixed optima are rarely accepted.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.kernels import methods
from ou_pymc.kernels.binary_tree import Forest
from ou_pymc.kernels.markov import history as sampled
from ou_pymc.kernels.optima.collapsed_optima import compute_gram_matrices
from ou_pymc.kernels.prior import Prior, allocate_prior_workspace, apply_prior
from ou_pymc.kernels.scalar.events import STATE
from ou_pymc.kernels.traits.eigenbasis import compute_eigenbasis
from ou_pymc.kernels.traits.matrix_algebra import (
    add_scaled_matrix,
    compute_cholesky,
    compute_gram_matrix,
    invert_lower_triangular,
    multiply_matrices,
    transpose_matrix,
)
from ou_pymc.kernels.traits.multivariate_data import (
    THETA,
    MultivariateData,
    ParameterMatrices,
    get_lineages,
    get_matrices,
)
from ou_pymc.kernels.traits.multivariate_likelihood import apply_history, compute_derived_parameters


class CollapsedOptimaData(NamedTuple):
    data: MultivariateData
    forest: Forest
    matrices: ParameterMatrices  # with theta set to its prior mean
    precisions: np.ndarray  # prior precision of theta, (traits, regimes, regimes)


@kernel
def factorize_optimum_posterior(collapsed_data: CollapsedOptimaData, history: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the Cholesky factor of the optima's posterior precision, and the log-likelihood up to a constant.

    The factor is lower triangular and ordered by trait, then regime. An extra last row holds the whitened deviations of
    the optima from their prior mean.
    """
    data, (d, regime_count, _) = collapsed_data.data, collapsed_data.precisions.shape
    lineages, optimum_count = get_lineages(apply_history(data, history).forest, 0), d * regime_count
    basis, augmented_precision = (
        compute_eigenbasis(data.process, data.tips, collapsed_data.matrices, lineages),
        np.zeros((optimum_count + 1, optimum_count + 1)),
    )
    gram_matrices, value = compute_gram_matrices(basis, lineages, lineages.optima, regime_count)
    for j in range(d):
        for r, other in np.ndindex(regime_count, regime_count):
            augmented_precision[j * regime_count + r, j * regime_count + other] = collapsed_data.precisions[j, r, other]
        for c in range(d):
            for r in range(regime_count):
                augmented_precision[optimum_count, j * regime_count + r] += (
                    basis.transform[c, j] * gram_matrices[c, regime_count, r]
                )
            for k in range(j + 1):
                weight = basis.transform[c, j] * basis.transform[c, k]
                for r in range(regime_count):
                    for other in range(regime_count):
                        augmented_precision[j * regime_count + r, k * regime_count + other] += (
                            weight * gram_matrices[c, r, other]
                        )
    factor = compute_cholesky(augmented_precision)
    for k in range(optimum_count):
        value += 0.5 * factor[optimum_count, k] ** 2 - math.log(factor[k, k])
    return factor, value if math.isfinite(value) else -np.inf


@methods.compute_tree_log_likelihood.register(CollapsedOptimaData)
@kernel
def compute_tree_log_likelihood(
    collapsed_data: CollapsedOptimaData, p: np.ndarray, k: int, links: np.ndarray, history: np.ndarray, work: Any
) -> float:
    return factorize_optimum_posterior(collapsed_data, history)[1]


@sampled.exchange_with_optima.register(MultivariateData)
@kernel
def exchange_with_optima(
    data: MultivariateData,
    prior: Prior,
    theta_coordinates: np.ndarray,
    u: np.ndarray,
    markov: Any,
    history: np.ndarray,
    proposal: np.ndarray,
    rng: Any,
) -> np.ndarray:
    (d, regime_count), position, registers, theta_offset = (
        theta_coordinates.shape,
        u.copy(),
        allocate_prior_workspace(prior),
        data.offsets[THETA],
    )
    p, perturbed_p, jacobians = np.empty(prior.size), np.empty(prior.size), np.empty((d, regime_count, regime_count))
    for r in range(regime_count, -1, -1):  # Each trait's optima are linear in that trait's coordinates.
        for j, other in np.ndindex(d, regime_count):
            position[theta_coordinates[j, other]] = prior.coordinates[theta_coordinates[j, other], 2] * (other == r)
        apply_prior(prior, position, perturbed_p if r < regime_count else p, registers)
        for j, other in np.ndindex(d if r < regime_count else 0, regime_count):
            jacobians[j, other, r] = perturbed_p[theta_offset + other * d + j] - p[theta_offset + other * d + j]
    precisions = np.zeros(jacobians.shape)
    for j in range(d):
        add_scaled_matrix(
            compute_gram_matrix(
                transpose_matrix(invert_lower_triangular(compute_cholesky(compute_gram_matrix(jacobians[j]))))
            ),
            1.0,
            precisions[j],
        )
    collapsed_data = CollapsedOptimaData(
        data, data.forest, get_matrices(data, compute_derived_parameters(data, p)), precisions
    )
    if proposal[0, STATE] != history[0, STATE]:
        root_proposal = sampled.exchange_root_component(data.forest.links[0], markov, history, proposal)
        if rng.random() < math.exp(
            factorize_optimum_posterior(collapsed_data, root_proposal)[1]
            - factorize_optimum_posterior(collapsed_data, history)[1]
        ):
            history = root_proposal
    history = sampled.exchange_by_density(collapsed_data, p, markov, history, proposal, 1.0, p, p, rng)
    factor, deviations = factorize_optimum_posterior(collapsed_data, history)[0], np.empty(d * regime_count)
    for k in range(deviations.size - 1, -1, -1):
        deviations[k] = factor[deviations.size, k] + rng.standard_normal()
        for later in range(k + 1, deviations.size):
            deviations[k] -= factor[later, k] * deviations[later]
        deviations[k] /= factor[k, k]
    for j in range(d):
        standardized = multiply_matrices(
            deviations[j * regime_count :][:regime_count].reshape(1, regime_count),
            multiply_matrices(precisions[j], jacobians[j]),
        )
        for r in range(regime_count):
            u[theta_coordinates[j, r]] = standardized[0, r] * prior.coordinates[theta_coordinates[j, r], 2]
    return history
