"""A study's output directory: its settings, and its results in Parquet part files."""

import io
import json
import warnings
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import ArrowException

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.files import PathLike, replace_atomically, translate_write_errors
from ou_pymc.storage.fingerprint import fingerprint_value
from ou_pymc.studies.tasks import NOT_RUN, RETRYABLE_ERRORS, concatenate_parts

FORMAT_VERSION = 3  # Earlier formats differ only in their fingerprints: 1 of fits and hypotheses, 2 of user code.
SETTINGS_FILENAME = "settings.json"


def resume_study(directory: Path, job: Any, seed: int) -> list[pd.DataFrame]:
    """Return the results of `job` saved in `directory`, or initialize a new directory and return an empty list."""
    settings = {"format": FORMAT_VERSION, "study": type(job).__name__, "seed": int(seed)}
    for field in fields(job):
        value = getattr(job, field.name)
        settings[field.name] = value if isinstance(value, int | str | bool) else fingerprint_value(value)
    with translate_write_errors(directory):
        if (directory / SETTINGS_FILENAME).exists():
            _require_same_settings(directory, settings)
            return _remove_corrupt_parts(directory)
        if directory.exists() and (not directory.is_dir() or any(directory.glob("part-*"))):
            raise InputError(f"{directory} is a file, or holds results of something else. Choose another directory.")
        directory.mkdir(parents=True, exist_ok=True)
    with replace_atomically(directory / SETTINGS_FILENAME) as file:
        file.write_text(json.dumps(settings, indent=1), encoding="utf-8")
    return []


def save_results(directory: Path, rows: pd.DataFrame) -> None:
    """Write `rows` to a part named after its first task.

    A task with a retryable error gets a separate part, which the next attempt replaces.
    """
    rows = rows[rows.error != NOT_RUN]
    is_retryable = rows.error.isin(RETRYABLE_ERRORS)
    for part in (rows[~is_retryable], *(task_rows for _, task_rows in rows[is_retryable].groupby("task"))):
        if len(part):
            with replace_atomically(directory / f"part-{part.task.iloc[0]:09d}.parquet") as file:
                file.write_bytes(part.to_parquet(index=False))


def read_results(folder: PathLike) -> pd.DataFrame:
    """Read the rows that a study has written to its output directory so far.

    Parameters
    ----------
    folder : the directory that was passed as `out`.

    Returns
    -------
    A table with a row for each replicate, and any failure's reason in `error`.
    """
    folder = Path(folder).expanduser()
    _read_settings(folder)
    parts = _read_parts(folder)
    if corrupt_names := [path.name for path, part in parts.items() if part.empty]:
        warnings.warn(
            f"{folder} has damaged parts ({format_list(corrupt_names)}). Resume the study to redo them.", stacklevel=2
        )
    valid_parts = [part for part in parts.values() if not part.empty]
    return concatenate_parts(valid_parts) if valid_parts else pd.DataFrame(columns=["task", "error"])


def _require_same_settings(directory: Path, settings: dict[str, Any]) -> None:
    saved_settings = _read_settings(directory)
    changed = [
        name
        for name in settings | saved_settings
        if settings.get(name) != saved_settings.get(name) and name != "format"
    ]
    fingerprinted = any(not isinstance(settings.get(name), int) for name in changed)
    if saved_settings["format"] < FORMAT_VERSION and saved_settings.get("study") == settings["study"] and fingerprinted:
        raise InputError(
            f"{directory} was written by another version of ou_pymc, with other settings ({format_list(changed)}) "
            "or with "
            "too incomplete a record of them. Read its results with ou.read_results, and run in another directory."
        )
    if changed:
        raise InputError(
            f"{directory} holds results made with other settings ({format_list(changed)}). Use the same settings "
            "to resume, or another directory."
        )


def _read_settings(directory: Path) -> dict[str, Any]:
    try:
        settings = json.loads((directory / SETTINGS_FILENAME).read_bytes())
        version = settings["format"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{directory} has no readable {SETTINGS_FILENAME}. Give a directory that a study wrote as out=."
        ) from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{directory} has format {version}, from a later ou_pymc. Upgrade to open it.")
    return settings


def _remove_corrupt_parts(directory: Path) -> list[pd.DataFrame]:
    """Return the valid parts. Corrupt parts are deleted, since their tasks may be saved again under other names."""
    parts = _read_parts(directory)
    for path, part in parts.items():
        if part.empty:
            path.unlink()
    return [part for part in parts.values() if not part.empty]


def _read_parts(directory: Path) -> dict[Path, pd.DataFrame]:
    return {path: _read_part(path) for path in sorted(directory.glob("part-*.parquet"))}


def _read_part(path: Path) -> pd.DataFrame:
    """Return a part's rows, or an empty table if it is corrupt. An unreadable file may be valid, so it raises."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from error
    try:
        return pd.read_parquet(io.BytesIO(content))
    except MemoryError:
        raise
    except ArrowException, OSError, ValueError:
        return pd.DataFrame()
