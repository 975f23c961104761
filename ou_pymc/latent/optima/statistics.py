"""The mixed predictive check of `latent/shifts/statistics.py`, for several traits and for shared optima."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws, count_draws
from ou_pymc.core.types import MarginalStatistics
from ou_pymc.latent.shifts.statistics import compute_marginal_statistics
from ou_pymc.likelihoods.directions import iterate_directions
from ou_pymc.likelihoods.multivariate import MultivariateLikelihood
from ou_pymc.phylo import Tree

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

UNSHARED_POOL_SIZE = 2**40  # large enough that no two shifts reach the same optimum


def draw_optimum_indices(
    clade_end: np.ndarray, nodes: np.ndarray, pool_sizes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For the shifts at `nodes` (draws, shifts), the index of the optimum that each reaches; the root's is 0.

    A shift leads to any other optimum of the pool: its label is its ancestor's plus a nonzero step, modulo the size.
    """
    steps = rng.integers(1, pool_sizes[:, None], nodes.shape)
    is_in_clade = (nodes[:, None] <= nodes[..., None]) & (nodes[..., None] < clade_end[nodes][:, None])
    labels = np.pad(np.matvec(is_in_clade & (nodes[:, None] > 0), steps) % pool_sizes[:, None], ((0, 0), (1, 0)))
    return np.where(nodes < 0, -1, (labels[:, 1:, None] == labels[:, None]).argmax(-1))


def draw_scale_factors(
    tree: Tree, draws: Draws, standardized_optima: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For each draw, the scale of the optima of the root and of internal branches over the fitted scale, at most 1.

    An outlier on a short terminal branch needs an optimum so distant that the fitted scale would reproduce it.
    """
    is_used = np.zeros(standardized_optima.shape[:2], bool)
    draw, shift = np.nonzero((draws["shift_node"] > 0) & (tree.clade_size[draws["shift_node"]] > 1))
    is_used[:, 0] = is_used[draw, draws["shift_optimum"][draw, shift]] = True
    sums_of_squares = np.sum(standardized_optima**2, axis=(1, 2), where=is_used[..., None])
    return np.sqrt(sums_of_squares / rng.chisquare(is_used.sum(1) * standardized_optima.shape[2])).clip(max=1)


def draw_optima(
    likelihood: MultivariateLikelihood, draws: Draws, nodes: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """New optima from their prior for the shifts at `nodes`. The root keeps its own."""
    tree, matrices = likelihood.spec.data.tree, likelihood.compute_matrices(draws)
    pool_sizes = draws.get("pool", np.full(count_draws(draws), UNSHARED_POOL_SIZE)).astype(np.int64)
    covariances = np.einsum("sk,ksij->sij", matrices.shift_scales, [matrices.sigma2[:, 0], matrices.noise])
    cholesky = np.linalg.cholesky(covariances)
    factors = draw_scale_factors(tree, draws, np.linalg.solve(cholesky, (draws["optimum"] - matrices.theta).mT).mT, rng)
    optima = (
        matrices.theta + rng.normal(0, factors[:, None, None], (*nodes.shape, likelihood.trait_count)) @ cholesky.mT
    )
    return {
        "optimum": np.concatenate([draws["optimum"][:, :1], optima], axis=1),
        "shift_optimum": draw_optimum_indices(tree.clade_end, nodes, pool_sizes, rng),
    }


def compute_directional_statistics(model: "Model", draws: Draws, traits: np.ndarray | None) -> MarginalStatistics:
    """With a column for each statistic and direction, unless there is one trait."""
    cells = None if traits is None else traits.reshape(len(traits), -1, len(model.data.each))
    tables, z_scores = {}, {}
    for direction in iterate_directions(model, draws, True):
        statistics = compute_marginal_statistics(direction.chains, None if cells is None else direction.project(cells))
        if len(model.data.each) == 1:
            return statistics
        tables[direction.name] = statistics.table
        z_scores[direction.name] = np.zeros((count_draws(draws), model.data.n))
        z_scores[direction.name][:, direction.species] = statistics.z_scores[""]
    return MarginalStatistics(pd.concat(tables, axis=1).swaplevel(axis=1), z_scores)
