"""A codec is the code that a kernel runs to read a value from memory and to write it back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from downslope.ir.graph import Graph, Value

Shape = tuple[int, ...]
Noise = Callable[[], Value]
"""Gives 16 new random bits for each element at each call."""

FLOAT_NAMES = {torch.float32: "f32", torch.float64: "f64"}


def rows_and_columns(shape: Shape) -> tuple[int, int]:
    """A shape as a matrix, whose rows are along the first dimension."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


class Buffer(NamedTuple):
    """One of the tensors in which a codec keeps its values."""

    key: str
    """Its key in the state."""
    dtype: torch.dtype
    weights: int = 1
    """How many weights one element stands for: those packed into it, or those of a block."""
    per_block: bool = False
    """Whether it holds a scale for each block of a row, rather than the values themselves."""
    optional: bool = False
    """Whether zeros can stand in for it, when a checkpoint does not have it."""

    def shape(self, shape: Shape) -> Shape:
        """Its shape, for weights of this shape.

        Values are packed in their logical order, and it is the second dimension that shrinks. So
        the 3 by 3 kernels of a convolution can be packed, and rows can still be sharded.
        """
        if self.per_block:
            rows, columns = rows_and_columns(shape)
            return rows, -(-columns // self.weights)
        return shape if self.weights == 1 else (shape[0], shape[1] // self.weights, *shape[2:])

    def weights_shape(self, shape: Shape) -> Shape:
        """The reverse of `shape`, for a buffer that is not per block."""
        return shape if self.weights == 1 else (shape[0], shape[1] * self.weights, *shape[2:])


class Codec:
    """A way to keep one floating-point value per weight."""

    stochastic: ClassVar[bool] = False
    """Whether writing takes random bits."""
    blocked: ClassVar[bool] = False
    """Whether values are coded together in blocks."""

    @property
    def resolution(self) -> float:
        """About how far writing may move a value, as a share of it."""
        raise NotImplementedError

    @property
    def relative_to(self) -> str | None:
        """The slot whose codes it also reads. It is written again whenever that slot is."""
        return None

    def param_only(self) -> "Codec":
        """For weights: the codec that writes the parameter itself, and nothing beside it."""
        return self

    def buffers(self, key: str) -> tuple[Buffer, ...]:
        """The tensors that hold the values called `key`.

        The first is never per block. Its key and dtype tell which codec wrote a stored slot.
        """
        raise NotImplementedError

    def reads(self, key: str) -> tuple[Buffer, ...]:
        """Those tensors, and the ones of the slot that the values are relative to."""
        return self.buffers(key)

    def keys(self, key: str) -> list[str]:
        """The keys of those tensors."""
        return [buffer.key for buffer in self.buffers(key)]

    def fits(self, shape: Shape) -> bool:
        """Whether a matrix of this shape fills every packed element."""
        return all(it.per_block or not shape[1] % it.weights for it in self.buffers(""))

    def load(self, graph: Graph, key: str) -> Value:
        """The stored value, as float32 or float64."""
        raise NotImplementedError

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        """Write a new value."""
        raise NotImplementedError


@dataclass(frozen=True)
class Plain(Codec):
    """float32 or float64, as it is."""

    dtype: torch.dtype

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def resolution(self) -> float:
        return torch.finfo(self.dtype).eps

    def buffers(self, key: str) -> tuple[Buffer, ...]:
        return (Buffer(key, self.dtype),)

    def load(self, graph: Graph, key: str) -> Value:
        return graph.load(key, FLOAT_NAMES[self.dtype])

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        graph.store(key, FLOAT_NAMES[self.dtype], value)


@dataclass(frozen=True)
class ParamOnly:
    """Reads all that is kept of a weight, but writes only the parameter."""

    codec: Codec

    def load(self, graph: Graph, key: str) -> Value:
        return self.codec.load(graph, key)

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        self.codec.param_only().store(graph, key, value, noise)
