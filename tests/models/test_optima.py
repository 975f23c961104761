"""Multivariate shifts and convergent optima: the sampler against enumeration, and its summaries."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp, softmax

import ou_pymc as ou
from ou_pymc.core.draws import select_draws
from ou_pymc.core.settings import Settings
from ou_pymc.kernels.hamiltonian import compute_log_target
from ou_pymc.kernels.scalar.events import CLASS_WEIGHTS, RATE_FACTORS
from ou_pymc.kernels.walk import Tempering
from ou_pymc.latent.optima.groups import find_node_optima

FIVE_TIP_TREE = ou.Tree.from_newick("((a:0.7,b:0.4):0.5,(c:0.6,d:0.8,e:0.3):0.3);")
THREE_TIP_TREE = ou.Tree.from_newick("((a:0.7,b:0.4):0.5,c:0.9);")
TABLE = pd.DataFrame({"y": [3.1, -0.2, 2.8, 0.3, -0.4], "z": [1.0, 0.4, 1.3, -0.7, 0.2]}, list("abcde"))
TABLE = TABLE.assign(gappy=TABLE.z.mask(TABLE.index == "c"), se=[0.1, 0.5, 0.2, 0.0, 0.3])
FIXED_PARAMS = {
    "alpha": 2.0,
    "sigma2": 0.6,
    "partial": 0.4,
    "log_noise_ratio": -0.8,
    "separation": 3,
    "jump_size": 1.5,
    "x0": 0.3,
}


def bind_with_fixed_params(hypothesis, data):
    """Bind `hypothesis` with every parameter fixed, so that only the shift indicators and optima are sampled."""
    model = hypothesis.bind(data)
    priors = model.parameters.priors
    for name, i, _ in model.parameters.priors.free:
        priors = priors.fix_component(name, i, FIXED_PARAMS.get(model.parameters.get_base_name(name), 0.3))
    vars(model.parameters)["priors"] = priors
    return model


def enumerate_partitions(node_count):
    partitions = [(0,)]
    for _ in range(node_count - 1):
        partitions = [
            (*partition, optimum_index) for partition in partitions for optimum_index in range(max(partition) + 2)
        ]
    return np.array(partitions)


def compute_rate_log_prior(model, classes):
    """Log prior of `classes`: a beta-binomial shift count, with each class drawn from `CLASS_WEIGHTS`."""
    from scipy.special import betaln

    shift_counts = (classes > 0).sum(1)
    branch_count = classes.shape[1] - 1
    probability = model.event_component.rates.probability
    if not probability:
        return np.zeros(len(classes))
    a, b = 1 / 2, (1 / probability - 1) / 2
    return (
        betaln(a + shift_counts, b + branch_count - shift_counts)
        - betaln(a, b)
        + np.log(np.append(1, CLASS_WEIGHTS[1:]))[classes].sum(1)
    )


def enumerate_states(model, held_out=None):
    """Every state as (optimum_indices, has_shift, classes), with its log prior and log-likelihood."""
    tree = model.data.tree
    trait_count = model.likelihood.trait_count
    matrices = model.likelihood.compute_matrices({"": np.zeros(1), **model.parameters.to_draws(np.zeros((1, 0)))})
    node_count = tree.num_nodes
    has_jumps = not model.event_component.pool_sizes.size
    alpha = matrices.alpha.item()
    parents = tree.parent[1:]
    node_states = (
        np.array([(0, *branch_states) for branch_states in product(range(2), repeat=node_count - 1)])
        if has_jumps
        else enumerate_partitions(node_count)
    )
    rates = np.array(
        [
            (0, *branch_states)
            for branch_states in product(
                range(10 if model.event_component.rates.probability else 1), repeat=node_count - 1
            )
        ]
    )
    node_states, classes = node_states.repeat(len(rates), 0), np.tile(rates, (len(node_states), 1))
    optimum_indices = 0 * node_states if has_jumps else node_states
    has_shift = node_states[:, 1:] != (0 if has_jumps else node_states[:, parents])
    shift_probability = model.hypothesis.get_expected_count(model.data) / (node_count - 1)
    shift_counts = has_shift.sum(1)
    optimum_counts = optimum_indices.max(1) + 1
    prior = (
        shift_counts * np.log(shift_probability)
        + (node_count - 1 - shift_counts) * np.log1p(-shift_probability)
        + compute_rate_log_prior(model, classes)
    )
    if not has_jumps:
        falling_ratios = np.cumprod(
            np.maximum(model.event_component.pool_sizes[:, None] - np.arange(node_count), 0)
            / (model.event_component.pool_sizes[:, None] - 1),
            1,
        )
        partition_prior = (
            falling_ratios[:, optimum_counts - 1]
            * (model.event_component.pool_sizes[:, None] - 1) ** (optimum_counts - shift_counts)
            / model.event_component.pool_sizes[:, None]
        )
        prior += np.log(partition_prior.mean(0))

    clade_masks = (np.arange(node_count)[:, None] <= tree.tip_nodes) & (tree.tip_nodes < tree.clade_end[:, None])
    decay = clade_masks * np.exp(-alpha * (tree.depth[tree.tip_nodes] - tree.depth[:, None]))
    reversion_fractions = -np.expm1(-alpha * tree.length)
    unit_variances = -np.expm1(-2 * alpha * tree.length) / (2 * alpha) if alpha else tree.length
    reversion_fractions[0] = model.root != "free"
    unit_variances[0] = 1 / (2 * alpha) if model.root == "stationary" else 0
    factors = np.ones(classes.shape)
    for node in range(1, node_count):
        factors[:, node] = np.where(classes[:, node], RATE_FACTORS[classes[:, node]], factors[:, tree.parent[node]])
    diffusion_cov = np.einsum(
        "sn,ni,nj->sij", unit_variances * factors + has_jumps * node_states * matrices.shift_scales[0, 0], decay, decay
    )
    weights = np.einsum(
        "snk,ni->sik", optimum_indices[..., None] == np.arange(node_count), reversion_fractions[:, None] * decay
    )
    optimum_cov = matrices.shift_scales[0, 0] * matrices.sigma2[0, 0] + matrices.shift_scales[0, 1] * matrices.noise[0]
    cov = np.kron(diffusion_cov, matrices.sigma2[0, 0]) + np.kron(weights @ weights.mT, optimum_cov)
    cov += np.kron(np.eye(tree.num_tips), matrices.noise[0]) + np.diag(np.nan_to_num(model.data.se).ravel() ** 2)
    mean = np.outer(reversion_fractions @ decay, matrices.theta[0, 0]) + np.outer(decay[0], matrices.x0[0, 0]) * (
        model.root == "free"
    )
    residual = model.data.values.reshape(-1, trait_count) - mean
    residual[[] if held_out is None else held_out] = np.nan
    observed = np.flatnonzero(~np.isnan(residual.ravel()))
    cholesky_factor = np.linalg.cholesky(cov[:, observed][:, :, observed])
    whitened = np.linalg.solve(cholesky_factor, residual.ravel()[observed, None])[..., 0]
    likelihood = -0.5 * np.sum(whitened**2 + np.log(2 * np.pi), 1) - np.log(
        np.diagonal(cholesky_factor, axis1=1, axis2=2)
    ).sum(1)
    return (optimum_indices, has_shift, classes), prior, likelihood


CASES = {
    "one trait": (FIVE_TIP_TREE, "y", None, ou.Shifts(1.5, rates=0, root="optimum", convergent=True)),
    "two": (FIVE_TIP_TREE, ["y", "z"], None, ou.Shifts(2, rates=0, root="stationary", convergent=True)),
    "gaps and errors": (FIVE_TIP_TREE, ["y", "gappy"], {"y": "se"}, ou.Shifts(1, rates=0, convergent=True)),
    "separate": (FIVE_TIP_TREE, ["y", "z"], None, ou.Shifts(1.5, rates=0)),
    "rates": (THREE_TIP_TREE, ["y", "z"], None, ou.Shifts(1, rates=1, convergent=True)),
    "jumps": (THREE_TIP_TREE, ["y", "z"], {"y": "se"}, ou.VariableRates(rates=1, jumps=1)),
}


@pytest.mark.slow
@pytest.mark.parametrize(("tree", "traits", "se", "hypothesis"), CASES.values(), ids=CASES)
def test_sampler_matches_enumeration(tree, traits, se, hypothesis):
    model = bind_with_fixed_params(hypothesis, ou.load(tree, TABLE, traits, se=se))
    settings = Settings(1, 2, 4000, 50, 0.9, False, False)
    (optimum_indices, has_shift, classes), prior, likelihood = enumerate_states(model)
    assert logsumexp(prior) == pytest.approx(0, abs=1e-9)
    for use_likelihood in (0, 1):
        fit = ou.Fit.of(model, replace(settings, prior_only=not use_likelihood))
        weights = softmax(prior + use_likelihood * likelihood)
        np.testing.assert_allclose(fit.sample.averages["shift"].mean(0), weights @ has_shift, atol=0.02)
        if model.event_component.rates.probability:
            np.testing.assert_allclose(fit.rate_map.probability, weights @ (classes > 0), atol=0.025)
        if fit.sharing:
            tips = optimum_indices[:, tree.tip_nodes]
            np.testing.assert_allclose(
                fit.shared_optima(), np.tensordot(weights, tips[..., None] == tips[:, None], 1), atol=0.03
            )
            counts = fit.convergent.counts[["posterior", "prior"]].reindex(range(1, tree.num_nodes + 1), fill_value=0)
            np.testing.assert_allclose(
                counts.T,
                [np.bincount(optimum_indices.max(1), state_weights) for state_weights in (weights, softmax(prior))],
                atol=0.025,
            )
    evidence = logsumexp(prior + likelihood)
    expected_loo = evidence - logsumexp(prior + enumerate_states(model, 0)[2])
    assert -np.log(np.mean(np.exp(-fit.log_pointwise[..., 0]))) == pytest.approx(expected_loo, abs=0.15)
    if model.event_component.pool_sizes.size:  # Bridge sampling needs optima or free parameters.
        assert fit.evidence.log == pytest.approx(evidence, abs=0.12)
    if fit.sharing:
        separate = (
            bind_with_fixed_params(replace(hypothesis, convergent=False), model.data)
            if model.likelihood.trait_count > 1
            else None
        )
        if separate:
            log_bayes_factor = evidence - logsumexp(np.add(*enumerate_states(separate)[1:]))
            assert fit.convergent.evidence.log == pytest.approx(log_bayes_factor, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "hypothesis", [ou.Shifts(2, convergent=True), ou.VariableRates(jumps=1)], ids=lambda hypothesis: hypothesis.label
)
def test_evidence_equals_prior_mean_likelihood(hypothesis):
    narrow_priors = ou.DefaultPriors(
        half_life_spread=0.5, tip_sd_spread=0.3, noise_sd=0.7, noise_sd_spread=0.3, reach=0.8
    )
    fit = ou.fit(
        ou.load(FIVE_TIP_TREE, TABLE, ["y", "z"]),
        replace(hypothesis, defaults=narrow_priors),
        seed=1,
        draws=1000,
        progress=False,
    )
    prior = fit.refit(fit.model, prior_only=True, chains=2, draws=10_000)
    assert fit.evidence.log == pytest.approx(logsumexp(prior.log_joint) - np.log(20_000), abs=0.3)
    chain = fit.model.event_component.resume_chain(select_draws(fit.draws, [5]), np.random.default_rng(0))
    u, arguments = (
        chain.u,
        (chain.state, fit.model.parameters.build_kernel_prior(), Tempering.for_posterior(chain.u.size)),
    )
    perturbed_log_targets = [
        [compute_log_target(*arguments, u + side * step, u.copy()) for step in 1e-5 * np.eye(u.size)]
        for side in (1, -1)
    ]
    np.testing.assert_allclose(chain.compute_gradient(u), np.subtract(*perturbed_log_targets) / 2e-5, atol=1e-5)


@pytest.fixture(scope="module")
def convergent_data():
    """Three clades at one optimum in the first trait, and one at another in the second."""
    tree, clade_nodes = ou.random_tree(60, seed=4), []
    for node in np.flatnonzero((tree.clade_size >= 4) & (tree.clade_size <= 6)):
        if all(tree.tip_range[other, 1] + 6 <= tree.tip_range[node, 0] for other in clade_nodes):
            clade_nodes.append(node)
    clades = [tree.clade(node) for node in clade_nodes[:4]]
    template = ou.load(
        tree, pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), tree.tips, list("abc")), list("abc")
    )
    shifts, alpha = dict(zip(clades, [[7, 0, 0]] * 3 + [[0, -7, 0]], strict=True)), 20 / tree.height
    return template.with_values(
        ou.Shifts().simulate(template, seed=2, alpha=alpha, sigma2=2 * alpha, theta=0, shifts=shifts)
    ), clades


@pytest.mark.slow
def test_convergence_is_detected_and_summarized(convergent_data, tmp_path):
    data, clades = convergent_data
    fit = ou.fit(data, ou.Shifts(convergent=True), seed=1, draws=400, progress=False)
    groups, convergent_tips = fit.convergent.groups(), set().union(*clades[:3])
    row = groups[groups.convergent > 0.95].iloc[0]
    assert (set(row.tips), row.origins, set(row.clades)) == (convergent_tips, 3, set(clades[:3]))
    assert row["optimum[a]"] == pytest.approx(7, abs=1.2)
    assert fit.convergent.supported and fit.painting().chosen_from_data
    assert set(fit.painting().tip_regimes[list(convergent_tips)]) == {row.name}
    moves = fit.shifts(0.5).set_index("tips").moves
    assert "a +" in moves[clades[0]] and "b -" in moves[clades[3]] and "a" not in moves[clades[3]]

    draw = select_draws(fit.draws, [9])
    optima = draw["optimum"][0, find_node_optima(data.tree, draw, np.arange(data.tree.num_nodes))[0][0]]
    nodes = draw["shift_node"][0][draw["shift_node"][0] > 0]
    np.testing.assert_allclose(draw["shift_size"][0, : nodes.size], optima[nodes] - optima[data.tree.parent[nodes]])
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(ou.open_fit(tmp_path / "fit.nc").shared_optima(), fit.shared_optima())
    assert ou.adequacy(fit).ok
    assert len(ou.plot_shared_optima(fit)[0].get_legend().texts) == len(groups[groups.species > 1])
    assert len(ou.plot_morphospace(fit).lines) == len(groups[groups.species > 1])


def test_stepwise_search_matches_maximum_likelihood_fit(convergent_data):
    data, clades = convergent_data
    search = ou.search_shifts(data, max_shifts=4, test=False)  # A spurious fifth shift improves the score by 0.5.
    assert dict(zip(search.shifts, search.table.moves, strict=True)) == dict(
        zip(clades, ["a +"] * 3 + ["b -"], strict=True)
    )
    columns = {f"in {i}": 1.0 * np.isin(data.tree.tips, clade) for i, clade in enumerate(search.shifts)}
    fit = ou.fit_ml(
        ou.load(data.tree, data.labelled(data.values).assign(**columns), list("abc")),
        ou.OU(root="optimum", predictors=list(columns)),
    )
    assert search.loglik == pytest.approx(fit.loglik, abs=1e-4)
    np.testing.assert_allclose(search.table.filter(like="shift["), list(fit.params["beta"].values()), atol=1e-3)
