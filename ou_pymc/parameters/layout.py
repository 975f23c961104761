"""The mapping between a model's named parameters and indices in the kernels' vector `p`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ou_pymc.core.draws import Draws, count_draws, format_row_name, list_product_labels
from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.parameters.declaration import ParameterSpec
from ou_pymc.phylo.names import find_name_indices, match_names, to_name


class LayoutEntry(NamedTuple):
    """One parameter's `indices` in `p`. Each component has one index, or one per regime if they share it."""

    spec: ParameterSpec
    indices: tuple[tuple[int, ...], ...]
    axes: Mapping[str, tuple[str, ...]]
    labels: tuple[str, ...]

    def get_regime(self, component: int) -> int | None:
        return component * len(self.axes["regime"]) // len(self.indices) if "regime" in self.axes else None

    def index_by_component(self, values_by_label: Mapping[Any, Any]) -> dict[int, Any]:
        """Convert keys from labels to component indices.

        With two dimensions, each value applies to a whole row or column, or is itself a mapping by label.
        """
        (dim, labels), *inner_axes = self.axes.items()
        column_count = len(self.indices) // len(labels)
        if inner_axes and (match_names(list(map(to_name, values_by_label)), inner_axes[0][1]) >= 0).all():
            values_by_label = dict.fromkeys(labels, values_by_label)
        result: dict[int, Any] = {}
        for row, value in zip(
            find_name_indices(values_by_label, labels, dim).tolist(), values_by_label.values(), strict=True
        ):
            if inner_axes and isinstance(value, Mapping | pd.Series):
                value = dict(value)
                result |= dict(
                    zip(
                        (row * column_count + find_name_indices(value, inner_axes[0][1], inner_axes[0][0])).tolist(),
                        value.values(),
                        strict=True,
                    )
                )
            else:
                row_values = (
                    value if inner_axes and isinstance(value, list | tuple | np.ndarray) else [value] * column_count
                )
                if len(row_values) != column_count:
                    raise InputError(
                        f"Give {self.spec.name} {column_count} values for {labels[row]}, not {len(row_values)}."
                    )
                result |= {row * column_count + i: item for i, item in enumerate(row_values)}
        return result

    def index_by_label(self, values: np.ndarray) -> Any:
        """The inverse of `index_by_component`: a scalar, or a possibly nested dict by label."""
        if not self.axes:
            return values.item()
        outer_labels, *inner_axes = self.axes.values()
        rows = (
            [dict(zip(inner_axes[0], row, strict=True)) for row in values.reshape(len(outer_labels), -1).tolist()]
            if inner_axes
            else values.tolist()
        )
        return dict(zip(outer_labels, rows, strict=True))

    @property
    def first_indices(self) -> list[int]:
        return [indices[0] for indices in self.indices]

    def get_row(self, component: int, quantity: str = "") -> str:
        """The summary row of one component, or that of a `quantity` with the same labels."""
        return format_row_name(quantity or self.spec.name, self.labels[component] if self.labels else None)

    @property
    def rows(self) -> list[str]:
        return [format_row_name(self.spec.name, model_label) for model_label in self.labels] or [self.spec.name]


