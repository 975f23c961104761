"""Shifts in the rate of evolution on any branch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ou_pymc.core.draws import Draws, Quantity, Sample, Scale, count_draws, pad_by_draw
from ou_pymc.core.spec import LikelihoodKind
from ou_pymc.kernels.relaxed.branches import RatePrior, draw_classes
from ou_pymc.kernels.scalar.events import CLASS_COUNT, CLASS_SD, CLASS_WEIGHTS, RATE_FACTORS
from ou_pymc.latent.base import LatentComponent
from ou_pymc.latent.shift_map import ShiftMap

MAX_PROBABILITY = 0.25  # of a rate shift on one branch, which binds only on a tiny tree


def count_events(name: str, nodes: np.ndarray) -> dict[str, Quantity]:
    """The number of events in each draw, from `nodes` (draws, events) padded with -1."""
    return {name: Quantity(name, (nodes >= 0).sum(1), scale=Scale.COUNT, minor=name != "n_shifts")}


class RateShifts(LatentComponent):
    """Its draws are `rate_node`, the tree's node below each shift, padded with -1, and `rate_factor`, which multiplies
    sigma2 from there on. The average `rate_shift` is each branch's probability.

    It is updated in one block with the shifts or jumps of an `EventComponent`.
    """

    @property
    def branch_count(self) -> int:
        return self.spec.data.tree.num_nodes - 1

    @property
    def probability(self) -> float:
        """The prior probability of a shift on one branch."""
        assert self.spec.events
        return min(self.spec.events.expected_rate_shifts / self.branch_count, MAX_PROBABILITY)

    @property
    def dispersion(self) -> float:
        assert self.spec.events
        return float(self.spec.events.rate_dispersion)

    @property
    def beta_shapes(self) -> np.ndarray:
        """Of the prior on `probability`, if `dispersion` is positive."""
        return np.array([1, 1 / self.probability - 1]) / self.dispersion

    def build_prior(self, class_step: np.ndarray) -> RatePrior:
        """`class_step` is the change in each coordinate that raises every rate by one class."""
        return RatePrior(self.probability, self.dispersion, self.branch_count, class_step)

    def add_to_chain(self, chain_draws: Any, draws: Draws) -> Any:
        if "rate_node" not in draws:
            return chain_draws._replace(rates=np.empty((count_draws(draws), 0, 2), int))
        classes = np.searchsorted(RATE_FACTORS, 0.99 * draws["rate_factor"])
        return chain_draws._replace(
            rates=np.stack([self.likelihood.map_to_binary_tree(draws["rate_node"]), classes], -1)
        )

    def name_draws(
        self, draw_count: int, draw_indices: np.ndarray, nodes: np.ndarray, classes: np.ndarray
    ) -> dict[str, np.ndarray]:
        """From entries sorted by draw. Class 0 is no shift."""
        if not self.probability:
            return {}
        has_shift = classes > 0
        columns = {"rate_node": nodes[has_shift], "rate_factor": RATE_FACTORS[classes[has_shift]]}
        return {name: pad_by_draw(draw_indices[has_shift], values, draw_count) for name, values in columns.items()}

    def draw_prior_classes(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return draw_classes(self.probability, self.dispersion, shape, rng)

    def redraw_classes(self, draws: Draws, rng: np.random.Generator) -> np.ndarray:
        """New classes (draws, branches). The marginalized probability is drawn given each draw's number of shifts."""
        classes = np.zeros((count_draws(draws), self.branch_count), np.int64)
        if not self.probability:
            return classes
        probabilities = np.full(len(classes), self.probability)
        if self.dispersion:
            (a, b), shift_counts = self.beta_shapes, (draws["rate_node"] >= 0).sum(1)
            probabilities = rng.beta(a + shift_counts, b + self.branch_count - shift_counts)
        has_shift = rng.random(classes.shape) < probabilities[:, None]
        classes[has_shift] = rng.choice(CLASS_WEIGHTS.size, has_shift.sum(), p=CLASS_WEIGHTS)
        return classes

    def extend_quantities(self, quantities: dict[str, Quantity], draws: Draws) -> dict[str, Quantity]:
        return quantities | (count_events("n_rate_shifts", draws["rate_node"]) if "rate_node" in draws else {})

    def extend_priors(self, table: pd.DataFrame) -> pd.DataFrame:
        table.loc["rate shifts"] = (
            f"{self.probability * self.branch_count:g} expected with dispersion {self.dispersion:g}, each to one of "
            f"{CLASS_COUNT} multiples of sigma2 from 1/{RATE_FACTORS[-1]:.0f} to {RATE_FACTORS[-1]:.0f}, "
            f"weighted as a log-normal with sd {CLASS_SD:g}"
        )
        return table

    def define_variables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        import pymc as pm

        distribution: Any
        if self.spec.likelihood_kind is LikelihoodKind.MULTIVARIATE:
            from ou_pymc.pymc_ops.optima import SharedRateClasses as distribution
        else:
            from ou_pymc.pymc_ops.relaxed import RateClasses as distribution

        classes = distribution("rate_class", self.branch_count, self.probability, self.dispersion, dims="branch")
        pm.Deterministic("n_rate_shifts", pm.math.gt(classes, 0).sum())
        return {"rate_classes": classes}

    def build_map(self, sample: Sample) -> ShiftMap:
        """With multiple traits the rate is relative to the root's."""
        weights = np.ones(1)  # each quantile's fraction of the mean probability
        if self.dispersion:
            a, b = self.beta_shapes
            weights = np.diff(scipy.special.betainc(a + 1, b, scipy.special.betaincinv(a, b, np.linspace(0, 1, 1001))))
        sample = replace(sample, draws={"sigma2": np.ones(count_draws(sample.draws)), **sample.draws})
        return ShiftMap.from_rate_shifts(
            self.spec.data, sample, weights * weights.size * (self.probability * self.branch_count)
        )
