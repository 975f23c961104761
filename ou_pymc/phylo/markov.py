"""A Markov model of discrete states on a tree: fitting it, and painting the tree from it.

Time is in tree heights. Every traversal follows the canonical order of the nodes and of the states, so that ties,
rounding and random numbers depend neither on the order of children nor on the names of the states.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy

from ou_pymc.compilation.decorators import kernel
from ou_pymc.errors import InputError
from ou_pymc.kernels.markov.paths import (
    MIN_BRANCH_LENGTH,
    UniformizedChain,
    draw_changes,
    draw_end_state,
    draw_event_count,
    draw_root_state,
    uniformize_chain,
)
from ou_pymc.phylo.painting import Painting
from ou_pymc.phylo.states import States
from ou_pymc.phylo.tree import Tree

MODELS = {"equal": "an equal-rates", "ordered": "an ordered", "free": "a free-rates"}
MAX_EXPECTED_CHANGES = 100.0  # expected changes per lineage, far beyond where tip states are independent of the root
MAX_FREE_STATES = 10
TIE_TOLERANCE = 1e-9


@kernel
def _compute_partials(
    order: np.ndarray, parent: np.ndarray, transition: np.ndarray, tip_log_mask: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the log-likelihood, and the scaled partial likelihoods of each clade, of shape (nodes, states)."""
    partials, state_count = tip_log_mask.copy(), tip_log_mask.shape[1]
    loglik = 0.0
    for node in order[::-1]:
        log_scale = partials[node].max()
        loglik += log_scale
        for j in range(state_count):
            partials[node, j] = np.exp(partials[node, j] - log_scale)
        for i in range(state_count if node else 0):
            total = 0.0
            for j in range(state_count):
                total += transition[node, i, j] * partials[node, j]
            partials[parent[node], i] += np.log(total)
    return loglik + np.log(partials[0].mean()), partials


@kernel
def _compute_marginals(parent: np.ndarray, transition: np.ndarray, partials: np.ndarray) -> np.ndarray:
    marginal = np.zeros_like(partials)
    marginal[0] = partials[0] / partials[0].sum()
    for node in range(1, len(parent)):
        for i in range(partials.shape[1]):
            conditional = transition[node, i] * partials[node]
            marginal[node] += marginal[parent[node], i] / conditional.sum() * conditional
    return marginal


@kernel
def _compute_map_states(
    order: np.ndarray, parent: np.ndarray, transition: np.ndarray, tip_log_mask: np.ndarray, marginal: np.ndarray
) -> np.ndarray:
    """The jointly most probable states. A tie goes to the higher marginal, then to the lower index."""
    max_log_partials, state_count = tip_log_mask.copy(), tip_log_mask.shape[1]
    for node in order[:0:-1]:
        max_log_partials[node] -= max_log_partials[node].max()
        for i in range(state_count):
            max_log_partials[parent[node], i] += (np.log(transition[node, i]) + max_log_partials[node]).max()
    state = np.zeros(len(parent), np.int64)
    for node in order:
        score = max_log_partials[node] + np.log(transition[node, state[parent[node]]]) if node else max_log_partials[0]
        max_score, support = score.max(), -1.0
        for j in range(state_count):
            if score[j] >= max_score - TIE_TOLERANCE and marginal[node, j] > support + TIE_TOLERANCE:
                state[node], support = j, marginal[node, j]
    return state


