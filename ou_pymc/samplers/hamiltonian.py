"""A Gibbs chain whose continuous parameters take Hamiltonian steps, and its tuning."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ou_pymc.samplers.gibbs import ACCEPTANCE_OFFSET, DAMPING, WARMUP_WINDOWS, Chain

TARGET_ACCEPTANCE, INITIAL_STEP_SIZE, MIN_CURVATURE = (
    0.75,
    0.3,
    0.3,
)  # The minimum curvature is about that of the priors.
STEP_FACTOR_BOUNDS = 0.3, 1.3  # bounds on the step size factor per window
RESUME_TUNING_SWEEPS = 200  # tuning sweeps when a chain resumes
TRAJECTORY_LENGTH, MAX_LEAPFROG_STEPS = 1.8, 12  # The trajectory length is in conditional standard deviations.


def compute_negative_hessian(
    gradient: Callable[[np.ndarray], np.ndarray], u: np.ndarray, step: float = 1e-5
) -> np.ndarray:
    """Return the negative Hessian at `u`, by finite differences of `gradient`."""
    base_gradient = gradient(u)
    rows = np.nan_to_num(
        np.array([base_gradient - gradient(u + step * unit) for unit in np.eye(u.size)]).reshape(u.size, u.size)
    )
    return (rows + rows.T) / (2 * step)


class HamiltonianChain(Chain):
    """Its `steps` follow the posterior covariance given the latent variables, not the marginal covariance."""

    size: float = INITIAL_STEP_SIZE
    metric: np.ndarray | None = None

    @abstractmethod
    def compute_gradient(self, u: np.ndarray) -> np.ndarray:
        """Return the gradient of the log posterior at `u`, conditional on the current latent variables."""

    @property
    def leapfrog_steps(self) -> int:
        return int(min(np.ceil(TRAJECTORY_LENGTH / self.size), MAX_LEAPFROG_STEPS))

    def update_metric(self, previous_weight: float) -> None:
        eigenvalues, eigenvectors = np.linalg.eigh(compute_negative_hessian(self.compute_gradient, self.u))
        local_metric = eigenvectors * np.maximum(np.abs(eigenvalues), MIN_CURVATURE) @ eigenvectors.T
        self.metric = (
            local_metric
            if self.metric is None
            else previous_weight * self.metric + (1 - previous_weight) * local_metric
        )
        self.steps = np.ascontiguousarray(self.size * np.linalg.inv(np.linalg.cholesky(self.metric)).T)

    def prepare_resume(self) -> Self:
        self.tune(RESUME_TUNING_SWEEPS, None)
        return self

    def adapt_to_draws(self, u: np.ndarray) -> None:
        """Hook for adapting to `u`, the second half of the warm-up draws so far."""

    def tune(self, draws: int, bar: Any) -> None:
        window_draws = []
        for window, fraction in enumerate(WARMUP_WINDOWS):
            for _ in range(2):
                self.update_metric(0.0 if window < 3 else 1 - 1 / window)
                run = self.run(max(round(fraction * draws / 2), 4), 1, bar)
                step_factor = (
                    np.clip(
                        (run.acceptance_rate + ACCEPTANCE_OFFSET) / (TARGET_ACCEPTANCE + ACCEPTANCE_OFFSET),
                        *STEP_FACTOR_BOUNDS,
                    )
                    ** DAMPING
                )
                self.size, self.steps = self.size * step_factor, self.steps * step_factor
                window_draws.append(run.u)
            self.adapt_to_draws(np.concatenate(window_draws[len(window_draws) // 2 :]))
