"""Estimates reported by a comparison: a sentence for the best model, a table of all, and model averages."""

from collections.abc import Hashable, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.core.draws import count_draws
from ou_pymc.core.findings import Note
from ou_pymc.core.intervals import summarize_draws
from ou_pymc.display import format_count, format_list, format_number
from ou_pymc.inference.estimate import Estimate, join_notes

MAX_REPORTED_ROWS = 3  # per quantity
MIXTURE_DRAW_COUNT = 4000  # draws of the model-averaged posterior
SCORE_COLUMNS = (
    "log_evidence",
    "elpd_loo",
    "elpd_waic",
    "elpd_clades",
    "loglik",
    "k",
    "aicc",
    "bic",
)  # manuscript columns


def _format_estimate(values: np.ndarray) -> str:
    if values.size == 1:
        return format_number(values[0])
    return "{} (95% interval {} to {})".format(*map(format_number, np.quantile(values, [0.5, 0.025, 0.975])))


def _describe_rows(fit: Estimate, name: str, description: str) -> list[str]:
    """A phrase, with its notes, for each identifiable one of the first `MAX_REPORTED_ROWS` rows of quantity `name`."""
    if (quantity := fit.quantities.get(name)) is None:
        return []
    rows = list(zip(quantity.labels or [""], quantity.rows, strict=True))[:MAX_REPORTED_ROWS]
    return [
        ", ".join([f"{description}{label and f' ({label})'} is {_format_estimate(fit.rows[row])}", *fit.notes(row)])
        for label, row in rows
        if Note.UNIDENTIFIABLE not in fit.notes(row)
    ]


def _describe_largest_difference(fit: Estimate) -> list[str]:
    """A phrase for the largest standardized difference in expected tip value, over pairs of regimes and traits."""
    if (means := fit.model.summary.compute_regime_values(fit.draws)) is None:
        return []
    differences = {
        (first, second, trait.label): (means[first] - means[second]).reshape(count_draws(fit.draws), -1)[:, trait_index]
        for first, second in combinations(means, 2)
        for trait_index, trait in enumerate(fit.data.each)
    }
    trait_sds = {trait.label: np.nanstd(trait.values) for trait in fit.data.each}
    effect_sizes = {
        key: effect_size
        for key, difference in differences.items()
        if np.isfinite(effect_size := np.median(difference) / trait_sds[key[2]])
    }
    if not effect_sizes:
        return []
    first, second, trait = key = max(effect_sizes, key=lambda key: abs(effect_sizes[key]))
    (first, second), difference = (
        (first, second) if effect_sizes[key] > 0 else (second, first),
        differences[key] * np.sign(effect_sizes[key]),
    )
    suffix = ", the widest gap between regimes" if len(differences) > 1 else ""
    return [
        f"{trait} is expected to be higher in {first} than in {second} species by "
        f"{_format_estimate(difference)}{suffix}"
    ]


def _describe_rates(fit: Estimate) -> list[str]:
    """Phrases for sigma2, named by its role in this model, after any parameter that modifies it."""
    if fit.model.root == "none":
        return _describe_rows(fit, "sigma2", "the variance")
    decay = _describe_rows(fit, "rate", "rate, the change in log sigma2 per unit of time,")
    name = "sigma2 at the root" if decay or getattr(fit, "rate_map", None) else "the rate sigma2"
    scale = " on the log scale" if fit.model.summary.properties.is_transformed else ""
    return [*decay, *_describe_rows(fit, "lam", "lambda"), *_describe_rows(fit, "sigma2", name + scale)]


def describe_estimates(fit: Estimate, differs: bool, has_mean_reversion: bool) -> str:
    """A sentence with the estimates of `fit` for the effects that the comparison supports."""
    phrases = (
        _describe_largest_difference(fit) if differs and not fit.model.summary.properties.has_varying_slopes else []
    )
    if not fit.model.summary.properties.is_surrogate:
        phrases += _describe_rows(fit, "evolutionary_slope", "the evolutionary slope") or _describe_rows(
            fit, "beta", "the slope"
        )
    if shifts := fit.shift_search:
        phrases.append(
            f"{format_count(len(shifts.supported(0.5)), 'shift')} can be placed with a probability of 0.5 or more"
        )
    phrases += _describe_rows(fit, "correlation", "the correlation")
    if has_mean_reversion:
        phrases += _describe_rows(fit, "half_life", "the half-life")
    phrases = phrases or _describe_rates(fit)
    return f"Under {fit.label}, {'; '.join(phrases)}." if phrases else ""


