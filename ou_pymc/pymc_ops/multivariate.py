"""The joint distribution of multiple traits at the tips of a tree."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.distribution import Continuous
from pymc.logprob.abstract import _logprob
from pytensor.gradient import disconnected_grad, disconnected_type, grad_not_implemented
from pytensor.tensor.random.op import RandomVariable

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.kernels.binary_tree import START, Forest
from ou_pymc.kernels.scalar.process import DIFFUSION, ProcessConfig
from ou_pymc.kernels.traits.multivariate_data import TIP_TERMS, TRAIT_COUNT, MultivariateData, compute_default_offsets
from ou_pymc.kernels.traits.multivariate_draws import MultivariateDraws, simulate_traits
from ou_pymc.kernels.traits.multivariate_likelihood import compute_log_likelihood
from ou_pymc.kernels.vector.blocks import make_dynamic_state, make_null_state
from ou_pymc.layout import build_forest, get_root_code, paint_single_regime
from ou_pymc.phylo import Painting, Tree, as_tree
from ou_pymc.phylo.names import find_name_indices, to_name
from ou_pymc.pymc_ops.arguments import evaluate_constant, require_present, require_root
from ou_pymc.pymc_ops.labels import Axis, align_axes, get_labels, require_dims_order, transpose_to
from ou_pymc.pymc_ops.ops import FOREST_SIGNATURE, KernelOp, apply_rv, as_float, vectorize_op

MAX_TRAITS = 20
UNLABELLED_TRAITS = Axis((), "trait", strict=False)


class VectorLogDensity(KernelOp):
    """The multivariate log-density in linear time, with its gradient with respect to `p`.

    Inputs: `p`, and the arrays of a `MultivariateData` and of its forest. The last setting is the state size, or 0.
    """

    gufunc_signature = f"(p),(r,n),(c),(o,w),{FOREST_SIGNATURE}->(),(p)"

    def get_output_types(self, *inputs: Any) -> list[Any]:
        return [pt.dscalar(), pt.dvector()]

    def infer_shape(self, node: Any, shapes: Any) -> list[tuple]:
        return [(), shapes[0]]

    def build_function(self) -> Callable:
        kind, root, regime_count, state_size = self.settings
        state = make_dynamic_state if state_size else make_null_state

        def compute_log_density(
            p: Any, tips: Any, offsets: Any, matrix_tape: Any, links: Any, spans: Any, sizes: Any
        ) -> tuple:
            forest, dp = Forest(links.copy(), spans.copy(), sizes.copy()), np.empty(p.size)
            likelihood_data = MultivariateData(
                ProcessConfig(kind, root, regime_count),
                forest,
                tips.copy(),
                offsets.copy(),
                matrix_tape.copy(),
                state(state_size),
            )
            return np.array(compute_log_likelihood(likelihood_data, p.copy(), dp)), dp

        return compute_log_density

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[True, True]] + [[False, False]] * 6

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        first_order = cotangents[1].type == disconnected_type
        gradient = cotangents[0] * outputs[1] if first_order else grad_not_implemented(self, 0, inputs[0])
        return [gradient, *(disconnected_type() for _ in inputs[1:])]


@dataclass(frozen=True, eq=False)
class TraitsLayout:
    """The constant data of the distribution. The values in `likelihood_data` only indicate which cells are observed."""

    likelihood_data: MultivariateData
    painting: Painting | None = None

    @property
    def observed_mask(self) -> np.ndarray:
        return np.asarray(self.present.any(1))

    @property
    def present(self) -> np.ndarray:
        return ~np.isnan(self.likelihood_data.tips[: self.likelihood_data.offsets[TRAIT_COUNT]].T)

    def build_tip_table(self, cells: Any, observed_mask: Any) -> Any:
        """Return the tensor of `MultivariateData.tips` for the values `cells`, (tips, traits)."""
        other_rows = self.likelihood_data.tips[self.likelihood_data.offsets[TRAIT_COUNT] :]
        return pt.concat_with_broadcast([pt.where(observed_mask, cells, np.nan).mT, pt.as_tensor(other_rows)], axis=-2)

    def get_conditioning_values(self, trait: Any, value: Any) -> list[Any]:
        """Return the tensors that a step method conditions on: the arguments of `build_likelihood_data`."""
        return [trait.owner.inputs[2], self.build_tip_table(as_float(value), self.present)]

    def build_likelihood_data(self, p: np.ndarray, tips: np.ndarray) -> MultivariateData:
        return self.likelihood_data._replace(tips=np.array(tips, order="C"))


class LoopedRV(RandomVariable):
    """A random variable that draws the elements of a batch one at a time."""

    def draw_value(self, rng: np.random.Generator, *params: np.ndarray) -> np.ndarray:
        """Return one draw, given copies of the parameters without batch dimensions."""
        raise NotImplementedError

    def rng_fn(self, rng: np.random.Generator, *arguments: Any) -> np.ndarray:  # type: ignore[override]
        *params, size = arguments
        batches = [param.shape[: param.ndim - rank] for param, rank in zip(params, self.ndims_params, strict=True)]
        size = np.broadcast_shapes(*batches) if size is None else tuple(size)
        params = [
            np.broadcast_to(param, size + param.shape[len(batch) :])
            for param, batch in zip(params, batches, strict=True)
        ]
        values = np.array(
            [self.draw_value(rng, *(param[index].copy() for param in params)) for index in np.ndindex(size)]
        )
        return values.reshape(size + values.shape[1:])


class TraitsRV(LoopedRV):
    """Parameters: the kernels' vector `p`, each cell's offset and error variance, and the arrays of a forest.

    Offsets and variances apply only if `offsets[TIP_TERMS]` is nonzero. An infinite variance denotes a missing cell.
    """

    name = "multivariate_ornstein_uhlenbeck"
    signature = f"(p),(n,d),(n,d),{FOREST_SIGNATURE}->(n,d)"
    dtype = "float64"
    _print_name = ("MultivariateOrnsteinUhlenbeck", "\\operatorname{MultivariateOrnsteinUhlenbeck}")
    __props__ = (*RandomVariable.__props__, "layout")  # type: ignore[assignment]

    def __init__(self, layout: TraitsLayout, **keywords: Any) -> None:
        self.layout = layout
        super().__init__(**keywords)

    def draw_value(self, rng: np.random.Generator, *params: np.ndarray) -> np.ndarray:
        (p, offset, error_variance, *forest), likelihood_data = params, self.layout.likelihood_data
        p = np.r_[p, np.stack([offset, error_variance], -1).ravel()] if likelihood_data.offsets[TIP_TERMS] else p
        weights = np.exp(forest[1][:, START, 0] - forest[1][:, START, 0].max())
        draws = MultivariateDraws.from_parameters(p[None], rng.choice(weights.size, 1, p=weights / weights.sum()))
        return simulate_traits(likelihood_data._replace(forest=Forest(*forest)), draws, rng)[0]


@_logprob.register(TraitsRV)
def _logp(
    op: TraitsRV,
    values: Any,
    rng: Any,
    size: Any,
    p: Any,
    offset: Any,
    error_variance: Any,
    *forest: Any,
    **keywords: Any,
) -> Any:
    (process, _, _, offsets, matrix_tape, state), cells = op.layout.likelihood_data, as_float(values[0])
    observed_mask = pt.and_(op.layout.present, error_variance < np.inf)
    if offsets[TIP_TERMS]:  # The values are passed as offsets, which have a gradient.
        tip_parameters = pt.stack(
            pt.broadcast_arrays(*(pt.where(observed_mask, term, 0.0) for term in (offset - cells, error_variance))),
            axis=-1,
        )
        p, cells = pt.concat_with_broadcast([p, pt.join_dims(tip_parameters, -3)], axis=-1), 0.0
    table = op.layout.build_tip_table(cells, observed_mask)
    density_op = VectorLogDensity(*process, 0 if state is None else len(state))
    return vectorize_op(density_op)(p, disconnected_grad(table), offsets, matrix_tape, *forest)[0]


class TraitValues(Continuous):
    """The distribution of the (tips, traits) values, parameterized by the kernels' arrays."""

    rv_type = TraitsRV

    @staticmethod
    def rv_op(*params: Any, layout: TraitsLayout, **keywords: Any) -> Any:  # type: ignore[override]
        return apply_rv(TraitsRV(layout), *params, **keywords)

    @classmethod
    def dist(
        cls, layout: TraitsLayout, p: Any, offset: Any, error_variance: Any, forest: Any = None, **keywords: Any
    ) -> Any:  # type: ignore[override]
        return super().dist(
            [p, offset, error_variance, *(forest or layout.likelihood_data.forest)], layout=layout, **keywords
        )

    def support_point(rv: Any, *params: Any) -> Any:
        return pt.zeros_like(rv)


