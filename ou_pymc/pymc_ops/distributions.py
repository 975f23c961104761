"""The distribution of a trait at the tips of a tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Continuous, SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import normalize_rng_param
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.utils import normalize_size_param

from ou_pymc.errors import InputError
from ou_pymc.kernels.binary_tree import Forest
from ou_pymc.kernels.methods import ERROR, PREDICTORS, VALUE
from ou_pymc.kernels.scalar.likelihood import LikelihoodData
from ou_pymc.kernels.scalar.process import DIFFUSION, SHIFT_SD, ProcessConfig, get_parameter_indices
from ou_pymc.layout import build_forest, get_root_code, paint_by_segment, paint_single_regime
from ou_pymc.phylo import Painting, as_tree
from ou_pymc.pymc_ops.arguments import build_parameter_vector, prepare_tip_arguments, split_observed
from ou_pymc.pymc_ops.labels import require_dims_order
from ou_pymc.pymc_ops.ops import FOREST_SIGNATURE, LogDensity, SimulateTips, as_float, vectorize_op
from ou_pymc.separation import require_distinct_tips


@dataclass(frozen=True, eq=False)
class TipLayout:
    """The constant data of a distribution over the tips."""

    process: ProcessConfig
    forest: Forest
    observed_mask: np.ndarray  # boolean, (tips,): True where the tip has a value
    painting: Painting | None = None  # the user's painting, or a single regime
    by_branch: bool = False  # whether the kernels have a regime for each segment of the painting
    branches: Any = None  # the branches on which shifts are allowed

    def select_observed(self, by_tip: Any) -> Any:
        return by_tip if self.observed_mask.all() else by_tip[..., np.flatnonzero(self.observed_mask)]

    def get_conditioning_values(self, trait: Any, value: Any) -> list[Any]:
        """Return the tensors that a step method conditions on: the arguments of `build_likelihood_data`."""
        p, offset, error_variance = trait.owner.inputs[2:5]
        return [p, value - self.select_observed(offset), self.select_observed(error_variance)]

    def build_likelihood_data(self, p: np.ndarray, y: np.ndarray, error_variance: np.ndarray) -> LikelihoodData:
        tips = np.zeros((PREDICTORS, y.size))
        tips[VALUE], tips[ERROR] = y, error_variance
        return LikelihoodData(self.process, self.forest, tips)

    def standardize_sizes(self, p: np.ndarray, shifted: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Convert `sizes` to the parameterization of `ShiftSizes`: units of the prior sd."""
        return sizes / p[SHIFT_SD]


class TipValuesRV(SymbolicRandomVariable):
    """Parameters: the kernels' vector `p`, each tip's mean offset and error variance, and the arrays of a forest."""

    name = "ornstein_uhlenbeck"
    extended_signature = f"[rng],[size],(p),(t),(t),{FOREST_SIGNATURE}->[rng],(n)"
    _print_name = ("OrnsteinUhlenbeck", "\\operatorname{OrnsteinUhlenbeck}")

    def __init__(self, *arguments: Any, layout: TipLayout, **keywords: Any) -> None:
        self.layout = layout
        super().__init__(*arguments, **keywords)

    @staticmethod
    def shifts(params: Sequence[Any], layout: TipLayout, normals: Any) -> tuple[Any, Any]:
        """Return the optimum shift and the rate class at each node, given one standard normal per node."""
        return pt.zeros_like(normals), pt.zeros_like(normals, "int8")

    @classmethod
    def rv_op(cls, *params: Any, layout: TipLayout, size: Any = None, rng: Any = None) -> Any:
        outer = [normalize_rng_param(rng), normalize_size_param(size), *map(pt.as_tensor, params)]
        inner = [item.type() for item in outer]
        rng, size, p, offset, error_variance, links, spans, sizes, *others = inner
        offset, error_variance = layout.select_observed(offset), layout.select_observed(error_variance)
        if rv_size_is_none(outer[1]):
            size = implicit_size_from_params(p, offset, error_variance, *others, ndims_params=[1] * (3 + len(others)))
        rng, member_uniform = pt.random.uniform(size=size, rng=rng, return_next_rng=True)
        rng, normals = pt.random.normal(size=(2, *size, links.shape[-1]), rng=rng, return_next_rng=True)
        rng, base = pt.random.normal(
            offset,
            pt.sqrt(error_variance),
            size=(*size, int(layout.observed_mask.sum())),
            rng=rng,
            return_next_rng=True,
        )
        shifts = cls.shifts(inner[2:], layout, normals[1])
        tips = vectorize_op(SimulateTips(*layout.process))(
            base, p, normals[0], *shifts, member_uniform, links, spans, sizes
        )
        return cls(inputs=inner, outputs=[rng, tips], layout=layout)(*outer)

    def rebuild_rv(self, *params: Any, **keywords: Any) -> Any:
        return self.rv_op(*params, layout=self.layout, **keywords)


