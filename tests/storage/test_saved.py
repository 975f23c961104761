"""Saved fits and study results. The files in `saved/` are never regenerated: every later version must open them."""

import json
import subprocess
import sys
from pathlib import Path

import arviz as az
import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import ou_pymc as ou
from ou_pymc.pymc_ops.arguments import evaluate_constant
from ou_pymc.storage.distributions import from_record, to_record

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


@pytest.fixture(scope="module")
def fit():
    return ou.fit(ou.example("flower"), ou.OU("rafflesiaceae"), seed=1, draws=200)


@pytest.mark.slow
@pytest.mark.parametrize(
    "hypothesis",
    [
        ou.OU("ecomorph", merge={"CG": "=crown/<b>"}, vary=["sigma2"], noise=True, predictors=["SVL"]),
        ou.OU(ou.Stochastic("ecomorph", size=3)),
        ou.Shifts(3),
        ou.BM(
            priors={"x0": pm.Truncated.dist(pm.StudentT.dist(3, mu=0, sigma=1), -2, 2), "sigma2": pm.Gamma.dist(2, 100)}
        ),
    ],
    ids=lambda hypothesis: hypothesis.label,
)
def test_reopened_fit_gives_identical_checks(hypothesis, tmp_path):
    data = ou.example("anoles")
    fit = ou.fit(data.drop(data.species[0]), hypothesis, seed=1, draws=100)
    fit.save(tmp_path / "fit.nc")
    restored = ou.open_fit(tmp_path / "fit.nc")
    assert (repr(restored), repr(restored.data)) == (repr(fit), repr(fit.data))
    assert restored.evidence == fit.evidence
    pd.testing.assert_frame_equal(restored.data.table, fit.data.table)
    for check in (ou.adequacy, ou.sensitivity, ou.identifiability):
        pd.testing.assert_frame_equal(check(restored).table, check(fit).table)
    pd.testing.assert_frame_equal(restored.predict(), fit.predict())
    assert ou.compare({"a": fit, "b": restored}, refits=0).table.elpd_loo[["a", "b"]].nunique() == 1
    np.testing.assert_array_equal(az.from_netcdf(tmp_path / "fit.nc").posterior.sigma2, fit.idata.posterior.sigma2)


def test_interrupted_save_preserves_existing_file(fit, tmp_path, monkeypatch):
    path = tmp_path / "fit.nc"
    fit.save(path)
    original_bytes = path.read_bytes()

    def write_and_interrupt(self, content):
        self.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_bytes", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit.save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (original_bytes, [path])


def test_open_fit_rejects_invalid_files(fit, tmp_path):
    fit.save(tmp_path / "whole.nc")
    (tmp_path / "cut.nc").write_bytes((tmp_path / "whole.nc").read_bytes()[:5000])
    fit.idata.to_netcdf(tmp_path / "plain.nc", engine="h5netcdf")
    future_format = fit.idata.copy()
    future_format.attrs["ou_pymc_format"] = 99
    future_format.to_netcdf(tmp_path / "later.nc", engine="h5netcdf")
    for name, message in (
        ("cut", "not a readable"),
        ("absent", "not a readable"),
        ("plain", "ArviZ"),
        ("later", "Upgrade"),
    ):
        with pytest.raises(ou.InputError, match=message):
            ou.open_fit(tmp_path / f"{name}.nc")


@pytest.mark.parametrize("name", sorted(path.name for path in SAVED_DIRECTORY.glob("*.nc")))
def test_archived_fits_load_completely(name, tmp_path):
    fit, stored = ou.open_fit(SAVED_DIRECTORY / name), xr.open_datatree(SAVED_DIRECTORY / name, engine="h5netcdf")
    for group in {"posterior", "log_likelihood", "observed_data"} & set(stored.children):
        expected = stored[group].to_dataset()
        xr.testing.assert_allclose(fit.idata[group].to_dataset()[list(expected)], expected)
    assert str(fit.settings.seed) == stored.attrs["seed"]
    if "log_prior" in stored:  # The saved priors apply, even if the defaults have changed.
        np.testing.assert_allclose(fit.log_prior, stored["log_prior"].joint)
    if not fit.prior_only:
        np.testing.assert_allclose(fit.log_joint, stored["sample_stats"].joint_log_likelihood)
    fit.save(tmp_path / name)
    assert repr(ou.open_fit(tmp_path / name)) == repr(fit)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("format-1-ou.nc", '"OU"', '"eval"'),
        ("format-1-ou.nc", '"root"', '"stem"'),
        ("format-2-ou.nc", '"OU"', '"Martian"'),
        ("format-2-ou.nc", '["version", 1]', '["version", 99]'),
        ("format-2-ou.nc", '["settings", {"seed"', '["os.system", {"seed"'),
        ("format-2-ou.nc", '"array"', '"pickle"'),
        ("format-2-ou.nc", '["alpha", {', '["omega", {'),
        ("format-2-ou.nc", '"Gamma"', '"sample"'),
    ],
)
def test_unknown_record_raises_input_error(name, old, new, tmp_path):
    tree = xr.load_datatree(SAVED_DIRECTORY / name, engine="h5netcdf")
    group = tree["ou_pymc"].to_dataset()
    text = group.record.values.tobytes().decode()
    assert old in text
    changed = np.frombuffer(text.replace(old, new).encode(), np.uint8)
    tree["ou_pymc"] = group.drop_vars("record").assign(record=("record_index", changed))
    tree.to_netcdf(tmp_path / name, engine="h5netcdf")
    with pytest.raises(ou.InputError, match="damaged, or from a later"):
        ou.open_fit(tmp_path / name)


def test_archived_study_results_load_completely():
    study = ou.Study(ou.read_results(SAVED_DIRECTORY / "format-1-study"))
    assert (len(study.table), len(study.wins)) == (6, 3)


@pytest.mark.slow
def test_fit_with_user_priors_unpickles_in_another_process(tmp_path):
    fit = ou.fit(ou.example("flower"), ou.BM(priors={"sigma2": pm.Gamma.dist(2, 100)}), seed=1, draws=100)
    (tmp_path / "fit").write_bytes(cloudpickle.dumps(fit))
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).evidence.log)"
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "fit"], capture_output=True, text=True, check=True
    )
    assert float(process.stdout) == pytest.approx(fit.evidence.log)


@pytest.mark.parametrize(
    "dist",
    [
        pm.Exponential.dist(3),
        pm.Normal.dist(1, tau=4),
        pm.LogitNormal.dist(0.3, 2),
        pm.HalfStudentT.dist(3, 2),
        pm.Truncated.dist(pm.Gamma.dist(2, 3), upper=3),
        pm.NormalMixture.dist([0.3, 0.7], [0, 1], [1, 2]),
        pm.MvNormal.dist([0, 1], [[1, 0.2], [0.2, 1]]),
    ],
)
def test_priors_round_trip_through_records(dist):
    restored, point = from_record(json.loads(json.dumps(to_record(dist)))), np.array([0.2, 0.7])
    np.testing.assert_allclose(
        evaluate_constant(pm.logp(restored, point)), evaluate_constant(pm.logp(dist, point)), rtol=1e-6
    )
