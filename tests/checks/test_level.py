"""Adequacy checks of the trait's overall mean (the `level` statistic)."""

import dense_reference
import numpy as np
import pymc as pm
import pytest

import ou_pymc as ou

FIT_OPTIONS = {"seed": 1, "progress": False}


@pytest.mark.slow
def test_adequacy_reports_theta_prior_that_conflicts_with_data(antlers):
    hypothesis = ou.OU(predictors=["skull"], priors={"theta": pm.Normal.dist(-1.25, 0.75)})
    result = ou.adequacy(ou.fit(antlers, hypothesis, **FIT_OPTIONS))
    assert list(result.table.index[~result.table.ok]) == ["prior on theta"]
    assert result.table.observed["prior on theta"] == pytest.approx(-15.7, abs=0.7)
    assert "skull = 0" in result.verdict
    assert "skull = 0" in " ".join(repr(hypothesis.describe(antlers)).split())
    assert ou.adequacy(ou.fit(antlers, hypothesis.with_priors(theta=pm.Normal.dist(-15, 2)), **FIT_OPTIONS)).ok


def test_level_statistic_equals_standardized_mean_residual(flower):
    params = {"alpha": 0.02, "sigma2": 0.05, "theta": -3.0}
    mean, cov = dense_reference.compute_tip_moments(flower, **params)
    weights = np.linalg.solve(cov, np.ones(25))
    level = weights @ (flower.values - mean) / np.sqrt(weights.sum())
    assert ou.contrast_statistics(flower, ou.OU(), **params)["level"] == pytest.approx(level, rel=1e-3)
    result = ou.adequacy(ou.fit_ml(flower, ou.OU(priors={"alpha": 0.02, "sigma2": 0.05, "theta": -3.0})))
    assert not result.table.ok["level"]
