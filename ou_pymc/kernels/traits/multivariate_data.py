"""Data and shared steps of the multivariate kernels for dX = alpha (theta - X) dt + dW."""

from typing import Any, NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import inline, kernel, to_signed
from ou_pymc.kernels.binary_tree import REGIME, Forest
from ou_pymc.kernels.scalar import process as scalar
from ou_pymc.kernels.scalar.gaussian_tree import S, V, allocate_workspace
from ou_pymc.kernels.scalar.process import ProcessConfig, add_gradient, fill_transitions

# Indices into `offsets`. The first four entries are counts: traits, rows of alpha (1 if it is a shared scalar), alphas
# and rate matrices (each 1, or one per regime).
# The others are the offsets in `p` of the `ParameterMatrices` and of the expected number of shifts.
(
    TRAIT_COUNT,
    ALPHA_DIMENSION,
    ALPHA_COUNT,
    SIGMA2_COUNT,
    ALPHA,
    SIGMA2,
    NOISE,
    THETA,
    X0,
    BETA,
    SHIFT_SCALES,
    EXPECTED,
    TIP_TERMS,
) = range(13)
SCALED_VARIANCE = S  # row of `UnitModel.work`: each branch's variance, including its rate factor and its jump


class MultivariateData(NamedTuple):
    process: ProcessConfig
    forest: Forest
    tips: np.ndarray  # rows: each trait's values (NaN if missing), each trait's error variances, the predictors
    offsets: np.ndarray
    matrix_tape: np.ndarray  # operations that compute the derived matrices
    state: Any  # of the vector model, or None if the traits are independent in the eigenbasis


class ParameterMatrices(NamedTuple):
    """Views of a parameter vector, or of its gradient."""

    alpha: np.ndarray  # (alpha_count, alpha_dimension, alpha_dimension)
    sigma2: np.ndarray  # (sigma2_count, traits, traits)
    noise: np.ndarray  # (traits, traits)
    theta: np.ndarray  # (optima, traits)
    x0: np.ndarray  # (1, traits)
    beta: np.ndarray  # (predictors, traits)
    shift_scales: np.ndarray  # (2,): weights of sigma2 and noise in the covariance of an optimum or a jump
    tip_terms: np.ndarray  # additional mean offsets and error variances, (species or 0, traits, 2)


class Lineages(NamedTuple):
    """One binary tree, with the optimum, rate factor and jump indicator of each branch."""

    links: np.ndarray
    spans: np.ndarray
    size: int
    optima: np.ndarray  # each node's row of theta
    rate_factors: np.ndarray  # multiplier of each node's rate, or empty
    jumped: np.ndarray  # whether each node has a jump of unknown size, or empty


class UnitModel(NamedTuple):
    """For a scalar alpha, the scalar model with sigma2 = 1 and theta = 1."""

    p: np.ndarray
    work: np.ndarray


def compute_default_offsets(
    trait_count: int,
    regime_count: int,
    alpha_dimension: int,
    alpha_count: int,
    sigma2_count: int,
    predictor_count: int = 0,
    species_count: int = 0,
) -> tuple[np.ndarray, int]:
    """Return the `offsets` of a contiguous layout in index order, and the size of `p`."""
    block_sizes = (
        alpha_count * alpha_dimension**2,
        sigma2_count * trait_count**2,
        trait_count**2,
        regime_count * trait_count,
        trait_count,
        predictor_count * trait_count,
        2,
        1,
    )
    ends = np.cumsum([0, *block_sizes, 2 * trait_count * species_count])
    return np.array(
        [trait_count, alpha_dimension, alpha_count, sigma2_count, *ends[:-2], ends[-2] if species_count else 0]
    ), int(ends[-1])


@kernel
def view_matrices(offsets: np.ndarray, regime_count: int, tips: np.ndarray, q: np.ndarray) -> ParameterMatrices:
    d, alpha_dimension, alpha_count, sigma2_count = (
        offsets[TRAIT_COUNT],
        offsets[ALPHA_DIMENSION],
        offsets[ALPHA_COUNT],
        offsets[SIGMA2_COUNT],
    )
    predictor_count, species_count = len(tips) - 2 * d, tips.shape[1] if offsets[TIP_TERMS] else 0
    return ParameterMatrices(
        q[offsets[ALPHA] :][: alpha_count * alpha_dimension * alpha_dimension].reshape(
            alpha_count, alpha_dimension, alpha_dimension
        ),
        q[offsets[SIGMA2] :][: sigma2_count * d * d].reshape(sigma2_count, d, d),
        q[offsets[NOISE] :][: d * d].reshape(d, d),
        q[offsets[THETA] :][: regime_count * d].reshape(regime_count, d),
        q[offsets[X0] :][:d].reshape(1, d),
        q[offsets[BETA] :][: predictor_count * d].reshape(predictor_count, d),
        q[offsets[SHIFT_SCALES] :][:2],
        q[offsets[TIP_TERMS] :][: 2 * d * species_count].reshape(species_count, d, 2),
    )


