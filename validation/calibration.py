"""Simulation-based calibration, with the simultaneous bands of Säilynoja, Bürkner and Vehtari (2022)."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
from scipy.stats import binom

import ou_pymc as ou
from ou_pymc.core.draws import Scale, collect_rows, select_draws
from ou_pymc.studies.cressler import simulate_poisson_painting
from validation.common import fit_with_rng, make_template_data, run_trials

RANK_COUNT = 100
# Fixed beforehand, and narrow enough that no simulated tree is degenerate.
PRIORS = ou.DefaultPriors(centre=0, spread=1, half_life_spread=1.5, tip_sd_spread=1, noise_sd_spread=1)
LATENT = {
    "BM with a trend": ou.BM(trend=True),
    "Shifts with rates": ou.Shifts(3),
    "VariableRates": ou.VariableRates(),
    "OU3, sampled history": ou.OU("state"),
    "OU2, free Markov rates, sigma2 by regime": ou.OU(ou.Stochastic("state", "free"), merge={"C": "B"}, vary="sigma2"),
}
SLOPES = {
    "OU3, slopes by regime": ou.OU("state", sampled=False, predictors=["x"], vary="beta"),
    "OU1, a moving optimum": ou.OU(tracks=["w"]),
    "BM, errors and gaps in a predictor": ou.BM(predictors=["w"]),
    "OU2, moving optima, sampled history": ou.OU("state", merge={"C": "B"}, tracks=["w"], vary="beta"),
    "Shifts in slope": ou.Shifts(3, predictors=["x"], vary="beta"),
    "VariableRates, errors and gaps in a predictor": ou.VariableRates(predictors=["w"]),
}
MULTIVARIATE = {
    "BM, two traits": ou.BM(),
    "OU3, a shared pull, sampled history": ou.OU("state"),
    "OU2, a pull for each trait": ou.OU("state", merge={"C": "B"}, sampled=False, pull="each"),
    "OU1, a symmetric pull": ou.OU(pull="symmetric"),
    "OU1, a full pull": ou.OU(pull="full"),
    "Shifts that two traits share": ou.Shifts(3, root="stationary"),
    "Convergent shifts": ou.Shifts(3, root="stationary", convergent=True),
    "VariableRates, two traits": ou.VariableRates(),
}


@cache
def build_design():
    """Thirty tips, a third of them fossils, with standard errors, a predictor and two missing values."""
    rng, tree = np.random.default_rng(1), ou.random_tree(30, seed=1)
    length = tree.length.copy()
    length[tree.tip_nodes[::3]] *= 0.4
    tree = ou.Tree(tree.parent, length, tree.tips)
    table = pd.DataFrame(
        {"y": np.r_[np.nan, np.nan, rng.normal(size=28)], "se": 0.1, "x": rng.normal(2, 1, 30)}, tree.tips
    )
    painting = simulate_poisson_painting(tree, rng)
    table["state"] = painting.tip_regimes.mask(np.arange(30) == 5)
    predictor = ou.BM().simulate(make_template_data(tree), seed=1, sigma2=1, x0=1) + rng.normal(0, 0.2, 30)
    table = table.assign(w=predictor.mask(np.arange(30) % 9 == 1), w_se=0.2)
    basic_hypotheses = {
        "BM": ou.BM(),
        "BM by regime, noise": ou.BM(painting, noise=True),
        "OU1": ou.OU(),
        "OU2, root at the optimum": ou.OU(painting, merge={"C": "B"}, root="optimum"),
        "OU3": ou.OU(painting),
        "OU1, free root, predictor": ou.OU(root="free", predictors=["x"]),
        "OU2, alpha and sigma2 by regime": ou.OU(painting, merge={"C": "B"}, vary=("alpha", "sigma2")),
        "NP": ou.NP(painting),
        "EB": ou.EB(),
        "Lambda": ou.Lambda(),
        "Shifts": ou.Shifts(3, rates=0, root="stationary"),
    }
    hypotheses = (
        {name: replace(hypothesis, noise=bool(hypothesis.noise)) for name, hypothesis in basic_hypotheses.items()}
        | LATENT
        | SLOPES
        | MULTIVARIATE
    )
    return ou.load(tree, table, "y", se={"y": "se", "w": "w_se"}), {
        name: replace(hypothesis, defaults=PRIORS) for name, hypothesis in hypotheses.items()
    }


def collect_ranked_quantities(model, draws):
    """The draws of each parameter and count, and of the joint log-likelihood."""
    quantities = model.derive_quantities(draws).items()
    selected = {
        name: quantity
        for name, quantity in quantities
        if (quantity.parameter and (name.startswith("predictor") or not quantity.minor))
        or quantity.scale is Scale.COUNT
    }
    return collect_rows(selected) | {"loglik": model.log_joint(draws)}


def run_trial(rng, name, **sampling):
    """Uses only the common `Model` interface, so a new family needs only an entry in `build_design`."""
    data, hypothesis = build_design()[0], build_design()[1][name]
    data = data.with_trait(["y", "w"], se={"y": "se", "w": "w_se"}) if name in MULTIVARIATE else data
    prior = ou.fit(
        data, hypothesis, prior_only=True, seed=int(rng.integers(2**31)), chains=2, draws=200, progress=False
    )
    draw = select_draws(prior.draws, [-1])
    result = fit_with_rng(prior.model.simulate_data(draw, rng), hypothesis, rng, **sampling)
    truth = collect_ranked_quantities(result.model, draw)
    draws = collect_ranked_quantities(result.model, result.thinned(RANK_COUNT - 1))
    ranks = {
        row: np.sum(draws[row] < value) + rng.integers(np.sum(draws[row] == value) + 1)
        for row, (value,) in truth.items()
    }
    return [{"quantity": row, "rank": rank, "converged": result.converged} for row, rank in ranks.items()]


def compute_min_tail_probability(ranks):
    """The minimum pointwise tail probability of the ranks' empirical distribution function."""
    edges = np.arange(1, RANK_COUNT)
    cumulative_counts = np.sum(ranks[..., None] < edges, axis=-2)
    replicate_count, probabilities = ranks.shape[-1], edges / RANK_COUNT
    return np.minimum(
        binom.cdf(cumulative_counts, replicate_count, probabilities),
        binom.sf(cumulative_counts - 1, replicate_count, probabilities),
    ).min(-1)