@_logprob.register(TipValuesRV)
def _tips_logp(op: TipValuesRV, values: Any, rng: Any, size: Any, *params: Any, **keywords: Any) -> Any:
    (p, offset, error_variance, *forest), process = params, op.layout.process
    y, error_variance = (
        as_float(values[0]) - op.layout.select_observed(offset),
        op.layout.select_observed(error_variance),
    )
    needs_tip_gradient = not all(isinstance(source, Constant) for source in graph_inputs([y, error_variance]))
    value = vectorize_op(LogDensity(*process, needs_tip_gradient))(p, y, error_variance, *forest)[0]
    rates = p[
        ...,
        get_parameter_indices("alpha", process.regimes).start : get_parameter_indices("sigma2", process.regimes).stop,
    ]
    return check_parameters(value, rates >= 0, msg="alpha, sigma2 >= 0")


@_support_point.register(TipValuesRV)
def _tips_support_point(op: TipValuesRV, rv: Any, rng: Any, size: Any, *params: Any) -> Any:
    p, offset, _, *forest = params[:6]
    zeros = pt.zeros(forest[0].shape[-1], dtype="float64")
    zero_inputs = zeros, zeros, zeros.astype("int8"), as_float(0)
    mean = vectorize_op(SimulateTips(*op.layout.process))(op.layout.select_observed(offset), p, *zero_inputs, *forest)
    return pt.broadcast_to(mean, rv.shape)


class TipValues(Continuous):
    """The distribution of the tip values, parameterized by the kernels' arrays."""

    rv_type = TipValuesRV
    rv_op = TipValuesRV.rv_op

    @classmethod
    def dist(
        cls, layout: TipLayout, p: Any, offset: Any, error_variance: Any, forest: Any = None, **keywords: Any
    ) -> Any:
        return super().dist(
            [p, as_float(offset), as_float(error_variance), *(forest or layout.forest)], layout=layout, **keywords
        )


class TreeDistribution(Continuous):
    """A distribution whose first argument is a tree, and whose observed values are matched to its tips."""

    def __new__(cls, name: str, tree: Any, *, observed: Any = None, **keywords: Any) -> Any:
        tree = as_tree(tree)
        observed, observed_mask = split_observed(tree, observed)
        require_dims_order(keywords.get("dims"), -1, list(compress(tree.tips, observed_mask)))
        if isinstance(observed, np.ndarray) and observed.ndim == 1 and keywords.get("se") is None:
            values = np.full(tree.num_tips, np.nan)
            values[observed_mask] = observed
            require_distinct_tips(tree, observed_mask, False, "Give se, or drop the latter.", values)
        return super().__new__(cls, name, tree, observed=observed, observed_mask=observed_mask, **keywords)


class OrnsteinUhlenbeck(TreeDistribution):
    """The values of a trait at the tips of a tree under dX = alpha (theta - X) dt + sigma dW.

    A multivariate normal, evaluated in time linear in the tips. It may be observed or latent. Species and regimes are
    matched by label in a dict, a Series, a DataArray, or a variable with `dims` such as `pm.Data`.

    Parameters
    ----------
    tree : a `Tree`, a path or a DendroPy tree. Values are in the order of `tree.tips`.
    alpha, sigma2, theta : numbers or tensors. With a painting, each may be `{regime: value}` or have a last
        axis in the order of `painting.regimes`. A last axis of length `tree.num_nodes - 1` gives a value for
        each branch, in the order of the nodes 1, 2, ... below them; the root then takes the mean of its child
        branches. One of length `tree.num_nodes` starts with the root's. Other axes are batches. `alpha=0`
        with a free root is BM.
    painting : the regimes on the tree.
    root : "stationary", "optimum", or "free" with the root state `x0`.
    se, offset : a standard error, and an addition to the mean such as a regression term: one for all
        species, one a tip, or labelled by species.
    observed : labelled by species, or one value a tip. Species without a value are integrated out, and the
        variable then holds only the others.
    """

    rv_type = TipValuesRV

    @classmethod
    def dist(  # type: ignore[override]
        cls,
        tree: Any,
        *,
        alpha: Any,
        sigma2: Any,
        theta: Any,
        painting: Painting | None = None,
        root: str = "stationary",
        x0: Any = None,
        se: Any = None,
        offset: Any = None,
        observed_mask: np.ndarray | None = None,
        **keywords: Any,
    ) -> Any:
        tree = as_tree(tree)
        observed_mask = np.ones(tree.num_tips, bool) if observed_mask is None else observed_mask
        offset, error_variance = prepare_tip_arguments(tree, observed_mask, root, x0, se, offset)
        if not isinstance(painting, Painting | None):
            raise InputError("painting must be a Painting. Get one from data.paint(column) or ou.read_painting.")
        painting = paint_single_regime(tree) if painting is None else painting.on(tree)
        p, by_branch = build_parameter_vector(painting, (alpha, sigma2, theta), {} if x0 is None else {"x0": x0})
        history = paint_by_segment(painting) if by_branch else painting
        process = ProcessConfig(DIFFUSION, get_root_code(root), len(history.regimes))
        forest = build_forest([history], history.regimes, tree.tips, observed_mask)[0]
        return TipValues.dist(
            TipLayout(process, forest, observed_mask, painting, by_branch), p, offset, error_variance, **keywords
        )
