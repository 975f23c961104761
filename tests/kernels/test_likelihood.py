"""The linear-time likelihood against dense matrices, and against 60-digit arithmetic at extreme parameter values."""

import dense_reference
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import ou_pymc as ou
from ou_pymc.kernels.methods import compute_log_likelihood
from ou_pymc.model.evaluation import read_params

ROOTS = ["stationary", "optimum", "free"]


def make_scenario(seed, shortest=None, se=True):
    rng = np.random.default_rng(seed)
    tree = dense_reference.make_edge_case_tree(rng, shortest=shortest)
    root = ROOTS[seed % 3]
    params = {name: dict(zip("ABC", rng.uniform(0.3, 2, 3), strict=True)) for name in ("alpha", "sigma2", "theta")}
    params |= {"x0": 0.4} if root == "free" else {}
    return (
        dense_reference.make_random_data(tree, rng, se=se),
        dense_reference.make_random_painting(tree, rng),
        root,
        params,
    )


def compute_gradient(model, p):
    out = np.empty(p.size)
    compute_log_likelihood(model.likelihood.likelihood_data, p, out)
    return out


def pack_params(model, params):
    return model.parameters.to_vectors(read_params(model, params))[0]


def compute_pointwise(model, params):
    return model.leave_out(read_params(model, params))[0][0]


@pytest.mark.parametrize("seed", range(30))
def test_loglik_and_leave_one_out_match_dense_reference(seed):
    data, painting, root, params = make_scenario(seed, se=seed % 2)
    params |= {"noise": 0.1, "beta": {"x": -0.7}} if seed % 5 == 0 else {}
    hypothesis = ou.OU(
        painting,
        root=root,
        vary=("alpha", "sigma2"),
        noise="noise" in params,
        predictors=list(params.get("beta", ())),
    )
    assert hypothesis.loglik(data, **params) == pytest.approx(
        dense_reference.compute_log_likelihood(data, painting, root, **params), abs=1e-9
    )
    model = hypothesis.classical(data)
    expected = dense_reference.compute_leave_one_out(
        data.values[data.observed], [dense_reference.compute_tip_moments(data, painting, root, **params)]
    )
    np.testing.assert_allclose(compute_pointwise(model, params), expected, atol=1e-8)


@pytest.mark.parametrize("shortest", [None, 1e-12])
@pytest.mark.parametrize("eta", [1e-10, 1e-5, 0.01, 30, 1e3, 1e6])
@pytest.mark.parametrize("seed", range(3))
def test_extreme_alpha_and_branch_lengths_match_high_precision_reference(seed, eta, shortest):
    data, painting, root, params = make_scenario(seed, shortest, se=False)
    params |= {"alpha": eta / data.tree.height, "sigma2": 1 + eta}
    hypothesis = ou.OU(painting, root=root)
    data = data.with_values(hypothesis.simulate(data, seed=seed, **params))
    model = hypothesis.classical(data)
    p = pack_params(model, params)

    def compute_exact_loglik(**changes):
        return dense_reference.compute_log_likelihood(data, painting, root, exact=True, **params | changes)

    assert hypothesis.loglik(data, **params) == pytest.approx(float(compute_exact_loglik()), abs=1e-6, rel=1e-7)
    for name in ("alpha", "sigma2"):
        step = mpmath.mpf(params[name]) * mpmath.mpf("1e-15")
        expected_derivative = (
            compute_exact_loglik(**{name: params[name] + step}) - compute_exact_loglik(**{name: params[name] - step})
        ) / (2 * step)
        actual_derivative = compute_gradient(model, p)[list(model.parameters.layout[name].indices[0])].sum()
        assert actual_derivative == pytest.approx(float(expected_derivative), rel=1e-4, abs=1e-7 / max(params[name], 1))
    expected = dense_reference.compute_leave_one_out(
        data.values[data.observed], [dense_reference.compute_tip_moments(data, painting, root, exact=True, **params)]
    )
    np.testing.assert_allclose(compute_pointwise(model, params), expected, atol=1e-4)


