"""Traits that no change of basis decouples, evaluated on the vector model. A tip's state includes the noise."""

import math
from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline_no_refcount, kernel, to_signed
from ou_pymc.compilation.intrinsics import get_block, stack_block
from ou_pymc.kernels.binary_tree import CHILD, LEAF, LENGTH, REGIME
from ou_pymc.kernels.scalar.gaussian_tree import A, B, compute_normal_logpdf
from ou_pymc.kernels.scalar.process import FREE, STATIONARY, ProcessConfig
from ou_pymc.kernels.traits.multivariate_data import (
    SCALED_VARIANCE,
    Lineages,
    ParameterMatrices,
    UnitModel,
    add_unit_gradient,
    build_unit_model,
    compute_tip_terms,
    get_matrix_index,
)
from ou_pymc.kernels.vector.blocks import State, allocate_blocks, clear_block, copy_block
from ou_pymc.kernels.vector.matrix_transitions import (
    MAX_DOUBLINGS,
    TAYLOR_TERM_COUNT,
    add_transition_gradient,
    backpropagate_taylor_series,
    compute_matrix_transition,
    compute_taylor_series,
    subtract_from_identity,
)
from ou_pymc.kernels.vector.vector_messages import (
    VectorModel,
    allocate_vector_model,
    compute_node_residuals,
    compute_transition_scores,
    marginalize_noise,
    reset_observations,
    run_downward_pass,
    run_upward_pass,
    sample_node_states,
    sample_normal,
    set_observation,
)


class CoupledWork(NamedTuple):
    vector_model: VectorModel
    unit_model: UnitModel  # used for a scalar alpha
    series: np.ndarray  # used for a matrix alpha: the Taylor series of each regime with distinct matrices
    norms: np.ndarray
    intermediates: np.ndarray
    tip_terms: np.ndarray  # mean offsets and error variances, (2, traits, species)
    is_valid: bool  # False if the root is stationary but alpha has no stationary distribution


@inline_no_refcount
def get_scaled_branch_length(
    process: ProcessConfig, lineages: Lineages, node: int, norms: np.ndarray
) -> tuple[int, float]:
    """Return the index of the branch's Taylor series, and the branch length in the time unit of that series."""
    matrix_index = to_signed(lineages.links[REGIME, node]) if norms.size > 1 else 0
    if node == 0:
        return matrix_index, np.inf if process.root == STATIONARY else 0.0
    return matrix_index, lineages.spans[LENGTH, node] * norms[matrix_index]


@kernel
def build_coupled_work(
    process: ProcessConfig, tips: np.ndarray, matrices: ParameterMatrices, lineages: Lineages, state: State
) -> CoupledWork:
    """Allocate the vector model and fill its transitions and tip observations."""
    d, model, unit_model, is_valid = (
        len(state),
        allocate_vector_model(state, lineages.size),
        build_unit_model(process, matrices, lineages),
        True,
    )
    series_count = max(len(matrices.alpha), len(matrices.sigma2)) if matrices.alpha.shape[1] > 1 else 0
    series = np.zeros((series_count, 2 * TAYLOR_TERM_COUNT, d, d + 2))
    norms = np.empty(series_count)
    intermediates = allocate_blocks(state, 2 * MAX_DOUBLINGS + 2)
    for matrix_index in range(series_count):
        norms[matrix_index] = compute_taylor_series(
            state,
            matrices.alpha[min(matrix_index, len(matrices.alpha) - 1)],
            matrices.sigma2[min(matrix_index, len(matrices.sigma2) - 1)],
            series[matrix_index],
        )
    for node in range(lineages.size):
        transition_matrix, innovation, optimum_index = (
            get_block(state, model.transition_matrices, node),
            get_block(state, model.innovations, node),
            lineages.optima[node],
        )
        if series_count:
            matrix_index, time = get_scaled_branch_length(process, lineages, node, norms)
            doubling_count = compute_matrix_transition(state, series[matrix_index], time, intermediates)
            is_valid &= doubling_count >= 0
            reversion, covariance = (
                get_block(state, intermediates, 2 * max(doubling_count, 0)),
                get_block(state, intermediates, 2 * max(doubling_count, 0) + 1),
            )
            subtract_from_identity(reversion, transition_matrix)
            for r in range(d):
                mean = 0.0
                for c in range(d):
                    innovation[r, c], mean = covariance[r, c], mean + reversion[r, c] * matrices.theta[optimum_index, c]
                innovation[r, d] = mean
        else:
            matrix_index = get_matrix_index(matrices.sigma2, lineages, node)
            for r in range(d):
                for c in range(d):
                    transition_matrix[r, c], innovation[r, c] = (
                        0.0,
                        unit_model.work[SCALED_VARIANCE, node] * matrices.sigma2[matrix_index, r, c],
                    )
                transition_matrix[r, r], innovation[r, d] = (
                    unit_model.work[A, node],
                    unit_model.work[B, node] * matrices.theta[optimum_index, r],
                )
        for r in range(0 if lineages.links[CHILD, node] else d):
            for c in range(d):
                innovation[r, c] += matrices.noise[r, c]
        reset_observations(get_block(state, model.observations, node))
    clear_block(get_block(state, model.transition_matrices, 0))
    for r in range(d):
        model.innovations[0, r, d] = (
            matrices.x0[0, r] if process.root == FREE else matrices.theta[lineages.optima[0], r]
        )
    tip_offsets_and_errors = compute_tip_terms(tips, matrices)
    for i in range(tips.shape[1]):
        rows = get_block(state, model.observations, lineages.links[LEAF, i])
        for c in range(d):
            set_observation(rows, c, tips[c, i] - tip_offsets_and_errors[0, c, i], tip_offsets_and_errors[1, c, i])
    return CoupledWork(model, unit_model, series, norms, intermediates, tip_offsets_and_errors, is_valid)


