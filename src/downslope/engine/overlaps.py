"""Finds tensors that share memory, which one launch must not write side by side."""

from collections.abc import Sequence

from downslope.backends.transfers import memory_range
from downslope.config.groups import Group, label
from downslope.engine.batch import Batch
from downslope.errors import StepError


def sharing_memory(batches: Sequence[Batch], groups: Sequence[Group]) -> set[int]:
    """The indices of weights that overlap another. State that overlaps anything is an error."""
    ranges = sorted(
        (*memory_range(tensor)[:2], size, key, index, batch.bucket.place(at))
        for batch in batches
        for key, rows in zip(("p", *batch.kind.keys), batch.fingerprints.tolist(), strict=False)
        for at, (tensor, (_, size, *_), index) in enumerate(
            zip(batch.columns[key].tensors, rows, batch.bucket.index_list, strict=True)
        )
        if size
    )
    sharing: set[int] = set()
    furthest = None
    for current in ranges:
        space, start, size, *_ = current
        if furthest and space == furthest[0] and start < furthest[1] + furthest[2]:
            if furthest[3] != "p" or current[3] != "p":
                first, second = (
                    f"{'the weight' if key == 'p' else repr(key)} of {label(groups, *place)}"
                    for *_, key, _, place in (furthest, current)
                )
                raise StepError(f"{first} and {second} share memory; give each its own tensor")
            sharing.update((furthest[4], current[4]))
        if not furthest or (space, start + size) > (furthest[0], furthest[1] + furthest[2]):
            furthest = current
    return sharing