def make_hypotheses(seed):
    data, painting, root, params = make_scenario(seed)
    rng = np.random.default_rng(seed)
    paintings = [dense_reference.make_random_painting(data.tree, rng) for _ in range(4)]
    options = {"vary": ("alpha", "sigma2"), "root": root, "noise": True, "predictors": ["x"]}
    return data, [
        (ou.OU(painting, **options), params | {"noise": 0.2, "beta": 0.3}),
        (ou.OU(paintings, **options), params | {"noise": 0.2, "beta": 0.3}),
        (
            ou.OU(dense_reference.make_random_painting(data.tree, rng, "ABCDEF")),
            {"alpha": 0.7, "sigma2": 1.2, "theta": np.arange(6)},
        ),
        (ou.OU(), {"alpha": 0.7, "sigma2": 1.2, "theta": 0.3}),
        (ou.BM(painting), {"sigma2": params["sigma2"], "x0": 1}),
        (ou.NP(painting), {"sigma2": 0.7, "theta": params["theta"]}),
        (ou.EB(), {"sigma2": 0.7, "x0": 1, "rate": -0.8}),
        (ou.Lambda(), {"sigma2": 0.7, "x0": 1, "lam": 0.6}),
    ]


@pytest.mark.parametrize("seed", range(6))
def test_gradient_matches_finite_differences(seed):
    data, hypotheses = make_hypotheses(seed)
    for hypothesis, params in hypotheses:
        model = hypothesis.classical(data)
        p = pack_params(model, params)
        for parameter in model.parameters.layout.values():
            for slots in parameter.indices:
                step = 1e-6 * np.isin(np.arange(p.size), slots)
                perturbed_logliks = [
                    compute_log_likelihood(model.likelihood.likelihood_data, p + sign * step, np.empty(0))
                    for sign in (1, -1)
                ]
                assert compute_gradient(model, p)[list(slots)].sum() == pytest.approx(
                    (perturbed_logliks[0] - perturbed_logliks[1]) / 2e-6, abs=1e-5
                )


@pytest.mark.parametrize("seed", range(4))
def test_lambda_eb_and_np_loglik_match_dense_reference(seed):
    data, painting, _, params = make_scenario(seed)
    y, error_cov = data.values[data.observed], np.diag(data.se[data.observed] ** 2)
    brownian_cov = dense_reference.compute_tip_moments(data, None, "free", sigma2=1, x0=0)[1] - error_cov
    cases = {
        ou.Lambda(): ({"lam": 0.6}, 0.6 * brownian_cov + 0.4 * np.diag(np.diag(brownian_cov))),
        ou.EB(): ({"rate": -0.8}, np.expm1(-0.8 * brownian_cov) / -0.8),
    }
    for hypothesis, (shape_params, cov) in cases.items():
        expected_loglik = dense_reference.compute_log_density(y, np.full(y.size, 0.2), 0.7 * cov + error_cov)
        assert hypothesis.loglik(data, sigma2=0.7, x0=0.2, **shape_params) == pytest.approx(expected_loglik)
    means = painting.tip_regimes[list(data.species)].map(params["theta"])
    expected_loglik = norm.logpdf(y, means, np.sqrt(0.7 + np.diag(error_cov))).sum()
    assert ou.NP(painting).loglik(data, sigma2=0.7, theta=params["theta"]) == pytest.approx(expected_loglik)


@pytest.mark.parametrize("seed", range(3))
def test_likelihood_averages_over_trees_and_paintings(seed):
    data, _, root, params = make_scenario(seed)
    rng = np.random.default_rng(seed)
    data = ou.load([dense_reference.make_edge_case_tree(rng) for _ in range(3)], data.table, "y", se="se")
    paintings = [dense_reference.make_random_painting(tree, rng) for tree in data.trees for _ in range(2)]
    hypothesis = ou.OU(paintings, root=root, vary=("alpha", "sigma2"))
    densities = [dense_reference.compute_log_likelihood(data, painting, root, **params) for painting in paintings]
    assert hypothesis.loglik(data, **params) == pytest.approx(np.log(np.mean(np.exp(densities))))
    model = hypothesis.classical(data)
    components = [dense_reference.compute_tip_moments(data, painting, root, **params) for painting in paintings]
    expected = dense_reference.compute_leave_one_out(data.values[data.observed], components)
    np.testing.assert_allclose(compute_pointwise(model, params), expected, atol=1e-8)


