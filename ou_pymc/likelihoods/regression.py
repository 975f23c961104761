"""The joint likelihood of one trait and its latent predictors, on a vector state. It also serves slopes that vary."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import ou_pymc.kernels.regression.regression_draws  # noqa: F401  It registers the kernels of `RegressionData`.
from ou_pymc.core.draws import Draws, count_draws
from ou_pymc.kernels.binary_tree import Forest
from ou_pymc.kernels.methods import PREDICTORS
from ou_pymc.kernels.regression.regression_likelihood import get_work_size
from ou_pymc.kernels.regression.regression_transitions import RegressionData
from ou_pymc.kernels.scalar.likelihood import LikelihoodData
from ou_pymc.kernels.vector.blocks import make_static_state
from ou_pymc.kernels.vector.workspace_pool import allocate_workspace_pool
from ou_pymc.likelihoods.univariate import UnivariateLikelihood


@dataclass(frozen=True, eq=False)
class RegressionLikelihood(UnivariateLikelihood):
    """`expected_factors` (factors, tips) are the values on which a shift in slope acts."""

    expected_factors: np.ndarray

    @property
    def cost(self) -> int:
        return 8

    def select_leaves(self, includes_unobserved: bool) -> np.ndarray:
        """A species without the trait is still informative about its predictors."""
        observed, latent_values = self.spec.data.observed, self.spec.terms.values[: self.spec.terms.latent]
        is_included = ~observed & (includes_unobserved | ~np.isnan(latent_values).all(0))
        return np.r_[np.flatnonzero(observed), np.flatnonzero(is_included)]

    def build_likelihood_data(self, forest: Forest, tips: np.ndarray, leaves: np.ndarray) -> RegressionData:
        predictors, latent_count = self.spec.terms, self.spec.terms.latent
        is_latent = np.arange(len(predictors.factors))[:, None] < latent_count
        at_zero, at_one = (predictors.table(np.where(is_latent, value, predictors.values)) for value in (0, 1))
        columns = np.array([at_zero, at_one - at_zero, predictors.table(self.expected_factors)])[
            :, : predictors.direct, leaves
        ]
        sources = predictors.uses[: predictors.direct, :latent_count] @ np.arange(1, latent_count + 1)
        measured = np.array([predictors.values, predictors.se**2])[:, :latent_count, leaves]
        covariates = np.reshape(list(predictors.covariates.values()), (-1, self.spec.data.tree.num_tips))[:, leaves]
        arrays: Any = map(np.ascontiguousarray, (columns, sources, measured, covariates))
        state = make_static_state(1 + latent_count)
        workspace = allocate_workspace_pool(get_work_size(state, forest.links.shape[2], predictors.direct))
        fields = (
            self.parameters.kernel_process,
            forest,
            tips[:PREDICTORS],
            state,
            *arrays,
            predictors.tracked,
            workspace,
        )
        return RegressionData._make(fields)

    @property
    def scalar_likelihood_data(self) -> LikelihoodData:
        return LikelihoodData(self.likelihood_data.process, self.likelihood_data.forest, self.likelihood_data.tips)

    def compile_posterior(self) -> Any:
        from ou_pymc.kernels.regression.regression_posterior import compile_regression_posterior

        return compile_regression_posterior(self.likelihood_data.state)

    def compute_tip_effects(self, draws: Draws, tips: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The kernels already include the predictors' effects."""
        zeros = np.zeros((count_draws(draws), tips.size))
        return zeros, zeros + draws.get("noise", np.zeros(1))[:, None]
