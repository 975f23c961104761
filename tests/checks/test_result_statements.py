"""The text output of fits and comparisons agrees with their numerical results."""

import math

import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou
from ou_pymc.checks.comparison import describe_regime_sources
from ou_pymc.display import format_number

TREE = ou.random_tree(60, seed=5)
TEMPLATE_DATA = ou.Dataset.from_arrays(TREE, np.zeros(60))
BROWNIAN = ou.BM().simulate(TEMPLATE_DATA, seed=1, sigma2=1, x0=0).to_numpy()
NORMAL = np.random.default_rng(1).normal(size=(3, 60))


def format_result(result):
    return " ".join(str(result).split())


def paint_boundary(time, ancestor=0):
    """Every lineage that descends from `ancestor` enters the regime "late" at `time`."""
    start = TREE.depth - TREE.length
    nodes = np.arange(ancestor, TREE.clade_end[ancestor])
    nodes = nodes[(start[nodes] < time) & (time < TREE.depth[nodes])]
    fractions = np.r_[0, (time - start[nodes]) / TREE.length[nodes]]
    regimes = np.array(["early", *["late"] * nodes.size], object)
    return ou.Painting.from_changes(TREE, np.r_[0, nodes], fractions, regimes, "", False)


@pytest.mark.parametrize("ancestor", [0, int(np.abs(TREE.clade_size - 20).argmin())], ids=["tree", "clade"])
def test_time_boundary_counts_as_one_origin(ancestor):
    painting = paint_boundary(0.9, ancestor)
    assert painting.num_changes > 5
    result = ou.compare(ou.fit_ml(TEMPLATE_DATA.with_values(BROWNIAN), {"BM": ou.BM(), "epochs": ou.BM(painting)}))
    assert result.origins == {"late": 1}
    assert "1 independent origin " in result.answers["Regimes"]


def test_simultaneous_changes_in_separate_clades_are_separate_origins():
    tree = ou.Tree.from_newick("((a:1,b:1):1,(c:1,d:1):1);")
    painting = ou.Painting.from_clades(tree, {"derived": [["a"], ["c"]]})
    assert painting.count_origins("abcd") == {"derived": 2}


def test_early_burst_answer_names_rate_and_sigma2():
    fit = ou.fit_ml(
        TEMPLATE_DATA.with_values(ou.EB().simulate(TEMPLATE_DATA, seed=1, rate=-5, sigma2=2, x0=0)), ou.EB()
    )
    answer = ou.compare({"EB": fit}).answer
    assert f"rate, the change in log sigma2 per unit of time, is {format_number(fit.params['rate'])}" in answer
    assert f"sigma2 at the root is {format_number(fit.params['sigma2'])}" in answer


def test_estimates_with_noise_are_not_recommended_at_a_limit():
    painting = ou.Painting.from_clades(TREE, {"clade": TREE.clade(np.abs(TREE.clade_size - 20).argmin())})
    values = ou.BM(noise=True).simulate(TEMPLATE_DATA, seed=6, sigma2=1, x0=0, noise=0.15)
    fit = ou.fit_ml(TEMPLATE_DATA.with_values(values), ou.OU(painting, root="optimum"))
    assert abs(fit.with_noise.params["theta"]["clade"]) > 1e4
    table = next(part for part in fit.parts() if isinstance(part, pd.DataFrame))
    assert table["with noise"][["theta[clade]", "alpha", "half_life"]].isna().all()
    assert table["with noise"]["noise"] == fit.with_noise.params["noise"]
    assert "prefer those estimates" not in format_result(fit)
    assert "OU has become Brownian motion" in format_result(fit)


def test_estimates_with_noise_are_those_of_noise_true_on_rounded_data():
    data = TEMPLATE_DATA.with_values(np.round(2 * BROWNIAN + NORMAL[0]))
    assert data.step == 1
    assert ou.fit_ml(data, ou.BM()).with_noise.params == pytest.approx(ou.fit_ml(data, ou.BM(noise=True)).params)


def test_regime_missing_one_trait_is_reported_for_that_trait():
    diet = np.repeat(list("abc"), 20)
    table = pd.DataFrame({"tail": NORMAL[0], "mass": np.where(diet == "c", np.nan, NORMAL[1]), "diet": diet}, TREE.tips)
    fit = ou.fit_ml(ou.load(TREE, table, ["tail", "mass"]), ou.NP("diet"))
    assert "No species in c has a value of mass." in format_result(fit)
    assert "theta[c] of mass is unidentifiable" in format_result(fit)
    assert "No measured species" not in format_result(fit)
    notes = fit.summary().note
    assert notes["theta[c, mass]"] == "not identifiable; no value of this trait in this regime"
    assert notes["theta[c, tail]"] == ""


def test_regime_source_descriptions_name_their_models():
    data = ou.load(TREE, pd.DataFrame({"y": BROWNIAN, "diet": np.repeat(list("ab"), 30)}, TREE.tips), "y")
    hypotheses = {"OU": ou.OU("diet"), "fixed": ou.OU("diet", sampled=False), "NP": ou.NP("diet"), "BM": ou.BM()}
    fits = ou.fit(data, hypotheses, draws=10, tune=10, seed=1, progress=False)
    sampled, fixed, tips_only = describe_regime_sources(fits)
    assert sampled.startswith("For OU: The history of diet is sampled")
    assert fixed.startswith("For fixed: Regimes from the tip states of diet (the most probable history")
    assert tips_only == "For NP: Only the tip states of diet are used, and no history."


@pytest.mark.parametrize("root", ["stationary", "free"])
def test_regression_in_single_species_regime_is_unidentifiable(root):
    diet = ["single", *np.repeat(list("ab"), 30)[1:]]
    table = pd.DataFrame({"y": NORMAL[0] + 0.3 * NORMAL[1], "x": NORMAL[0], "diet": diet}, TREE.tips)
    fit = ou.fit_ml(ou.load(TREE, table, "y"), ou.OU("diet", predictors=["x"], vary=["beta"], root=root))
    summary = fit.summary().filter(like="expected_", axis=0)
    unidentifiable = ["expected_tip[single]", "expected_slope[single, x]"]
    assert list(summary.index[summary.note.str.contains("not identifiable")]) == unidentifiable
    assert list(summary.index[summary.estimate.isna()]) == unidentifiable
    assert "are identifiable" not in format_result(fit)


def test_information_criteria_count_replicates():
    species = np.repeat(TREE.tips, np.arange(60) % 4)
    values = np.repeat(BROWNIAN, np.arange(60) % 4) + np.random.default_rng(1).normal(0, 0.3, 90)
    data = ou.load(TREE, pd.DataFrame({"species": species, "y": values}), "y", replicates=True)
    fit = ou.fit_ml(data, ou.BM())
    assert (data.n, fit.k) == (45, 3)
    assert fit.aicc == pytest.approx(-2 * fit.loglik + 6 + 24 / (90 - 4))
    assert fit.bic == pytest.approx(-2 * fit.loglik + 3 * math.log(90))
