"""The decorators that compile kernels and cache them on disk."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import numba
import numpy as np
from numba.core.ccallback import CFunc
from numba.extending import overload

from ou_pymc.compilation.code_cache import CodeCache
from ou_pymc.compilation.digests import compute_methods_digest, compute_source_digest, list_sibling_modules
from ou_pymc.compilation.linking import Kernel

# NaN and infinity keep IEEE semantics; division by zero returns one of them instead of raising.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}
to_signed: Any = np.int64  # Numba promotes mixed signed and unsigned integers to float, so cast unsigned indices.


def _attach_cache(compiled: Any, function: Callable) -> Any:
    compiled._cache = CodeCache(function, compute_source_digest(function.__module__), compute_methods_digest)
    return compiled


def kernel(function: Callable) -> Any:
    """Compile on first use, cache on disk, and release the GIL while running."""
    return _attach_cache(Kernel(function, {"nogil": True, **OPTIONS}), function)


def jit_reassociate(function: Callable) -> Any:
    """Like `kernel`, but allow floating-point reassociation, so that sums vectorize."""
    return _attach_cache(Kernel(function, {"nogil": True, **OPTIONS, "fastmath": {"reassoc"}}), function)


def inline(function: Callable) -> Any:
    """Compile a small function that LLVM inlines into its callers."""
    wrapper_options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(forceinline=True, **wrapper_options, **OPTIONS)(function)


def inline_no_refcount(function: Callable, always: bool = True) -> Any:
    """Like `inline`, without reference counting. `function` must neither allocate nor return an array."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False, **OPTIONS}
    return numba.njit(forceinline=always, **options)(function)


def jit_no_refcount(function: Callable) -> Any:
    """Like `inline_no_refcount`, for a function that is too long to inline."""
    return inline_no_refcount(function, always=False)


def method(declaration: Callable) -> Any:
    """Declare a generic function that dispatches on the named tuple type of its first argument.

    Add implementations with `register`, either in the package that defines the tuple, or in the package of
    `declaration` in a module that the calling kernels import. The cache key covers only those modules.
    """
    implementations: dict[type, Any] = {}

    def get_implementation(tuple_type: type) -> Any:
        if tuple_type not in implementations:  # A worker process (of `pm.sample`) imports only what it unpickles.
            for module in list_sibling_modules(tuple_type.__module__) + list_sibling_modules(declaration.__module__):
                import_module(module)
        return implementations[tuple_type]

    @wraps(declaration)
    def dispatch(first: Any, *arguments: Any) -> Any:
        return get_implementation(type(first))(first, *arguments)

    options: Any = {"forceinline": True, **OPTIONS}

    @overload(dispatch, jit_options=options, strict=False)
    def select_overload(first: Any, *arguments: Any) -> Callable:
        implementation = get_implementation(first.instance_class)
        return lambda first, *arguments: implementation(first, *arguments)

    dispatch.register = lambda tuple_type: lambda implementation: implementations.setdefault(tuple_type, implementation)  # type: ignore[attr-defined]
    return dispatch


def callback(signature: Any, function: Callable) -> Any:
    """Compile `function` eagerly to a C function, cached on disk."""
    compiled = _attach_cache(
        CFunc(function, (signature.args, signature.return_type), locals={}, options=OPTIONS), function
    )
    compiled.compile()
    return compiled
