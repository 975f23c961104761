"""The vector model of a regression with the shift sizes marginalized out, and its messages.

The state is the trait, the realized shift in each slope, the optimum, the shift in each optimal slope, and the latent
predictors. In that order every A is upper triangular. A slope shift rotates the line about the clade's mean of the
predictor, and multiplies the predictor's expected value.
"""

from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline_no_refcount, jit_no_refcount, kernel, to_signed
from ou_pymc.compilation.intrinsics import get_block, stack_block
from ou_pymc.kernels.binary_tree import CHILD, LEAF, Forest
from ou_pymc.kernels.regression import regression_likelihood as regression
from ou_pymc.kernels.regression.regression_transitions import (
    EXPECTED_VALUE,
    RegressionData,
    RegressionWork,
    fill_regression_transitions,
    get_latent_offsets,
    get_reversion_fraction,
)
from ou_pymc.kernels.relaxed import methods
from ou_pymc.kernels.relaxed.branches import ascend_later_node
from ou_pymc.kernels.relaxed.methods import ShiftIndicatorArrays
from ou_pymc.kernels.scalar.events import (
    BRANCH_FACTOR,
    CLASS_COUNT,
    RATE_FACTORS,
    ROOT_CLASS,
    fill_history_transitions,
    get_parent,
    scale_rates,
)
from ou_pymc.kernels.scalar.gaussian_tree import LOG_2PI, A, V
from ou_pymc.kernels.scalar.likelihood import compute_replicate_log_density, is_admissible
from ou_pymc.kernels.scalar.process import FREE, SHAPE, SHIFT_SD, THETA_SD, WITHIN
from ou_pymc.kernels.vector.blocks import State, allocate_blocks, clear_block, copy_block
from ou_pymc.kernels.vector.vector_messages import (
    VectorModel,
    accumulate_residuals,
    allocate_vector_model,
    deviance_to_log_density,
    marginalize_noise,
    merge_observations,
    propagate_to_parent,
    reset_observations,
)

INTERCEPT, SLOPES = 1, 2  # Bit flags. A shift's kind is either or both.


class RegressionShiftData(NamedTuple):
    regression: RegressionData
    forest: Forest
    state: State
    line: State  # one entry for the intercept, and one per slope if slopes shift
    pivots: np.ndarray  # (nodes, shifting slopes): the predictor values about which the line rotates


class RegressionMessages(NamedTuple):
    """`vector_model.innovations` excludes the trait's variance, stored at the root's rate in entry [0, d + 1]."""

    vector_model: VectorModel
    line: State
    pivots: np.ndarray
    base: RegressionWork  # work arrays of the regression without shifts
    rows: np.ndarray  # per node, or per node and rate class: observations at the top of the branch, below any shift
    deviances: np.ndarray  # of the contrasts within the clade, for each block of `rows`
    variances: (
        np.ndarray
    )  # of a shift in the intercept and in each slope; the last entry is the log-likelihood constant


@methods.allocate_state.register(RegressionShiftData)
@kernel
def allocate_state(data: RegressionShiftData, with_rates: bool) -> RegressionMessages:
    node_count = data.forest.sizes[0]
    model, message_count = (
        allocate_vector_model(data.state, node_count),
        node_count * (CLASS_COUNT if with_rates else 1),
    )
    arrays = allocate_blocks(data.state, message_count), np.empty((message_count, 2)), np.empty(len(data.line) + 1)
    return RegressionMessages(model, data.line, data.pivots, regression.allocate_work(data.regression), *arrays)


@kernel
def get_shift_sds(data: RegressionShiftData, p: np.ndarray) -> np.ndarray:
    """Return the prior sds of a shift in the intercept and in each slope."""
    sds = np.empty(len(data.line))
    for c in range(sds.size):
        sds[c] = p[get_latent_offsets(data.regression)[3] + c - 1 if c else SHIFT_SD]
    return sds


@inline_no_refcount
def get_message_index(node: int, rate_class: int) -> int:
    """Return the index into `rows`. `rate_class` is 0 if messages are stored only for the current class."""
    return to_signed(node) * CLASS_COUNT + to_signed(rate_class) - 1 if rate_class else to_signed(node)


@inline_no_refcount
def add_shift_covariance(messages: RegressionMessages, node: int, kind: int, normal: np.ndarray) -> None:
    optimum_coordinate = len(messages.line)
    normal[optimum_coordinate, optimum_coordinate] += messages.variances[0] if kind & INTERCEPT else 0.0
    for c in range(1, optimum_coordinate):
        variance, pivot = messages.variances[c] if kind & SLOPES else 0.0, messages.pivots[node, c - 1]
        normal[optimum_coordinate, optimum_coordinate] += variance * pivot * pivot
        normal[optimum_coordinate + c, optimum_coordinate + c] += variance
        normal[optimum_coordinate, optimum_coordinate + c] -= variance * pivot
        normal[optimum_coordinate + c, optimum_coordinate] -= variance * pivot


