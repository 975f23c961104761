"""The regression slopes, and the parameters of the latent predictors' model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from ou_pymc.core.defaults import DefaultPriors
from ou_pymc.display import format_number
from ou_pymc.errors import InputError
from ou_pymc.kernels.prior import BETA as SYMMETRIC_BETA
from ou_pymc.kernels.prior import LOG_NORMAL
from ou_pymc.parameters.arithmetic import compute_mean_decay, equals_constant, expm1
from ou_pymc.parameters.declaration import (
    REAL_LINE,
    ComponentContext,
    DataScales,
    DefaultPriorSpec,
    Parameterization,
    ParameterSpec,
    SearchSpace,
    build_scaled_form,
)
from ou_pymc.parameters.whitening import compute_triangular_root

PREDICTOR_DEFAULTS = DefaultPriors()  # Constant, so that the predictors have the same model under every hypothesis.


def compute_adapted_fraction(context: ComponentContext) -> Any:
    """The fraction of the distance to an optimum that a lineage covers in one tree height."""
    return -expm1(-context.scales.tree_height * context.get_value("alpha"))


def compute_correction_factor(context: ComponentContext) -> Any:
    """The phylogenetic correction factor: the ratio of the evolutionary slope to the optimal slope."""
    return 1 - compute_mean_decay(
        context.scales.tree_height * context.get_value("alpha") + 1e-300
    )  # The offset avoids 0 / 0 at alpha = 0.


def get_slope(context: ComponentContext, predictor: int) -> Any:
    slopes, predictor_count = context.resolved["beta"], len(context.scales.predictor_values)
    return slopes[context.regime * predictor_count + predictor if len(slopes) > predictor_count else predictor]


def compute_pivot_effect(context: ComponentContext, include_tracked: bool = True) -> Any:
    """A regime's linear predictor at the direct predictors' means and, optionally, the tracked ones' root states."""
    direct_count, total = context.scales.terms.direct, 0
    pivots = [
        *context.scales.predictor_values[:direct_count].mean(1).tolist(),
        *context.resolved.get("predictor_x0", ()),
    ]
    for column in range(len(context.scales.predictor_values) if include_tracked else direct_count):
        total = get_slope(context, column) * pivots[column] + total
    return total


def compute_centered_intercept(context: ComponentContext, is_root_state: bool = False) -> Any:
    """The intercept, or root state, that gives the trait's mean at the predictors' means.

    The default priors are centred on it.
    """
    level, terms = context.scales.trait_mean - compute_pivot_effect(context, not is_root_state), context.scales.terms
    for column in range(terms.tracked):
        displacement = (
            float(context.scales.predictor_values[terms.direct + column].mean())
            - context.resolved["predictor_x0"][column]
        )
        level = level - compute_correction_factor(context) * get_slope(context, terms.direct + column) * displacement
    return level


def _compute_realized_affine(context: ComponentContext, predictor: int) -> tuple[Any, Any]:
    """A slope as `offset + scale * x`, where x is the slope realized after one tree height in its regime."""
    if predictor >= context.scales.terms.direct:
        return 0, 1 / compute_correction_factor(context)
    if context.regime == context.scales.root_regime or "alpha" not in context.resolved:
        return 0, 1
    root_slope, fraction = get_slope(context.in_root_regime, predictor), compute_adapted_fraction(context)
    return root_slope - root_slope / fraction, 1 / fraction


def _sum_whitened_slopes(context: ComponentContext, row: int, column_count: int) -> Any:
    """The sum of the first `column_count` terms in entry `row` of `slope_root @ x`, for realized slopes x."""
    total = 0
    for column in np.flatnonzero(context.scales.slope_root[row, :column_count]).tolist():
        offset, scale = _compute_realized_affine(context, column)
        value = (
            get_slope(context, column) if equals_constant(scale, 1) else (get_slope(context, column) - offset) / scale
        )
        total = float(context.scales.slope_root[row, column]) * value + total
    return total


