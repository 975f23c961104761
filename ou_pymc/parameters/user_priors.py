"""Validation and compilation of the PyMC distributions that a user gives as priors."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import Interval, _default_transform
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.replace import graph_replace

from ou_pymc.compilation.linking import link_by_address
from ou_pymc.errors import InputError
from ou_pymc.parameters.declaration import FreeVariable
from ou_pymc.pymc_ops.arguments import build_interpreted_function, compile_numba, evaluate_constant
from ou_pymc.storage.distributions import format_distribution


@cache
def validate_distribution(variable: FreeVariable) -> tuple[Any, bool]:
    """The validated distribution at the size of `variable`, and whether it was truncated to its support."""
    name, dist, (low, high), component_count = variable.name, variable.user_prior, variable.support, variable.size
    if dist.owner is None or not isinstance(dist.owner.op, MeasurableOp) or not dist.dtype.startswith("float"):
        raise InputError(f"The prior on {name} is not a continuous distribution. Give one as pm.X.dist(...).")
    if isinstance(dist.owner.op, pm.Flat.rv_type | pm.HalfFlat.rv_type):
        raise InputError(f"The prior on {name} is improper, so no marginal likelihood exists. Use a wide one.")
    if (shape := tuple(evaluate_constant(dist.shape))) not in ((), (1,), (component_count,)):
        raise InputError(f"The prior on {name} has shape {shape}, but {name} has {component_count} value(s).")
    if dist.owner.op.ndim_supp:
        return dist, False

    def find_truncation_bound(bound: float, side: float) -> float | None:
        outside_value = bound + side * 1e-9
        return (
            bound
            if math.isfinite(bound) and np.isfinite(evaluate_constant(pm.logp(dist, outside_value))).any()
            else None
        )

    lower, upper = find_truncation_bound(low, -1), find_truncation_bound(high, 1)
    size = (component_count,) if variable.dim else ()
    if lower is None and upper is None:
        return change_dist_size(dist, size), False
    try:
        return pm.Truncated.dist(dist, lower, upper, size=size), True
    except NotImplementedError:
        raise InputError(f"The prior on {name} must lie between {low} and {high}. Choose one that does.") from None


def register_variable(model: pm.Model, variable: FreeVariable) -> Any:
    dist = validate_distribution(variable)[0]
    rv = change_dist_size(dist, (), expand=True)  # One distribution may serve multiple variables and models.
    bounds = [bound if math.isfinite(bound) else None for bound in variable.support]
    transform = _default_transform(rv.owner.op, rv)
    if transform is None and bounds != [None, None]:  # PyMC leaves some, such as LogitNormal, unbounded.
        transform = Interval(*bounds)
    dims = variable.dim if variable.dim in model.coords else None
    return model.register_rv(rv, variable.name, dims=dims, default_transform=transform)


def describe_user_prior(variable: FreeVariable) -> str:
    truncation = (
        f", cut to the range {variable.support[0]:g} to {variable.support[1]:g}"
        if validate_distribution(variable)[1]
        else ""
    )
    return format_distribution(variable.user_prior) + truncation


def unconstrain_user_values(variable: FreeVariable, values: np.ndarray) -> np.ndarray:
    """Transform `values` of `variable` to the samplers' coordinates."""
    return _build_forward_transform(variable)(values)


@cache
def _build_forward_transform(variable: FreeVariable) -> Callable[[np.ndarray], np.ndarray]:
    model, values = pm.Model(model=None), pt.dmatrix()
    rv = register_variable(model, variable)
    if (transform := model.rvs_to_transforms[rv]) is None:
        return np.asarray
    return build_interpreted_function([values], transform.forward(values, *rv.owner.inputs))


def compile_user_priors(variables: tuple[FreeVariable, ...], is_user_prior: np.ndarray) -> tuple[int, np.ndarray]:
    """The function address for `Prior`, and initial values for the coordinates where `is_user_prior` is true."""
    function, start = _compile_log_prior(variables, tuple(is_user_prior.tolist()))
    return function.address, start


@cache
def _compile_log_prior(variables: tuple[FreeVariable, ...], is_user_prior: tuple[bool, ...]) -> tuple[Any, np.ndarray]:
    model = pm.Model(model=None)
    rvs = [register_variable(model, variable) for variable in variables]
    u, replacements, values = pt.dvector("u"), {}, []
    starts: list[np.ndarray] = []
    for variable, rv in zip(variables, rvs, strict=True):
        offset = sum(start.size for start in starts)
        coordinates = u[offset : offset + variable.size] if rv.ndim else u[offset]
        replacements[model.rvs_to_values[rv]] = coordinates
        transform, center = model.rvs_to_transforms[rv], support_point(rv)
        values.append(pt.atleast_1d(transform.backward(coordinates, *rv.owner.inputs) if transform else coordinates))
        starts.append(evaluate_constant(transform.forward(center, *rv.owner.inputs) if transform else center).ravel())
        if transform and rv.owner.op.ndim_supp:
            raise InputError(f"The prior on {variable.name} ties its values together. Use pm.MvNormal for that.")
    density, value = graph_replace(model.logp(), replacements), pt.concatenate(values)
    gradients: list[Any] = [pt.grad(density, u), pt.grad(value.sum(), u)]
    stacked_outputs = pt.stack([*gradients, value])
    compiled_density = link_by_address(compile_numba([u], [density, stacked_outputs]).vm.jit_fn, vectors=1)
    coordinate_count, indices = len(is_user_prior), np.flatnonzero(is_user_prior)

    def log_prior(position: Any, out: Any) -> float:
        user_coordinates = np.empty(indices.size)
        for j in range(indices.size):
            user_coordinates[j] = position[indices[j]]
        total, rows = compiled_density(user_coordinates)
        for row in range(3):
            for j in range(indices.size):
                out[row * coordinate_count + indices[j]] = rows[row, j]
        return total.item()

    doubles = numba.types.CPointer(numba.double)
    return numba.cfunc(numba.double(doubles, doubles))(log_prior), np.concatenate(starts)


def draw_from_prior(variable: FreeVariable, draw_count: int) -> np.ndarray:
    return pm.draw(
        change_dist_size(validate_distribution(variable)[0], draw_count, expand=True),
        random_seed=0,
        mode="FAST_COMPILE",
    )
