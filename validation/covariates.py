"""Coverage with a predictor that differs among regimes and has errors, on data simulated without this package."""

import numpy as np

import ou_pymc as ou
from validation.allometry import RELATIVE_ERROR, SLOPE, build_dataset, simulate_trait, simulate_tree
from validation.common import fit_with_rng, format_percent, run_trials
from validation.traps import import_scenarios

TIP_COUNT, REGIME_DIFFERENCE = 80, 1.5
DEFAULT_COUNT, VARIANT_COUNT = 50, 16  # data sets for the first of the hypotheses, and for each other one
HYPOTHESES = {
    'OU("diet", predictors=["x"])': (ou.OU("diet", predictors=["x"]), "beta[x]"),
    'OU("diet", predictors=["x"], sampled=False)': (ou.OU("diet", predictors=["x"], sampled=False), "beta[x]"),
    'OU("diet", tracks=["x"], sampled=False)': (ou.OU("diet", tracks=["x"], sampled=False), "evolutionary_slope[x]"),
    'BM(predictors=["x", "diet"])': (ou.BM(predictors=["x", "diet"]), "beta[x]"),
}


def simulate_regimes(tree, rng):
    """A symmetric two-state Markov character, with each state in at least a fifth of the species."""
    while True:
        changes = rng.poisson(2 * tree.length)
        states = tree.inherit(changes)[tree.tips] % 2
        if 0.2 <= states.mean() <= 0.8:
            return states


def run_trial(rng, name):
    tree = simulate_tree(rng, TIP_COUNT)
    is_grazer = simulate_regimes(tree, rng)
    true_x = REGIME_DIFFERENCE * is_grazer + 0.5 * simulate_trait(tree, 0, rng) + 0.2 * rng.normal(size=TIP_COUNT)
    y, se = (
        SLOPE * true_x + 0.1 * simulate_trait(tree, 0, rng) + 0.05 * rng.normal(size=TIP_COUNT),
        RELATIVE_ERROR * true_x.std(),
    )
    diet = np.where(is_grazer, "grazer", "browser")
    data = build_dataset(tree, {"x": "x_se"}, y=y, x=rng.normal(true_x, se), x_se=se, diet=diet)
    hypothesis, slope_row = HYPOTHESES[name]
    result = fit_with_rng(data, hypothesis, rng)
    summary = result.summary()
    slope = summary.loc[slope_row]
    has_regimes = hypothesis.regimes is not None
    effect = (
        result.contrast("grazer", "browser").loc["expected_tip"] if has_regimes else summary.loc["beta[diet[grazer]]"]
    )
    return {
        "slope": slope["median"],
        "slope covered": slope.lower <= SLOPE <= slope.upper,
        "effect": effect["median"],
        "effect covered": effect.lower <= 0 <= effect.upper,
        "converged": result.converged,
    }


def section():
    import_scenarios()
    cells = [{"name": name} for name in HYPOTHESES]
    results = run_trials(run_trial, cells * VARIANT_COUNT + cells[:1] * (DEFAULT_COUNT - VARIANT_COUNT), 1, seed=2301)
    columns = {
        "Data sets": ("slope", "size"),
        "Slope covered": ("slope covered", format_percent),
        "Median slope": ("slope", "median"),
        "Null effect covered": ("effect covered", format_percent),
        "Median effect": ("effect", "median"),
        "Converged": ("converged", format_percent),
    }
    table = results.groupby("name", sort=False).agg(**columns).rename(lambda name: f"`{name}`")
    return [
        f"""The true predictor is {REGIME_DIFFERENCE} larger in one regime, which is three times its Brownian standard
        deviation, and is measured with an error of {RELATIVE_ERROR:.0%} of its spread. The trait has a slope of
        {SLOPE} on it
        and no regime effect. The table gives how often the default 95% intervals cover both, in data sets of
        {TIP_COUNT} tips.""",
        table.rename_axis("Hypothesis"),
    ]
