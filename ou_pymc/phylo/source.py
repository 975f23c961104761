"""Path validation, and reading of text files with decompression and encoding detection."""

import os
from pathlib import Path
from zipfile import ZipFile

from ou_pymc.errors import InputError
from ou_pymc.files import PathLike
from ou_pymc.phylo.text import is_path

MAX_BYTES = 2**30


def resolve_file_path(path: PathLike) -> Path:
    """Return the absolute path of an existing file, so that no library parses a name such as `file:x` as a URL."""
    if not is_path(path):
        raise InputError(f"Expected the path of a file, not a {type(path).__name__}.")
    if not os.path.isfile(os.path.expanduser(path)):
        raise InputError(f"There is no file {str(path)[:200]}. Check the path and the working directory.")
    return Path(os.path.expanduser(path)).absolute()


def read_text(path: Path) -> str:
    """Read and decode a file, decompressing it if its suffix indicates compression."""
    from bs4 import UnicodeDammit  # Lazy imports: in-memory data do not need them.
    from fsspec.implementations.local import LocalFileSystem

    try:
        if path.suffix.lower() == ".zip":
            _require_one_member(path)
        with LocalFileSystem().open(path, compression="infer") as file:
            file.seek(MAX_BYTES)  # decompresses without retaining the output
            check_file_size(MAX_BYTES + len(file.read(1)))
            file.seek(0)
            content = file.read()
    except InputError:
        raise
    except Exception as error:  # each decompressor raises different exception types
        raise InputError(f"the file cannot be read ({error}). Check that it is whole, and its permissions.") from None
    if not content:
        raise InputError("the file is empty. Check that it was saved or copied whole.")
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "mac-roman"]).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_file_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError("the contents are larger than the limit of 1 GB. Thin the file or split it.")


def _require_one_member(path: Path) -> None:
    """Raise unless the zip archive has exactly one member, since only the first is read."""
    with ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise InputError(f"the archive has {len(names)} entries. Unpack it, and give the file that you mean.")
