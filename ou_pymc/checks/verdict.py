"""The conclusions of a model comparison, as values and as text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from ou_pymc.core.types import STRONG_EVIDENCE, ModelProperties
from ou_pymc.display import format_count, format_list

WEAK_LEAD = 1.0  # log odds of weak support: odds of 3
MIN_LEAD_OVER_MIMIC = 2.0  # Odds of 7. Odds of 20 miss a third of true OU cases whose shifts could be jumps.
MIN_ORIGIN_COUNT = 3


@dataclass(frozen=True, eq=False)
class ModelRanking:
    """Models ranked by `support`, on the log-odds scale.

    `base_names` maps an added variant to its base model. `unmerged` names the surrogate models (`stand_in`) that
    separate regimes which the leading model merges.
    """

    properties: Mapping[str, ModelProperties]
    support: pd.Series
    base_names: Mapping[str, str] = field(default_factory=dict)
    unmerged: frozenset[str] = frozenset()

    @cached_property
    def order(self) -> list[str]:
        return list(self.support.sort_values(ascending=False, kind="stable").index)

    def best(self, predicate: Callable[[ModelProperties], bool] = lambda properties: True) -> str | None:
        return next((name for name in self.order if predicate(self.properties[name])), None)

    def compute_lead(self, first: str | None, second: str | None) -> float:
        return np.nan if first is None or second is None else float(self.support[first] - self.support[second])

    @cached_property
    def competitors(self) -> list[str]:
        """The names in `order`, with only the best variant of each hypothesis.

        A surrogate for another model's regimes is included only if it leads all other kinds of model by
        `STRONG_EVIDENCE`, or if an unmerged surrogate is within `STRONG_EVIDENCE` of the best.
        """
        best_variants: dict[str, str] = {}
        for name in self.order:
            best_variants.setdefault(self.base_names.get(name, name), name)
        near_best = {name for name in self.order if self.compute_lead(self.order[0], name) < STRONG_EVIDENCE}
        competing = (
            near_best
            if near_best & self.unmerged or all(self.properties[name].is_surrogate for name in near_best)
            else set()
        )
        return [name for name in best_variants.values() if not self.properties[name].is_surrogate or name in competing]

    def get_structure_key(self, name: str) -> object:
        return self.properties[self.base_names.get(name, name)].base_hypothesis

    @property
    def supported(self) -> str | None:
        return (
            self.competitors[0]
            if len(self.competitors) > 1 and self.compute_lead(*self.competitors[:2]) >= STRONG_EVIDENCE
            else None
        )

    @property
    def regime_pair(self) -> tuple[str | None, str | None]:
        """The best model with regimes, and the best without."""
        return self.best(lambda properties: properties.has_regime_effects), self.best(
            lambda properties: not properties.has_regime_effects
        )

    @property
    def mean_reversion_pair(self) -> tuple[str | None, str | None]:
        """The best mean-reverting model, and the neutral model with the highest support plus required lead."""
        neutral = (name for name in self.order if self.properties[name].is_neutral)
        strongest_neutral = max(
            neutral, key=lambda name: self.support[name] + self.get_required_lead(name), default=None
        )
        return self.best(lambda properties: properties.has_mean_reversion), strongest_neutral

    @property
    def slope_pair(self) -> tuple[str | None, str | None]:
        """The best model with regime-specific slopes, and the best without."""
        return self.best(lambda properties: properties.has_regime_effects and properties.has_varying_slopes), self.best(
            lambda properties: not (properties.has_regime_effects and properties.has_varying_slopes)
        )

    @property
    def slopes_differ(self) -> bool:
        return self.compute_lead(*self.slope_pair) >= STRONG_EVIDENCE

    @property
    def correlation_pair(self) -> tuple[str | None, str | None]:
        """A model with trait correlations and its independent counterpart. Any other could lead by its means alone."""
        for independent in (name for name in self.order if self.properties[name].has_independent_traits):
            counterparts = (
                name for name in self.order if self.get_structure_key(name) == self.get_structure_key(independent)
            )
            if correlated := next(
                (name for name in counterparts if not self.properties[name].has_independent_traits), None
            ):
                return correlated, independent
        return None, None

    @property
    def correlated(self) -> bool | None:
        """Whether the traits are correlated; None without such a pair, or if its lead is below `STRONG_EVIDENCE`."""
        return (
            self.compute_lead(*self.correlation_pair) > 0
            if abs(self.compute_lead(*self.correlation_pair)) >= STRONG_EVIDENCE
            else None
        )

    def get_required_lead(self, rival: str | None) -> float:
        """The lead in log odds that a mean-reverting model requires over the neutral model `rival`."""
        return MIN_LEAD_OVER_MIMIC if rival and self.properties[rival].can_mimic_reversion else STRONG_EVIDENCE

    def is_lead_insufficient(self, leader: str | None, rival: str | None) -> bool:
        return self.compute_lead(leader, rival) < self.get_required_lead(rival)

    @property
    def differs(self) -> bool:
        return self.compute_lead(*self.regime_pair) >= STRONG_EVIDENCE

    @property
    def unmatched(self) -> str:
        """Why the neutral models are not a valid test of mean reversion, or "" if they are."""
        leader, rival = self.mean_reversion_pair
        if leader is None or any(
            self.properties[name].is_custom and self.properties[name].is_neutral for name in self.order
        ):
            return ""
        return self.properties[leader].unmatched_reason if rival else "no model without one could be fitted beside it"

    @property
    def supports_mean_reversion(self) -> bool:
        return (
            None not in self.mean_reversion_pair
            and not self.is_lead_insufficient(*self.mean_reversion_pair)
            and not self.unmatched
        )


type LeadFormatter = Callable[[float], str]


def describe_ranking(ranking: ModelRanking, format_lead: LeadFormatter) -> str:
    best, *others = ranking.competitors
    if not others:
        return f"{best} has no rival here."
    near_best, lead = (
        [name for name in others if ranking.compute_lead(best, name) < STRONG_EVIDENCE],
        ranking.compute_lead(best, others[0]),
    )
    if near_best:
        choice = "cannot choose between" if lead < WEAK_LEAD else f"lean towards {best} but do not decide between"
        sentences = [
            f"The data {choice} {best} and {format_list(near_best, 9)} ({format_lead(lead)} over {near_best[0]})."
        ]
        if rejected := others[len(near_best) :]:
            sentences.append(f"They speak against {format_list(rejected, 9)}.")
    else:
        sentences = [f"The data support {best}: its nearest rival is {others[0]} ({format_lead(lead)})."]
    for name in ranking.order:
        excluded = ranking.properties[name].is_surrogate and name not in {*ranking.competitors, *ranking.unmerged}
        if (
            excluded
            and not ranking.properties[best].is_surrogate
            and ranking.compute_lead(best, name) < STRONG_EVIDENCE
        ):
            sentences.append(f"The same regimes without a pull do as well ({name}).")
    return " ".join([*sentences, ranking.properties[best].caveat_if_best.format(name=best)]).strip()


def _describe_rival(leader: str, lead: float, format_lead: LeadFormatter) -> str:
    """Describe how a rival compares with `leader`, whose `lead` is below the threshold."""
    if lead > 0:
        return f"does about as well as {leader} ({format_lead(lead)} for {leader})"
    return f"does better than {leader}"


def describe_regimes(ranking: ModelRanking, format_lead: LeadFormatter, origins: Mapping[str, int]) -> str:
    """Report whether the trait differs among regimes, and the number of independent origins."""
    with_regimes, without_regimes = ranking.regime_pair
    if with_regimes is None:
        return ""
    lead, origin_count = ranking.compute_lead(with_regimes, without_regimes), sum(origins.values())
    origins_by_regime = format_list([f"{name} {count}" for name, count in origins.items() if count], 12)
    origins_text = format_count(origin_count, "independent origin") + (
        f" ({origins_by_regime})" if origins_by_regime else ""
    )
    if without_regimes is None:
        return (
            f"Whether the trait differs among regimes was not tested: every model has them. They have {origins_text}."
        )
    if not ranking.differs:
        return (
            f"There is no clear sign that the trait differs among regimes: {without_regimes}, which has none, "
            f"{_describe_rival(with_regimes, lead, format_lead)}. The regimes have {origins_text}."
        )
    text = (
        f"The trait differs among regimes ({format_lead(lead)} for {with_regimes} over {without_regimes}). "
        f"That rests on {origins_text}"
    )
    if origin_count < MIN_ORIGIN_COUNT:
        location = "that branch or at that time" if origin_count <= 1 else "those branches or at those times"
        return f"{text}, so anything else that happened on {location} explains it as well as the regime does."
    return f"{text}."


def describe_slopes(ranking: ModelRanking, format_lead: LeadFormatter) -> str:
    """Report whether the regimes differ in slope, or in intercept alone."""
    varying, common = ranking.slope_pair
    if varying is None or common is None:
        return ""
    lead = ranking.compute_lead(varying, common)
    if ranking.slopes_differ:
        lead_text = f"{format_lead(lead)} for {varying} over {common}"
        return f"The regimes differ in slope ({lead_text}), so say at which size you compare them: contrast(a, b, at=)."
    comparison = _describe_rival(varying, lead, format_lead)
    if ranking.differs:
        return f"The regimes differ in intercept, with no clear sign that their slopes differ: {common} {comparison}."
    return f"There is no clear sign that the regimes' slopes differ: {common} {comparison}."


def describe_correlation(ranking: ModelRanking, format_lead: LeadFormatter) -> str:
    """Report whether multiple traits evolve independently."""
    correlated, independent = ranking.correlation_pair
    if correlated is None or independent is None:
        return ""
    lead = ranking.compute_lead(correlated, independent)
    if ranking.correlated:
        lead_text = f"{format_lead(lead)} for {correlated} over {independent}"
        return f"The traits do not evolve independently ({lead_text}). See correlations()."
    return (
        f"There is no clear sign that the traits evolve together: {independent} "
        f"{_describe_rival(correlated, lead, format_lead)}."
    )


def describe_mean_reversion(
    ranking: ModelRanking, format_lead: LeadFormatter, ambiguity: str, has_fossils: bool
) -> str:
    """Report the evidence for mean reversion. A non-empty `ambiguity` says why a lead does not establish it."""
    (leader, rival), properties = ranking.mean_reversion_pair, ranking.properties
    advice = properties[rival].advice.format(name=rival) if rival else ""
    if leader is None:
        return advice if rival == ranking.order[0] else ""
    lead, is_insufficient = ranking.compute_lead(leader, rival), ranking.is_lead_insufficient(leader, rival)
    if ranking.unmatched and not is_insufficient:
        return (
            f"Whether {leader} needs its pull towards an optimum was not tested, since {ranking.unmatched}. Add the "
            "same model with alpha=0 and a free root to the comparison."
        )
    if is_insufficient:
        text = f"This is no evidence of selection: {rival} {_describe_rival(leader, lead, format_lead)}."
        return f"{text} {advice}".strip()
    explanations = [
        text for name in ranking.order if properties[name].is_neutral for text in properties[name].neutral_explanations
    ]
    best_neutral = ranking.best(lambda properties: properties.is_neutral)
    comparison = (
        f"{leader} beats every model without one "
        f"({format_lead(ranking.compute_lead(leader, best_neutral))} over {best_neutral})."
    )
    if explanations:
        comparison += f" Those allowed for: {'; '.join(dict.fromkeys(explanations))}."
    if ambiguity:
        return f"A pull towards an optimum is not established, though {comparison} {ambiguity}"
    fossil_caveat = "Without fossils, Brownian motion that sped up towards the present gives the covariances of a pull."
    caveats = filter(None, [properties[leader].caveat_if_selected, "" if has_fossils else fossil_caveat])
    return " ".join(
        [f"This is evidence of selection, in the OU sense of a pull towards an optimum: {comparison}", *caveats]
    )


def find_prior_sensitive_answers(
    ranking: ModelRanking, variants: Mapping[str, ModelRanking], is_ambiguous: bool
) -> dict[str, list[str]]:
    """For each answer that differs under some of the default prior `variants`, the labels of those variants."""
    answers: dict[str, Callable[[ModelRanking], object]] = {
        "which model is supported": lambda variant: variant.supported,
        "whether the regimes differ": lambda variant: variant.differs,
        "whether their slopes differ": lambda variant: variant.slopes_differ,
        "whether the traits are independent": lambda variant: bool(variant.correlated),
        "whether there is a pull": lambda variant: variant.supports_mean_reversion and not is_ambiguous,
    }
    changed = {
        question: [label for label, variant in variants.items() if answer(variant) != answer(ranking)]
        for question, answer in answers.items()
    }
    return {question: labels for question, labels in changed.items() if labels}


def describe_loo(
    table: pd.DataFrame, pointwise_elpd: Mapping[str, np.ndarray], max_bias: Mapping[str, float], is_decided: bool
) -> tuple[str, bool]:
    """The leave-one-out verdict, and whether it disagrees with the evidence. `table` has only the competing fits."""
    if len(table) < 2:
        return "", False
    first, second = table.elpd_loo.sort_values(ascending=False).index[:2]
    best_by_evidence = table.log_evidence.idxmax()
    other = second if first == best_by_evidence else best_by_evidence
    difference = pointwise_elpd[first] - pointwise_elpd[other]
    lead, standard_error = difference.sum(), np.sqrt(difference.size * difference.var())
    comparison = f"{first} leads {other} by {lead:.1f} ± {standard_error:.1f}"
    if max_bias[first] > 0 and table.elpd_loo[first] - max_bias[first] < table.elpd_loo[second]:
        return (
            f"Leave-one-out gives no verdict: {comparison}, but the species with a high Pareto k that are left "
            f"unrepaired ({table.high_k[first]}) could reverse that. Raise refits=."
        ), False
    if lead - max_bias[first] < max(2 * standard_error, 2):
        text = f"Leave-one-out does not separate the leaders: {comparison}."
        if is_decided:
            text += " That is no sign of no effect: a species' close relatives predict it well under any model."
        return text, False
    if first == best_by_evidence:
        return f"Leave-one-out agrees: {comparison}.", False
    return (
        f"Leave-one-out disagrees: {comparison}. The evidence depends on the priors, so check sensitivity and "
        "adequacy before choosing."
    ), True
