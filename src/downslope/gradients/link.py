"""The copies between one device and the host under `gradients: offload`, and all waits for them.

There is a stream for each direction, beside the current one, which runs forward and backward. A
device without streams, such as the CPU, runs the same code with torch's stubs for them.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.gradients.autograd import after_backward, current_pass

Event = Any


class Link:
    """Gradients of up to `limit` bytes, or one larger one, stay on the device while they travel."""

    def __init__(self, device: torch.device, limit: int) -> None:
        self._device, self.limit = device, limit
        self._is_async = transfers.has_streams(device)
        self._streams = transfers.streams_of(device) if self._is_async else torch.cpu
        self._down, self._up = self._streams.Stream(device), self._streams.Stream(device)
        self._in_flight: deque[tuple[Event, Tensor]] = deque()
        self._bytes, self._pass = 0, -1

    def _current(self) -> Any:
        return self._streams.current_stream(self._device)

    def _record(self, stream: Any) -> Event:
        event = self._streams.Event()
        event.record(stream)
        return event

    def _copy(self, stream: Any, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        with self._streams.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=self._is_async)

    def send(self, grad: Tensor, host: Tensor, *, adding_to: Event = None) -> Event:
        """Copy a gradient that nobody else will write to the host. Returns its arrival.

        With `adding_to`, the arrival of what `host` holds, that is added to it on the device. So
        the sum has the bits of autograd's, and the host has no work while backward runs.
        """
        ready = self._record(self._current())
        if adding_to is not None:
            adding_to.wait(self._up)
            with self._streams.stream(self._up):
                earlier = torch.empty_like(grad)  # Only this stream uses it, so it can go at once.
                earlier.copy_(host, non_blocking=self._is_async)
                ready.wait(self._up)
                grad.add_(earlier)
            ready = self._record(self._up)
        ready.wait(self._down)
        self._copy(self._down, [host], [grad])
        self._in_flight.append((arrival := self._record(self._down), grad))
        self._bytes += grad.nbytes
        while self._bytes > self.limit and len(self._in_flight) > 1:
            self._free_oldest()
        if (running := current_pass()) not in (self._pass, -1):
            self._pass = running
            after_backward(self.finish_gradients)
        return arrival

    def _free_oldest(self) -> None:
        """The host waits, which is right whichever stream the gradient was allocated on."""
        arrival, grad = self._in_flight[0]
        arrival.synchronize()
        self._in_flight.popleft()
        self._bytes -= grad.nbytes

    def finish_gradients(self) -> None:
        """Wait until all gradients are on the host, and free them on the device."""
        while self._in_flight:
            self._free_oldest()

    def download(self, weights: Sequence[Tensor], copies: Sequence[Tensor]) -> Event:
        """Copy weights to the host, as the work queued so far leaves them. See `wait_for`."""
        self._record(self._current()).wait(self._down)
        self._copy(self._down, copies, weights)
        return self._record(self._down)

    def wait_for(self, download: Event) -> None:
        """After this, the host may use the copies, and the device is done with the weights."""
        download.synchronize()

    def upload(self, weights: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        """Copy weights back that have been waited for. See `finish_uploads`."""
        self._copy(self._up, weights, copies)

    def finish_uploads(self) -> None:
        """Make later work on the current stream wait for the new weights. The host goes on."""
        self._record(self._up).wait(self._current())
