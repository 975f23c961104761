"""The log marginal likelihood, by bridge sampling (Meng and Wong 1996).

A smooth posterior needs one bridge, to a fitted Student-t. Other posteriors need a sequence of tempered densities.
"""

from collections.abc import Callable

import numpy as np
import scipy
from arviz_stats.base import array_stats

from ou_pymc.core.draws import flatten_chains
from ou_pymc.core.types import Evidence

MIN_DEGREES_OF_FREEDOM = (
    8  # Minimum for the Student-t. It grows with the dimension, to limit the variance of the radius.
)
TEMPERATURE_SPACING, MAX_TEMPERATURES = (
    0.8,
    200,
)  # The spacing is in standard deviations of the log ratio of adjacent tempered densities.
# Stepping-stone sampling: the candidate step sizes, and the minimum ESS of the weights as a fraction of the draws.
STEP_SIZES, MIN_ESS_FRACTION = np.geomspace(1.5, 0.05, 16), 0.4
SHRINKAGE_DIMENSION = 20  # dimensions, above which the sample correlations are largely noise


def estimate_bridge(target: np.ndarray, reference: np.ndarray) -> Evidence:
    """Estimate the log ratio of two normalizing constants, with the standard error of Frühwirth-Schnatter (2004).

    `target` and `reference` are the log density ratios at draws from each distribution, (chains, draws).
    """
    log_ratio = float(np.median(target))
    for _ in range(1000):
        target_terms, reference_terms = (
            scipy.special.expit(log_ratio - target),
            scipy.special.expit(reference - log_ratio),
        )
        step = float(np.log(reference_terms.mean() + 1e-300) - np.log(target_terms.mean()))
        log_ratio += step
        if abs(step) < 1e-8:
            break
    variance = sum(
        terms.var() / terms.mean() ** 2 / float(array_stats.ess(terms, method="mean"))
        for terms in (target_terms, reference_terms)
        if np.ptp(terms) > 0
    )
    # in draws; without overlap the variance estimate is invalid
    overlap = min(target_terms.sum(), reference_terms.sum())
    return Evidence(log_ratio, float(np.sqrt(variance)) if overlap > 1 else np.inf)


def estimate_student_t_bridge(
    u: np.ndarray, log_posterior: Callable[[np.ndarray], np.ndarray], rng: np.random.Generator
) -> Evidence:
    """Bridge from `u`, (chains, draws, coordinates): the first half fits the Student-t, the second is bridged to it."""
    fitting_draws, bridge_draws = flatten_chains(u[:, : u.shape[1] // 2]), u[:, u.shape[1] // 2 :]
    mean, scale = fitting_draws.mean(0), fitting_draws.std(0) + 1e-300
    student = scipy.stats.multivariate_t(
        shape=_estimate_correlations((fitting_draws - mean) / scale), df=max(MIN_DEGREES_OF_FREEDOM, 2 * mean.size)
    )

    def compute_log_ratio(points: np.ndarray) -> np.ndarray:
        ratio = log_posterior(points) - student.logpdf((points - mean) / scale) + np.log(scale).sum()
        return np.nan_to_num(ratio, nan=-np.inf, neginf=-np.inf).reshape(bridge_draws.shape[:2])

    proposals = mean + scale * student.rvs(bridge_draws[..., 0].size, random_state=rng).reshape(-1, mean.size)
    return estimate_bridge(compute_log_ratio(flatten_chains(bridge_draws)), compute_log_ratio(proposals))


def _estimate_correlations(standardized: np.ndarray) -> np.ndarray:
    """Estimate the correlation matrix. In high dimensions, average the eigenvalues in the Marchenko-Pastur bulk."""
    draw_count, dimension = standardized.shape
    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(standardized.T)))
    is_noise = np.abs(np.sqrt(np.abs(eigenvalues / np.median(eigenvalues))) - 1) < 1.5 * np.sqrt(dimension / draw_count)
    if dimension > SHRINKAGE_DIMENSION and is_noise.any():
        eigenvalues[is_noise] = eigenvalues[is_noise].mean()
    return eigenvectors * (np.abs(eigenvalues) + 1e-9) @ eigenvectors.T


def estimate_stepping_stone(sample_at: Callable[[float], Callable[[float], np.ndarray]], end: float) -> Evidence:
    """Estimate the log ratio of the normalizing constants at `end` and at 0 of a path, by stepping-stone sampling.

    `sample_at(x)` samples at x, and returns a function that gives the log weights of those draws, (chains, draws), at
    any other point. The weights must be bounded. Each step is the longest that retains `MIN_ESS_FRACTION`.
    """
    position, log_evidence, variance = 0.0, 0.0, 0.0
    while position < end:
        compute_log_weights = sample_at(position)
        base_log_weights = compute_log_weights(position)
        for next_position in (end, *np.minimum(position + STEP_SIZES, end)):
            log_weights = compute_log_weights(next_position) - base_log_weights
            weights = np.exp(log_weights - (max_log_weight := log_weights.max()))
            if weights.mean() ** 2 >= MIN_ESS_FRACTION * np.mean(weights**2) and (
                next_position < end or max_log_weight > -STEP_SIZES[0]
            ):
                break
        position, log_evidence = next_position, log_evidence + float(max_log_weight + np.log(weights.mean()))
        variance += (
            weights.var() / weights.mean() ** 2 / float(array_stats.ess(weights, method="mean"))
            if np.ptp(weights)
            else 0
        )
    return Evidence(log_evidence, float(np.sqrt(variance)))


def estimate_tempered_bridges(sample_log_ratios: Callable[[float], np.ndarray]) -> Evidence:
    """Estimate the log evidence by bridges between inverse temperatures that decrease from 1 to 0.

    `sample_log_ratios(inverse_temperature)` returns log(posterior / reference) at draws from the tempered density,
    (chains, draws). The standard deviation of those ratios sets the spacing of the temperatures.
    """
    inverse_temperature, upper, bridges = 1.0, sample_log_ratios(1.0), list[Evidence]()
    while inverse_temperature > 0:
        step = max(TEMPERATURE_SPACING / (upper.std() + 1e-9), inverse_temperature / 20)
        step = inverse_temperature if inverse_temperature < 1.3 * step or len(bridges) == MAX_TEMPERATURES else step
        for retries in range(3, -1, -1):
            lower = sample_log_ratios(inverse_temperature - step)
            if not retries or step * (np.median(upper) - np.median(lower)) < 3 * TEMPERATURE_SPACING**2:
                break
            step /= 2
        bridges.append(estimate_bridge(step * upper, step * lower))
        inverse_temperature, upper = inverse_temperature - step, lower
    # Adjacent bridges share the draws at one temperature, which can double the variance.
    return Evidence(
        sum(estimate.log for estimate in bridges), float(np.sqrt(2 * sum(estimate.error**2 for estimate in bridges)))
    )
