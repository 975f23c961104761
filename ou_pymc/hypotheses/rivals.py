"""The neutral alternative models that `compare` adds to test the best-ranked hypothesis."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ou_pymc.core.defaults import DefaultPriors
from ou_pymc.hypotheses.brownian import BM
from ou_pymc.hypotheses.builtin import BuiltinHypothesis, PaintedHypothesis
from ou_pymc.hypotheses.difference import Difference
from ou_pymc.hypotheses.independent import NP
from ou_pymc.hypotheses.log_scale import LogScale
from ou_pymc.hypotheses.ornstein_uhlenbeck import OU
from ou_pymc.hypotheses.pagel import Lambda
from ou_pymc.hypotheses.variable_rates import VariableRates
from ou_pymc.model.model import Model
from ou_pymc.parameters.standard import MAX_COUPLED_TRAITS
from ou_pymc.phylo.predictors import suggest_log_term
from ou_pymc.processes.brownian import can_take_logarithm

type RivalFactory = Callable[..., BuiltinHypothesis]  # called with `predictors=`


def match_predictor_models(models: Mapping[str, Model], classical: bool) -> dict[str, Model]:
    """Rebind each of `models` whose latent predictors lack a covariate that another has. Returns only those."""
    hypotheses, matched = [model.hypothesis for model in models.values()], {}
    for name, model in models.items():
        if _is_builtin(model) and model.terms.latent:
            hypothesis = model.hypothesis.share_predictor_model(model.data, hypotheses)
            bind = hypothesis.classical if classical else hypothesis.bind
            if len(bind(model.data, guided=False).terms.covariates) > len(model.terms.covariates):
                matched[name] = bind(model.data)
    return matched


def build_noise_rivals(models: Sequence[Model], classical: bool) -> list[Model]:
    """Return BM with tip noise, unless one of `models` is equivalent to it or `models[0]` is plain BM."""
    plain_bm_models = [model for model in _select_comparable(models) if _is_plain_bm(model)]
    if models[0] in plain_bm_models or any(map(_equals_bm_with_noise, _select_comparable(models))):
        return []
    return _bind_rivals([partial(BM, noise=True)], [models[0], *plain_bm_models, *models], classical)


def bind_noisy_variant(model: Model, others: Sequence[Model], classical: bool) -> Model | None:
    """`model` with `noise=True`. None if it has tip noise, cannot identify any, or that variant is among `others`."""
    if not _is_builtin(model) or model.spec.noisy or not model.process.is_noise_identifiable(model.data):
        return None
    comparable = [
        other
        for other in _select_comparable([model, *others])
        if other.summary.properties.has_independent_traits == model.summary.properties.has_independent_traits
    ]
    if any(other.spec.noisy and is_same_process(model, other) for other in comparable):
        return None
    if _is_plain_bm(model) and any(map(_equals_bm_with_noise, comparable)):
        return None
    hypothesis = replace(model.hypothesis, noise=True)
    return hypothesis.classical(model.data) if classical else hypothesis.bind(model.data)


def is_nested_bm_with_noise(model: Model, variant: Model) -> bool:
    """Whether `model` is Brownian motion with tip noise, and so a limit of the noisy `variant` of another model."""
    comparable = (
        _select_comparable([variant, model])[1:]
        if model.summary.properties.has_independent_traits == variant.summary.properties.has_independent_traits
        else []
    )
    return any(map(_equals_bm_with_noise, comparable))


def is_same_process(first: Model, second: Model) -> bool:
    """Whether two built-in models differ at most in their tip noise and their priors' distributions."""
    if not (_is_builtin(first) and _is_builtin(second)):
        return False
    ignored: dict[str, object] = {"noise": None, "priors": {}, "defaults": DefaultPriors(), "predictor_covariates": ()}
    one, other = (replace(model.hypothesis, **ignored) for model in (first, second))
    return one == other and first.declared_parameters.fixed == second.declared_parameters.fixed


def is_unmerged_rival(model: Model) -> bool:
    return isinstance(model.hypothesis, Difference) and model.hypothesis.unmerged


def _is_builtin(model: Model) -> bool:
    return isinstance(model.hypothesis, BuiltinHypothesis)


def _is_plain_bm(model: Model) -> bool:
    return model.process.list_parameters(None) == BM().process.list_parameters(None)


def _equals_bm_with_noise(model: Model) -> bool:
    """Without fossils, Pagel's lambda is a reparameterization of BM with tip noise."""
    if isinstance(model.hypothesis, Lambda):
        return not model.data.has_fossils and ("lam", 0) not in model.declared_parameters.fixed
    return model.spec.noisy and _is_plain_bm(model)


