"""Decides, from options and shapes alone, which tensors make up a parameter's state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from downslope.algorithms.base import Algorithm, Array, Factor, Slot, works_on_matrices
from downslope.algorithms.declared import scalars_of, slots_of
from downslope.algorithms.options import Options
from downslope.state.choice import Precision
from downslope.state.codecs.base import Buffer, Codec, Plain, Shape, rows_and_columns
from downslope.state.codecs.half import Half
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


@dataclass(frozen=True, eq=False)
class Format:
    """All that a kernel knows of a parameter. Equal formats are the same object."""

    compute: torch.dtype
    weight: Codec
    slots: tuple[tuple[str, Slot, Codec], ...]
    scratch: tuple[str, ...]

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
    optional: bool = False
    """Whether it can be made afresh, when a checkpoint does not have it."""
    paged: bool = False

    @classmethod
    def of(cls, buffer: Buffer, shape: Shape) -> "Spec":
        """A codec's buffer, for weights of this shape."""
        return cls(buffer.shape(shape), buffer.dtype, optional=buffer.optional)

    @property
    def nbytes(self) -> int:
        """Its size in memory."""
        return math.prod(self.shape) * self.dtype.itemsize


class Layout(NamedTuple):
    """The state of one parameter. Layouts are shared, so their dicts must not be changed."""

    format: Format
    shape: Shape
    """The parameter's shape in real numbers: a complex one has a last dimension of 2."""
    tensors: dict[str, Spec]
    ordered: bool
    """Whether kernels need the elements in their logical order, not just in the same one."""
    page_folder: Path | None
    """Set if any of the state is paged."""
    arrays: tuple[str, ...]
    """The keys of the `Array` slots."""
    sampled: dict[str, int]
    """The slots that the algorithm wants for every so-many-th weight only."""
    scalars: dict[str, float]
    """The state of one number, beside `step`, as it starts."""
    factors: dict[str, str]
    """Those of the `arrays` that have a value per `row` or `column`."""
    projected: Shape | None = None
    """The shape of the slots that have one of their own."""
    of_whole: "Layout | None" = None
    """Where this is the layout of one rank's shard: that of the whole parameter."""
    on_host: bool = False
    """Whether the state lies on the host and is stepped there, wherever the parameter is."""

    def device(self, weight: torch.Tensor) -> torch.device:
        """Where the kernels step this weight."""
        return torch.device("cpu") if self.on_host else weight.device

    @property
    def whole_shape(self) -> Shape:
        """`shape`, before any sharding."""
        return (self.of_whole or self).shape

    @property
    def size(self) -> tuple[int, int]:
        """Rows and columns."""
        return rows_and_columns(self.shape)

    @property
    def read_in_samples(self) -> list[tuple[str, Codec]]:
        """The full-size slots that a `Sample` gets a sample of."""
        return [
            (key, codec)
            for key, slot, codec in self.format.slots
            if slot.holds == "weights" and key not in self.sampled
        ]

    def describe(self) -> str:
        """How the state and the weights are stored, in a few words."""
        kinds = (str(codec).removesuffix(" stochastic") for _, _, codec in self.format.slots)
        parts = [" + ".join(dict.fromkeys(kinds)) or "no slots"]
        if isinstance(self.format.weight, Half):
            parts.append(f"weights {self.format.weight}")
        alone = [f"{key} paged" for key, slot, _ in self.format.slots if slot.paged]
        return ", ".join(parts + (alone or ["paged"] * (self.page_folder is not None)))

    def slot_shape(self, slot: Slot) -> Shape:
        """The shape of a slot, in real numbers."""
        return self.projected if slot.shape and self.projected else _slot_shape(self.shape, slot)


