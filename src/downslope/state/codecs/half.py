"""Codecs for bfloat16 and float16. All maths is done in float32, and rounded once, here."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from downslope.ir.graph import Graph, Value, apply
from downslope.ir.ops import (
    bfloat16_bits,
    equal,
    maximum,
    nearest_bfloat16_bits,
    round_to_bfloat16,
    where,
)
from downslope.state.codecs.base import Buffer, Codec, Noise, Plain

_MASTER, _COMPENSATION = "master_weights", "compensation"
_SMALLEST_NORMAL_F16 = 2.0**-14


@dataclass(frozen=True)
class Half(Codec):
    """Rounds to nearest, so a change below half the spacing is lost."""

    dtype: torch.dtype
    rounding: ClassVar[str] = "nearest"

    def __str__(self) -> str:
        return f"{Plain(self.dtype)} {self.rounding}"

    @property
    def resolution(self) -> float:
        return torch.finfo(self.dtype).eps

    def param_only(self) -> Codec:
        return Half(self.dtype)

    def buffers(self, key: str) -> tuple[Buffer, ...]:
        return (Buffer(key, self.dtype),)

    def load(self, graph: Graph, key: str) -> Value:
        if self.dtype == torch.float16:
            return graph.load(key, "f16")
        return (graph.load(key, "i16") << 16).view("f32")

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        if self.dtype == torch.float16:
            graph.store(key, "f16", value)
        else:
            graph.store(key, "i16", nearest_bfloat16_bits(value))

    def _rounded(self, x: Value) -> Value:
        if self.dtype == torch.float16:
            return apply("round_f16", x)
        return round_to_bfloat16(x)


@dataclass(frozen=True)
class Stochastic(Half):
    """Rounds up or down at random, so that the mean is exact and no change is lost."""

    positive: bool = False
    """Keep a value that is above zero above zero."""
    stochastic = True
    rounding = "stochastic"

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        x = value.to("f32")
        if self.dtype == torch.bfloat16:
            bits = bfloat16_bits(x, noise())
            graph.store(key, "i16", maximum(bits, (value > 0).to("i32")) if self.positive else bits)
            return
        # Subnormal float16 values have the spacing of the first normal binade, so they go there.
        lift = where(abs(x) < _SMALLEST_NORMAL_F16, _SMALLEST_NORMAL_F16, 0.0)
        size = (((abs(x) + lift).view("i32") + (noise() >> 3)) & ~0x1FFF).view("f32") - lift
        signed = (size.view("i32") | (x.view("i32") & 0x80000000)).view("f32")
        graph.store(key, "f16", where(equal(x, x), signed, x))


@dataclass(frozen=True)
class Master(Half):
    """Keeps a float32 copy, of which the parameter is the rounding."""

    rounding = "master"

    def buffers(self, key: str) -> tuple[Buffer, ...]:
        return *super().buffers(key), Buffer(_MASTER, torch.float32, optional=True)

    def load(self, graph: Graph, key: str) -> Value:
        # Where the two disagree, the copy is new or someone has changed the weight, which wins.
        weight, master = super().load(graph, key), graph.load(_MASTER, "f32")
        return where(equal(self._rounded(master), weight), master, weight)

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        super().store(graph, key, value, noise)
        graph.store(_MASTER, "f32", value)


_REMAINDER = Stochastic(torch.bfloat16)


@dataclass(frozen=True)
class Kahan(Half):
    """Keeps what rounding left over, in bfloat16.

    That is rounded stochastically in turn, or else a slow weight decay would vanish in it.
    """

    stochastic = True
    rounding = "kahan"

    def buffers(self, key: str) -> tuple[Buffer, ...]:
        return *super().buffers(key), Buffer(_COMPENSATION, _REMAINDER.dtype, optional=True)

    def load(self, graph: Graph, key: str) -> Value:
        # A remainder above the weight's spacing was left by a weight that someone has replaced.
        weight, rest = super().load(graph, key), _REMAINDER.load(graph, _COMPENSATION)
        subnormal = torch.finfo(self.dtype).tiny * self.resolution
        return where(abs(rest) <= abs(weight) * self.resolution + subnormal, weight + rest, weight)

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        super().store(graph, key, value, noise)
        _REMAINDER.store(graph, _COMPENSATION, value - self._rounded(value), noise)


def float_codec(dtype: torch.dtype) -> Codec:
    """The codec that reads a floating-point tensor as it is."""
    return Half(dtype) if dtype.itemsize == 2 else Plain(dtype)
