"""Lets Lightning's callbacks set rates and add groups beside a recipe's schedule."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BackboneFinetuning, BaseFinetuning

from downslope.checkpoint.options import Stated
from downslope.config.groups import Group
from downslope.errors import ConfigError
from downslope.optimizer import Optimizer
from downslope.schedules.bound import INITIAL_LR, initial_key, write
from downslope.schedules.scheduler import (
    CALLBACK_SCALE,
    has_schedule,
    is_progress,
    share_schedules,
    was_set,
)
from downslope.schedules.torch_interface import PassiveScheduler
from downslope.validation import plain


def follow_callbacks(trainer: Trainer, optimizer: Optimizer, undo: ExitStack) -> None:
    """Until `undo` closes, callbacks may set a rate, or replace the schedule by a scheduler."""
    scheduler = optimizer._engine.scheduler

    def has_scheduler() -> bool:
        others = (config.scheduler for config in trainer.lr_scheduler_configs)
        return any(
            it.optimizer is optimizer and not isinstance(it, PassiveScheduler) for it in others
        )

    if has_scheduler() and any(map(has_schedule, optimizer.param_groups)):
        message = "is in the recipe, and configure_optimizers returns a scheduler too; keep one"
        raise ConfigError.at("schedule", message)
    scheduler.is_taken_over = has_scheduler
    undo.callback(setattr, scheduler, "is_taken_over", None)
    undo.enter_context(
        optimizer.register_state_dict_pre_hook(lambda it: scheduler.follow(it.param_groups))
    )
    hook = partial(_restore_recipe_groups, optimizer.param_groups)
    undo.enter_context(optimizer.register_load_state_dict_pre_hook(hook))


def start_from_set_rates(optimizer: Optimizer) -> None:
    """A rate that was set before training, as the rate finder's, is the one to warm up to."""
    for group in filter(was_set, optimizer.param_groups):
        group[INITIAL_LR] = plain(group["lr"])
        optimizer._engine.scheduler.reset_rate(group)


def serve_fine_tuning(trainer: Trainer, undo: ExitStack) -> None:
    """Stand between each fine-tuning callback and our optimizers, until `undo` closes."""
    for callback in trainer.callbacks:
        if isinstance(callback, BaseFinetuning) and "finetune_function" not in vars(callback):
            vars(callback)["finetune_function"] = partial(_fine_tune, callback)
            undo.callback(delattr, callback, "finetune_function")


def _fine_tune(
    callback: BaseFinetuning, module: LightningModule, epoch: int, optimizer: Any
) -> None:
    original: Callable[..., None] = type(callback).finetune_function
    if not isinstance(optimizer, Optimizer):
        original(callback, module, epoch, optimizer)
        return
    scheduler, groups = optimizer._engine.scheduler, optimizer.param_groups
    scheduler.follow(groups)
    # A tenth of a warmup's first rate would be 0 for good, so show the rate that it heads for.
    shown = {
        at: scheduler.base_rate(it)
        for at, it in enumerate(groups)
        if has_schedule(it) and not it["lr"]
    }
    for at, rate in shown.items():
        write(groups[at], {"lr": rate})
    before = [plain(group["lr"]) for group in groups]
    try:
        original(callback, module, epoch, optimizer)
        if isinstance(callback, BackboneFinetuning) and len(groups) == len(before):
            _rescale_backbone(module, groups, before)
    finally:
        for at in (at for at, rate in shown.items() if plain(groups[at]["lr"]) == rate):
            scheduler.reset_rate(groups[at])
    scheduler.follow(groups)


def _rescale_backbone(module: Any, groups: list[Group], before: list[Any]) -> None:
    """The callback sets the last group's rate, but rules may have split the backbone.

    The rate is for its first part, which holds what no rule took. The rest keep their ratios.
    """
    backbone, now = set(module.backbone.parameters()), plain(groups[-1]["lr"])
    parts = [at for at, group in enumerate(groups) if backbone.issuperset(group["params"])]
    if now != before[-1] and (first := next(filter(None, (before[at] for at in parts)), None)):
        for at in parts:
            write(groups[at], {"lr": now * (before[at] / first)})


def _restore_recipe_groups(
    built: list[Group], optimizer: Any, checkpoint: Mapping[str, Any]
) -> None:
    """In a resume, a fine-tuning callback puts the old run's groups in place of the recipe's."""
    groups, saved = optimizer.param_groups, checkpoint.get("param_groups", ())
    if groups is built or not len(built) <= len(groups) == len(saved):
        return
    late = zip(groups[len(built) :], saved[len(built) :], strict=True)
    built += [_rebased(group, theirs, built[0], saved[0]) for group, theirs in late]
    optimizer.param_groups = built
    optimizer._gradients.attach()


def _rebased(group: Group, saved: Group, first: Group, saved_first: Group) -> Group:
    """A group that a callback had added, changed as the recipe has changed the first group."""
    if not saved.get("type") == saved_first.get("type") == first["type"]:
        return group
    own, old, new = (Stated.of(it).built for it in (saved, saved_first, first))
    values = {key: new[key] if own[key] == old.get(key) else own[key] for key in own}
    if own["lr"] and old["lr"] and new["lr"] is not None:
        values["lr"] = own["lr"] * (new["lr"] / old["lr"])
    if share_schedules(saved, saved_first):
        if has_schedule(saved) and not has_schedule(first):
            values["lr"] *= saved.get(CALLBACK_SCALE, 1)
        bases = {initial_key(key) for key in values}
        group = {key: group[key] for key in group if not (is_progress(key) or key in bases)}
        group |= {key: x for key, x in first.items() if is_progress(key) or key in bases}
    values = {key: values[key] for key in values if key in group}
    return (
        group | values | {initial_key(k): x for k, x in values.items() if initial_key(k) in group}
    )
