"""Files that commit d077a7d wrote, from the cases of the same names in `recorded/`. They are never regenerated.

`test_saved.py` also checks the posterior, the priors and the joint likelihood of each fit.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from recorded.cases import CASES, build_two_trait_model

import ou_pymc as ou

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
STUDY_DIRECTORY = SAVED_DIRECTORY / "format-2-study"


@pytest.mark.parametrize(
    "name", ["latent-predictor", "tracked-predictor", "slope-shifts", "traits-history", "traits-custom"]
)
def test_release_fit_keeps_its_data_and_pointwise_likelihood(name):
    path, case = SAVED_DIRECTORY / f"format-2-{name}.nc", CASES[name]
    fit, stored = ou.open_fit(path), xr.load_datatree(path, engine="h5netcdf")
    assert fit.label == case.hypothesis.label
    np.testing.assert_array_equal(fit.data.values, case.data.values)
    np.testing.assert_array_equal(fit.data.se, case.data.se)
    np.testing.assert_allclose(fit.log_pointwise, stored["log_likelihood"].y)
    for table in (fit.predict(), fit.ancestors()):
        assert len(table) > 0
        assert np.isfinite(table[["mean", "sd"]]).all(axis=None)


def test_release_custom_fit_accepts_its_build_function():
    path = SAVED_DIRECTORY / "format-2-traits-custom.nc"
    fit, stored = ou.open_fit(path, build=build_two_trait_model), xr.load_datatree(path, engine="h5netcdf")
    np.testing.assert_allclose(fit.log_joint, stored["sample_stats"].joint_log_likelihood)


def test_release_study_opens_whole():
    study = ou.Study(ou.read_results(STUDY_DIRECTORY))
    assert study.table.shape == (6, 24)
    assert study.wins.OU3.tolist() == pytest.approx([0.95, 0.95, 0.1])


def test_release_study_resumes(tmp_path):
    output_directory = shutil.copytree(STUDY_DIRECTORY, tmp_path / "study")
    max(output_directory.glob("part-*")).unlink()
    study = ou.study(triples=3, paintings=1, subtrees=2, datasets=10, seed=0, workers=1, out=output_directory)
    pd.testing.assert_frame_equal(study.table, ou.read_results(STUDY_DIRECTORY))
