"""The maximum for multiple traits under one scalar alpha, where everything else is generalized least squares."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ou_pymc.core.draws import Draws
from ou_pymc.kernels.binary_tree import Forest
from ou_pymc.kernels.methods import PREDICTORS, VALUE
from ou_pymc.kernels.scalar.least_squares import compute_gram_matrices, maximize_profile
from ou_pymc.kernels.scalar.likelihood import LikelihoodData
from ou_pymc.kernels.scalar.process import ALPHA
from ou_pymc.maximization.optimizer import LOG_ETA_GRID, find_free_mean_indices, whiten_free_slopes
from ou_pymc.parameters.multivariate import MultivariateParameters
from ou_pymc.parameters.slopes import decompose_covariance

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

START_ETA_RANGE = (0.3, 30)  # of alpha times the tree's height; the likelihood is nearly flat outside it


@dataclass(frozen=True, eq=False)
class LeastSquares:
    """One alpha and one rate matrix on the first tree or painting, with each missing value at its trait's mean."""

    model: "Model"

    @property
    def parameters(self) -> MultivariateParameters:
        return self.model.multivariate_parameters

    @cached_property
    def means(self) -> np.ndarray:
        return np.nanmean(self.parameters.tips[: self.parameters.trait_count], axis=1)

    @cached_property
    def mean_indices(self) -> np.ndarray:
        """The indices in `p` of the first trait's free mean parameters."""
        return find_free_mean_indices(self.model.marginals[0])

    @cached_property
    def whitened(self) -> tuple[LikelihoodData, Callable[[np.ndarray], np.ndarray]]:
        """As `whiten_free_slopes` returns it: the first trait's data, with the other traits after the predictors."""
        model, parameters, d = self.model, self.parameters, self.parameters.trait_count
        values = np.nan_to_num(parameters.tips[:d] - self.means[:, None])
        tips = np.vstack([np.zeros((PREDICTORS, model.data.n)), parameters.tips[2 * d :], values[1:]])
        tips[VALUE] = values[0]
        forest = Forest(*(array[:1] for array in model.likelihood.likelihood_data.forest))
        data = LikelihoodData(parameters.kernel_process, forest, tips)
        return whiten_free_slopes(model.marginals[0], data, self.mean_indices, parameters.first.fixed)

    @cached_property
    def free_indices(self) -> np.ndarray:
        """`mean_indices`, and the index of a slope for each other trait."""
        return np.r_[self.mean_indices, self.parameters.first.layout.size + np.arange(self.parameters.trait_count - 1)]

    def _allocate_vector(self) -> np.ndarray:
        return np.zeros(self.parameters.first.layout.size + self.parameters.trait_count - 1)

    @cached_property
    def alpha(self) -> float:
        if "alpha" not in self.parameters.first.layout:
            return self.model.process.constants.get("alpha", 0.0)
        p, grid = self._allocate_vector(), LOG_ETA_GRID - math.log(self.model.histories.height)
        maximize_profile(self.whitened[0], p, self.free_indices, ALPHA, grid, self.parameters.trait_count - 1)
        return float(p[ALPHA])

    def solve_draw(self, alpha: float) -> Draws:
        """The estimates at `alpha`, as one draw."""
        parameters = self.parameters
        p = self._allocate_vector()
        free_indices = self.free_indices
        mean_count = self.mean_indices.size
        p[parameters.first.get_indices("alpha")], p[parameters.first.get_indices("sigma2")] = alpha, 1.0
        grams = np.empty((1, free_indices.size + 1, free_indices.size + 1))
        order = np.r_[:mean_count, -1, mean_count : free_indices.size]
        compute_gram_matrices(self.whitened[0], p, free_indices, grams)
        gram, x, y = grams[0][np.ix_(order, order)], slice(mean_count), slice(mean_count, None)
        norms = np.sqrt(np.diag(gram)[x, None]) + 1e-300
        solution = np.linalg.lstsq(gram[x, x] / norms / norms.T, gram[x, y] / norms)[0] / norms
        rates = (gram[y, y] - gram[y, x] @ solution) / self.model.data.n
        variances, partials = decompose_covariance("The traits' residual covariance", (rates + rates.T) / 2, len(rates))
        values: dict[str, Any] = {"partial": partials, "log_noise_ratio": -1.5}
        for trait, marginal in enumerate(parameters.marginals.parameter_sets):
            vector = np.zeros(marginal.layout.size)
            vector[self.mean_indices] = solution[:, trait]
            draw: dict[str, Any] = marginal.layout.to_draws(self.whitened[1](vector)[None])
            draw |= {name: draw[name] + self.means[trait] for name in ("theta", "x0") if name in draw}
            draw |= {"alpha": alpha, "sigma2": variances[trait], "noise": 0.05 * marginal.scales.residual_sd**2}
            values |= {parameters.marginals.get_name(name, trait): value for name, value in draw.items()}
        return {
            name: np.resize(values.get(name, 0.0), (1, len(entry.indices))) for name, entry in parameters.layout.items()
        }

    @property
    def is_exact(self) -> bool:
        """Whether its solution is the model's maximum."""
        model, hypothesis, d = self.model, self.model.hypothesis, self.parameters.trait_count
        if hypothesis.priors or hypothesis.independent or model.spec.noisy or len(model.histories.members) > 1:
            return False
        is_separable = model.likelihood.likelihood_data.state is None and "alpha" not in hypothesis.vary
        return is_separable and not self.parameters.tips[d : 2 * d].any()

    def iterate_starts(self) -> Iterator[Draws]:
        """The draws from which to maximize numerically."""
        model, height = self.model, self.model.histories.height
        if "alpha" not in self.parameters.first.layout:
            yield self.solve_draw(self.alpha)
            return
        eta = float(np.clip(self.alpha * height, *START_ETA_RANGE))
        yield self.solve_draw(eta / height)
        if (
            eta in START_ETA_RANGE
            or model.spec.noisy
            or model.hypothesis.vary
            or model.hypothesis.pull in ("each", "full")
        ):
            yield from (self.solve_draw(other / height) for other in (0.3, 3, 30) if not 0.5 < other / eta < 2)
