"""A recipe: everything that defines an optimizer, apart from the parameters."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from downslope.config.blocks import OptimizerBlock, parse_block
from downslope.config.settings import Clip, Settings
from downslope.errors import ConfigError, choices
from downslope.validation import Problems, brief, validate

SECTIONS = ("clip", *Settings.model_fields)
"""The keys of a recipe beside `optimizer`."""


@dataclass(frozen=True)
class Recipe:
    """A checked recipe. Make one with `Recipe.load`."""

    optimizer: OptimizerBlock
    clip: Clip
    settings: Settings

    @classmethod
    def load(cls, source: RecipeSource) -> Recipe:
        """Check a type name, a mapping or a file, and raise ConfigError with all its mistakes."""
        if isinstance(source, Recipe):
            return source
        data: Any = source
        if isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source)):
            from downslope.config.files import read_file

            data = read_file(Path(source))
        return _parse({"optimizer": data} if isinstance(data, str) else data)


RecipeSource = Recipe | Mapping[str, Any] | str | os.PathLike[str]


def _is_path(text: str) -> bool:
    return any(mark in text for mark in "./\\")


def _sections(data: Any, problems: Problems) -> dict[str, Any]:
    """The recipe's sections. They may also stand beside the main block's `type`."""
    if not isinstance(data, Mapping):
        message = f"got {brief(data)}; expected a type name, a mapping or the path of a recipe"
        raise ConfigError.at("recipe", message)
    sections = {"optimizer": data} if "type" in data and "optimizer" not in data else dict(data)
    if isinstance(block := sections.get("optimizer"), Mapping):
        sections["optimizer"] = {key: block[key] for key in block if key not in SECTIONS}
        for key in filter(block.__contains__, SECTIONS):
            if key in sections:
                problems.add(("optimizer", key), "is also given at the top; keep one of the two")
            sections[key] = block[key]
    for key, value in sections.items():
        if key != "optimizer" and key not in SECTIONS:
            hint = choices(key, ["optimizer", *SECTIONS])
            problems.add((str(key),), f"unknown section (given {brief(value)}). {hint}")
    return {key: value for key, value in sections.items() if value is not None}


def _parse(data: Any) -> Recipe:
    problems = Problems()
    sections = _sections(data, problems)
    with problems.gather():
        optimizer = parse_block(sections.get("optimizer", {}), ("optimizer",))
    with problems.gather():
        clip = validate(Clip, sections.get("clip", {}), ("clip",))
    with problems.gather():
        settings = validate(
            Settings, {k: sections[k] for k in Settings.model_fields if k in sections}
        )
    problems.check()
    return Recipe(optimizer, clip, settings)
