"""What an algorithm declares: options, state slots, and the stages of a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

from torch import Tensor

from downslope.algorithms.options import Options
from downslope.ir.graph import Value

O = TypeVar("O", bound=Options)  # noqa: E741
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Slot:
    """State with one value per weight.

    `holds` says how the values may be stored: `signed` or `positive` (never below zero) start at
    `initial`; `weights` start as a copy of the weights. With `every` above 1, the slot has a
    value only for every so-many-th weight.
    """

    holds: Literal["signed", "positive", "weights"] = "signed"
    initial: float = 0.0
    every: int = 1


@dataclass(frozen=True)
class Array:
    """State of a shape of its own, which starts at zero. Only a `Call` can use it."""

    shape: Shape


Slots = dict[str, Slot | Array]


class Elements(Protocol):
    """What a rule reads and assigns: `p`, `g`, and each slot and scratch buffer by its name."""

    p: Value
    g: Value
    resolution: float
    """About how far rounding may move a stored slot's value, as a share of it."""

    def __getattr__(self, name: str) -> Value: ...

    def __setattr__(self, name: str, value: Value) -> None: ...

    def total(self, name: str, value: Value) -> None:
        """Add `value` up over each tensor. Later passes find the sum among their coefficients."""


class Coefficients(Protocol):
    """A rule's view of the options, the pass's values and the sums so far, by name.

    Numbers arrive as `Value`s, and tuples of numbers as tuples of them. Anything else (a bool,
    a string, None) arrives as it is, and selects a kernel.
    """

    def __getattr__(self, name: str) -> Any: ...


Rule = Callable[[Elements, Coefficients], None]


class Step(Protocol):
    """One step of a batch of parameters that share a group and a step count."""

    t: int
    """The number of this step for these parameters, from 1."""
    shape: Shape
    """The parameters' shape, if the algorithm has scratch buffers."""
    options: Any
    group: dict[str, Any]
    """The group's running values. Changes take effect when the step is whole."""
    scalars: dict[str, float]
    """The parameters' scalar state. Changes take effect when the step is whole."""
    values: dict[str, Any]
    """Each sum so far, over the batch: an array in a `Joint`, and else an array or a tensor."""

    def is_new(self, slot: str) -> bool:
        """Whether the slot has never been updated."""

    def scratch(self, name: str) -> Tensor:
        """A scratch buffer for the whole batch, of shape (parameters, *shape)."""

    def read(self, slot: str) -> Tensor:
        """An `Array` slot for the whole batch, stacked. If you change it, `write` it back."""

    def write(self, slot: str, stacked: Tensor) -> None:
        """The reverse of `read`."""


class Pass:
    """A stage that runs a rule over all elements, in one fused kernel."""

    def __init__(self, rule: Rule, /, **values: Any) -> None:
        self.rule = rule
        self.values = values


@dataclass(frozen=True)
class Sample:
    """A stage that runs a pass over every so-many-th weight, as it was before the step."""

    every: int
    inner: Pass


@dataclass(frozen=True)
class Call:
    """A stage of plain torch code, such as matrix products on scratch buffers."""

    function: Callable[[Step], None]
    gives: tuple[str, ...] = ()
    """The keys that it adds to `values` for later passes, each a tensor over the batch."""


@dataclass(frozen=True)
class Joint:
    """A stage that waits for all batches of the algorithm, and is called once with them all.

    The steps that it gets have `options`, `group` and `values`. It runs on the host, so on a GPU
    the step waits here.
    """

    function: Callable[[Sequence[Step]], None]


Stage = Pass | Sample | Call | Joint


class Algorithm(Generic[O]):
    """An update rule. It knows nothing of dtypes, devices, storage or clipping."""

    name: ClassVar[str]
    """The `type` in recipes and checkpoints."""
    options: ClassVar[type[Options]]
    aliases: ClassVar[Mapping[str, str]] = {}
    """Other accepted spellings of options."""
    elementwise: ClassVar[bool] = True
    """Whether the result would be the same if the tensors were cut up or joined."""
    joint: ClassVar[bool] = False
    """Whether it has a `Joint` stage, in which a rank without such parameters must take part."""
    scalars: ClassVar[Mapping[str, float]] = {}
    """State of one number per parameter, beside `step`, with its starting value."""
    scratch: ClassVar[tuple[str, ...]] = ()
    """Buffers of the parameter's shape that live for one step. Batches then share a shape."""
    uses_step_count: ClassVar[bool] = True
    """False if state without a `step` is enough to go on from."""
    modes: ClassVar[tuple[Rule, Rule] | None] = None
    """Rules from training to evaluation weights and back, with `train_mode` a running value."""
    fallback: ClassVar[str | None] = None
    """For an algorithm of hidden matrices: the type that takes all other parameters."""
    wraps: ClassVar[Any] = None
    """A torch optimizer that does the whole step, in place of slots and stages."""

    def objection(self, o: O, shape: Shape) -> str | None:
        """Why the algorithm cannot take a parameter of this shape, and the remedy."""
        return None

    def slots(self, o: O, shape: Shape) -> Slots:
        """The state of one parameter, under the keys that `optimizer.state[p]` shows."""
        raise NotImplementedError

    def stages(self, o: O, step: Step) -> Sequence[Stage]:
        """What this step does, in order. All of it is compiled before any of it runs."""
        raise NotImplementedError

    def running(self, o: O) -> dict[str, Any]:
        """Plain values that the algorithm keeps in the parameter group, as they start."""
        return {}

    def advance(self, groups: Sequence[tuple[O, dict[str, Any]]]) -> None:
        """Update the running values of all the algorithm's groups, before the stages of a step.

        Keys that `running` does not declare last for this step only.
        """

    def rate(self, o: O, t: int, group: Mapping[str, Any]) -> float:
        """The rate of step `t`, for logs, given the running values as `advance` left them."""
        return float(getattr(o, "lr"))  # noqa: B009

    def sparse(self, o: O) -> Literal["rows", "dense"] | None:
        """How sparse gradients are taken, if at all: `rows` if a zero gradient changes nothing."""
        return None