def stack_slots(slot_values: Mapping[int, Any], size: int) -> Any:
    """Return the vector `p` of length `size`, which is 0 at the indices that `slot_values` omits."""
    return pt.zeros(size)[np.array(list(slot_values))].set(pt.stack(list(map(as_float, slot_values.values()))))


def _split_observed_cells(tree: Tree, table: Any, traits: Axis) -> tuple[Any, np.ndarray]:
    """Return the observed values as (tips, traits) with missing cells set to 0, and the mask of observed cells."""
    cells, has_species = align_axes(table, Axis(tree.tips, "species in the tree"), traits, fill=0.0)
    shape = tuple(evaluate_constant(cells.shape)) if isinstance(cells, pt.TensorVariable) else np.shape(cells)
    if len(shape) != 2 or shape[0] != tree.num_tips:
        raise InputError(
            f"Give the observed values as a table by species, or with a row for each of {tree.num_tips} tips."
        )
    present = np.broadcast_to(has_species[:, None], shape).copy()
    if isinstance(cells, pt.TensorVariable):
        return cells, present
    cells = np.ma.filled(np.ma.asarray(cells, float), np.nan)
    return np.nan_to_num(cells), present & ~np.isnan(cells)


def _align_cells(tree: Tree, value: Any, traits: Axis) -> Any:
    """Offsets or standard errors in the order of the tips and traits. A labelled table's missing cells are zero."""
    aligned = align_axes(value, Axis(tree.tips, "species in the tree"), traits, fill=0.0)[0]
    return np.nan_to_num(aligned) if isinstance(value, pd.DataFrame | xr.DataArray) else aligned


