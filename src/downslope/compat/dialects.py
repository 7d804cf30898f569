"""Finds the tool that a mapping was written for, and has its importer convert it."""

from collections.abc import Mapping
from typing import Any

from downslope.compat import evidence, ludwig, modelscope, training_arguments
from downslope.compat.builder import RecipeBuilder
from downslope.errors import Path

NATIVE_ONLY = (
    "groups",
    "clip",
    "schedule",
    "option_schedules",
    "layer_decay",
    "nonfinite",
    "gradients",
    "monitor",
    "total_steps",
    "steps_per_epoch",
    "accumulation_steps",
)
"""The top-level keys of a native recipe that none of the tools has."""
_REMEDY = (
    "Write a native recipe, such as {optimizer: {type: adamw, lr: 2e-5}}, or give a file of "
    "transformers, axolotl, LLaMA-Factory, Ludwig or ModelScope"
)


def _refuse(builder: RecipeBuilder, path: Path, reason: str) -> RecipeBuilder:
    builder.problems.add(path, f"{reason}. {_REMEDY}")
    return builder


def _read_file(dialect: Any, data: Mapping[str, Any], builder: RecipeBuilder) -> RecipeBuilder:
    for key in data:
        if key in NATIVE_ONLY or evidence.bears_on_the_optimizer(key):
            builder.warn((str(key),), f"is ignored at the top of a {dialect.TOOL} file")
    dialect.read_file(data, builder)
    return builder


def convert(data: Mapping[str, Any]) -> RecipeBuilder | None:
    """The native form of another tool's mapping, or None if nothing shows it to be one.

    Its mistakes are returned in `problems`, not raised.
    """
    builder, native = RecipeBuilder(), any(key in data for key in NATIVE_ONLY)
    for dialect in (ludwig, modelscope):
        if dialect.is_whole_file(data):
            return _read_file(dialect, data, builder)
    if not native and (unread := evidence.unread_format(data)):
        tool, path = unread
        return _refuse(builder, path, f"marks a file for {tool}, whose format we do not read")
    found = None if native or "type" in data else training_arguments.marker(data)
    for dialect in (modelscope, ludwig):
        if (name := dialect.section_name(data)) is not None:
            if not (foreign := dialect.foreign_key(data, name)):
                return _read_file(dialect, data, builder)
            if not found:
                reason = f"is not a {dialect.TOOL} key, so the {name} section is another tool's"
                return _refuse(builder, foreign, reason)
    if found:
        arguments, mark = found
        builder.note(mark, f"makes these {arguments.tool} arguments, with that tool's defaults")
        training_arguments.read(data, arguments, builder)
        return builder
    for dialect in () if native else (modelscope, ludwig):
        if shared := dialect.section_marker(data):
            if foreign := dialect.foreign_key(data, None):
                reason = f"is not a {dialect.TOOL} key, and {shared[0]} is not a native recipe key"
                return _refuse(builder, foreign, reason)
            builder.note(shared, f"makes this a {dialect.TOOL} section, with that tool's defaults")
            dialect.read_section(data, (), builder)
            return builder
    return None
