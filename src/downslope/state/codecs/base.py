"""A codec is the code that a kernel runs to read a value from memory and to write it back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from downslope.ir.graph import Graph, Value

Shape = tuple[int, ...]
Buffers = dict[str, tuple[Shape, torch.dtype]]
Noise = Callable[[], Value]
"""Gives 16 new random bits for each element at each call."""

FLOAT_NAMES = {torch.float32: "f32", torch.float64: "f64"}


def rows_and_columns(shape: Shape) -> tuple[int, int]:
    """A shape as a matrix, whose rows are along the first dimension."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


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

    def shown(self) -> "Codec":
        """For weights: the codec that writes the parameter itself, and nothing beside it."""
        return self

    def buffers(self, key: str, shape: Shape) -> Buffers:
        """The tensors that hold the values called `key`, by their keys in the state."""
        raise NotImplementedError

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

    def buffers(self, key: str, shape: Shape) -> Buffers:
        return {key: (shape, self.dtype)}

    def load(self, graph: Graph, key: str) -> Value:
        return graph.load(key, FLOAT_NAMES[self.dtype])

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        graph.store(key, FLOAT_NAMES[self.dtype], value)
