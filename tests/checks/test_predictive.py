"""Leave-one-out and leave-clade-out cross-validation."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import norm

import ou_pymc as ou
from ou_pymc.checks.held_out import build_batches, compute_refit_budgets, estimate_pointwise_densities, refit_loo_terms
from ou_pymc.checks.predictive import build_clade_folds, leave_clades_out, leave_one_out

FIT_OPTIONS = {"seed": 1, "progress": False}


def test_refit_budget_decreases_with_sweep_count(flower):
    fit = ou.fit(flower, ou.Shifts(), draws=20, tune=20, **FIT_OPTIONS)
    long_fit = replace(fit, sample=replace(fit.sample, stats={"sweeps": np.full((4, 20), 512)}))
    assert (compute_refit_budgets(fit), compute_refit_budgets(long_fit)) == ((20, 20), (20, 3))


@pytest.mark.parametrize("shape", ["yule", "ladder", "polytomous"])
def test_refit_batches_exclude_close_relatives(shape):
    tree = ou.random_tree(300, seed=1, shape=shape)
    nodes = np.random.default_rng(1).permutation(tree.tip_nodes)[:40]
    pointwise_log_likelihood = np.zeros((10, 40))

    def get_ancestors(node):
        return {node} | get_ancestors(tree.parent[node]) if node >= 0 else set()

    def count_separating_lineages(a, b):
        return sum(tree.num_children[tree.parent[node]] - 1 for node in get_ancestors(a) ^ get_ancestors(b))

    batches = build_batches(tree, nodes, pointwise_log_likelihood, 5, 40)
    assert sorted(index for batch in batches for index in batch) == list(range(40))
    assert max(map(len, batches)) == 5
    assert min(count_separating_lineages(*pair) for batch in batches for pair in combinations(nodes[batch], 2)) >= 16
    assert build_batches(tree, nodes, pointwise_log_likelihood, 5, 2) == batches[:2]
    assert build_batches(tree, nodes, pointwise_log_likelihood, 0, 3) == [[0], [1], [2]]


@pytest.mark.parametrize(("deviations", "refits"), [(2, 1), (5, 4)])
def test_distant_species_share_refit_unless_their_densities_would_change(deviations, refits):
    """Only sigma2 is free, so quadrature is exact. Four species are displaced by `deviations` standard deviations."""
    tree = ou.random_tree(1000, seed=2)
    hypothesis = ou.BM(noise=False, priors={"x0": 0.0}, defaults=ou.DefaultPriors(spread=1))
    data = ou.Dataset.from_arrays(tree, np.zeros(1000))
    values = hypothesis.simulate(data, seed=1, sigma2=1, x0=0).to_numpy(copy=True)
    outlier_indices = np.array([50, 300, 600, 900])
    values[outlier_indices] += deviations * np.sqrt(2 * tree.length[tree.tip_nodes[outlier_indices]])
    data, grid = data.with_values(values), np.linspace(-0.3, 0.3, 40)

    def compute_log_evidence(subset):
        return logsumexp(
            [hypothesis.loglik(subset, x0=0, sigma2=np.exp(2 * x)) for x in grid] + norm.logpdf(grid, 0, 1.5)
        )

    expected = [compute_log_evidence(data) - compute_log_evidence(data.drop(data.species[i])) for i in outlier_indices]
    fit = ou.fit(data, hypothesis, **FIT_OPTIONS)
    assert len(refit_loo_terms(fit, outlier_indices, 1)) == 4 // refits
    np.testing.assert_allclose(list(refit_loo_terms(fit, outlier_indices, refits).values()), expected, atol=0.1)


@pytest.mark.parametrize(
    "hypothesis",
    [ou.Shifts(), ou.OU("rafflesiaceae"), ou.Shifts(convergent=True)],
    ids=lambda hypothesis: hypothesis.label,
)
def test_warm_started_refit_matches_reliable_psis_estimate(flower, hypothesis):
    fit = ou.fit(flower, hypothesis, draws=500, tune=400, **FIT_OPTIONS)
    smoothed = leave_one_out(fit, 0)
    reliable_indices = np.argsort(smoothed.pareto_k)[[12]]
    assert estimate_pointwise_densities(fit, reliable_indices, 300)[0].log == pytest.approx(
        smoothed.elpd[reliable_indices[0]], abs=0.1
    )


@pytest.mark.slow
def test_held_out_densities_match_quadrature_with_outlier(flower):
    """With sigma2 the only unknown, the exact leave-out densities are ratios of integrals over it."""
    data = flower.with_values(flower.values + 25 * (np.arange(25) == 3))
    hypothesis = ou.BM(noise=False, priors={"x0": 2.0}, defaults=ou.DefaultPriors(centre=2, spread=2))
    fit, grid = ou.fit(data, hypothesis, **FIT_OPTIONS), np.linspace(-4, 5, 300)

    def compute_log_evidence(subset):
        logliks = [hypothesis.loglik(subset, x0=2, sigma2=4 * np.exp(2 * x) / data.tree.height) for x in grid]
        return logsumexp(logliks + norm.logpdf(grid, 0, 1.5))

    assert leave_one_out(fit, 0).unreliable[0] == 3
    refitted = leave_one_out(fit)
    assert refitted.unreliable.size == 0
    expected = [compute_log_evidence(data) - compute_log_evidence(data.drop(name)) for name in data.species]
    assert expected[3] == pytest.approx(-42.7, abs=0.1)
    np.testing.assert_allclose(refitted.elpd, expected, atol=0.15)
    expected_by_fold = [
        compute_log_evidence(data) - compute_log_evidence(data.drop([data.species[i] for i in fold]))
        for fold in build_clade_folds(data)
    ]
    np.testing.assert_allclose(leave_clades_out(fit), expected_by_fold, atol=0.15)
    comparison = ou.compare({"fixed root": fit, "free root": ou.fit(data, ou.BM(noise=False), **FIT_OPTIONS)}, refits=0)
    assert comparison.table.high_k.min() >= 1
    assert "Leave-one-out gives no verdict" in comparison.verdict
