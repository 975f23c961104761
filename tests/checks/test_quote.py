"""`Comparison.answer`, model averaging, fit labels and adequacy advice."""

import numpy as np
import pytest

import ou_pymc as ou
from ou_pymc.checks.advice import STATISTIC_INFO, list_advice
from ou_pymc.display import format_number


@pytest.fixture(scope="module")
def fits():
    data = ou.example("anoles").with_trait("SVL")
    hypotheses = {"drift": ou.BM(), "bounded": ou.OU(), "tight": ou.OU(root="optimum"), "mine": ou.OU("ecomorph")}
    return ou.fit(data, hypotheses, seed=1, progress=False)


@pytest.mark.slow
def test_table_is_sorted_by_evidence_and_includes_loo(fits):
    result = ou.compare(fits)
    loo_table = ou.compare(result.fits, "loo").table
    assert result.table.index[0] == result.best
    assert result.table.log_evidence.is_monotonic_decreasing
    assert loo_table.elpd_loo.is_monotonic_decreasing
    np.testing.assert_allclose(
        result.table.loc[loo_table.index, ["loo_diff", "loo_diff_se"]], loo_table[["diff", "diff_se"]]
    )
    assert result.parts()[1] == result.answer


def test_answer_reports_difference_of_expected_tip_values(fits):
    ml_fits = ou.fit_ml(fits["mine"].data, {"mine": ou.OU("ecomorph"), "drift": ou.BM()})
    expected_tips = ml_fits["mine"].summary().estimate.filter(like="expected_tip")
    assert f"by {format_number(expected_tips.max() - expected_tips.min())}" in ou.compare(ml_fits).answer


def test_model_average_is_mixture_of_models_with_the_quantity(fits):
    result = ou.compare({name: fits[name] for name in ("drift", "bounded", "tight")})
    row, probabilities = result.averaged().loc["half_life"], result.table.probability[["bounded", "tight"]]
    assert row.probability == pytest.approx(probabilities.sum())
    for value, level in ((row.lower, 0.025), (row.estimate, 0.5), (row.upper, 0.975)):
        cdf_values = [np.mean(fits[name].rows["half_life"] < value) for name in probabilities.index]
        assert np.average(cdf_values, weights=probabilities) == pytest.approx(level, abs=0.02)


def test_slopes_are_not_averaged_across_predictor_sets(fits):
    hypotheses = {"one": ou.BM(predictors=["TL"]), "two": ou.BM(predictors=["TL", "HL"])}
    assert set(ou.compare(ou.fit_ml(fits["mine"].data, hypotheses)).averaged().models) <= {"one", "two"}


def test_fit_label_persists_through_save_and_checks(fits, tmp_path):
    fits["mine"].save(tmp_path / "fit.nc")
    assert ou.open_fit(tmp_path / "fit.nc").label == "mine"
    assert "mine" in ou.adequacy(fits["mine"]).verdict
    assert (fits["mine"].named("yours").label, fits["mine"].label) == ("yours", "mine")


def test_advice_omits_components_already_in_model(fits):
    shifts = ou.fit(fits["mine"].data, ou.Shifts(), seed=1, draws=20, tune=20, progress=False)
    assert "Shifts()" in list_advice(["clade mean"], fits["drift"])[-1]
    assert "Shifts()" not in " ".join(list_advice(list(STATISTIC_INFO), shifts))
    assert "noise=True" not in list_advice(["sisters"], fits["drift"])[-1]


def test_shift_effects_stay_within_trait_range_when_sizes_exceed_it():
    data = ou.example("anoles").with_trait("SVL")
    fit = ou.fit(data, ou.Shifts(priors={"alpha": 0.01 / data.tree.height}, rates=0), seed=1, draws=200, progress=False)
    table, tree = fit.shifts(0.2), data.tree
    times = (tree.height - tree.depth + tree.length)[table.index]
    np.testing.assert_allclose(table.effect, table["size"] * -np.expm1(-0.01 * times / tree.height), rtol=1e-3)
    assert table.effect.abs().max() < np.ptp(data.values) < table["size"].abs().max()
