"""Detection of prior-data conflict in user priors on the trait's mean level.

Residuals can miss it: a stationary root can fit any mean level if the half-life is long enough.
"""

from typing import NamedTuple

import numpy as np

from ou_pymc.display import format_number
from ou_pymc.inference.estimate import Estimate
from ou_pymc.inference.fit import Fit

MIN_LOG_BAYES_FACTOR = 3.0  # Below this log Bayes factor, the conflict could equally be with the default prior.


class PriorConflict(NamedTuple):
    """Draws of `row` from the user's prior on `parameter`, and from the posterior without that prior."""

    parameter: str
    row: str
    prior: np.ndarray
    posterior: np.ndarray
    log_bayes_factor: float
    remark: str

    @property
    def name(self) -> str:
        return f"prior on {self.parameter}"

    @property
    def message(self) -> str:
        prior_interval, posterior_interval = (
            "{} to {}".format(*map(format_number, np.quantile(draws, [0.025, 0.975])))
            for draws in (self.prior, self.posterior)
        )
        return (
            f"Your prior on {self.parameter} conflicts with the data: it puts {self.row} at {prior_interval}, "
            f"and without it they put it at {posterior_interval} (log Bayes factor {self.log_bayes_factor:.1f}). "
            f"{self.remark}"
        ).strip()


def find_prior_conflicts(fit: Estimate) -> list[PriorConflict]:
    """The most discordant row of each level prior whose removal gains at least `MIN_LOG_BAYES_FACTOR` in evidence."""
    if not isinstance(fit, Fit):
        return []
    conflicts = []
    for parameter, (model, rows, remark) in fit.model.summary.remove_level_priors().items():
        reference_fit = fit.refit(model)
        if (log_bayes_factor := reference_fit.evidence.log - fit.evidence.log) >= MIN_LOG_BAYES_FACTOR:
            prior_draws = fit.prior.rows
            row = max(
                rows,
                key=lambda row: abs(np.mean(reference_fit.rows[row][: prior_draws[row].size] > prior_draws[row]) - 0.5),
            )
            conflicts.append(
                PriorConflict(parameter, row, prior_draws[row], reference_fit.rows[row], log_bayes_factor, remark)
            )
    return conflicts
