"""Generalized least-squares products with the indicator vectors of all clades at once."""

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.kernels.binary_tree import FORK, LEAF
from ou_pymc.kernels.scalar.gaussian_tree import (
    M,
    allocate_workspace,
    compute_innovation,
    merge_observations,
    propagate_to_parent,
    run_downward_pass,
    run_upward_pass,
)
from ou_pymc.kernels.scalar.likelihood import LikelihoodData, compute_tip_observations
from ou_pymc.kernels.scalar.process import fill_transitions


@kernel
def compute_clade_products(
    data: LikelihoodData, p: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return V^-1 times each row of `columns`; x'V^-1 x for each node's clade indicator x; and the log-density of
    zeros.

    V is the tips' covariance at `p`, whose optima must be zero.
    """
    links, node_count = data.forest.links[0], data.forest.sizes[0]
    work, solved, quadratic_forms = allocate_workspace(node_count), np.empty_like(columns), np.zeros(node_count)
    fill_transitions(data.process, p, links, data.forest.spans[0], node_count, work)
    error = compute_tip_observations(data, p)[1]
    for c in range(columns.shape[0]):
        run_upward_pass(links, node_count, columns[c], error, work)
        run_downward_pass(links, node_count, work)
        for i in range(error.size):
            residual, variance = compute_innovation(work, links[LEAF, i])
            solved[c, i] = residual / variance

    # With ones inside a clade and zeros outside, only its internal contrasts and the innovation at its stem contribute.
    run_upward_pass(links, node_count, np.ones(error.size), error, work)
    run_downward_pass(links, node_count, work)
    for j in range(node_count // 2 - 1, -1, -1):
        (m1, g1, s1), (m2, g2, s2) = propagate_to_parent(work, 2 * j + 1), propagate_to_parent(work, 2 * j + 2)
        h1, h2, d, _, _ = merge_observations(g1, s1, g2, s2)
        quadratic_forms[links[FORK, j]] = (
            quadratic_forms[2 * j + 1] + quadratic_forms[2 * j + 2] + (h2 * m1 - h1 * m2) ** 2 / d
        )
    for node in range(node_count):
        quadratic_forms[node] += work[M, node] ** 2 / compute_innovation(work, node)[1]
    return solved, quadratic_forms, run_upward_pass(links, node_count, np.zeros(error.size), error, work)
