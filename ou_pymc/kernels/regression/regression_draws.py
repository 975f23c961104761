"""Quantities computed from a regression's parameter draws, always conditional on the measured predictors."""

import math

import numpy as np

from ou_pymc.compilation.decorators import inline_no_refcount, kernel
from ou_pymc.compilation.intrinsics import get_block, stack_block
from ou_pymc.kernels import methods
from ou_pymc.kernels.binary_tree import LEAF
from ou_pymc.kernels.markov import history as sampled
from ou_pymc.kernels.regression.regression_likelihood import (
    allocate_work,
    compute_trait_terms,
    run_regression_upward_pass,
    set_leaf_observations,
)
from ou_pymc.kernels.regression.regression_transitions import (
    EXPECTED_VALUE,
    RegressionData,
    RegressionWork,
    add_covariate_effects,
    fill_multiregime_branch,
    fill_regression_transitions,
    get_reversion_fraction,
)
from ou_pymc.kernels.scalar import contrasts
from ou_pymc.kernels.scalar.events import NODE, compose_branch_transition, get_parent
from ou_pymc.kernels.scalar.gaussian_tree import A, B, V
from ou_pymc.kernels.scalar.process import SHAPE
from ou_pymc.kernels.scalar.simulate import ProcessDraws, fill_draw_transitions, get_draw_links
from ou_pymc.kernels.vector.blocks import copy_block
from ou_pymc.kernels.vector.vector_messages import (
    compute_node_posterior,
    condition_normal,
    predict_node,
    reset_observations,
    run_downward_pass,
    sample_node_states,
    set_observation,
)


@kernel
def load_draw(
    data: RegressionData, draws: ProcessDraws, s: int, work: RegressionWork
) -> tuple[np.ndarray, int, np.ndarray]:
    """Fill the transitions of draw `s`. Return its links, node count and slope shift effects per leaf."""
    k, links = (
        fill_draw_transitions(data.process, data.forest, draws, s, work.trait),
        get_draw_links(data.forest, draws, s),
    )
    node_count, shift_effects = data.forest.sizes[k], np.zeros(data.measured.shape[2])
    fill_regression_transitions(data, draws.p[s], k, links, draws.histories[s], work)
    for c in range(draws.slope_shifts.shape[2]):
        optimal_slope_shifts, realized_slope_shifts = np.zeros(node_count), np.zeros(node_count)
        for i in range(draws.nodes.shape[1]):
            if draws.nodes[s, i] >= 0:
                optimal_slope_shifts[draws.nodes[s, i]] += draws.slope_shifts[s, i, c]
        for node in range(1, node_count):
            parent = get_parent(links, node)
            optimal_slope_shifts[node] += optimal_slope_shifts[parent]
            realized_slope_shifts[node] = realized_slope_shifts[parent] + get_reversion_fraction(
                data, work.trait, node
            ) * (optimal_slope_shifts[node] - realized_slope_shifts[parent])
        for i in range(shift_effects.size):
            tip = links[LEAF, i]
            shift_effects[i] += (
                realized_slope_shifts[tip] + draws.p[s, SHAPE] * optimal_slope_shifts[tip]
            ) * data.columns[EXPECTED_VALUE, c, i]
    return links, node_count, shift_effects


@inline_no_refcount
def compute_leaf_trait_moments(
    data: RegressionData, work: RegressionWork, tip: int, i: int, normal: np.ndarray
) -> tuple[float, float]:
    """Return the mean and variance of leaf `i`'s trait, excluding measurement error, if its state follows `normal`."""
    d, rows = len(data.state), stack_block(data.state)
    set_leaf_observations(data, work.slopes, tip, i, 0.0, 0.0, rows)
    mean, variance = -rows[0, d], 0.0
    for r in range(d):
        mean += rows[0, r] * normal[r, d]
        for c in range(d):
            variance += rows[0, r] * normal[r, c] * rows[0, c]
    return mean, max(variance, 0.0)


@methods.simulate_traits.register(RegressionData)
@kernel
def simulate_traits(data: RegressionData, draws: ProcessDraws, rng: np.random.Generator) -> np.ndarray:
    out, work, no_values = np.empty((draws.members.size, data.tips.shape[1])), allocate_work(data), np.empty(0)
    for s in range(len(out)):
        (links, node_count, shift_effects), error_variances = (
            load_draw(data, draws, s, work),
            compute_trait_terms(data, draws.p[s])[1],
        )
        run_regression_upward_pass(data, links, node_count, no_values, no_values, work)
        sample_node_states(work.vector_model, links, node_count, True, rng)
        for i in range(error_variances.size):
            tip = links[LEAF, i]
            value = compute_leaf_trait_moments(
                data, work, tip, i, get_block(data.state, work.vector_model.predicted, tip)
            )[0]
            out[s, i] = value + shift_effects[i] + math.sqrt(error_variances[i]) * rng.standard_normal()
    return out