def _slot_shape(shape: Shape, slot: Slot) -> Shape:
    return slot.shape or (shape if slot.every == 1 else (-(-math.prod(shape) // slot.every),))


def host_keys(algorithm: Algorithm[Any], options: Options) -> set[str]:
    """The keys that stay on the host, whatever the parameter."""
    return {"step", ROUNDING_SEED, HISTORY, *scalars_of(algorithm, options)}


def layout_of(
    algorithm: Algorithm[Any],
    options: Options,
    shape: Shape,
    dtype: torch.dtype,
    cut: Sequence[int] = (),
) -> Layout:
    """The layout for a parameter of this shape and dtype, which shards `cut` in some dimensions."""
    shape = tuple(shape)
    layout = _layout(
        tuple(slots_of(algorithm, options, shape).items()),
        tuple(scalars_of(algorithm, options).items()),
        Precision(options.state_bits, options.min_quantized_size, options.rounding),
        shape,
        dtype,
        tuple(cut),
        has_history=options.percentile_clipping < 100,
        on_matrices=works_on_matrices(algorithm),
        scratch=tuple(algorithm.scratch_for(options, shape)),
        paged=options.paged,
    )
    is_paged = options.paged or any(slot.paged for _, slot, _ in layout.format.slots)
    return layout._replace(page_folder=page_folder(options.page_dir)) if is_paged else layout


@lru_cache(1024)
def _layout(
    declared: tuple[tuple[str, Slot | Array], ...],
    scalars: tuple[tuple[str, float], ...],
    precision: Precision,
    shape: Shape,
    dtype: torch.dtype,
    cut: tuple[int, ...],
    *,
    has_history: bool,
    on_matrices: bool,
    scratch: tuple[str, ...],
    paged: bool,
) -> Layout:
    real_shape, real = (*shape, 2) if dtype.is_complex else shape, dtype.to_real()
    weight, compute = precision.weight_codec(real), torch.promote_types(real, torch.float32)
    tensors = {"step": Spec((), torch.float32, host=True)}
    tensors |= {key: Spec((), torch.float64, host=True, initial=start) for key, start in scalars}
    if has_history:
        tensors[HISTORY] = Spec((HISTORY_LENGTH,), torch.float64, True, initial=-1, optional=True)
    tensors |= {it.key: Spec.of(it, shape) for it in weight.buffers("p")[1:]}
    slots = {key: slot for key, slot in declared if isinstance(slot, Slot)}
    sampled = {key: slot.every for key, slot in slots.items() if slot.every > 1}
    if cut:  # Shards of a sample would be uneven, so they keep a value for every weight.
        slots = {key: replace(slot, every=1) for key, slot in slots.items()}
    if paged:  # A slot's own flag then means nothing, and would split the batches.
        slots = {key: replace(slot, paged=False) for key, slot in slots.items()}
    codecs, arrays = precision.slot_codecs(slots, real_shape, real, cuts_rows=any(cut)), []
    for key, array in declared:
        if isinstance(array, Array):
            tensors[key] = Spec(array.shape, compute)
            arrays.append(key)
            continue
        slot, codec = slots[key], codecs[key]
        tensors |= {it.key: Spec.of(it, _slot_shape(real_shape, slot)) for it in codec.buffers(key)}
        if dtype.is_complex and slot.every == 1 and isinstance(codec, Plain):
            tensors[key] = Spec(shape, dtype)
    alone = {name for key, slot in slots.items() if slot.paged for name in codecs[key].keys(key)}
    for key, spec in tensors.items():
        tensors[key] = spec._replace(paged=not spec.host and (paged or key in alone))
    kind = _format(compute, weight, tuple((key, slots[key], codecs[key]) for key in slots), scratch)
    if kind.stochastic:
        tensors[ROUNDING_SEED] = Spec((), torch.int64, host=True, optional=True)
    ordered = kind.stochastic or on_matrices or bool(sampled or scratch)
    projected = {slot.shape for slot in slots.values() if slot.shape}
    if len(projected) > 1:
        problem = f"a parameter's slots declare the shapes {sorted(projected)}"
        raise TypeError(f"{problem}; give every Slot that has a `shape` the same one")
    return Layout(
        format=kind,
        shape=real_shape,
        tensors=tensors,
        ordered=ordered,
        page_folder=None,
        arrays=tuple(arrays),
        sampled=sampled,
        scalars=dict(scalars),
        factors={key: it.per for key, it in declared if isinstance(it, Factor)},
        projected=min(projected, default=None),
    )
