"""Grouping of branches into the rows of `placements()`."""

import numpy as np
import pytest

import ou_pymc as ou

FIT_OPTIONS = {"seed": 1, "progress": False}


@pytest.mark.slow
def test_distinct_shifts_have_separate_rows(shared):
    data = ou.load(shared / "chelonia/tree.nwk", shared / "chelonia/traits.csv", "x")
    fit = ou.fit(data, ou.Shifts(expected=15, rates=0, noise=False, root="optimum"), **FIT_OPTIONS)
    rows = fit.placements()
    (decrease,) = rows[(rows.species > 130) & (rows["size"] < 0)].probability
    (increase,) = rows[rows.branches.str.contains("Chelonia_mydas|Dermochelys") & (rows.species == 7)].probability
    assert (increase, decrease) == pytest.approx((0.91, 0.69), abs=0.08)  # 0.54, and 0.15 on the branch above
    np.testing.assert_allclose(rows.shifts, rows.probability, atol=0.13)
    supported_count = (rows.probability >= 0.5).sum()
    assert f"0.5 or more: {supported_count}." in fit.shift_map.verdict
    assert fit.painting().num_changes == supported_count
