"""A trait conditional on its predictors as a PyMC variable, for hypotheses that need a vector state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous
from pymc.logprob.abstract import _logprob
from pytensor.gradient import disconnected_type, grad_not_implemented
from pytensor.tensor.random.op import RandomVariable

from ou_pymc.kernels.binary_tree import START, Forest
from ou_pymc.kernels.lines.regression_gibbs import RegressionShiftData, allocate_state
from ou_pymc.kernels.lines.regression_messages import compute_collapsed_log_likelihood, get_shift_sds
from ou_pymc.kernels.methods import ERROR, VALUE
from ou_pymc.kernels.regression.regression_draws import simulate_traits
from ou_pymc.kernels.regression.regression_likelihood import RegressionData, compute_log_likelihood
from ou_pymc.kernels.relaxed.messages import THETA
from ou_pymc.kernels.scalar.process import THETA_SD, ProcessConfig
from ou_pymc.kernels.scalar.simulate import ProcessDraws
from ou_pymc.kernels.vector.blocks import make_static_state
from ou_pymc.pymc_ops.ops import FOREST_SIGNATURE, KernelOp, apply_rv, as_float, vectorize_op
from ou_pymc.pymc_ops.relaxed.variables import scatter_to_binary_tree

REGRESSION_SIGNATURE = f"(p),(r,n),(c,d,v),(d),(e,q,v),(j,v),{FOREST_SIGNATURE}"


@dataclass(frozen=True, eq=False)
class RegressionLayout:
    """The constant data of the distribution. `predictor_log_density(p)` is subtracted from the joint log-density."""

    likelihood_data: RegressionData
    predictor_log_density: Callable[[Any], Any]
    shift_data: RegressionShiftData | None = None  # if there are shifts
    branches: Any = None

    def get_conditioning_values(self, trait: Any, value: Any) -> list[Any]:
        return [trait.owner.inputs[2]]

    def build_likelihood_data(self, p: np.ndarray) -> Any:
        return self.shift_data or self.likelihood_data

    def standardize_sizes(self, p: np.ndarray, shifted: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Convert `sizes` to the `ShiftSizes` parameterization: intercept at the clade's pivot, in prior sds."""
        assert self.shift_data
        sizes = sizes.copy()
        sizes[:, 0] += (sizes[:, 1:] * self.shift_data.pivots[shifted]).sum(1)
        return sizes / get_shift_sds(self.shift_data, p)

    def draw(self, p: np.ndarray, forest: Forest, shift_inputs: Any, rng: np.random.Generator) -> np.ndarray:
        weights = np.exp(forest.spans[:, START, 0] - forest.spans[:, START, 0].max())
        draws = ProcessDraws.from_parameters(p[None].copy(), rng.choice(weights.size, 1, p=weights / weights.sum()))
        if self.shift_data:
            (classes, standardized, kinds), nodes, coefficient_count = (
                shift_inputs,
                self.branches.nodes,
                len(self.shift_data.line),
            )
            standardized = standardized.reshape(-1, coefficient_count)
            sizes = (
                standardized[1:]
                * get_shift_sds(self.shift_data, p)
                * (kinds[:, None] & np.minimum(np.arange(coefficient_count) + 1, 2) > 0)
            )
            sizes[:, 0] -= (sizes[:, 1:] * self.shift_data.pivots[nodes]).sum(1)
            draws.p[0, THETA] += standardized[0, 0] * p[THETA_SD]
            rates = np.column_stack([nodes, classes])[None]
            draws = draws._replace(
                nodes=nodes[None], sizes=sizes[None, :, 0].copy(), slope_shifts=sizes[None, :, 1:].copy(), rates=rates
            )
        return simulate_traits(self.likelihood_data._replace(forest=forest), draws, rng)[0]


class JointLogDensity(KernelOp):
    """The joint log-density of a trait and its latent predictors, with its gradient with respect to `p`.

    Inputs: `p`, and the arrays of a `RegressionData` and of its forest. The last settings are the state size and the
    number of tracked predictors.
    """

    gufunc_signature = f"{REGRESSION_SIGNATURE}->(),(p)"

    def get_output_types(self, *inputs: Any) -> list[Any]:
        return [pt.dscalar(), pt.dvector()]

    def infer_shape(self, node: Any, shapes: Any) -> list[tuple]:
        return [(), shapes[0]]

    def build_function(self) -> Callable:
        kind, root, regime_count, state_size, tracked_count = self.settings
        state = make_static_state(state_size)

        def compute_log_density(
            p: Any, tips: Any, columns: Any, sources: Any, measured: Any, covariates: Any,
            links: Any, spans: Any, sizes: Any,
        ) -> Any:  # fmt: skip
            forest, dp = Forest(links.copy(), spans.copy(), sizes.copy()), np.empty(p.size)
            arrays = columns.copy(), sources.copy(), measured.copy(), covariates.copy()
            likelihood_data = RegressionData(
                ProcessConfig(kind, root, regime_count),
                forest,
                tips.copy(),
                state,
                *arrays,
                tracked_count,
                np.empty((0, 0)),
            )
            return np.array(compute_log_likelihood(likelihood_data, p.copy(), dp)), dp

        return compute_log_density

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[True, True]] + [[False, False]] * 8

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        first_order = cotangents[1].type == disconnected_type
        gradient = cotangents[0] * outputs[1] if first_order else grad_not_implemented(self, 0, inputs[0])
        return [gradient, *(disconnected_type() for _ in inputs[1:])]


