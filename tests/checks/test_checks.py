"""Comparison, adequacy, sensitivity and identifiability."""

import dense_reference
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import kstest

import ou_pymc as ou
from ou_pymc.checks.predictive import build_clade_folds
from ou_pymc.kernels.scalar.contrasts import compute_ks_distance

TREE = ou.random_tree(200, seed=3)
TEMPLATE_DATA = ou.Dataset.from_arrays(TREE, np.zeros(200))
CLADE_TIPS = TREE.clade(np.abs(np.diff(TREE.tip_range)[:, 0] - 60).argmin())
PAINTING = ou.Painting.from_clades(TREE, {"clade": CLADE_TIPS})


def simulate_dataset(hypothesis, seed=0, **params):
    return TEMPLATE_DATA.with_values(hypothesis.simulate(TEMPLATE_DATA, seed=seed, **params))


def format_result(result):
    return " ".join(str(result).split())


@pytest.fixture(scope="module")
def flower():
    data = ou.example("flower")
    return ou.fit(data, {"BM": ou.BM(), "OU1": ou.OU(), "OU2": ou.OU("rafflesiaceae")}, seed=1)


@pytest.mark.parametrize("criterion", ["loo", "waic", "evidence", "clades"])
def test_compare_sorts_table_by_criterion(flower, criterion):
    comparison = ou.compare(flower, criterion)
    assert comparison.table.index[0] == "OU2"
    assert comparison.table["diff"].is_monotonic_decreasing
    assert {"elpd_loo", "log_evidence", "log_evidence_se"} <= set(comparison.table)
    assert comparison.manuscript().loc["OU2", "theta[1]"].startswith("5.")


def test_waic_matches_definition(flower):
    pointwise_log_likelihood = flower["OU2"].idata.log_likelihood.y.values.reshape(-1, 25)
    waic = np.sum(
        logsumexp(pointwise_log_likelihood, 0) - np.log(len(pointwise_log_likelihood)) - pointwise_log_likelihood.var(0)
    )
    assert ou.compare(flower).table.elpd_waic["OU2"] == pytest.approx(waic)


def test_folds_partition_the_species():
    folds = build_clade_folds(TEMPLATE_DATA.with_values(np.where(np.arange(200) % 7, 1.0, np.nan)))
    assert sorted(np.concatenate(folds)) == list(range(171))
    assert len(folds) == 10


def test_tip_error_is_not_reported_as_selection():
    data = simulate_dataset(ou.BM(noise=True), sigma2=1, x0=0, noise=0.06)
    for fit_function in (ou.fit_ml, lambda *arguments: ou.fit(*arguments, seed=1)):
        comparison = ou.compare(fit_function(data, {"BM": ou.BM(noise=False), "OU1": ou.OU(noise=False)}))
        assert list(comparison.table.index) == ["BM+noise", "OU1+noise", "OU1", "BM"]
        assert not comparison.selection
        assert "no evidence of selection: BM+noise" in comparison.verdict


@pytest.mark.slow
def test_compare_detects_clade_shift_despite_small_loo_difference():
    data = simulate_dataset(ou.OU(PAINTING), alpha=2, sigma2=4, theta={"clade": 5, "other": 0})
    comparison = ou.compare(ou.fit(data, {"BM": ou.BM(), "OU1": ou.OU(), "OU2": ou.OU(PAINTING)}, seed=1))
    assert (comparison.selection, comparison.supported) == (True, "OU2")
    assert "no sign of no effect" in comparison.verdict


@pytest.mark.slow
def test_compare_does_not_rank_data_derived_painting(flower):
    data = flower["BM"].data
    selected_fit = ou.fit(
        data, ou.OU(ou.search_shifts(data, test=False).painting().relabel({"shift 1": "giants"})), seed=1
    )
    comparison = ou.compare(flower | {"chosen": selected_fit}, refits=0)
    assert comparison.table.log_evidence.idxmax() == "chosen"
    assert (comparison.table.index[-1], comparison.supported) == ("chosen", "OU2")
    assert comparison.table["rank"].isna().tolist() == [False] * (len(comparison.table) - 1) + [True]


def test_compare_rejects_fits_to_different_data():
    data = ou.example("flower")
    scaled_tree = ou.Tree(data.tree.parent, data.tree.length * 2, data.tree.tips)
    other_datasets = [
        data.drop(data.species[0]),
        data.with_values(data.values * 2),
        ou.Dataset.from_arrays(scaled_tree, data.values),
    ]
    for other in other_datasets:
        with pytest.raises(ou.InputError, match="different data"):
            ou.compare({"a": ou.fit_ml(data, ou.BM()), "b": ou.fit_ml(other, ou.BM())})
    reordered = ou.load(
        dense_reference.shuffle_children(data.tree, np.random.default_rng(0)), data.table.assign(y=data.values), "y"
    )
    assert ou.compare({"a": ou.fit_ml(data, ou.BM()), "b": ou.fit_ml(reordered, ou.BM())}).table["diff"].max() < 1e-9


@pytest.mark.parametrize("seed", range(5))
def test_ks_distance_matches_scipy(seed):
    values = np.random.default_rng(seed).beta(1 + seed / 3, 1, 40)
    assert compute_ks_distance(values) == pytest.approx(kstest(values, "uniform").statistic)


