"""Statistics of the standardized contrasts and leave-one-out residuals, for model adequacy checks."""

import math
from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel, method
from ou_pymc.kernels.binary_tree import FORK, LEAF, LENGTH
from ou_pymc.kernels.methods import VALUE
from ou_pymc.kernels.scalar.gaussian_tree import (
    G,
    V,
    allocate_workspace,
    compute_innovation,
    merge_observations,
    propagate_to_parent,
    run_downward_pass,
    run_upward_pass,
)
from ou_pymc.kernels.scalar.likelihood import LikelihoodData, compute_tip_observations
from ou_pymc.kernels.scalar.simulate import ProcessDraws, fill_draw_transitions

STATISTICS = (
    "m.sig", "c.var", "s.var", "s.asr", "s.hgt", "d.cdf",
    "tails", "outlier", "clade rate", "clade mean", "sisters", "loo-pit", "level",
)  # fmt: skip
MIN_CLADE_CONTRASTS = 5  # required to estimate a separate rate for a clade
# Rows of `node_statistics`: species in the clade, the clade's sum of squared contrasts, the node's value and height,
# its standardized leave-out residual, and the signed root of the likelihood ratio for its rate.
SPECIES, SQUARES, LEVEL, HEIGHT, RESIDUAL, RATE = range(6)


@kernel
def compute_slope(x: np.ndarray, y: np.ndarray) -> float:
    """Return the least-squares slope of `y` on `x`; NaN if `x` is constant."""
    x_mean, cross_product, sum_of_squares = x.mean(), 0.0, 0.0
    for i in range(x.size):
        cross_product += (x[i] - x_mean) * y[i]
        sum_of_squares += (x[i] - x_mean) ** 2
    return cross_product / sum_of_squares if sum_of_squares > 1e-24 * x.size * x_mean * x_mean else np.nan


@kernel
def compute_ks_distance(values: np.ndarray) -> float:
    """Return the Kolmogorov-Smirnov distance of `values` from the uniform distribution.

    It is exact without sorting, because only a bin's minimum or maximum can attain it.
    """
    value_count = values.size
    low, high, bin_counts = np.ones(value_count + 1), np.zeros(value_count + 1), np.zeros(value_count + 1)
    for value in values:
        if not 0 <= value <= 1:
            return np.nan
        k = int(value * value_count)
        low[k], high[k], bin_counts[k] = min(low[k], value), max(high[k], value), bin_counts[k] + 1
    distance = cumulative = 0.0
    for k in range(value_count + 1):
        difference = max(low[k] - cumulative / value_count, (cumulative + bin_counts[k]) / value_count - high[k])
        distance, cumulative = max(distance, difference if bin_counts[k] else 0.0), cumulative + bin_counts[k]
    return distance


@inline
def compute_normal_cdf(z: float) -> float:
    return 0.5 * math.erfc(-z / math.sqrt(2))


