"""Predictors: formulas, measurement errors, missing values, slopes by regime, tracked predictors and slope shifts."""

import itertools
import json
import pickle

import dense_reference
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import vector_reference
from scipy.special import logsumexp, softmax
from scipy.stats import norm

import ou_pymc as ou
from ou_pymc.cli import main
from ou_pymc.hypotheses.rivals import build_reversion_rivals

ANOLES = ou.example("anoles")
PERCHES = {"CG": "crown", "TC": "crown", "Tw": "twig", "TG": "ground", "GB": "ground", "Tr": "ground"}
PAINTING = ANOLES.paint("ecomorph").relabel(PERCHES)
TABLE = ANOLES.table[["HLL", "SVL", "TL"]].assign(
    limb=np.exp(ANOLES.table.HLL), mass=np.exp(3 * ANOLES.table.SVL - 10), perch=PAINTING.tip_regimes
)
DATA = ou.load(ANOLES.tree, TABLE, "limb", log=True)


def fit_quietly(data, hypothesis, **options):
    return ou.fit(data, hypothesis, seed=1, progress=False, **options)


def test_loglik_and_maximum_match_reference_cases(shared):
    cases = json.loads((shared / "predictors.json").read_text())
    for case in cases if isinstance(cases, list) else cases["cases"]:
        names, reference_params, is_tracked = case["predictors"], case["params"], case["model"] == "moving"
        errors = {
            name: column for name, column in zip([case["trait"], *names], case["se"] or (), strict=False) if column
        }
        data = ou.load(shared / case["tree"], shared / case["traits"], case["trait"], se=errors)
        painting = case["painting"] and ou.read_painting(shared / case["painting"])
        vary = ["beta"] * case["slopes_by_regime"]
        hypothesis = ou.OU(painting, root=case["root"], vary=vary, **{"tracks" if is_tracked else "predictors": names})
        params = {name: reference_params[name] for name in ("alpha", "sigma2", "theta")} | {
            "beta": reference_params["slope"]
        }
        params |= (
            {"predictor_x0": reference_params["x0"], "predictor_sigma2": reference_params["sigma2_x"]}
            if is_tracked
            else {}
        )
        assert hypothesis.loglik(data, **params) == pytest.approx(case["loglik"], abs=1e-6), case["id"]
        if case["kind"] == "ml":
            ml_fit = ou.fit_ml(data, hypothesis)
            assert ml_fit.joint_loglik == pytest.approx(case.get("loglik_joint", case["loglik"]), abs=case["tol"]), (
                case["id"]
            )
            assert ml_fit.loglik == pytest.approx(case["loglik"], abs=0.01), case["id"]
            assert (ml_fit.k + 2 * is_tracked, ml_fit.boundary) == (case["k"], {}), case["id"]
            assert hypothesis.loglik(data, **ml_fit.params) == pytest.approx(ml_fit.loglik)


def test_formula_terms_equal_explicit_columns():
    log_mass = np.log(TABLE.mass)
    explicit_columns = {"log(mass)": log_mass} | {
        f"perch[{name}]": 1.0 * (TABLE.perch == name) for name in ("ground", "twig")
    }
    explicit_columns |= {f"log(mass):{name}": log_mass * explicit_columns[name] for name in list(explicit_columns)[1:]}
    explicit_data = ou.load(ANOLES.tree, pd.DataFrame(explicit_columns).assign(y=TABLE.HLL), "y")
    expected = ou.fit_ml(explicit_data, ou.BM(predictors=list(explicit_columns)))  # Column names, not formulas.
    for terms in (["log(mass)", "perch", "log(mass):perch"], ["log(mass) * perch"]):
        actual = ou.fit_ml(DATA, ou.BM(predictors=terms))
        assert (actual.loglik, actual.k) == (pytest.approx(expected.loglik), expected.k)
        assert actual.params["beta"] == pytest.approx(expected.params["beta"])
    assert min(ou.fit_ml(DATA, ou.BM(predictors=["C(perch, Treatment('twig'))"])).params["beta"]).endswith("[crown]")


def test_column_name_takes_precedence_over_formula():
    table = TABLE.rename(columns={"TL": "log(mass)", "SVL": "body length (mm)"})
    data = ou.load(ANOLES.tree, table, "HLL")
    actual = ou.fit_ml(data, ou.BM(predictors=["log(mass)", "sqrt(`body length (mm)`)", "perch"]))
    assert actual.loglik == pytest.approx(ou.fit_ml(DATA, ou.BM(predictors=["TL", "np.sqrt(SVL)", "perch"])).loglik)


