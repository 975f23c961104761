"""The multivariate stepwise search: its score and its false-positive rate."""

import dense_reference
import numpy as np
import pandas as pd
import pytest
import scipy

import ou_pymc as ou
from ou_pymc.search.stepwise import Searcher, compute_multivariate_penalty


def simulate_brownian(seed, species_count, trait_count, shift=0):
    """Correlated traits, in which the first clade of four to eight species is displaced by `shift`."""
    rng, tree = np.random.default_rng(seed), ou.random_tree(species_count, seed=seed)
    values = np.zeros((tree.num_nodes, trait_count))
    for node in range(1, tree.num_nodes):
        values[node] = values[tree.parent[node]] + rng.normal(0, np.sqrt(tree.length[node] / tree.height), trait_count)
    nodes = np.flatnonzero(tree.parent > 0)  # a shift next to the root is equivalent to one on its sister branch
    clade = next(tips for tips in map(tree.clade, nodes) if 4 <= len(tips) <= 8)
    table = pd.DataFrame(values[tree.tip_nodes], tree.tips)
    table.loc[list(clade), 0] += shift
    table = (table @ rng.normal(size=(trait_count, trait_count))).add_prefix("trait")
    return ou.load(tree, table, list(table)), clade


def test_false_positive_rate_is_independent_of_trait_count():
    single, multiple = (
        np.mean([len(ou.search_shifts(simulate_brownian(seed, 36, count)[0], test=False).table) for seed in range(25)])
        for count in (1, 10)
    )
    assert multiple == pytest.approx(single, abs=0.6)


@pytest.mark.parametrize("seed", range(3))
def test_search_detects_true_shift_among_ten_traits(seed):
    data, clade = simulate_brownian(seed, 36, 10, shift=10)
    assert clade in ou.search_shifts(data, test=False).shifts


def test_penalty_equalizes_f_test_error_rates():
    species_count, trait_count, threshold = 30, 7, 2 * np.log(30)
    increments = np.diff([compute_multivariate_penalty(count, species_count, trait_count) for count in range(5)])

    def compute_error_rate(statistic, count):
        degrees_of_freedom = species_count - np.arange(1, 5) - count
        ratio = np.expm1(statistic / species_count) * degrees_of_freedom / count
        return scipy.stats.f.sf(ratio, count, degrees_of_freedom)

    np.testing.assert_allclose(
        compute_error_rate(threshold + increments, trait_count), compute_error_rate(threshold, 1)
    )


def test_score_and_screen_match_dense_deviance_at_reml_alpha():
    data, _ = simulate_brownian(5, 16, 3)
    data = data.with_values(data.values + np.random.default_rng(0).normal(0, 0.5, data.values.shape))
    searcher, tree = Searcher(data, "mbic", (np.log(1e-7), np.log(1e3))), data.tree

    def compute_dense_score(shifts):
        design = np.column_stack([np.isin(data.species, tree.clade(node)) for node in (0, *shifts)]).astype(float)

        def compute_deviances(log_eta):
            alpha = np.exp(log_eta) / tree.height
            factor = np.linalg.cholesky(
                dense_reference.compute_tip_moments(data.each[0], None, "optimum", alpha=alpha, sigma2=1)[1]
            )
            x, y = np.linalg.solve(factor, design), np.linalg.solve(factor, data.values)
            residuals = y - x @ np.linalg.lstsq(x, y)[0]
            log_rates = np.linalg.slogdet(2 * np.pi * np.e * residuals.T @ residuals / 16)[1]
            deviance = 16 * log_rates + 3 * 2 * np.log(factor.diagonal()).sum()
            return deviance, deviance - design.shape[1] * log_rates + 3 * np.linalg.slogdet(x.T @ x)[1]

        log_eta = scipy.optimize.minimize_scalar(lambda x: compute_deviances(x)[1], bounds=(-8, 5)).x
        return compute_deviances(log_eta)[0] + searcher.compute_penalty(
            len(shifts), 16, searcher.sum_log_group_sizes(shifts)
        )

    step = searcher.refit(tuple(tree.parent[tree.tip_nodes[[2, 12]]].tolist()))
    assert step.score == pytest.approx(compute_dense_score(step.shifts), abs=1e-3)
    screened = list(searcher.screen_changes(step, may_add=True))
    assert {len(shifts) for _, shifts in screened} == {1, 2, 3}
    for score, shifts in screened:
        assert score == pytest.approx(compute_dense_score(shifts), abs=0.1)
