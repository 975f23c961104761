"""The PyMC models of multivariate shifts, multivariate jumps and convergent optima."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy.special import softmax
from test_optima import FIVE_TIP_TREE, TABLE, bind_with_fixed_params, enumerate_states

import ou_pymc as ou
from ou_pymc.core.convergence import compute_r_hat_and_ess
from ou_pymc.core.settings import Settings
from ou_pymc.pymc_ops.arguments import build_interpreted_function

pytestmark = pytest.mark.filterwarnings("ignore:Numba will use object mode")

STAR_TREE = ou.Tree.from_newick("(a:0.7,b:0.4,c:0.9);")  # small enough to enumerate the rate classes
GAPS_AND_ERRORS = ["y", "gappy"], {"y": "se"}
CASES = {
    "one trait": (FIVE_TIP_TREE, "y", None, ou.Shifts(1.5, rates=0, root="optimum", convergent=True)),
    "gaps and errors": (FIVE_TIP_TREE, *GAPS_AND_ERRORS, ou.Shifts(2, rates=0, root="free", convergent=True)),
    "separate": (STAR_TREE, ["y", "z"], None, ou.Shifts(1, rates=0.5, root="stationary")),
    "convergent rates": (STAR_TREE, ["y", "z"], {"y": "se"}, ou.Shifts(1, rates=0.5, convergent=True)),
    "jumps": (FIVE_TIP_TREE, *GAPS_AND_ERRORS, ou.VariableRates(rates=0, jumps=2)),
    "jumps and rates": (STAR_TREE, ["y", "z"], {"y": "se"}, ou.VariableRates(rates=0.5, jumps=1)),
}
OPTIMA = "optimum_effect__"  # the value variable of `optimum`


def load_case(name):
    tree, traits, se, hypothesis = CASES[name]
    return hypothesis, ou.load(tree, TABLE, traits, se=se)


def compile_density(pymc_model):
    """Return a function from a point to its log-density and the gradient for each continuous variable."""
    continuous = pymc_model.continuous_value_vars
    gradients = [pymc_model.dlogp([pymc_model.values_to_rvs[value]]) for value in continuous]
    function = build_interpreted_function(pymc_model.value_vars, [pymc_model.logp(), *gradients])

    def compute_density(point):
        value, *outputs = function(*(point[variable.name] for variable in pymc_model.value_vars))
        return float(value), {variable.name: output for variable, output in zip(continuous, outputs, strict=True)}

    return compute_density


def build_point(optimum_indices, has_shift, classes):
    shifts = has_shift.astype(int)
    return {"optimum_index": optimum_indices[1:], "shift": shifts, "jump": shifts, "rate_class": classes[1:]}


def integrate_optima(compute_density, point, shape):
    """Return the log integral over the used optima, which is exact because the log-density is quadratic in them."""
    size = (point["optimum_index"].max() + 1) * shape[1]
    value, gradient = compute_density(point | {OPTIMA: np.zeros(shape)})
    gradient, units = gradient[OPTIMA][:size], np.eye(size, np.prod(shape)).reshape(size, *shape)
    precision = np.array([gradient - compute_density(point | {OPTIMA: unit})[1][OPTIMA][:size] for unit in units])
    return value + (gradient @ np.linalg.solve(precision, gradient) - np.linalg.slogdet(precision / 2 / np.pi)[1]) / 2


@pytest.mark.parametrize("name", CASES)
def test_logp_matches_enumeration(name):
    model = bind_with_fixed_params(*load_case(name))
    states, prior, likelihood = enumerate_states(model)
    compute_density, shape = compile_density(model.build_pymc_model()), (states[0].shape[1], len(model.data.each))
    if model.event_component.pool_sizes.size == 1:  # Repeated optima have a negligible prior probability.
        candidates = np.flatnonzero(states[0].max(1) == states[1].sum(1))
    else:
        candidates = np.arange(prior.size)
    for row in [0, candidates[-1], *np.random.default_rng(0).choice(candidates, 8)]:
        point = build_point(*(state[row] for state in states))
        value = compute_density(point)[0] if "jump" in name else integrate_optima(compute_density, point, shape)
        assert value == pytest.approx(prior[row] + likelihood[row], abs=1e-7)


def test_logp_rejects_invalid_optimum_indices():
    hypothesis, data = load_case("convergent rates")
    pymc_model = hypothesis.bind(data).build_pymc_model()
    indices, shifts = (pymc_model.rvs_to_values[pymc_model[name]] for name in ("optimum_index", "shift"))
    compute_log_prior = build_interpreted_function([indices, shifts], pymc_model.logp([pymc_model["optimum_index"]]))
    assert np.isfinite(compute_log_prior([1, 0, 1], [1, 0, 1]))
    for invalid_indices in ([1, 1, 1], [1, 0, 0], [2, 0, 1], [1, 0, -1]):
        assert compute_log_prior(invalid_indices, [1, 0, 1]) == -np.inf


@pytest.mark.parametrize("name", ["separate", "convergent rates", "jumps and rates"])
def test_gradient_matches_finite_differences(name):
    hypothesis, data = load_case(name)
    if name == "separate":
        hypothesis = replace(hypothesis, expected=pm.Uniform.dist(0.5, 2))
    pymc_model, rng = hypothesis.bind(data).build_pymc_model(), np.random.default_rng(1)
    compute_density, shapes = compile_density(pymc_model), pymc_model.eval_rv_shapes()
    point = {value.name: rng.normal(0, 0.5, shapes[value.name]) for value in pymc_model.continuous_value_vars}
    point |= build_point(np.array([0, 1, 0, 2]), np.array([1, 0, 1]), np.array([0, 3, 7, 0]))
    for key, gradient in compute_density(point)[1].items():
        direction = rng.normal(size=shapes[key])
        upper, lower = (compute_density(point | {key: point[key] + step * direction})[0] for step in (1e-5, -1e-5))
        assert gradient @ direction.ravel() == pytest.approx((upper - lower) / 2e-5, rel=1e-5, abs=1e-6), key


@pytest.mark.parametrize("name", ["one trait", "convergent rates", "jumps and rates"])
def test_prior_draws_match_enumeration_and_prior_fit(name):
    model = bind_with_fixed_params(*load_case(name))
    (indices, has_shift, classes), prior, _ = enumerate_states(model)
    draws = pm.sample_prior_predictive(
        4000, model.build_pymc_model(), random_seed=0, compile_kwargs={"mode": "FAST_COMPILE"}
    )
    counts = {
        "n_shifts": has_shift.sum(1),
        "n_jumps": has_shift.sum(1),
        "n_optima": indices.max(1) + 1,
        "n_rate_shifts": (classes > 0).sum(1),
    }
    for key in (key for key in draws.prior.data_vars if key.startswith("n_")):
        expected = np.bincount(counts[key], softmax(prior))
        frequencies = np.bincount(draws.prior[key].values[0], minlength=expected.size) / 4000
        np.testing.assert_allclose(frequencies, expected, atol=0.025, err_msg=key)
    prior_fit = ou.Fit.of(model, Settings(1, 2, 3000, 20, prior_only=True, progress=False))
    expected = model.simulate(prior_fit.draws, np.random.default_rng(0)).reshape(6000, -1)
    traits = draws.prior_predictive.y.values.reshape(4000, -1)
    for get_statistic in (lambda x: x, lambda x: x - x[:, :1]):
        for column in np.flatnonzero(~np.isnan(expected[0])):
            actual_values, expected_values = (get_statistic(x)[:, column] for x in (traits, expected))
            for quantile in np.quantile(expected_values, [0.1, 0.5, 0.9]):
                assert np.mean(actual_values <= quantile) == pytest.approx(
                    np.mean(expected_values <= quantile), abs=0.04
                )


def test_step_rejects_a_partial_block():
    from ou_pymc.pymc_ops.optima import OptimaStep

    hypothesis, data = load_case("jumps and rates")
    with hypothesis.model(data) as pymc_model:
        variables, options = [pymc_model["jump"], pymc_model["rate_class"]], {"mode": "FAST_COMPILE"}
        OptimaStep(variables, compile_kwargs=options)
        with pytest.raises(ou.InputError, match="one block"):
            OptimaStep(variables[:1], compile_kwargs=options)
        pm.Potential("penalty", -pymc_model["n_rate_shifts"].astype(float))
        with pytest.raises(ou.InputError, match="one block"):
            OptimaStep(variables, compile_kwargs=options)


def assert_same_distribution(fits, samples, label):
    """Compare the fractions of two fits' `samples` below three quantiles, within 4.5 Monte Carlo standard errors."""
    for quantile in np.unique(np.quantile(samples[1], [0.15, 0.5, 0.85])):
        indicators = [fit.sample.by_chain(x <= quantile).astype(float) for fit, x in zip(fits, samples, strict=True)]
        if all(np.ptp(x) for x in indicators):
            error = np.sqrt(sum(x.var() / compute_r_hat_and_ess(x)[1] for x in indicators))
            assert error < 0.04, label
        else:
            error = 0.002
        assert indicators[0].mean() == pytest.approx(indicators[1].mean(), abs=4.5 * error), label


