"""Random-walk Metropolis updates of the parameters between Gibbs sweeps."""

import math
from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline

MIN_WALK_STEPS = 3  # per sweep; raised to the number of coordinates if that is larger


class Tempering(NamedTuple):
    """The target `posterior ** inverse_temperature * reference ** (1 - inverse_temperature)`.

    A fit uses `inverse_temperature` 1; a prior-only run sets `with_likelihood` to False; marginal likelihood estimation
    anneals from 1 to 0. The reference distribution of the coordinates is normal.
    """

    inverse_temperature: float
    with_likelihood: bool
    mean: np.ndarray
    root_precision: np.ndarray  # maps deviations from `mean` to standard normals

    @classmethod
    def for_posterior(cls, coordinate_count: int, with_likelihood: bool = True) -> Tempering:
        return cls(1.0, with_likelihood, np.zeros(coordinate_count), np.eye(coordinate_count))


@inline
def count_walk_steps(coordinate_count: int) -> int:
    return max(MIN_WALK_STEPS, coordinate_count) if coordinate_count else 0


@inline
def propose_walk_step(u: np.ndarray, step_matrix: np.ndarray, rng: np.random.Generator, out: np.ndarray) -> None:
    """Write `u + step_matrix @ z` to `out`, with `z` standard normal and, in 15% of calls, randomly rescaled."""
    scale = 1.0 if rng.random() < 0.85 else math.exp(1.5 * rng.standard_normal())
    for c in range(u.size):
        out[c] = u[c]
    for c in range(u.size):
        z = scale * rng.standard_normal()
        for r in range(u.size):
            out[r] += step_matrix[r, c] * z


@inline
def compute_log_reference(tempering: Tempering, u: np.ndarray) -> float:
    """Return the reference log-density of the coordinates `u`, without its normalizing constant."""
    total = 0.0
    for r in range(u.size):
        z = 0.0
        for c in range(u.size):
            z += tempering.root_precision[r, c] * (u[c] - tempering.mean[c])
        total -= 0.5 * z * z
    return total


@inline
def temper_log_ratio(tempering: Tempering, u: np.ndarray, proposed_u: np.ndarray, posterior_log_ratio: float) -> float:
    """Return the log ratio of the tempered target at `proposed_u` to that at `u`, given `posterior_log_ratio`."""
    if tempering.inverse_temperature == 1:
        return posterior_log_ratio
    reference_log_ratio = compute_log_reference(tempering, proposed_u) - compute_log_reference(tempering, u)
    return (
        tempering.inverse_temperature * posterior_log_ratio + (1 - tempering.inverse_temperature) * reference_log_ratio
    )


@inline
def draw_index(rng: np.random.Generator, upper_bound: int) -> int:
    return int(rng.random() * upper_bound)
