"""Shifts as PyMC variables. Importing this package registers the step methods that `pm.sample` assigns to them."""

import pymc as pm

from ou_pymc.pymc_ops.relaxed.steps import ShiftStep, SizeStep
from ou_pymc.pymc_ops.relaxed.variables import (
    RateClasses,
    RelaxedOrnsteinUhlenbeck,
    RelaxedTipValues,
    ShiftIndicators,
    ShiftKinds,
    ShiftSizes,
)

__all__ = ["RateClasses", "RelaxedOrnsteinUhlenbeck", "RelaxedTipValues", "ShiftIndicators", "ShiftKinds", "ShiftSizes"]

# Prepended, because PyMC's built-in steps also report IDEAL competence and the earlier class wins a tie.
pm.step_methods.STEP_METHODS[:0] = [ShiftStep, SizeStep]
