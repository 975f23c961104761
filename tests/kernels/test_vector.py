"""The vector kernels against dense matrices, on edge-case trees."""

import dense_reference
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import vector_reference

import ou_pymc as ou
from ou_pymc.core.draws import select_draws
from ou_pymc.kernels.methods import compute_log_likelihood
from ou_pymc.model.evaluation import read_params

ROOTS = ("stationary", "optimum", "free")
ALPHA_MATRICES = {
    "general": [[1.2, 0.5], [-0.3, 0.6]],
    "complex": [[0.4, 3.0], [-2.5, 0.7]],
    "defective": [[0.9, 4.0], [0.0, 0.9]],
    "strong": [[300.0, 20.0], [-5.0, 0.02]],
    "weak": [[2e-7, 1e-7], [0.0, 3e-7]],
}


def make_scenario(seed, shortest=None, se=True, tips=9):
    """A trait with missing values, an exact predictor z, and a predictor x with missing values and optional errors."""
    rng = np.random.default_rng(seed)
    tree = dense_reference.make_edge_case_tree(rng, tips, shortest)
    table = pd.DataFrame(rng.normal(size=(tips, 3)) + np.array([0, 3, 1]), tree.tips, ["y", "x", "z"])
    table[["se", "x_se"]] = rng.uniform(0, 0.3, (tips, 2)) * (rng.random((tips, 2)) < 0.7)
    table.iloc[[0, 1], 0] = table.iloc[[1, 2], 1] = np.nan
    data = ou.load(tree, table, "y", se={"y": "se", "x": "x_se"} if se else None)
    return data, dense_reference.make_random_painting(tree, rng), rng


def draw_regime_values(rng, low, high):
    return dict(zip("ABC", rng.uniform(low, high, 3), strict=True))


