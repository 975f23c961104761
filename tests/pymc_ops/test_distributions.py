"""The Ops and distributions inside PyMC models."""

import subprocess
import sys

import dense_reference
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import ou_pymc as ou

pytestmark = pytest.mark.filterwarnings("error:Numba will use object mode")
RNG = np.random.default_rng(3)
TREE = dense_reference.make_edge_case_tree(RNG)
DATA, PAINTING = dense_reference.make_random_data(TREE, RNG), dense_reference.make_random_painting(TREE, RNG)
COMPLETE_DATA = dense_reference.make_random_data(TREE, RNG, missing=0, se=False)
THETA = {"C": -1.0, "A": 0.5, "B": 2.0}


def build_interpreted_function(inputs, outputs):
    return pytensor.function(inputs, outputs, mode="FAST_COMPILE")


@pytest.mark.parametrize("root", ["stationary", "optimum"])
def test_covariance_and_both_gradients_match_dense_reference(root):
    alpha, sigma2, y = pt.dscalar(), pt.dscalar(), pt.dvector()
    cov = ou.OUCovariance(TREE, root)(alpha, sigma2)
    dense = pm.logp(pm.MvNormal.dist(pt.full(TREE.num_tips, 0.5), cov), y)
    linear = pm.logp(ou.OrnsteinUhlenbeck.dist(TREE, alpha=alpha, sigma2=sigma2, theta=0.5, root=root), y)
    inputs = [alpha, sigma2, y]
    matrix, *dense_results = build_interpreted_function(inputs, [cov, dense, *pt.grad(dense, inputs)])(
        0.7, 1.3, COMPLETE_DATA.values
    )
    function = (pytensor.function if root == "stationary" else build_interpreted_function)(
        inputs, [linear, *pt.grad(linear, inputs)]
    )
    np.testing.assert_allclose(
        matrix, dense_reference.compute_tip_moments(COMPLETE_DATA, None, root, alpha=0.7, sigma2=1.3)[1]
    )
    for actual, expected in zip(function(0.7, 1.3, COMPLETE_DATA.values), dense_results, strict=True):
        np.testing.assert_allclose(actual, expected)


def test_batched_parameters_match_dense_reference():
    alphas, thetas = np.array([0.2, 1.0, 5.0, 9.0]), RNG.normal(size=(4, 3))
    alpha = pt.dvector()
    dist = ou.OrnsteinUhlenbeck.dist(TREE, alpha=alpha, sigma2=1.3, theta=thetas, painting=PAINTING)
    logp = pm.logp(dist, COMPLETE_DATA.values)
    values, gradients, matrices = pytensor.function(
        [alpha], [logp, pt.grad(logp.sum(), alpha), ou.OUCovariance(TREE)(alpha, 1.3)]
    )(alphas)
    for a, theta, value, gradient, matrix in zip(alphas, thetas, values, gradients, matrices, strict=True):
        params = {"sigma2": 1.3, "theta": dict(zip("ABC", theta, strict=True))}
        low, middle, high = (
            dense_reference.compute_log_likelihood(COMPLETE_DATA, PAINTING, alpha=a + step, **params)
            for step in (-1e-6, 0, 1e-6)
        )
        assert (value, gradient) == pytest.approx((middle, (high - low) / 2e-6), rel=1e-5)
        np.testing.assert_allclose(matrix, dense_reference.compute_tip_moments(COMPLETE_DATA, alpha=a, sigma2=1.3)[1])


def test_labelled_values_are_matched_by_name_and_missing_ones_integrated_out():
    table = DATA.table.sample(frac=1, random_state=0)
    params = {"alpha": 0.8, "sigma2": {"B": 1.0, "A": 2.0, "C": 0.5}, "theta": THETA, "x0": 0.3}
    with pm.Model() as model:
        ou.OrnsteinUhlenbeck("y", TREE, painting=PAINTING, root="free", se=table.se, observed=table.y, **params)
    assert model.compile_logp(mode="FAST_COMPILE")({}) == pytest.approx(
        dense_reference.compute_log_likelihood(DATA, PAINTING, "free", **params)
    )
    with pm.Model(), pytest.raises(ou.InputError, match="stranger"):
        ou.OrnsteinUhlenbeck("y", TREE, alpha=1, sigma2=1, theta=0, observed=pd.Series({"stranger": 1.0}))


@pytest.mark.slow
def test_draws_have_the_moments_of_the_density():
    params = {"alpha": 0.8, "sigma2": 1.5, "theta": THETA}
    dist = ou.OrnsteinUhlenbeck.dist(TREE, painting=PAINTING, se=0.5, offset=2, size=20_000, **params)
    draws, (mean, cov) = (
        pm.draw(dist, random_seed=1),
        dense_reference.compute_tip_moments(COMPLETE_DATA, PAINTING, noise=0.25, **params),
    )
    np.testing.assert_allclose(draws.mean(0), mean + 2, atol=0.04)
    np.testing.assert_allclose(np.cov(draws.T), cov, atol=0.05)


