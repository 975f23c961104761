"""Validation of a report's output path, and all-or-nothing writing of its files."""

import csv
import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from numbers import Number
from pathlib import Path
from uuid import uuid4

import pandas as pd

from ou_pymc.errors import InputError
from ou_pymc.files import PathLike, translate_write_errors
from ou_pymc.phylo.text import NUMBER

PAGE_FILENAME = "report.html"
SUBDIRECTORY_PATTERNS = {"tables": "*.csv", "figures": "*.pdf"}
MANIFEST_FILENAME = ".written"  # lists the checksum and name of each table and figure of the previous report


def is_html_path(path: PathLike) -> bool:
    """Return whether `path` names a single HTML file rather than an output directory."""
    return Path(path).suffix.lower() == ".html"


def require_writable(path: PathLike, overwrite: bool = False) -> Path:
    """Return the path of the page that `report` would write, or raise its `InputError`. Nothing is modified."""
    if not isinstance(path, str | os.PathLike) or not str(path):
        raise InputError(f"A report needs the path of a directory or of an .html file, not {path!r}.")
    page = Path(path).expanduser() if is_html_path(path) else Path(path).expanduser() / PAGE_FILENAME
    with translate_write_errors(path):
        directories = [
            page.parent,
            *(() if is_html_path(path) else (page.parent / name for name in SUBDIRECTORY_PATTERNS)),
        ]
        for directory in directories:
            existing_ancestor = next(
                ancestor for ancestor in (directory, *directory.parents) if os.path.lexists(ancestor)
            )
            if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK | os.X_OK)):
                raise InputError(
                    f"Cannot write {path}: {existing_ancestor} is not a writable directory. Choose another path."
                )
        if page.is_dir():
            raise InputError(f"Cannot write {page}: it is a directory. Choose another name.")
        existing_files = (
            [page] if os.path.lexists(page) else [] if is_html_path(path) else _list_result_files(page.parent)
        )
    if existing_files and not overwrite:
        raise InputError(f"{existing_files[0]} already exists. Choose another path, or allow overwrite.")
    return page


def _list_result_files(directory: Path) -> list[Path]:
    return [
        file for name, pattern in SUBDIRECTORY_PATTERNS.items() for file in sorted((directory / name).glob(pattern))
    ]


def _format_manifest_entry(name: str, content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode() + b"  " + os.fsencode(name)


def _list_generated_files(directory: Path) -> list[str]:
    """Return the previous report's tables and figures whose checksums still match the manifest."""
    if not (directory / MANIFEST_FILENAME).is_file():
        return []
    recorded = set((directory / MANIFEST_FILENAME).read_bytes().splitlines())
    names = (file.relative_to(directory).as_posix() for file in _list_result_files(directory) if file.is_file())
    return [name for name in names if _format_manifest_entry(name, (directory / name).read_bytes()) in recorded]


def write_report(page: Path, html: str, files: Mapping[str, bytes]) -> None:
    """Write `html` to `page`, and `files` at paths relative to its directory. Any failure rolls back all files."""
    directory, contents = page.parent, dict(files)
    if files:
        contents[MANIFEST_FILENAME] = b"".join(_format_manifest_entry(*file) + b"\n" for file in files.items())
    contents[page.name] = html.encode()
    with translate_write_errors(page):
        directory.mkdir(parents=True, exist_ok=True)
        replaced_files = [
            directory / name
            for name in dict.fromkeys([*(_list_generated_files(directory) if files else ()), *contents])
        ]
        if conflicting_directories := [file for file in replaced_files if file.is_dir()]:
            raise InputError(
                f"Cannot write {conflicting_directories[0]}: it is a directory. Move it, or choose another path."
            )
        # `tempfile` directories are owner-only, and on Windows files moved out of one keep those permissions.
        staging_directory = directory / f".report-{uuid4().hex}"
        staging_directory.mkdir()
        try:
            moves = [
                (file, staging_directory / f"old{i}") for i, file in enumerate(replaced_files) if os.path.lexists(file)
            ]
            for i, (name, content) in enumerate(contents.items()):
                (staging_directory / f"new{i}").write_bytes(content)
                (directory / name).parent.mkdir(exist_ok=True)
                moves.append((staging_directory / f"new{i}", directory / name))
            _move_files(moves)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _move_files(moves: list[tuple[Path, Path]]) -> None:
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.replace(source)
        raise


def slugify_name(name: object) -> str:
    """Return the ASCII alphanumeric runs of `name`, joined by hyphens and cut to 40 characters, for a filename."""
    return "-".join(re.findall(r"[A-Za-z0-9]+", str(name)))[:40]


def encode_csv(table: pd.DataFrame) -> bytes:
    """Encode `table` as CSV with spreadsheet formulas escaped. The byte order mark identifies UTF-8 to Excel."""
    escaped = table.map(_escape_formula).rename(index=_escape_formula, columns=_escape_formula)
    escaped.index.names = [_escape_formula(name) for name in table.index.names]
    return escaped.to_csv(quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").encode("utf-8-sig")


def _escape_formula(cell: object) -> object:
    if cell is None or isinstance(cell, Number) or NUMBER.fullmatch(str(cell)):
        return cell
    return f"'{cell}" if re.match(r"[\t\r\n]|\s*[-=+@]", str(cell)) else cell
