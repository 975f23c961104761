"""Posterior predictive checks of model adequacy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.checks.advice import STATISTIC_INFO, list_advice
from ou_pymc.checks.conflict import PriorConflict, find_prior_conflicts
from ou_pymc.core.draws import Draws, select_draws
from ou_pymc.core.types import StandardizedResiduals
from ou_pymc.display import Part, Result, format_list
from ou_pymc.errors import InputError
from ou_pymc.inference.estimate import Estimate
from ou_pymc.model.model import Model
from ou_pymc.phylo import Dataset
from ou_pymc.threads import map_in_threads

type Statistic = Callable[[pd.Series], float]

SIGNIFICANCE_LEVEL, BORDERLINE_P_VALUE, DEFAULT_DRAW_COUNT = 0.05, 0.15, 1000
ONE_SIDED_STATISTICS = ("d.cdf", "outlier", "clade rate", "clade mean", "loo-pit", "tip jump")
# Latent events absorb most misfit, so statistics that condition on them have low power and a low type I error rate.
# The two marginal statistics are adjusted separately, each at a third of SIGNIFICANCE_LEVEL.
MARGINAL_STATISTICS, MARGINAL_FACTOR = ("tip jump", "mean-variance"), 3
MARGINAL_DRAW_COUNT = 41  # for the observed marginal statistics, which barely depend on the parameters


@dataclass(frozen=True, eq=False, repr=False)
class Adequacy(Result):
    """`observed` and `replicated` have a row per draw and a column per statistic. `loo_pit` should be uniform."""

    fit: Estimate
    table: pd.DataFrame
    observed: pd.DataFrame
    replicated: pd.DataFrame
    outliers: pd.DataFrame
    clades: pd.DataFrame
    loo_pit: pd.Series
    conflicts: list[PriorConflict]

    @property
    def ok(self) -> bool:
        """Whether every statistic passed. This does not prove that the model is correct."""
        return bool(self.table.ok.all())

    def describe_statistics(self, mask: pd.Series) -> str:
        """Describe the statistics in the rows of `table` that `mask` selects."""
        descriptions = [
            STATISTIC_INFO[name].about if name in STATISTIC_INFO else name for name in self.table.index[mask]
        ]
        directions = self.table["worst in"][mask] if "worst in" in self.table else [""] * len(descriptions)
        return "; ".join(
            f"{description} ({direction})" if direction else description
            for description, direction in zip(descriptions, directions, strict=True)
        )

    @property
    def advice(self) -> list[str]:
        """The usual cause of each failed statistic, and the model options that have not been tried."""
        failed = self.table.index[~self.table.ok].drop([conflict.name for conflict in self.conflicts], errors="ignore")
        return list_advice(list(failed), self.fit)

    @property
    def verdict(self) -> str:
        label, failed = self.fit.label, list(self.table.index[~self.table.ok])
        outliers = f" Outlying species: {format_list(list(self.outliers.index), 10)}." if len(self.outliers) else ""
        if not failed:
            borderline = self.describe_statistics(self.table.p_adjusted < BORDERLINE_P_VALUE)
            text = (
                f"No fault found: data simulated from {label} resemble yours in all {len(self.table)} statistics. "
                "That is not proof that the model is right."
            )
            return f"{text} It is a close call in: {borderline}.{outliers}" if borderline else text
        outcome = "narrowly fails" if self.table.p_adjusted.min() > SIGNIFICANCE_LEVEL / 2 else "fails"
        text = f"{label} does not describe these data. "
        text += f"Allowing for {len(self.table)} tests, it {outcome} in: {self.describe_statistics(~self.table.ok)}."
        for conflict in self.conflicts:
            if conflict.name in failed:
                text += f" {conflict.message}"
        text += outliers
        for clade in self.clades.itertuples():
            text += f" The clade from {clade.Index} ({clade.species} species) is {clade.fault}."
        return text

    def parts(self) -> list[Part]:
        return [f"Adequacy of {self.fit.label}", *self.fit.warnings, " ".join([self.verdict, *self.advice]), self.table]


def adequacy(
    fit: Estimate,
    statistic: Statistic | Mapping[str, Statistic] | None = None,
    *,
    draws: int | None = None,
    seed: int = 0,
) -> Adequacy:
    """Compare the data with data sets simulated from a fit, one per posterior draw.

    A statistic fails when its p-value times the number of statistics is at most 0.05. A model with latent shifts,
    jumps or rates is also compared with simulations that draw new ones, in two statistics whose p-values are tripled.

    Parameters
    ----------
    fit : from `fit` or `fit_ml`.
    statistic : an additional statistic, or a dict of them by name. Each is a function of the trait values: a Series
        by species, or a DataFrame for multiple traits.
    draws : the number of simulations. By default 1,000, and 8,000 for a borderline result, so that Monte Carlo error
        seldom decides the verdict.
    seed : the random seed of the simulations.

    Returns
    -------
    A result with a `verdict`, `ok`, a `table` of the statistics, and the `outliers` and `clades` that fit poorly.
    """
    if not isinstance(fit, Estimate):
        raise InputError(f"adequacy checks one fit, not a {type(fit).__name__}. Give it one, such as fits['OU3'].")
    fit.require_posterior("a posterior predictive check")
    user_statistics = dict(statistic) if isinstance(statistic, Mapping) else {"own": statistic} if statistic else {}
    builtin_count = len(STATISTIC_INFO.keys() - {*MARGINAL_STATISTICS, "correlations"}) + (len(fit.data.traits) > 1)
    min_draw_count = round(2 * (builtin_count + len(user_statistics)) / SIGNIFICANCE_LEVEL)
    if draws is not None and draws < min_draw_count:
        raise InputError(f"Some statistics could never fail with {draws} draws. Use {min_draw_count} or more.")
    conflicts = find_prior_conflicts(fit)
    result = _run_predictive_check(fit, user_statistics, conflicts, draws or DEFAULT_DRAW_COUNT, seed)
    differences = result.observed - result.replicated
    is_conclusive = (
        not SIGNIFICANCE_LEVEL / 5 < result.table.p_adjusted.min() <= BORDERLINE_P_VALUE
        or (differences.mean().abs() > 5 * differences.std()).any()
    )
    return (
        result
        if draws or is_conclusive
        else _run_predictive_check(fit, user_statistics, conflicts, 8 * DEFAULT_DRAW_COUNT, seed)
    )


def _run_predictive_check(
    fit: Estimate, user_statistics: Mapping[str, Statistic], conflicts: list[PriorConflict], draw_count: int, seed: int
) -> Adequacy:
    model, draws, data = fit.model, fit.thinned(draw_count), fit.data
    species = pd.Index(data.species, name="species")

    def compute_user_statistics(traits: np.ndarray) -> np.ndarray:
        values = [
            [float(statistic(data.labelled(row))) for statistic in user_statistics.values()]
            for row in (traits if user_statistics else ())
        ]
        return np.reshape(values, (len(traits), len(user_statistics)))

    def simulate_batch(draw_indices: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray, np.ndarray]:
        batch_draws, rng = select_draws(draws, draw_indices), np.random.default_rng([seed, draw_indices[0]])
        traits = model.simulate(batch_draws, rng)
        (observed, pit_sums), replicated = (
            model.compute_statistics(batch_draws),
            model.compute_statistics(batch_draws, traits)[0],
        )
        if redrawn := model.redraw_events(batch_draws, rng):
            replicated = replicated.join(
                model.compute_marginal_statistics(batch_draws, model.simulate(redrawn, rng)).table
            )
        return observed, replicated, compute_user_statistics(traits), pit_sums

    residuals, batches = (
        model.compute_residuals(draws),
        np.array_split(np.arange(draw_count), max(draw_count // 125, 2)),
    )
    observed_batches, replicated_batches, user_batches, pit_sum_batches = zip(
        *map_in_threads(simulate_batch, batches), strict=True
    )
    observed, replicated = (pd.concat(tables, ignore_index=True) for tables in (observed_batches, replicated_batches))
    if "tip jump" in replicated:
        marginal = model.compute_marginal_statistics(fit.thinned(MARGINAL_DRAW_COUNT))
        observed[marginal.table.columns] = marginal.table.to_numpy()[
            np.arange(draw_count) * MARGINAL_DRAW_COUNT // draw_count
        ]
    *frames, worst_directions = _pool_directions(observed, replicated)
    user_names = [f"own {name}" if name in STATISTIC_INFO else name for name in user_statistics]
    for frame, values in zip(
        frames,
        (compute_user_statistics(data.values[None, data.observed]).repeat(draw_count, 0), np.vstack(user_batches)),
        strict=True,
    ):
        if undefined := [name for name, column in zip(user_names, values.T, strict=True) if np.isnan(column).any()]:
            raise InputError(f"The statistic {undefined[0]} gave NaN. It must give a number for any trait values.")
        frame[user_names] = values
    for conflict in conflicts:
        for frame, values in zip(frames, (conflict.posterior, conflict.prior), strict=True):
            frame[conflict.name] = np.resize(values, draw_count)
    table, (weight_sums, pit_sums) = (
        _compute_p_values(frames[0], frames[1], [*ONE_SIDED_STATISTICS, *worst_directions], conflicts),
        np.sum(pit_sum_batches, axis=0),
    )
    if worst_directions:
        table.insert(1, "worst in", [worst_directions.get(name, "") for name in table.index])
    pit = pd.Series(pit_sums / weight_sums, species, name="loo_pit")
    has_jumps = table.p_adjusted.get("tip jump", 1) < BORDERLINE_P_VALUE
    jumps = _find_tip_jumps(marginal.z_scores[worst_directions.get("tip jump", "")]) if has_jumps else {}
    outliers = _find_outliers(model, draws, residuals.species, jumps)
    return Adequacy(fit, table, frames[0], frames[1], outliers, _find_failed_clades(residuals, table), pit, conflicts)


def _pool_directions(
    observed: pd.DataFrame, replicated: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, str]]:
    """Reduce each multivariate statistic to its most extreme z-score, standardized by `replicated`.

    Returns the pooled observed and replicated tables and, by statistic, the most extreme direction in `observed`.
    """
    if observed.columns.nlevels == 1:
        return observed, replicated, {}
    pooled, worst_directions = (dict[str, pd.Series](), dict[str, pd.Series]()), {}
    for name in observed.columns.unique(0):
        mean, sd = replicated[name].mean(), replicated[name].std()
        z_scores = [((frame[name] - mean) / sd).replace([np.inf, -np.inf], np.nan) for frame in (observed, replicated)]
        z_scores = z_scores if name in ONE_SIDED_STATISTICS else [frame_z_scores.abs() for frame_z_scores in z_scores]
        worst_directions[name] = z_scores[0].mean().fillna(-np.inf).idxmax()
        for frame, frame_z_scores in zip(pooled, z_scores, strict=True):
            frame[name] = frame_z_scores.max(axis=1)
    return pd.DataFrame(pooled[0]), pd.DataFrame(pooled[1]), worst_directions


def _compute_p_values(
    observed: pd.DataFrame, replicated: pd.DataFrame, one_sided: list[str], conflicts: list[PriorConflict]
) -> pd.DataFrame:
    """A row per statistic, with its posterior predictive p-value before and after Bonferroni adjustment."""
    conflict_names = {conflict.name for conflict in conflicts}
    rows = {}
    for name in observed.columns:
        observed_values, replicated_values = observed[name].to_numpy(), replicated[name].to_numpy()
        is_defined = ~np.isnan(observed_values + replicated_values)
        if is_defined.mean() < 0.5:  # For example, a slope on branch lengths that are all equal.
            continue
        observed_values, replicated_values = observed_values[is_defined], replicated_values[is_defined]
        upper_p, lower_p = (
            (1 + np.sum(in_tail)) / (1 + observed_values.size)
            for in_tail in (replicated_values >= observed_values, replicated_values <= observed_values)
        )
        p_value = upper_p if name in one_sided else min(2 * min(upper_p, lower_p), 1)
        default_description = "your prior" if name in conflict_names else "your own"
        rows[name] = (
            STATISTIC_INFO[name].about if name in STATISTIC_INFO else default_description,
            observed_values.mean(),
            replicated_values.mean(),
            p_value,
        )
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["about", "observed", "expected", "p"])
    is_marginal = table.index.isin(MARGINAL_STATISTICS)
    table["p_adjusted"] = np.minimum(table.p * np.where(is_marginal, MARGINAL_FACTOR, np.sum(~is_marginal)), 1)
    table["ok"] = table.p_adjusted > SIGNIFICANCE_LEVEL
    return table


def _find_tip_jumps(z_scores_by_draw: np.ndarray) -> dict[int, float]:
    """The z-score, by index, of each species that "tip jump" selects under most draws; the most extreme first."""
    z_scores = np.median(z_scores_by_draw, axis=0)
    return {int(index): z_scores[index] for index in np.argsort(-np.abs(z_scores)) if z_scores[index]}


def _find_outliers(model: Model, draws: Draws, z_scores: np.ndarray, jumps: Mapping[int, float]) -> pd.DataFrame:
    """Find outlying species one at a time, holding out each so that it does not inflate its sisters' z-scores."""
    data, outliers = model.data, dict(jumps)
    z_threshold = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2 / data.n)
    while (
        len(outliers) < min(10, data.n - 2) and abs(z_scores[worst_index := np.abs(z_scores).argmax()]) >= z_threshold
    ):
        outliers.setdefault(int(worst_index), z_scores[worst_index])
        model = model.without(np.array([worst_index]))
        z_scores = model.compute_residuals(draws).species
    rows = [(data.values[data.observed][index].tolist(), z_score) for index, z_score in outliers.items()]
    return pd.DataFrame(rows, pd.Index([data.species[index] for index in outliers], name="species"), ["value", "z"])


