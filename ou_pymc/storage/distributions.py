"""Serialization and formatting of user-supplied distributions."""

import inspect
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.abstract import MeasurableOp
from pymc.printing import str_for_dist

from ou_pymc.errors import InputError
from ou_pymc.pymc_ops.arguments import evaluate_constant

# Families without a dedicated Op, and their parameter names.
COMPOSED_FAMILIES = {"Truncated": ("dist", "lower", "upper"), "LogitNormal": ("mu", "sigma")}


def to_record(dist: Any) -> Any:
    """A distribution's family and the values of its Op's parameters."""
    op = dist.owner.op if dist.owner else None
    if not isinstance(op, MeasurableOp):
        return evaluate_constant(dist).tolist()
    if isinstance(op, TruncatedRV):
        *inputs, lower, upper = dist.owner.inputs
        family, params = "Truncated", [op.base_rv_op.make_node(*inputs).default_output(), lower, upper]
    else:
        families = {getattr(getattr(pm, name), "rv_type", None): name for name in reversed(pm.distributions.__all__)}
        family, params = families.get(type(op), type(op).__name__), op.dist_params(dist.owner)  # type: ignore[attr-defined]
    if type(op) is not getattr(getattr(pm, family, None), "rv_type", None) and family not in COMPOSED_FAMILIES:
        raise InputError(
            f"The prior {str_for_dist(dist)} is not one of PyMC's named distributions, so it cannot be stored. "
            "Save the draws alone with fit.idata.to_netcdf."
        )
    return {"family": family, "params": [to_record(param) for param in params]}


def from_record(record: Any) -> Any:
    if not isinstance(record, dict):
        return pt.as_tensor(np.array(record))
    if record["family"] not in pm.distributions.__all__:
        raise InputError(f"This PyMC has no distribution {record['family']}. Use the version that saved the fit.")
    family, params = getattr(pm, record["family"]), [from_record(param) for param in record["params"]]
    if record["family"] in COMPOSED_FAMILIES:
        return family.dist(*params)
    # These are the Op's parameters, which `family.dist` would misread as its user-facing parameterization.
    return pm.Distribution.dist.__func__(family, params)  # type: ignore[attr-defined]


def _format_record(record: Any) -> str:
    """Name the parameters, since an Op's may differ from the user's: Gamma has a scale, not a rate."""
    if not isinstance(record, dict):
        return f"[{', '.join(map(_format_record, record))}]" if isinstance(record, list) else f"{record:.4g}"
    family, values = record["family"], list(map(_format_record, record["params"]))
    logp = getattr(getattr(pm, family), "logp", lambda value: None)
    names = COMPOSED_FAMILIES.get(family) or list(inspect.signature(logp).parameters)[1:]
    if len(names) == len(values):
        values = [f"{name}={value}" for name, value in zip(names, values, strict=True)]
    return f"{family}({', '.join(values)})"


def format_distribution(dist: Any) -> str:
    try:
        return _format_record(to_record(dist))
    except InputError:
        return str_for_dist(dist)
