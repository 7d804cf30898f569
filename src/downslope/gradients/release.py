"""`gradients: release`: each parameter is updated during backward, and its gradient is freed."""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from downslope.config.groups import params_in, step_count
from downslope.distributed.sharding import is_dtensor, local
from downslope.engine.base import Engine
from downslope.engine.clipping import Clipper
from downslope.errors import StepError
from downslope.gradients.autograd import (
    after_backward,
    allow_second_backward,
    has_reentrant_checkpoints,
    in_compiled_autograd,
    leaves,
    random_state_kept,
    read_as_constants,
    retains_graph,
)
from downslope.gradients.base import HookedMode
from downslope.gradients.open_step import SECOND_PASS, STATE_REPLACED, OpenStep
from downslope.gradients.spent import clear_spent, mark_spent
from downslope.gradients.stand_in import (
    IN_A_TRAINER,
    InDDP,
    contents_of,
    has_whole_gradient,
    put_stand_in,
)
from downslope.gradients.surroundings import Scalers, instances_of, retaining_tensors
from downslope.interrupts import Uninterrupted


class Release(HookedMode):
    """Backward opens the step, and `step` ends it.

    Where whole gradients exist anyway, after `accumulating` or in DDP's buckets, there is nothing
    to gain. They are then held until `step`, and one backward pass serves every recipe.
    """

    name = "release"

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        super().__init__(optimizer, engine)
        self._open: OpenStep | None = None
        self._keeps_gradients = False
        """Whether the gradients of this step stay whole until `step`."""
        self._accumulating = 0
        self._deferred: set[int] = set()
        """Parameters whose gradients are taken only at the end of a pass, by their `id`."""
        self._stepped: set[int] = set()
        """The `id` of each parameter that was trainable in a step that backward opened."""
        self._has_new_params = True
        """Whether this step trains a parameter that no earlier one did. Slow checks then run."""
        self._was_restarted = False
        """Whether a load or a reset has cut off a step, since the last `step` or `zero_grad`."""
        self._retains_grads = False
        self._zeroes_unused = False
        self._scalers = Scalers()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] | None = None
        self._spent = [it for it in self.params() if it.grad is not None]
        """Those that may hold the stand-in of a step that has ended. A copy's may, too."""
        weakref.finalize(self, clear_spent, self._spent).atexit = False
        if self._needs_two_passes():
            allow_second_backward()  # Before the model is compiled.

    def _needs_two_passes(self) -> bool:
        engine = self.engine
        return Clipper(engine.recipe, engine.configs(self.groups), engine.backends, 1.0).needs_all

    def _describe(self) -> str:
        if self._needs_two_passes():
            return "optimizer.backward(loss) runs backward twice: to measure, and then to update."
        return "Backward updates the weights, in one pass."

    def detach(self) -> None:
        clear_spent(self._spent)
        super().detach()

    def gradient_is_ready(self, param: Tensor) -> None:
        clear_spent([param])  # Other devices' threads may be adding to the others.
        super().gradient_is_ready(param)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        clear_spent(self._spent)
        self._drop_skipped_step()
        if self._open is not None:
            raise StepError(
                "backward has already updated the weights; put accumulating() around all "
                "micro-batches but the last, or call step() first"
            )
        self._accumulating += 1
        try:
            yield
        finally:
            self._accumulating, self._keeps_gradients = self._accumulating - 1, True

    def _must_keep(self, arrived: Tensor | None = None) -> bool:
        self._keeps_gradients = bool(
            self._keeps_gradients
            or self._accumulating
            or self.in_ddp()
            or any(it is not arrived and has_whole_gradient(it) for it in self.params())
        )
        return self._keeps_gradients

    def _drop_skipped_step(self) -> None:
        """A step that GradScaler skips ends without a call of `step`."""
        if self._open is not None and self._open.was_dropped():
            self._open.clear_gradients()
            self._open = None

    def _trainable(self) -> set[int]:
        return {id(it) for it in self.params() if it.requires_grad}

    def _begin(self, loss_scale: float | None = None) -> OpenStep:
        params = [it for it in self.params() if id(it) not in self.engine.others]
        self._has_new_params = not self._trainable() <= self._stepped
        if (
            self._has_new_params
        ):  # An update would reach the other parameter while autograd needs it.
            addresses = Counter(local(it).data_ptr() for it in params if not is_dtensor(it))
            self._deferred |= {id(it) for it in params if addresses[local(it).data_ptr()] > 1}
        return OpenStep(self.engine, self.groups, self.state, params, loss_scale)

    def _on_differentiable_gradient(self, param: Tensor) -> None:
        if not self._accumulating:
            super()._on_differentiable_gradient(param)

    def _on_gradient(self, param: Tensor) -> None:
        if self._open is not None and not self._open.is_in_pass:
            self._drop_skipped_step()
        if self._open is None:
            if self._must_keep(param):
                self._keep(param)
                return
            self._open = self._begin_in_plain_backward(param)
        if not self._open.is_in_pass:
            param.grad = None
            raise StepError(SECOND_PASS)
        if id(param) not in self._deferred and id(param) not in self.engine.others:
            self._open.take(param)

    def _keep(self, param: Tensor) -> None:
        grad = param.grad
        assert grad is not None
        if id(param) in self.in_ddp() and not self._accumulating and grad.layout is torch.strided:
            put_stand_in(param, grad, InDDP(self.name, grad))

    def _begin_in_plain_backward(self, param: Tensor) -> OpenStep:
        try:
            step = self._begin()
            if step.needs_all_gradients:
                raise StepError(
                    "with gradients: release, a global norm or the skipping of steps needs every "
                    "gradient before the first update; call optimizer.backward(loss) in place of "
                    f"loss.backward(), or use gradients: compress. {IN_A_TRAINER}"
                )
            if in_compiled_autograd():
                raise StepError(
                    "gradients: release cannot tell when a pass of compiled autograd ends; call "
                    "optimizer.backward(loss) in place of loss.backward(), or use gradients: "
                    "compress"
                )
            if retains_graph():
                raise StepError(
                    "with gradients: release, the graph that retain_graph=True keeps would hold "
                    "updated weights; leave it out, add the losses up for one backward pass, or "
                    "put this pass inside optimizer.accumulating()"
                )
        except BaseException:
            param.grad = None
            raise
        step.start_pass(compares=self._has_new_params)
        after_backward(partial(self._end_plain_backward, step))
        return step

    @_disable_dynamo
    def _end_plain_backward(self, step: OpenStep) -> None:
        with self._lock:
            step.end_pass()

    @_disable_dynamo
    def backward(self, loss: Tensor) -> None:
        self.attach()
        clear_spent(self._spent)
        self._drop_skipped_step()
        if self._open is not None:
            self._open.require_whole_pass()
            raise StepError(SECOND_PASS)
        if self._keeps_gradients and not any(
            it.grad is not None or is_dtensor(it) for it in self.params()
        ):
            self._keeps_gradients = False  # The model's `zero_grad` has cleared them.
        if self._must_keep():
            super().backward(loss)
            return
        loss_scale = self._scalers.scale_of(loss, params_in(self.groups))
        self._open = self._begin(loss_scale)
        try:
            if self._has_new_params:
                self._deferred |= read_as_constants(self.params(), loss)
            if self._open.needs_all_gradients or self._may_repeat_gradients(loss):
                with self.others_paused():
                    self._run_twice(loss, loss_scale)
            else:
                self._run(loss)
        except BaseException as error:
            self._after_failure(error)
            raise

    def _after_failure(self, error: BaseException) -> None:
        if self._open is None:
            return
        if not self._open.has_written:
            self._close()
        elif not self._open.is_in_pass:  # Ctrl-C has waited, and its handler may want to save.
            self._step((None, None))
        elif "modified by an inplace operation" in str(error):
            error.add_note(
                "gradients: release has updated a weight that backward still needed, as happens "
                "to one that is also used detached; use a clone there, or gradients: compress"
            )

    def _may_repeat_gradients(self, loss: Tensor) -> bool:
        """Whether to find out, before the first update, which gradients come in several parts."""
        return self._has_new_params and (
            any(map(is_dtensor, self.params())) or has_reentrant_checkpoints(loss)
        )

    def _run(self, loss: Tensor, *, measuring: bool = False) -> None:
        assert self._open is not None
        self._open.start_pass(measuring=measuring, compares=self._has_new_params)
        with random_state_kept(self.params()) if measuring else Uninterrupted():
            loss.backward(retain_graph=measuring)
            self._open.end_pass()

    def _run_twice(self, loss: Tensor, loss_scale: float | None) -> None:
        assert self._open is not None
        allow_second_backward()
        self._run(loss, measuring=True)
        if self._open.is_empty:  # FSDP2 keeps the gradients of a pass that it does not reduce.
            self._open, self._keeps_gradients = None, True
            return
        with self._others_protected(loss):
            while repeated := self._open.repeated():
                self._deferred |= repeated
                self._open.clear_gradients()
                self._open = self._begin(loss_scale)
                self._run(loss, measuring=True)
            self._open.clear_gradients()
            self._run(loss)

    @contextmanager
    def _others_protected(self, loss: Tensor) -> Iterator[None]:
        """Tensors that are not ours keep the gradients of the first pass, rather than their sum."""
        if self._optimizers is None or self._has_new_params:
            self._optimizers = weakref.WeakSet(instances_of(torch.optim.Optimizer, self.params()))
        tensors = retaining_tensors() if self._has_new_params or self._retains_grads else []
        self._retains_grads |= bool(tensors)
        tensors += leaves(loss)
        for optimizer in self._optimizers:
            for group in vars(optimizer).get("param_groups", ()):
                tensors += group["params"]
        own = set(map(id, self.params())) - self.engine.others.keys()
        kept = {id(it): (it, it.grad) for it in tensors if id(it) not in own}
        for tensor, _ in kept.values():
            tensor.grad = None
        try:
            yield
        finally:
            for tensor, grad in kept.values():
                tensor.grad = grad

    def before_zero_grad(self, set_to_none: bool) -> None:
        if self._open is not None:
            self._open.require_unwritten()
            self._close()
        clear_spent(self._spent)
        self._keeps_gradients = self._was_restarted = False
        self._zeroes_unused = not set_to_none
        super().before_zero_grad(set_to_none)

    def restart(self) -> None:
        if self._open is not None:
            self._was_restarted = True
            self._close()

    def _close(self, spent: Sequence[Tensor] = ()) -> None:
        """End the step. Only the `spent` parameters have anything in `.grad` afterwards."""
        self._spent += spent
        marked = set(map(id, spent))
        for param in self.params():
            if id(param) in marked:
                mark_spent(param, id(param) in self.in_ddp())
            else:
                param.grad = None
        self._open, self._keeps_gradients, self.engine.awaits_step = None, False, False

    def _with_gradients(self) -> list[Tensor]:
        return [it for it in self.params() if it.grad is not None]

    @_disable_dynamo
    def _step(self, amp: Sequence[Any]) -> None:
        clear_spent(self._spent)
        was_restarted, self._was_restarted = self._was_restarted, False
        if was_restarted and not self._with_gradients():
            raise StepError(STATE_REPLACED)
        super()._step(amp)

    def _skip(self) -> None:
        super()._skip()
        self._close(self._with_gradients())

    def _update(self, params: list[Tensor], loss_scale: float) -> None:
        self._drop_skipped_step()
        unused = [it for it in params if it.grad is None] if self._zeroes_unused else []
        unused = [it for it in unused if step_count(self.state.get(it, {}))]
        if self._open is not None:
            self._open.check_before_end(self.state)
            step, self._open = self._open, None
            if self._has_new_params:
                self._stepped |= self._trainable()
            try:
                step.end(unused)
            finally:
                self._close(self._with_gradients() + unused)
            return
        for param in params:
            if (contents := contents_of(param)) is not None:
                param.grad = contents.read()
        for param in unused:
            param.grad = torch.zeros_like(param)
        self.engine.step_all(self.groups, self.state, loss_scale)
        self._close(self._with_gradients())
