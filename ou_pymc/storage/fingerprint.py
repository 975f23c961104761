"""Content hashes that identify jobs.

Study directories record fingerprints, so the fingerprint of a value that is already hashed in full must not change.
"""

import copyreg
import hashlib
import json
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property
from inspect import unwrap
from numbers import Number
from pickle import PicklingError
from types import CodeType, EllipsisType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from ou_pymc.errors import InputError
from ou_pymc.storage.plain import Packer
from ou_pymc.storage.references import get_members, get_module_name, get_references, is_library_module

SCALAR_TYPES = Number | str | bytes | slice | EllipsisType | np.generic | None
CONTAINER_TYPES = list | tuple | Mapping | pd.DataFrame
# Fields that format 2 of a study directory lacked. They count only when set, so that such a directory resumes.
ADDED_FIELDS = ("predictor_covariates", "conditioned", "covariates", "whitened")


class _FingerprintPacker(Packer):
    """Packs user code with every value that it refers to, library code by name, and other objects by their state."""

    def __init__(self) -> None:
        super().__init__()
        self.visited: dict[int, tuple[int, Any]] = {}  # Holds each value, so that its id is not reused.
        self.pending: deque[tuple[str, Any]] = deque()
        self.package = ""  # of the outermost function being packed, which counts as user code even if installed

    def describe(self, value: Any) -> tuple[str, list[str]] | None:
        if not is_dataclass(value):
            return None
        names = [item.name for item in fields(value) if item.init and item.compare]
        names = [name for name in names if name not in ADDED_FIELDS or getattr(value, name)]
        return type(value).__name__, [name for name in names if name != "inner_labels"]  # No job reads those.

    def pack(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return super().pack(value if value.dtype.kind in "biuf" else value.tolist())
        if isinstance(value, SCALAR_TYPES | CONTAINER_TYPES):
            return super().pack(value)
        if isinstance(value, CodeType):
            return self.pack([value.co_code.hex(), value.co_names, value.co_consts])
        if isinstance(value, set | frozenset):
            return {"set": self.pack(sorted(value, key=repr))}
        if any(base.__module__ == "pytensor.graph.basic" for base in type(value).__mro__):
            return self._pack_tensor(value)
        if is_dataclass(value) and not isinstance(value, type):
            self.visited.setdefault(id(value), (len(self.visited), value))
            packed = super().pack(value)
            return packed if self._is_library(type(value)) else [self.pack(type(value)), packed]
        if id(value) in self.visited:
            return getattr(value, "__qualname__", {"visited": self.visited[id(value)][0]})
        self.visited[id(value)] = len(self.visited), value
        if isinstance(value, FunctionType):
            return self._pack_function(value)
        state = self._get_definition(value) if isinstance(value, type | ModuleType) else _get_state(value)
        self.pending.append((self.package, state))
        return {"visited": self.visited[id(value)][0]}

    def pack_all(self, value: Any) -> list[Any]:
        """The state of linked objects is packed from a queue, since their depth may exceed the recursion limit."""
        packed = [self.pack(value), self.objects]
        while self.pending:
            self.package, state = self.pending.popleft()
            packed.append(self.pack(state))
        return packed

    def _is_library(self, value: Any) -> bool:
        name = get_module_name(value)
        return is_library_module(name) and name.partition(".")[0] != self.package

    def _get_definition(self, value: type | ModuleType) -> Any:
        if self._is_library(value):
            return value.__name__
        return [value.__name__, getattr(value, "__bases__", ()), get_members(value)]

    def _pack_function(self, function: FunctionType) -> Any:
        outer_package = self.package
        if outer_package and self._is_library(function):
            return self.pack([function.__module__, function.__qualname__, getattr(function, "__wrapped__", None)])
        self.package = outer_package or get_module_name(function).partition(".")[0]
        references = {name: item for name, item in get_references(function).items() if not self._is_import(name, item)}
        parts = [function.__qualname__, function.__code__, function.__defaults__, references]
        optional_parts = [function.__kwdefaults__, vars(function)]
        packed = self.pack(parts + optional_parts if any(optional_parts) else parts)
        self.package = outer_package
        return packed

    def _is_import(self, name: str, value: Any) -> bool:
        """Whether `value` is a library module, or a library function or class under its own name."""
        if isinstance(value, ModuleType):
            return self._is_library(value)
        return callable(value) and getattr(value, "__name__", None) == name and self._is_library(unwrap(value))

    def _pack_tensor(self, tensor: Any) -> Any:
        from pytensor.graph.utils import MissingInputError

        try:
            return super().pack(tensor)
        except InputError, MissingInputError:  # Neither a constant nor a named distribution.
            return cloudpickle.dumps(tensor).hex()


def _get_state(value: Any) -> Any:
    """An object's type and content, by the pickle protocol. Only the type of an open file, a lock or the like."""
    if isinstance(value, pd.Series | pd.Index):
        return [value.name, str(value.dtype), value.tolist(), getattr(value, "index", None)]
    if isinstance(value, property):
        return value.fget
    if isinstance(value, cached_property):
        return value.func
    if hasattr(value, "__func__"):
        return [value.__func__, getattr(value, "__self__", None)]
    if hasattr(value, "__wrapped__"):
        return value.__wrapped__
    try:
        reduced = copyreg.dispatch_table.get(type(value), lambda item: item.__reduce_ex__(4))(value)
    except TypeError, RuntimeError, PicklingError:
        return type(value)
    if isinstance(reduced, str):
        return reduced
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced[1:])]


def fingerprint_value(value: Any) -> str:
    """A short hash of the content of a value, the same in every process."""
    packer = _FingerprintPacker()
    digest = hashlib.sha256(json.dumps(packer.pack_all(value)).encode())
    for parts in packer.arrays.values():
        digest.update(np.concatenate(parts).tobytes())
    return digest.hexdigest()[:16]
