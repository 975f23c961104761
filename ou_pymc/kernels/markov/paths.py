"""Sampling a continuous-time Markov chain along one branch, by uniformization.

Events occur at a constant rate. At each, the state takes one step of a discrete chain, possibly to itself.
"""

import math
from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel

MAX_EVENTS = 250  # on one branch; with a mean of 100, more have probability under 1e-30
MIN_BRANCH_LENGTH = 1e-9  # in tree heights; lets siblings at distance zero have different states


class UniformizedChain(NamedTuple):
    mean_events: np.ndarray  # expected event count on each branch
    no_event_probability: np.ndarray  # probability of no event on each branch
    powers: np.ndarray  # powers of the one-step transition matrix
    transition: np.ndarray  # (branches, states, states)


@kernel
def uniformize_chain(rates: np.ndarray, times: np.ndarray) -> UniformizedChain:
    """Uniformize for branch lengths `times`. `rates[i, j]` is the rate from state i to j, with a zero diagonal."""
    k, exit_rates = len(rates), rates.sum(axis=1)
    event_rate = exit_rates.max()
    mean_events = event_rate * times
    max_mean_events = mean_events.max()
    powers = np.zeros((min(int(max_mean_events + 10 * math.sqrt(max_mean_events)) + 20 + k, MAX_EVENTS), k, k))
    for i in range(k):
        powers[0, i, i] = 1.0
        for event_count in range(1, len(powers)):
            for via in range(k):
                for j in range(k):
                    step_rate = event_rate - exit_rates[j] if via == j else rates[via, j]
                    powers[event_count, i, j] += powers[event_count - 1, i, via] * step_rate / event_rate
    no_event_probability, flat_powers, total = (
        np.exp(-mean_events),
        powers.reshape(-1, k * k),
        np.zeros((times.size, k * k)),
    )
    for node in range(times.size):
        weight = no_event_probability[node]
        for event_count in range(len(powers)):
            for pair in range(k * k):
                total[node, pair] += weight * flat_powers[event_count, pair]
            weight *= mean_events[node] / (event_count + 1)
            if weight < 1e-18 and event_count >= max(mean_events[node], k - 1):
                break
    return UniformizedChain(mean_events, no_event_probability, powers, total.reshape(-1, k, k))


@inline
def draw_end_state(
    rng: np.random.Generator, chain: UniformizedChain, node: int, start: int, partial_likelihoods: np.ndarray
) -> int:
    """Draw the state at `node`, given its parent's state `start` and the `partial_likelihoods` of its clade."""
    k, total = partial_likelihoods.shape[1], 0.0
    for j in range(k):
        total += chain.transition[node, start, j] * partial_likelihoods[node, j]
    remainder, end = rng.random() * total, 0
    while (
        end < k - 1
        and (remainder := remainder - chain.transition[node, start, end] * partial_likelihoods[node, end]) >= 0
    ):
        end += 1
    return end


@inline
def draw_event_count(rng: np.random.Generator, chain: UniformizedChain, node: int, start: int, end: int) -> int:
    """Draw the number of events on the branch above `node`, given its `start` and `end` states."""
    event_count, weight = 0, chain.no_event_probability[node]
    remainder = rng.random() * chain.transition[node, start, end] - (weight if start == end else 0.0)
    while remainder >= 0 and event_count < len(chain.powers) - 1:
        event_count += 1
        weight *= chain.mean_events[node] / event_count
        remainder -= weight * chain.powers[event_count, start, end]
    return event_count


@kernel
def draw_changes(rng: np.random.Generator, powers: np.ndarray, state: int, end: int, event_count: int) -> np.ndarray:
    """Return a row (fraction of the branch from its parent, new state) for each event that changes the state."""
    changes, change_count, remaining_fraction = np.empty((event_count, 2)), 0, 1.0
    for remaining in range(event_count, 0, -1):
        remaining_fraction *= rng.random() ** (1 / remaining)
        remainder, next_state = rng.random() * powers[remaining, state, end], 0
        while next_state < powers.shape[1] - 1:
            if (remainder := remainder - powers[1, state, next_state] * powers[remaining - 1, next_state, end]) < 0:
                break
            next_state += 1
        if next_state != state:
            changes[change_count, 0], changes[change_count, 1], state = 1 - remaining_fraction, next_state, next_state
            change_count += 1
    return changes[:change_count]


@kernel
def draw_root_state(rng: np.random.Generator, partial_likelihoods: np.ndarray) -> int:
    """Draw the root state under a uniform prior."""
    return np.searchsorted(np.cumsum(partial_likelihoods[0])[:-1], rng.random() * partial_likelihoods[0].sum(), "right")
