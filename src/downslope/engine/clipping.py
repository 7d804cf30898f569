"""Measures gradients, and works out the factor that each kernel applies as it reads them.

Norms are arrays on the host, or tensors on a device that nobody has waited for. All that follows
from them is then of the same kind.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import PerTensor, maths_of
from downslope.backends.selection import Backends
from downslope.config.settings import Clip
from downslope.distributed.collectives import Ranks, from_all_shards
from downslope.engine.groups import GroupConfig
from downslope.engine.plan import Work
from downslope.ir.graph import Graph, Program
from downslope.ir.ops import to_float64
from downslope.state.codecs.half import float_codec
from downslope.state.layout import HISTORY, HISTORY_LENGTH


@cache
def _program(dtype: torch.dtype, order: float, shrink: float | None) -> Program:
    graph = Graph()
    g = float_codec(dtype).load(graph, "g")
    if order == 2:
        graph.reduce("total", "sum", to_float64(g) ** 2)
        if shrink:
            graph.reduce("shrunk", "sum", (to_float64(g) * shrink) ** 2)
    else:
        graph.reduce("total", "peak", abs(g))
    return graph.finish()


def _scaled_norm(grad: Tensor, order: float) -> Tensor:
    """Slow, but right for any order, for complex values and at any size."""
    size = grad.detach().abs().to(transfers.widest_float(grad.device)).flatten()
    norm: Tensor = _joined(size, order) if len(size) else size.sum()
    return norm


def _norms(work: Work, order: float, backends: Backends) -> Any:
    batch, grads = work.batch, work.grads.tensors
    if order != 2 and (order != math.inf or any(map(Tensor.is_complex, grads))):
        return torch.stack([_scaled_norm(grad, order) for grad in grads])
    # Where no wider type can hold the squares, they are also summed at a smaller scale.
    shrink = 2.0**-600 if batch.grad_dtype == torch.float64 else None
    if transfers.widest_float(batch.device) == torch.float32:
        shrink = 2.0**-90
    kernel = backends.kernel(_program(batch.grad_dtype, order, shrink), batch.device)
    totals = kernel(batch.extent, {"g": work.grads}, {})
    if order != 2:
        return totals["total"]
    norms = totals["total"] ** 0.5
    if shrink is None:
        return norms
    with np.errstate(over="ignore"):
        return maths_of(norms).where(norms == math.inf, totals["shrunk"] ** 0.5 / shrink, norms)


def _joined(norms: Any, order: float) -> Any:
    """The norm of each column of norms, without overflow."""
    maths = maths_of(norms)
    peak = maths.amax(norms, 0)
    if order == math.inf or len(norms) == 1:
        return peak
    with np.errstate(all="ignore"):
        joined = peak * ((norms / peak) ** order).sum(0) ** (1 / order)
    return maths.where((peak > 0) & (peak < math.inf), joined, peak)


def _overall(norms: Sequence[Any], order: float) -> Any:
    if norms and isinstance(norms[0], Tensor):
        return _joined(torch.cat(list(norms)), order)
    listed = [norm for batch in norms for norm in batch.tolist()]
    # `hypot` is quicker than NumPy from a cold cache, but lets an infinity hide a NaN.
    if order == 2 and (total := math.hypot(*listed)) < math.inf:
        return total
    return float(_joined(np.array([0, *listed]), order))


def _whole_norms(work: Sequence[Work], order: float, backends: Backends) -> list[PerTensor]:
    own = [(item.batch.sharding, _norms(item, order, backends)) for item in work]
    if not any(sharding for sharding, _ in own):
        return [norms for _, norms in own]
    return [_joined(table, order) for table in from_all_shards(own)]


def _factor(limit: float, norm: Any) -> Any:
    """The same factor as torch's `clip_grad_norm_`."""
    factor = limit / (norm + 1e-6)
    return min(factor, 1.0) if isinstance(factor, float) else factor.clip(max=1.0)


