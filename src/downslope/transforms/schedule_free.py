"""Schedule-free averaging.

The slot `z` follows the updates. The evaluation weights are an average of `z`, and the training
weights lie between the two, so only the training weights and `z` are stored.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field

from downslope.ir.graph import Value
from downslope.ir.ops import difference
from downslope.ir.slots import Slot
from downslope.ir.tracing import Hyperparameters, Scaled, State, Transform
from downslope.transforms.stateful import Stateful

Z = "schedule_free_z"
"""The slot of the option `schedule_free`. Algorithms that are schedule-free themselves have `z`."""
Momentum = Annotated[float, Field(gt=0, lt=1)]
StepPower = Annotated[
    float, Field(ge=-10, le=10, description="Step t gets a weight of t ** r in the average.")
]
_ABOUT_RATES = (
    "Each step's weight in the average is multiplied by the highest learning rate so far to this "
    "power, so warmup steps count less."
)
RatePower = Annotated[float, Field(ge=0, le=10, description=_ABOUT_RATES)]


def weigh_step(group: dict[str, Any], options: Any, rate: float, prefix: str = "") -> None:
    """Count a step at this rate in a group's values, and give them its `share` of the average."""
    t, most = group[f"{prefix}k"] + 1, max(rate, group[f"{prefix}lr_max"])
    weight = t**options.r * most**options.weight_lr_power
    total = group[f"{prefix}weight_sum"] + weight
    new = {"k": t, "weight_sum": total, "lr_max": most, "share": weight / total if total else 0.0}
    group.update((prefix + key, value) for key, value in new.items())


def _next_weights(y: Value, z: Value, step: Scaled, momentum: Value, share: Value) -> Value:
    """The training weights, once `z` has taken the step and joined the average."""
    along = step.update * (step.lr * (momentum * (1 - share) - 1))
    return y + (difference(z, y) * share + along)


def _switch(state: State, z: Value, momentum: Value, *, training: bool) -> None:
    state.p = state.p + difference(z, state.p) * (1 - (momentum if training else 1 / momentum))


class ScheduleFree(Transform):
    """For an algorithm with a slot `z`: applies the update to that, with the weight `hp.share`."""

    def momentum(self, hp: Hyperparameters) -> Value:
        """The average's share in the training weights."""
        beta: Value = hp.betas[0]
        return beta

    def update(self, state: State, hp: Hyperparameters, step: Scaled) -> None:
        state.p = _next_weights(state.p, state.z, step, self.momentum(hp), hp.share)
        state.z = state.z - step.update * step.lr

    def to_evaluation(self, state: State, hp: Hyperparameters) -> None:
        """The rule from training weights to evaluation weights."""
        _switch(state, state.z, self.momentum(hp), training=False)

    def to_training(self, state: State, hp: Hyperparameters) -> None:
        """The rule back."""
        _switch(state, state.z, self.momentum(hp), training=True)


to_evaluation, to_training = ScheduleFree().to_evaluation, ScheduleFree().to_training


@dataclass(frozen=True)
class Wrapper(Transform):
    """Lets any rule move what it takes for the weights, and makes that move `z`'s."""

    at_y: bool
    again: bool

    def weights(self) -> str | None:
        return None if self.at_y else Z

    def moved(self, state: State, hp: Hyperparameters, before: Value) -> None:
        z = state.schedule_free_z
        step = Scaled(difference(before if self.at_y else z, state.p), 1.0)
        state.schedule_free_z = z - step.update if self.at_y else state.p
        pull = before if self.again else z  # The old z joins the average once in a step.
        state.p = _next_weights(
            before, pull, step, hp.schedule_free_momentum, hp.schedule_free_share
        )


def _unwrap(state: State, hp: Hyperparameters) -> None:
    _switch(state, state.schedule_free_z, hp.schedule_free_momentum, training=False)


def _rewrap(state: State, hp: Hyperparameters) -> None:
    _switch(state, state.schedule_free_z, hp.schedule_free_momentum, training=True)


class ScheduleFreeWrapper(Stateful):
    """Schedule-free averaging around any algorithm, in place of a decaying rate."""

    momentum: Momentum = 0.9
    """How far the training weights are interpolated toward the average."""
    r: StepPower = 0.0
    weight_lr_power: RatePower = 2.0
    decay_at_y: bool = False
    """Compute weight decay, and anything else that reads the weights, from the training weights y.
    If false, use the base optimizer's iterates z."""

    group_state: ClassVar = {
        "schedule_free_k": 0,
        "schedule_free_weight_sum": 0.0,
        "schedule_free_lr_max": 0.0,
    }
    modes = (_unwrap, _rewrap)

    def slots(self) -> dict[str, Slot]:
        return {Z: Slot("weights")}

    def update_group_state(
        self, group: dict[str, Any], rate: Callable[[int], float], steps_taken: Callable[[], int]
    ) -> None:
        weigh_step(group, self, rate(group["schedule_free_k"] + 1), "schedule_free_")

    def values(self, group: Mapping[str, Any], scalars: dict[str, float]) -> dict[str, Any]:
        share = group.get("schedule_free_share", 0.0)  # Between steps there is none.
        return {"schedule_free_momentum": self.momentum, "schedule_free_share": share}

    def transform(self, *, again: bool = False) -> Transform:
        return Wrapper(self.decay_at_y, again)
