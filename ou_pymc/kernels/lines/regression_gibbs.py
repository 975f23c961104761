"""Gibbs sweeps over the shifts of a regression, and quantities computed from their draws."""

import math

import numpy as np

from ou_pymc.compilation.decorators import inline, inline_no_refcount, jit_no_refcount, kernel, to_signed
from ou_pymc.compilation.intrinsics import get_block, stack_block
from ou_pymc.kernels.binary_tree import CHILD, LEAF
from ou_pymc.kernels.lines.regression_messages import (
    INTERCEPT,
    SLOPES,
    RegressionMessages,
    RegressionShiftData,
    add_shift_covariance,
    allocate_state,
    compute_class_innovation,
    compute_parent_observations,
    get_message_index,
    refresh_all_messages,
    refresh_node_messages,
)
from ou_pymc.kernels.methods import VALUE
from ou_pymc.kernels.relaxed import methods
from ou_pymc.kernels.relaxed.branches import Branches, RatePrior, ReferenceDistribution
from ou_pymc.kernels.relaxed.draws import evaluate_draw, marginalize_terminal_branch
from ou_pymc.kernels.relaxed.messages import THETA
from ou_pymc.kernels.relaxed.methods import ShiftIndicatorArrays
from ou_pymc.kernels.relaxed.rates import ChoiceTables, draw_categorical, draw_indicators
from ou_pymc.kernels.scalar.events import BRANCH_FACTOR, CLASS_COUNT, ROOT_CLASS, get_parent
from ou_pymc.kernels.scalar.process import EXPECTED_SHIFTS
from ou_pymc.kernels.scalar.simulate import ProcessDraws
from ou_pymc.kernels.vector.blocks import clear_block, copy_block
from ou_pymc.kernels.vector.vector_messages import (
    accumulate_residuals,
    compute_information,
    condition_normal,
    marginalize_noise,
    propagate_to_child,
    sample_normal,
)


@inline_no_refcount
def count_shift_kinds(messages: RegressionMessages) -> int:
    """Return the number of shift kinds, including no shift."""
    return 1 + INTERCEPT + (SLOPES if len(messages.line) > 1 else 0)


@inline_no_refcount
def marginalize_shift_size(
    exponent: float, divisor: float, score: float, precision: float, variance: float
) -> tuple[float, float]:
    """Update the likelihood `exp(exponent) / sqrt(divisor)` by marginalizing out one normal shift size."""
    variance_ratio = 1 + variance * precision
    return exponent + 0.5 * variance * score * score / variance_ratio, divisor * variance_ratio


@inline_no_refcount
def compute_kind_likelihoods(
    messages: RegressionMessages,
    node: int,
    rate_class: int,
    normal: np.ndarray,
    exponents: np.ndarray,
    divisors: np.ndarray,
) -> None:
    """Write the likelihood of each shift kind on a branch in `rate_class`, given the `normal` at its top."""
    state, row, optimum_coordinate = (
        messages.vector_model.state,
        get_message_index(node, rate_class),
        len(messages.line),
    )
    d, residuals, information_block, projection = len(state), stack_block(state), stack_block(state), stack_block(state)
    marginalize_noise(state, get_block(state, messages.rows, row), normal, residuals)
    compute_information(residuals, information_block)
    sum_of_squares, divisor = accumulate_residuals((messages.deviances[row, 0], messages.deviances[row, 1]), residuals)
    exponent = -0.5 * sum_of_squares
    for kind in range(0, count_shift_kinds(messages), SLOPES):
        for c in range(1, optimum_coordinate if kind else 1):
            pivot, variance = messages.pivots[node, c - 1], messages.variances[c]
            for i in range(optimum_coordinate, 2 * optimum_coordinate):
                projection[0, i] = (
                    information_block[i, optimum_coordinate + c] - pivot * information_block[i, optimum_coordinate]
                )
            score = information_block[optimum_coordinate + c, d] - pivot * information_block[optimum_coordinate, d]
            precision = projection[0, optimum_coordinate + c] - pivot * projection[0, optimum_coordinate]
            exponent, divisor = marginalize_shift_size(exponent, divisor, score, precision, variance)
            for i in range(optimum_coordinate, 2 * optimum_coordinate):
                kalman_gain = projection[0, i] * variance / (1 + variance * precision)
                information_block[i, d] -= kalman_gain * score
                for k in range(optimum_coordinate, 2 * optimum_coordinate):
                    information_block[i, k] -= kalman_gain * projection[0, k]
        exponents[kind, rate_class], divisors[kind, rate_class] = exponent, divisor
        with_intercept = marginalize_shift_size(
            exponent,
            divisor,
            information_block[optimum_coordinate, d],
            information_block[optimum_coordinate, optimum_coordinate],
            messages.variances[0],
        )
        exponents[kind + INTERCEPT, rate_class], divisors[kind + INTERCEPT, rate_class] = with_intercept