@pytest.mark.slow
@pytest.mark.parametrize(
    ("traits", "se", "hypothesis"),
    [
        pytest.param(["y", "z"], None, ou.Shifts(1.5, rates=1, root="stationary"), id="shifts"),
        pytest.param(*GAPS_AND_ERRORS, ou.VariableRates(rates=1, jumps=1.5), id="jumps"),
        pytest.param("y", None, ou.Shifts(2, rates=0, convergent=True), id="convergent, one trait"),
        pytest.param(*GAPS_AND_ERRORS, ou.Shifts(2, rates=1, convergent=True), id="convergent"),
    ],
)
def test_pm_sample_matches_fit(traits, se, hypothesis):
    data = ou.load(FIVE_TIP_TREE, TABLE, traits, se=se)
    with hypothesis.model(data):
        idata = pm.sample(1000, tune=400, chains=2, cores=1, random_seed=1, quiet=True)
        replicates = pm.sample_posterior_predictive(idata, random_seed=1, progressbar=False).posterior_predictive.y
    fits = wrapped, direct = hypothesis.wrap(data, idata), ou.fit(data, hypothesis, seed=1, draws=1000, progress=False)
    assert wrapped.rows.keys() == direct.rows.keys()
    for name in direct.rows:
        assert_same_distribution(fits, [fit.rows[name] for fit in fits], name)
    assert_same_distribution(fits, [fit.log_joint.ravel() for fit in fits], "log-likelihood")
    sizes = [np.where(fit.draws["shift_node"].T > 0, fit.draws["shift_size"].T, 0) for fit in fits]
    assert_same_distribution(fits, [np.abs(x).reshape(-1, x.shape[-1]).sum(0) for x in sizes], "sizes")
    for average, name in {"shift": "shift_node", "rate_shift": "rate_node"}.items():
        for node in range(1, FIVE_TIP_TREE.num_nodes) if name in direct.draws else ():
            indicators = [(fit.draws[name] == node).any(1).astype(float) for fit in fits]
            assert_same_distribution(fits, indicators, f"{name} {node}")
            assert wrapped.sample.averages[average][:, node - 1].mean() == pytest.approx(indicators[0].mean())
    if direct.sharing:
        np.testing.assert_allclose(wrapped.shared_optima(), direct.shared_optima(), atol=0.08)
    simulated = direct.model.simulate(direct.draws, np.random.default_rng(0)).reshape(-1, *replicates.shape[2:])
    assert_same_distribution(fits, [replicates.values[..., 0, 0].ravel(), simulated[:, 0, 0]], "replicates")
    with pytest.raises(ou.InputError, match="another model"):
        replace(hypothesis, defaults=ou.DefaultPriors(tip_sd_spread=0.3)).wrap(data, idata)
