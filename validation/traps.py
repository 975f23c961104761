"""Default verdicts in scenarios known to mislead OU inference, simulated without this package."""

import importlib.util
import sys
from functools import cache

import numpy as np
import pandas as pd

import ou_pymc as ou
from benchmarks.page import get_data_path
from validation.common import fit_with_rng, format_percent, run_trials

REPLICATE_COUNT, COVERAGE_REPLICATES, FIRST_SEED, TIP_COUNTS = 30, 50, 3000, (100, 70, 130)
# Scenarios without an optimum: (setting, values). Successive data sets cycle through the values and `TIP_COUNTS`.
NEUTRAL = {
    "brownian": ("error", (0, 0.3, 0.15)),
    "clade_rate": ("factor", (10, 20, 5)),
    "relaxed_clock": ("spread", (1, 1.3, 0.7)),
    "regime_rate": ("factor", (5, 8, 3)),
    "jumps": ("count", (10, 6, 15)),
    "single_origin": ("jump", (3, 4, 2)),
    "unlogged": ("spread", (1, 1.3, 0.7)),
    "misplaced": ("pairs", (1, 2, 1)),
    "wrong_dates": ("spread", (0.5, 0.7, 0.3)),
    "trend": ("drift", (3, 4, 2)),
    "rounded": ("step", (1, 0.5, 0.75)),
    "accelerating": ("factor", (20, 30, 10)),
}
WITH_JUMPS, WITH_OPTIMUM = ("jumps", "single_origin"), ("adaptation", "clade_shift", "hidden_shifts")


@cache
def import_scenarios():
    spec = importlib.util.spec_from_file_location("traps", get_data_path("../traps.py"))
    module = sys.modules["traps"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def simulate_scenario(scenario, index, **settings):
    seed = FIRST_SEED + index
    if scenario in NEUTRAL:
        (name, values), fossils = NEUTRAL[scenario], scenario == "trend"
        tree = import_scenarios().birth_death(
            seed, round(TIP_COUNTS[index % 3] * (0.7 if fossils else 1)), fossils=fossils
        )
        settings = {"tree": tree, name: values[index % 3]}
    simulation = getattr(import_scenarios(), scenario)(seed, **settings)
    return ou.load(ou.Tree.from_newick(simulation.newick), simulation.table, "y"), simulation.truth


def count_detected_shifts(result, truth):
    """Count the true shifts that lie in a branch group with posterior probability of at least 0.5."""
    shifts = result.shift_map
    detected_nodes = {
        node for group in shifts.groups if shifts.compute_group_probability(group) >= 0.5 for node in group
    }
    return sum(result.data.tree.mrca(clade) in detected_nodes for clade in truth["shifts"])


def run_verdict_trial(rng, scenario, index):
    data, truth = simulate_scenario(scenario, index)
    fits = fit_with_rng(data, ou.panel(data, "regime"), rng)
    result = ou.compare(fits, refits=0 if scenario in NEUTRAL else None)  # Nothing counted there depends on LOO.
    row = {
        "selection": result.selection,
        "differs": result.differs,
        "regimes": result.supported == "OU2",
        "false shift": bool(fits["shifts"].shift_map.supported(0.95)),
        "converged": all(model_fit.converged for model_fit in result.fits.values()),
    }
    if scenario in NEUTRAL:
        return row | {"survivor": scenario not in WITH_JUMPS and bool(ou.search_shifts(data).shifts)}
    if scenario == "hidden_shifts":
        options = {"noise": False}
        ou_hypotheses = {
            "OU1": ou.OU(**options),
            "OU2": ou.OU(data.paint("regime"), **options),
            "shifts": ou.Shifts(rates=0, **options),
        }
        baseline_fits = fit_with_rng(data, ou_hypotheses | {"BM": ou.BM(**options)}, rng)
        neutral = max(baseline_fits["BM"].evidence.log, fits["BM"].evidence.log)
        row["baseline selection"] = max(baseline_fits[name].evidence.log for name in ou_hypotheses) >= neutral + 3
        row |= {
            "detected": count_detected_shifts(fits["shifts"], truth),
            "baseline detected": count_detected_shifts(baseline_fits["shifts"], truth),
        }
    return row


def run_half_life_trial(rng, changes, tip_error, index):
    data, truth = simulate_scenario("adaptation", index, changes=changes, error=tip_error)
    result = fit_with_rng(data, ou.OU("regime"), rng)
    lower, median, upper = np.quantile(result.rows["half_life"], [0.025, 0.5, 0.975]) / truth["half_life"]
    return {"covered": lower <= 1 <= upper, "ratio": median, "converged": result.converged}


def section():
    import_scenarios()
    table = run_trials(
        run_verdict_trial,
        [{"scenario": s, "index": i} for i in range(REPLICATE_COUNT) for s in (*NEUTRAL, *WITH_OPTIMUM)],
        1,
    )
    grouped, counts = table.groupby("scenario", sort=False), {}
    columns = {"selection": "Selection", "differs": "Regimes differ", "false shift": "A shift at 0.95"}
    for column, title in (columns | {"survivor": "One survives the search"}).items():
        counts[title] = grouped[column].agg(lambda values: int(values.astype(float).sum()))
    neutral = pd.DataFrame(counts, dtype=object).loc[list(NEUTRAL)]
    neutral.loc[list(WITH_JUMPS), ["A shift at 0.95", "One survives the search"]] = ""
    pooled = table[table.scenario.isin(list(NEUTRAL)[:-1])]
    adapted, clade, hidden = (grouped.get_group(name) for name in WITH_OPTIMUM)

    cells = [
        {"changes": c, "tip_error": b, "index": i}
        for i in range(COVERAGE_REPLICATES)
        for c in (8, 30)
        for b in (0, 0.3)
    ]
    covered = run_trials(run_half_life_trial, cells, 1)
    coverage = covered.groupby(["changes", "tip_error"]).agg({"covered": format_percent, "ratio": "median"})
    return [
        f"""`compare` on the default panel, for {REPLICATE_COUNT} data sets from each scenario of `../shared/traps.py`,
        at seeds that played no part in choosing the defaults. In the scenarios without an optimum, two data sets in
        three also have a smaller or larger tree (70 to 130 tips) and a stronger or weaker fault than the scenario's
        own. Every fit converged in {format_percent(table.converged)} of the comparisons.""",
        f"""Selection is reported falsely in **{format_percent(pooled.selection)}** of {len(pooled)} data sets. That
        leaves out `accelerating`, which on living species is the same distribution as OU1. Counts of
        {REPLICATE_COUNT}:""",
        neutral.rename_axis("No optimum"),
        f"""Where there is an optimum, the true regimes are supported in **{format_percent(adapted.regimes)}** of
        `adaptation` and **{format_percent(clade.regimes)}** of `clade_shift`, with selection in
        {format_percent(adapted.selection)} and {format_percent(clade.selection)}. In `hidden_shifts` selection is
        reported in **{format_percent(hidden.selection)}**, against
        {format_percent(hidden["baseline selection"].astype(bool))} when models without noise or rates need only beat
        BM. There `Shifts` places {hidden.detected.sum():.0f} of {3 * REPLICATE_COUNT} true shifts with probability 0.5,
        against {hidden["baseline detected"].sum():.0f} without noise or rates.""",
        f"""The 95% interval of the half-life in `adaptation`, with {COVERAGE_REPLICATES} data sets a row
        ({format_percent(covered.converged)} converged):""",
        coverage.set_axis(["Covers the truth", "Median over the truth"], axis=1).rename_axis(["Changes", "Tip error"]),
    ]
