"""Conversion of labelled or positional distribution arguments to the kernels' arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.utils import MissingInputError

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.kernels.scalar.process import FREE, SCALAR_ROLES
from ou_pymc.layout import get_root_code
from ou_pymc.phylo import Painting, Tree
from ou_pymc.phylo.names import find_name_indices
from ou_pymc.pymc_ops.labels import Axis, align_axes, find_indices, transpose_to
from ou_pymc.pymc_ops.ops import as_float
from ou_pymc.separation import require_distinct_tips


def disable_c_compiler() -> Any:
    """Disable the C compiler, which PyTensor otherwise uses for inner graphs (a mixture's) even in FAST_COMPILE."""
    return pytensor.config.change_flags(cxx="")


def build_interpreted_function(inputs: list[Any], outputs: Any) -> Callable:
    """Build a FAST_COMPILE function, for graphs that are evaluated too rarely to justify compilation."""
    with disable_c_compiler():
        return pm.compile(inputs, outputs, mode="FAST_COMPILE", on_unused_input="ignore")


def compile_numba(inputs: list[Any], outputs: list[Any]) -> Any:
    """Compile without fastmath, under which fresh and cached code round differently and break seeded draws."""
    with pytensor.config.change_flags(numba__fastmath=False):
        return pm.compile(inputs, outputs, mode="NUMBA", on_unused_input="ignore")


def evaluate_constant(expression: Any) -> np.ndarray:
    """Evaluate a small constant graph."""
    return build_interpreted_function([], expression)()


def require_present(names: Sequence[str], kind: str, absent: np.ndarray) -> None:
    if absent.any():
        missing_names = [names[index] for index in np.flatnonzero(absent).tolist()]
        raise InputError(f"There is no value for the {kind} {format_list(missing_names)}. Give one for each.")


def _is_labelled(value: Any, names: Sequence[str], kind: str) -> bool:
    """Whether `value` has an entry by name for some of `names`."""
    if isinstance(value, xr.DataArray | pt.TensorVariable) and value.ndim:
        axis = Axis(names, kind)
        return find_indices(transpose_to(value, -1, axis), -1, axis) is not None
    return isinstance(value, Mapping | pd.Series)


def align_by_name(
    value: Any, names: Sequence[str], kind: str, required: np.ndarray | None = None, fill: float = np.nan
) -> Any:
    """Return a tensor whose last axis follows `names`, from a mapping, a labelled array or positional values.

    Names where the mask `required` is False may be omitted, and get `fill`.
    """
    required = np.ones(len(names), bool) if required is None else required
    if isinstance(value, xr.DataArray) and value.ndim == 1 and _is_labelled(value, names, kind):
        value = value.to_series()
    if isinstance(value, Mapping | pd.Series):
        value = dict(value)
        values_by_index = dict(zip(find_name_indices(value, names, kind).tolist(), value.values(), strict=True))
        require_present(names, kind, required & ~np.isin(np.arange(len(names)), list(values_by_index)))
        parts = [values_by_index.get(index, fill) for index in range(len(names))]
        if not all(np.isscalar(part) for part in parts):
            return pt.stack(pt.broadcast_arrays(*map(as_float, parts)), axis=-1)
        if (missing := required & ~np.isfinite(parts)).any():
            raise InputError(f"The value for {names[missing.argmax()]} is missing. Give one.")
        return as_float(np.where(np.isfinite(parts), parts, fill).astype(float))
    value, present = align_axes(value, Axis(names, kind), fill=fill)
    require_present(names, kind, required & ~present)
    value = pt.atleast_1d(as_float(value))
    if value.type.shape[-1] == 1:
        return value * np.ones(len(names))
    if value.type.shape[-1] not in (None, len(names)):
        raise InputError(f"Give one value a {kind}: {len(names)}, not {value.type.shape[-1]}.")
    return value


def _get_last_axis_length(value: Any) -> int | None:
    """Return the length of the last axis, or None if `value` is a scalar or the length depends on free inputs."""
    if value.ndim == 0 or value.type.shape[-1] is not None:
        return value.type.shape[-1] if value.ndim else None
    try:
        return int(value.shape[-1].eval(mode="FAST_COMPILE"))
    except MissingInputError:
        return None


def _expand_to_nodes(value: Any, tree: Tree) -> Any:
    """Convert per-branch values to per-node values, prepending the mean of the root's branches if necessary."""
    if _get_last_axis_length(value) == tree.num_nodes:
        return value
    root = value[..., np.flatnonzero(tree.parent[1:] == 0)].mean(-1, keepdims=True)
    return pt.concatenate([root, value], axis=-1)


def build_parameter_vector(painting: Painting, rates: Sequence[Any], scalars: Mapping[str, Any]) -> tuple[Any, bool]:
    """Build `p` from `rates` (alpha, sigma2, theta) and `scalars` (keyed by role), with any batch dimensions.

    Also returns whether any of `rates` has a value per branch; `p` then has a value per segment.
    """
    regimes, tree = painting.regimes, painting.tree
    is_labelled = [_is_labelled(value, regimes, "regime") for value in rates]
    rates = [
        align_by_name(v, regimes, "regime") if has_labels else as_float(v)
        for v, has_labels in zip(rates, is_labelled, strict=True)
    ]
    per_branch_sizes = {tree.num_nodes - 1, tree.num_nodes} - {len(regimes)}
    per_branch_flags = [_get_last_axis_length(value) in per_branch_sizes for value in rates]
    # With regimes, the last axis of theta indexes them, as does that of any rate with at least as many axes.
    regime_ndim = rates[2].ndim if len(regimes) > 1 or is_labelled[2] or rates[2].type.shape == (1,) else 0
    blocks = []
    for value, has_labels, is_per_branch in zip(rates, is_labelled, per_branch_flags, strict=True):
        if is_per_branch:
            blocks.append(_expand_to_nodes(value, tree)[..., painting.segment_node])
            continue
        block = align_by_name(
            value if has_labels or 0 < regime_ndim <= value.ndim else value[..., None], regimes, "regime"
        )
        blocks.append(block[..., painting.segment_regime] if any(per_branch_flags) else block)
    blocks = [as_float(scalars.get(role, 0))[..., None] for role in SCALAR_ROLES] + blocks
    batch = sum(pt.zeros_like(block[..., :1]) for block in blocks) if max(b.ndim for b in blocks) > 1 else None
    return pt.concatenate(blocks if batch is None else [block + batch for block in blocks], axis=-1), any(
        per_branch_flags
    )


def split_observed(tree: Tree, observed: Any) -> tuple[Any, np.ndarray]:
    """Return the non-missing values in tip order, and the boolean mask of the tips that have a value."""
    if observed is None or isinstance(observed, pt.TensorVariable | xr.DataArray):
        observed, observed_mask = align_axes(observed, Axis(tree.tips, "species in the tree"))
        if not isinstance(observed, np.ndarray):
            return observed if observed_mask.all() else observed[..., np.flatnonzero(observed_mask)], observed_mask
    if isinstance(observed, Mapping | pd.Series | pd.DataFrame):
        table = observed if isinstance(observed, pd.DataFrame) else pd.Series(observed).to_frame().T
        values = np.full((len(table), tree.num_tips), np.nan)
        values[:, find_name_indices(table.columns, tree.tips, "species in the tree")] = table.to_numpy(float)
        observed = values if isinstance(observed, pd.DataFrame) else values[0]
    observed = np.ma.filled(np.ma.asarray(observed, float), np.nan)
    if observed.shape[-1:] != (tree.num_tips,):
        raise InputError(f"Give the observed values by species name, or one for each of {tree.num_tips} tips.")
    missing = np.isnan(observed).reshape(-1, tree.num_tips)
    if (missing != missing[0]).any() or missing.all():
        raise InputError("Every row of observed values must have the same species, and at least one.")
    return observed[..., ~missing[0]], ~missing[0]


def require_root(root: str, x0: Any) -> None:
    if (x0 is None) == (get_root_code(root) == FREE):
        raise InputError("x0 and root='free' go together. Give both or neither.")


def prepare_tip_arguments(
    tree: Tree, observed_mask: np.ndarray, root: str, x0: Any, se: Any, offset: Any
) -> tuple[Any, Any]:
    """Validate `root` and `x0`, and return the offsets and error variances of all tips."""
    require_root(root, x0)
    if se is None:
        require_distinct_tips(tree, observed_mask, root != "stationary", "Give se, or drop the latter.")
    offset = align_by_name(0 if offset is None else offset, tree.tips, "species", observed_mask)
    return offset, align_by_name(0 if se is None else se, tree.tips, "species", observed_mask, fill=0.0) ** 2
