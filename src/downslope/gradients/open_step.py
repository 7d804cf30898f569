"""A step that runs inside backward passes, and waits for `step` to end it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from downslope.backends.fingerprints import VALUE
from downslope.config.groups import Group, State, identity, label, members
from downslope.distributed.sharding import local, local_gradient
from downslope.engine.engine import KernelEngine
from downslope.errors import StepError
from downslope.gradients.autograd import in_backward
from downslope.gradients.buckets import GradientBucket
from downslope.gradients.spent import Spent
from downslope.gradients.stand_in import (
    IN_A_TRAINER,
    Contents,
    contents_of,
    has_whole_gradient,
    put_stand_in,
)
from downslope.interrupts import Uninterrupted
from downslope.schedules.scheduler import base_values
from downslope.state.tensors import as_real

SECOND_PASS = (
    "with gradients: release, a second backward pass before step() would update the weights "
    "twice; put optimizer.accumulating() around all but the last, or use gradients: compress. "
    f"{IN_A_TRAINER}"
)
STATE_REPLACED = (
    "the optimizer's state was replaced between backward and step(), too late for gradients: "
    "release; do that before backward or after step(), or use gradients: compress"
)
_FAILED = (
    "a backward pass failed halfway, after gradients: release had updated some weights; load a "
    "checkpoint of both model and optimizer, or call reset_state(). A loop that goes on after "
    "such failures needs gradients: compress"
)
_SECOND_GRADIENT = (
    "with gradients: release, a parameter got a second gradient in one step. That happens if "
    "reentrant checkpoints share it, or after a backward pass that failed; checkpoint with "
    "use_reentrant=False, call optimizer.backward(loss) from the first step on, or use "
    "gradients: compress"
)


def _checksum(weight: Tensor) -> int:
    """The sum of its bits, which wraps around and so needs no wider copy."""
    real = as_real(weight.detach())
    dtype = {2: torch.int16, 4: torch.int32, 8: torch.int64}[real.itemsize]
    return int(real.view(dtype).sum(dtype=dtype))


class _Progress:
    """What the stand-ins need to know of their step, which they must not keep alive."""

    is_in_pass = is_measuring = False
    is_finite: bool | None = None
    """Known only for a step that was told of a GradScaler."""


class _Released(Contents):
    mode, remedy = Spent.mode, Spent.remedy

    def __init__(self, progress: _Progress) -> None:
        self._progress, self.got_second_gradient, self.was_zeroed = progress, False, False

    def add_(self, other: Tensor) -> None:
        if not self._progress.is_measuring:
            raise StepError(_SECOND_GRADIENT if self._progress.is_in_pass else SECOND_PASS)
        self.got_second_gradient = True

    def zero_(self) -> None:
        self.was_zeroed = True

    def unscale(self, found_inf: Tensor, inv_scale: Tensor) -> None:
        if self._progress.is_finite is None:
            raise StepError(
                "gradients: release has updated the weights with scaled gradients; call "
                "optimizer.backward(scaler.scale(loss)), with any other factor inside scale(). "
                f"{IN_A_TRAINER}"
            )
        if not self._progress.is_finite:
            found_inf.fill_(1)


class OpenStep:
    """An optional pass that measures the gradients, and then one that updates."""

    def __init__(
        self,
        engine: KernelEngine,
        groups: Sequence[Group],
        state: State,
        params: list[Tensor],
        loss_scale: float | None,
    ) -> None:
        self._engine, self._groups, self._params = engine, groups, params
        self._state, self._entry_count = state, len(state)
        self._is_scaled = loss_scale is not None
        self._step = engine.begin(groups, state, loss_scale or 1.0, skips=self._is_scaled)
        self.needs_all_gradients = self._step.needs_all_gradients
        self._settings_at_start = self._settings()
        self._bucket, self._progress = GradientBucket(params), _Progress()
        self._released: dict[int, tuple[Tensor, _Released]] = {}
        self._measured: dict[int, float | None] | None = None
        """The parameters of the measuring pass, with the norms of their gradients to compare."""
        self._compares = False
        self._tolerance = 0.0
        self._weights_after_update: list[object] = []

    def _settings(self) -> list[object]:
        pairs = zip(self._groups, self._engine.configs(self._groups), strict=True)
        return [
            (identity(group["params"]), it.algorithm, it.options, base_values(group))
            for group, it in pairs
        ]

    def _label(self, param: Tensor) -> str:
        places = ((at, position) for at, position, it in members(self._groups) if it is param)
        return label(self._groups, *next(places))

    @property
    def is_in_pass(self) -> bool:
        """Whether a backward pass is running, or has failed."""
        return self._progress.is_in_pass

    @property
    def is_empty(self) -> bool:
        """Whether the last pass brought no gradient."""
        return not self._released

    @property
    def has_written(self) -> bool:
        """Whether any weight or state has changed."""
        return self._engine.partially_updated

    def start_pass(self, *, measuring: bool = False, compares: bool = False) -> None:
        """With `compares`, the two passes must be alike, and the weights get a checksum."""
        self._progress.is_in_pass, self._progress.is_measuring = True, measuring
        self._compares = compares
        if measuring:
            self._measured = {}

    def take(self, param: Tensor) -> None:
        """Move the parameter's gradient into the bucket, and step or measure that if it is full."""
        if id(param) in self._released:
            param.grad = None
            raise StepError(_SECOND_GRADIENT)
        grad = local_gradient(param, param.grad)
        released = _Released(self._progress)
        put_stand_in(param, local(param) if grad.is_sparse else grad, released)
        self._released[id(param)] = param, released
        if self._measured is not None:
            self._match_passes(self._measured, param, grad)
        if self._bucket.add(param, grad):
            self._empty_bucket()

    def _match_passes(self, measured: dict[int, float | None], param: Tensor, grad: Tensor) -> None:
        """A function that overwrites its saved tensors gives other gradients the second time."""
        size = None
        if self._compares and not grad.is_sparse:
            size = float(torch.linalg.vector_norm(grad))
        if self._progress.is_measuring:
            measured[id(param)] = size
            self._tolerance = math.hypot(self._tolerance, 1e-3 * (size or 0))
            return
        first = measured.get(id(param))
        if id(param) not in measured or (
            size is not None
            and first is not None
            and abs(size - first) > first / 50 + self._tolerance
        ):
            raise StepError(
                f"the gradient of {self._label(param)} differs between the two backward "
                "passes of gradients: release, as with kernels that overwrite their saved "
                "tensors; use gradients: compress"
            )

    def _empty_bucket(self) -> None:
        params, grads = self._bucket.take()
        if params:
            (self._step.measure if self._progress.is_measuring else self._step.apply)(params, grads)

    @torch.no_grad()
    def end_pass(self) -> None:
        """Take the gradients that had to wait, and those that no hook has seen."""
        for param in filter(has_whole_gradient, self._params):
            self.take(param)
        self._empty_bucket()
        if not self._progress.is_measuring:
            if self._is_scaled:
                self._progress.is_finite = not self._step.skips()
            self._engine.awaits_step = self.has_written
            self._weights_after_update = self._weight_fingerprints()
            self._entry_count = len(self._state)
        self._progress.is_in_pass = self._progress.is_measuring = False

    def _weight_fingerprints(self) -> list[object]:
        """Changes if an updated weight is moved or edited. Only a checksum sees through `.data`."""
        if not (self.has_written and self._released):
            return []
        params = [param for param, _ in self._released.values()]
        weights = list(map(local, params))
        places = self._engine.inspector.read([weights])[..., :VALUE].tobytes()
        checksums = list(map(_checksum, weights)) if self._compares else []
        return [places, [param._version for param in params], checksums]

    def repeated(self) -> set[int]:
        """The `id` of each parameter whose gradient came in several parts."""
        return {
            key for key, (_, released) in self._released.items() if released.got_second_gradient
        }

    def clear_gradients(self) -> None:
        """Make ready for another pass."""
        for param, released in self._released.values():
            if contents_of(param) is released:
                param.grad = None
        self._released = {}

    def _cleared(self) -> list[bool]:
        pairs = self._released.values()
        return [contents_of(param) is not it or it.was_zeroed for param, it in pairs]

    def was_dropped(self) -> bool:
        """Whether nothing has changed, and the loop has cleared the gradients."""
        return not self.has_written and all(self._cleared())

    def require_whole_pass(self) -> None:
        """Refuse to go on from a backward pass that failed."""
        if self.is_in_pass:
            unchanged = "a backward pass failed halfway; call optimizer.zero_grad(), and go on"
            raise StepError(_FAILED if self.has_written else unchanged)

    def require_unwritten(self) -> None:
        """Refuse to drop gradients that have been used."""
        if self.has_written:
            self.require_whole_pass()
            raise StepError(
                "with gradients: release, backward has updated the weights, and clearing the "
                "gradients cannot undo that; call step() first. To run backward without "
                "updating, do it inside optimizer.accumulating()"
            )

    def check_before_end(self, state: State) -> None:
        """Refuse what the loop has changed since backward, and `keep` would have obeyed."""
        if self.is_in_pass and in_backward():
            raise StepError(
                "step() was called during backward, where gradients: release updates the weights "
                "by itself; remove the hook that calls it, and call step() after backward"
            )
        self.require_whole_pass()
        if any(self._cleared()):
            raise StepError(
                "a gradient was cleared or replaced after gradients: release had used it; call "
                "step() right after backward, and freeze with requires_grad_(False)"
            )
        if self._settings() != self._settings_at_start:
            raise StepError(
                "the rate or another option changed between backward and step(), too late for "
                "gradients: release; set it before backward, or use gradients: compress"
            )
        if state is not self._state or len(state) < self._entry_count:
            raise StepError(STATE_REPLACED)
        if self._weight_fingerprints() != self._weights_after_update:
            raise StepError(
                "a weight was moved or edited between backward and step(), after gradients: "
                "release had updated it; do that after step(), or use gradients: compress"
            )
        late = next(filter(has_whole_gradient, self._params), None)
        if late is not None and self.needs_all_gradients:
            raise StepError(
                f"{self._label(late)} got its gradient after backward, too late for the norm under "
                "gradients: release; assign it before backward, or use gradients: compress"
            )

    def end(self, unused: list[Tensor]) -> None:
        """Step the gradients that were assigned, and zeros for `unused`. Then end the step."""
        with Uninterrupted():
            if assigned := list(filter(has_whole_gradient, self._params)):
                self._step.apply(assigned)
            for param in unused:
                self._step.apply([param], [torch.zeros_like(param)])
            self._step.end()
