"""A cluster Gibbs sweep over the optimum indices, in time linear in the numbers of nodes, axes and optima.

First, each branch with its parent's optimum is randomly either tied to the parent or cut. A node and all descendants
tied to it form a cluster, whose optimum index is drawn from its exact conditional: any index in use, or a new one whose
optimum is marginalized out. With few cuts a cluster is a clade minus its shifted subclades. With many it is one or two
branches, and the sweep resamples ancestors between clades that keep their optima (Higdon 1998).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline_no_refcount, jit_no_refcount, kernel
from ou_pymc.kernels.binary_tree import CHILD, FORK
from ou_pymc.kernels.optima.shift_likelihood import MismatchPenalty, ShiftIndicators
from ou_pymc.kernels.relaxed.branches import Branches
from ou_pymc.kernels.relaxed.rates import draw_categorical
from ou_pymc.kernels.scalar.events import get_parent
from ou_pymc.kernels.scalar.gaussian_tree import (
    BRANCH_THETA,
    OUT_MEAN,
    OUT_VAR,
    B,
    G,
    M,
    compute_innovation,
    condition_on_observation,
    merge_observations,
    predict_node,
    propagate_to_parent,
    update_fork_observation,
)

# Additional rows of each axis's work array. If the optimum of a node's cluster changes by x, the node's observation
# decreases by SENSITIVITY x, and the log-density of the clade's contrasts increases by SCORE x - INFORMATION x^2 / 2.
# DISPLACEMENT is the total change of the optimum in this sweep.
SENSITIVITY, SCORE, INFORMATION, DISPLACEMENT, WORK_ROW_COUNT = range(BRANCH_THETA + 1, BRANCH_THETA + 6)
SPARE_OPTIMUM_COUNT = 16  # capacity for new optima, in addition to twice the current number


class ClusterSweep(NamedTuple):
    axis_work: np.ndarray  # (axes, rows, nodes)
    reversion_fractions: np.ndarray  # the fraction of the distance to its optimum that each branch covers
    theta: np.ndarray  # (axes, optima)
    prior: np.ndarray  # (axes, 2): the prior mean and variance of an optimum
    optimum_indices: np.ndarray
    member_counts: np.ndarray  # the number of nodes with each optimum
    tied: np.ndarray
    sizes: np.ndarray  # the number of nodes in each node's cluster
    boundary_log_priors: np.ndarray  # (nodes, optima): log prior terms of the cuts and shifts below a cluster
    inherit_log_odds: np.ndarray  # each branch's log prior odds of the parent's optimum against one other
    weights: np.ndarray
    derivatives: np.ndarray  # (axes, 2): the current cluster's total score and information


@jit_no_refcount
def accumulate_cluster_statistics(sweep: ClusterSweep, links: np.ndarray, cut_probability: float) -> None:
    """From the tips to the root, compute how the likelihood and prior depend on the optimum of each node's cluster."""
    axis_work, tied, reversions, log_cut_probability = (
        sweep.axis_work,
        sweep.tied,
        sweep.reversion_fractions,
        math.log(cut_probability),
    )
    for j in range(tied.size // 2 - 1, -1, -1):
        node = links[FORK, j]
        for child in range(2 * j + 1, 2 * j + 3):
            if tied[child]:
                sweep.sizes[node] += sweep.sizes[child]
                for k in range(sweep.boundary_log_priors.shape[1] if links[CHILD, child] else 0):
                    sweep.boundary_log_priors[node, k] += sweep.boundary_log_priors[child, k]
            else:
                sweep.boundary_log_priors[node, sweep.optimum_indices[child]] += (
                    log_cut_probability + sweep.inherit_log_odds[child]
                )
    for c in range(len(axis_work)):
        work = axis_work[c]
        for row in range(SENSITIVITY, WORK_ROW_COUNT):
            for node in range(tied.size):
                work[row, node] = 0.0
        for j in range(tied.size // 2 - 1, -1, -1):
            left, right, node = np.uint32(2 * j + 1), np.uint32(2 * j + 2), links[FORK, j]
            (m1, g1, s1), (m2, g2, s2), t1, t2 = (
                propagate_to_parent(work, left),
                propagate_to_parent(work, right),
                tied[left],
                tied[right],
            )
            h1, h2, d, w1, w2 = merge_observations(g1, s1, g2, s2)
            e1 = t1 * (work[SENSITIVITY, left] + work[G, left] * reversions[left])
            e2 = t2 * (work[SENSITIVITY, right] + work[G, right] * reversions[right])
            precision, sensitivity = 1 / d, h2 * e1 - h1 * e2
            work[SENSITIVITY, node] = (w1 * e1 + w2 * e2) * precision
            work[SCORE, node] = (
                t1 * work[SCORE, left] + t2 * work[SCORE, right] + (h2 * m1 - h1 * m2) * sensitivity * precision
            )
            work[INFORMATION, node] = (
                t1 * work[INFORMATION, left] + t2 * work[INFORMATION, right] + sensitivity * sensitivity * precision
            )


@inline_no_refcount
def displace_optimum(sweep: ClusterSweep, c: int, node: int, displacement: float) -> None:
    axis_work = sweep.axis_work
    axis_work[c, B, node] += sweep.reversion_fractions[node] * displacement
    axis_work[c, M, node] -= axis_work[c, SENSITIVITY, node] * displacement
    axis_work[c, SCORE, node] -= axis_work[c, INFORMATION, node] * displacement
    axis_work[c, DISPLACEMENT, node] += displacement


@inline_no_refcount
def resample_cluster_optimum(
    sweep: ClusterSweep, node: int, parent_optimum: int, pool_size: float, rng: np.random.Generator
) -> None:
    """Resample the optimum index of the cluster at `node`. `parent_optimum` is -1 at the root."""
    theta, member_counts, weights, derivatives, old_index = (
        sweep.theta,
        sweep.member_counts,
        sweep.weights,
        sweep.derivatives,
        sweep.optimum_indices[node],
    )
    new_log_weight, determinant, free_index, used_count, end_index = 0.0, 1.0, -1, 0, 0
    member_counts[old_index] -= sweep.sizes[node]
    for k in range(member_counts.size):
        if member_counts[k]:
            weights[k], used_count, end_index = (
                sweep.boundary_log_priors[node, k] if k < sweep.boundary_log_priors.shape[1] else 0.0,
                used_count + 1,
                k + 1,
            )
        elif free_index < 0:
            free_index = k
    for c in range(len(theta)):
        work = sweep.axis_work[c]
        (residual, variance), sensitivity = (
            compute_innovation(work, node),
            work[SENSITIVITY, node] + work[G, node] * sweep.reversion_fractions[node],
        )
        weighted_sensitivity = sensitivity / variance
        score, information = (
            work[SCORE, node] + residual * weighted_sensitivity,
            work[INFORMATION, node] + sensitivity * weighted_sensitivity,
        )
        derivatives[c, 0], derivatives[c, 1] = score, information
        current_optimum, prior_variance = theta[c, old_index], sweep.prior[c, 1]
        for k in range(end_index):
            weights[k] += (theta[c, k] - current_optimum) * (
                score - 0.5 * information * (theta[c, k] - current_optimum)
            )
        difference, factor = sweep.prior[c, 0] - current_optimum, 1 + information * prior_variance
        new_log_weight += (
            difference * (score - 0.5 * information * difference)
            + 0.5 * (score - information * difference) ** 2 * prior_variance / factor
        )
        determinant *= factor
    if parent_optimum >= 0:
        weights[parent_optimum] += sweep.inherit_log_odds[node]
    max_log_weight = -np.inf
    if free_index >= 0:
        max_log_weight, end_index = (
            new_log_weight + math.log(max(pool_size - used_count, 0.0) / math.sqrt(determinant)),
            max(end_index, free_index + 1),
        )
        weights[free_index] = max_log_weight
    for k in range(end_index):
        max_log_weight = max(max_log_weight, weights[k]) if member_counts[k] else max_log_weight
    total = 0.0
    for k in range(end_index):
        weights[k] = (
            math.exp(weights[k] - max_log_weight)
            if (member_counts[k] or k == free_index) and weights[k] > max_log_weight - 30
            else 0.0
        )
        total += weights[k]
    new_index = draw_categorical(weights[:end_index], total, rng) if 0 < total < np.inf else np.int64(old_index)
    for c in range(len(theta) if new_index != old_index or not member_counts[new_index] else 0):
        current_optimum = theta[c, old_index]
        if not member_counts[new_index]:
            precision = derivatives[c, 1] + 1 / sweep.prior[c, 1]
            mean = (derivatives[c, 0] + (sweep.prior[c, 0] - current_optimum) / sweep.prior[c, 1]) / precision
            theta[c, new_index] = current_optimum + mean + rng.standard_normal() / math.sqrt(precision)
        displace_optimum(sweep, c, node, theta[c, new_index] - current_optimum)
    sweep.optimum_indices[node] = new_index
    member_counts[new_index] += sweep.sizes[node]


@inline_no_refcount
def propagate_optimum_to_children(sweep: ClusterSweep, node: int, left: int) -> None:
    for child in range(left, left + 2 if left else 0):
        if sweep.tied[child]:
            sweep.optimum_indices[child] = sweep.optimum_indices[node]
            for c in range(len(sweep.axis_work)):
                displace_optimum(sweep, c, child, sweep.axis_work[c, DISPLACEMENT, node])


@jit_no_refcount
def resample_clusters(
    sweep: ClusterSweep, links: np.ndarray, branches: Branches, pool_size: float, rng: np.random.Generator
) -> None:
    axis_work = sweep.axis_work
    for c in range(len(axis_work)):
        axis_work[c, OUT_MEAN, 0] = axis_work[c, OUT_VAR, 0] = 0.0
    for tour_index in range(-1, branches.euler_tour.size):
        step = branches.euler_tour[tour_index] if tour_index >= 0 else 0
        node = np.uint32(abs(step))
        if step <= 0 <= tour_index:
            for c in range(len(axis_work)):
                update_fork_observation(axis_work[c], node, links[CHILD, node])
            continue
        parent = get_parent(links, max(step, 1))
        for c in range(len(axis_work) if step else 0):
            work = axis_work[c]
            (mean, variance), (m, g, s) = (
                predict_node(work, parent),
                propagate_to_parent(work, np.uint32(((step - 1) ^ 1) + 1)),
            )
            work[OUT_MEAN, node], work[OUT_VAR, node] = condition_on_observation(mean, variance, m, g, s)
        if step == 0 or branches.is_original[node]:
            resample_cluster_optimum(
                sweep, node, np.int64(sweep.optimum_indices[parent]) if step else -1, pool_size, rng
            )
        propagate_optimum_to_children(sweep, node, np.int64(links[CHILD, node]))


@kernel
def renumber_optima(optimum_indices: np.ndarray) -> np.ndarray:
    """Renumber `optimum_indices` in place, in order of first occurrence. Return the old index of each new index."""
    old_indices, new_indices, optimum_count = (
        np.empty(optimum_indices.max() + 1, np.int64),
        np.full(optimum_indices.max() + 1, -1),
        0,
    )
    for node in range(optimum_indices.size):
        if new_indices[optimum_indices[node]] < 0:
            old_indices[optimum_count], new_indices[optimum_indices[node]], optimum_count = (
                optimum_indices[node],
                optimum_count,
                optimum_count + 1,
            )
        optimum_indices[node] = new_indices[optimum_indices[node]]
    return old_indices[:optimum_count]


@kernel
def sweep_clusters(
    axis_work: np.ndarray,
    reversions: np.ndarray,
    theta: np.ndarray,
    prior: np.ndarray,
    links: np.ndarray,
    branches: Branches,
    indicators: ShiftIndicators,
    shift_log_odds: float,
    pool_size: float,
    penalty: MismatchPenalty,
    rng: Any,
) -> np.ndarray:
    """Resample the optimum indices and return the new optima, (axes, optima).

    `axis_work` holds each axis's scalar model after its upward pass, and is kept up to date. `shift_log_odds` is the
    log prior odds of a shift on one branch.
    """
    (d, optimum_count), optimum_indices, node_count = (
        theta.shape,
        indicators.optimum_indices,
        indicators.optimum_indices.size,
    )
    capacity, cut_probability = 2 * optimum_count + SPARE_OPTIMUM_COUNT, 0.7 * (0.5 / node_count) ** rng.random()
    optima, member_counts, tied, inherit_log_odds = (
        np.zeros((d, capacity)),
        np.zeros(capacity, np.int64),
        np.ones(node_count),
        np.empty(node_count),
    )
    for c, k in np.ndindex(d, optimum_count):
        optima[c, k] = theta[c, k]
    base_log_odds = math.log(pool_size - 1) - shift_log_odds
    for node in range(node_count):
        member_counts[optimum_indices[node]] += 1
        inherit_log_odds[node] = base_log_odds + (-penalty.strength if penalty.shifted[node] else penalty.strength)
        if branches.is_original[node] and (
            optimum_indices[node] != optimum_indices[get_parent(links, node)] or rng.random() < cut_probability
        ):
            tied[node] = 0.0
    sweep = ClusterSweep(
        axis_work, reversions, optima, prior, optimum_indices, member_counts, tied, np.ones(node_count, np.int64),
        np.zeros((node_count, optimum_count)), inherit_log_odds, np.empty(capacity), np.empty((d, 2)),
    )  # fmt: skip
    accumulate_cluster_statistics(sweep, links, cut_probability)
    resample_clusters(sweep, links, branches, pool_size, rng)
    old_indices = renumber_optima(optimum_indices)
    theta = np.empty((d, old_indices.size))
    for c, k in np.ndindex(theta.shape):
        theta[c, k] = optima[c, old_indices[k]]
    return theta
