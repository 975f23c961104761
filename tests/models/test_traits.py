"""Multivariate models: reference cases, dense references and the public API."""

import json
from pathlib import Path

import dense_reference
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import vector_reference
from scipy.linalg import solve_continuous_lyapunov
from scipy.special import logsumexp
from scipy.stats import ks_2samp

import ou_pymc as ou
from ou_pymc.core.draws import select_draws
from ou_pymc.core.settings import Settings
from ou_pymc.hypotheses.difference import Difference
from ou_pymc.hypotheses.log_scale import LogScale
from ou_pymc.kernels.hamiltonian import compute_log_target
from ou_pymc.kernels.walk import Tempering

REFERENCE_PATH = Path(__file__).parents[3] / "shared" / "data" / "traits.json"
REFERENCE_CASES = json.loads(REFERENCE_PATH.read_text()) if REFERENCE_PATH.exists() else []
ALPHA_FORMS = {"scalar": "shared", "diagonal": "each", "spd": "symmetric", "general": "full", "complex": "full"}

RNG = np.random.default_rng(5)
TREE = dense_reference.make_edge_case_tree(RNG, tips=12)
PAINTING, TRAIT_NAMES = dense_reference.make_random_painting(TREE, RNG), ["a", "b", "c"]
TABLE = pd.DataFrame(RNG.normal(size=(12, 4)) * [1, 2, 0.5, 1] + 6, TREE.tips, [*TRAIT_NAMES, "x"])
TABLE = TABLE.assign(se=RNG.uniform(0.05, 0.3, 12), even=0.2, diet=PAINTING.tip_regimes)
TABLE.loc[TREE.tips[-1], TRAIT_NAMES] = np.nan
INCOMPLETE_TABLE = TABLE.assign(a=TABLE.a.mask(np.arange(12) % 5 == 3), c=TABLE.c.mask(np.arange(12) % 4 == 3))
COMPLETE_DATA, EQUAL_SE_DATA = ou.load(TREE, TABLE, TRAIT_NAMES), ou.load(TREE, TABLE, TRAIT_NAMES, se={"b": "even"})
INCOMPLETE_DATA = ou.load(TREE, INCOMPLETE_TABLE, TRAIT_NAMES, se={"b": "se"})
TREES = ou.load([TREE, dense_reference.make_edge_case_tree(RNG, tips=12)], TABLE, TRAIT_NAMES)
CASES = {
    "BM": (COMPLETE_DATA, ou.BM()),
    "BM with a trend and a predictor": (EQUAL_SE_DATA, ou.BM(trend=True, predictors="x")),
    "BM by regime": (INCOMPLETE_DATA, ou.BM(PAINTING)),
    "NP": (COMPLETE_DATA, ou.NP(PAINTING)),
    "shared": (EQUAL_SE_DATA, ou.OU(PAINTING, vary="alpha", root="free")),
    "shared, with gaps": (INCOMPLETE_DATA, ou.OU(PAINTING, predictors="x")),
    "on two trees": (TREES, ou.OU(root="optimum")),
    "independent": (COMPLETE_DATA, ou.OU(PAINTING, pull="each", independent=True)),
    "symmetric": (INCOMPLETE_DATA, ou.OU(PAINTING, pull="symmetric", root="free")),
    "full": (INCOMPLETE_DATA, ou.OU(PAINTING, pull="full")),
    "full, all by regime": (COMPLETE_DATA, ou.OU(PAINTING, pull="full", vary=["alpha", "sigma2"], root="optimum")),
    "own priors": (
        INCOMPLETE_DATA,
        ou.OU(pull="each", priors={"half_life": {"b": 0.7}, "sigma2": pm.Gamma.dist(2, 1)}),
    ),
}
parametrize_cases = pytest.mark.parametrize(("data", "hypothesis"), CASES.values(), ids=CASES)


@pytest.fixture(scope="module")
def anoles():
    return ou.example("anoles").with_trait(["SVL", "hindlimb", "LAM"])


