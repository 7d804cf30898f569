"""4-bit codes, two to a byte, in blocks of 256 values that never cross a row.

With so few levels, neighbours are far apart. So rounding is stochastic in the value itself, not in
its logarithm as at 8 bits, and an average that is stored again at every step stays right.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from downslope.ir.graph import BLOCK, Graph, Level, Value
from downslope.ir.ops import block_max, block_min, equal, maximum, minimum, shortcut, where
from downslope.state.codecs.base import Buffer, Codec, Noise
from downslope.state.codecs.quantized import _BINADE, _INFINITY, _MAGNITUDE, _TOO_LARGE

_Read = Callable[[str, str, Level], Value]
"""`Graph.load` or `Graph.stored`."""
_WIDEST_SPAN = 26 * _BINADE
_HALF_OF_ONE = 0x3F800000 >> 1
_IN_65536THS = 0x43000000
"""The pattern of 128, whose last bit is worth 2**-16."""
_ROOT_OF_INFINITY = (127 + 100) * _BINADE
"""2**100, so that a first moment whose square overflows does not set its block's unit."""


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
        code, *scales = self._read(graph.load, key)
        return where(equal(code, 0), 0, self._pattern(code, *scales)).view("f32")

    def _pattern(self, code: Value, low: Value, stride: Value, peak: Value) -> Value:
        return where(equal(code, 15), peak, code * stride + (low - stride))

    def loaded_root(self, graph: Graph, key: str) -> Value:
        """The `rough_root` of the value that `load` gives, which has done most of the work."""
        code, low, stride, peak = self._read(graph.load, key)
        halved = ((self._pattern(code, low, stride, peak) >> 1) + _HALF_OF_ONE).view("f32")
        ordinary = equal(stride & 1, 0), low >= stride, peak < _INFINITY
        return shortcut(self.rough_root(graph.load, key), halved, *ordinary)

    def rough_root(self, read: _Read, key: str) -> Value:
        """The root of the value to within 7%, by halving its pattern. It is finite and above zero.

        Zero counts as one level below the lowest.
        """
        code, low, stride, peak = self._read(read, key)
        top = where(peak < _INFINITY, (peak >> 1) + _HALF_OF_ONE, _ROOT_OF_INFINITY)
        others = code * (stride >> 1) + ((low >> 1) - (stride >> 1) + _HALF_OF_ONE)
        return where(equal(code, 15), top, others).view("f32")

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        raw = value.to("f32").view("i32")
        ordinary = block_min(raw) > 0, block_max(raw) < _TOO_LARGE
        bits = raw & _MAGNITUDE
        if value.dtype == "f64":
            bits = maximum(bits, (value > 0).to("i32"))
        bits = shortcut(minimum(bits, _TOO_LARGE), raw, *ordinary)
        peak = shortcut(block_max(bits), block_max(raw), *ordinary)
        least = (block_min(bits + _MAGNITUDE) ^ 0x80000000) + 1
        least = shortcut(least, block_min(raw), *ordinary)
        headroom = 0x80000000 - peak  # Adding it wraps the peak round to the losing end.
        high = maximum(block_max(bits + headroom), headroom) - headroom
        low = maximum(minimum(least, high), maximum(high - _WIDEST_SPAN, 0))
        # It is even, and a little wide, so that no rounding puts `high` at the top level or above.
        stride = (((high - low).to("f32") * ((1 + 2**-18) / 13)).to("i32") | 1) + 1
        raised = maximum(bits, low)
        origin, per_stride = low - stride, (1 + 2**-21) / stride.to("f32")  # Never too small.
        level = ((raised - origin).to("f32") * per_stride).to("i32")
        pattern = level * stride + origin
        below, above = pattern.view("f32"), (pattern + stride).view("f32")
        share = (noise() | _IN_65536THS).view("f32") - 128
        goes_up = (above - below) * share < raised.view("f32") - below
        code = where(equal(bits, peak), 15, level + goes_up.to("i32"))
        peak = where(peak < _TOO_LARGE, peak, _INFINITY)
        code = shortcut(where(equal(bits, 0), 0, code), code, *ordinary)
        self._write(graph, key, code, low, stride, peak)


class SignedNibbles(Nibbles):
    """A code, in two's complement, is the value in sevenths of the block's largest size.

    A value that is not finite is stored as zero.
    """

    names = "steps", "unit"

    def load(self, graph: Graph, key: str) -> Value:
        code, unit = self._read(graph.load, key)
        return ((code ^ 8) - 8).to("f32") * unit.view("f32")

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        raw = value.to("f32")
        size = raw.view("i32") & _MAGNITUDE
        all_finite = block_max(size) < _TOO_LARGE
        x = shortcut(where(size < _TOO_LARGE, raw, 0.0), raw, all_finite)
        largest = shortcut(block_max(x.view("i32") & _MAGNITUDE), block_max(size), all_finite)
        unit = largest.view("f32") * (1 / 7)
        # In 65536ths, the largest value is off by less than one, so no code can pass 7.
        fine = x * (65536 / maximum(unit, 2.0**-110))
        self._write(graph, key, (fine.to("i32") + noise()) >> 16, unit.view("i32"))


@dataclass(frozen=True)
class RatioNibbles(SignedNibbles):
    """The same codes, for a first moment's ratio to the root of the stored second moment.

    That ratio is of one size for all weights, however their gradients differ, and it is what moves
    them. A rough root will do, since the same one divides and multiplies.
    """

    second_moment: str = ""
    names = "ratios", "ratio_unit"

    @property
    def relative_to(self) -> str:
        return self.second_moment

    def reads(self, key: str) -> tuple[Buffer, ...]:
        return *self.buffers(key), *PositiveNibbles().buffers(self.second_moment)

    def load(self, graph: Graph, key: str) -> Value:
        root = PositiveNibbles().loaded_root(graph, self.second_moment)
        return super().load(graph, key) * root

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        root = PositiveNibbles().rough_root(graph.stored, self.second_moment)
        super().store(graph, key, value.to("f32") / root, noise)
