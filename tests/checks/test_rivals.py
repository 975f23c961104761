"""The rivals that a comparison adds."""

import numpy as np
import pymc as pm
import pytest

import ou_pymc as ou

FIT_OPTIONS = {"seed": 1, "progress": False}


@pytest.mark.slow
def test_added_rival_inherits_user_priors_and_appears_in_table(antlers):
    options = {"predictors": ["skull"], "priors": {"beta": pm.Normal.dist(5, 0.75)}}
    fits = ou.fit(antlers, {"BM": ou.BM(noise=False, **options), "OU": ou.OU(noise=False, **options)}, **FIT_OPTIONS)
    explicit_fit = ou.fit(antlers, ou.BM(noise=True, **options), **FIT_OPTIONS)
    automatic, explicit = ou.compare(fits, refits=0), ou.compare(fits | {"noisy": explicit_fit}, refits=0)
    assert (automatic.selection, explicit.selection, explicit.added) == (False, False, ())
    assert automatic.table.log_evidence["BM+noise"] == pytest.approx(explicit_fit.evidence.log, abs=0.1)


def test_added_rival_competes_with_best_model_without_optimum():
    template_data = ou.Dataset.from_arrays(tree := ou.random_tree(100, seed=1), np.zeros(100))
    values = ou.BM(noise=True).simulate(template_data, seed=1, sigma2=1, x0=0, noise=0.04)
    shortened_lengths = np.where(np.isin(np.arange(tree.num_nodes), tree.tip_nodes), 1e-3, 1) * tree.length
    data = ou.Dataset.from_arrays(ou.Tree(tree.parent, shortened_lengths, tree.tips), values)
    comparison = ou.compare(ou.fit_ml(data, {"BM": ou.BM(), "NP": ou.NP()}))
    assert (list(comparison.table.index), comparison.supported) == (["BM+noise", "NP", "BM"], "BM+noise")


TREE = ou.random_tree(90, seed=4)
TEMPLATE_DATA = ou.Dataset.from_arrays(TREE, np.zeros(90))
CLADE = ou.Painting.from_clades(TREE, {"clade": TREE.clade(np.abs(TREE.clade_size - 28).argmin())})
BROWNIAN_VALUES = ou.BM().simulate(TEMPLATE_DATA, seed=2, sigma2=1, x0=0).to_numpy()


def compare_with_bm(values, hypotheses, tree=TREE, fit_function=lambda *arguments: ou.fit(*arguments, **FIT_OPTIONS)):
    return ou.compare(fit_function(ou.Dataset.from_arrays(tree, values), {"BM": ou.BM(), **hypotheses}), refits=0)


@pytest.mark.slow
def test_single_jump_supports_difference_but_not_selection():
    result = compare_with_bm(BROWNIAN_VALUES + 5 * (CLADE.tip_regimes == "clade").to_numpy(), {"OU2": ou.OU(CLADE)})
    assert (result.differs, result.origins, result.selection) == (True, {"clade": 1}, False)
    assert "anything else that happened on that branch" in result.answers["Regimes"]
    assert "Report the difference" in result.answers["Pull"]


def test_true_ou_outperforms_rivals_but_ml_does_not_report_selection():
    values = ou.OU(CLADE).simulate(TEMPLATE_DATA, seed=1, alpha=6, sigma2=12, theta={"clade": 25, "other": 20})
    result = compare_with_bm(values, {"OU2": ou.OU(CLADE)})
    assert (result.supported, result.selection) == ("OU2", True)
    assert result.added == ("VariableRates", "BM+difference", "BM on logs")
    assert "sped up towards the present" in result.verdict
    assert result.answers["Adequacy"] == ou.adequacy(result.fits["OU2"]).verdict
    ml_result = compare_with_bm(values, {"OU2": ou.OU(CLADE)}, fit_function=ou.fit_ml)
    assert (ml_result.supported, ml_result.selection) == ("OU2", False)
    assert "not established" in ml_result.answers["Pull"]


