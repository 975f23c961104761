"""Cross-validation that holds out single species or whole clades."""

from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from arviz_stats.base import array_stats

from ou_pymc.checks.held_out import estimate_held_out_density, refit_loo_terms
from ou_pymc.core.draws import flatten_chains
from ou_pymc.errors import Unsupported
from ou_pymc.inference.fit import Fit
from ou_pymc.phylo import Dataset
from ou_pymc.threads import map_in_threads

BLOCK_SIZE = 64  # species per block, which bounds memory use
MAX_FOLDS = 10
MIN_SMOOTHING_RANGE = 0.5  # Log weights with a smaller range are not smoothed, and get a Pareto k of zero.
# Rare shifts next to a species make its weights nearly discrete, with a spuriously high k. If no normalized weight
# exceeds this value, the estimate is within about 0.05 of a refit's.
MAX_RELIABLE_WEIGHT = 0.02
_LOO_CACHE: WeakKeyDictionary[Fit, dict[int | None, LeaveOneOut]] = WeakKeyDictionary()


class LeaveOneOut(NamedTuple):
    """Pointwise arrays follow `data.species`. `max_bias` bounds the total overestimate of the `unreliable` terms."""

    elpd: np.ndarray
    waic: np.ndarray
    effective_parameters: float
    pareto_k: np.ndarray
    refitted: np.ndarray
    unreliable: np.ndarray
    max_bias: float
    refit_error: str  # why refitting is unsupported, or ""


def leave_one_out(fit: Fit, refits: int | None = None) -> LeaveOneOut:
    """PSIS-LOO, with up to `refits` refits for the species whose Pareto k is too high, highest k first."""
    fit.require_posterior("leave-one-out")
    if refits in (cache := _LOO_CACHE.setdefault(fit, {})):
        return cache[refits]
    pointwise_log_likelihood = flatten_chains(fit.log_pointwise)
    efficiency = float(np.clip(fit.convergence.ess / len(pointwise_log_likelihood), 0.25, 1))
    blocks = np.array_split(pointwise_log_likelihood, -(-pointwise_log_likelihood.shape[1] // BLOCK_SIZE), axis=1)
    elpd, pareto_k, log_mean_density, variance, minima, max_weights = np.hstack(
        map_in_threads(partial(_compute_psis, efficiency=efficiency), blocks)
    )
    high_k_indices = np.flatnonzero(
        (pareto_k > min(1 - 1 / np.log10(len(pointwise_log_likelihood)), 0.7)) & (max_weights > MAX_RELIABLE_WEIGHT)
    )
    high_k_indices = high_k_indices[np.argsort(-pareto_k[high_k_indices])]
    try:
        refit_terms, refit_error = refit_loo_terms(fit, high_k_indices, refits), ""
    except Unsupported as error:
        refit_terms, refit_error = {}, str(error)
    refitted = np.array(list(refit_terms), int)
    elpd[refitted] = list(refit_terms.values())
    unreliable = high_k_indices[~np.isin(high_k_indices, refitted)]
    max_bias = float(np.sum(elpd[unreliable] - minima[unreliable]))
    cache[refits] = LeaveOneOut(
        elpd,
        log_mean_density - variance,
        float(np.sum(log_mean_density - elpd)),
        pareto_k,
        refitted,
        unreliable,
        max_bias,
        refit_error,
    )
    return cache[refits]


def _compute_psis(log_likelihood: np.ndarray, efficiency: float) -> np.ndarray:
    """Apply PSIS to `log_likelihood` (draws, species), and return an array (6, species).

    Its rows are the elpd, Pareto k, log mean density, variance and minimum of the log-likelihood, and the largest
    normalized importance weight.
    """
    log_likelihood = np.fmax(
        log_likelihood.T, -1e100, order="C"
    )  # A draw with zero density for a species gives a high k.
    minima, maxima = log_likelihood.min(1), log_likelihood.max(1)
    density = np.exp(log_likelihood - maxima[:, None])
    elpd, pareto_k = maxima - np.log(np.mean(1 / np.maximum(density, 1e-300), axis=1)), np.zeros(len(log_likelihood))
    for i in np.flatnonzero(maxima - minima > MIN_SMOOTHING_RANGE):
        log_weights, pareto_k[i] = array_stats.psislw(log_likelihood[i], r_eff=efficiency)
        weights = np.exp(log_weights - log_weights.max())
        elpd[i] = maxima[i] + np.log(weights @ density[i] / weights.sum())
    return np.array(
        [
            elpd,
            np.nan_to_num(pareto_k, nan=np.inf, posinf=np.inf),  # A tail with too few distinct draws has no k.
            maxima + np.log(density.mean(1)),
            log_likelihood.var(1),
            minima,
            1 / np.exp(minima[:, None] - log_likelihood).sum(1),
        ]
    )


def build_clade_folds(data: Dataset) -> list[np.ndarray]:
    """Indices into `data.species`, in up to ten folds of whole clades, each clade at most an eighth of the species."""
    tree = data.tree
    start, stop = np.append(0, np.cumsum(data.observed))[tree.tip_range].T
    clade_sizes, max_clade_size = stop - start, max(data.n // 8, 1)
    order = tree.canonical_order[1:]
    clades = order[
        (clade_sizes[order] > 0)
        & (clade_sizes[order] <= max_clade_size)
        & (clade_sizes[tree.parent[order]] > max_clade_size)
    ]
    folds: list[list[int]] = [[] for _ in range(min(MAX_FOLDS, clades.size))]
    for clade in clades[np.argsort(-clade_sizes[clades], kind="stable")]:
        min(folds, key=len).extend(range(start[clade], stop[clade]))
    return [np.array(fold) for fold in folds]


def leave_clades_out(fit: Fit) -> np.ndarray:
    """For each fold, the joint log-density of its species under a refit to all the others."""
    return np.array([estimate_held_out_density(fit, fold).log for fold in build_clade_folds(fit.data)])
