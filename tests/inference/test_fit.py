"""Bayesian fits: agreement with quadrature, invariance to units and order, and user-defined priors."""

from dataclasses import replace
from types import SimpleNamespace

import arviz as az
import dense_reference
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy.special import logsumexp
from scipy.stats import norm

import ou_pymc as ou
from ou_pymc.compilation import linking
from ou_pymc.core.draws import select_draws
from ou_pymc.core.settings import Settings
from ou_pymc.samplers.nuts import sample_nuts

FIXED_HISTORY_OU = ou.OU("diet", noise=False, sampled=False)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(5)
    tree = dense_reference.make_edge_case_tree(rng, tips=24)
    data = dense_reference.make_random_data(tree, rng)
    painting = dense_reference.make_random_painting(tree, rng, "AB")
    values = ou.OU(painting).simulate(data, seed=1, alpha=1.5, sigma2=1, theta={"A": 0, "B": 3})
    table = data.table.assign(y=values, diet=painting.tip_regimes)
    return ou.load(tree, table, "y", se="se")


@pytest.fixture(scope="module")
def fit(data):
    return ou.fit(data, FIXED_HISTORY_OU, seed=1)


def test_posterior_and_evidence_equal_quadrature(data, fit):
    """The optima are normal given half-life and sd, so a grid in two dimensions is exact."""
    painting, y, height = data.paint("diet"), data.values[data.observed], data.tree.height
    errors, root = np.diag(data.se[data.observed] ** 2), painting.regimes.index(painting.root)
    grid_rows = []
    for log_half_life in np.linspace(-9, 7, 65):
        alpha = np.log(2) / height / np.exp(log_half_life)
        regime_a_weights, cov = dense_reference.compute_tip_moments(
            data, painting, alpha=alpha, sigma2=1, theta={"A": 1, "B": 0}
        )
        optima = np.eye(2) / -np.expm1(-alpha * height)  # Maps the values reached at the tips to the optima.
        optima[:, root] += 1 - optima.sum(1)
        design, prior = np.column_stack([regime_a_weights, 1 - regime_a_weights]) @ optima, 4 * y.var(ddof=1)
        for log_sd in np.linspace(-4, 3, 57):
            sigma2 = y.var(ddof=1) * np.exp(2 * log_sd) * 2 * alpha / -np.expm1(-2 * alpha * height)
            total_covariance = sigma2 * (cov - errors) + errors + prior * design @ design.T
            weight = dense_reference.compute_log_density(y, np.full(y.size, y.mean()), total_covariance)
            weight += norm.logpdf(log_half_life, np.log(0.5), 2) + norm.logpdf(log_sd, 0, 1.5)
            tip_scale_optima = prior * design.T @ np.linalg.solve(total_covariance, y - y.mean())
            grid_rows.append((weight, np.log(alpha), np.log(sigma2), tip_scale_optima[1] - tip_scale_optima[0]))
    weights, *values = np.transpose(grid_rows)
    assert fit.evidence.log == pytest.approx(logsumexp(weights) + np.log(0.25 * 0.125), abs=0.05)
    rows = fit.rows
    difference = (rows["theta[B]"] - rows["theta[A]"]) * -np.expm1(-rows["eta"])
    for draws, expected in zip((np.log(rows["alpha"]), np.log(rows["sigma2"]), difference), values, strict=True):
        assert draws.mean() == pytest.approx(np.exp(weights - logsumexp(weights)) @ expected, abs=0.12 * draws.std())


def test_results_are_invariant_to_units_and_order(data, fit):
    rng = np.random.default_rng(0)
    tree = dense_reference.shuffle_children(data.tree, rng)
    tree = ou.Tree(tree.parent, tree.length * 1e6, tree.tips)
    table = data.table.sample(frac=1, random_state=1).eval("y = 1e-4 * y + 7").eval("se = 1e-4 * se")
    transformed_data = ou.load(tree, table, "y", se="se")
    other_fit = ou.fit(transformed_data, FIXED_HISTORY_OU, seed=2)
    for row, scale, offset in (("eta", 1, 0), ("phi", 1, 0), ("expected_tip[B]", 1e-4, 7)):
        assert np.median(other_fit.rows[row] - offset) / scale == pytest.approx(
            np.median(fit.rows[row]), abs=0.15 * fit.rows[row].std()
        )
    assert other_fit.evidence.log + data.n * np.log(1e-4) == pytest.approx(fit.evidence.log, abs=0.1)
    original_fit, transformed_fit = (ou.fit_ml(item, ou.OU("diet")) for item in (data, transformed_data))
    assert transformed_fit.loglik + data.n * np.log(1e-4) == pytest.approx(original_fit.loglik, abs=1e-5)
    statistics = [
        ou.contrast_statistics(item.data, item.hypothesis, **item.params) for item in (original_fit, transformed_fit)
    ]
    dimensionless = statistics[0].index.drop(["s.var", "s.asr", "s.hgt"])
    pd.testing.assert_series_equal(statistics[0][dimensionless], statistics[1][dimensionless], atol=1e-3)