@jit_no_refcount
def predict_branch_top(
    messages: RegressionMessages,
    links: np.ndarray,
    node: int,
    inherited_class: int,
    indicators: ShiftIndicatorArrays,
    normal: np.ndarray,
) -> None:
    """Write to `normal` the distribution at the top of the branch above `node`, given all data outside its clade."""
    state, sibling_observations = messages.vector_model.state, stack_block(messages.vector_model.state)
    compute_parent_observations(messages, ((node - 1) ^ 1) + 1, inherited_class, indicators, sibling_observations)
    condition_normal(
        state, get_block(state, messages.vector_model.predicted, get_parent(links, node)), sibling_observations, normal
    )


@jit_no_refcount
def predict_branch_bottom(
    messages: RegressionMessages, node: int, kind: int, rate_class: int, normal: np.ndarray
) -> None:
    """Predict `node` from the `normal` at the top of its branch, with a shift of `kind`."""
    model, shifted, innovation = (
        messages.vector_model,
        stack_block(messages.vector_model.state),
        stack_block(messages.vector_model.state),
    )
    copy_block(normal, shifted)
    add_shift_covariance(messages, node, kind, shifted)
    compute_class_innovation(messages, node, rate_class, innovation)
    propagate_to_child(
        model.state,
        shifted,
        get_block(model.state, model.transition_matrices, node),
        innovation,
        get_block(model.state, model.predicted, node),
    )


@inline_no_refcount
def sample_shift_kind(
    options: ChoiceTables, node: int, prior_log_odds: float, reference: ReferenceDistribution, rng: np.random.Generator
) -> tuple[int, float]:
    """Sample the shift kind of a branch with a fixed rate. Return it and the conditional probability of any shift."""
    (exponents, divisors, weights), inverse_temperature, kind_count = (
        options,
        reference.tempering.inverse_temperature,
        len(options[0]),
    )
    log_odds, max_log_weight = (
        inverse_temperature * prior_log_odds + (1 - inverse_temperature) * reference.log_odds[node],
        0.0,
    )
    for kind in range(1, kind_count):
        log_likelihood_ratio = exponents[kind, 0] - exponents[0, 0] - 0.5 * math.log(divisors[kind, 0] / divisors[0, 0])
        weights[0, kind] = log_odds + inverse_temperature * log_likelihood_ratio
        max_log_weight = max(max_log_weight, weights[0, kind])
    total = weights[0, 0] = math.exp(-max_log_weight)
    for kind in range(1, kind_count):
        weights[0, kind] = math.exp(weights[0, kind] - max_log_weight) / (kind_count - 1)
        total += weights[0, kind]
    return min(draw_categorical(weights, total, rng), kind_count - 1), 1 - weights[0, 0] / total


