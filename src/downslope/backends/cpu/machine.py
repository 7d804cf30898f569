"""Turns an LLVM module into machine code in this process, through the disk cache.

The cache keeps plain object code, which llvmlite loads in a few milliseconds.
"""

import hashlib
import os
import re
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding as llvm

from downslope.backends import disk_cache
from downslope.backends.cpu import symbols
from downslope.backends.cpu.control import ENTRY

_lock = threading.Lock()
_loaded: dict[str, tuple[int, Any]] = {}
"""Each kernel's address, and the engine that keeps its code mapped."""


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@cache
def _cpu() -> tuple[str, str]:
    """The CPU's name and features, which the environment can narrow."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = (
        os.environ.get(f"DOWNSLOPE_{key}", os.environ.get(f"NUMBA_{key}"))
        for key in ("CPU_NAME", "CPU_FEATURES")
    )
    if features is None:
        features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return name or llvm.get_host_cpu_name(), features


def target_machine(triple: str, name: str, features: str) -> Any:
    """A code generator for a system and a CPU, set up for code that is loaded into a process."""
    target = llvm.Target.from_triple(triple)
    reloc = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
    return target.create_target_machine(
        cpu=name, features=features, opt=3, reloc=reloc, codemodel="jitdefault", jit=True
    )


def _this_machine() -> Any:
    name, features = _cpu()
    return target_machine(llvm.get_process_triple(), name, features)


def stops_at_avx2() -> bool:
    """Whether AVX2's are the widest integer vectors. Only LLVM knows what a CPU's name implies."""
    text = """define <16 x i32> @f(<16 x i32> %a, <16 x i32> %b) {
      %sum = add <16 x i32> %a, %b
      ret <16 x i32> %sum
    }"""
    return bool(re.search("vpaddd.*ymm", _this_machine().emit_assembly(llvm.parse_assembly(text))))


@cache
def _toolchain() -> bytes:
    """Everything beside the description that decides the code."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    facts = (llvmlite.__version__, llvm.get_process_triple(), _cpu())
    return hashlib.sha256(repr(facts).encode() + sources).digest()


def object_code(text: str, machine: Any) -> bytes:
    """A module's object file."""
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    for function in module.functions:
        if function.name != ENTRY and not function.is_declaration:
            function.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    tools = llvm.create_pass_builder(machine, tuning)
    tools.getModulePassManager().run(module, tools)
    code: bytes = machine.emit_object(module)
    return code


def _load(code: bytes) -> tuple[int, Any]:
    for name, address in symbols.resolve(code).items():
        llvm.add_symbol(name, address)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _this_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    if not (address := engine.get_function_address(ENTRY)):
        raise RuntimeError("the compiled kernel has no entry point")
    return address, engine


def entry_point(description: str, build: Callable[[], str]) -> int:
    """The address of a function, which stays valid until the process ends.

    `build` returns its module as text, and is called only if `description` is not in the cache.
    """
    with _lock:
        key = hashlib.sha256(_toolchain() + description.encode()).hexdigest()
        if key not in _loaded:
            code = disk_cache.read(key)
            if code is None:
                code = object_code(build(), _this_machine())
                disk_cache.write(key, code)
            _loaded[key] = _load(code)
        return _loaded[key][0]
