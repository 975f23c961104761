"""Opening a saved fit."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ou_pymc.core.draws import select_draws
from ou_pymc.errors import InputError
from ou_pymc.files import PathLike
from ou_pymc.hypotheses import early_burst, rivals, shifts  # noqa: F401  They register every other built-in family.
from ou_pymc.hypotheses.base import REGISTRY
from ou_pymc.hypotheses.custom import Custom
from ou_pymc.inference.fit import Fit
from ou_pymc.model.model import Model
from ou_pymc.model.posterior import add_members
from ou_pymc.phylo import Dataset
from ou_pymc.storage.netcdf import read_saved_fit, translate_record_errors
from ou_pymc.storage.records import decode_hypothesis, decode_spec


def open_fit(path: PathLike, build: Callable[[Dataset], Any] | None = None) -> Fit:
    """Open a fit that `fit.save` wrote, with its data, hypothesis, priors and seed. No code is run from the file.

    Parameters
    ----------
    path : the NetCDF file, from this release or an earlier one.
    build : for a `Custom` fit, the function that built it. Without it the fit keeps its draws, tables and
        evidence, but cannot be sampled again, as prior sensitivity and the repairs of leave-one-out need.

    Returns
    -------
    The `Fit`.
    """
    saved = read_saved_fit(path)
    with translate_record_errors(path):
        hypothesis = decode_hypothesis(saved.hypothesis, saved.data, REGISTRY)
        model = Model(decode_spec(saved.model, hypothesis, saved.data))
        sample = add_members(model, saved.sample, saved.settings)
        model.derive_quantities(select_draws(sample.draws, slice(1)))
    if build is not None:
        if not isinstance(hypothesis, Custom):
            raise InputError(f"{path} holds a fit of {model.label}, which needs no build. Leave that out.")
        saved_model, model = model, replace(hypothesis, build=build).bind(saved.data)
        parameters: Any = model.parameters
        draws = select_draws(sample.draws, np.arange(4))
        if not (
            parameters.reproduces_draws(draws) and np.allclose(model.log_joint(draws), saved_model.log_joint(draws))
        ):
            raise InputError(f"This build is not the model that {path} was fitted with. Give the same function.")
    return Fit(model, saved.settings, sample, saved.evidence)
