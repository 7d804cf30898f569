"""What an algorithm declares: options, state slots, and the stages of a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import Options
from downslope.algorithms.other_names import OtherNames
from downslope.ir.slots import Slot as Slot
from downslope.ir.tracing import Rule, Transform
from downslope.transforms.decay import DecayMode

O = TypeVar("O", bound=Options)  # noqa: E741
T = TypeVar("T")
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Array:
    """State of a shape of its own, which starts at zero. Only a `TorchStage` can use it."""

    shape: Shape


def factor_shape(shape: tuple[T, ...], per: str) -> tuple[T, ...]:
    """The dimensions that are left with one value per `row`, `column` or `matrix`."""
    return {"row": shape[:-1], "column": shape[:-2] + shape[-1:], "matrix": shape[:-2]}[per]


@dataclass(frozen=True)
class Factor(Array):
    """State with one value for each row, or each column, of a parameter's last two dimensions."""

    per: Literal["row", "column"]

    @classmethod
    def of(cls, shape: Shape, per: Literal["row", "column"]) -> Factor:
        """The factor for a parameter of this shape."""
        return cls(factor_shape(shape, per), per)


Slots = dict[str, Slot | Array]


class Step(Protocol):
    """One step of the parameters that share a group and a step count."""

    t: int
    """The number of this step for these parameters, from 1."""
    shape: Shape
    """Their shape. If `stages` reads it, it is called for each shape."""
    options: Any
    group: dict[str, Any]
    """The group's state. Changes take effect when the step is whole."""
    scalars: dict[str, float]
    """The parameters' scalar state. Changes take effect when the step is whole."""
    values: dict[str, Any]
    """Each sum so far, for each parameter: an array in a `GlobalReduce`, and else an array or a
    tensor."""
    keeps_gradients: bool
    """Whether the recipe has `gradients: keep`, so that reading them late costs no memory."""

    def is_new(self, slot: str) -> bool:
        """Whether the slot has never been updated."""

    def scratch(self, name: str) -> Tensor:
        """A scratch buffer for all the parameters, stacked."""

    def read(self, slot: str) -> Tensor:
        """An `Array` slot for all the parameters, stacked. If you change it, `write` it back."""

    def write(self, slot: str, stacked: Tensor) -> None:
        """The reverse of `read`."""


class Pass:
    """A stage that runs a rule over all elements, in one fused kernel."""

    def __init__(self, rule: Rule, /, **values: Any) -> None:
        self.rule = rule
        self.values = values


class Update(Pass):
    """A pass whose rule returns the update. Weight decay and the rate `lr` then apply it."""


class ProjectedPass(Pass):
    """A pass over the slots that have a `shape` of their own, and the `projected_scratch`."""


class RowPass(Pass):
    """A pass over the values that each matrix has for its rows: factors and row sums."""


class ColumnPass(Pass):
    """A pass over the values that each matrix has for its columns."""


@dataclass(frozen=True)
class Sample:
    """A stage that runs a pass over every so-many-th weight, as it was before the step.

    Beside the slots of that size, it may read the full-size ones that hold `weights`.
    """

    every: int
    inner: Pass


@dataclass(frozen=True)
class TorchStage:
    """A stage of plain torch code, such as matrix products on scratch buffers."""

    function: Callable[[Step], None]
    gives: tuple[str, ...] = ()
    """The keys that it adds to `values` for later passes, each a tensor over the parameters."""
    same_at_every_step: bool = False
    """Set it if the function reads neither `t`, `is_new` nor `scalars`. One call then serves
    parameters whose step counts differ."""


def run_torch_stage(stage: TorchStage, step: Step, device: torch.device) -> None:
    """Call the stage's function outside autocast, and check what it adds to `values`."""
    expected = {*step.values, *stage.gives}
    with torch.autocast(device.type, enabled=False):
        stage.function(step)
    if missing := expected - step.values.keys():
        raise TypeError(
            f"a TorchStage left {sorted(missing)} out of `step.values`; set each key that its "
            "`gives` lists, and remove none"
        )
    if extra := step.values.keys() - expected:
        raise TypeError(f"a TorchStage added {sorted(extra)} to `step.values`; list it in `gives`")


@dataclass(frozen=True)
class GlobalReduce:
    """A stage that waits for all parameters of the algorithm, and is called once with them all.

    The steps that it gets have `options`, `group` and `values`. It runs on the host, so on a GPU
    the step waits here.
    """

    function: Callable[[Sequence[Step]], None]
    gives: tuple[str, ...] | None = None
    """The keys that it adds to `values`. With these, a later pass that reads a wrong name is
    refused before anything is written."""


