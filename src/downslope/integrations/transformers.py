"""Hugging Face's Trainer, following a recipe."""

import copy
import warnings
from contextlib import ExitStack
from typing import Any, TypeVar, cast

import transformers
from transformers import TrainerCallback, TrainingArguments

from downslope.config.recipe import Recipe, RecipeSource
from downslope.errors import ConfigError
from downslope.integrations.accelerate import expose, route_backward
from downslope.integrations.arguments import add_conflicts, as_arguments, changed, report_unused
from downslope.integrations.backward import leave_gradients_alone, takes_gradients
from downslope.integrations.record import add_to_card, base_rates, record, save_record
from downslope.integrations.shared import fitted, step_logs, watched_metric
from downslope.optimizer import Optimizer, build
from downslope.schedules.torch_interface import PassiveScheduler
from downslope.validation import Problems

__all__ = ["Trainer", "equip"]

AnyTrainer = TypeVar("AnyTrainer", bound=transformers.Trainer)


def _metric(args: TrainingArguments, recipe: Recipe) -> str | None:
    default = args.metric_for_best_model or "loss"
    name = watched_metric(recipe, default, greater_is_better=bool(args.greater_is_better))
    return name and f"eval_{name.removeprefix('eval_')}"


def _check_arguments(trainer: transformers.Trainer, recipe: Recipe) -> None:
    args, problems = trainer.args, Problems()
    add_conflicts(args, recipe, problems)
    if trainer.is_deepspeed_enabled:
        problems.add(("args", "deepspeed"), "steps the optimizer in its own way; use DDP or FSDP2")
    if recipe.optimizer.algorithm.wraps:
        problems.add(("optimizer", "type"), "needs a closure, which Trainer has not; use another")
    if _metric(args, recipe) and args.eval_strategy == "no":
        problems.add(("args", "eval_strategy"), "is 'no', but the recipe's plateau needs one")
    if args.auto_find_batch_size and recipe.settings.gradients == "release":
        problem = "would go on from a backward pass that has updated some of the weights"
        problems.add(("args", "auto_find_batch_size"), f"{problem}; use gradients: compress")
    problems.check()


def _check_new(trainer: transformers.Trainer, recipe: Recipe) -> None:
    if trainer.optimizer or trainer.lr_scheduler or trainer.optimizer_cls_and_kwargs:
        raise ConfigError.at("optimizers", "come from the recipe; leave them out")
    _check_arguments(trainer, recipe)


class _LastRates(PassiveScheduler):
    """Trainer asks for the rate after the step, when the groups already hold the next one."""

    optimizer: Optimizer

    def get_last_lr(self) -> list[Any]:
        return list(self.optimizer.last_rates) or [rate or 0.0 for rate in super().get_last_lr()]


class _Companion(TrainerCallback):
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

    For another trainer, see `equip`, or put this one first: `class Mine(Trainer, Seq2SeqTrainer)`.
    """

    args: TrainingArguments

    def __init__(self, *args: Any, recipe: RecipeSource, **kwargs: Any) -> None:
        self.recipe = Recipe.load(recipe)
        super().__init__(*args, **kwargs)
        _check_new(self, self.recipe)
        self._follow_recipe()

    def _follow_recipe(self) -> None:
        self.args = copy.copy(self.args)
        self.add_callback(_Companion)
        self._own: Optimizer | None = None
        self._lengths: tuple[int | None, int | None] = None, None
        self._ran: dict[str, Any] = {}
        """What the arguments would say of the last run, had they described it."""
        self._reporting = ExitStack()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Afterwards, a backward pass through the model updates nothing."""
        try:
            return super().train(*args, **kwargs)
        finally:
            self._reporting.close()
            leave_gradients_alone(filter(None, [self._own]))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """A backward pass in an evaluation updates nothing."""
        leave_gradients_alone(filter(None, [self._own]))
        return super().evaluate(*args, **kwargs)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """Notes the run's lengths, for the schedule."""
        values = super().set_initial_training_values(args, dataloader)
        has_epochs = transformers.trainer_utils.has_length(dataloader)
        self._lengths = values[-1], values[1] if has_epochs else None
        return values

    def create_optimizer(self, model: Any = None) -> Optimizer:
        """A new one for each `train()`, whose lengths may differ."""
        self._reporting.close()
        _check_arguments(self, self.recipe)  # A search sets them late.
        report_unused(self.args, self.recipe)
        accumulation = self.args.gradient_accumulation_steps
        recipe = fitted(self.recipe, *self._lengths, accumulation)
        self.optimizer = self._own = build(self.model if model is None else model, recipe)
        self._first_rate = base_rates(self._own)[0]
        if takes_gradients(self._own):
            self._own._engine.reports_norm = True
            route_backward(self.accelerator, accumulates=accumulation > 1)
        return self._own

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> _LastRates:
        """One that only reports."""
        assert self._own is not None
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
        self._ran, rate = as_arguments(self._own.recipe), base_rates(self._own)[0]
        if rate and self._first_rate and self._ran["learning_rate"]:  # It may be a checkpoint's.
            self._ran["learning_rate"] *= rate / self._first_rate
        self._reporting.enter_context(changed(self.args, self._ran))
        return prepared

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
        with changed(self.args, self._ran):
            super().save_model(output_dir, *args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Its hyperparameters are those that ran, and it ends with the recipe."""
        with changed(self.args, self._ran):
            super().create_model_card(*args, **kwargs)
        if self._own is not None and self.is_world_process_zero():
            add_to_card(self.args.output_dir, self._record(self._own))

    def _record(self, optimizer: Optimizer) -> str:
        return record(optimizer, optimizer.recipe, [])


def equip(trainer: AnyTrainer, recipe: RecipeSource) -> AnyTrainer:
    """Make a trainer that exists already, such as TRL's, follow a recipe. Returns the same one.

    It becomes an instance of our `Trainer` too, and keeps all else that its own class does.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise ConfigError.at("trainer", f"got {trainer!r}; pass a transformers.Trainer instance")
    if isinstance(trainer, Trainer):
        raise ConfigError.at("trainer", "follows a recipe already; give it only one")
    loaded, theirs = Recipe.load(recipe), type(trainer)
    _check_new(trainer, loaded)
    trainer.__class__ = type(theirs.__name__, (Trainer, theirs), {"__module__": __name__})
    ours = cast(Trainer, trainer)
    ours.recipe = loaded
    ours._follow_recipe()
    return trainer
