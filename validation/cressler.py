import resource
import tempfile

import numpy as np
from matplotlib.figure import Figure

import ou_pymc as ou
from benchmarks.common import time_call
from ou_pymc.kernels.scalar.panel import MODELS
from ou_pymc.studies.cressler import PARAMETER_RANGE, Subtree, simulate_poisson_painting
from validation.common import FIGURE_DIRECTORY, make_template_data, run_trials


def compare_batched_fits(rng):
    painting = simulate_poisson_painting(ou.example("anoles").tree, rng)
    subtree = Subtree.draw(painting, int(rng.integers(10, 51)), rng)
    traits = subtree.simulate(*rng.uniform(*PARAMETER_RANGE, 2), 20, rng)
    winners, logliks, _ = subtree.fit(traits)
    subtree_painting = painting.subtree([painting.tree.tips[tip] for tip in subtree.tips])
    panel = [
        ou.BM(),
        ou.OU(),
        ou.OU(subtree_painting, merge={"C": "B"}),
        ou.OU(subtree_painting, merge={"A": "B"}),
        ou.OU(subtree_painting),
        ou.NP(subtree_painting),
    ]
    rows = []
    for values, winner, batched in zip(traits, winners, logliks.T, strict=True):
        fits = ou.fit_ml(
            make_template_data(subtree_painting.tree).with_values(values), dict(zip(MODELS, panel, strict=True))
        ).values()
        rows.append(
            {
                "same": np.argmin([fit.aicc for fit in fits]) == winner,
                "difference": np.abs(batched - [fit.loglik for fit in fits]).max(),
            }
        )
    return rows


def section():
    with tempfile.TemporaryDirectory() as directory:
        seconds, study = time_call(lambda: ou.study(out=directory))
    regressions = study.regressions
    for number in range(2, 7):
        ou.plot_study(study, number, figure := Figure())
        figure.savefig(FIGURE_DIRECTORY / f"study-{number}.png", dpi=70)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    comparisons = run_trials(compare_batched_fits, [{}], 500)
    return [
        f"""All {int(study.rows[list(MODELS)].to_numpy().sum()):,} data sets took {seconds:.0f} s on two cores, and the
        process that gathers and summarises them peaked at {memory:,.0f} MB. On 10,000 others the batched fits picked
        the same winner as `fit_ml` in **{comparisons.same.mean():.2%}**; all six log-likelihoods were within 0.001 in
        {np.mean(comparisons.difference < 1e-3):.2%} (at worst {comparisons.difference.max():.1e}). Each model's share
        of wins, when OU3 is true:""",
        study.regions.round(3),
        """R² of the regressions; what each measure of shape adds to eta, phi and size alone; and the median root mean
        squared error, which is relative for eta and phi:""",
        regressions.round(4).rename_axis("response"),
    ]
