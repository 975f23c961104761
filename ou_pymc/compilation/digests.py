"""The hashes of source code that key the kernel cache."""

import hashlib
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules
from typing import Any


@cache
def compute_source_digest(module: str) -> str:
    """Hash the source of `module` and of the kernel and code generation modules that it imports, recursively.

    Numba checks only the file that defines a kernel, so it would keep stale code when a callee changes.
    """
    source = Path(find_spec(module).origin).read_text(encoding="utf-8")  # type: ignore[arg-type, union-attr]
    imports = re.findall(r"^from (ou_pymc\.(?:kernels|compilation)[\w.]*) import ([\w, ]*)", source, re.MULTILINE)
    modules = (
        f"{package}.{name.split()[0]}" if _get_package_paths(package) else package
        for package, names in imports
        for name in names.split(",")
    )
    return _hash_texts(source, *map(compute_source_digest, dict.fromkeys(modules)))


@cache
def compute_methods_digest(module: str) -> str:
    """Hash the kernel package that contains `module`, which may register methods for its named tuples."""
    return _hash_texts(*map(compute_source_digest, list_sibling_modules(module)))


def list_sibling_modules(module: str) -> list[str]:
    """List the modules in the kernel subpackage that contains `module`."""
    package = module.rpartition(".")[0]
    siblings = iter_modules(_get_package_paths(package)) if package.startswith("ou_pymc.kernels.") else ()
    return [f"{package}.{sibling.name}" for sibling in siblings]


def _get_package_paths(module: str) -> Any:
    return find_spec(module).submodule_search_locations  # type: ignore[union-attr]


def _hash_texts(*texts: str) -> str:
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]
