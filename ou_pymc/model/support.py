"""The one table of which features and operations do not combine. Every other pair does.

`docs/combinations.md` and the conformance cases are generated from it.
"""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from ou_pymc.core.spec import LikelihoodKind, ModelSpec
from ou_pymc.display import format_list
from ou_pymc.errors import Unsupported
from ou_pymc.parameters.standard import MAX_COUPLED_TRAITS

MAX_TRAITS = {"shared": 30, "each": 12, "symmetric": 10, "full": 8}  # by `pull`
MAX_SHIFTING_SLOPES = 3
EVENT_SCALE_NAMES = "theta", "shift_sd", "jump_sd"


class Feature(Enum):
    """A property of a hypothesis on a data set. The value is its description in the manual."""

    ONE_TRAIT = "one trait"
    MULTIPLE_TRAITS = "several traits"
    MULTIPLE_TREES = "a sample of trees"
    REPLICATES = "`replicates=True`"
    NO_COLUMN = "a painting, or no regimes"
    UNSAMPLED = "`sampled=False`"
    PULL = "`pull=`"
    INDEPENDENT = "`independent=True`"
    TRACKS = "`tracks=`"
    LATENT_PREDICTORS = "predictors with errors or gaps"
    VARYING_SLOPES = '`vary="beta"`'
    UNIVARIATE_PROCESS = "`EB` or `Lambda`"
    NO_ANCESTORS = "`NP`"
    SHIFTS = "`Shifts`"
    JUMPS = "`VariableRates`"
    CONVERGENT = "`convergent=True`"
    NO_RATE_SHIFTS = "`rates=0`"
    DISPERSION = "`dispersion=`"
    EVENT_PRIORS = "a prior on `theta`, `shift_sd` or `jump_sd` of `Shifts` or `VariableRates`"
    LOG_SCALE = "the rival `BM on logs`"
    CUSTOM = "`Custom`"


class Operation(Enum):
    MAXIMUM_LIKELIHOOD = "`fit_ml`"
    PYMC_MODEL = "`model`"
    GIVEN_PARAMETERS = "`loglik` or `simulate`"
    GIVEN_STATISTICS = "`contrast_statistics`"
    ANCESTORS = "`ancestors`"
    PREDICTION = "`predict`"


class Rule(NamedTuple):
    """No member of `first` combines with any member of `second`. `{label}` stands for the hypothesis."""

    first: tuple[Feature | Operation, ...]
    second: tuple[Feature, ...]
    reason: str
    alternative: str


class Limit(NamedTuple):
    """With `feature`, `get_count(spec)` may not exceed `maximum`."""

    description: str
    applies: Callable[[ModelSpec], bool]
    get_count: Callable[[ModelSpec], int]
    maximum: int
    message: str


