"""User-defined PyMC models as hypotheses."""

import arviz as az
import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib.figure import Figure
from scipy.special import logsumexp
from scipy.stats import norm

import ou_pymc as ou
from ou_pymc.checks.predictive import leave_one_out
from ou_pymc.model.evaluation import read_params

FIT_OPTIONS = {"seed": 1, "progress": False}
PERCHES = {"CG": "crown", "TC": "crown", "Tw": "twig", "TG": "ground", "GB": "ground", "Tr": "ground"}


def build_ou3(data):
    """The built-in OU3 model with its default priors, written in PyMC."""
    tree, y, painting = data.tree, data.values, data.paint("ecomorph").relabel(PERCHES)
    mean, sd = np.nanmean(y), np.nanstd(y, ddof=1)
    with pm.Model(coords={"regime": painting.regimes}) as model:
        alpha = np.log(2) / pm.LogNormal("half_life", np.log(tree.height / 2), 2)
        sigma2 = pm.LogNormal("tip_sd", np.log(sd), 1.5) ** 2 * 2 * alpha / -pm.math.expm1(-2 * alpha * tree.height)
        reach = pm.Normal("reach", mean, 2 * sd, dims="regime")
        root = reach[painting.regimes.index(painting.root)]
        theta = root + (reach - root) / -pm.math.expm1(-alpha * tree.height)
        ou.OrnsteinUhlenbeck("y", tree, alpha=alpha, sigma2=sigma2, theta=theta, painting=painting, observed=y)
    return model


def make_brownian_hypothesis(extend=lambda data, sigma2: None, prior=lambda: pm.LogNormal("sigma2", -3, 2)):
    def build(data):
        with pm.Model() as model:
            sigma2 = prior()
            extra = extend(data, sigma2)
            options = {"alpha": 0, "theta": 0, "root": "free", "x0": 2, "observed": data.values}
            ou.OrnsteinUhlenbeck("y", data.tree, sigma2=sigma2, **options | (extra if isinstance(extra, dict) else {}))
        return model

    return ou.Custom(build)


def integrate_log_evidence(data, compute_extra_log_density=lambda sigma2: 0):
    grid = np.linspace(-9, 5, 500)
    weights = norm.logpdf(grid, -3, 2) + compute_extra_log_density(np.exp(grid))
    return logsumexp(weights + [ou.BM().loglik(data, x0=2, sigma2=np.exp(x)) for x in grid]) - logsumexp(weights)


def fit_custom_and_builtin(seed):
    hypotheses = {
        "own": ou.Custom(build_ou3),
        "OU3": ou.OU(ou.example("anoles").paint("ecomorph"), merge=PERCHES, noise=False),
    }
    return ou.fit(ou.example("anoles").drop("sagrei"), hypotheses, seed=seed, progress=False)


@pytest.fixture(scope="module")
def fits():
    return fit_custom_and_builtin(seed=1)


@pytest.mark.slow
def test_custom_ou3_matches_builtin(fits):
    table = ou.compare(fits).table
    error = np.hypot(*table.log_evidence_se[["own", "OU3"]])
    assert table.log_evidence["own"] == pytest.approx(table.log_evidence["OU3"], abs=4 * error)
    np.testing.assert_allclose(*table.loc[["own", "OU3"], ["elpd_loo", "elpd_waic"]].to_numpy(), atol=0.3)
    np.testing.assert_allclose(*(ou.adequacy(fit, draws=4000).table.p for fit in fits.values()), atol=0.06)
    # The difference between one pair of fits has a Monte Carlo standard deviation of 0.003, so three are averaged.
    pairs = [fits, fit_custom_and_builtin(seed=2), fit_custom_and_builtin(seed=3)]
    ancestors = [[fit.ancestors()[["mean", "sd"]] for fit in pair.values()] for pair in pairs]
    np.testing.assert_allclose(*np.mean(ancestors, axis=0), atol=0.006)
    np.testing.assert_allclose(*(fit.predict()[["mean", "sd"]] for fit in fits.values()), atol=0.002)
    np.testing.assert_allclose(
        *(fit.contrast("crown", "twig")["median"]["expected_tip"] for fit in fits.values()), atol=0.005
    )
    np.testing.assert_allclose(
        *(ou.sensitivity(f).table.loc["half_life", ["prior", "learned"]].tolist() for f in fits.values()), atol=0.1
    )
    assert np.median(fits["own"].prior.rows["half_life"]) == pytest.approx(3, rel=0.25)
    single_comparison = ou.compare({"own": fits["own"]})
    assert (single_comparison.added, single_comparison.differs) == (
        ("BM+noise", "VariableRates", "BM+difference"),
        True,
    )


