"""The latent variables of shared shifts or jumps, and the traits conditional on them.

Arrays by branch follow the tree's nodes 1, 2, ... The size of the pool of optima and the sizes of jumps are
marginalized.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous, Discrete
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pytensor.tensor.random.op import RandomVariable

from ou_pymc.kernels.conditional.density import build_branch_draw, draw_prior_indices
from ou_pymc.kernels.conditional.state import SamplerInputs, get_theta_slice
from ou_pymc.kernels.relaxed.branches import Branches
from ou_pymc.kernels.scalar.process import FREE
from ou_pymc.kernels.traits.multivariate_data import NOISE, SHIFT_SCALES, SIGMA2, TRAIT_COUNT, MultivariateData
from ou_pymc.kernels.traits.multivariate_draws import simulate_traits
from ou_pymc.phylo import Tree
from ou_pymc.pymc_ops.multivariate import LoopedRV, TraitsLayout
from ou_pymc.pymc_ops.ops import apply_rv, as_float, vectorize_op
from ou_pymc.pymc_ops.optima.ops import DRAW_SIGNATURE, ApplyMatrixTape, ConditionalLogDensity, LogIndexPrior
from ou_pymc.pymc_ops.relaxed.variables import RateClasses, RateClassesRV, ShiftIndicators, ShiftIndicatorsRV


class SharedIndicatorsRV(ShiftIndicatorsRV):
    name = "shared_indicators"


class SharedIndicators(ShiftIndicators):
    """`ShiftIndicators` that `OptimaStep` samples."""

    rv_op = SharedIndicatorsRV()


class SharedRateClassesRV(RateClassesRV):
    name = "shared_rate_classes"


class SharedRateClasses(RateClasses):
    """`RateClasses` that `OptimaStep` samples."""

    rv_op = SharedRateClassesRV()


class OptimumIndicesRV(LoopedRV):
    """Parameters: each branch's shift indicator and parent node, and the possible sizes of the pool."""

    name = "optimum_indices"
    signature = "(b),(b),(k)->(b)"
    dtype = "int64"
    _print_name = ("OptimumIndices", "\\operatorname{OptimumIndices}")

    def draw_value(self, rng: np.random.Generator, *params: np.ndarray) -> np.ndarray:
        shifts, parents, pool_sizes = params
        return draw_prior_indices(shifts, parents, pool_sizes, rng)


class OptimumIndices(Discrete):
    """The index of each branch's optimum, numbered in order of first occurrence. The root has index 0."""

    rv_op = OptimumIndicesRV()

    @classmethod
    def dist(cls, shifts: Any, tree: Tree, pool_sizes: np.ndarray, **keywords: Any) -> Any:
        return super().dist([shifts, tree.parent[1:].astype(np.int64), pool_sizes], **keywords)

    def support_point(rv: Any, size: Any, shifts: Any, *others: Any) -> Any:
        return pt.zeros_like(rv)

    def logp(value: Any, *params: Any) -> Any:
        return vectorize_op(LogIndexPrior())(value, *params)


def _find_used_rows(optimum_indices: Any) -> Any:
    """Return a mask of the rows of `Optima` that the root or a branch uses."""
    return pt.arange(optimum_indices.shape[-1] + 1) <= optimum_indices.max(-1, keepdims=True)


class OptimaRV(LoopedRV):
    """Parameters: the mean and covariance of an optimum, the optimum indices, and the scales of `EffectTransform`."""

    name = "optima"
    signature = "(d),(d,d),(b),(s)->(z,d)"
    dtype = "float64"
    _print_name = ("Optima", "\\operatorname{Optima}")

    def _supp_shape_from_params(self, dist_params: Any, param_shapes: Any = None) -> tuple:
        mean_shape, _, index_shape, _ = param_shapes or [param.shape for param in dist_params]
        return index_shape[-1] + 1, mean_shape[-1]

    def draw_value(self, rng: np.random.Generator, *params: np.ndarray) -> np.ndarray:
        mean, covariance, indices, _ = params
        optima = rng.multivariate_normal(mean, covariance, indices.max() + 1, method="cholesky")
        return np.pad(optima, ((0, indices.size + 1 - len(optima)), (0, 0)))


class Optima(Continuous):
    """Independent normal optima, in a matrix with a row for each node. Unused rows are 0 and have no density."""

    rv_op = OptimaRV()

    @classmethod
    def dist(cls, mean: Any, covariance: Any, optimum_indices: Any, scales: Any, **keywords: Any) -> Any:
        return super().dist([mean, covariance, optimum_indices, scales], **keywords)

    def support_point(rv: Any, size: Any, mean: Any, covariance: Any, indices: Any, scales: Any) -> Any:
        return pt.broadcast_to(_find_used_rows(indices)[..., None] * mean[..., None, :], rv.shape)

    def logp(value: Any, mean: Any, covariance: Any, indices: Any, scales: Any) -> Any:
        log_densities = pm.MvNormal.logp(value, mean[..., None, :], covariance[..., None, :, :])
        return pt.where(_find_used_rows(indices), log_densities, 0.0).sum(-1)


