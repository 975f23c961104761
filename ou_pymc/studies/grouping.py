"""Splitting a data set into groups of species by the values of a column."""

from collections import Counter
from dataclasses import replace

import pandas as pd

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.phylo import Dataset
from ou_pymc.phylo.states import _resolve_spellings


class Grouping:
    """The groups that `column` defines, for all traits of one table."""

    def __init__(self, data: Dataset, column: str) -> None:
        self.column = data.column(column)
        labels = _read_labels(data.columns.rows[self.column])
        self.species = {str(label): species for label, species in labels.groupby(labels).groups.items()}
        self.unassigned = data.table.index.difference(labels.index, sort=False)
        self._subsets: dict[str, Dataset] = {}

    def select_group(self, data: Dataset, group: str) -> Dataset:
        """`data.subtree` of the group's species. The traits share one copy of its rows, however wide the table is."""
        records = None if data.records is None else pd.DataFrame(index=data.records.index)
        subset = replace(data, table=pd.DataFrame(index=data.table.index), records=records).subtree(self.species[group])
        if group not in self._subsets:
            self._subsets[group] = data.subtree(self.species[group])
        shared = self._subsets[group]
        return replace(subset, trees=shared.trees, table=shared.table, records=shared.records)

    def describe_unassigned(self, data: Dataset) -> str:
        """A message that names the species with a trait value and no group, or "" if there are none."""
        species = list(self.unassigned.intersection(data.species, sort=False)) if len(self.unassigned) else []
        if not species:
            return ""
        return (
            f"{len(species):,} species with no {self.column} not fitted: {format_list(species)}. Assign each a group."
        )


def _read_labels(cells: pd.Series) -> pd.Series:
    """The group of each species that has one. Spelling variants are merged, as they are for regimes."""
    labels = cells[cells.notna() & (cells.astype(str).str.strip() != "")]
    if labels.empty:
        raise InputError(f"The column {cells.name} is empty for the tree's species. Choose another to group them by.")
    counts = Counter(label.strip() for label in labels if isinstance(label, str))
    spellings = _resolve_spellings(cells.name, {label: [label] for label in counts}, counts)
    labels = labels.map(lambda label: spellings[label.strip()] if isinstance(label, str) else label)
    by_species = labels.groupby(level=0, sort=False)
    if conflicting := list(by_species.nunique().loc[lambda label_count: label_count > 1].index):
        raise InputError(f"There is more than one {cells.name} for {format_list(conflicting)}. Give each species one.")
    return by_species.first()
