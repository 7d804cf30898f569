"""From any source to a recipe: reads it, imports a dialect, and says where each mistake stands."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from downslope.compat import dialects
from downslope.compat.builder import at_source_key, longest_prefix
from downslope.config import presets
from downslope.config.blocks import parse_block
from downslope.config.parsing import ParsedRecipe, parse_recipe
from downslope.config.text import MOST_BYTES, MOST_DEPTH, TOO_DEEP
from downslope.errors import ConfigError, Problem
from downslope.errors import Path as Keys
from downslope.schedules.registry import parse_schedule
from downslope.validation import Problems


def load(source: Any) -> ParsedRecipe:
    """The recipe that a type name, a preset, a mapping or a path stands for."""
    is_name = isinstance(source, str) and not any(mark in source for mark in "./\\")
    if isinstance(source, str) and source.startswith(presets.PREFIX):
        source = presets.path_of(source)
    elif is_name or not isinstance(source, str | os.PathLike):
        return _from_data({"optimizer": source} if is_name else source)

    from downslope.config.files import read_file

    problems, lines = Problems(), dict[Keys, int]()
    with problems.gather():
        data, lines, problems.found = read_file(Path(source))
        recipe = _from_data(data)
    if problems.found:
        located = [_located(problem, str(source), lines) for problem in problems.found]
        raise ConfigError(sorted(dict.fromkeys(located), key=lambda problem: problem.line or 0))
    return recipe


def _from_data(data: Any) -> ParsedRecipe:
    data = _resolved(data)
    imported = dialects.convert(data) if isinstance(data, Mapping) else None
    if imported is None:
        return parse_recipe(data)
    own, native = imported.problems.found, Problems()
    if not own:
        with native.gather():
            return replace(parse_recipe(imported.recipe), notes=tuple(imported.notes))
    else:  # The recipe is incomplete, but these two blocks can be checked alone.
        for key, parse in (("optimizer", parse_block), ("schedule", parse_schedule)):
            if key in imported.recipe:
                with native.gather():
                    parse(imported.recipe[key], (key,))
    mapped = [at_source_key(problem, imported.origins) for problem in native.found]
    raise ConfigError(dict.fromkeys(own + mapped))


def _resolved(data: Any) -> Any:
    """Data of a safe size, with any OmegaConf containers as plain ones."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None:
        _check_size(data)
        return data

    def plain(value: Any) -> Any:
        if omegaconf.OmegaConf.is_config(value):
            return omegaconf.OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if type(value) is dict:
            return {key: plain(item) for key, item in value.items()}
        return type(value)(map(plain, value)) if type(value) in (list, tuple) else value

    try:
        _check_size(data)
        return plain(data)
    except omegaconf.errors.OmegaConfBaseException as error:
        message = f"{str(error).splitlines()[0]}; give it a value"
        raise ConfigError.at(str(error.full_key or "recipe"), message) from None


def _check_size(data: Any) -> None:
    level, count = [data], 0
    for _ in range(MOST_DEPTH + 1):
        containers = [item for item in level if isinstance(item, Mapping | list | tuple)]
        if not containers:
            return
        count += sum(map(len, containers))
        if count > MOST_BYTES:
            raise ConfigError.at((), "the content has over a million values, which no recipe has")
        level = [x for it in containers for x in (it.values() if isinstance(it, Mapping) else it)]
    raise ConfigError.at((), TOO_DEEP)


def _located(problem: Problem, file: str, lines: Mapping[Keys, int]) -> Problem:
    # The main block's keys may stand at the top of the file, and the sections inside that block.
    path = problem.path
    forms = [path, ("optimizer", *path), *[path[1:]] * (path[:1] == ("optimizer",))]
    starts = [longest_prefix(form, lines) for form in forms]
    _, best = min(zip(forms, starts, strict=True), key=lambda x: (not x[1], len(x[0]) - len(x[1])))
    return problem._replace(file=file, line=problem.line or lines.get(best))
