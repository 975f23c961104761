"""Quantities computed from multivariate parameter draws: leave-one-out densities, simulations and ancestral states."""

import math
from typing import Any, NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel
from ou_pymc.compilation.intrinsics import stack_block
from ou_pymc.kernels import methods
from ou_pymc.kernels.binary_tree import LEAF, REGIME, START, Forest
from ou_pymc.kernels.markov.run import expand_history
from ou_pymc.kernels.scalar.events import RATE_FACTORS, expand_rate_classes, get_parent
from ou_pymc.kernels.scalar.process import ProcessConfig
from ou_pymc.kernels.traits import coupled, eigenbasis
from ou_pymc.kernels.traits.multivariate_data import (
    TRAIT_COUNT,
    Lineages,
    MultivariateData,
    ParameterMatrices,
    compute_tip_terms,
    get_lineages,
    get_matrices,
    replace_optima,
)
from ou_pymc.kernels.traits.multivariate_likelihood import (
    compute_derived_parameters,
    compute_lineages_log_density,
    simulate_nodes,
)
from ou_pymc.kernels.vector.vector_messages import compute_node_posterior


class MultivariateDraws(NamedTuple):
    """Parameter draws with their latent variables: the multivariate counterpart of `ProcessDraws`."""

    p: np.ndarray
    members: np.ndarray
    nodes: np.ndarray  # (draws, any), binary tree nodes with a shift or, if `optima` is empty, with a jump
    optimum_indices: np.ndarray  # the same shape: each shift's index into `optima`. The root has index 0.
    optima: np.ndarray  # (draws, any, traits)
    rates: np.ndarray
    histories: np.ndarray

    @classmethod
    def from_parameters(cls, p: np.ndarray, members: np.ndarray) -> MultivariateDraws:
        empty_shape = len(p), 0
        shifts = np.empty(empty_shape, int), np.empty(empty_shape, int), np.empty((*empty_shape, 0))
        return cls(p, members, *shifts, np.empty((*empty_shape, 2), int), np.empty((*empty_shape, 4)))


@kernel
def compute_rate_factors(links: np.ndarray, classes: np.ndarray) -> np.ndarray:
    factors = np.ones(classes.size)
    for node in range(1, classes.size):
        factors[node] = RATE_FACTORS[classes[node]] if classes[node] else factors[get_parent(links, node)]
    return factors


@kernel
def build_draw_lineages(
    forest: Forest, species_count: int, draws: MultivariateDraws, s: int, k: int
) -> tuple[Lineages, np.ndarray]:
    """Return the lineages of draw `s` on binary tree `k`, and the index in them of each node of that tree."""
    node_map = np.arange(forest.sizes[k])
    if draws.histories.shape[1]:
        forest, source_nodes = expand_history(forest, species_count, draws.histories[s], False)
        for node in range(source_nodes.size):
            if source_nodes[node] >= 0:
                node_map[source_nodes[node]] = node
    links, spans, node_count, optimum_indices, _, _ = get_lineages(forest, k)
    indicators = np.zeros(node_count if draws.nodes.shape[1] else 0, np.int8)
    target_optima, optimum_indices = np.zeros(indicators.size, np.uint32), optimum_indices.copy()
    for j in range(draws.nodes.shape[1]):
        node = draws.nodes[s, j]
        if node >= 0:
            indicators[node] = 1
            target_optima[node] = draws.optimum_indices[s, j] if draws.optima.size else 0
    for node in range(1, node_count if draws.optima.size else 0):
        optimum_indices[node] = target_optima[node] if indicators[node] else optimum_indices[get_parent(links, node)]
    factors = compute_rate_factors(links, expand_rate_classes(draws.rates[s], node_count))
    jumped = indicators[:0] if draws.optima.size else indicators
    return Lineages(links, spans, node_count, optimum_indices, factors, jumped), node_map


@inline
def get_draw_matrices(data: MultivariateData, draws: MultivariateDraws, s: int) -> ParameterMatrices:
    matrices = get_matrices(data, compute_derived_parameters(data, draws.p[s]))
    return replace_optima(matrices, draws.optima[s]) if draws.optima.size else matrices


@inline
def build_member_lineages(data: MultivariateData, draws: MultivariateDraws, s: int) -> Lineages:
    """Return the lineages of draw `s` on its member of the forest, `draws.members[s]`."""
    return build_draw_lineages(data.forest, data.tips.shape[1], draws, s, draws.members[s])[0]


@kernel
def compute_conditional_log_likelihoods(data: MultivariateData, draws: MultivariateDraws) -> np.ndarray:
    """Return each draw's log-likelihood conditional on its latent variables."""
    out = np.empty(len(draws.p))
    for s in range(out.size):
        matrices, lineages = get_draw_matrices(data, draws, s), build_member_lineages(data, draws, s)
        out[s] = compute_lineages_log_density(data.process, data.tips, matrices, lineages, data.state, matrices, False)
    return out


