"""The regime history as a PyMC variable, and the step method that `pm.sample` assigns to it.

Its value is the kernels' history array, padded to a fixed row count. The Markov rates are integrated out.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous
from pytensor.tensor.random.op import RandomVariable

from ou_pymc.errors import InputError
from ou_pymc.kernels.binary_tree import Forest
from ou_pymc.kernels.markov.history import (
    MarkovPrior,
    compute_history_log_prior,
    draw_history,
    draw_rates,
    uniformize_at_rates,
)
from ou_pymc.kernels.markov.run import expand_history, run_history_chain
from ou_pymc.kernels.prior import Prior
from ou_pymc.kernels.scalar.events import NODE
from ou_pymc.kernels.walk import Tempering
from ou_pymc.pymc_ops.ops import FOREST_SIGNATURE, KernelOp
from ou_pymc.pymc_ops.steps import LOG_DENSITY_STAT, TraitStep

MARKOV_SIGNATURE = "(l,k),(k,z),(k),(z,z),(),(z),(u)"  # the binary tree's links, and the fields of a `MarkovPrior`
SPARE_ROWS, ROW_CAPACITY_FACTOR = 60, 4  # Row capacity: a constant, plus a multiple of the initial history's row count.
BURN_IN_SWEEPS = 50  # sweeps, after which a history is independent of the initial one


def _unpack_markov_prior(
    links: Any, allowed: Any, times: Any, kinds: Any, mean: Any, *others: Any
) -> tuple[Any, MarkovPrior]:
    return links, MarkovPrior(allowed, times, kinds, float(mean), *others)


def _pad_history(history: np.ndarray, row_count: int) -> np.ndarray:
    if len(history) > row_count:
        raise InputError(f"The history exceeds this PyMC model's limit of {row_count - 1} changes. Use ou.fit.")
    return np.pad(history, ((0, row_count - len(history)), (0, 0)), constant_values=-1)


class LogHistoryPrior(KernelOp):
    gufunc_signature = f"(r,c),{MARKOV_SIGNATURE}->()"

    def get_output_types(self, *inputs: Any) -> list[Any]:
        return [pt.dscalar()]

    def build_function(self) -> Callable:
        def compute_log_density(
            history: Any, links: Any, allowed: Any, times: Any, kinds: Any, mean: Any, codes: Any, tour: Any
        ) -> Any:
            markov = MarkovPrior(allowed.copy(), times.copy(), kinds.copy(), mean.item(), codes.copy(), tour.copy())
            return np.array(compute_history_log_prior(links.copy(), markov, history.copy()))

        return compute_log_density


class ExpandHistory(KernelOp):
    """Build the forest in which each change of a history is a node. The only setting is the species count."""

    gufunc_signature = f"(r,c),{FOREST_SIGNATURE}->(m,l,w),(m,s,w),(m)"

    def get_output_types(self, history: Any, *forest: Any) -> list[Any]:
        return [pt.tensor(dtype=part.dtype, shape=(*part.type.shape[:2], None)[: part.ndim]) for part in forest]

    def build_function(self) -> Callable:
        (species_count,) = self.settings

        def expand(history: Any, links: Any, spans: Any, sizes: Any) -> tuple:
            forest = expand_history(
                Forest(links.copy(), spans.copy(), sizes.copy()), species_count, history.copy(), True
            )[0]
            return forest.links, forest.spans, forest.sizes

        return expand


class HistoryRV(RandomVariable):
    """A history conditional on the tip states. The last parameter is the initial history."""

    name = "history"
    signature = f"{MARKOV_SIGNATURE},(r,c)->(r,c)"
    dtype = "float64"
    _print_name = ("History", "\\operatorname{History}")

    @classmethod
    def rng_fn(cls, rng: np.random.Generator, *arguments: Any) -> np.ndarray:  # type: ignore[override]
        *params, size = arguments
        *params, initial_history = (value[(0,) * len(size or ())].copy() for value in params)
        (links, markov), out = _unpack_markov_prior(*params), np.empty((*(size or ()), *initial_history.shape))
        for index in np.ndindex(out.shape[:-2]):
            history = initial_history
            for _ in range(BURN_IN_SWEEPS):
                chain = uniformize_at_rates(markov, draw_rates(links, markov, history, rng))
                history = draw_history(links, markov, chain, np.zeros(0, np.uint32), 0.0, rng)
            out[index] = _pad_history(history, len(initial_history))
        return out


class History(Continuous):
    rv_op = HistoryRV()

    @classmethod
    def dist(cls, links: np.ndarray, markov: MarkovPrior, initial_history: np.ndarray, **keywords: Any) -> Any:
        initial_history = _pad_history(initial_history, SPARE_ROWS + ROW_CAPACITY_FACTOR * len(initial_history))
        return super().dist([links, *map(np.asarray, markov), initial_history], **keywords)

    def support_point(rv: Any, size: Any, *params: Any) -> Any:
        return params[-1]

    def logp(value: Any, *params: Any) -> Any:
        return LogHistoryPrior()(value, *params[:-1])


def add_history_variable(forest: Forest, markov: MarkovPrior, initial_history: np.ndarray, species_count: int) -> Any:
    """Add a `History` variable to the current PyMC model, and return the forest expanded by its changes."""
    history = History("history", forest.links[0], markov, initial_history)
    pm.Deterministic("n_changes", (history[:, NODE] > 0).sum())
    return ExpandHistory(species_count)(history, *forest)


class HistoryStep(TraitStep):
    """Resamples the whole history, in linear time per sweep."""

    name = "history_sweep"
    variable_types = (HistoryRV,)
    stats_dtypes_shapes: ClassVar[dict] = {LOG_DENSITY_STAT: (np.float64, [])}  # type: ignore[misc]
    SWEEPS = 8

    def get_extra_inputs(self, trait: Any, *variables: Any) -> list[Any]:
        self.markov = _unpack_markov_prior(*(value.data.copy() for value in variables[0].owner.inputs[2:-1]))[1]
        return []

    def step(self, point: Any) -> tuple[Any, list]:
        (likelihood_data, p), rows = self.evaluate_inputs(point), point[self.names[0]]
        history = run_history_chain(
            likelihood_data, Prior.from_constants(p), self.markov, np.empty((0, 0)), Tempering.for_posterior(0),
            np.empty(0), rows[rows[:, NODE] >= 0], np.empty((0, 0)), self.SWEEPS, self.rng, np.empty((1, 0)),
            np.empty(1), None, None,
        )[1]  # fmt: skip
        return self.build_step_result(point, _pad_history(history, len(rows)))


pm.step_methods.STEP_METHODS.insert(0, HistoryStep)
