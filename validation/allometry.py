"""Slopes with measurement error in the predictor, and slope shifts, on data simulated without this package."""

import numpy as np
import pandas as pd

import ou_pymc as ou
from validation.common import fit_with_rng, format_percent, run_trials
from validation.traps import import_scenarios

SLOPE, RELATIVE_ERROR, COVERAGE_REPLICATES, SHIFT_REPLICATES = 0.75, 0.3, 60, 60
PREDICTORS = {"Brownian": 0.0, "pulled, eta 3": 3.0, "independent": 1e3}


def compute_tip_covariance(tree, eta):
    """Return the tip covariance for a tree of height 1, with unit variances: OU if `eta` > 0, else Brownian."""
    membership = tree.below[:, tree.tips]
    shared_time = membership.T * tree.length @ membership
    return np.exp(-2 * eta * (1 - shared_time)) if eta else shared_time


def simulate_trait(tree, eta, rng):
    return np.linalg.cholesky(compute_tip_covariance(tree, eta) + 1e-12 * np.eye(tree.tips.size)) @ rng.normal(
        size=tree.tips.size
    )


def simulate_tree(rng, tip_count):
    return import_scenarios().Tree.parse(import_scenarios().birth_death(int(rng.integers(10**6, 10**9)), tip_count))


def build_dataset(tree, se=None, **columns):
    return ou.load(ou.Tree.from_newick(tree.newick()), pd.DataFrame(columns, tree.clade(0)), "y", se=se)


def run_attenuation_trial(rng, predictor):
    tree = simulate_tree(rng, 100)
    x = simulate_trait(tree, PREDICTORS[predictor], rng)
    columns = {
        "y": SLOPE * x + 0.3 * simulate_trait(tree, 2, rng),
        "x": rng.normal(x, RELATIVE_ERROR * x.std()),
        "x_se": RELATIVE_ERROR * x.std(),
    }
    row = {}
    for name, se in (("modelled", {"x": "x_se"}), ("ignored", None)):
        result = fit_with_rng(build_dataset(tree, se, **columns), ou.OU(predictors=["x"]), rng)
        lower, median, upper = np.quantile(result.rows["beta[x]"], [0.025, 0.5, 0.975])
        row |= {name: lower <= SLOPE <= upper, f"{name} slope": median, f"{name} converged": result.converged}
    return row


def run_slope_shift_trial(rng, errors):
    """Change two clades' slopes by `errors` standard errors, about each clade's mean so that only the slope differs."""
    while True:
        tree = simulate_tree(rng, 300)
        nodes = tree.pick(rng, 37 / 300, 43 / 300, 2)
        clades = tree.below[nodes][:, tree.tips]
        if (np.abs(clades.sum(1) - 40) <= 3).all():
            break
    x = simulate_trait(tree, 0, rng)
    centered_x = clades * (x - (clades @ x / clades.sum(1))[:, None])
    design = np.vstack([np.ones(x.size), x, clades, centered_x])
    se = 0.3 * np.sqrt(np.diag(np.linalg.inv(design @ np.linalg.solve(compute_tip_covariance(tree, 3), design.T))))[-2:]
    y = SLOPE * x + errors * se * rng.choice([-1, 1], 2) @ centered_x + 0.3 * simulate_trait(tree, 3, rng)
    data = build_dataset(tree, y=y, x=x)
    result = fit_with_rng(data, ou.Shifts(predictors=["x"], vary="beta"), rng)
    shifts, true_nodes = result.shift_map, [data.tree.mrca(tree.clade(node)) for node in nodes] if errors else []
    detected_groups = [set(group.tolist()) for group in shifts.groups if shifts.compute_group_probability(group) >= 0.5]
    false_groups = [group for group in detected_groups if group.isdisjoint(true_nodes)]
    missed_nodes = [node for node in true_nodes if not any(node in group for group in detected_groups)]
    parent = data.tree.parent
    adjacent_count = sum(
        any(parent[n] in missed_nodes or n in parent[missed_nodes] for n in group) for group in false_groups
    )
    return {
        "detected": len(true_nodes) - len(missed_nodes),
        "false": len(false_groups),
        "adjacent": adjacent_count,
        "converged": result.converged,
    }


def section():
    import_scenarios()
    slopes = run_trials(run_attenuation_trial, [{"predictor": name} for name in PREDICTORS], COVERAGE_REPLICATES)
    columns = {
        "modelled": ("Covered", format_percent),
        "modelled slope": ("Median slope", "median"),
        "ignored": ("Covered, ignoring the error", format_percent),
        "ignored slope": ("Median slope, ignoring it", "median"),
    }
    table = slopes.groupby("predictor", sort=False).agg(
        **{title: (key, aggregation) for key, (title, aggregation) in columns.items()}
    )
    shifts = run_trials(run_slope_shift_trial, [{"errors": 5}], SHIFT_REPLICATES, seed=2027)
    return [
        f"""A slope of {SLOPE} at 100 tips, with OU residuals of sd 0.3 and an error in the predictor of
        {RELATIVE_ERROR:.0%} of its spread. The table gives how often the default 95% interval covers it, in
        {COVERAGE_REPLICATES} data sets a row ({format_percent(slopes["modelled converged"])} converged).
        The model takes the
        true predictor to be Brownian with noise; only in the first row is it so.""",
        table.rename_axis("True predictor"),
        f"""In {SHIFT_REPLICATES} trees of 300 tips, two clades of 37 to 43 each have a slope that differs by five
        standard errors (those of least squares that knows the clades and the covariance), about the clade's own mean.
        `Shifts` with `vary=["beta"]` places **{shifts.detected.mean() / 2:.0%}** of them with probability 0.5, and
        **{shifts.false.mean():.2f}** false shifts a data set ({format_percent(shifts.converged)} converged). Of the
        {shifts.false.sum()} false ones, {shifts.adjacent.sum()} are on the branch above or below a missed one.""",
    ]
