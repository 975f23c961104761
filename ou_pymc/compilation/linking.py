"""Kernels that call each other by address.

Numba copies a callee's code into each caller and optimizes it again, so a kernel five calls deep would be compiled five
times. Here each is compiled once. A caller stores the callee's name and argument types and resolves its address on the
first call, so a kernel that never runs is never loaded.
"""

import ctypes
import pickle
from importlib import import_module
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import fix_returning_optional, impl_ret_new_ref, lower_builtin
from numba.core.registry import CPUDispatcher
from numba.core.serialize import dumps
from numba.extending import intrinsic

SYMBOL = "ou_pymc_address_of"
_link_errors: list[BaseException] = []  # An exception cannot cross the C callback, so it is stored here.


def raise_link_error() -> None:
    """Raise and clear the exception, if any, that prevented a kernel's address from being resolved."""
    if _link_errors:
        error = _link_errors[-1]
        _link_errors.clear()
        raise error


class KernelLinkError(RuntimeError):
    """Raised by compiled code for a null address. Constructing it raises the original exception instead."""

    def __init__(self, *arguments: Any) -> None:
        raise_link_error()
        super().__init__(*arguments)


class Kernel(CPUDispatcher):
    """A dispatcher that is called by address. It must be a module attribute under its function's `__name__`."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions={"nopython": True, "no_cfunc_wrapper": True, **options})
        lower_builtin(self, types.VarArg(types.Any))(lambda *call: _emit_kernel_call(self, *call))

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Strip literal types, so that a constant argument does not trigger recompilation."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)

    def get_overload(self, signature: Any) -> Any:
        """Return the key under which callers look up the lowering of this kernel."""
        return self


def link_by_address(graph: Any, vectors: int) -> Any:
    """Wrap `graph`, a compiled PyTensor function of `vectors` float64 vectors, as an intrinsic.

    The address is process-specific, so callers must not be cached on disk.
    """
    address, signature = _compile_to_address(graph, (types.StarArgTuple([types.float64[::1]] * vectors),))

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _emit_indirect_call(
            ir.IntType(64)(address).inttoptr(cgutils.voidptr_t), context, builder, signature, arguments
        )

    return intrinsic(lambda typing_context, *arguments: (signature, generate))


@global_compiler_lock
def _compile_to_address(function: Any, arguments: tuple) -> tuple[int, Any]:
    function.compile(arguments)
    compiled = function.overloads[arguments]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name), compiled.signature


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
def _resolve_address(message: int, message_size: int) -> int:
    try:
        module, name, arguments = pickle.loads(ctypes.string_at(message, message_size))
        return _compile_to_address(getattr(import_module(module), name), arguments)[0]
    except BaseException as error:
        _link_errors.append(error)
        return 0


binding.add_symbol(SYMBOL, ctypes.cast(_resolve_address, ctypes.c_void_p).value)


def _emit_kernel_call(callee: Kernel, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    message, pointer = dumps((callee.py_func.__module__, callee.py_func.__name__, signature.args)), cgutils.voidptr_t
    cached_address = cgutils.add_global_variable(builder.module, pointer, builder.module.get_unique_name("address"))
    cached_address.linkage, cached_address.initializer = "internal", pointer(None)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(cached_address))):
        resolver = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(pointer, [pointer, ir.IntType(64)]), SYMBOL
        )
        address = builder.call(
            resolver, [context.insert_const_bytes(builder.module, message), ir.IntType(64)(len(message))]
        )
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, address)):
            description = f"The kernel {callee.py_func.__name__} could not be compiled or loaded."
            context.call_conv.return_user_exc(builder, KernelLinkError, (description,))
        builder.store(address, cached_address)
    return _emit_indirect_call(builder.load(cached_address), context, builder, signature, arguments)


def _emit_indirect_call(address: Any, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    function_type = context.call_conv.get_function_type(signature.return_type, signature.args)
    function = builder.bitcast(address, function_type.as_pointer())
    status, value = context.call_conv.call_function(builder, function, signature.return_type, signature.args, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)
    value = fix_returning_optional(context, builder, signature, status, value)
    return impl_ret_new_ref(context, builder, signature.return_type, value)
