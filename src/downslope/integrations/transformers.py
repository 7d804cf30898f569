"""Hugging Face's Trainer, following a recipe or its own arguments."""

import copy
import warnings
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import transformers
from transformers import TrainerCallback, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from downslope.checkpoint.options import OptionSource, check_source
from downslope.config.blocks import OptimizerBlock
from downslope.config.recipe import Recipe, RecipeSource
from downslope.errors import ConfigError
from downslope.integrations.accelerate import expose, route_backward
from downslope.integrations.arguments import add_conflicts, as_arguments, changed, report_unused
from downslope.integrations.backward import detach_gradient_hooks, takes_gradients
from downslope.integrations.monitoring import step_logs
from downslope.integrations.record import add_to_card, base_rates, record, save_record
from downslope.integrations.sharded_resume import loading_sharded
from downslope.integrations.shared import (
    NO_DEEPSPEED,
    fit_to_trainer,
    keeps_state_on_host,
    resume_with,
    watched_metric,
)
from downslope.integrations.stock import build_like, overrider, rebuild_scheduler, recipe_of
from downslope.optimizer import Optimizer, build
from downslope.schedules.torch_interface import PassiveScheduler
from downslope.validation import Problems

__all__ = ["Trainer", "equip"]

AnyTrainer = TypeVar("AnyTrainer", bound=transformers.Trainer)


def _metric(args: TrainingArguments, recipe: Recipe) -> str | None:
    default = args.metric_for_best_model or "loss"
    name = watched_metric(recipe, default, greater_is_better=bool(args.greater_is_better))
    return name and f"eval_{name.removeprefix('eval_')}"


def _checked(trainer: transformers.Trainer, given: Recipe | None) -> Recipe:
    """The recipe that was given or that the arguments amount to, if the trainer can follow it."""
    args, problems = trainer.args, Problems()
    recipe = given or recipe_of(trainer)
    if given:
        add_conflicts(args, given, problems)
    if trainer.is_deepspeed_enabled:
        problems.add(("args", "deepspeed"), NO_DEEPSPEED)
    if recipe.optimizer.algorithm.wraps:
        message = "needs a closure, which Trainer does not pass; use another type"
        problems.add(("optimizer", "type"), message)
    if _metric(args, recipe) and args.eval_strategy == "no":
        message = "is 'no', but the recipe's plateau needs evaluations; use 'steps' or 'epoch'"
        problems.add(("args", "eval_strategy"), message)
    if args.auto_find_batch_size and recipe.settings.gradients == "release":
        problem = "would retry a backward pass that has already updated some of the weights"
        problems.add(("args", "auto_find_batch_size"), f"{problem}; use gradients: compress")
    problems.check()
    return recipe


def _check_new(trainer: transformers.Trainer) -> None:
    if trainer.optimizer or trainer.lr_scheduler or trainer.optimizer_cls_and_kwargs:
        message = "cannot be passed, as the recipe or the arguments make them; leave them out"
        raise ConfigError.at("optimizers", message)


class _LastRates(PassiveScheduler):
    """Trainer asks for the rate after the step, when the groups already hold the next one."""

    optimizer: Optimizer

    def get_last_lr(self) -> list[Any]:
        return list(self.optimizer.last_rates) or [rate or 0.0 for rate in super().get_last_lr()]


class _Callback(TrainerCallback):
    def on_train_begin(
        self, _: Any, state: Any, *__: Any, optimizer: Any = None, **___: Any
    ) -> None:
        if state.global_step and not optimizer.state:
            warnings.warn(
                f"the run resumes at step {state.global_step} without optimizer state, so the "
                "schedule starts again. Save without save_only_model to resume exactly.",
                stacklevel=2,
            )

    def on_epoch_end(self, *_: Any, optimizer: Any = None, **__: Any) -> None:
        """Training ends with an epoch's end. A next step takes the training weights back."""
        optimizer.eval()


