"""The maximum of the multivariate likelihood.

With a scalar alpha and no missing values or errors, least squares gives every parameter but alpha. Other models are
maximized numerically, starting from that solution.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from ou_pymc.core.draws import collect_rows, format_row_name
from ou_pymc.core.findings import AtLimit
from ou_pymc.errors import InputError, Unsupported
from ou_pymc.kernels.methods import compute_log_likelihood
from ou_pymc.kernels.prior import allocate_prior_workspace, apply_prior, backpropagate_prior
from ou_pymc.maximization.base import PointEstimate, remove_distributions
from ou_pymc.maximization.least_squares import LeastSquares
from ou_pymc.maximization.optimizer import Optimizer, find_free_mean_indices
from ou_pymc.parameters.standard import ETA_LIMITS
from ou_pymc.samplers.hamiltonian import compute_negative_hessian

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

MIN_INTERIOR_ETA, MAX_INTERIOR_ETA = 1e-3, 300  # Outside this range, eta is reported as at a limit.
MAX_COORDINATE_SD = 5.0  # the standard deviation, in the coordinates, along a direction in which the likelihood is flat


@dataclass(frozen=True, eq=False)
class MultivariateMaximum(PointEstimate):
    @classmethod
    def from_model(cls, model: "Model") -> Self:
        model = remove_distributions(model)
        model.validate()
        least_squares = LeastSquares(model)
        if least_squares.is_exact:
            p = model.multivariate_parameters.to_vectors(least_squares.solve_draw(least_squares.alpha))[0]
            return cls(model, p, float(compute_log_likelihood(model.likelihood.likelihood_data, p, np.empty(0))))
        optimizer = Optimizer(model, np.empty(0, int), log_eta=tuple(np.log(ETA_LIMITS)))  # type: ignore[arg-type]
        maxima = (
            optimizer.maximize_from(model.multivariate_parameters.compute_coordinates(start)[0], 3000)
            for start in least_squares.iterate_starts()
        )
        best = max(maxima, key=lambda maximum: maximum.loglik)
        if not math.isfinite(best.loglik):
            raise InputError(f"{model.label} has no finite likelihood for these data. Try noise=True.")
        return cls(model, best.p, float(best.loglik))

    @property
    def params(self) -> dict[str, Any]:
        return _format_params(self.model, self.model.multivariate_likelihood.compute_matrices(self.draws))

    @cached_property
    def k(self) -> int:
        model = self.model
        searched_count = sum(
            model.multivariate_parameters.layout[name].spec.search is not None
            for name, _, _ in model.multivariate_parameters.priors.free
        )
        return searched_count + sum(len(find_free_mean_indices(marginal)) for marginal in model.marginals)

    @cached_property
    def limits(self) -> list[AtLimit]:
        quantity, limits = self.model.derive_quantities(self.draws).get("eta"), []
        for label, eta in zip(quantity.labels or [None], quantity.values.ravel(), strict=True) if quantity else ():
            row_names = format_row_name("half_life", label), format_row_name("alpha", label)
            if eta < MIN_INTERIOR_ETA:
                limits.append(AtLimit(row_names, "upper", "OU has become Brownian motion"))
            elif eta > MAX_INTERIOR_ETA:
                limits.append(AtLimit(row_names, "lower", "species are in effect independent"))
        return limits

    def compute_intervals(self, loglik_drop: float) -> pd.DataFrame:
        """Wald intervals, from the Hessian of the log-likelihood with respect to the coordinates."""
        model, prior = self.model, self.model.multivariate_parameters.priors.kernel
        p, dp, work = np.empty(prior.size), np.empty(prior.size), allocate_prior_workspace(prior)

        def compute_gradient(u: np.ndarray) -> np.ndarray:
            gradient = np.empty(u.size)
            apply_prior(prior, u, p, work)
            compute_log_likelihood(model.likelihood.likelihood_data, p, dp)
            backpropagate_prior(prior, dp, work, gradient)
            return gradient

        u = model.multivariate_parameters.compute_coordinates(self.draws)[0]
        eigenvalues, eigenvectors = np.linalg.eigh(compute_negative_hessian(compute_gradient, u))
        normals = np.random.default_rng(0).standard_normal((2000, u.size)) / np.sqrt(
            np.maximum(eigenvalues, MAX_COORDINATE_SD**-2)
        )
        rows = collect_rows(
            model.derive_quantities(
                model.multivariate_parameters.to_draws(u + np.vstack([normals, -normals]) @ eigenvectors.T)
            )
        )
        tail_probability = NormalDist().cdf(-math.sqrt(2 * loglik_drop))
        estimates = collect_rows(model.derive_quantities(self.draws))
        intervals = {
            row: (estimates[row][0], *np.nanquantile(rows[row], [tail_probability, 1 - tail_probability]))
            for row in estimates
        }
        table = pd.DataFrame.from_dict(intervals, orient="index", columns=["estimate", "lower", "upper"])
        table.loc[table.index.intersection(model.summary.list_undetermined())] = math.nan, -math.inf, math.inf
        for limit in self.limits:
            table.loc[limit.about[0], limit.side] = math.inf if limit.side == "upper" else 0.0
        return table

    def compute_surface(self, eta: np.ndarray, phi: np.ndarray) -> np.ndarray:
        raise Unsupported("The surface over eta and phi is for one trait.")


def _format_params(model: "Model", matrices: Any) -> dict[str, Any]:
    """The first draw of `matrices`, as the keyword arguments of `loglik` and `simulate`."""
    params = {}
    for name, entry in model.multivariate_parameters.first.layout.items():
        values = getattr(matrices, entry.spec.role)[0] / entry.spec.unit
        values = values[None] if name == "noise" else values[..., 0, 0] if values.shape[1:] == (1, 1) else values
        params[name] = dict(zip(entry.labels, values.tolist(), strict=True)) if entry.labels else values[0].tolist()
    return params