def _get_trait_axis(observed: Any) -> Axis:
    """The traits as `observed` labels them, if it does. Other arguments with those labels take their order."""
    labels = get_labels(observed, -1) if np.ndim(observed) == 2 else set()
    names = labels.pop() if len(labels) == 1 else None
    return UNLABELLED_TRAITS._replace(names=tuple(map(to_name, names or ())))


def _as_float_tensor(value: Any) -> Any:
    return as_float(pt.stacklists(value) if isinstance(value, list | tuple) else value)


def _stack_by_regime(name: str, value: Any, regimes: tuple[str, ...], shape: tuple[int, ...], traits: Axis) -> Any:
    """Return `value` with a leading regime axis, of length 1 if it is shared. A scalar becomes a 1 x 1 matrix."""
    if isinstance(value, Mapping):
        values_by_index = dict(zip(find_name_indices(value, regimes, "regime").tolist(), value.values(), strict=True))
        if missing_regimes := [regime for i, regime in enumerate(regimes) if i not in values_by_index]:
            raise InputError(f"There is no {name} for the regime {format_list(missing_regimes)}. Give one for each.")
        blocks = [_stack_by_regime(name, values_by_index[i], ("",), shape, traits) for i in range(len(regimes))]
        return pt.concatenate(
            blocks
            if len({item.type.shape for item in blocks}) == 1
            else [_expand_scalar_matrices(item, shape[0]) for item in blocks]
        )
    value, present = align_axes(value, Axis(regimes, "regime", strict=len(regimes) > 1), *[traits] * len(shape))
    require_present(regimes, "regime", ~present)
    if (value := _as_float_tensor(value)).ndim == 0 and len(shape) == 2:
        return value[None, None, None]
    expected_shape = (len(regimes), *shape)[-max(value.ndim, len(shape)) :]
    if value.ndim != len(expected_shape) or any(
        item not in (None, n) for item, n in zip(value.type.shape, expected_shape, strict=True)
    ):
        raise InputError(f"{name} must have the shape {shape}, or be one such for each of {len(regimes)} regimes.")
    return pt.atleast_Nd(pt.specify_shape(value, expected_shape), n=len(shape) + 1)


def _expand_scalar_matrices(matrices: Any, trait_count: int) -> Any:
    return matrices * np.eye(trait_count) if matrices.type.shape[-1] == 1 else matrices


def _symmetrize_covariance(matrices: Any, trait_count: int) -> Any:
    matrices = _expand_scalar_matrices(matrices, trait_count)
    return (matrices + matrices.mT) / 2


