"""Shifts or jumps of multiple traits, and shared optima, as PyMC variables. Importing this registers their step."""

import pymc as pm

from ou_pymc.pymc_ops.optima.steps import OptimaStep
from ou_pymc.pymc_ops.optima.variables import (
    SharedIndicators,
    SharedLayout,
    SharedRateClasses,
    ShiftedTraitValues,
    add_optimum_variables,
)

__all__ = ["SharedIndicators", "SharedLayout", "SharedRateClasses", "ShiftedTraitValues", "add_optimum_variables"]

# Prepended, because `ShiftStep` also reports IDEAL competence for the indicators and the earlier class wins a tie.
pm.step_methods.STEP_METHODS.insert(0, OptimaStep)