def _find_failed_clades(residuals: StandardizedResiduals, table: pd.DataFrame) -> pd.DataFrame:
    """The most extreme clade for each failed clade statistic."""
    tree, rows = residuals.tree, []
    for name, z_scores, descriptions in (
        ("clade mean", residuals.clade_mean, ("lower than predicted", "higher than predicted")),
        ("clade rate", residuals.clade_rate, ("slower than the rest", "faster than the rest")),
    ):
        if name in table.index and not table.ok[name]:
            tips = tree.clade(node := int(np.abs(z_scores * (tree.clade_size > 1)).argmax()))
            rows.append(
                (tree.branch_name(node), descriptions[int(z_scores[node] > 0)], z_scores[node], len(tips), tips)
            )
    return pd.DataFrame(rows, columns=["clade", "fault", "z", "species", "tips"]).set_index("clade")


def contrast_statistics(data: Dataset, hypothesis: Any, *, file_order: bool = False, **params: Any) -> pd.Series:
    """The adequacy statistics at given parameters.

    Parameters
    ----------
    data, hypothesis, **params : as for `hypothesis.loglik`.
    file_order : take contrasts as first child minus second as the file has them, and let d.cdf use their signs, as
        in arbutus. Otherwise nothing depends on the order of children.

    Returns
    -------
    A Series of the statistics by name.
    """
    return hypothesis.statistics(data, file_order, params)
