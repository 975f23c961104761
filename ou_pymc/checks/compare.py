"""Model selection among fits of competing hypotheses to the same data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.checks.candidates import CandidateFits
from ou_pymc.checks.comparison import Comparison
from ou_pymc.checks.scores import BAYESIAN_CRITERIA, ML_CRITERIA, score_bayesian_fits, score_ml_fits
from ou_pymc.checks.verdict import MIN_LEAD_OVER_MIMIC, ModelRanking, describe_loo
from ou_pymc.core.findings import Note
from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.hypotheses.rivals import MAX_COUPLED_TRAITS, build_first_tree_models
from ou_pymc.inference.estimate import Estimate, join_notes
from ou_pymc.inference.ml import MLFit

ML_CAVEAT = (
    "Maximum likelihood cannot test uneven rates and jumps, which often pass for a pull. Compare fits by ou.fit."
)


def compare(fits: Mapping[str, Any], criterion: str | None = None, *, refits: int | None = None) -> Comparison:
    """Rank a dict of fits and report which hypotheses the data support.

    Parameters
    ----------
    fits : by name, all Bayesian or all by maximum likelihood, and all of the same data.
    criterion : the table's sort key. For Bayesian fits "evidence" (the default, which the verdict always uses),
        "loo", "waic" or "clades" (cross-validation that leaves out whole clades); for maximum likelihood "aicc"
        (default) or "bic".
    refits : the maximum number of refits per model that replace unreliable leave-one-out terms. By default at most
        20, which cost a few seconds or about as much as the fit.

    Returns
    -------
    A `Comparison`: see `answer`, `table`, `supported`, `differs`, `selection`, `manuscript()` and `averaged()`.
    """
    _require_comparable(fits)
    criteria = ML_CRITERIA if isinstance(next(iter(fits.values())), MLFit) else BAYESIAN_CRITERIA
    criterion = next(iter(criteria)) if criterion is None else criterion.lower()
    if criterion not in criteria:
        raise InputError(f"These fits cannot be ranked by {criterion!r}. Use one of {format_list(list(criteria))}.")
    if refits is not None and refits < 0:
        raise InputError(f"refits cannot be {refits}. Give 0 or more.")

    candidates = CandidateFits(dict(fits), criterion)
    refitted = candidates.match_covariates()
    candidates.add_rivals()
    user_fits, fits = fits, candidates.fits
    added = [name for name in fits if name not in user_fits]
    noisy_variants = [name for name in added if candidates.base_names.get(name) in user_fits]
    rivals = [name for name in added if name not in noisy_variants]
    data_selected = [name for name, fit in fits.items() if fit.model.histories.chosen_from_data]
    unconverged = [name for name, fit in fits.items() if not fit.converged]
    scores = (
        score_ml_fits(fits, criterion) if criterion in ML_CRITERIA else score_bayesian_fits(fits, criterion, refits)
    )
    table, ranking, remarks = scores.table, candidates.rank(), list(scores.messages)
    if criterion in ML_CRITERIA and len(data_selected) < len(fits) and not ranking.order:
        raise InputError("There are too few species for AICc with these hypotheses. Use criterion='bic'.")
    ambiguity = (
        ML_CAVEAT
        if criterion in ML_CRITERIA
        else _explain_ambiguity(candidates, ranking)
        if ranking.supports_mean_reversion
        else ""
    )
    loo_verdict, loo_disagrees = "", False
    if criterion in BAYESIAN_CRITERIA:
        is_decided = bool(ranking.supported) or ranking.supports_mean_reversion
        loo_verdict, loo_disagrees = describe_loo(
            table.loc[ranking.competitors], scores.pointwise_elpd, scores.max_bias, is_decided
        )
    if unconverged:
        outcome = "The verdict is about the others." if ranking.order else "No verdict."
        remarks.insert(
            0, f"{format_list(unconverged, 9)} did NOT converge, so those figures cannot be trusted. {outcome}"
        )
    if refitted:
        remarks.append(
            "Refitted so that every model of the predictors conditions on the same covariates: "
            f"{format_list(refitted, 9)}."
        )
    if noisy_variants:
        remarks.append(
            f"Added with tip noise: {format_list(noisy_variants, 9)}. A hypothesis is judged by the better of its fits "
            "with and without noise."
        )
    if candidates.collapsed:
        remarks.append(
            f"With tip noise, {format_list(list(candidates.collapsed), 9)} would do no better than "
            f"{format_list(list(dict.fromkeys(candidates.collapsed.values())))}, which is Brownian motion with "
            "tip noise."
        )
    if rivals:
        remarks.append(f"Added as neutral rivals, with your priors and predictors: {format_list(rivals, 9)}.")
    if data_selected:
        remarks.append(
            f"Not ranked: {format_list(data_selected, 9)}. A painting chosen from these data fits them better than "
            "it would fit new ones; the fair score for looking for shifts is that of Shifts."
        )

    column, sign = criteria[criterion]
    table["root"] = [fit.model.root for fit in fits.values()]
    names_by_note = {
        Note.UNCONVERGED: unconverged,
        "added as a rival": rivals,
        "added with noise": noisy_variants,
        "chosen from the data": data_selected,
    }
    table["note"] = [
        join_notes([*(note for note, names in names_by_note.items() if name in names), table.note[name]])
        for name in fits
    ]
    table = table.loc[
        sorted(fits, key=lambda name: (name in data_selected, np.nan_to_num(-sign * table[column][name], nan=np.inf)))
    ]
    table.insert(
        0,
        "rank",
        pd.array([None if name in data_selected else rank for rank, name in enumerate(table.index, 1)], "Int64"),
    )
    supported = None if loo_disagrees else ranking.supported
    return Comparison(fits, criterion, table, ranking, supported, ambiguity, loo_verdict, tuple(remarks), tuple(added))


def _require_comparable(fits: Any) -> None:
    if not (isinstance(fits, Mapping) and fits and all(isinstance(fit, Estimate) for fit in fits.values())):
        raise InputError("compare needs fits by name, as ou.fit returns for a dict of hypotheses.")
    if len({isinstance(fit, MLFit) for fit in fits.values()}) > 1:
        raise InputError("Bayesian and maximum-likelihood fits have no criterion in common. Compare each kind apart.")
    (first_name, reference), *others = fits.items()
    for name, fit in others:
        if difference := reference.data.difference(fit.data):
            raise InputError(
                f"{first_name} and {name} were fitted to different data ({difference}). Fit both to one data set."
            )
        if fit.model.summary.response != reference.model.summary.response:
            raise InputError(
                f"{first_name} explains {reference.model.summary.response} and {name} {fit.model.summary.response}, so "
                "their scores cannot be compared. Load the species' means with their standard errors instead."
            )


def _explain_ambiguity(candidates: CandidateFits, ranking: ModelRanking) -> str:
    """Why mean reversion is not established despite its lead over the ranked neutral models, or "" if it is."""
    fits, leader, full_ranking = candidates.fits, str(ranking.mean_reversion_pair[0]), candidates.rank(unconverged=True)
    if full_ranking.is_lead_insufficient(leader, rival := full_ranking.mean_reversion_pair[1]):
        return f"{rival} may do as well, but did not converge."
    if len(fits[leader].data.traits) > MAX_COUPLED_TRAITS:
        return (
            "Uneven rates and jumps, which often pass for a pull, can be tested for at most "
            f"{MAX_COUPLED_TRAITS} traits."
        )
    log_evidences = [
        fits[leader].refit(model).evidence.log
        for model in build_first_tree_models(candidates.get_models(ranking, leader))
    ]
    if log_evidences and (log_bayes_factor := log_evidences[0] - log_evidences[1]) < MIN_LEAD_OVER_MIMIC:
        return f"On the first tree VariableRates does as well (log Bayes factor {log_bayes_factor:.1f} for {leader})."
    return ""
