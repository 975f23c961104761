"""The relaxed OU hypothesis: the optimum may shift on any branch."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from numbers import Real
from typing import Any, Self

from ou_pymc.core.spec import LikelihoodKind
from ou_pymc.errors import InputError
from ou_pymc.hypotheses.base import require_dataset
from ou_pymc.hypotheses.builtin import UnpaintedHypothesis
from ou_pymc.hypotheses.variable_rates import validate_rate_options
from ou_pymc.model.model import Model
from ou_pymc.phylo import Dataset
from ou_pymc.phylo.predictors import Predictors
from ou_pymc.processes.relaxed import ShiftingProcess

DEFAULT_SHIFT_COUNT, SHIFT_KIND_COUNT = 5, 3  # shifts of each kind: in the intercept, in the slopes or in both


@cache
def _build_tutorial_priors() -> dict[str, Any]:
    import pymc as pm

    return {
        # The tutorial's alpha is exponential with rate T / (2 ln 2), so alpha T has rate 1 / (2 ln 2).
        "eta": pm.Exponential.dist(1 / (2 * math.log(2))),
        "log_sigma2": pm.Uniform.dist(math.log(1e-3), 0),
        "theta": pm.Uniform.dist(-10, 10),
        "shift_sd": 0.587,
    }


@dataclass(frozen=True)
class Shifts(UnpaintedHypothesis):
    """OU whose optimum may shift at the start of any branch, for when there is no painting to test.

    A shift is normal with standard deviation `shift_sd` and is inherited. `theta` is the optimum at the root.
    In `loglik` and `simulate`, `shifts` is `{clade: size}`, or a list of clades whose sizes are unknown; a
    clade is a species or a tuple of species that spans it. Without it, `simulate` draws the shifts. Both have
    one rate throughout.

    Parameters
    ----------
    expected : the number of shifts expected beforehand, or a PyMC distribution for it. By default it is 5, and with
        `vary` 5 of each of the three kinds, so that a shift in the intercept is no harder to find than without.
    rates : the number of shifts in the rate expected beforehand; 0 turns them off. `sigma2` is the rate at the root.
    dispersion : how unsure that number is, as its squared coefficient of variation beyond a binomial's. At 0, rates
        that vary on many branches can pass for shifts in the optimum.
    root : as for `OU`. By default it is stationary, but a posterior for a tree with fossils has a free root: they can
        show a trend, which shifts at the root would otherwise have to mimic.
    vary : "beta" lets the slopes on the predictors shift too. A shift is then as likely to be in the intercept, in
        the slopes or in both, and in `shifts` its size is `(intercept, slope, ...)`.
    convergent : whether a shift may reach an optimum that another lineage has. See `fit.convergent`.
    priors, defaults, noise, predictors, independent : as for `OU`. Several traits share their shifts and their pull.
    """

    expected: Any = None
    _: KW_ONLY
    rates: float = 2
    dispersion: float = 2
    root: Any = None
    vary: tuple[str, ...] = ()
    convergent: bool = False

    process_type = ShiftingProcess

    def __post_init__(self) -> None:
        if "expected" in (priors := dict(self.priors or {})):
            self._set_fields(expected=priors.pop("expected"), priors=priors)
        if self.expected is None:
            self._set_fields(expected=DEFAULT_SHIFT_COUNT * (SHIFT_KIND_COUNT if self.vary else 1))
        if isinstance(self.expected, Real) and not float(self.expected) > 0:
            raise InputError(f"Expect more than {self.expected} shifts. For none at all, use OU().")
        validate_rate_options(self.rates, self.dispersion)
        self._validate_vary("beta")
        super().__post_init__()

    def bind(self, data: Dataset, guided: bool = True) -> Model:
        if self.root is None:
            require_dataset(data)
            return replace(self, root="free" if data.has_fossils else "stationary").bind(data, guided)
        return super().bind(data, guided)

    def bind_params(self, data: Dataset, params: Mapping[str, Any], guided: bool = False) -> Model:
        if self.root is None:
            return replace(self, root="stationary").bind_params(data, params, guided)
        return super().bind_params(data, params, guided)

    @classmethod
    def revbayes(cls, expected: Any = 5) -> Self:
        """With the priors and root of the RevBayes tutorial, which assume a log10 trait and millions of years."""
        return cls(expected, rates=0, noise=False, root="optimum", priors=_build_tutorial_priors())

    @property
    def all_priors(self) -> Mapping[str, Any]:
        return {**self.priors, "expected": self.expected}

    @property
    def label(self) -> str:
        return super().label.replace("Shifts", "Shifts+convergence") if self.convergent else super().label

    def select_likelihood(self, data: Dataset, terms: Predictors) -> LikelihoodKind:
        return LikelihoodKind.MULTIVARIATE if self.convergent else super().select_likelihood(data, terms)

    def get_expected_count(self, data: Dataset) -> Any:
        return self.expected