class MultivariateOrnsteinUhlenbeck(TraitValues):
    """Several traits at the tips of a tree under dX = alpha (theta - X) dt + dW, with Cov(dW) = sigma2 dt.

    A matrix with a row for each of `tree.tips`, evaluated in time linear in those. It may be observed or latent.
    Labelled arguments are matched by species, by regime, and by the traits that label `observed`.

    Parameters
    ----------
    tree : a `Tree`, a path or a DendroPy tree.
    alpha, sigma2 : matrices, of which row i is the equation of trait i; a number is that times the identity. Alpha
        may be any matrix, and `alpha=0` with a free root is BM.
    theta : a vector. With a painting each of the three may be `{regime: value}`, or have a first axis in the order
        of `painting.regimes`.
    painting : the regimes on the tree.
    root : "stationary", "optimum", or "free" with the root state `x0`.
    se : the standard errors: a table by species, or anything that broadcasts to the values' shape.
    noise : the covariance of a further deviation at each tip, as `sigma2` is given.
    offset : what is added to the tips' means, as `se` is given.
    observed : a table by species, or with a row a tip. Cells without a value are integrated out.
    """

    rv_op = staticmethod(TraitValues.rv_op)  # PyMC looks for it in the class itself.

    def __new__(cls, name: str, tree: Any, *, observed: Any = None, **keywords: Any) -> Any:
        tree = as_tree(tree)
        require_dims_order(keywords.get("dims"), -2, tree.tips)
        if observed is not None:
            observed = transpose_to(observed, -2, Axis(tree.tips, "species"))
            keywords["traits"] = _get_trait_axis(observed)
            observed, keywords["present"] = _split_observed_cells(tree, observed, keywords["traits"])
        return super().__new__(cls, name, tree, observed=observed, **keywords)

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
        se: Any = 0.0,
        noise: Any = 0.0,
        offset: Any = 0.0,
        present: np.ndarray | None = None,
        traits: Axis = UNLABELLED_TRAITS,
        **keywords: Any,
    ) -> Any:
        tree = as_tree(tree)
        painting = paint_single_regime(tree) if painting is None else painting.on(tree)
        require_root(root, x0)
        if present is None:
            optimum = next(iter(theta.values())) if isinstance(theta, Mapping) else theta
            optimum = pt.atleast_1d(_as_float_tensor(align_axes(optimum, traits)[0]))
            present = np.ones((tree.num_tips, int(optimum.shape[-1].eval(mode="FAST_COMPILE"))), bool)
        if (trait_count := present.shape[1]) > MAX_TRAITS:
            raise InputError(f"The distribution takes at most {MAX_TRAITS} traits, not {trait_count}.")
        regimes, matrix_shape = painting.regimes, (trait_count, trait_count)
        alpha, sigma2 = (
            _stack_by_regime(name, value, regimes, matrix_shape, traits)
            for name, value in (("alpha", alpha), ("sigma2", sigma2))
        )
        parts = (
            alpha,
            _symmetrize_covariance(sigma2, trait_count),
            _symmetrize_covariance(_stack_by_regime("noise", noise, ("",), matrix_shape, traits), trait_count),
            pt.broadcast_to(
                _stack_by_regime("theta", theta, regimes, (trait_count,), traits), (len(regimes), trait_count)
            ),
            _stack_by_regime("x0", np.zeros(trait_count) if x0 is None else x0, ("",), (trait_count,), traits),
            pt.zeros(3),
        )
        (alpha_count, alpha_side, _), sigma2_count = alpha.type.shape, sigma2.type.shape[0]
        offsets = compute_default_offsets(
            trait_count, len(regimes), alpha_side, alpha_count, sigma2_count, 0, tree.num_tips
        )[0]
        offset, se = (pt.where(present, as_float(_align_cells(tree, value, traits)), 0.0) for value in (offset, se))
        forest = build_forest([painting], regimes, tree.tips, np.ones(tree.num_tips, bool))[0]
        tips = np.vstack([np.where(present.T, 0.0, np.nan), np.zeros(present.T.shape)])
        process, empty_tape = ProcessConfig(DIFFUSION, get_root_code(root), len(regimes)), np.empty((0, 4), np.int64)
        layout = TraitsLayout(
            MultivariateData(process, forest, tips, offsets, empty_tape, make_dynamic_state(trait_count)), painting
        )
        return super().dist(layout, pt.concatenate([part.ravel() for part in parts]), offset, se**2, **keywords)