@inline_no_refcount
def count_observed_traits(tips: np.ndarray, d: int, i: int) -> int:
    observed_count = 0
    for c in range(d):
        observed_count += not math.isnan(tips[c, i])
    return observed_count


@kernel
def run_coupled_upward_pass(tips: np.ndarray, lineages: Lineages, work: CoupledWork) -> float:
    observed_count = 0
    for i in range(tips.shape[1]):
        observed_count += count_observed_traits(tips, len(work.vector_model.state), i)
    value = run_upward_pass(work.vector_model, lineages.links, lineages.size, observed_count)
    return value if work.is_valid else -np.inf


@kernel
def add_coupled_gradient(
    process: ProcessConfig,
    tips: np.ndarray,
    matrices: ParameterMatrices,
    lineages: Lineages,
    work: CoupledWork,
    out: ParameterMatrices,
) -> None:
    """After `run_downward_pass`, add the gradient of the log-density to `out`."""
    state, d, d_series, unit_work = (
        work.vector_model.state,
        len(work.vector_model.state),
        np.zeros(work.series.shape),
        work.unit_model.work,
    )
    residuals, d_transition, d_innovation = stack_block(state), stack_block(state), stack_block(state)
    d_unit_transitions, species_indices = np.zeros((3, lineages.size)), np.full(lineages.size, -1)
    for i in range(tips.shape[1]):
        species_indices[lineages.links[LEAF, i]] = i
    for node in range(lineages.size):
        compute_node_residuals(work.vector_model, node, residuals)
        compute_transition_scores(work.vector_model, node, residuals, d_transition, d_innovation)
        optimum_index, i = lineages.optima[node], species_indices[node]
        for r in range(d if i >= 0 else 0):
            for c in range(d):
                out.noise[r, c] += d_innovation[r, c]
            for j in range(len(matrices.beta)):
                out.beta[j, r] += d_innovation[r, d] * tips[2 * d + j, i]
            if out.tip_terms.size:
                out.tip_terms[i, r, 0] += d_innovation[r, d]
                out.tip_terms[i, r, 1] += d_innovation[r, r]
        for r in range(0 if node else d):
            if process.root == FREE:
                out.x0[0, r] += d_innovation[r, d]
            else:
                out.theta[optimum_index, r] += d_innovation[r, d]
            d_innovation[r, d] = 0.0
        if work.norms.size:
            matrix_index, time = get_scaled_branch_length(process, lineages, node, work.norms)
            doubling_count = compute_matrix_transition(state, work.series[matrix_index], time, work.intermediates)
            reversion = get_block(state, work.intermediates, 2 * doubling_count)
            for r in range(d):
                for c in range(d):
                    out.theta[optimum_index, c] += reversion[r, c] * d_innovation[r, d]
                    d_transition[r, c] = d_innovation[r, d] * matrices.theta[optimum_index, c] - d_transition[r, c]
            add_transition_gradient(
                state, time, work.intermediates, doubling_count, d_transition, d_innovation, d_series[matrix_index]
            )
            continue
        matrix_index = get_matrix_index(matrices.sigma2, lineages, node)
        for r in range(d):
            out.theta[optimum_index, r] += unit_work[B, node] * d_innovation[r, d]
            d_unit_transitions[0, node] += d_transition[r, r]
            d_unit_transitions[1, node] += d_innovation[r, d] * matrices.theta[optimum_index, r]
            for c in range(d):
                d_unit_transitions[2, node] += d_innovation[r, c] * matrices.sigma2[matrix_index, r, c]
                out.sigma2[matrix_index, r, c] += d_innovation[r, c] * unit_work[SCALED_VARIANCE, node]
    if work.norms.size == 0:
        add_unit_gradient(process, lineages, work.unit_model, d_unit_transitions, out)
    for matrix_index in range(work.norms.size):
        backpropagate_taylor_series(state, work.series[matrix_index], work.norms[matrix_index], d_series[matrix_index])
        for r in range(d):
            for c in range(d):
                out.alpha[min(matrix_index, len(matrices.alpha) - 1), r, c] += d_series[matrix_index, 0, r, c]
                out.sigma2[min(matrix_index, len(matrices.sigma2) - 1), r, c] += d_series[matrix_index, 1, r, c]


