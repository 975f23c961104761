"""A model at parameter values that the user gives: its log-likelihood, simulations and adequacy statistics."""

from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ou_pymc.core.draws import MEMBER, Draws, select_draws
from ou_pymc.errors import InputError
from ou_pymc.kernels.methods import VALUE, compute_log_likelihood, simulate_traits
from ou_pymc.layout import build_forest, collect_regimes
from ou_pymc.likelihoods import residuals
from ou_pymc.model.support import Operation, check_support
from ou_pymc.parameters.slopes import PREDICTOR_PARAMETER_NAMES, decompose_covariance

if TYPE_CHECKING:
    from ou_pymc.model.model import Model
    from ou_pymc.model.multivariate_evaluation import MultivariateEvaluator

type Params = Mapping[str, Any]


def read_params(model: "Model", params: Params) -> dict[str, np.ndarray]:
    """One draw of a univariate model. Omitted parameters of latent predictors are at their maximum for those alone."""
    params, latent_count = dict(params), model.terms.latent
    if latent_count and not {"predictor_x0", "predictor_sigma2"} <= params.keys():
        estimates = model.predictors_alone.maximize().params
        params = {name: value for name, value in estimates.items() if name in PREDICTOR_PARAMETER_NAMES} | params
    if latent_count and not isinstance(matrix := params["predictor_sigma2"], Mapping | pd.Series):
        matrix = matrix * np.eye(latent_count) if isinstance(matrix, Real) else matrix
        params["predictor_sigma2"], partials = decompose_covariance("predictor_sigma2", matrix, latent_count)
        params |= {"predictor_correlation": partials} if partials.size else {}
    ignored_regimes = set(collect_regimes(model.histories.paintings)) - set(model.histories.regimes)
    draw = model.process.read_params(model.univariate_parameters.layout, params, ignored_regimes)
    if "within" in draw and not draw["within"].all():
        raise InputError("within must be above zero.")
    return draw


def _build_draws(model: "Model", params: Params, draw_count: int, rng: np.random.Generator) -> Draws:
    """`draw_count` draws at `params`, with the latent variables that are not given drawn from their prior."""
    if model.spec.events:
        from ou_pymc.latent.shifts.given import build_event_draws

        component: Any = model.event_component
        return build_event_draws(component, partial(read_params, model), params, draw_count, rng)
    members = rng.integers(len(model.histories.members), size=draw_count)
    return {**select_draws(read_params(model, params), np.zeros(draw_count, np.int64)), MEMBER: members}


def _read_multivariate_params(model: "Model", params: Params) -> "MultivariateEvaluator":
    from ou_pymc.model.multivariate_evaluation import MultivariateEvaluator

    if not (component := model.event_component):
        return MultivariateEvaluator.from_params(model, params)
    params = dict(params)
    if not isinstance(shifts := params.pop("shifts", None), Mapping):
        raise InputError(
            f"For {model.label} on these data, give shifts as {{clade: its change in each trait's optimum}}."
        )
    return MultivariateEvaluator.from_params(model, params).add_shifts(
        component.find_clade_nodes(shifts), list(shifts.values())
    )


def evaluate_log_likelihood(model: "Model", params: Params) -> float:
    """With shifts or jumps it is at one rate and given their branches. Sizes that are not given are marginalized."""
    check_support(model.spec, Operation.GIVEN_PARAMETERS)
    if model.is_multivariate:
        return _read_multivariate_params(model, params).compute_log_likelihood()
    if not (events := model.spec.events):
        return float(model.log_joint(read_params(model, params))[0])
    params = {f"{events.name}s": {}, **params}
    draw = _build_draws(model, params, 1, np.random.default_rng(0))
    if not isinstance(params[f"{events.name}s"], Mapping):
        return float(model.log_joint(draw)[0])
    # Known sizes add a constant to each tip, which is the difference of two simulations with the same seed.
    likelihood_data, chain_draws = model.build_chains(draw)[:2]
    unshifted = chain_draws._replace(sizes=0 * chain_draws.sizes, slope_shifts=0 * chain_draws.slope_shifts)
    tips = likelihood_data.tips.copy()
    shifted, baseline = (
        simulate_traits(likelihood_data, each, np.random.default_rng(0))[0] for each in (chain_draws, unshifted)
    )
    tips[VALUE] -= shifted - baseline
    value = compute_log_likelihood(likelihood_data._replace(tips=tips), chain_draws.p[0], np.empty(0))
    return float(value - np.sum(model.compute_predictor_density(draw)))


def simulate_at_params(model: "Model", params: Params, dataset_count: int, rng: np.random.Generator) -> np.ndarray:
    check_support(model.spec, Operation.GIVEN_PARAMETERS)
    if model.is_multivariate:
        return _read_multivariate_params(model, params).simulate(dataset_count, rng)
    return model.simulate(_build_draws(model, params, dataset_count, rng), rng)


def compute_statistics(model: "Model", params: Params, file_order: bool) -> pd.Series:
    """On the first tree or painting, without any shifts."""
    check_support(model.spec, Operation.GIVEN_STATISTICS)
    likelihood, (members, regimes) = model.likelihood, model.parameters.layout_histories
    leaves = likelihood.select_leaves(False)
    forest = build_forest(members[:1], regimes, model.data.tree.tips, leaves, file_order=file_order)[0]
    draws = likelihood.build_chain_draws(read_params(model, params))
    return (
        residuals.compute_statistics(likelihood.likelihood_data._replace(forest=forest), draws, signed=file_order)[0]
        .iloc[0]
        .rename(None)
    )
