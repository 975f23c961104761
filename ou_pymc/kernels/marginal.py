"""Scale-free adequacy statistics that do not condition on a draw's shifts, jumps or rate classes."""

import math
from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel
from ou_pymc.kernels.binary_tree import FORK, LEAF
from ou_pymc.kernels.scalar.contrasts import reduce_to_scalar
from ou_pymc.kernels.scalar.gaussian_tree import (
    G,
    M,
    S,
    allocate_workspace,
    compute_innovation,
    run_downward_pass,
    run_upward_pass,
    update_fork_observation,
)
from ou_pymc.kernels.scalar.simulate import ProcessDraws

# Several outliers mask each other, so up to MAX_OUTLIERS are removed: one for every SPECIES_PER_OUTLIER species.
MAX_OUTLIERS, SPECIES_PER_OUTLIER = 3, 15


@inline
def refresh_fork(links: np.ndarray, fork: int, work: np.ndarray) -> tuple[float, float]:
    return update_fork_observation(work, links[FORK, fork], np.uint32(2 * fork + 1))


@kernel
def compute_contrasts(
    links: np.ndarray, node_count: int, values: np.ndarray, work: np.ndarray, squares: np.ndarray, levels: np.ndarray
) -> None:
    """After `run_upward_pass`, write the squared standardized contrasts to `squares`, and the midpoint of each one's
    two clade means of `values` to `levels`.
    """
    species_counts, sums, index = np.zeros(node_count), np.zeros(node_count), 0
    for i in range(values.size):
        species_counts[links[LEAF, i]], sums[links[LEAF, i]] = 1.0, values[i]
    for fork in range(node_count // 2 - 1, -1, -1):
        left, right, node = 2 * fork + 1, 2 * fork + 2, links[FORK, fork]
        species_counts[node], sums[node] = species_counts[left] + species_counts[right], sums[left] + sums[right]
        if species_counts[left] and species_counts[right]:
            squares[index] = refresh_fork(links, fork, work)[0]
            levels[index] = (sums[left] / species_counts[left] + sums[right] / species_counts[right]) / 2
            index += 1


@kernel
def compute_centered_ranks(rows: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Each row's ranks minus their mean, with ties averaged, given the `order` that sorts each row."""
    ranks, column_count = np.empty(rows.shape), rows.shape[1]
    for s in range(len(rows)):
        start = 0
        for end in range(1, column_count + 1):
            if end == column_count or rows[s, order[s, end]] != rows[s, order[s, start]]:
                for i in range(start, end):
                    ranks[s, order[s, i]] = (start + end - column_count) / 2
                start = end
    return ranks


@kernel
def find_outlier(tips: np.ndarray, work: np.ndarray) -> tuple[int, float, float]:
    """Return the index, leave-one-out residual and z-score of the most extreme species not yet removed.

    Requires `run_downward_pass`. The mean variance is added to each species' variance; otherwise a small jump on a very
    short branch would be selected.
    """
    total_variance, species_count = 0.0, 0
    for tip in tips:
        if work[G, tip]:
            total_variance, species_count = total_variance + compute_innovation(work, tip)[1], species_count + 1
    index, max_score = 0, -1.0
    for i, tip in enumerate(tips):
        residual, variance = compute_innovation(work, tip)
        score = residual * residual / (variance + total_variance / species_count)
        if work[G, tip] and score > max_score:
            index, max_score = i, score
    residual, variance = compute_innovation(work, tips[index])
    return index, residual, residual / math.sqrt(variance)


@kernel
def compute_tip_jump(links: np.ndarray, node_count: int, work: np.ndarray, z_scores: np.ndarray) -> float:
    """Return the log ratio of the smallest residual of the k most extreme species to the Euclidean norm of the
    unstandardized contrasts of all others, maximized over k.

    Writes the `z_scores` of those k species. Requires `run_upward_pass`.
    """
    tips = links[LEAF, : z_scores.size]
    removed_scores, min_square, max_ratio = np.zeros(tips.size), np.inf, 0.0
    for _ in range(min(max(tips.size // SPECIES_PER_OUTLIER, 1), MAX_OUTLIERS)):
        run_downward_pass(links, node_count, work)
        index, residual, z_score = find_outlier(tips, work)
        removed_scores[index], min_square = z_score, min(min_square, residual * residual)
        work[M, tips[index]], work[G, tips[index]], work[S, tips[index]] = 0.0, 0.0, 1.0  # a tip without a value
        sum_of_squares = 1e-300
        for fork in range(node_count // 2 - 1, -1, -1):
            square, variance = refresh_fork(links, fork, work)
            sum_of_squares += square * variance
        if min_square / sum_of_squares > max_ratio:
            max_ratio = min_square / sum_of_squares
            for i in range(tips.size):
                z_scores[i] = removed_scores[i]
    return 0.5 * math.log(max_ratio)


@kernel
def compute_scale_free_statistics(
    data: Any, masked_data: Any, draws: ProcessDraws, traits: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For a row of `traits` (or the only row) under each draw, return the results of `compute_tip_jump`, its z-scores,
    and the results of `compute_contrasts`.

    Latent predictors are drawn from `masked_data`, which masks the trait; otherwise they would absorb an outlier.
    """
    links, node_count, work = data.forest.links[0], data.forest.sizes[0], allocate_workspace(data.forest.links.shape[2])
    draw_count, species_count = draws.members.size, traits.shape[1]
    tip_jumps, z_scores = np.empty(draw_count), np.zeros((draw_count, species_count))
    squares, levels = np.empty((draw_count, species_count - 1)), np.empty((draw_count, species_count - 1))
    for s in range(draw_count):
        values = traits[min(s, len(traits) - 1)]
        y, error = reduce_to_scalar(data, draws, s, values, work, rng)
        if masked_data is not None:
            y = reduce_to_scalar(masked_data, draws, s, values, work, rng)[0]
        run_upward_pass(links, node_count, y, error, work)
        compute_contrasts(links, node_count, values, work, squares[s], levels[s])
        tip_jumps[s] = compute_tip_jump(links, node_count, work, z_scores[s])
    return tip_jumps, z_scores, squares, levels
