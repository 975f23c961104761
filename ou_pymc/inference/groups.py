"""Conversion of a fit's draws to ArviZ groups."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ou_pymc.core.draws import count_draws
from ou_pymc.core.settings import Stream
from ou_pymc.errors import Unsupported

if TYPE_CHECKING:
    from ou_pymc.inference.fit import Fit

SAMPLE_DIMS = ("chain", "draw")
JOINT_NAME = "joint_log_likelihood"
REMAINDER = "joint_minus_pointwise"


class FitDataTree(xr.DataTree):
    """`log_likelihood` holds the leave-one-out terms `y` and their `REMAINDER`, which `az.psense` sums to the joint.

    `az.loo` needs `var_name` unless `data_vars` has one entry, so this class lists `y` alone. In a plain copy
    `az.psense` is still right, and `az.loo` asks for `var_name`.
    """

    @property
    def data_vars(self) -> Any:
        if self.name != "log_likelihood":
            return super().data_vars
        return self.to_dataset().drop_vars(REMAINDER, errors="ignore").data_vars


def _build_group(arrays: Mapping[str, np.ndarray], axes: Mapping[str, Mapping[str, Any]] = {}) -> xr.Dataset:
    """A dataset of `arrays` (chains, draws, ...), whose trailing dimensions `axes` gives by variable name."""
    shape = next(iter(arrays.values())).shape[:2] if arrays else (0, 0)
    coords: dict[str, Any] = {name: np.arange(size) for name, size in zip(SAMPLE_DIMS, shape, strict=True)}
    coords |= {dim: list(labels) for variable_axes in axes.values() for dim, labels in variable_axes.items()}
    dims = {name: (*SAMPLE_DIMS, *axes.get(name, ())) for name in arrays}
    return xr.Dataset(
        {name: (dims[name], array.reshape([len(coords[dim]) for dim in dims[name]])) for name, array in arrays.items()},
        coords,
    )


def _build_quantity_group(fit: "Fit") -> xr.Dataset:
    quantities = fit.quantities.items()
    return _build_group(
        {name: fit.sample.by_chain(quantity.values) for name, quantity in quantities},
        {name: quantity.axes for name, quantity in quantities},
    )


def build_datatree(fit: "Fit", whole: bool = True) -> xr.DataTree:
    """If `whole` is false, build the groups for a saved file, omitting those that require further simulation."""
    data, sample, species_axis = fit.data, fit.sample, {"species": list(fit.data.species)}

    cell_axes = species_axis | ({"trait": list(data.traits)} if len(data.traits) > 1 else {})

    def build_species_group(values: np.ndarray, axes: Mapping[str, Any] = cell_axes) -> xr.Dataset:
        return _build_group({"y": values}, {"y": axes})

    groups = {
        "posterior": _build_quantity_group(fit),
        "observed_data": xr.Dataset({"y": (list(cell_axes), data.values[data.observed])}, cell_axes),
        "log_prior": _build_group({"joint": fit.log_prior}),
    }
    if fit.prior_only:
        traits = sample.by_chain(fit.predictive(count_draws(fit.draws)).to_numpy())
        groups |= {"sample_stats": _build_group(sample.stats), "prior": groups["posterior"]}
        groups["prior_predictive"] = build_species_group(traits)
    else:
        if whole:
            pointwise_log_likelihood, replicates = fit.model.leave_out(fit.draws, fit.settings.rng(Stream.REPLICAS))
            # Keep one copy of this large array.
            vars(fit).setdefault("log_pointwise", sample.by_chain(pointwise_log_likelihood))
            groups["posterior_predictive"] = build_species_group(sample.by_chain(replicates))
            with suppress(Unsupported):
                groups["prior"] = _build_quantity_group(fit.prior)
        groups["sample_stats"] = _build_group({**sample.stats, JOINT_NAME: fit.log_joint})
        pointwise = build_species_group(fit.log_pointwise, species_axis)
        if whole:
            remainder = fit.log_joint - fit.log_pointwise.sum(-1)
            groups["log_likelihood"] = pointwise.assign({REMAINDER: (SAMPLE_DIMS, remainder)})
        else:  # A file opens as a plain tree. `az.loo` finds the terms here, and `az.psense` raises a TypeError.
            groups["sample_stats"]["log_likelihood"] = pointwise["y"]
    tree = FitDataTree.from_dict(groups)
    tree.attrs = {
        "ou_pymc_version": version("ou-pymc"),
        "hypothesis": fit.label,
        "trait": data.label,
        "root": fit.model.root,
    }
    return tree