def build_manuscript_table(scores: pd.DataFrame, fits: Mapping[str, Estimate]) -> pd.DataFrame:
    """The criteria in `scores`, a comparison's table, and each model's main estimates, as text."""
    rows, column_order = {}, {"root": 3, "note": 3} | dict.fromkeys(SCORE_COLUMNS, -1)  # sort keys
    for name, model_scores in scores.iterrows():
        fit = fits[str(name)]
        intervals, notes = fit.ranges(), {model_scores.note} if fit.converged else {model_scores.note, Note.UNCONVERGED}
        cells = {
            column: f"{model_scores[column]:.{0 if column == 'k' else 1}f}"
            for column in SCORE_COLUMNS
            if column in model_scores
        }
        for row in (row for row in intervals.index if fit.quantity_by_row[row].headline):
            row_notes, estimates = fit.notes(row), "{} ({}, {})".format(*map(format_number, intervals.loc[row]))
            annotated = f"{estimates}*" if row_notes or not fit.converged else estimates
            cells[row] = Note.UNIDENTIFIABLE.value if Note.UNIDENTIFIABLE in row_notes else annotated
            column_order[row] = {"beta": 1, "theta": 2}.get(fit.quantity_by_row[row].name, 0)
            notes |= {*row_notes}
        rows[name] = cells | {"root": model_scores.root, "note": join_notes(sorted(notes))}
    table = pd.DataFrame.from_dict(rows, orient="index").reindex(scores.index).fillna("")
    return table[sorted(table.columns[(table != "").any()], key=column_order.__getitem__)]


def _build_averaging_keys(fit: Estimate) -> dict[str, Hashable]:
    """For each row that can be averaged, a key that is equal across the models in which it has the same definition."""
    model, keys = fit.model, dict[str, Hashable]()
    if model.summary.properties.is_custom or model.summary.properties.is_transformed:
        return keys
    predictor_key = (
        frozenset(getattr(fit.hypothesis, "predictors", ())),
        frozenset(getattr(fit.hypothesis, "tracks", ())),
    )
    for name in ("half_life", "beta", "correlation", "noise"):
        if (quantity := fit.quantities.get(name)) and not quantity.axes.keys() & {"regime", "axis"}:
            rows = list(quantity.rows)
            if name == "beta" and model.terms.added:
                # The predictor is the first axis, and the last `added` predictors stand for regimes.
                rows_per_predictor = len(rows) // len(model.terms.labels)
                rows = rows[: -model.terms.added * rows_per_predictor]
            keys |= dict.fromkeys(rows, predictor_key)
    if "expected_tip" in fit.quantities:
        tips = model.histories.first.tip_regimes
        rows = list(fit.quantities["expected_tip"].rows)
        for regime, regime_rows in zip(
            model.histories.regimes, np.split(np.array(rows), len(model.histories.regimes)), strict=True
        ):
            if species := frozenset(tips.index[tips == regime]):
                keys |= dict.fromkeys(regime_rows.tolist(), (predictor_key, species))
    return {row: key for row, key in keys.items() if Note.UNIDENTIFIABLE not in fit.notes(row)}


def average_estimates(fits: Mapping[str, Estimate], weights: pd.Series) -> pd.DataFrame:
    """Mix the draws of each row by `weights`, over the models that have the same averaging key for it."""
    names_by_key: dict[tuple[str, Hashable], list[str]] = {}
    for name in weights.index:
        for key in _build_averaging_keys(fits[name]).items():
            names_by_key.setdefault(key, []).append(name)
    rows: dict[str, dict[str, Any]] = {}
    for (row, _), names in sorted(names_by_key.items(), key=lambda item: -weights[item[1]].sum()):
        if row in rows or not (total_weight := weights[names].sum()) > 0:
            continue
        normalized_weights, draws_by_model = (
            (weights[names] / total_weight).to_numpy(),
            [fits[name].rows[row] for name in names],
        )
        estimates = {"estimate": normalized_weights @ [values[0] for values in draws_by_model]}
        if draws_by_model[0].size > 1:
            draw_counts = np.diff(np.round(MIXTURE_DRAW_COUNT * np.append(0, normalized_weights.cumsum()))).astype(int)
            mixture = np.concatenate(
                [
                    model_draws[np.arange(draw_count) * model_draws.size // max(draw_count, 1)]
                    for model_draws, draw_count in zip(draws_by_model, draw_counts, strict=True)
                ]
            )
            summary = summarize_draws({row: mixture}, 0.95).iloc[0]
            estimates = {"estimate": summary["median"], "lower": summary.lower, "upper": summary.upper}
        rows[row] = estimates | {"probability": total_weight, "models": format_list(names, 9)}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("quantity")
