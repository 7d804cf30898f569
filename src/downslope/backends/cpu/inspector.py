"""The native loops behind `fingerprints`. They only call functions, whose addresses they get."""

from typing import Any

from llvmlite import ir

from downslope.backends.cpu.control import (
    I64,
    call_address,
    counted,
    entry_function,
    item,
    pointer,
    set_item,
    variable,
    word,
)
from downslope.backends.cpu.instructions import emit_prefetch

ROW = 4
"""The words of a fingerprint: address, size in bytes, digest and value."""
API = (
    *("list_item", "type_of", "release", "as_pointer", "get", "cdata", "Tensor", "Parameter"),
    *("layout", "dtype", "dim", "sizes", "strides", "device_type", "device_index"),
    *("storage_offset", "storage_size", "data_ptr", "element_size", "is_neg", "is_conj"),
    *("strided", "float32", "cpu"),
)
"""What the table of addresses and constants holds."""
OTHER_TYPE = -1
"""The size that marks an object which is neither a Tensor nor a Parameter."""

_MIX = 0x2545F4914F6CDD1D
_BLOCK = 32
_I8, _I32, _F32, _F64 = ir.IntType(8), ir.IntType(32), ir.FloatType(), ir.DoubleType()


class _Inspector:
    """After a backward pass every tensor is out of the cache. So each block of them goes through
    three short loops, whose misses overlap, and not through one long one.
    """

    def __init__(self) -> None:
        self.builder, self._header = b, header = entry_function()
        self._objects, count, rows, api = (item(b, header, at) for at in range(4))
        self._api = {name: item(b, pointer(b, api), at) for at, name in enumerate(API)}
        with counted(b, 0, count, _BLOCK) as start:
            end = b.add(start, word(_BLOCK))
            end = b.select(b.icmp_signed("<", end, count), end, count)
            for emit in (self._find, self._find_storage, self._describe):
                with counted(b, start, end) as at:
                    emit(at, b.gep(pointer(b, rows), [b.mul(at, word(ROW))]))
        b.ret_void()

    def _call(self, name: str, *arguments: Any, result: Any = I64) -> Any:
        return call_address(self.builder, self._api[name], result, *map(word, arguments))

    def _ask(self, name: str, handle: Any) -> Any:
        """The answer of a getter of torch's C interface, or -1 if it fails."""
        b, answer = self.builder, variable(self.builder, 0)
        status = self._call(name, handle, answer, result=_I32)
        return b.select(b.icmp_signed("==", status, _I32(0)), b.load(answer), word(-1))

    def _is(self, value: Any, relation: str, other: Any) -> Any:
        other = self._api[other] if isinstance(other, str) else word(other)
        return self.builder.icmp_signed(relation, value, other)

    def _mixed(self, digest: Any, *values: Any) -> Any:
        b = self.builder
        for value in values:
            digest = b.add(b.mul(b.xor(digest, b.lshr(digest, word(29))), word(_MIX)), value)
        return digest

    def _find(self, at: Any, row: Any) -> None:
        """The row gets `tensor._cdata`, whose address the C interface takes, and the type."""
        b, tensor = self.builder, self._call("list_item", self._objects, at)
        kind = self._call("type_of", tensor)
        self._call("release", kind, result=ir.VoidType())
        for place, value in enumerate((word(0), word(OTHER_TYPE), kind, word(0))):
            set_item(b, row, place, value)
        is_plain = b.or_(self._is(kind, "==", "Tensor"), self._is(kind, "==", "Parameter"))
        with b.if_else(is_plain) as (plain, other):
            with plain:
                number = self._call("get", self._api["cdata"], tensor, 0)
                with b.if_then(self._is(number, "!=", 0)):
                    set_item(b, row, 0, cdata := self._call("as_pointer", number))
                    self._call("release", number, result=ir.VoidType())
                    for line in range(4):
                        emit_prefetch(b, cdata, word(64 * line))
            with other:
                set_item(b, self._header, 4, word(1))

    def _find_storage(self, at: Any, row: Any) -> None:
        b = self.builder
        with b.if_then(self._is(item(b, row, 0), "!=", 0)):
            set_item(b, row, 1, word(0))
            with b.if_else(self._is(self._ask("layout", row), "==", "strided")) as (dense, other):
                with dense:
                    set_item(b, row, 1, self._ask("storage_size", row))
                with other:
                    set_item(b, row, 0, word(0))

    def _describe(self, at: Any, row: Any) -> None:
        b = self.builder
        handle, room, kind = variable(b, item(b, row, 0)), item(b, row, 1), item(b, row, 2)
        set_item(b, row, 2, word(0))
        with b.if_then(self._is(b.load(handle), "!=", 0)):
            set_item(b, row, 0, word(0))
            set_item(b, row, 1, word(0))
            names = "dtype", "dim", "device_type", "device_index", "sizes", "strides"
            dtype, dims, device, index, sizes, strides = (self._ask(name, handle) for name in names)
            lazy = (b.zext(self._call(it, handle, result=_I8), I64) for it in ("is_neg", "is_conj"))
            digest = variable(b, self._mixed(kind, dtype, dims, device, index, *lazy))
            reach, count = variable(b, 1), variable(b, 1)
            with b.if_then(b.and_(self._is(sizes, "!=", -1), self._is(strides, "!=", -1))):
                with counted(b, 0, dims) as dim:
                    size, stride = (item(b, pointer(b, it), dim) for it in (sizes, strides))
                    stride = b.select(self._is(size, ">", 1), stride, word(0))
                    b.store(self._mixed(b.load(digest), size, stride), digest)
                    b.store(b.add(b.load(reach), b.mul(b.sub(size, word(1)), stride)), reach)
                    b.store(b.mul(b.load(count), size), count)
                known = b.or_(self._mixed(b.load(digest), word(0)), word(1))
                width = self._call("element_size", b.trunc(dtype, _I32))
                end = b.mul(b.add(b.load(reach), self._ask("storage_offset", handle)), width)
                with b.if_else(self._is(b.load(count), "==", 0)) as (empty, filled):
                    with empty:
                        set_item(b, row, 2, known)
                    with filled, b.if_then(self._is(end, "<=", room)):
                        address = self._ask("data_ptr", handle)
                        with b.if_then(self._is(b.add(address, word(1)), ">", 1)):
                            for place, value in enumerate((address, b.mul(b.load(reach), width))):
                                set_item(b, row, place, value)
                            set_item(b, row, 2, known)
                            is_scalar = self._is(dims, "==", 0)
                            with b.if_then(b.and_(is_scalar, self._is(device, "==", "cpu"))):
                                self._read_value(row, address, dtype, width)

    def _read_value(self, row: Any, address: Any, dtype: Any, width: Any) -> None:
        b = self.builder
        with b.if_then(self._is(width, "==", 8)):
            set_item(b, row, 3, b.load(pointer(b, address), align=1))
        with b.if_then(self._is(dtype, "==", "float32")):
            number = b.fpext(b.load(pointer(b, address, _F32), align=1), _F64)
            set_item(b, row, 3, b.bitcast(number, I64))


def inspector_module() -> str:
    """Fills a row for each object of a list.

    The header has the list, its length, the rows, the `API` table, and a word that is set if any
    object is of another type.
    """
    return str(_Inspector().builder.module)


def counter_module() -> str:
    """Adds 1 to float32 or float64 counters, or sets float64 values.

    The header has a count, the table of addresses, that of values or 0, and the width in bytes.
    The window between reading and writing a counter is as short as in torch's `+= 1`.
    """
    b, header = entry_function()
    count, addresses, values, width = (item(b, header, at) for at in range(4))
    with counted(b, 0, count) as at:
        address = item(b, pointer(b, addresses), at)
        with b.if_else(b.icmp_signed("!=", values, word(0))) as (setting, adding):
            with setting:
                b.store(item(b, pointer(b, values), at), pointer(b, address), align=1)
            with adding:
                for size, kind in ((4, _F32), (8, _F64)):
                    with b.if_then(b.icmp_signed("==", width, word(size))):
                        cell = pointer(b, address, kind)
                        b.store(b.fadd(b.load(cell, align=1), kind(1)), cell, align=1)
    b.ret_void()
    return str(b.module)
