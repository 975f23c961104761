"""From format 1, which stored classes by name and the draws as one vector, to the record of format 2."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ou_pymc.core.draws import Sample, flatten_chains
from ou_pymc.storage.plain import KINDS, Unpacker

TAGS = {
    "Tree": "tree",
    "Painting": "painting",
    "Dataset": "dataset",
    "Stochastic": "stochastic",
    "DefaultPriors": "default priors",
    "Settings": "settings",
    "Convergence": "convergence",
}
# Each family's parameters apart from the options.
FAMILIES = {
    "BM": ("sigma2", "x0"),
    "OU": ("alpha", "sigma2", "theta"),
    "NP": ("sigma2", "theta"),
    "EB": ("rate", "sigma2", "x0"),
    "Lambda": ("lam", "sigma2", "x0"),
    "Shifts": ("alpha", "sigma2", "theta", "theta_sd", "shift_sd", "expected"),
}
# The vector held these, then alpha, sigma2 and theta for each regime, then the slopes.
SCALAR_INDICES = {"x0": 0, "rate": 1, "lam": 1, "noise": 2, "within": 3, "shift_sd": 4, "expected": 5, "theta_sd": 6}
BLOCKS, BLOCK_OFFSET = ("alpha", "sigma2", "theta"), 7


def _build_hypothesis_record(family: str, **arguments: Any) -> dict[str, Any]:
    return {"family": family, "version": 1, "arguments": arguments}


def migrate_format_1(objects: list[Any], arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    constructors = {name: KINDS[tag].make for name, tag in TAGS.items()} | dict.fromkeys(
        ("Setup", "Trace", "Fit"), dict
    )
    constructors |= {name: partial(_build_hypothesis_record, name) for name in FAMILIES} | {
        "Placements": lambda *fields: fields
    }
    fit = Unpacker(objects, arrays, constructors).objects[-1]
    setup, trace = fit["setup"], fit["trace"]
    draws, averages = (
        _split_parameter_vector(flatten_chains(trace["p"]), setup["hypothesis"], setup["data"].counts is not None),
        {},
    )
    if trace["placements"]:
        *latent, averages["shift"] = trace["placements"]
        draws |= dict(zip(("shift_node", "shift_size", "root_optimum"), map(flatten_chains, latent), strict=True))
    return {
        "data": setup["data"],
        "hypothesis": setup["hypothesis"],
        "model": {name: setup[name] for name in ("paintings", "log_weights", "log_weight_error")},
        "priors": {},
        "settings": fit["settings"],
        "sample": Sample(len(trace["p"]), draws, fit["convergence"], trace["stats"], averages),
    }


def _split_parameter_vector(
    p: np.ndarray, hypothesis: Mapping[str, Any], has_replicates: bool
) -> dict[str, np.ndarray]:
    family, arguments = hypothesis["family"], hypothesis["arguments"]
    slope_count = len(arguments["predictors"])
    regime_count = (p.shape[1] - BLOCK_OFFSET - slope_count) // 3
    varying = {
        "theta",
        *arguments.get("vary", ()),
        *(["sigma2"] if family == "BM" and arguments["regimes"] is not None else []),
    }
    options = {"x0": arguments.get("root") == "free", "noise": arguments["noise"], "within": has_replicates}
    draws = {"beta": p[:, -slope_count:]} if slope_count else {}
    for name in (*FAMILIES[family], *(name for name, present in options.items() if present)):
        if name in SCALAR_INDICES:
            draws[name] = p[:, SCALAR_INDICES[name]]
        else:
            block = p[:, BLOCK_OFFSET + regime_count * BLOCKS.index(name) :][:, :regime_count]
            draws[name] = block if name in varying else block[:, 0]
    return draws
