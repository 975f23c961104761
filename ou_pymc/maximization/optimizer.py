"""Global maximization of the likelihood. In univariate models the mean parameters are solved for exactly."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import scipy

from ou_pymc.core.spec import LikelihoodKind
from ou_pymc.errors import InputError
from ou_pymc.kernels.methods import ERROR, PREDICTORS, VALUE, compute_log_likelihood
from ou_pymc.kernels.prior import allocate_prior_workspace, apply_prior, backpropagate_prior
from ou_pymc.kernels.scalar.least_squares import compute_profile_log_likelihood, fit_means, maximize_profile
from ou_pymc.kernels.scalar.process import ALPHA, NOISE
from ou_pymc.parameters.declaration import LN2, REAL_LINE
from ou_pymc.parameters.priors import ResolvedPriors
from ou_pymc.parameters.standard import ETA_LIMITS
from ou_pymc.parameters.whitening import compute_whitening_matrix
from ou_pymc.summaries.design import MEAN_ROLES, Design, list_mean_parameters, list_unobserved_regimes

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

# The search grid for log(eta), where eta = alpha T.
LOG_ETA_GRID = np.log(np.r_[ETA_LIMITS[0], 1e-4, 3e-3, 0.02, 0.06, np.geomspace(0.15, 60, 22), 100, 250, ETA_LIMITS[1]])
# The search grid for the log ratio of the noise to the accrued variance, from negligible to dominant.
LOG_NOISE_GRID = np.r_[-28, -20, -14, -11, np.arange(-9.0, 6), 7, 10, 15, 28]
SIGMA2_GRID = (0.5, 0, -0.5, -1, -1.5)  # coordinates of sigma2
INFEASIBLE_OBJECTIVE = 1e30  # the objective where the log-likelihood is not finite


class LocalMaximum(NamedTuple):
    loglik: float
    p: np.ndarray
    u: Mapping[tuple[str, int], float] = {}  # each component's coordinate, if maximized numerically


def find_free_mean_indices(model: "Model") -> np.ndarray:
    """The indices in `p` of a maximal identifiable set of mean parameters."""
    has_multiple_roles = sum(entry.spec.role in MEAN_ROLES for entry in model.declared_parameters.layout.values()) > 1
    if has_multiple_roles or (model.histories.paintings and list_unobserved_regimes(model)):
        return cast(Design, model.summary.design).spanning_slots
    return list_mean_parameters(model)[1]


def can_profile_sigma2(model: "Model") -> bool:
    """Whether sigma2 multiplies the whole covariance, and at most one of alpha and the noise remains to search."""
    specs = [entry.spec for entry in model.declared_parameters.layout.values() if entry.spec.role not in MEAN_ROLES]
    roles = {spec.role for spec in specs}
    is_searchable = roles <= {"sigma2", "alpha"} or (roles == {"sigma2", "noise"} and model.process.requires_separation)
    is_scalar_search = is_searchable and not any(spec.dims for spec in specs)
    return (
        is_scalar_search
        and model.univariate_parameters.has_linear_means
        and not model.hypothesis.priors
        and len(model.histories.members) == 1
        and not model.parameters.tips[ERROR].any()
    )


def maximize_likelihood(
    model: "Model", mean_indices: np.ndarray, log_eta: np.ndarray = LOG_ETA_GRID, other_trait_count: int = 0
) -> LocalMaximum:
    """The global maximum, with log(alpha T) in the range of `log_eta`.

    `other_trait_count` is passed to `maximize_profile`.
    """
    if not can_profile_sigma2(model):
        return Optimizer(model, mean_indices, log_eta=(log_eta[0], log_eta[-1])).local_maxima[0]
    return _maximize_profiled(
        model,
        mean_indices,
        log_eta if "alpha" in model.declared_parameters.layout else LOG_NOISE_GRID,
        other_trait_count,
    )


def compute_loglik_at_limit(model: "Model", mean_indices: np.ndarray, name: str, limit: float) -> float:
    """The maximum log-likelihood with `name` fixed at a finite `limit`. Requires `can_profile_sigma2(model)`."""
    if name == "alpha":
        return _maximize_profiled(model, mean_indices, np.log([limit * model.histories.height])).loglik
    if "noise" in model.declared_parameters.layout:
        return _maximize_profiled(model, mean_indices, LOG_NOISE_GRID[[0 if name == "noise" else -1]]).loglik
    return -math.inf


def _maximize_profiled(
    model: "Model", mean_indices: np.ndarray, grid: np.ndarray, other_trait_count: int = 0
) -> LocalMaximum:
    p = np.zeros(model.declared_parameters.layout.size)
    trait_mean = model.parameters.tips[VALUE].mean()
    log_height = math.log(model.histories.height)
    for entry in model.declared_parameters.layout.values():
        if entry.spec.role in ("theta", "x0"):
            p[entry.first_indices] = trait_mean
    likelihood_data, restore_coefficients = whiten_free_slopes(model, model.likelihood.likelihood_data, mean_indices)
    if "alpha" in model.declared_parameters.layout:
        loglik = maximize_profile(likelihood_data, p, mean_indices, ALPHA, grid - log_height, other_trait_count)
    else:
        alpha = p[model.univariate_parameters.get_indices("alpha")] = model.process.constants.get("alpha", 0.0)
        if "noise" in model.declared_parameters.layout:
            loglik = maximize_profile(likelihood_data, p, mean_indices, NOISE, grid + log_height, other_trait_count)
        else:
            loglik = compute_profile_log_likelihood(likelihood_data, p, mean_indices, ALPHA, alpha, other_trait_count)
    return LocalMaximum(loglik, restore_coefficients(p))


def whiten_free_slopes(
    model: "Model", likelihood_data: Any, mean_indices: np.ndarray, fixed: Iterable[tuple[str, int]] = ()
) -> tuple[Any, Callable[[np.ndarray], np.ndarray]]:
    """`likelihood_data` with the free slopes' predictors whitened, and a function that converts its `p` back.

    The normal equations square the condition number, which is large for powers of an uncentred predictor.
    """
    first_slope_index = model.univariate_parameters.get_indices("beta").start
    if not (model.terms.whitened and (slope_indices := mean_indices[mean_indices >= first_slope_index]).size):
        return likelihood_data, np.asarray
    intercepts = {name: entry for name, entry in model.declared_parameters.layout.items() if entry.spec.is_intercept}
    intercept_indices = [index for entry in intercepts.values() for indices in entry.indices for index in indices]
    tips, rows = likelihood_data.tips.copy(), slope_indices - first_slope_index + PREDICTORS
    means = tips[rows].mean(1) * all(name not in intercepts for name, _ in fixed)  # Free intercepts absorb the means.
    whitening = compute_whitening_matrix(tips[rows])
    tips[rows] = whitening.T @ (tips[rows] - means[:, None])

    def restore_coefficients(p: np.ndarray) -> np.ndarray:
        p[slope_indices] = whitening @ p[slope_indices]
        p[intercept_indices] -= means @ p[slope_indices]
        return p

    return likelihood_data._replace(tips=tips), restore_coefficients


def _guess_coordinates(model: "Model") -> dict[tuple[str, int], float]:
    """Initial coordinates for slopes that generalized least squares cannot solve for: the ordinary estimates."""
    if model.spec.likelihood_kind is not LikelihoodKind.REGRESSION:
        return {}
    scales, slopes = model.univariate_parameters.scales, model.univariate_parameters.least_squares[0]
    first_component = scales.root_regime * len(model.terms.labels) if model.hypothesis.slopes_by_regime else 0
    whitened = scales.slope_root[: slopes.size, : slopes.size] @ slopes
    return {
        ("beta", first_component + column): value / scales.get_slope_unit(column)
        for column, value in enumerate(whitened)
    }


class Optimizer:
    """Quasi-Newton ascent with analytic gradients, in the coordinates of the default priors."""

    def __init__(
        self,
        model: "Model",
        mean_indices: np.ndarray,
        priors: ResolvedPriors | None = None,
        log_eta: tuple[float, float] | None = None,
    ) -> None:
        self.model, self.mean_indices, self.priors = model, mean_indices, priors or model.declared_parameters.priors
        self.has_linear_means = model.spec.likelihood_kind is LikelihoodKind.UNIVARIATE
        self.components = [(name, i) for name, i, _ in self.priors.free]
        self.searches = {
            name: search
            for name, _ in self.components
            if (search := model.declared_parameters.layout[name].spec.search)
        }
        self.active_indices = np.flatnonzero(
            [name in self.searches or not self.has_linear_means for name, _ in self.components]
        )
        bounds = {name: search.bounds for name, search in self.searches.items()}
        if log_eta:
            bounds["alpha"] = [math.log(LN2) - bound for bound in reversed(log_eta)]
        self.bounds = np.array(
            [bounds.get(self.components[j][0], REAL_LINE) for j in self.active_indices], float
        ).reshape(-1, 2)

    def fix_component(self, name: str, component: int, value: float) -> Optimizer:
        """The optimizer that `fit_ml` would use with `component` of `name` also fixed, at `value`."""
        mean_indices = self.mean_indices[
            self.mean_indices != self.model.declared_parameters.layout[name].first_indices[component]
        ]
        return Optimizer(self.model, mean_indices, self.priors.fix_component(name, component, value))

    @cached_property
    def whitened(self) -> tuple[Any, Callable[[np.ndarray], np.ndarray]]:
        if not self.has_linear_means:
            return self.model.likelihood.likelihood_data, np.asarray
        return whiten_free_slopes(
            self.model, self.model.likelihood.likelihood_data, self.mean_indices, self.priors.fixed
        )

    @cached_property
    def local_maxima(self) -> list[LocalMaximum]:
        """The distinct local maxima, highest first, from starts that vary one parameter at a time."""
        names = np.array([name for name, _ in self.components])
        guess = _guess_coordinates(self.model)
        primary_start = np.array(
            [
                self.searches[component[0]].starts[0] if component[0] in self.searches else guess.get(component, 0.0)
                for component in self.components
            ],
            float,
        )
        starts = [primary_start]
        for name, search in self.searches.items():
            starts += [np.where(names == name, value, primary_start) for value in search.starts[1:]]
        if len(self.model.histories.members) > 1:  # Each tree or painting has a local maximum, so scan sigma2.
            candidates = [np.where(names == "sigma2", value, start) for start in starts for value in SIGMA2_GRID]
            candidates.sort(key=lambda start: -self.maximize_from(start, max_iterations=0).loglik)
            starts = candidates[: len(starts) + 2]
        maxima = sorted(map(self.maximize_from, starts), key=lambda maximum: -maximum.loglik)
        for name, i in (self.components[j] for j in self.active_indices):
            for value in (
                self.searches[name].regime_starts
                if name in self.searches and self.model.declared_parameters.layout[name].labels
                else ()
            ):
                maxima.append(self.restart_from(maxima[0]._replace(u={**maxima[0].u, (name, i): value})))
                maxima.sort(key=lambda maximum: -maximum.loglik)
        if not math.isfinite(maxima[0].loglik):
            raise InputError(f"{self.model.label} has no finite likelihood for these data. Try noise=True.")
        return [maximum for i, maximum in enumerate(maxima) if i == 0 or maxima[i - 1].loglik - maximum.loglik > 1e-3]

    def restart_from(self, maximum: LocalMaximum) -> LocalMaximum:
        """Maximize from a `maximum` of this optimizer, or of one with more free components."""
        return self.maximize_from(np.array([maximum.u[component] for component in self.components]))

    def maximize_from(self, start: np.ndarray, max_iterations: int = 1000) -> LocalMaximum:
        prior, (likelihood_data, restore_coefficients) = self.priors.kernel, self.whitened
        mean_indices = self.mean_indices if self.has_linear_means else self.mean_indices[:0]
        u, gradient, work = start.copy(), np.empty(start.size), allocate_prior_workspace(prior)
        p, dp = np.empty(prior.size), np.empty(prior.size)

        def compute_objective(active_values: np.ndarray) -> tuple[float, np.ndarray]:
            u[self.active_indices] = active_values
            apply_prior(prior, u, p, work)
            if self.has_linear_means:
                fit_means(likelihood_data, p, mean_indices)
            value = compute_log_likelihood(likelihood_data, p, dp)
            if not math.isfinite(value):
                return INFEASIBLE_OBJECTIVE, np.zeros(active_values.size)
            dp[mean_indices] = 0.0  # Zero at their maximum, except for rounding error that a tiny alpha amplifies.
            backpropagate_prior(prior, dp, work, gradient)
            return -value, -gradient[self.active_indices]

        position = np.clip(u[self.active_indices], *self.bounds.T)
        if position.size and max_iterations:
            options = {
                "ftol": 1e-13,
                "gtol": 1e-6,
                "maxiter": max_iterations,
                "maxcor": min(max(position.size, 10), 40),
            }
            position = scipy.optimize.minimize(
                compute_objective, position, jac=True, method="L-BFGS-B", bounds=self.bounds, options=options
            ).x
        value = compute_objective(position)[0]
        p = restore_coefficients(p)
        return LocalMaximum(
            -value if value < INFEASIBLE_OBJECTIVE else -math.inf,
            p,
            dict(zip(self.components, u.tolist(), strict=True)),
        )
