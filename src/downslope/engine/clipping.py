"""Works out, from the gradient norms, the factors that kernels apply, and whether to skip.

Norms are arrays on the host, or tensors on a device that nobody has waited for. All that follows
from them is then of the same kind.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import maths_of
from downslope.backends.selection import Backends
from downslope.config.groups import GroupConfig, Place
from downslope.config.recipe import Recipe
from downslope.distributed.norms import Gradients, Total, gradient_norms, norm_across, total_norm
from downslope.engine.agreement import Agreement
from downslope.engine.batch import Batch
from downslope.engine.plan import Bucket
from downslope.errors import StepError
from downslope.ir.tracing import Transform
from downslope.state.layout import HISTORY, HISTORY_LENGTH
from downslope.transforms.clipping import LIMIT, ClipNorm, ClipValue

_CLIP_NORM, _CLIP_VALUE = ClipNorm(), ClipValue()
_NO_REPLICAS = (
    "parameters that are not sharded over all ranks have other gradients on each, so each rank "
    "would find its own norm or estimate. If they are experts, call "
    "optimizer.partition_experts(process_group, experts); if replicas, average their gradients"
)


class Scaling(NamedTuple):
    """How one batch's gradients are clipped, and what to remember of them."""

    arguments: dict[str, Any]
    acts: Any = False
    """Whether any gradient is scaled down."""
    histories: Sequence[tuple[Tensor, Any]] = ()

    def remember(self) -> None:
        """Write the new histories into the state."""
        for history, norms in self.histories:
            history.detach().numpy()[:] = norms


def _factor(limit: float, norm: Any) -> Any:
    """The same factor as torch's `clip_grad_norm_`."""
    factor = limit / (norm + 1e-6)
    return min(factor, 1.0) if isinstance(factor, float) else factor.clip(max=1.0)


