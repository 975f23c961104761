"""Stepwise search for shifts, and a Bayesian test of the selected shifts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.core.draws import format_row_name
from ou_pymc.display import Part, Result, format_count, format_list, format_number
from ou_pymc.errors import InputError
from ou_pymc.hypotheses.ornstein_uhlenbeck import OU
from ou_pymc.hypotheses.shifts import Shifts
from ou_pymc.inference.fit import fit
from ou_pymc.latent.shift_map import format_directions
from ou_pymc.parameters.standard import ETA_LIMITS
from ou_pymc.phylo import Dataset, Painting
from ou_pymc.phylo.painting import paint_shifts
from ou_pymc.search.stepwise import PENALTIES, Searcher, Step

DEFAULT_MAX_SHIFTS = 50
MIN_SHIFT_Z_SCORE = 2.5  # more than 2, since the search selected the branch
MIN_SHIFT_PROBABILITY, BORDERLINE_RANGE = (
    0.95,
    (0.85, 0.99),
)  # Borderline probabilities are resampled until convergence.


@dataclass(frozen=True, eq=False, repr=False)
class ShiftSearch(Result):
    """`table` has a row for each shift that lowered the score: its `tips`, and the `shift` in their expected value.

    If they were tested it also has each one's `probability`, and whether it `survives`. `shifts` and `painting`
    include only the survivors. `steps` is the search path.
    """

    data: Dataset
    criterion: str
    score: float
    loglik: float
    params: dict[str, float]
    table: pd.DataFrame
    steps: pd.DataFrame
    reached_max_shifts: bool
    converged: bool  # whether the test's fit converged, or had no borderline probability

    @property
    def surviving_table(self) -> pd.DataFrame:
        return self.table[self.table.survives] if "survives" in self.table else self.table

    @property
    def shifts(self) -> list[tuple[str, ...]]:
        return list(self.surviving_table.tips)

    def painting(self) -> Painting:
        """The shifts as regimes to refit. It is marked as chosen from the data."""
        return paint_shifts(
            self.data.tree,
            list(self.surviving_table.index),
            f"a stepwise search of {self.data.label} by {self.criterion}",
        )

    @property
    def verdict(self) -> str:
        if self.table.empty:
            return f"No shift improves the score ({self.score:.2f}): one mean for all species is the answer."
        initial_score = self.steps.score.iloc[0]
        text = (
            f"With {format_count(len(self.table), 'shift')} the score falls from {initial_score:.2f} to "
            f"{self.score:.2f}."
        )
        if self.reached_max_shifts:
            text += " The search stopped at max_shifts; more might lower it further."
        if "survives" in self.table:
            survivor_count = len(self.surviving_table)
            text += (
                f" Allowing for tip noise and uneven rates, {survivor_count or 'none'} "
                f"{'survives' if survivor_count < 2 else 'survive'}"
            )
            text += ", and only those count as found." if survivor_count else ": no shift is found."
            return text if self.converged else f"{text} That test did NOT converge."
        text += " They were not tested against tip noise and uneven rates, which pass for shifts."
        return (
            text if self.criterion == "mbic" else f"{text} This criterion finds shifts that are not there; prefer mbic."
        )

    def parts(self) -> list[Part]:
        values = format_list([f"{name} {format_number(value)}" for name, value in self.params.items()])
        tables: list[Part] = [] if self.table.empty else [self.table.drop(columns="tips"), self.steps]
        if len(self.data.each) > 1 and (self.data.se.any() or np.isnan(self.data.values[self.data.observed]).any()):
            tables.append("The search itself took only the species that have every trait, and no standard errors.")
        title = f"Stepwise search for shifts in {self.data.label}, by {self.criterion}"
        return [title, self.verdict, f"Estimates, with the root fixed at its optimum: {values}.", *tables]


def _collect_estimates(
    searcher: Searcher, step: Step, traits: Sequence[str]
) -> tuple[dict[str, Any], dict[str, float]]:
    """The shift size columns of the result's table, and the parameter estimates at `step`."""
    params = {
        name: step.draw[draw_name].item()
        for name, draw_name in (("alpha", "alpha"), ("sigma2", "sigma2"), ("mean", "theta"))
    }
    if len(traits) == 1:
        return {"shift": step.draw["beta"][0] if step.shifts else np.empty(0)}, params
    beta, standard_errors, rates = searcher.compute_estimates(step)
    signs = np.sign(beta[1:]) * (np.abs(beta[1:]) > MIN_SHIFT_Z_SCORE * standard_errors[1:])
    shifts, variances, means = (
        {format_row_name(name, trait): value for trait, value in zip(traits, values, strict=True)}
        for name, values in (("shift", beta[1:].T), ("sigma2", rates), ("mean", beta[0]))
    )
    return {"moves": [format_directions(traits, row) for row in signs]} | shifts, {
        "alpha": params["alpha"]
    } | variances | means


