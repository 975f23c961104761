"""Simulated traits, expected values and ancestral states for given parameters."""

import math
from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.kernels import methods
from ou_pymc.kernels.binary_tree import LEAF, REGIME, Forest
from ou_pymc.kernels.methods import VALUE
from ou_pymc.kernels.scalar.events import (
    expand_rate_classes,
    fill_history_transitions,
    get_parent,
    paint_links,
    scale_rates,
)
from ou_pymc.kernels.scalar.gaussian_tree import (
    A,
    B,
    G,
    M,
    S,
    allocate_workspace,
    condition_on_observation,
    predict_node,
    run_downward_pass,
    run_upward_pass,
    simulate_nodes,
)
from ou_pymc.kernels.scalar.likelihood import LikelihoodData, compute_tip_observations
from ou_pymc.kernels.scalar.process import FREE, SHAPE, ProcessConfig


class ProcessDraws(NamedTuple):
    """Parameter draws, with the latent variables that make each a linear Gaussian model on one binary tree."""

    p: np.ndarray  # (draws, parameters)
    members: np.ndarray  # (draws,), index of the binary tree in the forest
    nodes: np.ndarray  # (draws, any), binary tree nodes with a shift in the optimum, padded with -1
    kinds: np.ndarray  # shift kinds, shaped like `nodes`; empty if there is only one kind
    sizes: np.ndarray  # shift sizes, shaped like `nodes`
    slope_shifts: np.ndarray  # (draws, any, predictors), shifts in the predictors' slopes, if any
    rates: np.ndarray  # (draws, any, 2), rows (binary tree node, class) of the rate shifts, padded with -1
    histories: np.ndarray  # (draws, any, 4), regime histories, if they are sampled

    @classmethod
    def from_parameters(cls, p: np.ndarray, members: np.ndarray) -> ProcessDraws:
        empty_shape = len(p), 0
        shifts = (
            np.empty(empty_shape, int),
            np.empty(empty_shape, int),
            np.empty(empty_shape),
            np.empty((*empty_shape, 0)),
        )
        return cls(p, members, *shifts, np.empty((*empty_shape, 2), int), np.empty((*empty_shape, 4)))


@kernel
def get_draw_links(forest: Forest, draws: ProcessDraws, s: int) -> np.ndarray:
    """Return the `links` of draw `s`, painted with its history if it has one."""
    links = forest.links[draws.members[s]]
    return paint_links(links, forest.sizes[0], draws.histories[s]) if draws.histories.shape[1] else links


@kernel
def fill_draw_transitions(process: ProcessConfig, forest: Forest, draws: ProcessDraws, s: int, work: np.ndarray) -> int:
    """Fill `work` with the transitions of draw `s`; return the index of its binary tree."""
    k, p = draws.members[s], draws.p[s]
    links, node_count = get_draw_links(forest, draws, s), forest.sizes[k]
    fill_history_transitions(process, p, forest, k, links, draws.histories[s], work)
    if draws.rates.shape[1]:
        scale_rates(links, node_count, expand_rate_classes(draws.rates[s], node_count), work)
    if draws.nodes.shape[1]:
        offset = np.zeros(node_count)
        for i in range(draws.nodes.shape[1]):
            if draws.nodes[s, i] >= 0:
                offset[draws.nodes[s, i]] += draws.sizes[s, i]
        work[B, 0] += 0.0 if process.root == FREE else offset[0]
        for node in range(1, node_count):
            jump = p[SHAPE] * offset[node]
            offset[node] += offset[get_parent(links, node)]
            work[B, node] += jump + (1 - work[A, node]) * offset[node]
    return k


@kernel
def simulate_tips(
    process: ProcessConfig, forest: Forest, draws: ProcessDraws, s: int, normals: np.ndarray, out: np.ndarray
) -> None:
    """Write the species' values under draw `s` to `out`, given one standard normal per node. Zeros give the means."""
    work, node_values = allocate_workspace(normals.size), np.empty(normals.size)
    k = fill_draw_transitions(process, forest, draws, s, work)
    links = forest.links[k]
    simulate_nodes(links, forest.sizes[k], work, normals, node_values)
    for i in range(out.size):
        out[i] = node_values[links[LEAF, i]]


