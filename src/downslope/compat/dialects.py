"""Importers that turn other tools' files into native recipes."""

from collections.abc import Mapping
from typing import Any

from downslope.compat import ludwig, modelscope
from downslope.compat.draft import Converted, Draft

__all__ = ["Converted", "convert"]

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


def convert(data: Mapping[str, Any]) -> Converted | None:
    """The native form of a Ludwig or ModelScope mapping, or None if it is neither."""
    native = [key for key in NATIVE_ONLY if key in data]
    for dialect in (ludwig, modelscope):
        if dialect.is_file(data):
            draft = Draft()
            for key in ("optimizer", *NATIVE_ONLY):
                if key in data:
                    draft.note((key,), f"is ignored at the top of a {dialect.TOOL} file")
            dialect.read_file(data, draft)
            return draft.finish()
    for dialect in () if native else (modelscope, ludwig):
        if mark := dialect.mark_of_section(data):
            draft = Draft()
            draft.note(mark, f"makes this a {dialect.TOOL} section, with that tool's defaults")
            dialect.read_section(data, (), draft)
            return draft.finish()
    return None
