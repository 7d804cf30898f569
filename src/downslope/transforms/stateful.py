"""The base of the transforms that keep state. Each is one option, whose value is a block."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from downslope.ir.slots import Slot
from downslope.ir.tracing import Rule, Transform
from downslope.validation import Block, TypeMismatch, validate

_SWITCH = {"true": True, "false": False}


class Stateful(Block):
    """A transform's options. Their methods declare its state, as an algorithm's do.

    To add one, give `Options` a field of its type, and list it in `STATEFUL`. Its keys in the
    state, in the group and in `hp` start with that field's name, apart from any algorithm's.
    """

    shorthand: ClassVar[str | None] = None
    """The option that a bare number stands for."""
    scalars: ClassVar[Mapping[str, float]] = {}
    """State of one number per parameter. It moves on only in steps that move the parameter."""
    group_state: ClassVar[Mapping[str, float]] = {}
    """Plain values in the parameter group, as they start."""
    modes: ClassVar[tuple[Rule, Rule] | None] = None
    """Rules from training to evaluation weights and back."""

    @classmethod
    def read(cls, value: Any) -> Self | None:
        """The block from any of its spellings, or None if it is off."""
        value = _SWITCH.get(value.strip().lower(), value) if isinstance(value, str) else value
        if value is None or value is False:
            return None
        if isinstance(value, cls | Mapping):
            return validate(cls, value)
        if value is True:
            return cls()
        if cls.shorthand is None or not isinstance(value, float | int | str):
            raise TypeMismatch
        return validate(cls, {cls.shorthand: value})

    def slots(self) -> dict[str, Slot]:
        """The state that it adds to each parameter's."""
        raise NotImplementedError

    def update_group_state(
        self, group: dict[str, Any], rate: Callable[[int], float], steps_taken: Callable[[], int]
    ) -> None:
        """Move the group's values on, before a step and after the algorithm has moved its own.

        `rate` gives the algorithm's rate, from the number of the step. `steps_taken` counts the
        run's earlier steps, which is slow.
        """
        raise NotImplementedError

    def values(self, group: Mapping[str, Any], scalars: dict[str, float]) -> dict[str, Any]:
        """What it adds to the `hp` of every pass. It may change the parameters' `scalars`."""
        raise NotImplementedError

    def transform(self, *, again: bool = False) -> Transform:
        """What is traced into a pass. `again` if an earlier one of the step moves the weights."""
        raise NotImplementedError
