from dataclasses import replace

import numpy as np

import ou_pymc as ou
from benchmarks.common import load_mammals, measure_median_time, run_r, simulate_dataset, time_call

PHYLOLM = """
tree <- reorder(tree, "pruningwise"); traits <- traits["y"]; repeats <- max(1, 3000 %/% length(y))
times <- sapply(c("OUrandomRoot", "OUfixedRoot"), function(model) median(replicate(7,
  system.time(for (i in seq_len(repeats)) phylolm(y ~ 1, traits, tree, model = model))[["elapsed"]] / repeats)))
cat(min(times), format(phylolm(y ~ 1, traits, tree, model = "OUrandomRoot")$logLik, digits = 12), "\\n")
"""
OUSHIFTS = """
seconds <- system.time(fit <- OUshifts(y, tree, method = "mbic", nmax = 10))[["elapsed"]]
cat("\\n", seconds, fit$nshift, "\\n")
"""


def copy_without_tree_cache(data):
    """Return `data` with a new `Tree` object that has no cached properties."""
    return replace(data, trees=(ou.Tree(data.tree.parent, data.tree.length, data.tree.tips),))


def section():
    rows = []
    for tip_count in (30, 233, 1000, 10_000):
        data = simulate_dataset(tip_count, regimes=1)
        phylolm_seconds, loglik = run_r("phylolm", PHYLOLM, data)
        seconds = measure_median_time(lambda data=data: ou.fit_ml(data, ou.OU()))
        uncached_seconds = measure_median_time(lambda data=data: ou.fit_ml(copy_without_tree_cache(data), ou.OU()))
        assert ou.fit_ml(data, ou.OU()).loglik > loglik - 1e-3
        rows.append(
            {
                "Tips": tip_count,
                "fit_ml (ms)": seconds * 1e3,
                "phylolm (ms)": phylolm_seconds * 1e3,
                "Ratio": phylolm_seconds / seconds,
                "Ratio on a tree not seen before": phylolm_seconds / uncached_seconds,
            }
        )

    data = simulate_dataset(233)
    phylolm_seconds, phylolm_shift_count = run_r("phylolm", OUSHIFTS, data)
    seconds = measure_median_time(lambda: ou.search_shifts(data, max_shifts=10, test=False))
    search = ou.search_shifts(data, max_shifts=10, test=False)
    mammals_seconds, result = time_call(lambda: ou.search_shifts(load_mammals(), test=False))
    return [
        """`fit_ml(data, OU())` against the faster of phylolm's two OU models, each with its data already read and
        phylolm's tree already reordered. Median times. Our maximum is checked to be at least as high. The last column
        includes sorting the tips' names, done once a tree.""",
        rows,
        f"""At 233 tips with up to 10 shifts, `search_shifts(test=False)` takes {seconds * 1e3:.0f} ms
        ({len(search.shifts)} shifts) and `phylolm::OUshifts` {phylolm_seconds:.1f} s ({phylolm_shift_count:.0f}
        shifts): **{np.round(phylolm_seconds / seconds, -1):,.0f} times** faster. On the 5,020-tip mammals it takes
        {mammals_seconds:.1f} s, loading included, to reach {len(result.shifts)} shifts.""",
    ]
