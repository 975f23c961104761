import time
from functools import partial

import numpy as np
import pandas as pd

import ou_pymc as ou
from benchmarks.common import measure_median_time, run_r, time_call
from ou_pymc.kernels.methods import compute_log_likelihood
from ou_pymc.model.evaluation import read_params

# Uses slouch's default hill-climbing optimizer, which is much faster than its grid search.
SLOUCH = """
times <- system.time(slouch.fit(tree, species = tree$tip.label, response = traits$y, random.cov = traits$x))
cat("\\n", sum(times[c("user.self", "sys.self")]), "\\n")
"""
TRUE_PARAMS = {"alpha": 3, "sigma2": 0.5, "theta": 1, "beta": 0.75, "predictor_x0": 0, "predictor_sigma2": 1}
TRACKING_OU = ou.OU(tracks=["x"], root="optimum")


def simulate_tracking_data(tip_count, seed):
    tree, rng = ou.random_tree(tip_count, seed=seed), np.random.default_rng(seed)
    x = ou.BM().simulate(ou.Dataset.from_arrays(tree, np.zeros(tip_count)), seed=rng, sigma2=1, x0=0)
    data = ou.load(tree, pd.DataFrame({"y": x, "x": x}), "y")
    return data.with_values(TRACKING_OU.simulate(data, seed=rng, **TRUE_PARAMS))


def benchmark_against_slouch(seed):
    data = simulate_tracking_data(500, seed)
    (slouch_seconds,) = run_r("slouch", SLOUCH, data, "slouch.fit")
    ml_seconds = measure_median_time(lambda: ou.fit_ml(data, TRACKING_OU).loglik, 1.0, time.process_time)
    ou.fit(data, TRACKING_OU, seed=0, draws=10, tune=10, progress=False)
    fit_seconds, fit = time_call(partial(ou.fit, data, TRACKING_OU, seed=1, progress=False), time.process_time)
    row = {
        "Data set": seed,
        "slouch.fit": slouch_seconds,
        "fit_ml": ml_seconds,
        "Times faster": slouch_seconds / ml_seconds,
        "fit": fit_seconds,
    }
    return row | {"Converged": "yes" if fit.converged else "no"}


def benchmark_density(tip_count):
    model = TRACKING_OU.classical(simulate_tracking_data(tip_count, 1))
    p = model.parameters.to_vectors(read_params(model, TRUE_PARAMS))[0]
    gradient_buffers = {"Density": np.empty(0), "With its gradient": np.empty(p.size)}
    times = {
        name: measure_median_time(partial(compute_log_likelihood, model.likelihood.likelihood_data, p, gradient), 0.5)
        for name, gradient in gradient_buffers.items()
    }
    return {"Tips": tip_count} | {name: seconds / tip_count * 1e9 for name, seconds in times.items()}


def section():
    return [
        """CPU seconds for an optimum that moves with one predictor, at 500 tips. `fit` is the whole default posterior,
        with noise in the trait and in the predictor. slouch maximises its approximation,
        and `fit_ml` the exact density.""",
        [benchmark_against_slouch(seed) for seed in (11, 12, 13)],
        "Nanoseconds a tip for that model:",
        [benchmark_density(tip_count) for tip_count in (500, 5000, 50_000)],
    ]
