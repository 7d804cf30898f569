"""Lightning, following a recipe."""

import math
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import Strategy

from downslope.config.parameters import Params
from downslope.config.recipe import RecipeSource
from downslope.errors import ConfigError, StepError
from downslope.integrations.shared import before_state_dict, fitted, plateau_of, step_logs
from downslope.optimizer import Optimizer, build

__all__ = ["configure"]


def configure(
    module: LightningModule, recipe: RecipeSource, params: Params | None = None
) -> Optimizer:
    """What `configure_optimizers` returns: an optimizer for the module, or for `params`.

    It takes the lengths from the trainer, and adds a callback for logs, plateaus and schedule-free
    evaluation weights.
    """
    trainer = module.trainer
    if trainer.gradient_clip_val:
        message = "the recipe decides; leave it out, and give it there under clip"
        raise ConfigError.at("gradient_clip_val", f"got {trainer.gradient_clip_val}, but {message}")
    total, accumulation = trainer.estimated_stepping_batches, trainer.accumulate_grad_batches
    if trainer.train_dataloader is None:
        trainer.fit_loop.setup_data()
    lengths = [total, trainer.num_training_batches / accumulation]
    steps, per_epoch = (math.ceil(it) if 0 < it < math.inf else None for it in lengths)
    recipe = fitted(recipe, steps, per_epoch, accumulation)
    plateau_of(recipe)
    optimizer = build(module if params is None else params, recipe)
    callbacks = trainer.callbacks
    if not any(isinstance(callback, _Companion) for callback in callbacks):
        callbacks.insert(0, _Companion())
    return optimizer


def _ours(trainer: Trainer) -> list[Optimizer]:
    return [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, Optimizer)]


class _Companion(Callback):
    """It comes first, so that checkpoints and other callbacks see its work done.

    Between two training batches the module may hold evaluation weights. A checkpoint then has
    those, and the training weights are in its optimizer state.
    """

    def __init__(self) -> None:
        self._in_batch, self._step_before, self._undo = False, 0, ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Companion, ()

    def _rest(self, trainer: Trainer, *_: Any) -> None:
        for optimizer in () if self._in_batch else _ours(trainer):
            optimizer.eval()

    on_validation_start = _rest

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.enter_context(before_state_dict(pl_module, lambda: self._rest(trainer)))
        strategy: Any = trainer.strategy

        def load(checkpoint: Any) -> None:
            """Lightning would go on to move all state to the device, paged or not."""
            for optimizer, state in zip(
                trainer.optimizers, checkpoint["optimizer_states"], strict=True
            ):
                optimizer.load_state_dict(state)

        if type(strategy).load_optimizer_state_dict is Strategy.load_optimizer_state_dict:
            strategy.load_optimizer_state_dict = load
            self._undo.callback(delattr, strategy, "load_optimizer_state_dict")

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._in_batch, self._step_before = True, trainer.global_step
        for optimizer in _ours(trainer):
            optimizer.train()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._in_batch = False
        every: int = trainer.log_every_n_steps
        if not every or trainer.global_step // every == self._step_before // every:
            return
        for at, optimizer in enumerate(_ours(trainer)):
            logs = {f"{key}_{at}" if at else key: x for key, x in step_logs(optimizer).items()}
            for logger in trainer.loggers:
                logger.log_metrics(logs, trainer.global_step - 1)

    def _observe(self, trainer: Trainer) -> None:
        for optimizer in _ours(trainer):
            if plateau := plateau_of(optimizer.recipe):
                name, logged = plateau.metric or "val_loss", trainer.callback_metrics
                if name not in logged:
                    message = f"{name!r} is not logged; log it, or name one of {list(logged)}"
                    raise ConfigError.at(("schedule", "plateau", "metric"), message)
                # Every rank must lower its rate at the same moment.
                metric = logged[name].to(trainer.strategy.root_device, torch.float32, copy=True)
                optimizer.observe(trainer.strategy.reduce(metric))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._observe(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._observe(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._rest(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.close()

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self._in_batch = False
        self._undo.close()
        with suppress(StepError):  # A step that failed midway has no evaluation weights.
            self._rest(trainer)
