"""Character matrices in NEXUS. DendroPy rejects `?` among continuous values, and files of several blocks."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from ou_pymc.errors import InputError
from ou_pymc.phylo.names import find_duplicates, select_by_title
from ou_pymc.phylo.nexus import NexusBlock, iterate_blocks, mask_nexus
from ou_pymc.phylo.states import format_polymorphism
from ou_pymc.phylo.text import NUMBER, MaskedText

_TOKEN = re.compile(r"\([^()]*\)|\{[^{}]*\}|[^\s({]+|\S")


def read_matrix(text: str, name: str | None) -> tuple[list[str], list[Any], bool, str | None]:
    """The headers and columns of a data block, species first; whether they are discrete; and its title.

    A column without a label is named "". `name` chooses among several blocks.
    """
    source = mask_nexus(text)
    data_blocks = [block for block in iterate_blocks(source) if block.kind in ("data", "characters")]
    if not data_blocks:
        raise InputError("there is no DATA or CHARACTERS block. Give the file that holds the traits.")
    index, title = (
        (0, data_blocks[0].title)
        if len(data_blocks) == 1
        else select_by_title(name, [b.title for b in data_blocks], "data block")
    )
    block = data_blocks[index]
    options = _parse_options(f"{block.get('dimensions')} {block.get('format')}", source)
    datatype = options.get("datatype", "standard")
    if datatype not in ("standard", "continuous") or {"transpose", "nolabels"} & options.keys():
        raise InputError(
            "only STANDARD and CONTINUOUS matrices with a named row for each species can be read. "
            "Export the traits in that form, or as CSV."
        )
    if not re.fullmatch(r"[1-9]\d{0,5}", options.get("nchar", "")):
        raise InputError("the data block does not say how many columns it has. Add 'dimensions nchar=N;'.")
    column_count, continuous = int(options["nchar"]), datatype == "continuous"
    interleaved = options.get("interleave", "no") != "no"
    missing = {"?", options.get("missing", "?"), options.get("gap", "-")}
    rows = []
    for species, cells in _iterate_rows(block.get("matrix"), column_count, continuous, interleaved):
        cells = ["" if cell.lower() in missing else cell for cell in cells]
        invalid_cells = [
            cell
            for cell in filter(None, cells)
            if not (NUMBER.fullmatch(cell) or cell == "NA" if continuous else cell[0].isalnum() or cell[1:])
        ]
        if invalid_cells or len(cells) != column_count:
            description = (
                f"has {source.restore(invalid_cells[0])!r} among its values"
                if invalid_cells
                else "is too long or short"
            )
            raise InputError(
                f"the row of {source.unquote_token(species)} {description}. Give each species {column_count} values."
            )
        rows.append([source.unquote_token(species).strip(), *cells])
    if not rows or options.get("ntax", str(len(rows))) != str(len(rows)):
        raise InputError(
            f"the matrix has {len(rows)} species where NTAX says {options.get('ntax', 'nothing')}. "
            "Restore the lost rows or correct NTAX."
        )
    labels, states = _parse_labels(block, column_count, source)
    columns: list[Any] = list(map(list, zip(*rows, strict=True)))
    symbols = options.get("symbols", "0123456789").replace(" ", "")
    for number, names in states.items():
        if not continuous:
            columns[number] = _decode_states(columns[number], dict(zip(symbols, names, strict=False)))
    return ["species", *labels], columns, not continuous, title


def _parse_options(text: str, source: MaskedText) -> dict[str, str]:
    pairs = re.findall(r"(\w+)(?:\s*=\s*(\S+))?", text)
    return {key.lower(): source.unquote_token(value).lower() for key, value in pairs}


def _iterate_rows(
    matrix: str, column_count: int, continuous: bool, interleaved: bool
) -> Iterator[tuple[str, list[str]]]:
    if interleaved:
        rows: dict[str, list[str]] = {}
        for species, *rest in filter(None, map(_TOKEN.findall, matrix.splitlines())):
            rows.setdefault(species, []).extend(cell for token in rest for cell in _split_token(token, continuous))
        yield from rows.items()
        return
    tokens = iter(_TOKEN.findall(matrix))
    for species in tokens:
        cells: list[str] = []
        while len(cells) < column_count and (token := next(tokens, None)):
            cells += _split_token(token, continuous)
        yield species, cells


def _split_token(token: str, continuous: bool) -> list[str]:
    """Discrete states are single characters; several in brackets are one polymorphic cell."""
    if continuous:
        return [token]
    if len(token) > 1 and token[0] in "({":
        return ["(" + " ".join(re.findall(r"\w", token)) + ")"]
    return list(token)


def _parse_labels(block: NexusBlock, column_count: int, source: MaskedText) -> tuple[list[str], dict[int, list[str]]]:
    """Return the column labels, and a map from column number to state names in the order of the symbols."""
    labels = {str(i): label for i, label in enumerate(block.get("charlabels").split(), 1)}
    states = {tokens[0]: tokens[1:] for entry in block.get("statelabels").split(",") if (tokens := entry.split())}
    for entry in block.get("charstatelabels").split(","):
        head, _, names = entry.partition("/")
        if tokens := head.split():
            labels[tokens[0]] = " ".join(tokens[1:]) or labels.get(tokens[0], "")
            states[tokens[0]] = names.split() or states.get(tokens[0], [])
    numbers = range(1, column_count + 1)
    state_names = {
        n: [source.unquote_token(name).strip() for name in states[str(n)]] for n in numbers if states.get(str(n))
    }
    return [source.unquote_token(labels.get(str(number), "")) for number in numbers], state_names


def _decode_states(cells: list[str], names: dict[str, str]) -> pd.Categorical:
    """Replace the symbols in `cells` by `names`, in symbol order. `_` and duplicate names are ignored."""
    used_symbols = {symbol.lower() for cell in cells for symbol in re.findall(r"\w", cell)}
    symbols = [*names, *sorted(used_symbols - set(names))]
    invalid_names = {"", "_", *find_duplicates(names.get(symbol, symbol) for symbol in symbols)}
    names = {symbol: name for symbol, name in names.items() if name not in invalid_names}

    def decode_cell(cell: str) -> str | None:
        states = [names.get(symbol.lower(), symbol) for symbol in re.findall(r"\w", cell)]
        return format_polymorphism(states) if len(states) > 1 else states[0] if states else None

    values = list(map(decode_cell, cells))
    order = dict.fromkeys(filter(None, [*map(decode_cell, symbols), *values]))
    return pd.Categorical(values, list(order), ordered=True)