@methods.simulate_traits.register(LikelihoodData)
@kernel
def simulate_traits(data: LikelihoodData, draws: ProcessDraws, rng: np.random.Generator) -> np.ndarray:
    out = np.empty((draws.members.size, data.tips.shape[1]))
    normals = np.empty(data.forest.links.shape[2])
    for s in range(out.shape[0]):
        for node in range(normals.size):
            normals[node] = rng.standard_normal()
        simulate_tips(data.process, data.forest, draws, s, normals, out[s])
        y, error = compute_tip_observations(data, draws.p[s])
        for i in range(y.size):
            out[s, i] += data.tips[VALUE, i] - y[i]
            if error[i] > 0:
                out[s, i] += math.sqrt(error[i]) * rng.standard_normal()
    return out


@kernel
def compute_regime_means(data: LikelihoodData, draws: ProcessDraws) -> np.ndarray:
    """Return the mean expected value of the species in each regime, (draws, regimes); NaN if a regime has none."""
    out, counts = np.zeros((draws.members.size, data.process.regimes)), np.empty(data.process.regimes)
    zeros, means = np.zeros(data.forest.links.shape[2]), np.empty(data.tips.shape[1])
    for s in range(out.shape[0]):
        simulate_tips(data.process, data.forest, draws, s, zeros, means)
        links = get_draw_links(data.forest, draws, s)
        counts[:] = 0.0
        for i in range(means.size):
            out[s, links[REGIME, links[LEAF, i]]] += means[i]
            counts[links[REGIME, links[LEAF, i]]] += 1
        for regime in range(counts.size):
            out[s, regime] /= counts[regime]
    return out


@methods.compute_node_moments.register(LikelihoodData)
@kernel
def compute_node_moments(data: LikelihoodData, draws: ProcessDraws, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = np.empty((nodes.shape[1], draws.members.size))
    sd = np.empty_like(mean)
    work = allocate_workspace(data.forest.links.shape[2])
    for s in range(draws.members.size):
        k = fill_draw_transitions(data.process, data.forest, draws, s, work)
        y, error = compute_tip_observations(data, draws.p[s])
        run_upward_pass(data.forest.links[k], data.forest.sizes[k], y, error, work)
        run_downward_pass(data.forest.links[k], data.forest.sizes[k], work)
        for i in range(nodes.shape[1]):
            node = nodes[k, i]
            outside_mean, outside_variance = predict_node(work, node)
            mean[i, s], variance = condition_on_observation(
                outside_mean, outside_variance, work[M, node], work[G, node], work[S, node]
            )
            sd[i, s] = math.sqrt(variance)
    return mean, sd


@kernel
def compute_mixture_quantile(mean: np.ndarray, sd: np.ndarray, level: float, start: np.ndarray) -> np.ndarray:
    """For each row, return the `level` quantile of an equal-weight normal mixture, by bracketed Newton iteration."""
    out = start.copy()
    for i in range(out.size):
        low, high = np.inf, -np.inf
        for s in range(mean.shape[1]):
            low, high = min(low, mean[i, s] - 6 * sd[i, s]), max(high, mean[i, s] + 6 * sd[i, s])
        for _ in range(50 if high > low else 0):
            cumulative = density = 0.0
            for s in range(mean.shape[1]):
                scale = 1 / (math.sqrt(2) * sd[i, s] + 1e-300)
                z = (out[i] - mean[i, s]) * scale
                cumulative += 0.5 * math.erfc(-z)
                density += math.exp(-z * z) * scale / math.sqrt(math.pi)
            excess = cumulative - level * mean.shape[1]
            low, high = (low, out[i]) if excess > 0 else (out[i], high)
            candidate = out[i] - excess / density
            converged = abs(excess) < 1e-3 * mean.shape[1]
            out[i] = candidate if low <= candidate <= high else out[i] if converged else 0.5 * (low + high)
            if converged:
                break
    return out
