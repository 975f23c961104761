"""Hamiltonian Monte Carlo updates between Gibbs sweeps, for models with too many parameters for a random walk."""

from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.kernels.methods import compute_log_likelihood
from ou_pymc.kernels.prior import Prior, allocate_prior_workspace, apply_prior, backpropagate_prior
from ou_pymc.kernels.walk import Tempering, compute_log_reference, draw_index


@kernel
def compute_log_target(data: Any, prior: Prior, tempering: Tempering, u: np.ndarray, gradient: np.ndarray) -> float:
    """Return the tempered log-density of the coordinates `u`, and write its gradient to `gradient`."""
    p, dp, work, inverse_temperature = (
        np.empty(prior.size),
        np.zeros(prior.size),
        allocate_prior_workspace(prior),
        tempering.inverse_temperature,
    )
    log_posterior = apply_prior(prior, u, p, work)
    if tempering.with_likelihood:
        log_posterior += compute_log_likelihood(data, p, dp)
    backpropagate_prior(prior, dp, work, gradient)
    for c in range(u.size):
        gradient[c] = inverse_temperature * (gradient[c] + work[c])
    if inverse_temperature == 1:
        return log_posterior
    for r in range(u.size):
        z = 0.0
        for c in range(u.size):
            z += tempering.root_precision[r, c] * (u[c] - tempering.mean[c])
        for c in range(u.size):
            gradient[c] -= (1 - inverse_temperature) * z * tempering.root_precision[r, c]
    return inverse_temperature * log_posterior + (1 - inverse_temperature) * compute_log_reference(tempering, u)


@kernel
def take_hamiltonian_step(
    data: Any, prior: Prior, tempering: Tempering, u: np.ndarray, step_matrix: np.ndarray, leapfrog_steps: int, rng: Any
) -> bool:
    """Run one HMC transition, updating `u` in place, and return whether it was accepted.

    It takes at most `leapfrog_steps` steps, each a random multiple of `step_matrix @ momentum`.
    """
    position, gradient, momentum = u.copy(), np.empty(u.size), np.empty(u.size)
    log_density, scale = compute_log_target(data, prior, tempering, position, gradient), 0.4 + 0.8 * rng.random()
    log_acceptance_ratio, step_count = -log_density, leapfrog_steps - draw_index(rng, (leapfrog_steps + 1) // 2)
    for c in range(u.size):
        momentum[c] = rng.standard_normal()
        log_acceptance_ratio += 0.5 * momentum[c] ** 2
    for step in range(step_count + 1):
        for r in range(u.size):
            impulse = scale * gradient[r] * (1.0 if 0 < step < step_count else 0.5)
            for c in range(u.size):
                momentum[c] += impulse * step_matrix[r, c]
        if step == step_count:
            break
        for r in range(u.size):
            for c in range(u.size):
                position[r] += scale * step_matrix[r, c] * momentum[c]
        log_density = compute_log_target(data, prior, tempering, position, gradient)
        if not np.isfinite(log_density):
            return False
    for c in range(u.size):
        log_acceptance_ratio -= 0.5 * momentum[c] ** 2
    if not np.log(rng.random()) < log_acceptance_ratio + log_density:
        return False
    for c in range(u.size):
        u[c] = position[c]
    return True
