"""A column of discrete states, with polymorphisms, missing values and spelling variants."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.phylo.names import find_name_indices, normalize_name, suggest_names, to_name
from ou_pymc.phylo.text import NUMBER

MAX_STATES = 40


@dataclass(frozen=True, eq=False)
class States:
    """`allowed` is a boolean (species, names) array: the possible states of each species. `names` is sorted."""

    column: str
    names: tuple[str, ...]
    species: pd.Index
    allowed: np.ndarray
    natural_order: Sequence[object] | None
    remarks: tuple[str, ...]

    @classmethod
    def from_column(cls, column: pd.Series, tips: Sequence[str]) -> States:
        """Build from `column`, indexed by species. A species may have any number of rows, including none."""
        present_values = column[column.notna() & (column.astype(str).str.strip() != "")]
        cells = [to_name(cell).strip() for cell in present_values.tolist()]
        cells = list(map({cell: normalize_state_code(cell) for cell in set(cells)}.__getitem__, cells))
        cell_counts = Counter(cells)
        standalone_names = set(map(normalize_name, cell_counts))
        states_by_cell = {cell: _split_polymorphism(cell, standalone_names) for cell in cell_counts}
        spelling = _resolve_spellings(column.name, states_by_cell, cell_counts)
        names = sorted(set(spelling.values()))
        decimal_names = [name for name in names if NUMBER.fullmatch(name) and "." in name]
        if len(names) > MAX_STATES or decimal_names:
            raise InputError(
                f"The column {column.name} has {len(names)} values ({format_list(decimal_names or names)}). "
                f"Regimes are at most {MAX_STATES} names or whole numbers; write a polymorphism as 0&2."
            )
        if len(names) < 2:
            raise InputError(
                f"The column {column.name} has {'only ' + names[0] if names else 'no state'} among the "
                "tree's species. Choose a column with at least two regimes."
            )
        species = pd.Index(tips)
        allowed = np.zeros((len(tips), len(names)), bool)
        codes = {cell: [names.index(spelling[state]) for state in states_by_cell[cell]] for cell in states_by_cell}
        for row, cell in zip(species.get_indexer(present_values.index).tolist(), cells, strict=True):
            allowed[row, codes[cell]] = True
        state_counts = allowed.sum(axis=1)
        allowed[state_counts == 0] = True
        remarks = [f"{old!r} was read as {new!r}." for old, new in spelling.items() if old != new]
        unnumbered_names = [name for name in names if not name[-1].isdigit()]  # numbered regimes are similar by design
        remarks += [
            f"Are {a!r} and {b!r} one regime?" for a, b in combinations(unnumbered_names, 2) if suggest_names([a], [b])
        ]
        for kind, mask in [("without a state", state_counts == 0), ("with several states", state_counts > 1)]:
            if mask.any():
                remarks.append(f"The model chose for {mask.sum():,} species {kind}.")
        return cls(column.name, tuple(names), species, allowed, _infer_natural_order(column, names), tuple(remarks))

    def get_ranks(self, order: Sequence[object] | None) -> np.ndarray:
        """Return the rank of each state in `order`, which defaults to `natural_order`."""
        order = self.natural_order if order is None else order
        indices = [] if order is None else find_name_indices(order, self.names, "state").tolist()
        if sorted(indices) != list(range(len(self.names))):
            raise InputError(
                f"An ordered model needs the order of the states of {self.column}. "
                f"List each of {format_list(self.names, MAX_STATES)} once in order=[...]."
            )
        return np.argsort(indices)


def normalize_state_code(cell: str) -> str:
    """Remove trailing decimal zeros from an integer code, so that "1.0" becomes "1"."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", cell)


def format_polymorphism(states: Sequence[str]) -> str:
    """Format `states` as one polymorphic cell. State names may contain spaces."""
    return "(" + (" " if all(map(str.isalnum, states)) else " & ").join(states) + ")"


def _split_polymorphism(cell: str, standalone_names: set[str]) -> list[str]:
    """Split a polymorphic cell: `(a b)` always; `a&b` or `a/b` if each part is an integer or in `standalone_names`."""
    if re.fullmatch(r"\(.*\)|\{.*\}", cell):
        return cell[1:-1].split(" & ") if " & " in cell else re.findall(r"[^\s,&/|+]+", cell[1:-1])
    parts = re.split(r"\s*[&/|+,;]\s*", cell)
    return parts if all(part.isdigit() or normalize_name(part) in standalone_names for part in parts) else [cell]


def _resolve_spellings(column: object, states_by_cell: dict[str, list[str]], cell_counts: Counter) -> dict[str, str]:
    """Map each label to its most frequent spelling. Raise for short codes, where case may distinguish two states."""
    label_counts: Counter = Counter()
    for cell, labels in states_by_cell.items():
        label_counts.update(dict.fromkeys(labels, cell_counts[cell]))
    canonical_names: dict[str, str] = {}
    for label in sorted(label_counts, key=lambda label: (-label_counts[label], label)):
        if (canonical := canonical_names.setdefault(normalize_name(label), label)) != label and len(label) <= 2:
            raise InputError(
                f"The column {column} has both {canonical!r} and {label!r}. Spell them alike if they are one "
                "regime, or else give them names that differ in more than case."
            )
    return {label: canonical_names[normalize_name(label)] for label in sorted(label_counts)}


def _infer_natural_order(column: pd.Series, names: list[str]) -> list[str] | None:
    if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered:
        return [name for name in map(to_name, column.dtype.categories) if name in names]
    return sorted(names, key=float) if all(map(NUMBER.fullmatch, names)) else None
