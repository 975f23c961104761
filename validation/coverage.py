import ou_pymc as ou
from ou_pymc.studies.cressler import simulate_poisson_painting
from validation.common import fit_with_rng, format_percent, run_trials, simulate_dataset, simulate_tree_with_clade


def run_trial(rng, eta, phi, painted):
    if painted == "one clade":
        tree, painting = simulate_tree_with_clade(50, 15, rng)
    else:
        tree = ou.random_tree(50, seed=rng)
        painting = simulate_poisson_painting(tree, rng)
    hypothesis = ou.OU(painting, noise=False)
    result = fit_with_rng(
        simulate_dataset(hypothesis, tree, rng, alpha=eta, sigma2=2 * eta / phi**2, theta=range(len(painting.regimes))),
        hypothesis,
        rng,
    )
    difference = result.contrast(*painting.regimes[1::-1]).loc["theta"]
    return {"covered": difference.lower <= 1 <= difference.upper, "converged": result.converged}


def section():
    grid = run_trials(
        run_trial,
        [{"eta": eta, "phi": phi, "painted": "Poisson"} for eta in (0.2, 0.5, 1, 2, 5) for phi in (0.2, 1, 5)],
        100,
    )
    weak_selection = run_trials(
        run_trial, [{"eta": 0.5, "phi": 5, "painted": painted} for painted in ("Poisson", "one clade")], 300
    )
    coverage = weak_selection.groupby("painted").covered.agg(format_percent)
    return [
        f"""How often the 95% interval without noise covers the true gap between two neighbouring optima, on a new
        50-tip Yule tree each time. At eta 0.5 and phi 5, in 300 data sets each, coverage is **{coverage["Poisson"]}**
        with three regimes painted by the Poisson process of Cressler, Butler and King, and **{coverage["one clade"]}**
        with one 15-tip clade. Over their whole range, with Poisson paintings and 100 data sets a cell
        ({format_percent(grid.converged)} of fits converged):""",
        grid.groupby(["eta", "phi"]).covered.mean().map("{:.0%}".format).unstack().add_prefix("phi "),
    ]
