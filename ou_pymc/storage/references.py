"""Introspection of user code: the values that a function, class or module refers to."""

import dis
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any


@cache
def _is_installed_file(filename: str) -> bool:
    roots = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(Path(filename).is_relative_to(root) for root in [*roots, str(Path(__file__).parents[1])])


def get_module_name(value: Any) -> str:
    """The module that defines a function or class, or the name of a module."""
    if isinstance(value, FunctionType):  # `functools.wraps` overwrites `__module__`.
        return value.__globals__.get("__name__", "")
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""


def is_library_module(name: str) -> bool:
    """Whether the module belongs to Python, to an installed package or to ou_pymc."""
    filename = getattr(sys.modules.get(name), "__file__", None)
    return name != "__main__" and (name in sys.builtin_module_names or bool(filename and _is_installed_file(filename)))


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Including those of nested functions and generator expressions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def get_references(function: FunctionType) -> dict[str, Any]:
    """The globals and closure variables that `function` reads, and the user modules that its body imports."""
    references = {}
    for instruction in _iterate_instructions(function.__code__):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
            references[name] = function.__globals__[name]
        elif instruction.opname == "IMPORT_NAME":
            with suppress(ImportError, ValueError):  # A relative or optional import.
                spec = find_spec(name.partition(".")[0])
                if spec and spec.has_location and not _is_installed_file(spec.origin):
                    references[name] = import_module(name)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            references[name] = cell.cell_contents
    return dict(sorted(references.items()))


def get_members(namespace: type | ModuleType) -> dict[str, Any]:
    """The attributes of a class or module, without the metadata that Python adds."""
    return {
        name: member
        for name, member in sorted(vars(namespace).items())
        if not name.startswith("__") or (isinstance(member, FunctionType) and not name.startswith("__annotate"))
    }
