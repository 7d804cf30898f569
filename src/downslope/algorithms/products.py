"""Products of stacks of matrices, with the shortcuts that large ones have."""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

_LEAST_WORK = 2**22
"""The multiply-adds for each thread that repay a call of its own, and a fifth of bfloat16's."""
_LEAST_SIDE = 32
_STRIP, _MOST_STRIPS = 128, 12
_BLOCK, _LEAST_ROWS = 2**20, 512
"""oneDNN allocates its results. Blocks of so many elements are cheap to get, and stay in cache."""


@cache
def _has_faster_onednn() -> bool:
    """MKL uses only AVX2 on AMD's CPUs. From Zen 5 on, oneDNN's AVX-512 is twice as fast."""
    features = torch.cpu.get_capabilities()
    return (
        all(map(features.get, ("sse4a", "avx512_vp2intersect")))
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def _calls(a: Tensor, b: Tensor) -> int:
    """How many calls on a CPU the product of one pair of matrices can repay."""
    least = _LEAST_WORK * torch.get_num_threads() * (5 if a.dtype == torch.bfloat16 else 1)
    return a.shape[1] * a.shape[2] * b.shape[2] // least


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    is_large = min(a.shape[1], *b.shape[1:]) >= _LEAST_SIDE and _calls(a, b) > 0
    is_able = a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.enabled
    return bool(is_large and is_able and _has_faster_onednn())


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. With gaps between the rows or columns of `b`, oneDNN would be far slower."""
    weights = b.T if b.T.is_contiguous() else b.contiguous().T
    result: Tensor = torch.ops.mkldnn._linear_pointwise(a, weights, None, "none", [], "")
    return result


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """`torch.bmm`, by oneDNN where that is faster. Its rounding errors are up to twice MKL's."""
    if not _suits_onednn(a, b):
        return torch.bmm(a, b, out=out)
    out = a.new_empty(*a.shape[:2], b.shape[2]) if out is None else out
    if not a[0].is_contiguous() and a.numel() > b.numel() + out.numel():
        return product(b.mT, a.mT, out.mT).mT  # A transposed `a` is copied, which is slow.
    size = max(_LEAST_ROWS, _BLOCK // b.shape[2])
    for left, right, result in zip(a, b, out, strict=True):
        for rows, block in zip(left.split(size), result.split(size), strict=True):
            block.copy_(_onednn(rows, right))
    return out


def _strips(x: Tensor) -> int:
    """In n strips, a Gram matrix takes n calls and (n + 1) / 2n of the multiplications."""
    has_amx = x.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")
    if x.shape[2] < _STRIP or has_amx:  # Mirroring would take longer than multiplying.
        return 1
    most = math.isqrt(_calls(x, x.mT)) if x.is_cpu else x.shape[1] // (2 * _STRIP)
    return max(1, min(most, x.shape[1] // _STRIP, _MOST_STRIPS))


def _in_strips(out: Tensor, add: Tensor, x: Tensor, addmm: Callable[..., Tensor]) -> Tensor:
    """Compute strips of columns from the diagonal down, and mirror them."""
    side = x.shape[1]
    width = 32 * math.ceil(side / _strips(x) / 32)
    for at, rows in enumerate(x):
        for start in range(0, side, width):
            end = start + width
            strip = addmm(add[at, start:, start:end], rows[start:], rows[start:end].T)
            out[at, start:, start:end], out[at, start:end, end:] = strip, strip[width:].T
    return out


def gram_of(x: Tensor) -> Tensor:
    """`x @ x.mT`."""
    if not x.is_cpu or _strips(x) == 1:
        return x @ x.mT
    out = x.new_empty(len(x), x.shape[1], x.shape[1])
    return _in_strips(out, out, x, lambda _, a, b: a @ b)


def quadratic(x: Tensor, linear: float, square: float) -> Tensor:
    """`linear * x + square * x @ x`, for symmetric matrices."""
    if not x.is_cpu or _strips(x) == 1:
        return torch.baddbmm(x, x, x, beta=linear, alpha=square)
    return _in_strips(torch.empty_like(x), x, x, partial(torch.addmm, beta=linear, alpha=square))


def update_gram(grams: Tensor, x: Tensor, beta: float) -> None:
    """Move the symmetric `grams` towards `x @ x.mT`."""
    if _strips(x) == 1 or not (x.is_cpu or len(x) == 1):
        grams.baddbmm_(x, x.mT, beta=beta, alpha=1 - beta)
    elif beta and _suits_onednn(x, x.mT):  # Unlike addmm, lerp keeps a NaN that has no weight.
        _in_strips(grams, grams, x.contiguous(), lambda old, a, b: _onednn(a, b).lerp_(old, beta))
    else:
        _in_strips(grams, grams, x, partial(torch.addmm, beta=beta, alpha=1 - beta))
