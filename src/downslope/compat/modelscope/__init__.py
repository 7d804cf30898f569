"""Reads ModelScope's `train` section, as modelscope 1.40 does."""

from collections.abc import Mapping
from typing import Any

from downslope.algorithms.options import PositiveCount
from downslope.compat import evidence
from downslope.compat.builder import RecipeBuilder
from downslope.compat.modelscope import optimizer, scheduler
from downslope.errors import Path
from downslope.validation import Block

TOOL = "ModelScope"


class _Lengths(Block):
    max_epochs: PositiveCount | None = None
    train_iters_per_epoch: PositiveCount | None = None


_MARKERS = ("lr_scheduler", "lr_scheduler_hook", "optimizer_hook", *_Lengths.model_fields)
_KEYS = ("optimizer", *_MARKERS)
_PARTICULAR = ("lr_scheduler_hook", "optimizer_hook", "train_iters_per_epoch")
_GUESSED = (
    "is read as ModelScope's, though other tools have it too, so the rate changes once an epoch. "
    "To confirm that, put the keys under train. In a native recipe, the key is schedule"
)


def is_whole_file(data: Mapping[str, Any]) -> bool:
    """Whether it has the keys that ModelScope's files open with."""
    return "task" in data and ("framework" in data or "pipeline" in data)


def section_name(data: Mapping[str, Any]) -> str | None:
    """The key that would be the training section, if this is ModelScope's."""
    return "train" if "train" in data else None


def _is_particular(section: Mapping[str, Any]) -> bool:
    blocks = (section.get("optimizer"), section.get("lr_scheduler"))
    has_options = any(isinstance(block, Mapping) and "options" in block for block in blocks)
    return has_options or any(key in section for key in _PARTICULAR)


def foreign_key(data: Mapping[str, Any], name: str | None) -> Path | None:
    """A key which shows that the section `name`, or else the mapping itself, is another tool's."""
    section, path = (data, ()) if name is None else (data[name], (name,))
    if isinstance(section, Mapping):
        if _is_particular(section):
            return None
        if stray := evidence.stray_key(section, _KEYS):
            return (*path, *stray)
    return evidence.stray_key(data, (name,)) if name else None


def section_marker(data: Mapping[str, Any]) -> Path | None:
    """A key which shows that this is the content of a training section."""
    if "type" in data:
        return None
    if isinstance(block := data.get("optimizer"), Mapping) and "options" in block:
        return ("optimizer", "options")
    return next(((key,) for key in data if key in _MARKERS), None)


def read_file(data: Mapping[str, Any], builder: RecipeBuilder) -> None:
    """Convert a file. Only its training section bears on the optimizer."""
    if not isinstance(data.get("train"), Mapping):
        builder.problems.add(
            ("train",), "must be a mapping with an optimizer, to train from this file"
        )
        return
    read_section(data["train"], ("train",), builder)


def read_section(section: Mapping[str, Any], path: Path, builder: RecipeBuilder) -> None:
    """Convert the training section at `path`."""
    if not path and section.get("lr_scheduler") and not _is_particular(section):
        builder.warn(("lr_scheduler",), _GUESSED)
    has_rate = any(evidence.rates(section.get("optimizer")))
    evidence.report_strays(section, _KEYS, path, builder, has_rate=has_rate)
    k = optimizer.read(section, path, builder)
    scheduler.read(section, k, path, builder)
    lengths = builder.read(_Lengths, section, path)
    if lengths.max_epochs:
        builder.put("epochs", lengths.max_epochs, (*path, "max_epochs"))
    if batches := lengths.train_iters_per_epoch:
        steps, origin = max(1, (batches + k // 2) // k), (*path, "train_iters_per_epoch")
        builder.put("steps_per_epoch", steps, origin)
        if batches % k:
            builder.note(
                origin,
                f"is not a multiple of cumulative_iters, so an epoch is taken as {steps} steps. "
                "ModelScope carries the spare batches into the next epoch",
            )
