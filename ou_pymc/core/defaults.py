"""The hyperparameters of the default priors."""

import math
from dataclasses import dataclass, fields

from ou_pymc.errors import InputError

# Alternative priors for sensitivity analysis, as factors on the fields of `DefaultPriors`.
STANDARD_PRIOR_VARIANTS: dict[str, dict[str, float]] = {
    "half-life / 5": {"half_life": 1 / 5},
    "half-life * 5": {"half_life": 5},
    "reach / 2": {"reach": 1 / 2},
    "reach * 3": {"reach": 3},
}


@dataclass(frozen=True)
class DefaultPriors:
    """The hyperparameters of the default priors, in units of tree height and of the trait's standard deviation.

    Parameters
    ----------
    half_life, tip_sd, noise_sd : the medians of the half-life, of the standard deviation that accrues over the
        tree's height, and of that of the tips' noise.
    half_life_spread, tip_sd_spread, noise_sd_spread : the standard deviations of their logarithms.
    reach : the standard deviation, about the trait's mean, of the root value and of where each regime would take
        a lineage in one tree height.
    centre, spread : replacements for the trait's sample mean and standard deviation, in its units. With both, the
        priors do not depend on the trait.
    """

    half_life: float = 0.5
    half_life_spread: float = 2.0
    tip_sd: float = 1.0
    tip_sd_spread: float = 1.5
    reach: float = 2.0
    noise_sd: float = 0.2
    noise_sd_spread: float = 1.5
    centre: float | None = None
    spread: float | None = None

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if value is not None and not (math.isfinite(value) and (value > 0 or item.name == "centre")):
                raise InputError(f"DefaultPriors needs a positive, finite {item.name}, not {value}.")
