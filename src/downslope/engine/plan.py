"""Sorts bindings into buckets, each of which one launch of a kernel can serve."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from downslope.backends.fingerprints import VALUE
from downslope.backends.launch import Extent
from downslope.engine.binding import Binding, Form
from downslope.engine.groups import GroupConfig, Place

SCRATCH_ELEMENTS = 2**21
"""A bucket that needs scratch memory is filled until any buffer of that would pass this size.
That suits a CPU's cache. An accelerator needs more work in a launch, and takes 16 times as much."""


class Bucket:
    """Parameters of one kind, with the tables that stay the same from step to step."""

    def __init__(
        self, indices: list[int], places: list[Place], bindings: list[Binding], *, in_turn: bool
    ) -> None:
        self.indices = indices
        """Where the parameters stand among those that were planned."""
        self.places, self.bindings, self.in_turn = places, bindings, in_turn
        self.groups = [group for group, _ in places]
        self.forms, entry_keys, fingerprints, digests, starts = zip(*bindings, strict=True)
        self.form: Form = self.forms[0]
        self.kind = self.form.kind
        self.uses = set(zip(self.groups, self.forms, strict=True))
        self.entry_keys = list(chain.from_iterable(entry_keys))
        by_member = np.frombuffer(b"".join(fingerprints), np.int64).reshape(len(indices), -1, VALUE)
        self.fingerprints = by_member.transpose(1, 0, 2).tobytes()
        self.grad_digests = np.array(digests, np.int64)
        self.first_indices = np.array(starts).astype(np.int32) if self.kind.sharding else 0

    @cached_property
    def extent(self) -> Extent:
        """The sizes of this rank's tensors."""
        sizes = self._table(whole=False)
        return Extent(sizes[:, :2], sizes[:, 2:])

    @cached_property
    def whole_extent(self) -> Extent:
        """The sizes before any sharding."""
        sizes = self._table(whole=True)
        return Extent(sizes[:, :2], sizes[:, 2:])

    def _table(self, *, whole: bool) -> np.ndarray:
        numbers = {form: at for at, form in enumerate(dict.fromkeys(self.forms))}
        layouts = [(whole and form.layout.of_whole) or form.layout for form in numbers]
        table = np.array([(*it.size, *(1, 1, *it.shape)[-2:]) for it in layouts], np.int64)
        return table[list(map(numbers.__getitem__, self.forms))]

    def take(self, members: Sequence[int]) -> "Bucket":
        """The bucket of some of these parameters."""
        lists = (
            [each[at] for at in members] for each in (self.indices, self.places, self.bindings)
        )
        return Bucket(*lists, in_turn=self.in_turn)  # type: ignore[arg-type]


def _scratch_elements(form: Form) -> int:
    layout = form.layout
    arrays = [math.prod(layout.tensors[key].shape) for key in layout.arrays]
    return max([0, *arrays, math.prod(layout.shape) * bool(form.kind.algorithm.scratch)])


def _within_scratch(alike: list[int], bindings: Mapping[int, Binding]) -> Iterator[list[int]]:
    kind = bindings[alike[0]].form.kind
    start = used = 0
    # Sharded buckets all run at once, and must be the same on every rank.
    if kind.algorithm.works_on_matrices and kind.sharding is None:
        most = SCRATCH_ELEMENTS * (1 if kind.device.type == "cpu" else 16)
        for at, index in enumerate(alike):
            size = _scratch_elements(bindings[index].form)
            if used and used + size > most:
                yield alike[start:at]
                start, used = at, 0
            used += size
    yield alike[start:]


def make_buckets(
    places: Mapping[int, Place],
    bindings: Mapping[int, Binding],
    configs: Sequence[GroupConfig],
    sharing_memory: Collection[int] = (),
) -> list[Bucket]:
    """Bucket the parameters that have bindings. Both mappings go by their index in a subset.

    Groups and step counts do not matter. Weights that share memory go alone, to be updated in turn.
    """
    numbers: dict[object, int] = {}
    variants = [numbers.setdefault(config.kernel_key, len(numbers)) for config in configs]
    sorted_out: dict[tuple[int, int], list[int]] = {}
    for index, binding in bindings.items():
        variant = ~index if index in sharing_memory else variants[places[index][0]]
        sorted_out.setdefault((id(binding.form.kind), variant), []).append(index)
    return [
        Bucket(part, [places[i] for i in part], [bindings[i] for i in part], in_turn=variant < 0)
        for (_, variant), alike in sorted_out.items()
        for part in _within_scratch(alike, bindings)
    ]
