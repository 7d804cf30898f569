"""Reads a compiled Triton kernel: its accesses to memory, its registers and its loops."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

_AMD_BYTES = {"dwordx4": 16, "dwordx3": 12, "dwordx2": 8, "dword": 4}
_AMD_BYTES |= dict.fromkeys(["short", "ushort", "sshort"], 2)


class Code(NamedTuple):
    sizes: dict[str, list[int]]
    """The bytes of each load and store of global memory."""
    spilled: int
    registers: int
    inexact: tuple[str, ...] = ()
    fused: int = 0
    """How many float32 multiply-adds the compiler was given or made."""
    loops: tuple[list[str], ...] = ()
    """The instructions of each loop that reads global memory."""

    @property
    def warps(self):
        """On sm_80 and sm_90, each quarter of a multiprocessor has 512 registers for each lane,
        which it gives out in eights, to at most 16 warps."""
        return 4 * min(16, 512 // (self.registers + -self.registers % 8))


def is_float64(instruction):
    return bool(re.match(r"D(ADD|MUL|FMA|SETP|MNMX)|\S*\.F64|MUFU\.\w+64", instruction))


def bytes_moved(instruction):
    """To or from global memory, by one thread."""
    if not instruction.startswith(("LDG", "STG")):
        return 0
    width = re.search(r"\.[US]?(8|16|64|128)\b", instruction)
    return int(width[1]) // 8 if width else 4


def _loops(sass):
    """A jump back over an unconditional exit returns from code that is laid out of line."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ +)?([\w.]+)([^;]*);", sass)
    places = {int(line[0], 16): at for at, line in enumerate(lines)}
    for end, (_, _, name, operands) in enumerate(lines):
        if name.startswith("BRA") and (target := re.search(r"0x([0-9a-f]+) *$", operands)):
            body = [line[1:3] for line in lines[places[int(target[1], 16)] : end + 1]]
            if ("", "EXIT") not in body and any(name.startswith("LDG") for _, name in body):
                yield [name for _, name in body]


def _dump(file, flag):
    command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def read_nvidia(kernel):
    ptx, sizes = kernel.asm["ptx"], {"load": [], "store": []}
    for way, lanes, bits in re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bsuf](\d+)\s", ptx):
        sizes["load" if way == "ld" else "store"].append(int(lanes or 1) * int(bits) // 8)
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage, sass = _dump(file, "--dump-resource-usage"), _dump(file, "--dump-sass")
    used = {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", usage)}
    inexact = set(re.findall(r"\b\w+\.(?:\w+\.)*(?:ftz|approx|full)\.\S*f32", ptx))
    fused, spilled = ptx.count("fma.rn.f32"), used["STACK"] + used["LOCAL"]
    return Code(sizes, spilled, used["REG"], tuple(inexact), fused, tuple(_loops(sass)))


def read_amd(kernel):
    text, sizes = kernel.asm["amdgcn"], {"load": [], "store": []}
    for way, kind in re.findall(r"\b(?:global|buffer)_(load|store)_(\w+)", text):
        sizes[way].append(_AMD_BYTES.get(kind, 1))
    keys = "private_segment_fixed_size", "vgpr_count"
    return Code(sizes, *(int(re.search(rf"\.{key}: +(\d+)", text)[1]) for key in keys))
