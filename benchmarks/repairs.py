import time

import numpy as np

import ou_pymc as ou
from benchmarks.common import load_mammals, simulate_dataset, time_call
from ou_pymc.checks.predictive import leave_one_out


def benchmark_loo_refits(name, data, hypothesis):
    fit_seconds, fit = time_call(lambda: ou.fit(data, hypothesis, seed=1, progress=False), time.process_time)
    high_k_count = leave_one_out(fit, 0).unreliable.size
    loo_seconds, remaining_count = time_call(lambda: leave_one_out(fit).unreliable.size, time.process_time)
    labels = {"Data": name, "Hypothesis": hypothesis.label, "Converged": "yes" if fit.converged else "no"}
    return labels | {"High k": high_k_count, "Left": remaining_count, "fit": fit_seconds, "LOO, repaired": loo_seconds}


def section():
    mammal_data, data = load_mammals(), simulate_dataset(200, 7)
    data = data.with_values(data.values + data.values.std() * np.random.default_rng(1).standard_t(2, 200) / 4)
    hypotheses = ou.OU("diet", sampled=False), ou.Shifts(), ou.VariableRates()
    for hypothesis in hypotheses:
        benchmark_loo_refits("", simulate_dataset(30), hypothesis)
    rows = [benchmark_loo_refits("200 tips, heavy-tailed errors", data, hypothesis) for hypothesis in hypotheses]
    rows += [
        benchmark_loo_refits("mammals" if hypothesis.rates else "mammals, no noise or rates", mammal_data, hypothesis)
        for hypothesis in (ou.Shifts(rates=0, noise=False), ou.Shifts())
    ]
    return ["CPU seconds for a default fit, and for its leave-one-out with the default repairs:", rows]
