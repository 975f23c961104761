"""Adequacy of the models with latent shifts, jumps and rates."""

import numpy as np
import pandas as pd

import ou_pymc as ou
from validation.common import blank, fit, percent, repeat
from validation.traps import traps

FIRST_SEED, FAULT_COUNT, NULL_COUNT, MULTIVARIATE_COUNT = 61000, 30, 50, 20
FAULTS = {"unit": "One species in the wrong unit", "unlogged": "A log-normal trait left unlogged"}
HYPOTHESES = {"VariableRates": ou.VariableRates(), "Shifts": ou.Shifts()}
SHORT_FIT = {"chains": 2, "draws": 500}  # A default fit that is slow to converge takes minutes.
PULL = {"alpha": 2, "sigma2": 4, "theta": 0}
# By the model that is fitted: the parameters of its own simulation, or a scenario of traps.py.
NULL_CASES = {
    ("VariableRates", "its own, jump_sd 1"): {"sigma2": 1, "x0": 0, "jump_sd": 1},
    ("VariableRates", "its own, jump_sd 2.5"): {"sigma2": 1, "x0": 0, "jump_sd": 2.5},
    ("VariableRates", "`jumps`"): "jumps",
    ("Shifts", "its own, shift_sd 4"): PULL | {"shift_sd": 4},
    ("Shifts", "`hidden_shifts`"): "hidden_shifts",
}


def load_case(case, trait="y"):
    return ou.load(ou.Tree.from_newick(case.newick), case.table, trait)


def add_unit_error(case, rng):
    """Add log(1000) to, or subtract it from, one random species' `y`; returns its name."""
    row = rng.integers(len(case.table))
    case.table.loc[row, "y"] += rng.choice([-1, 1]) * np.log(1000)
    return case.table.species[row]


def check_panel(rng, fault, index):
    case = (traps().brownian if fault == "unit" else traps().unlogged)(FIRST_SEED + index)
    species = add_unit_error(case, rng) if fault == "unit" else None
    data = load_case(case)
    comparison = ou.compare(fit(data, ou.panel(data), rng), refits=0)  # The best model does not depend on LOO.
    adequacy = comparison.adequacy
    if fault == "unit":
        is_caught = not adequacy.ok and species in adequacy.outliers.index
    else:
        is_caught = not adequacy.ok or comparison.fits[comparison.best].model.claims.transformed
    return {"caught": is_caught, "best": comparison.best, "outlier_count": len(adequacy.outliers)}


def check_null(rng, model, source):
    seed, generator = int(rng.integers(FIRST_SEED, 2**31)), NULL_CASES[model, source]
    if isinstance(generator, str):
        data = load_case(getattr(traps(), generator)(seed))
    else:
        data = load_case(traps().brownian(seed))
        data = data.with_values(HYPOTHESES[model].simulate(data, seed=rng, **generator))
    return {"alarm": not ou.adequacy(fit(data, HYPOTHESES[model], rng, **SHORT_FIT)).ok}


def check_multivariate(rng, model, has_error):
    """Two correlated traits: Brownian with a unit error, or else sharing the model's expected number of events."""
    case = traps().brownian(int(rng.integers(FIRST_SEED, 2**31)))
    tree = ou.Tree.from_newick(case.newick)
    if has_error:
        hypothesis, parameters = ou.BM(), {"sigma2": 1, "x0": 0}
    else:
        hypothesis, expected_count = HYPOTHESES[model], 10 if model == "VariableRates" else 5
        nodes = np.flatnonzero(rng.random(tree.num_nodes - 1) < expected_count / (tree.num_nodes - 1)) + 1
        clades = [tuple(tree.clade(node)) for node in nodes]
        parameters = PULL | {"shift_sd": 4, "shifts": clades}
        if model == "VariableRates":
            parameters = {"sigma2": 1, "x0": 0, "jump_sd": 1, "jumps": clades}
    first, second = (hypothesis.simulate(blank(tree), seed=rng, **parameters).to_numpy() for _ in range(2))
    table = pd.DataFrame({"species": tree.tips, "y": first, "z": 0.6 * first + 0.8 * second})
    case = case._replace(table=table)
    species = add_unit_error(case, rng) if has_error else None
    adequacy = ou.adequacy(fit(load_case(case, ["y", "z"]), HYPOTHESES[model], rng, **SHORT_FIT))
    return {"alarm": not adequacy.ok and (not has_error or species in adequacy.outliers.index)}


def format_count(values):
    return f"{values.sum()} of {len(values)}"


def format_models(names):
    return ", ".join(f"{name} {count}" for name, count in names.value_counts().items())


def section():
    traps()
    panels = repeat(check_panel, [{"fault": fault, "index": i} for i in range(FAULT_COUNT) for fault in FAULTS], 1)
    nulls = repeat(check_null, [{"model": model, "source": source} for model, source in NULL_CASES], NULL_COUNT)
    cells = [{"model": model, "has_error": has_error} for model in HYPOTHESES for has_error in (True, False)]
    multivariate = repeat(check_multivariate, cells, MULTIVARIATE_COUNT)
    by_fault = panels.groupby("fault", sort=False).agg({"caught": format_count, "best": format_models})
    by_model = multivariate.groupby(["model", "has_error"], sort=False).alarm.agg(format_count).unstack(sort=False)
    extra_count = (panels.outlier_count[panels.fault == "unit"] > 1).sum()
    return [
        f"""The best model of `compare` on the default panel, for data sets of 100 tips from `../shared/traps.py`, at
        seeds that played no part in designing the statistics. The wrong unit counts only if the species is named; a
        second species is named too in {extra_count}. The unlogged trait also counts if the log scale is the best
        model.""",
        by_fault.set_axis(["Caught", "Best model"], axis=1).rename(FAULTS).rename_axis("Fault"),
        f"""On {len(nulls)} data sets with real jumps and shifts, fitted with 2 chains of 500 draws, the verdict raises
        a false alarm in **{percent(nulls.alarm)}**. The simulations of `VariableRates` also draw shifts in rate.""",
        nulls.groupby(["model", "source"], sort=False)
        .alarm.agg(format_count)
        .to_frame("False alarms")
        .rename_axis(["Model", "Data"]),
        """With two correlated traits, one of which has the wrong unit, or which share real jumps or shifts, in
        fits of the same length:""",
        by_model.rename(columns={True: "Wrong unit caught", False: "False alarms"}).rename_axis("Model"),
    ]