def test_standard_errors_propagate_through_transformation():
    table = TABLE.assign(mass_se=0.1 * TABLE.mass, logged=np.log(TABLE.mass), variance=0.01)
    data = ou.load(ANOLES.tree, table, "HLL", se={"mass": "mass_se"}, variance={"logged": "variance"})
    fits = [ou.fit_ml(data, ou.BM(predictors=[term])) for term in ("log(mass)", "logged")]
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-4)
    assert fits[0].loglik != pytest.approx(ou.fit_ml(DATA, ou.BM(predictors=["log(mass)"])).loglik, abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"predictors": ["mass"]}, r"log\(mass\).*I\(mass\)"),
        ({"tracks": ["mass"]}, "is logged but"),
        ({"predictors": ["mass:perch"]}, "is logged but"),
        ({"predictors": ["log(mas)"]}, "Did you mean 'mass'"),
        ({"predictors": ["log(SVL - 4)"]}, "not a finite number for"),
        ({"predictors": ["limb ~ SVL"]}, "no response"),
        ({"predictors": ["SVL - 1"]}, "no response or intercept"),
        ({"predictors": ["I(open('x', 'w'))"]}, "only columns, arithmetic"),
        ({"predictors": ["I(SVL.to_csv('x'))"]}, "only columns, arithmetic"),
        ({"tracks": ["perch"]}, "one number that evolves"),
        ({"tracks": ["SVL"], "predictors": ["SVL"]}, "both tracked and direct"),
        ({"predictors": ["gappy", "I(gappy**2)"]}, "come from one column"),
        ({"predictors": ["patchy"]}, "no single category for"),
        ({"predictors": ["typo"]}, "text where numbers are needed"),
        ({"regimes": "perch", "vary": "beta"}, "no slopes to vary"),
    ],
)
def test_invalid_predictors_raise_input_error(options, message):
    is_first_tip = np.arange(82) == 0
    data = ou.load(
        ANOLES.tree,
        TABLE.assign(
            gappy=TABLE.TL.mask(is_first_tip),
            patchy=TABLE.perch.mask(is_first_tip),
            typo=TABLE.TL.astype(object).mask(is_first_tip, "4 mm"),
        ),
        "limb",
        log=True,
    )
    with pytest.raises(ou.InputError, match=message):
        ou.fit_ml(data, ou.OU(**options))


def test_identity_term_selects_untransformed_predictor():
    actual = ou.fit_ml(DATA, ou.BM(predictors=["I(mass)"]))
    assert actual.loglik == pytest.approx(ou.fit_ml(DATA.with_trait("HLL"), ou.BM(predictors=["mass"])).loglik)


def test_log_scale_alternative_logs_predictor():
    best_model = ou.OU(predictors=["mass", "TL"]).bind(DATA.with_trait("limb", log=False))
    assert build_reversion_rivals([best_model])[-1].terms.labels == ("log(mass)", "TL")


@pytest.fixture(scope="module")
def slope_fit():
    hypothesis = ou.OU(PAINTING, predictors=["log(mass)"], vary="beta")
    slopes = {"crown": 0.2, "ground": 0.5, "twig": 0.2}
    params = {"alpha": 5, "sigma2": 0.02, "theta": {"crown": 3, "ground": 2.4, "twig": 3}, "beta": slopes}
    return fit_quietly(DATA.with_values(hypothesis.simulate(DATA, seed=1, **params)), hypothesis)


@pytest.mark.slow
def test_contrast_reports_slopes_and_optima_at_predictor_value(slope_fit):
    rows, table = slope_fit.rows, slope_fit.contrast("ground", "crown", at={"mass": 50})
    slope = rows["beta[ground, log(mass)]"] - rows["beta[crown, log(mass)]"]
    assert table["mean"]["beta[log(mass)]"] == pytest.approx(slope.mean()) == pytest.approx(0.3, abs=0.05)
    assert table["mean"]["theta"] == pytest.approx(
        np.mean(rows["theta[ground]"] - rows["theta[crown]"] + np.log(50) * slope)
    )
    np.testing.assert_allclose(
        slope_fit.contrast("ground", "crown", at={"log(mass)": np.log(50)})["mean"], table["mean"]
    )
    default_contrast = slope_fit.contrast("ground", "crown")["mean"]["expected_tip"]
    assert default_contrast == pytest.approx(np.mean(rows["expected_tip[ground]"] - rows["expected_tip[crown]"]))
    assert slope_fit.idata.posterior.beta.dims == ("chain", "draw", "regime", "predictor")
    with pytest.raises(ou.InputError, match="predictor"):
        slope_fit.contrast("ground", "crown", at={"TL": 1})


