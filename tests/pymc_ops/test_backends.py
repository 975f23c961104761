"""Unsupported backends raise an error that names the supported samplers."""

import subprocess
import sys
from importlib.util import find_spec

import pymc as pm
import pytest
from pytensor.link.c.op import COp

import ou_pymc as ou

# Run in a subprocess, because JAX's threads make forking unsafe for later tests.
SCRIPT = """
import sys
import pymc as pm
import ou_pymc as ou

model = ou.OU().model(ou.example("flower"))
assert "jax" not in sys.modules
from pymc.sampling.jax import get_jaxified_logp

for attempt in (
    lambda: get_jaxified_logp(model),  # as numpyro and blackjax do
    lambda: pm.sample(model=model, nuts_sampler="nutpie", backend="jax"),
    lambda: pm.draw(model.observed_RVs[0], mode="JAX"),
):
    try:
        attempt()
    except ou.InputError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("jax"), reason="JAX is not installed")
def test_jax_error_names_supported_samplers():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert run.stdout.count('nuts_sampler="nutpie" or "pymc"') == 3, run.stderr


def test_binding_custom_model_needs_no_c_compiler(flower, monkeypatch):
    def build(data):
        with pm.Model() as model:
            sigma2 = pm.Truncated("sigma2", pm.Gamma.dist(2, 3), upper=3)
            level = pm.NormalMixture("theta", [0.3, 0.7], [0, 1], [1, 2])
            root = pm.LKJCholeskyCov("root", 1, 2, pm.Exponential.dist(1), compute_corr=False)
            ou.OrnsteinUhlenbeck("y", data.tree, alpha=root[0], sigma2=sigma2, theta=level, observed=data.values)
        return model

    monkeypatch.setattr(COp, "make_c_thunk", lambda op, *_: pytest.fail(f"{op} went to the C compiler"))
    assert ou.Custom(build).bind(flower).parameters.graph.initial_coordinates.size == 5
