"""For each option of an algorithm, two recipes that differ in that option alone."""

from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from downslope.algorithms.base import Algorithm
from downslope.algorithms.options import Options
from downslope.algorithms.registry import ALGORITHMS
from downslope.errors import ConfigError
from downslope.validation import validate

Recipe = dict[str, Any]


class Variant(NamedTuple):
    """An option, and recipes without and with a change to it."""

    option: str
    base: Recipe
    changed: Recipe

    def __str__(self) -> str:
        return f"{self.changed['type']}-{self.option}={self.changed.get(self.option)}"


def _other_number(number: float | None) -> float:
    if isinstance(number, int):
        return 2 * number or 20
    return number / 2 if number and abs(number) >= 1e-5 else 0.1


def _other_values(field: FieldInfo) -> list[Any]:
    default, kinds = field.default, get_args(field.annotation)
    if get_origin(field.annotation) is Literal:
        return [value for value in kinds if value != default]
    if len(kinds) == 2 and get_origin(kinds[0]) is Literal and kinds[1] is type(None):
        return [value for value in (*get_args(kinds[0]), None) if value != default]
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, tuple):
        return [
            (*default[:at], _other_number(it), *default[at + 1 :]) for at, it in enumerate(default)
        ]
    return [_other_number(default)] if isinstance(default, float | int | None) else [default]


def _checked(algorithm: Algorithm[Any], options: Recipe) -> Options | None:
    try:
        return validate(algorithm.options, {k: v for k, v in options.items() if k != "type"})
    except ConfigError:
        return None


def _variant(name: str, option: str, value: Any) -> Variant:
    algorithm = ALGORITHMS[name]
    base = {"type": name, **algorithm.contract_hints.needs.get(option, {})}
    before, after = _checked(algorithm, base), _checked(algorithm, base | {option: value})
    if before is None:  # The option cannot change alone.
        return Variant(option, {"type": name}, base | {option: value})
    if after is not None and algorithm.decay_mode(before) != algorithm.decay_mode(after):
        base = base if option == "weight_decay" else {"weight_decay": 0.1} | base
    return Variant(option, base, base | {option: value})


def variants(name: str) -> list[Variant]:
    """Those of the algorithm's own options, and of `maximize`."""
    algorithm = ALGORITHMS[name]
    return [
        _variant(name, option, value)
        for option, field in algorithm.options.model_fields.items()
        if option == "maximize" or option not in Options.model_fields
        for value in algorithm.contract_hints.values.get(option, _other_values(field))
    ]


def fullest(name: str) -> Recipe:
    """The recipe under which the algorithm has the most state."""
    algorithm = ALGORITHMS[name]

    def slots(recipe: Recipe) -> int:
        options = _checked(algorithm, recipe)
        return -1 if options is None else len(algorithm.slots(options, (8, 8)))

    return max([{"type": name}, *(variant.changed for variant in variants(name))], key=slots)


def long_steps(name: str) -> Recipe:
    """Options for steps well above the weights' rounding, so that single runs can be compared."""
    rate = ALGORITHMS[name].options.model_fields["lr"].default
    return dict(ALGORITHMS[name].contract_hints.long_steps or ({"lr": 10 * rate} if rate else {}))
