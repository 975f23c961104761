"""MCMC over the shift indicators, the optima and the parameters.

Missing values and measurement errors are imputed, so that the traits are independent in the eigenbasis.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.kernels.binary_tree import LEAF
from ou_pymc.kernels.hamiltonian import take_hamiltonian_step
from ou_pymc.kernels.optima.cluster_gibbs import WORK_ROW_COUNT, sweep_clusters
from ou_pymc.kernels.optima.collapsed_optima import (
    compute_gram_matrices,
    compute_log_marginal_ratio,
    compute_optimum_prior,
    sample_optimum_deviations,
    split_merge_optima,
)
from ou_pymc.kernels.optima.rate_gibbs import sweep_rates
from ou_pymc.kernels.optima.shift_likelihood import (
    INFINITE_POOL_SIZE,
    MismatchPenalty,
    ShiftData,
    ShiftIndicators,
    apply_optimum_deviations,
    build_shift_lineages,
    compute_log_mean_partition_prior,
    compute_log_partition_prior,
    compute_log_placement_prior,
    compute_log_rate_class_prior,
    count_mismatches,
    count_shifts,
    has_shift,
)
from ou_pymc.kernels.prior import Prior, allocate_prior_workspace, apply_prior
from ou_pymc.kernels.relaxed.branches import Branches, RatePrior, find_nonzero_nodes, propose_nearby_branch
from ou_pymc.kernels.relaxed.rates import draw_categorical, propose_class_rebase
from ou_pymc.kernels.scalar.gaussian_tree import B, G, V, allocate_workspace, compute_innovation, run_downward_pass
from ou_pymc.kernels.traits import coupled
from ou_pymc.kernels.traits.eigenbasis import Eigenbasis, compute_axis_log_density, compute_eigenbasis
from ou_pymc.kernels.traits.multivariate_data import (
    EXPECTED,
    Lineages,
    MultivariateData,
    ParameterMatrices,
    compute_tip_terms,
    get_matrices,
    scale_branch_variances,
)
from ou_pymc.kernels.traits.multivariate_likelihood import compute_derived_parameters
from ou_pymc.kernels.walk import Tempering, draw_index

CLUSTER_SWEEP_COUNT, RANDOM_WALK_STEP_COUNT, MAX_RELOCATIONS = 2, 2, 6  # per MCMC sweep
RATE_SWEEP_INTERVAL, HAMILTONIAN_INTERVAL = 2, 2  # in sweeps
DRAW, NODE, OPTIMUM_INDEX, CLASS, VALUES = range(5)  # columns of the event table


class OptimaSamplerConfig(NamedTuple):
    branches: Branches
    rates: RatePrior
    pool_sizes: np.ndarray  # possible numbers of optima, with a uniform prior; empty in a model with jumps
    penalty: MismatchPenalty
    imputation_interval: int  # sweeps between imputations


@kernel
def impute_tips(
    data: MultivariateData, matrices: ParameterMatrices, lineages: Lineages, state: Any, tips: np.ndarray, rng: Any
) -> None:
    """Overwrite missing or noisy values in `tips` with error-free draws given `data`, keeping its NaNs."""
    if state is None:
        return
    node_values = coupled.simulate_nodes(data.process, data.tips, matrices, lineages, state, True, True, rng)
    mean_offsets = compute_tip_terms(data.tips, matrices)[0]
    for c, i in np.ndindex(mean_offsets.shape):
        if not math.isnan(tips[c, i]) and (data.tips[len(mean_offsets) + c, i] or math.isnan(data.tips[c, i])):
            tips[c, i] = node_values[lineages.links[LEAF, i], c] + mean_offsets[c, i]


@kernel
def build_axis_work(basis: Eigenbasis, lineages: Lineages) -> np.ndarray:
    axis_work = np.empty((len(basis.noise_variances), WORK_ROW_COUNT, lineages.size))
    for c in range(len(axis_work)):
        compute_axis_log_density(basis, c, lineages, axis_work[c])
    return axis_work


@kernel
def sample_pool_size(pool_sizes: np.ndarray, shift_count: int, optimum_count: int, rng: Any) -> float:
    weights, total = np.empty(pool_sizes.size), compute_log_mean_partition_prior(pool_sizes, shift_count, optimum_count)
    for k in range(pool_sizes.size):
        weights[k] = math.exp(compute_log_partition_prior(pool_sizes[k], shift_count, optimum_count) - total)
    return pool_sizes[draw_categorical(weights, float(pool_sizes.size), rng)]


@kernel
def compute_penalized_log_density(
    data: MultivariateData,
    basis: Eigenbasis,
    matrices: ParameterMatrices,
    indicators: ShiftIndicators,
    penalty: MismatchPenalty,
) -> float:
    """Return the penalized log-density under `indicators`, whose rates and jumps may differ from those of `basis`."""
    lineages = build_shift_lineages(data, indicators)
    scale_branch_variances(basis.unit_model, matrices, lineages)
    work = allocate_workspace(lineages.size)
    value = -penalty.strength * count_mismatches(lineages.links, indicators, penalty) if penalty.strength else 0.0
    for c in range(len(basis.noise_variances)):
        value += compute_axis_log_density(basis, c, lineages, work)
    return value


@kernel
def relocate_rate_shifts(
    data: MultivariateData,
    basis: Eigenbasis,
    matrices: ParameterMatrices,
    indicators: ShiftIndicators,
    config: OptimaSamplerConfig,
    rng: Any,
) -> None:
    """Propose moving rate shifts and jumps to adjacent branches, then update the branch variances of `basis`."""
    value = compute_penalized_log_density(data, basis, matrices, indicators, config.penalty)
    for node_indicators in (indicators.classes, indicators.jumped):
        shift_nodes = find_nonzero_nodes(node_indicators)
        for _ in range(min(2 * shift_nodes.size, MAX_RELOCATIONS)):
            index = draw_index(rng, shift_nodes.size)
            old_node, (new_node, ratio) = (
                shift_nodes[index],
                propose_nearby_branch(config.branches, shift_nodes[index], rng),
            )
            if new_node == 0 or node_indicators[new_node]:
                continue
            node_indicators[old_node], node_indicators[new_node] = 0, node_indicators[old_node]
            proposed_value = compute_penalized_log_density(data, basis, matrices, indicators, config.penalty)
            if rng.random() < ratio * math.exp(proposed_value - value):
                shift_nodes[index], value = new_node, proposed_value
            else:
                node_indicators[old_node], node_indicators[new_node] = node_indicators[new_node], 0
    scale_branch_variances(basis.unit_model, matrices, build_shift_lineages(data, indicators))


@kernel
def compute_collapsed_log_posterior(
    data: MultivariateData, prior: Prior, u: np.ndarray, indicators: ShiftIndicators, config: OptimaSamplerConfig
) -> tuple[float, Eigenbasis, np.ndarray, np.ndarray]:
    """Return the log posterior with the optima marginalized out, and the inputs of `sample_optimum_deviations`."""
    p, lineages = np.empty(prior.size), build_shift_lineages(data, indicators)
    value = apply_prior(prior, u, p, allocate_prior_workspace(prior)) + compute_log_rate_class_prior(
        config.rates, indicators.classes
    )
    value += compute_log_placement_prior(
        p[data.offsets[EXPECTED]], count_shifts(lineages.links, indicators), config.branches.nodes.size
    )[0]
    matrices = get_matrices(data, compute_derived_parameters(data, p))
    basis = compute_eigenbasis(data.process, data.tips, matrices, lineages)
    (gram_matrices, log_density) = compute_gram_matrices(
        basis, lineages, indicators.optimum_indices, np.int64(indicators.optimum_indices.max()) + 1
    )
    optimum_moments = compute_optimum_prior(basis, matrices)
    value += log_density + (
        compute_log_marginal_ratio(gram_matrices, np.arange(gram_matrices.shape[1] - 1), optimum_moments)
        if config.pool_sizes.size
        else 0.0
    )
    return (
        value - config.penalty.strength * count_mismatches(lineages.links, indicators, config.penalty),
        basis,
        gram_matrices,
        optimum_moments,
    )


@kernel
def run_collapsed_metropolis(
    data: MultivariateData,
    prior: Prior,
    u: np.ndarray,
    indicators: ShiftIndicators,
    config: OptimaSamplerConfig,
    proposal_directions: np.ndarray,
    update_classes: bool,
    rng: Any,
) -> np.ndarray:
    """Run Metropolis updates of `u` along the rows of `proposal_directions`, with the optima marginalized out.

    Fixed optima would constrain `u` in these directions. If `update_classes`, also propose joint changes of the rate
    classes and sigma2. Return newly sampled deviations of the optima.
    """
    current, proposed_classes = (
        compute_collapsed_log_posterior(data, prior, u, indicators, config),
        indicators.classes.copy(),
    )
    for step in range(
        0 if config.pool_sizes.size else RANDOM_WALK_STEP_COUNT, RANDOM_WALK_STEP_COUNT + 2 * update_classes
    ):
        position, proposed_indicators, direction = u.copy(), indicators, config.rates.sigma2_direction
        if step < RANDOM_WALK_STEP_COUNT and len(proposal_directions):
            direction = proposal_directions[draw_index(rng, len(proposal_directions))]
            step_length = rng.standard_normal() * math.exp(1.5 * rng.random() - 0.5)
        else:
            proposed_indicators = ShiftIndicators(indicators.optimum_indices, indicators.jumped, proposed_classes)
            step_length = propose_class_rebase(config.branches, indicators.classes, rng, proposed_classes)
        if not step_length:
            continue
        for c in range(u.size):
            position[c] += step_length * direction[c]
        proposed = compute_collapsed_log_posterior(data, prior, position, proposed_indicators, config)
        if rng.random() < math.exp(proposed[0] - current[0]):
            current = proposed
            for c in range(u.size):
                u[c] = position[c]
            for node in range(proposed_classes.size):
                indicators.classes[node] = proposed_indicators.classes[node]
    _, basis, gram_matrices, optimum_moments = current
    if config.pool_sizes.size == 0:
        return np.empty((0, len(gram_matrices)))
    return sample_optimum_deviations(basis, gram_matrices, np.arange(gram_matrices.shape[1] - 1), optimum_moments, rng)


@kernel
def build_event_table(
    data: MultivariateData, matrices: ParameterMatrices, indicators: ShiftIndicators, has_jumps: bool, rng: Any
) -> np.ndarray:
    """Return one row for the root and one for each node with a shift or jump.

    A row holds the node; its optimum index, or -1 if only its rate shifts; its rate class; and its optimum, plus a draw
    of its jump if it has one.
    """
    lineages, d = build_shift_lineages(data, indicators), len(matrices.noise)
    nodes = [
        n for n in range(lineages.size) if n == 0 or indicators.classes[n] or has_shift(lineages.links, indicators, n)
    ]
    events, basis = np.zeros((len(nodes), VALUES + d)), compute_eigenbasis(data.process, data.tips, matrices, lineages)
    axis_work = build_axis_work(basis, lineages)
    for c in range(d if has_jumps else 0):
        run_downward_pass(lineages.links, lineages.size, axis_work[c])
    for row, node in enumerate(nodes):
        optimum_index = (
            np.int64(indicators.optimum_indices[node])
            if node == 0 or has_shift(lineages.links, indicators, node)
            else -1
        )
        events[row, NODE], events[row, OPTIMUM_INDEX], events[row, CLASS] = (
            node,
            optimum_index,
            indicators.classes[node],
        )
        for c in range(d):
            events[row, VALUES + c] += matrices.theta[indicators.optimum_indices[node], c]
            if indicators.jumped[node]:
                residual, variance = compute_innovation(axis_work[c], node)
                kalman_gain = matrices.shift_scales[0] * axis_work[c, G, node] / variance
                jump_size = (
                    kalman_gain * residual
                    + math.sqrt(max(matrices.shift_scales[0] * (1 - kalman_gain), 0.0)) * rng.standard_normal()
                )
                for r in range(d):
                    events[row, VALUES + r] += basis.inverse_transform[r, c] * jump_size
    return events


@kernel
def run_optima_mcmc(
    shift_data: ShiftData,
    observed_data: MultivariateData,
    prior: Prior,
    config: OptimaSamplerConfig,
    tempering: Tempering,
    u: np.ndarray,
    step_sizes: np.ndarray,
    leapfrog_steps: int,
    proposal_directions: np.ndarray,
    sweeps_per_draw: int,
    rng: Any,
    draws: np.ndarray,
    mismatch_counts: np.ndarray,
    indicator_counts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Update `u`, and the indicators and imputed values of `shift_data`, in place.

    A row of `draws` is stored every `sweeps_per_draw` sweeps. `mismatch_counts` receives each draw's mismatches with
    `config.penalty`, and `indicator_counts`, (2, nodes), accumulates each node's optimum shifts or jumps and its rate
    shifts. Return the concatenated event tables, the last deviations, and the acceptance rate of the Hamiltonian steps.
    """
    (imputed_data, indicators, deviations, branch_count), branches, has_jumps = (
        shift_data,
        config.branches,
        config.pool_sizes.size == 0,
    )
    links, p, registers, accepted_count = (
        imputed_data.forest.links[0],
        np.empty(prior.size),
        allocate_prior_workspace(prior),
        0,
    )
    events, event_count = np.empty((16 * len(draws), VALUES + deviations.shape[1])), 0
    apply_prior(prior, u, p, registers)
    for draw_row in range(len(draws)):
        for sweep_index in range(draw_row * sweeps_per_draw, (draw_row + 1) * sweeps_per_draw):
            prior_matrices, lineages = (
                get_matrices(imputed_data, compute_derived_parameters(imputed_data, p)),
                build_shift_lineages(imputed_data, indicators),
            )
            matrices, expected_shift_count = (
                apply_optimum_deviations(prior_matrices, deviations),
                p[imputed_data.offsets[EXPECTED]],
            )
            if sweep_index % config.imputation_interval == 0:
                impute_tips(observed_data, matrices, lineages, observed_data.state, imputed_data.tips, rng)
            basis, shift_log_odds = (
                compute_eigenbasis(imputed_data.process, imputed_data.tips, matrices, lineages),
                math.log(expected_shift_count / (branch_count - expected_shift_count)),
            )
            axis_work = build_axis_work(basis, lineages)
            update_rates = has_jumps or (config.rates.probability > 0 and sweep_index % RATE_SWEEP_INTERVAL == 0)
            if update_rates:
                jump_variance = matrices.shift_scales[0] * has_jumps
                sweep_rates(
                    axis_work,
                    basis.unit_model.work[V],
                    jump_variance,
                    links,
                    branches,
                    indicators,
                    shift_log_odds,
                    config.rates,
                    config.penalty,
                    rng,
                )
                relocate_rate_shifts(imputed_data, basis, matrices, indicators, config, rng)
                axis_work = build_axis_work(basis, lineages)
            if not has_jumps:
                theta, optimum_moments, reversions = (
                    basis.theta,
                    compute_optimum_prior(basis, prior_matrices),
                    basis.unit_model.work[B].copy(),
                )
                reversions[0] = 0.0 if basis.x0.size else 1.0
                for _ in range(CLUSTER_SWEEP_COUNT):
                    pool_size = sample_pool_size(
                        config.pool_sizes, count_shifts(links, indicators), theta.shape[1], rng
                    )
                    theta = sweep_clusters(
                        axis_work,
                        reversions,
                        theta,
                        optimum_moments,
                        links,
                        branches,
                        indicators,
                        shift_log_odds,
                        pool_size,
                        config.penalty,
                        rng,
                    )
                if config.pool_sizes[0] < INFINITE_POOL_SIZE:
                    lineages = build_shift_lineages(imputed_data, indicators)
                    split_merge_optima(
                        compute_eigenbasis(imputed_data.process, imputed_data.tips, prior_matrices, lineages),
                        lineages,
                        indicators,
                        optimum_moments,
                        config.pool_sizes,
                        rng,
                    )
            deviations = run_collapsed_metropolis(
                imputed_data, prior, u, indicators, config, proposal_directions, update_rates, rng
            )
            if sweep_index % HAMILTONIAN_INTERVAL == 0:
                accepted_count += take_hamiltonian_step(
                    ShiftData(imputed_data, indicators, deviations, branch_count),
                    prior,
                    tempering,
                    u,
                    step_sizes,
                    leapfrog_steps,
                    rng,
                )
            apply_prior(prior, u, p, registers)
            for node in range(1, indicators.optimum_indices.size):
                indicator_counts[0, node] += has_shift(links, indicators, node)
                indicator_counts[1, node] += indicators.classes[node] > 0

        for c in range(u.size):
            draws[draw_row, c] = u[c]
        mismatch_counts[draw_row] = count_mismatches(links, indicators, config.penalty)
        draw_events = build_event_table(
            imputed_data,
            apply_optimum_deviations(
                get_matrices(imputed_data, compute_derived_parameters(imputed_data, p)), deviations
            ),
            indicators,
            has_jumps,
            rng,
        )
        while event_count + len(draw_events) > len(events):
            events = np.concatenate((events, events))
        for row in range(len(draw_events)):
            for column in range(draw_events.shape[1]):
                events[event_count + row, column] = draw_row if column == DRAW else draw_events[row, column]
        event_count += len(draw_events)
    return events[:event_count], deviations, accepted_count / -(-sweeps_per_draw * len(draws) // HAMILTONIAN_INTERVAL)
