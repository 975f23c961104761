"""Message passing for the tree model `child = A parent + b + N(0, V)` with a vector state.

As in the scalar model, the likelihood of a clade's data given its ancestor x is stored as observations: d independent
rows `m = g . x + N(0, s)`, in a block `[G | m | s]` with G upper triangular. Any entry of G or s may be zero. A
placeholder row, with g = 0, m = 0 and s = 1, represents a missing value. A normal distribution is a block `[covariance
| mean]`.
"""

import math
from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline, inline_no_refcount, jit_no_refcount, kernel
from ou_pymc.compilation.intrinsics import get_block, stack_block, stack_double_block
from ou_pymc.kernels.binary_tree import FORK
from ou_pymc.kernels.scalar.gaussian_tree import LOG_2PI
from ou_pymc.kernels.vector.blocks import State, clear_block, copy_block, multiply_blocks

type Deviance = tuple[float, float]  # (x, y): -2 log-density is x + log(y), up to a constant


class VectorModel(NamedTuple):
    """Transitions and messages, with one block per node of a binary tree. The root has a branch with A = 0."""

    state: State
    transition_matrices: np.ndarray  # A of the branch above the node
    innovations: np.ndarray  # [V | b] of that branch
    observations: np.ndarray  # the clade's data, as observations of the node
    parent_observations: np.ndarray  # the clade's data, as observations of the parent
    parent_predicted: np.ndarray  # the distribution of the parent, given all data outside the node's clade
    predicted: np.ndarray  # the distribution of the node, given the same data


@inline_no_refcount
def get_vector_model_size(state: State, node_count: int) -> int:
    return 6 * node_count * len(state) * (len(state) + 2)


@inline
def view_vector_model(state: State, memory: np.ndarray) -> VectorModel:
    blocks = memory.reshape(6, -1, len(state), len(state) + 2)
    return VectorModel(state, blocks[0], blocks[1], blocks[2], blocks[3], blocks[4], blocks[5])


@inline
def allocate_vector_model(state: State, node_count: int) -> VectorModel:
    return view_vector_model(state, np.empty(get_vector_model_size(state, node_count)))


@inline_no_refcount
def reset_observations(rows: np.ndarray) -> None:
    """Fill `rows` with placeholder rows."""
    clear_block(rows)
    for r in range(len(rows)):
        rows[r, len(rows) + 1] = 1.0


@inline_no_refcount
def set_observation(rows: np.ndarray, c: int, value: float, error_variance: float) -> None:
    """Replace placeholder row `c` by a measurement of coordinate `c`, unless `value` is NaN."""
    if not math.isnan(value):
        rows[c, c], rows[c, len(rows)], rows[c, len(rows) + 1] = 1.0, value, error_variance


@inline_no_refcount
def marginalize_noise(state: State, rows: np.ndarray, normal: np.ndarray, out: np.ndarray) -> None:
    """Convert observations of x + e, with e ~ `normal`, to observations of x.

    Each row of `out` is conditional on the later rows.
    """
    d, cov, updated = len(state), stack_block(state), stack_block(state)
    copy_block(rows, updated)
    for r in range(d):
        for c in range(d):
            cov[r, c] = 0.0
        for k in range(r, d):
            updated[r, d] -= updated[r, k] * normal[k, d]
            for c in range(d):
                cov[r, c] += updated[r, k] * normal[k, c]
        for k in range(r, d):
            total = updated[r, d + 1] if k == r else 0.0
            for c in range(k, d):
                total += cov[r, c] * rows[k, c]
            cov[r, k] = total
    for k in range(d - 1, -1, -1):
        updated[k, d + 1] = max(cov[k, k], 0.0)
        precision = 1 / cov[k, k] if cov[k, k] > 0 else 0.0
        for r in range(k):
            coefficient = cov[r, k] * precision
            for c in range(k, d + 1):
                updated[r, c] -= coefficient * updated[k, c]
            for c in range(r, k):
                cov[r, c] -= coefficient * cov[c, k]
    copy_block(updated, out)


