"""Pagel's lambda."""

from dataclasses import dataclass

from ou_pymc.hypotheses.builtin import UnpaintedHypothesis
from ou_pymc.processes.pagel import LambdaProcess


@dataclass(frozen=True)
class Lambda(UnpaintedHypothesis):
    """Pagel's lambda: Brownian motion with the covariances between species multiplied by `lam`, from 0 to 1.

    Parameters
    ----------
    priors, defaults, noise, predictors : as for `OU`.
    """

    process_type = LambdaProcess
