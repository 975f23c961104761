"""Effects of model misspecification on a posterior: the design of Lemmon and Moriarty (2004), applied to traits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws, collect_rows, select_draws
from ou_pymc.core.intervals import summarize_draws
from ou_pymc.display import Part, Result
from ou_pymc.errors import InputError
from ou_pymc.hypotheses.base import Hypothesis
from ou_pymc.hypotheses.ornstein_uhlenbeck import OU
from ou_pymc.hypotheses.shifts import Shifts
from ou_pymc.inference.estimate import Estimate, bind_hypotheses
from ou_pymc.model.model import Model
from ou_pymc.phylo import Dataset, Painting, Tree, as_tree
from ou_pymc.studies.replicate import fit_models
from ou_pymc.studies.runner import Runner, describe_failures, select_successful_rows

THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)
TIP_ERROR_SCENARIOS = ("tip error ignored", "tip error modelled")
SCENARIOS = ("model is right", *TIP_ERROR_SCENARIOS, "rate difference ignored")


@dataclass(frozen=True, eq=False)
class Crossing:
    """A job in which each task simulates one data set from a generating model and fits every model to it twice."""

    generating: Mapping[str, tuple[Model, Draws]]
    fitted: Mapping[str, Model]
    size: int

    def __len__(self) -> int:
        return self.size * len(self.generating)

    def key(self, task: int) -> dict[str, Any]:
        return {"generating": list(self.generating)[task // self.size]}

    def run(self, task: int, rng: np.random.Generator) -> list[dict[str, Any]]:
        model, draw = self.generating[self.key(task)["generating"]]
        data, true_values, rows = model.simulate_data(draw, rng), collect_rows(model.derive_quantities(draw)), []
        first_fits, second_fits = (fit_models(self.fitted, data, True, rng) for _ in range(2))
        for name, fit in first_fits.items():
            for row, summary in summarize_draws(fit.rows, 0.95).iterrows():
                quantity = fit.quantity_by_row[row]  # A per-regime rate is also compared with a shared true rate.
                value = true_values.get(str(row), true_values.get(quantity.name))
                if value is not None and not quantity.minor and summary.sd > 0:
                    rank_fraction = np.mean(fit.rows[row] < np.median(second_fits[name].rows[row]))
                    record = {
                        "fitted": name,
                        "quantity": row,
                        "truth": value[0],
                        "disagreement": abs(rank_fraction - 0.5),
                    }
                    rows.append(record | summary[["median", "lower", "upper"]].to_dict() | {"converged": fit.converged})
        return rows or [{"fitted": None}]


@dataclass(frozen=True, eq=False, repr=False)
class StudySummary(Result):
    """A study's summary `table`, and its `replicates`."""

    title: str
    about: str
    table: pd.DataFrame
    replicates: pd.DataFrame

    def parts(self) -> list[Part]:
        return [self.title, self.about, self.table, *describe_failures(self.replicates)]


def misspecification(
    generating: Mapping[str, Estimate], fitted: Mapping[str, Hypothesis] | None = None, size: int = 100, **runner: Any
) -> StudySummary:
    """Measure the effect of model misspecification on the posterior.

    Parameters
    ----------
    generating : fits to one data set, by name. Data are simulated at their estimates.
    fitted : the hypotheses to fit to each, by name. By default those of the fits.
    size : the number of data sets per generating model.
    **runner : keyword arguments of `Runner`, such as `seed`, `out` and `workers`.

    Returns
    -------
    A result whose `table` has the bias, width and coverage of each parameter, with the `replicates`.
    """
    if not (
        isinstance(generating, Mapping) and generating and all(isinstance(fit, Estimate) for fit in generating.values())
    ):
        raise InputError("misspecification needs fits by name to simulate from, as ou.fit_ml returns for a dict.")
    data = next(iter(generating.values())).data
    if any(fit.data.tree.tips != data.tree.tips or fit.data.difference(data) for fit in generating.values()):
        raise InputError("The fits are to different data. Fit them all to one data set.")
    truths = {name: (fit.model, _select_central_draw(fit)) for name, fit in generating.items()}
    models = bind_hypotheses(data, fitted or {name: fit.hypothesis for name, fit in generating.items()})
    replicates = Runner(**runner).run(Crossing(truths, models, size))
    rows = select_successful_rows(replicates).dropna(subset="fitted")
    if rows.empty:
        raise InputError("The fitted hypotheses share no parameter with the generating ones. Add one that does.")
    rows = rows.assign(
        bias=rows["median"] - rows.truth,
        width=rows.upper - rows.lower,
        coverage=rows.truth.between(rows.lower, rows.upper),
    )
    summaries = {
        "truth": "first",
        "bias": "median",
        "width": "median",
        "coverage": "mean",
        "disagreement": "max",
        "converged": "mean",
    }
    description = (
        "The median bias of the posterior median, and the median width and the coverage of 95% intervals. "
        "Disagreement is the most posterior probability between the medians of two independent runs."
    )
    return StudySummary(
        "Each generating model against each fitted one",
        description,
        rows.groupby(["generating", "fitted", "quantity"], sort=False).agg(summaries),
        replicates,
    )


