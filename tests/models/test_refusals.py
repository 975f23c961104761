"""Errors and warnings for data that cannot be fitted."""

import numpy as np
import nutpie
import pytest

import ou_pymc as ou

FIT_OPTIONS = {"seed": 1, "progress": False}


@pytest.mark.parametrize("fit_function", [ou.fit_ml, ou.fit])
@pytest.mark.parametrize(
    "hypothesis", [ou.OU("rafflesiaceae"), ou.OU("rafflesiaceae", noise=True), ou.BM(predictors="rafflesiaceae")]
)
def test_exactly_explained_trait_raises_input_error(flower, fit_function, hypothesis):
    with pytest.raises(ou.InputError, match="exactly"):
        fit_function(flower.with_values(1 + 2 * flower.numeric("rafflesiaceae")), hypothesis)


@pytest.mark.slow
def test_shifts_on_binary_trait_stop_retrying_and_report_ties():
    data = ou.example("anoles")
    data = data.with_values((data.table.ecomorph == "TG").astype(float))
    assert "not for a discrete trait" in ou.fit(data, ou.Shifts(), **FIT_OPTIONS).findings[0].message
    fit = ou.fit(data, ou.Shifts(rates=0, noise=False), **FIT_OPTIONS)
    assert not fit.converged
    assert int(fit.idata.sample_stats.sweeps.max()) <= 64
    assert "only 2 distinct values" in fit.warnings[0]


@pytest.mark.parametrize("length_fraction", [1e-6, 1e-9, 1e-12, 1e-16])
@pytest.mark.parametrize("difference", [0, 0.02, 0.5])
def test_near_zero_sister_branches_raise_input_error(flower, length_fraction, difference):
    tree = flower.tree
    tip_index = np.flatnonzero(np.diff(tree.parent[tree.tip_nodes]) == 0)[0]
    length, values, pair = tree.length.copy(), flower.values.copy(), tree.tip_nodes[tip_index : tip_index + 2]
    length[tree.parent[pair[0]]] += length[pair[0]]
    length[pair], values[tip_index + 1] = length_fraction * tree.height, values[tip_index] + difference
    data = ou.Dataset.from_arrays(ou.Tree(tree.parent, length, tree.tips), values)
    for fit_function in (ou.fit, ou.fit_ml):
        with pytest.raises(
            ou.InputError, match=f"{tree.tips[tip_index]} and {tree.tips[tip_index + 1]} are at distance zero"
        ):
            fit_function(data, ou.OU(noise=False))
    simulated = data.with_values(ou.BM().simulate(data, seed=1, sigma2=1, x0=0))
    assert ou.fit_ml(simulated, ou.BM()).params["sigma2"] == pytest.approx(1, abs=0.6)


def test_sampler_panic_raises_input_error(flower, monkeypatch):
    class PanicException(BaseException):
        pass

    class Sampler:
        def wait(self):
            raise PanicException

    monkeypatch.setattr(nutpie, "sample", lambda *arguments, **keywords: Sampler())
    with pytest.raises(ou.InputError, match="broke down"):
        ou.fit(flower, ou.BM(), **FIT_OPTIONS)
