"""TrainingArguments beside a recipe: which conflict with it, and what they should report."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from transformers import TrainingArguments

from downslope.config.recipe import Recipe
from downslope.schedules.base import warmup_of
from downslope.schedules.training_arguments import Transformers
from downslope.validation import Problems, plain

IN_THE_RECIPE = {
    "optim": "optimizer.type",
    "optim_args": "optimizer",
    "optim_target_modules": "groups",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "adam_beta1": "optimizer.betas",
    "adam_beta2": "optimizer.betas",
    "adam_epsilon": "optimizer.eps",
    "lr_scheduler_type": "schedule.type",
    "lr_scheduler_kwargs": "schedule",
    "warmup_steps": "schedule.warmup",
    "max_grad_norm": "clip.global_norm",
}


class _Name(str):
    """Stands in for a member of one of transformers' enums, and is pickled as plain text."""

    @property
    def value(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.value,)


def as_arguments(recipe: Recipe) -> dict[str, Any]:
    """The recipe's main block, schedule and clipping, under the names of TrainingArguments."""
    values = {key: plain(value) for key, value in recipe.optimizer.values().items()}
    beta1, beta2, *_ = values.get("betas") or (None, None)
    options = recipe.to_dict()["optimizer"].items()
    schedule = recipe.schedule.as_data() if recipe.schedule else dict[str, Any](type="constant")
    kind = schedule.pop("type")
    warmup = schedule.get("warmup", {}) if recipe.schedule and warmup_of(recipe.schedule) else {}
    if isinstance(recipe.schedule, Transformers):
        kind = schedule.pop("shape", recipe.schedule.shape)
    warmups = warmup.get("steps"), warmup.get("share"), (values | schedule).get("warmup_steps")
    return {
        "optim": _Name(f"downslope {recipe.optimizer.type}"),
        "optim_args": ", ".join(f"{key}={x}" for key, x in options if key != "type") or None,
        "learning_rate": values["lr"],
        "weight_decay": values.get("weight_decay"),
        "adam_beta1": beta1,
        "adam_beta2": beta2,
        "adam_epsilon": values.get("eps"),
        "lr_scheduler_type": _Name(kind),
        "lr_scheduler_kwargs": {key: str(x) if callable(x) else x for key, x in schedule.items()},
        "warmup_steps": next(filter(None, warmups), 0),
        "max_grad_norm": recipe.clip.global_norm or 0.0,
    }


@contextmanager
def changed(args: TrainingArguments, values: Mapping[str, Any]) -> Iterator[None]:
    """The arguments have these values for a `with` block."""
    before = {name: getattr(args, name) for name in values}
    vars(args).update(values)
    try:
        yield
    finally:
        vars(args).update(before)


def defaults(kind: Any) -> dict[str, Any]:
    """The defaults of the arguments that a recipe decides, in a class or an instance."""
    return {field.name: field.default for field in fields(kind) if field.name in IN_THE_RECIPE}


def add_conflicts(args: TrainingArguments, recipe: Recipe, problems: Problems) -> None:
    """An argument may have a default, or the recipe's own value.

    Trainers such as TRL's copy plain TrainingArguments into their own, so both defaults count.
    """
    own, stock, in_use = defaults(args), defaults(TrainingArguments), as_arguments(recipe)
    for name, key in IN_THE_RECIPE.items():
        value, off = getattr(args, name), 0 if name == "max_grad_norm" else dict[str, Any]()
        if value not in (own[name], stock[name], in_use.get(name), None, off):
            remedy = f"remove it, and set {key} in the recipe"
            problems.add(("args", name), f"got {value!r}, but the recipe decides; {remedy}")


def report_unused(args: TrainingArguments, recipe: Recipe) -> None:
    """A default may have been typed. Where the recipe does not replace it, say what is in use."""
    block, in_use = recipe.optimizer, as_arguments(recipe)
    rate = in_use["learning_rate"]
    finds_its_rate = rate is None or "d0" in block.values()
    is_doubtful = args.learning_rate != defaults(args)["learning_rate"] or not (
        "lr" in block.given or finds_its_rate
    )
    if is_doubtful and args.learning_rate not in (rate, None):
        warnings.warn(
            f"learning_rate={args.learning_rate} is not used: the recipe decides, and its rate is "
            f"{rate}. State the rate as optimizer.lr, or leave the recipe out to use the arguments",
            stacklevel=2,
        )
    is_stated = {
        "weight_decay": "weight_decay" in block.given,
        "adam_beta1": "betas" in block.given,
        "adam_beta2": "betas" in block.given,
        "adam_epsilon": "eps" in block.given,
        "lr_scheduler_type": recipe.schedule is not None,
        "max_grad_norm": recipe.clip.global_norm is not None,
    }
    unused = [
        f"{name} is {in_use[name]}, not {getattr(given, 'value', given)} ({IN_THE_RECIPE[name]})"
        for name, given in ((name, getattr(args, name)) for name in is_stated)
        if not is_stated[name] and in_use[name] not in (given, None) and given is not None
    ]
    if unused:
        message = "The recipe decides, and Trainer's defaults are not used: %s"
        logging.getLogger(__name__).warning(message, "; ".join(unused))