def test_summary_contrast_and_arviz(data, fit):
    summary, posterior = fit.summary(), fit.idata.posterior
    assert {"half_life", "half_life_share", "stationary_variance", "eta", "phi", "snr", "expected_tip[A]"} <= set(
        summary.index
    )
    np.testing.assert_allclose(posterior.half_life * posterior.alpha, np.log(2))
    difference = posterior.theta.sel(regime="B") - posterior.theta.sel(regime="A")
    np.testing.assert_allclose(
        posterior.phi, np.sqrt(2 * posterior.alpha) * abs(difference) / np.sqrt(posterior.sigma2)
    )
    contrast = fit.contrast("B", "A").loc["theta"]
    assert (contrast.lower, contrast.probability) == pytest.approx(
        (np.quantile(difference, 0.025), np.mean(difference.values > 0))
    )
    params = fit.model.parameters.layout.format_params(fit.draws)
    means = pd.Series(dense_reference.compute_tip_moments(data, data.paint("diet"), **params)[0], data.species)
    assert fit.rows["expected_tip[A]"][0] == pytest.approx(means[data.table.diet == "A"].mean())
    assert fit.idata.log_likelihood.y.dims == ("chain", "draw", "species")
    assert az.loo(fit.idata).elpd == pytest.approx(ou.compare({"OU2": fit}, refits=0).table.elpd_loo["OU2"], abs=0.05)
    assert "stationary distribution" in " ".join(repr(fit).split())


def test_idata_supports_common_arviz_functions(fit):
    idata = fit.idata
    np.testing.assert_allclose(az.loo_pit(idata).y, ou.adequacy(fit, draws=4000).loo_pit, atol=0.06)
    assert az.plot_ppc_dist(idata, backend="none").viz["plot"]
    assert az.plot_prior_posterior(idata, var_names=["alpha", "theta"], backend="none").viz["plot"]
    assert np.median(idata.prior.half_life_share) == pytest.approx(0.5, rel=0.25)
    table = ou.sensitivity(fit).table
    for group in ("prior", "likelihood"):
        direct_sensitivity = az.psense(idata, var_names="theta", group=group).theta.sel(regime="B")
        assert float(direct_sensitivity) == pytest.approx(table[group]["theta[B]"], rel=1e-6)


def test_draw_selection_keeps_pointwise_and_joint_likelihood(fit):
    selected_draws = fit.idata.sel(draw=slice(500, None))
    assert list(selected_draws.log_likelihood.data_vars) == ["y"]
    assert az.loo(selected_draws).elpd == pytest.approx(az.loo(fit.idata).elpd, abs=0.5)
    joint = selected_draws.sample_stats.joint_log_likelihood
    reference = xr.DataTree.from_dict(
        {"posterior": selected_draws.posterior.to_dataset(), "log_likelihood": joint.to_dataset()}
    )
    xr.testing.assert_allclose(
        *(az.psense(idata, var_names="theta", group="likelihood") for idata in (selected_draws, reference))
    )


def test_prior_on_stationary_variance(data):
    hypothesis = ou.OU("diet", priors={"stationary_variance": pm.LogNormal.dist(1, 0.5)})
    log_draws = np.log(ou.fit(data, hypothesis, seed=1, prior_only=True).rows["stationary_variance"])
    assert (log_draws.mean(), log_draws.std()) == pytest.approx((1, 0.5), abs=0.04)
    assert ou.fit_ml(data, hypothesis.with_priors(stationary_variance=0.4)).rows[
        "stationary_variance"
    ] == pytest.approx(0.4)


def test_same_seed_gives_same_draws(data, fit):
    np.testing.assert_array_equal(ou.fit(data, FIXED_HISTORY_OU, seed=1).draws["theta"], fit.draws["theta"])


