"""Parsing of a column's cells: missing values, decimal marks and thousands separators.

Each column is parsed from its own cells. An ambiguous column keeps its cells and records an `ambiguity`, which raises
an error only if the column is used.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import pandas as pd

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.phylo.names import to_name
from ou_pymc.phylo.text import NUMBER

MISSING_TOKENS = frozenset(
    {"", "?", "-", "\N{EN DASH}", "\N{EM DASH}", ".", "na", "n/a", "<na>", "nan", "null"}
    | {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!", "#spill!", "#calc!"}
)
MISSING_CODES = (-999.0, -9999.0, -99999.0)
# A value in MISSING_CODES is a measurement if it occurs once and another value is within this relative distance.
CODE_RELATIVE_TOLERANCE = 0.1

_GROUP_SEPARATORS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
# The number pattern for each decimal mark, with the other mark or a space as the thousands separator.
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(?:[1-9]\d{{0,2}}(?:[{other}{_GROUP_SEPARATORS}]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:e[-+]?\d+)?"
        r"|[-+]?inf",
        re.I | re.A,
    )
    for mark, other in (".,", ",.")
}
_NORMALIZATION_TABLES = {
    ".": str.maketrans("", "", "," + _GROUP_SEPARATORS),
    ",": str.maketrans(",", ".", "." + _GROUP_SEPARATORS),
}
_PLAIN_NUMBER_CHARACTERS = re.compile(r"[-+.0-9eE]*")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_COMMA_PAIR = re.compile(r"\d+,\d\d?")
_DECIMAL_COMMA = re.compile(r"^[-+]?\d*,(?:\d\d?|\d{4,})$", re.M)


@dataclass(frozen=True)
class ParseOptions:
    """Parsing options from the user and from the file's format. `codes` is None for automatic detection."""

    missing_tokens: frozenset[str] = MISSING_TOKENS
    codes: tuple[float, ...] | None = None
    decimal: str | None = None
    semicolons: bool = False
    has_decimal_commas: bool = False

    @classmethod
    def from_arguments(cls, missing: Any, decimal: str | None) -> ParseOptions:
        if decimal not in (None, ".", ","):
            raise InputError(f'The decimal mark is "." or ",", not {decimal!r}.')
        if missing is None:
            return cls(decimal=decimal)
        if isinstance(missing, bool | dict):
            raise InputError("List the codes for a missing value, as in missing=[-99], or say missing=[] for none.")
        is_collection = isinstance(missing, Iterable) and not isinstance(missing, str)
        cells = [to_name(cell).strip().lower() for cell in (missing if is_collection else [missing])]
        return cls(MISSING_TOKENS.union(cells), tuple(map(float, filter(NUMBER.fullmatch, cells))), decimal)


@dataclass
class ParsedColumn:
    """The parsed `values` of a column.

    `coded` lists the numbers that were automatically detected as missing-value codes. `ambiguity` is the text that
    follows the column's name in the error message, or "".
    """

    values: Any
    coded: tuple[float, ...] = ()
    ambiguity: str = ""


def format_cell(value: object) -> str:
    """Convert `value` to text. A number is zero-padded if its point could be parsed as a thousands separator."""
    if isinstance(value, str):
        return value.strip()
    cell = to_name(value)
    return cell + "0" if _AMBIGUOUS_NUMBER.fullmatch(cell) else cell


def has_decimal_commas(cells: list[str]) -> bool:
    joined = "\n".join(cells)
    return "," in joined and bool(_DECIMAL_COMMA.search(joined))


def read_column(cells: Any, rows: Sequence[int] | None, conventions: ParseOptions) -> ParsedColumn:
    """Parse `rows` (all if None) of `cells`, a list of strings or an array with a dtype inferred by pandas."""
    if isinstance(cells, list):
        return _parse_text_column(cells, rows, conventions)
    array = cells if rows is None else cells[rows]
    if isinstance(array, pd.Categorical):
        missing_cells, coded = _find_missing_cells(map(to_name, array.categories), conventions)
        is_present = [to_name(name) not in missing_cells for name in array.categories]
        return ParsedColumn(
            array.set_categories(array.categories[is_present]), coded
        )  # remove_categories would sort them
    if array.dtype.kind not in "if":
        return ParsedColumn(array)
    numbers = array.astype(float) if isinstance(array, np.ndarray) else array.to_numpy(float, na_value=np.nan)
    column = _mask_missing_codes(numbers, conventions)
    return ParsedColumn(array, ambiguity=column.ambiguity) if column.values is numbers else column


