"""Predictive densities of held-out species, from refits without them."""

import numpy as np

from ou_pymc.core.convergence import RESTART_R_HAT, compute_r_hat_and_ess
from ou_pymc.core.draws import flatten_chains
from ou_pymc.core.types import Evidence
from ou_pymc.inference.fit import Fit
from ou_pymc.phylo import Tree
from ou_pymc.samplers.bridge import estimate_bridge
from ou_pymc.samplers.gibbs import INITIAL_SWEEPS

SHORT_DRAW_COUNT, LONG_DRAW_COUNT, TUNE_COUNT = 300, 3000, 200  # draws in each of two chains
TARGET_ERROR, MAX_ERROR = 0.12, 0.35  # Monte Carlo standard errors
MAX_REFITS, REFIT_COST_BUDGET = 20, 10_000  # Refits take a few seconds if species * refits is below the latter.
# A refit holds out at most 1 / SPECIES_PER_HELD_OUT of the species, and at least MIN_SEPARATION other lineages must
# branch off the path between any two of them.
SPECIES_PER_HELD_OUT, MIN_SEPARATION = 250, 16
# To first order, the bias of a species' term is its summed covariance with the other terms of its batch.
MAX_BATCH_COVARIANCE = 0.08


def compute_refit_budgets(fit: Fit) -> tuple[int, int]:
    """The maximum numbers of short and long refits. The short ones cost a few seconds, or at most as much as `fit`."""
    data_size, sweeps = fit.data.n * len(fit.model.histories.members), max(fit.sample.sweeps, INITIAL_SWEEPS)
    relative_cost = max(fit.sample.sweeps * fit.model.likelihood.cost // INITIAL_SWEEPS, 1)
    long_refit_count = min(REFIT_COST_BUDGET // (data_size * relative_cost), MAX_REFITS)
    return min(max(long_refit_count, sweeps), MAX_REFITS), long_refit_count


def refit_loo_terms(fit: Fit, species: np.ndarray, refits: int | None) -> dict[int, float]:
    """Refit leave-one-out terms by index, for `species` in priority order.

    Omits species beyond the `refits` budget and those whose Monte Carlo error is `MAX_ERROR` or more.
    """
    short_refit_count, long_refit_count = compute_refit_budgets(fit) if refits is None else (refits, refits)
    nodes, estimates = fit.data.tree.tip_nodes[fit.data.observed], dict[int, Evidence]()
    pointwise_log_likelihood = flatten_chains(fit.log_pointwise[..., species])
    for batch in build_batches(
        fit.data.tree, nodes[species], pointwise_log_likelihood, fit.data.n // SPECIES_PER_HELD_OUT, short_refit_count
    ):
        estimates |= zip(
            species[batch].tolist(), estimate_pointwise_densities(fit, species[batch], SHORT_DRAW_COUNT), strict=True
        )
    imprecise = [
        index for index in species.tolist() if index in estimates and not estimates[index].error < TARGET_ERROR
    ]
    for index in imprecise[:long_refit_count]:
        estimates[index] = refine_estimate(fit, np.array([index]), estimates[index])
    return {index: estimate.log for index, estimate in estimates.items() if estimate.error < MAX_ERROR}


def build_batches(
    tree: Tree, nodes: np.ndarray, pointwise_log_likelihood: np.ndarray, max_batch_size: int, max_batch_count: int
) -> list[list[int]]:
    """Greedily group nearly independent species into at most `max_batch_count` batches, earlier species first.

    Each batch holds indices into `nodes` and into the columns of `pointwise_log_likelihood` (draws, species).
    """
    lineage_depth = Tree(
        tree.parent, tree.num_children[tree.parent] - 1, tree.tips
    ).depth  # side lineages since the root
    result: list[list[int]] = []

    def are_distant(first_node: int, second_node: int) -> bool:
        ancestor_depth = lineage_depth[
            tree.parent[min(first_node, second_node) + 1 : max(first_node, second_node) + 1]
        ].min()
        return lineage_depth[first_node] + lineage_depth[second_node] - 2 * ancestor_depth >= MIN_SEPARATION

    def can_join_batch(index: int, batch: list[int]) -> bool:
        if len(batch) >= max_batch_size or not all(are_distant(nodes[index], other) for other in nodes[batch]):
            return False
        covariance = np.cov(pointwise_log_likelihood[:, [*batch, index]].T)
        return bool(np.abs(covariance.sum(1) - covariance.diagonal()).max() < MAX_BATCH_COVARIANCE)

    for index in range(nodes.size):
        compatible_batches = (batch for batch in result if can_join_batch(index, batch))
        if batch := next(compatible_batches, None):
            batch.append(index)
        elif len(result) < max_batch_count:
            result.append([index])
    return result


def _refit_without(fit: Fit, species: np.ndarray, draw_count: int) -> Fit:
    return fit.refit(fit.model.without(species), near=True, chains=2, draws=draw_count, tune=TUNE_COUNT)


def _estimate_by_bridge(full_log_density: np.ndarray, held_out_log_density: np.ndarray) -> Evidence:
    """Bridge sampling from the species' conditional log-density at draws of the full and held-out posteriors."""
    estimate = estimate_bridge(full_log_density, held_out_log_density)
    return (
        estimate._replace(error=np.inf) if compute_r_hat_and_ess(held_out_log_density)[0] > RESTART_R_HAT else estimate
    )


def estimate_pointwise_densities(fit: Fit, species: np.ndarray, draw_count: int) -> list[Evidence]:
    """The leave-one-out log-density of each of `species`, from one refit without all of them.

    With shifts, these terms marginalize the species' terminal branch, so they vary less than a joint log-density.
    """
    reduced_fit = _refit_without(fit, species, draw_count)
    pointwise_log_likelihood = reduced_fit.sample.by_chain(fit.model.leave_out(reduced_fit.draws)[0])
    return [
        _estimate_by_bridge(fit.log_pointwise[..., index], pointwise_log_likelihood[..., index]) for index in species
    ]


def _estimate_joint_density(fit: Fit, species: np.ndarray, draw_count: int) -> Evidence:
    if species.size == 1:
        return estimate_pointwise_densities(fit, species, draw_count)[0]
    reduced_fit = _refit_without(fit, species, draw_count)
    return _estimate_by_bridge(
        fit.log_joint - fit.sample.by_chain(reduced_fit.model.log_joint(fit.draws)),
        reduced_fit.sample.by_chain(fit.model.log_joint(reduced_fit.draws)) - reduced_fit.log_joint,
    )


def refine_estimate(fit: Fit, species: np.ndarray, initial: Evidence) -> Evidence:
    """Improve the `initial` estimate by a longer refit, if the full and held-out posteriors overlap.

    For an outlier they do not, and a mean over the draws of either is far too low. The marginal likelihoods with and
    without `species` are then estimated separately.
    """
    if (
        initial.error < 2 * MAX_ERROR
        and (refined := _estimate_joint_density(fit, species, LONG_DRAW_COUNT)).error < TARGET_ERROR
    ):
        return refined
    reduced_fit = fit.refit(fit.model.without(species))
    error = float(np.hypot(fit.evidence.error, reduced_fit.evidence.error)) if reduced_fit.converged else np.inf
    return min(
        Evidence(fit.evidence.log - reduced_fit.evidence.log, error), initial, key=lambda estimate: estimate.error
    )


def estimate_held_out_density(fit: Fit, species: np.ndarray) -> Evidence:
    """The joint log-density of `species` given the others: the log ratio of the evidences with and without them."""
    initial = _estimate_joint_density(fit, species, 2 * SHORT_DRAW_COUNT)
    return initial if initial.error < TARGET_ERROR else refine_estimate(fit, species, initial)