@jit_no_refcount
def resample_branches(
    messages: RegressionMessages,
    links: np.ndarray,
    branches: Branches,
    indicators: ShiftIndicatorArrays,
    prior_log_odds: float,
    rate_prior: RatePrior,
    reference: ReferenceDistribution,
    rng: np.random.Generator,
    probabilities: np.ndarray,
    options: ChoiceTables,
    current_classes: np.ndarray,
    rate_shift_count: int,
) -> None:
    """Resample every branch. `current_classes` receives each node's rate class."""
    state, (shifted, classes), by_class = messages.vector_model.state, indicators, rate_prior.probability > 0
    normal = stack_block(state)
    if by_class:
        refresh_all_messages(messages, links, indicators, by_class)
    compute_class_innovation(messages, 0, 0, get_block(state, messages.vector_model.predicted, 0))
    for step in branches.euler_tour:
        node = abs(step)
        if step <= 0:
            refresh_node_messages(messages, node, to_signed(links[CHILD, node]), indicators, by_class)
            continue
        inherited_class = current_classes[get_parent(links, node)]
        predict_branch_top(messages, links, node, inherited_class, indicators, normal)
        for rate_class in range(int(by_class), CLASS_COUNT * by_class + 1 if branches.is_original[node] else 0):
            compute_kind_likelihoods(messages, node, rate_class, normal, options[0], options[1])
        if branches.is_original[node] and by_class:
            rate_shift_count = draw_indicators(
                options,
                node,
                inherited_class,
                indicators,
                rate_shift_count,
                prior_log_odds,
                rate_prior,
                reference,
                rng,
                probabilities,
            )
        elif branches.is_original[node]:
            shifted[node], shift_probability = sample_shift_kind(options, node, prior_log_odds, reference, rng)
            probabilities[node] += shift_probability
        current_classes[node] = classes[node] if by_class and classes[node] else inherited_class
        if links[CHILD, node]:
            predict_branch_bottom(messages, node, shifted[node], current_classes[node], normal)


@methods.sweep_classes.register(RegressionMessages)
@kernel
def sweep_shifts_and_rates(
    messages: RegressionMessages,
    links: np.ndarray,
    branches: Branches,
    indicators: ShiftIndicatorArrays,
    prior_log_odds: float,
    rate_prior: RatePrior,
    reference: ReferenceDistribution,
    rng: np.random.Generator,
    probabilities: np.ndarray,
) -> None:
    """Run one Gibbs sweep over the shifts, and over the rate classes if `rate_prior` allows rate shifts."""
    shape, current_classes = (
        (count_shift_kinds(messages), CLASS_COUNT + 1),
        np.full(indicators[0].size, ROOT_CLASS * (rate_prior.probability > 0)),
    )
    options, rate_shift_count = (np.zeros(shape), np.ones(shape), np.zeros(shape)), np.count_nonzero(indicators[1])
    resample_branches(
        messages,
        links,
        branches,
        indicators,
        prior_log_odds,
        rate_prior,
        reference,
        rng,
        probabilities,
        options,
        current_classes,
        rate_shift_count,
    )


@methods.sweep_shifts.register(RegressionMessages)
@inline
def sweep_shifts(
    messages: RegressionMessages,
    links: np.ndarray,
    branches: Branches,
    indicators: ShiftIndicatorArrays,
    prior_log_odds: float,
    reference: ReferenceDistribution,
    rng: np.random.Generator,
    probabilities: np.ndarray,
) -> None:
    constant_rate_prior = RatePrior(0.0, 0.0, 0, np.empty(0))
    sweep_shifts_and_rates(
        messages, links, branches, indicators, prior_log_odds, constant_rate_prior, reference, rng, probabilities
    )