@inline_no_refcount
def compute_class_innovation(messages: RegressionMessages, node: int, rate_class: int, out: np.ndarray) -> None:
    """Write to `out` the `[V | b]` of the branch above `node` in `rate_class`."""
    copy_block(get_block(messages.vector_model.state, messages.vector_model.innovations, node), out)
    out[0, 0] += out[0, len(out) + 1] * (
        RATE_FACTORS[rate_class] if rate_class else messages.base.trait[BRANCH_FACTOR, node]
    )


@inline_no_refcount
def compute_parent_observations(
    messages: RegressionMessages, node: int, inherited_class: int, indicators: ShiftIndicatorArrays, out: np.ndarray
) -> int:
    """Write a branch's observations above its shift to `out`, given `inherited_class`; return their row index."""
    state, shift = messages.vector_model.state, stack_block(messages.vector_model.state)
    row = get_message_index(node, indicators[1][node] if inherited_class and indicators[1][node] else inherited_class)
    copy_block(get_block(state, messages.rows, row), out)
    if indicators[0][node]:
        clear_block(shift)
        add_shift_covariance(messages, node, indicators[0][node], shift)
        marginalize_noise(state, out, shift, out)
    return row


@inline_no_refcount
def recompute_node_messages(
    messages: RegressionMessages, node: int, left: int, indicators: ShiftIndicatorArrays, by_class: bool
) -> None:
    """Recompute the messages of `node` from its children `left` and `left + 1`. `left` is 0 at a tip."""
    model, state, deviances = messages.vector_model, messages.vector_model.state, messages.deviances
    left_observations, right_observations, innovation, observations = (
        stack_block(state),
        stack_block(state),
        stack_block(state),
        get_block(state, model.observations, node),
    )
    for rate_class in range(1 if by_class else 0, CLASS_COUNT + 1 if by_class else 1):
        deviance, row = (0.0, 1.0), get_message_index(node, rate_class)
        if left:
            left_row, right_row = (
                compute_parent_observations(messages, left, rate_class, indicators, left_observations),
                compute_parent_observations(messages, left + 1, rate_class, indicators, right_observations),
            )
            deviance = (
                deviances[left_row, 0] + deviances[right_row, 0],
                deviances[left_row, 1] * deviances[right_row, 1],
            )
            deviance = merge_observations(state, left_observations, right_observations, observations, deviance)
        compute_class_innovation(messages, node, rate_class, innovation)
        propagate_to_parent(
            state,
            observations,
            get_block(state, model.transition_matrices, node),
            innovation,
            get_block(state, messages.rows, row),
        )
        deviances[row, 0], deviances[row, 1] = deviance


@jit_no_refcount
def refresh_node_messages(
    messages: RegressionMessages, node: int, left: int, indicators: ShiftIndicatorArrays, by_class: bool
) -> None:
    recompute_node_messages(messages, node, left, indicators, by_class)


@jit_no_refcount
def refresh_all_messages(
    messages: RegressionMessages, links: np.ndarray, indicators: ShiftIndicatorArrays, by_class: bool
) -> None:
    for node in range(indicators[0].size - 1, -1, -1):
        recompute_node_messages(messages, node, to_signed(links[CHILD, node]), indicators, by_class)


@inline_no_refcount
def compute_root_log_likelihood(messages: RegressionMessages, by_class: bool) -> float:
    row = get_message_index(0, ROOT_CLASS if by_class else 0)
    deviance = messages.deviances[row, 0], messages.deviances[row, 1]
    deviance = accumulate_residuals(deviance, get_block(messages.vector_model.state, messages.rows, row))
    return deviance_to_log_density(deviance, 0) + messages.variances[-1]


@jit_no_refcount
def refresh_ancestors(
    messages: RegressionMessages,
    links: np.ndarray,
    indicators: ShiftIndicatorArrays,
    first: int,
    second: int,
    by_class: bool,
) -> float:
    first, second = to_signed(get_parent(links, first)), to_signed(get_parent(links, second))
    while True:
        node = max(first, second)
        refresh_node_messages(messages, node, to_signed(links[CHILD, node]), indicators, by_class)
        if node == 0:
            return compute_root_log_likelihood(messages, by_class)
        first, second = ascend_later_node(links, first, second)


@methods.update_paths.register(RegressionMessages)
@inline_no_refcount
def update_paths(
    messages: RegressionMessages, links: np.ndarray, indicators: ShiftIndicatorArrays, first: int, second: int
) -> float:
    return refresh_ancestors(messages, links, indicators, first, second, np.bool_(False))


