"""Shifts in the optimum and in the rate as PyMC variables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous, Discrete
from pymc.logprob.abstract import _logprob
from pytensor.tensor.random.basic import BernoulliRV, NormalRV
from pytensor.tensor.random.op import RandomVariable

from ou_pymc.errors import InputError
from ou_pymc.kernels.relaxed.branches import Branches, draw_classes
from ou_pymc.kernels.scalar.events import CLASS_WEIGHTS
from ou_pymc.kernels.scalar.process import DIFFUSION, SHIFT_SD, THETA_SD, ProcessConfig
from ou_pymc.layout import build_branches, build_forest, get_root_code, paint_single_regime
from ou_pymc.phylo import as_tree
from ou_pymc.pymc_ops.arguments import build_parameter_vector, prepare_tip_arguments
from ou_pymc.pymc_ops.distributions import TipLayout, TipValuesRV, TreeDistribution
from ou_pymc.pymc_ops.ops import FOREST_SIGNATURE, CollapsedLogDensity, as_float, vectorize_op


class ShiftIndicatorsRV(BernoulliRV):
    name = "shift_indicators"
    _print_name = ("ShiftIndicators", "\\operatorname{ShiftIndicators}")


class ShiftIndicators(Discrete):
    """Whether each branch starts with a shift, with probability `expected` / branches.

    Branches are in the order of the tree's nodes 1, 2, ...
    """

    rv_op = ShiftIndicatorsRV()

    @classmethod
    def dist(cls, tree: Any, expected: Any, **keywords: Any) -> Any:
        branch_count = as_tree(tree).num_nodes - 1
        return super().dist([as_float(expected) * np.full(branch_count, 1 / branch_count)], **keywords)

    def support_point(rv: Any, size: Any, probability: Any) -> Any:
        return pt.zeros_like(rv)

    def logp(value: Any, probability: Any) -> Any:
        return pm.Bernoulli.logp(value, probability)


class ShiftKindsRV(RandomVariable):
    name = "shift_kinds"
    signature = "()->()"
    dtype = "int64"
    _print_name = ("ShiftKinds", "\\operatorname{ShiftKinds}")

    @classmethod
    def rng_fn(cls, rng: np.random.Generator, probability: np.ndarray, size: Any) -> np.ndarray:  # type: ignore[override]
        size = probability.shape if size is None else size
        return (rng.random(size) < probability) * rng.integers(1, 4, size)


class ShiftKinds(ShiftIndicators):
    """`ShiftIndicators` where a shift is equally likely to affect the intercept (1), the slopes (2) or both (3)."""

    rv_op = ShiftKindsRV()  # type: ignore[assignment]

    def support_point(rv: Any, size: Any, probability: Any) -> Any:
        return pt.zeros_like(rv)

    def logp(value: Any, probability: Any) -> Any:
        return pt.log(pt.where(value > 0, probability / 3, 1 - probability))


class RateClassesRV(RandomVariable):
    """Parameters: the mean shift probability, repeated for each branch, and the dispersion of that probability."""

    name = "rate_classes"
    signature = "(b),()->(b)"
    dtype = "int64"
    _print_name = ("RateClasses", "\\operatorname{RateClasses}")

    @classmethod
    def rng_fn(cls, rng: np.random.Generator, probability: np.ndarray, dispersion: Any, size: Any) -> np.ndarray:  # type: ignore[override]
        return draw_classes(probability.flat[0], dispersion.item(), (*(size or ()), probability.shape[-1]), rng)


class RateClasses(Discrete):
    """For each branch, 0 if it inherits its rate and otherwise the class that it shifts to."""

    rv_op = RateClassesRV()

    @classmethod
    def dist(cls, branches: int, probability: float, dispersion: float, **keywords: Any) -> Any:
        return super().dist([np.full(branches, probability), np.float64(dispersion)], **keywords)

    def support_point(rv: Any, size: Any, probability: Any, dispersion: Any) -> Any:
        return pt.zeros_like(rv)

    def logp(value: Any, probability: Any, dispersion: Any) -> Any:
        """Sum each branch's log-probability conditional on the shifts of the preceding branches."""
        shifted = (value > 0).astype("int64")
        conditional_probability = (1 + dispersion * (shifted.cumsum(-1) - shifted)) / (
            1 / probability + dispersion * pt.arange(value.shape[-1])
        )
        log_weights = pt.as_tensor(np.log(np.append(1, CLASS_WEIGHTS[1:])))[value].sum(-1)
        return log_weights + pt.log(pt.switch(shifted, conditional_probability, 1 - conditional_probability)).sum(-1)


class ShiftSizesRV(NormalRV):
    _print_name = ("ShiftSizes", "\\operatorname{ShiftSizes}")


class ShiftSizes(Continuous):
    """The root optimum's deviation and each branch's shift, in units of their priors' standard deviations.

    The trait's density has them integrated out, so they add nothing to it. `SizeStep` draws them from their
    conditional posterior, which is what lets posterior predictive draws use them.
    """

    rv_op = ShiftSizesRV()

    @classmethod
    def dist(cls, nodes: int, **keywords: Any) -> Any:
        return super().dist([np.zeros(nodes), np.ones(nodes)], **keywords)

    def support_point(rv: Any, *others: Any) -> Any:
        return pt.zeros_like(rv)

    def logp(value: Any, *others: Any) -> Any:
        return 0 * value


