"""Sampling a model's posterior, and estimating its marginal likelihood."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from ou_pymc.core.draws import MEMBER, Draws, Sample, count_draws, draw_members, flatten_chains
from ou_pymc.core.settings import Settings, Stream
from ou_pymc.core.spec import LikelihoodKind
from ou_pymc.core.types import Evidence
from ou_pymc.model import custom_posterior
from ou_pymc.phylo import Dataset
from ou_pymc.samplers.gibbs import sample_gibbs

if TYPE_CHECKING:
    import xarray as xr

    from ou_pymc.model.model import Model

# Hypotheses on one data set share the evidence of their predictors.
_PREDICTOR_EVIDENCES: WeakKeyDictionary[Dataset, dict[Any, Evidence]] = WeakKeyDictionary()


def sample_posterior(model: "Model", settings: Settings, initial_sample: Sample | None = None) -> Sample:
    """By Gibbs sampling if there are latent components, and otherwise by NUTS."""
    outline = model.spec.outline
    if settings.prior_only and model.spec.likelihood_kind is LikelihoodKind.REGRESSION:  # Conditional on predictors.
        return sample_posterior(model.without(np.arange(model.data.n)), replace(settings, prior_only=False))
    if outline:
        model.validate(settings.prior_only)
    if component := model.gibbs_component:
        return sample_gibbs(component, settings, initial_sample)
    if outline and outline.nuts_obstacle:
        return read_posterior(model, *custom_posterior.sample_with_pymc(model, settings), settings)
    from ou_pymc.samplers.nuts import sample_nuts

    def collect_sample(u: np.ndarray, stats: Mapping[str, np.ndarray]) -> Sample:
        return _build_sample(model, model.parameters.to_draws(flatten_chains(u)), stats, settings)

    return sample_nuts(model.parameters.build_target(model, settings.prior_only), settings, collect_sample)


def read_posterior(
    model: "Model", posterior: "xr.Dataset", stats: Mapping[str, np.ndarray], settings: Settings
) -> Sample:
    if component := model.gibbs_component:
        return component.read_posterior(posterior, stats, settings)
    return _build_sample(model, model.parameters.read_posterior(posterior), stats, settings)


def _build_sample(model: "Model", draws: Draws, stats: Mapping[str, np.ndarray], settings: Settings) -> Sample:
    convergence = model.parameters.assess_convergence(draws, stats, settings.chains)
    return add_members(model, Sample(settings.chains, draws, convergence, stats), settings)


def add_members(model: "Model", sample: Sample, settings: Settings) -> Sample:
    """`sample` with each draw's tree or painting, drawn from its conditional if there are several."""
    member_count = len(model.histories.members)
    if member_count == 1 or MEMBER in sample.draws:
        return sample
    if settings.prior_only:
        weights = np.full((count_draws(sample.draws), member_count), 1 / member_count)
    else:
        weights = model.likelihood.compute_member_weights(sample.draws)
    draws = {**sample.draws, MEMBER: draw_members(weights, settings.rng(Stream.MEMBERS))}
    return replace(sample, draws=draws, averages={**sample.averages, MEMBER: sample.by_chain(weights).mean(1)})


def estimate_evidence(model: "Model", sample: Sample, settings: Settings) -> Evidence:
    """The joint evidence, divided by that of whatever the traits are conditioned on."""
    if model.spec.outline:
        normalizer = custom_posterior.estimate_normalizer(model, settings)
    else:
        _require_normalized_priors(model.hypothesis.all_priors)
        normalizer = _estimate_predictor_evidence(model, sample, settings) if model.terms.latent else Evidence(0.0, 0.0)
    joint = _estimate_joint_evidence(model, sample, settings)
    evidence = Evidence(joint.log - normalizer.log, float(np.hypot(joint.error, normalizer.error)))
    if model.spec.outline:
        custom_posterior.require_precise_evidence(model, sample, evidence)
    return evidence


def _require_normalized_priors(priors: Mapping[str, Any]) -> None:
    """Check each PyMC distribution in the nested `priors`. PyMC is imported only if there is one."""
    for name, prior in priors.items():
        if isinstance(prior, Mapping):
            _require_normalized_priors(prior)
        elif hasattr(prior, "owner"):
            from ou_pymc.pymc_ops.normalization import require_normalized

            require_normalized(name, prior)


def _estimate_joint_evidence(model: "Model", sample: Sample, settings: Settings) -> Evidence:
    if component := model.gibbs_component:
        log, error = component.estimate_evidence(sample, settings)
    else:
        from ou_pymc.samplers.bridge import estimate_student_t_bridge

        u = sample.by_chain(model.parameters.compute_coordinates(sample.draws))
        log, error = estimate_student_t_bridge(
            u, partial(model.parameters.compute_log_posterior, model), settings.rng(Stream.EVIDENCE)
        )
    return Evidence(log + model.log_constant, float(np.hypot(error, model.histories.log_weight_error)))


def _estimate_predictor_evidence(model: "Model", sample: Sample, settings: Settings) -> Evidence:
    predictor_model, cache = model.predictors_alone, _PREDICTOR_EVIDENCES.setdefault(model.data, {})
    if not predictor_model.declared_parameters.priors.free:
        return Evidence(float(model.compute_predictor_density(sample.draws)[0]), 0.0)
    covariates = model.terms.conditioned, predictor_model.likelihood.likelihood_data.covariates.tobytes()
    if (key := (predictor_model.hypothesis, covariates, model.spec.noisy_predictors, settings.seed)) not in cache:
        quiet_settings = Settings(settings.seed, progress=False)
        cache[key] = _estimate_joint_evidence(
            predictor_model, sample_posterior(predictor_model, quiet_settings), quiet_settings
        )
    return cache[key]
