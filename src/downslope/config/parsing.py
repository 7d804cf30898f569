"""Checks a native recipe that is given as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from downslope.config.blocks import OptimizerBlock, parse_block
from downslope.config.matching import Match
from downslope.config.settings import Clip, Settings
from downslope.errors import ConfigError, Path, choices
from downslope.schedules.base import Schedule
from downslope.schedules.registry import parse_schedule
from downslope.schedules.scheduler import OWN_RATE
from downslope.validation import Problems, brief, is_null, validate

ALONE = "lbfgs works on all parameters at once; make it the main type, with a single group"
SECTIONS = ("groups", "schedule", "clip", *Settings.model_fields)
"""The keys of a recipe beside `optimizer`."""


class GroupRule(NamedTuple):
    """One entry of `groups`. Its block holds only what it states, to override a group's own."""

    match: Match
    optimizer: dict[str, Any]
    schedule: Schedule | None


@dataclass(frozen=True)
class ParsedRecipe:
    """The checked sections of a recipe. `Recipe` adds loading and saving to them."""

    optimizer: OptimizerBlock
    groups: tuple[GroupRule, ...]
    schedule: Schedule | None
    clip: Clip
    settings: Settings
    notes: tuple[str, ...] = field(default=(), compare=False)
    """What an importer changed or left unused."""


def _check_keys(data: Mapping[Any, Any], valid: list[str], path: Path, problems: Problems) -> None:
    for key, value in data.items():
        if key not in valid:
            message = f"unknown section (given {brief(value)}). {choices(key, valid)}"
            problems.add((*path, str(key)), message)


def _sections(data: Any, problems: Problems) -> dict[str, Any]:
    """The recipe's sections. They may also stand beside the main block's `type`."""
    if not isinstance(data, Mapping):
        found = "is empty" if data is None else f"got {brief(data)}"
        raise ConfigError.at("recipe", f"{found}; expected a mapping with an optimizer in it")
    data = {key: value for key, value in data.items() if key != "$schema"}  # For editors.
    sections = {"optimizer": data} if "type" in data and "optimizer" not in data else data
    if isinstance(block := sections.get("optimizer"), Mapping):
        sections["optimizer"] = {key: block[key] for key in block if key not in SECTIONS}
        for key in filter(block.__contains__, SECTIONS):
            if key in sections:
                problems.add(("optimizer", key), "is also given at the top; keep one of the two")
            sections[key] = block[key]
    _check_keys(sections, ["optimizer", *SECTIONS], (), problems)
    return {key: value for key, value in sections.items() if not is_null(value)}


def _schedule(data: Mapping[str, Any], path: Path, problems: Problems) -> Schedule | None:
    with problems.gather():
        if not is_null(data.get("schedule")):
            return parse_schedule(data["schedule"], (*path, "schedule"))
    return None


def _rule(
    data: Any, path: Path, main: OptimizerBlock | None, problems: Problems
) -> GroupRule | None:
    if not isinstance(data, Mapping) or "match" not in data or len(data) < 2:
        problems.add(path, f"got {brief(data)}; expected match, with optimizer or schedule")
        return None
    _check_keys(data, list(GroupRule._fields), path, problems)
    schedule, stated = _schedule(data, path, problems), {}
    with problems.gather():
        given = data.get("optimizer", {})
        # Without a sound main block, only one that names its own type can be checked.
        if (
            main is not None
            or isinstance(given, str)
            or (isinstance(given, Mapping) and "type" in given)
        ):
            block = parse_block(given, (*path, "optimizer"), main)
            stated = block.stated
            if block.algorithm.wraps:
                problems.add((*path, "optimizer"), ALONE)
    with problems.gather():
        return GroupRule(validate(Match, data["match"], (*path, "match")), stated, schedule)
    return None


def _main(sections: Mapping[str, Any], clip: Clip, problems: Problems) -> OptimizerBlock:
    main = parse_block(sections.get("optimizer", {}), ("optimizer",))
    if main.algorithm.wraps:
        for key in filter(sections.get, ("groups", "clip", "nonfinite", "backend", "gradients")):
            if key == "gradients" and sections[key] == "keep":
                continue
            message = f"does not apply to {main.type}; leave it out, or use another algorithm"
            problems.add((key,), message)
    elif clip.percentile is not None:
        if main.given.get("percentile_clipping", clip.percentile) != clip.percentile:
            problems.add(("clip", "percentile"), "differs from percentile_clipping; give one")
        clipped = parse_block({"percentile_clipping": clip.percentile}, ("optimizer",), main)
        return replace(clipped, stated=main.stated, fused=main.fused)
    return main


def parse_recipe(data: Any) -> ParsedRecipe:
    """The recipe, or a ConfigError with all its mistakes."""
    problems = Problems()
    sections = _sections(data, problems)
    main, clip, rules = None, Clip(), sections.get("groups", ())
    with problems.gather():
        clip = validate(Clip, sections.get("clip", {}), ("clip",))
    with problems.gather():
        given = {key: sections[key] for key in Settings.model_fields if key in sections}
        settings = validate(Settings, given)
    with problems.gather():
        main = _main(sections, clip, problems)
    schedule = _schedule(sections, (), problems)
    if schedule is not None and main is not None and main.values()["lr"] is None:
        problems.add(("schedule",), f"{main.type} {OWN_RATE}")
    if not isinstance(rules, list | tuple):
        problems.add(("groups",), f"got {brief(rules)}; expected a list of rules")
        rules = ()
    groups = [_rule(rule, ("groups", at), main, problems) for at, rule in enumerate(rules)]
    problems.check()
    assert main is not None
    return ParsedRecipe(main, tuple(rule for rule in groups if rule), schedule, clip, settings)
