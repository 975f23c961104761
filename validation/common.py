"""Helpers that run replicated simulation experiments with `ou.Runner`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import ou_pymc as ou
from benchmarks.page import ROOT

FIGURE_DIRECTORY = ROOT / "docs" / "figures"


@dataclass(frozen=True)
class Experiment:
    trial: Callable
    cells: list
    size: int

    def __len__(self):
        return self.size * len(self.cells)

    def key(self, task):
        return self.cells[task % len(self.cells)]

    def run(self, task, rng):
        rows = self.trial(rng, **self.key(task))
        return rows if isinstance(rows, list) else [rows]


def run_trials(trial, cells, replicate_count, seed=2024):
    """Run `trial(rng, **cell)` `replicate_count` times for each of `cells`. Any failed task raises AssertionError."""
    table = ou.Runner(seed=seed).run(Experiment(trial, cells, replicate_count))
    assert (table.error == "").all(), table.error[table.error != ""].iloc[0]
    return table


def make_template_data(tree, **options):
    return ou.Dataset.from_arrays(tree, np.zeros(tree.num_tips), **options)


def simulate_dataset(hypothesis, tree, rng, **params):
    return make_template_data(tree).with_values(hypothesis.simulate(make_template_data(tree), seed=rng, **params))


def fit_with_rng(data, hypothesis, rng, **sampling):
    """Call `ou.fit` with a seed drawn from `rng`. `sampling` overrides the default settings."""
    return ou.fit(data, hypothesis, seed=int(rng.integers(2**31)), progress=False, **sampling)


def simulate_tree_with_clade(tip_count, clade_size, rng):
    """Return a Yule tree that has a clade within 10% of `clade_size` tips, and a painting of that clade."""
    while True:
        tree = ou.random_tree(tip_count, seed=rng)
        size_errors = np.abs(tree.clade_size - clade_size)
        if size_errors.min() <= clade_size / 10:
            return tree, ou.Painting.from_clades(tree, {"clade": tree.clade(size_errors.argmin())})


def format_percent(values):
    return f"{np.mean(values):.1%}"
