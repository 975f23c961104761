"""Multiple traits on one tree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.display import Part, format_list
from ou_pymc.errors import InputError
from ou_pymc.phylo.dataset import Dataset, build_multivariate
from ou_pymc.phylo.measurement import ErrorColumns
from ou_pymc.phylo.names import find_duplicates
from ou_pymc.phylo.notes import describe_name_matching, describe_tree, describe_values

type LogOption = bool | str | Sequence[str | int | bool] | Mapping[str, bool]


@dataclass(frozen=True, eq=False, repr=False)
class Traits(Dataset):
    """A multivariate `Dataset`.

    `values` and `se` have shape (tips, traits), and `each` has a univariate data set per trait. `species` are the tips
    with a value of any trait.
    """

    names: tuple[str, ...] = ()
    logs: tuple[bool, ...] = ()

    @classmethod
    def from_columns(
        cls, data: Dataset, columns: Sequence[Any], se: ErrorColumns, log: LogOption, variance: ErrorColumns
    ) -> Dataset:
        """Build a data set from the arguments of `with_trait`. A single column gives a univariate `Dataset`."""
        names = tuple(map(data.column, columns))
        if not names:
            raise InputError("The list of traits is empty. Name at least one column.")
        if duplicates := find_duplicates(names):
            raise InputError(f"{format_list(duplicates)} is named twice among the traits. Name each once.")
        if len(names) > 1 and data.records is not None:
            raise InputError(
                "Replicates are for one trait at a time. For several, load the species' means with their standard "
                "errors."
            )
        se, variance, logs = (
            _map_errors_to_traits(se, names),
            _map_errors_to_traits(variance, names),
            _resolve_log_flags(data, log, names),
        )
        datasets = [
            data.with_trait(name, se, is_log, variance=variance) for name, is_log in zip(names, logs, strict=True)
        ]
        if len(datasets) == 1:
            return datasets[0]
        arrays = {name: np.column_stack([getattr(dataset, name) for dataset in datasets]) for name in ("values", "se")}
        multivariate = cls(
            **_get_field_values(datasets[0], **arrays, trait=", ".join(names), log=all(logs)), names=names, logs=logs
        )
        return multivariate.sharing(data)

    @property
    def traits(self) -> tuple[str, ...]:
        return self.names

    @cached_property
    def each(self) -> tuple[Dataset, ...]:
        return tuple(
            Dataset(**_get_field_values(self, trait=name, values=values, se=se, log=log)).sharing(self)
            for name, values, se, log in zip(self.names, self.values.T.copy(), self.se.T.copy(), self.logs, strict=True)
        )

    @cached_property
    def observed(self) -> np.ndarray:
        return ~np.isnan(self.values).all(1)

    @cached_property
    def step(self) -> float:
        """The maximum rounding step over the traits."""
        return max(dataset.step for dataset in self.each)

    @property
    def label(self) -> str:
        return format_list([dataset.label for dataset in self.each], 6)

    @property
    def index(self) -> pd.Index:
        return pd.MultiIndex.from_product([self.species, self.names], names=["species", "trait"])

    def labelled(self, values: np.ndarray) -> Any:
        return pd.DataFrame(values, pd.Index(self.species, name="species"), list(self.names))

    def with_values(self, values: Any) -> Dataset:
        """Replace the values, on the same scales, from a DataFrame by species or an array of shape (tips, traits)."""
        if isinstance(values, pd.DataFrame) and set(self.names) <= set(values):
            columns = [values[name] for name in self.names]
        elif not isinstance(values, pd.DataFrame) and np.shape(values) == self.values.shape:
            columns = list(np.transpose(values))
        else:
            raise InputError(f"Give a column of values for each of {format_list(self.names)}, with a row for each tip.")
        datasets = [dataset.with_values(column) for dataset, column in zip(self.each, columns, strict=True)]
        return replace(self, values=np.column_stack([dataset.values for dataset in datasets])).sharing(self)

    def _validate_values(self) -> Dataset:
        for dataset in self.each:
            dataset._validate_values()
        return self

    @cached_property
    def notes(self) -> tuple[str, ...]:
        value_notes = dict.fromkeys(note for dataset in self.each for note in describe_values(dataset))
        return (*describe_name_matching(self), *value_notes, *describe_tree(self))

    def on_values(self) -> list[Part]:
        rows = {
            dataset.label: (
                dataset.n,
                np.nanmin(dataset.values),
                np.nanmean(dataset.values),
                np.nanmax(dataset.values),
                dataset.se[dataset.observed].mean(),
            )
            for dataset in self.each
        }
        table = pd.DataFrame.from_dict(rows, orient="index", columns=["species", "least", "mean", "most", "mean se"])
        return [
            table if self.se.any() else table.drop(columns="mean se"),
            f"Columns: {format_list(list(self.table), 20)}.",
        ]


build_multivariate.register(Dataset, Traits.from_columns)


def _get_field_values(data: Dataset, **changes: Any) -> dict[str, Any]:
    return {item.name: getattr(data, item.name) for item in fields(Dataset)} | changes


def _map_errors_to_traits(errors: Any, names: tuple[str, ...]) -> ErrorColumns:
    if isinstance(errors, list | tuple) and len(errors) == len(names):
        return {name: column for name, column in zip(names, errors, strict=True) if column is not None}
    if len(names) > 1 and not (errors is None or (isinstance(errors, Mapping) and None not in errors)):
        raise InputError(f"Say which trait the errors are of, as in se={{{names[0]!r}: its column}}.")
    return errors


def _resolve_log_flags(data: Dataset, log: Any, names: tuple[str, ...]) -> tuple[bool, ...]:
    """Return a flag per trait. `log` is one boolean, a boolean per trait, or the names of the traits to log."""
    if isinstance(log, bool | np.bool_):
        return (bool(log),) * len(names)
    if isinstance(log, Mapping):
        log = [name for name in log if log[name]]
    items = [log] if isinstance(log, str) else list(log)
    if any(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != len(names):
            raise InputError(
                f"Give log one True or False for each of {len(names)} traits, or the names of those to log."
            )
        return tuple(map(bool, items))
    logged_names = list(map(data.column, items))
    if unknown_names := [name for name in logged_names if name not in names]:
        raise InputError(
            f"log names {format_list(unknown_names)}, which is not among the traits ({format_list(names)})."
        )
    return tuple(name in logged_names for name in names)
