"""Fitting models to one simulated data set."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ou_pymc.core.settings import Settings
from ou_pymc.inference.fit import Fit
from ou_pymc.inference.ml import MLFit
from ou_pymc.model.model import Model
from ou_pymc.phylo import Dataset


def fit_models(
    models: Mapping[str, Model], data: Dataset, bayesian: bool, rng: np.random.Generator, **sampling: Any
) -> dict[str, Any]:
    """Fit each model's hypothesis and paintings to the trait values in `data`."""
    models = {name: model if model.data is data else model.with_data(data) for name, model in models.items()}
    if not bayesian:
        return {name: MLFit(model.maximize()) for name, model in models.items()}
    settings = Settings(int(rng.integers(2**31)), progress=False, **sampling)
    for model in models.values():
        model.validate()
    return {name: Fit.of(model, settings) for name, model in models.items()}