def _parse_text_column(all_cells: list[str], rows: Sequence[int] | None, conventions: ParseOptions) -> ParsedColumn:
    cells = all_cells if rows is None else [all_cells[row] for row in rows]
    if (numbers := _parse_plain_numbers(cells, conventions)) is None:
        cells = _normalize_cells(cells, conventions)
        numbers = _parse_plain_numbers(cells, conventions)
    if numbers is not None:
        return _mask_missing_codes(numbers, conventions)
    unique_cells = list(filter(None, dict.fromkeys(cells)))
    if not all(map(_is_number, unique_cells)):
        return _build_text_column(cells, conventions)
    if polymorphic_cells := _find_polymorphisms(unique_cells):
        ambiguity = (
            f'has {polymorphic_cells[0]!r}, which may be a number or two states. If it is a number, say decimal=",".'
        )
        return _build_text_column(
            cells, conventions, "" if conventions.semicolons or conventions.decimal == "," else ambiguity
        )
    # Rows outside the tree also indicate the decimal mark, but a typo in one of them must not cause an error.
    decimal_mark = _detect_decimal_mark(list(filter(_is_number, _normalize_cells(all_cells, conventions))), conventions)
    if decimal_mark := decimal_mark or _detect_decimal_mark([cell for cell in cells if cell], conventions):
        numbers = np.array([float(cell.translate(_NORMALIZATION_TABLES[decimal_mark]) or "nan") for cell in cells])
        return _mask_missing_codes(numbers, conventions)
    return _build_text_column(cells, conventions, _describe_decimal_ambiguity(unique_cells))


def _normalize_cells(cells: list[str], conventions: ParseOptions) -> list[str]:
    missing_tokens = conventions.missing_tokens
    return ["" if cell.lower() in missing_tokens else cell.replace("\N{MINUS SIGN}", "-") for cell in cells]


def _parse_plain_numbers(cells: list[str], conventions: ParseOptions) -> np.ndarray | None:
    """Fast path for a column whose points are unambiguously decimal points. Return None for any other column."""
    point_is_ambiguous = conventions.semicolons or conventions.has_decimal_commas or conventions.decimal == ","
    if _PLAIN_NUMBER_CHARACTERS.fullmatch("".join(cells)) and not (
        point_is_ambiguous and any(map(_AMBIGUOUS_NUMBER.fullmatch, cells))
    ):
        with suppress(ValueError):
            return np.array([float(cell or "nan") for cell in cells])
    return None


def _is_number(cell: str) -> bool:
    return bool(_NUMBER_PATTERNS["."].fullmatch(cell) or _NUMBER_PATTERNS[","].fullmatch(cell))


def _find_polymorphisms(unique_cells: list[str]) -> list[str]:
    """Return the cells with commas, if each joins two codes that also occur alone and all others are integers."""
    comma_cells = [cell for cell in unique_cells if "," in cell]
    integer_cells = {cell for cell in unique_cells if cell.lstrip("-").isdecimal()}
    is_pair = (
        _COMMA_PAIR.fullmatch(cell) and len(integer_cells.intersection(cell.split(","))) == 2 for cell in comma_cells
    )
    return comma_cells if len(integer_cells) + len(comma_cells) == len(unique_cells) and all(is_pair) else []


def _detect_decimal_mark(cells: list[str], conventions: ParseOptions) -> str | None:
    """Return the decimal mark of the numeric `cells`, or None if it is ambiguous."""
    candidates = [mark for mark, pattern in _NUMBER_PATTERNS.items() if all(map(pattern.fullmatch, cells))]
    ambiguous_cells = list(filter(_AMBIGUOUS_NUMBER.fullmatch, cells))
    separators = {cell[-4] for cell in ambiguous_cells}
    if conventions.decimal in candidates:
        return conventions.decimal
    if not (candidates and ambiguous_cells):
        return candidates[0] if candidates else None
    if len(candidates) == 1:  # 1,310 may be a typo in a column with 2.5, but not with 1,200.5 or 1,200,000
        has_grouping = any(cell.count(",") + cell.count(".") > 1 for cell in cells)
        return candidates[0] if separators == set(candidates) or has_grouping else None
    integers = [abs(int(cell)) for cell in cells if re.fullmatch(r"[-+]?\d{1,3}", cell)]
    # For example, 950 in a column with 1,310.
    integers_are_larger = bool(integers) and median(integers) > max(abs(int(cell[:-4])) + 1 for cell in ambiguous_cells)
    if separators == {","}:
        return "," if conventions.semicolons and not integers_are_larger else None
    return (
        "."
        if separators == {"."} and conventions.semicolons + conventions.has_decimal_commas + integers_are_larger < 2
        else None
    )


