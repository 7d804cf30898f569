"""What a step asks of a device: when it waits for it, and in what order it moves pages."""

import math
import random
from collections import deque
from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS
from downslope.backends import transfers
from downslope.backends.launch import Column, Extent
from downslope.backends.triton import offload
from downslope.backends.triton.pieces import Pieces
from downslope.backends.triton.source import CHUNK
from downslope.ir.graph import Graph

from support.helpers import (
    KERNEL_TYPES,
    assert_equal,
    give_gradients,
    make_params,
    params_of,
    train,
    unchanged,
)


class Waits(TorchFunctionMode):
    """Counts the reads of a tensor's values by the host. Each would wait for a GPU."""

    READS = ("item", "tolist", "numpy", "nonzero", "__array__", "__bool__", "__float__", "__int__")
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.READS
        return function(*args, **kwargs or {})


def waits(recipe, backend="torch"):
    params = make_params([(9, 20), (20, 7), (9, 20), (37,)])
    if option := getattr(ALGORITHMS.get(recipe["type"]), "selected_by", None):
        recipe = {option: 4} | recipe
    optimizer = ds.build(
        [{"params": params[:2]}, {"params": params[2:]}], recipe | {"backend": backend}
    )
    train(optimizer, params, 3)
    with Waits() as counted:
        optimizer.step()
    return counted.count


@pytest.mark.parametrize("name", KERNEL_TYPES)
def test_a_step_waits_only_to_decide_or_to_estimate(name):
    clip = {"global_norm": 1.0, "tensor_norm": 0.5, "value": 0.1, "norm_type": 3}
    estimates = ALGORITHMS[name].joint
    assert waits({"type": name}) == waits({"type": name, "monitor": True}) == estimates
    masks = {"cautious": True, "update_clip": 0.5}
    assert waits({"type": name, "clip": clip, "nonfinite": "propagate"} | masks) == estimates
    assert waits({"type": name, "clip": clip}) == 1 + estimates


@pytest.mark.parametrize(("name", "expected"), [("lamb", 0), ("prodigy", 2)])
def test_triton_kernels_wait_for_nothing(name, expected):
    functions = pytest.importorskip("downslope.backends.triton.functions")
    if not functions.is_interpreted():
        pytest.skip("the GPU tests ask the driver")
    nonfinite = "skip" if expected else "propagate"
    recipe = {"type": name, "clip": {"global_norm": 1.0}, "nonfinite": nonfinite}
    recipe |= {"cautious": True, "update_clip": 0.5}
    assert waits(recipe, "triton") == expected


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("options", [{}, {"state_bits": 8}, {"slice_p": 3}])
def test_a_refused_step_of_a_mixture_writes_nothing(steps_before, options):
    params = make_params([(64, 64), (8, 8)])
    groups = [{"params": params[:1], **options}, {"params": params[1:], "type": "soap"}]
    optimizer = ds.Prodigy(groups, clip={"global_norm": 1}, nonfinite="raise", backend="torch")
    train(optimizer, params, steps_before)
    give_gradients(params, 9)
    params[1].grad[0, 0] = math.inf
    with unchanged(optimizer), pytest.raises(ds.NonFiniteError, match=r"param_groups\[1\]"):
        optimizer.step()
    train(optimizer, params, 1)
    assert optimizer.state[params[0]]["step"] == steps_before + 1


class Stream:
    """A queue of work, which `Device.drain` does later."""

    def __init__(self):
        self.queue, self.given, self.done = deque(), 0, 0

    def put(self, label, action=lambda: None, after=None):
        self.queue.append((label, action, after))
        self.given += 1

    def record_event(self):
        return self, self.given

    def wait_event(self, event):
        self.put("wait", after=event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def is_ready(self):
        after = self.queue[0][2] if self.queue else (self, math.inf)
        return after is None or after[0].done >= after[1]


class Device(TorchFunctionMode):
    """Stands for `torch.cuda`: copies only join the current stream."""

    def __init__(self):
        self.streams = [Stream()]
        self._current = self.streams[0]

    def Stream(self, _):
        self.streams.append(Stream())
        return self.streams[-1]

    def current_stream(self, _):
        return self._current

    @contextmanager
    def stream(self, stream):
        before, self._current = self._current, stream
        yield
        self._current = before

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not Tensor.copy_:
            return function(*args, **kwargs or {})
        assert kwargs["non_blocking"]
        return self._current.put("copy", lambda: function(*args))

    def drain(self, choose):
        """Work until the main stream is idle, in any order that the waits allow."""
        log = []
        while self.streams[0].queue:
            stream = choose([stream for stream in self.streams if stream.is_ready()])
            label, action, _ = stream.queue.popleft()
            action()
            stream.done += 1
            log.append((label, self.streams.index(stream)))
        return [entry for entry in log if entry[0] != "wait"]


def stream_twice(monkeypatch, choose):
    """Two launches, each of which adds 1 to eight pages, with nothing awaited in between."""
    graph, device, home = Graph(), Device(), torch.arange(8.0 * CHUNK)
    graph.store("x", "f32", graph.load("x", "f32") + 1)
    monkeypatch.setattr(transfers, "streams_of", lambda _: device)
    pieces = Pieces(Extent([(1, len(home))]), False, 1)
    pipeline = offload.OffloadPipeline(graph.finish(), pieces, {"x": Column.of([home])})
    room = pipeline.allocate(torch.device("cpu"))

    def launch(page):
        start = int(pipeline.addresses("x", room)[page]) - room.data_ptr() + 4 * page * CHUNK
        values = room.view(-1)[start : start + 4 * CHUNK].view(torch.float32)
        device.streams[0].put("kernel", lambda: values.add_(1))

    with device:
        pipeline.run(room, launch)
        pipeline.run(room, launch)
    log = device.drain(choose)
    assert_equal(home, torch.arange(8.0 * CHUNK) + 2)
    return log


def test_pages_arrive_and_leave_whole_in_whatever_order_the_streams_run(monkeypatch):
    for seed in range(40):
        generator = random.Random(seed)
        weights = [generator.random() ** 4 for _ in range(3)]
        stream_twice(monkeypatch, lambda ready: generator.choices(ready, weights[: len(ready)])[0])  # noqa: B023


def test_copies_can_overlap_the_kernels(monkeypatch):
    kernel, inward = ("kernel", 0), ("copy", 1)
    assert stream_twice(monkeypatch, lambda ready: ready[-1])[:4] == 3 * [inward] + [kernel]
    assert stream_twice(monkeypatch, lambda ready: ready[0])[:6] == 3 * [inward, kernel]


def test_whoever_asks_for_paged_state_waits_for_it_but_a_step_does_not(monkeypatch, tmp_path):
    waited = []

    class Event:
        def synchronize(self):
            waited.append(self)

    monkeypatch.setattr(torch.cpu.Stream, "record_event", lambda _: Event())
    monkeypatch.setattr(transfers, "has_streams", lambda _: True)
    optimizer = ds.AdamW(make_params(), paged=True, page_dir=tmp_path)
    train(optimizer, params_of(optimizer), 2)
    for ask in (lambda: optimizer.state, optimizer.state_dict, optimizer.__getstate__):
        waited.clear()
        train(optimizer, params_of(optimizer), 3)
        assert not waited
        ask()
        assert len(waited) == 1