@pytest.mark.slow
def test_panel_distinguishes_slope_and_intercept_differences(slope_fit):
    params = {"alpha": 5, "sigma2": 0.02, "beta": 0.3}
    common_slope = ou.OU(PAINTING, predictors=["log(mass)"])
    traits = [common_slope.simulate(DATA, seed=2, theta=theta, **params) for theta in ([3, 3.3, 3], 3)]
    for data, expected_difference in zip(
        [slope_fit.data, *map(DATA.with_values, traits)], ["slope", "intercept", None], strict=True
    ):
        hypotheses = ou.panel(data, PAINTING, predictors=["log(mass)"], shifts=False)
        hypotheses = {name: hypotheses[name] for name in ("BM", "OU1", "OU3", "OU3 slopes")}
        result = ou.compare(
            ou.fit_ml(data, hypotheses) if expected_difference == "intercept" else fit_quietly(data, hypotheses)
        )
        assert result.differs_in == expected_difference
        assert ("differ in slope" in result.answers["Slopes"]) == (expected_difference == "slope")


def test_reopening_does_not_evaluate_formulas(slope_fit, tmp_path, monkeypatch):
    slope_fit.save(tmp_path / "fit.nc")
    monkeypatch.setattr("ou_pymc.phylo.formulas.Formula", None)
    monkeypatch.setattr("ou_pymc.phylo.formulas.SimpleFormula", None)
    for restored in (ou.open_fit(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(slope_fit))):
        assert repr(restored) == repr(slope_fit)
        np.testing.assert_array_equal(restored.log_joint, slope_fit.log_joint)


def test_plot_regression_draws_expected_values(slope_fit):
    plt.switch_backend("agg")
    ax = ou.plot_regression(slope_fit)
    (x, y), rows = [line for line in ax.lines if line.get_linestyle() == "-"][1].get_data(), slope_fit.rows
    expected = rows["expected_tip[ground]"] + rows["expected_slope[ground, log(mass)]"] * (
        x[0] - np.log(TABLE.mass).mean()
    )
    assert (y[0], ax.get_xlabel()) == (pytest.approx(np.median(expected), abs=0.005), "log(mass)")
    plt.close("all")


@pytest.mark.slow
def test_evidence_is_conditional_on_predictor():
    tree = ou.Tree.from_newick("((a:1,b:0.6):1,(c:1.5,d:0.3):0.4,e:1);")
    table = pd.DataFrame({"y": [1, 2, 0.5, np.nan, 0], "x": [0.3, 1.9, np.nan, -1, 0.2], "se": 0.3}, tree.tips)
    data = ou.load(tree, table, "y", se={"x": "se"})
    fixed = {"alpha": 1.5, "sigma2": 3.0, "theta": 0.2, "predictor_x0": 0}
    priors = {"beta": pm.Normal.dist(0, 1), "predictor_sigma2": pm.LogNormal.dist(0, 1)}
    result = fit_quietly(data, ou.OU(tracks=["x"], noise=False, priors=fixed | priors), draws=4000)
    values, grid = vector_reference.stack_values(data, ["x"]), np.linspace(-4, 4, 25)
    joint, predictor_only = np.empty((2, 25, 25))
    for (i, slope), (j, log_rate) in itertools.product(enumerate(grid), repeat=2):
        params = fixed | {"beta": {"x": slope}, "predictor_sigma2": np.exp(log_rate)}
        moments = vector_reference.compute_regression_moments(data, tree, "stationary", {}, ["x"], ["x"], **params)
        log_prior = norm.logpdf([slope, log_rate]).sum()
        joint[i, j], predictor_only[i, j] = (
            vector_reference.compute_observed_log_density(np.r_[y, values[5:]], *moments) + log_prior
            for y in (values[:5], [np.nan] * 5)
        )
    assert result.evidence.log == pytest.approx(logsumexp(joint) - logsumexp(predictor_only), abs=0.03)
    assert result.rows["beta[x]"].mean() == pytest.approx(softmax(joint).sum(1) @ grid, abs=0.02)
    assert np.log(result.prior.rows["predictor_sigma2[x]"]).mean() == pytest.approx(
        softmax(predictor_only).sum(0) @ grid, abs=0.08
    )
    np.testing.assert_allclose(result.rows["evolutionary_slope[x]"], result.rows["beta[x]"] * (1 + np.expm1(-3) / 3))


