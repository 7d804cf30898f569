"""Accelerate, following a recipe."""

import math
from contextlib import suppress
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from downslope.config.recipe import RecipeSource
from downslope.errors import ConfigError
from downslope.integrations.shared import Hook, before_state_dict, fitted, has_modes
from downslope.optimizer import Optimizer, build

__all__ = ["prepare"]


def prepare(
    accelerator: Accelerator,
    model: nn.Module,
    recipe: RecipeSource,
    loader: Any,
    *,
    epochs: float | None = None,
    total_steps: int | None = None,
) -> tuple[Any, AcceleratedOptimizer, Any]:
    """`accelerator.prepare`, with a recipe in the optimizer's place. There is no scheduler.

    The schedule counts optimizer steps, whatever the accumulation and the number of processes.
    The optimizer that comes back wraps ours, which is its `optimizer`.
    """
    if epochs is not None and total_steps is not None:
        raise ConfigError.at("epochs", "gives the length again, beside total_steps; keep one")
    if accelerator.distributed_type == "DEEPSPEED":
        raise ConfigError.at("accelerator", "DeepSpeed steps in its own way; use DDP or FSDP2")
    loader, accumulation = accelerator.prepare(loader), accelerator.gradient_accumulation_steps
    per_epoch = None
    with suppress(TypeError):  # A stream has no length.
        per_epoch = math.ceil(len(loader) / accumulation)
    if epochs is not None:
        if per_epoch is None:
            raise ConfigError.at("epochs", "needs a loader with a length; give total_steps instead")
        total_steps = math.ceil(epochs * per_epoch)
    ours = build(model, fitted(recipe, total_steps, per_epoch, accumulation))
    if has_modes(ours):
        _follow(model, ours)
    model, optimizer = accelerator.prepare(model, ours)
    return model, optimizer, loader


def _follow(model: nn.Module, optimizer: Optimizer) -> None:
    """Accelerate has no loop of its own, so the model's use tells which weights it needs."""

    def before_forward() -> None:
        if torch.is_grad_enabled():
            optimizer.train()
        elif not model.training:
            optimizer.eval()

    model.register_forward_pre_hook(Hook(before_forward))
    before_state_dict(model, optimizer.eval)