@pytest.mark.slow
def test_custom_fit_supports_plots_report_and_arviz(fits, tmp_path):
    fit = fits["own"]
    for plot in (ou.plot_optima, ou.plot_shifts, ou.plot_phenogram, ou.plot_prior_posterior, ou.plot_prior_predictive):
        plot(fit, ax=(figure := Figure()))
        assert "own" in figure.get_suptitle().split()
    text = ou.report({"own": fit}, tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(phrase in text for phrase in ("LogNormal", "theta[twig]", "Not checked. The design of own"))
    assert az.loo(fit.idata).elpd == pytest.approx(leave_one_out(fit, 0).elpd.sum(), abs=0.05)
    assert cloudpickle.loads(cloudpickle.dumps(fit)).evidence == fit.evidence


@pytest.mark.slow
def test_open_fit_requires_build_function_only_for_refits(fits, tmp_path):
    fits["own"].save(tmp_path / "own.nc")
    without_code = ou.open_fit(tmp_path / "own.nc")
    pd.testing.assert_frame_equal(
        ou.compare({"own": without_code}, refits=0).table, ou.compare({"own": fits["own"]}, refits=0).table
    )
    with pytest.raises(ou.InputError, match="build=your_function"):
        ou.sensitivity(without_code)
    assert "saved without its code" in ou.report(without_code, tmp_path / "report.html").read_text(encoding="utf-8")
    with_code = ou.open_fit(tmp_path / "own.nc", build=build_ou3)
    pd.testing.assert_frame_equal(ou.sensitivity(with_code).table, ou.sensitivity(fits["own"]).table)
    with pytest.raises(ou.InputError, match="not the model"):
        ou.open_fit(tmp_path / "own.nc", build=make_brownian_hypothesis().build)


@pytest.mark.slow
def test_outlier_is_refitted_and_evidence_conditions_on_other_data(flower):
    data = flower.with_values(flower.values + 25 * (np.arange(25) == 3))

    def extend(data, sigma2):
        pm.Normal("experiment", pm.math.log(sigma2), 1.5, observed=[-1.0, -2.0])
        pm.Potential("belief", -0.5 * sigma2)

    def compute_extra_log_density(sigma2):
        return norm.logpdf(-1, np.log(sigma2), 1.5) + norm.logpdf(-2, np.log(sigma2), 1.5) - 0.5 * sigma2

    fit = ou.fit(data, make_brownian_hypothesis(extend), **FIT_OPTIONS)
    exact = integrate_log_evidence(data, compute_extra_log_density)
    assert fit.evidence.log == pytest.approx(exact, abs=0.05)
    loo = leave_one_out(fit)
    assert 3 in loo.refitted
    assert loo.elpd[3] == pytest.approx(
        exact - integrate_log_evidence(data.drop(data.species[3]), compute_extra_log_density), abs=0.2
    )


@pytest.mark.slow
def test_discrete_variable_is_sampled_without_evidence(flower):
    hypothesis = make_brownian_hypothesis(prior=lambda: pm.Deterministic("sigma2", 0.01 * (1 + pm.Poisson("count", 3))))
    fits = ou.fit(flower, {"BM": ou.BM(), "OU2": ou.OU(flower.paint("rafflesiaceae"))}, **FIT_OPTIONS)
    fits["own"] = ou.fit(flower, hypothesis, draws=3000, **FIT_OPTIONS)
    counts = np.arange(30)
    weights = [
        ou.BM().loglik(flower, x0=2, sigma2=0.01 * (1 + k)) + pm.logp(pm.Poisson.dist(3), k).eval(mode="FAST_COMPILE")
        for k in counts
    ]
    assert fits["own"].rows["count"].mean() == pytest.approx(counts @ np.exp(weights - logsumexp(weights)), abs=0.15)
    comparison = ou.compare(fits, refits=1)
    assert comparison.table.log_evidence.isna()["own"]
    assert "since count is discrete" in comparison.verdict
    assert comparison.supported == "OU2"


@pytest.mark.slow
def test_selection_requires_neutral_model_with_same_terms():
    rng, tree = np.random.default_rng(1), ou.random_tree(60, seed=1)
    x, template = rng.normal(size=60), ou.Dataset.from_arrays(tree, np.zeros(60))
    data = template.with_values(ou.BM().simulate(template, seed=1, sigma2=1, x0=0) + 3 * x)

    def fit_regression(has_mean_reversion):
        def build(data):
            with pm.Model() as model:
                intercept, sigma2, offset = pm.Normal("level"), pm.LogNormal("sigma2"), pm.Normal("slope", 0, 3) * x
                process = (
                    {"alpha": pm.LogNormal("alpha")}
                    if has_mean_reversion
                    else {"alpha": 0, "root": "free", "x0": intercept}
                )
                ou.OrnsteinUhlenbeck(
                    "y", tree, sigma2=sigma2, theta=intercept, offset=offset, observed=data.values, **process
                )
            return model

        return ou.fit(data, ou.Custom(build), **FIT_OPTIONS)

    fits = {"pulled": fit_regression(True)}
    single_comparison = ou.compare(fits, refits=0)
    pair_comparison = ou.compare(fits | {"neutral": fit_regression(False)}, refits=0)
    assert (single_comparison.selection, pair_comparison.selection) == (False, False)
    assert "was not tested" in single_comparison.verdict
    assert "no evidence of selection" in pair_comparison.verdict


@pytest.mark.slow
def test_intercept_named_alpha_is_not_treated_as_mean_reversion(flower):
    def build(data):
        with pm.Model() as model:
            intercept, reversion_rate = pm.Normal("alpha"), pm.LogNormal("pull", -8, 0.5)
            ou.OrnsteinUhlenbeck(
                "y", data.tree, alpha=reversion_rate, sigma2=0.02, theta=intercept, observed=data.values
            )
        return model

    fit = ou.fit(flower, ou.Custom(build), **FIT_OPTIONS)
    assert fit.summary().note[["alpha", "half_life"]].tolist() == ["", "bounded on one side only"]
    assert ou.sensitivity(fit).table.learned["alpha"] == pytest.approx(1 - fit.rows["alpha"].var(), abs=0.15)


@pytest.mark.slow
def test_branch_rates_preserve_half_life_and_expected_tips():
    data = ou.example("anoles").drop("sagrei")
    painting, rates = data.paint("ecomorph").relabel(PERCHES), np.linspace(0.002, 0.004, data.tree.num_nodes - 1)

    def build(data):
        with pm.Model() as model:
            process = {"alpha": pm.LogNormal("alpha", -6, 0.3), "sigma2": rates, "theta": [-3.0, 0.0, -9.0]}
            ou.OrnsteinUhlenbeck("y", data.tree, painting=painting, observed=data.values, **process)
        return model

    fit, builtin_model = ou.fit(data, ou.Custom(build), **FIT_OPTIONS), ou.OU(painting).classical(data)
    expected = builtin_model.derive_quantities(
        read_params(builtin_model, {"alpha": fit.rows["alpha"][0], "sigma2": 1, "theta": [-3, 0, -9]})
    )
    for name in ("expected_tip", "half_life", "eta"):
        np.testing.assert_allclose(fit.quantities[name].values[0], expected[name].values[0])
    assert fit.summary().note["half_life"] == "bounded on one side only"
    assert "stationary_variance" not in fit.rows


def test_describe_names_latent_trait_prior(flower):
    def extend(data, sigma2):
        return {"offset": ou.OrnsteinUhlenbeck("hidden", data.tree, alpha=1, sigma2=sigma2, theta=0)}

    assert "OrnsteinUhlenbeck on a tree" in str(make_brownian_hypothesis(extend).describe(flower))


def build_model_with_reserved_name(data):
    with pm.Model() as model:
        options = {"shifts": ou.ShiftIndicators("shifts", data.tree, 2), "shift_sd": pm.HalfNormal("shift_size")}
        ou.RelaxedOrnsteinUhlenbeck("y", data.tree, alpha=1, sigma2=1, theta=0, observed=data.values, **options)
    return model


@pytest.mark.slow
def test_wrap_evidence_matches_quadrature(flower):
    hypothesis = make_brownian_hypothesis()
    wrapped = hypothesis.wrap(
        flower, pm.sample(model=hypothesis.model(flower), chains=2, cores=1, random_seed=1, quiet=True)
    )
    assert wrapped.evidence.log == pytest.approx(integrate_log_evidence(flower), abs=0.05)


@pytest.mark.parametrize(
    ("make_hypothesis", "message"),
    [
        (lambda: ou.Custom(pm.Model()), "needs a function"),
        (lambda: ou.Custom(lambda data: None), "return model"),
        (lambda: ou.Custom(lambda data: pm.Model()), "exactly one"),
        (lambda: make_brownian_hypothesis(lambda data, sigma2: {"observed": data.values / 2}), "observed=data.values"),
        (lambda: make_brownian_hypothesis(prior=lambda: 1.0), "nothing to fit"),
        (lambda: make_brownian_hypothesis().build, "ou.Custom"),
        (lambda: make_brownian_hypothesis(prior=lambda: pm.LogNormal("member")), "name member"),
        (lambda: ou.Custom(build_model_with_reserved_name), "name shift_size"),
    ],
)
def test_invalid_custom_hypothesis_raises_input_error(flower, make_hypothesis, message):
    with pytest.raises(ou.InputError, match=message):
        ou.fit(flower, make_hypothesis())


def test_unsupported_operations_raise_input_error(fits, flower):
    fit = fits["own"]
    rows = pd.concat([flower.table[["diameter"]], flower.table[["diameter"]] * 1.1])
    replicates = ou.load(flower.tree, rows, "diameter", log=True, replicates=True)
    improper = make_brownian_hypothesis(prior=lambda: pm.HalfFlat("sigma2"))
    for call, message in [
        (lambda: ou.fit_ml(fit.data, fit.hypothesis), "no maximum-likelihood"),
        (lambda: ou.sensitivity(fit, "standard"), "its own code"),
        (lambda: ou.sensitivity(fit, half_life=[1]), "its own code"),
        (lambda: ou.identifiability(fit), "design"),
        (lambda: ou.fit(flower, improper, prior_only=True), "improper"),
        (
            lambda: ou.compare(ou.fit(replicates, {"a": make_brownian_hypothesis(), "b": ou.BM()}, **FIT_OPTIONS)),
            "every replicate",
        ),
    ]:
        with pytest.raises(ou.InputError, match=message):
            call()
