"""Accelerate, following a recipe."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from downslope.checkpoint.options import OptionSource, check_source
from downslope.config.recipe import RecipeSource
from downslope.distributed.sharding import fsdp_modules
from downslope.errors import ConfigError, StepError
from downslope.integrations.backward import routed_backward, sums_gradients, takes_gradients
from downslope.integrations.monitoring import log_to_trackers
from downslope.integrations.sharded_resume import loading_sharded
from downslope.integrations.shared import (
    NO_DEEPSPEED,
    Hook,
    before_state_dict,
    fit_to_trainer,
    has_eval_weights,
    keeps_state_on_host,
    resume_with,
)
from downslope.optimizer import Optimizer, build
from downslope.schedules.lengths import steps_in

__all__ = ["prepare"]


def prepare(
    accelerator: Accelerator,
    model: nn.Module,
    recipe: RecipeSource,
    loader: Any,
    *,
    epochs: float | None = None,
    total_steps: int | None = None,
    options: OptionSource | None = None,
) -> tuple[Any, AcceleratedOptimizer, Any]:
    """`accelerator.prepare`, with a recipe in the optimizer's place. There is no scheduler.

    The schedule counts optimizer steps, whatever the accumulation and the number of processes.
    The optimizer that comes back wraps ours, and has its members, such as `last_step`.
    `options` says whose rate and other options `accelerator.load_state` takes.
    """
    check_source(options)
    if epochs is not None and total_steps is not None:
        raise ConfigError.at("epochs", "sets the run's length, and so does total_steps; keep one")
    if accelerator.distributed_type == "DEEPSPEED":
        raise ConfigError.at("accelerator", NO_DEEPSPEED)
    loader, accumulation = accelerator.prepare(loader), accelerator.gradient_accumulation_steps
    per_epoch = steps_in(loader, accumulation)
    if epochs is not None:
        if per_epoch is None:
            raise ConfigError.at("epochs", "needs a loader with a length; give total_steps instead")
        steps_at_each_end = accelerator.gradient_state.sync_with_dataloader
        whole = epochs * per_epoch if steps_at_each_end else epochs * len(loader) // accumulation
        total_steps = math.ceil(whole)
    ours = build(model, fit_to_trainer(recipe, total_steps, per_epoch, accumulation))
    prepared, optimizer = accelerator.prepare(model, ours)
    expose(optimizer)
    log_to_trackers(accelerator, ours)
    if options is not None:
        accelerator.load_state = resume_with(ours, options)(accelerator.load_state)
    if keeps_state_on_host(ours):  # With several GPUs, it would read all state into each one.
        accelerator.load_state = partial(accelerator.load_state, map_location="cpu")
    if has_eval_weights(ours):
        _EvalWeightsSwitch(model, ours)
        if fsdp_modules(prepared):
            _wrap_checkpoint_loading(accelerator, prepared, ours)
    if takes_gradients(ours):
        route_backward(accelerator)
    return prepared, optimizer, loader


def _wrap_checkpoint_loading(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer
) -> None:
    original = accelerator.load_state

    def load_state(input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = input_dir
        if folder is None:  # Accelerate takes the last one that it has named.
            named = Path(accelerator.project_dir or "").glob("checkpoints/checkpoint_[0-9]*")
            folder = max(named, key=lambda it: (len(it.name), it.name), default="")
        with loading_sharded(Path(folder).expanduser(), model, optimizer):
            return original(input_dir, *args, **kwargs)

    accelerator.load_state = load_state


class _ForwardingOptimizer(AcceleratedOptimizer):
    """Accelerate's wrapper, with the public members and the arguments that only ours has."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.optimizer, name)

    def state_dict(self, **options: Any) -> Any:
        return self.optimizer.state_dict(**options) if options else super().state_dict()

    def load_state_dict(self, state_dict: Any, **options: Any) -> None:
        if options:
            self.optimizer.load_state_dict(state_dict, **options)
        else:
            super().load_state_dict(state_dict)


def expose(wrapper: Any) -> None:
    """Make the members of our optimizer reachable through Accelerate's wrapper of it."""
    if type(wrapper) is AcceleratedOptimizer:
        wrapper.__class__ = _ForwardingOptimizer


def route_backward(accelerator: Accelerator, *, accumulates: bool = False) -> None:
    """Make `accelerator.backward` serve the gradient modes of the optimizers that it has prepared.

    `accumulates` is for a loop that counts micro-batches itself.
    """
    original = accelerator.backward
    if isinstance(original, partial) and original.func is _backward:
        original = original.args[0]
    accelerator.backward = partial(_backward, original, accelerator, accumulates)


def _backward(
    original: Any, accelerator: Accelerator, accumulates: bool, /, *args: Any, **kwargs: Any
) -> None:
    accumulates |= accelerator.gradient_accumulation_steps > 1 or not accelerator.sync_gradients
    optimizers = [it.optimizer for it in accelerator._optimizers]
    if any(map(sums_gradients, optimizers)):
        # Under Accelerate's `no_sync`, FSDP2 would keep whole gradients on every rank.
        for part in (it for model in accelerator._models for it in fsdp_modules(model)):
            part.set_requires_gradient_sync(True, recurse=False)
    with routed_backward(optimizers, accumulates=accumulates):
        original(*args, **kwargs)


class _EvalWeightsSwitch:
    """Accelerate has no loop of its own, so the model's use tells which weights it needs.

    It stands in for the model's `train`. Every checkpoint is made at the evaluation weights, so
    that model and optimizer agree in whatever order they are saved or loaded.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._loaded: set[str] = set()
        vars(model)["train"] = self
        model.register_forward_pre_hook(Hook(self._before_forward), prepend=True)  # Before FSDP's.
        before_state_dict(model, optimizer.eval)
        optimizer.register_state_dict_pre_hook(Hook(optimizer.eval))
        optimizer.register_load_state_dict_post_hook(Hook(partial(self._note_load, "state")))
        for module in model.modules():
            if any(param.requires_grad for param in module.parameters(recurse=False)):
                module.register_load_state_dict_pre_hook(Hook(partial(self._note_load, "weights")))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._model).train, self._model)

    def __call__(self, mode: bool = True) -> nn.Module:
        if not mode:
            self._optimizer.eval()
        return type(self._model).train(self._model, mode)

    def _note_load(self, what: str) -> None:
        if what == "weights":
            self._optimizer.eval()
        self._loaded |= {what} if self._optimizer.state else set()

    def _before_forward(self) -> None:
        if not (self._model.training or torch.is_grad_enabled()):
            self._optimizer.eval()
        elif self._model.training and torch.is_grad_enabled():
            if self._loaded == {"weights"} and self._optimizer.state:
                raise StepError(
                    "the model was loaded without the optimizer, whose state would put the old "
                    "training weights back; load the optimizer's state too, or call "
                    "optimizer.optimizer.reset_state()"
                )
            self._loaded.clear()
            self._optimizer.train()