@pytest.mark.parametrize("case", REFERENCE_CASES, ids=lambda case: case["id"])
def test_loglik_and_maximum_match_reference_cases(case, shared):
    data = ou.load(shared / case["tree"], shared / case["traits"], case["columns"], se=case["se"])
    painting, hypothesis = case["painting"] and ou.read_painting(shared / case["painting"]), None
    if case["model"] == "OU":
        hypothesis = ou.OU(painting, root=case["root"], vary=case["vary"] or (), pull=ALPHA_FORMS[case["alpha_form"]])
    hypothesis = hypothesis or ou.BM(painting)
    assert hypothesis.loglik(data, **case["params"]) == pytest.approx(case["loglik"], abs=1e-6)
    if case["kind"] == "ml":
        fit = ou.fit_ml(data, hypothesis)
        assert (fit.loglik, fit.k) == (pytest.approx(case["loglik"], abs=case["tol"]), case["k"])
        assert hypothesis.loglik(data, **fit.params) == pytest.approx(fit.loglik, abs=1e-6)


def compute_dense_moments(model, draw, member=0):
    """Flattened values, mean and covariance of the traits at every node. Tip entries include measurement error."""
    matrices = model.likelihood.compute_matrices(draw)
    trait_count = model.likelihood.trait_count
    data = model.data
    regimes = model.histories.regimes
    history = model.build_paintings(draw)[0] if model.histories.sampled else model.histories.members[member]
    painting = (
        history if isinstance(history, ou.Painting) else ou.Painting.from_nodes(history, ["all"] * history.num_nodes)
    )
    tree, trend = painting.tree, matrices.theta[0, 0] * 1e-40 * getattr(model.hypothesis, "trend", 0)

    def get_regime_params(name):
        alpha, theta, sigma2 = (
            array[0, regimes.index(name) % array.shape[1]]
            for array in (matrices.alpha, matrices.theta, matrices.sigma2)
        )
        alpha = alpha * np.eye(trait_count) if alpha.size == 1 else alpha
        return (0 * alpha, 0 * theta, sigma2) if trend.any() else (alpha, theta, sigma2)

    alpha, theta, sigma2 = get_regime_params(painting.root)
    root_cov = solve_continuous_lyapunov(alpha, sigma2) if model.root == "stationary" else 0 * alpha
    mean, cov = vector_reference.compute_node_moments(
        painting, get_regime_params, (matrices.x0[0, 0] if model.root == "free" else theta, root_cov)
    )
    mean, values = mean + np.outer(tree.depth, trend), np.full(mean.shape, np.nan)
    for node, name in zip(tree.tip_nodes, tree.tips, strict=True):
        tip = data.tree.tips.index(name)
        if model.root == "none":
            cov[node], cov[:, :, node] = 0, 0
            _, mean[node], cov[node, :, node] = get_regime_params(painting.tip_regimes[name])
        cov[node, :, node] += matrices.noise[0] + np.diag(
            np.nan_to_num(data.se[tip]) ** 2 * ~np.isnan(data.values[tip])
        )
        mean[node] += data.table.x[name] * matrices.beta[0].sum(0)
        values[node] = data.values[tip]
    return values.ravel(), mean.ravel(), cov.reshape(mean.size, -1)


def compute_dense_log_density(model, draw, held_out_species=None):
    log_densities = []
    for member, tree in enumerate(model.data.trees):
        values, mean, cov = compute_dense_moments(model, draw, member)
        values.reshape(-1, model.likelihood.trait_count)[
            [tree.tip_nodes[tree.tips.index(held_out_species)]] if held_out_species else []
        ] = np.nan
        log_densities.append(vector_reference.compute_observed_log_density(values, mean, cov))
    return logsumexp(log_densities) - np.log(len(log_densities))


def make_draw(model):
    return model.parameters.to_draws(model.parameters.draw_start(np.random.default_rng(1))[None])


@parametrize_cases
def test_loglik_and_leave_one_out_match_dense_reference(data, hypothesis):
    model = hypothesis.bind(data)
    draw = make_draw(model)
    joint_log_density = compute_dense_log_density(model, draw)
    assert model.log_joint(draw)[0] == pytest.approx(joint_log_density, abs=1e-8)
    held_out_log_densities = [compute_dense_log_density(model, draw, name) for name in data.species[:4]]
    np.testing.assert_allclose(
        model.leave_out(draw)[0][0, :4], joint_log_density - np.array(held_out_log_densities), atol=1e-8
    )
    assert model.without(np.array([2])).log_joint(draw)[0] == pytest.approx(held_out_log_densities[2], abs=1e-8)


@parametrize_cases
def test_gradient_matches_finite_differences(data, hypothesis):
    model = hypothesis.bind(data).without(np.array([1]))
    u = model.parameters.draw_start(np.random.default_rng(2))
    gradient, steps = np.empty(u.size), 1e-5 * np.eye(u.size)
    compute_log_target(
        model.likelihood.likelihood_data,
        model.parameters.build_kernel_prior(),
        Tempering.for_posterior(u.size),
        u,
        gradient,
    )
    differences = (
        model.parameters.compute_log_posterior(model, u + steps)
        - model.parameters.compute_log_posterior(model, u - steps)
    ) / 2e-5
    np.testing.assert_allclose(gradient, differences, atol=1e-6 * np.abs(gradient).max())
    np.testing.assert_allclose(
        model.parameters.compute_coordinates(model.parameters.to_draws(u[None]))[0], u, atol=1e-8
    )


@pytest.mark.parametrize("name", ["BM with a trend and a predictor", "shared", "shared, with gaps", "full"])
def test_ancestors_predictions_and_simulations_match_dense_moments(name):
    data, hypothesis = CASES[name]
    model, nodes = hypothesis.bind(data), np.arange(TREE.num_nodes * 3).reshape(-1, 3)
    draw = make_draw(model)
    values, mean, cov = compute_dense_moments(model, draw)

    def repeat_draw(size):
        return select_draws(draw, np.zeros(size, int))

    internal_indices = np.delete(nodes, TREE.tip_nodes, 0).ravel()
    missing_indices = nodes[TREE.tip_nodes][np.isnan(data.values)]
    for table, indices in (
        (model.reconstruct_ancestors(repeat_draw, 0.95), internal_indices),
        (model.predict_missing(repeat_draw, 0.95), missing_indices),
    ):
        expected_mean, expected_cov = vector_reference.compute_conditional_moments(values, mean, cov, indices)
        np.testing.assert_allclose(
            table[["mean", "sd"]].T, [expected_mean, np.sqrt(np.diag(expected_cov).clip(0))], atol=1e-6
        )
    indices = nodes[TREE.tip_nodes][~np.isnan(data.values)]
    traits = model.simulate(repeat_draw(20_000), np.random.default_rng(0))[:, model.likelihood.is_present]
    whitened = np.linalg.solve(np.linalg.cholesky(cov[np.ix_(indices, indices)]), (traits - mean[indices]).T)
    np.testing.assert_allclose(whitened @ whitened.T / 20_000, np.eye(indices.size), atol=0.04)
    replicates = model.leave_out(repeat_draw(4000), np.random.default_rng(0))[1][:, 0]
    tip_indices = nodes[TREE.tip_nodes[0]]
    expected_mean, expected_cov = vector_reference.compute_conditional_moments(
        np.where(np.isin(nodes.ravel(), tip_indices), np.nan, values), mean, cov, tip_indices
    )
    whitened = np.linalg.solve(np.linalg.cholesky(expected_cov), (replicates - expected_mean).T)
    np.testing.assert_allclose(whitened @ whitened.T / 4000, np.eye(3), atol=0.08)


@parametrize_cases
def test_pymc_logp_matches_log_posterior(data, hypothesis):
    model, pymc_model = hypothesis.bind(data), hypothesis.model(data)
    u, point, offset = model.parameters.draw_start(np.random.default_rng(3)), pymc_model.initial_point(), 0
    for key, value in point.items():
        point[key], offset = u[offset : offset + value.size].reshape(value.shape), offset + value.size
    assert pymc_model.compile_logp(mode="FAST_COMPILE")(point) == pytest.approx(
        model.parameters.compute_log_posterior(model, u[None])[0]
    )
    assert pm.draw(pymc_model["y"], random_seed=0, mode="FAST_COMPILE").shape == (data.n, 3)


def test_sampled_history_loglik_matches_its_painting():
    fit = ou.fit(COMPLETE_DATA, ou.OU("diet"), seed=1, chains=2, draws=20, tune=40, progress=False)
    for row in (3, 31):
        draw = select_draws(fit.draws, [row])
        joint_log_density = compute_dense_log_density(fit.model, draw)
        assert fit.log_joint.ravel()[row] == pytest.approx(joint_log_density, abs=1e-8)
        expected_loo = joint_log_density - compute_dense_log_density(fit.model, draw, COMPLETE_DATA.species[1])
        assert fit.model.leave_out(draw)[0][0, 1] == pytest.approx(expected_loo, abs=1e-8)


