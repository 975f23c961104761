"""Leave-one-out densities where a species' terminal branch may have a shift that only its own values support."""

import math
from typing import Any

import numpy as np

from ou_pymc.compilation.decorators import kernel
from ou_pymc.compilation.intrinsics import get_block, stack_block
from ou_pymc.kernels.binary_tree import LEAF
from ou_pymc.kernels.relaxed.branches import RatePrior, compute_rate_shift_probability
from ou_pymc.kernels.scalar.events import CLASS_COUNT, CLASS_WEIGHTS, RATE_FACTORS, expand_rate_classes, get_parent
from ou_pymc.kernels.scalar.gaussian_tree import B, V
from ou_pymc.kernels.traits.coupled import (
    compute_tip_log_density,
    count_observed_traits,
    run_both_passes,
    sample_replicate,
)
from ou_pymc.kernels.traits.multivariate_data import EXPECTED, SCALED_VARIANCE, THETA, MultivariateData
from ou_pymc.kernels.traits.multivariate_draws import MultivariateDraws, build_member_lineages, get_draw_matrices
from ou_pymc.kernels.vector.blocks import copy_block


@kernel
def compute_shift_leave_one_out(
    data: MultivariateData,
    draws: MultivariateDraws,
    pool_sizes: np.ndarray,
    rate_prior: RatePrior,
    out: np.ndarray,
    replicates: np.ndarray,
    rng: Any,
) -> None:
    """Write leave-one-out log-densities from the vector model to `out`, and predictive draws to `replicates`.

    The density is summed over the states of the terminal branch: no shift, a jump or a shift to each optimum, or a
    shift to each rate class. A branch with both a rate shift and an optimum shift or jump keeps its sampled state.
    """
    state, d, has_jumps = data.state, len(data.state), draws.optima.size == 0
    normal, selected_normal, candidates = stack_block(state), stack_block(state), np.empty(replicates.shape[1:])
    for s in range(len(out)):
        matrices, lineages = get_draw_matrices(data, draws, s), build_member_lineages(data, draws, s)
        work, optimum_indices = run_both_passes(data.process, data.tips, matrices, lineages, state)[0], lineages.optima
        classes, unit_work, member_counts = (
            expand_rate_classes(draws.rates[s], lineages.size),
            work.unit_model.work,
            np.bincount(optimum_indices),
        )
        shift_probability = draws.p[s, data.offsets[EXPECTED]] / rate_prior.branches
        rate_shift_count = np.count_nonzero(classes)
        prior_mean = draws.p[s, data.offsets[THETA] :]
        for i in range(out.shape[1]):
            tip = lineages.links[LEAF, i]
            parent = get_parent(lineages.links, tip)
            observed_count = count_observed_traits(data.tips, d, i)
            has_rate_shift = classes.size > 0 and classes[tip] > 0
            has_both_shifts = has_rate_shift and (
                optimum_indices[tip] != optimum_indices[parent]
                or (lineages.jumped.size > 0 and lineages.jumped[tip] > 0)
            )
            inherited_variance = unit_work[V, tip] * (lineages.rate_factors[parent] if classes.size else 1.0)
            rate_shift_probability, total, total_weight = (
                compute_rate_shift_probability(rate_prior, rate_shift_count - has_rate_shift),
                -np.inf,
                0.0,
            )
            member_counts[optimum_indices[tip]] -= 1
            for option in range(-1 - CLASS_COUNT * (rate_shift_probability > 0), member_counts.size):
                branch_variance, optimum_variance_weight, target, weight = (
                    inherited_variance,
                    0.0,
                    matrices.theta[optimum_indices[parent]],
                    (1 - shift_probability) * (1 - rate_shift_probability),
                )
                if has_both_shifts:
                    branch_variance, target, weight = (
                        unit_work[SCALED_VARIANCE, tip],
                        matrices.theta[optimum_indices[tip]],
                        option == -1,
                    )
                elif option < -1:
                    branch_variance = unit_work[V, tip] * RATE_FACTORS[-1 - option]
                    weight = (1 - shift_probability) * rate_shift_probability * CLASS_WEIGHTS[-1 - option]
                elif option == -1 and has_jumps:
                    branch_variance, weight = (
                        branch_variance + matrices.shift_scales[0],
                        shift_probability * (1 - rate_shift_probability),
                    )
                elif option == -1:
                    weight = (
                        shift_probability
                        * (1 - rate_shift_probability)
                        * (pool_sizes[s] - np.count_nonzero(member_counts))
                        / (pool_sizes[s] - 1)
                    )
                    optimum_variance_weight, target = unit_work[B, tip] ** 2, prior_mean
                elif option != optimum_indices[parent]:
                    target, weight = (
                        matrices.theta[option],
                        shift_probability
                        * (1 - rate_shift_probability)
                        * (member_counts[option] > 0)
                        / (pool_sizes[s] - 1),
                    )
                if weight < 1e-20:
                    continue
                copy_block(get_block(state, work.vector_model.predicted, tip), normal)
                for r in range(d):
                    normal[r, d] += unit_work[B, tip] * (target[r] - matrices.theta[optimum_indices[tip], r])
                    for c in range(d):
                        normal[r, c] += (
                            branch_variance
                            - unit_work[SCALED_VARIANCE, tip]
                            + optimum_variance_weight * matrices.shift_scales[0]
                        ) * matrices.sigma2[0, r, c]
                        normal[r, c] += optimum_variance_weight * matrices.shift_scales[1] * matrices.noise[r, c]
                total = np.logaddexp(
                    total, compute_tip_log_density(work.vector_model, tip, observed_count, normal)[0] + math.log(weight)
                )
                total_weight = total_weight + weight
                if candidates.size and rng.random() * total_weight < weight:
                    copy_block(normal, selected_normal)
            member_counts[optimum_indices[tip]] += 1
            out[s, i] = total - math.log(total_weight)
            if candidates.size:
                sample_replicate(work, i, selected_normal, candidates, rng)
                for c in range(d):
                    replicates[s, i, c] = candidates[i, c]
