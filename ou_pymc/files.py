"""Atomic file writes: a failure leaves the existing file intact."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from ou_pymc.errors import InputError

type PathLike = str | os.PathLike[str]


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Convert an `OSError` in the block to an `InputError` that names `path` and the cause."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, which replaces `path` only if the block succeeds."""
    expanded_path = os.path.expanduser(path)
    target = Path(os.path.realpath(expanded_path))
    temporary_path = target.parent / f".{uuid4().hex}.partial"
    try:
        with translate_write_errors(path):
            if target.is_dir() or not target.parent.is_dir():
                raise InputError(f"Cannot write {path}: give the name of a file in a directory that exists.")
            # A pipe or device must not be replaced.
            if os.path.exists(expanded_path) and not os.path.isfile(expanded_path):
                yield Path(expanded_path)
                return
            if target.exists() and not os.access(target, os.W_OK):
                raise InputError(f"Cannot write {path}: it is read-only. Choose another name.")
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # The target may not exist, or the file system may lack permission bits.
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
    finally:
        with suppress(OSError):
            temporary_path.unlink()