@pytest.mark.slow
def test_marginalizing_optima_preserves_history_posterior():
    hypothesis, fits = ou.OU("diet", root="free", defaults=ou.DefaultPriors(half_life_spread=0.5)), []
    for model in (hypothesis.bind(EQUAL_SE_DATA), hypothesis.bind(EQUAL_SE_DATA)):
        if fits:
            assert model.gibbs_component.optimum_coordinates is not None
            vars(model.gibbs_component)["optimum_coordinates"] = None
        fits.append(ou.Fit.of(model, Settings(1, 2, 1500, 300, 0.9, False, False)))
    np.testing.assert_allclose(*(fit.history() for fit in fits), atol=0.08)
    first, second = (fit.summary().filter(regex="^(theta|n_changes)", axis=0) for fit in fits)
    np.testing.assert_allclose((first["median"] - second["median"]) / first.sd, 0, atol=0.3)
    np.testing.assert_allclose(first.upper - first.lower, second.upper - second.lower, rtol=0.25)


def test_single_trait_list_equals_scalar_trait():
    scalar_data, list_data = (ou.load(TREE, TABLE, trait, se="se") for trait in ("a", ["a"]))
    fits = [ou.fit(data, ou.OU(PAINTING), seed=1, draws=50, progress=False) for data in (scalar_data, list_data)]
    pd.testing.assert_frame_equal(*(fit.summary() for fit in fits))


def test_independent_traits_equal_separate_models():
    hypothesis = ou.OU(PAINTING, pull="each", independent=True)
    joint_model = hypothesis.bind(INCOMPLETE_DATA)
    separate_models = [ou.OU(PAINTING).bind(trait_data) for trait_data in INCOMPLETE_DATA.each]
    draw, total = make_draw(joint_model), 0
    for model in separate_models:
        trait_draw = {name: draw[f"{name}[{model.data.trait}]"] for name in model.parameters.layout}
        total += model.log_joint(trait_draw) + model.parameters.log_prior(trait_draw)
    assert joint_model.log_joint(draw) + joint_model.parameters.log_prior(draw) == pytest.approx(total)


@pytest.mark.parametrize("pull", ["shared", "each", "full"])
def test_default_priors_are_invariant_to_units(pull):
    scaled = ou.load(TREE, TABLE.assign(b=1000 * TABLE.b - 7), TRAIT_NAMES)
    first, second = (ou.OU(PAINTING, pull=pull).bind(data) for data in (COMPLETE_DATA, scaled))
    u = first.parameters.draw_start(np.random.default_rng(0))[None]
    assert first.parameters.compute_log_posterior(first, u) - second.parameters.compute_log_posterior(
        second, u
    ) == pytest.approx(COMPLETE_DATA.n * np.log(1000))


@pytest.mark.parametrize("pull", ["symmetric", "full"])
def test_default_priors_are_invariant_to_trait_order(pull):
    rows = []
    for seed, names in enumerate((TRAIT_NAMES, TRAIT_NAMES[::-1])):
        model, rng = ou.OU(pull=pull).bind(COMPLETE_DATA.with_trait(names)), np.random.default_rng(seed)
        family, mean, sd = model.parameters.priors.kernel.coordinates.T
        fractions = rng.beta(sd, sd, (4000, sd.size))
        u = np.where(family == family.max(), np.log(fractions / (1 - fractions)), rng.normal(mean, sd, fractions.shape))
        matrices, order = (
            model.likelihood.compute_matrices(model.parameters.to_draws(u)),
            np.ix_(*[np.argsort(names)] * 2),
        )
        rows.append(np.hstack([array.reshape(4000, 3, 3)[:, *order].reshape(4000, 9) for array in matrices[:3]]))
    assert ks_2samp(*rows).pvalue.min() > 0.01 / 27


def test_log_scale_density_includes_jacobian():
    data = ou.load(TREE, TABLE.assign(b=TABLE.b - 6), TRAIT_NAMES)
    model, log_model = LogScale().bind(data), ou.BM().bind(data.with_trait(TRAIT_NAMES, log=["a", "c"]))
    draw = make_draw(model)
    assert model.log_joint(draw) == pytest.approx(log_model.log_joint(draw) - np.log(TABLE[["a", "c"]]).sum().sum())


