"""Row and column values of sharded matrices. They are small, so each rank works on them whole."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from downslope.algorithms.base import Shape, factor_shape
from downslope.backends.launch import Column
from downslope.distributed.collectives import PartialSums
from downslope.distributed.sharding import Sharding
from downslope.ir.graph import Program


def _as_matrix(sides: tuple[Any, ...], one: Any) -> tuple[Any, ...]:
    return (one,) * (2 - len(sides)) + sides


class WholeFactors:
    """The factor slots and the sums of one batch, whole, and the parts that its shards meet."""

    def __init__(
        self,
        sharding: Sharding,
        shapes: Sequence[Shape],
        factors: Mapping[str, str],
        slots: Mapping[str, Sequence[Tensor]],
        like: Mapping[str, Any],
    ) -> None:
        self._by_rows, self._slots = sharding.by_rows, slots
        self._flat: dict[str, Tensor] = {}
        self._wholes: dict[str, list[Tensor]] = {}
        self._parts: dict[str, list[Tensor]] = {}
        """Views of the wholes: the rows or columns that this rank's shards lie in."""
        self._locals: dict[str, list[Tensor]] = {}
        """Contiguous room for those, which kernels use."""
        boxes = [_as_matrix(sharding.box(shape), slice(1)) for shape in shapes]
        for name, per in factors.items():
            its_shapes = [factor_shape(_as_matrix(shape, 1), per) for shape in shapes]
            sizes = [math.prod(shape) for shape in its_shapes]
            flat = self._flat[name] = torch.zeros(sum(sizes), **like)
            self._wholes[name] = list(map(Tensor.reshape, flat.split(sizes), its_shapes))
            its_boxes = (factor_shape(box, per) for box in boxes)
            self._parts[name] = list(map(Tensor.__getitem__, self._wholes[name], its_boxes))
            self._locals[name] = [part.new_empty(part.shape) for part in self._parts[name]]

    def _slot_parts(self) -> Iterator[tuple[Tensor, Tensor]]:
        for name, owned in self._slots.items():
            for own, whole in zip(owned, self._wholes[name], strict=True):
                yield own, whole[self._by_rows.box(whole.shape)]

    def _add_up(self, names: Sequence[str], sums: PartialSums) -> Iterator[PartialSums]:
        sums.update({f"all of {name}": self._flat[name] for name in names})
        yield sums
        for name in names:
            self._flat[name].copy_(torch.as_tensor(sums.pop(f"all of {name}")))

    def gather_slots(self) -> Iterator[PartialSums]:
        """Fill the whole slots from all ranks' parts."""
        for own, part in self._slot_parts():
            part.copy_(own)
        return self._add_up(list(self._slots), PartialSums())

    def keep_slots(self) -> None:
        """Write this rank's part of each slot back to the state."""
        for own, part in self._slot_parts():
            own.copy_(part)

    def columns(self, program: Program, *, local: bool) -> dict[str, Column]:
        """The buffers of a pass over this rank's elements, or else of one over whole factors."""
        names = [name for name in program.buffers if name in self._flat]
        for name in names if local else ():
            for room, part in zip(self._locals[name], self._parts[name], strict=True):
                room.zero_() if name in program.sums else room.copy_(part)
        return {name: Column.of((self._locals if local else self._wholes)[name]) for name in names}

    def add_up(self, program: Program, sums: PartialSums) -> Iterator[PartialSums]:
        """After a pass over elements, add its row and column sums across ranks, beside `sums`."""
        for name in program.sums:
            self._flat[name].zero_()
            for room, part in zip(self._locals[name], self._parts[name], strict=True):
                part.copy_(room)
        return self._add_up(list(program.sums), sums)