class Trainer(transformers.Trainer):
    """Takes Trainer's arguments, and a `recipe` that decides optimizer, schedule and clipping.

    Without a recipe, the arguments decide, as in stock Trainer. `options` says whose rate and
    other options a resume takes, as in `load_state_dict`.

    For another trainer, see `equip`, or put this one first: `class Mine(Trainer, Seq2SeqTrainer)`.
    """

    args: TrainingArguments
    optimizer: Any

    def __init__(
        self,
        *args: Any,
        recipe: RecipeSource | None = None,
        options: OptionSource | None = None,
        **kwargs: Any,
    ) -> None:
        check_source(options)
        given = None if recipe is None else Recipe.load(recipe)
        if given:
            self.recipe = given
        super().__init__(*args, **kwargs)
        _check_new(self)
        self.recipe = _checked(self, given)
        self._set_up(given, options)

    def _set_up(self, given: Recipe | None, options: OptionSource | None) -> None:
        self.args = copy.copy(self.args)
        self.add_callback(_Callback)
        self._has_recipe, self._options = given is not None, options
        self._block: OptimizerBlock | None = None
        """The optimizer, if axolotl names it in keys of its own that the arguments lack."""
        self._own: Optimizer | None = None
        self._lengths: tuple[int | None, int | None] = None, None
        self._reported_args: dict[str, Any] = {}
        """What the arguments would say of the last run, had they described it."""
        self._reporting = ExitStack()

    def train(self, *args: Any, options: OptionSource | None = None, **kwargs: Any) -> Any:
        """`options` is for this resume. Afterwards, a backward pass updates nothing."""
        check_source(options)
        usual, self._options = self._options, options or self._options
        try:
            return super().train(*args, **kwargs)
        finally:
            self._options = usual
            self._reporting.close()
            detach_gradient_hooks(filter(None, [self._own]))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """A backward pass in an evaluation updates nothing."""
        detach_gradient_hooks(filter(None, [self._own]))
        return super().evaluate(*args, **kwargs)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """Notes the run's lengths, for the schedule."""
        values = super().set_initial_training_values(args, dataloader)
        has_epochs = transformers.trainer_utils.has_length(dataloader)
        self._lengths = values[-1], values[1] if has_epochs else None
        return values

    def create_optimizer(self, model: Any = None) -> Any:
        """With a recipe, a new one for each `train()`, whose lengths may differ."""
        self._reporting.close()
        # A search sets the arguments late.
        self.recipe = _checked(self, self.recipe if self._has_recipe else None)
        if self._block:
            self.recipe = replace(self.recipe, optimizer=self._block)
        is_ours = self._own and self._own is getattr(self.optimizer, "optimizer", self.optimizer)
        trained = self.model if model is None else model
        accumulation = self.args.gradient_accumulation_steps
        if self._has_recipe:
            if self.optimizer and not is_ours:
                warnings.warn("the recipe replaces the optimizer that was set", stacklevel=2)
            report_unused(self.args, self.recipe)
            own = build(trained, fit_to_trainer(self.recipe, *self._lengths, accumulation))
        elif self._own and is_ours:  # As stock Trainer does, it goes on with the one that it has.
            if self._own.recipe.clip != self.recipe.clip:
                message = "has changed since the optimizer was made; set trainer.optimizer = None"
                raise ConfigError.at(("args", "max_grad_norm"), message)
            return self.optimizer
        else:  # Some subclasses' methods take no model.
            create = partial(super().create_optimizer, *([] if model is None else [model]))
            own = build_like(create, self, trained, self.recipe)
        if takes_gradients(own):
            own._engine.reports_norm = True
            route_backward(self.accelerator, accumulates=accumulation > 1)
        self.optimizer = self._own = own
        self._first_rate = base_rates(own)[0]
        return own

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """With a recipe, one that only reports."""
        if self._own is None:
            message = (
                f"{type(self).__name__} overrides it, and does not call downslope's. Derive that "
                "class from transformers.Trainer instead, and pass the instance to equip()"
            )
            raise ConfigError.at("create_optimizer", message)
        if not self._has_recipe:
            return super().create_scheduler(num_training_steps, optimizer)
        self.lr_scheduler = scheduler = _LastRates(self._own)
        return scheduler

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        """For a run of this length."""
        self._lengths = num_training_steps, self._lengths[1]
        super().create_optimizer_and_scheduler(num_training_steps)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        """Loggers and `training_args.bin` record the arguments, so these now tell of the recipe."""
        prepared = super()._prepare_for_training(*args, **kwargs)
        assert self._own is not None
        expose(self.optimizer)
        reported = {"learning_rate": self.args.learning_rate}
        reported |= as_arguments(self._own.recipe) if self._has_recipe else {}
        rate = base_rates(self._own)[0]  # After a resume, it may be the checkpoint's.
        if rate and self._first_rate and reported["learning_rate"]:
            scaled = reported["learning_rate"] * (rate / self._first_rate)
            reported["learning_rate"] = float(f"{scaled:.15g}")
        self._reported_args = reported
        self._reporting.enter_context(changed(self.args, reported))
        return prepared

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        assert self._own is not None
        loading = (
            loading_sharded(checkpoint, self.model, self._own) if checkpoint else nullcontext()
        )
        with loading, resume_with(self._own, self._options):
            if not self._load_on_the_host(checkpoint):
                super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and self._options == "recipe" and not self._has_recipe:
            rebuild_scheduler(self, self._lengths[0])

    def _load_on_the_host(self, checkpoint: str | None) -> bool:
        """With several GPUs, Trainer would read all offloaded or paged state into each one."""
        assert self._own is not None
        files = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        applies = checkpoint and keeps_state_on_host(self._own) and not self.is_fsdp_enabled
        if not (applies and all(map(Path.is_file, files))):
            return False
        for target, file in zip((self.optimizer, self.lr_scheduler), files, strict=True):
            target.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
        return True

    def _clip_grad_norm(self, model: Any) -> None:
        """The step clips."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """Trainer would read and rewrite every gradient, for a norm that the step finds anyway."""
        if self.recipe.clip.global_norm or (self._own and takes_gradients(self._own)):
            return None
        return super()._get_grad_norm(model, grad_norm)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Adds the named groups' rates, and the norm that the step measured."""
        if self._own is not None and "loss" in logs:
            stepped = not self.accelerator.optimizer_step_was_skipped
            logs.update(step_logs(self._own, stepped=stepped) | logs)
        super().log(logs, start_time)

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> Any:
        """The evaluations that training asks for also go to the recipe's plateau."""
        metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)
        if (
            self._own is not None
            and self._has_recipe
            and not skip_scheduler
            and (key := _metric(self.args, self.recipe))
        ):
            if key not in metrics:
                message = f"{key!r} is not evaluated; name one of {', '.join(metrics)}"
                raise ConfigError.at(("schedule", "plateau", "metric"), message)
            self._own.observe(metrics[key])
        return metrics

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Saves evaluation weights, and the recipe. Training weights go with the optimizer."""
        if self._own is not None:
            self._own.eval()
            if self.args.should_save:
                save_record(output_dir or self.args.output_dir, self._record(self._own))
        with changed(self.args, self._reported_args):
            super().save_model(output_dir, *args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Its hyperparameters are those that ran, and it ends with the recipe."""
        with changed(self.args, self._reported_args):
            super().create_model_card(*args, **kwargs)
        if self._own is not None and self.is_world_process_zero():
            add_to_card(self.args.output_dir, self._record(self._own))

    def _record(self, optimizer: Optimizer) -> str:
        if self._has_recipe:
            return record(optimizer, optimizer.recipe, [])
        recipe, notes = self.recipe.with_length(*self._lengths), []
        if owner := overrider(type(self), "create_optimizer"):
            recipe = replace(recipe, groups=())
            notes.append(f"{owner.__name__} made these groups, so the recipe has no rules.")
        if recipe.schedule is None:
            notes.append("The trainer's own scheduler set the rates, and is not in the recipe.")
        return record(optimizer, recipe, notes)


