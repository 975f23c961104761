"""The Ops of the model with shared shifts or jumps."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type, grad_not_implemented

from ou_pymc.kernels.binary_tree import Forest
from ou_pymc.kernels.conditional.density import build_branch_draw, compute_draw_log_density, compute_log_index_prior
from ou_pymc.kernels.scalar.process import ProcessConfig
from ou_pymc.kernels.traits.matrix_algebra import apply_matrix_tape, backpropagate_matrix_tape
from ou_pymc.kernels.traits.multivariate_data import MultivariateData
from ou_pymc.kernels.vector.blocks import make_dynamic_state, make_null_state
from ou_pymc.pymc_ops.ops import FOREST_SIGNATURE, KernelOp

DRAW_SIGNATURE = "(p),(z,d),(b),(b),(b)"  # `p`, the optima, and each branch's optimum index, shift and rate class


class ConditionalLogDensity(KernelOp):
    """`VectorLogDensity` given the latent variables, with its gradients with respect to `p` and to the optima.

    Inputs: those of `DRAW_SIGNATURE`, the branches' binary tree nodes, and the arrays of a `MultivariateData`.
    """

    gufunc_signature = f"{DRAW_SIGNATURE},(b),(r,n),(c),(o,w),{FOREST_SIGNATURE}->(),(p),(z,d)"

    def get_output_types(self, *inputs: Any) -> list[Any]:
        return [pt.dscalar(), pt.dvector(), pt.dmatrix()]

    def infer_shape(self, node: Any, shapes: Any) -> list[tuple]:
        return [(), shapes[0], shapes[1]]

    def build_function(self) -> Callable:
        kind, root, regime_count, state_size = self.settings
        make_state = make_dynamic_state if state_size else make_null_state

        def compute_log_density(
            p: Any, optima: Any, indices: Any, shifts: Any, classes: Any, nodes: Any,
            tips: Any, offsets: Any, matrix_tape: Any, links: Any, spans: Any, sizes: Any,
        ) -> tuple:  # fmt: skip
            process, forest = ProcessConfig(kind, root, regime_count), Forest(links.copy(), spans.copy(), sizes.copy())
            data = MultivariateData(
                process, forest, tips.copy(), offsets.copy(), matrix_tape.copy(), make_state(state_size)
            )
            draw = build_branch_draw(
                nodes.copy(), p.copy(), optima.copy(), indices.copy(), shifts.copy(), classes.copy()
            )
            value, dp, d_optima = compute_draw_log_density(data, draw)
            return np.array(value), dp, d_optima

        return compute_log_density

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[index < 2] * 3 for index in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        is_first_order = all(cotangent.type == disconnected_type for cotangent in cotangents[1:])
        gradients = [
            cotangents[0] * outputs[i + 1] if is_first_order else grad_not_implemented(self, i, inputs[i])
            for i in range(2)
        ]
        return [*gradients, *(disconnected_type() for _ in inputs[2:])]


class LogIndexPrior(KernelOp):
    gufunc_signature = "(b),(b),(b),(k)->()"

    def get_output_types(self, *inputs: Any) -> list[Any]:
        return [pt.dscalar()]

    def build_function(self) -> Callable:
        def compute_log_density(indices: Any, shifts: Any, parents: Any, pool_sizes: Any) -> Any:
            return np.array(compute_log_index_prior(indices.copy(), shifts.copy(), parents.copy(), pool_sizes.copy()))

        return compute_log_density


class ApplyMatrixTape(KernelOp):
    """Return `p` with the derived matrices of a tape. The only setting is the trait count."""

    gufunc_signature = "(p),(o,w)->(p)"

    def get_output_types(self, *inputs: Any) -> list[Any]:
        return [pt.dvector()]

    def infer_shape(self, node: Any, shapes: Any) -> list[tuple]:
        return [shapes[0]]

    def build_function(self) -> Callable:
        (trait_count,) = self.settings

        def apply_tape(p: Any, matrix_tape: Any) -> Any:
            return apply_matrix_tape(matrix_tape.copy(), trait_count, p.copy())

        return apply_tape

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[True], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [BackpropagateMatrixTape(*self.settings)(outputs[0], cotangents[0], inputs[1]), disconnected_type()]


class BackpropagateMatrixTape(KernelOp):
    """The pullback of `ApplyMatrixTape`. The cotangent of a symmetric matrix must be symmetric."""

    gufunc_signature = "(p),(p),(o,w)->(p)"

    def get_output_types(self, *inputs: Any) -> list[Any]:
        return [pt.dvector()]

    def build_function(self) -> Callable:
        (trait_count,) = self.settings

        def backpropagate_tape(q: Any, dq: Any, matrix_tape: Any) -> Any:
            dp = dq.copy()
            backpropagate_matrix_tape(matrix_tape.copy(), trait_count, q.copy(), dp)
            return dp

        return backpropagate_tape
