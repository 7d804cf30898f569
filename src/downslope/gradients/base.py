"""The mode `keep`, and the hooks that the other modes are built on."""

import threading
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils.hooks import RemovableHandle

from downslope.config.groups import Group, Place, State, identity, label, members
from downslope.distributed.sharding import is_flat
from downslope.engine.base import Closure, Engine
from downslope.engine.engine import KernelEngine, read_amp
from downslope.errors import ConfigError, StepError
from downslope.gradients.stand_in import has_whole_gradient, readable_gradient
from downslope.gradients.surroundings import ddp_parameters

HOOKED: "weakref.WeakSet[HookedMode]" = weakref.WeakSet()
"""The modes that have hooks on their parameters now. No two have the same parameter."""


class GradientMode:
    """Keeps the gradients until `step`, as torch does."""

    name: ClassVar[str] = "keep"

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        self._optimizer, self.engine = weakref.proxy(optimizer), engine

    @property
    def groups(self) -> list[Group]:
        """The optimizer's groups."""
        return self._optimizer.param_groups  # type: ignore[no-any-return]

    @property
    def state(self) -> State:
        """The optimizer's state, without waiting for pages."""
        return vars(self._optimizer)["state"]  # type: ignore[no-any-return]

    def notes(self) -> list[str]:
        """What `explain()` says below its table."""
        return []

    def params(self) -> list[Tensor]:
        """Each parameter, once."""
        return [param for _, _, param in members(self.groups)]

    def attach(self) -> None:
        """Take the groups' parameters over from any optimizer that has hooks on them."""
        if others := [other for other in HOOKED if other is not self]:
            own = set(map(id, self.params()))
            for other in others:
                if not own.isdisjoint(other.places):
                    other.hand_over_to(self)

    def detach(self) -> None:
        """Leave the gradients alone, until this optimizer is used again."""

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass."""
        self.attach()
        loss.backward()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """A block whose backward passes update nothing."""
        yield

    def step(self, closure: Closure | None, amp: Sequence[Any]) -> Any:
        """Take or end the step. `amp` is what GradScaler has set."""
        return self.engine.step(self.groups, self.state, closure, amp)

    def before_zero_grad(self, set_to_none: bool) -> None:
        """The gradients are about to be cleared."""
        self.attach()

    def restart(self) -> None:
        """The state has been replaced."""


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


@_disable_dynamo
def _hook(reference: "weakref.ref[HookedMode]", param: Tensor) -> None:
    if (mode := reference()) is not None and not mode.is_paused and param.grad is not None:
        mode.gradient_is_ready(param)


class HookedMode(GradientMode, ABC):
    """Takes each gradient as autograd or FSDP2 completes it. The hooks go with the optimizer.

    A gradient that no hook has seen, such as one that was assigned, is stepped all the same.
    """

    engine: KernelEngine

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        super().__init__(optimizer, engine)
        self.places: dict[int, Place] = {}
        """Of each parameter that has a hook, by its `id`."""
        self.is_paused = False
        self._hooked_ids: list[bytes] | None = None
        self._handles: list[RemovableHandle] = []
        self._seen: set[int] = set()
        self._in_ddp: set[int] | None = None
        self._successor: weakref.ref[GradientMode] | None = None
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        weakref.finalize(self, _remove, self._handles)

    def attach(self) -> None:
        """Also put a hook on each parameter, frozen ones too, unless all have one."""
        ids = [identity(group["params"]) for group in self.groups]
        if ids == self._hooked_ids:
            return
        for at, position, param in members(self.groups):
            if is_flat(param):
                raise ConfigError.at(
                    "gradients",
                    f"{self.name} does not support {label(self.groups, at, position)}, a flat "
                    "shard of FSDP1 or DeepSpeed; use FSDP2, or gradients: keep",
                )
        for note in self._memory_warnings():
            warnings.warn(note, stacklevel=1)
        super().attach()
        _remove(self._handles)
        self.places, self._hooked_ids, self._successor, self._in_ddp = {}, ids, None, None
        hook = partial(_hook, weakref.ref(self))
        for at, position, param in members(self.groups):
            if torch.nn.parameter.is_lazy(param):
                self._hooked_ids = None
            elif param.is_leaf and (param.is_floating_point() or param.is_complex()):
                self._handles.append(_register(param, hook))
                self.places[id(param)] = at, position
        HOOKED.add(self)

    def detach(self) -> None:
        _remove(self._handles)
        self._hooked_ids = None
        HOOKED.discard(self)

    def hand_over_to(self, successor: GradientMode) -> None:
        """Detach, since another optimizer has taken parameters over."""
        self.detach()
        self._successor = weakref.ref(successor)

    @contextmanager
    def others_paused(self) -> Iterator[None]:
        """A block in which other optimizers leave their gradients in `.grad`, for their `step`."""
        others = [mode for mode in HOOKED if mode is not self and not mode.is_paused]
        for mode in others:
            mode.is_paused = True
        try:
            yield
        finally:
            for mode in others:
                mode.is_paused = False

    def notes(self) -> list[str]:
        about = "DDP's buckets hold a whole copy of them, unlike FSDP2."
        # Not `in_ddp`, which would remember that DDP has yet to wrap the model.
        if ddp_parameters(self.params()).isdisjoint(self.places):
            about = self._describe()
        return [f"gradients: {self.name}. {about}", *self._memory_warnings()]

    def _memory_warnings(self) -> list[str]:
        """A sentence for each algorithm that needs whole gradients at the end of the step."""
        notes = (
            f"gradients: {self.name} saves no memory for {it.algorithm.name}, which needs whole "
            f"gradients until step(); {remedy}"
            for it in self.engine.configs(self.groups)
            if (remedy := it.holds_gradients)
        )
        return list(dict.fromkeys(notes))

    @abstractmethod
    def _describe(self) -> str:
        """What becomes of the gradients, in a sentence."""

    def in_ddp(self) -> set[int]:
        """The `id` of each of our parameters whose gradient DDP averages."""
        if self._in_ddp is None:
            self._in_ddp = ddp_parameters(self.params()) & self.places.keys()
        return self._in_ddp

    def _is_listed(self, param: Tensor) -> bool:
        """A parameter may have left its group since the hook was put on it."""
        at, position = self.places[id(param)]
        listed = self.groups[at]["params"] if at < len(self.groups) else []
        is_in_place = position < len(listed) and listed[position] is param
        return is_in_place or any(it is param for it in self.params())

    def gradient_is_ready(self, param: Tensor) -> None:
        """The hook."""
        with self._lock:
            if not self._is_listed(param):
                return
            self._seen.add(id(param))
            if torch.is_grad_enabled():
                self._on_differentiable_gradient(param)
            elif has_whole_gradient(param):
                self._on_gradient(param)

    def _on_differentiable_gradient(self, param: Tensor) -> None:
        param.grad = None
        raise StepError(
            f"gradients: {self.name} would free the gradients that create_graph=True is for; "
            "take those with torch.autograd.grad, which updates nothing"
        )

    @abstractmethod
    def _on_gradient(self, param: Tensor) -> None:
        """Deal with the ordinary gradient that has just come to `param.grad`."""

    def step(self, closure: Closure | None, amp: Sequence[Any]) -> Any:
        loss = None
        if closure is not None:
            self.attach()
            with torch.enable_grad():
                loss = closure()
        self._step(amp)
        return loss

    @_disable_dynamo
    def _step(self, amp: Sequence[Any]) -> None:
        if self._successor is not None and self._successor() in HOOKED:
            raise StepError(
                "another optimizer takes these parameters' gradients during backward; delete it, "
                "or call this one's zero_grad() or backward() first"
            )
        params = self.params()
        if any(id(it) not in self._seen and it.grad is not None for it in params):
            self._hooked_ids = None  # A parameter has been replaced, or has lost its hook.
        loss_scale = read_amp(amp)
        with torch.no_grad():
            if loss_scale is None:
                self._skip()
            else:
                self._update([it for it in params if id(it) not in self.engine.others], loss_scale)
        self._seen.clear()
        self.attach()

    def _skip(self) -> None:
        self.engine.note_overflow(self.groups, self.state, readable_gradient)

    @abstractmethod
    def _update(self, params: list[Tensor], loss_scale: float) -> None:
        """Do what is left of the step, for the parameters that this rank steps."""


def _register(param: Tensor, hook: Any) -> RemovableHandle:
    """torch puts no hook on a frozen parameter, but keeps one there."""
    trainable = param.requires_grad
    param.requires_grad_()
    handle: RemovableHandle = param.register_post_accumulate_grad_hook(hook)
    param.requires_grad_(trainable)
    return handle
