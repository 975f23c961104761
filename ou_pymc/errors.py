"""The exceptions for invalid input and unsupported operations."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, table or argument is invalid. The message names it and the remedy."""


class Unsupported(InputError):
    """The model does not support the requested operation. The message gives the reason."""


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix any `InputError` in the block with `source` (a file, tree or hypothesis), unless that is empty."""
    try:
        yield
    except InputError as error:
        error.args = (f"{source}: {error}",) if source != "" else error.args
        raise