@methods.compute_relaxed_leave_one_out.register(RegressionShiftData)
@kernel
def compute_leave_one_out(
    data: RegressionShiftData,
    draws: ProcessDraws,
    rate_prior: RatePrior,
    out: np.ndarray,
    replicates: np.ndarray,
    rng: np.random.Generator,
) -> None:
    state = data.state
    links = data.forest.links[0]
    node_count = data.forest.sizes[0]
    messages = allocate_state(data, np.bool_(False))
    model, trait_work, d, normal, residuals = (
        messages.vector_model,
        messages.base.trait,
        len(state),
        stack_block(state),
        stack_block(state),
    )
    kind_variances, species_indices, buffer = (
        np.empty(count_shift_kinds(messages)),
        np.full(node_count, -1),
        np.empty((2, 4 * (CLASS_COUNT + 1))),
    )
    for i in range(out.shape[1]):
        species_indices[links[LEAF, i]] = i
    for s in range(len(out)):
        indicators = evaluate_draw(data, draws, s, messages)[1]
        rate_shift_count, shift_probability = (
            np.count_nonzero(indicators[1]),
            draws.p[s, EXPECTED_SHIFTS] / rate_prior.branches,
        )
        compute_class_innovation(messages, 0, 0, get_block(state, model.predicted, 0))
        for node in range(1, node_count):
            predict_branch_top(messages, links, node, 0, indicators, normal)
            if species_indices[node] < 0:
                predict_branch_bottom(messages, node, indicators[0][node], 0, normal)
                continue
            trait_work[BRANCH_FACTOR, node] = 0.0
            for kind in range(kind_variances.size):
                predict_branch_bottom(messages, node, kind, 0, normal)
                marginalize_noise(
                    state,
                    get_block(state, model.observations, node),
                    get_block(state, model.predicted, node),
                    residuals,
                )
                kind_variances[kind] = residuals[0, d + 1]
            branch_variance_terms = (
                model.innovations[node, 0, d + 1],
                trait_work[BRANCH_FACTOR, get_parent(links, node)],
            )
            i, other_shift_count = (
                species_indices[node],
                rate_shift_count - (indicators[1][node] > 0) if indicators[1].size else -1,
            )
            out[s, i], noise = marginalize_terminal_branch(
                residuals[0, d],
                kind_variances,
                branch_variance_terms,
                shift_probability,
                rate_prior,
                other_shift_count,
                buffer,
                replicates.size,
                rng,
            )
            if replicates.size:
                replicates[s, i] = data.regression.tips[VALUE, i] - residuals[0, d] + noise


@methods.draw_shift_sizes.register(RegressionShiftData)
@kernel
def draw_shift_sizes(
    data: RegressionShiftData, draws: ProcessDraws, with_likelihood: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample the root optimum and the shift sizes.

    `with_likelihood` is ignored: a regression's prior is sampled by masking its trait values.
    """
    state = data.state
    links = data.forest.links[0]
    node_count = data.forest.sizes[0]
    messages = allocate_state(data, np.bool_(False))
    model, d, optimum_coordinate, normal = messages.vector_model, len(state), len(data.line), stack_block(state)
    root_optima = np.empty(len(draws.p))
    sizes = np.full((*draws.nodes.shape, optimum_coordinate), np.nan)
    node_shifts = np.empty((node_count, optimum_coordinate))
    for s in range(root_optima.size):
        shifted = evaluate_draw(data, draws, s, messages)[1][0]
        for node in range(node_count):
            node_state = get_block(state, model.predicted, node)
            parent_state = get_block(state, model.predicted, get_parent(links, max(node, 1)))
            if node:
                copy_block(parent_state, normal)
            else:
                clear_block(normal)
            if shifted[node]:
                add_shift_covariance(messages, node, shifted[node], normal)
                condition_normal(state, normal, get_block(state, messages.rows, node), normal)
                sample_normal(state, normal, rng)
                for c in range(optimum_coordinate):
                    node_shifts[node, c] = normal[optimum_coordinate + c, d] - parent_state[optimum_coordinate + c, d]
            if links[CHILD, node]:
                predict_branch_bottom(messages, node, 0, 0, normal)
                condition_normal(state, node_state, get_block(state, model.observations, node), node_state)
                sample_normal(state, node_state, rng)
        root_optima[s] = draws.p[s, THETA] + model.predicted[0, optimum_coordinate, d]
        for i, c in np.ndindex(sizes.shape[1:]):
            if draws.nodes[s, i] >= 0:
                sizes[s, i, c] = node_shifts[draws.nodes[s, i], c]
    return root_optima, sizes[:, :, 0].copy(), sizes[:, :, 1:].copy()
