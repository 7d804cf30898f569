"""The loops behind `native_fingerprints`. They only call functions, whose addresses they get."""

from typing import Any

from llvmlite import ir

from downslope.backends.cpu.control import I64, call_address, stack_array
from downslope.backends.cpu.instructions import emit_prefetch
from downslope.backends.cpu.records import API, OTHER_TYPE, Fingerprint, Inspection
from downslope.backends.cpu.words import Function, Word

_MIX = 0x2545F4914F6CDD1D
_BLOCK = 32
_I8, _I32, _F32, _F64 = ir.IntType(8), ir.IntType(32), ir.FloatType(), ir.DoubleType()
ADDRESS, BYTES, DIGEST, VALUE = Fingerprint


def _mixed(digest: Word, *values: Word | int) -> Word:
    for value in values:
        digest = (digest ^ (digest >> 29)) * _MIX + value
    return digest


class _Inspector:
    """It has two halves, which two threads can run side by side.

    The calling thread holds the GIL, takes the state out of its dicts, and puts each object's
    `_cdata` and type into its row. The other half gives the address of that word to torch's C
    interface, on one thread, since asking for an address may copy a lazily cloned storage.

    After a backward pass every object is out of the cache, so both halves take a block in short
    loops, whose misses overlap.
    """

    def __init__(self) -> None:
        self.function = f = Function(1)
        (call,), builder = f.arguments, f.builder
        lists, width, length, rows, api, thread_number, entries, keys, key_count, known = (
            call[at] for at in range(Inspection.FOUND)
        )
        self._api = {name: api[at] for at, name in enumerate(API)}
        self._others, self._dtype, self._item_size = f.variable(0), f.variable(-1), f.variable(0)
        self._misses = f.variable(0)
        found, claims = (call.skip(at).pointer() for at in (Inspection.FOUND, Inspection.CLAIMS))
        thread = f.variable(0)
        with f.when(thread_number > 0):
            thread.set(thread_number() & 0xFFFFFFFF)
        with f.when(thread.equals(0)):
            with f.range(0, width) as which:
                objects = self._api["list_item"](lists, which)
                with f.range(0, length, _BLOCK) as start:
                    end = length.min(start + _BLOCK)
                    with f.when((which > 0) & (which <= key_count)):
                        key = self._api["list_item"](keys, which - 1)
                        self._look_up(entries, key, objects, start, end)
                    with f.when((known > 0) & which.equals(key_count)), f.range(start, end) as at:
                        self._count_keys(self._api["list_item"](entries, at), key_count)
                    with f.when((known > 0) & (which > key_count)):
                        self._take_gradients(self._api["list_item"](lists, 0), objects, start, end)
                    with f.range(start, end) as at:
                        row = rows.skip((which * length + at) * len(Fingerprint))
                        self._find(self._api["list_item"](objects, at), row)
                    builder.store_atomic((which * length + end).value, found, "release", 8)
            call[Inspection.OTHERS], call[Inspection.MISSES] = self._others, self._misses
        is_first = Word(builder, builder.atomic_rmw("add", claims, I64(1), "monotonic")).equals(0)
        with f.when(is_first), f.range(0, width * length, _BLOCK) as start:
            end = (width * length).min(start + _BLOCK)
            with f.loop() as only_while:
                only_while(Word(builder, builder.load_atomic(found, "acquire", 8)) < end)
            for emit in (self._prefetch, self._find_storage, self._describe, self._read_value):
                with f.range(start, end) as at:
                    emit(rows.skip(at * len(Fingerprint)))
            with f.when(known > 0), f.range(start, end) as at:
                row, old = (it.skip(at * len(Fingerprint)) for it in (rows, known))
                moved = (row[ADDRESS] ^ old[ADDRESS]) | (row[BYTES] ^ old[BYTES])
                change = (at < (width - 1) * length).pick(moved, 0) | (row[DIGEST] ^ old[DIGEST])
                with f.when(change.equals(0).pick(0, 1) > 0):
                    call[Inspection.CHANGES] = call[Inspection.CHANGES] + 1

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        return call_address(self.function.builder, self._api[name].value, result, *arguments)

    def _narrow(self, name: str, result: Any, *arguments: Word) -> Word:
        builder = self.function.builder
        return Word(
            builder, builder.zext(self._call(name, result, *(x.value for x in arguments)), I64)
        )

    def _ask(self, name: str, handle: Word) -> Word:
        """The answer of a getter of torch's C interface, or -1 if it fails."""
        answer = self.function.variable(0)
        return self._narrow(name, _I32, handle, answer.address()).equals(0).pick(answer, -1)

    def _type_of(self, thing: Word) -> Word:
        kind = self._api["type_of"](thing)
        self._call("release", ir.VoidType(), kind.value)
        return kind

    def _look_up(self, entries: Word, key: Word, objects: Word, start: Word, end: Word) -> None:
        """`objects[at] = entries[at][key]`, over a block."""
        f, api = self.function, self._api
        values = Word(f.builder, f.builder.ptrtoint(stack_array(f.builder, I64, _BLOCK), I64))
        with f.range(start, end) as at:
            entry = values[at - start] = api["list_item"](entries, at)
            emit_prefetch(f.builder, entry.value, I64(0))
        with f.range(0, end - start) as at:
            entry, values[at] = values[at], 0
            with f.when(self._type_of(entry).equals(api["dict"])):
                value = values[at] = api["dict_item"](entry, key)
                emit_prefetch(f.builder, value.value, I64(0))
        with f.range(start, end) as at:
            value = values[at - start]
            self._misses.set(self._misses + value.equals(0).pick(1, 0))
            with f.when(value > 0):
                self._call("retain", ir.VoidType(), value.value)
                self._call("set_item", _I32, objects.value, at.value, value.value)

    def _count_keys(self, entry: Word, count: Word) -> None:
        with self.function.when(self._misses.equals(0)):  # So it is a dict.
            self._misses.set(self._api["dict_size"](entry).equals(count).pick(0, 1))

    def _take_gradients(self, weights: Word, objects: Word, start: Word, end: Word) -> None:
        """`objects[at] = weights[at].grad`, over a block, unless the call is lost already."""
        f, api = self.function, self._api
        with f.range(start, end) as at, f.when((self._misses + self._others).equals(0)):
            grad = api["attribute"](api["list_item"](weights, at), api["grad"])
            self._misses.set(grad.equals(0).pick(1, 0))
            with f.when(grad > 0):
                self._call("set_item", _I32, objects.value, at.value, grad.value)

    def _find(self, tensor: Word, row: Word) -> None:
        f, api = self.function, self._api
        kind = row[DIGEST] = self._type_of(tensor)
        is_plain = kind.equals(api["Tensor"]) | kind.equals(api["Parameter"])
        row[ADDRESS], row[BYTES], row[VALUE] = 0, is_plain.pick(0, OTHER_TYPE), 0
        self._others.set(self._others + is_plain.pick(0, 1))
        with f.when(is_plain), f.when((number := api["get"](api["cdata"], tensor, 0)) > 0):
            row[ADDRESS] = api["as_pointer"](number)
            self._call("release", ir.VoidType(), number.value)

    def _prefetch(self, row: Word) -> None:
        for line in range(4):
            emit_prefetch(self.function.builder, row[ADDRESS].value, I64(64 * line))

    def _find_storage(self, row: Word) -> None:
        f = self.function
        with f.when(row[ADDRESS] > 0):
            is_strided = self._ask("layout", row).equals(self._api["strided"])
            with f.when(is_strided):
                row[BYTES] = self._ask("storage_size", row)
            row[ADDRESS] = is_strided.pick(row[ADDRESS], 0)

    def _describe(self, row: Word) -> None:
        f, api = self.function, self._api
        cdata, room, kind = f.variable(row[ADDRESS]), row[BYTES], row[DIGEST]
        row[DIGEST], handle = 0, cdata.address()
        with f.when(cdata > 0):
            row[ADDRESS] = row[BYTES] = 0
            names = "dtype", "dim", "device_type", "sizes", "strides"
            dtype, dims, device, sizes, strides = (self._ask(name, handle) for name in names)
            with f.when(dtype.equals(self._dtype).pick(0, 1) > 0):
                self._dtype.set(dtype)
                self._item_size.set(api["element_size"](dtype))
            width, is_cpu = self._item_size.get(), device.equals(api["cpu"])
            is_neg = self._narrow("is_neg", _I8, handle)
            digest = f.variable(_mixed(kind, dtype, dims, device, is_neg))
            with f.when(is_cpu.pick(0, 1) > 0):
                digest.set(_mixed(digest, self._ask("device_index", handle)))
            with f.when(width >= 8):  # No narrower complex type can be stepped.
                digest.set(_mixed(digest, self._narrow("is_conj", _I8, handle)))
            reach, count = f.variable(1), f.variable(1)
            with f.when((sizes >= 0) & (strides >= 0)):
                with f.range(0, dims) as dim:
                    size, stride = sizes[dim], (sizes[dim] > 1).pick(strides[dim], 0)
                    digest.set(_mixed(digest, size, stride))
                    reach.set(reach + (size - 1) * stride)
                    count.set(count * size)
                known = _mixed(digest, 0) | 1
                fits = (reach + self._ask("storage_offset", handle)) * width <= room
                row[DIGEST] = count.equals(0).pick(known, 0)
                with (
                    f.when((count > 0) & fits),
                    f.when((start := self._ask("data_ptr", handle)) > 0),
                ):
                    row[ADDRESS], row[BYTES], row[DIGEST] = start, reach * width, known
                    has_value = width.equals(8) | dtype.equals(api["float32"])
                    row[VALUE] = (dims.equals(0) & is_cpu & has_value).pick(width, 0)

    def _read_value(self, row: Word) -> None:
        """Put a scalar's value in place of its width."""
        f, builder, width = self.function, self.function.builder, row[VALUE]
        with f.when(width.equals(8)):
            row[VALUE] = row[ADDRESS][0]
        with f.when(width.equals(4)):
            number = builder.fpext(builder.load(row[ADDRESS].pointer(_F32)), _F64)
            row[VALUE] = Word(builder, builder.bitcast(number, I64))


def inspect() -> str:
    """All threads call it with one `Inspection`, and it fills a row for each object."""
    return _Inspector().function.finish()


def count() -> str:
    """`(length, addresses, values, width)` sets float64 scalars, or without values adds 1 to
    floats of that width. It reads each counter anew, as torch does, in case processes share it.
    """
    f = Function(4)
    (length, addresses, values, width), builder = f.arguments, f.builder
    with f.range(0, length) as at:
        with f.when(values > 0):
            addresses[at][0] = values[at]
        for size, kind in ((4, _F32), (8, _F64)):
            with f.when(values.equals(0) & width.equals(size)):
                counter = addresses[at].pointer(kind)
                builder.store(builder.fadd(builder.load(counter), kind(1)), counter)
    return f.finish()