def test_replicate_loglik_equals_joint_density_of_rows():
    rng = np.random.default_rng(0)
    tree = dense_reference.make_edge_case_tree(rng)
    species = np.repeat(np.arange(tree.num_tips), rng.integers(1, 4, tree.num_tips))
    rows = pd.DataFrame({"species": np.array(tree.tips)[species], "y": rng.normal(size=species.size)})
    data, params = ou.load(tree, rows, "y", replicates=True), {"alpha": 0.8, "sigma2": 1.1, "theta": 0.3}
    mean, cov = dense_reference.compute_tip_moments(data, **params)
    expected = dense_reference.compute_log_density(
        rows.y.to_numpy(), mean[species], cov[np.ix_(species, species)] + 0.4 * np.eye(species.size)
    )
    assert ou.OU().loglik(data, within=0.4, **params) == pytest.approx(expected)
    model = ou.OU().classical(data)
    expected_derivative = (
        np.diff([ou.OU().loglik(data, within=0.4 + step, **params) for step in (-1e-6, 1e-6)])[0] / 2e-6
    )
    assert compute_gradient(model, pack_params(model, params | {"within": 0.4}))[
        model.parameters.layout["within"].indices[0]
    ] == pytest.approx(expected_derivative)


@pytest.mark.parametrize(("seed", "eta"), [(0, 1), (1, 1e-10), (2, 1e6), (3, 1e-10), (5, 0.5)])
def test_simulations_match_dense_moments(seed, eta):
    data, painting, root, params = make_scenario(seed)
    params |= {"alpha": eta / data.tree.height, "noise": 0.1, "beta": {"x": 2}}
    hypothesis = ou.OU(painting, root=root, vary=["sigma2"], noise=True, predictors=["x"])
    traits = hypothesis.simulate(data, 40_000, seed=1, **params)
    mean, cov = (
        array.astype(float) for array in dense_reference.compute_tip_moments(data, painting, root, exact=True, **params)
    )
    whitened = np.linalg.solve(np.linalg.cholesky(cov), (traits[list(data.species)].to_numpy() - mean).T)
    np.testing.assert_allclose(whitened.mean(1), 0, atol=0.025)
    np.testing.assert_allclose(np.cov(whitened), np.eye(data.n), atol=0.035)


def test_zero_length_tip_is_exact_and_coincident_tips_raise():
    tree = ou.Tree.from_newick("((a:0,b:1):1,(c:0,d:0):2);")
    data, params = ou.Dataset.from_arrays(tree, [0.3, 1, -1, np.nan]), {"alpha": 1, "sigma2": 2, "theta": 0}
    assert ou.OU().loglik(data, **params) == pytest.approx(dense_reference.compute_log_likelihood(data, **params))
    with pytest.raises(ou.InputError, match=r"c and d are at distance zero.*noise=True"):
        ou.OU().loglik(data.with_values([0.3, 1, -1, 2]), **params)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"alpha": 1, "sigma2": 1}, "needs a value for theta"),
        ({"alpha": 1, "sigma2": 1, "theta": 0, "x0": 1}, "has no parameter x0"),
        ({"alpha": -1, "sigma2": 1, "theta": 0}, "alpha must be"),
        ({"alpha": 1, "sigma2": 1, "theta": {"A": 0, "B": 1}}, "value for C"),
        ({"alpha": {"A": 1, "B": 2, "C": 3}, "sigma2": 1, "theta": 0}, "vary"),
    ],
)
def test_invalid_parameters_raise_input_error(params, message):
    data, painting, _, _ = make_scenario(0)
    with pytest.raises(ou.InputError, match=message):
        ou.OU(painting).loglik(data, **params)