def test_nonconvergence_is_reported_in_every_output(data, fit):
    short_fit = ou.fit(data, ou.OU("diet"), seed=1, draws=20, tune=20)
    comparison = ou.compare({"short": short_fit, "long": fit})
    assert comparison.supported is None
    for output in (
        short_fit,
        short_fit.summary().note.iloc[0],
        short_fit.contrast("A", "B").note.iloc[0],
        comparison,
        ou.adequacy(short_fit),
    ):
        assert "NOT converge" in " ".join(str(output).split())


def test_trait_without_phylogenetic_signal_has_adequate_ess():
    """Tip noise and a large alpha fit equally well, so only the sum of their variances is identified."""
    data = ou.Dataset.from_arrays(ou.random_tree(100, seed=1), np.random.default_rng(1).normal(size=100))
    assert ou.fit(data, ou.OU(), seed=1, draws=1000).sample.convergence.ess > 400


def test_prior_only_returns_the_priors(data):
    priors = {"half_life": pm.Gamma.dist(4, 2), "theta": {"A": pm.Normal.dist(10, 2)}, "sigma2": 0.5}
    prior_fit = ou.fit(data, ou.OU("diet", priors=priors), seed=1, prior_only=True)
    assert (prior_fit.rows["half_life"].mean(), prior_fit.rows["half_life"].std()) == pytest.approx((2, 1), abs=0.1)
    assert (prior_fit.rows["theta[A]"].mean(), prior_fit.rows["theta[A]"].std()) == pytest.approx((10, 2), abs=0.2)
    assert (prior_fit.rows["sigma2"] == 0.5).all()
    assert prior_fit.idata.prior_predictive.y.shape == (4, 1000, data.n)
    assert "Gamma(alpha=4, scale=0.5)" in repr(prior_fit.hypothesis.describe(data))
    with pytest.raises(ou.InputError, match="prior-only"):
        ou.compare({"prior": prior_fit})


@pytest.mark.slow
def test_evidence_with_user_prior_truncated_at_zero(data):
    hypothesis = ou.BM(noise=False, priors={"sigma2": pm.Normal.dist(0.5, 2), "x0": 1.0})
    grid = np.linspace(1e-3, 10, 2000)
    joint = [hypothesis.loglik(data, sigma2=s, x0=1) + norm.logpdf(s, 0.5, 2) - norm.logsf(0, 0.5, 2) for s in grid]
    assert ou.fit(data, hypothesis, seed=1).evidence.log == pytest.approx(
        logsumexp(joint) + np.log(grid[1] - grid[0]), abs=0.03
    )


def test_ancestors_and_predictions_equal_dense_conditioning(data):
    fit = ou.fit(data, ou.OU("diet"), seed=1, draws=250)
    tree, observed_nodes, y = data.tree, data.tree.tip_nodes[data.observed], data.values[data.observed]
    means, sds = [], []
    for row, painting in enumerate(fit.paintings(1000)):
        params = fit.model.parameters.layout.format_params(select_draws(fit.draws, [row]))
        noise = params.pop("noise")
        mean, cov = dense_reference.compute_node_moments(painting, **params)
        kalman_gain = cov[:, observed_nodes] @ np.linalg.inv(
            cov[np.ix_(observed_nodes, observed_nodes)] + np.diag(data.se[data.observed] ** 2 + noise)
        )
        means.append(mean + kalman_gain @ (y - mean[observed_nodes]))
        sds.append(
            np.sqrt(
                np.diag(cov - kalman_gain @ cov[observed_nodes])
                + noise * np.isin(np.arange(tree.num_nodes), tree.tip_nodes)
            )
        )
    ancestors, predictions = fit.ancestors(), fit.predict()
    assert tuple(predictions.index) == data.missing
    for table, nodes in ((ancestors, ancestors.index), (predictions, tree.tip_nodes[~data.observed])):
        mean, sd = np.array(means)[:, nodes], np.array(sds)[:, nodes]
        np.testing.assert_allclose(table["mean"], mean.mean(0), atol=1e-8)
        np.testing.assert_allclose(norm.cdf(table.upper.to_numpy(), mean, sd).mean(0), 0.975, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "hypothesis",
    [
        ou.BM("diet"),
        ou.OU("diet", vary=("alpha", "sigma2")),
        ou.OU(predictors=["x"], root="free"),
        ou.NP("diet"),
        ou.EB(),
        ou.Lambda(),
        ou.OU(ou.Stochastic("diet", size=8)),
        ou.Shifts(2, noise=True, predictors="x"),
        ou.VariableRates(),
    ],
    ids=lambda hypothesis: hypothesis.label,
)
def test_every_hypothesis_supports_every_check(data, hypothesis):
    fit = ou.fit(data, hypothesis, seed=1)
    assert fit.converged
    assert np.isfinite(ou.compare({"one": fit}, refits=1).table[["elpd_loo", "log_evidence"]].to_numpy()).all()
    assert len(ou.adequacy(fit).table) >= 10
    assert ou.sensitivity(fit).table.notna().all().all()
    assert "sigma2" in "".join(ou.identifiability(data, hypothesis).table.index)
    assert "<table" in fit._repr_html_()
    if fit.model.has_maximum:
        ml_fit = ou.fit_ml(data, replace(hypothesis, noise="noise" in fit.rows))
        lower_bound = fit.log_joint.max()
        if fit.model.histories.sampled:
            # `log_joint` is conditional on each draw's history, so evaluate the best draw on the histories of `fit_ml`.
            best_draw = select_draws(fit.draws, [fit.log_joint.argmax()])
            lower_bound = hypothesis.loglik(data, **fit.model.parameters.layout.format_params(best_draw))
        assert ml_fit.loglik >= lower_bound - 1e-6
        assert len(ou.adequacy(ml_fit).table) >= 10


