"""Maximum likelihood and the stepwise search against brute force."""

import subprocess
import sys

import dense_reference
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize, minimize_scalar

import ou_pymc as ou
from ou_pymc.model.evaluation import evaluate_log_likelihood
from ou_pymc.search.search import PENALTIES, Searcher


def compute_dense_profile(y, design, cov):
    cholesky_factor = np.linalg.cholesky(cov)
    whitened_y, whitened_x = np.linalg.solve(cholesky_factor, y), np.linalg.solve(cholesky_factor, design)
    squares = np.sum((whitened_y - whitened_x @ np.linalg.lstsq(whitened_x, whitened_y)[0]) ** 2)
    return -0.5 * y.size * (np.log(2 * np.pi * squares / y.size) + 1) - np.log(np.diag(cholesky_factor)).sum()


def maximize_over_alpha(function, height):
    grid = np.linspace(np.log(1e-5), np.log(1e3), 40)
    best = np.argmax([function(np.exp(x) / height) for x in grid])
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, 39)]
    return -minimize_scalar(lambda x: -function(np.exp(x) / height), bounds=bounds, method="bounded").fun


@pytest.mark.parametrize("seed", range(8))
def test_maximum_matches_dense_scan(seed):
    rng = np.random.default_rng(seed)
    tree = dense_reference.make_edge_case_tree(rng, tips=16)
    data = dense_reference.make_random_data(tree, rng, se=False)
    painting = dense_reference.make_random_painting(tree, rng)
    root = ["stationary", "optimum"][seed % 2]
    hypothesis = ou.OU(painting, root=root, predictors=["x"])
    data = data.with_values(hypothesis.simulate(data, seed=seed, alpha=1, sigma2=1, theta=[0, 2, 4], beta=1))

    def compute_profile(alpha):
        moments = [
            dense_reference.compute_tip_moments(
                data, painting, root, alpha=alpha, sigma2=1, theta={r: float(r == k) for r in "ABC"}
            )
            for k in "ABC"
        ]
        return compute_dense_profile(
            data.values[data.observed],
            np.transpose([*(m for m, _ in moments), data.numeric("x")[data.observed]]),
            moments[0][1],
        )

    assert ou.fit_ml(data, hypothesis).loglik == pytest.approx(
        maximize_over_alpha(compute_profile, tree.height), abs=1e-3
    )


def test_maximum_over_paintings_matches_nelder_mead():
    data = ou.example("flower")
    hypothesis = ou.OU(data.draw_paintings("rafflesiaceae", 8, seed=1))
    fit = ou.fit_ml(data, hypothesis)
    start = [np.log(fit.params["alpha"]) + 0.3, np.log(fit.params["sigma2"]), 1, 5]
    optimum = minimize(
        lambda x: -hypothesis.loglik(data, alpha=np.exp(x[0]), sigma2=np.exp(x[1]), theta=x[2:]),
        start,
        method="Nelder-Mead",
    )
    assert fit.loglik == pytest.approx(-optimum.fun, abs=1e-3)


def test_profile_interval_limits_match_likelihood_threshold():
    data = ou.example("anoles")
    fit = ou.fit_ml(data, ou.OU("ecomorph"))
    intervals = fit.intervals()
    for side in ("lower", "upper"):
        for priors in ({"alpha": intervals[side]["alpha"]}, {"theta": {"Tw": intervals[side]["theta[Tw]"]}}):
            fixed = ou.fit_ml(data, ou.OU("ecomorph", priors=priors))
            assert (fit.loglik - fixed.loglik, fixed.k) == pytest.approx((1.9207, fit.k - 1), abs=2e-3)
    assert fit.surface().max().max() == pytest.approx(0, abs=1e-6)


def test_boundary_maximum_is_reported():
    fit = ou.fit_ml(ou.example("flower"), ou.OU(root="optimum"))
    assert "lower limit of alpha" in repr(fit)
    assert (fit.intervals().lower["alpha"], fit.intervals().upper["half_life"]) == (0, np.inf)


