"""The native loops behind `fingerprints`. They are imported only when they must compile."""

from typing import Any

from downslope.backends.cpu.pointers import ask, call, call_four, integers, native, prefetch

_MIX = 0x2545F4914F6CDD1D


def compile_inspector() -> str:
    """A function that fills one row of address and digest for each tensor object."""

    def inspect(header: Any) -> None:
        count, objects, rows = header[0], integers(header[1], 0), integers(header[2], 0)
        handle_offset, strided, keys_at = header[3], header[4], header[5]
        api = integers(header[6], 0)
        which = 0
        while which < count:
            # After a backward pass all of this is out of the cache, so fetch ahead: the Python
            # object, then the C++ one, then its storage, which is that one's third word.
            if which + 24 < count:
                prefetch(objects[which + 24], handle_offset)
            if which + 16 < count:
                ahead = integers(objects[which + 16] + handle_offset, 0)[0]
                prefetch(prefetch(prefetch(prefetch(ahead, 0), 64), 128), 184)
            if which + 8 < count:
                ahead = integers(objects[which + 8] + handle_offset, 0)[0]
                prefetch(prefetch(integers(ahead, 2)[0], 16), 80)
            handle = objects[which] + handle_offset
            address, digest = -1, 0
            if ask(api[0], handle) == strided:
                dtype, dims = ask(api[1], handle), ask(api[2], handle)
                sizes, strides = ask(api[3], handle), ask(api[4], handle)
                digest = ((dtype * _MIX + ask(api[5], handle)) * _MIX + dims) * _MIX
                digest += ask(api[6], handle) * _MIX + integers(integers(handle, 0)[0], keys_at)[0]
                reach, empty, dim = ask(api[7], handle) + 1, False, 0
                readable = sizes != -1 and strides != -1
                while readable and dim < dims:
                    size, stride = integers(sizes, dim)[0], integers(strides, dim)[0]
                    digest = (digest ^ (digest >> 29)) * _MIX + size
                    digest = (digest ^ (digest >> 29)) * _MIX + (stride if size > 1 else 0)
                    reach += (size - 1) * stride
                    empty = empty or size == 0
                    dim += 1
                if empty:
                    address = 0
                elif readable and reach * call(api[10], dtype) <= ask(api[8], handle):
                    address = ask(api[9], handle)
                    address = address if address != 0 else -1
            rows[2 * which], rows[2 * which + 1] = address, digest
            which += 1

    return native(inspect)


def compile_lister() -> str:
    """A function that writes the addresses of the keys and values of dicts into a table."""

    def list_items(header: Any) -> None:
        count, dicts, table = header[0], integers(header[1], 0), header[2]
        room, next_item, place = header[3], header[4], header[5]
        which, used = 0, 0
        while which < count:
            if which + 16 < count:
                prefetch(dicts[which + 16], 16)
            if which + 8 < count:  # A dict's fifth word points to its items.
                prefetch(prefetch(prefetch(integers(dicts[which + 8], 4)[0], 0), 64), 128)
            integers(place, 0)[0] = 0
            while used + 3 <= room:
                key = table + 8 * used
                if not call_four(next_item, dicts[which], place, key, key + 8):
                    used += 1  # A zero ends each dict.
                    break
                used += 2
            which += 1

    return native(list_items)
