"""The kernels as PyTensor Ops: differentiable, batched by Blockwise, and cached on disk."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type, grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.utils import _parse_gufunc_signature

from ou_pymc.compilation.digests import compute_source_digest
from ou_pymc.errors import InputError
from ou_pymc.kernels.binary_tree import START, Forest
from ou_pymc.kernels.methods import ERROR, PREDICTORS, VALUE
from ou_pymc.kernels.relaxed.messages import allocate_state, compute_collapsed_log_likelihood
from ou_pymc.kernels.scalar.dense import compute_covariance
from ou_pymc.kernels.scalar.likelihood import LikelihoodData, compute_forest_log_density
from ou_pymc.kernels.scalar.process import STATIONARY, ProcessConfig
from ou_pymc.kernels.scalar.simulate import ProcessDraws, simulate_tips
from ou_pymc.layout import get_root_code
from ou_pymc.phylo import as_tree
from ou_pymc.pymc_ops.backends import register_jax_error

FOREST_SIGNATURE = "(m,l,k),(m,s,k),(m)"


class KernelOp(Op):
    """An Op defined by one function, which `perform` calls from Python and the Numba backend compiles."""

    __props__ = ("settings",)
    gufunc_signature: str

    def __init__(self, *settings: int) -> None:
        self.settings = tuple(map(int, settings))

    def build_function(self) -> Callable:
        raise NotImplementedError

    def get_output_types(self, *inputs: Any) -> list[Any]:
        raise NotImplementedError

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor(item) for item in inputs]
        ranks = [len(core) for core in _parse_gufunc_signature(self.gufunc_signature)[0]]
        if [tensor.ndim for tensor in tensors] != ranks:
            raise TypeError(f"{type(self).__name__} takes arrays of shapes {self.gufunc_signature.split('->')[0]}.")
        return Apply(self, tensors, self.get_output_types(*tensors))

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        results = self.build_function()(*inputs)
        for storage, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
            storage[0] = result

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [grad_not_implemented(self, i, item) for i, item in enumerate(inputs)]


@register_funcify_and_cache_key(KernelOp)
def _compile_kernel_op(op: KernelOp, node: Apply, **keywords: Any) -> tuple[Callable, str]:
    # PyTensor's default cache key ignores the source, so it would reuse stale code after a kernel is edited.
    return numba_njit(
        op.build_function()
    ), f"{type(op).__name__}{op.settings}{compute_source_digest(type(op).__module__)}"


register_jax_error(KernelOp)


class LogDensity(KernelOp):
    """The multivariate normal log-density of the tips in linear time, with its gradient as further outputs.

    Inputs: the parameter vector, the tips' values and error variances, and the three arrays of a forest. The last
    setting says whether to compute the gradient with respect to those values and variances.
    """

    gufunc_signature = f"(p),(n),(n),{FOREST_SIGNATURE}->(),(p),(t,u)"

    def get_output_types(self, p: Any, y: Any, *others: Any) -> list[Any]:
        return [pt.dscalar(), pt.dvector(), pt.dmatrix()]

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple]:
        return [(), shapes[0], (2, shapes[1][0] * self.settings[-1])]

    def build_function(self) -> Callable:
        kind, root, regime_count, needs_tip_gradient = self.settings

        def compute_log_density(p: Any, y: Any, error_variance: Any, links: Any, spans: Any, sizes: Any) -> tuple:
            dp, d_tips = np.empty(p.size), np.empty((2, y.size * needs_tip_gradient))
            forest = Forest(links, spans, sizes)
            value = compute_forest_log_density(
                ProcessConfig(kind, root, regime_count), forest, p, y, error_variance, dp, d_tips
            )
            return np.array(value), dp, d_tips

        return compute_log_density

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True] * 3] * 3 + [[False] * 3] * 3

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        (_, dp, d_tips), (cotangent, *second_order) = outputs, cotangents
        disconnected = [disconnected_type() for _ in range(3)]
        if any(item.type != disconnected_type for item in second_order):
            return [grad_not_implemented(self, i, inputs[i]) for i in range(3)] + disconnected
        tips = [
            cotangent * d_tips[row] if self.settings[-1] else grad_not_implemented(self, row + 1, inputs[row + 1])
            for row in (0, 1)
        ]
        return [cotangent * dp, *tips, *disconnected]


class CollapsedLogDensity(KernelOp):
    """`LogDensity` with the shift sizes integrated out. It has no gradient.

    Two further inputs give the shift indicator and the rate class of each node of the binary tree.
    """

    gufunc_signature = f"(p),(n),(n),{FOREST_SIGNATURE},(k),(k)->()"

    def get_output_types(self, *inputs: Any) -> list[Any]:
        return [pt.dscalar()]

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple]:
        return [()]

    def build_function(self) -> Callable:
        kind, root, regime_count = self.settings

        def compute_log_density(
            p: Any, y: Any, error_variance: Any, links: Any, spans: Any, sizes: Any, shifted: Any, classes: Any
        ) -> Any:
            tips = np.zeros((PREDICTORS, y.size))
            for i in range(y.size):
                tips[VALUE, i], tips[ERROR, i] = y[i], error_variance[i]
            likelihood_data = LikelihoodData(
                ProcessConfig(kind, root, regime_count), Forest(links.copy(), spans.copy(), sizes.copy()), tips
            )
            indicators, state = (shifted.copy(), classes.copy()), allocate_state(likelihood_data, np.bool_(False))
            return np.array(compute_collapsed_log_likelihood(likelihood_data, p.copy(), indicators, state))

        return compute_log_density


class SimulateTips(KernelOp):
    """Simulate the tip values and add them to `base`.

    Each node has a standard normal, an optimum shift and a rate class. A uniform variate selects the forest member, in
    proportion to the members' weights.
    """

    gufunc_signature = f"(n),(p),(k),(k),(k),(),{FOREST_SIGNATURE}->(n)"

    def get_output_types(self, base: Any, *others: Any) -> list[Any]:
        return [pt.tensor(dtype="float64", shape=base.type.shape)]

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple]:
        return [shapes[0]]

    def build_function(self) -> Callable:
        kind, root, regime_count = self.settings

        def simulate(
            base: Any,
            p: Any,
            normals: Any,
            shifts: Any,
            classes: Any,
            member_uniform: Any,
            links: Any,
            spans: Any,
            sizes: Any,
        ) -> Any:
            cumulative_weights = np.cumsum(np.exp(spans[:, START, 0] - spans[:, START, 0].max()))
            member = np.sum(cumulative_weights[:-1] < member_uniform.item() * cumulative_weights[-1])
            nodes, rates = np.arange(sizes[member]), np.empty((1, sizes[member], 2), np.int64)
            rates[0, :, 0], rates[0, :, 1] = nodes, classes[: nodes.size]
            changes = (
                nodes.reshape(1, -1),
                np.empty((1, 0), np.int64),
                shifts.copy().reshape(1, -1),
                np.empty((1, 0, 0)),
            )
            draws = ProcessDraws(p.copy().reshape(1, -1), np.full(1, member), *changes, rates, np.empty((1, 0, 4)))
            forest, out = Forest(links.copy(), spans.copy(), sizes.copy()), np.empty(base.size)
            simulate_tips(ProcessConfig(kind, root, regime_count), forest, draws, 0, normals.copy(), out)
            return out + base

        return simulate


class UnitCovariance(KernelOp):
    """The dense covariance at sigma2 = 1, and its derivative with respect to alpha."""

    gufunc_signature = "(),(n),(s)->(n,n),(n,n)"

    def get_output_types(self, alpha: Any, depth: Any, splits: Any) -> list[Any]:
        return [pt.tensor(dtype="float64", shape=depth.type.shape * 2) for _ in range(2)]

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple]:
        return [(shapes[1][0], shapes[1][0])] * 2

    def build_function(self) -> Callable:
        stationary = bool(self.settings[0])

        def compute_matrices(alpha: Any, depth: Any, splits: Any) -> tuple:
            return compute_covariance(alpha.item(), depth.copy(), splits.copy(), stationary)

        return compute_matrices

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True, True], [False, False], [False, False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        first_order = cotangents[1].type == disconnected_type
        d_alpha = (cotangents[0] * outputs[1]).sum() if first_order else grad_not_implemented(self, 0, inputs[0])
        return [d_alpha, disconnected_type(), disconnected_type()]


@cache
def vectorize_op(op: KernelOp) -> Any:
    return Blockwise(op)


def apply_rv(op: Any, *params: Any, rng: Any = None, **keywords: Any) -> Any:
    """Apply a random Op that is instantiated per distribution, handling `rng` as PyMC does for its built-in Ops."""
    return op(*params, rng=pt.random.shared_rng(seed=None) if rng is None else rng, return_next_rng=True, **keywords)[1]


def as_float(value: Any) -> Any:
    return pt.as_tensor(np.float64(value) if isinstance(value, int | float) else value).astype("float64")


class OUCovariance:
    """The tips' covariance under OU as a dense matrix, in the order of `tree.tips`.

    Call it with `alpha` and `sigma2`, which may have batch dimensions, and pass the result to `pm.MvNormal`
    or `pm.MvStudentT`. A root that is not stationary is fixed; with it, `alpha=0` gives Brownian motion.
    """

    MAX_TIPS = 20_000

    def __init__(self, tree: Any, root: str = "stationary") -> None:
        tree, stationary = as_tree(tree), get_root_code(root) == STATIONARY
        if tree.num_tips > self.MAX_TIPS:
            raise InputError(f"A dense matrix is limited to {self.MAX_TIPS:,} tips. Use OrnsteinUhlenbeck.")
        self.op = vectorize_op(UnitCovariance(stationary))
        self.depth = tree.depth[tree.tip_nodes]
        # In preorder, the parent of the node after a tip is the MRCA of that tip and the next tip.
        self.splits = tree.depth[tree.parent[tree.tip_nodes[:-1] + 1]]

    def __call__(self, alpha: Any, sigma2: Any) -> Any:
        return as_float(sigma2)[..., None, None] * self.op(as_float(alpha), self.depth, self.splits)[0]
