"""The `ou-pymc` command. Slow imports are deferred until the arguments have been parsed."""

import gc
import io
import os
import sys
from collections.abc import Sequence

from ou_pymc.cli.arguments import annotate_with_flags, build_parser
from ou_pymc.errors import InputError


def run() -> None:
    """Run `main` as the console entry point, with process-wide settings that reduce import time."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The matrices are small, and idle BLAS threads busy-wait.
    gc.set_threshold(700_000)  # Imports allocate many objects and little garbage.
    status = main()
    gc.freeze()  # Exclude those objects from the garbage collection at exit.
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    # The encoding of redirected output may be unable to represent a species or trait name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    arguments = build_parser().parse_args(argv)
    try:
        from ou_pymc.cli import commands

        return getattr(commands, f"run_{arguments.command}")(arguments) or 0
    except InputError as error:
        print(f"ou-pymc: {annotate_with_flags(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("ou-pymc: interrupted.", file=sys.stderr)
        return 130
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # A broken pipe means that the reader, such as `head`, has exited.
            print(f"ou-pymc: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
