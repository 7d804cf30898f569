"""Lightning, following a recipe."""

import math
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    BatchSizeFinder,
    GradientAccumulationScheduler,
)
from lightning.pytorch.strategies import DeepSpeedStrategy, Strategy

from downslope.checkpoint.options import OptionSource, check_source
from downslope.config.parameters import Params
from downslope.config.recipe import Recipe, RecipeSource
from downslope.engine.outcome import Outcome
from downslope.errors import ConfigError, StepError
from downslope.integrations.backward import detach_gradient_hooks, routed_backward
from downslope.integrations.lightning_rates import (
    follow_callbacks,
    serve_fine_tuning,
    start_from_set_rates,
)
from downslope.integrations.monitoring import numbered, step_logs
from downslope.integrations.sharded_resume import loading_sharded
from downslope.integrations.shared import before_state_dict, fit_to_trainer, watched_metric
from downslope.optimizer import Optimizer, build

__all__ = ["configure"]

_METRIC = "val_loss"


def configure(
    module: LightningModule,
    recipe: RecipeSource,
    params: Params | None = None,
    *,
    options: OptionSource | None = None,
) -> Optimizer:
    """What `configure_optimizers` returns: an optimizer for the module, or for `params`.

    It takes the lengths from the trainer, and adds a callback for logs, plateaus, gradient modes
    and evaluation weights. With `options="recipe"`, a resume keeps the recipe's rate and other
    options in place of the checkpoint's.
    """
    check_source(options)
    trainer = module.trainer
    if trainer.gradient_clip_val:
        message = "the recipe decides; remove it, and set clip in the recipe"
        raise ConfigError.at("gradient_clip_val", f"got {trainer.gradient_clip_val}, but {message}")
    kinds = tuple(map(type, trainer.callbacks))
    if params is None and any(issubclass(kind, BaseFinetuning) for kind in kinds):
        message = "is needed with a fine-tuning callback; pass those that train from the start"
        raise ConfigError.at("params", message)
    recipe = Recipe.load(recipe)
    mode = recipe.settings.gradients
    if mode != "keep" and isinstance(trainer.strategy, DeepSpeedStrategy):
        raise ConfigError.at("gradients", f"{mode} does not work with DeepSpeed; use DDP or FSDP2")
    if _knows_lengths(trainer):
        recipe = fit_to_trainer(recipe, *_lengths(trainer), trainer.accumulate_grad_batches)
    watched_metric(recipe, _METRIC)
    optimizer = build(module if params is None else params, recipe)
    optimizer._resumes_with = options
    callbacks = trainer.callbacks
    if not any(isinstance(callback, _Callback) for callback in callbacks):
        callbacks.append(_Callback())
    callbacks.sort(key=lambda it: not isinstance(it, _Callback))  # A tuner puts its own first.
    return optimizer


def _knows_lengths(trainer: Trainer) -> bool:
    varies = any(isinstance(it, GradientAccumulationScheduler) for it in trainer.callbacks)
    return trainer.lightning_module.automatic_optimization and not varies


def _lengths(trainer: Trainer) -> tuple[int | None, int | None]:
    """The steps of this `fit`, which may follow an earlier one, and those of an epoch."""
    total = trainer.estimated_stepping_batches - (0 if trainer.ckpt_path else trainer.global_step)
    if trainer.train_dataloader is None:
        trainer.fit_loop.setup_data()
    lengths = total, trainer.num_training_batches / trainer.accumulate_grad_batches
    steps, per_epoch = (math.ceil(it) if 0 < it < math.inf else None for it in lengths)
    return steps, per_epoch


def _ours(trainer: Trainer) -> list[Optimizer]:
    return [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, Optimizer)]


class _Callback(Callback):
    """It comes first, so that checkpoints and other callbacks see its work done.

    Between two training batches the module may hold evaluation weights. A checkpoint then has
    those, and the training weights are in its optimizer state.
    """

    def __init__(self) -> None:
        self._in_batch, self._step_before, self._undo = False, 0, ExitStack()
        self._outcomes_before: list[Outcome] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Callback, ()

    def _use_eval_weights(self, trainer: Trainer, *_: Any) -> None:
        for optimizer in () if self._in_batch else _ours(trainer):
            if optimizer.state:  # The rate finder saves before any step, and then steps without us.
                optimizer.eval()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._use_eval_weights(trainer)
        detach_gradient_hooks(_ours(trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for handle in before_state_dict(pl_module, lambda: self._use_eval_weights(trainer)):
            self._undo.enter_context(handle)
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
        if strategy.restore_checkpoint_after_setup:  # As the sharding strategies do.
            self._wrap_checkpoint_loading(trainer)
        self._route_backward(trainer)
        for optimizer in _ours(trainer):
            follow_callbacks(trainer, optimizer, self._undo)
        serve_fine_tuning(trainer, self._undo)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The learning-rate and batch-size finders have run by now."""
        resized = any(isinstance(it, BatchSizeFinder) for it in trainer.callbacks)
        for optimizer in _ours(trainer):
            start_from_set_rates(optimizer)
            if resized and _knows_lengths(trainer):
                engine = optimizer._engine
                optimizer.recipe = engine.recipe = optimizer.recipe.with_length(*_lengths(trainer))
                engine.scheduler.refit(engine.recipe.settings, optimizer.param_groups)

    def _wrap_checkpoint_loading(self, trainer: Trainer) -> None:
        strategy: Any = trainer.strategy
        original = strategy.load_checkpoint

        def load_checkpoint(checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for optimizer in _ours(trainer):
                    stack.enter_context(loading_sharded(checkpoint_path, strategy.model, optimizer))
                return original(checkpoint_path, *args, **kwargs)

        strategy.load_checkpoint = load_checkpoint
        self._undo.callback(setattr, strategy, "load_checkpoint", original)

    def _route_backward(self, trainer: Trainer) -> None:
        """Automatic and manual optimization both come through the precision plugin."""
        plugin: Any = trainer.precision_plugin
        original = plugin.backward

        def backward(*args: Any, **kwargs: Any) -> None:
            accumulates = trainer.accumulate_grad_batches > 1
            with routed_backward(trainer.optimizers, accumulates=accumulates):
                original(*args, **kwargs)

        plugin.backward = backward
        self._undo.callback(setattr, plugin, "backward", original)
        self._undo.callback(lambda: detach_gradient_hooks(_ours(trainer)))

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._in_batch, self._step_before = True, trainer.global_step
        self._outcomes_before = [optimizer._engine.outcome for optimizer in _ours(trainer)]
        for optimizer in _ours(trainer):
            optimizer.train()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._in_batch = False
        every: int = trainer.log_every_n_steps
        if not every or trainer.global_step // every == self._step_before // every:
            return
        for at, optimizer in enumerate(_ours(trainer)):
            stepped = all(optimizer._engine.outcome is not it for it in self._outcomes_before)
            logs = numbered(step_logs(optimizer, stepped=stepped), at)
            for logger in trainer.loggers:
                logger.log_metrics(logs, trainer.global_step - 1)

    def _observe(self, trainer: Trainer) -> None:
        for optimizer in _ours(trainer):
            if name := watched_metric(optimizer.recipe, _METRIC):
                logged = trainer.callback_metrics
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
        self._use_eval_weights(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """A tuner's `fit` ends here, without `on_fit_end`."""
        self._undo.close()

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self._in_batch = False
        self._undo.close()
        with suppress(StepError):  # A step that failed midway has no evaluation weights.
            self._use_eval_weights(trainer)
