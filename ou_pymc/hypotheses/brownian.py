"""Brownian motion."""

from dataclasses import KW_ONLY, dataclass

from ou_pymc.hypotheses.builtin import PaintedHypothesis
from ou_pymc.processes.brownian import BrownianProcess


@dataclass(frozen=True)
class BM(PaintedHypothesis):
    """Brownian motion: the trait diffuses from a root state `x0` at the rate `sigma2`, with no mean reversion.

    Parameters
    ----------
    regimes, merge, sampled : as for `OU`. Each regime then has its own rate.
    trend : whether the mean moves steadily, by `trend` in each unit of time. Only fossils can show that.
    priors, defaults, noise, predictors, independent : as for `OU`.
    """

    _: KW_ONLY
    sampled: bool = True
    trend: bool = False

    process_type = BrownianProcess

    @property
    def label(self) -> str:
        return super().label.replace("BM", "BM+trend", 1) if self.trend else super().label
