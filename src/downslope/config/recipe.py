"""A recipe: everything that defines an optimizer, apart from the parameters."""

from __future__ import annotations

import os
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from downslope.config.blocks import OptimizerBlock, parse_block
from downslope.config.matching import Match
from downslope.config.settings import Clip, Settings
from downslope.errors import ConfigError, choices
from downslope.validation import Problems, brief, validate

ALONE = "lbfgs works on all parameters at once; make it the main type, with a single group"
SECTIONS = ("groups", "clip", *Settings.model_fields)
"""The keys of a recipe beside `optimizer`."""


class Rule(NamedTuple):
    """One entry of `groups`. Its block is kept as given, since it overrides each group's own."""

    match: Match
    optimizer: Any


@dataclass(frozen=True)
class Recipe:
    """A checked recipe. Make one with `Recipe.load`."""

    optimizer: OptimizerBlock
    groups: tuple[Rule, ...]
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


def _rules(data: Any, main: OptimizerBlock | None, problems: Problems) -> tuple[Rule, ...]:
    if not isinstance(data, list | tuple):
        problems.add(("groups",), f"got {brief(data)}; expected a list of rules")
        return ()
    rules = []
    for at, rule in enumerate(data):
        if not isinstance(rule, Mapping) or rule.keys() != set(Rule._fields):
            problems.add(
                ("groups", at), f"got {brief(rule)}; expected the keys match and optimizer"
            )
            continue
        with problems.gather():
            match = validate(Match, rule["match"], ("groups", at, "match"))
            rules.append(Rule(match, copy(rule["optimizer"])))
        if main is not None:
            with problems.gather():
                if parse_block(
                    rule["optimizer"], ("groups", at, "optimizer"), main
                ).algorithm.wraps:
                    problems.add(("groups", at, "optimizer"), ALONE)
    return tuple(rules)


def _parse(data: Any) -> Recipe:
    problems = Problems()
    sections = _sections(data, problems)
    main, clip = None, Clip()
    with problems.gather():
        clip = validate(Clip, sections.get("clip", {}), ("clip",))
    with problems.gather():
        given = {key: sections[key] for key in Settings.model_fields if key in sections}
        settings = validate(Settings, given)
    with problems.gather():
        main = parse_block(sections.get("optimizer", {}), ("optimizer",))
        if main.algorithm.wraps:
            for key in filter(sections.get, SECTIONS):
                message = f"does not apply to {main.type}; leave it out, or use another algorithm"
                problems.add((key,), message)
        elif clip.percentile is not None:
            if main.given.get("percentile_clipping", clip.percentile) != clip.percentile:
                problems.add(("clip", "percentile"), "differs from percentile_clipping; give one")
            main = parse_block({"percentile_clipping": clip.percentile}, ("optimizer",), main)
    rules = _rules(sections.get("groups", ()), main, problems)
    problems.check()
    assert main is not None
    return Recipe(main, rules, clip, settings)