def test_fit_on_tree_sample_with_replicates(data):
    rng = np.random.default_rng(1)
    trees = [
        dense_reference.shuffle_children(
            ou.Tree(data.tree.parent, data.tree.length * rng.uniform(0.9, 1.1, data.tree.num_nodes), data.tree.tips),
            rng,
        )
        for _ in range(3)
    ]
    rows = pd.concat([data.table.assign(y=data.table.y + rng.normal(0, 0.3, len(data.table))) for _ in range(6)])
    sample = ou.load(trees, rows[["y", "diet"]], "y", replicates=True)
    assert "from 60 paintings" in ou.OU("diet").bind(sample, guided=False).summary.describe_history()
    fit = ou.fit(sample, ou.OU("diet", sampled=False), seed=1)
    np.testing.assert_allclose(fit.history().sum(axis=1), 1)
    assert fit.converged
    assert np.median(fit.rows["within"]) == pytest.approx(0.09, rel=0.3)
    assert 1 < fit.effective_trees <= 3
    assert "Too few trees" in repr(fit)
    assert fit.ancestors().lower.notna().all()


@pytest.mark.parametrize(
    ("make_hypothesis", "message"),
    [
        (lambda: ou.OU(root="fixed"), "root convention"),
        (lambda: ou.OU(vary=["sigma2"]), "no regimes"),
        (lambda: ou.OU("dite"), "diet"),
        (lambda: ou.OU("diet", merge={"Z": "A"}), "no regime called 'Z'"),
        (lambda: ou.BM(priors={"alpha": 1}), "no alpha"),
        (lambda: ou.OU(priors={"alpha": 1, "half_life": 1}), "two priors on one thing"),
        (lambda: ou.OU(priors={"alpha": "wide"}), "PyMC distribution"),
        (lambda: ou.OU(priors={"theta": pm.Flat.dist()}), "improper"),
        (lambda: ou.OU(priors={"alpha": pm.Poisson.dist(1)}), "not a continuous"),
        (lambda: ou.OU("diet", priors={"theta": pm.Normal.dist([1, 2, 3])}), "shape"),
        (lambda: ou.Shifts(500), "expected must lie"),
        (lambda: ou.OU, "not a hypothesis"),
    ],
)
def test_invalid_hypothesis_raises_input_error(data, make_hypothesis, message):
    with pytest.raises(ou.InputError, match=message):
        ou.fit(data, make_hypothesis())


def test_hypotheses_are_immutable_values():
    hypothesis = ou.OU("diet", merge={"a": "b"}, priors={"alpha": 1})
    assert {hypothesis} == {ou.OU("diet", merge={"a": "b"}, priors={"alpha": 1})}
    with pytest.raises(TypeError):
        hypothesis.priors["alpha"] = 2


def test_link_error_is_raised_before_sampling(flower, monkeypatch):
    def write_nan(size, position, gradient, value, address):
        value[0] = np.nan

    model = ou.BM().bind(flower)
    target = model.parameters.build_target(model, False)._replace(function=SimpleNamespace(ctypes=write_nan))
    monkeypatch.setattr(linking, "_link_errors", [MemoryError("injected")])
    with pytest.raises(MemoryError, match="injected"):
        sample_nuts(target, Settings(1), None)
