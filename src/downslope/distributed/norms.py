"""The norms of gradients, however they are sharded. They stay on their device."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import Column, Extent, PerTensor, maths_of
from downslope.backends.selection import Backends
from downslope.distributed.collectives import (
    Ranks,
    all_gather_by_shard,
    all_gather_rows,
    all_reduce_max,
)
from downslope.distributed.sharding import Sharding
from downslope.ir.graph import Graph, Program
from downslope.ir.ops import to_float64
from downslope.state.codecs.half import float_codec


class Gradients(NamedTuple):
    """This rank's parts of some gradients, for one launch."""

    column: Column
    extent: Extent
    sharding: Sharding | None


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


def _norms(batch: Gradients, order: float, backends: Backends) -> Any:
    grads = batch.column.tensors
    dtype, device = grads[0].dtype.to_real(), grads[0].device
    if order != 2 and (order != math.inf or any(map(Tensor.is_complex, grads))):
        return torch.stack([_scaled_norm(grad, order) for grad in grads])
    # Where no wider type can hold the squares, they are also summed at a smaller scale.
    shrink = 2.0**-600 if dtype == torch.float64 else None
    if transfers.widest_float(device) == torch.float32:
        shrink = 2.0**-90
    kernel = backends.kernel(_program(dtype, order, shrink), device)
    totals = kernel(batch.extent, {"g": batch.column}, {})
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


def total_norm(norms: Sequence[Any], order: float) -> Any:
    """The norm of all those gradients."""
    if norms and isinstance(norms[0], Tensor):
        return _joined(torch.cat(list(norms)).sort().values, order)
    # In sorted order, the result does not depend on how the gradients were batched.
    listed = np.sort(np.concatenate([(), *norms])).tolist()
    # `hypot` is quicker than NumPy from a cold cache, but lets an infinity hide a NaN.
    if order == 2 and (total := math.hypot(*listed)) < math.inf:
        return total
    return float(_joined(np.array([0, *listed]), order))


def gradient_norms(
    batches: Sequence[Gradients], order: float, backends: Backends
) -> list[PerTensor]:
    """For each batch, the norm of each whole gradient."""
    own = [(batch.sharding, _norms(batch, order, backends)) for batch in batches]
    if not any(sharding for sharding, _ in own):
        return [norms for _, norms in own]
    return [_joined(table, order) for table in all_gather_by_shard(own)]


class Total(NamedTuple):
    """The norm of all ranks' gradients."""

    norm: Any
    replicas_differ: Any = False


def norm_across(
    ranks: Ranks, common: Sequence[Any], replicas: Sequence[Any], own: Sequence[Any], order: float
) -> Total:
    """The same bits on every rank. It stays on the device that the norms are on.

    `common` are the norms that a mesh has made alike for this stage, `replicas` those that should
    be alike though nothing has made them so, and `own` those of this rank's experts.
    """
    there = next((it for it in (*common, *replicas, *own) if isinstance(it, Tensor)), None)
    device = torch.device("cpu") if there is None else there.device
    shared, alike, experts = (
        transfers.upload(total_norm(it, order), device).double() for it in (common, replicas, own)
    )
    if ranks.experts is not None:
        experts = _joined(all_gather_rows(ranks.experts, experts), order)
    alike = _joined(torch.stack([alike, experts]), order)
    total = _joined(torch.stack([shared, alike]), order)
    differ = torch.zeros_like(total)
    if groups := ranks.within_stage():
        finite = total.isfinite()
        seen = torch.stack([(~finite).double(), total, alike, -alike]).nan_to_num(0, 0, 0)
        is_bad, most, high, low = all_reduce_max(groups, seen)
        # An accelerator's backward pass adds in no fixed order, so its replicas differ a little.
        noise = 1e-6 if groups[0].device_type == "cpu" else 1e-2
        differ = ((high + low > noise * high) & (is_bad == 0)).double()
        total = total.where(~finite, most.where(is_bad == 0, math.nan))
    if ranks.partition is not None:
        table = all_gather_rows(ranks.partition, torch.stack([total, differ]))
        total, differ = _joined(table[:, 0], order), table[:, 1].amax()
    return Total(float(total), bool(differ)) if there is None else Total(total, differ)
