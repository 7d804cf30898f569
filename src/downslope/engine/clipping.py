"""Measures gradients, and works out the factor that each kernel applies as it reads them."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from downslope.config.settings import Clip
from downslope.distributed.collectives import Ranks, from_all_shards
from downslope.engine.groups import Setup
from downslope.engine.plan import Work
from downslope.engine.program import RESCALE, SCALE, load_gradient
from downslope.kernels.backends import Backends
from downslope.kernels.graph import Graph, Program
from downslope.kernels.launch import PerTensor
from downslope.kernels.ops import wide
from downslope.storage.layout import HISTORY, HISTORY_LENGTH

_TINY = 2.0**-60


@cache
def _program(dtype: torch.dtype, order: float) -> Program:
    graph = Graph()
    g = load_gradient(graph, dtype)
    if order == 2:
        graph.reduce("total", "sum", wide(g) ** 2)
    else:
        graph.reduce("total", "peak", abs(g))
    return graph.finish()


def _scaled_norm(grad: Tensor, order: float) -> float:
    """Slow, but right for any order, for complex values and at any size."""
    if not grad.numel():
        return 0.0
    size = grad.detach().abs().cpu().double()
    peak = float(size.max())
    if not 0 < peak < math.inf:
        return peak
    return peak * float(torch.linalg.vector_norm(size / peak, order))


def _norms(work: Work, order: float, backends: Backends) -> PerTensor:
    batch, grads = work.batch, work.grads.tensors
    if order != 2 and (order != math.inf or any(map(Tensor.is_complex, grads))):
        return np.array([_scaled_norm(grad, order) for grad in grads])
    kernel = backends.kernel(_program(batch.grad_dtype, order), batch.device)
    norms = kernel(batch.extent, {"g": work.grads}, {})["total"]
    if order == 2:
        norms = np.sqrt(norms)
        for at in np.flatnonzero(norms == math.inf).tolist():  # float64 squares can overflow.
            norms[at] = _scaled_norm(grads[at], order)
    return norms


def _joined(norms: PerTensor, order: float) -> PerTensor:
    """The norm of each column of norms, without overflow."""
    peak: PerTensor = norms.max(0, initial=0)
    if order == math.inf or len(norms) == 1:
        return peak
    with np.errstate(all="ignore"):
        joined = peak * np.sum((norms / peak) ** order, 0) ** (1 / order)
    return np.where((peak > 0) & (peak < math.inf), joined, peak)


def _overall(norms: list[float], order: float) -> float:
    """`hypot` is quicker than NumPy from a cold cache, but lets an infinity hide a NaN."""
    if order == 2 and (total := math.hypot(*norms)) < math.inf:
        return total
    return float(_joined(np.array(norms), order))


def _whole_norms(work: Sequence[Work], order: float, backends: Backends) -> list[PerTensor]:
    own = [(item.batch.sharding, _norms(item, order, backends)) for item in work]
    if not any(sharding for sharding, _ in own):
        return [norms for _, norms in own]
    return [_joined(table, order) for table in from_all_shards(own)]


def _factor(limit: float, norm: float | PerTensor) -> PerTensor:
    """The same factor as torch's `clip_grad_norm_`."""
    return np.minimum(1.0, limit / (norm + 1e-6))


class Measured(NamedTuple):
    """The norm of all gradients, and of each one of each batch."""

    overall: float
    norms: list[PerTensor]
    """In the clip's `norm_type`."""


def measure(work: Sequence[Work], clip: Clip, backends: Backends, ranks: Ranks) -> Measured:
    """Read every gradient once."""
    norms = _whole_norms(work, clip.norm_type, backends)
    overall = _overall([norm for batch in norms for norm in batch.tolist()], clip.norm_type)
    if ranks.partition is not None:
        overall = _overall(ranks.each(overall), clip.norm_type)
    # Replicas have the same gradients, unless something has gone wrong on one of them.
    if ranks.meshes and ranks.any(not math.isfinite(overall)) and math.isfinite(overall):
        overall = math.nan
    return Measured(overall, norms)


class Scaling(NamedTuple):
    """What one batch's gradients are multiplied by, and what to remember of them."""

    factor: float | PerTensor = 1.0
    histories: Sequence[tuple[Tensor, PerTensor]] = ()

    @property
    def acts(self) -> bool:
        """Whether any gradient is scaled down."""
        return self.factor < 1 if isinstance(self.factor, float) else bool((self.factor < 1).any())

    def remember(self) -> None:
        """Write the new histories into the state."""
        for history, norms in self.histories:
            history.detach().numpy()[:] = norms


def scalings(
    work: Sequence[Work],
    setups: Sequence[Setup],
    clip: Clip,
    measured: Measured,
    backends: Backends,
) -> list[Scaling]:
    """The stages that clip norms, each acting on what the last one left."""
    shared = 1.0 if clip.global_norm is None else float(_factor(clip.global_norm, measured.overall))
    result, lengths = [], measured.norms
    by_tensor = clip.tensor_norm or any(s.options.percentile_clipping < 100 for s in setups)
    if by_tensor and clip.norm_type != 2:
        lengths = _whole_norms(work, 2, backends)
    for item, norms in zip(work, lengths, strict=True):
        scaling, percentile = Scaling(shared), setups[item.batch.group].options.percentile_clipping
        if clip.tensor_norm is not None or percentile < 100:
            with np.errstate(all="ignore"):
                if clip.tensor_norm is not None:
                    scaling = Scaling(shared * _factor(clip.tensor_norm, norms * shared))
                if percentile < 100:
                    scaling = _to_percentile(item, norms, scaling.factor, percentile)
        result.append(scaling)
    return result


def _to_percentile(work: Work, norms: PerTensor, factor: float | PerTensor, index: int) -> Scaling:
    histories = [binding.state[HISTORY] for binding in work.batch.bindings]
    table = np.stack([history.detach().numpy() for history in histories])
    finite = np.isfinite(norms)  # Any other norm would spoil the next hundred steps.
    first = finite & (table[:, 0] < 0)
    table[first] = norms[first, None]
    table[finite, int(work.scalars["step"]) % HISTORY_LENGTH] = norms[finite]
    limits = np.partition(table, index)[:, index]
    factor = np.where(finite & (norms * factor > limits), limits / norms, factor)
    return Scaling(factor, list(zip(histories, table, strict=True)))


def scale_arguments(factor: float | PerTensor, maximize: bool) -> dict[str, float | PerTensor]:
    """A factor as two, because one that tames a huge gradient can be too small for float32."""
    tiny = factor < _TINY
    rescale = tiny * _TINY + (1 - tiny)
    return {SCALE: factor / rescale, RESCALE: -rescale if maximize else rescale}
