"""Candidate branches for shifts, their prior probabilities, and proposals that move a shift to a nearby branch."""

import math
from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline, to_signed
from ou_pymc.kernels.scalar.events import CLASS_COUNT, CLASS_WEIGHTS, get_parent
from ou_pymc.kernels.walk import Tempering, draw_index

# Rows of `Branches.adjacency`, with one column per binary tree node: the parent branch (0 for none), the offset of its
# children in `Branches.children`, and their number.
PARENT_BRANCH, FIRST_CHILD, CHILD_COUNT = range(3)
# A move updates a path to the root. The cap keeps a sweep linear on a caterpillar tree with many shifts.
MAX_MOVES = 100


class Branches(NamedTuple):
    """The original tree's branches on the binary tree, excluding those that only resolve polytomies."""

    nodes: np.ndarray  # binary tree node of each branch
    is_original: np.ndarray  # whether each binary tree node is an original branch
    adjacency: np.ndarray
    children: np.ndarray
    euler_tour: np.ndarray  # from `build_euler_tour`


class ReferenceDistribution(NamedTuple):
    """The reference distribution for tempering, under which all branches shift independently."""

    tempering: Tempering
    log_odds: np.ndarray  # of an optimum shift at each binary tree node
    class_log_odds: np.ndarray  # (nodes, classes + 1): the log odds of each rate class against inheriting

    @classmethod
    def for_posterior(
        cls, node_count: int, coordinate_count: int, with_likelihood: bool = True
    ) -> ReferenceDistribution:
        """Return the instance for inverse temperature 1, at which the reference has no effect."""
        return cls(
            Tempering.for_posterior(coordinate_count, with_likelihood),
            np.zeros(node_count),
            np.zeros((node_count, CLASS_COUNT + 1)),
        )


class RatePrior(NamedTuple):
    """All branches share one probability of a rate shift, whose beta prior is integrated out."""

    probability: float  # prior mean
    dispersion: float  # inverse of the beta's first shape parameter; 0 fixes the probability
    branches: int
    sigma2_direction: np.ndarray  # change in the coordinates that increases sigma2 by one class; zeros if unknown


@inline
def compute_rate_shift_probability(prior: RatePrior, other_shift_count: int) -> float:
    """Return the probability of a rate shift on one branch, given `other_shift_count` on all other branches."""
    return (1 + prior.dispersion * other_shift_count) / (
        1 / prior.probability + prior.dispersion * (prior.branches - 1)
    )


@inline
def compute_rate_placement_log_prior(prior: RatePrior, shift_count: int) -> float:
    """Return the log prior probability of one placement of `shift_count` rate shifts."""
    if prior.dispersion == 0:
        return shift_count * math.log(prior.probability) + (prior.branches - shift_count) * math.log1p(
            -prior.probability
        )
    a, b = 1 / prior.dispersion, (1 / prior.probability - 1) / prior.dispersion
    log_rising_factorials = (
        math.lgamma(a + shift_count) - math.lgamma(a) + math.lgamma(b + prior.branches - shift_count) - math.lgamma(b)
    )
    return log_rising_factorials - math.lgamma(a + b + prior.branches) + math.lgamma(a + b)


def draw_classes(probability: float, dispersion: float, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw rate classes from the prior. The last axis of `shape` indexes the branches."""
    shift_probability = (
        rng.beta(1 / dispersion, (1 / probability - 1) / dispersion, (*shape[:-1], 1)) if dispersion else probability
    )
    return (rng.random(shape) < shift_probability) * rng.choice(CLASS_COUNT + 1, shape, p=CLASS_WEIGHTS)


@inline
def propose_adjacent_branch(branches: Branches, node: int, rng: np.random.Generator) -> tuple[int, float]:
    """Return a random parent, child or sibling of `node` (0 for none), and the Hastings ratio of the move."""
    adjacency, move_kind = branches.adjacency, draw_index(rng, 3)
    parent = adjacency[PARENT_BRANCH, node]
    if move_kind == 0:
        return parent, 1 / adjacency[CHILD_COUNT, parent]
    origin = node if move_kind == 1 else parent
    choice_count = adjacency[CHILD_COUNT, origin] - (move_kind == 2)
    if choice_count == 0:
        return 0, 1.0
    candidate = branches.children[adjacency[FIRST_CHILD, origin] + draw_index(rng, choice_count)]
    if candidate == node:
        candidate = branches.children[adjacency[FIRST_CHILD, origin] + choice_count]
    return candidate, float(choice_count) if move_kind == 1 else 1.0


@inline
def propose_nearby_branch(branches: Branches, node: int, rng: np.random.Generator) -> tuple[int, float]:
    """Like `propose_adjacent_branch`, with a second step in 25% of calls."""
    new_node, hastings_ratio = propose_adjacent_branch(branches, node, rng)
    if new_node and rng.random() < 0.25:
        new_node, second_ratio = propose_adjacent_branch(branches, new_node, rng)
        hastings_ratio *= second_ratio
    return new_node, hastings_ratio


@inline
def ascend_later_node(links: np.ndarray, first: int, second: int) -> tuple[int, int]:
    """Replace the later of `first` and `second` by its parent.

    In breadth-first order, the later node cannot be an ancestor of the other.
    """
    later = max(first, second)
    parent = to_signed(get_parent(links, later))
    return parent if first == later else first, parent if second == later else second


@inline
def find_nonzero_nodes(indicators: np.ndarray) -> np.ndarray:
    """Return the nodes at which `indicators` is nonzero."""
    nodes, nonzero_count = np.empty(indicators.size, np.int64), 0
    for node in range(indicators.size):
        if indicators[node]:
            nodes[nonzero_count] = node
            nonzero_count += 1
    return nodes[:nonzero_count]