@pytest.mark.slow
def test_fit_recovers_correlation_and_contrasts(tmp_path):
    tree, sigma2 = ou.random_tree(150, seed=3), np.array([[1, 1.4], [1.4, 4]])
    painting = dense_reference.make_random_painting(tree, np.random.default_rng(0), "AB")
    template = ou.load(tree, pd.DataFrame(RNG.normal(size=(150, 2)), tree.tips, ["a", "b"]), ["a", "b"])
    hypothesis, theta = ou.OU(painting), {"A": [0, 0], "B": [4, 0]}
    data = template.with_values(
        hypothesis.simulate(template, seed=1, alpha=3 / tree.height, sigma2=sigma2, theta=theta)
    )
    fits = ou.fit(data, {"OU": hypothesis, "apart": ou.OU(painting, independent=True)}, seed=1, progress=False)
    fit, correlation = fits["OU"], fits["OU"].correlations().loc["a", "b"]
    assert fit.converged and correlation.lower < 0.7 < correlation.upper < correlation.lower + 0.4
    contrast = fit.contrast("B", "A")
    assert contrast.probability[["theta[a]", "theta[jointly]"]].min() > 0.99 > contrast.probability["theta[b]"] > 0.01
    assert ou.adequacy(fit).ok and not ou.adequacy(fits["apart"]).table.ok["correlations"]
    assert fit.evidence.log > fits["apart"].evidence.log + 10
    estimate = ou.fit_ml(data, hypothesis).correlations().iloc[0]
    assert estimate.lower < correlation.estimate < estimate.upper < estimate.lower + 0.3
    fit.save(tmp_path / "fit.nc")
    assert repr(ou.open_fit(tmp_path / "fit.nc")) == repr(fit)


@pytest.mark.slow
def test_compare_tests_independence_and_report_plots_traits(anoles, tmp_path):
    fits = ou.fit_ml(anoles, ou.panel(anoles, "ecomorph", shifts=False))
    comparison = ou.compare(fits)
    assert comparison.correlated and "do not evolve independently" in comparison.answers["Traits"]
    ou.report(fits, tmp_path, comparison=comparison)
    assert {"morphospace", "correlations"} <= {file.stem.split("-")[-1] for file in tmp_path.glob("figures/*")}


def test_principal_axes_are_eigenvectors_of_alpha(anoles):
    fit = ou.fit_ml(anoles, ou.OU("ecomorph", pull="symmetric"))
    axes = fit.principal_axes()
    vectors = axes[list(anoles.traits)].to_numpy()
    np.testing.assert_allclose(
        vectors @ fit.params["alpha"], vectors * np.log(2) / axes[["half_life"]].to_numpy(), atol=1e-9
    )
    np.testing.assert_allclose(axes.half_life, fit.summary().estimate.filter(like="half_life["))


@pytest.mark.slow
def test_custom_multivariate_model_matches_builtin():
    def build(data):
        with pm.Model() as model:
            rate, slope = pm.LogNormal("rate", shape=3), pm.Normal("slope", shape=3)
            offset, sigma2 = data.table[["x"]].to_numpy() * slope, rate * np.eye(3)
            ou.MultivariateOrnsteinUhlenbeck(
                "y",
                data.tree,
                alpha=0.8,
                sigma2=sigma2,
                theta=np.ones(3),
                se=data.se,
                offset=offset,
                observed=data.values,
            )
        return model

    fit = ou.fit(INCOMPLETE_DATA, ou.Custom(build), seed=1, draws=50, tune=100, progress=False)
    draw, hypothesis = select_draws(fit.draws, [7]), ou.OU(predictors="x")
    params = {"alpha": 0.8, "sigma2": draw["rate"][0], "theta": np.ones(3), "beta": draw["slope"][0]}
    assert fit.log_joint.ravel()[7] == pytest.approx(hypothesis.loglik(INCOMPLETE_DATA, **params))
    held_out_model, u = fit.model.without(np.array([0])), fit.model.parameters.compute_coordinates(draw)
    expected_loo = hypothesis.loglik(INCOMPLETE_DATA, **params) - hypothesis.loglik(
        INCOMPLETE_DATA.drop(INCOMPLETE_DATA.species[0]), **params
    )
    assert (
        fit.model.parameters.compute_log_posterior(fit.model, u)
        - held_out_model.parameters.compute_log_posterior(held_out_model, u)
    )[0] == pytest.approx(expected_loo)
    assert fit.model.leave_out(draw)[0][0, 0] == pytest.approx(expected_loo)
    assert len(fit.predict().dropna()) == np.isnan(INCOMPLETE_DATA.values).sum() and "half_life" in fit.rows