@kernel
def _draw_history(
    rng: np.random.Generator,
    order: np.ndarray,
    parent: np.ndarray,
    length: np.ndarray,
    chain: UniformizedChain,
    partials: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw one history conditional on the tips. Return the node, state and length of each segment."""
    state = np.empty(len(parent), np.int64)
    state[0] = draw_root_state(rng, partials)
    nodes, states, lengths = [0], [state[0]], [0.0]
    for node in order[1:]:
        current_state, start = state[parent[node]], 0.0
        end_state = state[node] = draw_end_state(rng, chain, node, current_state, partials)
        event_count = draw_event_count(rng, chain, node, current_state, end_state)
        if event_count and length[node] > 0:
            for fraction, next_state in draw_changes(rng, chain.powers, current_state, end_state, event_count):
                nodes.append(node)
                states.append(current_state)
                lengths.append((fraction - start) * length[node])
                current_state, start = int(next_state), fraction
        nodes.append(node)
        states.append(end_state)
        lengths.append((1 - start) * length[node])
    return np.array(nodes), np.array(states), np.array(lengths)


def order_states(tree: Tree, allowed: np.ndarray) -> np.ndarray:
    """The column indices of `allowed` (tips by states), in an order that does not depend on the states' names.

    States with more tips come first, then those with more total tip branch length. Species names break ties.
    """
    by_species = np.argsort(tree.tip_rank)
    allowed, lengths = allowed[by_species], tree.length[tree.tip_nodes[by_species]] / tree.height
    keys = [(column.sum(), round(lengths[column].sum(), 9), column.tobytes()) for column in allowed.T]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__, reverse=True))


@dataclass(frozen=True, eq=False)
class MarkovModel:
    """`rates[i, j]` is the rate from state i to state j, per tree height.

    The root distribution is uniform. `tips` has shape (nodes, states): 0 for an allowed state, and otherwise -inf.
    """

    tree: Tree
    states: States
    model: str
    tips: np.ndarray
    rates: np.ndarray

    @classmethod
    def fit(cls, tree: Tree, states: States, model: str, order: Sequence[object] | None = None) -> MarkovModel:
        """Fit by maximum likelihood. `model="ordered"` has one rate between adjacent states and 0 between others."""
        state_count = len(states.names)
        if model not in MODELS:
            raise InputError(f"There is no Markov model {model!r}. Choose from {', '.join(MODELS)}.")
        if model == "free" and state_count > MAX_FREE_STATES:
            raise InputError(
                f"The {state_count} states of {states.column} have too many free rates. Use model='equal'."
            )
        if order is not None and model != "ordered":
            raise InputError("An order of states applies only with model='ordered'. Give both or neither.")
        adjacency = ~np.eye(state_count, dtype=bool)
        if model == "ordered":
            rank = states.get_ranks(order)
            adjacency = np.abs(rank[:, None] - rank) == 1
        tips = np.zeros((tree.num_nodes, state_count))
        tips[tree.tip_nodes] = np.where(states.allowed[states.species.get_indexer(tree.tips)], 0, -np.inf)
        unfitted = cls(tree, states, model, tips, adjacency.astype(float))._canonical

        def build_model(log_rates: float | np.ndarray) -> MarkovModel:
            rates = np.zeros((state_count, state_count))
            rates[unfitted.rates > 0] = np.exp(log_rates)
            return replace(unfitted, rates=rates)

        def compute_loss(log_rates: float | np.ndarray) -> float:
            return -build_model(log_rates).loglik()

        # From 1e-3 expected changes on the whole tree to saturation, where there can be a second local maximum.
        lower_bound = np.log(1e-3 * tree.height / tree.length[tree.canonical_order].sum() / state_count)
        upper_bound = np.log(MAX_EXPECTED_CHANGES / adjacency.sum(axis=1).max())
        grid = np.linspace(lower_bound, upper_bound, 24)
        best_index = int(np.argmin(np.round([compute_loss(point) for point in grid], 8)))
        best_log_rates = scipy.optimize.minimize_scalar(
            compute_loss, bounds=grid[[max(best_index - 1, 0), min(best_index + 1, len(grid) - 1)]]
        ).x
        if model == "free":
            starts = [
                np.full(adjacency.sum(), np.clip(best_log_rates + offset, lower_bound, upper_bound))
                for offset in (0, -1.5, 1.5)
            ]
            results = [
                scipy.optimize.minimize(compute_loss, start, bounds=[(lower_bound, upper_bound)] * len(start))
                for start in starts
            ]
            best_log_rates = min(results, key=lambda result: result.fun).x
        return build_model(best_log_rates)._permute_states(
            np.array([unfitted.states.names.index(name) for name in states.names])
        )

    def _permute_states(self, indices: np.ndarray) -> MarkovModel:
        names = tuple(self.states.names[index] for index in indices)
        states = replace(self.states, names=names, allowed=self.states.allowed[:, indices])
        return replace(self, states=states, tips=self.tips.take(indices, 1), rates=self.rates[indices].take(indices, 1))

    @cached_property
    def _canonical(self) -> MarkovModel:
        return self._permute_states(order_states(self.tree, self.tips[self.tree.tip_nodes] == 0))

    @property
    def times(self) -> np.ndarray:
        return np.maximum(self.tree.length / self.tree.height, MIN_BRANCH_LENGTH)

    def _build_chain(self) -> UniformizedChain:
        return uniformize_chain(self.rates, self.times)

    def _prune_tree(self, transition: np.ndarray) -> tuple[float, np.ndarray]:
        return _compute_partials(self.tree.canonical_order, self.tree.parent, transition, self.tips)

    def loglik(self) -> float:
        return self._prune_tree(self._build_chain().transition)[0]

    def compute_marginals(self) -> np.ndarray:
        """The probability of each state at each node."""
        transition = self._build_chain().transition
        return _compute_marginals(self.tree.parent, transition, self._prune_tree(transition)[1])

    @cached_property
    def painting(self) -> Painting:
        """The jointly most probable node states, each branch taking the state of the node below it."""
        return self._canonical.reconstruct()

    def reconstruct(self) -> Painting:
        """Like `painting`, but a tie goes to the state that is first in `states.names`."""
        tree, marginal = self.tree, self.compute_marginals()
        state = _compute_map_states(
            tree.canonical_order, tree.parent, self._build_chain().transition, self.tips, marginal
        )
        support = np.delete(marginal[np.arange(tree.num_nodes), state], tree.tip_nodes)
        uncertainty = (
            f"The painted state has a probability under 0.95 at {(support < 0.95).sum():,} of "
            f"{len(support):,} ancestors (lowest {support.min():.2f}; {support[0]:.2f} at the root)."
        )
        source = self._describe_source("the most probable history")
        painting = Painting.from_nodes(tree, np.array(self.states.names, dtype=object)[state], source)
        return replace(painting, uncertainty=" ".join([uncertainty, *self.states.remarks]))

    def draw(self, size: int, rng: np.random.Generator) -> list[Painting]:
        """Draw `size` stochastic character maps, conditional on the tip states and the fitted rates."""
        tree, canonical = self.tree, self._canonical
        chain, indices = canonical._build_chain(), np.array([*map(self.states.names.index, canonical.states.names)])
        arrays = tree.canonical_order, tree.parent, tree.length, chain, canonical._prune_tree(chain.transition)[1]
        source = self._describe_source("a stochastic map")
        uncertainty = " ".join(["It is one random history among the many that fit the tips.", *self.states.remarks])
        paintings = []
        for _ in range(size):
            node, state, length = _draw_history(rng, *arrays)
            state, preorder = indices[state], np.argsort(node, kind="stable")
            is_used = np.bincount(state, minlength=len(self.rates)) > 0
            regimes = tuple(name for name, is_present in zip(self.states.names, is_used, strict=True) if is_present)
            offsets = np.append(0, np.cumsum(np.bincount(node)))
            codes = (np.cumsum(is_used) - 1)[state[preorder]]
            paintings.append(Painting(tree, regimes, offsets, codes, length[preorder], source, False, uncertainty))
        return paintings

    def _describe_source(self, kind: str) -> str:
        return f"the tip states of {self.states.column} ({kind} under {MODELS[self.model]} Markov model)"
