"""Prior sensitivity analysis by power-scaling and by refits over a grid of priors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats

from ou_pymc.core.defaults import STANDARD_PRIOR_VARIANTS, DefaultPriors
from ou_pymc.core.draws import Scale
from ou_pymc.core.intervals import summarize_draws
from ou_pymc.display import Part, Result, format_list
from ou_pymc.errors import InputError
from ou_pymc.inference.fit import Fit

SENSITIVITY_THRESHOLD = 0.05  # ArviZ's default for power-scaling sensitivity
POWERS = (0.99, 1.01)
TAIL_FRACTION = 0.055  # the fraction of draws in the Pareto tail, as `az.psense` has by default
MIN_VARIANCE_REDUCTION = 0.3
NORMAL_INTERDECILE_RANGE = 2.563  # standard deviations between the first and last deciles of a normal distribution
MAX_MEDIAN_SHIFT = 1.0  # posterior standard deviations
AS_FITTED = "as fitted"


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Result):
    """`table` has, for each quantity, its sensitivity to power-scaling the `prior` and the `likelihood`, and
    the fraction of its prior variance that the data removed (`learned`).

    After a grid, `estimates` has each quantity under each prior, `ranking` each model's evidence, rank and
    number of shifts, and `refits` the fits themselves by (prior, model).
    """

    fits: Mapping[str, Fit]
    table: pd.DataFrame
    estimates: pd.DataFrame
    ranking: pd.DataFrame
    refits: Mapping[tuple[str, str], Fit]
    faults: list[str]

    @property
    def ok(self) -> bool:
        """Whether no sensitivity was detected. This does not prove robustness to the priors."""
        return not self.faults

    @property
    def verdict(self) -> str:
        grid = " No estimate or ranking changed much over the grid of priors." if self.refits else ""
        return " ".join(self.faults) or f"No fault found: the data, not the priors, drive every estimate.{grid}"

    def parts(self) -> list[Part]:
        warnings = [f"{name}: {message}" for name, fit in self.fits.items() for message in fit.warnings]
        return [
            f"Prior sensitivity of {format_list(list(self.fits), 9)}",
            *warnings,
            self.verdict,
            self.table,
            *([self.ranking] if self.refits else []),
        ]


def sensitivity(
    fit: Fit | Mapping[str, Fit], grid: str | Mapping[str, Any] | None = None, **priors: Sequence[Any]
) -> Sensitivity:
    """Power-scale the prior and the joint likelihood of a fit, or of each in a dict; and refit over a grid.

    Parameters
    ----------
    fit : a Bayesian fit, or a dict of them by name.
    grid : "standard" (the default priors shifted and rescaled), or a dict from a label to a `DefaultPriors`, to
        `{quantity: prior}` or, for one fit, to another hypothesis, such as a `Custom` with other priors.
    **priors : priors to try on one quantity, as in `sensitivity(fit, expected=[5, 1])`.

    Returns
    -------
    A result with a `verdict`, `ok` and a `table`; after a grid also `estimates`, `ranking` and `refits`.
    """
    fits = dict(fit) if isinstance(fit, Mapping) else {getattr(fit, "label", ""): fit}
    for model_fit in fits.values():
        if not isinstance(model_fit, Fit):
            raise InputError("sensitivity is about priors, so it needs Bayesian fits. Make them with ou.fit.")
        model_fit.require_posterior("sensitivity")
    variants = _build_variants(fits, grid, priors)
    tables = {name: _compute_power_scaling(model_fit) for name, model_fit in fits.items()}
    warnings = [
        f"{name}: {message}" if len(fits) > 1 else message
        for name in fits
        for message in _list_warnings(fits[name], tables[name])
    ]
    table = pd.concat(tables, names=["model", "quantity"]) if isinstance(fit, Mapping) else next(iter(tables.values()))
    refits = {
        (label, name): model_fit
        if hypothesis == model_fit.hypothesis
        else model_fit.refit(model_fit.model.with_hypothesis(hypothesis))
        for label, hypotheses in variants.items()
        for (name, model_fit), hypothesis in zip(fits.items(), hypotheses, strict=True)
    }
    if not refits:
        return Sensitivity(fits, table, pd.DataFrame(), pd.DataFrame(), {}, warnings)
    refits = {(AS_FITTED, name): model_fit for name, model_fit in fits.items()} | refits
    estimates, ranking = _summarize_refits(refits), _rank_refits(refits)
    return Sensitivity(fits, table, estimates, ranking, refits, warnings + _list_grid_warnings(estimates, ranking))


def _build_variants(fits: Mapping[str, Fit], grid: Any, priors: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    """For each label, the hypotheses under that prior. A hypothesis that lacks the quantity is unchanged."""
    hypotheses = [fit.hypothesis for fit in fits.values()]
    variants = {}
    if isinstance(grid, str):
        if grid != "standard":
            raise InputError(f"There is no grid called {grid!r}. Use 'standard', or a dict of priors by label.")
        variants = {
            label: [hypothesis.with_defaults(factors) for hypothesis in hypotheses]
            for label, factors in STANDARD_PRIOR_VARIANTS.items()
        }
    changes = dict(grid) if isinstance(grid, Mapping) else {}
    for name, values in priors.items():
        for index, value in enumerate(values if isinstance(values, list | tuple | np.ndarray | range) else [values], 1):
            changes[f"{name} = {value}" if isinstance(value, Real) else f"{name} prior {index}"] = {name: value}
    for label, change in changes.items():
        if isinstance(change, DefaultPriors):
            variants[label] = [hypothesis.with_defaults(change) for hypothesis in hypotheses]
        elif hasattr(change, "bind"):
            if len(fits) > 1:
                raise InputError(f"{label} is a hypothesis, which can stand in for one fit and not for several.")
            variants[label] = [change]
        else:
            applicable_priors = [
                {name: prior for name, prior in change.items() if hypothesis.takes_prior(name)}
                for hypothesis in hypotheses
            ]
            if unknown := [name for name in change if not any(name in overrides for overrides in applicable_priors)]:
                hypotheses[0].with_priors()  # Raises a specific error if the hypothesis accepts no priors.
                raise InputError(f"None of these hypotheses has {unknown[0]} to put a prior on. Check its spelling.")
            variants[label] = [
                hypothesis.with_priors(**overrides) if overrides else hypothesis
                for hypothesis, overrides in zip(hypotheses, applicable_priors, strict=True)
            ]
    return variants


def _select_rows(fit: Fit) -> dict[str, Scale]:
    """The scale of each row that is neither minor nor constant."""
    return {
        row: quantity.scale
        for row, quantity in fit.quantity_by_row.items()
        if not quantity.minor and np.ptp(fit.rows[row]) > 0
    }


def _apply_scale(values: np.ndarray, scale: Scale) -> np.ndarray:
    return np.log(values) if scale is Scale.LOG else values


def _compute_robust_sd(values: np.ndarray, scale: Scale) -> float:
    """A robust standard deviation, from the interdecile range."""
    decile_sd = np.ptp(np.quantile(_apply_scale(values, scale), [0.1, 0.9])) / NORMAL_INTERDECILE_RANGE
    return float(values.std() if scale is Scale.COUNT or not decile_sd else decile_sd)


def _compute_median_shift(values: np.ndarray, reference: np.ndarray, scale: Scale) -> float:
    """The difference between the medians of `values` and `reference`, in robust standard deviations of the latter."""
    return float(
        np.median(_apply_scale(values, scale)) - np.median(_apply_scale(reference, scale))
    ) / _compute_robust_sd(reference, scale)


def _compute_importance_weights(log_density: np.ndarray, power: float) -> np.ndarray:
    """Pareto-smoothed importance weights that raise the distribution with `log_density` to `power`."""
    if not np.ptp(log_density):
        return np.full(log_density.shape, 1 / log_density.size)
    log_weights, _ = array_stats.power_scale_lw(log_density.ravel(), power, prob=TAIL_FRACTION)
    return np.exp(log_weights).reshape(log_density.shape)


def _compute_power_scaling(fit: Fit) -> pd.DataFrame:
    rows = _select_rows(fit)
    table = pd.DataFrame(index=list(rows))
    for name, log_density in (("prior", fit.log_prior), ("likelihood", fit.log_joint)):
        lower_weights, upper_weights = (_compute_importance_weights(log_density, power) for power in POWERS)
        table[name] = [
            float(
                array_stats.power_scale_sense(
                    _apply_scale(fit.rows[row], scale).reshape(log_density.shape), lower_weights, upper_weights, *POWERS
                )
            )
            for row, scale in rows.items()
        ]
    prior_draws = fit.prior.rows
    table["learned"] = [
        max(1 - (_compute_robust_sd(fit.rows[row], scale) / _compute_robust_sd(prior_draws[row], scale)) ** 2, 0)
        for row, scale in rows.items()
    ]
    is_prior_dominated = (table.prior >= SENSITIVITY_THRESHOLD) & (table.likelihood < SENSITIVITY_THRESHOLD)
    is_near_prior = np.array(
        [abs(_compute_median_shift(fit.rows[row], prior_draws[row], scale)) < 0.5 for row, scale in rows.items()], bool
    )
    conditions = [
        is_prior_dominated | ((table.learned < MIN_VARIANCE_REDUCTION) & is_near_prior),
        table.prior >= SENSITIVITY_THRESHOLD,
    ]
    table["diagnosis"] = np.select(conditions, ["mostly prior", "prior and data"], "data")
    return table


def _list_warnings(fit: Fit, table: pd.DataFrame) -> list[str]:
    warnings = [fit.shift_map.verdict] if fit.shift_search and fit.shift_map.from_prior else []
    if prior_dominated := list(table.index[table.diagnosis == "mostly prior"]):
        warnings.append(
            f"The data say little about {format_list(prior_dominated, 9)}: that part of the answer comes from the "
            "prior."
        )
    if prior_sensitive := list(table.index[table.diagnosis == "prior and data"]):
        warnings.append(
            f"The prior matters, as well as the data, for {format_list(prior_sensitive, 9)}. State the prior when you "
            "report that, or show that your conclusion survives others, with grid='standard'."
        )
    return warnings


def _summarize_refits(refits: Mapping[tuple[str, str], Fit]) -> pd.DataFrame:
    tables = {}
    for (label, name), fit in refits.items():
        reference_fit = refits[AS_FITTED, name]
        scales = {row: scale for row, scale in _select_rows(reference_fit).items() if row in fit.rows}
        table = summarize_draws({row: fit.rows[row] for row in scales}, 0.95)[["mean", "median", "lower", "upper"]]
        median_shifts = [
            _compute_median_shift(fit.rows[row], reference_fit.rows[row], scale) for row, scale in scales.items()
        ]
        tables[label, name] = table.assign(moved=median_shifts)
    return pd.concat(tables, names=["prior", "model", "quantity"])


def _rank_refits(refits: Mapping[tuple[str, str], Fit]) -> pd.DataFrame:
    table = pd.DataFrame(
        [fit.evidence for fit in refits.values()], pd.MultiIndex.from_tuples(refits, names=["prior", "model"])
    )
    table.columns = pd.Index(["log_evidence", "log_evidence_se"])
    prespecified_evidence = table.log_evidence.where(
        [not fit.model.histories.chosen_from_data for fit in refits.values()]
    ).groupby("prior", sort=False)
    if table.index.unique("model").size > 1:
        table["log_bayes_factor"] = table.log_evidence - prespecified_evidence.transform("max")
        table["rank"] = prespecified_evidence.rank(ascending=False).astype("Int64")
    if any(shift_maps := [fit.shift_search for fit in refits.values()]):
        table["shifts"] = [shift_map.probability.sum() if shift_map else np.nan for shift_map in shift_maps]
        table["prior_shifts"] = [shift_map.prior_count if shift_map else np.nan for shift_map in shift_maps]
    return table.assign(converged=[fit.converged for fit in refits.values()])


def _list_grid_warnings(estimates: pd.DataFrame, ranking: pd.DataFrame) -> list[str]:
    warnings = []
    if sensitive_rows := list(
        dict.fromkeys(
            f"{quantity} of {model}" for _, model, quantity in estimates.index[estimates.moved.abs() > MAX_MEDIAN_SHIFT]
        )
    ):
        warnings.append(
            "Over the grid, these move by more than their posterior standard deviation: "
            f"{format_list(sensitive_rows, 9)}."
        )
    if "rank" in ranking and len({model for _, model in ranking.index[ranking["rank"].fillna(0) == 1]}) > 1:
        best_models = [f"{model} ({label})" for label, model in ranking.index[ranking["rank"].fillna(0) == 1]]
        warnings.append(f"The model with the most evidence depends on the prior: {format_list(best_models, 9)}.")
    if unconverged := [f"{model} ({label})" for label, model in ranking.index[~ranking.converged]]:
        warnings.append(f"These fits did NOT converge: {format_list(unconverged, 9)}.")
    return warnings
