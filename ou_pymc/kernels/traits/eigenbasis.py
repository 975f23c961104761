"""Traits with a scalar alpha, one rate matrix and no partially observed species.

In the basis in which the rate matrix is the identity and the noise is diagonal, the traits are independent scalar
models. Error variances must be equal across species, and are added to the noise. A species may lack all its values.
"""

import math
from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline_no_refcount, kernel
from ou_pymc.kernels.binary_tree import CHILD, LEAF
from ou_pymc.kernels.scalar.events import get_parent
from ou_pymc.kernels.scalar.gaussian_tree import (
    LOG_2PI,
    A,
    B,
    V,
    allocate_workspace,
    compute_innovation,
    compute_normal_logpdf,
    run_downward_pass,
    run_upward_pass,
)
from ou_pymc.kernels.scalar.process import FREE, ProcessConfig, compute_branch_scores
from ou_pymc.kernels.traits.matrix_algebra import (
    add_scaled_matrix,
    compute_cholesky,
    compute_congruence,
    compute_gram_matrix,
    decompose_symmetric,
    invert_lower_triangular,
    multiply_matrices,
    transpose_matrix,
)
from ou_pymc.kernels.traits.multivariate_data import (
    SCALED_VARIANCE,
    Lineages,
    ParameterMatrices,
    UnitModel,
    add_unit_gradient,
    build_unit_model,
    compute_tip_terms,
)

MISSING_VARIANCE_FACTOR = 1e20  # error variance of a species without values, relative to the largest branch variance


class Eigenbasis(NamedTuple):
    transform: np.ndarray  # maps traits to axes
    inverse_transform: np.ndarray
    noise_variances: np.ndarray  # tip noise variance on each axis
    log_determinant: float  # log-determinant of `transform`
    values: np.ndarray  # (axes, species), minus the mean offsets
    theta: np.ndarray  # (axes, optima)
    x0: np.ndarray  # (axes, 1), or (axes, 0) unless the root is free
    unit_model: UnitModel


@kernel
def compute_eigenbasis(
    process: ProcessConfig, tips: np.ndarray, matrices: ParameterMatrices, lineages: Lineages
) -> Eigenbasis:
    d, inverse_transform, noise = len(matrices.noise), compute_cholesky(matrices.sigma2[0]), matrices.noise.copy()
    transform, noise_variances, tip_offsets_and_errors, log_determinant = (
        invert_lower_triangular(inverse_transform),
        np.zeros(d),
        compute_tip_terms(tips, matrices),
        0.0,
    )
    values, error_variances = (
        tip_offsets_and_errors[0],
        tip_offsets_and_errors[1],
    )  # Tuple unpacking would lose contiguity.
    for c in range(d):
        noise[c, c], log_determinant = (
            noise[c, c] + error_variances[c, 0],
            log_determinant - math.log(inverse_transform[c, c]),
        )
        for i in range(tips.shape[1]):
            values[c, i] = tips[c, i] - values[c, i]
    if noise.any():
        noise_variances, rotation = decompose_symmetric(compute_congruence(transform, noise))
        transform, inverse_transform = (
            multiply_matrices(rotation, transform),
            multiply_matrices(inverse_transform, transpose_matrix(rotation)),
        )
    for c in range(d):
        noise_variances[c] = max(noise_variances[c], 0.0)
    theta = multiply_matrices(transform, transpose_matrix(matrices.theta))
    x0 = multiply_matrices(transform, transpose_matrix(matrices.x0)) if process.root == FREE else np.empty((d, 0))
    return Eigenbasis(
        transform,
        inverse_transform,
        noise_variances,
        log_determinant,
        multiply_matrices(transform, values),
        theta,
        x0,
        build_unit_model(process, matrices, lineages),
    )


