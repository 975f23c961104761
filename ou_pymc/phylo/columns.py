"""Values derived from a table's columns, cached for all the traits that share the table."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from ou_pymc.errors import InputError
from ou_pymc.phylo import labels
from ou_pymc.phylo.long_tables import find_key_candidates
from ou_pymc.phylo.markov import MarkovModel
from ou_pymc.phylo.names import NameLookup, normalize_name, require_single_name, to_name
from ou_pymc.phylo.states import MAX_STATES, States
from ou_pymc.phylo.text import NUMBER
from ou_pymc.phylo.tree import Tree


class Columns:
    """A cache of column lookups, states and Markov models. `rows` is `records` with replicates, else `table`."""

    def __init__(
        self, trees: Sequence[Tree], table: pd.DataFrame, records: pd.DataFrame | None, aliases: Mapping[str, str]
    ) -> None:
        self.trees, self.table, self.aliases = trees, table, aliases
        self.rows = table if records is None else records
        self._states: dict[str, States] = {}
        self._regime_columns: dict[frozenset[str], list[States]] = {}
        self._markov: dict[tuple, MarkovModel] = {}

    @cached_property
    def _lookup(self) -> NameLookup:
        return NameLookup({**self.aliases, **{to_name(column): column for column in self.table.columns.tolist()}})

    @cached_property
    def key_candidates(self) -> list[str]:
        """The columns that could name the trait of each of `rows`, if the table is long."""
        return find_key_candidates(self.rows)

    def find(self, name: str | int) -> str:
        return self._lookup.find(require_single_name(name, "column"), "column")

    def is_categorical(self, column: str | int) -> bool:
        """Whether `column` is a pandas Categorical or mostly text.

        Text among numbers is an error and not a category, however frequent.
        """
        cells = self.rows[self.find(column)]
        if isinstance(cells.dtype, pd.CategoricalDtype):
            return True
        if pd.api.types.is_numeric_dtype(cells):
            return False
        counts = cells.dropna().astype(str).value_counts()
        is_number = np.array([bool(NUMBER.match(cell)) for cell in counts.index], bool)
        return bool(2 * counts[is_number].sum() < counts.sum() and 2 * is_number.sum() <= is_number.size)

    def is_numeric(self, name: str) -> bool:
        """Whether `name` identifies a column that is not categorical."""
        try:
            return not self.is_categorical(name)
        except InputError:
            return False

    def read_levels(self, column: str | int) -> pd.Categorical:
        """A column's level in each of `rows`. Levels are in a Categorical's order, or else numeric or alphabetic."""
        cells = self.rows[self.find(column)]
        is_declared = isinstance(cells.dtype, pd.CategoricalDtype)
        cells = cells.astype("category").cat.remove_unused_categories()
        values = cells.cat.categories
        if pd.api.types.is_numeric_dtype(values):
            names: list[str | None] = list(map(to_name, values))
        else:  # As for regimes, spellings are unified and a polymorphic cell has no single level.
            by_value = pd.Series(cells.array, cells.cat.codes.astype(str), name=cells.name)
            states = States.from_column(by_value, list(map(str, range(len(values)))))
            names = [states.names[row.argmax()] if row.sum() == 1 else None for row in states.allowed]
        order = list(dict.fromkeys(filter(None, names)))
        if len(order) > MAX_STATES:
            raise InputError(f"The column {cells.name} has {len(order)} levels. The limit is {MAX_STATES}.")
        if not is_declared:
            order.sort(key=float if all(map(NUMBER.fullmatch, order)) else str)
        return pd.Categorical(np.array([*names, None], object)[cells.cat.codes], order)

    def get_tip_levels(self, column: str | int) -> pd.Categorical:
        """A column's level for each tip, missing unless all of the species' values are that level."""
        levels, has_value = self.read_levels(column), self.rows[self.find(column)].notna().to_numpy()
        codes = pd.Series(levels.codes, self.rows.index)[has_value].groupby(level=0)
        tip_codes = codes.min().where(codes.nunique() == 1, -1).reindex(self.table.index, fill_value=-1)
        return pd.Categorical.from_codes(tip_codes, dtype=levels.dtype)

    def get_states(self, name: str) -> States:
        if name not in self._states:
            self._states[name] = States.from_column(self.rows[name], self.trees[0].tips)
        return self._states[name]

    def find_regime_columns(self, regimes: Iterable[str]) -> list[States]:
        """Return the `States` of each column that contains some of `regimes`."""
        key = frozenset(map(normalize_name, regimes))
        if key not in self._regime_columns:
            self._regime_columns[key] = labels.find_regime_columns(self.rows, key, self.get_states)
        return self._regime_columns[key]

    def get_markov_model(
        self, name: str, tree: int, model: str = "equal", order: Sequence[object] | None = None
    ) -> MarkovModel:
        """Return the cached Markov model of column `name`, fitted on `trees[tree]`."""
        key = name, tree, model, None if order is None else tuple(order)
        if key not in self._markov:
            self._markov[key] = MarkovModel.fit(self.trees[tree], self.get_states(name), model, key[3])
        return self._markov[key]
