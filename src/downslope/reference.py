"""Writes the reference entries from the code. `python -m downslope.reference` prints the page."""

import inspect
from collections.abc import Iterable

from downslope.algorithms.options import Options
from downslope.algorithms.registry import ALGORITHMS
from downslope.config.matching import Match
from downslope.config.settings import Clip, Settings
from downslope.validation import Block, allowed

_INTRODUCTION = """\
# Algorithms and options

<!-- Made by `make docs` from the docstrings and the option models. -->

A slot is one value of state per weight; [memory](memory.md) gives its size in bytes."""


def option_table(model: type[Block], names: Iterable[str] | None = None) -> str:
    """A Markdown table of a block's options."""
    schemas = model.model_json_schema()["properties"]
    lines = ["| option | default | allowed | meaning |", "| --- | --- | --- | --- |"]
    for name in model.offered() if names is None else names:
        field = model.model_fields[name]
        meaning = " ".join((field.description or "").split())
        lines.append(f"| `{name}` | `{field.default!r}` | {allowed(schemas[name])} | {meaning} |")
    return "\n".join(lines)


def entry(name: str) -> str:
    """One algorithm's description and own options."""
    algorithm = ALGORITHMS[name]
    own = [option for option in algorithm.options.offered() if option not in Options.model_fields]
    description = inspect.getdoc(type(algorithm))
    return f"## {name}\n\n{description}\n\n{option_table(algorithm.options, own)}"


def page() -> str:
    """The entries of all registered algorithms, then the options that they share."""
    shared: dict[str, type[Block]] = {
        "Options of every algorithm but lbfgs": Options,
        "clip": Clip,
        "match": Match,
        "Settings at the top of a recipe": Settings,
    }
    tables = [f"## {title}\n\n{option_table(model)}" for title, model in shared.items()]
    return "\n\n".join([_INTRODUCTION, *map(entry, sorted(ALGORITHMS)), *tables])


if __name__ == "__main__":
    print(page())
