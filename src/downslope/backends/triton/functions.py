"""The Triton functions: a program's kernel, and the one that adds up its chunks' results."""

import hashlib
import inspect
import linecache
from functools import lru_cache
from typing import Any

import triton
import triton.language as tl

from downslope.backends.triton.source import source
from downslope.ir.graph import Program


def is_interpreted() -> bool:
    """Whether `TRITON_INTERPRET=1` was set, so that kernels run on the CPU in Python."""
    return bool(triton.knobs.runtime.interpret)


def _jit(function: Any) -> Any:
    """No value selects a variant, so one compilation serves every launch."""
    return triton.jit(function, do_not_specialize=list(inspect.signature(function).parameters))


@lru_cache(1024)
def kernel_function(program: Program) -> Any:
    """The program as a Triton function."""
    text = source(program)
    name = f"<downslope {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(True), name  # Triton reads it back.
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, name, "exec"), scope)
    return _jit(scope["kernel"])


@_jit
def gather(partial: tl.tensor, bounds: tl.tensor, totals: tl.tensor, peaks: tl.tensor) -> None:
    """Combine one reduction of one tensor, in a fixed order. `peaks` flags those that are."""
    tensor, which, reductions = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    at, end = tl.load(bounds + tensor), tl.load(bounds + tensor + 1)
    sums, largest = tl.zeros([1024], tl.float64), tl.zeros([1024], tl.int64)
    while at < end:
        chunks = at + tl.arange(0, 1024)
        values = tl.load(partial + chunks * reductions + which, chunks < end, 0.0)
        sums += values
        largest = tl.maximum(largest, values.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF)
        at += 1024
    peak = tl.max(largest).to(tl.float64, bitcast=True)
    total = tl.where(tl.load(peaks + which) != 0, peak, tl.sum(sums))
    tl.store(totals + which * tl.num_programs(0) + tensor, total)