@kernel
def compute_statistics(
    links: np.ndarray,
    spans: np.ndarray,
    node_count: int,
    y: np.ndarray,
    error: np.ndarray,
    work: np.ndarray,
    signed: bool,
    node_statistics: np.ndarray,
    pit_values: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the `STATISTICS` of `y` to `out`, per-node values to `node_statistics`, and each species' leave-one-out CDF
    value to `pit_values`.

    The statistic d.cdf depends on the contrasts' signs only if `signed` is set.
    """
    run_upward_pass(links, node_count, y, error, work)
    run_downward_pass(links, node_count, work)
    for node in range(node_count):
        residual, variance = compute_innovation(work, node)
        node_statistics[SPECIES, node] = node_statistics[SQUARES, node] = node_statistics[
            LEVEL, node
        ] = node_statistics[HEIGHT, node] = node_statistics[RATE, node] = 0.0
        node_statistics[RESIDUAL, node] = residual / math.sqrt(variance)
    outlier = 0.0
    for i in range(y.size):
        tip = links[LEAF, i]
        node_statistics[SPECIES, tip], node_statistics[LEVEL, tip], pit_values[i] = (
            1.0,
            y[i],
            compute_normal_cdf(node_statistics[RESIDUAL, tip]),
        )
        outlier = max(outlier, abs(node_statistics[RESIDUAL, tip]))

    table = np.empty((5, y.size - 1))
    magnitudes, sds, values, heights, uniforms = table[0], table[1], table[2], table[3], table[4]
    contrast_count, sister_products, pair_count = 0, 0.0, 0.0
    for j in range(node_count // 2 - 1, -1, -1):
        left, right, node = 2 * j + 1, 2 * j + 2, links[FORK, j]
        (m1, g1, s1), (m2, g2, s2) = propagate_to_parent(work, left), propagate_to_parent(work, right)
        h1, h2, d, w1, w2 = merge_observations(g1, s1, g2, s2)
        tip_pair_count = node_statistics[SPECIES, left] * node_statistics[SPECIES, right]
        contrast = (h2 * m1 - h1 * m2) / math.sqrt(d) if tip_pair_count else 0.0
        left_weight = w1 / (w1 + w2) if tip_pair_count else min(node_statistics[SPECIES, left], 1.0)
        node_statistics[SPECIES, node] = node_statistics[SPECIES, left] + node_statistics[SPECIES, right]
        node_statistics[SQUARES, node] = (
            node_statistics[SQUARES, left] + node_statistics[SQUARES, right] + contrast * contrast
        )
        node_statistics[LEVEL, node] = (
            left_weight * node_statistics[LEVEL, left] + (1 - left_weight) * node_statistics[LEVEL, right]
        )
        for child in (left, right):  # The height is the variance accumulated between the node and its tips.
            node_statistics[HEIGHT, node] = max(
                node_statistics[HEIGHT, node], node_statistics[HEIGHT, child] + work[G, child] ** 2 * work[V, child]
            )
        if tip_pair_count:
            magnitudes[contrast_count], sds[contrast_count], uniforms[contrast_count] = (
                abs(contrast),
                math.sqrt(d),
                contrast,
            )
            values[contrast_count], heights[contrast_count] = (
                node_statistics[LEVEL, node],
                node_statistics[HEIGHT, node],
            )
            contrast_count += 1
        if tip_pair_count == 1:
            sister_products, pair_count = (
                sister_products + node_statistics[RESIDUAL, left] * node_statistics[RESIDUAL, right],
                pair_count + 1,
            )

    total, mean = node_statistics[SQUARES, 0], magnitudes.mean()
    fourth_powers, scale = 0.0, math.sqrt(contrast_count / total)
    for i in range(contrast_count):
        fourth_powers += magnitudes[i] ** 4
        uniforms[i] = (
            compute_normal_cdf(uniforms[i] * scale) if signed else 2 * compute_normal_cdf(magnitudes[i] * scale) - 1
        )
    rate = shift = 0.0
    for node in range(1, node_count):
        inside_count = node_statistics[SPECIES, node] - 1
        if not (
            0 < inside_count < contrast_count and spans[LENGTH, node] > 0
        ):  # A tip, all the data, or part of a polytomy.
            node_statistics[RESIDUAL, node] *= inside_count == 0
            continue
        shift = max(shift, abs(node_statistics[RESIDUAL, node]))
        if MIN_CLADE_CONTRASTS <= inside_count <= contrast_count - MIN_CLADE_CONTRASTS:
            inside_rate = node_statistics[SQUARES, node] / inside_count * contrast_count / total + 1e-12
            outside_rate = (total - node_statistics[SQUARES, node]) / (
                contrast_count - inside_count
            ) * contrast_count / total + 1e-12
            ratio = math.sqrt(
                max(
                    -inside_count * math.log(inside_rate) - (contrast_count - inside_count) * math.log(outside_rate),
                    0.0,
                )
            )
            node_statistics[RATE, node], rate = math.copysign(ratio, inside_rate - outside_rate), max(rate, ratio)

    out[0], out[1] = (
        total / contrast_count,
        math.sqrt(max(total - contrast_count * mean * mean, 0.0) / (contrast_count - 1)) / mean,
    )
    out[2], out[3], out[4] = (
        compute_slope(sds, magnitudes),
        compute_slope(values, magnitudes),
        compute_slope(heights, magnitudes),
    )
    out[5], out[6], out[7] = compute_ks_distance(uniforms), fourth_powers * contrast_count / total**2, outlier
    out[8], out[9], out[10], out[11] = rate, shift, sister_products / pair_count, compute_ks_distance(pit_values)
    out[12] = node_statistics[RESIDUAL, 0]


@method
def reduce_to_scalar(
    data: Any, draws: ProcessDraws, s: int, values: np.ndarray, out: np.ndarray, rng: np.random.Generator
) -> Any:
    """Fill `out` with the scalar transitions of `values` under draw `s`; return the tip values and error variances."""


@reduce_to_scalar.register(LikelihoodData)
@kernel
def prepare_scalar_draw(
    data: LikelihoodData, draws: ProcessDraws, s: int, values: np.ndarray, out: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    fill_draw_transitions(data.process, data.forest, draws, s, out)
    y, error = compute_tip_observations(data, draws.p[s])
    for i in range(y.size):
        y[i] += values[i] - data.tips[VALUE, i]
    return y, error


@kernel
def compute_standardized_residuals(
    data: Any, draws: ProcessDraws, traits: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return standardized leave-one-out residuals, for a row of `traits` (or the only row) under each draw."""
    forest, work = data.forest, allocate_workspace(data.forest.links.shape[2])
    out = np.empty((draws.members.size, traits.shape[1]))
    for s in range(len(out)):
        k, (y, error) = draws.members[s], reduce_to_scalar(data, draws, s, traits[min(s, len(traits) - 1)], work, rng)
        run_upward_pass(forest.links[k], forest.sizes[k], y, error, work)
        run_downward_pass(forest.links[k], forest.sizes[k], work)
        for i in range(y.size):
            residual, variance = compute_innovation(work, forest.links[k, LEAF, i])
            out[s, i] = residual / math.sqrt(variance)
    return out


@kernel
def compute_draw_statistics(
    data: Any, draws: ProcessDraws, traits: np.ndarray, signed: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `STATISTICS` of a row of `traits` (or the only row) under each draw's parameters.

    If `traits` has one row, also return sums over the draws: of each node's RESIDUAL and RATE; and of each species'
    leave-one-out importance weight, and that weight times its CDF value.
    """
    forest, species_count = data.forest, data.tips.shape[1]
    width = forest.links.shape[2]
    work, node_statistics, pit_values = allocate_workspace(width), np.zeros((6, width)), np.empty(species_count)
    out = np.empty((draws.members.size, len(STATISTICS)))
    by_node = np.zeros((2, width))
    by_species = np.zeros((2, species_count))
    for s in range(draws.members.size):
        k, (y, error) = draws.members[s], reduce_to_scalar(data, draws, s, traits[min(s, len(traits) - 1)], work, rng)
        compute_statistics(
            forest.links[k],
            forest.spans[k],
            forest.sizes[k],
            y,
            error,
            work,
            signed,
            node_statistics,
            pit_values,
            out[s],
        )
        if traits.shape[0] > 1:
            continue
        for node in range(width):
            by_node[0, node] += node_statistics[RESIDUAL, node]
            by_node[1, node] += node_statistics[RATE, node]
        for i in range(species_count):
            residual, variance = compute_innovation(work, forest.links[k, LEAF, i])
            weight = math.sqrt(variance) * math.exp(min(0.5 * residual * residual / variance, 30.0))
            by_species[0, i] += weight
            by_species[1, i] += weight * pit_values[i]
    return out, by_node, by_species
