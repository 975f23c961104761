"""Generalized least squares for the parameters that enter the mean: optima, root state and slopes."""

import math

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel
from ou_pymc.kernels.binary_tree import CHILD, FORK, LEAF, REGIME, START
from ou_pymc.kernels.methods import PREDICTORS, VALUE
from ou_pymc.kernels.scalar.gaussian_tree import LOG_2PI, A, B, G, allocate_workspace, run_upward_pass, whiten_columns
from ou_pymc.kernels.scalar.likelihood import LikelihoodData, compute_tip_observations
from ou_pymc.kernels.scalar.process import (
    ALPHA,
    FREE,
    NOISE,
    X0,
    ProcessConfig,
    fill_transitions,
    get_beta_offset,
    get_theta_offset,
)

GOLDEN_SECTION = 0.3819660112501051


@kernel
def compute_tip_weights(
    process: ProcessConfig,
    links: np.ndarray,
    node_count: int,
    work: np.ndarray,
    column_indices: np.ndarray,
    multipliers: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Write each tip's weights on the optima and the root state to `columns`.

    Requires `run_upward_pass` with all of those parameters at 1. The weight of `p[i]`, times `multipliers[i]`, is added
    to column `column_indices[i]`.
    """
    index = X0 if process.root == FREE else get_theta_offset(process) + links[REGIME, 0]
    for c in range(columns.shape[1]):
        columns[0, c] = multipliers[index] if c == column_indices[index] else 0.0
    for node in range(np.uint32(1), np.uint32(node_count)):
        parent, index = (
            links[FORK, (node - np.uint32(1)) >> np.uint32(1)],
            get_theta_offset(process) + links[REGIME, node],
        )
        is_dummy_tip = (links[CHILD, node] == 0) & (work[G, node] == 0)
        a, b = (0.0, 0.0) if is_dummy_tip else (work[A, node], work[B, node] * multipliers[index])
        target_column = column_indices[index]
        for c in range(columns.shape[1]):
            columns[node, c] = a * columns[parent, c] + (b if c == target_column else 0.0)


@inline
def copy_with_unit_optima(process: ProcessConfig, p: np.ndarray) -> np.ndarray:
    unit_p = p.copy()
    unit_p[X0] = 1.0
    for i in range(process.regimes):
        unit_p[get_theta_offset(process) + i] = 1.0
    return unit_p


@kernel
def fill_design_matrix(
    data: LikelihoodData, p: np.ndarray, member: int, column_indices: np.ndarray, out: np.ndarray
) -> None:
    """Write the tips' weights on the optima and root state, on tree `member`, to `out` (species, columns)."""
    links, node_count = data.forest.links[member], data.forest.sizes[member]
    work, columns = allocate_workspace(node_count), np.empty((node_count, out.shape[1]))
    unit_p = copy_with_unit_optima(data.process, p)
    fill_transitions(data.process, unit_p, links, data.forest.spans[member], node_count, work)
    y, error = compute_tip_observations(data, p)
    run_upward_pass(links, node_count, y, error, work)
    compute_tip_weights(data.process, links, node_count, work, column_indices, np.ones(p.size), columns)
    for i in range(out.shape[0]):
        for c in range(out.shape[1]):
            out[i, c] = columns[links[LEAF, i], c]


@kernel
def compute_gram_matrices(
    data: LikelihoodData, p: np.ndarray, free_indices: np.ndarray, grams: np.ndarray
) -> np.ndarray:
    """Fill `grams` with one Gram matrix per binary tree, and return the covariances' log determinants.

    The columns are the whitened design columns of `free_indices` and, last, the whitened residuals at `p`.
    """
    process, forest, tips = data.process, data.forest, data.tips
    width, free_count = forest.links.shape[2], free_indices.size
    column_indices, multipliers = np.full(p.size, free_count), np.empty(p.size)
    for i in range(p.size):
        multipliers[i] = -p[i]
    for c in range(free_count):
        column_indices[free_indices[c]] = c
    work, columns, whitened = (
        allocate_workspace(width),
        np.empty((width, free_count + 1)),
        np.empty((width // 2 + 1, free_count + 1)),
    )
    unit_p = copy_with_unit_optima(process, p)
    y, error = compute_tip_observations(data, p)
    beta_offset = get_beta_offset(process)
    # Weights sum to one, so starting all free optima at `level` equals subtracting `level` from the data.
    level = 0.0
    for c in range(free_count):
        multipliers[free_indices[c]] = 1.0
        level = p[free_indices[c]] if free_indices[c] < beta_offset else level
    for i in range(beta_offset):
        multipliers[i] += level if column_indices[i] == free_count else 0.0

    log_determinants = np.empty(forest.sizes.size)
    for k in range(forest.sizes.size):
        links, node_count = forest.links[k], forest.sizes[k]
        fill_transitions(process, unit_p, links, forest.spans[k], node_count, work)
        run_upward_pass(links, node_count, y, error, work)
        compute_tip_weights(process, links, node_count, work, column_indices, multipliers, columns)
        for i in range(y.size):
            columns[links[LEAF, i], free_count] += y[i] - level
        for index in range(beta_offset, p.size):
            for i in range(y.size if column_indices[index] < free_count else 0):
                columns[links[LEAF, i], column_indices[index]] = tips[PREDICTORS + index - beta_offset, i]
        log_determinants[k] = whiten_columns(links, node_count, work, columns, whitened)
        for r in range(free_count + 1):
            for c in range(r + 1):
                total = 0.0
                for j in range(node_count // 2 + 1):
                    total += whitened[j, r] * whitened[j, c]
                grams[k, r, c] = grams[k, c, r] = total
    return log_determinants


@kernel
def solve_normal_equations(gram: np.ndarray, coefficients: np.ndarray, extra_trait_count: int = 0) -> float:
    """Regress the last column of `gram` on the others, into `coefficients`; return the residual sum of squares.

    A column in the span of the earlier ones gets coefficient zero. If the last `extra_trait_count` regressors are
    further traits, return the determinant of all traits' residual cross-products to the power `1 / (1 +
    extra_trait_count)`.
    """
    free_count = coefficients.size
    reduced = gram.copy()
    for k in range(free_count):
        if not reduced[k, k] > 1e-12 * gram[k, k]:
            reduced[k, k] = np.inf
        for r in range(k + 1, free_count + 1):
            factor = reduced[k, r] / reduced[k, k]
            for c in range(r, free_count + 1):
                reduced[r, c] -= factor * reduced[k, c]
    for k in range(free_count - 1, -1, -1):
        coefficients[k] = reduced[k, free_count]
        for c in range(k + 1, free_count):
            coefficients[k] -= reduced[k, c] * coefficients[c]
        coefficients[k] /= reduced[k, k]
    sum_of_squares = reduced[free_count, free_count] ** (1 / (1 + extra_trait_count))
    for k in range(free_count - extra_trait_count, free_count):
        sum_of_squares *= reduced[k, k] ** (1 / (1 + extra_trait_count))
    return sum_of_squares


@inline
def initialize_free_parameters(data: LikelihoodData, p: np.ndarray, free_indices: np.ndarray) -> None:
    """Set the free optima to the first tip's value and the free slopes to zero, to avoid cancellation error."""
    for index in free_indices:
        p[index] = data.tips[VALUE, 0] if index < get_beta_offset(data.process) else 0.0


@kernel
def fit_means(data: LikelihoodData, p: np.ndarray, free_indices: np.ndarray) -> None:
    """Set `p[free_indices]` to the maximum likelihood values given the other parameters.

    Over a forest this uses expectation-maximization, starting from the solution on the best single tree.
    """
    tree_count, free_count = data.forest.sizes.size, free_indices.size
    grams, step, best = (
        np.empty((tree_count, free_count + 1, free_count + 1)),
        np.empty(free_count + 1),
        np.empty(free_count + 1),
    )
    initialize_free_parameters(data, p, free_indices)
    deviance = compute_gram_matrices(data, p, free_indices, grams)
    for k in range(tree_count):
        deviance[k] -= 2 * data.forest.spans[k, START, 0]
    min_deviance = np.inf
    for k in range(tree_count):
        tree_deviance = deviance[k] + solve_normal_equations(grams[k], step[:free_count])
        if tree_deviance < min_deviance or k == 0:
            min_deviance, best, step = tree_deviance, step, best
    best[free_count] = -1.0
    pooled, current_deviances = np.empty((free_count + 1, free_count + 1)), np.empty(tree_count)
    for _ in range(200 if tree_count > 1 else 0):
        for k in range(tree_count):
            current_deviances[k] = deviance[k]
            for r in range(free_count + 1):
                for c in range(free_count + 1):
                    current_deviances[k] += best[r] * grams[k, r, c] * best[c]
        previous, min_deviance = min_deviance, current_deviances.min()
        pooled[:] = 0.0
        for k in range(tree_count):
            weight = math.exp(0.5 * (min_deviance - current_deviances[k]))
            for r in range(free_count + 1):
                for c in range(free_count + 1):
                    pooled[r, c] += weight * grams[k, r, c]
        solve_normal_equations(pooled, best[:free_count])
        if 0 < abs(previous - min_deviance) < 1e-9:
            break
    for c in range(free_count):
        p[free_indices[c]] += best[c]


@inline
def compute_concentrated_log_likelihood(sum_of_squares: float, log_determinant: float, species_count: int) -> float:
    """Return the log-likelihood maximized over the scale of the covariance."""
    return -0.5 * (species_count * (LOG_2PI + 1 + math.log(sum_of_squares / species_count)) + log_determinant)


@kernel
def compute_profile_log_likelihood(
    data: LikelihoodData, p: np.ndarray, free_indices: np.ndarray, index: int, value: float, extra_trait_count: int
) -> float:
    """Maximize the likelihood over `p`, in place, with parameter `index` at `value`; return the log-likelihood.

    Requires a single binary tree and no standard errors. `index` is ALPHA, or NOISE for its ratio to sigma2. The last
    `extra_trait_count` predictors are further traits with the same alpha; the result is then the mean log-likelihood
    per trait.
    """
    regime_count, species_count = data.process.regimes, data.tips.shape[1]
    for i in range(regime_count if index == ALPHA else 1):
        p[index + i] = value
    for i in range(regime_count):
        p[ALPHA + regime_count + i] = 1.0
    grams, step = np.empty((1, free_indices.size + 1, free_indices.size + 1)), np.empty(free_indices.size)
    initialize_free_parameters(data, p, free_indices)
    log_determinant = compute_gram_matrices(data, p, free_indices, grams)[0]
    sum_of_squares = solve_normal_equations(grams[0], step, extra_trait_count)
    for c in range(free_indices.size):
        p[free_indices[c]] += step[c]
    for i in range(regime_count):
        p[ALPHA + regime_count + i] = sum_of_squares / species_count
    if index == NOISE:
        p[NOISE] *= sum_of_squares / species_count
    # The residuals are only rounding error.
    is_exact_fit = not (extra_trait_count or sum_of_squares > 1e-14 * grams[0, free_indices.size, free_indices.size])
    return (
        -np.inf if is_exact_fit else compute_concentrated_log_likelihood(sum_of_squares, log_determinant, species_count)
    )


@inline
def choose_next_point(x: np.ndarray, f: np.ndarray) -> float:
    """Return the next point to evaluate, given a bracket of three points `x` whose middle value `f[1]` is highest."""
    left, right = x[1] - x[0], x[2] - x[1]
    drop_left, drop_right = f[1] - f[0], f[1] - f[2]
    step = 0.5 * (right * right * drop_left - left * left * drop_right) / (right * drop_left + left * drop_right)
    if math.isfinite(step) and max(left, right) < 20 * min(left, right) and abs(step) > 0.02 * min(left, right):
        return x[1] + step
    shorter = min(left, right)
    return x[1] + (
        min(GOLDEN_SECTION * right, 4 * shorter) if right > left else -min(GOLDEN_SECTION * left, 4 * shorter)
    )


@inline
def narrow_bracket(x: np.ndarray, f: np.ndarray, candidate: float, value: float) -> bool:
    """Narrow the bracket `x, f` with `candidate` and its `value`; return whether the maximum is known to 1e-6."""
    side = 2 if candidate > x[1] else 0
    if value > f[1]:
        x[2 - side], f[2 - side], x[1], f[1] = x[1], f[1], candidate, value
    else:
        x[side], f[side] = candidate, value
    ratio = (x[2] - x[1]) / (x[1] - x[0])
    return max((f[1] - f[0]) * ratio, (f[1] - f[2]) / ratio) < 1e-6 or x[2] - x[0] < 1e-5


@kernel
def maximize_profile(
    data: LikelihoodData, p: np.ndarray, free_indices: np.ndarray, index: int, grid: np.ndarray, extra_trait_count: int
) -> float:
    """Maximize `compute_profile_log_likelihood` within a `grid` of log values of parameter `index`.

    Every local maximum on the grid that is close to the highest is refined.
    """
    values = np.empty(grid.size)
    for i in range(grid.size):
        values[i] = compute_profile_log_likelihood(data, p, free_indices, index, math.exp(grid[i]), extra_trait_count)
    argmax = np.argmax(values)
    best_log_value, max_log_likelihood = grid[argmax], values[argmax]
    x, f = np.empty(3), np.empty(3)
    for i in range(grid.size if grid.size > 1 else 0):
        low, high = max(i - 1, 0), min(i + 1, grid.size - 1)
        drop = values[i] - min(values[low], values[high])
        if values[i] < max(values[low], values[high]) or drop < 1e-7 or values[i] + drop < max_log_likelihood:
            continue
        x[0], x[1], x[2] = grid[low], grid[i], grid[high]
        f[0], f[1], f[2] = values[low], values[i], values[high]
        if i in (low, high):  # At a grid boundary, test for a local maximum just inside it.
            x[1] += 1e-3 if i == low else -1e-3
            f[1] = compute_profile_log_likelihood(data, p, free_indices, index, math.exp(x[1]), extra_trait_count)
            if f[1] <= values[i] + 1e-10:
                continue
        for _ in range(40):
            candidate = choose_next_point(x, f)
            if narrow_bracket(
                x,
                f,
                candidate,
                compute_profile_log_likelihood(data, p, free_indices, index, math.exp(candidate), extra_trait_count),
            ):
                break
        if f[1] > max_log_likelihood:
            best_log_value, max_log_likelihood = x[1], f[1]
    return compute_profile_log_likelihood(data, p, free_indices, index, math.exp(best_log_value), extra_trait_count)