@methods.compute_node_moments.register(RegressionData)
@kernel
def compute_node_moments(data: RegressionData, draws: ProcessDraws, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return posterior means and sds of `nodes`. Leaves include the direct predictors' effects; ancestors do not."""
    mean, sd = np.empty((nodes.shape[1], draws.members.size)), np.empty((nodes.shape[1], draws.members.size))
    work, posterior = allocate_work(data), stack_block(data.state)
    for s in range(draws.members.size):
        (links, node_count, shift_effects), (y, error_variances) = (
            load_draw(data, draws, s, work),
            compute_trait_terms(data, draws.p[s]),
        )
        run_regression_upward_pass(data, links, node_count, y - shift_effects[: y.size], error_variances, work)
        run_downward_pass(work.vector_model, links, node_count)
        leaf_indices = np.full(node_count, -1)
        for i in range(shift_effects.size):
            leaf_indices[links[LEAF, i]] = i
        for row, node in enumerate(nodes[draws.members[s]]):
            compute_node_posterior(work.vector_model, node, posterior)
            node_mean, variance, i = posterior[0, len(posterior)], max(posterior[0, 0], 0.0), leaf_indices[node]
            if i >= 0:
                node_mean, variance = compute_leaf_trait_moments(data, work, node, i, posterior)
            mean[row, s], sd[row, s] = node_mean + (shift_effects[i] if i >= 0 else 0.0), math.sqrt(variance)
    return mean, sd


@kernel
def compute_expected_predictors(data: RegressionData, p: np.ndarray) -> np.ndarray:
    """Return the mean of each leaf's latent predictors given only their measurements, on the first binary tree."""
    links, node_count = data.forest.links[0], data.forest.sizes[0]
    work, posterior = allocate_work(data), stack_block(data.state)
    methods.compute_tree_log_likelihood(data, p, 0, links, np.empty((0, 4)), work)
    run_downward_pass(work.vector_model, links, node_count)
    out = np.empty_like(data.measured[0])
    for i in range(out.shape[1]):
        compute_node_posterior(work.vector_model, links[LEAF, i], posterior)
        for c in range(len(out)):
            out[c, i] = posterior[1 + c, len(posterior)]
    return out


@contrasts.reduce_to_scalar.register(RegressionData)
@kernel
def reduce_to_scalar(
    data: RegressionData, draws: ProcessDraws, s: int, values: np.ndarray, out: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sample every node's predictors given the data, and write the trait's conditional scalar model to `out`."""
    state, d, work = data.state, len(data.state), allocate_work(data)
    (links, node_count, shift_effects), (y, error_variances) = (
        load_draw(data, draws, s, work),
        compute_trait_terms(data, draws.p[s]),
    )
    for i in range(y.size):
        y[i] = values[i] - shift_effects[i]
    run_regression_upward_pass(data, links, node_count, y, error_variances, work)
    sample_node_states(work.vector_model, links, node_count, True, rng)
    normal, rows, sampled_states = stack_block(state), stack_block(state), work.vector_model.predicted
    for node in range(node_count):
        copy_block(get_block(state, work.vector_model.innovations, node), normal)
        reset_observations(rows)
        for c in range(1, d):
            parent_value = sampled_states[get_parent(links, node), c, d] if node else 0.0
            normal[0, d] += work.vector_model.transition_matrices[node, 0, c] * parent_value
            set_observation(rows, c, sampled_states[node, c, d] - parent_value, 0.0)
        condition_normal(state, normal, rows, normal)
        out[A, node], out[B, node], out[V, node] = work.trait[A, node], normal[0, d], max(normal[0, 0], 0.0)
    for i in range(y.size):
        tip = links[LEAF, i]
        y[i] -= (
            compute_leaf_trait_moments(data, work, tip, i, get_block(state, sampled_states, tip))[0]
            - sampled_states[tip, 0, d]
        )
    return y, error_variances


@sampled.compute_tip_regression.register(RegressionData)
@kernel
def compute_tip_regression(
    data: RegressionData, p: np.ndarray, history: np.ndarray, work: RegressionWork, rng: np.random.Generator
) -> np.ndarray:
    state, links, node_count, model = data.state, data.forest.links[0], data.forest.sizes[0], work.vector_model
    coefficients, species_count = np.zeros(1 + data.sources.size), data.tips.shape[1]
    copy_block(get_block(state, model.innovations, 0), get_block(state, model.predicted, 0))
    for node in range(1, node_count):
        copy_block(
            get_block(state, model.predicted, get_parent(links, node)), get_block(state, model.parent_predicted, node)
        )
        predict_node(model, node)
    for i in range(species_count):
        coefficients[0] += model.predicted[links[LEAF, i], 0, len(state)] / species_count
        for c in range(data.sources.size):
            coefficients[1 + c] += work.slopes[links[LEAF, i], c] / species_count
    for c in range(data.sources.size):
        coefficients[0] += coefficients[1 + c] * data.columns[EXPECTED_VALUE, c, :species_count].mean()
    return coefficients


@sampled.move_changes.register(RegressionData)
@kernel
def move_changes(
    data: RegressionData, p: np.ndarray, links: np.ndarray, history: np.ndarray, row: int, i: int, work: RegressionWork
) -> None:
    tip, trait_work, (y, error_variances) = int(history[row, NODE]), work.trait, compute_trait_terms(data, p)
    spans = data.forest.spans[0]
    trait_work[A, tip], trait_work[B, tip], trait_work[V, tip], _ = compose_branch_transition(
        data.process, p, links, spans, history, row
    )
    fill_multiregime_branch(data, p, links, history, row, work)
    add_covariate_effects(data, p, links, i, work)
    set_leaf_observations(
        data, work.slopes, tip, i, y[i], error_variances[i], get_block(data.state, work.vector_model.observations, tip)
    )
    predict_node(work.vector_model, tip)


sampled.exchange_components.register(RegressionData)(sampled.exchange_by_density)
