"""Newton-Schulz steps, which make a matrix nearly orthogonal, and their coefficients."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice, repeat

import numpy as np
import torch
from torch import Tensor

from downslope.algorithms.products import gram_of, quadratic

Triple = tuple[float, float, float]
"""A step takes each singular value s to a s + b s³ + c s⁵."""

_LOWEST, _CUSHION, _SAFETY = 1e-3, 0.02, 1.02
_POWERS = np.array([1, 3, 5])
_EXCHANGES = 8
_STEEP = 3.5


def _minimax(low: float, high: float) -> np.ndarray:
    """The odd quintic that stays nearest to 1 from `low` to `high`, by Remez's exchanges."""
    if low > (1 - 5e-6) * high:  # The equations turn singular. This is their limit.
        return np.array([15, -10, 3]) / 8 / high**_POWERS
    points = np.linspace(low, high, 4)
    for _ in range(_EXCHANGES):
        equations = np.column_stack([points[:, None] ** _POWERS, [1, -1, 1, -1]])
        quintic = np.linalg.solve(equations, np.ones(4))[:3]
        points[1:3] = np.sort(np.roots((_POWERS * quintic)[::-1]).real) ** 0.5
    return quintic


@cache
def polar_express(steps: int) -> tuple[Triple, ...]:
    """The coefficients of Amsel and others, arXiv 2505.16932.

    Each step is the best for the range of singular values that the one before leaves. All but the
    last leave room for values that rounding has pushed above that range.
    """
    low, high, triples = _LOWEST, 1.0, []
    for step in range(steps):
        quintic = _minimax(max(low, _CUSHION * high), high)
        quintic *= 2 / (quintic @ (low**_POWERS + high**_POWERS))
        if step < steps - 1:
            quintic /= _SAFETY**_POWERS
        triples.append(tuple(quintic.tolist()))
        low = float(quintic @ low**_POWERS)
        high = 2 - low
    return tuple(triples)


@cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices in hardware."""
    if device.type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _factor(gram: Tensor, triples: Sequence[Triple]) -> Tensor:
    """What these steps multiply a matrix by, worked out from its Gram matrix alone."""
    for step, (a, b, c) in enumerate(triples):
        if step == 0:
            rest = quadratic(gram, b, c)  # The step multiplies by a + rest.
            factor = rest.clone()
            factor.diagonal(dim1=1, dim2=2).add_(a)
        else:  # Rounding has left `gram` slightly asymmetric, and mirroring would add errors.
            rest = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor = torch.baddbmm(factor, factor, rest, beta=a)
        if step < len(triples) - 1:
            half = torch.baddbmm(gram, gram, rest, beta=a)
            gram = torch.baddbmm(half, rest, half, beta=a)
    return factor


def _is_coarse(x: Tensor) -> bool:
    """Whether products may keep fewer bits than float32 has. A GPU's may be in TF32."""
    if x.dtype == torch.float32 and x.device.type == "cpu":
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        return precision not in ("none", "ieee")
    return x.dtype != torch.float64


def _rounds(triples: Sequence[Triple], *, coarse: bool) -> Iterator[Sequence[Triple]]:
    """The steps to take on each Gram matrix, before it is formed anew.

    A step magnifies that matrix's rounding errors by a², which is 12 for Muon's own, and diverges
    from a value that they push out of range. So a round has two steps. The first has three if the
    products are fine. If they are coarse, rounds only start after the last steeper step.
    """
    alone = max((at + 1 for at, (a, _, _) in enumerate(triples) if abs(a) > _STEEP), default=0)
    lengths = chain(repeat(1, alone) if coarse else [3], repeat(2))
    remaining = iter(triples)
    while steps := list(islice(remaining, next(lengths))):
        yield steps


def newton_schulz(x: Tensor, triples: Sequence[Triple]) -> Tensor:
    """Push each matrix's singular values towards 1, working on its short side.

    An oblong matrix takes several steps at once on its Gram matrix, which is smaller.
    """
    tall, oblong = x.shape[1] > x.shape[2], max(x.shape[1:]) > 1.5 * min(x.shape[1:])
    for steps in _rounds(triples, coarse=_is_coarse(x)) if oblong else zip(triples):
        gram = gram_of(x.mT if tall else x)
        if len(steps) == 1:
            a, b, c = steps[0]
            rest = quadratic(gram, b, c)
            x = torch.baddbmm(x, *((x, rest) if tall else (rest, x)), beta=a)
        else:
            x = x @ _factor(gram, steps) if tall else _factor(gram, steps) @ x
    return x
