"""The marginal likelihood of `SharedOptima`, from a sequence of distributions that never tempers the likelihood.

Increasing the pool size interpolates from shared to separate optima. An increasing mismatch penalty then fixes the
shift indicators at one representative draw. Bridge sampling integrates over the remaining continuous parameters. Each
stepping-stone ratio is a mean over the draws from the preceding distribution.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ou_pymc.core.draws import Sample, select_draws
from ou_pymc.core.settings import Settings, Stream
from ou_pymc.core.types import Evidence
from ou_pymc.kernels.optima.optima_mcmc import OPTIMUM_INDEX
from ou_pymc.kernels.optima.shift_likelihood import (
    INFINITE_POOL_SIZE,
    MismatchPenalty,
    ShiftData,
    compute_log_mean_partition_prior,
    compute_log_rate_class_prior,
    compute_shift_log_likelihoods,
)
from ou_pymc.kernels.prior import apply_prior_to_draws
from ou_pymc.kernels.scalar.events import expand_rate_classes
from ou_pymc.latent.optima.chain import OptimaChain
from ou_pymc.samplers.gibbs import ChainRun, sample_gibbs
from ou_pymc.threads import map_in_threads

if TYPE_CHECKING:
    from ou_pymc.latent.optima.component import SharedOptima

MIN_STEP_DRAWS, WARMUP_DRAWS, BRIDGE_DRAWS = 300, 30, 1000  # for each chain
MIN_NODE_DRAWS = 30_000  # nodes times draws per step, so that small trees use more draws
# The penalty at which no indicator differs from the reference, and the log pool size that is treated as infinite.
MAX_PENALTY, MAX_LOG_POOL_SIZE = 1e3, 60


def _resume_chains(component: "SharedOptima", sample: Sample, settings: Settings) -> list[OptimaChain]:
    last_rows = sample.by_chain(np.arange(len(sample.draws["shift_node"])))[:, -1]
    return map_in_threads(
        lambda i: component.resume_chain(
            select_draws(sample.draws, last_rows[i : i + 1]), settings.rng(Stream.EVIDENCE, i)
        ),
        range(last_rows.size),
    )


def _run_chains(chains: list[OptimaChain], sample: Sample, draw_count: int, **config_changes: Any) -> list[ChainRun]:
    def run_chain(chain: OptimaChain) -> ChainRun:
        chain.config = chain.config._replace(**config_changes)
        chain.run(WARMUP_DRAWS, 1)
        return chain.run(draw_count, max(sample.sweeps // 8, 1))

    return map_in_threads(run_chain, chains)


def _count_step_draws(component: "SharedOptima") -> int:
    return max(MIN_STEP_DRAWS, MIN_NODE_DRAWS // component.spec.data.tree.num_nodes)


@lru_cache(maxsize=4)
def estimate_sharing_bayes_factor(component: "SharedOptima", sample: Sample, settings: Settings) -> Evidence:
    """Estimate the log Bayes factor of shared optima against separate optima."""
    from ou_pymc.samplers.bridge import estimate_stepping_stone

    chains = _resume_chains(component, sample, settings)

    def compute_pool_sizes(log_increment: float) -> np.ndarray:
        return (
            component.pool_sizes + round(math.expm1(log_increment))
            if log_increment < MAX_LOG_POOL_SIZE
            else np.array([INFINITE_POOL_SIZE])
        )

    def sample_step(log_increment: float) -> Callable[[float], np.ndarray]:
        combined_run = ChainRun.concatenate(
            _run_chains(chains, sample, _count_step_draws(component), pool_sizes=compute_pool_sizes(log_increment))
        )
        optimum_counts = np.zeros(len(combined_run.u), int)
        np.maximum.at(optimum_counts, combined_run.draw, combined_run.events[:, OPTIMUM_INDEX].astype(int) + 1)
        shift_counts = np.bincount(combined_run.draw, combined_run.events[:, OPTIMUM_INDEX] >= 0).astype(int) - 1
        count_pairs, pair_indices = np.unique(np.c_[shift_counts, optimum_counts], axis=0, return_inverse=True)

        def compute_log_weights(target_log_increment: float) -> np.ndarray:
            pool_sizes = compute_pool_sizes(target_log_increment)
            log_priors = [compute_log_mean_partition_prior(pool_sizes, *counts) for counts in count_pairs.tolist()]
            return np.array(log_priors)[pair_indices].reshape(len(chains), -1)

        return compute_log_weights

    log_ratio, error = estimate_stepping_stone(sample_step, MAX_LOG_POOL_SIZE)
    return Evidence(-log_ratio, error)


def estimate_optima_evidence(component: "SharedOptima", sample: Sample, settings: Settings) -> Evidence:
    if component.pool_sizes.size <= 1:
        return _estimate_penalized_evidence(component, sample, settings)
    separate_component = replace(component, has_separate_optima=True)
    bayes_factor = estimate_sharing_bayes_factor(component, sample, settings)
    separate_evidence = _estimate_penalized_evidence(
        separate_component,
        sample_gibbs(separate_component, replace(settings, progress=False, draws=BRIDGE_DRAWS)),
        settings,
    )
    return Evidence(separate_evidence.log + bayes_factor.log, math.hypot(separate_evidence.error, bayes_factor.error))


def _build_reference_penalty(component: "SharedOptima", sample: Sample) -> MismatchPenalty:
    """Return a penalty of strength 0 on mismatches with the draw whose indicators are nearest to the other draws'."""
    chain_draws = component.build_chain_draws(sample.draws)
    node_count = component.likelihood.branches.is_original.size
    scores = 0.0
    for codes in (
        chain_draws.nodes,
        np.where(chain_draws.rates[..., 0] < 0, -1, chain_draws.rates[..., 0] + node_count * chain_draws.rates[..., 1]),
    ):
        frequencies = np.bincount(codes.ravel() + 1, minlength=1) / len(codes)
        scores = scores + np.where(codes < 0, 0, 2 * frequencies[codes + 1] - 1).sum(1)
    best_row, has_shift = int(np.argmax(scores)), np.zeros(node_count, np.int8)
    has_shift[chain_draws.nodes[best_row, chain_draws.nodes[best_row] >= 0]] = 1
    return MismatchPenalty(
        0.0, has_shift, np.resize(expand_rate_classes(chain_draws.rates[best_row], node_count), node_count)
    )


