"""The model of the latent predictors alone.

The regression kernels give the joint density of the trait and these predictors, which the posterior needs. Scores are
conditional on the predictors, so they subtract the density under this model.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ou_pymc.core.draws import Draws, count_draws
from ou_pymc.core.histories import Histories
from ou_pymc.core.spec import LikelihoodKind, ModelSpec
from ou_pymc.parameters.slopes import PREDICTOR_PARAMETER_NAMES

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

TRAIT_PARAMETERS = {"sigma2": 1, "x0": 0, "beta": 0, "noise": 1}  # Any values serve, since the trait is held out.


def build_predictor_spec(spec: ModelSpec) -> ModelSpec:
    """A regression in which every species' trait is held out, and the trait's parameters are fixed."""
    priors = {name: prior for name, prior in spec.hypothesis.priors.items() if name in PREDICTOR_PARAMETER_NAMES}
    predictors, data = spec.terms.select_latent(), replace(spec.data, counts=None, within_ss=None)
    return ModelSpec(
        spec.hypothesis.build_brownian_regression(predictors.labels, priors | TRAIT_PARAMETERS),
        data,
        Histories(data.trees),
        predictors,
        likelihood_kind=LikelihoodKind.REGRESSION,
        noisy=True,
        noisy_predictors=spec.noisy_predictors,
        held_out=tuple(range(data.n)),
    )


def compute_log_density(model: "Model", draws: Draws) -> np.ndarray:
    """Return the log-density of the latent predictors' measurements at each draw of `model`."""
    fixed = {name: np.full(count_draws(draws), float(value)) for name, value in TRAIT_PARAMETERS.items()}
    fixed["beta"] = np.zeros((count_draws(draws), model.terms.latent))
    sampled = {name: draws[name] for name in PREDICTOR_PARAMETER_NAMES if name in draws}
    return model.predictors_alone.compute_log_density(fixed | sampled)


def estimate_true_predictors(model: "Model") -> np.ndarray:
    """The factors' values, (factors, tips). If slopes shift, a latent one has its mean given the measurements."""
    values, events = model.terms.imputed_values.copy(), model.spec.events
    if model.terms.latent and events and events.has_slope_shifts:
        from ou_pymc.kernels.regression.regression_draws import compute_expected_predictors

        likelihood, p = model.predictors_alone.likelihood, model.predictors_alone.maximize().p
        likelihood_data = likelihood.build_history_data(model.data.trees, includes_unobserved=True)[0]
        values[: model.terms.latent, likelihood.select_leaves(True)] = compute_expected_predictors(likelihood_data, p)
    return values
