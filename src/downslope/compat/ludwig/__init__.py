"""Reads Ludwig's `trainer` section, as ludwig 0.17 does."""

from collections.abc import Mapping
from typing import Any

from downslope.compat import evidence
from downslope.compat.builder import RecipeBuilder
from downslope.compat.ludwig import clipping, optimizer, rate, scheduler, trainer
from downslope.errors import Path, nearest

TOOL = "Ludwig"
_SECTIONS = ("trainer", "training")
_LLM_TRAINERS = ("finetune", "dpo", "kto", "orpo", "grpo")
_KEYS = (*trainer.KEYS, *scheduler.FLAT)
_FEATURES = ("input_features", "output_features")
_FILE_KEYS = (*_SECTIONS, *_FEATURES, "adapter", "combiner", "defaults", "hyperopt")
_PARTICULAR = """
    learning_rate_scheduler learning_rate_scaling steps_per_checkpoint checkpoints_per_epoch
    regularization_lambda regularization_type should_shuffle validation_field bucketing_field
    evaluate_training_set increase_batch_size_on_plateau layers_to_freeze_regex
    learning_rate_warmup_epochs reduce_learning_rate_on_plateau effective_batch_size
    validation_metric
"""
_PARTICULAR_IN_FILE = (*_FEATURES, "model_type", "combiner", "hyperopt")
_GUESSED = (
    "these keys are read as Ludwig's, though other tools have them too, so its defaults apply: "
    "Adam, no weight decay, no schedule, and clipping at 0.5. To confirm that, add type: trainer "
    "beside them. Otherwise write a native recipe, such as {optimizer: {type: adamw, lr: 2e-5}}"
)


def is_whole_file(data: Mapping[str, Any]) -> bool:
    """Whether it has Ludwig's lists of features."""
    return any(isinstance(data.get(key, 0), list | tuple | None) for key in _FEATURES)


def section_name(data: Mapping[str, Any]) -> str | None:
    """The key that would be the training section, if this is Ludwig's."""
    return next(filter(data.__contains__, _SECTIONS), None)


def _is_particular(section: Mapping[str, Any]) -> bool:
    return (
        any(key in section for key in _PARTICULAR.split())
        or section.get("type") in (*_LLM_TRAINERS, "trainer")
        or isinstance(section.get("gradient_clipping"), Mapping)
    )


def foreign_key(data: Mapping[str, Any], name: str | None) -> Path | None:
    """A key which shows that the section `name`, or else the mapping itself, is another tool's."""
    section, path = (data, ()) if name is None else (data[name], (name,))
    if name and (beside := evidence.stray_key(data, _FILE_KEYS)):
        return beside
    if not isinstance(section, Mapping) or _is_particular(section):
        return None
    unknown = (key for key in section if key not in _KEYS)
    return next(((*path, str(key)) for key in unknown if not nearest(key, _KEYS, 0.9)), None)


def section_marker(data: Mapping[str, Any]) -> Path | None:
    """A key which shows that this is the content of a training section."""
    if "type" in data:
        return ("type",) if data["type"] in (*_LLM_TRAINERS, "trainer") else None
    return next(((k,) for k in data if k in _KEYS and k not in ("optimizer", "epochs")), None)


def read_file(data: Mapping[str, Any], builder: RecipeBuilder) -> None:
    """Convert a file. Beside the training section, it reads only what sets a rate."""
    names = [key for key in _SECTIONS if key in data] or ["trainer"]
    if len(names) > 1:
        builder.problems.add(("training",), "is the older name of trainer; keep one of the two")
    if data.get("model_type") == "gbm":
        builder.problems.add(
            ("model_type",), "gbm grows trees, and has no optimizer; use ecd or llm"
        )
        return
    path = (names[0],)
    read_section(builder.mapping(data.get(names[0]), path), path, builder, data)


def read_section(
    section: Mapping[str, Any],
    path: Path,
    builder: RecipeBuilder,
    file: Mapping[str, Any] | None = None,
) -> None:
    """Convert the training section at `path`."""
    if not (_is_particular(section) or any(key in (file or ()) for key in _PARTICULAR_IN_FILE)):
        builder.warn(path, _GUESSED)
    has_rate = "learning_rate" in section or any(evidence.rates(section.get("optimizer")))
    strays = evidence.report_strays(section, _KEYS, path, builder, has_rate=has_rate)
    section = builder.pick({k: section[k] for k in section if k not in strays}, _KEYS, path)
    file = file or {}
    if file.get("model_type") == "llm" or section.get("type") in _LLM_TRAINERS:
        section.setdefault("batch_size", 1)
        if section.get("type") not in _LLM_TRAINERS:
            builder.note(
                (*path, "type"), "names no trainer, so Ludwig trains nothing; read as finetune"
            )
    run = builder.read(trainer.Trainer, section, path)
    workers = rate.count_workers(file, builder)
    base = rate.BaseRate(run, file, workers, path)
    block = optimizer.read(section.get("optimizer"), base, (*path, "optimizer"), builder)
    whole_batch = block.get("type") == "lbfgs"
    clipping.read(section, whole_batch, path, builder)
    trainer.read_lengths(run, workers, whole_batch, path, builder)
    scheduler.read(section, run, block, path, builder)
    trainer.note_what_the_loop_does(section, path, builder)
