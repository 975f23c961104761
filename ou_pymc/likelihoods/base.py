"""The base class of likelihoods: the kernels' input arrays, and evaluation over blocks of draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ou_pymc.core.draws import MEMBER, Draws, count_draws, select_draws
from ou_pymc.core.spec import ModelSpec
from ou_pymc.core.types import DrawThinner, StandardizedResiduals
from ou_pymc.kernels.binary_tree import START, Forest
from ou_pymc.kernels.methods import compute_log_likelihoods, compute_member_log_likelihoods, simulate_traits
from ou_pymc.layout import History, build_branches, build_forest
from ou_pymc.parameters.base import ParameterSet
from ou_pymc.threads import map_in_threads

if TYPE_CHECKING:
    from ou_pymc.kernels.relaxed.branches import Branches
    from ou_pymc.model.model import Model

BLOCK_COUNT, MIN_BLOCK_SIZE = 4, 16  # Fixed, so that results do not depend on the number of cores.


class Chains(NamedTuple):
    """Draws in the kernels' format. Each binary tree has a history, and in `sources` each node's original node."""

    likelihood_data: Any
    draws: Any
    histories: Sequence[History]
    sources: Sequence[np.ndarray]


def get_members(draws: Draws) -> np.ndarray:
    """The index of each draw's tree or painting."""
    return draws.get(MEMBER, np.zeros(count_draws(draws), np.int64))


