"""A simulated device: its streams do their work as late as they may, and in a random order.

Its memory is the CPU's. Writes under `stream` are queued, and run only while the host waits.
"""

import random
import sys
import weakref
from collections import deque
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from downslope.backends import transfers


class FreedTooEarly(AssertionError):
    pass


class _Stream:
    def __init__(self, device):
        self.queue, self.speed = deque(), device.random.choice([1, 30, 1000])
        """Functions to run, and events to wait for."""
        device.streams.append(self)

    def can_go_on(self):
        return bool(self.queue) and (callable(self.queue[0]) or self.queue[0].is_done)


class _Event:
    def __init__(self, device):
        self._device, self.is_done = device, False

    def record(self, stream):
        stream.queue.append(partial(setattr, self, "is_done", True))

    def wait(self, stream):
        if self._device.obeys_wait():
            stream.queue.append(self)

    def synchronize(self):
        if self._device.obeys_wait():
            self._device.run_until(self)


class _Queued(TorchDispatchMode):
    """As on a GPU, queued work keeps no memory alive but what its own stream has allocated."""

    def __init__(self, stream):
        super().__init__()
        self._stream, self._own = stream, []

    def _borrow(self, tensor):
        storage = weakref.ref(tensor.untyped_storage())
        layout, dtype = (tensor.storage_offset(), tensor.shape, tensor.stride()), tensor.dtype

        def get():
            if storage() is None:
                raise FreedTooEarly
            return torch.empty(0, dtype=dtype).set_(storage(), *layout)

        return get

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation._schema.is_mutable:
            self._own.append(operation(*args, **kwargs or {}).fill_(torch.nan))
            return self._own[-1]
        target, source = map(self._borrow, args[:2])
        self._stream.queue.append(lambda own=self._own: operation(target(), source()))
        return args[0]


class LateDevice:
    """Stands in for `torch.cuda`. It overlooks the wait at the line `missing`."""

    def __init__(self, monkeypatch, seed, missing=None):
        self.random, self._missing = random.Random(seed), missing
        self.streams, self.waits = [], set()
        self.main = _Stream(self)
        self.Stream, self.Event = lambda _: _Stream(self), partial(_Event, self)
        self.stream, self.current_stream = _Queued, lambda _: self.main
        devices = {"has_streams": lambda _: True, "streams_of": lambda _: self}
        fake = type(transfers)(transfers.__name__)
        vars(fake).update(vars(transfers) | devices)
        monkeypatch.setattr("downslope.gradients.link.transfers", fake)

    def obeys_wait(self):
        line = sys._getframe(2).f_lineno
        self.waits.add(line)
        return line != self._missing

    def run_until(self, event):
        while not event.is_done:
            ready = [stream for stream in self.streams if stream.can_go_on()]
            (stream,) = self.random.choices(ready, [it.speed for it in ready])
            if callable(work := stream.queue.popleft()):
                with _disable_current_modes(), torch.no_grad():
                    work()

    def finish_main(self):
        """Do what a kernel on the current stream would find done."""
        (event := _Event(self)).record(self.main)
        self.run_until(event)

    def compute_late(self, tensor):
        """The tensor has its values only once the current stream has come this far."""
        values = tensor.detach().clone()
        tensor.data.fill_(torch.nan)
        target = _Queued(self.main)._borrow(tensor)
        self.main.queue.append(lambda: target().copy_(values))
