"""The operations that kernels need and Numba lacks, as LLVM IR. `kernels/vector/blocks.py` defines a block."""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # Its type stubs count the typing context as an argument of each call.
BLOCK_TYPE = types.Array(types.float64, 2, "C")
MAX_STATE_DIMENSION = 32


@intrinsic
def call_address(context: Any, address: Any, u: Any, work: Any) -> Any:
    """Call the C function `double f(double*, double*)` at an address, given the arrays' addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        doubles = ir.DoubleType().as_pointer()
        function = ir.FunctionType(ir.DoubleType(), [doubles, doubles]).as_pointer()
        pointers = [builder.inttoptr(argument, doubles) for argument in arguments[1:]]
        return builder.call(builder.inttoptr(arguments[0], function), pointers)

    return types.float64(address, u, work), generate


def _get_block_shape(context: Any, builder: Any, state: Any, value: Any) -> tuple[Any, Any]:
    rows = (
        context.make_array(state)(context, builder, value).nitems
        if isinstance(state, types.Array)
        else cgutils.intp_t(len(state))
    )
    return rows, builder.add(rows, cgutils.intp_t(2))


def _make_block_view(context: Any, builder: Any, data: Any, rows: Any, columns: Any) -> Any:
    """Return an array that does not own `data`, and so needs no reference counting."""
    array = context.make_array(BLOCK_TYPE)(context, builder)
    strides = [builder.mul(columns, cgutils.intp_t(8)), cgutils.intp_t(8)]
    context.populate_array(array, data=data, shape=[rows, columns], strides=strides, itemsize=8, meminfo=None)
    return array._getvalue()


def _make_stack_allocator(block_count: int) -> Any:
    def allocate_blocks(context: Any, state: Any) -> Any:
        max_dimension = MAX_STATE_DIMENSION if isinstance(state, types.Array) else len(state)

        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            with builder.goto_entry_block():
                data = builder.alloca(
                    context.get_value_type(types.float64), block_count * max_dimension * (max_dimension + 2)
                )
            rows, columns = _get_block_shape(context, builder, state, arguments[0])
            return _make_block_view(context, builder, data, builder.mul(rows, cgutils.intp_t(block_count)), columns)

        return BLOCK_TYPE(state), codegen

    return intrinsic(allocate_blocks)


# Allocate one block, or two stacked vertically, on the stack. The memory is valid until the caller returns.
stack_block, stack_double_block = _make_stack_allocator(1), _make_stack_allocator(2)


@intrinsic
def get_block(context: Any, state: Any, blocks: Any, index: Any) -> Any:
    """Return a view of `blocks[index]`, where `blocks` has the layout of `allocate_blocks`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows, columns = _get_block_shape(context, builder, state, arguments[0])
        data = context.make_array(blocks)(context, builder, arguments[1]).data
        start = builder.mul(context.cast(builder, arguments[2], index, types.intp), builder.mul(rows, columns))
        return _make_block_view(context, builder, builder.gep(data, [start]), rows, columns)

    return BLOCK_TYPE(state, blocks, index), codegen


@intrinsic
def exchange_lock(context: Any, row: Any, value: Any) -> Any:
    """Atomically store the integer `value` in `row[0]` and return the previous value."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flag = builder.bitcast(
            context.make_array(row)(context, builder, arguments[0]).data, arguments[1].type.as_pointer()
        )
        return builder.atomic_rmw("xchg", flag, arguments[1], "acq_rel")

    return types.int64(row, types.int64), codegen


@intrinsic
def cast_to_pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate
