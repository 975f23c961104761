"""The choice of a model's components from its spec. The vector kernels are imported only by models that use them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ou_pymc.core.spec import LikelihoodKind, ModelSpec
from ou_pymc.latent.base import LatentComponent
from ou_pymc.latent.history.component import RegimeHistory
from ou_pymc.latent.rates import RateShifts
from ou_pymc.likelihoods.base import Likelihood
from ou_pymc.likelihoods.univariate import UnivariateLikelihood
from ou_pymc.maximization.univariate import UnivariateMaximum
from ou_pymc.model.predictor_model import estimate_true_predictors
from ou_pymc.parameters.base import ParameterSet
from ou_pymc.parameters.custom import CustomParameters
from ou_pymc.parameters.marginals import select_trait_priors
from ou_pymc.parameters.multivariate import MultivariateParameters
from ou_pymc.parameters.univariate import UnivariateParameters
from ou_pymc.summaries.base import Summary
from ou_pymc.summaries.custom import CustomSummary, MultivariateCustomSummary
from ou_pymc.summaries.multivariate import MultivariateSummary
from ou_pymc.summaries.univariate import UnivariateSummary

if TYPE_CHECKING:
    from ou_pymc.model.model import Model


def build_parameters(model: "Model") -> ParameterSet:
    if model.spec.outline:
        return CustomParameters(model.spec)
    return (
        MultivariateParameters(model.spec, model.marginals)
        if model.is_multivariate
        else UnivariateParameters(model.spec)
    )


def build_likelihood(model: "Model") -> Likelihood:
    spec = model.spec
    if spec.likelihood_kind is LikelihoodKind.MULTIVARIATE:
        from ou_pymc.likelihoods.multivariate import MultivariateLikelihood

        return MultivariateLikelihood(spec, model.parameters)
    if spec.likelihood_kind is LikelihoodKind.REGRESSION:
        from ou_pymc.likelihoods.regression import RegressionLikelihood

        return RegressionLikelihood(spec, model.parameters, estimate_true_predictors(model))
    return UnivariateLikelihood(spec, model.parameters)


def build_latent_components(model: "Model") -> tuple[LatentComponent, ...]:
    components: list[LatentComponent] = [RegimeHistory(model.likelihood)] if model.histories.sampled else []
    if model.spec.events:
        rates = RateShifts(model.likelihood)
        if model.is_multivariate:
            from ou_pymc.latent.optima.component import SharedOptima

            components.append(SharedOptima(model.multivariate_likelihood, rates))
        else:
            from ou_pymc.latent.shifts.component import BranchShifts

            components.append(BranchShifts(model.likelihood, rates))
        components += [rates] if rates.probability else []
    return tuple(components)


def build_summary(model: "Model") -> Summary:
    if model.spec.outline:
        return MultivariateCustomSummary(model) if model.is_multivariate else CustomSummary(model)
    return MultivariateSummary(model) if model.is_multivariate else UnivariateSummary(model)


def get_maximum_type(spec: ModelSpec) -> Any:
    if spec.likelihood_kind is not LikelihoodKind.MULTIVARIATE:
        return UnivariateMaximum
    from ou_pymc.maximization.multivariate import MultivariateMaximum

    return MultivariateMaximum


def iterate_marginal_specs(spec: ModelSpec) -> Iterator[ModelSpec]:
    """For each trait, the univariate spec with that trait's priors and the reconstruction of any sampled history."""
    hypothesis, histories = spec.hypothesis, replace(spec.histories, sampled=None)
    for name, trait in zip(spec.data.traits, spec.data.each, strict=True):
        marginal = replace(hypothesis, priors=select_trait_priors(hypothesis.priors, spec.data.traits, name))
        yield ModelSpec(marginal, trait, histories, spec.terms, noisy=spec.noisy, step=trait.step if spec.step else 0.0)
