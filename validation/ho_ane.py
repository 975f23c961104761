"""The experiments of Ho and Ané (2014), on Yule trees of height 1 with stationary variance 1."""

import numpy as np

import ou_pymc as ou
from validation.common import format_percent, run_trials, simulate_dataset, simulate_tree_with_clade

SIZES = (50, 500, 5000)


def measure_likelihood_ridge():
    """The range of the log-likelihood along the line of equal expected tip value, and across it."""
    hypothesis, tree = ou.OU(root="free"), ou.random_tree(4507, seed=1)
    data, root_weight = simulate_dataset(hypothesis, tree, 1, alpha=1, sigma2=2, theta=0, x0=0), np.exp(-1)
    along, across = (
        [hypothesis.loglik(data, alpha=1, sigma2=2, x0=x, theta=slope * x) for x in np.linspace(-5, 5, 21)]
        for slope in (-root_weight / (1 - root_weight), 1)
    )
    return np.ptp(along), np.ptp(across)


def draw_nested_tip_sets(rng, tree, sizes):
    """Return nested tip sets of `sizes`. Each includes the first and last tips, so its subtree keeps the root."""
    order = rng.permutation(tree.tips[1:-1])
    return [[tree.tips[0], tree.tips[-1], *order[: size - 2]] for size in sizes]


def run_precision_trial(rng, alpha):
    tree, rows = ou.random_tree(SIZES[-1], seed=rng), []
    data = simulate_dataset(ou.OU(), tree, rng, alpha=alpha, sigma2=2 * alpha, theta=0)
    for tips in draw_nested_tip_sets(rng, tree, SIZES):
        estimates = ou.fit_ml(data.subtree(tips), ou.OU()).params
        rows.append(
            {
                "tips": len(tips),
                "theta": estimates["theta"]["all"],
                "log alpha": np.log(estimates["alpha"] / alpha),
                "log sigma2": np.log(estimates["sigma2"] / 2 / alpha),
            }
        )
    return rows


def run_detection_trial(rng, effect):
    (tree, painting), rows = simulate_tree_with_clade(SIZES[-1], SIZES[-1] / 2, rng), []
    stem_depth = tree.depth[tree.parent[painting.node_regime.argmin()]]
    data = simulate_dataset(
        ou.OU(painting), tree, rng, alpha=1, sigma2=2, theta={"clade": effect / -np.expm1(stem_depth - 1), "other": 0}
    )
    for tips in draw_nested_tip_sets(rng, tree, SIZES):
        subset = data.subtree(tips)
        ratio = ou.fit_ml(subset, ou.OU(painting.subtree(tips))).loglik - ou.fit_ml(subset, ou.OU()).loglik
        rows.append({"tips": len(tips), "detected": 2 * ratio > 3.84})
    return rows


def run_overfitting_trial(rng):
    tree = ou.random_tree(140, seed=rng)
    nodes = rng.choice(np.flatnonzero(np.abs(tree.clade_size - 20) <= 15), 3, replace=False)
    data = simulate_dataset(
        ou.Shifts(),
        tree,
        rng,
        alpha=1,
        sigma2=2,
        theta=0,
        shifts=dict(zip(map(tree.clade, nodes), (15, 10, -10), strict=True)),
    )
    return {
        criterion: len(ou.search_shifts(data, criterion, max_shifts=40, test=False).shifts)
        for criterion in ("aic", "bic", "surface", "mbic")
    }


def section():
    along, across = measure_likelihood_ridge()
    errors = run_trials(run_precision_trial, [{"alpha": alpha} for alpha in (0.1, 1, 10)], 200).groupby(
        ["alpha", "tips"]
    )[["theta", "log alpha", "log sigma2"]]
    power = (
        run_trials(run_detection_trial, [{"effect": effect} for effect in (0.5, 1, 2, 4)], 200)
        .groupby(["effect", "tips"])
        .detected.agg(format_percent)
    )
    counts = run_trials(run_overfitting_trial, [{}], 20).drop(columns=["task", "error"]).agg(["min", "median", "max"])
    return [
        f"""**The ridge.** With a free root on 4,507 tips, moving x0 from -5 to 5 changes the log-likelihood by
        {along:.0e} when theta moves to keep the expected tip value, and by {across:.0f} when theta moves with it.""",
        """**More tips stop helping.** Root mean squared errors of `fit_ml` on nested subtrees, 200 data sets a row.
        The error of sigma2 keeps falling; that of the optimum hardly does unless selection is strong.""",
        errors.agg(lambda values: np.sqrt(np.mean(values**2))),
        """**Power depends on the effect, not on the tips.** How often a likelihood-ratio test at 5% finds a shift in
        half the tree, by the difference in expected tip values (in stationary standard deviations), with alpha 1 and
        200 data sets a cell.""",
        power.unstack().add_suffix(" tips"),
        """**AIC and BIC overfit.** Shifts found by `search_shifts` before its test, allowed up to 40, in 20 data
        sets of 140 tips with three true ones.""",
        counts.rename_axis("shifts"),
    ]