@kernel
def compute_axis_log_density(basis: Eigenbasis, c: int, lineages: Lineages, work: np.ndarray) -> float:
    """Fill `work` with the scalar model of axis `c` and run its upward pass.

    Return its log-density. The sum over the axes is the log-density of the traits.
    """
    unit_work, theta, max_variance, missing_count = basis.unit_model.work, basis.theta[c], basis.noise_variances[c], 0
    for node in range(lineages.size):
        work[A, node], work[V, node] = unit_work[A, node], unit_work[SCALED_VARIANCE, node]
        work[B, node] = unit_work[B, node] * theta[lineages.optima[node]]
    if basis.x0.size:
        work[B, 0] = basis.x0[c, 0]
    y, error_variances = basis.values[c].copy(), np.full(basis.values.shape[1], basis.noise_variances[c])
    for i in range(y.size):
        if math.isnan(y[i]):
            max_variance = max_variance if missing_count else max_variance + work[V, : lineages.size].max()
            y[i], error_variances[i], missing_count = 0.0, MISSING_VARIANCE_FACTOR * max_variance, missing_count + 1
    constant = (
        0.5 * missing_count * (LOG_2PI + math.log(MISSING_VARIANCE_FACTOR * max_variance)) if missing_count else 0.0
    )
    constant += (y.size - missing_count) * basis.log_determinant / len(basis.noise_variances)
    value = run_upward_pass(lineages.links, lineages.size, y, error_variances, work) + constant
    return value if math.isfinite(value) else -np.inf


@kernel
def compute_log_density(
    process: ProcessConfig,
    tips: np.ndarray,
    matrices: ParameterMatrices,
    lineages: Lineages,
    out: ParameterMatrices,
    with_gradient: bool,
) -> float:
    """Return the log-density. If `with_gradient`, add its gradient to `out`."""
    basis = compute_eigenbasis(process, tips, matrices, lineages)
    (links, _, node_count, optima, _, _) = lineages
    (d, species_count) = (len(matrices.noise), tips.shape[1])
    unit_work, work, value = basis.unit_model.work, allocate_workspace(node_count), 0.0
    d_transitions, node_scores, tip_scores = (
        np.zeros((3, node_count * with_gradient)),
        np.empty((d, node_count * with_gradient)),
        np.empty((d, species_count * with_gradient)),
    )
    d_theta, d_x0, d_diagonals = np.zeros((len(matrices.theta), d)), np.zeros((1, d)), np.zeros((2, d))
    for c in range(d):
        value += compute_axis_log_density(basis, c, lineages, work)
        if not with_gradient or value == -np.inf:
            continue
        run_downward_pass(links, node_count, work)
        scores, d_axis_rate = compute_branch_scores(node_count, work), 0.0
        for node in range(node_count):
            d_transitions[0, node] += scores[0, node]
            d_transitions[2, node] += scores[2, node]
            node_scores[c, node] = scores[1, node]
        for node in range(node_count):
            d_transitions[1, node] += scores[1, node] * basis.theta[c, optima[node]]
            d_axis_rate += scores[2, node] * unit_work[SCALED_VARIANCE, node]
            if node or not basis.x0.size:
                d_theta[optima[node], c] += scores[1, node] * unit_work[B, node]
        d_x0[0, c], d_diagonals[0, c] = scores[1, 0] * basis.x0.shape[1], d_axis_rate
        for i in range(species_count):
            tip_scores[c, i] = scores[1, links[LEAF, i]]
            d_diagonals[1, c] += scores[2, links[LEAF, i]]
    if not with_gradient or value == -np.inf:
        return value

    for node in range(node_count):
        sd = math.sqrt(0.5 * unit_work[SCALED_VARIANCE, node])
        for c in range(d):
            node_scores[c, node] *= sd
    d_rate, d_noise, transform_transposed = (
        compute_gram_matrix(node_scores),
        compute_gram_matrix(tip_scores),
        transpose_matrix(basis.transform),
    )
    for c in range(d):
        d_rate[c, c], d_noise[c, c] = d_diagonals[0, c], 2 * d_diagonals[1, c]
    add_scaled_matrix(compute_congruence(transform_transposed, d_rate), 1.0, out.sigma2[0])
    add_scaled_matrix(compute_congruence(transform_transposed, d_noise), 0.5, out.noise)
    add_scaled_matrix(multiply_matrices(d_theta, basis.transform), 1.0, out.theta)
    add_scaled_matrix(multiply_matrices(d_x0, basis.transform), 1.0, out.x0)
    if len(matrices.beta):
        add_scaled_matrix(
            multiply_matrices(multiply_matrices(tips[2 * d :].copy(), transpose_matrix(tip_scores)), basis.transform),
            1.0,
            out.beta,
        )
    add_unit_gradient(process, lineages, basis.unit_model, d_transitions, out)
    return value


