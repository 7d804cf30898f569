"""Decides, from options and shapes alone, which tensors make up a parameter's state."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from downslope.algorithms.base import Algorithm, Array, Slot
from downslope.algorithms.options import Options
from downslope.storage.codecs import Codec, Plain, Shape

HISTORY, HISTORY_LENGTH = "grad_norm_history", 100
"""Percentile clipping's norms, which are negative until the first one is known."""
WEIGHT_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


@dataclass(frozen=True, eq=False)
class Format:
    """All that a kernel knows of a parameter. Equal formats are the same object."""

    compute: torch.dtype
    weight: Codec
    slots: tuple[tuple[str, Slot, Codec], ...]

    @property
    def noisy(self) -> bool:
        """Whether anything is rounded stochastically."""
        return self.weight.noisy or any(codec.noisy for _, _, codec in self.slots)


_format = cache(Format)


class Spec(NamedTuple):
    """One tensor of the state. Counters and the like are kept on the `host`."""

    shape: Shape
    dtype: torch.dtype
    host: bool = False
    initial: float = 0.0

    @property
    def nbytes(self) -> int:
        """Its size in memory."""
        return math.prod(self.shape) * self.dtype.itemsize


class Layout(NamedTuple):
    """The state of one parameter."""

    format: Format
    shape: Shape
    """The parameter's shape in real numbers: a complex one has a last dimension of 2."""
    tensors: dict[str, Spec]
    ordered: bool
    """Whether kernels need the elements in their logical order, not just in the same one."""

    @property
    def size(self) -> tuple[int, int]:
        """Rows and columns."""
        return rows_and_columns(self.shape)

    def describe(self) -> str:
        """How the state is stored, in a few words."""
        return " + ".join(dict.fromkeys(str(codec) for _, _, codec in self.format.slots)) or "-"

    def slot_shape(self, slot: Slot) -> Shape:
        """The shape of a slot, in real numbers."""
        return _slot_shape(self.shape, slot)


def rows_and_columns(shape: Shape) -> tuple[int, int]:
    """A shape as a matrix, whose rows are along the first dimension."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def _slot_shape(shape: Shape, slot: Slot) -> Shape:
    return shape if slot.every == 1 else (-(-math.prod(shape) // slot.every),)


def layout_of(algorithm: Algorithm[Any], o: Options, shape: Shape, dtype: torch.dtype) -> Layout:
    """The layout for a parameter of this shape and dtype."""
    compute = dtype.to_real()
    real_shape = (*shape, 2) if dtype.is_complex else tuple(shape)
    tensors = {"step": Spec((), torch.float32, host=True)}
    tensors |= {key: Spec((), torch.float64, host=True) for key in algorithm.scalars}
    if o.percentile_clipping < 100:
        tensors[HISTORY] = Spec((HISTORY_LENGTH,), torch.float64, host=True, initial=-1)
    slots = []
    for key, slot in algorithm.slots(o, tuple(shape)).items():
        if isinstance(slot, Array):
            tensors[key] = Spec(slot.shape, compute)
            continue
        codec = Plain(compute)
        slots.append((key, slot, codec))
        for name, buffer in codec.buffers(key, _slot_shape(real_shape, slot)).items():
            tensors[name] = Spec(*buffer)
        if dtype.is_complex and slot.every == 1 and isinstance(codec, Plain):
            tensors[key] = Spec(tuple(shape), dtype)
    kind = _format(compute, Plain(compute), tuple(slots))
    sampled = any(slot.every > 1 for _, slot, _ in slots)
    return Layout(kind, real_shape, tensors, kind.noisy or sampled or bool(algorithm.scratch))
