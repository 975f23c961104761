"""The result of `compare`: its conclusions as values, text and tables."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.checks.adequacy import adequacy
from ou_pymc.checks.reported_estimates import average_estimates, build_manuscript_table, describe_estimates
from ou_pymc.checks.scores import BAYESIAN_CRITERIA, ML_CRITERIA
from ou_pymc.checks.verdict import (
    ModelRanking,
    describe_correlation,
    describe_mean_reversion,
    describe_ranking,
    describe_regimes,
    describe_slopes,
    find_prior_sensitive_answers,
)
from ou_pymc.core.defaults import STANDARD_PRIOR_VARIANTS
from ou_pymc.display import Part, Result, format_list
from ou_pymc.errors import Unsupported

PAINTING_DRAW_COUNT, REWEIGHTING_DRAW_COUNT = (
    15,
    1000,
)  # draws for counting origins, and for reweighting the evidence to other priors
PRIOR_SENSITIVITY_MESSAGE = (
    "The answer turns on the priors' widths. Other reasonable ones change {}. Report the range of "
    "ou.sensitivity(fits, grid='standard')."
)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """`table` is best first by `criterion`; `diff` is each row's distance from the first, and `loo_diff` from
    the best by leave-one-out.

    Attributes
    ----------
    supported : the hypothesis with a strong lead over all others, or None.
    differs, origins : whether the trait differs among regimes, and how often each regime arose independently.
    differs_in : with predictors, whether they differ in "slope", in "intercept" alone, or not at all (None).
    correlated : whether several traits evolve together, if an independent hypothesis is compared; None if unclear.
    selection : whether a model with an optimum beats each neutral explanation. Never so by maximum likelihood.
    best, adequacy : the converged model with the most support, and its check.
    turns_on_priors : each answer that other widths of the default priors would change, with those priors.
    added : the rivals and the variants with tip noise among `fits` that `compare` fitted itself.
    answer, verdict : the conclusion with the number to quote; and all of the above as text.
    """

    fits: Mapping[str, Any]
    criterion: str
    table: pd.DataFrame
    ranking: ModelRanking
    supported: str | None
    ambiguity: str  # why a lead over the neutral models would not establish mean reversion
    loo_verdict: str
    remarks: tuple[str, ...]
    added: tuple[str, ...]

    @property
    def selection(self) -> bool:
        return self.ranking.supports_mean_reversion and not self.ambiguity

    @property
    def differs(self) -> bool:
        return self.ranking.differs

    @property
    def differs_in(self) -> str | None:
        return None if not self.differs else "slope" if self.ranking.slopes_differ else "intercept"

    @property
    def correlated(self) -> bool | None:
        return self.ranking.correlated

    @property
    def best(self) -> str | None:
        return next(iter(self.ranking.competitors), None)

    @cached_property
    def origins(self) -> dict[str, int]:
        regime_fits = [self.fits[name] for name in self.ranking.order if self.fits[name].model.histories.paintings]
        if not regime_fits:
            return {}
        fit = min(regime_fits, key=lambda fit: fit.model.root == "none")  # NP uses no history.
        if self.ranking.regime_pair[0] in self.ranking.unmerged:
            fit = max(regime_fits, key=lambda fit: (len(fit.model.histories.regimes), fit.model.root != "none"))
        model, draws = fit.model, fit.thinned(PAINTING_DRAW_COUNT)
        origin_counts = [painting.count_origins(model.data.species) for painting in model.build_paintings(draws)]
        return dict(sorted(sorted(origin_counts, key=Counter.total)[len(origin_counts) // 2].items()))

    @cached_property
    def named(self) -> dict[str, Any]:
        """The fits, each labelled by its key in `fits`."""
        return {name: fit.named(name) for name, fit in self.fits.items()}

    @cached_property
    def adequacy(self) -> Any:
        return adequacy(self.named[self.best or self.table.index[0]])

    @cached_property
    def answer(self) -> str:
        if self.best is None:
            return "There is no verdict."
        ranking, fit, sentences = self.ranking, self.named[self.best], []
        if self.supported:
            sentences.append(f"The data support {self.supported}.")
        elif len(self.fits) - len(ranking.base_names) > 1:
            sentences.append(f"The data single out no hypothesis; {self.best} leads.")
        if ranking.order[0] != self.best:  # Only a surrogate model (`stand_in`) can rank above `best`.
            sentences.append(f"{ranking.order[0]}, with the same regimes and no pull, does as well.")
        if self.differs:
            subject = f"{fit.data.label} differs" if len(fit.data.traits) == 1 else "The traits differ"
            sentences.append(f"{subject} among regimes{' in slope' if ranking.slopes_differ else ''}.")
        elif None not in ranking.regime_pair:
            sentences.append("There is no clear difference among regimes.")
        if self.selection:
            sentences.append("There is evidence of a pull towards an optimum.")
        elif ranking.mean_reversion_pair[0]:
            sentences.append("A pull towards an optimum is not shown.")
        sentences.append(describe_estimates(fit, self.differs, self.selection))
        with suppress(Unsupported):
            if not self.adequacy.ok:
                sentences.append(f"But {self.best} does not describe these data, so treat that with care.")
        return " ".join(filter(None, sentences))

    def averaged(self) -> pd.DataFrame:
        """Estimates averaged over the models by their probability (or AICc or BIC weight), with 95% intervals.

        Each row averages the `models` in which the quantity has the same definition; `probability` is their total.
        Half-lives, common slopes, correlations and noise require the same predictors, and a regime's expected tip value
        also the same species.
        """
        odds = np.exp(self.ranking.support - self.ranking.support.max())
        return average_estimates(self.fits, (odds / odds.sum()).sort_values(ascending=False))

    @cached_property
    def turns_on_priors(self) -> dict[str, list[str]]:
        if self.criterion in ML_CRITERIA:
            return {}
        support = self.ranking.support
        draws_by_name = {name: self.fits[name].thinned(REWEIGHTING_DRAW_COUNT) for name in support.index}
        variants = {
            label: replace(
                self.ranking,
                support=support
                + [
                    self.fits[name].model.compute_prior_reweighting(model_draws, default_priors)
                    for name, model_draws in draws_by_name.items()
                ],
            )
            for label, default_priors in STANDARD_PRIOR_VARIANTS.items()
        }
        return find_prior_sensitive_answers(self.ranking, variants, bool(self.ambiguity))

    @cached_property
    def answers(self) -> dict[str, str]:
        """The verdict by topic."""
        if self.best is None:
            return {"Ranking": " ".join(self.remarks)}
        criterion_label = {"aicc": "AICc", "bic": "BIC"}.get(self.criterion)

        def format_lead(lead: float) -> str:
            return (
                f"a lead of {2 * lead:.1f} in {criterion_label}" if criterion_label else f"log Bayes factor {lead:.1f}"
            )

        try:
            adequacy_text = " ".join([self.adequacy.verdict, *self.adequacy.advice])
        except Unsupported as error:
            adequacy_text = f"Not checked. {error}"
        sensitive_answers = "; ".join(
            f"{question} ({format_list(labels)})" for question, labels in self.turns_on_priors.items()
        )
        answers = {
            "Ranking": f"{describe_ranking(self.ranking, format_lead)} {self.loo_verdict}".strip(),
            "Regimes": describe_regimes(self.ranking, format_lead, self.origins),
            "Slopes": describe_slopes(self.ranking, format_lead),
            "Traits": describe_correlation(self.ranking, format_lead),
            "Pull": describe_mean_reversion(
                self.ranking, format_lead, self.ambiguity, self.fits[self.best].data.has_fossils
            ),
            "Adequacy": adequacy_text,
            "Priors": PRIOR_SENSITIVITY_MESSAGE.format(sensitive_answers) if sensitive_answers else "",
            "Notes": " ".join(self.remarks),
        }
        return {topic: text for topic, text in answers.items() if text}

    @property
    def verdict(self) -> str:
        return " ".join(self.answers.values())

    def manuscript(self) -> pd.DataFrame:
        """One row per model, as text: criteria, then half-life, rates, slopes and optima with 95% intervals."""
        return build_manuscript_table(self.table, self.fits)

    @property
    def display_table(self) -> pd.DataFrame:
        """`table` without the columns that are redundant or empty."""
        criterion = self.criterion
        hidden_columns = {"rank", "root", "elpd_waic", "p_loo", "elpd_loo", "elpd_loo_se", "log_evidence_se"}
        hidden_columns |= {"loo": {"loo_diff", "loo_diff_se"}, "evidence": {"diff_se"}}.get(criterion, set())
        hidden_columns |= {
            column
            for column in ("refitted", "high_k", "note")
            if column in self.table and not self.table[column].astype(bool).any()
        }
        table = self.table.drop(
            columns=list(hidden_columns - {(BAYESIAN_CRITERIA | ML_CRITERIA)[criterion][0]}), errors="ignore"
        )
        return table.rename_axis(
            columns=f"by {criterion}, {'lower' if criterion in ML_CRITERIA else 'higher'} is better"
        )

    def parts(self) -> list[Part]:
        data = next(iter(self.fits.values())).data
        return [
            f"Comparison for {data.label} in {data.n:,} species",
            self.answer,
            self.display_table,
            *(f"{topic}: {text}" for topic, text in self.answers.items()),
            *describe_regime_sources(self.fits),
        ]


def describe_regime_sources(fits: Mapping[str, Any]) -> list[str]:
    """Describe each source of regimes once, using the model with the most regimes.

    If there are multiple sources, each description names its models.
    """
    names_by_source: dict[tuple[str, bool, bool], list[str]] = {}
    for name, fit in fits.items():
        histories, uses_tips_only = fit.model.histories, fit.model.root == "none"
        if fit.model.summary.describe_history():
            source = histories.first.source.partition(";")[0], bool(histories.sampled), uses_tips_only
            names_by_source.setdefault(source, []).append(name)
    names_by_text: dict[str, list[str]] = {}
    for names in names_by_source.values():
        model = max((fits[name].model for name in names), key=lambda model: len(model.histories.regimes))
        names_by_text.setdefault(model.summary.describe_history(), []).extend(names)
    if len(names_by_text) == 1:
        return list(names_by_text)
    return [f"For {format_list(names, 20)}: {text}" for text, names in names_by_text.items()]
