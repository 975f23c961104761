"""The step methods that `pm.sample` assigns to shift variables."""

from typing import Any, ClassVar

import numpy as np

from ou_pymc.errors import InputError
from ou_pymc.kernels.prior import Prior
from ou_pymc.kernels.relaxed.branches import RatePrior, ReferenceDistribution
from ou_pymc.kernels.relaxed.messages import THETA
from ou_pymc.kernels.relaxed.methods import draw_shift_sizes
from ou_pymc.kernels.relaxed.run import run_shift_chain
from ou_pymc.kernels.scalar.process import EXPECTED_SHIFTS, THETA_SD
from ou_pymc.kernels.scalar.simulate import ProcessDraws
from ou_pymc.pymc_ops.relaxed.variables import RateClassesRV, ShiftIndicatorsRV, ShiftKindsRV, ShiftSizesRV
from ou_pymc.pymc_ops.steps import LOG_DENSITY_STAT, TraitStep


class ShiftStep(TraitStep):
    """Gibbs sweeps in linear time over a `ShiftIndicators` and any `RateClasses`, with moves to neighbours."""

    name = "shift_gibbs"
    variable_types, relaxed = (ShiftIndicatorsRV, ShiftKindsRV, RateClassesRV), True
    stats_dtypes_shapes: ClassVar[dict] = {LOG_DENSITY_STAT: (np.float64, [])}  # type: ignore[misc]
    SWEEPS = 5  # PyMC's overhead per draw equals the cost of several sweeps of a small tree.

    def get_extra_inputs(self, trait: Any, *variables: Any) -> list[Any]:
        shifts, *rates = variables
        if trait.owner.inputs[-1] is not shifts:
            raise InputError(f"{shifts.name} must go unchanged into shifts=. For other uses, make it a pm.Bernoulli.")
        rate_parameters = [parameter.ravel()[0] for classes in rates for parameter in classes.owner.inputs[-2:]]
        return [shifts.owner.inputs[-1].sum(), *rate_parameters]

    def step(self, point: Any) -> tuple[Any, list]:
        (likelihood_data, p, expected_shifts, *rate_parameters), branches = (
            self.evaluate_inputs(point),
            self.layout.branches,
        )
        p[EXPECTED_SHIFTS], node_count = expected_shifts, branches.is_original.size
        indicators = np.zeros(node_count, np.int8), np.zeros(node_count if rate_parameters else 0, np.int8)
        for indicator, name in zip(indicators, self.names, strict=False):
            indicator[branches.nodes] = point[name]
        probability, dispersion = rate_parameters or (0, 0)
        empty, rates = np.empty(0), RatePrior(float(probability), float(dispersion), branches.nodes.size, np.empty(0))
        run_shift_chain(
            likelihood_data, Prior.from_constants(p), rates, branches,
            ReferenceDistribution.for_posterior(node_count, 0), empty, indicators, np.empty((0, 0)), self.SWEEPS,
            self.rng, np.empty((1, 0)), np.empty(1), np.zeros((2, node_count)),
        )  # fmt: skip
        return self.build_step_result(point, *(indicator[branches.nodes] for indicator in indicators if indicator.size))


class SizeStep(TraitStep):
    """Draws `ShiftSizes` from their exact conditional. It runs after the steps of all that the trait depends on."""

    name = "shift_sizes"
    variable_types, relaxed = (ShiftSizesRV,), True
    stats_dtypes_shapes: ClassVar[dict] = {}  # type: ignore[misc]

    def get_extra_inputs(self, trait: Any, *variables: Any) -> list[Any]:
        *_, classes, _, shifts = trait.owner.inputs
        return [classes, shifts]

    def step(self, point: Any) -> tuple[Any, list]:
        (likelihood_data, p, classes, shifts), branches = self.evaluate_inputs(point), self.layout.branches.nodes
        rates = np.column_stack([branches, classes])[classes > 0]
        shifted = shifts > 0
        indicators = {
            "nodes": branches[shifted][None],
            "kinds": shifts[shifted][None].astype(int),
            "rates": rates[None],
        }
        root, sizes, slope_shifts = draw_shift_sizes(
            likelihood_data,
            ProcessDraws.from_parameters(p[None], np.zeros(1, int))._replace(**indicators),
            True,
            self.rng,
        )
        standardized = np.zeros((1 + branches.size, 1 + slope_shifts.shape[2]))
        standardized[0, 0] = (root[0] - p[THETA]) / p[THETA_SD] if p[THETA_SD] else 0.0
        standardized[1:][shifted] = self.layout.standardize_sizes(
            p, branches[shifted], np.column_stack([sizes[0], slope_shifts[0]])
        )
        return self.build_step_result(point, standardized.ravel())
