"""Reading the cells of a text table or a workbook, and detecting the header row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from itertools import chain, takewhile
from pathlib import Path
from zipfile import ZipFile

import pandas as pd

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.phylo.cells import format_cell
from ou_pymc.phylo.names import find_name_index, normalize_name
from ou_pymc.phylo.source import check_file_size
from ou_pymc.phylo.text import NUMBER

SPECIES_HEADER = re.compile(r"(genus )?species( ?name)?|tax(on|a)( name)?|tip([ .]label)?|binomial|scientific ?name")
# A row with this many of the tree's species is a header, and the species are the columns.
MIN_HEADER_SPECIES = 3
# The delimiter is detected from this many rows, or from fewer if they have this many characters.
SAMPLE_ROWS, SAMPLE_CHARACTERS = 200, 1_000_000
# Two cells that could be one number with a decimal comma or a thousands separator.
_SPLIT_NUMBER = re.compile(r",[-+]?\d+(?:\.\d{3})*,(?:\d+(?:e[-+]?\d+)?|\d{3}\.\d+)(?:,|$)", re.I)

type Rows = list[list[str]]


def read_workbook_rows(path: Path, sheet: str | None, tips: Set[str]) -> Rows:
    """Read the cells of `sheet`, or if it is None, of the only sheet that names `tips` or has content."""
    try:
        with ZipFile(path) as archive:
            check_file_size(sum(member.file_size for member in archive.infolist()))
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except InputError:
        raise
    except Exception as error:  # a damaged workbook raises whatever its zip and XML readers do
        raise InputError(f"this is not a readable workbook ({error}). Save it as xlsx or CSV.") from None
    cells = select_sheet(sheets, sheet, tips, "sheet")
    return [[format_cell(cell) for cell in row] for row in cells.to_numpy().tolist()]


def select_sheet(sheets: Mapping[str, pd.DataFrame], sheet: str | None, tips: Set[str], kind: str) -> pd.DataFrame:
    """The table named `sheet`, or else the only one that names tips or has content. `kind` is for messages."""

    def has_tips(table: pd.DataFrame) -> bool:
        labels = (label for axis in table.axes if not isinstance(axis, pd.RangeIndex) for label in axis)
        return any(normalize_name(str(cell)) in tips for cell in chain(labels, table.to_numpy().flat))

    names = [name for name, table in sheets.items() if not table.empty] or list(sheets)[:1]
    if sheet is None and len(names) > 1:
        names = [name for name in names if has_tips(sheets[name])] or names
    if sheet is None and len(names) != 1:
        raise InputError(f"the file has the {kind}s {format_list(names, 20)}. Choose one with sheet=NAME.")
    return sheets[names[0 if sheet is None else find_name_index(sheet, names, kind)]]


def parse_delimited_text(text: str) -> tuple[Rows, str]:
    """Return the rows of `text` and the delimiter, chosen to maximize the count of rows of equal width."""

    def parse_rows(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)

    def score_delimiter(delimiter: str) -> float:
        widths: Counter[int] = Counter()
        with suppress(csv.Error):  # under the wrong delimiter a long row is one cell, too long for `csv`
            widths.update(len(row) for row in parse_rows(sample, delimiter, False) if len(row) > 1)
        return max(widths.values(), default=0) / (2 if delimiter == " " else 1)  # names may contain spaces

    lines = io.StringIO(text).readlines()
    sample = lines[: max(min(SAMPLE_ROWS, SAMPLE_CHARACTERS * len(lines) // (len(text) + 1)), 10)]
    delimiter = max("\t;,| ", key=score_delimiter)
    try:
        return list(parse_rows(lines, delimiter, True)), delimiter
    except csv.Error as error:
        if '"' in text:
            raise InputError(f'the quotation marks do not pair up ({error}). Look for a stray ".') from None
        raise InputError(f"a cell is too long ({error}). Separate the cells with commas or tabs.") from None


def may_have_row_names(rows: Rows, text: str, delimiter: str) -> bool:
    """Whether a header that is one cell short can be attributed to R's row names, which have no header.

    In an unquoted file the extra cell could instead be an unnamed last column, or result from a comma within a cell.
    """
    rows = list(filter(any, rows))
    if text.startswith('"') or len(rows) < 2:
        return True
    header, *body = rows
    if SPECIES_HEADER.fullmatch(normalize_name(header[0])) and len(body[0]) == len(header) + 1:
        row_name, species = body[0][:2]
        if not (NUMBER.fullmatch(row_name) or normalize_name(species) in normalize_name(row_name)):
            return False
    if delimiter != ",":
        return True
    rectangular = all(len(row) == len(header) + 1 for row in body)
    return rectangular and ", " not in text and not all(_SPLIT_NUMBER.search(",".join(row)) for row in body)


def split_header(cells: Rows, tips: Set[str], from_r: bool, spaced: bool) -> tuple[list[str], Rows]:
    """Return the header and the columns below it, excluding blank rows, comments and titles.

    A short row is padded at its end. If `spaced` (space-delimited), any cell could be the missing one, so a short data
    row raises `InputError`.
    """
    rows = [row for row in map(_trim_row, cells) if row]
    comment_prefixes = ("# ", "#") if spaced else ("# ",)  # a space delimiter splits "#" from the comment's text

    def is_comment(row: list[str]) -> bool:
        return row[0][:2] in comment_prefixes

    comment_rows = [_strip_comment_prefix(row) for row in takewhile(is_comment, rows)]
    rows = [row for row in rows if not is_comment(row)]
    if not any(row[0] for row in rows):
        margin = min((next(i for i, cell in enumerate(row) if cell) for row in rows), default=0)
        rows = [row[margin:] for row in rows]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths or len(rows) < 2:
        raise InputError("no table was found. Give a header, then a row of names and values for each species.")
    width = max(widths, key=lambda width: (widths[width], width))
    header, body = _split_species_columns(rows, tips, width, from_r) or _split_species_rows(
        rows, tips, width, from_r, comment_rows
    )
    header = header or [""] * max(widths)
    species_in_header = len(_find_tips(header, tips)) >= MIN_HEADER_SPECIES
    for row in body:
        if len(row) != len(header):
            if len(row) > len(header) or (spaced and (species_in_header or _has_tip(row, tips))):
                raise InputError(
                    f"the row of {row[0]} has {len(row)} cells, but the header has {len(header)}. Name every "
                    "column, write NA for missing values, and quote cells that hold the delimiter."
                )
            row += [""] * (len(header) - len(row))
    return header, [[row[i] for row in body] for i in range(len(header))]


def _split_species_columns(rows: Rows, tips: Set[str], width: int, from_r: bool) -> tuple[list[str], Rows] | None:
    """Return the header and body if the header names the species, and otherwise None."""
    start = next((i for i, row in enumerate(rows[:30]) if _has_tip(row, tips)), len(rows))
    tip_counts = [len(_find_tips(row, tips)) for row in rows[start : start + 2]]
    if len(tip_counts) < 2 or not tip_counts[0] >= MIN_HEADER_SPECIES > tip_counts[1]:
        return None
    header, body = rows[start], rows[start + 1 :]
    # R's row names have no header. A trailing text column may also lack one, and must not shift the species.
    ends_in_values = all(NUMBER.fullmatch(row[-1]) or row[-1] == "NA" for row in body[:SAMPLE_ROWS])
    has_row_names = len(header) == width - 1 and (normalize_name(header[0]) in tips or (from_r and ends_in_values))
    return [""] * has_row_names + header, body


def _split_species_rows(
    rows: Rows, tips: Set[str], width: int, from_r: bool, comment_rows: Rows
) -> tuple[list[str], Rows]:
    """The header, if there is one, and the body of a table with a row for each species."""

    def has_species_header(row: list[str]) -> bool:
        return any(SPECIES_HEADER.fullmatch(normalize_name(cell)) for cell in row)

    def is_data(row: list[str]) -> bool:
        is_number = [bool(NUMBER.fullmatch(cell)) for cell in row]
        has_measurements = all(is_number[1:]) or (any(is_number) and _has_tip(row, tips))
        return bool(row[0]) and (has_measurements or normalize_name(row[0]) in tips) and not has_species_header(row)

    def has_values(row: list[str], following_rows: Rows) -> bool:
        """Whether a cell is a number or recurs in its column, as in the row of a species that is not in the tree."""
        is_repeated = (
            cell == other
            for following_row in following_rows[:SAMPLE_ROWS]
            for cell, other in zip(row, following_row, strict=False)
            if cell
        )
        return not has_species_header(row) and (any(map(NUMBER.fullmatch, row)) or any(is_repeated))

    leading_rows = takewhile(lambda row: not _has_tip(row, tips), rows[:30])
    first_full_index = next(
        i for i, row in enumerate(rows) if len(row) >= width or (len(row) > 1 and _has_tip(row, tips))
    )
    start = next(
        (i for i, row in enumerate(leading_rows) if len(row) >= width and has_species_header(row)), first_full_index
    )
    first_row = rows[start]
    if (
        start
        and len(rows[start - 1]) == width - 1
        and (
            is_data(first_row)
            or has_species_header(rows[start - 1])
            or (from_r and has_values(first_row, rows[start + 1 :]))
        )
    ):
        return [""] * from_r + rows[start - 1], rows[start:]
    for comment_row in reversed(comment_rows):
        may_be_header = is_data(first_row) or (has_species_header(comment_row) and not has_species_header(first_row))
        if len(comment_row) >= width and may_be_header and not is_data(comment_row):
            return comment_row, rows[start:]
    return ([], rows[start:]) if is_data(first_row) else (first_row, rows[start + 1 :])


def _find_tips(row: list[str], tips: Set[str]) -> set[str]:
    return {name for cell in row if not NUMBER.fullmatch(cell) and (name := normalize_name(cell)) in tips}


def _has_tip(row: list[str], tips: Set[str]) -> bool:
    return normalize_name(row[0]) in tips or bool(_find_tips(row, tips))


def _strip_comment_prefix(row: list[str]) -> list[str]:
    return row[1:] if row[0] == "#" else [row[0][1:].strip(), *row[1:]]


def _trim_row(row: list[str]) -> list[str]:
    row = list(map(str.strip, row))
    while row and not row[-1]:
        row.pop()
    return row
