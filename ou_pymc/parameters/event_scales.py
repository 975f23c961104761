"""The scale of shifts and jumps in a multivariate model, relative to the covariance that a lineage accrues."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ou_pymc.core.spec import BranchEvents
from ou_pymc.kernels.traits.multivariate_data import SHIFT_SCALES
from ou_pymc.parameters.declaration import (
    ComponentContext,
    DataScales,
    DefaultPriorSpec,
    Parameterization,
    ParameterSpec,
)
from ou_pymc.parameters.matrices import MatrixTapeBuilder
from ou_pymc.parameters.slopes import compute_adapted_fraction

if TYPE_CHECKING:
    from ou_pymc.parameters.multivariate import MultivariateParameters

UNIVARIATE_EVENT_SCALES = frozenset({"theta_sd", "shift_sd", "jump_sd"})  # which these parameters replace


def _declare_scale(name: str, get_median: Callable[[DataScales], float], log_sd: float) -> ParameterSpec:
    """A standard deviation in units of the one that accrues over one tree height."""

    def build_default(scales: DataScales) -> DefaultPriorSpec:
        return DefaultPriorSpec.log_normal(name, Parameterization(), 1, get_median(scales), log_sd)

    return ParameterSpec(name, name, build_default, {name: Parameterization()}, optional=True)


SEPARATION = _declare_scale("separation", lambda scales: scales.defaults.reach, 0.6)
JUMP_SIZE = _declare_scale("jump_size", lambda scales: 0.7, 0.7)


def get_event_scale(events: BranchEvents) -> ParameterSpec:
    return JUMP_SIZE if events.is_jump else SEPARATION


def write_event_variances(
    parameters: "MultivariateParameters", values: Mapping[str, Sequence[Any]], builder: MatrixTapeBuilder
) -> None:
    """Write the multiples of sigma2 and of the noise whose sum is the covariance of a jump or an optimum."""
    first_index = int(parameters.offsets[SHIFT_SCALES])
    if JUMP_SIZE.name in values:
        builder.values.append((first_index, values[JUMP_SIZE.name][0] ** 2 * parameters.spec.histories.height))
        return
    context = parameters.marginals.select_trait(ComponentContext(parameters.first.scales, values, 0, 0), 0)
    variance = (values[SEPARATION.name][0] / compute_adapted_fraction(context)) ** 2
    builder.values += enumerate(
        [variance * parameters.spec.process.compute_accrued_variance(context), variance], first_index
    )
