"""Compiles the native routines on first use. Their builders are imported only then."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import import_module

from downslope.backends.cpu import machine
from downslope.backends.launch import DTYPES

ROUTINES = (
    ("scheduling", "plan"),
    ("scheduling", "work"),
    ("scheduling", "total"),
    ("inspector", "inspect"),
    ("inspector", "count"),
    ("indexed", "walk"),
    ("tiles", "walk"),
    ("tiles", "merge"),
    *(("spreading", "spread", dtype) for dtype in DTYPES if dtype != "u4"),
    *(("summing", "add", dtype) for dtype in ("f32", "f64")),
)
"""Every routine that is not a program's body, as the arguments of `source`. The tests compile
each one for all supported systems."""


def source(module: str, builder: str, *arguments: object) -> str:
    """The LLVM text that a function of a module in this package builds."""
    return str(getattr(import_module(f"{__package__}.{module}"), builder)(*arguments))


@cache
def address(*routine: str) -> int:
    """Where a routine's code lies."""
    return machine.entry_point(" ".join(routine), lambda: source(*routine))


@cache
def function(*routine: str) -> Callable[[int], int]:
    """A routine of one word, for Python to call."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(address(*routine))
