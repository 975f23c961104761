"""Rate shifts and jumps against an enumeration of the indicators of every branch."""

import itertools
from dataclasses import replace

import dense_reference
import numpy as np
import pymc as pm
import pytest
from scipy.special import comb, logsumexp, softmax
from scipy.stats import betabinom, binom, norm

import ou_pymc as ou
from ou_pymc.pymc_ops.relaxed import RateClasses

TREE = ou.Tree.from_newick("((a:1,b:0.6):1,c:1.5);")
DATA = ou.Dataset.from_arrays(TREE, [2.5, 2.3, -4.0], se=0.1)
DEFAULTS = ou.DefaultPriors(centre=0.5, spread=1, reach=1.5, tip_sd_spread=1)
LOG_RATE_FACTORS = np.linspace(-4.2, 4.2, 9)
HYPOTHESES = {
    "Shifts": ou.Shifts(
        1, rates=1, noise=False, root="stationary", priors={"alpha": 1.2, "shift_sd": 2.0}, defaults=DEFAULTS
    ),
    "VariableRates": ou.VariableRates(rates=1, jumps=1, noise=False, priors={"jump_sd": 2.0}, defaults=DEFAULTS),
}
HYPOTHESES["binomial"] = replace(HYPOTHESES["VariableRates"], dispersion=0)


def enumerate_states(name):
    """Every combination of branch indicators, with its log joint density on a grid of root rates."""
    is_ou = name == "Shifts"
    options = {"root": "stationary", "alpha": 1.2, "theta": 0} if is_ou else {"root": "free", "x0": 0}
    error_free_data, by_node = ou.Dataset.from_arrays(TREE, DATA.values), ou.Painting.from_nodes(TREE, range(5))
    unit_rates = [{str(node): float(node == index) for node in range(5)} for index in range(5)]
    branch_covs = np.array(
        [
            dense_reference.compute_tip_moments(error_free_data, by_node, sigma2=unit_rate, **options)[1]
            for unit_rate in unit_rates
        ]
    )
    clade_masks = [[node <= tip < end for node, end in enumerate(TREE.clade_end)] for tip in TREE.tip_nodes]
    columns = dense_reference.compute_shift_design(DATA, "stationary", 1.2) if is_ou else np.array(clade_masks, float)

    states = np.array(list(itertools.product(*[range(2)] * 4, *[range(10)] * 4)))
    shifts, classes, factors = states[:, :4], states[:, 4:], np.ones((len(states), 5))
    for node in range(1, 5):
        index = classes[:, node - 1]
        factors[:, node] = np.where(index > 0, np.exp(LOG_RATE_FACTORS)[index - 1], factors[:, TREE.parent[node]])
    prior = np.log(np.append(1, softmax(-(LOG_RATE_FACTORS**2) / 8)))[classes] + np.log([0.75, 0.25])[shifts]
    rate_shift_counts = (classes > 0).sum(1)
    prior[:, 0] += (binom(4, 0.25) if name == "binomial" else betabinom(4, 0.5, 1.5)).logpmf(
        rate_shift_counts
    ) - np.log(comb(4, rate_shift_counts))
    shift_cov = np.einsum("ib,pb,jb->pij", columns, np.c_[np.full(len(states), 1.5**2), 4.0 * shifts], columns)
    diffusion_cov, residual = np.einsum("pb,bij->pij", factors, branch_covs), DATA.values - 0.5
    grid, unit_tip_variance, joint = np.linspace(-4, 4, 17), -np.expm1(-4.8) / 2.4 if is_ou else 2, []
    for log_sd in grid:
        cov = shift_cov + np.exp(2 * log_sd) / unit_tip_variance * diffusion_cov + 0.01 * np.eye(3)
        density = -0.5 * (np.linalg.slogdet(2 * np.pi * cov)[1] + np.linalg.solve(cov, residual) @ residual)
        joint.append(density + prior.sum(1) + norm.logpdf(log_sd) + np.log(0.5))
    return shifts, classes, np.log(factors), 2 * grid - np.log(unit_tip_variance), np.array(joint)