@inline_no_refcount
def propagate_to_parent(
    state: State, rows: np.ndarray, transition_matrix: np.ndarray, innovation: np.ndarray, out: np.ndarray
) -> None:
    """Convert the observations `rows` of a node to observations of its parent."""
    d, marginalized = len(state), stack_block(state)
    marginalize_noise(state, rows, innovation, marginalized)
    for r in range(d):
        for c in range(d):
            total = 0.0
            for k in range(r, d):
                total += marginalized[r, k] * transition_matrix[k, c]
            out[r, c] = total
        out[r, d], out[r, d + 1] = marginalized[r, d], marginalized[r, d + 1]


@inline_no_refcount
def rotate_rows(rows: np.ndarray, d: int, pivot_row: int, other_row: int) -> None:
    """Transform two rows into two independent rows, such that `rows[other_row, pivot_row]` is zero."""
    g1, g2, s1, s2 = (
        rows[pivot_row, pivot_row],
        rows[other_row, pivot_row],
        rows[pivot_row, d + 1],
        rows[other_row, d + 1],
    )
    pivot_is_larger = abs(g1) >= abs(g2)
    ratio = g2 / g1 if pivot_is_larger else g1 / g2
    h1, h2 = (1.0, ratio) if pivot_is_larger else (ratio, 1.0)
    variance = h2 * h2 * s1 + h1 * h1 * s2
    if variance > 1e-300:
        precision = 1 / variance
        w1, w2, merged_variance = h1 * s2 * precision, h2 * s1 * precision, s1 * precision * s2
    else:  # The contrast has zero variance, so it carries no information on either row's error.
        w1, w2, merged_variance = (1.0, 0.0, s1) if pivot_is_larger else (0.0, 1.0, s2)
    rows[pivot_row, pivot_row], rows[other_row, pivot_row], rows[pivot_row, d + 1], rows[other_row, d + 1] = (
        g1 if pivot_is_larger else g2,
        0.0,
        merged_variance,
        variance,
    )
    for c in range(pivot_row + 1, d + 1):
        upper, lower = rows[pivot_row, c], rows[other_row, c]
        rows[pivot_row, c], rows[other_row, c] = w1 * upper + w2 * lower, h2 * upper - h1 * lower


@inline_no_refcount
def accumulate_residual(deviance: Deviance, residual: float, variance: float) -> Deviance:
    total, determinant = deviance[0] + residual * residual / variance, deviance[1] * variance
    return (total, determinant) if 1e-70 < determinant < 1e70 else (total + math.log(determinant), 1.0)


@inline_no_refcount
def accumulate_residuals(deviance: Deviance, rows: np.ndarray) -> Deviance:
    """Return `deviance` plus the contribution of `rows`, which no longer depend on the state."""
    for r in range(len(rows)):
        deviance = accumulate_residual(deviance, rows[r, len(rows)], rows[r, len(rows) + 1])
    return deviance


@inline_no_refcount
def deviance_to_log_density(deviance: Deviance, observed_count: int) -> float:
    total = deviance[0] + math.log(deviance[1]) + observed_count * LOG_2PI
    return -0.5 * total if math.isfinite(total) else -np.inf


@inline_no_refcount
def merge_observations(
    state: State, first: np.ndarray, second: np.ndarray, out: np.ndarray, deviance: Deviance
) -> Deviance:
    """Rotate two observation blocks into `out` and d contrasts. Return `deviance` plus the terms of the contrasts."""
    d, rows = len(state), stack_double_block(state)
    for r in range(d):
        for c in range(d + 2):
            rows[r, c], rows[d + r, c] = first[r, c], second[r, c]
    for pivot_row in range(d):
        for other_row in range(pivot_row + 1, 2 * d):
            if rows[other_row, pivot_row] != 0:
                rotate_rows(rows, d, pivot_row, other_row)
    for r in range(d):
        for c in range(d + 2):
            out[r, c] = rows[r, c]
        deviance = accumulate_residual(deviance, rows[d + r, d], rows[d + r, d + 1])
    return deviance