def equip(
    trainer: AnyTrainer, recipe: RecipeSource | None = None, *, options: OptionSource | None = None
) -> AnyTrainer:
    """Give our optimizer to a trainer that exists already, such as TRL's. Returns the same one.

    It becomes an instance of our `Trainer` too, and keeps all else that its own class does.
    Without a recipe, that includes its parameter groups and its scheduler.
    """
    convert(trainer, recipe, options)
    for method in () if recipe is None else ("create_optimizer", "create_scheduler"):
        if owner := overrider(type(trainer), method):
            warnings.warn(
                f"the recipe replaces {owner.__name__}.{method}. State in it any rates or groups "
                "that came from there, or leave the recipe out to keep them",
                stacklevel=2,
            )
    return trainer


def convert(trainer: Any, recipe: RecipeSource | None, options: OptionSource | None) -> None:
    """`equip`, for a caller who has checked what the trainer's own methods would have done."""
    if not isinstance(trainer, transformers.Trainer):
        raise ConfigError.at("trainer", f"got {trainer!r}; pass a transformers.Trainer instance")
    if isinstance(trainer, Trainer):
        raise ConfigError.at("trainer", "has downslope's optimizer already; equip it only once")
    check_source(options)
    given, theirs = None if recipe is None else Recipe.load(recipe), type(trainer)
    _check_new(trainer)
    checked = _checked(trainer, given)
    trainer.__class__ = type(theirs.__name__, (Trainer, theirs), {"__module__": __name__})
    ours = cast(Trainer, trainer)
    ours.recipe = checked
    ours._set_up(given, options)
