"""Trait tables from CSV, TSV, xlsx, NEXUS and R data files, with species as rows or as columns."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.display import format_list
from ou_pymc.errors import InputError, prefix_errors
from ou_pymc.files import PathLike
from ou_pymc.phylo import grid
from ou_pymc.phylo.cells import MISSING_TOKENS, ParsedColumn, ParseOptions, format_cell, has_decimal_commas, read_column
from ou_pymc.phylo.matrix import read_matrix
from ou_pymc.phylo.names import find_name_index, format_duplicate_header, normalize_name, require_single_name, to_name
from ou_pymc.phylo.nexus import is_nexus
from ou_pymc.phylo.r_data import is_r_data, read_r_tables
from ou_pymc.phylo.source import read_text, resolve_file_path
from ou_pymc.phylo.text import NUMBER

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MIN_DISTINCT_FRACTION = 0.8


@dataclass
class Table:
    """One source of traits. Each of `columns` is a list of strings, or a typed array.

    `is_positional` is True if the columns are identified by position; unnamed columns then have the header "".
    """

    name: str
    headers: list[str]
    columns: list[Any]
    species: Sequence[str] = ()
    is_positional: bool = False
    discrete: bool = False
    title: str | None = None
    semicolons: bool = False

    def read(self, rows: Sequence[int], conventions: ParseOptions) -> dict[str, ParsedColumn]:
        """Parse each column's values at the indices `rows`, which must be in ascending order."""
        uses_decimal_commas = any(has_decimal_commas(cells) for cells in self.columns if isinstance(cells, list))
        conventions = replace(conventions, semicolons=self.semicolons, has_decimal_commas=uses_decimal_commas)
        row_subset = None if len(rows) == len(self.species) else rows
        return {
            name: read_column(cells, row_subset, conventions)
            for name, cells in zip(self.headers, self.columns, strict=True)
        }


def read_table(
    path: PathLike,
    *,
    species: str | None = None,
    sheet: str | None = None,
    clade: str | None = None,
    missing: Any = None,
    decimal: str | None = None,
) -> pd.DataFrame:
    """Read a trait table without matching it to a tree.

    Parameters
    ----------
    path
        A CSV, TSV, xlsx, NEXUS, .rds or .RData file.
    species, sheet, clade, missing, decimal
        As in `load`. A column whose number format is ambiguous is left as text.

    Returns
    -------
    DataFrame
        Indexed by species. Columns without names are "1", "2" and so on.
    """
    table = as_table(path, "", set(), species, sheet, clade)
    table.headers = [name or str(number) for number, name in enumerate(table.headers, 1)]
    return as_frame(table.read(range(len(table.species)), ParseOptions.from_arguments(missing, decimal)), table.species)