F, EVENTS, MATRICES = Feature, (Feature.SHIFTS, Feature.JUMPS), (Feature.MULTIPLE_TRAITS, Feature.CONVERGENT)
RULES = (
    # Options that would have no effect
    Rule(
        (F.PULL, F.INDEPENDENT),
        (F.ONE_TRAIT,),
        "pull= and independent= relate traits to each other, so they have no effect on one trait.",
        "Leave the option out, or load a list of traits.",
    ),
    Rule(
        (F.UNSAMPLED,),
        (F.NO_COLUMN,),
        "sampled=False has no effect, since only the history of a column of tip states is ever sampled.",
        "Leave the option out.",
    ),
    Rule(
        (F.DISPERSION,),
        (F.NO_RATE_SHIFTS,),
        "dispersion= has no effect with rates=0, since it is the dispersion of the number of rate shifts.",
        "Leave the option out.",
    ),
    # Features
    Rule(
        (F.UNIVARIATE_PROCESS,),
        (F.MULTIPLE_TRAITS,),
        "{label} is for one trait.",
        "Choose one with data.with_trait, or use BM, OU or NP.",
    ),
    Rule(
        EVENTS,
        (F.MULTIPLE_TREES,),
        "Shifts are placed on the branches of one tree.",
        "Load the data with one tree.",
    ),
    Rule(
        (F.REPLICATES,),
        MATRICES,
        "With several traits or convergent=True, the likelihood takes species' means and not replicates.",
        "Load the species' means with their standard errors.",
    ),
    Rule(
        (F.TRACKS, F.LATENT_PREDICTORS, F.VARYING_SLOPES),
        MATRICES,
        "With several traits or convergent=True, predictors must be direct, with common slopes and without errors or "
        "gaps.",
        "Load such a predictor as one more trait: with pull='full' the others can follow it.",
    ),
    Rule(
        (F.EVENT_PRIORS,),
        MATRICES,
        "With several traits or convergent=True, theta, shift_sd or jump_sd takes no prior of its own, since its scale "
        "is relative to the rate matrix.",
        "Set the optima's with defaults=DefaultPriors(reach=...).",
    ),
    # Operations
    Rule(
        (Operation.MAXIMUM_LIKELIHOOD,),
        (F.SHIFTS,),
        "{label} has no maximum-likelihood fit, since its shifts are latent variables.",
        "Use ou.search_shifts, or ou.fit.",
    ),
    Rule(
        (Operation.MAXIMUM_LIKELIHOOD,),
        (F.JUMPS, F.CUSTOM),
        "{label} has no maximum-likelihood fit, since its priors are part of its definition.",
        "Use ou.fit.",
    ),
    Rule(
        (Operation.MAXIMUM_LIKELIHOOD, Operation.PYMC_MODEL, Operation.ANCESTORS, Operation.PREDICTION),
        (F.LOG_SCALE,),
        "{label} is only a rival.",
        "Load the trait with log=True, and fit ou.BM().",
    ),
    Rule(
        (Operation.ANCESTORS,),
        (F.NO_ANCESTORS,),
        "NP has no ancestors: its species are independent.",
        "Use a phylogenetic hypothesis.",
    ),
    Rule(
        (Operation.GIVEN_PARAMETERS, Operation.GIVEN_STATISTICS),
        (F.CUSTOM,),
        "{label} has no loglik and cannot simulate at given parameters, since only its own graph defines them.",
        "Use model(data).compile_logp() or pm.draw, or fit.predictive and adequacy on a fit.",
    ),
    Rule(
        (Operation.GIVEN_STATISTICS,),
        MATRICES,
        "Statistics at given parameters are for one trait, without convergent=True.",
        "Use adequacy on a fit.",
    ),
)
# The only rule on three items.
MULTIVARIATE_JUMP_RULE = Rule(
    (Operation.GIVEN_PARAMETERS,),
    (F.JUMPS, F.MULTIPLE_TRAITS),
    "{label} takes no given parameters with several traits.",
    "Use ou.fit, or BM.",
)


# The hypotheses that take each option that not all do.
OPTION_OWNERS = {
    **dict.fromkeys(("regimes", "merge"), ("BM", "OU", "NP")),
    "sampled": ("BM", "OU"),
    "trend": ("BM",),
    "root": ("OU", "Shifts"),
    "vary": ("OU", "NP", "Shifts", "VariableRates"),
    **dict.fromkeys(("tracks", "pull"), ("OU",)),
    **dict.fromkeys(("expected", "convergent"), ("Shifts",)),
    **dict.fromkeys(("rates", "dispersion"), ("Shifts", "VariableRates")),
    "jumps": ("VariableRates",),
    **dict.fromkeys(
        ("priors", "defaults", "noise", "predictors", "predictor_covariates", "independent"),
        ("BM", "OU", "NP", "EB", "Lambda", "Shifts", "VariableRates"),
    ),
}


def check_options(hypothesis_name: str, foreign_options: list[str]) -> None:
    """Raise `Unsupported` if another hypothesis takes one of `foreign_options`, which this one does not."""
    for option in filter(OPTION_OWNERS.__contains__, foreign_options):
        owners = format_list(OPTION_OWNERS[option], 9)
        raise Unsupported(f"{hypothesis_name} does not take {option}=. Leave it out, or use one of {owners}.")


def _count_traits(spec: ModelSpec) -> int:
    return len(spec.data.each)