Stage = Pass | Sample | TorchStage | GlobalReduce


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
    """Whether it has a `GlobalReduce`, in which a rank without such parameters must take part."""
    row_and_column_sums: ClassVar[bool] = False
    """Whether its rules sum over the rows and columns of matrices, or it has a `Factor`."""
    scalars: ClassVar[Mapping[str, float]] = {}
    """State of one number per parameter, beside `step`, with its starting value."""
    scratch: ClassVar[tuple[str, ...]] = ()
    """Buffers of the parameter's shape that live for one step. Batches then share a shape."""
    projected_scratch: ClassVar[tuple[str, ...]] = ()
    """More such buffers, beside those, in the `shape` that its slots give."""
    _update_transforms: ClassVar[tuple[Transform, ...]] = ()
    """Transforms that are part of a built-in algorithm. They come after weight decay."""
    uses_step_count: ClassVar[bool] = True
    """False if state without a `step` is enough to go on from."""
    modes: ClassVar[tuple[Rule, Rule] | None] = None
    """Rules from training to evaluation weights and back, with `train_mode` in the group."""
    fallback: ClassVar[str | None] = None
    """For an algorithm of hidden matrices: the type that takes all other parameters."""
    selected_by: ClassVar[str | None] = None
    """An option by which torch-style groups ask for it. Unless the optimizer states that option, a
    group without it goes to the `fallback`."""
    wraps: ClassVar[Any] = None
    """A torch optimizer that does the whole step, in place of slots and stages."""
    contract_hints: ClassVar[ContractHints] = ContractHints()
    """What `downslope.testing` cannot work out from the options."""

    # These three shape the class that a built-in algorithm gets, such as `downslope.AdamW`.
    replaces: ClassVar[str | None] = None
    """The class of another library whose signature it has."""
    keyword_only: ClassVar[tuple[str, ...]] = ()
    """Options that cannot be given by position. The others come in the order of `options`."""
    positional_flags: ClassVar[tuple[str, ...]] = ()
    """What follows those by position: `foreach`, say, or an argument of the replaced class."""
    other_names: ClassVar[OtherNames] = OtherNames()
    """A built-in algorithm's names in other libraries, and what they pass it."""

    def check_shape(self, options: O, shape: Shape) -> str | None:
        """Why the algorithm cannot take a parameter of this shape, and the remedy."""
        return self.objection(options, shape)

    def slots(self, o: O, shape: Shape) -> Slots:
        """The state of one parameter, under the keys that `optimizer.state[p]` shows."""
        raise NotImplementedError

    def stages(self, o: O, step: Step) -> Sequence[Stage]:
        """What this step does, in order. All of it is compiled before any of it runs."""
        raise NotImplementedError

    def scratch_for(self, options: O, shape: Shape) -> tuple[str, ...]:
        """The scratch buffers of one parameter, where only some need any. They may differ only
        where the slots do."""
        return self.scratch

    def modes_for(self, options: O) -> tuple[Rule, Rule] | None:
        """`modes`, where an option can turn them off."""
        return self.modes

    def initial_scalars(self, index: int) -> Mapping[str, float]:
        """How the `scalars` start, for the parameter at this index among those of all groups."""
        return self.scalars

    def shared_with_fallback(self, options: O) -> tuple[str, ...]:
        """The options that mean the same to the default `fallback`, which then inherits them."""
        return ()

    def decay_mode(self, options: O) -> DecayMode:
        """How the option `weight_decay` acts: on an `Update`, or if `coupled` on the gradient."""
        return "decoupled"

    def init_group_state(self, options: O) -> dict[str, Any]:
        """Plain values that the algorithm keeps in the parameter group, as they start."""
        return self.running(options)

    def update_group_state(self, groups: Sequence[tuple[O, dict[str, Any]]]) -> None:
        """Update those values in all the algorithm's groups, before the stages of a step.

        Keys that `init_group_state` does not declare last for this step only.
        """
        self.advance(groups)

    def rate(self, o: O, t: int, group: Mapping[str, Any]) -> float:
        """The rate of step `t`, for logs, given the group's state in that step."""
        return float(getattr(o, "lr"))  # noqa: B009

    def holds_gradients(self, options: O) -> str | None:
        """If a pass after a `GlobalReduce` reads the gradients, what to change so that none does.

        Neither `release` nor `compress` can free such gradients.
        """
        return None

    def updates_last(self, options: O) -> bool:
        """Whether an `Update` comes after a `GlobalReduce`. `cautious` then holds the gradients."""
        return self.joint

    def sparse(self, o: O) -> Literal["entries", "rows", "dense"] | None:
        """How sparse gradients are taken, if at all.

        `rows` if a zero gradient changes nothing, and `entries` if the update is also linear in
        the gradient, so that repeated rows need not be added up first.
        """
        return None

    def objection(self, o: O, shape: Shape) -> str | None:
        """Another name under which to define `check_shape`."""
        return None

    def running(self, o: O) -> dict[str, Any]:
        """Another name under which to define `init_group_state`."""
        return {}

    def advance(self, groups: Sequence[tuple[O, dict[str, Any]]]) -> None:
        """Another name under which to define `update_group_state`."""


def works_on_matrices(algorithm: Algorithm[Any]) -> bool:
    """Whether it needs real weights, in their logical order."""
    return bool(algorithm.scratch) or algorithm.row_and_column_sums