@pytest.mark.slow
def test_slope_shifts_match_enumeration():
    tree = ou.Tree.from_newick("(((a:1,b:0.6):0.5,c:1):1,d:1.5);")
    x, y, node_count = np.array([2.0, -1, 0.5, 1]), np.array([3.5, -2, 0.2, 0.4]), tree.num_nodes
    data = ou.load(tree, pd.DataFrame({"y": y, "x": x}, tree.tips), "y")
    fixed = {"alpha": 1.2, "sigma2": 0.3, "theta": 0.1, "shift_sd": 1.5, "slope_sd": 2.0}
    defaults = ou.DefaultPriors(centre=0, spread=x.std(), reach=0.5)
    hypothesis = ou.Shifts(
        2, rates=0, noise=False, root="stationary", predictors=["x"], vary="beta", priors=fixed, defaults=defaults
    )
    base_cov = dense_reference.compute_tip_moments(data, alpha=1.2, sigma2=0.3, theta=0.1)[1] + 0.25 * np.outer(x, x)
    columns = dense_reference.compute_shift_design(data, "stationary", 1.2)[:, 1:]
    slope_columns = columns * (x[:, None] - x @ (columns > 0) / (columns > 0).sum(0))
    kinds = np.array(list(itertools.product(range(4), repeat=node_count - 1)))
    shift_covs = [
        np.einsum("ib,pb,jb->pij", design, indicators, design)
        for design, indicators in ((1.5 * columns, kinds % 2), (2 * slope_columns, kinds // 2))
    ]
    solved = np.linalg.solve(base_cov + sum(shift_covs), y - 0.1)
    joint = np.log([2 / 3, 1 / 9, 1 / 9, 1 / 9])[kinds].sum(1)
    joint -= 0.5 * (np.linalg.slogdet(2 * np.pi * (base_cov + sum(shift_covs)))[1] + solved @ (y - 0.1))
    weights = softmax(joint)
    with hypothesis.model(data):
        idata = pm.sample(1500, tune=200, chains=2, cores=1, random_seed=1, quiet=True)
        replicates = pm.sample_posterior_predictive(idata, random_seed=1, progressbar=False).posterior_predictive.y
    for result, tolerance in (
        (fit_quietly(data, hypothesis, draws=10_000), 0.01),
        (hypothesis.wrap(data, idata), 0.04),
    ):
        table, draws = result.shifts().sort_index(), result.draws
        np.testing.assert_allclose(table.probability, weights @ (kinds > 0), atol=tolerance)
        np.testing.assert_allclose(table.slope_probability, weights @ (kinds > 1), atol=tolerance)
        slope_shift_sums = np.bincount(
            draws["shift_node"].clip(0).ravel(), np.nan_to_num(draws["shift_slope"]).ravel(), node_count
        )[1:]
        expected = weights @ (4 * (kinds // 2) * (solved @ slope_columns))
        np.testing.assert_allclose(slope_shift_sums / len(draws["beta"]), expected, atol=3 * tolerance)
        assert result.evidence.log == pytest.approx(logsumexp(joint), abs=0.05)
    np.testing.assert_allclose(replicates.mean(["chain", "draw"]), result.predictive(3000).mean(), atol=0.07)


@pytest.mark.slow
def test_sampled_history_agrees_between_scalar_and_vector_kernels():
    """Fixed, equal slopes reduce to the scalar model, whose sampler is tested against rejection sampling."""
    data = DATA.subtree(DATA.species[::6])
    scalar_fit, vector_fit = (
        fit_quietly(data, ou.OU("perch", predictors=["SVL"], priors={"beta": 1}, vary=vary), draws=4000)
        for vary in ((), "beta")
    )
    np.testing.assert_allclose(vector_fit.history(), scalar_fit.history(), atol=0.05)
    assert vector_fit.rows["n_changes"].mean() == pytest.approx(scalar_fit.rows["n_changes"].mean(), rel=0.05)
    standard_error = np.hypot(vector_fit.evidence.error, scalar_fit.evidence.error)
    assert vector_fit.evidence.log == pytest.approx(scalar_fit.evidence.log, abs=min(3 * standard_error, 0.3))


@pytest.mark.slow
def test_compare_command_accepts_predictors_and_writes_report(tmp_path, capsys):
    ANOLES.tree.write(tmp_path / "tree.nwk")
    TABLE.assign(mass=TABLE.mass.mask(np.arange(82) == 3), error=0.05 * TABLE.mass).to_csv(tmp_path / "traits.csv")
    command = [
        "compare",
        *(str(tmp_path / name) for name in ("tree.nwk", "traits.csv")),
        "--trait",
        "limb",
        "--log",
        "--ml",
    ]
    assert main([*command, "--predictors", "mass"]) == 1
    assert "log(mass)" in capsys.readouterr().err
    assert main([*command, "--tracks", "log(mass)", "--se", "mass=error", "--out", str(tmp_path / "out")]) == 0
    assert "in 82 species" in (printed := capsys.readouterr().out)
    assert "OU1 direct" in printed
    assert list((tmp_path / "out" / "figures").glob("*regression.pdf"))
