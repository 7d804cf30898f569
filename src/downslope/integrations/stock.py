"""Trainer without a recipe: our optimizer, with the groups and the scheduler of its own class."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn
from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

from downslope.compat.training_arguments import KEYS
from downslope.config.groups import Group
from downslope.config.recipe import Recipe
from downslope.errors import ConfigError
from downslope.integrations.arguments import changed
from downslope.optimizer import Optimizer
from downslope.schedules.bound import INITIAL_LR


def overrider(kind: type, method: str) -> type | None:
    """The class that replaces a method of stock Trainer's, if any but ours does."""
    owners = (it for it in kind.__mro__ if method in vars(it))
    owner = next(it for it in owners if not it.__module__.startswith(f"{__package__}."))
    return None if owner is transformers.Trainer else owner


def recipe_of(trainer: transformers.Trainer) -> Recipe:
    """The arguments as a recipe. It has no schedule where only the trainer's scheduler knows it."""
    given = {key: getattr(trainer.args, key, None) for key in KEYS}
    if overrider(type(trainer), "create_scheduler") or given["lr_scheduler_type"] == "greedy":
        given |= {"lr_scheduler_type": "constant_with_warmup", "lr_scheduler_kwargs": None}
        return replace(Recipe.from_training_arguments(given), schedule=None)
    return Recipe.from_training_arguments(given)


def build_like(
    create: Callable[[], Any], trainer: transformers.Trainer, model: nn.Module, recipe: Recipe
) -> Optimizer:
    """Ours, with the groups of the optimizer that `create` makes.

    It is asked for torch's AdamW, which needs no other library and has no state before a step.
    """
    args, before = trainer.args, trainer.optimizer
    # Some values of `optim`, such as GaLore's, come with groups of their own.
    if any("type" in rule.optimizer for rule in recipe.groups):
        if before or overrider(type(trainer), "create_optimizer"):
            message = "makes parameter groups, and so does optim; pass a recipe with both as rules"
            raise ConfigError.at("create_optimizer", message)
        return Optimizer(model, replace(recipe, schedule=None))
    with changed(args, {"optim": OptimizerNames.ADAMW_TORCH, "optim_args": None}):
        theirs = create() or trainer.optimizer
    trainer.optimizer = before
    if type(theirs) is not torch.optim.AdamW or theirs.state:
        message = f"makes its own {type(theirs).__name__}, which the arguments do not describe"
        raise ConfigError.at("create_optimizer", f"{message}; pass a recipe for it")
    groups = [_stated(group, args) for group in theirs.param_groups]
    if any("state_bits" in rule.optimizer for rule in recipe.groups):
        groups = _with_32bit_embeddings(groups, model)
    names = {param: name for name, param in model.named_parameters()}
    if all(param in names for group in groups for param in group["params"]):
        groups = [it | {"params": [(names[p], p) for p in it["params"]]} for it in groups]
    return Optimizer(groups, replace(recipe, groups=(), schedule=None))


def rebuild_scheduler(trainer: transformers.Trainer, total_steps: int | None) -> None:
    """Replace a loaded scheduler, which holds the checkpoint's rates, by one of the arguments."""
    groups, loaded = trainer.optimizer.param_groups, trainer.lr_scheduler
    if INITIAL_LR not in groups[0]:  # It follows a metric, and goes on from the groups' rates.
        loaded._last_lr = [group["lr"] for group in groups]
        return
    for group in groups:
        group["lr"] = group[INITIAL_LR]
    trainer.lr_scheduler = None
    trainer.create_scheduler(total_steps)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*lr_scheduler.step")
        for _ in range(loaded.last_epoch):
            trainer.lr_scheduler.step()


def _stated(group: Group, args: TrainingArguments) -> Group:
    """A group of AdamW's, without what it only repeats from the arguments or torch's defaults."""
    repeated = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    repeated |= {"amsgrad": False, "maximize": False, "capturable": False, "differentiable": False}
    dropped = "foreach", "fused", "decoupled_weight_decay", "param_names"
    return {
        key: value
        for key, value in group.items()
        if key not in dropped and not (key in repeated and value == repeated[key])
    }


def _with_32bit_embeddings(groups: list[Group], model: nn.Module) -> list[Group]:
    """Under bitsandbytes, Trainer keeps the state of embeddings at 32 bits."""
    wide = {it.weight for it in model.modules() if isinstance(it, nn.Embedding)}
    rest = [it | {"params": [p for p in it["params"] if p not in wide]} for it in groups]
    taken = [it | {"params": [p for p in it["params"] if p in wide]} for it in groups]
    return rest + [it | {"state_bits": 32} for it in taken if it["params"]]
