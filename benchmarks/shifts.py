import time

import numpy as np

import ou_pymc as ou
from benchmarks.common import measure_sweep_times, run_r, time_call
from benchmarks.page import get_data_path

# The closest match to the RevBayes tutorial's priors among bayou's distribution families.
BAYOU = """
tree <- reorder(tree, "postorder")
prior <- make.prior(tree, plot.prior = FALSE,
  dists = list(dalpha = "dexp", dsig2 = "dlnorm", dk = "cdpois", dtheta = "dnorm"),
  param = list(dalpha = list(rate = 1 / (2 * log(2))), dsig2 = list(meanlog = log(0.03), sdlog = 2),
               dk = list(lambda = 5, kmax = 50), dsb = list(bmax = 1, prob = 1), dtheta = list(mean = 0, sd = 0.587)))
chain <- bayou.makeMCMC(tree, y, SE = 0, model = "OU", prior = prior, samp = 20, chunk = 1000, plot.freq = NULL,
  ticker.freq = 1e9, file.dir = getwd(), outname = "run")
seconds <- sum(system.time(chain$run(200000))[c("user.self", "sys.self")])
draws <- chain$load()
kept <- seq(length(draws$k) %/% 10, length(draws$k))
ess <- sapply(c("alpha", "sig2", "k"), function(name) coda::effectiveSize(unlist(draws[[name]])[kept]))
cat("\\n", seconds, min(ess), "\\n")
"""
HYPOTHESES = {"Shifts(rates=0, noise=False)": ou.Shifts(rates=0, noise=False), "Shifts()": ou.Shifts()}


def section():
    data = ou.load(get_data_path("shifts/tree.nwk"), get_data_path("shifts/traits.csv"), "y")
    seconds, ess = run_r("bayou", BAYOU, data)
    rows = [
        {"Sampler": "bayou", "CPU seconds": seconds, "Effective draws": ess, "A second": ess / seconds, "Ratio": 1.0}
    ]
    for name, hypothesis in {"Shifts.revbayes()": ou.Shifts.revbayes(), **HYPOTHESES}.items():
        runs = [
            time_call(
                lambda hypothesis=hypothesis, seed=seed: ou.fit(data, hypothesis, seed=seed, progress=False),
                time.process_time,
            )
            for seed in range(4)
        ][1:]
        cpu_seconds, effective_draws = np.mean(
            [(cpu_seconds, fit.summary().ess_bulk[["alpha", "sigma2", "n_shifts"]].min()) for cpu_seconds, fit in runs],
            0,
        )
        rows.append(
            {
                "Sampler": f"`{name}`",
                "CPU seconds": cpu_seconds,
                "Effective draws": effective_draws,
                "A second": effective_draws / cpu_seconds,
                "Ratio": effective_draws / cpu_seconds / rows[0]["A second"],
            }
        )

    sweep_hypotheses = {
        f"`{name}`": hypothesis for name, hypothesis in (HYPOTHESES | {"VariableRates()": ou.VariableRates()}).items()
    }
    return [
        """Effective draws for each CPU second on the 128-tip simulated shifts, taking the worst of alpha, sigma2 and
        the number of shifts. Ours is the whole of `fit`, warm-up included and compiling not, averaged over three
        seeds. bayou runs 200,000 generations under its nearest priors, with the first tenth as warm-up.""",
        rows,
        "Nanoseconds a tip for one sweep, with its share of the moves, of the sweeps over rates and of the steps:",
        measure_sweep_times(sweep_hypotheses),
    ]
