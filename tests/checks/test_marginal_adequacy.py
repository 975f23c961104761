"""Adequacy of models whose latent shifts, jumps and rates can absorb a data error."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import scipy

import ou_pymc as ou
from ou_pymc.latent.optima.statistics import draw_optimum_indices
from ou_pymc.latent.shifts.statistics import compute_rank_correlations

TREE = ou.random_tree(100, seed=11)
TEMPLATE_DATA = ou.Dataset.from_arrays(TREE, np.zeros(100))
UNIT_ERROR, OUTLIER, SECOND_OUTLIER = np.log(1000), TREE.tips[17], TREE.tips[70]


def simulate_brownian(seed):
    return ou.BM().simulate(TEMPLATE_DATA, seed=seed, sigma2=1 / TREE.height, x0=0)


def make_table():
    """`y`, a trait `z` that is correlated with it, and a `response` to a predictor `x` with a wide range."""
    y, independent, x = simulate_brownian(1), simulate_brownian(2), 5 * simulate_brownian(3)
    columns = {"y": y, "z": 0.6 * y + 0.8 * independent, "x": x, "x_se": 0.1, "response": 2 * x + y}
    return pd.DataFrame(columns, pd.Index(TREE.tips, name="species"))


def fit_table(table, hypothesis, trait="y", **options):
    data = ou.load(TREE, table, trait, **options)
    return ou.fit(data, hypothesis, seed=1, chains=2, draws=200, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hypothesis", "trait", "options"),
    [
        pytest.param(ou.VariableRates(), "y", {}, id="VariableRates"),
        pytest.param(ou.Shifts(), "y", {}, id="Shifts"),
        pytest.param(ou.VariableRates(predictors="x"), "response", {}, id="predictor"),
        pytest.param(ou.VariableRates(predictors="x"), "response", {"se": {"x": "x_se"}}, id="latent predictor"),
        pytest.param(ou.Shifts(predictors="x", vary="beta"), "response", {}, id="slope shifts"),
        pytest.param(ou.Shifts(convergent=True), "y", {}, id="convergent"),
        pytest.param(ou.VariableRates(), ["y", "z"], {}, id="multivariate VariableRates"),
        pytest.param(ou.Shifts(), ["y", "z"], {}, id="multivariate Shifts"),
    ],
)
def test_unit_error_fails_and_names_the_species(hypothesis, trait, options):
    table = make_table()
    assert ou.adequacy(fit_table(table, hypothesis, trait, **options)).ok
    table.loc[OUTLIER, ["z", "response"] if isinstance(trait, list) else trait] += UNIT_ERROR
    result = ou.adequacy(fit_table(table, hypothesis, trait, **options))
    assert not result.ok
    assert f"Outlying species: {OUTLIER}." in result.verdict
    assert not result.table.ok["tip jump"] and result.outliers.z[OUTLIER] > 5


def test_two_unit_errors_do_not_mask_each_other():
    table = make_table()
    table.loc[[OUTLIER, SECOND_OUTLIER], "y"] += [UNIT_ERROR, -UNIT_ERROR]
    result = ou.adequacy(fit_table(table, ou.VariableRates()))
    assert not result.ok
    assert np.sign(result.outliers.z).to_dict() == {OUTLIER: 1, SECOND_OUTLIER: -1}


@pytest.mark.slow
def test_outlier_is_identified_with_missing_values():
    table = make_table()
    table.loc[OUTLIER, "z"] += UNIT_ERROR
    table.iloc[[0, 5, 40], 0] = table.iloc[[0, 3, 9], 1] = np.nan
    result = ou.adequacy(fit_table(table, ou.VariableRates(), ["y", "z"]))
    assert not result.ok and list(result.outliers.index) == [OUTLIER]
    assert result.table["worst in"]["tip jump"].startswith("z")


@pytest.mark.parametrize("hypothesis", [ou.VariableRates(), ou.Shifts()], ids=lambda hypothesis: hypothesis.label)
def test_unlogged_trait_fails_and_advises_the_logarithm(hypothesis):
    table = make_table()
    table["y"] = np.exp(table.y / table.y.std())
    result = ou.adequacy(fit_table(table, hypothesis))
    assert not result.ok and "log=True" in result.advice[-1]
    assert not result.table.ok["mean-variance"]


@pytest.fixture(scope="module")
def jump_fit():
    values = ou.VariableRates().simulate(TEMPLATE_DATA, seed=5, sigma2=1 / TREE.height, x0=0, jump_sd=3)
    return fit_table(make_table().assign(y=values), ou.VariableRates())


def test_adequacy_accepts_jumps_simulated_from_the_model(jump_fit):
    assert jump_fit.rows["n_jumps"].mean() > 5
    assert ou.adequacy(jump_fit).ok


def test_redrawn_events_follow_the_fitted_prior(jump_fit):
    draws, branch_count = jump_fit.thinned(8000), TREE.num_nodes - 1
    redrawn = jump_fit.model.redraw_events(draws, np.random.default_rng(0))
    has_jump = redrawn["shift_node"] >= 0
    frequencies = np.bincount(redrawn["shift_node"][has_jump])[1:] / 8000
    np.testing.assert_allclose(frequencies, np.full(branch_count, 0.05), atol=0.01)
    assert (redrawn["shift_size"] / draws["jump_sd"][:, None])[has_jump].std() == pytest.approx(1, abs=0.01)
    # The beta prior has shapes 1/2 and (branch_count / 2 - 1) / 2, and is updated by each draw's count.
    expected = branch_count * (0.5 + (draws["rate_node"] >= 0).sum(1).mean()) / (1.25 * branch_count)
    assert (redrawn["rate_node"] >= 0).sum(1).mean() == pytest.approx(expected, rel=0.05)


def test_redrawn_optima_follow_the_fitted_prior():
    fit = fit_table(make_table(), ou.Shifts(), ["y", "z"])
    draws = fit.thinned(4000)
    draws = {**draws, "optimum": draws["optimum"] + 1e4}  # Optima this distant leave the fitted scale as it is.
    matrices = fit.model.likelihood.compute_matrices(draws)
    redrawn = fit.model.redraw_events(draws, np.random.default_rng(0))
    shift_scales = matrices.shift_scales[..., None, None]
    covariances = shift_scales[:, 0] * matrices.sigma2[:, 0] + shift_scales[:, 1] * matrices.noise
    whitened = np.linalg.solve(np.linalg.cholesky(covariances), (redrawn["optimum"][:, 1:] - matrices.theta).mT)
    np.testing.assert_allclose(np.mean(whitened @ whitened.mT, axis=0) / whitened.shape[2], np.eye(2), atol=0.03)
    np.testing.assert_array_equal(redrawn["optimum"][:, 0], draws["optimum"][:, 0])


def test_shift_can_take_any_optimum_except_the_ancestral_one():
    tree = ou.Tree.from_newick("(((a:1,b:1):1,c:2):1,d:3);")
    nodes = np.tile([tree.mrca(["a", "c"]), tree.mrca(["a"]), tree.mrca(["d"]), -1], (8000, 1))
    indices = draw_optimum_indices(tree.clade_end, nodes, np.full(8000, 3), np.random.default_rng(0))
    # Of 3 optima, a has the root's (0) or the third (2); d has that of a's ancestor (1) or the third (2 or 3).
    expected = dict.fromkeys([(1, 0, 1, -1), (1, 0, 3, -1), (1, 2, 1, -1), (1, 2, 2, -1)], 0.25)
    counts = Counter(map(tuple, indices.tolist()))
    assert {key: count / 8000 for key, count in counts.items()} == pytest.approx(expected, abs=0.02)


def compute_reference_contrasts(tree, values, noise):
    """Felsenstein's recursion over the species in `values`: (difference, variance, midpoint) per contrast."""
    rows = []

    def visit(node):
        if tree.clade_size[node] == 1:
            (name,) = tree.clade(node)
            return (values[name], noise + tree.length[node], [values[name]]) if name in values else None
        children = [child for child in map(visit, np.flatnonzero(tree.parent == node)) if child]
        if len(children) < 2:
            return next(((x, v + tree.length[node], tips) for x, v, tips in children), None)
        (x1, v1, tips1), (x2, v2, tips2) = children
        rows.append((x1 - x2, v1 + v2, (np.mean(tips1) + np.mean(tips2)) / 2))
        return (x1 * v2 + x2 * v1) / (v1 + v2), v1 * v2 / (v1 + v2) + tree.length[node], tips1 + tips2

    visit(0)
    return np.array(rows).T


