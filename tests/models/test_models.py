"""Each file in `models/` is accepted by `Custom` and has the likelihood of the corresponding built-in hypothesis."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import ou_pymc as ou

MODELS_DIRECTORY = Path(__file__).parents[2] / "models"
HYPOTHESES = {
    "bm": (lambda merge: ou.BM(), ["sigma2", "x0"]),
    "ou1": (lambda merge: ou.OU(), ["alpha", "sigma2", "theta"]),
    "ou2": (lambda merge: ou.OU("ecomorph", merge=merge), ["alpha", "sigma2", "theta"]),
    "ou3": (lambda merge: ou.OU("ecomorph", merge=merge), ["alpha", "sigma2", "theta"]),
    "non_phylogenetic": (lambda merge: ou.NP("ecomorph", merge=merge), ["sigma2", "theta"]),
    "allometry": (
        lambda merge: ou.OU("ecomorph", merge=merge, predictors=["SVL"]),
        ["alpha", "sigma2", "theta", "beta"],
    ),
    "several_traits": (lambda merge: ou.OU("ecomorph", merge=merge, pull="each"), ["half_life", "theta"]),
    "relaxed_shifts": (lambda merge: ou.Shifts(), ["alpha", "sigma2", "theta", "shift_sd"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(MODELS_DIRECTORY.glob("*.py")), ids=lambda path: path.stem)
def test_example_model_likelihood_matches_builtin(path):
    namespace, (make_builtin, parameters) = runpy.run_path(str(path)), HYPOTHESES[path.stem]
    data = ou.example("anoles").drop("sagrei")
    if path.stem == "several_traits":
        data = data.subtree(data.species[::3]).with_trait(["SVL", "hindlimb"])
    fit = ou.fit(data, ou.Custom(namespace["build"]), seed=1, progress=False)
    assert fit.converged
    params = {name: fit.draws[name][0] for name in parameters}
    if "root" in fit.draws:
        cholesky_factor = np.insert(fit.draws["root"][0], 1, 0).reshape(2, 2)
        params["sigma2"] = cholesky_factor @ cholesky_factor.T
    if "shift_node" in fit.draws:
        params["shifts"] = [data.tree.clade(node) for node in fit.draws["shift_node"][0] if node > 0]
    assert fit.log_joint[0, 0] == pytest.approx(make_builtin(namespace.get("PERCHES")).loglik(data, **params))
    assert np.isfinite(ou.compare({"own": fit}, refits=0).table.loc["own", ["elpd_loo", "log_evidence"]].tolist()).all()
