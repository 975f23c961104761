import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import SUBPROCESS_ENVIRONMENT, simulate_dataset, time_call, write_temporary_files
from benchmarks.page import ROOT

COMMAND = str(Path(sys.executable).with_name("ou-pymc"))


def time_command(*arguments, **environment):
    seconds, process = time_call(
        lambda: subprocess.run(
            arguments, cwd=ROOT, env=SUBPROCESS_ENVIRONMENT | environment, check=True, capture_output=True, text=True
        )
    )
    return seconds, process.stdout


def time_subcommand(tip_count, command, *options, seed=41):
    """Return the wall time of `command` in seconds. The default `seed` gives a tree that was not used for tuning."""
    with write_temporary_files(simulate_dataset(tip_count, seed)) as directory:
        files = directory / "tree.nwk", directory / "traits.csv"
        options = [directory / option if option == "DIR" else option for option in options]
        return time_command(COMMAND, command, *files, "--trait", "y", *options)[0]


def section():
    regimes, large_tree_rows = ("--regimes", "diet"), []
    for tip_count, *arguments in (
        (1000, "compare", *regimes, "--out", "DIR"),
        (1000, "shifts", "--out", "DIR"),
        (1000, "shifts", "--stepwise"),
        (10_000, "compare", *regimes, "--ml"),
        (10_000, "compare", *regimes, "--ml", "--out", "DIR"),
        (10_000, "many", *regimes, "--ml"),
    ):
        time_subcommand(30, *arguments)
        large_tree_rows.append(
            {
                "Command": f"`{' '.join(arguments)}`",
                "Tips": tip_count,
                "Seconds": time_subcommand(tip_count, *arguments),
            }
        )
    compare_seconds = np.median(
        [time_subcommand(233, "compare", *regimes, "--seed", str(seed), seed=1) for seed in (1, 2, 3)]
    )

    rows = []
    for arguments in (["--help"], ["demo", "--ml"], ["demo"]):
        with tempfile.TemporaryDirectory() as cache_directory:
            cold_seconds, warm_seconds = (
                time_command(COMMAND, *arguments, NUMBA_CACHE_DIR=cache_directory)[0] for _ in range(2)
            )
        rows.append(
            {
                "Command": f"`ou-pymc {' '.join(arguments)}`",
                "First run ever (s)": cold_seconds,
                "Later (s)": warm_seconds,
            }
        )
    return [
        f"""The whole `ou-pymc compare` process for a three-regime column at 233 tips takes {compare_seconds:.1f} s with
        warm caches (the median of three seeds). That is nine models, four of them with sampled histories, and the added
        rivals, marginal likelihoods, LOO and adequacy. On larger trees, with default settings:""",
        large_tree_rows,
        "The first run on a machine compiles the kernels into the user's cache folder:",
        rows,
    ]
