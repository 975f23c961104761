"""The matrices of a multivariate model, from parameters whose priors are invariant to trait units and order.

Let R be a square root of the covariance that a lineage accrues, built from each trait's rate and the correlations.

- The noise is a fraction F of that covariance, where F has eigenvalues in (0, 1): sigma2 = R (I - F) R'. The sum is far
  better identified than its terms, and in this parameterization the posterior has no ridge.
- A symmetric alpha is a exp(H), with H symmetric and traceless, so that a is the geometric mean of its eigenvalues.
- A full alpha is R a (I + K) exp(H) R^-1 with K antisymmetric. Every stable matrix is of that form.

The priors of F, H and K are rotation-invariant, so the choice of R does not matter.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from ou_pymc.display import format_number
from ou_pymc.kernels.prior import NORMAL
from ou_pymc.kernels.traits.matrix_algebra import COMPLEMENT, EXP, INVERSE, LOGISTIC, PRODUCT, SANDWICH
from ou_pymc.kernels.traits.multivariate_data import ALPHA, ALPHA_COUNT, NOISE, SIGMA2, SIGMA2_COUNT
from ou_pymc.parameters.arithmetic import compute_mean_decay, exp
from ou_pymc.parameters.declaration import (
    REAL_LINE,
    ComponentContext,
    DataScales,
    DefaultPriorSpec,
    Parameterization,
    ParameterSpec,
    SearchSpace,
)
from ou_pymc.parameters.slopes import build_correlation_prior, compute_cholesky_rows

if TYPE_CHECKING:
    from ou_pymc.parameters.multivariate import MultivariateParameters

type Entries = Mapping[tuple[int, int], Any]

# The standard deviations, over the eigenvectors, of log(alpha) and of the rotation rate relative to alpha.
LOG_ALPHA_SD, ROTATION_SD = 1.0, 0.5
UNBOUNDED_SEARCH = SearchSpace((-40, 40), (0,), lambda scales: REAL_LINE)


class MatrixTapeBuilder:
    """Allocates matrices in `p`, and records their `values` and the `instructions` that compute the others."""

    def __init__(self, trait_count: int, size: int) -> None:
        self.trait_count, self.size = trait_count, size
        self.values: list[tuple[int, Any]] = []
        self.instructions: list[tuple[int, ...]] = []

    def allocate(self, element_count: int) -> int:
        self.size += element_count
        return self.size - element_count

    def write_matrix(self, entries: Entries, offset: int | None = None) -> int:
        offset = self.allocate(self.trait_count**2) if offset is None else offset
        self.values += [(offset + r * self.trait_count + c, value) for (r, c), value in entries.items()]
        return offset

    def append_instruction(self, operation: int, x: int, y: int = 0, offset: int | None = None) -> int:
        offset = (
            self.allocate(self.trait_count**2 * (3 if operation in (EXP, LOGISTIC) else 1))
            if offset is None
            else offset
        )
        self.instructions.append((operation, x, y or x, offset))
        return offset


def _declare_standard_normal(name: str, label: str, description: str, dims: tuple[str, ...]) -> ParameterSpec:
    prior = DefaultPriorSpec(label, description, Parameterization(REAL_LINE), name, NORMAL, 0.0, 1.0)
    return ParameterSpec(name, name, lambda scales: prior, search=UNBOUNDED_SEARCH, dims=dims, optional=True)


def declare_coupling_parameters(parameters: "MultivariateParameters") -> list[ParameterSpec]:
    """The parameters that no marginal model has."""
    hypothesis, d, declarations = parameters.spec.hypothesis, parameters.trait_count, []
    sigma2_dims, alpha_dims = (
        ("regime",) if parameters.offsets[count_index] > 1 else () for count_index in (SIGMA2_COUNT, ALPHA_COUNT)
    )
    if d > 1 and not hypothesis.independent:
        uniform = build_correlation_prior("partial_correlation", d)
        shapes = uniform.sd * int(parameters.offsets[SIGMA2_COUNT])  # type: ignore[operator]
        prior = uniform._replace(label="correlation", sd=shapes)
        search = SearchSpace((-30, 30), (0,), lambda scales: (-1, 1))
        declarations.append(
            ParameterSpec("partial", "partial", lambda scales: prior, {}, search, (*sigma2_dims, "pair"), optional=True)
        )
    if parameters.has_noise_matrix:

        def build_noise_ratio_prior(scales: DataScales) -> DefaultPriorSpec:
            defaults = scales.defaults
            prior = DefaultPriorSpec.log_normal(
                "noise over drift", Parameterization(), 1, defaults.noise_sd / defaults.tip_sd, defaults.noise_sd_spread
            )
            return prior._replace(form=Parameterization(REAL_LINE), variable="log_noise_ratio", family=NORMAL)

        search = SearchSpace((-12, 12), (-1.5,), lambda scales: REAL_LINE)
        declarations.append(
            ParameterSpec("log_noise_ratio", "log_noise_ratio", build_noise_ratio_prior, {}, search, optional=True)
        )
        description = (
            "the logarithm of that ratio differs among axes, with sd "
            f"{format_number(hypothesis.defaults.noise_sd_spread / 2**0.5)}"
        )
        declarations.append(_declare_standard_normal("noise_shape", "noise by axis", description, ("entry",)))
    if parameters.spec.hypothesis.pull in ("symmetric", "full"):
        description = f"the logarithm of the half-life differs among axes, about its mean, with sd {LOG_ALPHA_SD:g}"
        declarations.append(
            _declare_standard_normal("pull_shape", "half_life by axis", description, (*alpha_dims, "entry"))
        )
    if parameters.spec.hypothesis.pull == "full":
        description = f"one trait drags another at a normal rate, about {ROTATION_SD:g} of the pull in all"
        declarations.append(_declare_standard_normal("pull_twist", "drag", description, (*alpha_dims, "pair")))
    return declarations


def _build_traceless_matrix(
    z: Sequence[Any], d: int, eigenvalue_sd: float, damping: np.ndarray | None = None
) -> dict[tuple[int, int], Any]:
    """A traceless symmetric matrix from standard normals `z`, whose eigenvalues have about `eigenvalue_sd`.

    Its distribution is rotation-invariant unless `damping` scales the off-diagonal entries.
    """
    sd, entries = eigenvalue_sd / math.sqrt(d), dict[tuple[int, int], Any]()
    for (r, c), normal in zip(combinations(range(d), 2), z[d - 1 :], strict=True):
        entries[r, c] = entries[c, r] = normal * (sd if damping is None else sd * float(damping[r, c]))
    tail_sum: Any = 0.0
    for k in range(d - 1, 0, -1):  # Helmert's contrasts
        contrast = z[k - 1] * (sd * math.sqrt(2 / (k * (k + 1))))
        entries[k, k], tail_sum = tail_sum - contrast * k, tail_sum + contrast
    return entries | {(0, 0): tail_sum}


def _scale_rows(entries: Entries, row_scales: Sequence[Any]) -> Entries:
    return {(r, c): value * row_scales[r] for (r, c), value in entries.items()}


def _build_diagonal(values: Iterable[Any]) -> Entries:
    return {(c, c): value for c, value in enumerate(values)}


def write_matrices(
    parameters: "MultivariateParameters", resolved: Mapping[str, Sequence[Any]], builder: MatrixTapeBuilder
) -> MatrixTapeBuilder:
    """Write alpha, sigma2 and the noise covariance to `builder`."""
    d = parameters.trait_count
    offsets = parameters.offsets.tolist()
    marginals = parameters.marginals
    root_regime = parameters.spec.histories.root_regime

    def get_trait_values(name: str, regime: int) -> list[Any]:
        trait_values = (resolved[marginals.get_name(name, trait)] for trait in range(d))
        return [values[regime % len(values)] for values in trait_values]

    def get_regime_components(name: str, regime: int, count_index: int) -> Sequence[Any]:
        size = len(resolved[name]) // offsets[count_index]
        return resolved[name][regime % offsets[count_index] * size :][:size]

    def compute_root_entries(regime: int) -> Entries:
        variances = get_trait_values("sigma2", regime)
        if "partial" not in resolved:
            return _build_diagonal(variance**0.5 for variance in variances)
        row_scales = compute_cholesky_rows(variances, get_regime_components("partial", regime, SIGMA2_COUNT))
        return {(r, c): value for r, row in enumerate(row_scales) for c, value in enumerate(row)}

    def compute_log_alpha_shape(regime: int) -> Entries:
        # Symmetry depends on the units, so the coupling of traits with different scales is damped.
        log_sds = np.log([marginal.scales.residual_sd for marginal in marginals.parameter_sets])
        damping = 1 / np.cosh(log_sds[:, None] - log_sds) if parameters.spec.hypothesis.pull == "symmetric" else None
        return _build_traceless_matrix(
            get_regime_components("pull_shape", regime, ALPHA_COUNT), d, LOG_ALPHA_SD, damping
        )

    entries = [compute_root_entries(regime) for regime in range(offsets[SIGMA2_COUNT])]
    roots, diffusion_fraction = (
        [builder.write_matrix(root) for root in entries],
        builder.write_matrix(_build_diagonal([1.0] * d)),
    )
    outer_factors = roots
    if parameters.has_noise_matrix:
        context = ComponentContext(marginals.parameter_sets[0].scales, resolved, 0, root_regime)
        accrued_sds = [
            parameters.spec.process.compute_accrued_variance(marginals.select_trait(context, trait)) ** 0.5
            for trait in range(d)
        ]
        log_odds_shape = _build_traceless_matrix(
            resolved["noise_shape"], d, math.sqrt(2) * parameters.spec.hypothesis.defaults.noise_sd_spread
        )
        mean_log_odds = 2 * resolved["log_noise_ratio"][0]
        log_odds = builder.write_matrix(
            log_odds_shape | {(c, c): log_odds_shape[c, c] + mean_log_odds for c in range(d)}
        )
        noise_fraction = builder.append_instruction(LOGISTIC if len(roots) == 1 else EXP, log_odds)
        builder.append_instruction(
            SANDWICH,
            builder.write_matrix(_scale_rows(entries[root_regime % len(roots)], accrued_sds)),
            noise_fraction,
            offsets[NOISE],
        )
        diffusion_fraction = (
            builder.append_instruction(COMPLEMENT, noise_fraction) if len(roots) == 1 else diffusion_fraction
        )
        if "pull_shape" in resolved and len(roots) == 1:
            # A larger eigenvalue of alpha requires a higher rate for the same accrued variance.
            decay = 2 * parameters.spec.histories.height * get_trait_values("alpha", root_regime)[0]
            power = (1 - exp(-decay) / compute_mean_decay(decay)) * 0.5
            rate_scaling = builder.append_instruction(
                EXP, builder.write_matrix(_scale_rows(compute_log_alpha_shape(root_regime), [power] * d))
            )
            outer_factors = [
                builder.append_instruction(
                    PRODUCT,
                    *(
                        (rate_scaling, roots[0])
                        if parameters.spec.hypothesis.pull == "symmetric"
                        else (roots[0], rate_scaling)
                    ),
                )
            ]
    elif parameters.spec.noisy:
        builder.write_matrix(_build_diagonal(get_trait_values("noise", 0)), offsets[NOISE])
    for regime, root in enumerate(outer_factors):
        builder.append_instruction(SANDWICH, root, diffusion_fraction, offsets[SIGMA2] + regime * d * d)

    for regime in range(0 if parameters.spec.hypothesis.pull == "shared" else offsets[ALPHA_COUNT]):
        offset, alphas = offsets[ALPHA] + regime * d * d, get_trait_values("alpha", regime)
        if parameters.spec.hypothesis.pull == "each":
            builder.write_matrix(_build_diagonal(alphas), offset)
            continue
        rotation = dict(_build_diagonal(alphas))
        if parameters.spec.hypothesis.pull == "full":
            for (r, c), z in zip(
                combinations(range(d), 2), get_regime_components("pull_twist", regime, ALPHA_COUNT), strict=True
            ):
                rotation[r, c] = z * alphas[0] * (ROTATION_SD / math.sqrt(d - 1))
                rotation[c, r] = -rotation[r, c]
        factors = (
            builder.write_matrix(rotation),
            builder.append_instruction(EXP, builder.write_matrix(compute_log_alpha_shape(regime))),
        )
        if parameters.spec.hypothesis.pull == "full":
            root = roots[regime % len(roots)]
            factors = (
                builder.append_instruction(PRODUCT, root, builder.append_instruction(PRODUCT, *factors)),
                builder.append_instruction(INVERSE, root),
            )
        builder.append_instruction(PRODUCT, *factors, offset)
    return builder
