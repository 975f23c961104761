import time
from functools import partial

import numpy as np

import ou_pymc as ou
from benchmarks.common import measure_median_time, run_r, time_call
from benchmarks.page import get_data_path
from ou_pymc.model.multivariate_evaluation import MultivariateEvaluator

R_CPU_TIMER = 'cpu <- function(job) sum(system.time(job)[c("user.self", "sys.self", "user.child", "sys.child")])\n'
PCMBASE = """
library(PCMBase); X <- t(as.matrix(traits)); k <- nrow(X); model <- PCM("OU", k = k)
model$H[, , 1] <- matrix(c({alpha}), k, byrow = TRUE); model$Sigma_x[, , 1] <- diag(k)
model$Theta[, 1] <- model$X0[] <- 0; model$Sigmae_x[, , 1] <- 0
info <- PCMInfoCpp(X, tree, model); value <- PCMLik(X, tree, model, metaI = info)
cat("\\n", cpu(for (i in 1:200) PCMLik(X, tree, model, metaI = info)) / 200, sprintf("%.8f", value), "\\n")
"""
MVOU = """
seconds <- cpu(fit <- mvOU(tree, as.matrix(traits), model = "OU1", method = "rpf", echo = FALSE, diagnostic = FALSE,
                           param = list(decomp = "cholesky", vcv = "randomRoot", root = FALSE)))
cat("\\n", seconds, sprintf("%.6f", fit$LogLik), "\\n")
"""


def measure_cpu_time(function, min_seconds=1.0):
    return measure_median_time(function, min_seconds, time.process_time)


def load_timing_data(tip_count, trait_count):
    names = [f"y{i + 1}" for i in range(trait_count)]
    return ou.load(get_data_path(f"timing/tree{tip_count}.nwk"), get_data_path(f"timing/traits{tip_count}.csv"), names)


def benchmark_density(trait_count):
    data = load_timing_data(1000, trait_count)
    alpha = np.eye(trait_count) + 0.15 * np.random.default_rng(0).normal(size=(trait_count, trait_count))
    r_seconds, r_loglik = run_r(
        "PCMBaseCpp", R_CPU_TIMER + PCMBASE.format(alpha=", ".join(map(str, alpha.ravel()))), data
    )
    hypothesis, params = ou.OU(pull="full", root="optimum"), {"alpha": alpha, "sigma2": 1, "theta": 0}
    evaluator = MultivariateEvaluator.from_params(hypothesis.classical(data), params)
    assert abs(evaluator.compute_log_likelihood() - r_loglik) < 1e-5
    seconds = measure_cpu_time(evaluator.compute_log_likelihood)
    total_seconds = measure_cpu_time(partial(hypothesis.loglik, data, **params))
    row = {
        "Traits": trait_count,
        "PCMBaseCpp (ms)": 1e3 * r_seconds,
        "Ours (ms)": 1e3 * seconds,
        "Times faster": r_seconds / seconds,
    }
    return row | {"`loglik`, with its set-up (ms)": 1e3 * total_seconds}


def benchmark_fit_ml(tip_count, trait_count):
    data, hypothesis = load_timing_data(tip_count, trait_count), ou.OU(pull="symmetric")
    r_seconds, r_loglik = run_r("mvMORPH", R_CPU_TIMER + MVOU, data)
    seconds = measure_cpu_time(lambda: ou.fit_ml(data, hypothesis).loglik)
    loglik_difference = ou.fit_ml(data, hypothesis).loglik - r_loglik
    assert loglik_difference > -1e-3
    row = {
        "Tips": tip_count,
        "Traits": trait_count,
        "mvOU": r_seconds,
        "fit_ml": seconds,
        "Times faster": r_seconds / seconds,
    }
    return row | {"Our maximum is higher by": round(loglik_difference, 3)}


def time_fit(data, hypothesis, seed):
    return time_call(partial(ou.fit, data, hypothesis, seed=seed, progress=False), time.process_time)


def section():
    return [
        "One density under a full alpha at 1,000 tips. Both lay out the tree beforehand, and the values agree.",
        [benchmark_density(trait_count) for trait_count in (2, 4, 8)],
        "CPU seconds for the maximum under a symmetric alpha, against mvMORPH's fastest method:",
        [benchmark_fit_ml(100, 4), benchmark_fit_ml(500, 2)],
    ]
