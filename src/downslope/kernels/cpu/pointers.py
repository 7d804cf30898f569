"""Raw memory for Numba code, which then needs nothing from Numba's run-time library."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

INTEGERS, FLOATS = types.CPointer(types.int64), types.CPointer(types.float64)
_WORD = ir.IntType(64)


def _operation(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function of two arguments for Numba code, whose body is `emit(builder, a, b)`."""

    def typer(_: Any, a: Any, b: Any) -> Any:
        return signature, lambda _context, builder, _signature, args: emit(builder, *args)

    return intrinsic(typer)


def _pointer_to(element: Any) -> Callable[..., Any]:
    return lambda builder, address, offset: builder.gep(
        builder.inttoptr(address, element.as_pointer()), [offset]
    )


def _ask(builder: Any, function: Any, handle: Any) -> Any:
    with builder.goto_entry_block():
        answer = builder.alloca(_WORD)
    builder.store(_WORD(0), answer)
    signature = ir.FunctionType(ir.IntType(32), [_WORD, answer.type])
    status = builder.call(builder.inttoptr(function, signature.as_pointer()), [handle, answer])
    failed = builder.icmp_signed("!=", status, status.type(0))
    return builder.select(failed, _WORD(-1), builder.load(answer))


def _call(builder: Any, function: Any, value: Any) -> Any:
    signature = ir.FunctionType(_WORD, [_WORD])
    return builder.call(builder.inttoptr(function, signature.as_pointer()), [value])


def emit_prefetch(builder: Any, address: Any, offset: Any) -> Any:
    """Emit `prefetch`."""
    byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
    hint = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    target = builder.inttoptr(builder.add(address, offset), byte)
    builder.call(hint, [target, word(0), word(3), word(1)])
    return address


def _call_four(builder: Any, function: Any, values: Any) -> Any:
    signature = ir.FunctionType(ir.IntType(32), 4 * [_WORD])
    args = [builder.load(builder.gep(values, [_WORD(at)])) for at in range(4)]
    status = builder.call(builder.inttoptr(function, signature.as_pointer()), args)
    return builder.sext(status, _WORD)


def _claim(builder: Any, counter: Any, count: Any) -> Any:
    return builder.atomic_rmw("add", counter, count, "monotonic")


integers = _operation(INTEGERS(types.int64, types.int64), _pointer_to(_WORD))
"""`integers(address, offset)` points `offset` int64 values past an address."""
floats = _operation(FLOATS(types.int64, types.int64), _pointer_to(ir.DoubleType()))
"""The same for float64."""
claim = _operation(types.int64(INTEGERS, types.int64), _claim)
"""`claim(counter, n)` adds to a counter that threads share, and returns its old value."""
prefetch = _operation(types.int64(types.int64, types.int64), emit_prefetch)
"""`prefetch(address, offset)` starts a cache line on its way. Any address is harmless."""
ask = _operation(types.int64(types.int64, types.int64), _ask)
"""`ask(function, handle)` calls a C getter `status f(handle, &answer)`; -1 if it fails."""
call = _operation(types.int64(types.int64, types.int64), _call)
"""`call(function, value)` calls a C function from one integer to another."""
call_four = _operation(types.int64(types.int64, INTEGERS), _call_four)
"""`call_four(function, values)` calls a C function of four words that returns an int."""


def native(function: Callable[[Any], None]) -> Any:
    """Compile a function of one int64 pointer."""
    return numba.cfunc(types.void(INTEGERS), error_model="numpy")(function)
