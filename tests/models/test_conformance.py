"""Conformance tests for every model, including custom ones. A new model adds a `Case` with its dense reference."""

import ctypes
from functools import cache
from typing import NamedTuple

import dense_reference
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import vector_reference
from scipy.special import logsumexp, softmax
from scipy.stats import kstest, norm

import ou_pymc as ou
from ou_pymc.core.draws import select_draws
from ou_pymc.hypotheses.difference import Difference

RNG = np.random.default_rng(11)
TREE = dense_reference.make_edge_case_tree(RNG, tips=10)
PAINTING = dense_reference.make_random_painting(TREE, RNG)
TABLE = dense_reference.make_random_data(TREE, RNG).table.assign(diet=PAINTING.tip_regimes)
DATA = ou.load(TREE, TABLE, "y", se="se")
TREES = ou.load([TREE, *(dense_reference.make_edge_case_tree(RNG, tips=10) for _ in range(2))], TABLE, "y", se="se")
ROWS = pd.concat([TABLE[["y"]] + RNG.normal(0, 0.3, (10, 1)) for _ in range(3)]).iloc[:-5]
REPLICATES = ou.load(TREE, ROWS, "y", replicates=True)
INCOMPLETE_TABLE = TABLE.assign(
    w=TABLE.x.mask(np.arange(10) % 4 == 1) + RNG.normal(size=10), w_se=TABLE.se.to_numpy()[::-1]
)
NOISY_PREDICTOR_DATA, NOISY_PREDICTOR_TREES = (
    ou.load(trees, INCOMPLETE_TABLE, "y", se={"y": "se", "w": "w_se"}) for trees in (TREE, TREES.trees)
)
NODE_PAINTING = ou.Painting.from_nodes(TREE, range(TREE.num_nodes))


def get_draw_params(fit, draw):
    """The parameters of one draw, in the form that the dense references accept."""
    quantities = {name: quantity for name, quantity in fit.model.derive_quantities(draw).items() if quantity.parameter}
    return {n: dict(zip(q.labels, q.values[0], strict=True)) if q.dim else q.values[0] for n, q in quantities.items()}


def compute_diffusion_mixture(fit, draw):
    params, data, histories = get_draw_params(fit, draw), fit.data, fit.model.histories
    within = params.pop("within", 0) / (1 if data.counts is None else data.counts[data.observed])
    noise = params.pop("noise", 0) + within
    weights = np.zeros(len(histories.members)) if histories.log_weights is None else histories.log_weights
    moments = [
        dense_reference.compute_tip_moments(data, member, fit.model.root, noise=noise, **params)
        for member in histories.members
    ]
    return [(weight - np.log(len(weights)), *pair) for weight, pair in zip(weights, moments, strict=True)]


def compute_transformed_mixture(fit, draw):
    params, data = get_draw_params(fit, draw), fit.data
    error_cov = np.diag(data.se[data.observed] ** 2)
    brownian_cov = dense_reference.compute_tip_moments(data, None, "free", sigma2=1, x0=0)[1] - error_cov
    mean = params.get("x0", 0) + params.get("trend", 0) * np.diag(brownian_cov)
    if "beta" in params:
        regimes = "regime " + PAINTING.tip_regimes[list(data.species)]
        mean = mean + regimes.map(params["beta"]).fillna(0).to_numpy()
    error_cov = error_cov + params.get("noise", 0) * np.eye(data.n)
    if "rate" in params:
        brownian_cov = np.expm1(params["rate"] * brownian_cov) / params["rate"]
    if "lam" in params:
        brownian_cov = params["lam"] * brownian_cov + (1 - params["lam"]) * np.diag(np.diag(brownian_cov))
    if "theta" in params:
        mean, brownian_cov = PAINTING.tip_regimes[list(data.species)].map(params["theta"]).to_numpy(), np.eye(data.n)
    return [(0, mean, params["sigma2"] * brownian_cov + error_cov)]


