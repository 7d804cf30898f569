"""Raw memory for Numba code, which then needs nothing from Numba's run-time library."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from downslope.backends.cpu.control import ENTRY
from downslope.backends.cpu.instructions import emit_prefetch

INTEGERS = types.CPointer(types.int64)
_WORD = ir.IntType(64)


def _operation(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function of two arguments for Numba code, whose body is `emit(builder, a, b)`."""

    def typer(_: Any, a: Any, b: Any) -> Any:
        return signature, lambda _context, builder, _signature, args: emit(builder, *args)

    return intrinsic(typer)


def _integers(builder: Any, address: Any, offset: Any) -> Any:
    return builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [offset])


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


def _call_four(_: Any, function: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        callee = builder.inttoptr(
            args[0], ir.FunctionType(ir.IntType(32), 4 * [_WORD]).as_pointer()
        )
        return builder.call(callee, args[1:])

    return types.int32(*5 * [types.int64]), emit


def _claim(builder: Any, counter: Any, count: Any) -> Any:
    return builder.atomic_rmw("add", counter, count, "monotonic")


integers = _operation(INTEGERS(types.int64, types.int64), _integers)
"""`integers(address, offset)` points `offset` int64 values past an address."""
claim = _operation(types.int64(INTEGERS, types.int64), _claim)
"""`claim(counter, n)` adds to a counter that threads share, and returns its old value."""
prefetch = _operation(types.int64(types.int64, types.int64), emit_prefetch)
"""`prefetch(address, offset)` starts a cache line on its way. Any address is harmless."""
ask = _operation(types.int64(types.int64, types.int64), _ask)
"""`ask(function, handle)` calls a C getter `status f(handle, &answer)`; -1 if it fails."""
call = _operation(types.int64(types.int64, types.int64), _call)
"""`call(function, value)` calls a C function from one integer to another."""
call_four = intrinsic(_call_four)
"""`call_four(function, a, b, c, d)` calls a C function of four words that returns an int."""


def native(function: Callable[[Any], None]) -> str:
    """A function of one int64 pointer, as an LLVM module in which it is called `ENTRY`."""
    compiled = numba.cfunc(types.void(INTEGERS), error_model="numpy")(function)
    return str(compiled.inspect_llvm()).replace(f"@{compiled.native_name}(", f"@{ENTRY}(")