def section():
    return run_calibration([name for name in build_design()[1] if name not in LATENT | SLOPES | MULTIVARIATE], 500)


def run_calibration(names, replicates, **sampling):
    table = run_trials(partial(run_trial, **sampling), [{"name": name} for name in names], replicates)
    rng = np.random.default_rng(1)
    null_statistics = np.concatenate(
        [compute_min_tail_probability(rng.integers(RANK_COUNT, size=(500, replicates))) for _ in range(40)]
    )
    p = table.groupby(["name", "quantity"], sort=False)["rank"].agg(
        lambda ranks: np.mean(null_statistics <= compute_min_tail_probability(ranks.to_numpy()))
    )
    rows = [
        {
            "Hypothesis": name,
            "Quantities": len(p_values),
            "Outside its 99% band": ", ".join(p_values.index[p_values < 0.01].droplevel(0)) or "none",
            "Least p": p_values.min(),
        }
        | ({} if sampling else {"Converged": f"{table.converged[table.name == name].mean():.1%}"})
        for name, p_values in p.groupby("name", sort=False)
    ]
    run_description = "a run of {chains} chains of {draws} draws".format(**sampling) if sampling else "a default fit"
    method = f"""Parameters are drawn from priors fixed beforehand, data are simulated on a 30-tip tree with fossils,
    standard errors and missing values, and the truth is ranked among {RANK_COUNT - 1} draws of {run_description},
    {replicates} times for each hypothesis. Every parameter and the joint log-likelihood are ranked. A quantity leaves
    its band, which is simultaneous over the ranks' distribution function, when p is below 0.01. Of the {len(p)}
    quantities, {len(p) / 100:.1f} would do so by chance and **{(p < 0.01).sum()}** do; {(p < 0.01 / len(p)).sum()}
    leave bands that are simultaneous over all the quantities too."""
    return [method, rows]
