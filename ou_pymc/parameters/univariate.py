"""The declared parameters of one trait and of its latent predictors."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ou_pymc.core.draws import Draws, Quantity, Scale, list_pair_labels
from ou_pymc.core.spec import LikelihoodKind
from ou_pymc.errors import InputError
from ou_pymc.kernels.methods import ERROR, PREDICTORS, VALUE
from ou_pymc.kernels.scalar.process import get_parameter_indices as get_scalar_slots
from ou_pymc.parameters.declaration import POSITIVE, ComponentContext, DataScales
from ou_pymc.parameters.declared import DeclaredParameters
from ou_pymc.parameters.layout import ParameterLayout
from ou_pymc.parameters.priors import ResolvedPriors
from ou_pymc.parameters.slopes import compute_correction_factor, get_slope, iterate_covariance_entries
from ou_pymc.parameters.standard import WITHIN
from ou_pymc.parameters.tips import build_tip_table, require_separated_tips
from ou_pymc.parameters.whitening import compute_triangular_root

MIN_RESIDUAL_SD = 0.02  # relative to the trait's sd, for a trait that its predictors nearly explain


class UnivariateParameters(DeclaredParameters):
    # Layout of `p`

    def get_indices(self, role: str) -> range:
        """The indices in `p` of a role, or of the last role if `role` is empty."""
        terms, regime_count = self.spec.terms, len(self.spec.histories.regimes)
        if self.spec.likelihood_kind is not LikelihoodKind.REGRESSION:
            return get_scalar_slots(role, regime_count, len(terms.labels))
        from ou_pymc.kernels.regression.regression_transitions import (
            get_regression_parameter_range as get_regression_slots,
        )

        counts = terms.direct, terms.tracked, terms.latent, len(terms.covariates)
        indices = get_regression_slots(role, regime_count, *counts)
        return indices[(terms.latent - terms.conditioned) * counts[-1] :] if role == "predictor_beta" else indices

    @cached_property
    def layout(self) -> ParameterLayout:
        spec, terms = self.spec, self.spec.terms
        latent = terms.factors[: terms.latent]
        axes = {"regime": spec.histories.regimes, "predictor": terms.labels, "latent": latent}
        axes |= {"conditioned": latent[terms.latent - terms.conditioned :], "covariate": tuple(terms.covariates)}
        axes["pair"] = list_pair_labels(latent)
        parameters = spec.hypothesis.list_parameters(spec.data, spec.noisy, terms, spec.noisy_predictors)
        return ParameterLayout(parameters, axes, self.get_indices, spec.process.constants, self._iterate_implied_values)

    def _iterate_implied_values(self, values: Mapping[str, Any]) -> Iterator[tuple[int, Any]]:
        """The indices in `p` that hold functions of the parameters, with their values."""
        terms = self.spec.terms
        if terms.latent:
            covariance = iterate_covariance_entries(values["predictor_sigma2"], values.get("predictor_correlation", ()))
            yield from zip(self.get_indices("predictor_covariance"), covariance, strict=True)
        if terms.tracked > terms.latent - terms.conditioned:
            yield from zip(self.get_indices("indirect_beta"), self._iterate_indirect_effects(values), strict=True)

    def _iterate_indirect_effects(self, values: Mapping[str, Any]) -> Iterator[Any]:
        """By regime and covariate: its effects on the tracked predictors, times their evolutionary slopes."""
        terms, coefficients = self.spec.terms, values["predictor_beta"]
        for regime in range(len(self.spec.histories.regimes)):
            context = ComponentContext(self.scales, values, 0, regime)
            ratio = compute_correction_factor(context)
            slopes = [ratio * get_slope(context, terms.direct + c) for c in range(terms.tracked)]
            for j in range(len(terms.covariates)):
                yield sum(value * coefficients[c * len(terms.covariates) + j] for c, value in enumerate(slopes))

    # Data

    @property
    def has_exact_tips(self) -> bool:
        """Whether a species without a standard error has no variance in addition to the process's."""
        spec = self.spec
        return spec.process.requires_separation and not (spec.noisy or spec.step or "within" in self.layout)

    @property
    def has_linear_means(self) -> bool:
        """Whether generalized least squares gives the parameters of the mean."""
        return self.spec.likelihood_kind is LikelihoodKind.UNIVARIATE

    @cached_property
    def predictor_table(self) -> np.ndarray:
        """The design's columns at every tip, (predictors, tips)."""
        return self.spec.terms.table(self.spec.terms.imputed_values)

    @cached_property
    def tips(self) -> np.ndarray:
        spec, data = self.spec, self.spec.data
        if self.has_exact_tips:
            require_separated_tips(data, spec.root != "stationary")
        tips = build_tip_table(data, self.predictor_table[:, data.observed], spec.step)
        if spec.process.is_log_transformed(data):
            tips[ERROR], tips[VALUE] = tips[ERROR] / tips[VALUE] ** 2, np.log(tips[VALUE])
        return tips

    @cached_property
    def least_squares(self) -> tuple[np.ndarray, float]:
        """The slopes and residual sd of ordinary least squares, without the columns that stand for regimes."""
        rows = self.tips[[VALUE, *range(PREDICTORS, len(self.tips) - self.spec.terms.added)]]
        y, x = rows[0] - rows[0].mean(), rows[1:] - rows[1:].mean(1, keepdims=True)
        slopes = np.linalg.lstsq((x / x.std(1, keepdims=True)).T, y)[0] / x.std(1) if len(x) else np.empty(0)
        return slopes, float(np.sqrt(np.sum((y - slopes @ x) ** 2) / max(y.size - len(rows), 1)))

    # Priors

    @cached_property
    def scales(self) -> DataScales:
        spec, terms, histories = self.spec, self.spec.terms, self.spec.histories
        defaults, values, predictors = spec.hypothesis.defaults, self.tips[VALUE], self.tips[PREDICTORS:]
        for name, column in zip(terms.labels, predictors, strict=True):
            if np.ptp(column) == 0:
                raise InputError(f"The predictor {name} is the same for every species. Leave it out.")
        if defaults.spread is None and np.ptp(values) == 0:
            raise InputError(f"{spec.data.label} is the same for every species, so there is nothing to fit.")
        mean = float(values.mean()) if defaults.centre is None else defaults.centre
        residual_sd = total_sd = defaults.spread or float(values.std(ddof=1))
        if spec.by_residuals and defaults.spread is None and len(predictors) > terms.added:
            residual_sd = float(np.clip(self.least_squares[1], MIN_RESIDUAL_SD * total_sd, total_sd))
        root, first_added = np.diag(predictors.std(1)), len(predictors) - terms.added
        for block in (slice(first_added), slice(first_added, None)) if terms.whitened and len(root) > 1 else ():
            root[block, block] = compute_triangular_root(predictors[block])
        sds, regimes = (residual_sd, total_sd), (len(histories.regimes), histories.root_regime)
        return DataScales(spec.hypothesis, histories.height, mean, *sds, terms, predictors, *regimes, root)

    @cached_property
    def priors(self) -> ResolvedPriors:
        user_priors = self.spec.hypothesis.all_priors
        if "within" not in self.layout and (name := next((name for name in WITHIN.forms if name in user_priors), None)):
            raise InputError(f"There is a prior on {name} but no replicates. Load with replicates=True.")
        return ResolvedPriors.resolve(self.layout, self.scales, user_priors)

    def format_params(self, draw: Draws) -> dict[str, Any]:
        """The first draw, as the keyword arguments of `loglik` and `simulate`."""
        params = self.layout.format_params(draw)
        if latent_count := self.spec.terms.latent:
            partials = list(params.pop("predictor_correlation", {}).values())
            covariance = list(iterate_covariance_entries(draw["predictor_sigma2"][0], partials))
            params |= {
                "predictor_x0": draw["predictor_x0"][0],
                "predictor_sigma2": np.reshape(covariance, (latent_count, -1)),
            }
        return params

    def build_quantities(self, draws: Draws) -> dict[str, Quantity]:
        """The parameters that take a prior: those of the mean, then of the variance, then of the predictors."""
        parameters = [entry for entry in self.layout.values() if entry.spec.forms]
        parameters.sort(
            key=lambda entry: (
                entry.spec.is_predictor_parameter,
                entry.spec.search is not None,
                entry.spec.name == "beta",
            )
        )
        quantities = {}
        for declaration, _, axes, labels in parameters:
            name, scale = declaration.name, Scale.LOG if declaration.support == POSITIVE else Scale.LINEAR
            role = {"parameter": True, "minor": declaration.is_predictor_parameter}
            role["headline"] = name in ("theta", "beta", "sigma2")
            quantities[name] = Quantity(name, draws[name], "_".join(axes) or None, labels, scale, grid=axes, **role)
        return quantities
