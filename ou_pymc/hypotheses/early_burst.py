"""Early burst."""

from dataclasses import dataclass

from ou_pymc.hypotheses.builtin import UnpaintedHypothesis
from ou_pymc.processes.early_burst import EarlyBurstProcess


@dataclass(frozen=True)
class EB(UnpaintedHypothesis):
    """Early burst: Brownian motion at the rate `sigma2 * exp(rate * t)`, with t from the root and `rate` below 0.

    Parameters
    ----------
    priors, defaults, noise, predictors : as for `OU`.
    """

    process_type = EarlyBurstProcess
