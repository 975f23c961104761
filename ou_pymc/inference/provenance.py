"""Validation that posterior draws belong to a given PyMC model."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from ou_pymc.errors import InputError
from ou_pymc.pymc_ops.arguments import build_interpreted_function, evaluate_constant
from ou_pymc.pymc_ops.relaxed.variables import ShiftSizesRV
from ou_pymc.pymc_ops.steps import LOG_DENSITY_STAT

CHECKED_DRAW_COUNT = 24  # draws at which the log-density is recomputed
WRAP_HINT = "Wrap what pm.sample returned for this hypothesis's model, unchanged, or fit a changed model as ou.Custom."


def get_group(idata: Any, name: str) -> xr.Dataset:
    return idata[name].to_dataset() if name in getattr(idata, "children", ()) else xr.Dataset()


def validate_posterior(model: pm.Model, idata: Any) -> bool:
    """Raise `InputError` if the variables, data or recorded log-density of `idata` do not match `model`.

    Returns whether the log-density was verified, which requires a sampler that records it.
    """
    posterior, observed, stats = (get_group(idata, name) for name in ("posterior", "observed_data", "sample_stats"))
    shapes, draw_count = model.eval_rv_shapes(), posterior.sizes.get("chain", 0) * posterior.sizes.get("draw", 0)
    free_rvs = [rv for rv in model.free_RVs if not isinstance(rv.owner.op, ShiftSizesRV)]  # Those do not affect logp.
    for rv in free_rvs:
        if rv.name not in posterior or posterior[rv.name].size != draw_count * np.prod(shapes[rv.name]):
            raise InputError(f"The posterior has no {rv.name} like this model's. {WRAP_HINT}")
    model_data = {rv.name: evaluate_constant(model.rvs_to_values[rv]) for rv in model.observed_RVs}
    for name, values in observed.items():
        if name not in model_data:
            raise InputError(f"These draws also observed {name}, which this model does not. {WRAP_HINT}")
        if values.shape != model_data[name].shape or not np.allclose(values, model_data[name], rtol=1e-6, atol=0):
            raise InputError(
                "These draws were made for other data. Wrap them with the data that the model was built on."
            )

    recorded_densities = [stats[name] for name in ("lp", "logp", LOG_DENSITY_STAT) if name in stats]
    if not recorded_densities and (
        unknown_names := [
            name for name in map(str, posterior) if name.removesuffix("__") == name and name not in model.named_vars
        ]
    ):
        raise InputError(f"These draws have {unknown_names[0]}, which this model has not. {WRAP_HINT}")
    deterministics = [variable for variable in model.deterministics if variable.name in posterior]
    transformed = [
        transform.forward(rv, *rv.owner.inputs) if (transform := model.rvs_to_transforms[rv]) else rv
        for rv in model.free_RVs
    ]
    evaluate_draw = build_interpreted_function(model.free_RVs, transformed + deterministics)
    compute_log_density = build_interpreted_function(model.value_vars, model.logp())
    is_float32 = any(array.dtype == np.float32 for array in (*posterior.values(), *observed.values()))
    rng, mismatch_count = np.random.default_rng(0), 0
    for _ in range(CHECKED_DRAW_COUNT):
        selection = {dim: rng.choice(posterior[dim].values) for dim in ("chain", "draw")}
        draw = posterior.sel(selection)
        outputs = evaluate_draw(
            *(
                np.asarray(draw[rv.name] if rv in free_rvs else np.zeros(shapes[rv.name]), rv.dtype)
                for rv in model.free_RVs
            )
        )
        point, values = outputs[: len(transformed)], outputs[len(transformed) :]
        matches = all(
            np.allclose(value, draw[variable.name], rtol=1e-3, atol=1e-3 * float(posterior[variable.name].std()))
            for variable, value in zip(deterministics, values, strict=True)
        )
        if recorded_densities:  # Each step of a compound sampler records a log-density, and the last is the draw's.
            value = compute_log_density(*point)
            tolerance = 0.01 + 1e-5 * abs(value) if is_float32 else 1e-6 + 1e-8 * abs(value)
            matches &= (
                min(np.abs(statistic.sel(selection).values - value).min() for statistic in recorded_densities)
                < tolerance
            )
        mismatch_count += not matches
    if mismatch_count > CHECKED_DRAW_COUNT // 8:  # A few draws may fail from rounding error.
        raise InputError(f"These draws are from another model: its root, priors, regimes or terms differ. {WRAP_HINT}")
    return bool(recorded_densities)
