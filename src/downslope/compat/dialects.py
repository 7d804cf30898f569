"""Importers that turn other tools' files into native recipes."""

from collections.abc import Mapping
from typing import Any

from downslope.compat import ludwig, modelscope
from downslope.compat.builder import RecipeBuilder

NATIVE_ONLY = (
    "groups",
    "clip",
    "schedule",
    "nonfinite",
    "total_steps",
    "steps_per_epoch",
    "accumulation_steps",
)
"""The top-level keys of a native recipe that neither tool has."""


def convert(data: Mapping[str, Any]) -> RecipeBuilder | None:
    """The native form of a Ludwig or ModelScope mapping, or None if it is neither.

    Its mistakes are returned in `problems`, not raised.
    """
    native = [key for key in NATIVE_ONLY if key in data]
    for dialect in (ludwig, modelscope):
        if dialect.is_file(data):
            builder = RecipeBuilder()
            for key in ("optimizer", *NATIVE_ONLY):
                if key in data:
                    builder.note((key,), f"is ignored at the top of a {dialect.TOOL} file")
            dialect.read_file(data, builder)
            return builder
    for dialect in () if native else (modelscope, ludwig):
        if mark := dialect.section_marker(data):
            builder = RecipeBuilder()
            builder.note(mark, f"makes this a {dialect.TOOL} section, with that tool's defaults")
            dialect.read_section(data, (), builder)
            return builder
    return None