def _compute_slope_affine(context: ComponentContext) -> tuple[Any, Any]:
    """Each regime's slopes have the marginal prior of common slopes, and differ among regimes as much as optima."""
    scales = context.scales
    column = context.component % len(context.scales.predictor_values)
    root_regime = context.scales.root_regime
    preceding_regimes = (
        []
        if context.regime == root_regime
        else [root_regime, *(regime for regime in range(context.regime) if regime != root_regime)]
    )
    correlation = 1 - min(scales.residual_sd / scales.total_sd, 1) ** 2
    weight = correlation / (1 + (len(preceding_regimes) - 1) * correlation) if preceding_regimes else 0.0
    mean = weight * sum(
        _sum_whitened_slopes(context._replace(regime=regime), column, column + 1) for regime in preceding_regimes
    )
    mean = mean - _sum_whitened_slopes(context, column, column)
    sd = scales.get_slope_unit(column) * math.sqrt(1 - len(preceding_regimes) * correlation * weight)
    offset, scale = _compute_realized_affine(context, column)
    scale = scale / float(scales.slope_root[column, column])
    return offset if equals_constant(mean, 0) else scale * mean + offset, scale * sd


def _build_slope_prior(scales: DataScales) -> DefaultPriorSpec:
    description = f"normal, mean 0, sd {format_number(scales.defaults.reach * scales.total_sd)} per sd of the predictor"
    if np.tril(scales.slope_root, -1).any():
        description += " given the others (a g-prior)"
    if scales.terms.tracked:
        description += ", for the evolutionary slope"
    if scales.hypothesis.slopes_by_regime:
        description += (
            f"; two regimes' differ with sd {format_number(math.sqrt(2) * scales.mean_prior_sd)} after one tree height"
        )
    return DefaultPriorSpec.normal(
        "beta", description, Parameterization(REAL_LINE, affine=_compute_slope_affine), scales.defaults.reach
    )


def _compute_latent_sd(context: ComponentContext) -> float:
    return float(np.nanstd(context.scales.terms.values[context.component], ddof=1))


def _declare_latent_variance(
    name: str, median: float, sd: float, per_time: bool, starts: tuple[float, ...]
) -> ParameterSpec:
    form = build_scaled_form(
        lambda context: _compute_latent_sd(context) ** 2 / (context.scales.tree_height if per_time else 1), power=2
    )
    description = f"log-normal sd{' over the tree height' if per_time else ''}, median {median:g} sd of the predictor"
    prior = DefaultPriorSpec(name, description, form, f"relative_{name}", LOG_NORMAL, math.log(median), sd)
    search = SearchSpace((-14, 10), starts, lambda scales: (0, math.inf))
    return ParameterSpec(
        name, name, lambda scales: prior, {name: Parameterization()}, search, ("latent",), is_predictor_parameter=True
    )


def _build_latent_root_prior(scales: DataScales) -> DefaultPriorSpec:
    means = np.nanmean(scales.terms.values[: scales.terms.latent], axis=1).tolist()
    form = Parameterization(REAL_LINE, affine=lambda context: (means[context.component], _compute_latent_sd(context)))
    return DefaultPriorSpec.normal(
        "predictor_x0",
        f"normal, at the predictor's mean, sd {PREDICTOR_DEFAULTS.reach:g} sd of the predictor",
        form,
        PREDICTOR_DEFAULTS.reach,
    )


def _build_covariate_prior(scales: DataScales) -> DefaultPriorSpec:
    """A g-prior on each conditioned predictor's coefficients, on that predictor's own scale."""
    terms = scales.terms
    root = compute_triangular_root(np.array(list(terms.covariates.values())))
    sds = np.nanstd(terms.values[terms.latent - terms.conditioned : terms.latent], axis=1, ddof=1).tolist()

    def compute_affine(context: ComponentContext) -> tuple[Any, Any]:
        factor, row = divmod(context.component, len(root))
        preceding_values = context.resolved.get("predictor_beta", ())[factor * len(root) : context.component]
        weights = (-root[row, :row] / root[row, row]).tolist()
        return sum(w * value for w, value in zip(weights, preceding_values, strict=True)), sds[factor] / float(
            root[row, row]
        )

    description = (
        f"normal, mean 0, sd {PREDICTOR_DEFAULTS.reach:g} sd of the predictor per sd of the covariate given the others"
    )
    return DefaultPriorSpec.normal(
        "predictor_beta", description, Parameterization(REAL_LINE, affine=compute_affine), PREDICTOR_DEFAULTS.reach
    )


