"""Reads Ludwig's `trainer` section, as ludwig 0.17 does."""

from collections.abc import Mapping
from typing import Any

from downslope.compat.builder import RecipeBuilder
from downslope.compat.ludwig import clipping, optimizer, rate, scheduler, trainer
from downslope.errors import Path

TOOL = "Ludwig"
_SECTIONS = ("trainer", "training")
_LLM_TRAINERS = ("finetune", "dpo", "kto", "orpo", "grpo")
_KEYS = (*trainer.KEYS, *scheduler.FLAT)


def is_file(data: Mapping[str, Any]) -> bool:
    """Whether this is a whole file, or the training section under its name."""
    if "input_features" in data or "output_features" in data:
        return True
    return "train" not in data and any(key in data for key in _SECTIONS)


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
    file, section = file or {}, builder.pick(section, _KEYS, path)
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