@pytest.mark.slow
@pytest.mark.parametrize("name", HYPOTHESES)
def test_posterior_and_evidence_match_enumeration(name):
    fit = ou.fit(DATA, HYPOTHESES[name], seed=1, draws=20_000, progress=False)
    shifts, classes, log_factors, log_rates, joint = enumerate_states(name)
    weights = softmax(joint)
    table = fit.shifts() if name == "Shifts" else fit.jumps()
    np.testing.assert_allclose(table.sort_index().probability, weights.sum(0) @ shifts, atol=0.01)
    np.testing.assert_allclose(fit.rate_shifts().sort_index().probability, weights.sum(0) @ (classes > 0), atol=0.01)
    assert np.log(fit.rows["sigma2"]).mean() == pytest.approx(weights.sum(1) @ log_rates, abs=0.05)
    changes, nodes = fit.rate_map.sizes, fit.rate_map.nodes
    expected = weights.sum(0) @ (log_factors - log_factors[:, TREE.parent])[:, 1:]
    np.testing.assert_allclose(np.bincount(nodes[nodes > 0], changes[nodes > 0])[1:] / len(nodes), expected, atol=0.02)
    assert fit.evidence.log == pytest.approx(logsumexp(joint), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Shifts", "VariableRates"])
def test_pm_sample_matches_fit(name):
    hypothesis = HYPOTHESES[name]
    with hypothesis.model(DATA):
        idata = pm.sample(3000, chains=2, cores=1, random_seed=1, quiet=True)
    wrapped, direct = hypothesis.wrap(DATA, idata), ou.fit(DATA, hypothesis, seed=1, progress=False)
    np.testing.assert_allclose(wrapped.rate_map.probability, direct.rate_map.probability, atol=0.04)
    assert wrapped.evidence.log == pytest.approx(direct.evidence.log, abs=0.1)


def test_rate_classes_logp_matches_count_prior():
    classes, weights = np.array([0, 3, 0, 0, 9]), softmax(-(LOG_RATE_FACTORS**2) / 8)[[2, 8]]
    for dispersion, counts in ((0, binom(5, 0.25)), (2, betabinom(5, 0.5, 1.5))):
        actual = pm.logp(RateClasses.dist(5, 0.25, dispersion), classes).eval(mode="FAST_COMPILE")
        assert np.exp(actual) == pytest.approx(counts.pmf(2) / comb(5, 2) * weights.prod())


def test_prior_only_fit_recovers_rate_prior():
    fit = ou.fit(ou.example("flower"), ou.Shifts(rates=3), seed=1, prior_only=True, draws=4000, progress=False)
    branch_count, counts = fit.data.tree.num_nodes - 1, fit.rate_map.counts
    expected = betabinom.pmf(counts.index, branch_count, 0.5, 0.5 * (branch_count / 3 - 1))
    np.testing.assert_allclose(counts.prior, expected, atol=0.001)
    np.testing.assert_allclose(counts.posterior, expected, atol=0.02)
    assert fit.rate_map.prior_count == pytest.approx(3)
    log_factors = np.log(fit.draws["rate_factor"][fit.draws["rate_node"] > 0])
    assert np.mean(log_factors**2) == pytest.approx(softmax(-(LOG_RATE_FACTORS**2) / 8) @ LOG_RATE_FACTORS**2, rel=0.05)


@pytest.mark.slow
def test_fast_clade_is_rate_shift_not_optimum_shift():
    tree = ou.random_tree(120, seed=3)
    node = np.abs(tree.clade_size - 35).argmin()
    template = ou.Dataset.from_arrays(tree, np.zeros(120))
    painting = ou.Painting.from_clades(tree, {"fast": tree.clade(node)})
    data = template.with_values(ou.BM(painting).simulate(template, seed=1, x0=0, sigma2={"fast": 25, "other": 1}))
    for hypothesis in (ou.Shifts(), ou.VariableRates()):
        fit = ou.fit(data, hypothesis, seed=1, progress=False)
        assert node in fit.rate_map.groups[0]
        assert 8 <= fit.rate_shifts().factor[node] <= 67
        assert (fit.shift_search or fit.jump_map).supported(0.9) == []
        assert "Shifts in the rate" in repr(fit)
    assert ou.fit(data, ou.Shifts(rates=0, noise=False), seed=1, progress=False).shift_map.supported(0.9)
    search = ou.search_shifts(data)
    assert (len(search.table) > 0, search.shifts, search.painting().num_changes) == (True, [], 0)
    assert "no shift is found" in search.verdict


def test_fixed_jumps_equal_brownian_motion_with_offsets():
    hypothesis, params = ou.VariableRates(), {"sigma2": 0.7, "x0": 1.0}
    offset_data = DATA.with_values(DATA.values - [3, 3, 0])
    assert hypothesis.loglik(DATA, jumps={("a", "b"): 3}, **params) == pytest.approx(
        ou.BM().loglik(offset_data, **params)
    )
    means = hypothesis.simulate(DATA, 20_000, seed=1, jumps={("a", "b"): 3}, **params).mean()
    np.testing.assert_allclose(means, [4, 4, 1], atol=0.03)


def test_unavailable_summaries_and_negative_rates_raise_input_error():
    fit = ou.fit(DATA, ou.Shifts(1, rates=0), seed=1, draws=50, tune=50, progress=False)
    for get_summary in (fit.rate_shifts, fit.jumps, fit.history):
        with pytest.raises(ou.InputError, match="Shifts has no"):
            get_summary()
    with pytest.raises(ou.InputError, match="0 or more"):
        ou.Shifts(rates=-1)
