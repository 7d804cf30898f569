"""All that a group keeps: what its algorithm declares, and what its transforms add."""

from collections.abc import Iterable, Mapping
from typing import Any

from downslope.algorithms.base import Algorithm, Array, Shape, Slot, Slots
from downslope.algorithms.options import Options
from downslope.errors import ConfigError
from downslope.transforms.stateful import Stateful


def stateful_transforms(options: Options) -> dict[str, Stateful]:
    """The transforms with state that are on, by their options' names."""
    return {name: it for name, it in vars(options).items() if Stateful in type(it).__mro__}


def slots_of(algorithm: Algorithm[Any], options: Options, shape: Shape) -> Slots:
    """The slots of a parameter of this shape."""
    slots = algorithm.slots(options, shape)
    for name, transform in stateful_transforms(options).items():
        if taken := slots.keys() & (added := transform.slots()):
            problem = f"keeps its state as {min(taken)!r}, a key that {algorithm.name} already uses"
            raise ConfigError.at(name, f"{problem}; turn {name} off, or rename that slot")
        slots = {**slots, **added}
    return slots


def _size(slot: Slot | Array) -> object:
    return slot.shape, isinstance(slot, Slot) and slot.every


def resizes_slots(
    algorithm: Algorithm[Any], before: Options, after: Options, shapes: Iterable[Shape]
) -> bool:
    """Whether a change of options gives a slot another size, for a parameter of any such shape."""
    pairs = ((algorithm.slots(before, shape), algorithm.slots(after, shape)) for shape in shapes)
    return any(_size(old[k]) != _size(new[k]) for old, new in pairs for k in old.keys() & new)


def scalars_of(algorithm: Algorithm[Any], options: Options) -> Mapping[str, float]:
    """The state of one number per parameter, beside `step`, as it starts."""
    added = (it.scalars.items() for it in stateful_transforms(options).values())
    return {**algorithm.scalars, **{key: start for each in added for key, start in each}}


def transforms_group_state(options: Options) -> dict[str, Any]:
    """The plain values that the transforms keep in the group, as they start."""
    state: dict[str, Any] = {}
    for transform in stateful_transforms(options).values():
        state |= {**transform.group_state, "train_mode": True}
    return state