@pytest.mark.slow
def test_latent_trait_matches_exact_posterior():
    """With a normal observation model, the latent posterior has a closed form."""
    with pm.Model(coords={"species": TREE.tips}):
        latent = ou.OrnsteinUhlenbeck("latent", TREE, alpha=0.8, sigma2=1.5, theta=1.0, dims="species")
        pm.Normal("y", latent, 0.5, observed=COMPLETE_DATA.values, dims="species")
        idata = pm.sample(chains=2, random_seed=1, progressbar=False)
    mean, cov = dense_reference.compute_tip_moments(COMPLETE_DATA, alpha=0.8, sigma2=1.5, theta=1.0)
    expected = mean + cov @ np.linalg.solve(cov + 0.25 * np.eye(len(mean)), COMPLETE_DATA.values - mean)
    np.testing.assert_allclose(idata.posterior.latent.mean(["chain", "draw"]), expected, atol=0.06)


@pytest.mark.slow
def test_hypothesis_samples_as_pymc_model():
    data, hypothesis = ou.example("anoles"), ou.OU("ecomorph")
    with hypothesis.model(data):
        idata = pm.sample(chains=2, target_accept=0.95, random_seed=1, progressbar=False)
        prior = pm.sample_prior_predictive(20, random_seed=1)
        replicated = pm.sample_posterior_predictive(idata, random_seed=1, progressbar=False)
    assert prior.prior_predictive.y.shape == (1, 20, 82)
    assert np.corrcoef(replicated.posterior_predictive.y.mean(["chain", "draw"]), data.values)[0, 1] > 0.85
    wrapped, direct = hypothesis.wrap(data, idata), ou.fit(data, hypothesis, seed=1)
    np.testing.assert_allclose(wrapped.idata.posterior.theta, idata.posterior.theta)
    assert wrapped.evidence.log == pytest.approx(direct.evidence.log, abs=0.25)
    with pytest.raises(ou.InputError, match="other data"):
        hypothesis.wrap(data.with_trait("SVL"), idata)


@pytest.mark.parametrize("root", ["stationary", "optimum", "free"])
@pytest.mark.parametrize("with_root", [False, True])
def test_per_branch_parameters_match_dense_reference(root, with_root):
    """The dense reference has one regime per node. The root defaults to the mean of its child branches."""
    value_count, extra = TREE.num_nodes - 1 + with_root, {"x0": 0.3} if root == "free" else {}
    inputs, values = [pt.vector(shape=(value_count,)) for _ in range(3)], RNG.uniform(0.3, 2, (3, value_count))
    dist = ou.OrnsteinUhlenbeck.dist(TREE, alpha=inputs[0], sigma2=inputs[1], theta=inputs[2], root=root, **extra)
    logp = pm.logp(dist, COMPLETE_DATA.values)
    density, *gradients = build_interpreted_function(inputs, [logp, *pt.grad(logp, inputs)])(*values)
    painting = ou.Painting.from_nodes(TREE, range(TREE.num_nodes))

    def compute_dense_loglik(values):
        node_values = values if with_root else np.c_[values[:, TREE.parent[1:] == 0].mean(1), values]
        by_node = [dict(zip(map(str, range(TREE.num_nodes)), row, strict=True)) for row in node_values]
        return dense_reference.compute_log_likelihood(
            COMPLETE_DATA, painting, root, alpha=by_node[0], sigma2=by_node[1], theta=by_node[2], **extra
        )

    steps = 1e-6 * np.eye(values.size).reshape(-1, *values.shape)
    assert density == pytest.approx(compute_dense_loglik(values))
    np.testing.assert_allclose(
        np.ravel(gradients),
        [(compute_dense_loglik(values + step) - compute_dense_loglik(values - step)) / 2e-6 for step in steps],
        atol=1e-6,
    )


def test_per_branch_rates_combine_with_per_regime_optima():
    rates = RNG.uniform(0.3, 2, TREE.num_nodes)
    with pm.Model(coords={"node": range(TREE.num_nodes)}) as model:
        sigma2 = pm.Data("sigma2", rates, dims="node")
        ou.OrnsteinUhlenbeck("y", TREE, alpha=0.8, sigma2=sigma2, theta=THETA, painting=PAINTING, observed=DATA.values)
    names = [f"{PAINTING.regimes[r]}{n}" for r, n in zip(PAINTING.segment_regime, PAINTING.segment_node, strict=True)]
    combined_painting = ou.Painting.from_segments(TREE, PAINTING.segment_node, names, PAINTING.segment_length)
    params = {"sigma2": {n: rates[int(n[1:])] for n in names}, "theta": {n: THETA[n[0]] for n in names}}
    expected = dense_reference.compute_log_likelihood(
        ou.Dataset.from_arrays(TREE, DATA.values), combined_painting, alpha=0.8, **params
    )
    assert model.compile_logp(mode="FAST_COMPILE")({}) == pytest.approx(expected)


@pytest.mark.slow
def test_a_second_process_compiles_nothing():
    script = """
import numba.core.event, ou_pymc as ou
with numba.core.event.install_recorder("numba:run_pass") as compiled:
    for name in ("flower", "anoles"):
        ou.fit(ou.example(name), {"BM": ou.BM(), "OU": ou.OU()}, seed=1, progress=False)
print(len(compiled.buffer))
"""
    runs = [
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True) for _ in range(2)
    ]
    assert runs[1].stdout.strip() == "0"
