"""Metropolis moves on stochastic character maps that take components from an independent map.

Two draws of a Markov history can swap a component bounded by nodes at which they agree, and remain draws from the same
distribution. So a swap does not need the Markov model, and is accepted on the trait likelihood alone.
"""

import math
from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.kernels.binary_tree import Forest, build_binary_tree
from ou_pymc.kernels.scalar.least_squares import (
    compute_concentrated_log_likelihood,
    compute_gram_matrices,
    solve_normal_equations,
)
from ou_pymc.kernels.scalar.likelihood import LikelihoodData

MAX_MOVES = 150  # per sweep, since each costs a pass over the tree


class Segments(NamedTuple):
    """A painting's arrays, with a state encoding that is shared by all paintings."""

    offsets: np.ndarray
    states: np.ndarray
    lengths: np.ndarray


class ScoringData(NamedTuple):
    """The inputs of `score_painting`: tip data, a few rows of parameters `p`, and one tree."""

    likelihood_data: LikelihoodData
    p: np.ndarray
    free_indices: np.ndarray
    regime_of_state: np.ndarray
    parent: np.ndarray
    tip_nodes: np.ndarray
    order: np.ndarray
    species: np.ndarray


@kernel
def score_painting(scoring_data: ScoringData, painting: Segments) -> float:
    """Return the log of the sum, over the rows of `p`, of the likelihood maximized over the mean and overall scale."""
    regimes = np.empty_like(painting.states)
    for i in range(regimes.size):
        regimes[i] = scoring_data.regime_of_state[painting.states[i]]
    links, spans, source = build_binary_tree(
        scoring_data.parent,
        painting.offsets,
        regimes,
        painting.lengths,
        scoring_data.tip_nodes,
        scoring_data.order,
        scoring_data.species,
        True,
    )
    forest = Forest(links.reshape(1, 4, -1), spans.reshape(1, 2, -1), np.full(1, source.size))
    grams, tips = (
        np.empty((1, scoring_data.free_indices.size + 1, scoring_data.free_indices.size + 1)),
        scoring_data.likelihood_data.tips,
    )
    data, total = LikelihoodData(scoring_data.likelihood_data.process, forest, tips), -np.inf
    for row in range(scoring_data.p.shape[0]):
        log_determinant = compute_gram_matrices(data, scoring_data.p[row], scoring_data.free_indices, grams)[0]
        sum_of_squares = solve_normal_equations(grams[0], np.empty(scoring_data.free_indices.size))
        total = np.logaddexp(total, compute_concentrated_log_likelihood(sum_of_squares, log_determinant, tips.shape[1]))
    return total


@kernel
def splice_paintings(current: Segments, donor: Segments, from_donor: np.ndarray) -> Segments:
    """Return `current`, with the history of `donor` on the branches where `from_donor` is true."""
    capacity = current.states.size + donor.states.size
    offsets, states, lengths = np.zeros_like(current.offsets), np.empty(capacity, np.int64), np.empty(capacity)
    segment_count = 0
    for node in range(from_donor.size):
        if from_donor[node]:
            for i in range(donor.offsets[node], donor.offsets[node + 1]):
                states[segment_count], lengths[segment_count], segment_count = (
                    donor.states[i],
                    donor.lengths[i],
                    segment_count + 1,
                )
        else:
            for i in range(current.offsets[node], current.offsets[node + 1]):
                states[segment_count], lengths[segment_count], segment_count = (
                    current.states[i],
                    current.lengths[i],
                    segment_count + 1,
                )
        offsets[node + 1] = segment_count
    return Segments(offsets, states[:segment_count], lengths[:segment_count])


@kernel
def recombine_paintings(
    scoring_data: ScoringData,
    current: Segments,
    current_score: float,
    donor: Segments,
    inverse_temperature: float,
    rng: np.random.Generator,
) -> tuple[Segments, float]:
    """Propose each component in which `donor` differs from `current`; return the new painting and its score.

    The log target is the score times `inverse_temperature`.
    """
    node_count = scoring_data.parent.size
    differs, component, component_count = np.empty(node_count, np.bool_), np.full(node_count, -1), 0
    for node in range(node_count):
        differs[node] = current.states[current.offsets[node + 1] - 1] != donor.states[donor.offsets[node + 1] - 1]
        segment_count = (
            current.offsets[node + 1] - current.offsets[node] + donor.offsets[node + 1] - donor.offsets[node]
        )
        if node and differs[scoring_data.parent[node]]:
            component[node] = component[scoring_data.parent[node]]
        elif differs[node] or segment_count > 2:
            component[node], component_count = component_count, component_count + 1
    from_donor = np.zeros(node_count, np.bool_)
    for k in range(component_count):
        if rng.random() * component_count > MAX_MOVES:
            continue
        for node in range(node_count):
            from_donor[node] |= component[node] == k
        proposed_score = score_painting(scoring_data, splice_paintings(current, donor, from_donor))
        if rng.random() < math.exp(inverse_temperature * (proposed_score - current_score)):
            current_score = proposed_score
        else:
            for node in range(node_count):
                from_donor[node] &= component[node] != k
    return splice_paintings(current, donor, from_donor), current_score
