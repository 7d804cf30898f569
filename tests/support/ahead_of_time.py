"""Compiles the Triton kernels for GPUs that need not be there, and reads the code that comes out.

Run it as `python tests/ahead_of_time.py CASE[@TARGET]...`, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from downslope.backends.triton import functions
from downslope.backends.triton.source import options, source, tile
from downslope.ir.graph import Level

from support.matrix import ALL

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_AMD_BYTES = {
    "dwordx4": 16,
    "dwordx3": 12,
    "dwordx2": 8,
    "dword": 4,
    "short": 2,
    "ushort": 2,
    "sshort": 2,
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


def read_nvidia(kernel):
    """The bytes of each load and store of global memory, the bytes spilled, and inexact maths."""
    ptx, sizes = kernel.asm["ptx"], {"load": [], "store": []}
    for way, lanes, bits in re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bsuf](\d+)\s", ptx):
        sizes["load" if way == "ld" else "store"].append(int(lanes or 1) * int(bits) // 8)
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", usage)}
    inexact = re.findall(r"\b\w+\.(?:\w+\.)*(?:ftz|approx|full)\.\S*f32|\bfma\.rn\.f32", ptx)
    return sizes, used["STACK"] + used["LOCAL"], inexact


def read_amd(kernel):
    text, sizes = kernel.asm["amdgcn"], {"load": [], "store": []}
    for way, kind in re.findall(r"\b(?:global|buffer)_(load|store)_(\w+)", text):
        sizes[way].append(_AMD_BYTES.get(kind, 1))
    return sizes, int(re.search(r"\.private_segment_fixed_size: +(\d+)", text)[1]), []


def _pieces(program, names, elements):
    """How many accesses of each size move a thread's elements of these buffers, at best."""
    buffers = [program.buffers[name] for name in names]
    sizes = [elements * int(dtype[1:]) // 8 for dtype, level in buffers if level is Level.ELEMENT]
    return Counter(min(16, size) for size in sizes for _ in range(max(1, size // 16)))


def faults(program, target):
    """More wide accesses than expected would be the narrow loop's, at addresses that trap."""
    amd, numbers = target == "gfx942", [0] * (1 + 2 * len(program.arguments))
    function, tables = functions.kernel_function(program), (torch.int32, torch.int64, torch.float64)
    kernel = compiled(function, target, tables, *numbers, **options(program, nvidia=not amd))
    sizes, spilled, inexact = (read_amd if amd else read_nvidia)(kernel)
    found = [f"{spilled} bytes spill"] * bool(spilled) + [f"{op} is inexact" for op in set(inexact)]
    warps, width = tile(program)
    elements = width // (warps * TARGETS[target].warp_size)
    loaded = {node.attr for node in program.nodes.values() if node.op == "load"}
    for way, names in (("load", loaded), ("store", program.stores)):
        for size, wanted in _pieces(program, names, elements).items():
            made = sizes[way].count(size)
            if made < wanted or (size == 16 and made > wanted and not amd):
                found.append(f"{made} {way}s of {size} bytes, not {wanted}")
    return found


def main():
    cases, done, found = {str(case): case for case in ALL}, set(), []
    for target in TARGETS:
        tables = torch.float64, torch.int64, torch.float64, torch.int32
        compiled(functions.gather, target, tables, enable_fp_fusion=False)
    for name, _, only in (argument.partition("@") for argument in sys.argv[1:]):
        for program, target in product(cases[name].programs(), [only] if only else TARGETS):
            if (key := (source(program), target)) not in done:
                done.add(key)
                found += [f"{name} on {target}: {fault}" for fault in faults(program, target)]
    print(json.dumps({"kernels": len(done), "faults": found}))


if __name__ == "__main__":
    main()
