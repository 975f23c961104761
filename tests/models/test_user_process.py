"""The process that docs/architecture.md adds in one file outside the package."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import dense_reference
import numpy as np
import pytest

import ou_pymc as ou

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


@pytest.fixture(scope="module")
def module_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("process")
    source = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[0]
    (directory / "late_burst.py").write_text(source, encoding="utf-8")
    return directory


@pytest.fixture(scope="module")
def hypothesis(module_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(module_directory)
        return import_module("late_burst").LateBurst()


def test_log_likelihood_matches_dense_reference(hypothesis, flower):
    growth = 2 / flower.tree.height
    mean, shared_time = dense_reference.compute_tip_moments(flower, None, "free", sigma2=1, x0=0.5)
    covariance = 0.3 * np.expm1(growth * shared_time) / growth
    expected = dense_reference.compute_log_density(flower.values[flower.observed], mean, covariance)
    assert hypothesis.loglik(flower, growth=growth, sigma2=0.3, x0=0.5) == pytest.approx(expected, abs=1e-8)


def test_fit_ml_recovers_growth_and_compare_supports_it(hypothesis):
    data = ou.Dataset.from_arrays(ou.random_tree(400, seed=1), np.zeros(400))
    growth = 6 / data.tree.height
    data = data.with_values(hypothesis.simulate(data, seed=1, growth=growth, sigma2=1, x0=0))
    fits = ou.fit_ml(data, {"BM": ou.BM(), "late": hypothesis})
    assert fits["late"].params["growth"] == pytest.approx(growth, rel=0.3)
    assert ou.compare(fits).supported == "late"


def test_pymc_model_has_sampler_density(hypothesis, flower):
    model, pymc_model = hypothesis.bind(flower), hypothesis.model(flower)
    point = pymc_model.initial_point()
    expected = model.parameters.compute_log_posterior(model, np.array([list(point.values())], float))[0]
    assert pymc_model.compile_logp(mode="FAST_COMPILE")(point) == pytest.approx(expected)


def test_saved_fit_opens_only_after_its_module_is_imported(hypothesis, flower, module_directory):
    fit = ou.fit(flower, hypothesis, seed=1, chains=2, draws=50, tune=100, progress=False)
    fit.save(module_directory / "late.nc")
    script = """
import sys, ou_pymc as ou
try:
    ou.open_fit("late.nc")
except ou.InputError as error:
    print("import its module first" in str(error), "late_burst" in sys.modules)
import late_burst
print(ou.open_fit("late.nc").log_joint.sum())
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=module_directory, capture_output=True, text=True)
    is_refused, was_imported, log_likelihood = result.stdout.split()
    assert (is_refused, was_imported) == ("True", "False")
    assert float(log_likelihood) == pytest.approx(fit.log_joint.sum(), rel=1e-12)