def test_difference_model_uses_regime_predictors():
    model = Difference(groups=PAINTING.tip_regimes.to_dict()).bind(COMPLETE_DATA)
    assert model.derive_quantities(make_draw(model))["beta"].labels[:2] == ("regime B, a", "regime B, b")


def test_overparameterized_model_is_reported():
    model = ou.OU(PAINTING, pull="full").bind(INCOMPLETE_DATA)
    assert "more than these data can bear: 30 parameters for 29 values" in model.list_findings({})[0].message


WIDE_TABLE = pd.DataFrame(RNG.normal(size=(12, 31)), TREE.tips).rename(columns="t{}".format)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ou.fit(ou.load(TREE, WIDE_TABLE, list(WIDE_TABLE)), ou.BM()), "at most 30 traits"),
        (lambda: ou.fit(ou.load(TREE, WIDE_TABLE, list(WIDE_TABLE)[:9]), ou.OU(pull="full")), "at most 8 traits"),
        (lambda: ou.fit(ou.load(TREE, WIDE_TABLE, list(WIDE_TABLE)[:13]), ou.Shifts()), "at most 12 traits"),
        (lambda: ou.fit_ml(ou.load(TREE, WIDE_TABLE, list(WIDE_TABLE)[:12]), ou.BM()), "species_count=12 must exceed"),
        (lambda: ou.fit(ou.load(TREE, TABLE.assign(c=TABLE.a - TABLE.b), TRAIT_NAMES), ou.BM()), "exact combination"),
        (lambda: ou.fit(COMPLETE_DATA, ou.EB()), "for one trait"),
        (lambda: ou.fit(COMPLETE_DATA, ou.OU(tracks="x")), "one more trait"),
        (lambda: ou.fit(COMPLETE_DATA, ou.OU(priors={"alpha": {"a": 1}})), "pull='each'"),
        (lambda: ou.OU(pull="diagonal"), "no pull 'diagonal'"),
        (lambda: ou.OU(pull="full", independent=True), "not independent"),
        (lambda: ou.load(TREE, TABLE, ["a", "a"]), "twice"),
        (lambda: ou.load(TREE, TABLE, TRAIT_NAMES, se="se"), "which trait"),
        (lambda: ou.load(TREE, TABLE, TRAIT_NAMES, log=["x"]), "not among the traits"),
        (lambda: ou.BM().loglik(COMPLETE_DATA, sigma2=np.eye(2), x0=0), "3 by 3"),
        (lambda: ou.BM().loglik(COMPLETE_DATA, sigma2=2 - np.eye(3), x0=0), "covariance matrix"),
        (lambda: ou.OU().loglik(COMPLETE_DATA, alpha=[1, -1, 1], sigma2=1, theta=0), "eigenvalues"),
    ],
)
def test_invalid_multivariate_input_raises_input_error(call, message):
    with pytest.raises(ou.InputError, match=message):
        call()


def test_better_mean_model_does_not_imply_correlation():
    tree, rng = ou.random_tree(60, seed=1), np.random.default_rng(1)
    painting = dense_reference.make_random_painting(tree, rng, "AB")
    values = pd.DataFrame(
        rng.normal(size=(60, 2)) + np.outer(painting.tip_regimes == "A", [9, 0]), tree.tips, ["y", "z"]
    )
    fits = ou.fit_ml(
        ou.load(tree, values, ["y", "z"]), {"NP": ou.NP(painting), "with": ou.NP(), "without": ou.NP(independent=True)}
    )
    comparison = ou.compare(fits)
    assert (comparison.supported, comparison.ranking.correlation_pair) == ("NP", ("with", "without"))
    assert not comparison.correlated


def test_studies_accept_multivariate_fits(anoles):
    fit, options = ou.fit_ml(anoles, ou.OU("ecomorph")), {"workers": 1, "progress": False}
    row = ou.bootstrap(fit, 30, **options).table.loc["correlation[SVL & LAM]"]
    assert row.lower < row.estimate < row.upper
    assert ou.power(fit, size=5, **options).table.OU6.item() == 1
