"""A model with declared parameters as a plain PyMC model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import logodds

from ou_pymc.core.spec import LikelihoodKind
from ou_pymc.kernels.methods import COUNT, ERROR, SQUARES, VALUE
from ou_pymc.kernels.prior import BETA, CUSTOM_FAMILY, LOG_NORMAL, LOGIT_NORMAL, NORMAL
from ou_pymc.likelihoods.univariate import UnivariateLikelihood
from ou_pymc.parameters.declaration import FreeVariable
from ou_pymc.parameters.user_priors import register_variable
from ou_pymc.pymc_ops.distributions import TipLayout, TipValues
from ou_pymc.pymc_ops.ops import as_float

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

FAMILIES: dict[int, Any] = {
    NORMAL: pm.Normal,
    LOG_NORMAL: pm.LogNormal,
    LOGIT_NORMAL: partial(pm.LogitNormal, default_transform=logodds),
    BETA: lambda name, mean, shape, dims: pm.Beta(name, np.array(shape), np.array(shape), dims=dims),
}


def define_model(model: "Model") -> pm.Model:
    """The traits are the observed variable `y`. Parameters that are not free variables are deterministics."""
    layout, priors = model.declared_parameters.layout, model.declared_parameters.priors
    coords: dict[str, Any] = {"species": model.data.species}
    for entry in (entry for entry in layout.values() if entry.axes):
        coords |= {**entry.axes, "_".join(entry.axes): entry.labels}
    if model.is_multivariate:
        coords["trait"] = model.data.traits
    if model.spec.events:
        coords["branch"] = np.arange(1, model.data.tree.num_nodes)
    with pm.Model(coords=coords) as pymc_model:
        values = priors.apply(
            [value for variable in priors.variables for value in _define_free_variable(pymc_model, variable)]
        )
        values = {name: list(map(as_float, components)) for name, components in values.items()}
        marginalized = set() if model.is_multivariate else model.process.marginalized_parameters
        for name, (declaration, _, axes, _) in layout.items():
            if name not in pymc_model.named_vars and name not in marginalized:
                value = pt.stack(values[name]).reshape(tuple(map(len, axes.values()))) if axes else values[name][0]
                pm.Deterministic(name, value, dims=declaration.dims or None)
        if not model.is_multivariate:
            model.process.define_deterministics(layout)
        latent = {name: value for each in model.latent for name, value in each.define_variables(values).items()}
        OBSERVED_VARIABLE_BUILDERS[model.spec.likelihood_kind](model, dict(layout.iterate_values(values)), latent)
    return pymc_model


def _get_rate_classes(model: "Model", latent: Mapping[str, Any]) -> Any:
    return latent.get("rate_classes", np.zeros(model.data.tree.num_nodes - 1, np.int64))


def _get_event_inputs(model: "Model", latent: Mapping[str, Any]) -> tuple[Any, ...]:
    """The rate classes, the sizes of the shifts, and the shifts; empty if the model has none."""
    if not model.spec.events:
        return ()
    return _get_rate_classes(model, latent), latent["shift_sizes"], latent["shifts"]


def _define_univariate_observed(model: "Model", slot_values: Mapping[int, Any], latent: Mapping[str, Any]) -> None:
    likelihood, parameters = cast(UnivariateLikelihood, model.likelihood), model.univariate_parameters
    tips = likelihood.likelihood_data.tips
    offset, error, loadings = np.zeros(tips.shape[1]), tips[ERROR], likelihood.compute_tip_loadings(tips)
    for slot, (mean_loading, variance_loading) in loadings.items():
        offset = slot_values[slot] * mean_loading + offset if mean_loading.any() else offset
        error = slot_values[slot] * variance_loading + error if variance_loading.any() else error
    vector = _stack_parameters(
        {slot: value for slot, value in slot_values.items() if slot not in loadings},
        parameters.get_indices("beta").start,
    )
    layout = TipLayout(parameters.kernel_process, likelihood.likelihood_data.forest, np.ones(model.data.n, bool))
    if events := _get_event_inputs(model, latent):
        from ou_pymc.pymc_ops.relaxed import RelaxedTipValues

        layout = replace(layout, branches=likelihood.branches)
        RelaxedTipValues("y", layout, vector, offset, error, *events, observed=tips[VALUE], dims="species")
    else:
        TipValues("y", layout, vector, offset, error, latent.get("forest"), observed=tips[VALUE], dims="species")
    if "within" in parameters.layout:
        degrees_of_freedom, within = (tips[COUNT] - 1).sum(), slot_values[parameters.get_indices("within").start]
        pm.Gamma("within_squares", degrees_of_freedom / 2, 1 / (2 * within), observed=tips[SQUARES].sum())


def _define_regression_observed(model: "Model", slot_values: Mapping[int, Any], latent: Mapping[str, Any]) -> None:
    """Define the trait given its predictors, and a potential for the density of the latent predictors."""
    from ou_pymc.pymc_ops.regression import ConditionalTrait, RegressionLayout, build_joint_log_density

    def compute_predictor_density(vector: Any) -> Any:
        if not model.terms.latent:
            return 0.0
        predictor_model = model.predictors_alone
        roles = ("predictor_x0", "predictor_noise", "predictor_covariance", "predictor_beta")
        parameters = predictor_model.univariate_parameters
        targets, sources = (
            np.array([slot for role in roles for slot in each.get_indices(role)])
            for each in (parameters, model.univariate_parameters)
        )
        unit_noise = pt.as_tensor(np.eye(1, parameters.layout.size, parameters.get_indices("noise").start)[0])
        return (
            build_joint_log_density(
                predictor_model.likelihood.likelihood_data, unit_noise[targets].set(vector[sources])
            )
            + predictor_model.log_constant
        )

    component: Any = model.event_component
    vector = _stack_parameters(slot_values, model.univariate_parameters.layout.size)
    if model.terms.latent:
        pm.Potential("predictors", compute_predictor_density(vector))
    shifts = (component.collapsed, model.likelihood.branches) if component else ()
    layout = RegressionLayout(model.likelihood.likelihood_data, compute_predictor_density, *shifts)
    inputs = latent.get("forest"), _get_event_inputs(model, latent)
    ConditionalTrait("y", layout, vector, *inputs, observed=model.parameters.tips[VALUE], dims="species")


def _define_multivariate_observed(model: "Model", slot_values: Mapping[int, Any], latent: Mapping[str, Any]) -> None:
    """Missing values are stored as 0 and do not enter the density."""
    from ou_pymc.pymc_ops.multivariate import TraitsLayout, TraitValues, stack_slots

    values = np.nan_to_num(model.parameters.tips[: len(model.marginals)].T)
    vector = stack_slots(slot_values, model.declared_parameters.layout.size)
    keywords: dict[str, Any] = {"observed": values, "dims": ("species", "trait")}
    if model.spec.events:
        from ou_pymc.pymc_ops.optima import ShiftedTraitValues

        classes = _get_rate_classes(model, latent)
        ShiftedTraitValues("y", latent["layout"], vector, *latent["shared_events"], classes, **keywords)
    else:
        layout = TraitsLayout(model.likelihood.likelihood_data)
        TraitValues("y", layout, vector, 0 * values, 0 * values, latent.get("forest"), **keywords)


OBSERVED_VARIABLE_BUILDERS = {
    LikelihoodKind.UNIVARIATE: _define_univariate_observed,
    LikelihoodKind.REGRESSION: _define_regression_observed,
    LikelihoodKind.MULTIVARIATE: _define_multivariate_observed,
}


def _stack_parameters(slot_values: Mapping[int, Any], size: int) -> Any:
    return pt.stack([as_float(slot_values.get(slot, 0)) for slot in range(size)])


def _define_free_variable(model: pm.Model, variable: FreeVariable) -> list[Any]:
    if variable.family == CUSTOM_FAMILY:
        rv = register_variable(model, variable)
    else:
        rv = FAMILIES[variable.family](variable.name, variable.mean, variable.sd, dims=variable.dim)
    rv = as_float(rv)
    return [rv[i] for i in range(variable.size)] if rv.ndim else [rv]
