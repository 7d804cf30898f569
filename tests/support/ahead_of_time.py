"""Compiles the Triton kernels for GPUs that need not be there, and reads the code that comes out.

It prints a row for each kernel, and then all that it found as one line of JSON. Run it without
TRITON_INTERPRET, with `tests` on the path: `python -m support.ahead_of_time CASE[@TARGET]...`
"""

import json
import sys
from collections import Counter
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from downslope.backends.triton import functions, sums
from downslope.backends.triton.kernel import parts
from downslope.backends.triton.source import options, tile
from downslope.backends.triton.sums_source import LANES, WARPS
from downslope.gradients.compress import sum_program
from downslope.ir.graph import Level, float32_terms

from support.machine_code import bytes_moved, is_float64, read_amd, read_nvidia
from support.matrix import ALL, DEFAULTS

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def compiled(function, target, dtypes, *numbers, **options):
    """Through the call that a launch makes, with a driver that only names the target."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: target,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: TARGETS[target],
        )
    )
    tables = [torch.empty(1, dtype=dtype) for dtype in dtypes]
    return function.run(*tables, *numbers, grid=(1,), warmup=True, **options)


def _pieces(program, names, elements):
    """How many accesses of each size move a thread's elements of these buffers, at best."""
    buffers = [program.buffers[name] for name in names]
    sizes = [elements * int(dtype[1:]) // 8 for dtype, level in buffers if level is Level.ELEMENT]
    return Counter(min(16, size) for size in sizes for _ in range(max(1, size // 16)))


def _loaded(program):
    return [node.attr for node in program.nodes.values() if node.op == "load"]


def _narrow_accesses(program, code, elements, amd):
    """More wide accesses than expected would be the narrow loop's, at addresses that trap."""
    for way, names in (("load", _loaded(program)), ("store", program.stores)):
        for size, wanted in _pieces(program, names, elements).items():
            made = code.sizes[way].count(size)
            if made < wanted or (size == 16 and made > wanted and not amd):
                yield f"{made} {way}s of {size} bytes, not {wanted}"


def _per_weight(program, code, elements):
    """Of the loop with the widest accesses. The bytes that it moves show how far it is unrolled."""
    loop = max(code.loops, key=lambda loop: (max(map(bytes_moved, loop)), len(loop)))
    buffers = [program.buffers[name] for name in (*_loaded(program), *program.stores)]
    each = sum(
        int(dtype[1:]) // 8 * (1 if level is Level.BLOCK else elements) for dtype, level in buffers
    )
    weights = elements * max(1, round(sum(map(bytes_moved, loop)) / each))
    return {
        "instructions": round(len(loop) / weights, 1),
        "float64": max(sum(map(is_float64, loop)) for loop in code.loops) / weights,
    }


def _squares(program):
    """How many sums are of float32 squares, each of which takes two exact multiply-adds."""
    summed = [*program.sums.values(), *(index for _, index in program.reductions.values())]
    return sum((float32_terms(program.nodes, index) or (0, 0))[1] == 2 for index in summed)


def examine(function, program, target):
    """The figures of one kernel, and its faults."""
    amd, numbers = target == "gfx942", [0] * (1 + 2 * len(program.arguments))
    warps, width = (WARPS, LANES) if program.sums else tile(program)
    settings = options(program, nvidia=not amd) | {"num_warps": warps}
    kernel = compiled(
        function, target, (torch.int32, torch.int64, torch.float64), *numbers, **settings
    )
    code = (read_amd if amd else read_nvidia)(kernel)
    elements = width // (warps * TARGETS[target].warp_size)
    faults = [f"{code.spilled} bytes spill"] * bool(code.spilled)
    faults += [f"{op} is inexact" for op in code.inexact]
    if code.fused > 2 * _squares(program) * 2 * elements:
        faults.append(f"{code.fused} multiply-adds are fused")
    if not program.sums:
        faults += _narrow_accesses(program, code, elements, amd)
    whole = [name for name in program.stores if program.buffers[name].level is Level.ELEMENT]
    results = ", ".join([*whole, *program.sums, *program.reductions])
    row = {"target": target, "results": results, "registers": code.registers, "faults": faults}
    row["double"] = any(buffer.dtype == "f64" for buffer in program.buffers.values())
    return row if amd else row | {"warps": code.warps} | _per_weight(program, code, elements)


def _kernels(programs):
    for program in programs:
        summing, rest = parts(program)
        summing = [
            *summing,
            *(sums.segments_program(program.buffers[x].dtype) for x in program.sums),
        ]
        yield from ((functions.sum_function(part), part) for part in summing)
        if rest.nodes:
            yield functions.kernel_function(rest), rest


def _compressing():
    """Starting a sum of gradients, adding to it, and reading it."""
    ways = (False, True), (True, True), (True, False)
    return [sum_program(dtype, *way) for dtype in (torch.bfloat16, torch.float32) for way in ways]


def main():
    cases = {str(case): case.programs for case in ALL + DEFAULTS} | {"compress": _compressing}
    done, rows = set(), []
    for target in TARGETS:
        tables = torch.float64, torch.int32, torch.float64
        compiled(functions.gather, target, tables, 0, enable_fp_fusion=False)
    columns = "case", "target", "registers", "warps", "instructions", "float64", "results"
    print(f"Triton {triton.__version__}. Instructions, and those in float64, are for each weight.")
    print(*columns, sep=" | ")
    for name, _, only in (argument.partition("@") for argument in sys.argv[1:]):
        kernels = _kernels(cases[name]())
        for (function, program), target in product(kernels, [only] if only else TARGETS):
            if (key := (function.src, target)) not in done:
                done.add(key)
                rows.append({"case": name} | examine(function, program, target))
                print(*(rows[-1].get(key, "") for key in columns), *rows[-1]["faults"], sep=" | ")
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
