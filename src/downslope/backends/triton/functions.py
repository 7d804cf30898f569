"""The Triton functions: a program's kernels, and the one that adds up its chunks' results."""

import hashlib
import inspect
import linecache
from functools import lru_cache
from typing import Any

import triton
import triton.language as tl

from downslope.backends.triton import sums_source
from downslope.backends.triton.source import source
from downslope.ir.graph import Program


def is_interpreted() -> bool:
    """Whether `TRITON_INTERPRET=1` was set, so that kernels run on the CPU in Python."""
    return bool(triton.knobs.runtime.interpret)


def _jit(function: Any) -> Any:
    """No value selects a variant, so one compilation serves every launch."""
    return triton.jit(function, do_not_specialize=list(inspect.signature(function).parameters))


def _interpreted_fma(x: Any, y: Any, z: Any) -> Any:
    """The interpreter's own rounds the product, which a GPU's does not."""
    return (x.to(tl.float64) * y.to(tl.float64) + z.to(tl.float64)).to(tl.float32)


def _function(text: str) -> Any:
    name = f"<downslope {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(True), name  # Triton reads it back.
    fma = _interpreted_fma if is_interpreted() else tl.fma
    scope: dict[str, Any] = {"tl": tl, "fma": fma, "__name__": __name__}
    exec(compile(text, name, "exec"), scope)
    return _jit(scope["kernel"])


@lru_cache(1024)
def kernel_function(program: Program) -> Any:
    """The Triton function of a program's stores and reductions."""
    return _function(source(program))


@lru_cache(1024)
def sum_function(program: Program) -> Any:
    """The Triton function of a program that fills one row or column buffer."""
    return _function(sums_source.source(program))


@_jit
def gather(partial: tl.tensor, bounds: tl.tensor, totals: tl.tensor, peaks: tl.int64) -> None:
    """Combine one reduction of one tensor, in a fixed order. Each peak has its bit in `peaks`."""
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
    total = tl.where(((peaks >> which) & 1) != 0, peak, tl.sum(sums))
    tl.store(totals + which * tl.num_programs(0) + tensor, total)