def has_percentile(configs: Sequence[GroupConfig]) -> bool:
    """Whether any group clips to a percentile, for which the norms must come to the host."""
    return any(config.options.percentile_clipping < 100 for config in configs)


class Measured(NamedTuple):
    """The norm of all gradients, and of each one of each batch."""

    overall: Any
    norms: list[PerTensor]
    """In the clip's `norm_type`."""
    lengths: list[PerTensor]
    """Euclidean norms, if a stage needs those and the others are not."""

    def on_host(self) -> "Measured":
        """The same as a float and arrays, for which it may have to wait."""
        overall, *rest = transfers.fetch([self.overall, *self.norms, *self.lengths])
        return Measured(float(overall), rest[: len(self.norms)], rest[len(self.norms) :])


def measure(
    work: Sequence[Work],
    configs: Sequence[GroupConfig],
    clip: Clip,
    backends: Backends,
    ranks: Ranks,
    *,
    wait: bool,
) -> Measured:
    """Read every gradient. With `wait`, the result is on the host."""
    order, count = clip.norm_type, len(work)
    norms = _whole_norms(work, order, backends)
    if order != 2 and (clip.tensor_norm or has_percentile(configs)):
        norms += _whole_norms(work, 2, backends)
    alone = not ranks.meshes and ranks.partition is None
    norms = transfers.fetch(norms) if wait and alone else transfers.together(norms)
    overall = _overall(norms[:count], order)
    if ranks.partition is not None:
        overall = _overall([ranks.numbers(overall)], order)
    if ranks.meshes:  # Replicas have the same gradients, unless one of them has gone wrong.
        maths = maths_of(overall)
        finite = maths.isfinite(overall)
        overall = maths.where(ranks.any(~finite) & finite, math.nan, overall)
    measured = Measured(overall, norms[:count], norms[count:])
    return measured.on_host() if not alone and (wait or maths_of(overall) is np) else measured


class Scaling(NamedTuple):
    """What one batch's gradients are multiplied by, and what to remember of them."""

    factor: float | PerTensor = 1.0
    histories: Sequence[tuple[Tensor, Any]] = ()

    @property
    def acts(self) -> Any:
        """Whether any gradient is scaled down."""
        return self.factor < 1 if isinstance(self.factor, float) else (self.factor < 1).any()

    def remember(self) -> None:
        """Write the new histories into the state."""
        for history, norms in self.histories:
            history.detach().numpy()[:] = norms


def scalings(
    work: Sequence[Work], configs: Sequence[GroupConfig], clip: Clip, measured: Measured
) -> list[Scaling]:
    """The stages that clip norms, each acting on what the last one left."""
    shared = 1.0 if clip.global_norm is None else _factor(clip.global_norm, measured.overall)
    result = []
    for item, norms in zip(work, measured.lengths or measured.norms, strict=True):
        scaling, percentile = Scaling(shared), configs[item.batch.group].options.percentile_clipping
        if clip.tensor_norm is not None or percentile < 100:
            with np.errstate(all="ignore"):
                if clip.tensor_norm is not None:
                    scaling = Scaling(shared * _factor(clip.tensor_norm, norms * shared))
                if percentile < 100:
                    scaling = _to_percentile(item, norms, scaling.factor, percentile)
        result.append(scaling)
    return result


def _to_percentile(work: Work, norms: Any, factor: Any, index: int) -> Scaling:
    histories = [binding.state[HISTORY] for binding in work.batch.bindings]
    table = np.stack([history.detach().numpy() for history in histories])
    finite = np.isfinite(norms)  # Any other norm would spoil the next hundred steps.
    first = finite & (table[:, 0] < 0)
    table[first] = norms[first, None]
    table[finite, int(work.scalars["step"]) % HISTORY_LENGTH] = norms[finite]
    limits = np.partition(table, index)[:, index]
    factor = np.where(finite & (norms * factor > limits), limits / norms, factor)
    return Scaling(factor, list(zip(histories, table, strict=True)))
