"""The hypotheses whose process declares its parameters. The samplers and the PyMC model follow from those."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

from ou_pymc.core.defaults import DefaultPriors
from ou_pymc.core.histories import Histories, Regimes, Sampled, Stochastic
from ou_pymc.core.spec import LikelihoodKind, ModelSpec
from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.hypotheses.base import Hypothesis, require_dataset
from ou_pymc.hypotheses.covariates import (
    CovariateSource,
    add_covariates,
    convert_regimes_to_source,
    list_source_columns,
    validate_sources,
)
from ou_pymc.layout import get_root_code
from ou_pymc.model.guided_maps import build_guided_model
from ou_pymc.model.model import Model
from ou_pymc.model.support import check_support
from ou_pymc.parameters.declaration import ParameterSpec
from ou_pymc.parameters.slopes import BETA, BETA_BY_REGIME, PREDICTOR_PARAMETERS
from ou_pymc.parameters.standard import NOISE, WITHIN
from ou_pymc.phylo import Dataset, Painting
from ou_pymc.phylo.predictors import Predictors, build_predictors, get_source_columns
from ou_pymc.processes.base import Process
from ou_pymc.processes.brownian import ConstantRateProcess

MIN_MAP_COUNT = 60  # for a column on a sample of trees


class FrozenDict(dict):
    """An immutable, hashable dict, so that a hypothesis is hashable."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple:
        return FrozenDict, (dict(self),)

    def _raise_immutable(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("A hypothesis cannot be changed. Make another, or use with_priors.")

    __setitem__ = __delitem__ = __ior__ = update = pop = popitem = clear = setdefault = _raise_immutable


def freeze_mapping(value: Any) -> Any:
    return (
        FrozenDict({key: freeze_mapping(item) for key, item in value.items()}) if isinstance(value, Mapping) else value
    )


def normalize_names(names: Any) -> tuple[str, ...]:
    """Convert one name, a sequence of names or None to a tuple of unique strings."""
    return tuple(dict.fromkeys(map(str, [names] if isinstance(names, str | int) else names or ())))


def _flatten_prior(prior: Any) -> list[Any]:
    return (
        [part for value in prior.values() for part in _flatten_prior(value)] if isinstance(prior, Mapping) else [prior]
    )


@dataclass(frozen=True)
class BuiltinHypothesis(Hypothesis):
    """The arguments that every built-in hypothesis has. `OU` describes them."""

    _: KW_ONLY
    priors: Mapping[str, Any] = field(default_factory=FrozenDict)
    defaults: DefaultPriors = field(default_factory=DefaultPriors)
    noise: bool | None = None
    predictors: tuple[str, ...] = ()
    predictor_covariates: tuple[CovariateSource, ...] = ()
    independent: bool = False

    process_type: ClassVar[type[Process]]
    if TYPE_CHECKING:  # Fields of some hypotheses and constants of others.
        regimes: Any = field(init=False)
        merge: Mapping[Any, str] = field(init=False)
        root: str = field(init=False)
        tracks: tuple[str, ...] = field(init=False)
        vary: tuple[str, ...] = field(init=False)
        pull: str = field(init=False)
        sampled: bool = field(init=False)
    else:
        tracks = vary = ()
        root, pull, sampled = "free", "shared", True

    def __post_init__(self) -> None:
        self._set_fields(priors=freeze_mapping(self.priors or {}), predictors=normalize_names(self.predictors))
        self._set_fields(predictor_covariates=validate_sources(self.predictor_covariates))
        if self.predictor_covariates and not (self.predictors or self.tracks):
            raise InputError("predictor_covariates needs a predictor. Give predictors or tracks, or leave it out.")
        if "beta" in self.vary and not (self.predictors or self.tracks):
            raise InputError("There are no slopes to vary. Name some predictors, or leave 'beta' out of vary.")
        if self.root is not None:
            get_root_code(self.root)
        if self.noise not in (None, True, False):
            raise InputError(
                f"noise is True, False or None, not {self.noise!r}. To fix it, use priors={{'noise': ...}}."
            )
        forms, names_by_parameter = self.forms if self.all_priors else {}, {}  # type: ignore[var-annotated]
        for name, prior in self.all_priors.items():
            if name not in forms:
                raise InputError(
                    f"{self.label} has no {name} to put a prior on. It has {format_list(list(forms), 20)}."
                )
            if (other := names_by_parameter.setdefault(forms[name], name)) != name:
                raise InputError(f"Priors on {other} and on {name} are two priors on one thing. Keep one.")
            for part in _flatten_prior(prior):
                if not (isinstance(part, Real) or hasattr(part, "owner")):
                    raise InputError(
                        f"The prior on {name} is {part!r}. Give a number or a PyMC distribution, such as "
                        "pm.LogNormal.dist(0, 1)."
                    )

    def _set_fields(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _validate_vary(self, *allowed_names: str) -> None:
        self._set_fields(vary=tuple(sorted(normalize_names(self.vary))))
        if invalid_names := set(self.vary) - set(allowed_names):
            raise InputError(
                f"{invalid_names.pop()!r} cannot be in vary. Name {format_list(list(map(repr, allowed_names)))}."
            )

    @property
    def process(self) -> Process:
        return self.process_type(self)

    @property
    def slopes_by_regime(self) -> bool:
        return "beta" in self.vary and self.regimes is not None

    def list_parameters(
        self, data: Dataset | None, noisy: bool, terms: Predictors | None = None, noisy_predictors: bool = False
    ) -> list[ParameterSpec]:
        """Return the parameters for `data` or, if it is None, every parameter that the hypothesis could have."""
        process_parameters = self.process.list_parameters(data)
        predictor_names = terms.labels if terms else self.predictors + self.tracks
        latent_count = terms.latent if terms else 2 * bool(predictor_names)
        is_included = {
            "root": latent_count,
            "rate": latent_count,
            "correlation": latent_count > 1,
            "noise": latent_count and noisy_predictors,
        }
        is_included["covariates"] = terms.conditioned if terms else latent_count
        leading_parameters = [PREDICTOR_PARAMETERS[kind] for kind in PREDICTOR_PARAMETERS if is_included[kind]]
        # The slopes' priors depend on alpha.
        if process_parameters[0].role == "alpha" and (self.tracks or self.slopes_by_regime):
            leading_parameters.append(process_parameters.pop(0))
        slopes = [BETA_BY_REGIME if self.slopes_by_regime else BETA] if predictor_names else []
        replicates = [WITHIN] if data is None or data.counts is not None else []
        return [*leading_parameters, *slopes, *process_parameters, *([NOISE] if noisy else []), *replicates]

    @property
    def forms(self) -> dict[str, str]:
        """A map from each name that accepts a prior to the name of its parameter."""
        parameters = self.list_parameters(None, self.noise is not False, None, self.noise is not False)
        return {name: parameter.name for parameter in parameters for name in parameter.forms}

    def terms(self, data: Dataset) -> Predictors:
        return (
            build_predictors(data, self.predictors, self.tracks)
            if self.predictors or self.tracks
            else Predictors.from_columns(data, ())
        )

    @property
    def all_priors(self) -> Mapping[str, Any]:
        return self.priors

    @property
    def column(self) -> str | int | None:
        """The column of tip states that the regimes come from, if they do."""
        regimes = self.regimes.column if isinstance(self.regimes, Stochastic) else self.regimes
        return regimes if isinstance(regimes, str | int) else None

    def columns(self, data: Dataset) -> list[str | int]:
        """A painting is checked against any column that has its regimes."""
        paintings = self.regimes if isinstance(self.regimes, tuple) else [self.regimes]
        checked = {s.column for p in paintings if isinstance(p, Painting) for s in data.columns_with(p.present_names)}
        return [
            *get_source_columns(data, self.predictors + self.tracks),
            *list_source_columns(data, self.predictor_covariates),
            *([] if self.column is None else [self.column]),
            *sorted(checked),
        ]

    @property
    def label(self) -> str:
        regime_suffix = "" if self.regimes is None else f"({'painted' if self.column is None else self.column})"
        suffixes = {"+tracking": self.tracks, "+slopes": "beta" in self.vary, "+noise": self.noise}
        suffixes |= {f" pull={self.pull}": self.pull != "shared", " independent": self.independent}
        return (
            f"{type(self).__name__}{regime_suffix}{''.join(suffix for suffix, applies in suffixes.items() if applies)}"
        )

    def takes_prior(self, name: str) -> bool:
        return name in self.forms

    def with_priors(self, **priors: Any) -> Self:
        forms = self.forms
        replaced = {forms.get(name) for name in priors}
        return replace(self, priors={k: v for k, v in self.priors.items() if forms[k] not in replaced} | priors)

    def with_defaults(self, change: DefaultPriors | Mapping[str, float]) -> Self:
        if isinstance(change, Mapping):
            change = replace(
                self.defaults, **{name: getattr(self.defaults, name) * factor for name, factor in change.items()}
            )
        return replace(self, defaults=change)

    def list_covariate_sources(self, data: Dataset) -> tuple[CovariateSource, ...]:
        """The regimes before any merging, the predictors and `predictor_covariates`."""
        regimes = [] if self.regimes is None else [convert_regimes_to_source(data, self.regimes)]
        return *regimes, *self.predictors, *self.tracks, *self.predictor_covariates

    def share_predictor_model(self, data: Dataset, others: Iterable[Any]) -> Self:
        require_dataset(data)
        if not (self.predictors or self.tracks) or not self.terms(data).latent:
            return self
        rivals = [other for other in others if isinstance(other, BuiltinHypothesis) and other is not self]
        sources = dict.fromkeys(source for rival in rivals for source in rival.list_covariate_sources(data))
        present = self.list_covariate_sources(data)
        added = [source for source in sources if source not in present]
        return replace(self, predictor_covariates=(*self.predictor_covariates, *added)) if added else self

    def bind(self, data: Dataset, guided: bool = True) -> Model:
        require_dataset(data)
        is_noisy_by_default = self.process.is_noise_identifiable(data) or any(
            name in self.priors for name in NOISE.forms
        )
        options = {
            "noisy": is_noisy_by_default if self.noise is None else self.noise,
            "noisy_predictors": self.noise is not False,
        }
        step = 0.0 if self.noise is False else data.step
        return self._build_model(data, self.get_posterior_regimes(data), guided, step=step, **options)

    def classical(self, data: Dataset, guided: bool = True) -> Model:
        return self.bind_params(data, {}, guided)

    def bind_params(self, data: Dataset, params: Mapping[str, Any], guided: bool = False) -> Model:
        """There is noise if `noise=True`, or if the priors or `params` have a value for it."""
        require_dataset(data)
        has_value = "noise" in params or any(isinstance(self.priors.get(name), Real) for name in NOISE.forms)
        options = {"noisy": has_value if self.noise is None else self.noise, "noisy_predictors": bool(self.noise)}
        options["noisy_predictors"] |= "predictor_noise" in params or "predictor_noise" in self.priors
        return self._build_model(data, self.regimes, guided, **options)

    def get_posterior_regimes(self, data: Dataset) -> Regimes | Sampled:
        """The regimes of a Bayesian fit, which may allow for the uncertainty of their history."""
        return self.regimes

    def _build_model(self, data: Dataset, regimes: Regimes | Sampled, guided: bool, **options: Any) -> Model:
        if guided and isinstance(regimes, Stochastic) and regimes.guided and len(data.each) == 1:
            return _build_guided_model(self, data, regimes, **options)
        histories, terms = Histories.from_regimes(data, regimes, self.merge), self.terms(data)
        if terms.latent:  # Without predictor noise, a tracked predictor is Brownian, as in Hansen et al. (2008).
            conditioned_count = terms.latent - (0 if options["noisy_predictors"] else terms.tracked)
            terms = add_covariates(data, terms, self.list_covariate_sources(data), conditioned_count)
        spec = self.build_spec(data, histories, replace(terms, whitened=True) if terms.labels else terms, **options)
        check_support(spec)
        return Model(spec)

    def select_likelihood(self, data: Dataset, terms: Predictors) -> LikelihoodKind:
        if len(data.each) > 1:
            return LikelihoodKind.MULTIVARIATE
        has_vector_state = terms.latent or ("beta" in self.vary and not terms.added)
        return LikelihoodKind.REGRESSION if has_vector_state else LikelihoodKind.UNIVARIATE

    def build_spec(self, data: Dataset, histories: Histories, terms: Predictors, **options: Any) -> ModelSpec:
        """`options` are the other fields of `ModelSpec`."""
        histories = self.process.select_regimes(histories, data)
        return ModelSpec(self, data, histories, terms, likelihood_kind=self.select_likelihood(data, terms), **options)

    @staticmethod
    def build_brownian_regression(predictors: tuple[str, ...], priors: Mapping[str, Any]) -> BuiltinHypothesis:
        """Return the placeholder hypothesis for the trait in the model of the latent predictors alone."""
        return BrownianRegression(predictors=predictors, priors=priors)


@lru_cache(maxsize=4)
def _build_guided_model(hypothesis: BuiltinHypothesis, data: Dataset, maps: Stochastic, **options: Any) -> Model:
    """Cached, so that a loop over `loglik` draws its paintings once."""
    return build_guided_model(hypothesis._build_model(data, maps, False, **options))


@dataclass(frozen=True)
class PaintedHypothesis(BuiltinHypothesis):
    """A hypothesis that may have regimes."""

    regimes: Regimes = None
    _: KW_ONLY
    merge: Mapping[Any, str] = field(default_factory=FrozenDict)

    def __post_init__(self) -> None:
        self._set_fields(merge=FrozenDict(self.merge or {}))
        if isinstance(self.regimes, list | tuple) and {type(item) for item in self.regimes} == {Painting}:
            self._set_fields(regimes=tuple(self.regimes))
        elif not isinstance(self.regimes, str | int | Painting | Stochastic | None):
            raise InputError(
                f"Regimes cannot be a {type(self.regimes).__name__}. Give a column's name, a Painting (see "
                "ou.read_painting) or a list of Paintings."
            )
        if self.vary and self.regimes is None:
            raise InputError("There are no regimes for anything to vary among. Give regimes, or no vary.")
        if self.merge and self.regimes is None:
            raise InputError("There are no regimes to merge. Name their column or give a painting.")
        super().__post_init__()

    def get_posterior_regimes(self, data: Dataset) -> Regimes | Sampled:
        if not self.process.has_ancestors:  # The likelihood depends only on the tips' regimes.
            return self.regimes
        maps = self.regimes
        if self.column is not None and not isinstance(maps, Stochastic) and not data.known_history(self.column):
            maps = Stochastic(self.column, size=max(MIN_MAP_COUNT, len(data.trees)))
        if not (self.sampled and isinstance(maps, Stochastic) and maps.guided):
            return self.regimes
        if len(data.trees) == 1:
            return Sampled(maps.column, maps.model, maps.order)
        return maps if len(data.each) == 1 else self.regimes


@dataclass(frozen=True)
class UnpaintedHypothesis(BuiltinHypothesis):
    """A hypothesis without regimes."""

    if not TYPE_CHECKING:
        regimes = None
        merge = FrozenDict()


@dataclass(frozen=True)
class BrownianRegression(UnpaintedHypothesis):
    process_type = ConstantRateProcess
