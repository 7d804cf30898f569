"""From any source to a recipe: reads it, imports a dialect, and says where each mistake stands."""

import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from downslope.compat import dialects, training_arguments
from downslope.compat.builder import RecipeBuilder, at_source_key, longest_prefix
from downslope.compat.training_arguments.keys import Arguments
from downslope.config import presets
from downslope.config.blocks import parse_block
from downslope.config.limits import check_size, walk
from downslope.config.parsing import ParsedRecipe, parse_recipe
from downslope.config.spacing import with_plain_layout
from downslope.errors import ConfigError, Problem
from downslope.errors import Path as Keys
from downslope.schedules.registry import parse_schedule
from downslope.validation import Problems

_UNDECODED = "\ufffd"
_NOT_UNICODE = "has text in an encoding such as Windows-1252 or Shift-JIS; save the file as UTF-8"


def load(source: Any) -> ParsedRecipe:
    """The recipe that a type name, a preset, a mapping or a path stands for."""
    is_name = isinstance(source, str) and not any(mark in source for mark in "./\\")
    if isinstance(source, str) and source.startswith(presets.PREFIX):
        source = presets.path_of(source)
    elif is_name or not isinstance(source, str | os.PathLike):
        return _from_data({"optimizer": source} if is_name else source)

    return _from_file(source)


def _from_file(source: str | os.PathLike[str]) -> ParsedRecipe:
    from downslope.config import files  # The parsers are slow to import.

    problems, kind = Problems(), files.format_of(Path(source))
    text, data = "", None
    with problems.gather():
        text = with_plain_layout(files.read_text(Path(source)))
        data, problems.found = files.parse_text(text, kind)
        recipe = _from_data(data, undecoded=_UNDECODED in text)
    if not problems.found:
        return recipe
    lines = {} if data is None else files.key_lines(text, kind)
    rows = dict(enumerate(text.split("\n"), 1))
    located = [_located(problem, str(source), lines) for problem in problems.found]
    for at, problem in enumerate(located):
        if _UNDECODED in rows.get(problem.line or 0, "") and problem.message != _NOT_UNICODE:
            located[at] = problem._replace(message=f"{problem.message}. The line {_NOT_UNICODE}")
    raise ConfigError(sorted(dict.fromkeys(located), key=lambda problem: problem.line or 0))


def _from_data(data: Any, *, undecoded: bool = False) -> ParsedRecipe:
    data = _resolved(data)
    imported = dialects.convert(data) if isinstance(data, Mapping) else None
    if imported is None:
        if undecoded:
            _check_decoded(data)
        return parse_recipe(data)
    return _from_dialect(imported, undecoded=undecoded)


def load_training_arguments(arguments: Mapping[str, Any]) -> ParsedRecipe:
    """The recipe for a mapping that is known to hold stock Trainer's arguments."""
    builder = RecipeBuilder()
    training_arguments.read(arguments, Arguments, builder)
    return _from_dialect(builder)


def _from_dialect(imported: RecipeBuilder, *, undecoded: bool = False) -> ParsedRecipe:
    own, native = imported.problems.found, Problems()
    if not own:
        with native.gather():
            if undecoded:  # Only what is used counts: the rest of the file is the other tool's.
                _check_decoded(imported.recipe)
            recipe = parse_recipe(imported.recipe)
            for message in imported.warnings:
                warnings.warn(message, stacklevel=1)
            return replace(recipe, notes=(*imported.notes, *recipe.notes))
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
        check_size(data)
        return data

    def plain(value: Any) -> Any:
        if omegaconf.OmegaConf.is_config(value):
            return omegaconf.OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if type(value) is dict:
            return {key: plain(item) for key, item in value.items()}
        return type(value)(map(plain, value)) if type(value) in (list, tuple) else value

    try:
        check_size(data)
        return plain(data)
    except omegaconf.errors.OmegaConfBaseException as error:
        message = f"{str(error).splitlines()[0]}; give it a value"
        raise ConfigError.at(str(error.full_key or "recipe"), message) from None


def _check_decoded(data: Any) -> None:
    """Refuse a value with bytes that were not Unicode, as any reading of them would be a guess."""
    paths = [path for path, value in walk(data) if isinstance(value, str) and _UNDECODED in value]
    if paths:
        raise ConfigError(Problem(path, _NOT_UNICODE) for path in paths)


def _located(problem: Problem, file: str, lines: Mapping[Keys, int]) -> Problem:
    # The main block's keys may stand at the top of the file, and the sections inside that block.
    path = problem.path
    forms = [path, ("optimizer", *path), *[path[1:]] * (path[:1] == ("optimizer",))]
    starts = [longest_prefix(form, lines) for form in forms]
    _, best = min(zip(forms, starts, strict=True), key=lambda x: (not x[1], len(x[0]) - len(x[1])))
    return problem._replace(file=file, line=problem.line or lines.get(best))