@inline
def get_matrices(data: MultivariateData, q: np.ndarray) -> ParameterMatrices:
    return view_matrices(data.offsets, data.process.regimes, data.tips, q)


@inline
def replace_optima(matrices: ParameterMatrices, theta: np.ndarray) -> ParameterMatrices:
    return ParameterMatrices(
        matrices.alpha,
        matrices.sigma2,
        matrices.noise,
        theta,
        matrices.x0,
        matrices.beta,
        matrices.shift_scales,
        matrices.tip_terms,
    )


@kernel
def get_lineages(forest: Forest, k: int) -> Lineages:
    links = forest.links[k]
    return Lineages(links, forest.spans[k], forest.sizes[k], links[REGIME], np.empty(0), np.empty(0, np.int8))


@inline
def get_matrix_index(matrices: np.ndarray, lineages: Lineages, node: int) -> int:
    """Return the index of the branch above `node` into `matrices`, the stack of alphas or of rate matrices."""
    return to_signed(lineages.links[REGIME, node]) if len(matrices) > 1 else 0


@kernel
def compute_tip_terms(tips: np.ndarray, matrices: ParameterMatrices) -> np.ndarray:
    """Return each value's mean offset and error variance, with shape (2, traits, species)."""
    d = len(matrices.noise)
    terms = np.zeros((2, d, tips.shape[1]))
    for c in range(d):
        for i in range(tips.shape[1]):
            terms[1, c, i] = tips[d + c, i]
        for i in range(len(matrices.tip_terms)):
            terms[0, c, i], terms[1, c, i] = matrices.tip_terms[i, c, 0], terms[1, c, i] + matrices.tip_terms[i, c, 1]
        for j in range(len(matrices.beta)):
            for i in range(tips.shape[1]):
                terms[0, c, i] += matrices.beta[j, c] * tips[2 * d + j, i]
    return terms


@kernel
def scale_branch_variances(unit_model: UnitModel, matrices: ParameterMatrices, lineages: Lineages) -> None:
    for node in range(lineages.size):
        unit_model.work[SCALED_VARIANCE, node] = unit_model.work[V, node]
    for node in range(lineages.rate_factors.size):
        unit_model.work[SCALED_VARIANCE, node] *= lineages.rate_factors[node]
    for node in range(lineages.jumped.size):
        unit_model.work[SCALED_VARIANCE, node] += lineages.jumped[node] * matrices.shift_scales[0]


@kernel
def build_unit_model(process: ProcessConfig, matrices: ParameterMatrices, lineages: Lineages) -> UnitModel:
    p, work = np.ones(scalar.ALPHA + 3 * process.regimes), allocate_workspace(lineages.size)
    for regime in range(process.regimes):
        p[scalar.ALPHA + regime] = matrices.alpha[min(regime, len(matrices.alpha) - 1), 0, 0]
    fill_transitions(process, p, lineages.links, lineages.spans, lineages.size, work)
    scale_branch_variances(UnitModel(p, work), matrices, lineages)
    return UnitModel(p, work)


@kernel
def add_unit_gradient(
    process: ProcessConfig, lineages: Lineages, unit_model: UnitModel, d_transitions: np.ndarray, out: ParameterMatrices
) -> None:
    """Add to `out` the gradient implied by `d_transitions`, the derivatives in each branch's a, b and scaled v."""
    for node in range(lineages.jumped.size):
        out.shift_scales[0] += lineages.jumped[node] * d_transitions[2, node]
    for node in range(lineages.rate_factors.size):
        d_transitions[2, node] *= lineages.rate_factors[node]
    dp = np.zeros(unit_model.p.size)
    add_gradient(
        process, unit_model.p, lineages.links, lineages.spans, lineages.size, unit_model.work, d_transitions, 1.0, dp
    )
    for regime in range(process.regimes):
        out.alpha[min(regime, len(out.alpha) - 1), 0, 0] += dp[scalar.ALPHA + regime]