@pytest.mark.slow
def test_log_scale_rival_includes_jacobian(tmp_path):
    result = compare_with_bm(np.exp(1.5 * BROWNIAN_VALUES), {"shifts": ou.Shifts(rates=0)})
    assert (result.supported, result.selection) == ("BM on logs", False)
    assert "log=True" in result.answers["Pull"]
    rival = result.fits["BM on logs"]
    log_fit = ou.fit(TEMPLATE_DATA.with_values(1.5 * BROWNIAN_VALUES), ou.BM(), **FIT_OPTIONS)
    assert rival.evidence.log == pytest.approx(log_fit.evidence.log - 1.5 * BROWNIAN_VALUES.sum(), abs=0.05)
    np.testing.assert_allclose(
        rival.log_pointwise.mean((0, 1)), log_fit.log_pointwise.mean((0, 1)) - 1.5 * BROWNIAN_VALUES, atol=0.15
    )
    np.testing.assert_allclose(result.adequacy.table.p, ou.adequacy(log_fit).table.p, atol=0.15)
    rival.save(tmp_path / "logs.nc")
    assert repr(ou.open_fit(tmp_path / "logs.nc")) == repr(rival)
    assert "BM on logs" in ou.report(rival, tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_trend_with_fossils_is_not_reported_as_selection():
    length = TREE.length.copy()
    length[1:] *= np.random.default_rng(0).lognormal(0, 0.7, length.size - 1)
    tree = ou.Tree(TREE.parent, length, TREE.tips)
    values = ou.BM(trend=True).simulate(ou.Dataset.from_arrays(tree, BROWNIAN_VALUES), seed=1, sigma2=1, x0=0, trend=-5)
    result = compare_with_bm(values, {"OU1": ou.OU(root="free")}, tree)
    assert result.table.log_evidence["OU1"] > result.table.log_evidence["BM"] + 3
    assert (result.selection, result.ranking.mean_reversion_pair[1]) == (False, "BM+trend")
    shifts = ou.fit(ou.Dataset.from_arrays(tree, values), ou.Shifts(), **FIT_OPTIONS)
    assert (shifts.model.root, shifts.shift_map.supported(0.9)) == ("free", [])


def test_regime_specific_rates_are_not_reported_as_selection():
    values = ou.BM(CLADE).simulate(TEMPLATE_DATA, seed=1, x0=0, sigma2={"clade": 60, "other": 1})
    result = compare_with_bm(values, {"OU": ou.OU(CLADE, vary="sigma2")})
    assert (result.selection, result.ranking.mean_reversion_pair[1]) == (False, "BM(painted)")


@pytest.mark.slow
def test_variable_rates_rival_uses_first_tree_of_sample():
    candidate_nodes = np.flatnonzero((TREE.clade_size >= 8) & (TREE.clade_size <= 25))
    painting = ou.Painting.from_clades(
        TREE, {"fast": TREE.clade(candidate_nodes[TREE.depth[candidate_nodes].argmax()])}
    )
    values = ou.BM(painting).simulate(TEMPLATE_DATA, seed=2, x0=0, sigma2={"fast": 60, "other": 1})
    data = ou.load([TREE, ou.Tree(TREE.parent, 1.02 * TREE.length, TREE.tips)], values.to_frame("y"), "y")
    result = ou.compare(ou.fit(data, {"OU": ou.OU()}, **FIT_OPTIONS), refits=0)
    assert (result.ranking.supports_mean_reversion, result.selection) == (True, False)
    assert "On the first tree VariableRates" in result.verdict


@pytest.mark.slow
def test_compare_reports_unconverged_fit_and_ranks_the_others():
    values = ou.OU(CLADE).simulate(TEMPLATE_DATA, seed=1, alpha=6, sigma2=12, theta={"clade": 5, "other": 0})
    data = TEMPLATE_DATA.with_values(values)
    fits = ou.fit(data, {"BM": ou.BM(), "OU2": ou.OU(CLADE)}, **FIT_OPTIONS)
    result = ou.compare(fits | {"short": ou.fit(data, ou.Shifts(), draws=10, tune=10, **FIT_OPTIONS)}, refits=0)
    assert (result.supported, result.selection) == ("OU2", True)
    assert "short did NOT converge" in result.verdict


@pytest.mark.slow
@pytest.mark.parametrize("hypothesis", [ou.OU(CLADE), ou.Shifts(rates=0)])
def test_reweighted_evidence_matches_refit(hypothesis):
    data = TEMPLATE_DATA.with_values(
        ou.OU(CLADE).simulate(TEMPLATE_DATA, seed=1, alpha=3, sigma2=6, theta={"clade": 5, "other": 0})
    )
    fit = ou.fit(data, hypothesis, **FIT_OPTIONS)
    for factors in ({"half_life": 5}, {"reach": 0.5}, {"reach": 3}):
        refit = ou.fit(data, hypothesis.with_defaults(factors), **FIT_OPTIONS).evidence.log
        assert fit.evidence.log + fit.model.compute_prior_reweighting(fit.draws, factors) == pytest.approx(
            refit, abs=0.3
        )


@pytest.mark.slow
def test_compare_flags_prior_sensitive_result():
    ou_values = ou.OU(CLADE).simulate(TEMPLATE_DATA, seed=1, alpha=3, sigma2=6, theta=0).to_numpy()
    results = [
        compare_with_bm(
            ou_values + difference * (CLADE.tip_regimes == "clade").to_numpy(), {"OU1": ou.OU(), "OU2": ou.OU(CLADE)}
        )
        for difference in (0, 2, 2.5, 3, 9)
    ]
    is_prior_sensitive = ["whether the regimes differ" in result.turns_on_priors for result in results]
    assert (is_prior_sensitive[0], any(is_prior_sensitive), is_prior_sensitive[-1]) == (False, True, False)
    assert "turns on the priors' widths" in results[is_prior_sensitive.index(True)].verdict