class CollapsedJointLogDensity(KernelOp):
    """`JointLogDensity` with the shift sizes integrated out. It has no gradient.

    Further inputs: pivots, shift kinds and rate classes. A further setting is the number of regression coefficients
    that shift.
    """

    gufunc_signature = f"{REGRESSION_SIGNATURE},(k,t),(k),(k)->()"

    def get_output_types(self, *inputs: Any) -> list[Any]:
        return [pt.dscalar()]

    def infer_shape(self, node: Any, shapes: Any) -> list[tuple]:
        return [()]

    def build_function(self) -> Callable:
        kind, root, regime_count, state_size, tracked_count, coefficient_count = self.settings
        state, augmented_state, coefficient_state = (
            make_static_state(state_size),
            make_static_state(state_size + 2 * coefficient_count - 1),
            make_static_state(coefficient_count),
        )

        def compute_log_density(
            p: Any, tips: Any, columns: Any, sources: Any, measured: Any, covariates: Any,
            links: Any, spans: Any, sizes: Any, pivots: Any, kinds: Any, classes: Any,
        ) -> Any:  # fmt: skip
            forest = Forest(links.copy(), spans.copy(), sizes.copy())
            arrays = columns.copy(), sources.copy(), measured.copy(), covariates.copy()
            likelihood_data = RegressionData(
                ProcessConfig(kind, root, regime_count),
                forest,
                tips.copy(),
                state,
                *arrays,
                tracked_count,
                np.empty((0, 0)),
            )
            shift_data = RegressionShiftData(likelihood_data, forest, augmented_state, coefficient_state, pivots.copy())
            indicators = kinds.copy(), classes.copy()
            return np.array(
                compute_collapsed_log_likelihood(
                    shift_data, p.copy(), indicators, allocate_state(shift_data, np.bool_(False))
                )
            )

        return compute_log_density


def build_joint_log_density(
    likelihood_data: RegressionData, p: Any, forest: Any = None, y: Any = None, *shifts: Any
) -> Any:
    """`shifts` is empty, or a `RegressionShiftData` followed by the shift kinds and rate classes of the binary tree."""
    tips = likelihood_data.tips if y is None else pt.as_tensor(likelihood_data.tips)[VALUE].set(y)
    arrays = likelihood_data.columns, likelihood_data.sources, likelihood_data.measured, likelihood_data.covariates
    inputs = p, tips, *arrays, *(forest or likelihood_data.forest)
    settings = *likelihood_data.process, len(likelihood_data.state), likelihood_data.tracked
    if not shifts:
        return vectorize_op(JointLogDensity(*settings))(*inputs)[0]
    return vectorize_op(CollapsedJointLogDensity(*settings, len(shifts[0].line)))(
        *inputs, shifts[0].pivots, *shifts[1:]
    )


class ConditionalTraitRV(RandomVariable):
    """Parameters: `p`; the tip errors (for their shape); a forest; optionally rate classes, shift sizes and kinds."""

    name = "given_predictors"
    dtype = "float64"
    _print_name = ("OrnsteinUhlenbeck", "\\operatorname{OrnsteinUhlenbeck}")
    __props__ = (*RandomVariable.__props__, "layout")  # type: ignore[assignment]

    def __init__(self, layout: RegressionLayout, **keywords: Any) -> None:
        self.layout = layout
        super().__init__(
            **keywords | {"signature": f"(p),(n),{FOREST_SIGNATURE}{',(b),(z),(b)' * bool(layout.shift_data)}->(n)"}
        )

    def __str__(self) -> str:
        return f"{self.name}_rv"  # PyTensor's messages would print the whole layout.

    def rng_fn(self, rng: np.random.Generator, *arguments: Any) -> np.ndarray:  # type: ignore[override]
        *params, size = arguments
        batches = [
            value.shape[: value.ndim - core_ndim] for value, core_ndim in zip(params, self.ndims_params, strict=True)
        ]
        size = np.broadcast_shapes(*batches) if size is None else size
        params = [np.broadcast_to(v, (*size, *v.shape[len(batch) :])) for v, batch in zip(params, batches, strict=True)]
        out = np.empty(params[1].shape)
        for index in np.ndindex(size):
            p, _, links, spans, sizes, *shift_inputs = (value[index].copy() for value in params)
            out[index] = self.layout.draw(p, Forest(links, spans, sizes), shift_inputs, rng)
        return out


class ConditionalTrait(Continuous):
    rv_type = ConditionalTraitRV

    @staticmethod
    def rv_op(*params: Any, layout: RegressionLayout, **keywords: Any) -> Any:  # type: ignore[override]
        return apply_rv(ConditionalTraitRV(layout), *params, **keywords)

    @classmethod
    def dist(cls, layout: RegressionLayout, p: Any, forest: Any, shift_inputs: Any, **keywords: Any) -> Any:
        params = [p, layout.likelihood_data.tips[ERROR], *(forest or layout.likelihood_data.forest), *shift_inputs]
        return super().dist(params, layout=layout, **keywords)

    def support_point(rv: Any, *params: Any) -> Any:
        return pt.zeros_like(rv)


@_logprob.register(ConditionalTraitRV)
def _logp(
    op: ConditionalTraitRV, values: Any, rng: Any, size: Any, p: Any, _: Any, *params: Any, **keywords: Any
) -> Any:
    layout, shifts = op.layout, tuple[Any, ...]()
    if layout.shift_data:
        shifts = (
            layout.shift_data,
            *(scatter_to_binary_tree(layout.branches, indicators).astype("int8") for indicators in params[:2:-2]),
        )
    return build_joint_log_density(
        layout.likelihood_data, p, params[:3], as_float(values[0]), *shifts
    ) - layout.predictor_log_density(p)
