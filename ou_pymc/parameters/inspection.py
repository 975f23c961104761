"""Locates the trait in a user's PyMC model, and extracts the `Outline` that the checks need."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.printing import str_for_dist
from pytensor.gradient import NullTypeGradError
from pytensor.graph.traversal import ancestors

from ou_pymc.core.draws import MEMBER
from ou_pymc.core.outline import Outline
from ou_pymc.errors import InputError
from ou_pymc.kernels.scalar.process import ROOTS, get_parameter_indices
from ou_pymc.kernels.traits.multivariate_data import TIP_TERMS, view_matrices
from ou_pymc.parameters.base import PRIOR_DRAW_COUNT
from ou_pymc.phylo import Dataset
from ou_pymc.pymc_ops.arguments import build_interpreted_function, evaluate_constant
from ou_pymc.pymc_ops.distributions import TipValuesRV
from ou_pymc.pymc_ops.multivariate import TraitsRV

if TYPE_CHECKING:
    from ou_pymc.parameters.graph import ModelGraph

type ParametersByRole = dict[str, np.ndarray]

# The names reserved for latent draws in a model with shifts.
RESERVED_LATENT_NAMES = (
    "shift_node",
    "shift_size",
    "shift_slope",
    "rate_node",
    "rate_factor",
    "root_optimum",
    "n_shifts",
)


def find_trait_variable(model: Any, data: Dataset) -> Any:
    """The observed variable of the trait. Raises `InputError` for a model that the checks do not support."""
    if not isinstance(model, pm.Model):
        raise InputError(f"build returned {type(model).__name__}, not a pm.Model. End it with `return model`.")
    if len(data.trees) > 1:
        raise InputError("A Custom model is built on one tree. Load the data with one, or use a built-in hypothesis.")
    is_multivariate = len(data.traits) > 1
    candidates = [
        rv for rv in model.observed_RVs if isinstance(rv.owner.op, TraitsRV if is_multivariate else TipValuesRV)
    ]
    values = np.nan_to_num(data.values) if is_multivariate else data.values[data.observed]

    def observes_trait(rv: Any) -> bool:
        observed, layout = evaluate_constant(model.rvs_to_values[rv]), rv.owner.op.layout
        return (
            np.array_equal(layout.present if is_multivariate else layout.observed_mask, ~np.isnan(data.values))
            and observed.shape == values.shape
            and np.allclose(observed, values, 1e-6, 0)
        )

    if len(traits := [rv for rv in candidates if observes_trait(rv) and rv.owner.op.layout.painting]) != 1:
        distribution = "MultivariateOrnsteinUhlenbeck" if is_multivariate else "OrnsteinUhlenbeck"
        raise InputError(
            f"build must observe {data.label} in exactly one ou.{distribution}, with "
            "observed=data.values of the data that it is given. Transform a trait when loading it, so that every model "
            "explains the same values."
        )
    trait, tree = traits[0], traits[0].owner.op.layout.painting.tree
    if not (tree.tips == data.tree.tips and np.array_equal(tree.parent, data.tree.parent) and tree.same_as(data.tree)):
        raise InputError("The trait must be on data.tree. To stretch its branches, give sigma2 a value for each.")
    for other in (*model.basic_RVs, *model.potentials):
        if trait in ancestors(other.owner.inputs):
            raise InputError(f"{other.name} depends on the observed trait, so no species could be left out of it.")
    return trait


def build_outline(graph: "ModelGraph", data: Dataset) -> Outline:
    """Infer the model's structure from its values at one point, away from the initial point's zero slopes."""
    model, layout = graph.model, graph.layout
    for variable in graph.named_variables:
        if variable.name in (MEMBER, *(RESERVED_LATENT_NAMES if graph.is_relaxed else ())):
            raise InputError(f"A fit keeps draws of its own under the name {variable.name}. Rename your variable.")
    u, outputs = graph.substitute_coordinates(
        model.replace_rvs_by_values([graph.p, graph.offset, graph.error, *graph.named_variables])
    )
    p, offset, error, *named_values = build_interpreted_function([u], outputs)(_draw_probe_point(graph))
    values = {variable.name: value for variable, value in zip(graph.named_variables, named_values, strict=True)}
    axes = {name: _get_axes(model, name, value.shape) for name, value in values.items()}
    shifts = [graph.shifts] if graph.is_relaxed else []
    log_transformed = [rv.name for rv in graph.free if getattr(model.rvs_to_transforms[rv], "name", "") == "log"]
    fields, role_parameters = (
        _inspect_multivariate(layout, p) if len(data.traits) > 1 else _inspect_univariate(layout, p, values, axes)
    )
    offset, extra_variance = (
        offset[data.observed],
        np.where(np.isnan(data.values), np.nan, error - data.se**2)[data.observed],
    )
    is_homogeneous = fields["forms"]["sigma2"] == "single" and np.allclose(
        np.fmin.reduce(extra_variance), np.fmax.reduce(extra_variance)
    )
    return Outline(
        **fields,
        painting=layout.painting,
        has_shifts=graph.is_relaxed,
        has_mean_reversion=bool(role_parameters["alpha"].any()),
        is_plain=bool(is_homogeneous and not np.ptp(offset, axis=0).any()),
        error=graph.constant_error,
        axes=axes,
        priors={rv.name: _describe_prior(rv) for rv in (*graph.free, *shifts)},
        positive=(*log_transformed, *_find_rate_variables(values, role_parameters)),
        prior_counts=_draw_expected_shifts(graph),
        others=tuple(variable.name for variable in (*graph.other_observed, *model.potentials)),
        improper=tuple(rv.name for rv in graph.free if isinstance(rv.owner.op, pm.Flat.rv_type | pm.HalfFlat.rv_type)),
        nuts_obstacle=_find_nuts_obstacle(graph),
        ignored_se=_find_ignored_se(data, error),
    )


def _find_ignored_se(data: Dataset, error: np.ndarray) -> tuple[str, ...]:
    """The traits whose error variance is equal in all species, though their `se` differ or imply a larger one."""
    ignored = []
    for trait, variances in zip(data.each, error.reshape(len(error), -1).T, strict=True):
        modelled, loaded = variances[trait.observed], trait.se[trait.observed] ** 2
        if not np.ptp(modelled) and (np.ptp(loaded) > 1e-6 * loaded.max() or modelled[0] < (1 - 1e-6) * loaded[0]):
            ignored.append(trait.label)
    return tuple(ignored)


def _inspect_univariate(
    layout: Any, p: np.ndarray, values: dict[str, np.ndarray], axes: Any
) -> tuple[dict[str, Any], ParametersByRole]:
    """The `Outline` fields that are specific to the univariate likelihood, and its parameters by role."""
    regime_count = layout.process.regimes
    regime_codes = layout.painting.segment_regime if layout.by_branch else np.arange(regime_count)
    role_parameters = {role: p[get_parameter_indices(role, regime_count)] for role in ("alpha", "sigma2", "theta")}
    by_regime = role_parameters["theta"][np.unique(regime_codes, return_index=True)[1]]
    has_regime_labels = [labels for _, labels in axes.get("theta", ())] in ([list(layout.painting.regimes)], [])
    return {
        "root": ROOTS[layout.process.root],
        "by_branch": layout.by_branch,
        "forms": {
            role: _classify_variation(role_values, regime_codes) for role, role_values in role_parameters.items()
        },
        "theta_is_optimum": "theta" not in values
        or bool(has_regime_labels and np.array_equal(values["theta"].ravel(), by_regime)),
    }, role_parameters


def _inspect_multivariate(layout: Any, p: np.ndarray) -> tuple[dict[str, Any], ParametersByRole]:
    process, _, tips, offsets, *_ = layout.likelihood_data
    matrices = view_matrices(np.where(np.arange(offsets.size) == TIP_TERMS, 0, offsets), process.regimes, tips, p)
    role_parameters = {"alpha": matrices.alpha, "sigma2": matrices.sigma2, "theta": matrices.theta}
    forms = {
        role: "regime" if np.ptp(role_values, axis=0).any() else "single"
        for role, role_values in role_parameters.items()
    }
    fields = {
        "root": ROOTS[process.root],
        "by_branch": False,
        "forms": forms,
        "theta_is_optimum": False,
        "offsets": offsets,
    }
    return fields, role_parameters


def _describe_prior(rv: Any) -> str:
    if isinstance(rv.owner.op, TipValuesRV | TraitsRV):  # Its inputs are the kernels' arrays.
        return "OrnsteinUhlenbeck on a tree"
    return str_for_dist(rv).partition("~")[2].strip()


def _find_rate_variables(values: dict[str, np.ndarray], role_parameters: dict[str, np.ndarray]) -> list[str]:
    """The variables named alpha, half_life or sigma2 that equal that parameter. An intercept may be named alpha."""
    alphas = role_parameters["alpha"][role_parameters["alpha"] > 0]
    expected = {
        "alpha": alphas,
        "half_life": np.log(2) / alphas,
        "sigma2": role_parameters["sigma2"][role_parameters["sigma2"] > 0],
    }
    return [
        name
        for name, expected_values in expected.items()
        if name in values
        and (values[name] > 0).all()
        and np.isclose(expected_values, values[name].flat[-1], 1e-6, 0).any()
    ]


def _draw_probe_point(graph: "ModelGraph") -> np.ndarray:
    """Continuous coordinates are jittered, and discrete ones drawn from their priors."""
    rng, parts = np.random.default_rng(0), [np.empty(0)]
    for rv, start in zip(graph.free, graph.initial_point.values(), strict=True):
        is_continuous = start.dtype.kind == "f"
        parts.append(
            start + rng.uniform(0.05, 0.2, start.shape)
            if is_continuous
            else pm.draw(rv, random_seed=rng, mode="FAST_COMPILE")
        )
    return np.concatenate([np.ravel(part) for part in parts])


def _get_axes(model: pm.Model, name: str, shape: tuple[int, ...]) -> list[tuple[str, list[str]]]:
    dims = model.named_vars_to_dims.get(name) or [None] * len(shape)
    return [
        (dim or f"{name}_dim_{i}", [str(label) for label in model.coords.get(dim) or range(size)])
        for i, (dim, size) in enumerate(zip(dims, shape, strict=True))
    ]


def _classify_variation(values: np.ndarray, regime_codes: np.ndarray) -> str:
    if not np.ptp(values):
        return "single"
    return "regime" if all(not np.ptp(values[regime_codes == code]) for code in np.unique(regime_codes)) else "branch"


def _draw_expected_shifts(graph: "ModelGraph") -> np.ndarray:
    if not graph.is_relaxed:
        return np.empty(0)
    expected = graph.shifts.owner.inputs[-1].sum()
    draw_count = PRIOR_DRAW_COUNT if {*ancestors([expected])} & {*graph.free} else 1
    return np.atleast_1d(pm.draw(expected, draw_count, random_seed=0, mode="FAST_COMPILE"))


def _find_nuts_obstacle(graph: "ModelGraph") -> str:
    if discrete := [value.name for value in graph.values if value in graph.model.discrete_value_vars]:
        return f"{discrete[0]} is discrete"
    u, density = graph.build_symbolic_density((True, not graph.is_relaxed))[1]
    try:
        pt.grad(density, u, disconnected_inputs="ignore")
    except NotImplementedError, NullTypeGradError:
        return "its density has no gradient"
    return ""