def _estimate_penalized_evidence(component: "SharedOptima", sample: Sample, settings: Settings) -> Evidence:
    from ou_pymc.samplers.bridge import estimate_stepping_stone, estimate_student_t_bridge

    chains = _resume_chains(component, sample, settings)
    penalty = _build_reference_penalty(component, sample)
    prior = component.parameters.build_kernel_prior()

    def sample_step(strength: float) -> Callable[[float], np.ndarray]:
        step_runs = _run_chains(
            chains, sample, _count_step_draws(component), penalty=penalty._replace(strength=strength)
        )
        mismatch_counts = np.array([run.log_ratios for run in step_runs])
        return lambda target_strength: -target_strength * mismatch_counts

    reference_probability = estimate_stepping_stone(sample_step, MAX_PENALTY)
    for chain in chains:
        chain.config = chain.config._replace(penalty=penalty._replace(strength=MAX_PENALTY))
    runs = _run_chains(map_in_threads(OptimaChain.prepare_resume, chains), sample, BRIDGE_DRAWS)
    combined_run, state = ChainRun.concatenate(runs), chains[0].state
    if combined_run.log_ratios.any():
        return Evidence(math.nan, math.inf)
    draws, points, coordinate_count = component.name_draws(combined_run), combined_run.u, combined_run.u.shape[1]
    optimum_scale = component.compute_optimum_scale(draws)  # Scaled optima have the same prior at every draw.
    if component.pool_sizes.size:
        centred_optima = draws["optimum"] - component.likelihood.compute_matrices(draws).theta
        points = np.hstack([points, (centred_optima / optimum_scale[:, None, None]).reshape(len(points), -1)])
    shift_data = ShiftData(component.likelihood.likelihood_data, *state[1:])

    def compute_log_posterior(rows: np.ndarray) -> np.ndarray:
        p, log_prior = apply_prior_to_draws(prior, rows[:, :coordinate_count].copy())
        optimum_scale = component.compute_optimum_scale(component.parameters.layout.to_draws(p))
        deviations = (rows[:, coordinate_count:] * optimum_scale[:, None]).reshape(len(rows), *state.deviations.shape)
        return (
            log_prior
            + state.deviations.size * np.log(optimum_scale)
            + compute_shift_log_likelihoods(shift_data, p, deviations)
        )

    conditional_evidence = estimate_student_t_bridge(
        points.reshape(len(runs), -1, points.shape[1]), compute_log_posterior, settings.rng(Stream.EVIDENCE, len(runs))
    )
    log_evidence = (
        conditional_evidence.log
        + compute_log_rate_class_prior(component.rate_prior, penalty.classes)
        - reference_probability.log
    )
    return Evidence(log_evidence, math.hypot(conditional_evidence.error, reference_probability.error))