@dataclass(frozen=True, eq=False)
class Likelihood(ABC):
    """Arrays by species follow `data.species`. An operation that depends on latent variables takes the `model`."""

    spec: ModelSpec
    parameters: ParameterSet

    # Kernel inputs

    @property
    def prunes(self) -> bool:
        """Whether clades without a value are removed. Latent variables need every branch."""
        return not self.spec.has_latent_variables

    @abstractmethod
    def select_leaves(self, includes_unobserved: bool) -> np.ndarray:
        """The kernels' leaves, as a mask of the tips or as indices with the observed species first."""

    @abstractmethod
    def build_likelihood_data(self, forest: Forest, tips: np.ndarray, leaves: np.ndarray) -> Any: ...

    @abstractmethod
    def mask_held_out(self, tips: np.ndarray) -> np.ndarray:
        """A copy of `tips` in which the held-out species carry no information."""

    @property
    @abstractmethod
    def held_out_variance(self) -> float:
        """The error variance that is equivalent to holding a species out."""

    def build_history_data(
        self, histories: Sequence[History], includes_unobserved: bool = False
    ) -> tuple[Any, list[np.ndarray]]:
        """Return the kernels' data for `histories`, and the original node of each node of their binary trees."""
        leaves, tips = self.select_leaves(includes_unobserved), self.parameters.tips
        regimes, prune = self.parameters.layout_histories[1], self.prunes and not includes_unobserved
        forest, sources = build_forest(histories, regimes, self.spec.data.tree.tips, leaves, prune=prune)
        return self.build_likelihood_data(
            forest, self.mask_held_out(tips) if self.spec.held_out else tips, leaves
        ), sources

    @cached_property
    def _layout(self) -> tuple[Any, list[np.ndarray]]:
        likelihood_data, sources = self.build_history_data(self.parameters.layout_histories[0])
        if self.spec.histories.log_weights is not None:
            likelihood_data.forest.spans[:, START, 0] = self.spec.histories.log_weights
        return likelihood_data, sources

    @property
    def likelihood_data(self) -> Any:
        return self._layout[0]

    @property
    def scalar_likelihood_data(self) -> Any:
        """For one trait, the input of the scalar kernels, which ignore latent predictors."""
        return self.likelihood_data

    @property
    def sources(self) -> list[np.ndarray]:
        """For each binary tree, the original node of each of its nodes."""
        return self._layout[1]

    @cached_property
    def branches(self) -> "Branches":
        """The tree's branches on the first binary tree, which must be unpruned."""
        return build_branches(self.spec.data.tree, self.likelihood_data.forest, self.sources[0])

    def map_to_binary_tree(self, nodes: np.ndarray) -> np.ndarray:
        """The binary tree's node for each of the tree's `nodes`, with the padding -1 preserved."""
        return np.where(nodes < 0, -1, self.branches.nodes[np.maximum(nodes, 1) - 1])

    @abstractmethod
    def build_chain_draws(self, draws: Draws) -> Any:
        """The parameters and members of `draws` in the kernels' format, without latent variables."""

    @property
    def cost(self) -> int:
        """The cost of one tree traversal, relative to the univariate likelihood."""
        return 1

    @abstractmethod
    def compile_posterior(self) -> Any:
        """The C function that NUTS calls."""

    def map_blocks[T](self, function: Callable[[Draws, slice], T], draws: Draws) -> list[T]:
        """Apply `function` to consecutive blocks of `draws` and their row ranges, in parallel."""
        draw_count = count_draws(draws)
        block_size = max(-(-draw_count // BLOCK_COUNT), MIN_BLOCK_SIZE)
        if draw_count <= block_size:
            return [function(draws, slice(0, draw_count))]
        _ = self._layout  # Computed once, before the threads need it.
        blocks = (slice(start, start + block_size) for start in range(0, draw_count, block_size))
        return map_in_threads(lambda rows: function(select_draws(draws, rows), rows), blocks)

    # Densities

    @property
    def log_constant(self) -> float:
        """The term to add to the kernels' log-likelihood."""
        return 0.0

    def compute_log_likelihoods(self, draws: Draws) -> np.ndarray:
        """For each draw, averaged over the trees or paintings."""
        return compute_log_likelihoods(self.likelihood_data, self.parameters.to_vectors(draws))

    @abstractmethod
    def fill_pointwise(
        self, draws: Draws, log_densities: np.ndarray, replicas: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Write log p(y_i | y_-i) to `log_densities` (draws, species), and draws of y_i to non-empty `replicas`."""

    def compute_member_weights(self, draws: Draws) -> np.ndarray:
        """Each tree's or painting's fraction of the averaged likelihood, (draws, members)."""
        blocks = self.map_blocks(
            lambda block, _: compute_member_log_likelihoods(self.likelihood_data, self.parameters.to_vectors(block)),
            draws,
        )
        densities = np.concatenate(blocks)
        weights = np.exp(densities - densities.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    # Predictions

    @property
    def cell_shape(self) -> tuple[int, ...]:
        """The shape of one species' values in the kernels."""
        return ()

    def squeeze_traits(self, values: np.ndarray) -> np.ndarray:
        """Drop the last axis of `cell_shape` if the data have one trait."""
        return values

    def match_data_layout(self, values: np.ndarray) -> np.ndarray:
        """Convert the kernels' values (draws, species, *cell_shape) to the data's shape and missing values."""
        return values

    def simulate(self, chains: Chains, rng: np.random.Generator) -> np.ndarray:
        return self.match_data_layout(simulate_traits(chains.likelihood_data, chains.draws, rng))

    @abstractmethod
    def compute_tip_effects(self, draws: Draws, tips: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The terms added to the mean and to the variance of a value measured at `tips`, each (draws, tips, ...)."""

    @abstractmethod
    def compute_statistics(
        self, model: "Model", draws: Draws, traits: np.ndarray | None
    ) -> tuple[pd.DataFrame, np.ndarray]: ...

    @abstractmethod
    def compute_residuals(self, model: "Model", draws: Draws) -> StandardizedResiduals: ...

    @abstractmethod
    def reconstruct_ancestors(self, model: "Model", thin_draws: DrawThinner, prob: float) -> pd.DataFrame: ...

    @abstractmethod
    def predict_missing(self, model: "Model", thin_draws: DrawThinner, prob: float) -> pd.DataFrame: ...
