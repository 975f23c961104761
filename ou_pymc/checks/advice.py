"""The description, usual cause of failure and suggested model changes for each adequacy statistic."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ou_pymc.inference.estimate import Estimate


class Remedy(NamedTuple):
    description: str
    applies: Callable[[Estimate], bool]


ADD_NOISE = Remedy("noise=True", lambda fit: "noise" not in fit.quantities and fit.model.root != "none")
ADD_STANDARD_ERRORS = Remedy("standard errors", lambda fit: not fit.data.se.any())
ADD_SHIFTS = Remedy("Shifts()", lambda fit: "n_shifts" not in fit.quantities)
ADD_VARIABLE_RATES = Remedy("VariableRates()", lambda fit: not fit.quantities.keys() & {"n_rate_shifts", "n_jumps"})
ADD_RATE_SHIFTS = Remedy("more rate shifts, with rates=", lambda fit: "n_rate_shifts" in fit.quantities)
VARY_RATE_BY_REGIME = Remedy(
    "a rate for each regime, with vary='sigma2'",
    lambda fit: (
        fit.model.summary.properties.has_mean_reversion
        and fit.model.summary.properties.has_regime_effects
        and "regime" not in getattr(fit.quantities.get("sigma2"), "axes", ["regime"])
    ),
)
ADD_LOG_TRANSFORM = Remedy(
    "log=True", lambda fit: any(not trait.log and np.nanmin(trait.values) > 0 for trait in fit.data.each)
)
REMOVE_LOG_TRANSFORM = Remedy("the trait without its logarithm", lambda fit: any(trait.log for trait in fit.data.each))
ADD_MEAN_REVERSION = Remedy("OU()", lambda fit: not fit.model.summary.properties.has_mean_reversion)
ADD_EARLY_BURST = Remedy("EB()", lambda fit: "rate" not in fit.quantities and len(fit.data.traits) == 1)
ADD_CORRELATIONS = Remedy(
    "the same without independent=True", lambda fit: fit.model.summary.properties.has_independent_traits
)
CHANGE_ALPHA_STRUCTURE = Remedy(
    "another pull",
    lambda fit: fit.model.summary.properties.has_mean_reversion and fit.model.summary.properties.has_regime_effects,
)


class StatisticInfo(NamedTuple):
    about: str
    failure: str
    remedies: tuple[Remedy, ...] = ()


STATISTIC_INFO = {
    "m.sig": StatisticInfo(
        "overall rate", "The fitted rate does not match the data's; a prior on sigma2 may be too tight."
    ),
    "c.var": StatisticInfo(
        "evenness of rates", "Rates differ across the tree.", (VARY_RATE_BY_REGIME, ADD_VARIABLE_RATES, ADD_RATE_SHIFTS)
    ),
    "s.var": StatisticInfo(
        "change against branch length",
        "Change does not scale with branch length. Too much on short branches means measurement error or wrong dates.",
        (ADD_NOISE, ADD_STANDARD_ERRORS),
    ),
    "s.asr": StatisticInfo(
        "change against trait value",
        "The trait changes faster where it is large, or where it is small.",
        (ADD_LOG_TRANSFORM, REMOVE_LOG_TRANSFORM, VARY_RATE_BY_REGIME),
    ),
    "s.hgt": StatisticInfo(
        "change against time", "The rate changed over time.", (ADD_EARLY_BURST, ADD_MEAN_REVERSION, ADD_NOISE)
    ),
    "d.cdf": StatisticInfo(
        "normality of changes",
        "Changes are not normal: the trait may jump, or values be rounded.",
        (ADD_VARIABLE_RATES, ADD_SHIFTS),
    ),
    "tails": StatisticInfo(
        "heavy tails",
        "A few changes are far larger than the rest. Check the values for errors.",
        (ADD_LOG_TRANSFORM, ADD_VARIABLE_RATES, ADD_RATE_SHIFTS),
    ),
    "outlier": StatisticInfo(
        "most surprising species",
        "A species lies far from what its relatives predict. Check its value, unit and place in the tree.",
    ),
    "clade rate": StatisticInfo(
        "most unusual clade rate", "A clade evolves at a rate of its own.", (ADD_VARIABLE_RATES, ADD_RATE_SHIFTS)
    ),
    "clade mean": StatisticInfo(
        "most unusual clade mean", "A clade lies far from what the rest of the tree predicts.", (ADD_SHIFTS,)
    ),
    "sisters": StatisticInfo(
        "resemblance of sisters",
        "Sister species resemble each other more, or less, than the model says.",
        (ADD_NOISE, ADD_MEAN_REVERSION),
    ),
    "loo-pit": StatisticInfo(
        "calibration of predictions",
        "Predictions of each species from the others have the wrong spread.",
        (ADD_NOISE, ADD_VARIABLE_RATES),
    ),
    "correlations": StatisticInfo(
        "correlation of two traits",
        "Two traits vary together otherwise than the model says.",
        (ADD_CORRELATIONS, CHANGE_ALPHA_STRUCTURE),
    ),
    "level": StatisticInfo(
        "overall level",
        "The species lie above, or below, all that the model expects. Check priors and fixed values on the optima, "
        "the root and the slopes.",
    ),
    "tip jump": StatisticInfo(
        "jump of single species",
        "A species differs from its relatives by far more than any other change in the tree, which the model can only "
        "fit as a jump of its own. Check its value, unit and position in the tree.",
    ),
    "mean-variance": StatisticInfo(
        "rates against trait value",
        "The rate follows the trait's value throughout the tree, which unrelated shifts and jumps do not explain.",
        (ADD_LOG_TRANSFORM, REMOVE_LOG_TRANSFORM),
    ),
}


def list_advice(failed: Sequence[str], fit: Estimate) -> list[str]:
    """The usual cause of each statistic in `failed`, followed by the remedies that apply to `fit`."""
    default_message = "Your statistic {} differs between the data and the model's simulations."
    statistics = [STATISTIC_INFO.get(name, StatisticInfo(name, default_message.format(name))) for name in failed]
    suggestions = dict.fromkeys(
        remedy.description for statistic in statistics for remedy in statistic.remedies if remedy.applies(fit)
    )
    failures = [statistic.failure for statistic in statistics]
    return [*failures, f"Try {', or '.join(suggestions)}."] if suggestions else failures
