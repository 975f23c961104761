"""The maximum of the univariate likelihood, its boundary diagnostics and its profile intervals."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy

from ou_pymc.core.findings import AtLimit
from ou_pymc.errors import InputError
from ou_pymc.kernels.methods import compute_log_likelihoods
from ou_pymc.maximization.base import PointEstimate, remove_distributions
from ou_pymc.maximization.degeneracy import require_fittable
from ou_pymc.maximization.optimizer import (
    LocalMaximum,
    Optimizer,
    can_profile_sigma2,
    compute_loglik_at_limit,
    find_free_mean_indices,
    maximize_likelihood,
)
from ou_pymc.parameters.declaration import ParameterSpec

if TYPE_CHECKING:
    from ou_pymc.model.model import Model

LOGLIK_TOLERANCE = 1e-4  # the largest difference at which two log-likelihoods count as equal


@dataclass(frozen=True, eq=False)
class UnivariateMaximum(PointEstimate):
    """`mean_indices` are the indices in `p` of the identifiable mean parameters."""

    mean_indices: np.ndarray

    @classmethod
    def from_model(cls, model: "Model") -> UnivariateMaximum:
        model, hypothesis, data = remove_distributions(model), model.hypothesis, model.data
        require_fittable(model)
        mean_indices = find_free_mean_indices(model)
        if data.n <= len(mean_indices) + 1:
            raise InputError(f"{hypothesis.label} has too many parameters for {data.n} species. Merge regimes.")
        maximum = maximize_likelihood(model, mean_indices)
        if not math.isfinite(maximum.loglik):
            raise InputError(f"{hypothesis.label} explains {data.label} exactly, so the likelihood has no maximum.")
        return cls(model, maximum.p, float(maximum.loglik), mean_indices)

    @property
    def params(self) -> dict[str, Any]:
        return self.model.univariate_parameters.format_params(self.draws)

    @cached_property
    def _searched_components(self) -> list[tuple[str, int]]:
        """The components of the trait's model that are neither fixed nor mean parameters."""
        components = [
            (name, i)
            for name, entry in self.model.univariate_parameters.layout.items()
            if entry.spec.search and not entry.spec.is_predictor_parameter
            for i in range(len(entry.indices))
        ]
        return [component for component in components if component not in self.model.univariate_parameters.fixed]

    @property
    def k(self) -> int:
        return len(self.mean_indices) + len(self._searched_components)

    @cached_property
    def _optimizer(self) -> Optimizer:
        return Optimizer(self.model, self.mean_indices)

    def _get_limits(self, spec: ParameterSpec) -> tuple[float, float]:
        return spec.search.limits(self.model.univariate_parameters.scales) if spec.search else spec.support

    @cached_property
    def limits(self) -> list[AtLimit]:
        """The parameters whose profile log-likelihood at a limit is within `LOGLIK_TOLERANCE` of the maximum."""
        model, is_profiled, limits = self.model, can_profile_sigma2(self.model), {}
        for name, i in self._searched_components:
            entry = model.univariate_parameters.layout[name]
            assert entry.spec.search
            for side, limit in zip(("lower", "upper"), self._get_limits(entry.spec), strict=True):
                if not math.isfinite(limit):
                    continue
                if is_profiled:
                    limit_loglik = compute_loglik_at_limit(model, self.mean_indices, name, limit)
                else:
                    limit_loglik = (
                        self._optimizer.fix_component(name, i, limit)
                        .restart_from(self._optimizer.local_maxima[0])
                        .loglik
                    )
                if limit_loglik > self.joint_loglik - LOGLIK_TOLERANCE:
                    description = entry.spec.search.limit_descriptions.get(side, "the data show no need of it")
                    limits[entry.rows[i]] = AtLimit((entry.rows[i],), side, description)
        return list(limits.values())

    def compute_intervals(self, loglik_drop: float) -> pd.DataFrame:
        model, threshold = self.model, self.joint_loglik - loglik_drop
        maxima = [maximum for maximum in self._optimizer.local_maxima if maximum.loglik > threshold - 3][:3]
        rows: dict[str, tuple[float, ...]] = {}
        for name, entry in (
            (name, entry)
            for name, entry in model.univariate_parameters.layout.items()
            if not entry.spec.is_predictor_parameter
        ):
            for i, (row, index) in enumerate(zip(entry.rows, entry.first_indices, strict=True)):
                estimate = float(self.p[index]) / entry.spec.unit
                if (name, i) in model.univariate_parameters.fixed:
                    rows[row] = estimate, estimate, estimate
                elif row in model.summary.list_undetermined():
                    rows[row] = math.nan, -math.inf, math.inf
                else:
                    accepted_values = [
                        estimate,
                        *(maximum.p[index] / entry.spec.unit for maximum in maxima if maximum.loglik > threshold),
                    ]
                    lower = self._find_interval_bound(name, i, min(accepted_values), -1, maxima, threshold)
                    rows[row] = (
                        estimate,
                        lower,
                        self._find_interval_bound(name, i, max(accepted_values), 1, maxima, threshold),
                    )
                restated = model.process.restate_interval(name, rows[row])
                rows |= {entry.get_row(i, quantity): interval for quantity, interval in restated.items()}
        return pd.DataFrame.from_dict(rows, orient="index", columns=["estimate", "lower", "upper"])

    def _find_interval_bound(
        self, name: str, component: int, inside: float, side: int, maxima: list[LocalMaximum], threshold: float
    ) -> float:
        """Profile from `maxima` out to `threshold`. If a global search there finds a higher maximum, continue."""
        spec, start_maxima = self.model.univariate_parameters.layout[name].spec, list(maxima)

        def compute_excess(value: float) -> float:
            optimizer = self._optimizer.fix_component(name, component, value)
            return max(max(optimizer.restart_from(maximum).loglik for maximum in start_maxima) - threshold, -1e6)

        while (bound := self._find_crossing(spec, inside, side, compute_excess)) is not None:
            global_maximum = self._optimizer.fix_component(name, component, bound).local_maxima[0]
            if global_maximum.loglik < threshold + 1e-3:
                return bound
            inside = bound
            start_maxima.append(global_maximum)
        return spec.support[side > 0]

    def _find_crossing(
        self, spec: ParameterSpec, inside: float, side: int, compute_excess: Callable[[float], float]
    ) -> float | None:
        """Bracket a root of `compute_excess` with doubling steps from `inside`, then refine it by Brent's method."""
        limit, start, width = self._get_limits(spec)[side > 0], inside, spec.support[1] - spec.support[0]
        is_multiplicative = spec.search and math.isinf(width)
        for step in 0.1 * 2.0 ** np.arange(10 if spec.search else 20):
            if is_multiplicative:
                outside = start * math.exp(side * math.copysign(step, start))
            else:
                outside = start + side * step * (
                    width if spec.search else self.model.univariate_parameters.scales.residual_sd
                )
            outside = min(outside, limit) if side > 0 else max(outside, limit)
            if compute_excess(outside) < 0:
                return scipy.optimize.brentq(
                    compute_excess, inside, outside, xtol=1e-5 * min(abs(outside - inside), abs(outside) or 1)
                )
            if (inside := outside) == limit:
                break
        return None

    def compute_surface(self, eta: np.ndarray, phi: np.ndarray) -> np.ndarray:
        """The relative log-likelihood, (phi, eta). The optima are maximized at each eta, and phi sets sigma2."""
        model, columns = self.model, []
        for value in eta:
            p = np.tile(maximize_likelihood(model, self.mean_indices, np.log([value])).p, (phi.size, 1))
            min_difference = np.diff(np.sort(p[0, model.univariate_parameters.layout["theta"].first_indices])).min()
            p[:, model.univariate_parameters.layout["sigma2"].indices[0]] = (
                2 * value / model.histories.height * (min_difference / phi) ** 2
            )[:, None]
            columns.append(compute_log_likelihoods(model.likelihood.likelihood_data, p) - self.joint_loglik)
        return np.column_stack(columns)
