"""The CPU kernels, compiled for other systems, and what their code needs from outside."""

import ctypes
import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from llvmlite import binding as llvm

from downslope.backends.cpu import machine, routines, spec, symbols
from downslope.backends.cpu.body import body_module
from downslope.backends.cpu.control import ENTRY

from support.matrix import COVER, Case

TARGETS = {
    "arm64-linux": ("aarch64-unknown-linux-gnu", "generic"),
    "arm64-macos": ("arm64-apple-darwin23.0.0", "apple-m1"),
    "x86-64-macos": ("x86_64-apple-darwin23.0.0", "haswell"),
    "x86-64-windows": ("x86_64-pc-windows-msvc-elf", "haswell"),
}
"""On Windows, llvmlite itself adds the `-elf`."""
CASES = [
    Case("adamw", 8, torch.bfloat16, "stochastic"),
    Case("prodigy", 32, torch.float64, None),
    Case("adafactor", 16, torch.float16, "kahan"),
]
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it loads only ELF")


@cache
def generator(target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return machine.target_machine(*TARGETS[target], "")


def needs(text, target):
    return symbols.undefined(machine.object_code(text, generator(target)))


@cache
def bodies(case, avx2):
    return [body_module(spec.by_element(program), avx2=avx2) for program in case.programs()]


def calling(name):
    return f"""
    declare i64 @{name}(i64)
    define i64 @{ENTRY}(i64 %x) {{
      %y = call i64 @{name}(i64 %x)
      ret i64 %y
    }}"""


@pytest.mark.parametrize("target", TARGETS)
def test_every_routine_needs_only_allowed_symbols(target):
    for routine in routines.ROUTINES:
        assert needs(routines.source(*routine), target) <= symbols.ALLOWED, routine


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "case",
    [*CASES, *(pytest.param(case, marks=pytest.mark.full) for case in COVER if case not in CASES)],
    ids=str,
)
def test_every_program_needs_only_allowed_symbols(case, target):
    texts = bodies(case, avx2=TARGETS[target][1] == "haswell")
    assert texts
    for text in texts:
        assert needs(text, target) <= symbols.ALLOWED


@pytest.mark.parametrize(
    ("name", "expected"),
    [("x86-64", False), ("sandybridge", False), ("znver3", True), ("skylake-avx512", False)],
)
def test_only_a_cpu_that_stops_at_avx2_gets_its_code(name, expected, monkeypatch):
    generator("x86-64-macos")
    triple = TARGETS["x86-64-macos"][0]
    monkeypatch.setattr(machine, "_this_machine", lambda: machine.target_machine(triple, name, ""))
    assert machine.stops_at_avx2() is expected


@pytest.mark.parametrize("target", TARGETS)
def test_outside_symbols_are_read_from_the_object_file(target):
    decoy = '@text = constant [9 x i8] c"__gnu_h2f"'
    assert needs(calling("_stranger") + decoy, target) == {"_stranger"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("getpid", "getpid, which is not an allowed"),
        ("__chkstk", "does not have"),
        ("__truncsfhf2", "float16"),
    ],
)
def test_code_with_a_forbidden_or_missing_symbol_is_never_loaded(name, message, monkeypatch):
    monkeypatch.setattr(llvm, "create_mcjit_compiler", lambda *_: pytest.fail("it was loaded"))
    for _ in ("compiled", "from the cache"):
        with pytest.raises(RuntimeError, match=message):
            machine.entry_point(f"calls {name}", lambda: calling(name))


def test_the_stack_probe_of_windows_is_linked_to_the_systems_own(monkeypatch):
    assert "__chkstk" in needs(routines.source("scheduling", "work"), "x86-64-windows")
    probe = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda x: x + 1)
    monkeypatch.setattr(symbols, "_system_library", lambda: SimpleNamespace(__chkstk=probe))
    address = machine.entry_point("is linked to a probe", lambda: calling("__chkstk"))
    assert type(probe)(address)(41) == 42
