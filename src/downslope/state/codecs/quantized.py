"""8-bit codes, in blocks of 256 values that never cross a row.

A positive float's bit pattern, read as an integer, is nearly its logarithm. So codes that are
evenly spaced in bit patterns have the same relative precision over a block's whole range, and
cost only integer operations. Each block keeps two int32 values: the `base` pattern, and the
`spacing` between codes. Rounding is stochastic, since a slow average would otherwise stall.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from downslope.ir.graph import BLOCK, Graph, Level, Value
from downslope.ir.ops import block_max, block_min, equal, maximum, minimum, shortcut, where
from downslope.state.codecs.base import Buffer, Codec, Noise

_MAGNITUDE, _INFINITY, _BINADE = 0x7FFFFFFF, 0x7F800000, 1 << 23
_TOO_LARGE = _INFINITY - 2 * _BINADE
"""From 8.5e37 up, a value counts as infinite, which leaves the codes room above the largest."""


def _all_finite(bits: Value) -> Value:
    return block_max(bits) < _TOO_LARGE


def _range(bits: Value) -> tuple[Value, Value]:
    """The patterns of the block's smallest value but zero, and of its largest finite one."""
    # Each addition wraps the values that must not count round to the losing end.
    headroom = 2**31 - _TOO_LARGE
    high = maximum(block_max(bits + headroom), headroom) - headroom
    high = shortcut(high, block_max(bits), _all_finite(bits))
    below_low = block_min(bits + _MAGNITUDE) ^ 0x80000000
    return where(below_low < 0, high, minimum(below_low, high - 1) + 1), high


def _spacing(width: Value, intervals: int) -> Value:
    """`width / intervals`, rounded up, and at least 1."""
    estimate = (width.to("f32") * (1 / intervals)).to("i32")
    return maximum(estimate + (estimate * intervals < width).to("i32"), 1)


def _level(distance: Value, spacing: Value, intervals: int, noise: Noise) -> Value:
    """`distance / spacing`, rounded up or down at random, from 0 to `intervals`."""
    # It is worked out in 65536ths, so that the noise is added exactly.
    fine = distance.to("f32") * (65536 / spacing.to("f32"))
    return minimum((fine.to("i32") + noise()) >> 16, intervals)


@dataclass(frozen=True)
class BlockQuantizer(Codec):
    """What both codes share."""

    stochastic = True
    blocked = True
    storage: ClassVar[tuple[str, torch.dtype]]

    def __str__(self) -> str:
        return "8-bit"

    @property
    def resolution(self) -> float:
        return 2.0**-5

    def buffers(self, key: str) -> tuple[Buffer, ...]:
        return (
            Buffer(f"{key}_codes", self.storage[1]),
            Buffer(f"{key}_base", torch.int32, BLOCK, per_block=True),
            Buffer(f"{key}_spacing", torch.int32, BLOCK, per_block=True),
        )

    def _load(self, graph: Graph, key: str) -> tuple[Value, Value, Value]:
        codes, *scales = self.buffers(key)
        base, spacing = (graph.load(scale.key, "i32", Level.BLOCK) for scale in scales)
        return graph.load(codes.key, self.storage[0]), base, spacing

    def _store(self, graph: Graph, key: str, code: Value, *scales: Value) -> None:
        codes, *buffers = self.buffers(key)
        graph.store(codes.key, self.storage[0], code)
        for buffer, scale in zip(buffers, scales, strict=True):
            graph.store(buffer.key, "i32", scale, Level.BLOCK)


