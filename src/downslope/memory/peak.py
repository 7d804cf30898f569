"""The peak of a training step: what is held at each moment that could be the highest."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from downslope.gradients import buckets
from downslope.gradients.base import GradientMode
from downslope.gradients.compress import decoded_dtype, is_compressed, sum_bytes
from downslope.gradients.surroundings import ddp_modules
from downslope.memory.scratch import Scratch, of_allocation
from downslope.memory.weights import Weight, nbytes


class Peak(NamedTuple):
    """In bytes. Gradients and scratch may be highest at different moments."""

    weights: int = 0
    gradients: int = 0
    scratch: int = 0
    paged: int = 0
    total: int = 0
    notes: tuple[str, ...] = ()
    host: int = 0


class _Moment(NamedTuple):
    gradients: int
    stepped: Sequence[Weight] = ()
    """The parameters that are being updated."""


def _gradient_bytes(weights: Sequence[Weight]) -> int:
    return sum(weight.gradient_bytes for weight in weights)


def _arriving(weight: Weight) -> int:
    """Autograd holds both parts of a tied weight's gradient, and their sum."""
    return weight.gradient_bytes * (3 if weight.is_tied else 1)


def _buckets(weights: Sequence[Weight], trainable: Sequence[Weight]) -> Iterator[list[Weight]]:
    total = sum(weight.param.numel() for weight in trainable)
    return buckets.in_buckets(weights, lambda weight: weight.param.numel(), total)


def _in_backward_order(weights: Sequence[Weight]) -> list[Weight]:
    """As their gradients are completed: in reverse, and tied ones last."""
    return [it for tied in (False, True) for it in reversed(weights) if it.is_tied == tied]


def _tied_bytes(weights: Sequence[Weight]) -> int:
    """The first part of a tied weight's gradient waits through the whole pass."""
    return _gradient_bytes([weight for weight in weights if weight.is_tied])


def _backward_peak(
    weights: Sequence[Weight], stored: Callable[[Weight], int], accumulating: bool
) -> _Moment:
    """The most in a backward pass that stores each gradient in so many bytes."""
    most, held = 0, _tied_bytes(weights) + accumulating * sum(map(stored, weights))
    for weight in _in_backward_order(weights):
        held -= _tied_bytes([weight])
        most = max(most, held + _arriving(weight))
        if not accumulating:
            held += stored(weight)
            is_copied = stored(weight) != weight.gradient_bytes
            most = max(most, held + is_copied * weight.gradient_bytes)
    return _Moment(most)


def _keep(weights: Sequence[Weight], accumulating: bool) -> Iterator[_Moment]:
    yield _backward_peak(weights, lambda weight: weight.gradient_bytes, accumulating)
    yield _Moment(_gradient_bytes(weights), weights)


def _release(weights: Sequence[Weight], accumulating: bool) -> Iterator[_Moment]:
    if accumulating:
        yield from _keep(weights, accumulating)
        return
    waiting = _tied_bytes(weights)
    for bucket in _buckets(_in_backward_order(weights), weights):
        held = 0
        for weight in bucket:
            waiting -= _tied_bytes([weight])
            yield _Moment(waiting + held + _arriving(weight))
            held += weight.gradient_bytes
        yield _Moment(waiting + held, bucket)
        waiting += _gradient_bytes([x for x in bucket if x.config.holds_gradients])


def _compressed(weight: Weight) -> int:
    if not is_compressed(weight.param, weight.config):
        return weight.gradient_bytes
    return sum_bytes(weight.numel * (1 + weight.param.is_complex()))


def _decoded(weight: Weight) -> int:
    return weight.numel * decoded_dtype(weight.gradient_dtype).itemsize


def _compress(weights: Sequence[Weight], accumulating: bool) -> Iterator[_Moment]:
    yield _backward_peak(weights, _compressed, accumulating)
    held = sum(map(_compressed, weights))
    yield _Moment(held, [it for it in weights if not is_compressed(it.param, it.config)])
    for bucket in _buckets([it for it in weights if is_compressed(it.param, it.config)], weights):
        yield _Moment(held + sum(map(_decoded, bucket)), bucket)