@inline
def compute_lineages_leave_one_out(
    process: ProcessConfig,
    tips: np.ndarray,
    matrices: ParameterMatrices,
    lineages: Lineages,
    state: Any,
    pointwise: Any,
    replicates: Any,
    rng: Any,
) -> float:
    if state is None:
        return eigenbasis.compute_leave_one_out(process, tips, matrices, lineages, pointwise, replicates, rng)
    return coupled.compute_leave_one_out(process, tips, matrices, lineages, state, pointwise, replicates, rng)


@kernel
def compute_multivariate_leave_one_out(
    data: MultivariateData,
    draws: MultivariateDraws,
    out: np.ndarray,
    distances: np.ndarray,
    replicates: np.ndarray,
    rng: Any,
) -> None:
    """Write log p(y_i | other species, parameters) to `out`, (draws, species), averaging over the forest.

    Unless empty, `distances` receives each species' squared Mahalanobis distance from its prediction, and `replicates`
    a draw from that prediction.
    """
    forest, species_count = data.forest, data.tips.shape[1]
    pointwise, candidates = np.empty((2, species_count)), np.empty(replicates.shape[1:])
    for s in range(len(out)):
        matrices, total = get_draw_matrices(data, draws, s), -np.inf
        for k in range(forest.sizes.size):
            lineages = build_draw_lineages(forest, species_count, draws, s, k)[0]
            joint = compute_lineages_leave_one_out(
                data.process, data.tips, matrices, lineages, data.state, pointwise, candidates, rng
            )
            joint += forest.spans[k, START, 0]
            previous, total = total, np.logaddexp(total, joint)
            for i in range(species_count):
                out[s, i] = (
                    total - np.logaddexp(previous - out[s, i], joint - pointwise[0, i]) if k else pointwise[0, i]
                )
                if k == 0 or rng.random() < math.exp(joint - pointwise[0, i] - total + out[s, i]):
                    if distances.size:
                        distances[s, i] = pointwise[1, i]
                    for c in range(replicates.shape[2] if candidates.size else 0):
                        replicates[s, i, c] = candidates[i, c]


@methods.simulate_traits.register(MultivariateData)
@kernel
def simulate_traits(data: MultivariateData, draws: MultivariateDraws, rng: Any) -> np.ndarray:
    """Simulate every trait of every species, with shape (draws, species, traits)."""
    out = np.empty((len(draws.p), data.tips.shape[1], data.offsets[TRAIT_COUNT]))
    for s in range(len(out)):
        matrices, lineages = get_draw_matrices(data, draws, s), build_member_lineages(data, draws, s)
        node_values = simulate_nodes(data.process, data.tips, matrices, lineages, data.state, True, rng)
        tip_offsets_and_errors = compute_tip_terms(data.tips, matrices)
        for i, c in np.ndindex(out.shape[1:]):
            error = (
                math.sqrt(tip_offsets_and_errors[1, c, i]) * rng.standard_normal()
                if tip_offsets_and_errors[1, c, i]
                else 0.0
            )
            out[s, i, c] = node_values[lineages.links[LEAF, i], c] + tip_offsets_and_errors[0, c, i] + error
    return out


@kernel
def compute_regime_means(data: MultivariateData, draws: MultivariateDraws, rng: Any) -> np.ndarray:
    """Return the mean expected value of each regime's species, (draws, regimes, traits); NaN if it has no species."""
    out = np.zeros((len(draws.p), data.process.regimes, data.offsets[TRAIT_COUNT]))
    for s in range(len(out)):
        matrices, lineages, species_counts = (
            get_draw_matrices(data, draws, s),
            build_member_lineages(data, draws, s),
            np.zeros(out.shape[1]),
        )
        node_values = simulate_nodes(data.process, data.tips, matrices, lineages, data.state, False, rng)
        for tip in lineages.links[LEAF, : data.tips.shape[1]]:
            species_counts[lineages.links[REGIME, tip]] += 1
            for c in range(out.shape[2]):
                out[s, lineages.links[REGIME, tip], c] += node_values[tip, c]
        for regime, c in np.ndindex(out.shape[1:]):
            out[s, regime, c] /= species_counts[regime]
    return out


@methods.compute_node_moments.register(MultivariateData)
@kernel
def compute_node_moments(
    data: MultivariateData, draws: MultivariateDraws, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return posterior means and sds from the vector model, each with shape (nodes * traits, draws)."""
    d, normal = len(data.state), stack_block(data.state)
    mean, sd = np.empty((nodes.shape[1] * d, len(draws.p))), np.empty((nodes.shape[1] * d, len(draws.p)))
    for s in range(len(draws.p)):
        lineages, node_map = build_draw_lineages(data.forest, data.tips.shape[1], draws, s, draws.members[s])
        matrices = get_draw_matrices(data, draws, s)
        work = coupled.run_both_passes(data.process, data.tips, matrices, lineages, data.state)[0]
        for j in range(nodes.shape[1]):
            compute_node_posterior(work.vector_model, node_map[nodes[draws.members[s], j]], normal)
            for c in range(d):
                mean[j * d + c, s], sd[j * d + c, s] = normal[c, d], math.sqrt(max(normal[c, c], 0.0))
    return mean, sd
