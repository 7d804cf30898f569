"""Writes the reference from the code. `python -m downslope.tools.reference` prints the page."""

import inspect
from collections.abc import Iterator

from downslope.algorithms.options import Options
from downslope.algorithms.registry import ALGORITHMS
from downslope.config.matching import Match
from downslope.config.settings import Clip, Monitoring, RuleSettings, Settings
from downslope.schedules.base import Schedule, Warmup
from downslope.schedules.plateau import Plateau
from downslope.schedules.registry import find_schedule, schedule_types
from downslope.transforms.ema import EMA
from downslope.transforms.schedule_free import ScheduleFreeWrapper
from downslope.validation import Block, allowed

_INTRODUCTION = """\
# Algorithms and options

<!-- Made by `make docs` from the docstrings and the option models. -->

This page lists what you can write in a [recipe](recipes.md): first the algorithms, then the
[options that they share](#options-of-every-algorithm-but-lbfgs), the
[schedules](#schedule-constant) and the [other keys](#clip). `downslope describe NAME` prints an
entry in the terminal. If you are unsure which to use, see [Choose an optimizer](choosing.md).

"Memory" counts the values of optimizer state. Each takes 4 bytes by default, or less with
[`state_bits`](memory.md#quantize-the-optimizer-state). beta1 and beta2 are the first and
second of `betas`."""

_FOR_OTHER_TOOLS = ("axolotl", "ludwig", "modelscope", "transformers")
"""The schedule types that those tools' files convert to. docs/dialects.md covers them."""


def options(model: type[Block], shared: type[Block] = Block) -> Iterator[tuple[str, ...]]:
    """Name, default, allowed values and meaning of each option that `shared` has not."""
    schemas = model.model_json_schema()["properties"]
    # A type's own options come before those that it inherits.
    for name in sorted(
        model.offered(), key=(Options.model_fields | Schedule.model_fields).__contains__
    ):
        if name not in shared.model_fields:
            field = model.model_fields[name]
            default = "required" if field.is_required() else repr(field.default)
            yield (
                name,
                default,
                allowed(schemas[name]),
                " ".join(schemas[name].get("description", "").split()),
            )


def option_table(model: type[Block], shared: type[Block] = Block) -> str:
    """A Markdown table of a block's options."""
    lines = ["| option | default | allowed | meaning |", "| --- | --- | --- | --- |"]
    lines += ["| `{}` | `{}` | {} | {} |".format(*row) for row in options(model, shared)]
    return "\n".join(lines)


def entry(name: str) -> str:
    """One algorithm's description and own options."""
    algorithm = ALGORITHMS[name]
    description = inspect.getdoc(type(algorithm))
    return f"## {name}\n\n{description}\n\n{option_table(algorithm.options, Options)}"


def page() -> str:
    """The entries of all registered algorithms, then the options that they share."""
    schedules = [it for it in schedule_types() if it.islower() and it not in _FOR_OTHER_TOOLS]
    shared: dict[str, type[Block]] = {
        "Options of every algorithm but lbfgs": Options,
        "ema": EMA,
        "schedule_free": ScheduleFreeWrapper,
        **{f"Schedule: {name}": find_schedule(name) for name in schedules},
        "Options of every schedule": Schedule,
        "warmup": Warmup,
        "plateau": Plateau,
        "clip": Clip,
        "monitor": Monitoring,
        "Keys of a rule in groups": RuleSettings,
        "match": Match,
        "Top-level keys of a recipe": Settings,
    }
    tables = []
    for title, model in shared.items():
        is_type = issubclass(model, Schedule) and model is not Schedule
        about = f"{inspect.getdoc(model)}\n\n" if is_type else ""
        tables.append(f"## {title}\n\n{about}{option_table(model, Schedule if is_type else Block)}")
    return "\n\n".join([_INTRODUCTION, *map(entry, sorted(ALGORITHMS)), *tables])


if __name__ == "__main__":
    print(page())
