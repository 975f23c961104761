"""The relaxed model against an enumeration of every placement of shifts."""

import itertools
import json
from dataclasses import replace

import dense_reference
import numpy as np
import pymc as pm
import pytest
from scipy.special import logsumexp

import ou_pymc as ou

SMALL_TREES = [
    "((a:1,b:0.6):1,(c:1.5,(d:0.5,e:0.5):1):0.5);",
    "(((a:1):0.3,b:1,c:0.2):0.5,(d:1,e:1):0,f:2);",
    "((a:1,b:1):1,c:2,(d:1,e:0.5,f:1,g:1):1);",
]
FIXED_PARAMS = {"alpha": 1.2, "sigma2": 0.3, "shift_sd": 2.0}
WIDE_PRIORS = ou.DefaultPriors(centre=0.5, spread=1, reach=1.5)


def make_small_data(index):
    tree = ou.Tree.from_newick(SMALL_TREES[index])
    values = np.array([2.5, 2.2, 0.1, -0.3, 0.2, np.nan, -1.5])[: tree.num_tips]
    return ou.Dataset.from_arrays(tree, values, se=0.1 * index)


def enumerate_shifts(data, root, alpha, expected=2):
    """Every placement, its log joint density with the data, and its covariance. The root optimum is N(0.5, 1.5)."""
    branch_count = data.tree.num_nodes - 1
    mean, cov = dense_reference.compute_tip_moments(data, None, root, alpha=alpha, sigma2=0.3, theta=0.5)
    columns = dense_reference.compute_shift_design(data, root, alpha)
    placements = np.array(list(itertools.product([0, 1], repeat=branch_count)))
    variances = np.column_stack([np.full(len(placements), 1.5**2), 4.0 * placements])
    covariances = cov + np.einsum("ib,pb,jb->pij", columns, variances, columns)
    residual = data.values[data.observed] - mean
    density = -0.5 * (np.linalg.slogdet(2 * np.pi * covariances)[1] + np.linalg.solve(covariances, residual) @ residual)
    counts, shift_probability = placements.sum(1), expected / branch_count
    joint = density + counts * np.log(shift_probability) + (branch_count - counts) * np.log1p(-shift_probability)
    sizes = variances * (np.linalg.solve(covariances, residual) @ columns)
    return placements, joint, sizes


@pytest.mark.parametrize(("index", "root"), [(0, "stationary"), (1, "optimum"), (2, "stationary")])
def test_posterior_and_evidence_match_enumeration(index, root):
    data = make_small_data(index)
    fit = ou.fit(
        data,
        ou.Shifts(2, rates=0, noise=False, root=root, priors=FIXED_PARAMS, defaults=WIDE_PRIORS),
        seed=1,
        draws=5000,
    )
    placements, joint, sizes = enumerate_shifts(data, root, 1.2)
    weights = np.exp(joint - logsumexp(joint))
    np.testing.assert_allclose(fit.shifts().sort_index().probability, weights @ placements, atol=0.012)
    assert fit.evidence.log == pytest.approx(logsumexp(joint), abs=0.05)
    nodes, root = fit.draws["shift_node"], fit.rows["theta[root]"]
    totals = np.bincount(nodes[nodes > 0], fit.draws["shift_size"][nodes > 0]) / root.size
    np.testing.assert_allclose(np.append(root.mean() - 0.5, totals[1:]), weights @ sizes, atol=0.05)


def test_evidence_with_free_alpha_matches_quadrature():
    data, priors = make_small_data(0), {"sigma2": 0.3, "shift_sd": 2.0}
    fit = ou.fit(
        data, ou.Shifts(2, rates=0, noise=False, root="stationary", priors=priors, defaults=WIDE_PRIORS), seed=1
    )
    points, weights = np.polynomial.hermite_e.hermegauss(60)
    alphas = np.log(2) / (0.5 * data.tree.height * np.exp(2 * points[abs(points) < 6]))
    enumerations = [enumerate_shifts(data, "stationary", alpha) for alpha in alphas]
    joint = np.array([part[1] for part in enumerations]) + np.log(weights[abs(points) < 6] / weights.sum())[:, None]
    assert fit.evidence.log == pytest.approx(logsumexp(joint), abs=0.1)
    expected = np.exp(joint - logsumexp(joint)).sum(0) @ enumerations[0][0]
    np.testing.assert_allclose(fit.shifts().sort_index().probability, expected, atol=0.02)


