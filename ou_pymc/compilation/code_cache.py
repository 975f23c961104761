"""Disk cache of compiled kernels. A corrupt or unwritable cache only causes recompilation."""

import hashlib
import multiprocessing
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from platformdirs import user_cache_path

from ou_pymc.errors import InputError
from ou_pymc.files import replace_atomically


class CodeCache(NullCache):
    """One function's machine code: one file per signature and CPU, prefixed with its checksum.

    Numba's cache numbers its files in a shared index, so two processes that compile concurrently can each load the
    other's code. It also loads files without validation, and requires a writable directory.
    """

    def __init__(self, function: Callable, source_digest: str, methods_digest: Callable[[str], str]) -> None:
        self.function, self.methods_digest = function, methods_digest
        cache_root = Path(numba.config.CACHE_DIR or user_cache_path("ou_pymc"))  # type: ignore[attr-defined]
        self.directory = cache_root / source_digest

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # Sufficient for loading. Numba's full initialization takes ten times as long.
        try:
            checksum, _, code = self._get_cache_path(signature, context.codegen()).read_bytes().partition(b"\n")
        except OSError:
            checksum = code = b""
        if checksum != _compute_checksum(code):
            _announce_compilation()
            return None
        return CompileResult._rebuild(context, *pickle.loads(code))  # type: ignore[attr-defined]

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # These addresses are valid only in this process.
            return
        *parts, environments = result._reduce()
        # The environments of Numba's internal functions are empty, but unpickling them imports their modules and
        # SciPy's linear algebra.
        required_environments = tuple(
            environment
            for environment in environments
            if environment.consts or not environment.globals["__name__"].startswith("numba.")
        )
        code = dumps((*parts, required_environments))
        with suppress(OSError, InputError):
            self.directory.mkdir(parents=True, exist_ok=True)
            with replace_atomically(self._get_cache_path(signature, result.codegen)) as file:
                file.write_bytes(_compute_checksum(code) + b"\n" + code)

    def _get_cache_path(self, signature: Any, codegen: Any) -> Path:
        versions = sys.implementation.cache_tag, numba.__version__
        dispatch_types = getattr(signature, "args", signature)[:1]
        method_digests = [
            self.methods_digest(argument_type.instance_class.__module__)
            for argument_type in dispatch_types
            if hasattr(argument_type, "fields")
        ]
        key = repr((self.function.__module__, signature, method_digests, codegen.magic_tuple(), versions))
        return self.directory / f"{self.function.__name__}-{_compute_checksum(key.encode()).decode()}.nbc"


@cache
def _announce_compilation() -> None:
    if multiprocessing.parent_process() is None:
        print(
            "ou_pymc is compiling what this needs. It is kept, so later runs are faster.", file=sys.stderr, flush=True
        )


def _compute_checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:32].encode()
