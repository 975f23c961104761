"""Power analysis on the user's tree and painting: selection frequency and estimation error of the true hypothesis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.checks.scores import ML_CRITERIA
from ou_pymc.core.draws import Draws, count_draws, select_draws
from ou_pymc.display import Part, Result, format_list
from ou_pymc.errors import InputError
from ou_pymc.hypotheses.base import Hypothesis
from ou_pymc.hypotheses.builtin import BuiltinHypothesis
from ou_pymc.hypotheses.ornstein_uhlenbeck import OU
from ou_pymc.hypotheses.panel import panel
from ou_pymc.inference.estimate import Estimate, bind_hypotheses
from ou_pymc.model.evaluation import read_params
from ou_pymc.model.model import Model
from ou_pymc.phylo import Dataset
from ou_pymc.studies.replicate import fit_models
from ou_pymc.studies.runner import Runner, describe_failures, select_successful_rows

LOCATION_PARAMETERS = ("theta", "x0", "beta")
BAYESIAN_CRITERIA = ("loo", "waic", "evidence")


def estimate_power(win_count: Any, dataset_count: Any) -> Any:
    """Equation 3 of Cressler, Butler and King (2015), which is never exactly 0 or 1."""
    return (win_count + 0.5) / (dataset_count + 1)


def _compute_score(fit: Any, criterion: str) -> float:
    """Return the score of `fit` under `criterion`, signed so that higher is better."""
    if criterion in ML_CRITERIA:
        return -getattr(fit, criterion)
    if criterion == "evidence":
        return fit.evidence.log
    from ou_pymc.checks.predictive import leave_one_out

    result = leave_one_out(fit)
    return (result.elpd if criterion == "loo" else result.waic).sum()


@dataclass(frozen=True, eq=False)
class Trials:
    """A job that simulates `size` data sets from `source` for each grid cell, each from one of the cell's draws."""

    source: Model
    models: Mapping[str, Model]
    truth: str  # the key in `models` of the hypothesis of `source`
    cells: tuple[tuple[dict[str, float], Draws], ...]
    size: int
    criterion: str

    def __len__(self) -> int:
        return self.size * len(self.cells)

    def key(self, task: int) -> dict[str, Any]:
        return {"cell": task // self.size, **self.cells[task // self.size][0]}

    def run(self, task: int, rng: np.random.Generator) -> list[dict[str, Any]]:
        model, draws = self.source, self.cells[task // self.size][1]
        draw = select_draws(draws, np.array([task % count_draws(draws)]))
        fits = fit_models(self.models, model.simulate_data(draw, rng), self.criterion in BAYESIAN_CRITERIA, rng)
        row: dict[str, Any] = {"winner": max(fits, key=lambda name: _compute_score(fits[name], self.criterion))}
        for quantity in model.derive_quantities(draw).values():
            for name, true_value in (
                quantity.rows.items() if quantity.parameter or quantity.name in ("eta", "phi") else ()
            ):
                if name in (estimates := fits[self.truth].rows):
                    row |= {f"true {name}": true_value[0], f"estimated {name}": np.median(estimates[name])}
        return [row | {"converged": all(fit.converged for fit in fits.values())}]


@dataclass(frozen=True, eq=False, repr=False)
class Power(Result):
    """The results of `power`.

    `table` has one row per setting: each hypothesis's selection frequency, and the `power` for the true one. `errors`
    has the true hypothesis's estimation errors in each setting, over all data sets: relative to the true value, but in
    trait units for optima, root and slopes. `replicates` has one row per data set.
    """

    truth: str
    criterion: str
    table: pd.DataFrame
    errors: pd.DataFrame
    replicates: pd.DataFrame

    def parts(self) -> list[Part]:
        low, high = self.table[self.truth].min(), self.table[self.truth].max()
        fraction_text = f"{low:.0%}" if len(self.table) == 1 else f"{low:.0%} to {high:.0%}"
        verdict = f"When {self.truth} is true, {self.criterion} picks it in {fraction_text} of data sets on this tree."
        if high < 0.5:
            verdict += " Failing to find it in real data would say little."
        verdict += " The tree and painting are taken as known, so this is optimistic."
        if unconverged_count := int((~select_successful_rows(self.replicates).converged).sum()):
            verdict += f" In {unconverged_count} data sets a fit did NOT converge."
        errors = self.errors.median_error.unstack(sort=False)
        return [
            f"Power for {self.truth}",
            verdict,
            self.table,
            "Median absolute errors:",
            errors,
            *describe_failures(self.replicates),
        ]


def power(
    source: Dataset | Estimate,
    truth: Hypothesis | None = None,
    rivals: Mapping[str, Hypothesis] | None = None,
    *,
    eta: float | Sequence[float] = (0.5, 1, 2, 5),
    phi: float | Sequence[float] = (0.5, 1, 2, 5),
    size: int = 200,
    criterion: str = "aicc",
    **runner: Any,
) -> Power:
    """Simulate data, fit the true hypothesis and its alternatives, and count how often each is selected.

    Parameters
    ----------
    source : a fit, whose estimates or posterior give the data; or a data set.
    truth : with a data set, the OU hypothesis to simulate. Its optima are equally spaced, in the order of the regimes'
        observed means.
    rivals : hypotheses by name. By default those of `panel`.
    eta, phi : with a data set, the grid of selection strengths and of separations between the optima.
    size : the number of data sets for each setting.
    criterion : "aicc", "bic", or the slower "loo", "waic" or "evidence".
    **runner : keyword arguments of `Runner`, such as `seed`, `out` and `workers`.

    Returns
    -------
    A result whose `table` has each hypothesis's selection frequency, with the estimation `errors` and the `replicates`.
    """
    if criterion not in (*ML_CRITERIA, *BAYESIAN_CRITERIA):
        raise InputError(
            f"There is no criterion {criterion!r}. Use one of {format_list((*ML_CRITERIA, *BAYESIAN_CRITERIA))}."
        )
    cells: tuple[tuple[dict[str, float], Draws], ...]
    if isinstance(source, Estimate) and truth is None:
        model, cells = source.model, (({}, source.thinned(max(size, 1))),)
    elif isinstance(source, Dataset) and isinstance(truth, OU) and len(source.traits) == 1:
        model = bound = truth.classical(source, guided=False)
        cells = _build_parameter_grid(bound, np.atleast_1d(eta), np.atleast_1d(phi))
    else:
        raise InputError("power needs a fit, or one trait and an OU hypothesis such as ou.OU('diet').")
    hypothesis = model.hypothesis
    if rivals is None:
        if not isinstance(hypothesis, BuiltinHypothesis):
            raise InputError(f"{hypothesis.label} has no usual rivals. Name some with rivals=.")
        shared_options = "merge", "predictors", "predictor_covariates", "defaults", "noise", "independent"
        options = {key: getattr(hypothesis, key) for key in shared_options} | (
            {
                "root": hypothesis.root,
                "sampled": hypothesis.sampled,
                "tracks": hypothesis.tracks,
                "pull": hypothesis.pull,
            }
            if isinstance(hypothesis, OU)
            else {}
        )
        rivals = panel(model.data, hypothesis.regimes, shifts=False, **options)
    name = next(
        (name for name, rival in rivals.items() if rival == hypothesis),
        f"{hypothesis.label} (true)" if hypothesis.label in rivals else hypothesis.label,
    )
    models = bind_hypotheses(
        model.data,
        {key: rival for key, rival in rivals.items() if key != name} | {name: hypothesis},
        classical=criterion in ML_CRITERIA,
    )
    for candidate in models.values() if criterion in ML_CRITERIA else ():
        if not candidate.has_maximum:
            raise InputError(f"{candidate.label} has no maximum-likelihood fit. Use criterion='evidence' or 'loo'.")

    replicates = Runner(**runner).run(Trials(model, models, name, cells, size, criterion))
    successful_rows, group_columns = select_successful_rows(replicates), list(cells[0][0]) or ["cell"]
    wins = pd.crosstab([successful_rows[key] for key in group_columns], successful_rows.winner).reindex(
        columns=list(models), fill_value=0
    )
    table = wins.div(wins.sum(axis=1), axis=0).assign(power=estimate_power(wins[name], wins.sum(axis=1)))
    true_quantities = model.derive_quantities(select_draws(cells[0][1], slice(1))).values()
    names = [row for quantity in true_quantities for row in quantity.rows if f"true {row}" in successful_rows]
    location_rows = {
        row for quantity in true_quantities if quantity.name in LOCATION_PARAMETERS for row in quantity.rows
    }
    return Power(
        name,
        criterion,
        table.rename_axis(columns=None),
        _summarize_errors(successful_rows, group_columns, names, location_rows),
        replicates,
    )


def _build_parameter_grid(model: Model, etas: np.ndarray, phis: np.ndarray) -> Any:
    """Return a cell per (eta, phi). The stationary sd equals the trait's, preserving the relative size of errors."""
    if not (etas.size and phis.size and (etas > 0).all() and (phis > 0).all()):
        raise InputError("eta and phi must be positive. The paper's study spans 0.2 to 5 in both.")
    if extra_parameters := sorted(model.univariate_parameters.layout.keys() - {"alpha", "sigma2", "theta", "x0"}):
        raise InputError(
            f"eta and phi do not say what {format_list(extra_parameters)} should be. Give power a fit instead."
        )
    data, scales, regimes = model.data, model.univariate_parameters.scales, list(model.histories.regimes)
    optimum_ranks = pd.Series(0.0, regimes)
    if model.histories.paintings:
        means = pd.Series(data.values, data.tree.tips).groupby(model.histories.paintings[0].tip_regimes).mean()
        optimum_ranks = means.reindex(regimes).fillna(scales.trait_mean).rank(method="first") - (len(regimes) + 1) / 2
    cells = []
    for eta, phi in product(etas.tolist(), phis.tolist() if len(regimes) > 1 else [0.0]):
        alpha, theta = eta / scales.tree_height, scales.trait_mean + optimum_ranks * phi * scales.residual_sd
        params = {"alpha": alpha, "sigma2": 2 * alpha * scales.residual_sd**2, "theta": theta.to_dict()}
        root = {"x0": theta.iloc[scales.root_regime]} if "x0" in model.univariate_parameters.layout else {}
        cells.append(({"eta": float(eta), "phi": float(phi)}, read_params(model, params | root)))
    return tuple(cells)


def _summarize_errors(
    successful_rows: pd.DataFrame, group_columns: list[str], names: list[str], location_rows: set[str]
) -> pd.DataFrame:
    """Summarize the errors of the quantities `names`: in trait units for `location_rows`, and otherwise relative."""
    errors = pd.DataFrame(
        {name: successful_rows[f"estimated {name}"] - successful_rows[f"true {name}"] for name in names}
    )
    for name in names:
        if name not in location_rows:
            errors[name] /= successful_rows[f"true {name}"].abs()
    keys = [successful_rows[key] for key in group_columns]
    statistics = {
        "median_bias": errors.groupby(keys).median(),
        "median_error": errors.abs().groupby(keys).median(),
        "rmse": (errors**2).groupby(keys).mean() ** 0.5,
    }
    return pd.DataFrame({name: statistic.stack() for name, statistic in statistics.items()}).rename_axis(
        [*group_columns, "quantity"]
    )