def build_reversion_rivals(models: Sequence[Model]) -> list[Model]:
    """Return the applicable neutral alternatives to `models[0]` that no noisy model in `models` already covers."""
    data, histories = models[0].data, models[0].histories
    groups, rivals = histories.first.tip_regimes, list[RivalFactory]()
    slopes = ("beta",) if models[0].summary.properties.has_varying_slopes else ()
    if len(data.trees) == 1 and len(data.traits) <= MAX_COUPLED_TRAITS:
        rivals.append(partial(VariableRates, vary=() if histories.paintings else slopes))
    if groups[list(data.species)].nunique() > 1:
        rivals.append(partial(Difference, groups=groups.to_dict(), vary=slopes))
    if isinstance(hypothesis := models[0].hypothesis, PaintedHypothesis) and hypothesis.merge:
        unmerged = replace(hypothesis, merge={}, priors={}).classical(data, guided=False).histories.first.tip_regimes
        if unmerged[list(data.species)].nunique() > groups[list(data.species)].nunique():
            rivals.append(partial(Difference, groups=unmerged.to_dict(), vary=slopes, unmerged=True))
    if isinstance(hypothesis, OU) and set(hypothesis.vary) - {"beta"}:
        rivals.append(partial(BM, hypothesis.regimes, merge=hypothesis.merge, sampled=hypothesis.sampled))
    if data.has_fossils:
        rivals.append(partial(BM, trend=True))
    if any(map(can_take_logarithm, data.each)):
        rivals.append(
            lambda predictors: LogScale(predictors=tuple(suggest_log_term(data, text) for text in predictors))
        )
    tested_explanations = {
        explanation
        for model in _select_comparable(models)
        if model.spec.noisy
        for explanation in model.summary.properties.neutral_explanations
    }
    return [
        rival
        for rival in _bind_rivals(rivals, models, False)
        if not tested_explanations.issuperset(rival.summary.properties.neutral_explanations)
    ]


def build_first_tree_models(models: Sequence[Model]) -> list[Model]:
    """For a sample of trees, return `models[0]` and `VariableRates`, which needs one tree, on the first tree."""
    leader = models[0]
    if len(leader.data.trees) == 1 or not isinstance(hypothesis := leader.hypothesis, BuiltinHypothesis):
        return []
    if isinstance(hypothesis, PaintedHypothesis) and hypothesis.regimes is not None and hypothesis.column is None:
        aligned = leader.data.align(hypothesis.regimes)  # type: ignore[arg-type]
        paintings = [painting for painting in aligned if painting.tree is leader.data.tree]
        hypothesis = replace(hypothesis, regimes=paintings)
    first_tree_model = hypothesis.bind(replace(leader.data, trees=leader.data.trees[:1]))
    return [first_tree_model, *_bind_rivals([VariableRates], [first_tree_model, *models], False)]


def _get_predictors(model: Model) -> tuple[str, ...]:
    return model.hypothesis.predictors + model.hypothesis.tracks if _is_builtin(model) else ()


def _select_comparable(models: Sequence[Model]) -> list[Model]:
    """Return the built-in models that have the same predictors as `models[0]`."""
    return [
        model
        for model in models
        if _is_builtin(model) and set(_get_predictors(model)) == set(_get_predictors(models[0]))
    ]


def _bind_rivals(rivals: Sequence[RivalFactory], models: Sequence[Model], classical: bool) -> list[Model]:
    """Bind `rivals` with the predictors of `models[0]` and the priors of the comparable models."""
    others, data = [model.hypothesis for model in _select_comparable(models)], models[0].data
    labels = models[0].terms.labels if _is_builtin(models[0]) else ()
    hypotheses = [_inherit_priors(rival(predictors=_get_predictors(models[0])), others, labels) for rival in rivals]
    hypotheses = (
        [replace(rival, independent=True) for rival in hypotheses]
        if models[0].summary.properties.has_independent_traits
        else hypotheses
    )
    hypotheses = [rival.share_predictor_model(data, [model.hypothesis for model in models]) for rival in hypotheses]
    bound_models = [rival.classical(data) if classical else rival.bind(data) for rival in hypotheses]
    return [model for model in bound_models if model.summary.response == models[0].summary.response]


def _inherit_priors(
    rival: BuiltinHypothesis, others: Sequence[BuiltinHypothesis], labels: Sequence[str]
) -> BuiltinHypothesis:
    """Return `rival` with the applicable user priors of `others`. Earlier hypotheses take precedence."""
    if isinstance(rival, LogScale):  # Priors in the trait's units do not apply.
        return rival.with_defaults(replace(others[0].defaults, centre=None, spread=None)) if others else rival
    for hypothesis in reversed(others):
        forms = rival.forms
        shared_priors = {
            name: prior
            for name, prior in hypothesis.priors.items()
            # A rate by regime has no counterpart, and NP's sigma2 is a variance, not a rate.
            if name in forms
            and not (forms[name] == "sigma2" and (isinstance(prior, Mapping) or isinstance(hypothesis, NP)))
        }
        if hypothesis.tracks or hypothesis.slopes_by_regime:  # Its slopes are optimal ones.
            shared_priors.pop("beta", None)
        if isinstance(rival, Difference) and not isinstance(shared_priors.get("beta", {}), Mapping):
            shared_priors["beta"] = dict.fromkeys(labels, shared_priors["beta"])
        rival = rival.with_priors(**shared_priors).with_defaults(hypothesis.defaults)
    return rival