@pytest.mark.parametrize("root", ["stationary", "optimum", "free"])
def test_loglik_with_fixed_and_marginalized_sizes(root):
    rng = np.random.default_rng(4)
    data = dense_reference.make_random_data(dense_reference.make_edge_case_tree(rng), rng)
    params = {"alpha": 0.7, "sigma2": 0.5, "theta": 0.3} | ({"x0": -1} if root == "free" else {})
    clades = [data.tree.clade(data.tree.parent[data.tree.tip_nodes[1]]), data.tree.tips[4]]
    nodes = [data.tree.mrca(clades[0]), data.tree.tip_nodes[4]]
    columns = dense_reference.compute_shift_design(data, root, 0.7)[:, nodes]
    (mean, cov) = dense_reference.compute_tip_moments(data, None, root, **params)
    y, hypothesis = data.values[data.observed], ou.Shifts(root=root)
    fixed_loglik = hypothesis.loglik(data, shifts=dict(zip(clades, [2, -1], strict=True)), **params)
    assert fixed_loglik == pytest.approx(dense_reference.compute_log_density(y, mean + columns @ [2, -1], cov))
    marginal_loglik = hypothesis.loglik(data, shifts=clades, shift_sd=1.5, **params)
    assert marginal_loglik == pytest.approx(
        dense_reference.compute_log_density(y, mean, cov + 2.25 * columns @ columns.T)
    )


def test_leave_one_out_marginalizes_terminal_branch():
    data = make_small_data(2)
    fit = ou.fit(
        data,
        ou.Shifts(2, rates=0, noise=False, root="stationary", priors=FIXED_PARAMS, defaults=WIDE_PRIORS),
        seed=1,
        draws=4,
        tune=20,
        chains=1,
    )
    mean, cov = dense_reference.compute_tip_moments(data, alpha=1.2, sigma2=0.3, theta=0.5)
    columns, y = dense_reference.compute_shift_design(data, "stationary", 1.2), data.values[data.observed]
    for nodes, pointwise in zip(fit.draws["shift_node"], fit.log_pointwise[0], strict=True):
        for i, tip in enumerate(data.tree.tip_nodes[data.observed]):
            variances = 4.0 * np.isin(np.arange(data.tree.num_nodes), nodes)
            variances[0], log_densities = 1.5**2, []
            for variances[tip] in (0, 4):
                log_densities.append(
                    dense_reference.compute_leave_one_out(y, [(mean, cov + columns * variances @ columns.T)])[i]
                )
            assert pointwise[i] == pytest.approx(logsumexp(log_densities, b=[7 / 9, 2 / 9]))


def test_prior_only_fit_recovers_prior():
    fit = ou.fit(
        make_small_data(1),
        ou.Shifts(2, rates=0, noise=False, root="stationary", defaults=WIDE_PRIORS),
        seed=1,
        prior_only=True,
        draws=4000,
    )
    nodes, root = fit.draws["shift_node"], fit.rows["theta[root]"]
    np.testing.assert_allclose(np.bincount(nodes[nodes > 0])[1:] / root.size, 2 / 9, atol=0.015)
    np.testing.assert_allclose(fit.shift_map.counts.posterior, fit.shift_map.counts.prior, atol=0.015)
    np.testing.assert_allclose(fit.model.parameters.compute_coordinates(fit.draws).std(0), [2, 1.5], rtol=0.05)
    assert (root.mean(), root.std()) == pytest.approx((0.5, 1.5), abs=0.05)


