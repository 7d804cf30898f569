"""A recipe: everything that defines an optimizer, apart from the parameters."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from downslope.config.parsing import MATCHING_KEYS, GroupRule, ParsedRecipe
from downslope.config.settings import Settings
from downslope.schedules.options import schedules_as_data
from downslope.schedules.plateau import Plateau
from downslope.validation import as_data, validate

Rule = GroupRule  # Pickled recipes refer to it by this name.


@dataclass(frozen=True)
class Recipe(ParsedRecipe):
    """A checked recipe. Make one with `Recipe.load`."""

    @classmethod
    def load(cls, source: RecipeSource) -> Recipe:
        """Check a type name, a mapping or a file, which may be in another tool's dialect.

        All mistakes are raised at once, as a ConfigError.
        """
        from downslope.config.loading import load  # The importers are slow to import up front.

        return source if isinstance(source, Recipe) else cls(**vars(load(source)))

    @classmethod
    def from_training_arguments(cls, arguments: Mapping[str, Any]) -> Recipe:
        """The recipe that trains as stock Trainer does, for `vars(TrainingArguments(...))`."""
        from downslope.config.loading import load_training_arguments

        return cls(**vars(load_training_arguments(arguments)))

    @property
    def accumulation_steps(self) -> int:
        """The micro-batches that your loop should accumulate for each step."""
        return self.settings.accumulation_steps

    def with_length(self, total_steps: int | None, steps_per_epoch: int | None) -> Recipe:
        """The recipe with whichever of these are given in place of its own."""
        lengths = {"total_steps": total_steps, "steps_per_epoch": steps_per_epoch}
        given = {key: value for key, value in lengths.items() if value is not None}
        return replace(self, settings=validate(Settings, self.settings.as_data() | given))

    def to_dict(self) -> dict[str, Any]:
        """What the recipe states, as plain data that loads as an equal recipe."""
        rules = [
            _stated(match=rule.match.as_data(), optimizer=rule.optimizer, schedule=rule.schedule)
            | _stated(option_schedules=schedules_as_data(rule.option_schedules))
            | rule.settings()
            for rule in self.groups
        ]
        for rule in (rule for rule in rules if rule.keys() <= MATCHING_KEYS):
            rule["lr_scale"] = 1.0  # The rule may exist only to hide parameters from later ones.
        sections = _stated(
            optimizer=self.optimizer.stated,
            groups=rules,
            schedule=self.schedule,
            option_schedules=schedules_as_data(self.option_schedules),
            clip=self.clip,
        )
        return sections | self.settings.as_data()

    def dumps(self, format: Literal["yaml", "json", "toml"] = "yaml") -> str:
        """The recipe as the text of a file."""
        from downslope.config.files import dumps

        return dumps(self.to_dict(), format)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recipe in the format that the file's name gives."""
        from downslope.config.files import dumps, format_of, write_file

        write_file(Path(path), dumps(self.to_dict(), format_of(Path(path))))


RecipeSource = Recipe | Mapping[str, Any] | str | os.PathLike[str]


def plateaus(recipe: Recipe) -> list[Plateau]:
    """Those of the main schedule and of the rules."""
    schedules = filter(None, [recipe.schedule, *(rule.schedule for rule in recipe.groups)])
    return [plateau for schedule in schedules if (plateau := schedule.reductions())]


def as_json_data(recipe: Recipe) -> dict[str, Any]:
    """A recipe as it comes back from a JSON file."""
    data: dict[str, Any] = json.loads(recipe.dumps("json"))
    return data


def _stated(**sections: Any) -> dict[str, Any]:
    data = {key: as_data(value) for key, value in sections.items()}
    return {key: value for key, value in data.items() if value}
