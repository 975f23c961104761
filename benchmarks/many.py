import tempfile
import time
from functools import partial

import numpy as np
import pandas as pd

import ou_pymc as ou
from benchmarks.common import run_python, simulate_dataset, time_call

TIP_COUNT, SMALL_TRAIT_COUNT, LARGE_TRAIT_COUNT = 100, 200, 20_000
# Idle BLAS threads spin, which would count as CPU time.
SCRIPT = """
import os; os.environ["OPENBLAS_NUM_THREADS"] = "1"
from benchmarks.many import print_time_per_trait; print_time_per_trait({}, {})
"""


def print_time_per_trait(trait_count, save_results):
    """Print the end-to-end wall time and CPU time per trait, in milliseconds."""
    data = simulate_dataset(TIP_COUNT)
    genes = pd.DataFrame(np.random.default_rng(1).normal(size=(TIP_COUNT, trait_count)), data.table.index).add_prefix(
        "gene"
    )
    hypotheses = {"BM": ou.BM(), "OU3": ou.OU("diet")}
    table = genes.add(data.values, axis=0).join(data.table.diet)
    fit = partial(ou.fit_many, data.tree, table, hypotheses, ml=True, workers=1, progress=False)
    fit(traits=list(genes)[:3])
    with tempfile.TemporaryDirectory() as directory:
        fit_all = partial(fit, traits=list(genes), out=directory if save_results else None)
        seconds, (cpu_time, result) = time_call(lambda: time_call(fit_all, time.process_time))
    assert (result.error == "").all()
    assert result.trait.nunique() == trait_count
    print(1e3 * seconds / trait_count, 1e3 * cpu_time / trait_count)


def section():
    rows = []
    for save_results in (False, True):
        costs = {
            trait_count: run_python(SCRIPT.format(trait_count, save_results))
            for trait_count in (SMALL_TRAIT_COUNT, LARGE_TRAIT_COUNT)
        }
        rows += [
            {
                "Traits": trait_count,
                "`out`": "yes" if save_results else "no",
                "A trait (ms)": wall_time,
                "Of CPU time (ms)": cpu_time,
                f"CPU time / that among {SMALL_TRAIT_COUNT}": cpu_time / costs[SMALL_TRAIT_COUNT][1],
                "Peak memory (MB)": memory,
            }
            for trait_count, (wall_time, cpu_time, memory) in costs.items()
        ]
    return [
        f"""`fit_many` of BM and a three-regime OU by maximum likelihood, for every trait of a table of {TIP_COUNT}
        species, on one worker with one BLAS thread. The times include loading, comparing and saving; memory is the
        whole process's.""",
        rows,
    ]