def _limit_traits(pull: str) -> Limit:
    remedy = "Use fewer." if pull == "shared" else "Use fewer, or a shared pull."
    message = f"{{label}} takes at most {{maximum}} traits, not {{count}}. {remedy}"
    return Limit(
        f'Traits, with `pull="{pull}"`', lambda s: s.hypothesis.pull == pull, _count_traits, MAX_TRAITS[pull], message
    )


LIMITS = (
    *map(_limit_traits, MAX_TRAITS),
    Limit(
        "Traits of `Shifts` or `VariableRates`",
        lambda spec: spec.events is not None,
        _count_traits,
        MAX_COUPLED_TRAITS,
        "{label} takes at most {maximum} traits, not {count}. Use fewer.",
    ),
    Limit(
        "Slopes that shift or jump",
        lambda spec: spec.events is not None and spec.events.has_slope_shifts,
        lambda spec: len(spec.terms.labels),
        MAX_SHIFTING_SLOPES,
        "At most {maximum} slopes can shift, not {count}. Name fewer predictors.",
    ),
)


def find_features(spec: ModelSpec) -> list[Feature]:
    """A list, since it is short and hashing an `Enum` is slow."""
    if spec.outline:
        return [F.CUSTOM]
    hypothesis, data, process, predictors, events = spec.hypothesis, spec.data, spec.process, spec.terms, spec.events
    flags = [
        (F.ONE_TRAIT if len(data.each) == 1 else F.MULTIPLE_TRAITS, True),
        (F.MULTIPLE_TREES, len(data.trees) > 1),
        (F.REPLICATES, data.counts is not None),
        (F.NO_COLUMN, hypothesis.column is None),
        (F.UNSAMPLED, not hypothesis.sampled),
        (F.PULL, hypothesis.pull != "shared"),
        (F.INDEPENDENT, hypothesis.independent),
        (F.TRACKS, predictors.tracked),
        (F.LATENT_PREDICTORS, predictors.latent > predictors.tracked),
        (F.VARYING_SLOPES, "beta" in hypothesis.vary and not predictors.added),
        (F.UNIVARIATE_PROCESS, not process.supports_multiple_traits),
        (F.NO_ANCESTORS, not process.has_ancestors),
        (F.LOG_SCALE, process.is_transformed),
    ]
    if events:
        flags += [
            (F.JUMPS if events.is_jump else F.SHIFTS, True),
            (F.CONVERGENT, events.is_convergent),
            (F.NO_RATE_SHIFTS, not events.expected_rate_shifts),
            (F.DISPERSION, events.rate_dispersion not in (0, type(hypothesis).dispersion)),
            (F.EVENT_PRIORS, any(name in hypothesis.priors for name in EVENT_SCALE_NAMES)),
        ]
    return [feature for feature, is_present in flags if is_present]


_RULES_BY_ITEM = {item: [rule for rule in RULES if item in rule.first] for item in (*Feature, *Operation)}


def find_violation(features: list[Feature], operation: Operation | None = None) -> Rule | None:
    """The first rule that forbids `operation` on a model with `features` or, without one, the features themselves."""
    for item in [operation] if operation else features:
        for rule in _RULES_BY_ITEM[item]:
            if any(feature in features for feature in rule.second):
                return rule
    rule = MULTIVARIATE_JUMP_RULE
    return rule if operation in rule.first and all(feature in features for feature in rule.second) else None


def is_supported(spec: ModelSpec, operation: Operation) -> bool:
    return find_violation(find_features(spec), operation) is None


def raise_violation(rule: Rule | None, label: str) -> None:
    if rule:
        raise Unsupported(f"{rule.reason.format(label=label)} {rule.alternative}")


def check_support(spec: ModelSpec, operation: Operation | None = None) -> None:
    """Raise `Unsupported`, with the reason and the nearest alternative, for `operation` or for the model itself."""
    if rule := find_violation(find_features(spec), operation):
        raise_violation(rule, spec.hypothesis.label)
    for limit in () if operation or spec.likelihood_kind is LikelihoodKind.UNIVARIATE else LIMITS:
        if limit.applies(spec) and (count := limit.get_count(spec)) > limit.maximum:
            raise Unsupported(limit.message.format(label=spec.hypothesis.label, maximum=limit.maximum, count=count))