def test_residual_statistics_equal_dense_conditionals():
    rng = np.random.default_rng(2)
    data, params = (
        dense_reference.make_random_data(dense_reference.make_edge_case_tree(rng, 14), rng),
        {"alpha": 0.5, "sigma2": 1, "theta": 0.2},
    )
    mean, cov = dense_reference.compute_tip_moments(data, **params)
    precision = np.linalg.inv(cov)
    z = precision @ (data.values[data.observed] - mean) / np.sqrt(np.diag(precision))
    statistics = ou.contrast_statistics(data, ou.OU(), **params)
    assert (statistics["outlier"], statistics["loo-pit"]) == pytest.approx(
        (np.abs(z).max(), kstest(z, "norm").statistic)
    )


@pytest.mark.slow
def test_adequacy_accepts_true_model_and_identifies_misspecification():
    clean_data = simulate_dataset(ou.BM(), sigma2=1, x0=10)
    result = ou.adequacy(ou.fit(clean_data, ou.BM(), seed=1), {"range": lambda y: y.max() - y.min()})
    assert result.ok
    assert result.table.observed["range"] == pytest.approx(np.ptp(clean_data.values))
    assert kstest(result.loo_pit, "uniform").statistic < 0.1

    unit_error_result = ou.adequacy(
        ou.fit(clean_data.with_values(clean_data.values * np.where(np.arange(200) == 17, 10, 1)), ou.BM(), seed=1)
    )
    assert not unit_error_result.ok
    assert list(unit_error_result.outliers.index) == [TREE.tips[17]]
    assert TREE.tips[17] in unit_error_result.verdict

    rate_shift_result = ou.adequacy(
        ou.fit(simulate_dataset(ou.BM(PAINTING), sigma2={"clade": 10, "other": 1}, x0=0), ou.BM(), seed=1)
    )
    assert set(rate_shift_result.clades.tips.iloc[-1]) in (set(CLADE_TIPS), set(TREE.tips) - set(CLADE_TIPS))

    unlogged_result = ou.adequacy(ou.fit(clean_data.with_values(np.exp(clean_data.values)), ou.BM(), seed=1))
    assert "log=True" in format_result(unlogged_result)


def test_optimum_is_more_data_informed_than_alpha(flower):
    table = ou.sensitivity(flower["OU2"]).table
    assert table.learned["theta[0]"] > 0.95 > table.learned["alpha"]


@pytest.mark.slow
def test_sensitivity_refits_over_prior_grid(flower):
    result = ou.sensitivity(flower, {"narrow": ou.DefaultPriors(reach=0.05)}, half_life=[1000.0])
    assert result.ranking.loc["as fitted"]["rank"].idxmin() == "OU2"
    assert result.ranking.log_evidence["narrow", "OU2"] < result.ranking.log_evidence["as fitted", "OU2"] - 5
    assert result.estimates["median"]["half_life = 1000.0", "OU1", "half_life"] == pytest.approx(1000)
    assert not result.ok
    with pytest.raises(ou.InputError, match="halflife"):
        ou.sensitivity(flower, halflife=[1])


@pytest.mark.slow
def test_sensitivity_flags_prior_driven_shift_count_in_revbayes_tutorial(shared):
    data = ou.load(shared / "primates/primates_tree.nex", shared / "primates/primates_cont_traits.nex", 1)
    result = ou.sensitivity(ou.fit(data, ou.Shifts.revbayes(), seed=1), expected=[5, 1])
    np.testing.assert_allclose(result.ranking.shifts, [5, 5, 1], atol=0.15)
    assert "the shifts come from the prior" in result.verdict


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_free_root_is_unidentifiable_at_any_scale_with_rounded_branch_lengths(scale):
    data = ou.example("flower")
    tree = ou.Tree(data.tree.parent, data.tree.length.round(2) * scale, data.tree.tips)
    data = ou.load(tree, data.table.assign(y=data.values), "y")
    result = ou.identifiability(data, ou.OU("rafflesiaceae", root="free"))
    assert (result.ok, result.rank) == (False, 2)
    assert not result.table.identifiable[["x0", "theta[0]", "theta[1]"]].any()
    assert result.table.estimate["expected_tip[1] - expected_tip[0]"] == pytest.approx(4.4, abs=0.01)
    assert ou.identifiability(data, ou.OU("rafflesiaceae")).table.identifiable.all()


def test_summary_flags_unidentifiable_parameters():
    data, hypothesis = ou.example("flower"), ou.OU("rafflesiaceae", root="free")
    fit = ou.fit(data, hypothesis, seed=1)
    assert "not identifiable" in fit.summary().note["x0"]
    assert fit.summary().note["expected_tip[1]"] == fit.contrast(1, 0).note["expected_tip"] == ""
    assert np.isnan(ou.fit_ml(data, hypothesis).summary().estimate["theta[1]"])
    assert "far beyond the tree's height" in format_result(ou.fit(data, ou.OU(), seed=1))


def test_identifiability_with_fossil_tips_and_regime_without_tips():
    rng = np.random.default_rng(1)
    data = dense_reference.make_random_data(dense_reference.make_edge_case_tree(rng, 20), rng)
    assert ou.identifiability(data, ou.OU(root="free")).rank == 2
    regimes = np.where(np.isin(np.arange(data.tree.num_nodes), data.tree.tip_nodes), "recent", "ancient")
    assert (
        "No measured species is in ancient"
        in ou.identifiability(data, ou.OU(ou.Painting.from_nodes(data.tree, regimes))).verdict
    )