def test_marginal_statistics_equal_a_dense_reference(jump_fit):
    draw, values = jump_fit.thinned(1), pd.Series(jump_fit.data.values, TREE.tips)
    noise = (draw["noise"] / draw["sigma2"]).item()
    differences, variances, levels = compute_reference_contrasts(TREE, values, noise)
    correlation = scipy.stats.spearmanr(differences**2 / variances, levels).statistic

    membership = np.array([np.isin(TREE.tips, TREE.clade(node)) for node in range(TREE.num_nodes)])
    covariance = pd.DataFrame(membership.T * TREE.length @ membership + noise * np.eye(100), TREE.tips, TREE.tips)
    removed_residuals, ratios = [], []
    for _ in range(3):
        precision = np.linalg.inv(covariance.loc[values.index, values.index])
        variances = 1 / np.diag(precision)
        residuals = precision @ (values - draw["x0"].item()) * variances
        index = np.argmax(residuals**2 / (variances + variances.mean()))
        removed_residuals.append(abs(residuals[index]))
        values = values.drop(values.index[index])
        ratios.append(min(removed_residuals) / np.linalg.norm(compute_reference_contrasts(TREE, values, noise)[0]))
    actual = jump_fit.model.compute_marginal_statistics(draw).table.iloc[0]
    np.testing.assert_allclose(actual, [np.log(max(ratios)), correlation], rtol=1e-8)


def test_rank_correlations_average_ties():
    first, second = np.random.default_rng(0).integers(5, size=(2, 6, 30)).astype(float)
    expected = [scipy.stats.spearmanr(*rows).statistic for rows in zip(first, second, strict=True)]
    np.testing.assert_allclose(compute_rank_correlations(first, second), expected, atol=1e-12)
