"""`compare` adds tip noise and rival models consistently across hypotheses."""

import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou
from ou_pymc.checks.verdict import ModelRanking
from ou_pymc.core.types import ModelProperties

FIT_OPTIONS = {"seed": 1, "progress": False}
TREE = ou.random_tree(120, seed=2)
TEMPLATE_DATA = ou.Dataset.from_arrays(TREE, np.zeros(120))
CLADE = ou.Painting.from_clades(TREE, {"clade": TREE.clade(np.abs(TREE.clade_size - 40).argmin())})
NOISY_BM = TEMPLATE_DATA.with_values(ou.BM(noise=True).simulate(TEMPLATE_DATA, seed=1, sigma2=1, x0=0, noise=0.2))
NOISY_OU = TEMPLATE_DATA.with_values(
    ou.OU(CLADE, noise=True).simulate(
        TEMPLATE_DATA, seed=6, alpha=1, sigma2=3, theta={"clade": 8, "other": 0}, noise=0.3
    )
)


@pytest.fixture
def skip_variable_rates(monkeypatch):
    """Disable the VariableRates rival, which is slow to fit."""
    monkeypatch.setattr("ou_pymc.hypotheses.rivals.MAX_COUPLED_TRAITS", 0)


def compare_by_ml(data, noise):
    hypotheses = {"BM": ou.BM(noise=noise), "OU1": ou.OU(noise=noise), "OU2": ou.OU(CLADE, noise=noise)}
    return ou.compare(ou.fit_ml(data, hypotheses))


@pytest.mark.parametrize("noise", [None, False])
def test_compare_adds_noise_variant_of_every_hypothesis(noise):
    result, expected = compare_by_ml(NOISY_OU, noise), compare_by_ml(NOISY_OU, True)
    assert result.table.aicc["BM+noise"] < result.table.aicc["OU2"]
    assert (expected.differs, expected.supported) == (True, "OU2")
    assert (result.differs, result.supported, result.table.index[0]) == (True, "OU2+noise", "OU2+noise")
    for name in expected.fits:
        assert result.table.aicc[f"{name}+noise"] == pytest.approx(expected.table.aicc[name])


@pytest.mark.slow
@pytest.mark.usefixtures("skip_variable_rates")
def test_compare_adds_noise_variants_of_posteriors_when_bm_needs_noise():
    hypotheses = {"BM": ou.BM(noise=False), "OU2": ou.OU(CLADE, noise=False)}
    result = ou.compare(ou.fit(NOISY_OU, hypotheses, **FIT_OPTIONS), refits=0)
    assert result.table.log_evidence["BM+noise"] > result.table.log_evidence["OU2"] - 3
    assert result.differs
    assert result.fits["OU2+noise"].hypothesis == ou.OU(CLADE, noise=True)


def test_hypothesis_does_not_compete_with_its_noise_variant():
    hypothesis = ou.OU(CLADE, noise=True)
    values = hypothesis.simulate(TEMPLATE_DATA, seed=1, alpha=3, sigma2=6, theta={"clade": 9, "other": 0}, noise=0.03)
    result = compare_by_ml(TEMPLATE_DATA.with_values(values), None)
    assert 0 < result.table.aicc["OU2"] - result.table.aicc["OU2+noise"] < 6
    assert result.supported == "OU2+noise"
    assert "same regimes" not in result.verdict


def test_correlation_test_uses_best_variants():
    properties = {
        "OU": ModelProperties(base_hypothesis="a"),
        "OU+noise": ModelProperties(base_hypothesis="b"),
        "apart": ModelProperties(base_hypothesis="a", has_independent_traits=True),
    }
    ranking = ModelRanking(properties, pd.Series({"OU": 0.0, "OU+noise": 9.0, "apart": 4.0}), {"OU+noise": "OU"})
    assert ranking.correlated is True


def test_compare_omits_rivals_equivalent_to_lambda():
    hypotheses = {"BM": ou.BM(), "EB": ou.EB(), "OU1": ou.OU(root="optimum"), "Lambda": ou.Lambda()}
    result = ou.compare(ou.fit_ml(NOISY_BM, hypotheses))
    assert result.table.loglik["Lambda"] == pytest.approx(ou.fit_ml(NOISY_BM, ou.BM(noise=True)).loglik, abs=1e-4)
    assert (result.supported, result.added) == ("Lambda", ())
    assert "would do no better than Lambda" in result.verdict


def test_lambda_posterior_suppresses_bm_noise_rival():
    result = ou.compare(ou.fit(NOISY_BM, {"NP": ou.NP(), "Lambda": ou.Lambda()}, **FIT_OPTIONS), refits=0)
    assert (result.supported, result.added) == ("Lambda", ())


def test_compare_adds_noise_variant_that_outperforms_lambda():
    result = ou.compare(ou.fit_ml(NOISY_OU, {"OU2": ou.OU(CLADE), "Lambda": ou.Lambda()}))
    assert (result.supported, result.added) == ("OU2+noise", ("OU2+noise",))


def test_lambda_is_supported_on_brains(shared):
    data = ou.load(shared / "brains/tree.nwk", shared / "brains/traits.csv", "Brain")
    hypotheses = {family.__name__: family(predictors=["Mass", "Off * T"]) for family in (ou.BM, ou.OU, ou.Lambda)}
    assert ou.compare(ou.fit_ml(data, hypotheses)).supported == "Lambda"


@pytest.mark.slow
@pytest.mark.usefixtures("skip_variable_rates")
def test_difference_rival_is_also_fitted_with_unmerged_regimes(tmp_path):
    codes = np.random.default_rng(0).choice(3, 120, p=[0.25, 0.25, 0.5])
    values = 2 * (codes > 0) + 0.5 * (codes == 2) + 0.3 * NOISY_BM.values
    data = ou.load(TREE, pd.DataFrame({"y": values, "diet": np.array(list("abc"))[codes]}, TREE.tips), "y")
    hypotheses = {"BM": ou.BM(), "OU2": ou.OU("diet", merge={"b": "b+c", "c": "b+c"}, sampled=False)}
    result = ou.compare(ou.fit(data, hypotheses, **FIT_OPTIONS), refits=0)
    assert result.supported == "BM+difference unmerged"
    assert "higher in c than in a species by 2.5" in result.answer
    result.fits[result.supported].save(tmp_path / "rival.nc")
    assert ou.open_fit(tmp_path / "rival.nc").hypothesis == result.fits[result.supported].hypothesis


@pytest.mark.parametrize(
    ("merged", "unmerged", "expected"),
    [(2, -5, "OU2"), (4, -5, "merged"), (1, 2, None), (-5, -1, None), (6, 5, "merged"), (5, 6, "unmerged")],
)
def test_ranking_selects_among_surrogate_models(merged, unmerged, expected):
    properties = {
        "BM": ModelProperties(),
        "OU2": ModelProperties(),
        "merged": ModelProperties(is_surrogate=True),
        "unmerged": ModelProperties(is_surrogate=True),
    }
    support = pd.Series([-20, 0, merged, unmerged], list(properties), float)
    assert ModelRanking(properties, support, {"unmerged": "merged"}, frozenset({"unmerged"})).supported == expected
