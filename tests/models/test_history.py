"""The history sampler against rejection sampling of the Markov model, conditional on the tip states."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy.special import logsumexp, softmax

import ou_pymc as ou

TREE = ou.Tree.from_newick("((a:0.4,b:0.4,e:0.2):0.6,((c:0.3):0.2,d:0.5):0.5);")
TABLE = pd.DataFrame({"y": [2.4, 0.3, 1.0, 2.9, -0.2], "diet": ["B", "A", None, "(B C)", "A"]}, list("abecd"))
DATA = ou.load(TREE, TABLE, "y")
ALPHA, SIGMA2, THETA = np.array([2.0, 4, 1]), np.array([4.0, 12, 2]), np.array([0.0, 3, 1.5])
ALLOWED_TIP_STATES = {"a": [1], "b": [0], "e": [0, 1, 2], "c": [1, 2], "d": [0]}


def sample_by_rejection(model, regimes, sample_count=1_500_000):
    """For each accepted history: node regimes, change count, rate from A to B, and log-likelihood at a drawn noise."""
    rng, adjacency = np.random.default_rng(0), np.abs(np.subtract.outer(range(3), range(3)))
    adjacency = adjacency == 1 if model == "ordered" else adjacency > 0
    rates = adjacency * rng.exponential(
        2 / adjacency.sum(1).mean(), (sample_count, 3, 3) if model == "free" else (sample_count, 1, 1)
    )
    states, change_counts = np.zeros((TREE.num_nodes, sample_count), int), np.zeros(sample_count)
    states[0] = rng.integers(3, size=sample_count)
    branch_decay, intercept, variance = np.zeros((3, TREE.num_nodes, sample_count))
    intercept[0], variance[0], branch_decay[1:] = THETA[regimes[states[0]]], (SIGMA2 / 2 / ALPHA)[regimes[states[0]]], 1
    for node in range(1, TREE.num_nodes):
        states[node], remaining_time, active = (
            states[TREE.parent[node]],
            np.full(sample_count, TREE.length[node]),
            np.arange(sample_count),
        )
        while active.size:
            outgoing_rates, regime = rates[active, states[node, active]], regimes[states[node, active]]
            waiting_time = rng.exponential(1 / outgoing_rates.sum(1))
            decay = np.exp(-ALPHA[regime] * np.minimum(waiting_time, remaining_time[active]))
            branch_decay[node, active] *= decay
            intercept[node, active] = intercept[node, active] * decay + (1 - decay) * THETA[regime]
            variance[node, active] = (
                variance[node, active] * decay**2 + (1 - decay**2) * SIGMA2[regime] / 2 / ALPHA[regime]
            )
            remaining_time[active] -= waiting_time
            has_change = remaining_time[active] > 0
            active, outgoing_rates = active[has_change], outgoing_rates[has_change].cumsum(1)
            states[node, active] = (outgoing_rates < rng.random((active.size, 1)) * outgoing_rates[:, -1:]).sum(1)
            change_counts[active] += 1
    is_accepted = np.all(
        [np.isin(states[n], ALLOWED_TIP_STATES[tip]) for n, tip in zip(TREE.tip_nodes, TREE.tips, strict=True)], 0
    )
    branch_decay = branch_decay[:, is_accepted]
    intercept = intercept[:, is_accepted]
    variance = variance[:, is_accepted]
    propagation = np.tile(np.eye(TREE.num_nodes), (is_accepted.sum(), 1, 1))  # [sample, node, ancestor]
    for node in range(1, TREE.num_nodes):
        propagation[:, node] += branch_decay[node, :, None] * propagation[:, TREE.parent[node]]
    propagation = propagation[:, TREE.tip_nodes]
    noise = rng.lognormal(np.log(0.2 * TABLE.y.std()), 1.5, is_accepted.sum()) ** 2
    cov = np.einsum("sin,ns,sjn->sij", propagation, variance, propagation) + noise[:, None, None] * np.eye(5)
    residual = DATA.values - np.einsum("sin,ns->si", propagation, intercept)
    squares = np.einsum("si,si->s", residual, np.linalg.solve(cov, residual[..., None])[..., 0])
    loglik = -0.5 * (np.linalg.slogdet(2 * np.pi * cov)[1] + squares)
    return regimes[states[:, is_accepted]], change_counts[is_accepted], rates[is_accepted][:, 0, 1], loglik


def make_hypothesis(model, names="ABC", **options):
    values = {"alpha": ALPHA, "sigma2": SIGMA2, "theta": THETA}
    priors = {name: dict(zip(names, regime_values.tolist(), strict=False)) for name, regime_values in values.items()}
    regimes = "diet" if model == "equal" else ou.Stochastic("diet", model, order="ABC" if model == "ordered" else None)
    return ou.OU(regimes, vary=("alpha", "sigma2"), priors=priors, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "regimes"), [("equal", [0, 1, 2]), ("ordered", [0, 1, 0]), ("free", [0, 1, 2])])
def test_posterior_and_evidence_match_rejection_sampling(model, regimes):
    hypothesis = make_hypothesis(model) if max(regimes) == 2 else make_hypothesis(model, "AB", merge={"C": "A"})
    nodes, changes, rate, loglik = sample_by_rejection(model, np.array(regimes))
    for prior_only, weights in ((True, softmax(0 * loglik)), (False, softmax(loglik))):
        fit = ou.fit(DATA, hypothesis, seed=1, draws=15_000, prior_only=prior_only, progress=False)
        expected = np.transpose([(nodes == regime) @ weights for regime in range(max(regimes) + 1)])
        np.testing.assert_allclose(fit.history(), expected, atol=0.025)
        assert fit.rows["n_changes"].mean() == pytest.approx(weights @ changes, rel=0.04)
        assert fit.draws["change_rate"][:, 0].mean() == pytest.approx(weights @ rate, rel=0.04)
    assert fit.evidence.log == pytest.approx(logsumexp(loglik) - np.log(loglik.size), abs=0.06)


@pytest.mark.slow
def test_pm_sample_matches_fit():
    hypothesis = make_hypothesis("equal")
    with hypothesis.model(DATA):
        idata = pm.sample(2500, chains=2, cores=1, random_seed=1, quiet=True)
        simulated = pm.sample_posterior_predictive(idata, random_seed=1, progressbar=False).posterior_predictive.y
        prior_change_counts = pm.sample_prior_predictive(500, random_seed=1).prior.n_changes
    wrapped, direct = hypothesis.wrap(DATA, idata), ou.fit(DATA, hypothesis, seed=1, draws=4000, progress=False)
    np.testing.assert_allclose(wrapped.history(), direct.history(), atol=0.05)
    np.testing.assert_allclose(simulated.mean(["chain", "draw"]), direct.predictive(8000).mean(), atol=0.1)
    assert wrapped.evidence.log == pytest.approx(direct.evidence.log, abs=0.1)
    assert float(prior_change_counts.mean()) == pytest.approx(direct.prior.rows["n_changes"].mean(), rel=0.15)


def test_history_is_sampled_only_for_stochastic_regimes():
    def is_sampled(hypothesis, data=DATA):
        return "is sampled with the trait" in " ".join(repr(hypothesis.describe(data)).split())

    assert [is_sampled(hypothesis) for hypothesis in (ou.OU("diet"), ou.BM("diet"), ou.OU(ou.Stochastic("diet")))] == [
        True
    ] * 3
    assert [
        is_sampled(hypothesis)
        for hypothesis in (ou.OU(DATA.paint("diet")), ou.OU("diet", sampled=False), ou.NP("diet"))
    ] == [False] * 3
    assert not is_sampled(ou.OU("ecomorph"), ou.example("anoles"))
    params = {"alpha": 1, "sigma2": 1, "theta": dict.fromkeys(DATA.paint("diet").regimes, 1.0) | {"A": 0}}
    assert ou.OU("diet").loglik(DATA, **params) == ou.OU(DATA.paint("diet")).loglik(DATA, **params)


def test_fixed_painting_history_equals_node_regimes():
    painting = DATA.paint("diet")
    fit = ou.fit(DATA, ou.OU(painting), seed=1, draws=50, tune=50, progress=False)
    np.testing.assert_array_equal(fit.history(), np.eye(len(painting.regimes))[painting.node_regime])


def test_count_origins_ignores_regimes_absent_from_tips():
    tree = ou.Tree.from_newick("((a:1,b:1):1,(c:1,d:1):1);")
    changes = np.array([0, 1, 2, 4, 4, 6]), np.array([0, 0.5, 0.5, 0.2, 0.7, 0.5]), np.array(list("ABABAB"), object)
    painting = ou.Painting.from_changes(tree, *changes, "", False)
    assert (painting.num_changes, "".join(painting.tip_regimes)) == (5, "ABAB")
    assert painting.count_origins("abcd") == {"A": 2, "B": 2}
    assert painting.count_origins("ac") == {"A": 2}


@pytest.mark.slow
def test_joint_root_and_optima_move_preserves_posterior(monkeypatch):
    hypothesis = ou.OU("diet", root="optimum", priors={"alpha": 0.7})
    with_move = ou.fit(DATA, hypothesis, seed=1, draws=20_000, progress=False)
    assert with_move.model.gibbs_component.level_directions.any()
    monkeypatch.setattr(
        type(with_move.model.gibbs_component), "level_directions", 0 * with_move.model.gibbs_component.level_directions
    )
    without_move = ou.fit(DATA, hypothesis, seed=2, draws=20_000, progress=False)
    np.testing.assert_allclose(with_move.history(), without_move.history(), atol=0.025)
    np.testing.assert_allclose(with_move.draws["theta"].mean(0), without_move.draws["theta"].mean(0), atol=0.15)
