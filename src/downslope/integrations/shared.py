"""What the trainers have in common: fitting a recipe to a run, resuming, and module hooks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from downslope.checkpoint.options import OptionSource
from downslope.config.recipe import Recipe, RecipeSource, plateaus
from downslope.errors import ConfigError
from downslope.optimizer import Optimizer
from downslope.schedules.lengths import RunLength

NO_DEEPSPEED = "DeepSpeed is not supported, as it takes over the step; use DDP or FSDP2"


def fit_to_trainer(
    source: RecipeSource, total_steps: int | None, steps_per_epoch: int | None, accumulation: int
) -> Recipe:
    """The recipe with a trainer's lengths and accumulation."""
    recipe = Recipe.load(source)
    if "accumulation_steps" not in recipe.settings.model_fields_set:
        settings = recipe.settings.model_copy(update={"accumulation_steps": accumulation})
        recipe = replace(recipe, settings=settings)
    if (stated := recipe.accumulation_steps) != accumulation:
        message = f"is {stated}, but the trainer accumulates {accumulation}; make them equal"
        raise ConfigError.at("accumulation_steps", message)
    for problem in _other_lengths(recipe.settings, total_steps, steps_per_epoch):
        message = f"{problem}. The schedule follows the trainer's; make them equal"
        warnings.warn(message, stacklevel=2)
    return recipe.with_length(total_steps, steps_per_epoch)


def _other_lengths(stated: RunLength, total: int | None, per_epoch: int | None) -> Iterator[str]:
    """The recipe's lengths that are not the trainer's."""
    for key, used in (("total_steps", total), ("steps_per_epoch", per_epoch)):
        if used and (own := getattr(stated, key)) not in (None, used):
            yield f"the recipe's {key} is {own}, but the trainer's is {used}"
    epochs = None if stated.total_steps else stated.epochs
    if epochs and total and per_epoch and abs(epochs * per_epoch - total) >= 1:
        yield f"the recipe's epochs is {epochs:g}, but the trainer's is {total / per_epoch:.3g}"


def watched_metric(recipe: Recipe, default: str, *, greater_is_better: bool = False) -> str | None:
    """The metric that the recipe's plateaus watch, or None if it has none."""
    names = {plateau.metric or default for plateau in plateaus(recipe)}
    if len(names) > 1:
        raise ConfigError.at("groups", f"the plateaus watch {sorted(names)}; name one metric")
    mode = "max" if greater_is_better else "min"
    if any(plateau.metric is None and plateau.mode != mode for plateau in plateaus(recipe)):
        message = f"must be {mode!r} for {default}; change it, or name the plateau's metric"
        raise ConfigError.at(("schedule", "plateau", "mode"), message)
    return min(names, default=None)


@contextmanager
def resume_with(optimizer: Optimizer, options: OptionSource | None) -> Iterator[None]:
    """A block in which a trainer's call of `load_state_dict` has these `options`."""
    before, optimizer._resumes_with = optimizer._resumes_with, options
    try:
        yield
    finally:
        optimizer._resumes_with = before


def has_eval_weights(optimizer: Optimizer) -> bool:
    """Whether any parameter has evaluation weights of its own."""
    return any("train_mode" in group for group in optimizer.param_groups)


def keeps_state_on_host(optimizer: Optimizer) -> bool:
    """Whether any state is offloaded or paged, so that the whole of it need not fit on a device."""
    return any(
        it.on_host or it.options.paged or any(slot.paged for slot in it.added_slots.values())
        for it in optimizer._engine.configs(optimizer.param_groups)
    )


class Hook:
    """Calls a function for a module. A copy or a pickle of the module gets one that does not."""

    def __init__(self, function: Any = None) -> None:
        self._function = function

    def __call__(self, *_: Any) -> None:
        if self._function is not None:
            self._function()

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


def before_state_dict(model: nn.Module, function: Any) -> list[RemovableHandle]:
    """Call `function` whenever weights of the model, or of a part of it, are about to be saved."""
    return [module.register_state_dict_pre_hook(Hook(function)) for module in model.modules()]
