"""Tables of model selection criteria."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ou_pymc.core.types import Evidence
from ou_pymc.errors import Unsupported

# Each criterion's column, and the sign that makes higher better.
BAYESIAN_CRITERIA = {
    "evidence": ("log_evidence", 1),
    "loo": ("elpd_loo", 1),
    "waic": ("elpd_waic", 1),
    "clades": ("elpd_clades", 1),
}
ML_CRITERIA = {"aicc": ("aicc", -1), "bic": ("bic", -1)}


class Scores(NamedTuple):
    """The criteria, with each fit's pointwise LOO elpd, the bound on its bias, and messages on unsupported steps."""

    table: pd.DataFrame
    pointwise_elpd: Mapping[str, np.ndarray] = {}
    max_bias: Mapping[str, float] = {}
    messages: tuple[str, ...] = ()


def get_evidence(fit: Any) -> tuple[Evidence, str]:
    """The evidence and "", or NaN and the error message if it is unsupported."""
    try:
        return fit.evidence, ""
    except Unsupported as error:
        return Evidence(np.nan, np.nan), str(error)


def get_support(fit: Any, criterion: str) -> float:
    """The score that the verdict uses, on the log-odds scale: the log evidence, or -`criterion` / 2."""
    return -getattr(fit, criterion) / 2 if criterion in ML_CRITERIA else get_evidence(fit)[0].log


def _build_prespecified_mask(fits: Mapping[str, Any]) -> list[bool]:
    return [not fit.model.histories.chosen_from_data for fit in fits.values()]


def _compute_model_weights(support: pd.Series, fits: Mapping[str, Any]) -> pd.Series:
    """Normalized model weights from `support`, or NaN for a hypothesis that was selected from the data."""
    support = support.where(_build_prespecified_mask(fits))
    odds = np.exp(support - support.max())
    return odds / odds.sum()


def score_ml_fits(fits: Mapping[str, Any], criterion: str) -> Scores:
    table = pd.DataFrame(
        {key: [getattr(fit, key) for fit in fits.values()] for key in ("loglik", "k", "aicc", "bic")},
        list(fits),
    )
    weights = _compute_model_weights(-table[criterion] / 2, fits)
    table["diff"] = (table[criterion] - table[criterion][weights.notna()].min()).where(weights.notna())
    table["weight"] = weights
    table["note"] = [
        "; ".join(f"{row} at its {side} limit" for row, side in fit.boundary.items()) for fit in fits.values()
    ]
    return Scores(table)


def score_bayesian_fits(fits: Mapping[str, Any], criterion: str, refits: int | None) -> Scores:
    from ou_pymc.checks.predictive import leave_clades_out, leave_one_out  # deferred: imports ArviZ

    loo = {name: leave_one_out(fit, refits) for name, fit in fits.items()}
    species_order = {name: np.argsort(fit.data.species) for name, fit in fits.items()}
    pointwise_elpd = {
        "loo": {name: loo[name].elpd[species_order[name]] for name in fits},
        "waic": {name: loo[name].waic[species_order[name]] for name in fits},
    }
    if criterion == "clades":
        pointwise_elpd["clades"] = {name: leave_clades_out(fit) for name, fit in fits.items()}
    table = pd.DataFrame(
        {
            BAYESIAN_CRITERIA[key][0]: {name: elpd.sum() for name, elpd in pointwise_elpd[key].items()}
            for key in pointwise_elpd
        }
    )
    evidences, evidence_errors = zip(*map(get_evidence, fits.values()), strict=True)
    table["log_evidence"], table["log_evidence_se"] = np.transpose(evidences)
    table["probability"] = _compute_model_weights(table.log_evidence, fits)

    def compute_differences(key: str) -> tuple[pd.Series, pd.Series]:
        """Each model's difference from the best by criterion `key`, and its standard error."""
        scores = table[BAYESIAN_CRITERIA[key][0]].where(_build_prespecified_mask(fits))
        best = scores.fillna(-np.inf).idxmax()
        if key == "evidence":
            errors = np.hypot(table.log_evidence_se, table.log_evidence_se[best]) * (table.index != best)
        else:
            errors = pd.Series(
                {
                    name: np.sqrt(elpd.size * np.var(elpd - pointwise_elpd[key][best]))
                    for name, elpd in pointwise_elpd[key].items()
                }
            )
        return scores - scores[best], errors.where(scores.notna())

    table["diff"], table["diff_se"] = compute_differences(criterion)
    table["loo_diff"], table["loo_diff_se"] = compute_differences("loo")
    leading = [BAYESIAN_CRITERIA[criterion][0], "diff", "diff_se"]
    table = table[[*leading, *table.columns.drop(leading)]].copy()
    table["elpd_loo_se"] = [np.sqrt(result.elpd.size * result.elpd.var()) for result in loo.values()]
    table["p_loo"] = [result.effective_parameters for result in loo.values()]
    table["refitted"] = [result.refitted.size for result in loo.values()]
    table["high_k"] = [result.unreliable.size for result in loo.values()]
    table["note"] = ["no evidence" if reason else "" for reason in evidence_errors]
    messages = [f"{reason} It takes no part in the verdict." for reason in evidence_errors if reason]
    messages += [
        f"Leave-one-out is left unrepaired for {name}. {result.refit_error}"
        for name, result in loo.items()
        if result.refit_error
    ]
    return Scores(table, pointwise_elpd["loo"], {name: loo[name].max_bias for name in fits}, tuple(messages))