class EffectTransform(Transform):
    """Map the optima to their effects on the tips, which the data determine whatever alpha is.

    Row 0 is `scales[0]` times the root optimum's deviation from its mean. Each other row is `scales[1]` times the
    optimum's difference from the root's. With the optima themselves fixed, NUTS could hardly move alpha.
    """

    name = "effect"
    ndim_supp = 2

    def forward(self, value: Any, *inputs: Any) -> Any:
        *_, mean, _, indices, scales = inputs
        effects = (value - value[..., 0, None, :]) * scales[..., 1, None, None]
        root_effect = (value[..., 0, :] - mean) * scales[..., 0, None]
        return _find_used_rows(indices)[..., None] * effects[..., 0, :].set(root_effect)

    def backward(self, value: Any, *inputs: Any) -> Any:
        *_, mean, _, indices, scales = inputs
        differences = value[..., 0, :].set(0.0) / scales[..., 1, None, None]
        root_optimum = mean + value[..., 0, :] / scales[..., 0, None]
        return _find_used_rows(indices)[..., None] * (root_optimum[..., None, :] + differences)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        *_, indices, scales = inputs
        return -(pt.log(scales[..., 0]) + pt.log(scales[..., 1]) * indices.max(-1)) * value.shape[-1]


def add_optimum_variables(
    data: MultivariateData, tree: Tree, pool_sizes: np.ndarray, p: Any, separation: Any, shifts: Any
) -> tuple[Any, Any]:
    """Add `Optima` and `OptimumIndices` to the current PyMC model, and return them."""
    offsets, d = data.offsets.tolist(), int(data.offsets[TRAIT_COUNT])
    q: Any = ApplyMatrixTape(d)(p, data.matrix_tape)
    sigma2, noise = (q[offsets[matrix] : offsets[matrix] + d * d].reshape((d, d)) for matrix in (SIGMA2, NOISE))
    sigma2_weight, noise_weight = p[offsets[SHIFT_SCALES]], p[offsets[SHIFT_SCALES] + 1]
    covariance = sigma2_weight * sigma2 + noise_weight * noise
    adapted_fraction = separation / pt.sqrt(noise_weight)  # of the distance to an optimum, in one tree height
    indices = OptimumIndices("optimum_index", shifts, tree, pool_sizes, dims="branch")
    pm.Deterministic("n_optima", indices.max() + 1)
    pm.modelcontext(None).add_coord("optimum_row", np.arange(tree.num_nodes))
    optima = Optima(
        "optimum",
        p[get_theta_slice(data)],
        (covariance + covariance.T) / 2,
        indices,
        pt.stack([adapted_fraction if data.process.root == FREE else as_float(1), adapted_fraction]),
        default_transform=EffectTransform(),
        dims=("optimum_row", "trait"),
    )
    return optima, indices


@dataclass(frozen=True, eq=False)
class SharedLayout(TraitsLayout):
    _: KW_ONLY
    sampler_inputs: SamplerInputs

    @property
    def branches(self) -> Branches:
        return self.sampler_inputs.config.branches


class ShiftedTraitsRV(LoopedRV):
    """Parameters: those of `DRAW_SIGNATURE`. With no rows of optima, the shifts are jumps."""

    name = "shifted_traits"
    signature = f"{DRAW_SIGNATURE}->(n,d)"
    dtype = "float64"
    _print_name = ("ShiftedTraits", "\\operatorname{ShiftedTraits}")
    __props__ = (*RandomVariable.__props__, "layout")  # type: ignore[assignment]

    def __init__(self, layout: SharedLayout, **keywords: Any) -> None:
        self.layout = layout
        super().__init__(**keywords)

    def _supp_shape_from_params(self, dist_params: Any, param_shapes: Any = None) -> tuple:
        return self.layout.present.shape

    def draw_value(self, rng: np.random.Generator, *params: np.ndarray) -> np.ndarray:
        draw = build_branch_draw(self.layout.branches.nodes, *params)
        return simulate_traits(self.layout.likelihood_data, draw, rng)[0]


@_logprob.register(ShiftedTraitsRV)
def _logp(op: ShiftedTraitsRV, values: Any, rng: Any, size: Any, *params: Any, **keywords: Any) -> Any:
    layout, (process, forest, _, offsets, matrix_tape, state) = op.layout, op.layout.likelihood_data
    density_op = vectorize_op(ConditionalLogDensity(*process, 0 if state is None else len(state)))
    tips = layout.build_tip_table(as_float(values[0]), layout.present)
    return density_op(*params, layout.branches.nodes, tips, offsets, matrix_tape, *forest)[0]


class ShiftedTraitValues(Continuous):
    """The distribution of the (tips, traits) values, conditional on the shifts or jumps and the rate classes."""

    rv_type = ShiftedTraitsRV

    @staticmethod
    def rv_op(*params: Any, layout: SharedLayout, **keywords: Any) -> Any:  # type: ignore[override]
        return apply_rv(ShiftedTraitsRV(layout), *params, **keywords)

    @classmethod
    def dist(cls, layout: SharedLayout, *params: Any, **keywords: Any) -> Any:  # type: ignore[override]
        return super().dist(list(params), layout=layout, **keywords)

    def support_point(rv: Any, *params: Any) -> Any:
        return pt.zeros_like(rv)
