"""The likelihood of one trait with a scalar state."""

import math
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws, count_draws
from ou_pymc.core.types import DrawThinner, StandardizedResiduals
from ou_pymc.kernels.binary_tree import Forest
from ou_pymc.kernels.methods import COUNT, ERROR, PREDICTORS, VALUE, compute_leave_one_out
from ou_pymc.kernels.scalar.likelihood import LikelihoodData
from ou_pymc.kernels.scalar.simulate import ProcessDraws
from ou_pymc.likelihoods import ancestors, residuals
from ou_pymc.likelihoods.base import Likelihood, get_members
from ou_pymc.parameters.tips import TIP_ROLES, compute_tip_loadings
from ou_pymc.parameters.univariate import UnivariateParameters

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

HELD_OUT_VARIANCE_RATIO = 1e20  # to the trait's variance; the species' influence is then below rounding error


class UnivariateLikelihood(Likelihood):
    def select_leaves(self, includes_unobserved: bool) -> np.ndarray:
        return self.spec.data.observed

    def build_likelihood_data(self, forest: Forest, tips: np.ndarray, leaves: np.ndarray) -> Any:
        return LikelihoodData(self.parameters.kernel_process, forest, tips)

    @property
    def held_out_variance(self) -> float:
        return HELD_OUT_VARIANCE_RATIO * float(self.parameters.tips[VALUE].var())

    def mask_held_out(self, tips: np.ndarray) -> np.ndarray:
        tips = tips.copy()
        tips[ERROR, list(self.spec.held_out)] = self.held_out_variance
        return tips

    @property
    def log_constant(self) -> float:
        """The term that cancels the density of the held-out species."""
        held_out_count = len(self.spec.held_out)
        return 0.5 * held_out_count * math.log(2 * math.pi * self.held_out_variance) if held_out_count else 0.0

    def build_chain_draws(self, draws: Draws) -> ProcessDraws:
        return ProcessDraws.from_parameters(self.parameters.to_vectors(draws), get_members(draws))

    def compile_posterior(self) -> Any:
        from ou_pymc.kernels.posterior import compile_scalar_posterior

        return compile_scalar_posterior()

    def fill_pointwise(
        self, draws: Draws, log_densities: np.ndarray, replicas: np.ndarray, rng: np.random.Generator
    ) -> None:
        compute_leave_one_out(self.likelihood_data, self.parameters.to_vectors(draws), log_densities, replicas, rng)

    def compute_tip_loadings(self, tips: np.ndarray) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each slot of a declared slope or tip variance, its coefficients in the tips' means and variances."""
        layout = cast(UnivariateParameters, self.parameters).layout
        slots = (slot for entry in layout.values() if entry.spec.role in TIP_ROLES for slot in entry.first_indices)
        return compute_tip_loadings(self.likelihood_data._replace(tips=tips), layout.size, slots)

    def compute_tip_effects(self, draws: Draws, tips: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if stored_effects := self.parameters.get_tip_effects(draws, tips):
            return stored_effects
        table = np.zeros((len(self.parameters.tips), tips.size))
        table[COUNT], table[PREDICTORS:] = np.inf, cast(UnivariateParameters, self.parameters).predictor_table[:, tips]
        p, effects = self.parameters.to_vectors(draws), np.zeros((2, count_draws(draws), tips.size))
        for slot, coefficients in self.compute_tip_loadings(table).items():
            effects += p[:, slot, None] * np.array(coefficients)[:, None]
        return effects[0], effects[1]

    def compute_statistics(
        self, model: "Model", draws: Draws, traits: np.ndarray | None
    ) -> tuple[pd.DataFrame, np.ndarray]:
        chains = model.build_chains(draws)
        return residuals.compute_statistics(chains.likelihood_data, chains.draws, traits)

    def compute_residuals(self, model: "Model", draws: Draws) -> StandardizedResiduals:
        return residuals.compute_residuals(*model.build_chains(draws))

    def reconstruct_ancestors(self, model: "Model", thin_draws: DrawThinner, prob: float) -> pd.DataFrame:
        return ancestors.reconstruct_ancestors(model, thin_draws, prob)

    def predict_missing(self, model: "Model", thin_draws: DrawThinner, prob: float) -> pd.DataFrame:
        return ancestors.predict_missing(model, thin_draws, prob)
