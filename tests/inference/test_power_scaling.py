"""ArviZ's power-scaling uses the joint likelihood or raises, for in-memory, copied and saved inference data."""

import arviz as az
import numpy as np
import pytest
import xarray as xr

import ou_pymc as ou


@pytest.fixture(scope="module")
def fit(flower):
    return ou.fit(flower, ou.OU(), seed=2, draws=500, chains=2, progress=False)


@pytest.fixture(scope="module")
def saved_path(fit, tmp_path_factory):
    fit.save(path := tmp_path_factory.mktemp("saved") / "fit.nc")
    return path


def compute_sensitivity(idata, group="likelihood"):
    return az.psense(idata, var_names=["half_life"], group=group)["half_life"].item()


def test_copies_scale_the_joint_likelihood(fit, saved_path, tmp_path):
    idata = fit.idata
    joint = idata.sample_stats.joint_log_likelihood.to_dataset()
    expected = compute_sensitivity(xr.DataTree.from_dict({"posterior": idata.posterior, "log_likelihood": joint}))
    idata.to_netcdf(tmp_path / "groups.nc", engine="h5netcdf")
    rebuilt = xr.DataTree.from_dict(idata.to_dict())
    for copy in (idata, rebuilt, az.from_netcdf(tmp_path / "groups.nc"), ou.open_fit(saved_path).idata):
        assert compute_sensitivity(copy) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:Storing the log_likelihood")
def test_saved_file_supports_loo_and_rejects_likelihood_scaling(fit, saved_path):
    saved = az.from_netcdf(saved_path)
    with pytest.raises(TypeError, match="log likelihood not found"):
        compute_sensitivity(saved)
    np.testing.assert_allclose(az.loo(saved, pointwise=True).elpd_i, az.loo(fit.idata, pointwise=True).elpd_i)
    assert compute_sensitivity(saved, "prior") == pytest.approx(compute_sensitivity(fit.idata, "prior"))


def test_psense_plot_works_without_alpha_variable(fit):
    with pytest.raises(ValueError, match="alpha"):
        az.plot_psense_dist(fit.idata, backend="none")
    idata = fit.idata.copy()
    del idata.posterior["alpha"]
    assert "half_life" in az.plot_psense_dist(idata, backend="none").data
    assert "alpha" in fit.idata.posterior