class ParameterLayout(Mapping[str, LayoutEntry]):
    def __init__(
        self,
        parameters: Iterable[ParameterSpec],
        axes: Mapping[str, tuple[str, ...]],
        get_indices: Callable[[str], range],
        constants: Mapping[str, float],
        iterate_implied: Callable[[Mapping[str, Any]], Iterable[tuple[int, Any]]],
    ) -> None:
        """`get_indices` maps a role to its indices; `iterate_implied` yields derived `(index, value)` pairs."""
        self.constants = {index: value for role, value in constants.items() for index in get_indices(role)}
        self.entries, self.iterate_implied = {}, iterate_implied
        for spec in parameters:
            parameter_axes = {dim: axes[dim] for dim in spec.dims}
            indices, labels = get_indices(spec.role), list_product_labels(parameter_axes)
            component_count = len(labels) or 1
            self.entries[spec.name] = LayoutEntry(
                spec, tuple(tuple(indices[i::component_count]) for i in range(component_count)), parameter_axes, labels
            )
        self.size = get_indices("").stop

    def __getitem__(self, name: str) -> LayoutEntry:
        return self.entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def iterate_values(self, components: Mapping[str, Any]) -> Iterator[tuple[int, Any]]:
        """Each used index of `p` with its value, given the sequence of `components` of each parameter."""
        yield from self.constants.items()
        for name, (spec, component_indices, *_) in self.entries.items():
            for indices, value in zip(component_indices, components[name], strict=True):
                scaled_value = value if spec.unit == 1 else spec.unit * value
                yield from ((index, scaled_value) for index in indices)
        yield from self.iterate_implied(components)

    def split_components(self, draws: Draws) -> dict[str, np.ndarray]:
        """Each parameter's draws, of shape (component_count, draw_count)."""
        return {name: draws[name].reshape(count_draws(draws), -1).T for name in self.entries}

    def to_vectors(self, draws: Draws) -> np.ndarray:
        p = np.zeros((count_draws(draws), self.size))
        for index, values in self.iterate_values(self.split_components(draws)):
            p[:, index] = values
        return p

    def to_draws(self, p: np.ndarray) -> dict[str, np.ndarray]:
        """The named draws, one for each row of `p`."""
        return {
            name: p[:, entry.first_indices if entry.labels else entry.indices[0][0]] / entry.spec.unit
            for name, entry in self.entries.items()
        }

    def format_params(self, draw: Draws) -> dict[str, Any]:
        """The first draw, as the keyword arguments of `loglik` and `simulate`."""
        return {name: entry.index_by_label(draw[name][0]) for name, entry in self.entries.items() if entry.spec.forms}

    def parse_params(
        self, params: Mapping[str, Any], model_label: str, ignored_regimes: Iterable[str] = ()
    ) -> dict[str, np.ndarray]:
        """One draw from `params`, each a number or `{label: number}`. Labels in `ignored_regimes` are skipped."""
        required_names = [name for name, entry in self.entries.items() if not entry.spec.optional]
        if invalid_names := sorted((params.keys() - self.entries.keys()) | (set(required_names) - params.keys())):
            reason = "has no parameter" if invalid_names[0] in params else "needs a value for"
            raise InputError(f"{model_label} {reason} {invalid_names[0]}. Give {format_list(required_names, 9)}.")
        draw = {name: np.zeros((1, len(entry.indices)) if entry.labels else 1) for name, entry in self.entries.items()}
        for name, value in params.items():
            entry = self.entries[name]
            values, (low, high) = parse_components(entry, value, model_label, set(ignored_regimes)), entry.spec.support
            if not (np.isfinite(values) & (low <= values) & (values <= high)).all():
                raise InputError(f"{name} must be finite and between {low} and {high}, not {value}.")
            draw[name] = values[None] if entry.labels else values
        return draw


def parse_components(entry: LayoutEntry, value: Any, model_label: str, ignored_regimes: set[str]) -> np.ndarray:
    name, component_count = entry.spec.name, len(entry.indices)
    if not isinstance(value, Mapping | pd.Series):
        if isinstance(value, str) or np.size(value) not in (1, component_count):
            raise InputError(f"Give {name} as a number or by name, for {format_list(entry.rows)}.")
        return np.broadcast_to(np.asarray(value, float).ravel(), component_count)
    value = dict(value)
    if len(value) == 1 and (not entry.labels or (component_count == 1 and "all" in value)):
        return parse_components(entry, next(iter(value.values())), model_label, ignored_regimes)
    if not entry.labels:
        raise InputError(f"{model_label} has one {name}. Give a number, or use vary=.")
    value = {key: item for key, item in value.items() if key not in ignored_regimes}
    values = np.full(component_count, np.nan)
    values_by_component = entry.index_by_component(value)
    values[list(values_by_component)] = list(values_by_component.values())
    if missing_labels := [entry.labels[i] for i in np.flatnonzero(np.isnan(values))]:
        raise InputError(f"Give {name} a value for {format_list(missing_labels)}.")
    return values
