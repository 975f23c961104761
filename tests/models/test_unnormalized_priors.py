"""The evidence under priors that do not integrate to 1, and standard errors that a `Custom` model ignores."""

import warnings

import numpy as np
import pymc as pm
import pytest
from pymc.distributions import transforms
from scipy import special, stats

import ou_pymc as ou
from ou_pymc.errors import Unsupported
from ou_pymc.pymc_ops.normalization import integrate_density

FIT_OPTIONS = {"seed": 1, "progress": False}
GRID = np.linspace(-15, 15, 30001)


def make_hypothesis(make_theta, get_se=lambda data: None):
    def build(data):
        with pm.Model() as model:
            process = {"alpha": 0.05, "sigma2": 0.1, "theta": make_theta()}
            ou.OrnsteinUhlenbeck("y", data.tree, **process, se=get_se(data), observed=data.values)
        return model

    return ou.Custom(build)


def integrate_evidence(data, log_prior):
    covariance = ou.OUCovariance(data.tree)(0.05, 0.1).eval(mode="FAST_COMPILE")
    log_likelihood = stats.multivariate_normal(cov=covariance).logpdf(data.values - GRID[:, None])
    return special.logsumexp(log_prior + log_likelihood) - special.logsumexp(log_prior)


def make_ordered_theta():
    """The maximum of 3 normals, beside a funnel that the normalizing constant does not depend on."""
    pm.Normal("funnel", 0, pm.LogNormal("funnel_sd", 0, 0.5), shape=2)
    return pm.Normal("t", 0, 2, shape=3, transform=transforms.ordered, initval=[-1, 0, 1])[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_theta", "log_prior"),
    [
        (make_ordered_theta, stats.norm.logpdf(GRID, 0, 2) + 2 * stats.norm.logcdf(GRID, 0, 2)),
        (
            lambda: pm.Uniform("t", -10, 10, default_transform=transforms.Interval(-1, 4)),
            stats.uniform.logpdf(GRID, -1, 5),
        ),
        (lambda: pm.CustomDist("t", logp=lambda value: -(value**2) / 8), stats.norm.logpdf(GRID, 0, 2)),
    ],
    ids=["ordered", "narrower interval", "CustomDist without its constant"],
)
def test_evidence_equals_quadrature(flower, make_theta, log_prior):
    evidence = ou.fit(flower, make_hypothesis(make_theta), **FIT_OPTIONS).evidence
    assert evidence.log == pytest.approx(integrate_evidence(flower, log_prior), abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("logp", [lambda value: 0 * value, lambda value: -pm.math.log(1 + value**2) / 2])
def test_improper_custom_distribution_has_no_evidence(flower, logp):
    fit = ou.fit(flower, make_hypothesis(lambda: pm.CustomDist("t", logp=logp)), **FIT_OPTIONS)
    with pytest.raises(Unsupported, match="prior on t may be improper"):
        _ = fit.evidence


def test_prior_draws_ignoring_transform_raise_unsupported(flower):
    hypothesis = make_hypothesis(lambda: make_ordered_theta() + pm.Bernoulli("switch", 0.5))
    with pytest.raises(Unsupported, match="switch is discrete"):
        ou.fit(flower, hypothesis, prior_only=True, draws=50, **FIT_OPTIONS)


@pytest.mark.parametrize(
    "prior",
    [
        pm.CustomDist.dist(logp=lambda value: 0 * value),
        pm.CustomDist.dist(logp=lambda value: -(value**2) / 2),
        pm.Mixture.dist([0.5, 0.5], [pm.Normal.dist(), pm.Flat.dist()]),
        pm.Censored.dist(pm.Normal.dist(), lower=0, upper=None),
    ],
    ids=["improper", "without its constant", "mixture with Flat", "censored"],
)
def test_builtin_hypothesis_has_no_evidence_under_unnormalized_prior(flower, prior):
    fit = ou.fit(flower, ou.OU(priors={"theta": prior}), draws=100, chains=2, **FIT_OPTIONS)
    with pytest.raises(Unsupported, match="prior on theta integrates to"):
        _ = fit.evidence


@pytest.mark.parametrize(
    "reference",
    [pm.Normal.dist([250, -3], [0.01, 1e4]), pm.Cauchy.dist(0, 1), pm.Gamma.dist(0.1, 1), pm.Uniform.dist(2, 3)],
)
def test_normalized_density_integrates_to_one(reference):
    np.testing.assert_allclose(integrate_density(reference), 1, atol=0.005)


@pytest.mark.parametrize(
    ("get_se", "is_ignored"),
    [
        (lambda data: None, True),
        (lambda data: pm.HalfNormal("noise", 1), True),
        (lambda data: data.se, False),
        (lambda data: pm.math.sqrt(data.se**2 + pm.HalfNormal("noise", 1) ** 2), False),
    ],
)
def test_ignored_standard_errors_are_reported(flower, get_se, is_ignored):
    data = ou.Dataset.from_arrays(flower.tree, flower.values, np.linspace(0.1, 0.3, flower.n))
    with warnings.catch_warnings(record=True, action="always") as caught:
        make_hypothesis(lambda: pm.Normal("t"), get_se).bind(data)
    assert any("se=data.se" in str(warning.message) for warning in caught) == is_ignored


def test_reopened_fit_reports_ignored_standard_errors(flower, tmp_path):
    data = ou.Dataset.from_arrays(flower.tree, flower.values, 0.2)
    with pytest.warns(UserWarning, match="se=data.se"):
        ou.fit(data, make_hypothesis(lambda: pm.Normal("t")), draws=200, **FIT_OPTIONS).save(tmp_path / "fit.nc")
    assert "se=data.se" in repr(ou.open_fit(tmp_path / "fit.nc"))
