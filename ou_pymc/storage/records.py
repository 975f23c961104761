"""Hypotheses and model specs as the plain records of a saved fit, and the migration of earlier records.

Every string here is part of the file format. A hypothesis is saved under its `family`, with its fields by name.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ou_pymc.core.histories import Histories, Stochastic
from ou_pymc.core.outline import Outline
from ou_pymc.core.spec import ModelSpec
from ou_pymc.errors import InputError
from ou_pymc.layout import collect_regimes
from ou_pymc.phylo import Dataset
from ou_pymc.phylo.predictors import Predictors

# A version is raised whenever an argument is added or changes its meaning. Other families have the default.
DEFAULT_VERSION = 4
VERSIONS = {"Shifts": 5, "VariableRates": 5, "Difference": 5, "Custom": 1}
# The values of arguments that early records lack, where those differ from the present defaults.
EARLY_ARGUMENTS: Mapping[str, Mapping[str, Any]] = {
    "Shifts": {"rates": 0, "dispersion": 0},
    "VariableRates": {"dispersion": 0},
}
# The keys of a model's record, each with the field of `ModelSpec`, `Histories` or `Outline` that it holds.
TIP_OPTIONS = {name: name for name in ("noisy", "step", "noisy_predictors", "by_residuals")}
HISTORY_KEYS = {name: name for name in ("paintings", "unmerged", "log_weights", "log_weight_error")}
OUTLINE_KEYS = {
    "root": "root",
    "painting": "painting",
    "by_branch": "by_branch",
    "forms": "forms",
    "theta_is_optimum": "theta_is_optimum",
    "relaxed": "has_shifts",
    "pull": "has_mean_reversion",
    "plain": "is_plain",
    "error": "error",
    "axes": "axes",
    "priors": "priors",
    "positive": "positive",
    "prior_counts": "prior_counts",
    "others": "others",
    "improper": "improper",
    "rough": "nuts_obstacle",
    "places": "offsets",
    "ignored_se": "ignored_se",
}


def encode_hypothesis(hypothesis: Any) -> dict[str, Any]:
    """Code is never saved, so a `Custom` hypothesis has no `build`."""
    arguments = {item.name: getattr(hypothesis, item.name) for item in fields(hypothesis)}
    arguments |= {"build": None} if hypothesis.family == "Custom" else {}
    version = VERSIONS.get(hypothesis.family, DEFAULT_VERSION)
    return {"family": hypothesis.family, "version": version, "arguments": arguments}


def decode_hypothesis(record: Mapping[str, Any], data: Dataset, registry: Mapping[str, type]) -> Any:
    """Only a class that is already in `registry` is built, so nothing is imported on behalf of a file."""
    family, version = record["family"], record["version"]
    if family not in registry or version > VERSIONS.get(family, DEFAULT_VERSION):
        raise InputError(
            f"it holds version {version} of {family}, which this one lacks. If that is a hypothesis of your own, "
            "import its module first"
        )
    arguments = {**EARLY_ARGUMENTS.get(family, {}), **record["arguments"]}
    if version == 1 and family in ("BM", "OU"):
        arguments["sampled"] = False
    # Options without an effect were once accepted.
    ineffective = ["pull", "independent"] if len(data.each) == 1 else []
    ineffective += [] if isinstance(arguments.get("regimes"), str | int | Stochastic) else ["sampled"]
    ineffective += ["dispersion"] if arguments.get("dispersion") and arguments.get("rates") == 0 else []
    return registry[family](**{name: value for name, value in arguments.items() if name not in ineffective})


def encode_spec(spec: ModelSpec) -> dict[str, Any]:
    """All that `decode_spec` needs besides the hypothesis and the data."""
    if spec.outline:
        return {key: getattr(spec.outline, name) for key, name in OUTLINE_KEYS.items()}
    record = {"terms": spec.terms} | {key: getattr(spec, name) for key, name in TIP_OPTIONS.items()}
    if spec.histories.sampled:
        return record | {"sampled": True, "paintings": spec.histories.paintings}
    return record | {key: getattr(spec.histories, name) for key, name in HISTORY_KEYS.items()}


def decode_spec(record: Mapping[str, Any], hypothesis: Any, data: Dataset) -> ModelSpec:
    """Format 1 has neither the tip options nor the predictors' values, which were plain columns."""
    if hypothesis.family == "Custom":
        return hypothesis.build_spec(data, Outline(**{OUTLINE_KEYS[key]: value for key, value in record.items()}))
    record = {"noisy": hypothesis.noise, "by_residuals": False, **record}
    options = {name: record.pop(key) for key, name in TIP_OPTIONS.items() if key in record}
    terms = record.pop("terms", None) or Predictors.from_columns(data, hypothesis.predictors)
    if record.pop("sampled", False):
        histories = Histories.from_regimes(data, hypothesis.get_posterior_regimes(data), hypothesis.merge)
        histories = histories.restore_reconstruction(record.get("paintings"))
    else:
        regimes = tuple(collect_regimes(record["paintings"])) or ("all",)
        histories = Histories(
            data.trees, regimes=regimes, **{HISTORY_KEYS[key]: value for key, value in record.items()}
        )
    return hypothesis.build_spec(data, histories, terms, **options)