def build_correlation_prior(name: str, dimension: int) -> DefaultPriorSpec:
    """Uniform over correlation matrices, so invariant to permutation (Lewandowski, Kurowicka and Joe 2009)."""
    shapes = tuple((dimension - first) / 2 for first, _ in combinations(range(dimension), 2))
    form = Parameterization((-1, 1), affine=lambda context: (-1, 2))
    return DefaultPriorSpec(
        name, "uniform over correlation matrices", form, f"relative_{name}", SYMMETRIC_BETA, 0, shapes
    )


def compute_cholesky_rows(variances: Sequence[Any], partials: Sequence[Any]) -> list[list[Any]]:
    """The rows of a covariance's Cholesky factor. Each of `partials` is conditional on the variables before both."""
    partials_by_pair, root_rows = dict(zip(combinations(range(len(variances)), 2), partials, strict=True)), []
    for i, variance in enumerate(variances):
        row, residual_sd = list[Any](), variance**0.5
        for j in range(i):
            row, residual_sd = (
                [*row, residual_sd * partials_by_pair[j, i]],
                residual_sd * (1 - partials_by_pair[j, i] ** 2) ** 0.5,
            )
        root_rows.append([*row, residual_sd])
    return root_rows


def iterate_covariance_entries(variances: Sequence[Any], partials: Sequence[Any]) -> Iterator[Any]:
    """The entries of the covariance with these `variances` and partial correlations, in row-major order."""
    root_rows = compute_cholesky_rows(variances, partials)
    for i, j in np.ndindex(len(root_rows), len(root_rows)):
        yield variances[i] if i == j else sum(a * b for a, b in zip(root_rows[i], root_rows[j], strict=False))


def decompose_covariance(name: str, matrix: Any, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """The variances and partial correlations of a user's matrix."""
    try:
        matrix = np.asarray(matrix, float).reshape(dimension, dimension)
        root = np.linalg.cholesky(matrix)
    except ValueError, TypeError:
        root = None
    if root is None or not np.allclose(matrix, matrix.T):
        raise InputError(f"{name} must be a symmetric, positive definite matrix of {dimension} by {dimension}.")
    residual_sds = np.sqrt(np.cumsum(root[:, ::-1] ** 2, axis=1)[:, ::-1])
    return np.diag(matrix), np.array([root[i, j] / residual_sds[i, j] for j, i in combinations(range(dimension), 2)])


BETA = ParameterSpec("beta", "beta", _build_slope_prior, {"beta": Parameterization(REAL_LINE)}, dims=("predictor",))
BETA_BY_REGIME = replace(BETA, dims=("regime", "predictor"))
PREDICTOR_PARAMETERS: Mapping[str, ParameterSpec] = {
    "root": ParameterSpec(
        "predictor_x0",
        "predictor_x0",
        _build_latent_root_prior,
        {"predictor_x0": Parameterization(REAL_LINE)},
        dims=("latent",),
        is_predictor_parameter=True,
    ),
    "rate": _declare_latent_variance(
        "predictor_sigma2", PREDICTOR_DEFAULTS.tip_sd, PREDICTOR_DEFAULTS.tip_sd_spread, True, (0,)
    ),
    "correlation": ParameterSpec(
        "predictor_correlation",
        "predictor_correlation",
        lambda scales: build_correlation_prior("predictor_correlation", scales.terms.latent),
        {"predictor_correlation": Parameterization((-1, 1))},
        SearchSpace((-20, 20), (0,), lambda scales: (-1, 1)),
        ("pair",),
        is_predictor_parameter=True,
    ),
    "noise": replace(
        _declare_latent_variance(
            "predictor_noise", PREDICTOR_DEFAULTS.noise_sd, PREDICTOR_DEFAULTS.noise_sd_spread, False, (-2,)
        ),
        optional=True,
    ),
    "covariates": ParameterSpec(
        "predictor_beta",
        "predictor_beta",
        _build_covariate_prior,
        {"predictor_beta": Parameterization(REAL_LINE)},
        dims=("conditioned", "covariate"),
        optional=True,
        is_predictor_parameter=True,
    ),
}
PREDICTOR_PARAMETER_NAMES = tuple(parameter.name for parameter in PREDICTOR_PARAMETERS.values())
