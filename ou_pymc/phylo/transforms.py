"""Formula functions that NumPy lacks. Stateful transforms estimate their constants from `sample`."""

from collections.abc import Callable

import numpy as np

from ou_pymc.errors import InputError


def compare_values(comparison: Callable, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """1 or 0, or NaN if either side is NaN."""
    return np.where(np.isnan(left) | np.isnan(right), np.nan, comparison(left, right))


def compute_logarithm(values: np.ndarray, base: np.ndarray) -> np.ndarray:
    return np.log(values) / np.log(base)


def compute_power(values: np.ndarray, degree: int) -> np.ndarray:
    return values**degree


def standardize_values(sample: np.ndarray, values: np.ndarray, center: bool, scale: bool) -> np.ndarray:
    """As R's `scale`: the divisor is the root mean square after any centering, with n - 1 degrees of freedom."""
    _require_distinct(sample, 2)
    mean = sample.mean() if center else 0.0
    return (values - mean) / (np.linalg.norm(sample - mean) / np.sqrt(sample.size - 1) if scale else 1.0)


def compute_orthogonal_polynomial(sample: np.ndarray, values: np.ndarray, degree: int) -> np.ndarray:
    """As R's `poly`: over `sample` it has unit norm and is orthogonal to all lower degrees. By Arnoldi iteration."""
    _require_distinct(sample, degree + 1)
    points, sample_size = np.concatenate([sample, values]) - sample.mean(), sample.size
    basis = [np.full(points.size, sample_size**-0.5)]
    for _ in range(degree):
        vector = points * basis[-1]
        for previous in basis:
            vector -= (previous[:sample_size] @ vector[:sample_size]) * previous
        basis.append(vector / np.linalg.norm(vector[:sample_size]))
    return basis[-1][sample_size:]


def _require_distinct(sample: np.ndarray, min_count: int) -> None:
    if (distinct_count := np.unique(sample).size) < min_count:
        raise InputError(f"its argument needs at least {min_count} distinct finite values, and has {distinct_count}.")