@methods.update_class_paths.register(RegressionMessages)
@inline_no_refcount
def update_class_paths(
    messages: RegressionMessages, links: np.ndarray, indicators: ShiftIndicatorArrays, first: int, second: int
) -> float:
    return refresh_ancestors(messages, links, indicators, first, second, np.bool_(True))


@inline_no_refcount
def embed_block(source: np.ndarray, extra_count: int, out: np.ndarray) -> None:
    """Copy the regression's block `source` to `out`, whose state has `extra_count` more coordinates after the trait."""
    for r in range(len(source)):
        for c in range(len(source) + 2):
            out[r + extra_count if r else 0, c + extra_count if c else 0] = source[r, c]


@jit_no_refcount
def set_branch_transitions(data: RegressionShiftData, p: np.ndarray, messages: RegressionMessages) -> None:
    """Fill the transitions from those of the regression without shifts. The optimum is relative to its prior mean."""
    regression_data, state, model, base = data.regression, data.state, messages.vector_model, messages.base
    optimum_coordinate, d = len(data.line), len(state)
    for node in range(data.forest.sizes[0]):
        transition_matrix, innovation = (
            get_block(state, model.transition_matrices, node),
            get_block(state, model.innovations, node),
        )
        clear_block(transition_matrix)
        clear_block(innovation)
        reset_observations(get_block(state, model.observations, node))
        embed_block(
            get_block(regression_data.state, base.vector_model.innovations, node),
            2 * optimum_coordinate - 1,
            innovation,
        )
        innovation[0, 0], innovation[0, d + 1], base.trait[BRANCH_FACTOR, node] = 0.0, base.trait[V, node], 1.0
        for c in range(d):
            transition_matrix[c, c] = base.trait[A, node] if c < optimum_coordinate else 1.0
        for c in range(optimum_coordinate):
            transition_matrix[c, optimum_coordinate + c] = get_reversion_fraction(regression_data, base.trait, node)
    clear_block(get_block(state, model.transition_matrices, 0))
    root, root_variance = (
        get_block(state, model.innovations, 0),
        0.0 if regression_data.process.root == FREE else p[THETA_SD] ** 2,
    )
    (
        root[0, 0],
        root[0, optimum_coordinate],
        root[optimum_coordinate, 0],
        root[optimum_coordinate, optimum_coordinate],
    ) = root_variance, root_variance, root_variance, p[THETA_SD] ** 2


@jit_no_refcount
def set_all_leaf_observations(
    data: RegressionShiftData, p: np.ndarray, y: np.ndarray, error_variances: np.ndarray, messages: RegressionMessages
) -> None:
    """Fill the observations of every leaf. If `p[SHAPE]` is set, a shift acts as a jump."""
    regression_data, optimum_coordinate, base_rows = data.regression, len(data.line), stack_block(data.regression.state)
    for i in range(regression_data.measured.shape[2]):
        tip, (value, variance) = (
            data.forest.links[0, LEAF, i],
            (y[i], error_variances[i]) if i < y.size else (np.nan, 0.0),
        )
        rows = get_block(data.state, messages.vector_model.observations, tip)
        regression.set_leaf_observations(regression_data, messages.base.slopes, tip, i, value, variance, base_rows)
        embed_block(base_rows, 2 * optimum_coordinate - 1, rows)
        for c in range(optimum_coordinate):
            if i < y.size:
                rows[0, c] = regression_data.columns[EXPECTED_VALUE, c - 1, i] if c else 1.0
                rows[0, optimum_coordinate + c] = p[SHAPE] * rows[0, c]


@methods.compute_collapsed_log_likelihood.register(RegressionShiftData)
@kernel
def compute_collapsed_log_likelihood(
    data: RegressionShiftData, p: np.ndarray, indicators: ShiftIndicatorArrays, messages: RegressionMessages
) -> float:
    regression_data, links, base, empty_history = data.regression, data.forest.links[0], messages.base, np.empty((0, 4))
    if not is_admissible(regression_data.process, p):
        return -np.inf
    fill_history_transitions(regression_data.process, p, regression_data.forest, 0, links, empty_history, base.trait)
    fill_regression_transitions(regression_data, p, 0, links, empty_history, base)
    set_branch_transitions(data, p, messages)
    if indicators[1].size:
        scale_rates(links, indicators[1].size, indicators[1], base.trait)
    y, error_variances = regression.compute_trait_terms(regression_data, p)
    set_all_leaf_observations(data, p, y, error_variances, messages)
    for c, sd in enumerate(get_shift_sds(data, p)):
        messages.variances[c] = sd * sd
    messages.variances[-1] = (
        compute_replicate_log_density(regression_data.tips, p[WITHIN])[0]
        - 0.5 * regression.count_observed_values(regression_data) * LOG_2PI
    )
    refresh_all_messages(messages, links, indicators, np.bool_(False))
    return compute_root_log_likelihood(messages, np.bool_(False))
