import dense_reference
import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou


@pytest.mark.parametrize("unit", [1e-6, 1, 1e9])
def test_trend_equals_gls_on_tip_depths(unit):
    rng = np.random.default_rng(3)
    tree = dense_reference.make_edge_case_tree(rng, tips=30)
    tree = ou.Tree(tree.parent, unit * tree.length, tree.tips)
    brownian_cov = dense_reference.compute_tip_moments(
        ou.load(tree, pd.Series(range(30), tree.tips)), None, "free", sigma2=1, x0=0
    )[1]
    y = rng.multivariate_normal(3 * np.diag(brownian_cov) / unit, brownian_cov / unit) + rng.normal(0, 0.1, 30)
    data = ou.load(tree, pd.DataFrame({"y": y, "se": 0.1}, tree.tips), "y", se="se")
    fit = ou.fit_ml(data, ou.BM(trend=True))
    cov = fit.params["sigma2"] * brownian_cov + 0.01 * np.eye(30)
    design = np.c_[np.ones(30), np.diag(brownian_cov) / unit]
    x0, trend = np.linalg.solve(design.T @ np.linalg.solve(cov, design), design.T @ np.linalg.solve(cov, y))
    assert (fit.params["x0"], fit.params["trend"] * unit) == pytest.approx((x0, trend), rel=1e-6)
    assert fit.loglik == pytest.approx(dense_reference.compute_log_density(y, design @ [x0, trend], cov))
    assert fit.k == 3


def test_trend_is_reported_unidentifiable_without_fossils():
    data = ou.example("flower")
    fit = ou.fit_ml(data, ou.BM(trend=True))
    assert fit.loglik == pytest.approx(ou.fit_ml(data, ou.BM()).loglik, abs=1e-4)
    assert "Without fossils a trend cannot be told from the root" in " ".join(repr(fit).split())