@inline_no_refcount
def condition_normal(state: State, normal: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Condition `normal` on the observations `rows`. The Joseph form keeps near-zero posterior variances accurate."""
    d, updated, cross_covariance = len(state), stack_block(state), stack_block(state)
    copy_block(normal, updated)
    for r in range(d - 1, -1, -1):
        residual, predicted_variance = rows[r, d], 0.0
        for i in range(d):
            cross_covariance[0, i] = 0.0
        for k in range(d):
            for i in range(d):
                cross_covariance[0, i] += updated[k, i] * rows[r, k]
        for i in range(d):
            residual -= rows[r, i] * updated[i, d]
            predicted_variance += rows[r, i] * cross_covariance[0, i]
        if not predicted_variance > 1e-300:
            continue
        precision = 1 / (predicted_variance + rows[r, d + 1])
        for i in range(d):
            kalman_gain, correction = cross_covariance[0, i] * precision, 0.0
            updated[i, d] += kalman_gain * residual
            for c in range(d):
                updated[i, c] -= kalman_gain * cross_covariance[0, c]
                correction += updated[i, c] * rows[r, c]
            correction = (rows[r, d + 1] * kalman_gain - correction) * precision
            for c in range(d):
                updated[i, c] += correction * cross_covariance[0, c]
    copy_block(updated, out)


@inline_no_refcount
def propagate_to_child(
    state: State, normal: np.ndarray, transition_matrix: np.ndarray, innovation: np.ndarray, out: np.ndarray
) -> None:
    """Propagate `normal` from the top of a branch to its bottom. `out` must not alias an input."""
    d, product = len(state), stack_block(state)
    multiply_blocks(transition_matrix, normal, product)
    for r in range(d):
        mean = innovation[r, d]
        for k in range(d):
            mean += transition_matrix[r, k] * normal[k, d]
        out[r, d] = mean
        for c in range(r + 1):
            total = innovation[r, c]
            for k in range(d):
                total += product[r, k] * transition_matrix[c, k]
            out[r, c] = out[c, r] = total


@inline_no_refcount
def sample_normal(state: State, normal: np.ndarray, rng: np.random.Generator) -> None:
    """Replace the mean of `normal` by a draw from it, and its covariance by zero."""
    d = len(state)
    for k in range(d):
        if normal[k, k] > 0:
            deviation = rng.standard_normal() * math.sqrt(normal[k, k])
            normal[k, d] += deviation
            for r in range(k + 1, d):
                slope = normal[r, k] / normal[k, k]
                normal[r, d] += slope * deviation
                for c in range(k + 1, r + 1):
                    normal[r, c] -= slope * normal[c, k]
                normal[r, r] = normal[r, r] if normal[r, r] > 1e-13 * slope * normal[r, k] else 0.0  # Rounding error.
    for r in range(d):
        for c in range(d):
            normal[r, c] = 0.0


@inline_no_refcount
def propagate_node_to_parent(model: VectorModel, node: int) -> None:
    state = model.state
    transition_matrix, innovation = (
        get_block(state, model.transition_matrices, node),
        get_block(state, model.innovations, node),
    )
    propagate_to_parent(
        state,
        get_block(state, model.observations, node),
        transition_matrix,
        innovation,
        get_block(state, model.parent_observations, node),
    )


@inline_no_refcount
def predict_node(model: VectorModel, node: int) -> None:
    state = model.state
    transition_matrix, innovation = (
        get_block(state, model.transition_matrices, node),
        get_block(state, model.innovations, node),
    )
    propagate_to_child(
        state,
        get_block(state, model.parent_predicted, node),
        transition_matrix,
        innovation,
        get_block(state, model.predicted, node),
    )


@jit_no_refcount
def run_upward_pass(model: VectorModel, links: np.ndarray, node_count: int, observed_count: int) -> float:
    """Return the log-density of the tip observations, or -inf if it is singular.

    `observed_count` is the number of rows that are not placeholders.
    """
    state, deviance = model.state, (0.0, 1.0)
    for j in range(node_count // 2 - 1, -1, -1):
        for node in range(2 * j + 1, 2 * j + 3):
            propagate_node_to_parent(model, node)
        left, right = (
            get_block(state, model.parent_observations, 2 * j + 1),
            get_block(state, model.parent_observations, 2 * j + 2),
        )
        deviance = merge_observations(
            state, left, right, get_block(state, model.observations, links[FORK, j]), deviance
        )
    root = get_block(state, model.parent_observations, 0)
    marginalize_noise(state, get_block(state, model.observations, 0), get_block(state, model.innovations, 0), root)
    return deviance_to_log_density(accumulate_residuals(deviance, root), observed_count)


@jit_no_refcount
def run_downward_pass(model: VectorModel, links: np.ndarray, node_count: int) -> None:
    """After `run_upward_pass`, predict each node and its parent from the data outside the node's clade."""
    state = model.state
    clear_block(get_block(state, model.parent_predicted, 0))
    copy_block(get_block(state, model.innovations, 0), get_block(state, model.predicted, 0))
    for node in range(1, node_count):
        parent_normal, sibling = get_block(state, model.predicted, links[FORK, (node - 1) >> 1]), ((node - 1) ^ 1) + 1
        condition_normal(
            state,
            parent_normal,
            get_block(state, model.parent_observations, sibling),
            get_block(state, model.parent_predicted, node),
        )
        predict_node(model, node)


@kernel
def sample_node_states(
    model: VectorModel, links: np.ndarray, node_count: int, conditional: bool, rng: np.random.Generator
) -> None:
    """Draw every node's state into the mean of its `predicted` block.

    If `conditional`, the draw is conditional on the data and requires a preceding `run_upward_pass`.
    """
    state = model.state
    for node in range(node_count):
        normal = get_block(state, model.predicted, node)
        copy_block(get_block(state, model.innovations, node), normal)
        if node:
            transition_matrix, parent_normal = (
                get_block(state, model.transition_matrices, node),
                get_block(state, model.predicted, links[FORK, (node - 1) >> 1]),
            )
            for r in range(len(state)):
                for c in range(len(state)):
                    normal[r, len(state)] += transition_matrix[r, c] * parent_normal[c, len(state)]
        if conditional:
            condition_normal(state, normal, get_block(state, model.observations, node), normal)
            # An exactly observed coordinate retains only rounding error as variance. Zero it so that it is not a pivot.
            for r in range(len(state)):
                normal[r, r] = normal[r, r] if normal[r, r] > 1e-20 * model.innovations[node, r, r] else 0.0
        sample_normal(state, normal, rng)


@inline_no_refcount
def compute_node_residuals(model: VectorModel, node: int, out: np.ndarray) -> None:
    """After `run_downward_pass`, write the node's observations minus their prediction to `out`, as independent rows."""
    marginalize_noise(
        model.state,
        get_block(model.state, model.observations, node),
        get_block(model.state, model.predicted, node),
        out,
    )


@inline_no_refcount
def compute_node_posterior(model: VectorModel, node: int, out: np.ndarray) -> None:
    """After `run_downward_pass`, write the node's distribution given all the data to `out`."""
    condition_normal(
        model.state,
        get_block(model.state, model.predicted, node),
        get_block(model.state, model.observations, node),
        out,
    )


@inline_no_refcount
def compute_information(rows: np.ndarray, out: np.ndarray) -> None:
    """Write the `[information | score]` at x = 0 of the triangular observations `rows` to `out`."""
    d = len(out)
    clear_block(out)
    for r in range(d):
        precision = 1 / rows[r, d + 1]
        for i in range(r, d):
            for c in range(r, d + 1):
                out[i, c] += rows[r, i] * precision * rows[r, c]


@inline_no_refcount
def compute_transition_scores(
    model: VectorModel, node: int, residuals: np.ndarray, d_transition: np.ndarray, d_innovation: np.ndarray
) -> None:
    """Write the log-density's derivatives in a branch's A and `[V | b]`, given the node's `compute_node_residuals`."""
    state, d = model.state, len(model.state)
    parent_normal, product = get_block(state, model.parent_predicted, node), stack_block(state)
    compute_information(residuals, d_innovation)
    for r in range(d):
        for c in range(d):
            d_innovation[r, c] = 0.5 * (d_innovation[r, d] * d_innovation[c, d] - d_innovation[r, c])
    multiply_blocks(get_block(state, model.transition_matrices, node), parent_normal, product)
    multiply_blocks(d_innovation, product, d_transition)
    for r in range(d):
        for c in range(d):
            d_transition[r, c] = 2 * d_transition[r, c] + d_innovation[r, d] * parent_normal[c, d]
