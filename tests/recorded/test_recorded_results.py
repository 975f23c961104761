"""Every kind of model still gives the results in `records/`. See `record.py` for how those are made."""

from functools import cache

import numpy as np
import pytest
from recorded import results
from recorded.cases import CASES
from recorded.record import record_case

import ou_pymc as ou

EXACT_TOLERANCE, OPTIMUM_TOLERANCE = 1e-8, 1e-5  # relative; the absolute tolerance is a tenth of each
# For a mixture over trees or maps, a relative change of 1e-13 in the data moves the estimates by up to 7e-5 and 7e-3.
MIXTURE_TOLERANCES = {"tree-sample": 1e-3, "stochastic-maps": 3e-2}
MAX_STANDARD_ERRORS = 5  # of the difference between two Monte Carlo estimates
FRESH_SEED, FRESH_DRAWS = 2, 1000  # The records have another seed, so these tests do not rely on the random stream.
RECORDS = {name: results.read_record(name) for name in CASES if results.get_json_path(name).exists()}


def list_recorded_results(functions):
    return [(name, key) for name, record in RECORDS.items() for key in functions if key in record]


def flatten_json(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    leaves = {key: leaf for label, item in items for key, leaf in flatten_json(item, f"{path}/{label}").items()}
    return leaves or {path: "<empty>"}


def assert_matches_record(actual, recorded, tolerance):
    """Floats are compared within `tolerance`, and everything else exactly."""
    expected = {
        path: pytest.approx(leaf, rel=tolerance, abs=tolerance / 10) if isinstance(leaf, float) else leaf
        for path, leaf in flatten_json(recorded).items()
    }
    assert flatten_json(results.convert_to_json(actual)) == expected


def assert_within_monte_carlo_error(actual, expected, label):
    """`actual` and `expected` are each an estimate and its standard error."""
    tolerance = MAX_STANDARD_ERRORS * np.hypot(actual[1], expected[1]) + EXACT_TOLERANCE
    assert np.isfinite(tolerance), label
    assert actual[0] == pytest.approx(expected[0], abs=tolerance), label


@cache
def open_recorded_fit(name):
    return ou.open_fit(results.get_fit_path(name))


def test_cases_and_records_correspond():
    expected = {path for name in CASES for path in (results.get_fit_path(name), results.get_json_path(name))}
    assert set(results.RECORD_DIRECTORY.iterdir()) == expected


def test_recording_refuses_to_overwrite(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "RECORD_DIRECTORY", tmp_path)
    (tmp_path / "bm.json").write_text("{}")
    with pytest.raises(FileExistsError, match=r"bm\.json"):
        record_case("bm")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"bm.json": "{}"}


@pytest.mark.parametrize(("name", "key"), list_recorded_results(results.FIT_RESULTS))
def test_reopened_fit_matches_record(name, key):
    assert_matches_record(results.FIT_RESULTS[key](open_recorded_fit(name)), RECORDS[name][key], EXACT_TOLERANCE)


@pytest.mark.parametrize(("name", "key"), list_recorded_results(["priors", "loglik"]))
def test_hypothesis_matches_record(name, key):
    actual = (results.CASE_RESULTS | results.LIKELIHOOD_RESULTS)[key](CASES[name])
    assert_matches_record(actual, RECORDS[name][key], EXACT_TOLERANCE)


@pytest.mark.parametrize("name", [name for name, record in RECORDS.items() if "fit_ml" in record])
def test_maximum_likelihood_matches_record(name):
    actual, expected = results.compute_maximum_likelihood(CASES[name]), dict(RECORDS[name]["fit_ml"])
    assert_matches_record(actual.pop("params"), expected.pop("params"), MIXTURE_TOLERANCES.get(name, OPTIMUM_TOLERANCE))
    assert_matches_record(actual, expected, OPTIMUM_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_evidence_of_reopened_fit_matches_record(name):
    actual, expected = open_recorded_fit(name).evidence, RECORDS[name]["saved_evidence"]
    assert_within_monte_carlo_error(actual, expected, "log evidence")
    assert expected[1] / 3 < actual.error < 3 * expected[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_fresh_fit_matches_reference_posterior(name):
    fit, record = results.sample_posterior(CASES[name], seed=FRESH_SEED, draws=FRESH_DRAWS), RECORDS[name]
    means = results.compute_posterior_means(fit)
    assert means.keys() == record["reference_means"].keys()
    comparisons = {label: (means[label], expected) for label, expected in record["reference_means"].items()}
    comparisons["log evidence"] = fit.evidence, record["reference_evidence"]
    for label, (actual, expected) in comparisons.items():
        # Half the reference's draws should give 1.4 times its error. Without a cap, poor mixing would pass.
        assert_within_monte_carlo_error((actual[0], min(actual[1], 4 * expected[1])), expected, label)
