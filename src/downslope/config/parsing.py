"""Checks a native recipe that is given as plain data."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from downslope.algorithms.options import TRANSFORMS
from downslope.algorithms.registry import ALGORITHMS
from downslope.compat.names import find_type
from downslope.config.blocks import OptimizerBlock, misplaced, parse_block
from downslope.config.matching import Match
from downslope.config.settings import Clip, RuleSettings, Settings
from downslope.errors import ConfigError, Path, choices
from downslope.schedules.base import Schedule
from downslope.schedules.options import (
    OPTION_SCHEDULES,
    OptionSchedules,
    check_names,
    parse_option_schedules,
)
from downslope.schedules.registry import parse_schedule
from downslope.schedules.scheduler import SETS_OWN_RATE
from downslope.validation import Problems, brief, is_null, validate

LBFGS_ALONE = "lbfgs works on all parameters at once; make it the main type, with a single group"
SECTIONS = ("groups", "schedule", OPTION_SCHEDULES, "clip", *Settings.model_fields)
"""The keys of a recipe beside `optimizer`."""
MATCHING_KEYS = {"match", "combine", "optional"}
"""The keys of a rule that only pick parameters. A rule needs at least one other."""


class GroupRule(NamedTuple):
    """One entry of `groups`. Its block holds only what it states, to override a group's own."""

    match: Match
    optimizer: dict[str, Any]
    schedule: Schedule | None
    name: str | None = None
    lr_scale: float = 1.0
    combine: bool = False
    optional: bool = False
    option_schedules: OptionSchedules = {}  # noqa: RUF012

    def settings(self) -> dict[str, Any]:
        """Those of `RuleSettings` that are not at their default."""
        values = {key: getattr(self, key) for key in RuleSettings.model_fields}
        return {key: value for key, value in values.items() if value != self._field_defaults[key]}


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
    option_schedules: OptionSchedules = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may be from before `option_schedules`."""
        vars(self).update({OPTION_SCHEDULES: {}} | state)


def _check_keys(data: Mapping[Any, Any], valid: list[str], path: Path, problems: Problems) -> None:
    for key, value in data.items():
        if key not in valid:
            message = f"unknown section (given {brief(value)}). {choices(key, valid)}"
            if key in ("lr", "learning_rate", "weight_decay", "betas", "state_bits", *TRANSFORMS):
                example = f"optimizer: {{type: adamw, {key}: {brief(value)}}}"
                message = f"belongs to the optimizer; write it there, as in {example}"
            problems.add((*path, str(key)), misplaced(key, value) or message)


def _is_own_option(key: str, block: Mapping[str, Any]) -> bool:
    """An outside algorithm may have an option that is called `monitor`."""
    if key == "monitor":
        with suppress(ConfigError):
            return key in ALGORITHMS[find_type(block.get("type"), ())[0]].options.model_fields
    return False


def _sections(data: Any, problems: Problems) -> dict[str, Any]:
    """The recipe's sections. They may also stand beside the main block's `type`."""
    if not isinstance(data, Mapping):
        found = "is empty" if data is None else f"got {brief(data)}"
        raise ConfigError.at("recipe", f"{found}; expected a mapping with an optimizer in it")
    data = {key: value for key, value in data.items() if key != "$schema"}  # For editors.
    sections = {"optimizer": data} if "type" in data and "optimizer" not in data else data
    if isinstance(block := sections.get("optimizer"), Mapping):
        lifted = [key for key in SECTIONS if key in block and not _is_own_option(key, block)]
        sections["optimizer"] = {key: block[key] for key in block if key not in lifted}
        for key in lifted:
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


def _option_schedules(data: Mapping[str, Any], path: Path, problems: Problems) -> OptionSchedules:
    with problems.gather():
        return parse_option_schedules(data.get(OPTION_SCHEDULES), (*path, OPTION_SCHEDULES))
    return {}


def _check_scheduled_options(recipe: ParsedRecipe) -> None:
    """Each must be a number in some block. Which groups have it shows only with the parameters."""
    if not (recipe.option_schedules or any(rule.option_schedules for rule in recipe.groups)):
        return
    problems, blocks = Problems(), [recipe.optimizer, *rule_blocks(recipe)]
    among = [it.options for block in blocks for it in (block, block.fallback) if it]
    with problems.gather():
        check_names(recipe.option_schedules, (OPTION_SCHEDULES,), among)
    for at, rule in enumerate(recipe.groups):
        with problems.gather():
            check_names(rule.option_schedules, ("groups", at, OPTION_SCHEDULES), among)
    problems.check()


def rule_blocks(recipe: ParsedRecipe) -> list[OptimizerBlock]:
    """Each rule's block with what it inherits, as far as that is known without a model."""
    stated = [rule.optimizer for rule in recipe.groups]
    return [
        _rule_block(it, ("groups", at, "optimizer"), recipe.optimizer, stated)
        for at, it in enumerate(stated)
    ]


