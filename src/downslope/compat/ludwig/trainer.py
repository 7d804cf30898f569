"""The plain keys of Ludwig's trainer: lengths, batch sizes, and those left to the user's loop."""

from collections.abc import Mapping
from typing import Any, Literal

from downslope.algorithms.options import Count, NonNegative, PositiveCount
from downslope.compat.builder import RecipeBuilder
from downslope.errors import Path
from downslope.validation import Block

Auto = Literal["auto"]


class Trainer(Block):
    """The keys that set the rate and the lengths. Ludwig's steps are micro-batches."""

    learning_rate: NonNegative | Auto = 0.001
    learning_rate_scaling: Literal["linear", "sqrt", "constant"] = "linear"
    epochs: PositiveCount = 100
    train_steps: PositiveCount | None = None
    steps_per_checkpoint: Count = 0
    checkpoints_per_epoch: Count = 0
    batch_size: PositiveCount | Auto = "auto"
    effective_batch_size: PositiveCount | Auto = "auto"
    gradient_accumulation_steps: PositiveCount | Auto = "auto"


_FOR_THE_LOOP = {
    "regularization_lambda": "adds a penalty to the loss, which is up to your loop",
    "layers_to_freeze_regex": "is not applied; set requires_grad to False before you build",
    "increase_batch_size_on_plateau": "changes the batch size, which is up to your loop",
}
_UNRELATED_KEYS = """
    type base_learning_rate bucketing_field compile contrastive_pretrain_epochs
    contrastive_pretrain_learnable_temperature contrastive_pretrain_projection_dim
    contrastive_pretrain_temperature dpo_beta dpo_label_smoothing dpo_loss_type early_stop
    enable_gradient_checkpointing enable_profiling eval_batch_size eval_steps evaluate_training_set
    grpo_beta grpo_epsilon grpo_num_generations increase_batch_size_eval_metric
    increase_batch_size_eval_split increase_batch_size_on_plateau_max
    increase_batch_size_on_plateau_patience increase_batch_size_on_plateau_rate kto_beta
    loss_balancing loss_balancing_alpha loss_balancing_lr loss_balancing_preference_vector
    loss_balancing_tchebycheff_weight max_batch_size modality_dropout model_soup model_soup_top_k
    orpo_beta packing packing_max_sequences_per_pack profiler regularization_type rejected_column
    should_shuffle skip_all_evaluation use_mixed_precision validation_field validation_metric
"""
KEYS = (
    "optimizer",
    "gradient_clipping",
    "learning_rate_scheduler",
    *Trainer.model_fields,
    *_FOR_THE_LOOP,
    *_UNRELATED_KEYS.split(),
)
"""Every key of Ludwig's trainers. Any other is likely a misspelling, and gets a note."""


def _accumulation(run: Trainer, workers: int) -> tuple[int, str]:
    """Micro-batches per step, and the key that sets them."""
    if run.gradient_accumulation_steps != "auto":
        return run.gradient_accumulation_steps, "gradient_accumulation_steps"
    if run.effective_batch_size == "auto" or run.batch_size == "auto":
        return 1, "effective_batch_size"
    return max(1, run.effective_batch_size // (run.batch_size * workers)), "effective_batch_size"


def read_lengths(
    run: Trainer, workers: int, whole_batch: bool, path: Path, builder: RecipeBuilder
) -> None:
    """Put the accumulation and the run's length into the recipe, in optimizer steps."""
    k, key = _accumulation(run, workers)
    if k > 1 and whole_batch:
        builder.note((*path, key), "is not used: as in Ludwig, lbfgs steps on every batch")
        k = 1
    if k > 1:
        builder.put("accumulation_steps", k, (*path, key))
    if run.batch_size == run.gradient_accumulation_steps == "auto" != run.effective_batch_size:
        message = "is not used, since batch_size is auto; set batch_size to accumulate gradients"
        builder.note((*path, "effective_batch_size"), message)
    if run.steps_per_checkpoint and run.checkpoints_per_epoch:
        message = "sets the same interval as steps_per_checkpoint; give only one"
        builder.problems.add((*path, "checkpoints_per_epoch"), message)
    if run.steps_per_checkpoint % k:
        builder.note(
            (*path, "steps_per_checkpoint"),
            f"is not a multiple of the {k} accumulated batches. Ludwig makes an extra update at "
            f"such a checkpoint; here every step stands for {k} batches",
        )
    if run.train_steps is None:
        builder.put("epochs", run.epochs, (*path, "epochs"))
    else:
        builder.put("total_steps", max(1, run.train_steps // k), (*path, "train_steps"))


def note_what_the_loop_does(section: Mapping[str, Any], path: Path, builder: RecipeBuilder) -> None:
    """Point out the keys that change the updates from outside the optimizer."""
    for key, message in _FOR_THE_LOOP.items():
        if section.get(key):
            builder.note((*path, key), message)