def _select_central_draw(fit: Estimate) -> Draws:
    """Return the draw whose parameter ranks are closest to the median, or the maximum-likelihood estimate."""
    ranks = pd.DataFrame(
        {row: fit.rows[row] for row, quantity in fit.quantity_by_row.items() if quantity.parameter}
    ).rank(pct=True)
    return select_draws(fit.draws, np.array([((ranks - 0.5) ** 2).sum(axis=1).argmin()]))


@dataclass(frozen=True, eq=False)
class ShiftTrials:
    """A job in which each task simulates one data set with shifts on random clades, under one of the `SCENARIOS`."""

    tree: Tree
    shifts: int
    eta: float
    phi: float
    tip_error: float
    rate_ratio: float
    size: int

    def __len__(self) -> int:
        return self.size * len(SCENARIOS)

    def key(self, task: int) -> dict[str, Any]:
        return {"scenario": SCENARIOS[task // self.size]}

    def run(self, task: int, rng: np.random.Generator) -> list[dict[str, Any]]:
        tree, scenario, alpha = self.tree, self.key(task)["scenario"], self.eta / self.tree.height
        clade_sizes, data = tree.clade_size, Dataset.from_arrays(tree, np.zeros(tree.num_tips))
        true_nodes = rng.choice(
            np.flatnonzero((clade_sizes >= 3) & (clade_sizes <= tree.num_tips / 3)), self.shifts, replace=False
        )
        optimum, is_fast = np.zeros(tree.num_nodes), np.zeros(tree.num_nodes, int)
        for node in true_nodes:
            optimum[node : tree.clade_end[node]] += self.phi * rng.choice([-1, 1])
        if scenario == "rate difference ignored":
            fast_node = np.abs(clade_sizes - tree.num_tips / 3).argmin()
            is_fast[fast_node : tree.clade_end[fast_node]] = 1
        regimes, codes = np.unique(np.column_stack([optimum, is_fast]), axis=0, return_inverse=True)
        traits = OU(Painting.from_nodes(tree, codes), vary=("sigma2",), noise=True).simulate(
            data,
            seed=rng,
            alpha=alpha,
            theta=dict(enumerate(regimes[:, 0])),
            sigma2=dict(enumerate(2 * alpha * self.rate_ratio ** regimes[:, 1])),
            noise=self.tip_error**2 * (scenario in TIP_ERROR_SCENARIOS),
        )
        data = data.with_values(traits)
        model = Shifts(rates=0, noise=scenario == "tip error modelled").bind(data)
        fit = fit_models({"": model}, data, True, rng)[""]
        rows, probabilities = [], fit.placements().probability.round(3)
        for threshold in THRESHOLDS:
            detected = [
                set(group)
                for group, probability in zip(fit.shift_map.groups, probabilities, strict=True)
                if probability >= threshold
            ]
            false_count, missed_count = (
                sum(not group & set(true_nodes) for group in detected),
                len(set(true_nodes).difference(*detected)),
            )
            rows.append(
                {"threshold": threshold, "false": false_count, "missed": missed_count, "converged": fit.converged}
            )
        return rows


def shift_errors(
    tree: Any,
    *,
    shifts: int = 3,
    eta: float = 2,
    phi: float = 5,
    tip_error: float = 0.5,
    rate_ratio: float = 10,
    size: int = 50,
    **runner: Any,
) -> StudySummary:
    """Count false and missed shifts at thresholds from 0.5 to 1, when tip error or a rate difference is ignored.

    Parameters
    ----------
    tree : a `Tree` or a path.
    shifts : the number of true shifts in each data set.
    eta : the strength of selection, alpha times the tree's height.
    phi, tip_error : the size of a shift and of the error, in stationary standard deviations.
    rate_ratio : the rate multiplier of a clade with about a third of the tips.
    size : the number of data sets in each scenario.
    **runner : keyword arguments of `Runner`, such as `seed`, `out` and `workers`.

    Returns
    -------
    A result whose `table` has the mean counts, with the `replicates`. A placement is correct if it includes a true
    branch.
    """
    tree = as_tree(tree)
    clade_sizes = tree.clade_size
    if np.sum((clade_sizes >= 3) & (clade_sizes <= tree.num_tips / 3)) < shifts:
        raise InputError(f"The tree has too few clades of 3 tips up to a third of it for {shifts} shifts. Use fewer.")
    replicates = Runner(**runner).run(ShiftTrials(tree, shifts, eta, phi, tip_error, rate_ratio, size))
    table = (
        select_successful_rows(replicates)
        .groupby(["scenario", "threshold"], sort=False)[["false", "missed", "converged"]]
        .mean()
    )
    return StudySummary(
        "False and missed shifts", f"Mean numbers in a data set with {shifts} true shifts.", table, replicates
    )
