"""The likelihood of multiple traits, whose parameters are matrices."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy

from ou_pymc.core.draws import Draws, count_draws
from ou_pymc.core.types import DrawThinner, StandardizedResiduals
from ou_pymc.kernels.binary_tree import Forest
from ou_pymc.kernels.traits.matrix_algebra import apply_matrix_tape_to_draws
from ou_pymc.kernels.traits.multivariate_data import (
    ALPHA_DIMENSION,
    SIGMA2_COUNT,
    TIP_TERMS,
    TRAIT_COUNT,
    MultivariateData,
    ParameterMatrices,
    view_matrices,
)
from ou_pymc.kernels.traits.multivariate_draws import (
    MultivariateDraws,
    compute_multivariate_leave_one_out,
    compute_regime_means,
)
from ou_pymc.kernels.vector.blocks import make_dynamic_state
from ou_pymc.likelihoods import ancestors, directions
from ou_pymc.likelihoods.base import Likelihood, get_members
from ou_pymc.parameters.base import EMPTY_MATRIX_TAPE

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

MAX_OPERATION_COUNT = 3e8  # approximately, over all draws for ancestral states


def is_separable(offsets: np.ndarray, tips: np.ndarray) -> bool:
    """Whether one change of basis makes the traits independent."""
    trait_count = offsets[TRAIT_COUNT]
    is_missing = np.isnan(tips[:trait_count])
    is_uniform = (is_missing == is_missing[0]).all() and not np.ptp(tips[trait_count : 2 * trait_count], axis=1).any()
    return bool(is_uniform and offsets[ALPHA_DIMENSION] == offsets[SIGMA2_COUNT] == 1 and not offsets[TIP_TERMS])


def build_multivariate_data(
    process: Any, forest: Forest, tips: np.ndarray, offsets: np.ndarray, matrix_tape: np.ndarray = EMPTY_MATRIX_TAPE
) -> MultivariateData:
    state = None if is_separable(offsets, tips) else make_dynamic_state(offsets[TRAIT_COUNT])
    return MultivariateData(process, forest, tips, offsets, matrix_tape, state)


def use_vector_state(likelihood_data: MultivariateData) -> MultivariateData:
    """`likelihood_data` on a vector state, even if it is separable."""
    return likelihood_data._replace(state=make_dynamic_state(likelihood_data.offsets[TRAIT_COUNT]))


class MultivariateLikelihood(Likelihood):
    """Arrays of values have a last axis of traits, unless the data have one trait."""

    @property
    def trait_count(self) -> int:
        return len(self.spec.data.each)

    @property
    def is_present(self) -> np.ndarray:
        """Whether each cell has a value, (species, traits)."""
        return ~np.isnan(self.parameters.tips[: self.trait_count].T)

    # Kernel inputs

    def select_leaves(self, includes_unobserved: bool) -> np.ndarray:
        observed = self.spec.data.observed
        return np.argsort(~observed, kind="stable") if includes_unobserved else observed

    def build_likelihood_data(self, forest: Forest, tips: np.ndarray, leaves: np.ndarray) -> MultivariateData:
        parameters = self.parameters
        process, layout = parameters.kernel_process, (parameters.offsets, parameters.matrix_tape)
        if leaves.dtype == bool:
            return build_multivariate_data(process, forest, tips, *layout)
        tips = np.ascontiguousarray(np.hstack([tips, parameters.table[:, ~self.spec.data.observed]]))
        return use_vector_state(MultivariateData(process, forest, tips, *layout, None))

    @property
    def held_out_variance(self) -> float:
        return np.inf

    def mask_held_out(self, tips: np.ndarray) -> np.ndarray:
        tips = tips.copy()
        tips[: self.trait_count, list(self.spec.held_out)] = np.nan
        return tips

    def build_chain_draws(self, draws: Draws) -> MultivariateDraws:
        return MultivariateDraws.from_parameters(self.parameters.to_vectors(draws), get_members(draws))

    @property
    def cost(self) -> int:
        return self.trait_count * (2 if self.likelihood_data.state is None else 4 * self.trait_count)

    def compile_posterior(self) -> Any:
        from ou_pymc.kernels.traits.multivariate_posterior import compile_multivariate_posterior

        return compile_multivariate_posterior(self.likelihood_data.state is not None)

    def compute_matrices(self, draws: Draws) -> ParameterMatrices:
        """Return the parameter matrices, each with a leading axis of draws."""
        parameters = self.parameters

        def compute_block(block: Draws, rows: slice) -> list[np.ndarray]:
            p = apply_matrix_tape_to_draws(parameters.matrix_tape, self.trait_count, parameters.to_vectors(block))
            indices = np.arange(p.shape[1], dtype=float)
            slots = view_matrices(parameters.offsets, parameters.kernel_process.regimes, parameters.tips, indices)
            return [p[:, matrix_slots.astype(int)] for matrix_slots in slots]

        return ParameterMatrices(*map(np.concatenate, zip(*self.map_blocks(compute_block, draws), strict=True)))

    # Densities

    def fill_pointwise(
        self, draws: Draws, log_densities: np.ndarray, replicas: np.ndarray, rng: np.random.Generator
    ) -> None:
        compute_multivariate_leave_one_out(
            self.likelihood_data, self.build_chain_draws(draws), log_densities, np.empty((0, 0)), replicas, rng
        )

    def compute_distances(self, chain_draws: MultivariateDraws) -> tuple[np.ndarray, np.ndarray]:
        """Each species' log-density given the others, and the tail probability of its Mahalanobis distance."""
        draw_count = len(chain_draws.p)
        log_densities, squares = np.empty((2, draw_count, self.spec.data.n))
        no_replicas = np.empty((draw_count, 0, self.trait_count), np.float32)
        compute_multivariate_leave_one_out(
            self.likelihood_data, chain_draws, log_densities, squares, no_replicas, np.random.default_rng(0)
        )
        return log_densities, scipy.special.chdtrc(self.is_present.sum(1), squares)

    # Predictions

    @property
    def cell_shape(self) -> tuple[int, ...]:
        return (self.trait_count,)

    def squeeze_traits(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(values.shape[:-1] + self.spec.data.values.shape[1:])

    def match_data_layout(self, values: np.ndarray) -> np.ndarray:
        values[:, ~self.is_present] = np.nan
        return self.squeeze_traits(values)

    def compute_regime_means(self, model: "Model", draws: Draws) -> np.ndarray:
        """The expected values of each regime's species, without predictors, (draws, regimes, traits)."""

        def compute_block(block: Draws, rows: slice) -> np.ndarray:
            return compute_regime_means(self.likelihood_data, model.build_chains(block).draws, np.random.default_rng(0))

        return np.concatenate(self.map_blocks(compute_block, draws))

    def compute_tip_effects(self, draws: Draws, tips: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The noise is not included, since it is part of the terminal branches."""
        if stored_effects := self.parameters.get_tip_effects(draws, tips):
            return stored_effects
        d, table = self.trait_count, self.parameters.table[:, tips]
        offsets = np.einsum("spt,pi->sit", self.compute_matrices(draws).beta, table[2 * d :])
        return offsets, np.broadcast_to(table[d : 2 * d].T, offsets.shape)

    def compute_statistics(
        self, model: "Model", draws: Draws, traits: np.ndarray | None
    ) -> tuple[pd.DataFrame, np.ndarray]:
        return directions.compute_statistics(model, draws, traits)

    def compute_residuals(self, model: "Model", draws: Draws) -> StandardizedResiduals:
        return directions.compute_residuals(model, draws)

    def reconstruct_ancestors(self, model: "Model", thin_draws: DrawThinner, prob: float) -> pd.DataFrame:
        nodes = ancestors.describe_internal_nodes(self.spec.data.tree)
        moments = ancestors.compute_moments(model, self._thin_draws(thin_draws), nodes.index.to_numpy())
        table = nodes.loc[nodes.index.repeat(self.trait_count)].assign(**ancestors.summarize_mixture(*moments, prob))
        return table.set_axis(self._build_index(nodes.index, "node"))

    def predict_missing(self, model: "Model", thin_draws: DrawThinner, prob: float) -> pd.DataFrame:
        """Return a row for each missing (species, trait) value."""
        tree, draws = self.spec.data.tree, self._thin_draws(thin_draws)
        is_missing = np.isnan(self.parameters.table[: self.trait_count].T)
        tips = np.flatnonzero(is_missing.any(1))
        mean, sd = ancestors.compute_moments(model, draws, tree.tip_nodes[tips])
        offset, error = (effects.reshape(count_draws(draws), -1).T for effects in self.compute_tip_effects(draws, tips))
        table = pd.DataFrame(ancestors.summarize_mixture(mean + offset, np.sqrt(sd**2 + error), prob))
        return table.set_axis(self._build_index([tree.tips[tip] for tip in tips], "species"))[is_missing[tips].ravel()]

    def _thin_draws(self, thin_draws: DrawThinner) -> Draws:
        cost = self.spec.data.tree.num_nodes * (30 + self.trait_count**3)
        return thin_draws(int(np.clip(MAX_OPERATION_COUNT // cost, 100, 1000)))

    def _build_index(self, labels: Sequence[Any], name: str) -> pd.Index:
        index = pd.MultiIndex.from_product([labels, self.spec.data.traits], names=[name, "trait"])
        return index if self.trait_count > 1 else index.droplevel("trait")
