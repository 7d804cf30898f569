"""The loop around every program's body. It is imported only when it must compile."""

from llvmlite import ir

from downslope.backends.cpu import control
from downslope.backends.cpu.control import I64, item


def compile_skeleton() -> str:
    """All threads of a launch call it with one header, and take chunks until none is left."""
    builder, header = control.entry_function()
    count, body, *tables, backward = (item(builder, header, at) for at in range(1, 12))

    def row(table: int, at: ir.Value) -> ir.Value:
        return builder.add(tables[2 * table], builder.mul(at, tables[2 * table + 1]))

    with control.loop(builder) as only_while:
        which = builder.atomic_rmw("add", header, I64(1), "monotonic")
        only_while(builder.icmp_signed("<", which, count))
        from_end = builder.sub(builder.sub(count, I64(1)), which)
        which = builder.select(builder.trunc(backward, ir.IntType(1)), from_end, which)
        tensor = builder.load(control.pointer(builder, row(0, which)))
        rows = row(0, which), row(1, tensor), row(2, tensor), row(3, which)
        control.call_address(builder, body, ir.IntType(32), *rows)
    builder.ret_void()
    return str(builder.module)
