"""An optimizer block: a type and its options, as a recipe or a parameter group gives them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from downslope.algorithms.base import Algorithm
from downslope.algorithms.declared import stateful_transforms
from downslope.algorithms.options import INHERITED, Options, transform_names, transform_option
from downslope.algorithms.registry import ALGORITHMS, default_fallback
from downslope.compat.names import TORCH_FLAGS, check_flag, find_type
from downslope.config.transforms import check_cautious_decay, check_one_average, on_top_of
from downslope.errors import ConfigError, Path, choices
from downslope.validation import Problems, brief, is_null, plain, validate


@dataclass(frozen=True)
class OptimizerBlock:
    """A checked block. `given` has its stated and inherited options, by their canonical names."""

    type: str
    given: dict[str, Any]
    options: Options
    stated: dict[str, Any] = field(compare=False)
    """This block alone, without what it inherits, as a recipe would be written."""
    fallback: "OptimizerBlock | None" = None
    """What takes the parameters that an algorithm of hidden matrices leaves."""
    fused: bool = field(default=False, compare=False)
    """Whether torch's flag was set, which changes only how GradScaler treats float16 gradients."""

    @property
    def algorithm(self) -> Algorithm[Any]:
        """The algorithm that `type` names."""
        return ALGORITHMS[self.type]

    def values(self) -> dict[str, Any]:
        """Every option, as a parameter group holds it."""
        absent = set(transform_names(type(self.options))).difference(self.given)
        offered = (name for name in self.options.offered() if name not in absent)
        values = {name: self.given.get(name, getattr(self.options, name)) for name in offered}
        return values | {k: it.model_dump() for k, it in stateful_transforms(self.options).items()}


def spellings(algorithm: Algorithm[Any]) -> dict[str, str]:
    """Each alias of an option, with its canonical name."""
    return {"learning_rate": "lr", **algorithm.aliases}


def _holds_tensor(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, Tensor) for item in items)


def misplaced(key: object, value: Any) -> str | None:
    """Where a key goes, if it is one of a schedule or a rule that is often put elsewhere."""
    if key in ("warmup", "min_lr"):
        example = f"schedule: {{type: cosine, {key}: {brief(value)}}}"
        return f"belongs to a schedule; write it there, as in {example}"
    if key in ("lr_scale", "combine", "optional"):
        return "belongs to a rule; write it under groups, beside the rule's match"
    return None


def parse_block(data: Any, path: Path, parent: OptimizerBlock | None = None) -> OptimizerBlock:
    """Check a block. One of its parent's type, or of none, overrides the parent's options."""
    stated = {"type": data} if isinstance(data, str) else data
    if not isinstance(stated, Mapping):
        raise ConfigError.at(path, f"got {brief(data)}; expected a type name or a mapping")
    stated = dict(stated)
    if "type" not in stated and parent is None:
        raise ConfigError.at((*path, "type"), f"is missing. {choices('', ALGORITHMS)}")
    typed = "type" in stated
    spelled = stated.pop("type", parent.type if parent else None)
    name, implied = find_type(spelled, (*path, "type"))
    algorithm = ALGORITHMS[name]

    problems, fused = Problems(), stated.get("fused") is True
    for flag in TORCH_FLAGS:
        with problems.gather():
            check_flag(flag, stated.pop(flag, None), path)
    for key in [key for key in stated if key not in algorithm.options.model_fields]:
        if message := misplaced(key, stated[key]):
            problems.add((*path, key), message)
            del stated[key]
    aliased = set(stated)
    for alias, proper in spellings(algorithm).items():
        if alias in stated:
            if proper in stated:
                problems.add((*path, alias), f"means the same as {proper!r}; give only one")
            stated[proper] = stated.pop(alias)
    inherited = parent.given if parent else {}
    if parent and parent.type != name:
        passed_on = *INHERITED, *transform_names(type(parent.options))
        inherited = {key: inherited[key] for key in passed_on if key in inherited}
    given = inherited | implied | stated
    default = default_fallback(algorithm)
    routing = {"fallback": given.pop("fallback", default)} if default else {}
    adds = _adds_to_fallback(stated.get("fallback"), parent, name)
    spelling = {proper: alias for alias, proper in spellings(algorithm).items() if alias in aliased}
    with problems.gather():
        alone = validate(algorithm.options, given, path, spelling)
        options = on_top_of(alone, inherited)
        for key, value in implied.items():
            if getattr(options, key) != value:
                problems.add((*path, key), f"got {given[key]!r}, but {spelled} means {value}")
        check_one_average(algorithm, options, path)
        is_paged = options.paged or getattr(transform_option(options, "ema"), "paged", False)
        if stated.get("page_dir") and not is_paged:
            problems.add((*path, "page_dir"), "needs paged: true; set that, or remove it")
        check_cautious_decay(algorithm, options, path, stated="cautious_decay" in stated)
    problems.check()
    # A tensor stays the user's own, so that they can go on changing it in place.
    clean = {k: v if _holds_tensor(v) else getattr(options, k) for k, v in given.items()}
    # What the options worked out from each other is inherited, like what was given.
    clean |= {key: getattr(options, key) for key in options.model_fields_set - given.keys()}
    own: dict[str, Any] = {"type": name} if typed else {}
    own |= {key: getattr(alone, key) for key in implied | stated if key in given}
    own |= {"fused": True} if fused else {}
    block = OptimizerBlock(name, clean, options, own, fused=fused)
    if not algorithm.fallback:
        return block
    wanted = routing["fallback"]
    if adds:
        aliases = spellings(ALGORITHMS[inherited["fallback"]["type"]])
        added = [aliases.get(key, key) for key in wanted]
        wanted = {k: v for k, v in inherited["fallback"].items() if k not in added} | dict(wanted)
    fallback = _fallback(wanted, (*path, "fallback"), block)
    written = None if fallback is None else dict(fallback.stated)
    if "fallback" in stated:
        own["fallback"] = (
            {k: written[k] for k in added if k in written} if adds and written else written
        )
    return replace(block, given=clean | {"fallback": written}, fallback=fallback)


def _adds_to_fallback(data: Any, parent: OptimizerBlock | None, name: str) -> bool:
    """Whether a fallback overrides the options of the parent's, as it does without a type."""
    has_one = parent is not None and parent.type == name and parent.fallback is not None
    return has_one and isinstance(data, Mapping) and "type" not in data


def _fallback(data: Any, path: Path, parent: OptimizerBlock) -> OptimizerBlock | None:
    """It serves the same objective as its parent, so it inherits `maximize` too."""
    if is_null(data):
        return None
    stated = {"type": data} if isinstance(data, str) else data
    if not isinstance(stated, Mapping):
        raise ConfigError.at(path, f"got {brief(data)}; expected a type name, a mapping or null")
    stated = {"type": default_fallback(parent.algorithm), **stated}
    algorithm = ALGORITHMS[find_type(stated["type"], (*path, "type"))[0]]
    if algorithm.fallback or algorithm.wraps:
        raise ConfigError.at((*path, "type"), f"{algorithm.name} cannot be a fallback; use adamw")
    values, shared = parent.values(), ["maximize"]
    if algorithm.name == default_fallback(parent.algorithm):
        shared += parent.algorithm.shared_with_fallback(parent.options)
    if plain(values["lr"]) == 0:
        shared.append("lr")
    own = {spellings(algorithm).get(key, key) for key in stated}
    implied = {key: values[key] for key in shared if key not in own}
    block = parse_block(implied | stated, path, parent)
    for key in implied:
        del block.stated[key]
    return block
