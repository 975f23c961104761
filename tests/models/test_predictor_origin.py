"""Priors, ranks and maxima do not depend on a predictor's origin or on a reference level."""

import dense_reference
import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import ou_pymc as ou

TIP_COUNT = 60
TREE, RNG = ou.random_tree(TIP_COUNT, seed=2), np.random.default_rng(3)
CENTRED, GROUP = RNG.normal(0, 3, TIP_COUNT), RNG.choice(["a", "b", "c"], TIP_COUNT)
TABLE = pd.DataFrame(
    {
        "y": 0.01 * CENTRED**3 + 0.2 * CENTRED * (GROUP == "b") + RNG.normal(0, 0.3, TIP_COUNT),
        "second": RNG.normal(size=TIP_COUNT),
        "centred": CENTRED,
        "kelvin": CENTRED + 288,
        "year": CENTRED + 2000,
        "square": (CENTRED + 288) ** 2,
        "double": 2 * CENTRED,
        "group": GROUP,
        "is_b": 1.0 * (GROUP == "b"),
        "se": RNG.uniform(0.05, 0.2, TIP_COUNT),
    },
    TREE.tips,
)
DATA = ou.load(TREE, TABLE, "y")


def list_powers(column):
    return [column, f"I({column}**2)", f"I({column}**3)"]


def compute_prior_mean_covariance(hypothesis):
    """Covariance of the tip means under the default coefficient prior, which is linear in its coordinates."""
    model = hypothesis.bind(DATA)
    _, means, sds = model.parameters.priors.kernel.coordinates.T
    is_linear = np.array([name in ("beta", "theta", "x0") for name, _, _ in model.parameters.priors.free])
    draws = model.parameters.to_draws(means + np.vstack([0 * sds, np.diag(sds)[is_linear]]))
    traits = [
        model.simulate({name: value[[i]] for name, value in draws.items()}, np.random.default_rng(0))[0]
        for i in range(is_linear.sum() + 1)
    ]
    differences = np.array(traits[1:]) - traits[0]
    return differences.T @ differences


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["centred * group"], ["kelvin * group"]),
        (["centred * second"], ["second * kelvin"]),
        (list_powers("centred"), list_powers("kelvin")[::-1]),
        (["centred", "I(centred**2)"], ["kelvin", "square"]),
        (["group"], ["C(group, Treatment('c'))"]),
    ],
)
def test_prior_depends_on_design_span_alone(first, second):
    expected, actual = (compute_prior_mean_covariance(ou.BM(predictors=terms)) for terms in (first, second))
    np.testing.assert_allclose(actual, expected, atol=1e-6 * expected.max())


def test_prior_with_slopes_by_regime_depends_on_design_span_alone():
    hypotheses = [
        ou.OU("group", sampled=False, predictors=list_powers(c)[:2], vary="beta") for c in ("centred", "kelvin")
    ]
    expected, actual = map(compute_prior_mean_covariance, hypotheses)
    np.testing.assert_allclose(actual, expected, atol=1e-6 * expected.max())


def test_prior_equals_documented_g_prior():
    columns = TABLE[["kelvin", "square"]] - TABLE[["kelvin", "square"]].mean()
    projection = columns.to_numpy() @ np.linalg.pinv(columns)
    residual_variance = np.sum((TABLE.y - TABLE.y.mean() - projection @ TABLE.y) ** 2) / (TIP_COUNT - 3)
    expected = 4 * TABLE.y.var() * TIP_COUNT * projection + 4 * residual_variance
    np.testing.assert_allclose(compute_prior_mean_covariance(ou.BM(predictors=list(columns))), expected, atol=1e-6)


def test_cubic_maximum_equals_dense_least_squares():
    covariance, design = (
        dense_reference.compute_tip_moments(DATA, None, "free", sigma2=1, x0=0)[1],
        np.vander(CENTRED, 4),
    )
    whiten = np.linalg.inv(np.linalg.cholesky(covariance))
    coefficients, (squares,), *_ = np.linalg.lstsq(whiten @ design, whiten @ TABLE.y)
    expected = multivariate_normal(design @ coefficients, squares / TIP_COUNT * covariance).logpdf(TABLE.y)
    for column in ("centred", "kelvin", "year"):
        fit = ou.fit_ml(DATA, ou.BM(predictors=list_powers(column)))
        assert (fit.loglik, fit.k) == (pytest.approx(expected, abs=1e-5), 5)
        assert fit.params["beta"][f"I({column} ** 3)"] == pytest.approx(coefficients[0], rel=1e-5)
        assert fit.hypothesis.loglik(DATA, **fit.params) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (ou.load(TREE, TABLE, "y", se="se"), {}),
        (DATA, {"regimes": "group", "root": "free"}),
        (DATA, {"regimes": "group", "vary": "beta"}),
        (ou.load(TREE, TABLE, ["y", "second"]), {}),
    ],
    ids=["standard errors", "free root", "slopes by regime", "two traits"],
)
def test_cubic_maximum_is_independent_of_origin(data, options):
    expected, actual = (ou.fit_ml(data, ou.OU(predictors=list_powers(c), **options)) for c in ("centred", "kelvin"))
    assert (actual.loglik, actual.k) == (pytest.approx(expected.loglik, abs=2e-3), expected.k)


def test_collinear_predictors_are_unidentifiable():
    design = (
        ou.OU(root="free", predictors=[*list_powers("kelvin"), "second", "I(2 * second)"])
        .classical(DATA)
        .summary.design
    )
    assert set(design.undetermined) == {"theta[all]", "x0", "beta[second]", "beta[I(2 * second)]"}
    assert design.rank == 5
    design = ou.NP("group", predictors=[*list_powers("kelvin"), "is_b"]).classical(DATA).summary.design
    assert (design.rank, [name for name in design.undetermined if "kelvin" in name]) == (6, [])
