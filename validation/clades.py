"""The default panel on real data."""

import time

import numpy as np

import ou_pymc as ou
from benchmarks.page import get_data_path
from validation.common import fit_with_rng, run_trials


def run_trial(rng, name):
    data = ou.load(get_data_path("vertebrates/trees.nex"), get_data_path("vertebrates/traits.nex"), clade=name)
    start = time.process_time()
    result = ou.compare(fit_with_rng(data, ou.panel(data), rng))
    diagnostics = [item.convergence for item in result.fits.values()]
    return {
        "species": data.n,
        "best": result.best,
        "adequate": result.adequacy.ok,
        "failed": ", ".join(result.adequacy.table.index[~result.adequacy.table.ok]),
        "selection": result.selection,
        "unconverged": ", ".join(name for name, item in result.fits.items() if not item.converged),
        "r_hat": max(item.r_hat for item in diagnostics),
        "ess": min(item.ess for item in diagnostics),
        "seconds": time.process_time() - start,
    }


def section():
    names = [tree.name for tree in ou.read_trees(get_data_path("vertebrates/trees.nex"))]
    table = run_trials(run_trial, [{"name": name} for name in names], 1)
    unconverged = "; ".join(f"{row.name} ({row.unconverged})" for row in table.itertuples() if row.unconverged)
    failing = "; ".join(f"{row.name} ({row.failed})" for row in table.itertuples() if not row.adequate)
    by_best = table.groupby("best").agg(Clades=("name", "size"), Adequate=("adequate", "sum"))
    return [
        f"""`compare` on the default panel for body size in {len(names)} vertebrate clades of {table.species.min()} to
        {table.species.max()} species. The model with the most evidence passes adequacy in **{table.adequate.sum()}**,
        and {table.selection.sum()} show selection.
        {f"Not converged: {unconverged}." if unconverged else "Every fit converged"} (R-hat at most
        {table.r_hat.max():.4f}, at least {table.ess.min():.0f} effective draws). A clade takes a median of
        {np.median(table.seconds):.0f} CPU seconds, and at most {table.seconds.max():.0f}.""",
        by_best.sort_values("Clades", ascending=False).rename_axis("Best model"),
        f"The failures, with their statistics: {failing or 'none'}.",
    ]
