"""Finds what object code needs from outside, before LLVM does: it ends the process on a miss."""

import ctypes
import struct
import sys
from collections.abc import Iterator

ALLOWED = frozenset({"memset", "memcpy", "memmove", "bzero", "__bzero", "__chkstk"})
"""LLVM may turn a loop into one of the C library's, and on Windows it probes a large frame."""
_FLOAT16_HELPERS = ("__extendhf", "__trunc", "__gnu_")


def _name(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()


def _elf(code: bytes) -> Iterator[str]:
    (first,) = struct.unpack_from("<Q", code, 0x28)
    length, count = struct.unpack_from("<HH", code, 0x3A)
    sections = [struct.unpack_from("<4xI16xQQI", code, first + at * length) for at in range(count)]
    for kind, start, size, link in sections:
        if kind == 2:  # SHT_SYMTAB
            for name, section in struct.iter_unpack("<I2xH16x", code[start : start + size]):
                if name and not section:
                    yield _name(code, sections[link][1] + name)


def _mach_o(code: bytes) -> Iterator[str]:
    (commands,), at = struct.unpack_from("<I", code, 16), 32
    for _ in range(commands):
        kind, length = struct.unpack_from("<II", code, at)
        if kind == 2:  # LC_SYMTAB
            start, count, names = struct.unpack_from("<III", code, at + 8)
            for name, flags in struct.iter_unpack("<IB11x", code[start : start + 16 * count]):
                if not flags & 0xEE:  # Neither for a debugger nor defined.
                    yield _name(code, names + name).removeprefix("_")
        at += length


def undefined(code: bytes) -> set[str]:
    """The C names of an object file's outside symbols. On Windows too, LLVM loads ELF."""
    if code.startswith(b"\x7fELF\x02\x01"):
        return set(_elf(code))
    if code.startswith(b"\xcf\xfa\xed\xfe"):
        return set(_mach_o(code))
    raise RuntimeError("the CPU kernels need a 64-bit little-endian system")


def _system_library() -> ctypes.CDLL:
    return ctypes.CDLL("ntdll" if sys.platform == "win32" else None)


def resolve(code: bytes) -> dict[str, int]:
    """The address of each outside symbol. It raises unless all are allowed and found."""
    addresses = {}
    for name in sorted(undefined(code)):
        if name.startswith(_FLOAT16_HELPERS):
            raise RuntimeError("this CPU has no float16 conversion instructions")
        if name not in ALLOWED:
            raise RuntimeError(f"the kernel calls {name}, which is not an allowed outside symbol")
        function = getattr(_system_library(), name, None)
        if function is None:
            raise RuntimeError(f"the kernel calls {name}, which this system does not have")
        addresses[name] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return addresses
