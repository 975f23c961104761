"""Every case in the reference file of the validation data."""

import json
from pathlib import Path

import dense_reference
import numpy as np
import pytest

import ou_pymc as ou

REFERENCE_PATH = Path(__file__).parents[3] / "shared" / "data" / "reference.json"
CASES = json.loads(REFERENCE_PATH.read_text()) if REFERENCE_PATH.exists() else []


def parametrize_cases(kind):
    return pytest.mark.parametrize("case", [c for c in CASES if c["kind"] == kind], ids=lambda c: c["id"])


def load_case_data(case, shared):
    paths = shared / case["tree"], shared / case["traits"]
    return ou.load(*paths, trait=case["trait"], se=case.get("se"), clade=case.get("clade"))


def make_hypothesis(case, shared):
    painting = ou.read_painting(shared / case["painting"]) if case.get("painting") else None
    if case["model"] != "OU":
        return {"BM": ou.BM(painting), "NP": ou.NP(painting), "EB": ou.EB(), "lambda": ou.Lambda()}[case["model"]]
    vary = [name for name in ("alpha", "sigma2") if isinstance(case["params"][name], dict)]
    return ou.OU(painting, root=case["root"], vary=vary, predictors=case.get("predictors") or ())


@parametrize_cases("loglik")
def test_loglik_matches_reference(case, shared):
    value = make_hypothesis(case, shared).loglik(load_case_data(case, shared), **case["params"])
    assert value == pytest.approx(case["loglik"], abs=case["tol"])


@parametrize_cases("ml")
def test_maximum_matches_reference(case, shared):
    data, hypothesis = load_case_data(case, shared), make_hypothesis(case, shared)
    fit = ou.fit_ml(data, hypothesis)
    assert hypothesis.loglik(data, **case["params"]) == pytest.approx(case["loglik"], abs=1e-5)
    assert fit.loglik == pytest.approx(case["loglik"], abs=case["tol"])
    assert hypothesis.loglik(data, **fit.params) == pytest.approx(fit.loglik, abs=1e-6)
    assert (data.n, fit.k) == (case["n"], case["k"])
    assert fit.aicc == pytest.approx(case["aicc"], abs=2 * case["tol"])
    assert [" ".join(item) for item in fit.boundary.items()] == ([case["boundary"]] if case.get("boundary") else [])


@parametrize_cases("adequacy")
def test_adequacy_statistics_match_reference(case, shared):
    actual = ou.contrast_statistics(
        load_case_data(case, shared), make_hypothesis(case, shared), file_order=True, **case["params"]
    )
    assert actual[list(case["statistics"])].to_dict() == pytest.approx(case["statistics"], abs=case["tol"])


@parametrize_cases("stepwise")
def test_stepwise_search_matches_reference(case, shared):
    data = load_case_data(case, shared)
    result = ou.search_shifts(data, max_shifts=case["max_shifts"], alpha_bounds=case["alpha_bounds"], test=False)
    alpha, sigma2, mean = result.params.values()
    clade_masks = np.array([np.isin(data.species, tips) for tips in result.shifts])
    cov = dense_reference.compute_tip_moments(data, None, "optimum", alpha=alpha, sigma2=sigma2)[1]
    loglik = dense_reference.compute_log_density(
        data.values, mean + result.table["shift"].to_numpy() @ clade_masks, cov
    )
    group_sizes = np.unique(clade_masks, axis=1, return_counts=True)[1]
    score = -2 * loglik + (2 * len(clade_masks) + 2) * np.log(data.n) + np.log(group_sizes).sum()
    assert score == pytest.approx(result.score, abs=1e-5)
    assert score <= case["score"] + case["tol"]
    assert case["alpha_bounds"][0] <= alpha <= case["alpha_bounds"][1] * (1 + 1e-12)
    assert result.steps.score[0] == pytest.approx(case["score_no_shift"], abs=case["tol"])
