"""Compiles all that a program needs, and describes it to the routines that launch it."""

from dataclasses import replace

from downslope.backends.cpu import machine, routines, threads
from downslope.backends.cpu.records import MARGIN, TILE, Operand, Spec
from downslope.backends.launch import DTYPES
from downslope.ir.graph import Buffer, Level, Program


def by_element(program: Program) -> Program:
    """The program as its body sees it: row, column and indexed buffers are ordinary ones."""
    buffers = {n: Buffer(x.dtype, min(x.level, Level.ELEMENT)) for n, x in program.buffers.items()}
    stores = program.stores | program.sums
    return replace(program, buffers=buffers, stores=stores, sums={}, indexed=frozenset())


def _operands(program: Program) -> tuple[list[dict[Operand, int]], int]:
    """The program's `Operand` records, and the size of their tiles."""
    operands, offset = [], 0
    for at, (name, (dtype, level)) in enumerate(program.buffers.items()):
        size, is_sum = DTYPES[dtype].itemsize, name in program.sums
        if program.indexed and level is not Level.ELEMENT:
            raise NotImplementedError(f"{name!r} is not by element, so no buffer can be indexed")
        operand = {Operand.BUFFER: at, Operand.ITEM_SIZE: size}
        if level > Level.ELEMENT:
            if name in program.stores or (is_sum and dtype not in ("f32", "f64")):
                raise NotImplementedError(f"{name!r} can only be filled with sums of floats")
            operand[Operand.IS_COLUMN], operand[Operand.IS_SUM] = level is Level.COLUMN, is_sum
            routine = ("summing", "add") if is_sum else ("spreading", "spread")
            operand[Operand.ROUTINE] = routines.address(*routine, dtype)
            operand[Operand.TILE_OFFSET] = offset
            offset += (TILE + 2 * MARGIN) * size
        if level > Level.ELEMENT or name in program.indexed:
            operands.append(operand)
    return operands, offset


def _streamed(program: Program) -> tuple[str, ...]:
    """The buffers that the body walks through in order."""
    names = (name for name, it in program.buffers.items() if it.level is Level.ELEMENT)
    return () if program.indexed else tuple(names)


def compile_spec(program: Program) -> list[int]:
    """The program's `Spec` record. All the code that it points to is compiled here."""
    plain = by_element(program)
    operands, tile_bytes = _operands(program)
    if program.indexed and program.blocked:
        raise NotImplementedError("a program with blocks cannot have indexed buffers")
    streamed = _streamed(program)

    def source() -> str:
        return routines.source("body", "body_module", plain, streamed, machine.stops_at_avx2())

    body = machine.entry_point(f"{plain.text()} {streamed}", source)
    walker = "indexed" if program.indexed else "tiles"
    sums = [program.buffers[name].level for name in program.sums]
    fields = {
        Spec.BODY: body,
        Spec.WALK: routines.address(walker, "walk") if operands else body,
        Spec.THREAD_NUMBER: threads.thread_number(),
        Spec.BUFFERS: len(program.buffers),
        Spec.ARGUMENTS: len(program.arguments),
        Spec.REDUCTIONS: len(program.reductions),
        Spec.BLOCKED: program.blocked,
        Spec.INDEXED: bool(program.indexed),
        Spec.ROW_SUMS: sums.count(Level.ROW),
        Spec.COLUMN_SUMS: sums.count(Level.COLUMN),
        Spec.TILE_BYTES: tile_bytes,
        Spec.OPERANDS: len(operands),
    }
    return [
        *(fields[field] for field in sorted(fields)),
        *(kind == "peak" for kind, _ in program.reductions.values()),
        *(operand.get(field, 0) for operand in operands for field in Operand),
    ]