def test_maximum_likelihood_imports_neither_pymc_nor_arviz():
    script = """
import sys, ou_pymc as ou
print(ou.compare(ou.fit_ml(ou.example("flower"), {"BM": ou.BM(), "OU": ou.OU("rafflesiaceae")})).supported)
print(sorted({"pymc", "pytensor", "arviz_stats", "nutpie", "matplotlib", "scipy.stats"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split() == ["OU", "[]"]


@pytest.mark.slow
def test_guided_paintings_estimate_average_over_unguided_paintings():
    tree = ou.random_tree(14, seed=1)
    diet = np.array(list("aabbbaaccabbcc"))
    data = ou.load(tree, pd.DataFrame({"diet": diet, "y": np.sin(np.arange(14)) + 1.5 * (diet == "b")}, tree.tips), "y")
    guided = ou.OU(ou.Stochastic("diet", size=500), merge={"c": "a"})
    unguided = ou.OU(data.draw_paintings("diet", 20_000, seed=1), merge={"c": "a"}).classical(data)
    for alpha in (2, 6):
        params = {"alpha": alpha, "sigma2": alpha, "theta": {"a": 0, "b": 2}}
        exact = evaluate_log_likelihood(unguided, params)
        assert guided.loglik(data, **params) == pytest.approx(exact, abs=0.2)


@pytest.mark.slow
def test_insufficient_painting_count_is_reported():
    data, merge = ou.example("anoles"), {"CG": "TC", "GB": "TG", "Tr": "TG"}
    assert ou.fit_ml(data, ou.OU(ou.Stochastic("ecomorph", size=100), merge=merge)).effective_trees > 20
    assert "Too few paintings" in repr(ou.fit_ml(data, ou.OU(data.draw_paintings("ecomorph", 25, seed=1), merge=merge)))


@pytest.mark.parametrize("seed", range(3))
def test_search_result_is_local_optimum(seed):
    rng = np.random.default_rng(seed)
    data = dense_reference.make_random_data(dense_reference.make_edge_case_tree(rng, tips=14), rng, se=False)
    data = data.with_values(data.values + 6 * (np.arange(14) < 4))
    result = ou.search_shifts(data, "bic", max_shifts=3, test=False)
    searcher, y = Searcher(data, "bic", (np.log(1e-7), np.log(1e3))), data.values[data.observed]
    tree, covariances = searcher.tree, {}

    def compute_score(shifts):
        clade_masks = np.array([np.ones(data.n), *(np.isin(data.species, tree.clade(node)) for node in shifts)])
        if np.linalg.matrix_rank(clade_masks) < len(clade_masks):
            return np.inf

        def compute_profile(alpha):
            if alpha not in covariances:
                covariances[alpha] = dense_reference.compute_tip_moments(data, None, "optimum", alpha=alpha, sigma2=1)[
                    1
                ]
            return compute_dense_profile(y, clade_masks.T, covariances[alpha])

        return -2 * maximize_over_alpha(compute_profile, data.tree.height) + PENALTIES["bic"](len(shifts), data.n, 0)

    shift_nodes = [tree.mrca(tips) for tips in result.shifts]
    assert compute_score(shift_nodes) == pytest.approx(result.score, abs=2e-3)
    candidates = [[*shift_nodes, node] for node in range(1, tree.num_nodes)] if len(shift_nodes) < 3 else []
    for node in shift_nodes:
        other_shifts = [other for other in shift_nodes if other != node]
        candidates += [other_shifts, *([*other_shifts, other] for other in searcher.find_neighbours(node) if other)]
    assert min(map(compute_score, candidates)) > result.score - 2e-3
    assert result.painting().chosen_from_data


def test_search_allows_zero_shifts_and_uses_standard_errors():
    tree = ou.random_tree(60, seed=2)
    data = ou.Dataset.from_arrays(tree, np.zeros(60))
    data = data.with_values(ou.OU().simulate(data, seed=2, alpha=1, sigma2=1, theta=0))
    result = ou.search_shifts(data)
    assert result.shifts == []
    assert "No shift" in repr(result)
    is_outlier = np.arange(60) == 7
    assert ou.search_shifts(data.with_values(data.values + 8 * is_outlier), test=False).shifts == [(tree.tips[7],)]
    assert (
        ou.search_shifts(ou.Dataset.from_arrays(tree, data.values + 8 * is_outlier, se=0.01 + 8 * is_outlier)).shifts
        == []
    )


@pytest.mark.parametrize(("noise", "trend"), [(0.0, False), (0.3, False), (30.0, False), (3e4, False), (0.3, True)])
def test_noisy_brownian_maximum_matches_dense_scan(noise, trend):
    tree = ou.random_tree(60, seed=5)
    tree = ou.Tree(tree.parent, 7 * tree.length * (1 + 0.3 * trend * (np.arange(tree.num_nodes) % 3)), tree.tips)
    hypothesis, data = ou.BM(noise=True, trend=trend), ou.Dataset.from_arrays(tree, np.zeros(60))
    data = data.with_values(ou.BM().simulate(data, seed=3, sigma2=0.1, x0=2, noise=noise))
    fit = ou.fit_ml(data, hypothesis)
    brownian_cov, y = dense_reference.compute_tip_moments(data, None, "free", sigma2=1, x0=0)[1], data.values
    design = np.column_stack([np.ones(60), np.diag(brownian_cov)][: 1 + trend])
    (eigenvalues, eigenvectors) = np.linalg.eigh(brownian_cov)

    def compute_profile(ratio):
        whitening = (eigenvectors / np.sqrt(eigenvalues + ratio)).T
        squares = np.linalg.lstsq(whitening @ design, whitening @ y)[1][0]
        return -30 * (np.log(2 * np.pi * squares / 60) + 1) - 0.5 * np.log(eigenvalues + ratio).sum()

    assert fit.loglik == pytest.approx(max(map(compute_profile, np.exp(np.arange(-25, 25, 0.02)))), abs=1e-3)
    assert hypothesis.loglik(data, **fit.params) == pytest.approx(fit.loglik, abs=1e-8)
    boundary_logliks = {"noise": compute_profile(1e-12), "sigma2": compute_profile(1e12)}
    assert fit.boundary == {name: "lower" for name, end in boundary_logliks.items() if end > fit.loglik - 1e-4}
