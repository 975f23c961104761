"""Maximum likelihood for the six models of Cressler, Butler and King (2015), on many data sets at once.

The data sets share a tree with regimes A, B and C, and so share each factorization. The four OU models also share the
whitened data. Alpha is optimized on a grid, with interpolation between grid points.
"""

import math

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.kernels.binary_tree import LEAF
from ou_pymc.kernels.scalar.gaussian_tree import allocate_workspace, run_upward_pass, whiten_columns
from ou_pymc.kernels.scalar.least_squares import compute_concentrated_log_likelihood, compute_tip_weights
from ou_pymc.kernels.scalar.process import (
    ALPHA,
    DIFFUSION,
    FREE,
    INDEPENDENT,
    OPTIMUM,
    STATIONARY,
    ProcessConfig,
    fill_transitions,
)

# As in the paper, OU2ab gives regime A a separate optimum, and OU2bc gives regime C one.
MODELS = ("BM", "OU1", "OU2ab", "OU2bc", "OU3", "NP")
PARAMETER_COUNTS = np.array([2, 3, 4, 4, 5, 4])
LOG_ETA = np.linspace(math.log(1e-3), math.log(1e3), 92)
STENCIL_SIZE, SUBDIVISIONS = 7, 64
# Lagrange weights of STENCIL_SIZE adjacent grid points, at SUBDIVISIONS positions per grid interval.
_SUBGRID, _STENCIL = np.arange((STENCIL_SIZE - 1) * SUBDIVISIONS + 1) / SUBDIVISIONS, np.arange(STENCIL_SIZE)
LAGRANGE_WEIGHTS = np.column_stack(
    [np.prod([(_SUBGRID - j) / (i - j) for j in _STENCIL if j != i], axis=0) for i in _STENCIL]
)


