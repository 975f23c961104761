"""Input data, timers and subprocess runners for the benchmarks."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import ou_pymc as ou
from benchmarks.page import ROOT, get_data_path

# Some machines pin OpenBLAS to an old, slow kernel. Subprocesses omit those variables, so it autodetects.
SUBPROCESS_ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
}


def simulate_dataset(tip_count, seed=1, shape="yule", regimes=3):
    """OU at eta 2 and phi 3, with a column `diet` of tip states that arose in about a dozen clades."""
    rng, tree = np.random.default_rng(seed), ou.random_tree(tip_count, seed=seed, shape=shape)
    sizes, states = tree.clade_size, np.zeros(tree.num_nodes, int)
    candidate_nodes = np.argsort(np.abs(np.log(sizes / (tip_count / 12))), kind="stable")[:24]
    for index, node in enumerate(np.sort(rng.choice(candidate_nodes, 12, replace=False))):
        states[node : tree.clade_end[node]] = (index + 1) % regimes
    states[tree.tip_nodes[:regimes]] = np.arange(regimes)
    painting = ou.Painting.from_nodes(tree, np.array(list("abc"))[states])
    template_data = ou.Dataset.from_arrays(tree, np.zeros(tip_count))
    values = ou.OU(painting).simulate(template_data, seed=rng, alpha=2, sigma2=4, theta=3 * np.arange(regimes))
    return ou.load(tree, pd.DataFrame({"y": values, "diet": painting.tip_regimes}), "y")


def load_mammals():
    return ou.load(get_data_path("mammals/tree.nwk"), get_data_path("mammals/traits.csv"), "log_mass")


def time_call(function, clock=time.perf_counter):
    start = clock()
    result = function()
    return clock() - start, result


def measure_median_time(function, min_seconds=1.0, clock=time.perf_counter):
    """Return the median time of `function()` over at least 3 calls and `min_seconds`, after one warm-up call."""
    function()
    times = [time_call(function, clock)[0] for _ in range(3)]
    while sum(times) < min_seconds:
        times.append(time_call(function, clock)[0])
    return float(np.median(times))


def measure_sweep_times(hypotheses):
    """Return CPU nanoseconds per tip for one Gibbs sweep of each hypothesis, at three tree sizes."""
    rows = []
    for tip_count in (500, 5000, 50_000):
        data, sweep_count, row = simulate_dataset(tip_count), max(200_000 // tip_count, 4), {"Tips": tip_count}
        for name, hypothesis in hypotheses.items():
            chain = hypothesis.bind(data).gibbs_component.start_chain(np.random.default_rng(1))
            row[name] = (
                measure_median_time(partial(chain.run, 1, sweep_count), 0.4, time.process_time)
                / sweep_count
                / tip_count
                * 1e9
            )
        rows.append(row)
    return rows


@contextmanager
def write_temporary_files(data):
    """Yield a temporary directory that holds `data` as tree.nwk and traits.csv."""
    with tempfile.TemporaryDirectory() as directory:
        data.tree.write(Path(directory) / "tree.nwk")
        table = (
            data.table.drop(columns="y", errors="ignore").assign(y=data.values)
            if len(data.traits) == 1
            else data.labelled(data.values)
        )
        table.to_csv(Path(directory) / "traits.csv")
        yield Path(directory)


def run_python(code):
    """Run `code` in a new process. Return the numbers on its last output line, then its peak memory in MB."""
    code += "\nimport resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)"
    lines = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=SUBPROCESS_ENVIRONMENT,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    ).stdout
    return [float(token) for token in " ".join(lines.splitlines()[-2:]).split()]


def run_r(package, code, data, required_function="c"):
    """Run R `code` with `tree`, `traits` and the named vector `y` defined. Return the numbers on its last output line.

    Raises FileNotFoundError if Rscript, `package` or its `required_function` is unavailable.
    """
    probe = ["Rscript", "-e", f"library({package}); {required_function}"]
    if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
        raise FileNotFoundError(f"the R package {package}")
    with write_temporary_files(data) as directory:
        (directory / "peer.R").write_text(
            f"library({package}); set.seed(1); tree <- ape::read.tree('tree.nwk')\n"
            "traits <- read.csv('traits.csv', row.names = 1)[tree$tip.label, , drop = FALSE]\n"
            f"y <- setNames(traits[[ncol(traits)]], rownames(traits))\n{code}"
        )
        process = subprocess.run(
            ["Rscript", "peer.R"], cwd=directory, env=SUBPROCESS_ENVIRONMENT, capture_output=True, text=True
        )
    if process.returncode:
        raise RuntimeError(process.stderr)
    return [float(token) for token in process.stdout.splitlines()[-1].split()]
