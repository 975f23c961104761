"""Multivariate adequacy statistics, from projections onto each trait and onto its residual given the other traits.

Each projection is treated as a univariate process. This is exact for a scalar alpha. Otherwise it affects only the
definition of the statistics, which remain valid since observed and simulated data are projected identically.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import scipy

from ou_pymc.core.draws import Draws, count_draws, select_draws
from ou_pymc.core.types import StandardizedResiduals
from ou_pymc.kernels.methods import ERROR, PREDICTORS, VALUE
from ou_pymc.kernels.scalar.contrasts import compute_standardized_residuals
from ou_pymc.kernels.scalar.likelihood import LikelihoodData
from ou_pymc.kernels.scalar.process import get_parameter_indices
from ou_pymc.kernels.scalar.simulate import ProcessDraws
from ou_pymc.kernels.traits.multivariate_data import ParameterMatrices
from ou_pymc.layout import build_forest
from ou_pymc.likelihoods import residuals
from ou_pymc.likelihoods.base import Chains

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

MIN_COMPLETE_SPECIES = 10  # for a direction that requires every trait


class Direction(NamedTuple):
    name: str
    weights: np.ndarray
    species: np.ndarray  # mask of the species in which every trait with a nonzero weight is observed
    chains: Chains

    def project(self, cells: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.nan_to_num(cells[..., self.species, :]) @ self.weights)


def iterate_directions(model: "Model", draws: Draws, includes_partial: bool) -> Iterator[Direction]:
    likelihood, (histories, regimes) = model.multivariate_likelihood, model.parameters.layout_histories
    matrices, d, tips = likelihood.compute_matrices(draws), likelihood.trait_count, likelihood.likelihood_data.tips
    chain_draws, is_present, forests = model.build_chains(draws).draws, ~np.isnan(tips[:d].T), {}
    weights_by_name = dict(zip(model.data.traits, np.eye(d), strict=True))
    if includes_partial and d > 1 and is_present.all(1).sum() >= MIN_COMPLETE_SPECIES:
        tip_covariance = matrices.sigma2.mean((0, 1)) / (
            1 / model.histories.height + 2 * _compute_median_alpha(matrices)
        ) + matrices.noise.mean(0)
        weights_by_name |= {
            f"{name} apart from the others": row
            for name, row in zip(list(weights_by_name), np.linalg.inv(tip_covariance), strict=True)
        }
    for name, weights in weights_by_name.items():
        species = is_present[:, weights != 0].all(1)
        if (key := species.tobytes()) not in forests:
            tip_indices = np.flatnonzero(model.data.observed)[species]
            forests[key] = build_forest(histories, regimes, model.data.tree.tips, tip_indices, prune=likelihood.prunes)
        table = np.zeros((PREDICTORS + len(tips) - 2 * d, species.sum()))
        table[VALUE], table[ERROR] = weights @ np.nan_to_num(tips[:d, species]), weights**2 @ tips[d : 2 * d, species]
        table[PREDICTORS:], (forest, sources) = tips[2 * d :, species], forests[key]
        p = _project_parameters(matrices, weights, model.parameters.kernel_process.regimes, species)
        projected_draws = ProcessDraws.from_parameters(p, chain_draws.members)._replace(
            rates=chain_draws.rates, histories=chain_draws.histories
        )
        if chain_draws.optima.size:
            p[:, get_parameter_indices("theta", 1)] = chain_draws.optima[:, :1] @ weights
            projected_draws = projected_draws._replace(
                nodes=chain_draws.nodes, sizes=draws["shift_size"].reshape(*chain_draws.nodes.shape, d) @ weights
            )
        yield Direction(
            name,
            weights,
            species,
            Chains(LikelihoodData(model.parameters.kernel_process, forest, table), projected_draws, histories, sources),
        )


def _compute_median_alpha(matrices: ParameterMatrices) -> float:
    return float(np.median(np.diagonal(matrices.alpha, axis1=2, axis2=3)).clip(0))


def _project_parameters(
    matrices: ParameterMatrices, weights: np.ndarray, regime_count: int, species: np.ndarray
) -> np.ndarray:
    sigma2_weights = matrices.sigma2 @ weights
    sigma2, alpha = sigma2_weights @ weights, matrices.alpha[..., 0, 0]
    if matrices.alpha.shape[-1] > 1:
        min_alpha = np.abs(np.diagonal(matrices.alpha, axis1=2, axis2=3)).min(-1) / 100
        alpha = np.maximum(np.sum((weights @ matrices.alpha) * sigma2_weights, -1) / sigma2, min_alpha)
    p = np.zeros((len(alpha), get_parameter_indices("", regime_count, matrices.beta.shape[1]).stop))
    linear_terms = {
        "theta": matrices.theta,
        "x0": matrices.x0,
        "beta": matrices.beta,
        "noise": (matrices.noise @ weights)[:, None],
    }
    for role, values in (
        {"alpha": alpha, "sigma2": sigma2} | {k: v @ weights for k, v in linear_terms.items()}
    ).items():
        p[:, get_parameter_indices(role, regime_count, matrices.beta.shape[1])] = values
    tip_terms = [
        (matrices.tip_terms[..., power - 1] @ weights**power)[:, species] for power in (1, 2) if matrices.tip_terms.size
    ]
    return np.ascontiguousarray(np.hstack([p, *tip_terms]))


def compute_statistics(model: "Model", draws: Draws, traits: np.ndarray | None) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a column for each statistic and direction, and for the residual correlation of each pair of traits."""
    cells = None if traits is None else traits.reshape(len(traits), -1, len(model.data.each))
    tables, z_scores = {}, np.zeros((len(model.data.each), count_draws(draws), model.data.n))
    for index, direction in enumerate(iterate_directions(model, draws, True)):
        (likelihood_data, chain_draws, *_), values = (
            direction.chains,
            None if cells is None else direction.project(cells),
        )
        tables[direction.name], sums = residuals.compute_statistics(likelihood_data, chain_draws, values)
        if len(model.data.each) == 1:
            return tables[direction.name], sums
        if index < len(model.data.each):
            values = likelihood_data.tips[VALUE : VALUE + 1] if values is None else values
            z_scores[index][:, direction.species] = compute_standardized_residuals(
                likelihood_data, chain_draws, values, np.random.default_rng(0)
            )
    table = pd.concat(tables, axis=1).swaplevel(axis=1)
    products = z_scores.swapaxes(0, 1) @ z_scores.transpose(1, 2, 0)
    pairs = {
        ("correlations", f"{a} & {b}"): products[:, i, j] / np.sqrt(products[:, i, i] * products[:, j, j])
        for (i, a), (j, b) in combinations(enumerate(model.data.traits), 2)
    }
    sums = np.zeros((2, model.data.n))
    if traits is None:
        log_densities, tail_probabilities = model.multivariate_likelihood.compute_distances(
            model.build_chains(select_draws(draws, slice(None, None, 4))).draws
        )
        weights = np.exp(-log_densities.clip(-300, 300))
        sums = np.array([weights.sum(0), (weights * (1 - tail_probabilities)).sum(0)])
    return pd.concat([table, pd.DataFrame(pairs)], axis=1), sums


def compute_residuals(model: "Model", draws: Draws) -> StandardizedResiduals:
    """A species' residual is joint over all traits. A clade's is the trait residual of largest magnitude."""
    thinned_draws = select_draws(draws, slice(None, None, max(count_draws(draws) // residuals.MAX_DRAW_COUNT, 1)))
    trait_residuals = [
        residuals.compute_residuals(*direction.chains) for direction in iterate_directions(model, thinned_draws, False)
    ]
    species_scores = -scipy.special.ndtri(
        model.multivariate_likelihood.compute_distances(model.build_chains(thinned_draws).draws)[1].clip(1e-300) / 2
    ).mean(0)
    species_scores[list(model.spec.held_out)] = 0.0
    clade_scores = (np.array([result[field] for result in trait_residuals]) for field in (2, 3))
    extreme_scores = (np.take_along_axis(scores, np.abs(scores).argmax(0)[None], 0)[0] for scores in clade_scores)
    return StandardizedResiduals(species_scores, trait_residuals[0].tree, *extreme_scores)