@kernel
def fit_nested_models(
    process: ProcessConfig, alpha: float, links: np.ndarray, spans: np.ndarray, traits: np.ndarray, out: np.ndarray
) -> float:
    """Fit four nested mean structures to each column of `traits`; return the covariance's log determinant.

    Rows 0-3 of `out` are the residual sums of squares with one optimum, with A separate, with C separate and with three
    optima. Rows 4-6 are those three optima.
    """
    (species_count, dataset_count), node_count = traits.shape, links.shape[1]
    p, column_indices = np.ones(ALPHA + 9), np.ones(ALPHA + 9, np.int64)
    for regime in range(3):
        p[ALPHA + regime], column_indices[ALPHA + 6 + regime] = alpha, regime
    work, weights, zeros = allocate_workspace(node_count), np.empty((node_count, 3)), np.zeros(species_count)
    fill_transitions(process, p, links, spans, node_count, work)
    run_upward_pass(links, node_count, zeros, zeros, work)
    compute_tip_weights(process, links, node_count, work, column_indices, np.ones(p.size), weights)
    columns, whitened = np.zeros((node_count, dataset_count + 3)), np.empty((node_count // 2 + 1, dataset_count + 3))
    for i in range(species_count):
        row, values = columns[links[LEAF, i]], traits[i]
        for s in range(dataset_count):
            row[s] = values[s]
        row[dataset_count], row[dataset_count + 1], row[dataset_count + 2] = (
            1.0,
            weights[links[LEAF, i], 0],
            weights[links[LEAF, i], 2],
        )
    log_determinant = whiten_columns(links, node_count, work, columns, whitened)

    yy, y1, ya, yc = np.zeros(dataset_count), np.zeros(dataset_count), np.zeros(dataset_count), np.zeros(dataset_count)
    g11 = g1a = g1c = gaa = gac = gcc = 0.0
    for row in whitened:
        intercept, a, c = row[dataset_count], row[dataset_count + 1], row[dataset_count + 2]
        g11 = g11 + intercept * intercept
        g1a = g1a + intercept * a
        g1c = g1c + intercept * c
        gaa = gaa + a * a
        gac = gac + a * c
        gcc = gcc + c * c
        for s in range(dataset_count):
            y = row[s]
            yy[s], y1[s], ya[s], yc[s] = yy[s] + y * y, y1[s] + y * intercept, ya[s] + y * a, yc[s] + y * c
    g1a, g1c = g1a / g11, g1c / g11
    gaa, gac, gcc = gaa - g1a * g1a * g11, gac - g1a * g1c * g11, gcc - g1c * g1c * g11
    inverse_g11, inverse_gaa, inverse_gcc, inverse_determinant = 1 / g11, 1 / gaa, 1 / gcc, 1 / (gaa * gcc - gac * gac)
    for s in range(dataset_count):
        a, c, rss = ya[s] - g1a * y1[s], yc[s] - g1c * y1[s], yy[s] - y1[s] * y1[s] * inverse_g11
        effect_a, effect_c = (gcc * a - gac * c) * inverse_determinant, (gaa * c - gac * a) * inverse_determinant
        theta_b = y1[s] * inverse_g11 - g1a * effect_a - g1c * effect_c
        out[0, s], out[1, s], out[2, s] = rss, rss - a * a * inverse_gaa, rss - c * c * inverse_gcc
        out[3, s] = rss - effect_a * a - effect_c * c
        out[4, s] = theta_b + effect_a
        out[5, s] = theta_b
        out[6, s] = theta_b + effect_c
    return log_determinant


@kernel
def interpolate_grid(values: np.ndarray, subgrid_index: int) -> float:
    total = 0.0
    for i in range(STENCIL_SIZE):
        total += LAGRANGE_WEIGHTS[subgrid_index, i] * values[i]
    return total


@kernel
def find_grid_minimum(values: np.ndarray) -> tuple[float, int, int]:
    """Minimize a smooth positive function, given its `values` on the grid.

    Returns the minimum, the first grid index of its stencil, and its subgrid index within the stencil.
    """
    best, best_first, best_subgrid_index = np.inf, 0, 0
    limit = values.min() * 1.01
    for k in range(values.size):
        if values[k] > limit or values[k] > values[max(k - 1, 0)] or values[k] > values[min(k + 1, values.size - 1)]:
            continue
        first = min(max(k - STENCIL_SIZE // 2, 0), values.size - STENCIL_SIZE)
        stencil_values, subgrid_index = values[first : first + STENCIL_SIZE], (k - first) * SUBDIVISIONS
        local_minimum, step = values[k], SUBDIVISIONS // 2
        while step:
            for candidate in (
                max(subgrid_index - step, 0),
                min(subgrid_index + step, (STENCIL_SIZE - 1) * SUBDIVISIONS),
            ):
                value = interpolate_grid(stencil_values, candidate)
                if value < local_minimum:
                    local_minimum, subgrid_index = value, candidate
            step //= 2
        if local_minimum < best * (1 - 1e-9):
            best, best_first, best_subgrid_index = local_minimum, first, subgrid_index
    return best, best_first, best_subgrid_index


@kernel
def fit_panel(links: np.ndarray, spans: np.ndarray, traits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit `traits` (species, data sets) on a binary tree of height 1.

    Returns the log-likelihoods of the `MODELS`, and OU3's eta, phi and three optima, with one column per data set.
    """
    species_count, dataset_count = traits.shape
    logliks, estimates, single_fit = (
        np.empty((6, dataset_count)),
        np.empty((5, dataset_count)),
        np.empty((7, dataset_count)),
    )
    for model, process, row in (
        (0, ProcessConfig(DIFFUSION, FREE, 3), 0),
        (5, ProcessConfig(INDEPENDENT, OPTIMUM, 3), 3),
    ):
        log_determinant = fit_nested_models(process, 0.0, links, spans, traits, single_fit)
        for s in range(dataset_count):
            logliks[model, s] = compute_concentrated_log_likelihood(single_fit[row, s], log_determinant, species_count)

    fits, scale, grid_values = (
        np.empty((LOG_ETA.size, 7, dataset_count)),
        np.empty(LOG_ETA.size),
        np.empty(LOG_ETA.size),
    )
    for k in range(LOG_ETA.size):
        process = ProcessConfig(DIFFUSION, STATIONARY, 3)
        scale[k] = math.exp(
            fit_nested_models(process, math.exp(LOG_ETA[k]), links, spans, traits, fits[k]) / species_count
        )
    for s in range(dataset_count):
        for model in range(4):
            for k in range(LOG_ETA.size):
                grid_values[k] = fits[k, model, s] * scale[k]  # The likelihood decreases in this value.
            min_rss, first, subgrid_index = find_grid_minimum(grid_values)
            logliks[model + 1, s] = compute_concentrated_log_likelihood(min_rss, 0.0, species_count)
        for row in range(3, 7):
            for i in range(STENCIL_SIZE):
                grid_values[i] = fits[first + i, row, s]
            estimates[row - 2, s] = interpolate_grid(grid_values, subgrid_index)
        eta = math.exp(interpolate_grid(LOG_ETA[first:], subgrid_index))
        a, b, c = estimates[2, s], estimates[3, s], estimates[4, s]
        min_difference = min(abs(a - b), abs(b - c), abs(a - c))
        estimates[0, s], estimates[1, s] = eta, min_difference * math.sqrt(2 * eta * species_count / estimates[1, s])
    return logliks, estimates