class PositiveQuantizer(BlockQuantizer):
    """Code 0 is zero, 255 is infinity, and the rest span the block's other values.

    The span is at most 2**40, so that values which decay for ever cannot coarsen the live ones.
    Anything smaller is raised to its lower end, which can only shorten a step.
    """

    storage = "u8", torch.uint8

    def load(self, graph: Graph, key: str) -> Value:
        code, base, spacing = self._load(graph, key)
        level = code * spacing + (base - spacing)
        bits = where(equal(code, 255), _INFINITY, where(equal(code, 0), 0, level))
        return shortcut(bits, level, code > 0, code < 255).view("f32")

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        raw = value.to("f32").view("i32")
        least, most = block_min(raw), block_max(raw)
        ordinary = least > 0, most < _TOO_LARGE
        bits = raw & _MAGNITUDE
        if value.dtype == "f64":
            bits = maximum(bits, (value > 0).to("i32"))
        bits = shortcut(bits, raw, *ordinary)
        low, high = _range(bits)
        low, high = shortcut(low, least, *ordinary), shortcut(high, most, *ordinary)
        low = maximum(low, high - 40 * _BINADE // 253 * 253)
        level, base, spacing = self._round(maximum(bits, low), low, high, noise)
        code = where(bits < _TOO_LARGE, where(equal(bits, 0), 0, level + 1), 255)
        self._store(graph, key, shortcut(code, level + 1, *ordinary), base, spacing)

    def _round(self, bits: Value, low: Value, high: Value, noise: Noise) -> tuple[Value, ...]:
        """A level from 0 to 253, and the base and the spacing of the levels."""
        spacing = _spacing(high - low, 253)
        return _level(bits - low, spacing, 253, noise), low, spacing


class MaximumQuantizer(PositiveQuantizer):
    """The same codes, for a running maximum, which would keep every upward rounding.

    So this rounds to nearest. The levels are the multiples of a power of two, which stay where
    they are as the block's range moves: the maximum of rounded values is the rounded maximum.
    """

    def _round(self, bits: Value, low: Value, high: Value, noise: Noise) -> tuple[Value, ...]:
        least = _spacing(high - low, 252).to("f32").view("i32")
        power = ((least + (_BINADE - 1)) & _INFINITY).view("f32")
        spacing = power.to("i32")

        def nearest(pattern: Value) -> Value:
            """Ties go to the even multiple, and nothing goes to zero."""
            half = (spacing - 1 + minimum(pattern & spacing, 1)) >> 1
            return maximum((pattern + half) & (0 - spacing), spacing)

        base = nearest(low)
        level = (nearest(minimum(bits, high)) - base).to("f32") * (1 / power)
        return level.to("i32"), base, spacing


class SignedQuantizer(BlockQuantizer):
    """The size of a code, up to 127, stands for the pattern of the value's size plus a `base`.

    So codes are even below the base and logarithmic above it. The base is 32 times the block's
    smallest value, but no less than 2**-16 of its largest. A value that is not finite is stored
    as the largest.
    """

    storage = "i8", torch.int8

    def load(self, graph: Graph, key: str) -> Value:
        return self._decode(*self._load(graph, key))

    def _decode(self, code: Value, base: Value, spacing: Value) -> Value:
        size = (abs(code) * spacing + base).view("f32") - base.view("f32")
        return (size.view("i32") | (code & 0x80000000)).view("f32")

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        self._store(graph, key, *self._encode(value, noise))

    def _encode(self, value: Value, noise: Noise) -> tuple[Value, Value, Value]:
        signed = value.to("f32").view("i32")
        bits = signed & _MAGNITUDE
        low, high = _range(bits)
        base = maximum(minimum(low, high - 5 * _BINADE) + 5 * _BINADE, high - 16 * _BINADE)

        def distance(pattern: Value) -> Value:
            return (pattern.view("f32") + base.view("f32")).view("i32") - base

        spacing = _spacing(distance(high), 127)
        finite = shortcut(minimum(bits, high), bits, _all_finite(bits))
        size = _level(distance(finite), spacing, 127, noise)
        return where(signed < 0, 0 - size, size), base, spacing


class GradientQuantizer(SignedQuantizer):
    """For sums of gradients. The spare code stands for a value that is not finite, read as NaN."""

    _NOT_FINITE = -128

    def _decode(self, code: Value, base: Value, spacing: Value) -> Value:
        return where(equal(code, self._NOT_FINITE), math.nan, super()._decode(code, base, spacing))

    def _encode(self, value: Value, noise: Noise) -> tuple[Value, Value, Value]:
        code, base, spacing = super()._encode(value, noise)
        bits = value.to("f32").view("i32") & _MAGNITUDE
        marked = where(bits < _TOO_LARGE, code, self._NOT_FINITE)
        return shortcut(marked, code, _all_finite(bits)), base, spacing

    def any_not_finite(self, buffers: Mapping[str, torch.Tensor], key: str) -> torch.Tensor:
        """Whether these buffers, which are not empty, hold such a value."""
        return buffers[self.keys(key)[0]].min() == self._NOT_FINITE
