"""4-bit codes, two to a byte, in blocks of 256 values that never cross a row.

With so few levels, neighbours are far apart. So rounding is stochastic in the value itself, not in
its logarithm as at 8 bits, and an average that is stored again at every step stays right.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from downslope.ir.graph import BLOCK, Graph, Level, Value
from downslope.ir.ops import block_max, block_min, equal, maximum, minimum, sqrt, where
from downslope.state.codecs.base import Buffer, Codec, Noise
from downslope.state.codecs.quantized import _BINADE, _INFINITY, _MAGNITUDE, _TOO_LARGE

_Read = Callable[[str, str, Level], Value]
"""`Graph.load` or `Graph.stored`."""
_WIDEST_SPAN = 26 * _BINADE
_ONE = 0x3F800000


@dataclass(frozen=True)
class Nibbles(Codec):
    """What all 4-bit codes share."""

    stochastic = True
    blocked = True
    names: ClassVar[tuple[str, ...]]
    """How the keys end: that of the codes, and then those of a block's scales."""

    def __str__(self) -> str:
        return "4-bit"

    @property
    def resolution(self) -> float:
        return 2.0**-2

    def buffers(self, key: str) -> tuple[Buffer, ...]:
        codes, *scales = (f"{key}_{name}" for name in self.names)
        per_block = (Buffer(name, torch.int32, BLOCK, per_block=True) for name in scales)
        return Buffer(codes, torch.uint8, weights=2), *per_block

    def _read(self, read: _Read, key: str) -> list[Value]:
        codes, *scales = self.keys(key)
        return [read(codes, "u4", Level.ELEMENT), *(read(it, "i32", Level.BLOCK) for it in scales)]

    def _write(self, graph: Graph, key: str, code: Value, *scales: Value) -> None:
        codes, *names = self.keys(key)
        graph.store(codes, "u4", code)
        for name, scale in zip(names, scales, strict=True):
            graph.store(name, "i32", scale, Level.BLOCK)


class PositiveNibbles(Nibbles):
    """Code 0 is zero, and 15 is the block's largest value, which may be infinite.

    The 14 others span its other values, evenly in their bit patterns. So one outlier coarsens
    nothing. Their span is at most 2**26, and anything smaller is raised to its lower end.
    """

    names = "levels", "low", "stride", "peak"

    def load(self, graph: Graph, key: str) -> Value:
        return self.decode(graph.load, key)

    def decode(self, read: _Read, key: str) -> Value:
        code, low, stride, peak = self._read(read, key)
        bits = where(equal(code, 15), peak, code * stride + (low - stride))
        return where(equal(code, 0), 0, bits).view("f32")

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        bits = value.to("f32").view("i32") & _MAGNITUDE
        if value.dtype == "f64":
            bits = maximum(bits, (value > 0).to("i32"))
        bits = where(bits < _TOO_LARGE, bits, _INFINITY)
        peak = block_max(bits)
        least = (block_min(bits + _MAGNITUDE) ^ 0x80000000) + 1
        high = block_max(where(equal(bits, peak), 0, bits))
        low = maximum(minimum(least, high), maximum(high - _WIDEST_SPAN, 0))
        stride = ((high - low).to("f32") * (1 / 13)).to("i32") + 1
        raised = maximum(bits, low)
        level = minimum(((raised - low).to("f32") * (1 / stride.to("f32"))).to("i32"), 12)
        pattern = level * stride + low
        below, above = pattern.view("f32"), (pattern + stride).view("f32")
        share = (65535.5 - noise().to("f32")) * 2.0**-16
        goes_up = (above - below) * share < raised.view("f32") - below
        code = where(equal(bits, peak), 15, level + goes_up.to("i32") + 1)
        self._write(graph, key, where(equal(bits, 0), 0, code), low, stride, peak)


class SignedNibbles(Nibbles):
    """A code less 8 is the value in sevenths of the block's largest size.

    A value that is not finite is stored as the largest.
    """

    names = "steps", "unit"

    def load(self, graph: Graph, key: str) -> Value:
        code, unit = self._read(graph.load, key)
        return (code - 8).to("f32") * unit.view("f32")

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        signed = value.to("f32").view("i32")
        bits = signed & _MAGNITUDE
        headroom = 2**31 - _TOO_LARGE
        high = maximum(block_max(bits + headroom), headroom) - headroom
        unit = high.view("f32") * (1 / 7)
        fine = minimum(bits, high).view("f32") * (65536 / maximum(unit, 2.0**-110))
        size = minimum((fine.to("i32") + noise()) >> 16, 7)
        self._write(graph, key, where(signed < 0, 0 - size, size) + 8, unit.view("i32"))


@dataclass(frozen=True)
class RatioNibbles(SignedNibbles):
    """The same codes, for a first moment's ratio to the root of the stored second moment.

    That ratio is of one size for all weights, however their gradients differ, and it is what moves
    them. Where the second moment is zero, the first is stored as it is.
    """

    second_moment: str = ""
    names = "ratios", "ratio_unit"

    @property
    def relative_to(self) -> str:
        return self.second_moment

    def reads(self, key: str) -> tuple[Buffer, ...]:
        return *self.buffers(key), *PositiveNibbles().buffers(self.second_moment)

    def _root(self, read: _Read) -> Value:
        square = PositiveNibbles().decode(read, self.second_moment).view("i32")
        return sqrt(where(equal(square, 0), _ONE, minimum(square, _TOO_LARGE)).view("f32"))

    def load(self, graph: Graph, key: str) -> Value:
        return super().load(graph, key) * self._root(graph.load)

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        super().store(graph, key, value.to("f32") / self._root(graph.stored), noise)
