"""The limit of a step: a threaded loop that reads and writes the same bytes, with no maths."""

import functools
import operator

import torch

from downslope.backends.cpu.kernel import CpuKernel
from downslope.backends.launch import Column, Extent
from downslope.ir.graph import Graph

_INTEGERS = {1: ("i8", torch.int8), 2: ("i16", torch.int16), 4: ("i32", torch.int32)}


class Limit:
    """Each pass is a string of buffers: `g` is only read, and a capital is also written.

    `widths` has the bytes per value of any buffer that is narrower than 4.
    """

    def __init__(self, params, passes, widths):
        self._params = params
        self._extent = Extent([(1, param.numel()) for param in params])
        kinds = {name: _INTEGERS[widths.get(name, 4)] for name in "".join(passes).lower()}
        self._columns = {
            name: Column.of([torch.ones(param.shape, dtype=dtype) for param in params])
            for name, (_, dtype) in kinds.items()
            if name != "g"
        }
        self._kernels = [CpuKernel(_program(buffers, kinds)) for buffers in passes]

    def prepare(self):
        self._columns["g"] = Column.of([param.grad for param in self._params])

    def step(self):
        for kernel in self._kernels:
            kernel(self._extent, self._columns, {})


def _program(buffers, kinds):
    graph = Graph()
    values = [graph.load(name, kinds[name][0]) for name in buffers.lower()]
    mixed = functools.reduce(operator.xor, values)
    written = [name.lower() for name in buffers if name.isupper()]
    for name in written:
        graph.store(name, kinds[name][0], mixed)
    if not written:  # Something must use what was read.
        graph.reduce("used", "peak", mixed)
    return graph.finish()