def _describe_decimal_ambiguity(unique_cells: list[str]) -> str:
    mismatches = [
        next((cell for cell in unique_cells if not pattern.fullmatch(cell)), "")
        for pattern in _NUMBER_PATTERNS.values()
    ]
    if all(mismatches):
        return f"has both {mismatches[0]!r} and {mismatches[1]!r}. Write it with one decimal mark."
    cell = next(filter(_AMBIGUOUS_NUMBER.fullmatch, unique_cells))
    options = [f'decimal="{mark}"' for mark, mismatch in zip(_NUMBER_PATTERNS, mismatches, strict=True) if not mismatch]
    interpretations = [
        f"{float(cell.translate(_NORMALIZATION_TABLES[option[-2]])):g} with {option}" for option in options
    ]
    return (
        f"has {cell!r}, where the mark may be for decimals or thousands. It is read as {', or '.join(interpretations)}."
    )


def _find_missing_cells(cells: Iterable[str], conventions: ParseOptions) -> tuple[set[str], tuple[float, ...]]:
    """Return the text `cells` that are missing-value codes, and the codes that were detected automatically."""
    codes = MISSING_CODES if conventions.codes is None else conventions.codes
    cells = set(cells)
    code_by_cell = {cell: float(cell) for cell in cells if NUMBER.fullmatch(cell) and float(cell) in codes}
    if conventions.codes is None:
        return set(code_by_cell), tuple(sorted(set(code_by_cell.values()), reverse=True))
    return set(code_by_cell) | {
        cell for cell in cells if cell.lower() in conventions.missing_tokens - MISSING_TOKENS
    }, ()


def _build_text_column(cells: list[str], conventions: ParseOptions, ambiguity: str = "") -> ParsedColumn:
    missing_cells, coded = _find_missing_cells(cells, conventions)
    return ParsedColumn([np.nan if not cell or cell in missing_cells else cell for cell in cells], coded, ambiguity)


def _mask_missing_codes(numbers: np.ndarray, conventions: ParseOptions) -> ParsedColumn:
    if conventions.codes is not None:
        is_missing = np.isin(numbers, conventions.codes)
        return ParsedColumn(np.where(is_missing, np.nan, numbers) if is_missing.any() else numbers)
    if not (numbers <= max(MISSING_CODES)).any():
        return ParsedColumn(numbers)
    detected_codes, ambiguity = detect_missing_codes(numbers), ""
    for code in set(MISSING_CODES) - set(detected_codes):
        code_count, nearby_count = (
            (numbers == code).sum(),
            (np.abs(numbers / code - 1) <= CODE_RELATIVE_TOLERANCE).sum(),
        )
        if code_count > 1 or code_count == nearby_count == 1:
            ambiguity = (
                f"has {code:g}, which may be a measurement or a code for a missing value. "
                f"Say missing=[{code:g}] if it is a code, or missing=[] if it is not."
            )
    return ParsedColumn(
        np.where(np.isin(numbers, detected_codes), np.nan, numbers) if detected_codes else numbers,
        detected_codes,
        ambiguity,
    )


def detect_missing_codes(numbers: np.ndarray) -> tuple[float, ...]:
    """Return the `MISSING_CODES` in `numbers` for which every measurement exceeds `code / 2`."""
    minimum = np.nanmin(numbers[~np.isin(numbers, MISSING_CODES)], initial=0.0)
    return tuple(code for code in MISSING_CODES if minimum > code / 2 and (numbers == code).any())


def parse_numbers(column: pd.Series) -> pd.Series:
    """Convert `column` to floats. Raise `InputError` for text or infinite values.

    A cell such as 1,2 that was kept as text is parsed with a decimal comma.
    """

    def raise_if_invalid(is_invalid: np.ndarray, description: str, remedy: str) -> None:
        if is_invalid.any():
            cells = [f"{cell!r} for {species}" for species, cell in column[is_invalid].items()]
            raise InputError(f"The column {column.name} has {description}: {format_list(cells, 3)}. {remedy}")

    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(float, na_value=np.nan)
    else:
        cells = [str(cell) for cell in column.astype(object).where(column.notna(), "nan")]
        normalized_cells = [cell.replace(",", ".") if _COMMA_PAIR.fullmatch(cell) else cell for cell in cells]
        is_text = np.array([not NUMBER.fullmatch(cell) for cell in normalized_cells], dtype=bool)
        is_non_numeric = is_text & np.array([not _is_number(cell) for cell in cells], dtype=bool)
        remedy = "Write plain numbers without units, or if that stands for no value, list it in missing=[...]."
        raise_if_invalid(is_non_numeric if is_non_numeric.any() else is_text, "text where numbers are needed", remedy)
        values = np.array(normalized_cells, dtype=float)
    raise_if_invalid(np.isinf(values), "values that are not finite", "Correct them, or write NA.")
    return pd.Series(values, column.index)
