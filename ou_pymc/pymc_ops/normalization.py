"""Whether a prior density integrates to 1, as a marginal likelihood requires."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.transforms import _default_transform
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.abstract import MeasurableOp, _logprob
from pytensor.graph.traversal import ancestors

from ou_pymc.errors import Unsupported
from ou_pymc.pymc_ops.arguments import build_interpreted_function

MASS_TOLERANCE = 0.01
NORMALIZED_MODULES = (
    "pytensor.tensor.random",
    "pymc.distributions.continuous",
    "pymc.distributions.discrete",
    "ou_pymc",
)
# Mixtures and time series are normalized if their components are.
NORMALIZED_FAMILIES = (pm.MvStudentT, pm.ZeroSumNormal, pm.Mixture, pm.RandomWalk, pm.AR)
IMPROPER_FAMILIES = (pm.Flat, pm.HalfFlat, pm.VonMises)  # The last is periodic on the real line.


def _is_normalized_op(op: Any) -> bool:
    if isinstance(op, TruncatedRV):
        return _is_normalized_op(op.base_rv_op)
    if isinstance(op, CustomSymbolicDistRV):  # PyMC derives its density unless the user gave a logp.
        return type(op) not in _logprob.registry and _are_normalized(op.inner_outputs, [])
    if any(isinstance(op, family.rv_type) for family in IMPROPER_FAMILIES):
        return False
    return type(op).__module__.startswith(NORMALIZED_MODULES) or any(
        isinstance(op, family.rv_type) for family in NORMALIZED_FAMILIES
    )


def _are_normalized(variables: list[Any], parents: list[Any]) -> bool:
    ops = [
        variable.owner.op for variable in ancestors(variables, parents) if variable.owner and variable not in parents
    ]
    return all(_is_normalized_op(op) for op in ops if isinstance(op, MeasurableOp))


def is_normalized(rv: Any, model: pm.Model | None = None) -> bool:
    """Whether the density of `rv` is known to integrate to 1, given its parents and under its transform in `model`."""
    if model is None:
        return _are_normalized([rv], [])
    parents = [other for other in model.basic_RVs if other is not rv]
    return not has_custom_transform(rv, model) and _are_normalized([rv], parents)


def has_custom_transform(rv: Any, model: pm.Model) -> bool:
    """A transform such as `ordered` restricts the support, and PyMC does not renormalize the density."""
    actual, default = (
        (type(transform), getattr(getattr(transform, "args_fn", None), "__code__", None))
        for transform in (model.rvs_to_transforms[rv], _default_transform(rv.owner.op, rv))
    )
    return model.rvs_to_transforms[rv] is not None and actual != default


def integrate_density(dist: Any) -> np.ndarray:
    """The integral of each component of a univariate density, by the trapezoidal rule on an adaptive grid."""
    points = pt.dcol("points")
    log_density = build_interpreted_function([points], pm.logp(dist, points, warn_rvs=False))
    positive = np.geomspace(1e-100, 1e100, 4001)
    grid = np.r_[-positive[::-1], positive]
    with np.errstate(all="ignore"):
        for _ in range(5):
            log_values = np.nan_to_num(log_density(grid[:, None]), nan=-np.inf, neginf=-np.inf)
            relative_densities = np.exp(log_values - log_values.max(0))
            areas = np.diff(grid)[:, None] * (relative_densities[1:] + relative_densities[:-1]) / 2
            cumulative = np.r_[0, (areas / areas.sum(0)).mean(1).cumsum()]
            grid = np.union1d(grid, np.interp(np.linspace(0, 1, 1000), cumulative, grid))
        return areas.sum(0) * np.exp(log_values.max(0))


def require_normalized(name: str, dist: Any) -> None:
    """Raise `Unsupported` unless `dist`, the prior on `name`, integrates to 1."""
    if is_normalized(dist):
        return
    if dist.owner.op.ndim_supp:
        raise Unsupported(f"There is no marginal likelihood, since the prior on {name} may not integrate to 1.")
    masses = integrate_density(dist)
    mass = masses[np.abs(masses - 1).argmax()]
    if not abs(mass - 1) < MASS_TOLERANCE:
        raise Unsupported(
            f"There is no marginal likelihood, since the prior on {name} integrates to {mass:.3g}, not 1. Give a "
            "proper, continuous density with its normalizing constant."
        )
