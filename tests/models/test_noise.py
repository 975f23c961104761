"""Tip noise and rounding error: the defaults of Bayesian and maximum-likelihood fits."""

import dense_reference
import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou

TREE = ou.random_tree(80, seed=1)
TEMPLATE = ou.Dataset.from_arrays(TREE, np.zeros(80))
BROWNIAN_VALUES = ou.BM().simulate(TEMPLATE, seed=1, sigma2=1, x0=10).to_numpy()
DATA = TEMPLATE.with_values(BROWNIAN_VALUES)


def test_posterior_includes_noise_when_identifiable():
    def has_noise(hypothesis):
        return "noise_sd" in hypothesis.describe(DATA).model.describe_priors().index

    assert all(map(has_noise, (ou.BM(), ou.OU(), ou.EB(), ou.Shifts(), ou.VariableRates(), ou.NP(noise=True))))
    assert not any(map(has_noise, (ou.OU(noise=False), ou.NP(), ou.Lambda(), ou.Shifts.revbayes())))
    assert "noise" in ou.BM().model(DATA).named_vars


def test_likelihood_excludes_noise_by_default():
    params = {"sigma2": 1, "x0": 10}
    for noise in ({}, {"noise": 0.1}):
        assert ou.BM().loglik(DATA, **params, **noise) == pytest.approx(
            dense_reference.compute_log_likelihood(DATA, None, "free", **params, **noise)
        )
    assert "noise" not in ou.fit_ml(DATA, ou.BM()).params
    assert ou.fit_ml(DATA, ou.BM(priors={"noise": 0.1})).params["noise"] == pytest.approx(0.1)
    with pytest.raises(ou.InputError, match="no parameter noise"):
        ou.BM(noise=False).loglik(DATA, noise=0.1, **params)


def test_fit_ml_reports_noise_fit_only_when_clearly_better():
    noisy_data = TEMPLATE.with_values(BROWNIAN_VALUES + np.random.default_rng(1).normal(0, 0.4, 80))
    fit = ou.fit_ml(noisy_data, ou.BM())
    assert fit.with_noise.loglik == pytest.approx(ou.fit_ml(noisy_data, ou.BM(noise=True)).loglik)
    assert "with noise" in repr(fit)
    assert "with noise" not in repr(ou.fit_ml(DATA, ou.BM())) + repr(ou.fit_ml(noisy_data, ou.BM(noise=False)))


@pytest.mark.parametrize(
    ("values", "step"),
    [
        (np.round(BROWNIAN_VALUES), 1),
        (np.round(BROWNIAN_VALUES, 1), 0.1),
        (np.round(BROWNIAN_VALUES * 4) / 4 + 0.1, 0.25),
        (np.round(np.round(BROWNIAN_VALUES * 3) / 3, 3), 1 / 3),
        (np.round(BROWNIAN_VALUES, 6), 0),
        (np.r_[BROWNIAN_VALUES[:60], BROWNIAN_VALUES[:20]], 0),
    ],
)
def test_rounding_step_is_detected(values, step):
    assert TEMPLATE.with_values(values).step == pytest.approx(step, rel=1e-3)


@pytest.mark.parametrize("log", [False, True])
def test_rounded_trait_includes_rounding_variance(log):
    table = pd.DataFrame({"y": np.round(BROWNIAN_VALUES * 2) / 2, "se": np.linspace(0, 0.3, 80)}, TREE.tips)
    rounded = ou.load(TREE, table, "y", se="se", log=log)
    reference_data = ou.load(TREE, table.assign(se=np.maximum(table.se, 0.5 / np.sqrt(12))), "y", se="se", log=log)
    fit = ou.fit(rounded, ou.BM(), seed=1, draws=20, tune=20, progress=False)
    params = {name: fit.rows[name][0] for name in ("sigma2", "x0", "noise")}
    assert fit.log_joint[0, 0] == pytest.approx(
        dense_reference.compute_log_likelihood(reference_data, None, "free", **params)
    )
    assert "rounded to steps of 0.5" in " ".join(repr(fit).split())
    assert "rounded" not in repr(ou.BM(noise=False).describe(rounded))


def test_sensitivity_grid_hypothesis_keeps_noise_setting():
    fit = ou.fit(DATA, ou.BM(), seed=1, progress=False)
    refits = ou.sensitivity(fit, grid={"exact": ou.BM(noise=False), "wider": ou.DefaultPriors(reach=4)}).refits
    assert ["noise" in refits[label, "BM"].rows for label in ("exact", "wider")] == [False, True]