def _rule_block(
    data: Any, path: Path, main: OptimizerBlock | None, others: Iterable[Any]
) -> OptimizerBlock:
    """A rule's block, on the first that has its options: the main one, its fallback, or another.

    `others` are the blocks of the rules that it may be combined with.
    """
    try:
        return parse_block(data, path, main)
    except ConfigError:
        if main is None or not isinstance(data, Mapping) or "type" in data:
            raise
        parents = [main]
        for other in others:
            with suppress(ConfigError):
                parents.append(parse_block(other, path, main))
        for parent in filter(None, (it for one in parents for it in (one, one.fallback))):
            with suppress(ConfigError):
                return parse_block(data, path, parent)
        raise


def _rule(
    rules: Sequence[Any], at: int, main: OptimizerBlock | None, problems: Problems
) -> GroupRule | None:
    data, path = rules[at], ("groups", at)
    if not isinstance(data, Mapping) or "match" not in data or data.keys() <= MATCHING_KEYS:
        expected = "expected match, with at least one of optimizer, schedule, lr_scale and name"
        problems.add(path, f"got {brief(data)}; {expected}")
        return None
    own, others = RuleSettings(), [it for it in rules[:at] if isinstance(it, Mapping)]
    with problems.gather():
        keys = filter(data.__contains__, RuleSettings.model_fields)
        own = validate(RuleSettings, {key: data[key] for key in keys}, path)
    if own.name and any(other.get("name") == own.name for other in others):
        problems.add((*path, "name"), f"{own.name!r} names an earlier rule too; choose another")
    below = [it.get("optimizer", {}) for it in rules if own.combine and isinstance(it, Mapping)]
    _check_keys(data, list(GroupRule._fields), path, problems)
    schedule, stated = _schedule(data, path, problems), {}
    options = _option_schedules(data, path, problems)
    with problems.gather():
        given = data.get("optimizer", {})
        # Without a sound main block, only one that names its own type can be checked.
        if (
            main is not None
            or isinstance(given, str)
            or (isinstance(given, Mapping) and "type" in given)
        ):
            block = _rule_block(given, (*path, "optimizer"), main, below)
            stated = block.stated
            if block.algorithm.wraps:
                problems.add((*path, "optimizer"), LBFGS_ALONE)
    with problems.gather():
        match = validate(Match, data["match"], (*path, "match"))
        return GroupRule(match, stated, schedule, **dict(own), option_schedules=options)
    return None


def _clip(data: Any) -> Clip:
    """A number is short for a `global_norm`."""
    if isinstance(data, Mapping | Clip):
        return validate(Clip, data, ("clip",))
    try:
        return validate(Clip, {"global_norm": data})
    except ConfigError:
        expected = (
            f"a number > 0, null, or a mapping with keys among {', '.join(Clip.model_fields)}"
        )
        raise ConfigError.at("clip", f"got {brief(data)}; expected {expected}") from None


def _main(sections: Mapping[str, Any], clip: Clip, problems: Problems) -> OptimizerBlock:
    main = parse_block(sections.get("optimizer", {}), ("optimizer",))
    if main.algorithm.wraps:
        refused = "groups", "clip", "nonfinite", "backend", "gradients", "layer_decay"
        for key in filter(sections.get, refused):
            if (key, sections[key]) in (("gradients", "keep"), ("layer_decay", 1)):
                continue
            message = f"does not apply to {main.type}; leave it out, or use another algorithm"
            problems.add((key,), message)
        if sections.get("monitor", False) not in (False, 0):
            problems.add(("monitor",), f"does not apply to {main.type}; use another algorithm")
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
        clip = _clip(sections.get("clip", {}))
    with problems.gather():
        given = {key: sections[key] for key in Settings.model_fields if key in sections}
        settings = validate(Settings, given)
    with problems.gather():
        main = _main(sections, clip, problems)
    schedule = _schedule(sections, (), problems)
    options = _option_schedules(sections, (), problems)
    if schedule is not None and main is not None and main.values()["lr"] is None:
        problems.add(("schedule",), f"{main.type} {SETS_OWN_RATE}")
    if not isinstance(rules, list | tuple):
        problems.add(("groups",), f"got {brief(rules)}; expected a list of rules")
        rules = ()
    groups = [_rule(rules, at, main, problems) for at in range(len(rules))]
    problems.check()
    assert main is not None
    recipe = ParsedRecipe(main, tuple(filter(None, groups)), schedule, clip, settings, (), options)
    _check_scheduled_options(recipe)
    return recipe
