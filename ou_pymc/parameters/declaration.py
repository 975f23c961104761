"""How a process declares a parameter: its support, parameterizations, default prior and ML search space."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ou_pymc.core.defaults import DefaultPriors
from ou_pymc.display import format_number
from ou_pymc.kernels.prior import LOG_NORMAL, NORMAL
from ou_pymc.parameters.arithmetic import equals_constant, exp
from ou_pymc.phylo.predictors import Predictors

type Range = tuple[float, float]

LN2 = math.log(2)
POSITIVE, REAL_LINE = (0.0, math.inf), (-math.inf, math.inf)
POINT_MASS = -1  # the `family` of a point-mass default prior
EXPONENTIAL = 0  # the `power` of a parameterization by the parameter's logarithm


class DataScales(NamedTuple):
    """The scales of the data and tree, to which the default priors are relative."""

    hypothesis: Any
    tree_height: float
    trait_mean: float
    residual_sd: float  # of the trait, after regression on its predictors
    total_sd: float  # of the trait, before that regression
    terms: Predictors
    predictor_values: np.ndarray  # (predictor_count, species_count)
    regime_count: int
    root_regime: int
    slope_root: np.ndarray  # lower triangular; the entries of `slope_root @ beta` have independent default priors

    @property
    def defaults(self) -> DefaultPriors:
        return self.hypothesis.defaults

    @property
    def mean_prior_sd(self) -> float:
        return self.defaults.reach * self.residual_sd

    def get_slope_unit(self, predictor: int) -> float:
        """The unit of one entry of `slope_root @ beta`. A predictor that encodes a regime has the optima's scale."""
        return self.total_sd if predictor < len(self.predictor_values) - self.terms.added else self.residual_sd


class ComponentContext(NamedTuple):
    """Identifies one component of a parameter. `resolved` holds the components of each preceding parameter."""

    scales: DataScales
    resolved: Mapping[str, Sequence[Any]]
    component: int
    regime: int

    @property
    def in_root_regime(self) -> ComponentContext:
        return self._replace(regime=self.scales.root_regime)

    def get_value(self, name: str) -> Any:
        """The value of the preceding parameter `name`, in this component's regime if it varies by regime."""
        values = self.resolved[name]
        return values[self.regime if len(values) > 1 else 0]


@dataclass(frozen=True)
class Parameterization:
    """A quantity x that can take the prior: the parameter is `offset + scale * x ** power`.

    `affine` returns the offset and scale. It may use preceding parameters, but only with the operations of
    `arithmetic`.
    """

    support: Range = POSITIVE
    power: float = 1
    affine: Callable[[ComponentContext], tuple[Any, Any]] = lambda context: (0, 1)

    def compute_parameter(self, x: Any, context: ComponentContext) -> Any:
        offset, scale = self.affine(context)
        x = x if self.power == 1 else exp(x) if self.power == EXPONENTIAL else x**self.power
        x = x if equals_constant(scale, 1) else scale * x
        return x if equals_constant(offset, 0) else offset + x

    def compute_quantity(self, parameter: np.ndarray, context: ComponentContext) -> np.ndarray:
        offset, scale = self.affine(context)
        x = (parameter - offset) / scale
        return np.log(x) if self.power == EXPONENTIAL else x ** (1 / self.power)

    def with_unit(self, unit: float) -> Parameterization:
        """The parameterization by `x / unit`."""

        def compute_affine(context: ComponentContext) -> tuple[Any, Any]:
            offset, scale = self.affine(context)
            return offset, scale * unit**self.power

        return Parameterization(self.support, self.power, compute_affine)


def build_scaled_form(compute_scale: Callable[[ComponentContext], Any], power: float = 1) -> Parameterization:
    """The parameterization `compute_scale(context) * x ** power`, for positive x."""
    return Parameterization(POSITIVE, power, lambda context: (0, compute_scale(context)))


class DefaultPriorSpec(NamedTuple):
    """A default prior: the PyMC `variable` is normal on the scale of `family`.

    `label` and `description` form its row in the table of priors.
    """

    label: str
    description: str
    form: Parameterization
    variable: str = ""
    family: int = POINT_MASS
    mean: float = 0.0
    sd: float | tuple[float, ...] = 0.0  # common to all components, or one per component

    @classmethod
    def log_normal(cls, label: str, form: Parameterization, unit: float, median: float, sd: float) -> DefaultPriorSpec:
        """A log-normal prior whose `median` is in multiples of `unit`, and whose `sd` is on the log scale."""
        low, scaled_median, high = (format_number(unit * median * math.exp(z * sd)) for z in (-1.96, 0, 1.96))
        description = f"log-normal, median {scaled_median}, 95% in {low} to {high}"
        return cls(label, description, form.with_unit(unit), f"relative_{label}", LOG_NORMAL, math.log(median), sd)

    @classmethod
    def normal(cls, label: str, description: str, form: Parameterization, sd: float) -> DefaultPriorSpec:
        return cls(label, description, form, f"relative_{label}", NORMAL, 0.0, sd)


class FreeVariable(NamedTuple):
    """A free variable of the model: normal on the scale of `family`, or distributed as `user_prior`."""

    name: str
    size: int
    dim: str | None
    family: int
    mean: float = 0.0
    sd: Any = 1.0  # common to all components, or one per component
    user_prior: Any = None
    support: Range = REAL_LINE
    default_name: str = ""  # of a default prior, without the suffix of a component or trait


def compute_half_life_coordinates(*rates: float) -> list[float]:
    """The coordinates of a default prior on the half-life, for decay `rates` per tree height."""
    return np.log(LN2 / np.array(rates)).tolist()


class SearchSpace(NamedTuple):
    """The bounds and starting points for maximizing over a parameter that least squares cannot solve for."""

    bounds: Sequence[float]  # of the default prior's coordinate
    starts: Sequence[float]  # in that coordinate; the first is the primary start
    limits: Callable[[DataScales], Range]  # of the parameter itself, at which a boundary maximum is reported
    limit_descriptions: Mapping[str, str] = {}  # the limiting models, keyed by "lower" and "upper"
    regime_starts: Sequence[float] = ()  # additional starts, tried for one regime at a time


@dataclass(frozen=True)
class ParameterSpec:
    """Declares a parameter. The kernels receive `unit` times its value, at the indices of its `role` in `p`.

    If `search` is None, it is a parameter of the tips' mean. It has one component for each cell of the dimensions
    `dims`.
    """

    name: str
    role: str
    default: Callable[[DataScales], DefaultPriorSpec]
    forms: Mapping[str, Parameterization] = field(default_factory=dict)  # by prior name, `name` first
    search: SearchSpace | None = None
    dims: tuple[str, ...] = ()
    unit: float = 1.0
    has_closed_support: bool = False  # whether it may be fixed at a bound of its support
    optional: bool = False  # whether `params` of `loglik` may omit it
    is_predictor_parameter: bool = False  # whether it belongs to the predictors' model instead of the trait's
    is_intercept: bool = False  # whether it is an intercept in the trait's units

    @property
    def support(self) -> Range:
        return self.forms[self.name].support