def make_case(seed, **options):
    """`seed` selects the root and whether x is tracked (alone or with z) or direct (with the interaction x:z)."""
    (data, painting, rng), root = make_scenario(seed, **options), ROOTS[seed % 3]
    z = data.numeric("z")
    tracks, columns = [(["x"], {"z": (z, None)}), ([], {"x": (1, "x"), "x:z": (z, "x")}), (["x"], {})][seed // 3 % 3]
    hypothesis = ou.OU(painting, root=root, vary=("alpha", "sigma2", "beta"), predictors=list(columns), tracks=tracks)
    params = {
        "alpha": draw_regime_values(rng, 0.1, 4),
        "sigma2": draw_regime_values(rng, 0.2, 2),
        "theta": draw_regime_values(rng, -2, 2),
    }
    params["beta"] = {regime: {name: rng.normal() for name in (*columns, *tracks)} for regime in "ABC"}
    params |= {"predictor_x0": [2.5], "predictor_sigma2": [[0.7]]} | ({"x0": 0.3} if root == "free" else {})
    return data, hypothesis, params, (painting, root, columns, tracks, ["x"])


def compute_conditional_reference(data, reference_args, params, exact=False):
    values = vector_reference.stack_values(data, reference_args[-1])
    moments = vector_reference.compute_regression_moments(data, *reference_args, exact=exact, **params)
    predictor_values = np.where(np.arange(values.size) < data.tree.num_tips, np.nan, values)
    return (
        values,
        predictor_values,
        moments,
        float(
            vector_reference.compute_observed_log_density(values, *moments)
            - vector_reference.compute_observed_log_density(predictor_values, *moments)
        ),
    )


@pytest.mark.parametrize("seed", range(9))
def test_loglik_loo_ancestors_and_predictions_match_dense_reference(seed):
    data, hypothesis, params, reference_args = make_case(seed)
    params |= {"noise": 0.05, "predictor_noise": {"x": 0.1}}
    values, _, moments, expected = compute_conditional_reference(data, reference_args, params)
    assert hypothesis.loglik(data, **params) == pytest.approx(expected, abs=1e-9)
    model = hypothesis.bind_params(data, params)
    draw, n = read_params(model, params), data.tree.num_tips
    joint_log_density = vector_reference.compute_observed_log_density(values, *moments)
    held_out_values = [np.where(np.arange(values.size) == i, np.nan, values) for i in np.flatnonzero(data.observed)]
    expected_pointwise = [
        joint_log_density - vector_reference.compute_observed_log_density(remaining_values, *moments)
        for remaining_values in held_out_values
    ]
    np.testing.assert_allclose(model.leave_out(draw)[0][0], expected_pointwise, atol=1e-9)
    ancestors = model.reconstruct_ancestors(lambda size: draw, 0.9)
    for table, indices in (
        (ancestors, 2 * n + ancestors.index),
        (model.predict_missing(lambda size: draw, 0.9), [0, 1]),
    ):
        mean, cov = vector_reference.compute_conditional_moments(values, *moments, indices)
        np.testing.assert_allclose(table[["mean", "sd"]].T, [mean, np.sqrt(np.abs(np.diag(cov)))], atol=1e-7)


@pytest.mark.parametrize("seed", range(9))
def test_gradient_matches_finite_differences(seed):
    data, hypothesis, params, _ = make_case(seed)
    params |= {"noise": 0.05, "predictor_noise": 0.1}
    model = hypothesis.bind_params(data, params)
    p = model.parameters.to_vectors(read_params(model, params))[0]
    gradient, indices = np.empty(p.size), np.flatnonzero(p)
    compute_log_likelihood(model.likelihood.likelihood_data, p, gradient)
    perturbed_logliks = [
        [compute_log_likelihood(model.likelihood.likelihood_data, p + s * step, np.empty(0)) for s in (1, -1)]
        for step in 1e-6 * np.eye(p.size)[indices]
    ]
    np.testing.assert_allclose(
        gradient[indices], np.subtract(*np.transpose(perturbed_logliks)) / 2e-6, rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize(("seed", "eta"), [(7, 1e-9), (6, 1.0), (8, 1e5), (4, 1.0)])
def test_near_zero_branches_match_high_precision_reference(seed, eta):
    data, hypothesis, params, reference_args = make_case(seed, shortest=1e-12, se=False, tips=6)
    params["alpha"] = {regime: eta * alpha for regime, alpha in params["alpha"].items()}
    values, _, moments, expected = compute_conditional_reference(data, reference_args, params, exact=True)
    assert hypothesis.loglik(data, **params) == pytest.approx(expected, rel=1e-9)
    model, joint_log_density = (
        hypothesis.classical(data),
        vector_reference.compute_observed_log_density(values, *moments),
    )
    held_out_values = [np.where(np.arange(values.size) == i, np.nan, values) for i in np.flatnonzero(data.observed)]
    expected_pointwise = [
        float(joint_log_density - vector_reference.compute_observed_log_density(remaining_values, *moments))
        for remaining_values in held_out_values
    ]
    np.testing.assert_allclose(model.leave_out(read_params(model, params))[0][0], expected_pointwise, rtol=1e-8)


def test_error_free_sampled_ancestor_matches_dense_reference():
    tree = ou.Tree.from_newick("((a:0,(b:1,c:0.5):0):1,(d:0,e:0.4):2);")
    table = pd.DataFrame({"y": [1, 2, 0.5, -1, 0], "x": [0.3, 1, 0.2, np.nan, 2]}, tree.tips)
    data, params = ou.load(tree, table, "y"), {"alpha": 1, "sigma2": 0.5, "theta": 0, "beta": {"x": 0.7}}
    params |= {"predictor_x0": [0], "predictor_sigma2": [[2]]}
    for hypothesis, columns in ((ou.OU(tracks=["x"]), {}), (ou.OU(predictors=["x"]), {"x": (1, "x")})):
        expected = compute_conditional_reference(data, (tree, "stationary", columns, hypothesis.tracks, ["x"]), params)[
            -1
        ]
        assert hypothesis.loglik(data, **params) == pytest.approx(expected, abs=1e-10)


def test_correlated_predictors_loglik_and_gradient_match_reference():
    data, painting, rng = make_scenario(3)
    hypothesis = ou.OU(painting, tracks=["z"], predictors=["x"], vary="beta")
    params = {"alpha": 1.3, "sigma2": 0.4, "theta": draw_regime_values(rng, -1, 1), "predictor_x0": [1, 2]}
    params |= {
        "beta": {r: {"x": rng.normal(), "z": rng.normal()} for r in "ABC"},
        "predictor_sigma2": [[1, 0.6], [0.6, 0.9]],
    }
    expected = compute_conditional_reference(
        data, (painting, "stationary", {"x": (1, "x")}, ["z"], ["z", "x"]), params
    )[-1]
    assert hypothesis.loglik(data, **params) == pytest.approx(expected, abs=1e-9)
    model = hypothesis.classical(data)
    p = model.parameters.to_vectors(read_params(model, params))[0]
    gradient, step = np.empty(p.size), 1e-6 * rng.normal(size=p.size) * (p != 0)
    covariance_indices = model.parameters.get_indices("predictor_covariance")
    step[covariance_indices[1]] = step[covariance_indices[2]]
    compute_log_likelihood(model.likelihood.likelihood_data, p, gradient)
    perturbed_logliks = [
        compute_log_likelihood(model.likelihood.likelihood_data, p + sign * step, np.empty(0)) for sign in (1, -1)
    ]
    assert gradient @ step == pytest.approx((perturbed_logliks[0] - perturbed_logliks[1]) / 2, rel=1e-6)
    np.testing.assert_allclose(
        model.parameters.format_params(read_params(model, params))["predictor_sigma2"], params["predictor_sigma2"]
    )


def test_fit_ml_with_two_latent_predictors_finds_a_stationary_point():
    data, hypothesis = make_scenario(3, tips=30)[0], ou.OU(tracks=["z"], predictors=["x"])
    fit = ou.fit_ml(data, hypothesis)
    assert hypothesis.loglik(data, **fit.params) == pytest.approx(fit.loglik, abs=1e-8)
    gradient, parameters = np.empty(fit.maximum.p.size), fit.model.parameters
    compute_log_likelihood(fit.model.likelihood.likelihood_data, fit.maximum.p, gradient)
    np.testing.assert_allclose(gradient[parameters.get_indices("predictor_covariance")[1:3]].sum(), 0, atol=1e-2)


@pytest.mark.parametrize("seed", [0, 4])
def test_contrasts_are_standard_normal_under_model(seed):
    data, hypothesis, params, _ = make_case(seed)
    model = hypothesis.classical(data)
    draws = select_draws(read_params(model, params), np.zeros(6000, int))
    statistics = model.compute_statistics(draws, model.simulate(draws, np.random.default_rng(1)))[0]
    np.testing.assert_allclose([statistics["m.sig"].mean(), statistics["level"].std()], 1, atol=0.03)


@pytest.fixture(scope="module")
def traits():
    data, painting, _ = make_scenario(5)
    return data.tree, painting, data.table[["y", "x"]], data.table[["se", "x_se"]]


@pytest.mark.parametrize("root", ROOTS)
def test_multivariate_logp_and_gradient_match_reference_for_any_alpha(traits, root):
    tree, painting, table, se = traits
    inputs = {"alpha": pt.dtensor3(), "sigma2": pt.dmatrix(), "theta": pt.dmatrix(), "se": pt.dmatrix()}
    inputs |= {"x0": pt.dvector()} if root == "free" else {}
    with pm.Model() as model:
        ou.MultivariateOrnsteinUhlenbeck("y", tree, painting=painting, root=root, observed=table, **inputs)
    variables = list(inputs.values())
    function = pm.compile(variables, [model.logp(), *pt.grad(model.logp(), variables)], mode="FAST_COMPILE")
    rng = np.random.default_rng(0)

    def compute_dense_logp(alpha, sigma2, theta, se, x0=None):
        alpha, theta = (dict(zip(painting.regimes, value, strict=True)) for value in (alpha, theta))
        mean, cov = vector_reference.compute_trait_moments(
            painting, root, alpha=alpha, sigma2=(sigma2 + sigma2.T) / 2, theta=theta, x0=x0
        )
        return vector_reference.compute_observed_log_density(
            table.to_numpy().ravel(), mean, cov + np.diag(se.ravel() ** 2)
        )

    for name, alpha_matrix in ALPHA_MATRICES.items():
        point = [
            np.multiply.outer([1, 0.5, 2], alpha_matrix),
            np.array([[1, 0.4], [0.4, 0.5]]),
            rng.normal(size=(3, 2)),
        ]
        point += [se.to_numpy(), np.array([0.2, 2.0])][: len(inputs) - 3]
        value, *gradients = function(*point)
        assert value == pytest.approx(compute_dense_logp(*point), abs=1e-7), name
        for i, gradient in enumerate(gradients):
            step = 1e-4 * rng.normal(size=gradient.shape) * np.abs(point[i])
            perturbed_logliks = [
                compute_dense_logp(*point[:i], point[i] + sign * step, *point[i + 1 :]) for sign in (1, -1)
            ]
            assert np.sum(gradient * step) == pytest.approx(
                (perturbed_logliks[0] - perturbed_logliks[1]) / 2, rel=1e-4, abs=2e-8
            ), (name, i)
    if root == "stationary":
        assert function(-point[0], *point[1:])[0] == -np.inf


def test_multivariate_draws_match_dense_moments(traits):
    tree, painting, _, se = traits
    params = {
        "alpha": ALPHA_MATRICES["complex"],
        "sigma2": [[1, 0.4], [0.4, 0.5]],
        "theta": {"A": [1, 2], "B": [0, -1], "C": [3, 0]},
    }
    variable = ou.MultivariateOrnsteinUhlenbeck.dist(tree, painting=painting, se=se, size=20_000, **params)
    draws = pm.draw(variable, random_seed=1, mode="FAST_COMPILE").reshape(20_000, -1)
    mean, cov = vector_reference.compute_trait_moments(painting, "stationary", **params)
    whitened = np.linalg.solve(np.linalg.cholesky(cov + np.diag(se.to_numpy().ravel() ** 2)), (draws - mean).T)
    np.testing.assert_allclose(whitened.mean(1), 0, atol=0.03)
    np.testing.assert_allclose(np.cov(whitened), np.eye(len(mean)), atol=0.04)