def test_expected_shift_count_accepts_prior():
    fit = ou.fit(make_small_data(0), ou.Shifts(pm.Uniform.dist(1, 3), defaults=WIDE_PRIORS), seed=1, prior_only=True)
    assert fit.rows["expected"].std() == pytest.approx(2 / np.sqrt(12), rel=0.05)
    assert fit.shift_map.prior_count == pytest.approx(2, abs=0.05)


@pytest.mark.slow
def test_pm_sample_assigns_shift_step_and_matches_fit():
    data = make_small_data(0)
    hypothesis = ou.Shifts(
        2, rates=0, noise=False, root="stationary", priors={"alpha": 1.2, "shift_sd": 2.0}, defaults=WIDE_PRIORS
    )
    with hypothesis.model(data) as model:
        idata = pm.sample(1500, chains=2, cores=2, random_seed=1, progressbar=False)
        assert pm.sample_prior_predictive(5).prior_predictive.y.shape == (1, 5, 5)
        replicated = pm.sample_posterior_predictive(idata, random_seed=1, progressbar=False).posterior_predictive.y
        assert "ShiftStep" in [step.__name__ for step in pm.sampling.mcmc.assign_step_methods(model)[1]]
    wrapped, direct = hypothesis.wrap(data, idata), ou.fit(data, hypothesis, seed=1)
    np.testing.assert_allclose(wrapped.shift_map.probability, direct.shift_map.probability, atol=0.05)
    assert wrapped.evidence.log == pytest.approx(direct.evidence.log, abs=0.15)
    expected = direct.predictive(4000)  # Sizes from their prior would put every mean at 0.5.
    np.testing.assert_allclose(replicated.mean(["chain", "draw"]), expected.mean(), atol=0.1)
    np.testing.assert_allclose(replicated.std(["chain", "draw"]), expected.std(), rtol=0.15)
    with pytest.raises(ou.InputError, match="another model"):
        replace(hypothesis, root="optimum").wrap(data, idata)


@pytest.mark.parametrize("index", range(2))
def test_posteriors_match_reference(index, shared):
    case = json.loads((shared / "shifts" / "posterior.json").read_text())[index]
    data = ou.load(shared / case["tree"], shared / case["traits"], case["trait"])
    fit = ou.fit(data, ou.Shifts.revbayes(), seed=1)
    assert fit.converged
    for name in ("alpha", "sigma2", "n_shifts"):
        assert fit.rows[name].mean() == pytest.approx(case[name]["mean"], abs=case[name]["tol"])
    probabilities = {frozenset(row.tips): row.probability for row in fit.shifts().itertuples()}
    for branch in case.get("branches", []):
        assert probabilities[frozenset(branch["tips"])] == pytest.approx(branch["probability"], abs=case["branch_tol"])
    assert ("the shifts come from the prior" in " ".join(repr(fit).split())) == (case["id"] == "primates")


def test_large_shifts_are_detected_and_exported_with_equivalent_placements(tmp_path):
    tree = ou.random_tree(64, seed=1, shape="balanced")
    shifts = {tree.tips[:32]: 10.0, tree.tips[48:56]: -10.0}
    data = ou.Dataset.from_arrays(tree, np.arange(64.0))
    data = data.with_values(ou.Shifts().simulate(data, seed=1, alpha=4, sigma2=2, theta=0, shifts=shifts))
    fit = ou.fit(data, ou.Shifts(), seed=1)
    assert fit.converged
    supported = fit.placements().query("probability > 0.9")
    assert len(supported) == 2
    assert any(
        all(tree.branch_name(node) in row for node in np.flatnonzero(tree.parent == 0)) for row in supported.branches
    )
    painting = fit.painting()
    assert painting.chosen_from_data
    assert sorted(painting.tip_regimes.value_counts()) == [8, 24, 32]
    table = fit.shifts()
    row = table[table.tips == tree.tips[48:56]].iloc[0]
    assert row.size_lower < -10 < row.size_upper
    assert row.optimum == fit.shift_map.optimum[row.name]
    fit.write_tree(tmp_path / "shifts.nex")
    assert ou.read_tree(tmp_path / "shifts.nex").tips == tree.tips
    assert "optimum=" in (tmp_path / "shifts.nex").read_text()