def _offload(weights: Sequence[Weight], accumulating: bool) -> Iterator[_Moment]:
    """Without the host's copies, which are always there."""
    limit = buckets.in_flight_bytes(sum(nbytes(weight.param) for weight in weights))
    most, waiting, in_flight = 0, _tied_bytes(weights), deque[int]()
    for weight in _in_backward_order(weights):
        waiting -= _tied_bytes([weight])
        # A later micro-batch's gradient is copied, and the sum so far comes to be added to that.
        arriving = max(_arriving(weight), 3 * weight.gradient_bytes * accumulating)
        most = max(most, waiting + sum(in_flight) + arriving)
        in_flight.append(weight.gradient_bytes)
        while sum(in_flight) > limit and len(in_flight) > 1:
            in_flight.popleft()
    yield _Moment(most)
    by_id = {id(weight.param): weight for weight in weights}
    for bucket in buckets.for_offload([(weight.param, weight.config) for weight in weights]):
        yield _Moment(0, [by_id[id(param)] for param in bucket])


_MODES = {"keep": _keep, "release": _release, "compress": _compress, "offload": _offload}
"""Each yields its moments in order. With `accumulating`, the first is that of backward."""


def _moments(mode: str, weights: Sequence[Weight], accumulating: bool) -> list[_Moment]:
    moments = list(_MODES[mode](weights, accumulating))
    wrappers = ddp_modules(weight.param for weight in weights)
    are_views = {id(p): it.gradient_as_bucket_view for it in wrappers for p in it.parameters()}
    if not (in_ddp := [weight for weight in weights if id(weight.param) in are_views]):
        return moments
    if mode != "keep" or all(are_views[id(weight.param)] for weight in in_ddp):
        # In the pass that DDP averages, its buckets become the gradients.
        backward = moments[0] if accumulating else _backward_peak(weights, lambda _: 0, False)
        copies = (_decoded(it) + (not accumulating) * _compressed(it) for it in in_ddp)
        on_the_way = max(copies) if mode == "compress" else 0
        moments = [_Moment(backward.gradients + on_the_way), _Moment(0, weights)]
    return [_Moment(it.gradients + _gradient_bytes(in_ddp), it.stepped) for it in moments]


def predict_peak(mode: GradientMode, weights: Sequence[Weight], accumulating: bool) -> Peak:
    """The peak of forward, backward and step, without activations."""
    scratch = Scratch(mode.engine.backends)
    trainable = [weight for weight in weights if weight.param.requires_grad]
    moments = _moments(mode.name, trainable, accumulating)
    kept = max(scratch.kept(moment.stepped) for moment in moments)
    held, later = [], 0
    updates = [(*moment, scratch.of_update(moment.stepped)) for moment in moments]
    for gradients, stepped, update in reversed(updates):
        extra = max(update, of_allocation(stepped) - later)
        held.append((gradients, kept + extra))
        later += sum(weight.state_bytes - weight.paged_bytes for weight in stepped)
    own = sum(nbytes(weight.param) for weight in weights)
    paged = sum(weight.paged_bytes for weight in weights)
    if monitor := mode.engine.monitor:
        size = monitor.most_bytes(len(trainable))
        scratch.notes[f"The history of monitor is left out: it grows to {size:,} bytes."] = None
    peak = Peak(
        weights=own,
        gradients=max(gradients for gradients, _ in held),
        scratch=max(extra for _, extra in held),
        paged=paged,
        total=own + sum(weight.state_bytes for weight in weights) - paged + max(map(sum, held)),
        notes=tuple(scratch.notes),
    )
    return _with_host_copies(peak, weights, scratch.device_buffers) if mode.engine.on_host else peak


def _with_host_copies(peak: Peak, weights: Sequence[Weight], sending: int) -> Peak:
    """The host has a copy of each weight and gradient. Beside a device, it also has the state."""
    stepped = [weight for weight in weights if weight.layout]
    copies, gradients = sum(nbytes(weight.param) for weight in stepped), _gradient_bytes(stepped)
    if not any(weight.is_offloaded for weight in weights):
        return peak._replace(
            gradients=peak.gradients + gradients,
            scratch=peak.scratch + copies,
            total=peak.total + copies + gradients,
        )
    state = sum(weight.state_bytes for weight in weights) - peak.paged
    host = state + copies + gradients + peak.scratch
    total = peak.weights + max(peak.gradients, sending)
    return peak._replace(scratch=sending, total=total, host=host)