def compute_history_mixture(fit, draw):
    return [
        (
            0,
            *dense_reference.compute_tip_moments(
                fit.data, fit.model.build_paintings(draw)[0], fit.model.root, **get_draw_params(fit, draw)
            ),
        )
    ]


def compute_node_rates(draw):
    rates = np.full(TREE.num_nodes, draw["sigma2"][0])
    for node, factor in sorted(zip(*(draw.get(name, [[]])[0] for name in ("rate_node", "rate_factor")), strict=True)):
        if node > 0:
            rates[node : TREE.clade_end[node]] = factor * draw["sigma2"][0]
    return {str(node): rate for node, rate in enumerate(rates)}


def add_shift_moments(fit, draw, mean, cov, condition_on_sizes):
    """Add the shifts to `mean` and `cov`.

    The sizes are marginalized out, as in the likelihood, or with `condition_on_sizes` fixed, as in simulations.
    """
    scalars = {name: np.ravel(column)[0] for name, column in draw.items()}
    data = fit.data
    present = draw["shift_node"][0] > 0
    tips, nodes = TREE.tip_nodes[data.observed, None], draw["shift_node"][0, present]
    clade_masks = 1.0 * ((np.arange(TREE.num_nodes) <= tips) & (tips < TREE.clade_end))
    columns = (
        clade_masks
        if "jump_sd" in scalars
        else dense_reference.compute_shift_design(data, "stationary", scalars["alpha"])
    )
    x, kinds = data.numeric("x")[data.observed], draw["shift_kind"][0, present] if "shift_kind" in draw else 1
    if condition_on_sizes:
        slope_shifts = draw["shift_slope"][0, present, 0] if "shift_slope" in draw else 0 * nodes
        mean = mean + columns[:, 0] * (scalars["root_optimum"] - scalars.get("theta", 0))
        return mean + columns[:, nodes] @ draw["shift_size"][0, present] + x * (columns[:, nodes] @ slope_shifts), cov
    slope_columns = columns[:, nodes] * (
        x[:, None] - x @ clade_masks[:, nodes] / np.maximum(clade_masks[:, nodes].sum(0), 1)
    )
    parts = [
        columns[:, :1] * scalars.get("theta_sd", 0),
        columns[:, nodes] * scalars.get("shift_sd", scalars.get("jump_sd")) * (kinds % 2),
        slope_columns * scalars.get("slope_sd", 0) * (kinds // 2),
    ]
    return mean, cov + sum(part @ part.T for part in parts)


def compute_shift_mixture(fit, draw, condition_on_sizes=False):
    scalars = {name: np.ravel(column)[0] for name, column in draw.items()}
    params = {"sigma2": compute_node_rates(draw), "noise": scalars["noise"]}
    if "jump_sd" in scalars:
        params |= {"root": "free", "x0": scalars["x0"]}
    else:
        params |= {"alpha": scalars["alpha"], "theta": scalars["theta"], "beta": {"x": scalars["beta"]}}
    return [
        (
            0,
            *add_shift_moments(
                fit, draw, *dense_reference.compute_tip_moments(fit.data, NODE_PAINTING, **params), condition_on_sizes
            ),
        )
    ]


def compute_regression_mixture(fit, draw, condition_on_sizes=False):
    """Mixture components of the trait conditional on its predictors. Shifts enter as in a model without predictors."""
    hypothesis, data, terms = fit.hypothesis, fit.data, fit.model.terms
    params, latent = fit.model.parameters.format_params(draw), ["w"] * terms.latent
    params["covariates"] = terms.covariates
    columns = {name: (1, "w") if name == "w" else (data.numeric(name), None) for name in hypothesis.predictors}
    members = fit.model.build_paintings(draw) if "change_node" in draw else fit.model.histories.members
    if "shift_node" in draw:
        members, params["sigma2"] = [NODE_PAINTING], compute_node_rates(draw)
        params |= {"theta": draw["theta"].item()} if "theta" in draw else {}
    values, mixture = vector_reference.stack_values(data, latent), []
    values[: TREE.num_tips] = np.nan
    for member in members:
        joint_moments = vector_reference.compute_regression_moments(
            data, member, fit.model.root, columns, hypothesis.tracks, latent, **params
        )
        conditional_moments = vector_reference.compute_conditional_moments(
            values, *joint_moments, np.flatnonzero(data.observed)
        )
        mixture.append((vector_reference.compute_observed_log_density(values, *joint_moments), *conditional_moments))
    if "shift_node" in draw:
        return [(0, *add_shift_moments(fit, draw, *mixture[0][1:], condition_on_sizes))]
    return [(weight - logsumexp([part[0] for part in mixture]), *moments) for weight, *moments in mixture]


def enumerate_terminal_branch_states(fit, draw, tip):
    """The (prior weight, draw) pairs over which leave-one-out marginalizes the branch above `tip`."""
    if "shift_node" in draw:
        other_nodes = [node for node in draw["shift_node"][0] if node != tip]
        shift_probability = 2 / (TREE.num_nodes - 1)
        options = [
            (1 - shift_probability, {"shift_node": [other_nodes]}),
            (shift_probability, {"shift_node": [[*other_nodes, tip]]}),
        ]
        if "shift_kind" in draw:
            kinds = draw["shift_kind"][0, draw["shift_node"][0] != tip]
            shifts = [(shift_probability / 3, options[1][1] | {"shift_kind": [[*kinds, kind]]}) for kind in (1, 2, 3)]
            options = [(1 - shift_probability, options[0][1] | {"shift_kind": [kinds]}), *shifts]
        if "rate_node" in draw:
            log_factors, is_other_branch = np.linspace(-4.2, 4.2, 9), draw["rate_node"][0] != tip
            nodes, factors = draw["rate_node"][0, is_other_branch], draw["rate_factor"][0, is_other_branch]
            rate_probability = (0.5 + np.sum(nodes > 0)) / (0.5 / shift_probability + TREE.num_nodes - 2)
            rates = [(1 - rate_probability, {"rate_node": [nodes], "rate_factor": [factors]})] + [
                (
                    rate_probability * weight,
                    {"rate_node": [[*nodes, tip]], "rate_factor": [[*factors, np.exp(log_factor)]]},
                )
                for log_factor, weight in zip(log_factors, softmax(-(log_factors**2) / 8), strict=True)
            ]
            options = [(w * v, shift | rate) for w, shift in options for v, rate in rates]
    elif (rows := np.flatnonzero(draw.get("change_node", [[]])[0] == tip)).size:
        fractions, states = draw["change_share"][0], draw["change_state"][0]
        lower_fraction, options = fractions[rows[-2]] if rows.size > 1 else 0, []
        names = fit.model.gibbs_component.states.states.names
        painting = fit.model.build_paintings(draw)[0]
        previous_state = (
            states[rows[-2]] if rows.size > 1 else names.index(painting.regimes[painting.node_regime[TREE.parent[tip]]])
        )
        exit_rates = draw["change_rate"][0].reshape(len(names), -1).sum(1)
        for k in range(8):
            new_fractions = fractions.copy()
            new_fractions[rows[-1]] = lower_fraction + (
                fractions[rows[-1]] - lower_fraction + k / 8 * (1 - lower_fraction)
            ) % (1 - lower_fraction)
            time = new_fractions[rows[-1]] * TREE.length[tip]
            weight = np.exp(
                -exit_rates[previous_state] * time - exit_rates[states[rows[-1]]] * (TREE.length[tip] - time)
            )
            options.append((weight, {"change_share": [new_fractions]}))
    else:
        return []
    return [(weight, {**draw, **{name: np.array(v) for name, v in change.items()}}) for weight, change in options]


def build_relaxed_clock(data):
    with pm.Model(coords={"node": range(data.tree.num_nodes)}) as model:
        alpha, slope, theta = pm.LogNormal("alpha"), pm.Normal("slope"), pm.Normal("theta")
        sigma2, noise = pm.LogNormal("sigma2", 0, 0.5, dims="node"), pm.HalfNormal("noise")
        extra = {"offset": slope * data.numeric("x"), "se": pm.math.sqrt(data.se**2 + noise)}
        ou.OrnsteinUhlenbeck("y", data.tree, alpha=alpha, sigma2=sigma2, theta=theta, observed=data.values, **extra)
    return model


def compute_relaxed_clock_mixture(fit, draw):
    params = get_draw_params(fit, draw)
    return [(0, *dense_reference.compute_tip_moments(DATA, NODE_PAINTING, beta={"x": params.pop("slope")}, **params))]


def build_custom_shifts(data):
    with pm.Model() as model:
        rates = {name: pm.LogNormal(name) for name in ("alpha", "sigma2", "shift_sd", "noise")}
        se, offset = pm.math.sqrt(data.se**2 + rates.pop("noise")), pm.Normal("beta") * data.numeric("x")
        shifts, theta = ou.ShiftIndicators("shift", data.tree, 2), pm.Normal("theta")
        ou.RelaxedOrnsteinUhlenbeck(
            "y", data.tree, shifts=shifts, theta=theta, se=se, offset=offset, observed=data.values, **rates
        )
    return model


class Case(NamedTuple):
    hypothesis: ou.Hypothesis
    compute_reference: object = compute_diffusion_mixture
    data: ou.Dataset = DATA


USER_PRIORS = {
    "half_life": pm.Normal.dist(1, 1),
    "theta": {"B": pm.Uniform.dist(-3, 4), "A": 1},
    "stationary_variance": pm.Gamma.dist(2, 2),
}
CASES = {
    "BM": Case(ou.BM(PAINTING)),
    "trend": Case(ou.BM(trend=True), compute_transformed_mixture),
    "OU": Case(ou.OU(PAINTING, root="free", vary=("alpha", "sigma2"), noise=True, predictors=["x"])),
    "own priors": Case(ou.OU(PAINTING, priors=USER_PRIORS)),
    "trees": Case(ou.OU(), data=TREES),
    "Stochastic": Case(ou.OU(ou.Stochastic("diet", size=4), sampled=False)),
    "sampled": Case(
        ou.OU(ou.Stochastic("diet", "free"), vary=("alpha", "sigma2"), predictors=["x"]), compute_history_mixture
    ),
    "sampled BM": Case(ou.BM(ou.Stochastic("diet", "free")), compute_history_mixture),
    "difference": Case(Difference(PAINTING.tip_regimes.to_dict()), compute_transformed_mixture),
    "VariableRates": Case(ou.VariableRates(jumps=2), compute_shift_mixture),
    "replicates": Case(ou.OU(root="optimum"), data=REPLICATES),
    "NP": Case(ou.NP(PAINTING), compute_transformed_mixture),
    "EB": Case(ou.EB(), compute_transformed_mixture),
    "Lambda": Case(ou.Lambda(), compute_transformed_mixture),
    "Shifts": Case(ou.Shifts(2, root="stationary", predictors=["x"]), compute_shift_mixture),
    "slopes": Case(ou.OU(PAINTING, root="free", predictors=["x"], vary="beta"), compute_regression_mixture),
    "tracking": Case(
        ou.OU(PAINTING, tracks=["w"], predictors=["x"], vary=("beta", "alpha")),
        compute_regression_mixture,
        NOISY_PREDICTOR_DATA,
    ),
    "unsure trees": Case(ou.BM(predictors=["w", "x"]), compute_regression_mixture, NOISY_PREDICTOR_TREES),
    "sampled tracking": Case(
        ou.OU(ou.Stochastic("diet", "free"), tracks=["w"], predictors=["x"], vary="beta"),
        compute_regression_mixture,
        NOISY_PREDICTOR_DATA,
    ),
    "slope shifts": Case(ou.Shifts(2, root="stationary", predictors=["x"], vary="beta"), compute_regression_mixture),
    "slope jumps": Case(ou.VariableRates(jumps=2, predictors=["x"], vary="beta"), compute_regression_mixture),
    "unsure shifts": Case(
        ou.Shifts(2, root="stationary", predictors=["w"], predictor_covariates="diet"),
        compute_regression_mixture,
        NOISY_PREDICTOR_DATA,
    ),
    "Custom": Case(ou.Custom(build_relaxed_clock), compute_relaxed_clock_mixture),
    "Custom shifts": Case(ou.Custom(build_custom_shifts), compute_shift_mixture),
}
pytestmark = [
    pytest.mark.parametrize("name", CASES),
    pytest.mark.filterwarnings("error:Numba will use object mode"),
]


@cache
def fit_case(name):
    return ou.fit(CASES[name].data, CASES[name].hypothesis, seed=1, chains=2, draws=100, tune=200, progress=False)


def evaluate_sampler_target(fit, start):
    """Return coordinates, latent variables, log density and gradient from the NUTS C function or the Gibbs target."""
    model, u, rng = fit.model, fit.model.parameters.compute_coordinates(fit.draws)[7].copy(), np.random.default_rng(0)
    if not {"shift_node", "change_node"} & set(fit.draws):
        target, gradient, value = model.parameters.build_target(model, False), np.empty(u.size), ctypes.c_double()
        doubles = [array.ctypes.data_as(ctypes.POINTER(ctypes.c_double)) for array in (u, gradient)]
        assert target.function.ctypes(u.size, *doubles, ctypes.byref(value), target.data.ctypes.data) == 0
        steps = 1e-5 * np.eye(u.size)
        jacobian = (target.coordinates(u + steps) - target.coordinates(u - steps)) / 2e-5
        assert np.linalg.det(jacobian) == pytest.approx(1)
        return target.coordinates(u[None])[0], {}, value.value, np.linalg.solve(jacobian, gradient)
    chain = model.gibbs_component.start_chain(rng)
    chain.u[:] = u
    value = chain.run(1, 3).log_ratios[0] - 0.5 * chain.u @ chain.u
    if "change_node" in fit.draws:
        history = np.full_like(start["history"], -1)
        history[: len(chain.history)] = chain.history
        return chain.u, {"history": history}, value, None
    shifts, classes = (
        indicators[model.likelihood.branches.nodes].astype(int) if indicators.size else None
        for indicators in chain.shift_indicators
    )
    value -= np.log(3) * np.count_nonzero(shifts) * ("shift_kind" in fit.draws)  # Reference prior of shift_kind.
    return chain.u, {"shift": shifts, "jump": shifts, "rate_class": classes}, value, None


def test_sampler_density_matches_pymc_model(name):
    fit, data = fit_case(name), CASES[name].data
    pymc_model = fit.hypothesis.model(data)
    point, offset = pymc_model.initial_point(), 0
    u, latent, value, gradient = evaluate_sampler_target(fit, point)
    for key, start in point.items():
        if key in latent:
            point[key] = latent[key]
        elif key != "y_sizes":
            point[key], offset = u[offset : offset + start.size].reshape(start.shape), offset + start.size
    variables = [rv for rv in pymc_model.basic_RVs if rv.name != "history"]  # Its prior is the reference measure.
    outputs = [pymc_model.logp(variables + pymc_model.potentials), *([] if gradient is None else [pymc_model.dlogp()])]
    density, *expected_gradient = pm.compile(pymc_model.value_vars, outputs, mode="FAST_COMPILE")(**point)
    if data.counts is not None:  # Convert PyMC's density of the sum of squares to that of the individual rows.
        counts, squares = data.counts[data.observed], data.within_ss.sum()
        half_dof = (counts - 1).sum() / 2
        density -= half_dof * np.log(np.pi) - pm.math.gammaln(half_dof).eval() + (half_dof - 1) * np.log(squares)
        density -= 0.5 * np.log(counts).sum()
    assert value == pytest.approx(density, abs=1e-5)
    np.testing.assert_allclose([] if gradient is None else [gradient], expected_gradient, rtol=1e-6, atol=1e-9)


def compute_mixture_log_density(y, mixture, indices):
    return logsumexp(
        [
            weight + dense_reference.compute_log_density(y[indices], mean[indices], cov[np.ix_(indices, indices)])
            for weight, mean, cov in mixture
        ]
    )


def test_leave_one_out_matches_dense_reference(name):
    fit, compute_reference = fit_case(name), CASES[name].compute_reference
    draw, y, all_indices = select_draws(fit.draws, [7]), fit.data.values[fit.data.observed], np.arange(fit.data.n)
    mixture = compute_reference(fit, draw)
    held_out_log_density = fit.model.log_joint(draw) - fit.model.without(np.array([0, 3])).log_joint(draw)
    assert held_out_log_density[0] == pytest.approx(
        compute_mixture_log_density(y, mixture, all_indices)
        - compute_mixture_log_density(y, mixture, np.delete(all_indices, [0, 3]))
    )

    pointwise, replicates = fit.model.leave_out(select_draws(fit.draws, [7] * 4000), np.random.default_rng(0))
    for i, tip in enumerate(TREE.tip_nodes[fit.data.observed]):
        options = enumerate_terminal_branch_states(fit, draw, tip)
        mixture = [
            (np.log(weight), *compute_reference(fit, option)[0][1:]) for weight, option in options
        ] or compute_reference(fit, draw)
        other_indices = np.delete(all_indices, i)
        assert pointwise[0, i] == pytest.approx(
            compute_mixture_log_density(y, mixture, all_indices)
            - compute_mixture_log_density(y, mixture, other_indices),
            abs=1e-7,
        )
        probabilities = softmax([compute_mixture_log_density(y, [component], other_indices) for component in mixture])
        pit_values = 0
        for probability, (_, mean, cov) in zip(probabilities, mixture, strict=True):
            precision = np.linalg.inv(cov)[i]
            pit_values += probability * norm.cdf(
                replicates[:, i], y[i] - precision @ (y - mean) / precision[i], precision[i] ** -0.5
            )
        assert kstest(pit_values, "uniform").statistic < 0.04


def test_simulations_match_dense_moments(name):
    fit, compute_reference = fit_case(name), CASES[name].compute_reference
    draw = select_draws(fit.draws, [7])
    _, mean, cov = (
        compute_reference(fit, draw, True)[0]
        if "shift_node" in draw
        else compute_reference(fit, draw)[draw.get("member", [0])[0]]
    )
    traits = fit.model.simulate(select_draws(draw, [0] * 30_000), np.random.default_rng(0))
    whitened = np.linalg.solve(np.linalg.cholesky(cov), (traits - mean).T)
    np.testing.assert_allclose(whitened.mean(1), 0, atol=0.03)
    np.testing.assert_allclose(np.cov(whitened), np.eye(len(mean)), atol=0.04)


def test_save_and_open_round_trip(name, tmp_path):
    fit = fit_case(name)
    fit.save(tmp_path / "fit.nc")
    restored = ou.open_fit(tmp_path / "fit.nc")
    assert (repr(restored), repr(restored.data), restored.evidence) == (repr(fit), repr(fit.data), fit.evidence)
    np.testing.assert_array_equal(restored.log_pointwise, fit.log_pointwise)
    np.testing.assert_array_equal(restored.log_prior, fit.log_prior)
    for get_table in (
        lambda result: result.predict(),
        lambda result: result.predictive(20),
        lambda result: ou.adequacy(result, draws=600).table,
    ):
        pd.testing.assert_frame_equal(get_table(restored), get_table(fit))
