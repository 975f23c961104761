from functools import partial

import numpy as np
import nutpie

import ou_pymc as ou
from benchmarks.common import load_mammals, measure_median_time, run_python, simulate_dataset, time_call
from benchmarks.page import get_data_path
from ou_pymc.checks.predictive import leave_one_out
from ou_pymc.kernels.methods import compute_log_likelihood
from ou_pymc.model.evaluation import read_params

FIXED_HISTORY_OU, SHIFTS = ou.OU("diet", noise=False, sampled=False), ou.Shifts(rates=0, noise=False)
MAMMALS_SCRIPT = """
import arviz as az, ou_pymc as ou
from benchmarks.common import load_mammals
fit = ou.fit(load_mammals(), ou.OU(noise=False), seed=1, progress=False)
print(ou.compare({"OU1": fit}).table.elpd_loo.iloc[0], az.loo(fit.idata).elpd)
"""


def measure_sampling_fraction(data, hypothesis):
    """Return the seconds of `fit`, and the fraction spent in nutpie without and with the time to build `idata`."""
    original_sample, sampling_times = nutpie.sample, []

    def sample_with_timer(*arguments, **keywords):
        seconds, sampler = time_call(lambda: original_sample(*arguments, **keywords))
        wait = sampler.wait
        sampler.wait = lambda: (timed_result := time_call(wait), sampling_times.append(seconds + timed_result[0]))[0][1]
        return sampler

    nutpie.sample = sample_with_timer
    total_seconds, fit = time_call(lambda: ou.fit(data, hypothesis, seed=1, progress=False))
    nutpie.sample = original_sample
    return (
        total_seconds,
        sum(sampling_times) / total_seconds,
        sum(sampling_times) / (total_seconds + time_call(lambda: fit.idata)[0]),
    )


def time_fit_and_checks(data, hypothesis, seed):
    fit_seconds, fit = time_call(lambda: ou.fit(data, hypothesis, seed=seed, progress=False))
    fit.prior  # noqa: B018 - a refit
    return fit_seconds, *(
        time_call(check)[0]
        for check in (lambda: leave_one_out(fit, 0), lambda: ou.adequacy(fit), lambda: ou.sensitivity(fit))
    )


def section():
    time_fit_and_checks(simulate_dataset(50), FIXED_HISTORY_OU, 0), time_fit_and_checks(simulate_dataset(50), SHIFTS, 0)
    total_seconds, fraction, with_idata = np.median(
        [measure_sampling_fraction(simulate_dataset(1000, seed), FIXED_HISTORY_OU) for seed in range(3)], 0
    )
    rows = []
    for name, data, hypothesis in (
        ("233 tips", simulate_dataset(233), ou.OU(noise=False)),
        ("233 tips", simulate_dataset(233), FIXED_HISTORY_OU),
        ("233 tips", simulate_dataset(233), SHIFTS),
        ("mammals", load_mammals(), ou.OU(noise=False)),
    ):
        times = np.median([time_fit_and_checks(data, hypothesis, seed) for seed in range(3)], 0)
        rows.append(
            {"Data": name, "Hypothesis": hypothesis.label}
            | dict(zip(("fit", "LOO", "adequacy", "power-scaling"), times, strict=True))
            | {"Checks / fit": times[1:].sum() / times[0]}
        )

    trees, per_tree_costs = ou.read_trees(get_data_path("anoles100/posterior_trees.nex")), []
    for tree_count in (1, 10, 100):
        model = ou.OU(noise=False).bind(ou.load(trees[:tree_count], get_data_path("anoles100/traits.csv"), "SVL"))
        (p,) = model.parameters.to_vectors(read_params(model, {"alpha": 0.002, "sigma2": 0.002, "theta": 4}))
        seconds = measure_median_time(
            partial(compute_log_likelihood, model.likelihood.likelihood_data, p, np.empty(p.size)), 0.5
        )
        per_tree_costs.append(f"{seconds / tree_count * 1e6:.1f} µs a tree for {tree_count}")
    return [
        f"""A later three-regime fit at 1,000 tips takes {total_seconds:.2f} s, of which sampling is {fraction:.0%}. The
        pointwise log-likelihood, predictive draws and prior are computed on first use of `fit.idata`; counting those
        too, sampling is {with_idata:.0%}. OU1 on the 5,020-tip mammals, with `compare` and a bare `az.loo`, peaks at
        {run_python(MAMMALS_SCRIPT)[-1]:,.0f} MB.""",
        "Seconds for a fit and its checks, refits aside, without noise, rates or sampled history (medians of 3 seeds):",
        rows,
        f"Averaged over posterior trees of 100 anoles, density and gradient cost {', '.join(per_tree_costs)}.",
    ]