def _compute_shift_probabilities(
    data: Dataset, nodes: Iterable[int], neighbours: list[np.ndarray], seed: int
) -> tuple[np.ndarray, bool]:
    """For each of `nodes`, the probability of the most probable placement that includes one of its `neighbours`.

    Also returns whether the result is conclusive: the fit converged, or no probability is in `BORDERLINE_RANGE`.
    """
    hypothesis = Shifts(min(5, data.n / 2))  # The prior is independent of the selected shift count.
    for draws in (1000, None):
        posterior = fit(data, hypothesis, seed=seed, draws=draws, progress=False)
        shift_map, probability = posterior.shift_map, np.empty(len(neighbours))
        for index, (node, adjacent_nodes) in enumerate(zip(nodes, neighbours, strict=True)):
            placement_probabilities = [
                shift_map.compute_group_probability(group)
                for group in shift_map.groups
                if np.isin(group, adjacent_nodes).any()
            ]
            probability[index] = max(placement_probabilities, default=shift_map.probability[node])
        if posterior.converged or not ((BORDERLINE_RANGE[0] < probability) & (probability < BORDERLINE_RANGE[1])).any():
            return probability, True
    return probability, False


def search_shifts(
    data: Dataset,
    criterion: str = "mbic",
    *,
    max_shifts: int | None = None,
    alpha_bounds: tuple[float, float] | None = None,
    test: bool = True,
    seed: int = 0,
) -> ShiftSearch:
    """Add, drop or move one shift at a time for as long as the score falls.

    Parameters
    ----------
    data : the trait and one tree. Multiple traits share the shifts, and `moves` names the traits that each changes.
        The search then uses only complete cases and no standard errors; the test uses all the data.
    criterion : "mbic" (the modified BIC), "bic", "aic" or "surface" (AIC with two parameters a shift).
    max_shifts : by default 50, and at most one for every four species.
    alpha_bounds : the lower and upper bounds of alpha.
    test : whether to test the shifts. The criteria assume one rate and no noise, and violating either produces
        false shifts. A shift survives if `Shifts`, which estimates both, has a placement of probability 0.95 on its
        branch or an adjacent one.
    seed : the random seed of the test's fit.

    Returns
    -------
    A result with the `shifts` that survive, a `table` of all that were found, the `steps`, and `painting()`.
    """
    criterion = criterion.lower()
    if criterion not in PENALTIES:
        raise InputError(f"There is no criterion {criterion!r}. Use one of {format_list(list(PENALTIES))}.")
    height = OU().classical(data).histories.height
    if len(data.trees) > 1:
        raise InputError("Shifts are placed on the branches of one tree. Load the data with one tree.")
    min_alpha, max_alpha = (ETA_LIMITS[0] / height, ETA_LIMITS[1] / height) if alpha_bounds is None else alpha_bounds
    if not 0 < min_alpha <= max_alpha < math.inf:
        raise InputError(f"alpha_bounds must be positive, finite and in order, not {alpha_bounds}.")
    shift_limit = min(DEFAULT_MAX_SHIFTS, data.n // 4) if max_shifts is None else max_shifts
    if shift_limit < 0:
        raise InputError(f"max_shifts cannot be {shift_limit}. Give 0 or more.")
    searcher = Searcher(data, criterion, (math.log(min_alpha * height), math.log(max_alpha * height)))
    if (shift_limit := min(shift_limit, searcher.data.n - 2 - len(data.each))) < 0:
        raise InputError(
            f"Only {searcher.data.n} species have all {len(data.each)} traits. Use ou.Shifts, or fewer traits."
        )
    path = [searcher.refit(())]
    while (step := searcher.find_next_step(path[-1], len(path[-1].shifts) < shift_limit)) is not path[-1]:
        path.append(step)

    tree, final_step = searcher.tree, path[-1]
    changes = ["start"]
    for before, after in pairwise(path):
        dropped, added = (
            [tree.branch_name(node) for node in set(first.shifts) - set(second.shifts)]
            for first, second in ((before, after), (after, before))
        )
        changes.append(
            f"move {dropped[0]} to {added[0]}"
            if dropped and added
            else f"drop {dropped[0]}"
            if dropped
            else f"add {added[0]}"
        )
    steps = pd.DataFrame(
        {
            "change": changes,
            "shifts": [len(step.shifts) for step in path],
            "loglik": [step.loglik for step in path],
            "score": [step.score for step in path],
        }
    )
    clades, (sizes, params) = (
        [tree.clade(node) for node in final_step.shifts],
        _collect_estimates(searcher, final_step, data.traits),
    )
    table = pd.DataFrame(
        {
            "clade": [tree.branch_name(node) for node in final_step.shifts],
            "species": list(map(len, clades)),
            **sizes,
            "tips": clades,
        },
        pd.Index(searcher.original_nodes[list(final_step.shifts)], name="node"),
    )
    converged = True
    if test:
        neighbours = [searcher.original_nodes[searcher.find_neighbours(node)] for node in final_step.shifts]
        probability, converged = (
            _compute_shift_probabilities(data, table.index, neighbours, seed) if neighbours else (np.empty(0), True)
        )
        table.insert(3, "probability", probability)
        table.insert(4, "survives", probability >= MIN_SHIFT_PROBABILITY)
    return ShiftSearch(
        data,
        criterion,
        final_step.score,
        final_step.loglik,
        params,
        table,
        steps.rename_axis("step"),
        len(final_step.shifts) == shift_limit,
        converged,
    )
