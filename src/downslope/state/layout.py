"""Decides, from options and shapes alone, which tensors make up a parameter's state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from downslope.algorithms.base import Algorithm, Array, Slot
from downslope.algorithms.options import Options
from downslope.state.codecs.base import Codec, Plain, Shape, rows_and_columns
from downslope.state.codecs.half import Half, Kahan, Master, Stochastic
from downslope.state.codecs.quantized import BlockQuantizer, PositiveQuantizer, SignedQuantizer
from downslope.state.paging import page_folder

HISTORY, HISTORY_LENGTH = "grad_norm_history", 100
"""Percentile clipping's norms, which are negative until the first one is known."""
ROUNDING_SEED = "rounding_seed"
WEIGHT_DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.complex64,
    torch.complex128,
)
NARROWEST_CODED_ROW = 32
"""Below this, the two scales of each row would eat most of what 8 bits save."""

_ROUNDINGS: dict[str, type[Half]] = {
    "stochastic": Stochastic,
    "kahan": Kahan,
    "master": Master,
    "nearest": Half,
}


@dataclass(frozen=True, eq=False)
class Format:
    """All that a kernel knows of a parameter. Equal formats are the same object."""

    compute: torch.dtype
    weight: Codec
    slots: tuple[tuple[str, Slot, Codec], ...]

    @property
    def stochastic(self) -> bool:
        """Whether anything is rounded stochastically."""
        return self.weight.stochastic or any(codec.stochastic for _, _, codec in self.slots)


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
    page_folder: Path | None
    """Set if the state is paged."""
    arrays: tuple[str, ...]
    """The keys of the `Array` slots."""
    sampled: dict[str, int]
    """The slots that the algorithm wants for every so-many-th weight only."""
    of_whole: "Layout | None" = None
    """Where this is the layout of one rank's shard: that of the whole parameter."""

    @property
    def whole_shape(self) -> Shape:
        """`shape`, before any sharding."""
        return (self.of_whole or self).shape

    @property
    def size(self) -> tuple[int, int]:
        """Rows and columns."""
        return rows_and_columns(self.shape)

    def describe(self) -> str:
        """How the state and the weights are stored, in a few words."""
        kinds = (str(codec).removesuffix(" stochastic") for _, _, codec in self.format.slots)
        parts = [" + ".join(dict.fromkeys(kinds)) or "no slots"]
        if isinstance(self.format.weight, Half):
            parts.append(f"weights {self.format.weight}")
        return ", ".join(parts + ["paged"] * (self.page_folder is not None))

    def slot_shape(self, slot: Slot) -> Shape:
        """The shape of a slot, in real numbers."""
        return _slot_shape(self.shape, slot)


def _slot_shape(shape: Shape, slot: Slot) -> Shape:
    return shape if slot.every == 1 else (-(-math.prod(shape) // slot.every),)


def code_for(slot: Slot) -> BlockQuantizer:
    """The 8-bit code that suits a slot."""
    return PositiveQuantizer() if slot.holds == "positive" else SignedQuantizer()


def _weight_codec(o: Options, dtype: torch.dtype) -> Codec:
    if dtype.itemsize > 2:
        return Plain(dtype)
    return _ROUNDINGS[o.rounding or ("stochastic" if dtype == torch.bfloat16 else "master")](dtype)


def _slot_codec(
    o: Options, slot: Slot, shape: Shape, weight: Codec, full: Codec, cut: Sequence[int]
) -> Codec:
    if o.state_bits == 32 or math.prod(shape) < max(1, o.min_quantized_size):
        return full
    if slot.holds == "weights":
        # Its difference from the weights is what counts, so it needs their precision.
        if isinstance(weight, Half) and not isinstance(weight, Master | Kahan):
            return Stochastic(weight.dtype)
        return full
    is_matrix = len(shape) > 1 and slot.every == 1 and not any(cut)  # A cut row would cut blocks.
    if o.state_bits == 8 and is_matrix and rows_and_columns(shape)[1] >= NARROWEST_CODED_ROW:
        return code_for(slot)
    return Stochastic(torch.bfloat16, positive=slot.holds == "positive")


def layout_of(
    algorithm: Algorithm[Any], o: Options, shape: Shape, dtype: torch.dtype, cut: Sequence[int] = ()
) -> Layout:
    """The layout for a parameter of this shape and dtype, which shards `cut` in some dimensions."""
    shape, weight = tuple(shape), _weight_codec(o, dtype.to_real())
    compute = torch.promote_types(dtype.to_real(), torch.float32)
    real_shape = (*shape, 2) if dtype.is_complex else shape
    tensors = {"step": Spec((), torch.float32, host=True)}
    tensors |= {
        key: Spec((), torch.float64, True, start) for key, start in algorithm.scalars.items()
    }
    if o.percentile_clipping < 100:
        tensors[HISTORY] = Spec((HISTORY_LENGTH,), torch.float64, host=True, initial=-1)
    tensors |= {key: Spec(*it) for key, it in weight.buffers("p", shape).items() if key != "p"}
    slots, arrays, sampled = [], [], {}
    for key, slot in algorithm.slots(o, shape).items():
        if isinstance(slot, Array):
            tensors[key] = Spec(slot.shape, compute)
            arrays.append(key)
            continue
        if slot.every > 1:
            sampled[key] = slot.every
        if cut:  # Shards of a sample would be uneven, so they keep a value for every weight.
            slot = replace(slot, every=1)
        codec = _slot_codec(o, slot, real_shape, weight, Plain(compute), cut)
        slots.append((key, slot, codec))
        for name, buffer in codec.buffers(key, _slot_shape(real_shape, slot)).items():
            tensors[name] = Spec(*buffer)
        if dtype.is_complex and slot.every == 1 and isinstance(codec, Plain):
            tensors[key] = Spec(shape, dtype)
    kind = _format(compute, weight, tuple(slots))
    if kind.stochastic:
        tensors[ROUNDING_SEED] = Spec((), torch.int64, host=True)
    ordered = kind.stochastic or bool(algorithm.scratch) or bool(sampled)
    return Layout(
        kind,
        real_shape,
        tensors,
        ordered,
        page_folder(o.page_dir) if o.paged else None,
        tuple(arrays),
        sampled,
    )