class Clipper:
    """The clipping of one step. Gradients count as divided by `loss_scale`."""

    def __init__(
        self,
        recipe: Recipe,
        configs: Sequence[GroupConfig],
        backends: Backends,
        loss_scale: float,
        *,
        skips: bool = False,
        measures: bool = False,
        agreement: Agreement | None = None,
    ) -> None:
        self._clip = clip = recipe.clip
        self._backends, self._unscale = backends, 1 / loss_scale
        self.loss_scale, self.expects_overflows = loss_scale, skips or loss_scale != 1
        self._percentiles = [config.options.percentile_clipping for config in configs]
        self._has_percentile = min(self._percentiles, default=100) < 100
        self._agreement, self._compares = agreement, False
        if agreement:  # Another stage's groups count as they would in one process.
            self._has_percentile = agreement.facts.has_percentile
            self._compares = agreement.compares_replicas
            measures = agreement.facts.reports_norm or self._compares
        self.clips_norm = self._has_percentile or bool(clip.global_norm or clip.tensor_norm)
        self.nonfinite = recipe.settings.nonfinite or ("skip" if self.clips_norm else "propagate")
        if skips:
            self.nonfinite = "skip"
        self.measures = measures or self.clips_norm or self.nonfinite != "propagate"
        self.needs_all = clip.global_norm is not None or self.nonfinite != "propagate"
        self.needs_all |= bool(agreement and self._compares and agreement.is_closed)
        """Whether every gradient must be measured before the first update."""
        self.reads_gradients = self.measures or clip.value is not None
        self._scales = self.clips_norm or loss_scale != 1
        self.transforms: tuple[Transform, ...] = (_CLIP_NORM,) * self._scales
        self.transforms += (_CLIP_VALUE,) * (clip.value is not None)
        self.total: Any = None
        """The norm of all gradients, once it is known."""
        self._norms: list[Any] = []
        self._buckets: list[Bucket] = []
        self._measured_ahead = False

    def _norms_of(self, batches: Sequence[Batch], order: float) -> list[Any]:
        grads = [Gradients(it.columns["g"], it.extent, it.kind.sharding) for it in batches]
        norms = gradient_norms(grads, order, self._backends)
        return norms if self._unscale == 1 else [it * self._unscale for it in norms]

    def measure(self, batches: Sequence[Batch]) -> None:
        """Add gradients to those that the total norm will span, ahead of `scalings`."""
        self._add(batches)
        self._measured_ahead = True

    def _add(self, batches: Sequence[Batch]) -> None:
        if self.total is not None:
            raise StepError("the gradient norm is already in use; measure all gradients first")
        if self.measures:
            self._norms += self._norms_of(batches, self._clip.norm_type)
            self._buckets += [batch.bucket for batch in batches]

    def _take_total(self, others: list[Any]) -> list[Any]:
        """If the host must know the total, `others` come to it in the same wait."""
        wait, count = self._has_percentile or self.nonfinite != "propagate", len(self._norms)
        agreement, norms = self._agreement, [*self._norms, *others]
        norms = transfers.fetch(norms) if wait and not agreement else transfers.together(norms)
        if agreement is None:
            self.total = total_norm(norms[:count], self._clip.norm_type)
        else:
            total, differ = self._total_across(agreement, norms[:count])
            if wait or self._compares or maths_of(total) is np:
                total, differ, *norms = transfers.fetch([total, differ, *norms])
                total = float(total)
            if self._compares and differ:
                raise StepError(_NO_REPLICAS)
            self.total = total
        self._norms = norms[:count]
        return norms[count:]

    def _total_across(self, agreement: Agreement, norms: list[Any]) -> Total:
        common, replicas, own = list[Any](), list[Any](), list[Any]()
        for bucket, its in zip(self._buckets, norms, strict=True):
            kind = bucket.kind
            is_replica = agreement.is_replica(kind.sharding and kind.sharding.mesh)
            (own if kind.is_expert else replicas if is_replica else common).append(its)
        return norm_across(agreement.ranks, common, replicas, own, self._clip.norm_type)

    def skips(self) -> bool:
        """Whether the step must change nothing."""
        if self.measures and self.total is None:
            self._take_total([])
        return self.nonfinite != "propagate" and not math.isfinite(self.total)

    def finite_gradients(self) -> dict[Place, bool]:
        """For each parameter that was measured, whether its gradient is finite."""
        return {
            bucket.place(at): is_finite
            for bucket, norms in zip(self._buckets, self._norms, strict=True)
            for at, is_finite in enumerate(np.isfinite(norms).tolist())
        }

    def scalings(
        self, batches: Sequence[Batch], *, more_follow: bool = False
    ) -> list[Scaling] | None:
        """The stages that clip norms, each acting on what the last one left. None means a skip."""
        clip = self._clip
        lengths: list[Any] = [None] * len(batches)
        if self.measures and more_follow and not (self.needs_all or self._measured_ahead):
            self._add(batches)
            lengths = self._norms[len(self._norms) - len(batches) :]
            lengths = transfers.fetch(lengths) if self._has_percentile else lengths
        elif self.measures:
            if is_all := not self._measured_ahead:
                self._add(batches)
            by_tensor = self._has_percentile or clip.tensor_norm is not None
            reuses = is_all and clip.norm_type == 2
            own = self._norms_of(batches, 2) if by_tensor and not reuses else []
            if self.total is None:
                own = self._take_total(own)
            elif not isinstance(self.total, Tensor):
                own = transfers.fetch(own)
            if self.skips():
                return None
            lengths = (self._norms if reuses else own) if by_tensor else lengths
        shared = 1.0 if clip.global_norm is None else _factor(clip.global_norm, self.total)
        return [self._scaling(*it, shared) for it in zip(batches, lengths, strict=True)]

    def _scaling(self, batch: Batch, norms: Any, factor: Any) -> Scaling:
        clip = self._clip
        histories: Sequence[tuple[Tensor, Any]] = ()
        arguments = {} if clip.value is None else {LIMIT: clip.value}
        if not self._scales:
            return Scaling(arguments)
        if norms is not None:
            with np.errstate(all="ignore"):
                if clip.tensor_norm is not None:
                    factor = factor * _factor(clip.tensor_norm, norms * factor)
                if HISTORY in batch.columns:
                    factor, histories = self._to_percentile(batch, norms, factor)
        acts = factor < 1 if isinstance(factor, float) else (factor < 1).any()
        return Scaling(arguments | ClipNorm.arguments(factor * self._unscale), acts, histories)

    def _to_percentile(self, batch: Batch, norms: Any, factor: Any) -> tuple[Any, list[Any]]:
        histories, members = batch.columns[HISTORY].tensors, np.arange(len(batch))
        table = np.stack([history.detach().numpy() for history in histories])
        # A norm of zero would hold the tensor still, and one that is not finite would spoil the
        # next hundred steps. The first other one fills the history.
        counts = np.isfinite(norms) & (norms > 0)
        newest = np.arange(HISTORY_LENGTH) == (np.array(batch.counts) % HISTORY_LENGTH)[:, None]
        table = np.where(counts[:, None] & (newest | (table <= 0)), norms[:, None], table)
        limits = np.sort(table)[members, [self._percentiles[at] for at in batch.bucket.groups]]
        factor = np.where(counts & (norms * factor > limits), limits / norms, factor)
        return factor, list(zip(histories, table, strict=True))
