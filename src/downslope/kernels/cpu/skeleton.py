"""The Numba kernel around a program's body. It is imported only when something must compile."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from downslope.kernels.cpu.body import Body
from downslope.kernels.cpu.pointers import FLOATS, INTEGERS, claim, floats, integers, native
from downslope.kernels.graph import Program


def compile_kernel(program: Program, span: int) -> Any:
    """A program's kernel, as a Numba cfunc.

    Every thread of a launch calls it with the same header, and takes chunks until
    none is left. A chunk is a run of spans, and a span is up to `span` elements of one row.
    """
    buffers, arguments = len(program.buffers), len(program.arguments)
    reductions = len(program.reductions)

    def typer(_: Any, a: Any, b: Any, c: Any, start: Any, length: Any, block: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            Body(builder, program, args).emit()
            return context.get_dummy_value()

        return types.void(INTEGERS, FLOATS, FLOATS, types.int64, types.int64, types.int64), emit

    body: Any = intrinsic(typer)

    def kernel(header: Any) -> None:
        # The header: next chunk, chunk count, and the tables of chunks, addresses, arguments
        # and results.
        while True:
            which = claim(header, 1)
            if which >= header[1]:
                return
            chunk = integers(header[2], which * 6)
            tensor, block, last, start = chunk[0], chunk[1], chunk[2], chunk[3]
            left_in_row, columns = chunk[4], chunk[5]
            addresses = integers(header[3], tensor * buffers)
            values = floats(header[4], tensor * arguments)
            results = floats(header[5], which * reductions)
            while block < last:
                length = span if span < left_in_row else left_in_row
                body(addresses, values, results, start, length, block)
                block += 1
                start += length
                left_in_row = left_in_row - length if left_in_row > length else columns

    return native(kernel)