@kernel
def compute_log_density(
    process: ProcessConfig,
    tips: np.ndarray,
    matrices: ParameterMatrices,
    lineages: Lineages,
    state: State,
    out: ParameterMatrices,
    with_gradient: bool,
) -> float:
    work = build_coupled_work(process, tips, matrices, lineages, state)
    value = run_coupled_upward_pass(tips, lineages, work)
    if with_gradient and value > -np.inf:
        run_downward_pass(work.vector_model, lineages.links, lineages.size)
        add_coupled_gradient(process, tips, matrices, lineages, work, out)
    return value


@kernel
def run_both_passes(
    process: ProcessConfig, tips: np.ndarray, matrices: ParameterMatrices, lineages: Lineages, state: State
) -> tuple[CoupledWork, float]:
    work = build_coupled_work(process, tips, matrices, lineages, state)
    value = run_coupled_upward_pass(tips, lineages, work)
    run_downward_pass(work.vector_model, lineages.links, lineages.size)
    return work, value


@inline_no_refcount
def compute_tip_log_density(
    model: VectorModel, tip: int, observed_count: int, normal: np.ndarray
) -> tuple[float, float]:
    """Return the log-density and squared Mahalanobis distance of a tip's values if its state follows `normal`."""
    d, rows, value, squared_distance = len(model.state), stack_block(model.state), 0.0, 0.0
    marginalize_noise(model.state, get_block(model.state, model.observations, tip), normal, rows)
    for r in range(d):
        value += compute_normal_logpdf(rows[r, d], rows[r, d + 1])
        squared_distance += rows[r, d] ** 2 / rows[r, d + 1]
    return value - (d - observed_count) * compute_normal_logpdf(0.0, 1.0), squared_distance


@inline_no_refcount
def sample_replicate(
    work: CoupledWork, i: int, normal: np.ndarray, replicates: np.ndarray, rng: np.random.Generator
) -> None:
    """Draw `replicates[i]`, the values of species `i` if its state follows `normal`."""
    d, predictive = len(work.vector_model.state), stack_block(work.vector_model.state)
    copy_block(normal, predictive)
    for c in range(d):
        predictive[c, c] += work.tip_terms[1, c, i]
    sample_normal(work.vector_model.state, predictive, rng)
    for c in range(d):
        replicates[i, c] = predictive[c, d] + work.tip_terms[0, c, i]


@kernel
def compute_leave_one_out(
    process: ProcessConfig,
    tips: np.ndarray,
    matrices: ParameterMatrices,
    lineages: Lineages,
    state: State,
    pointwise: np.ndarray,
    replicates: np.ndarray,
    rng: np.random.Generator,
) -> float:
    work, value = run_both_passes(process, tips, matrices, lineages, state)
    for i in range(tips.shape[1]):
        tip = lineages.links[LEAF, i]
        normal = get_block(state, work.vector_model.predicted, tip)
        pointwise[0, i], pointwise[1, i] = compute_tip_log_density(
            work.vector_model, tip, count_observed_traits(tips, len(state), i), normal
        )
        if replicates.size:
            sample_replicate(work, i, normal, replicates, rng)
    return value


@kernel
def simulate_nodes(
    process: ProcessConfig,
    tips: np.ndarray,
    matrices: ParameterMatrices,
    lineages: Lineages,
    state: State,
    stochastic: bool,
    conditional: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the traits of every node, given the data if `conditional`; NaN if that distribution does not exist."""
    work, d = build_coupled_work(process, tips, matrices, lineages, state), len(state)
    for node, r, c in np.ndindex(0 if stochastic else lineages.size, d, d):
        work.vector_model.innovations[node, r, c] = 0.0
    if conditional:
        run_coupled_upward_pass(tips, lineages, work)
    sample_node_states(work.vector_model, lineages.links, lineages.size, conditional, rng)
    node_values = np.empty((lineages.size, d))
    for node, c in np.ndindex(node_values.shape):
        node_values[node, c] = work.vector_model.predicted[node, c, d] if work.is_valid else np.nan
    return node_values
