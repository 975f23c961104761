import numpy as np

import ou_pymc as ou
from benchmarks.common import run_python, run_r
from ou_pymc.studies.cressler import CresslerDesign

# As in the paper, ouch starts at the true values. Regimes change at nodes, so ouch needs no additional nodes.
OUCH = """
fitted <- ape2ouch(tree); rows <- match(fitted@nodelabels, names(y))
states <- rep("A", length(rows)); states[!is.na(rows)] <- traits$regime[rows[!is.na(rows)]]
for (node in rev(seq_along(rows)[-1])) states[as.integer(fitted@ancestors[node])] <- states[node]
regimes <- lapply(list(rep("A", length(states)), sub("C", "B", states), sub("A", "B", states), states),
                  function(s) setNames(factor(s), fitted@nodes))
sets <- grep("^set", names(traits), value = TRUE)
seconds <- system.time(for (set in sets) {
  x <- setNames(traits[[set]][rows], fitted@nodes)
  brown(x, fitted)
  for (painting in regimes) hansen(x, fitted, painting, sqrt.alpha = sqrt(2.6), sigma = sqrt(2 / 2.6))
  logLik(lm(traits[[set]] ~ traits$regime))
})[["elapsed"]]
cat(seconds / length(sets), "\\n")
"""
STUDY_SCRIPT = """
import ou_pymc as ou, tempfile
from benchmarks.common import time_call
ou.study(triples=1, paintings=1, progress=False)
with tempfile.TemporaryDirectory() as directory:
    seconds, _ = time_call(lambda: repr(ou.study(paintings=4, workers=1, out=directory, progress=False)))
    print(seconds / (220 * 4 * 40 * 40))
"""


def section():
    rng, design = np.random.default_rng(1), CresslerDesign(ou.example("anoles").tree, paintings=1)
    painting = design.painted[0].subtree(rng.choice(design.tree.tips, 30, replace=False))
    template_data, alpha = ou.Dataset.from_arrays(painting.tree, np.zeros(30)), 2.6 / painting.tree.height
    datasets = (
        ou.OU(painting).simulate(template_data, 100, seed=1, alpha=alpha, sigma2=2 * alpha / 2.6**2, theta=[-1, 0, 1]).T
    )
    (ouch_seconds,) = run_r(
        "ouch", OUCH, ou.load(painting.tree, datasets.add_prefix("set").assign(regime=painting.tip_regimes), "set0")
    )
    study_seconds, _ = run_python(STUDY_SCRIPT)
    return [
        f"""On one core the study takes {study_seconds * 1e6:.1f} µs a data set (10 to 50 tips, 30 on average), over a
        tenth of the whole design and with everything included: paintings, subtrees, simulation, six fits, Parquet and
        the regressions. ouch takes {ouch_seconds * 1e3:.1f} ms for the six fits alone at 30 tips, started at the true
        values: **{np.round(ouch_seconds / study_seconds, -1):,.0f} times** as long."""
    ]