def scatter_to_binary_tree(branches: Branches, by_branch: Any) -> Any:
    zeros = pt.zeros((*by_branch.shape[:-1], branches.is_original.size), dtype=by_branch.dtype)
    return zeros[..., branches.nodes].set(by_branch)


class RelaxedRV(TipValuesRV):
    """Further parameters: the rate classes; `ShiftSizes`, or NaN to draw new sizes; and the shift indicators."""

    name = "relaxed_ornstein_uhlenbeck"
    extended_signature = f"[rng],[size],(p),(t),(t),{FOREST_SIGNATURE},(b),(z),(b)->[rng],(n)"
    _print_name = ("RelaxedOrnsteinUhlenbeck", "\\operatorname{RelaxedOrnsteinUhlenbeck}")

    @staticmethod
    def shifts(params: Sequence[Any], layout: TipLayout, normals: Any) -> tuple[Any, Any]:
        (p, *_, classes, sizes, shifted), branches = params, layout.branches
        node_sizes = scatter_to_binary_tree(branches, sizes[..., 1:])[..., 0].set(sizes[..., 0])
        is_root = np.arange(branches.is_original.size) == 0
        sds = scatter_to_binary_tree(branches, shifted) * p[..., SHIFT_SD, None] + is_root * p[..., THETA_SD, None]
        return sds * pt.where(pt.isnan(node_sizes), normals, node_sizes), scatter_to_binary_tree(
            branches, classes
        ).astype("int8")


@_logprob.register(RelaxedRV)
def _relaxed_logp(op: RelaxedRV, values: Any, rng: Any, size: Any, *params: Any, **keywords: Any) -> Any:
    (p, offset, error_variance, *forest, classes, _, shifts), layout = params, op.layout
    y = as_float(values[0]) - layout.select_observed(offset)
    indicators = (
        scatter_to_binary_tree(layout.branches, shifts).astype("int8"),
        scatter_to_binary_tree(layout.branches, classes).astype("int8"),
    )
    return vectorize_op(CollapsedLogDensity(*layout.process))(
        p, y, layout.select_observed(error_variance), *forest, *indicators
    )


class RelaxedTipValues(Continuous):
    """`TipValues` with shifts of unknown size on the branches marked in `shifts`."""

    rv_type = RelaxedRV
    rv_op = RelaxedRV.rv_op

    @classmethod
    def dist(
        cls,
        layout: TipLayout,
        p: Any,
        offset: Any,
        error_variance: Any,
        classes: Any,
        sizes: Any,
        shifts: Any,
        **keywords: Any,
    ) -> Any:
        params = [p, as_float(offset), as_float(error_variance), *layout.forest, classes, as_float(sizes), shifts]
        return super().dist(params, layout=layout, **keywords)


class RelaxedOrnsteinUhlenbeck(TreeDistribution):
    """`OrnsteinUhlenbeck` whose optimum shifts on the branches marked in `shifts`, a `ShiftIndicators`.

    The shifts' sizes are normal with standard deviation `shift_sd`, and are integrated out. So is the root
    optimum, with prior mean `theta`, if `theta_sd` is positive. When the trait is observed, the model gains a
    variable `<name>_sizes` that holds their posterior draws, so that posterior predictive draws use those.
    """

    rv_type = RelaxedRV

    def __new__(cls, name: str, tree: Any, *, observed: Any = None, **keywords: Any) -> Any:
        tree = as_tree(tree)
        if np.ndim(observed) == 1 or isinstance(observed, dict):
            keywords["sizes"] = ShiftSizes(f"{name}_sizes", tree.num_nodes)
        return super().__new__(cls, name, tree, observed=observed, **keywords)

    @classmethod
    def dist(  # type: ignore[override]
        cls,
        tree: Any,
        *,
        shifts: Any,
        alpha: Any,
        sigma2: Any,
        theta: Any,
        shift_sd: Any,
        theta_sd: Any = 0,
        root: str = "stationary",
        x0: Any = None,
        se: Any = None,
        offset: Any = None,
        observed_mask: np.ndarray | None = None,
        sizes: Any = None,
        **keywords: Any,
    ) -> Any:
        tree = as_tree(tree)
        observed_mask = np.ones(tree.num_tips, bool) if observed_mask is None else observed_mask
        offset, error_variance = prepare_tip_arguments(tree, observed_mask, root, x0, se, offset)
        scalars = {"x0": 0 if x0 is None else x0, "shift_sd": shift_sd, "theta_sd": theta_sd}
        p, by_branch = build_parameter_vector(paint_single_regime(tree), (alpha, sigma2, theta), scalars)
        if by_branch:
            raise InputError("With shifts, alpha, sigma2 and theta are one number each. Or use OrnsteinUhlenbeck.")
        forest, (source,) = build_forest([tree], ("all",), tree.tips, observed_mask, prune=False)
        process, branches = ProcessConfig(DIFFUSION, get_root_code(root), 1), build_branches(tree, forest, source)
        layout = TipLayout(process, forest, observed_mask, paint_single_regime(tree, "root"), branches=branches)
        sizes = np.full(tree.num_nodes, np.nan) if sizes is None else sizes
        return RelaxedTipValues.dist(
            layout, p, offset, error_variance, np.zeros(tree.num_nodes - 1, np.int64), sizes, shifts, **keywords
        )
