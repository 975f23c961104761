"""Draws of one trait's shifts or jumps, from the arguments of `loglik` and `simulate`."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from ou_pymc.core.draws import Draws, select_draws
from ou_pymc.errors import InputError
from ou_pymc.latent.shifts.component import BranchShifts


def build_event_draws(
    component: BranchShifts,
    read_params: Callable[[Mapping[str, Any]], dict[str, np.ndarray]],
    params: Mapping[str, Any],
    draw_count: int,
    rng: np.random.Generator,
) -> Draws:
    """`draw_count` draws at `params`. The branches and sizes that are not given are drawn from their prior."""
    name, slope_count, params = component.events.name, component.slope_count, dict(params)
    events, sd_name = params.pop(f"{name}s", None), f"{name}_sd"
    fixed_sd = 0 if isinstance(events, Mapping) else component.spec.hypothesis.priors.get(sd_name)
    draw = read_params({sd_name: fixed_sd, **params} if isinstance(fixed_sd, Real) else params)
    draw["root_optimum"] = draw["theta"][:, 0] if "theta" in draw else np.zeros(1)
    if events is None:
        nodes = _draw_nodes(component, params, draw_count, rng)
    else:
        nodes = np.tile(component.find_clade_nodes(events), (draw_count, 1))
    sizes = rng.normal(0, draw[sd_name][0], (*nodes.shape, 1)) * np.eye(1, 1 + slope_count)
    kinds = rng.integers(1, 4, nodes.shape) if slope_count else np.ones(nodes.shape, int)
    if isinstance(events, Mapping):
        for index, size in enumerate(events.values()):
            if np.size(size) not in (1, 1 + slope_count):
                raise InputError(
                    f"A {name} has {1 + slope_count} size(s): in the intercept, and in any slope that varies."
                )
            sizes[:, index] = np.pad(np.ravel(size), (0, 1 + slope_count - np.size(size)))
    elif slope_count:
        if not draw["slope_sd"].all():
            raise InputError(f"Give slope_sd, or each {name}'s sizes as (intercept, slope).")
        kinds[:] = kinds if events is None else 3
        sizes[..., 1:] = rng.normal(0, draw["slope_sd"], sizes[..., 1:].shape) * (kinds[..., None] > 1)
        sizes[..., 0] = sizes[..., 0] * (kinds % 2) - np.sum(sizes[..., 1:] * component.pivots[nodes], axis=-1)
    draws = {
        **select_draws(draw, np.zeros(draw_count, np.int64)),
        "shift_node": nodes,
        "shift_size": sizes[..., 0].copy(),
    }
    draws |= {"shift_kind": kinds, "shift_slope": sizes[..., 1:].copy()} if slope_count else {}
    if events is None and component.events.is_jump and component.rates.probability:
        classes = component.rates.draw_prior_classes((draw_count, component.rates.branch_count), rng)
        entries = draw_indices, branches = np.nonzero(classes)
        draws |= component.rates.name_draws(draw_count, draw_indices, branches + 1, classes[entries])
    return draws


def _draw_nodes(
    component: BranchShifts, params: Mapping[str, Any], draw_count: int, rng: np.random.Generator
) -> np.ndarray:
    """The nodes below the events, (draws, events) padded with -1."""
    name, branch_count = component.events.name, component.rates.branch_count
    expected = params.get("expected", component.spec.hypothesis.get_expected_count(component.spec.data))
    if not (isinstance(expected, Real) and expected < branch_count):
        raise InputError(f"Give {name}s=, or a number of expected {name}s below {branch_count}.")
    event_counts = rng.binomial(branch_count, float(expected) / branch_count, draw_count)
    nodes = np.full((draw_count, event_counts.max()), -1)
    for row, event_count in zip(nodes, event_counts, strict=True):
        row[:event_count] = rng.choice(branch_count, event_count, replace=False) + 1
    return nodes
