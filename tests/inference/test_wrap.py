"""`wrap` accepts draws from `pm.sample` only if they come from the same model."""

import numpy as np
import pymc as pm
import pytest

import ou_pymc as ou

FIT_OPTIONS = {"seed": 1, "progress": False}
SAMPLE_OPTIONS = {"draws": 300, "chains": 2, "cores": 1, "random_seed": 1, "quiet": True}


@pytest.fixture(scope="module")
def sampled(flower):
    return pm.sample(model=ou.OU("rafflesiaceae").model(flower), **SAMPLE_OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"root": "optimum"}, {"defaults": ou.DefaultPriors(half_life=0.4)}])
def test_wrap_rejects_draws_from_other_root_or_priors(flower, sampled, changes):
    with pytest.raises(ou.InputError, match="another model"):
        ou.OU("rafflesiaceae", **changes).wrap(flower, sampled)


@pytest.mark.slow
def test_wrap_rejects_extended_model(flower):
    hypothesis = ou.OU("rafflesiaceae")
    with hypothesis.model(flower) as model:
        pm.Normal("fossil", model["theta"][0] + pm.Normal("bias", 0, 1), 0.1, observed=3.0)
        idata = pm.sample(**SAMPLE_OPTIONS)
    with pytest.raises(ou.InputError, match="also observed fossil"):
        hypothesis.wrap(flower, idata)
    del idata["observed_data"]
    with pytest.raises(ou.InputError, match="another model"):
        hypothesis.wrap(flower, idata)


@pytest.mark.slow
def test_wrap_accepts_float32_draws(flower, sampled):
    hypothesis = ou.OU("rafflesiaceae")
    float32_idata = sampled.map_over_datasets(
        lambda group: group.map(lambda a: a.astype("f4") if a.dtype == float else a)
    )
    assert hypothesis.wrap(flower, float32_idata).evidence.log == pytest.approx(
        hypothesis.wrap(flower, sampled).evidence.log, abs=1e-3
    )


@pytest.mark.slow
def test_wrap_checks_draws_without_log_density_against_posterior(flower, sampled):
    idata_without_stats = sampled.copy()
    del idata_without_stats["sample_stats"]
    np.testing.assert_allclose(
        ou.OU("rafflesiaceae").wrap(flower, idata_without_stats).idata.posterior.theta,
        idata_without_stats.posterior.theta,
    )
    with pytest.raises(ou.InputError, match="not from this model's posterior"):
        ou.OU("rafflesiaceae", defaults=ou.DefaultPriors(half_life=50, half_life_spread=0.3)).wrap(
            flower, idata_without_stats
        )
