import time

import numpy as np

import ou_pymc as ou
from benchmarks.common import measure_sweep_times, run_r, simulate_dataset, time_call

# One optimum per state, equal Markov rates, and hOUwie's default number of maps.
HOUWIE = """
table <- data.frame(species = rownames(traits), state = as.integer(factor(traits$diet)), y = traits$y)
times <- system.time(hOUwie(tree, table, rate.cat = 1, discrete_model = "ER", continuous_model = "OUM", quiet = TRUE))
cat("\\n", sum(times[c("user.self", "sys.self")]), "\\n")
"""


def section():
    data, hypothesis = simulate_dataset(100, regimes=2), ou.OU("diet")
    (houwie_seconds,) = run_r("OUwie", HOUWIE, data, "hOUwie")
    runs = [
        time_call(lambda s=seed: ou.fit(data, hypothesis, seed=s, progress=False), time.process_time)
        for seed in range(6)
    ][1:]
    fit_seconds, ess = np.mean([(seconds, fit.convergence.ess) for seconds, fit in runs], 0)
    evidence_seconds = np.mean([time_call(lambda fit=fit: fit.evidence, time.process_time)[0] for _, fit in runs])
    return [
        f"""At 100 tips and two states, the default `fit` of `OU("diet")` takes {fit_seconds:.2f} CPU seconds (the mean
        of five seeds, with at least {ess:,.0f} effective draws), and its evidence {evidence_seconds:.2f} more. `hOUwie`
        (OUwie 3.0.3 from GitHub) takes {houwie_seconds:.0f} to find the maximum of the same model without noise:
        **{houwie_seconds / fit_seconds:.0f} times** as long.""",
        "Nanoseconds a tip for one sweep, with its share of the Metropolis steps:",
        measure_sweep_times({"Three regimes": hypothesis}),
    ]
