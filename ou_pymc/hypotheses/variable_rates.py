"""Brownian motion with clade rates and jumps."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from ou_pymc.errors import InputError
from ou_pymc.hypotheses.builtin import UnpaintedHypothesis
from ou_pymc.phylo import Dataset
from ou_pymc.processes.relaxed import JumpProcess

JUMP_FRACTION = 0.05  # of the branches, by default


def validate_rate_options(rates: Any, dispersion: Any) -> None:
    if not (isinstance(dispersion, Real) and 0 <= float(dispersion) < math.inf):
        raise InputError(f"dispersion is a number, 0 or more, not {dispersion!r}.")
    if not (isinstance(rates, Real) and 0 <= float(rates) < math.inf):
        raise InputError(f"rates is the expected number of shifts in the rate, 0 or more, not {rates!r}.")


@dataclass(frozen=True)
class VariableRates(UnpaintedHypothesis):
    """Brownian motion whose rate may shift, and which may jump, at the start of any branch. It has no optimum.

    `sigma2` is the rate at the root, and a jump is normal with standard deviation `jump_sd`. In `loglik` and
    `simulate`, `jumps` is given as the `shifts` of `Shifts` are, and there is then one rate. Without it, `simulate`
    draws the jumps and the rates.

    Parameters
    ----------
    rates, dispersion : as for `Shifts`.
    jumps : the number of jumps expected beforehand; by default one for every twenty branches.
    vary : "beta" lets the slopes on the predictors jump too, as under `Shifts`.
    priors, defaults, noise, predictors, independent : as for `OU`.
    """

    _: KW_ONLY
    rates: float = 2
    dispersion: float = 2
    jumps: float | None = None
    vary: tuple[str, ...] = ()

    process_type = JumpProcess

    def __post_init__(self) -> None:
        validate_rate_options(self.rates, self.dispersion)
        self._validate_vary("beta")
        if not (self.jumps is None or (isinstance(self.jumps, Real) and self.jumps > 0)):
            raise InputError(f"jumps is the expected number of jumps, above 0, not {self.jumps!r}.")
        super().__post_init__()

    @property
    def all_priors(self) -> Mapping[str, Any]:
        return self.priors if self.jumps is None else {**self.priors, "expected": self.jumps}

    def get_expected_count(self, data: Dataset) -> float:
        return self.jumps or JUMP_FRACTION * (data.tree.num_nodes - 1)