def as_frame(columns: dict[str, ParsedColumn], species: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame({name: column.values for name, column in columns.items()}, pd.Index(species, name="species"))


def as_table(
    traits: Any, name: str, tips: Set[str], species: str | None, sheet: str | None, clade: str | None
) -> Table:
    """Convert a path, DataFrame or Series to a `Table`. The normalized names `tips` identify the species column."""
    if isinstance(traits, pd.Series | pd.DataFrame):
        with prefix_errors(name):
            return _index_by_species(_from_pandas(traits, name), tips, species)
    path = resolve_file_path(traits)
    with prefix_errors(traits):
        if is_r_data(path):
            frame = grid.select_sheet(read_r_tables(path), sheet, tips, "table")
            return _index_by_species(_from_pandas(frame, path.stem), tips, species)
        text = None if path.suffix.lower() in WORKBOOK_SUFFIXES else read_text(path)
        if text is not None and is_nexus(text):
            headers, columns, discrete, title = read_matrix(text, clade)
            table = Table(_get_stem(path), headers, columns, is_positional=True, discrete=discrete, title=title)
            return _index_by_species(table, tips, "species")
        rows, delimiter = (
            (grid.read_workbook_rows(path, sheet, tips), "") if text is None else grid.parse_delimited_text(text)
        )
        may_have_row_names = grid.may_have_row_names(rows, text or "", delimiter)
        headers, columns = grid.split_header(rows, tips, may_have_row_names, spaced=delimiter == " ")
        table = Table(_get_stem(path), headers, columns, is_positional=not any(headers), semicolons=delimiter == ";")
        return _index_by_species(table, tips, species)


def _get_stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() in (".gz", ".zip", ".bz2", ".xz") else path.stem


def _from_pandas(traits: pd.Series | pd.DataFrame, name: str) -> Table:
    """Convert to a `Table`. The index becomes the first column, unless it is an unnamed default RangeIndex."""
    frame = traits.to_frame(traits.name or "trait") if isinstance(traits, pd.Series) else traits
    index, items = frame.index, list(frame.items())
    if index.name is not None or not index.equals(pd.RangeIndex(len(index))):
        labels = ["" if label is None or label in frame.columns else label for label in index.names]
        items = [(label, index.get_level_values(level)) for level, label in enumerate(labels)] + items
    columns = [
        _to_strings(column.array)
        if column.dtype == object or isinstance(column.dtype, pd.StringDtype)
        else column.values
        for _, column in items
    ]
    return Table(name, [flatten_label(label) for label, _ in items], columns)


def flatten_label(label: object) -> str:
    """Convert a pandas column label to a header. The levels of a MultiIndex are joined by underscores."""
    levels = label if isinstance(label, tuple) else (label,)
    return "_".join(filter(None, (to_name(level).strip() for level in levels)))


def _to_strings(column: Any) -> list[str]:
    if isinstance(column, list):
        return column
    cells = np.asarray(column, dtype=object)
    return [format_cell(cell) for cell in np.where(pd.isna(cells), "", cells).tolist()]


def _index_by_species(table: Table, tips: Set[str], species: str | None) -> Table:
    """Move the species column to `Table.species`, and make the remaining headers unique."""
    if len(table.headers) < 2 or not len(table.columns[0]):
        raise InputError("a table needs species' names, in its index or in a column, and a trait.")
    if species is None and _has_species_as_columns(table, tips):
        table, species = _transpose_table(table, tips), "species"
    headers, columns = table.headers, table.columns
    species_index, names = _find_species_column(table, tips, species)
    trait_indices = [i for i in range(len(headers)) if i != species_index]
    if not table.is_positional:  # drop unnamed columns that are row numbers or empty
        trait_indices = [i for i in trait_indices if headers[i] or (i and any(_to_strings(columns[i])))]
        headers = [header or f"column {i + 1}" for i, header in enumerate(headers)]
    header_counts = Counter(headers[i] for i in trait_indices)
    headers = [
        format_duplicate_header(headers[i], i + 1) if headers[i] and header_counts[headers[i]] > 1 else headers[i]
        for i in trait_indices
    ]
    columns = [columns[i] for i in trait_indices]
    if not all(names):
        named_rows = [row for row, name in enumerate(names) if name]
        text_columns = list(map(_to_strings, columns))
        for row in sorted(set(range(len(names))) - set(named_rows)):
            if cells := [text[row] for text in text_columns if text[row].lower() not in MISSING_TOKENS]:
                raise InputError(f"the row with {format_list(cells)} has no species. Name it or delete it.")
        columns = [
            [cells[row] for row in named_rows] if isinstance(cells, list) else cells[named_rows] for cells in columns
        ]
        names = list(filter(None, names))
    return replace(table, headers=headers, columns=columns, species=names)


def _get_candidate_names(column: Any) -> set[str]:
    """Return the normalized non-numeric cells. Numbers are treated as measurements, even if tips are numbered."""
    if not isinstance(column, list) and column.dtype.kind in "iuf":
        return set()
    return {normalize_name(cell) for cell in set(_to_strings(column)) if not NUMBER.fullmatch(cell)}


def _has_species_as_columns(table: Table, tips: Set[str]) -> bool:
    """Return whether the headers match more of `tips` than any other column does."""
    match_count = len(_get_candidate_names(table.headers) & tips)
    other_columns = (
        cells for header, cells in zip(table.headers, table.columns, strict=True) if normalize_name(header) not in tips
    )
    return match_count >= grid.MIN_HEADER_SPECIES and all(
        len(_get_candidate_names(cells) & tips) < match_count for cells in other_columns
    )


def _find_identifier_column(table: Table, candidates: list[int]) -> int | None:
    """Return the index of the column of trait names in a table whose other columns are species, or None.

    It is the first whose distinct count is at least `MIN_DISTINCT_FRACTION` of the largest, which skips annotations
    such as a gene's biotype and allows a few duplicates. Text columns are preferred; numeric columns qualify only to
    the left of every species column.
    """
    text_indices = [i for i in candidates if _get_candidate_names(table.columns[i]) - MISSING_TOKENS]
    leading_indices = [i for position, i in enumerate(candidates) if i == position]
    distinct_counts = {
        i: len(set(_to_strings(table.columns[i])) - MISSING_TOKENS)
        for i in [*text_indices, *leading_indices] or candidates[:1]
    }
    return next(
        (
            i
            for i, distinct_count in distinct_counts.items()
            if distinct_count >= MIN_DISTINCT_FRACTION * max(distinct_counts.values())
        ),
        None,
    )


def _transpose_table(table: Table, tips: Set[str]) -> Table:
    """Transpose `table`, so that each column with a header becomes a row."""
    non_species_indices = [i for i, header in enumerate(table.headers) if normalize_name(header) not in tips]
    identifier_index = _find_identifier_column(table, non_species_indices)
    row_indices = [i for i, header in enumerate(table.headers) if header and i != identifier_index]
    numeric_indices = [
        i for i in row_indices if isinstance(table.columns[i], np.ndarray) and table.columns[i].dtype.kind in "iuf"
    ]
    columns: list[Any]
    if set(row_indices) - set(numeric_indices) <= set(non_species_indices):
        row_indices, columns = numeric_indices, list(np.column_stack([table.columns[i] for i in numeric_indices]))
    else:
        columns = list(map(list, zip(*(_to_strings(table.columns[i]) for i in row_indices), strict=True)))
    headers = [""] * len(columns) if identifier_index is None else _to_strings(table.columns[identifier_index])
    species = [table.headers[i] for i in row_indices]
    return replace(
        table, headers=["species", *headers], columns=[species, *columns], is_positional=identifier_index is None
    )


def _find_species_column(table: Table, tips: Set[str], species: str | None) -> tuple[int, list[str]]:
    """Return the index and cells of the species column. Headers such as "species" are tried first."""
    headers, columns = table.headers, table.columns
    if species is None:
        order = sorted(range(len(headers)), key=lambda i: not grid.SPECIES_HEADER.fullmatch(normalize_name(headers[i])))
    else:
        species = require_single_name(species, "column of species")
        order = [headers.index(species) if species in headers else find_name_index(species, headers, "column")]
    match_counts = {}
    for index in order:
        names = _to_strings(columns[index]) if index == order[0] else None
        match_counts[index] = len(
            tips & (_get_candidate_names(columns[index]) if names is None else set(map(normalize_name, names)))
        )
        if 2 * match_counts[index] >= min(len(tips), len(columns[index])):
            return index, names or _to_strings(columns[index])
    best_index = max(order, key=match_counts.__getitem__)
    epithet_index, binomials = _build_binomials(columns, tips, order)
    if len(tips & set(map(normalize_name, binomials))) > match_counts[best_index]:
        return epithet_index, binomials
    return best_index, _to_strings(columns[best_index])


def _build_binomials(columns: list[Any], tips: Set[str], candidates: list[int]) -> tuple[int, list[str]]:
    """Return the index of the column that best matches the epithets of `tips`, and each row's `genus_epithet` name."""
    parts = [tip.partition(" ") for tip in tips]
    genera, epithets = {genus for genus, _, _ in parts}, {epithet for _, _, epithet in parts if epithet}
    name_sets = list(map(_get_candidate_names, columns))
    genus_index = max(range(len(columns)), key=lambda i: len(name_sets[i] & genera))
    epithet_index = max(candidates, key=lambda i: len(name_sets[i] & epithets))
    pairs = zip(_to_strings(columns[genus_index]), _to_strings(columns[epithet_index]), strict=True)
    return epithet_index, [f"{genus}_{epithet}".strip("_") for genus, epithet in pairs]
