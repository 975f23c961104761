from functools import partial

import numpy as np

import ou_pymc as ou
from benchmarks.common import run_r
from benchmarks.page import get_data_path
from benchmarks.traits import R_CPU_TIMER, measure_cpu_time, time_fit

L1OU = """
given <- adjust_data(tree, as.matrix(traits), quietly = TRUE)
seconds <- cpu(fit <- estimate_shift_configuration(given$tree, given$Y, max.nShifts = 20))
cat("\\n", seconds, fit$nShifts, "\\n")
"""
PHYLOEM = """
seconds <- cpu(fit <- PhyloEM(tree, t(as.matrix(traits)), process = "scOU", random.root = TRUE, stationary.root = TRUE,
                              K_max = 15, progress.bar = FALSE))
cat("\\n", seconds, length(params_process(fit)$shifts$edges), "\\n")
"""


def section():
    names = [f"pPC{i + 1}" for i in range(4)]
    data = ou.load(get_data_path("anoles100/tree_unit.nwk"), get_data_path("anoles100/ppc.csv"), names)
    hypothesis = ou.Shifts(convergent=True)
    l1ou_seconds, l1ou_shift_count = run_r("l1ou", R_CPU_TIMER + L1OU, data)
    em_seconds, em_shift_count = run_r("PhylogeneticEM", R_CPU_TIMER + PHYLOEM, data)
    search = partial(ou.search_shifts, data, max_shifts=20, test=False)
    search_seconds = measure_cpu_time(search)
    ou.fit(data, hypothesis, seed=0, draws=10, tune=10, progress=False)
    times, fits = zip(*(time_fit(data, hypothesis, seed) for seed in (1, 2, 3)), strict=True)
    text = f"""On the four principal components of 100 anoles, `search_shifts(test=False)` takes {search_seconds:.3f}
    CPU seconds ({len(search().table)} shifts) and l1ou {l1ou_seconds:.0f} ({l1ou_shift_count:.0f} shifts):
    **{l1ou_seconds / search_seconds:,.0f} times** as long. The default `Shifts(convergent=True)` takes
    {", ".join(f"{t:.0f}" for t in times)} seconds for three seeds, of which {sum(fit.converged for fit in fits)}
    converged. PhylogeneticEM's search takes {em_seconds:.0f} ({em_shift_count:.0f} shifts), so ours is on average
    **{np.mean(times) / em_seconds:.2f}** of that."""
    return [text]
