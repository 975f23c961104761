import tempfile
import time
import timeit
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from ou_pymc.phylo import Tree, load, random_tree

SIZES = (1_000, 10_000, 100_000)
COLUMN_COUNTS = (200, 2_000, 20_000)


def measure_cpu_seconds(function, number: int = 1) -> float:
    return min(timeit.repeat(function, timer=time.process_time, number=number, repeat=3)) / number


def make_trait_table(tree: Tree) -> pd.DataFrame:
    rng = np.random.default_rng(1)
    diet = np.array(["browser", "mixed", "grazer"])[np.arange(tree.num_tips) // 10 % 3]
    table = pd.DataFrame({"mass": rng.lognormal(size=tree.num_tips), "se": 0.1, "diet": diet}, tree.tips)
    return table.sample(frac=1, random_state=1).rename_axis("species")


def measure_cost_per_tip(tip_count: int, shape: str, directory: Path) -> dict[str, float]:
    tree = random_tree(tip_count, 1, shape)
    tree.write(directory / "tree.nwk")
    make_trait_table(tree).to_csv(directory / "traits.csv")
    function = partial(load, directory / "tree.nwk", directory / "traits.csv", "mass", se="se", log=True)
    seconds = measure_cpu_seconds(function)
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"Seconds": seconds, "A tip (µs)": 1e6 * seconds / tip_count, "A tip (bytes)": peak_bytes / tip_count}


def measure_wide_table_cost(column_count: int, directory: Path) -> dict[str, float]:
    tree = random_tree(100, 1)
    values = np.random.default_rng(1).lognormal(size=(100, column_count)).round(4)
    table = pd.DataFrame(values, tree.tips, [f"gene{i}" for i in range(column_count)])
    table.to_csv(directory / "rows.csv")
    table.T.to_csv(directory / "columns.csv")
    data = load(tree, table, "gene0")
    return {
        "Traits": column_count,
        "Species as rows (s)": measure_cpu_seconds(partial(load, tree, directory / "rows.csv", "gene0")),
        "Species as columns (s)": measure_cpu_seconds(partial(load, tree, directory / "columns.csv", "gene0")),
        "`with_trait` (µs)": 1e6 * measure_cpu_seconds(partial(data.with_trait, "gene100"), 200),
    }


def section():
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            {"Tree": shape, "Tips": tip_count} | measure_cost_per_tip(tip_count, shape, Path(directory))
            for shape in ("yule", "ladder")
            for tip_count in SIZES
        ]
        wide_table_rows = [measure_wide_table_cost(column_count, Path(directory)) for column_count in COLUMN_COUNTS]
    return [
        "`load` of a Newick tree and a shuffled CSV table: CPU time, best of three. Memory is Python's traced peak.",
        rows,
        "`load` of a CSV table of many traits in 100 species, and a switch to another trait:",
        wide_table_rows,
    ]
