"""The results that are recorded, as JSON values. `record.py` writes them and the tests compute them again."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

import ou_pymc as ou

RECORD_DIRECTORY = Path(__file__).parent / "records"
NUMBER_PATTERN = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?")


def get_fit_path(name):
    return RECORD_DIRECTORY / f"{name}.nc"


def get_json_path(name):
    return RECORD_DIRECTORY / f"{name}.json"


def read_record(name):
    return json.loads(get_json_path(name).read_text(encoding="utf-8"))


def convert_to_json(value):
    """Floats keep 11 significant digits. NaN and infinities become strings, which compare exactly."""
    match value:
        case pd.DataFrame():
            return {
                "index": convert_to_json(value.index.tolist()),
                "columns": convert_to_json(value.columns.tolist()),
                "values": {str(label): convert_to_json(column.tolist()) for label, column in value.items()},
            }
        case Mapping():
            return {str(key): convert_to_json(item) for key, item in value.items()}
        case np.ndarray() | np.generic():
            return convert_to_json(value.tolist())
        case list() | tuple():
            return [convert_to_json(item) for item in value]
        case float():
            return float(f"{value:.11g}") if np.isfinite(value) else str(value)
        case pd.api.typing.NAType():
            return None
        case str() | int() | None:
            return value
    raise TypeError(f"Cannot convert a {type(value).__name__} to JSON.")


def extract_prior_numbers(described):
    """The sorted numbers in each prior of a `Fit` or a description, so that rewording changes nothing."""
    return {
        quantity: sorted(float(number.replace(",", "")) for number in NUMBER_PATTERN.findall(text))
        for quantity, text in described.model.describe_priors().prior.items()
    }


def compute_contrast(fit):
    if not any("[fruit" in row for row in fit.summary().index):
        raise ou.Unsupported("No quantity varies by regime.")
    return fit.contrast("fruit", "seed")


def compute_maximum_likelihood(case):
    fit = ou.fit_ml(case.data, case.hypothesis)
    return {name: getattr(fit, name) for name in ("loglik", "joint_loglik", "k", "params", "boundary")}


# Deterministic functions of a reopened fit, and of a case. Those that raise `Unsupported` are not recorded.
FIT_RESULTS = {
    "log_joint": lambda fit: fit.log_joint,
    "log_prior": lambda fit: fit.log_prior,
    "log_pointwise": lambda fit: fit.log_pointwise[:, [0, -1]],
    "summary": lambda fit: fit.summary(),
    "saved_priors": extract_prior_numbers,
    "predict": lambda fit: fit.predict(),
    "ancestors": lambda fit: fit.ancestors(),
    "predictive": lambda fit: fit.predictive(3),
    "shifts": lambda fit: fit.shifts(),
    "rate_shifts": lambda fit: fit.rate_shifts(),
    "jumps": lambda fit: fit.jumps(),
    "history": lambda fit: fit.history(),
    "correlations": lambda fit: fit.correlations(),
    "shared_optima": lambda fit: fit.shared_optima(),
    "contrast": compute_contrast,
}
CASE_RESULTS = {"priors": lambda case: extract_prior_numbers(case.hypothesis.describe(case.data))}
LIKELIHOOD_RESULTS = {
    "loglik": lambda case: case.hypothesis.loglik(case.data, **case.params),
    "fit_ml": compute_maximum_likelihood,
}


def sample_posterior(case, *, seed, draws):
    return ou.fit(case.data, case.hypothesis, seed=seed, chains=2, draws=draws, tune=300, progress=False)


def compute_posterior_means(fit):
    """`[mean, Monte Carlo standard error]` of the arcsinh of each quantity.

    Half-lives and variances have tails so heavy that the standard error of their plain mean is unreliable.
    """
    with TemporaryDirectory() as directory:  # `fit.idata` would also sample the prior.
        fit.save(path := Path(directory) / "fit.nc")
        posterior = xr.load_dataset(path, group="posterior", engine="h5netcdf")
    means = {}
    for name, variable in posterior.items():
        for index in np.ndindex(variable.shape[2:]):
            component = variable[:, :, *index]
            labels = ", ".join(str(component[dim].item()) for dim in variable.dims[2:])
            draws = np.arcsinh(component.values.astype(float))
            if np.isfinite(draws).all():
                error = float(az.mcse(draws, method="mean")) if np.ptp(draws) > 1e-12 else 0.0
                means[f"{name}[{labels}]" if labels else name] = [draws.mean(), error]
    return means
