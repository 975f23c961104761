"""Aligning arrays that are labelled by pandas, by xarray or by a PyMC model's `dims`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile.ops import ViewOp
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from ou_pymc.errors import InputError
from ou_pymc.phylo.names import find_name_indices, match_names, to_name

type Labels = tuple[Any, ...]


class Axis(NamedTuple):
    """The order that an axis must have. `kind` names its entries in error messages."""

    names: Sequence[str]
    kind: str
    strict: bool = True  # Whether unknown labels are an error. If not, they leave the axis in its order.


def _get_coords(dims: Any, axis: int) -> Labels | None:
    model, dims = pm.Model.get_context(error_if_none=False), (dims,) if isinstance(dims, str) else tuple(dims or ())
    return model.coords.get(dims[axis]) if model is not None and -axis <= len(dims) else None


def _get_source_axes(tensor: Any, axis: int) -> tuple[list[tuple[Any, int]], bool]:
    """The input axes that `axis` is computed from, and whether it is known to keep their order. Axes are negative."""
    op, inputs = (tensor.owner.op, tensor.owner.inputs) if tensor.owner else (None, [])
    if isinstance(op, Elemwise):
        return [(source, axis) for source in inputs], True
    if isinstance(op, ViewOp | SpecifyShape):
        return [(inputs[0], axis)], True
    if isinstance(op, DimShuffle):
        return [(inputs[0], int(op.new_order[axis]) - inputs[0].ndim)], True
    if isinstance(op, CAReduce):
        remaining = [index for index in range(inputs[0].ndim) if index not in (op.axis or ())]
        return [(inputs[0], remaining[axis] - inputs[0].ndim)], True
    if isinstance(getattr(op, "core_op", op), Dot) and axis >= -2:
        return [(inputs[axis], axis)], True
    if isinstance(op, Subtensor | AdvancedSubtensor):
        if axis == -tensor.ndim and op.idx_list[0] == slice(None):
            return [(inputs[0], -inputs[0].ndim)], True
        if axis == -tensor.ndim and len(op.idx_list) == 1 and isinstance(op, AdvancedSubtensor):
            return [(inputs[1], -inputs[1].ndim)], True
        if inputs[0].ndim == 1:
            return [], False
    return [(source, -index - 1) for source in inputs for index in range(getattr(source, "ndim", 0))], False


def get_labels(value: Any, axis: int) -> set[Labels | None]:
    """The labels of a negative `axis`. An expression has those of each operand, and None for an unlabelled one."""
    if isinstance(value, pd.Series | pd.DataFrame):
        return {tuple(value.axes[axis])}
    if isinstance(value, xr.DataArray):
        return {tuple(value.indexes[value.dims[axis]]) if value.dims[axis] in value.indexes else None}
    model = pm.Model.get_context(error_if_none=False)
    if model is None or not isinstance(value, pt.TensorVariable):
        return {None}
    labels, pending, visited = set[Labels | None](), [(value, axis)], set()
    while pending:
        tensor, axis = item = pending.pop()
        if item in visited:
            continue
        visited.add(item)
        is_named = model.named_vars.get(tensor.name) is tensor
        dims = model.named_vars_to_dims.get(tensor.name) if is_named else getattr(tensor.type, "dims", None)
        if tensor.type.shape[axis] == 1:
            continue
        if coords := _get_coords(dims, axis):
            labels.add(coords)
            continue
        sources, keeps_order = _get_source_axes(tensor, axis)
        pending += sources
        labels |= set() if keeps_order else {None}
    return labels


def _refers_to(labels: Labels | None, axis: Axis) -> bool:
    """Whether these labels name entries of `axis`. The default labels 0, 1, 2, ... do only if all of them match."""
    if not labels:
        return False
    matched = match_names(list(map(to_name, labels)), axis.names) >= 0
    if not axis.strict:
        return bool(matched.all()) and len(set(labels)) == len(labels) == len(axis.names)
    return bool(matched.all() if labels == tuple(range(len(labels))) else matched.any())


def find_indices(value: Any, position: int, axis: Axis) -> np.ndarray | None:
    """For each of `axis.names`, its index along the negative axis `position`, or -1. None if that is unlabelled."""
    candidates = get_labels(value, position)
    requires_match = axis.strict and not isinstance(value, pt.TensorVariable)
    matching_labels = [
        labels
        for labels in candidates
        if labels and (_refers_to(labels, axis) or (requires_match and isinstance(labels[0], str)))
    ]
    if not matching_labels:
        return None
    orders = {tuple(find_name_indices(labels, axis.names, axis.kind).tolist()) for labels in matching_labels}
    is_partly_unlabelled = len(matching_labels) < len(candidates)
    if is_partly_unlabelled and orders == {tuple(range(len(axis.names)))}:
        return None
    if is_partly_unlabelled or len(orders) > 1:
        raise InputError(
            f"An expression combines values labelled by {axis.kind} with unlabelled values or ones in another order. "
            "Give the result its labels with pm.Deterministic(name, expression, dims=...)."
        )
    (order,) = orders
    if len(set(order)) < len(order):
        raise InputError(f"The labels name one {axis.kind} more than once. Give one value for each.")
    indices = np.full(len(axis.names), -1)
    indices[list(order)] = np.arange(len(order))
    return indices


def transpose_to(value: Any, position: int, axis: Axis) -> Any:
    """A DataArray with the dimension that `axis` refers to at `position`. Other values are returned unchanged."""
    if isinstance(value, xr.DataArray) and value.ndim >= -position:
        for dim in value.dims:
            if _refers_to(tuple(value.indexes.get(dim, ())), axis):
                dims = [other for other in value.dims if other != dim]
                dims.insert(value.ndim + position, dim)
                return value.transpose(*dims)
    return value


def align_axes(value: Any, *axes: Axis, fill: float = np.nan) -> tuple[Any, np.ndarray]:
    """`value` with each labelled trailing axis in the order of `axes`, and `fill` for the names that it lacks.

    Also returns which names of the first of `axes` it has.
    """
    present = np.ones(len(axes[0].names), bool)
    if not isinstance(value, pd.Series | pd.DataFrame | xr.DataArray | pt.TensorVariable):
        return value, present
    value = transpose_to(value, -len(axes), axes[0])
    array_module: Any = pt if isinstance(value, pt.TensorVariable) else np
    aligned = value if array_module is pt else np.asarray(value, float)
    for position in range(-min(len(axes), value.ndim), 0):
        indices = find_indices(value, position, axes[position])
        if indices is None or np.array_equal(indices, np.arange(indices.size)):
            continue
        aligned = array_module.take(aligned, indices, axis=aligned.ndim + position)
        if (indices < 0).any():
            aligned = array_module.where((indices >= 0).reshape(-1, *[1] * (-position - 1)), aligned, fill)
            present = indices >= 0 if position == -len(axes) else present
    return aligned, present


def require_dims_order(dims: Any, position: int, species: Sequence[str]) -> None:
    """Raise if the coords of `dims` would mislabel a variable that has `species` along axis `position`."""
    labels = _get_coords(dims, position)
    if not (labels and len(labels) == len(species) and _refers_to(labels, Axis(species, "species"))):
        return
    if not np.array_equal(match_names(list(map(to_name, labels)), species), np.arange(len(species))):
        raise InputError(
            "The variable has its species in the order of tree.tips, but the coords of its dims are in another. "
            "Give it a dimension whose coords are tree.tips, less any species without an observed value."
        )
