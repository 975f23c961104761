"""Generic functions that dispatch on the type of likelihood data, and shared loops over draws and binary trees.

Every type of likelihood data has a `process`, a `forest` and a table of `tips`.
"""

import math
from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel, method
from ou_pymc.kernels.binary_tree import LEAF, START
from ou_pymc.kernels.scalar.gaussian_tree import compute_normal_logpdf

# Rows of `tips`: value, squared standard error, number of replicates (0 if none) and their sum of squares about the
# value; then one row per predictor.
VALUE, ERROR, COUNT, SQUARES, PREDICTORS = range(5)
NEGLIGIBLE_LOG_RATIO = 40  # A tree this far below the maximum log-density adds less than rounding error.


@method
def compute_log_likelihood(data: Any, p: np.ndarray, dp: np.ndarray) -> Any:
    """Return the log of the likelihood averaged over the forest. Writes its gradient to `dp` unless that is empty."""


@method
def allocate_work(data: Any) -> Any:
    """Allocate the workspace for the passes over one binary tree."""


@method
def compute_tree_log_likelihood(
    data: Any, p: np.ndarray, k: int, links: np.ndarray, history: np.ndarray, work: Any
) -> Any:
    """Return the log-likelihood on binary tree `k`. Unless `history` is empty, `links` must be painted with it."""


@method
def propagate_from_root(data: Any, links: np.ndarray, size: int, work: Any) -> Any:
    """Run the root-to-tips pass. Requires `compute_tree_log_likelihood`."""


@method
def compute_loo_residual(data: Any, work: Any, tip: int) -> Any:
    """Return the leave-one-out residual at node `tip` and its variance. Requires `propagate_from_root`."""


@method
def simulate_traits(data: Any, draws: Any, rng: np.random.Generator) -> Any:
    """Simulate one data set per draw, with tip error and predictors; shape (draws, species)."""


@method
def compute_node_moments(data: Any, draws: Any, nodes: np.ndarray) -> Any:
    """Return the mean and sd, given all data, of the binary tree nodes `nodes[member]`; each is (nodes, draws)."""


@inline
def accumulate_density(log_scale: float, total: float, log_density: float) -> tuple[float, float, float]:
    """Add `exp(log_density)` to the sum `exp(log_scale) * total`.

    Returns the new `log_scale` and `total`, and the added term's fraction of the new sum.
    """
    weight = math.exp(log_density - max(log_scale, log_density))
    total = total * math.exp(log_scale - max(log_scale, log_density)) + weight
    return max(log_scale, log_density), total, weight / total


@kernel
def compute_log_likelihoods(data: Any, draws: np.ndarray) -> np.ndarray:
    """Return the log-likelihood at each row of `draws`."""
    out = np.empty(draws.shape[0])
    for s in range(out.size):
        out[s] = compute_log_likelihood(data, draws[s], np.empty(0))
    return out


@kernel
def compute_member_log_likelihoods(data: Any, draws: np.ndarray) -> np.ndarray:
    """Return the log-likelihood plus log weight of each binary tree in the forest; shape (draws, trees)."""
    forest, work, empty_history = data.forest, allocate_work(data), np.empty((0, 4))
    out = np.empty((draws.shape[0], forest.sizes.size))
    for s in range(draws.shape[0]):
        for k in range(forest.sizes.size):
            out[s, k] = (
                compute_tree_log_likelihood(data, draws[s], k, forest.links[k], empty_history, work)
                + forest.spans[k, START, 0]
            )
    return out


@kernel
def compute_leave_one_out(
    data: Any, draws: np.ndarray, out: np.ndarray, replicates: np.ndarray, rng: np.random.Generator
) -> None:
    """Write log p(y_i | other species, parameters) to `out`, of shape (draws, species).

    Unless `replicates` is empty, write a draw from each of these distributions to it. Over a forest, the density is the
    sum of the joint densities divided by the sum of the densities without species i.
    """
    forest, work, empty_history = data.forest, allocate_work(data), np.empty((0, 4))
    for s in range(draws.shape[0]):
        total = -np.inf
        for k in range(forest.sizes.size):
            links = forest.links[k]
            joint = (
                compute_tree_log_likelihood(data, draws[s], k, links, empty_history, work) + forest.spans[k, START, 0]
            )
            propagate_from_root(data, links, forest.sizes[k], work)
            previous, total = total, np.logaddexp(total, joint)
            for i in range(out.shape[1]):
                residual, variance = compute_loo_residual(data, work, links[LEAF, i])
                log_predictive = compute_normal_logpdf(residual, variance)
                out[s, i] = total - np.logaddexp(previous - out[s, i], joint - log_predictive) if k else log_predictive
                if replicates.size and (k == 0 or rng.random() < math.exp(joint - log_predictive - total + out[s, i])):
                    replicates[s, i] = data.tips[VALUE, i] - residual + math.sqrt(variance) * rng.standard_normal()
