"""MCMC convergence diagnostics."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

MAX_R_HAT, MIN_ESS, MAX_BRANCH_DIFFERENCE = 1.01, 400, 0.05
RESTART_R_HAT, MAX_PAIR_DIFFERENCE = 1.2, 0.15
DEFAULT_REMEDY = "Fit again with more draws or a higher target_accept, or simplify the hypothesis."


def compute_r_hat_and_ess(draws: np.ndarray) -> tuple[float, float]:
    """R-hat and bulk effective sample size of (chains, draws); NaN for a constant."""
    from arviz_stats.base import array_stats  # Deferred: maximum likelihood does not need ArviZ.

    if not np.ptp(draws) > 0:
        return np.nan, np.nan
    halves = draws if len(draws) > 1 else draws[0, : draws.size // 2 * 2].reshape(2, -1)
    with np.errstate(all="ignore"):
        return float(array_stats.rhat(halves)), float(array_stats.ess(draws))


class Convergence(NamedTuple):
    """The worst value of each diagnostic over all parameters.

    `branch_gap` is the largest range, across chains, of a branch's shift probability. `pair_gap` is that of the
    probability that two species share an optimum.
    """

    r_hat: float
    ess: float
    divergences: int
    branch_gap: float
    pair_gap: float = 0.0

    @classmethod
    def from_series(
        cls,
        free: Iterable[np.ndarray],
        others: Iterable[np.ndarray] = (),
        divergences: int = 0,
        branch_gap: float = 0.0,
    ) -> Convergence:
        """Diagnose series of shape (chains, draws). A constant series fails in `free`, and is ignored in `others`."""
        values = [(np.inf, 0.0) if np.isnan(pair).any() else pair for pair in map(compute_r_hat_and_ess, free)]
        r_hat, ess = np.array([(1.0, np.inf), *values, *map(compute_r_hat_and_ess, others)]).T
        return cls(float(np.nanmax(r_hat)), float(np.nanmin(ess)), divergences, branch_gap)

    @property
    def faults(self) -> list[str]:
        checks = [
            (self.r_hat > MAX_R_HAT, f"R-hat is {self.r_hat:.3f}"),
            (self.ess < MIN_ESS, f"there are only {self.ess:.0f} effective draws"),
            (self.divergences > 0, f"{self.divergences} transitions diverged"),
            (
                self.branch_gap > MAX_BRANCH_DIFFERENCE,
                f"shift probabilities differ by {self.branch_gap:.2f} between chains",
            ),
            (
                self.pair_gap > MAX_PAIR_DIFFERENCE,
                f"the probabilities of sharing an optimum differ by {self.pair_gap:.2f} between chains",
            ),
        ]
        return [description for failed, description in checks if failed]

    def has_stalled(self, previous: Convergence | None) -> bool:
        """Whether the chains disagree strongly, and this longer run did not improve on the `previous` one."""
        if previous is None or self.ess > 2 * previous.ess:
            return False
        return self.r_hat > RESTART_R_HAT or self.branch_gap > max(
            0.9 * previous.branch_gap, 10 * MAX_BRANCH_DIFFERENCE
        )

    def describe(self, remedy: str = DEFAULT_REMEDY) -> str:
        if self.faults:
            return f"This fit did NOT converge: {'; '.join(self.faults)}. Do not report its numbers. {remedy}"
        detail = (
            f"shift probabilities within {self.branch_gap:.3f} across chains" if self.branch_gap else "no divergence"
        )
        if self.pair_gap:
            detail = f"probabilities of sharing an optimum within {self.pair_gap:.3f} across chains"
        return f"Converged: R-hat at most {self.r_hat:.3f}, at least {self.ess:,.0f} effective draws, {detail}."
