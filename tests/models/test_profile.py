"""Profile-likelihood intervals."""

import numpy as np
import pytest

import ou_pymc as ou

FIT_OPTIONS = {"seed": 1, "progress": False}


@pytest.mark.parametrize("trait", ["gape", "buccal"])
def test_finite_profile_limits_match_likelihood_threshold(shared, trait):
    data = ou.load(shared / "sunfish/tree.nwk", shared / "sunfish/traits.csv", trait)
    hypothesis = ou.OU(ou.read_painting(shared / "sunfish/feeding.simmap"), root="optimum", vary=["sigma2", "alpha"])
    fit = ou.fit_ml(data, hypothesis)
    limits = fit.intervals()[["lower", "upper"]].stack()
    loglik_differences = {}
    for (row, side), value in limits[np.isfinite(limits) & (limits != 0)].items():
        name, _, regime = row.rstrip("]").partition("[")
        loglik_differences[row, side] = (
            fit.loglik - ou.fit_ml(data, hypothesis.with_priors(**{name: {regime: value}})).loglik
        )
    assert len(loglik_differences) >= 6
    assert loglik_differences == pytest.approx(dict.fromkeys(loglik_differences, 1.9207), abs=0.01)
