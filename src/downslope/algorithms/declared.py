"""All that a group keeps: what its algorithm declares, and what its transforms add."""

from collections.abc import Mapping
from typing import Any

from downslope.algorithms.base import Algorithm, Shape, Slots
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
            message = f"needs the slot {min(taken)!r}, which {algorithm.name} has; leave it out"
            raise ConfigError.at(name, message)
        slots = {**slots, **added}
    return slots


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
