"""The model of a predictor with errors or missing values conditions on the regimes and the other predictors."""

import dense_reference
import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import ou_pymc as ou

SLOPE, TIP_COUNT = 0.75, 120
TREE = ou.random_tree(TIP_COUNT, seed=4)
BROWNIAN_COVARIANCE = dense_reference.compute_tip_moments(
    ou.Dataset.from_arrays(TREE, np.arange(TIP_COUNT)), None, "free", sigma2=1, x0=0
)[1]


def simulate_table():
    """`y` depends on the true `x` alone, which is larger in grazers and increases with `z`."""
    rng = np.random.default_rng(7)
    x_residual, y_residual = (np.linalg.cholesky(BROWNIAN_COVARIANCE / TREE.height) @ rng.normal(size=(TIP_COUNT, 2))).T
    is_grazer, z = rng.random(TIP_COUNT) < 0.5, rng.normal(size=TIP_COUNT)
    true_x = 1.5 * is_grazer + 0.4 * x_residual
    columns = {
        "y": SLOPE * true_x + 0.1 * y_residual,
        "x": true_x + rng.normal(0, 0.3, TIP_COUNT),
        "x_se": 0.3,
        "gapped": np.where(np.arange(TIP_COUNT) % 3 == 0, np.nan, true_x),
        "exact": true_x,
        "z": z,
        "diet": np.where(is_grazer, "grazer", "browser"),
        "code": 1 * is_grazer,
    }
    return pd.DataFrame(columns, TREE.tips)


TABLE = simulate_table()
DATA = ou.load(TREE, TABLE, "y", se={"x": "x_se"})


def test_loglik_equals_dense_conditional_density():
    gamma, (x0, x_rate), (y0, y_rate, z_slope) = {"diet[grazer]": 1.4, "z": -0.2}, (0.6, 0.3), (0.1, 0.02, 0.05)
    is_grazer = 1.0 * (TABLE.diet == "grazer")
    x_mean = x0 + gamma["diet[grazer]"] * (is_grazer - is_grazer.mean()) + gamma["z"] * (TABLE.z - TABLE.z.mean())
    x_covariance = x_rate * BROWNIAN_COVARIANCE
    gain = x_covariance @ np.linalg.inv(x_covariance + 0.09 * np.eye(TIP_COUNT))
    y_mean = y0 + z_slope * TABLE.z + SLOPE * (x_mean + gain @ (TABLE.x - x_mean))
    y_covariance = y_rate * BROWNIAN_COVARIANCE + SLOPE**2 * (x_covariance - gain @ x_covariance)
    hypothesis = ou.BM(predictors=["x", "z"], predictor_covariates=["diet"])
    params = {"x0": y0, "sigma2": y_rate, "beta": {"x": SLOPE, "z": z_slope}, "predictor_beta": {"x": gamma}}
    actual = hypothesis.loglik(DATA, predictor_x0=[x0], predictor_sigma2=[[x_rate]], **params)
    assert actual == pytest.approx(multivariate_normal(y_mean, y_covariance).logpdf(TABLE.y), abs=1e-7)


@pytest.mark.parametrize("predictor", ["x", "gapped"])
def test_ml_recovers_slope_and_null_group_effect(predictor):
    fit = ou.fit_ml(DATA, ou.BM(predictors=[predictor, "diet"]))
    assert fit.params["beta"][predictor] == pytest.approx(SLOPE, abs=0.12)
    assert fit.params["beta"]["diet[grazer]"] == pytest.approx(0, abs=0.18)
    assert fit.params["predictor_beta"][predictor]["diet[grazer]"] == pytest.approx(1.5, abs=0.15)
    assert fit.hypothesis.loglik(DATA, **fit.params) == pytest.approx(fit.loglik)


@pytest.mark.parametrize("options", [{"predictors": ["x"]}, {"tracks": ["x"]}], ids=["direct", "tracked"])
def test_posterior_covers_slope_and_null_regime_effect(options):
    fit = ou.fit(
        DATA,
        ou.NP("diet", **options) if "predictors" in options else ou.OU("diet", sampled=False, **options),
        seed=1,
        draws=300,
        chains=2,
        progress=False,
    )
    slope = fit.summary().loc["beta[x]" if "predictors" in options else "evolutionary_slope[x]"]
    contrast = fit.contrast("grazer", "browser").iloc[0]
    assert slope.lower < SLOPE < slope.upper
    assert contrast.lower < 0 < contrast.upper


@pytest.mark.parametrize(
    ("alternative", "expected_labels"),
    [
        (ou.OU("diet", predictors=["x"]), ["diet[grazer]"]),
        (ou.OU("diet", merge={"grazer": "all", "browser": "all"}, predictors=["x"]), ["diet[grazer]"]),
        (ou.NP("code", predictors=["x"]), ["code[1]"]),
        (ou.OU(DATA.paint("diet"), predictors=["x"]), ["regime[grazer]"]),
        (ou.BM(predictors=["x * z"]), ["z"]),
        (ou.BM(predictors=["poly(z, 2)"]), ["poly(z, 2)[1]", "poly(z, 2)[2]"]),
        (ou.BM(predictors=["exp(x)", "gapped"]), ["gapped"]),
    ],
)
def test_hypotheses_fitted_together_share_covariates(alternative, expected_labels):
    hypothesis = ou.BM(predictors=["x"]).share_predictor_model(DATA, [alternative])
    assert list(hypothesis.classical(DATA).terms.covariates) == expected_labels


def test_exact_predictors_leave_hypothesis_unchanged():
    hypotheses = {"BM": ou.BM(predictors=["exact"]), "OU": ou.OU("diet", predictors=["exact"])}
    assert ou.fit_ml(DATA, hypotheses)["BM"].hypothesis == hypotheses["BM"]


@pytest.mark.parametrize("is_joint_call", [True, False])
def test_compare_finds_no_regime_effect(is_joint_call):
    hypotheses = {"BM": ou.BM(predictors=["x"]), "OU2": ou.OU("diet", predictors=["x"])}
    fits = (
        ou.fit_ml(DATA, hypotheses)
        if is_joint_call
        else {name: ou.fit_ml(DATA, hypothesis) for name, hypothesis in hypotheses.items()}
    )
    comparison = ou.compare(fits)
    assert not comparison.differs
    assert comparison.table.loglik["BM"] == pytest.approx(comparison.table.loglik["OU2"], abs=3)
    assert ("Refitted" in comparison.verdict) != is_joint_call


def test_invalid_covariates_raise_input_error():
    with pytest.raises(ou.InputError, match="needs a predictor"):
        ou.BM(predictor_covariates=["diet"])
    with pytest.raises(ou.InputError, match="takes columns, terms and Paintings"):
        ou.BM(predictors=["x"], predictor_covariates=[1.5])
    with pytest.raises(ou.InputError, match="Did you mean 'diet'"):
        ou.fit_ml(DATA, ou.BM(predictors=["x"], predictor_covariates=["diett"]))


def test_monte_carlo_matches_covariates():
    null, alternative = (
        ou.fit_ml(DATA, hypothesis) for hypothesis in (ou.BM(predictors=["x"]), ou.BM(predictors=["x", "diet"]))
    )
    assert 2 * (alternative.loglik - null.loglik) > 20
    assert ou.monte_carlo(null, alternative, 2, seed=1, workers=1, progress=False).observed < 4
