"""The Gibbs driver of every latent component: a chain, its tuning, and sampling until convergence."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ou_pymc.core.convergence import RESTART_R_HAT
from ou_pymc.core.draws import Sample, count_draws, select_draws
from ou_pymc.core.settings import Settings, Stream
from ou_pymc.errors import InputError
from ou_pymc.progress import create_progress_bar
from ou_pymc.threads import map_in_threads, raise_if_cancelled

if TYPE_CHECKING:
    from ou_pymc.latent.base import GibbsComponent

CHUNK_WORK = 3_000_000  # Nodes times sweeps between progress updates and checks for cancellation.
# The target ESS exceeds the convergence threshold, and applies only while the sweep count is low.
INITIAL_STEP_SIZE, INITIAL_SWEEPS, TARGET_ESS = 0.3, 4, 700
# The budget of nodes times sweeps per draw, and bounds on the resulting sweep limit: a few minutes per fit.
MAX_WORK_PER_DRAW, MAX_SWEEPS_BOUNDS = 1_000_000, (16, 1024)
WARMUP_WINDOWS = (0.02, 0.02, 0.03, 0.03, 0.05, 0.1, 0.15, 0.2, 0.2, 0.2)  # fractions of the warm-up
MIN_COVARIANCE_WINDOW = 0.1  # the minimum window fraction for estimating the proposal covariance
TARGET_ACCEPTANCE = 0.31  # near the optimum for a low-dimensional random walk
ACCEPTANCE_OFFSET = 0.02  # added to the acceptance rate, to bound the shrinkage after a window with no accepted move
DAMPING = 0.7  # exponent on each change of the step size, since a window's acceptance rate is noisy
STEP_FACTOR_BOUNDS = 0.25, 2.5  # bounds on the step size factor per window
MIN_ACCEPTANCE = 0.05  # for estimating a covariance from a window's draws
PREVIOUS_COVARIANCE_WEIGHT = 0.2  # the weight of the previous proposal covariance, which keeps the new one of full rank


class ChainRun(NamedTuple):
    u: np.ndarray
    acceptance_rate: float
    log_ratios: np.ndarray  # of posterior over reference
    draw: np.ndarray  # the draw index of each row of `events`, ascending
    events: np.ndarray  # the latent variables, as rows
    accumulators: Any  # the statistics accumulated over the sweeps

    @classmethod
    def concatenate(cls, runs: Sequence[ChainRun]) -> ChainRun:
        u, acceptance_rate, log_ratios, draw, events, accumulators = zip(*runs, strict=True)
        draw_counts = list(map(len, u))
        draw = tuple(indices + offset for indices, offset in zip(draw, np.cumsum([0, *draw_counts[:-1]]), strict=True))
        u, log_ratios, draw, events = map(np.concatenate, (u, log_ratios, draw, events))
        return cls(
            u, float(np.average(acceptance_rate, weights=draw_counts)), log_ratios, draw, events, sum(accumulators)
        )

    def thin_by_two(self) -> ChainRun:
        """Return the run with every second draw."""
        is_retained = self.draw % 2 == 1
        draws = self.u[1::2], self.acceptance_rate, self.log_ratios[1::2]
        return ChainRun(*draws, self.draw[is_retained] // 2, self.events[is_retained], self.accumulators)


@dataclass
class Chain(ABC):
    """One chain's state. `steps` times a standard normal is the proposal of its random walk on the coordinates."""

    component: "GibbsComponent"
    u: np.ndarray
    steps: np.ndarray
    rng: np.random.Generator

    @abstractmethod
    def run_chunk(self, draws: int, sweeps: int) -> ChainRun: ...

    @property
    def leapfrog_steps(self) -> int | None:
        """The leapfrog step count of a Hamiltonian update, or None if the chain uses a random walk."""
        return None

    def prepare_resume(self) -> Self:
        """Prepare the chain to continue from a posterior draw."""
        return self

    def run(self, draws: int, sweeps: int, bar: Any = None) -> ChainRun:
        chunk_size, runs = (
            max(CHUNK_WORK // (self.component.spec.data.tree.num_nodes * sweeps * self.component.likelihood.cost), 4),
            [],
        )
        for start in range(0, draws, chunk_size):
            raise_if_cancelled()
            runs.append(self.run_chunk(min(chunk_size, draws - start), sweeps))
            if bar is not None:
                bar.update(len(runs[-1].u))
        return runs[0] if len(runs) == 1 else ChainRun.concatenate(runs)

    def tune(self, draws: int, bar: Any) -> None:
        """Adapt the proposal covariance to the draws, and its scale to the acceptance rate."""
        for fraction in WARMUP_WINDOWS:
            u, acceptance_rate = self.run(max(round(fraction * draws), 4), 1, bar)[:2]
            if not self.steps.size:
                continue
            step_scale = np.sqrt(np.sum(self.steps**2))
            if fraction >= MIN_COVARIANCE_WINDOW and acceptance_rate > MIN_ACCEPTANCE and np.ptp(u, axis=0).any():
                covariance = np.atleast_2d(np.cov(u.T))
                shape = (1 - PREVIOUS_COVARIANCE_WEIGHT) * covariance / np.trace(
                    covariance
                ) + PREVIOUS_COVARIANCE_WEIGHT * self.steps @ self.steps.T / step_scale**2
                self.steps = step_scale * np.linalg.cholesky(shape)
            self.steps = (
                self.steps
                * np.clip(
                    (acceptance_rate + ACCEPTANCE_OFFSET) / (TARGET_ACCEPTANCE + ACCEPTANCE_OFFSET), *STEP_FACTOR_BOUNDS
                )
                ** DAMPING
            )


def _start_chains(component: "GibbsComponent", settings: Settings, near: Sample | None) -> Iterator[Chain]:
    for rng in (settings.rng(Stream.SAMPLER, index) for index in range(settings.chains)):
        if near:
            yield component.resume_chain(select_draws(near.draws, rng.integers(count_draws(near.draws), size=1)), rng)
        else:
            yield component.start_chain(rng, settings.prior_only)


def sample_gibbs(component: "GibbsComponent", settings: Settings, near: Sample | None = None) -> Sample:
    """Sample until convergence, starting from random draws of `near` if it is given.

    Each round doubles the chains' length and keeps every second draw. If R-hat exceeds `RESTART_R_HAT`, the
    draws are discarded and the chains are tuned again.
    """
    chains, spec = list(_start_chains(component, settings, near)), component.spec
    draws, tune, sweeps, previous_convergence = settings.draws or 1000, settings.tune or 1000, INITIAL_SWEEPS, None
    max_sweeps = max(
        min(MAX_WORK_PER_DRAW // spec.data.tree.num_nodes, MAX_SWEEPS_BOUNDS[1]) // component.likelihood.cost,
        MAX_SWEEPS_BOUNDS[0],
    )
    retained_runs: list[ChainRun] = []

    def advance_chain(index: int) -> ChainRun:
        if retained_runs:
            return ChainRun.concatenate([retained_runs[index], chains[index].run(draws // 2, sweeps, bar)])
        chains[index].tune(tune, bar)
        return chains[index].run(draws, sweeps, bar)

    while True:
        with create_progress_bar(
            settings.name or spec.hypothesis.label,
            len(chains) * (draws // 2 if retained_runs else draws + tune),
            settings.progress,
        ) as bar:
            runs = map_in_threads(advance_chain, range(len(chains)))
        if not all(np.isfinite(run.log_ratios).all() for run in runs):
            raise InputError("The priors allow no parameters under which these data are possible. Widen them.")
        sample = component.collect_sample(runs, {"sweeps": np.full((len(runs), len(runs[0].u)), sweeps)}, settings)
        convergence = sample.convergence
        is_converged = not convergence.faults and (convergence.ess >= TARGET_ESS or sweeps > 2 * INITIAL_SWEEPS)
        if is_converged or settings.draws or sweeps >= max_sweeps or convergence.has_stalled(previous_convergence):
            return sample
        if convergence.r_hat > RESTART_R_HAT:
            sweeps, retained_runs, previous_convergence = min(8 * sweeps, max_sweeps), [], convergence
        else:
            sweeps, retained_runs, previous_convergence = 2 * sweeps, [run.thin_by_two() for run in runs], None