@kernel
def compute_leave_one_out(
    process: ProcessConfig,
    tips: np.ndarray,
    matrices: ParameterMatrices,
    lineages: Lineages,
    pointwise: np.ndarray,
    replicates: np.ndarray,
    rng: np.random.Generator,
) -> float:
    """Return the joint log-density, and write the leave-one-out results.

    `pointwise`, (2, species), receives each species' log-density given the others and its squared Mahalanobis distance
    from their prediction. `replicates`, (species, traits) or empty, receives a draw from that prediction.
    """
    basis, work, value, d = (
        compute_eigenbasis(process, tips, matrices, lineages),
        allocate_workspace(lineages.size),
        0.0,
        len(matrices.noise),
    )
    for i in range(tips.shape[1]):
        pointwise[0, i], pointwise[1, i] = basis.log_determinant, 0.0
        for c in range(d if replicates.size else 0):
            replicates[i, c] = tips[c, i]
    for c in range(d):
        value += compute_axis_log_density(basis, c, lineages, work)
        run_downward_pass(lineages.links, lineages.size, work)
        for i in range(tips.shape[1]):
            residual, variance = compute_innovation(work, lineages.links[LEAF, i])
            pointwise[0, i] += compute_normal_logpdf(residual, variance)
            pointwise[1, i] += residual * residual / variance
            if replicates.size:
                deviation = math.sqrt(variance) * rng.standard_normal() - residual
                for r in range(d):
                    replicates[i, r] += basis.inverse_transform[r, c] * deviation
    return value


@kernel
def simulate_nodes(
    process: ProcessConfig, matrices: ParameterMatrices, lineages: Lineages, stochastic: bool, rng: np.random.Generator
) -> np.ndarray:
    """Return the traits of every node, with noise at the tips: a draw if `stochastic`, else their means."""
    d, unit_work, links = len(matrices.noise), build_unit_model(process, matrices, lineages).work, lineages.links
    node_values, rate_factor = np.zeros((lineages.size, d)), compute_cholesky(matrices.sigma2[0])
    for node in range(lineages.size):
        parent = get_parent(links, max(node, 1))
        for c in range(d):
            node_values[node, c] = (
                unit_work[A, node] * node_values[parent, c]
                + unit_work[B, node] * matrices.theta[lineages.optima[node], c]
            )
            if node == 0 and process.root == FREE:
                node_values[0, c] = matrices.x0[0, c]
        if stochastic:
            add_normal_noise(rate_factor, math.sqrt(unit_work[SCALED_VARIANCE, node]), node_values, node, rng)
    noise_factor = compute_cholesky(matrices.noise)
    for node in range(1, lineages.size if stochastic and noise_factor.any() else 0):
        if links[CHILD, node] == 0:
            add_normal_noise(noise_factor, 1.0, node_values, node, rng)
    return node_values


@inline_no_refcount
def add_normal_noise(
    cholesky_factor: np.ndarray, scale: float, node_values: np.ndarray, node: int, rng: np.random.Generator
) -> None:
    for c in range(len(cholesky_factor)):
        z = scale * rng.standard_normal()
        for r in range(c, len(cholesky_factor)):
            node_values[node, r] += cholesky_factor[r, c] * z
