"""Brownian motion in the logarithm of a positive trait, as a model of the trait itself."""

from dataclasses import dataclass

from ou_pymc.hypotheses.builtin import UnpaintedHypothesis
from ou_pymc.processes.brownian import LogScaleProcess


@dataclass(frozen=True)
class LogScale(UnpaintedHypothesis):
    """A rival that `compare` adds."""

    process_type = LogScaleProcess

    @property
    def label(self) -> str:
        return "BM on logs"
