"""Decides which algorithm, with which options, updates each parameter."""

import warnings
from collections import Counter
from collections.abc import Callable

from torch import Tensor, nn

from downslope.config import fallback
from downslope.config.model_info import ModelInfo
from downslope.config.parameters import UserGroup
from downslope.config.recipe import Recipe
from downslope.config.roles import ParamInfo
from downslope.config.routes import RoutedGroup
from downslope.config.splitting import GroupSplit
from downslope.errors import ConfigError, Path
from downslope.validation import Problems


class Router:
    """Routes the groups of one optimizer, by its recipe and what is known of its model."""

    def __init__(self, recipe: Recipe, model: nn.Module | None) -> None:
        self._recipe, self._model_info = recipe, ModelInfo(model)
        self._seen: list[ParamInfo] = []
        self._matched, self._taken = Counter[int](), Counter[int]()
        self._warnings: tuple[str, ...] = ()
        self._main_trains = False
        """Whether a main algorithm with a fallback, such as Muon, has any parameter of its own."""
        self._idle = ""
        """The warning to give if it has none."""

    def ties(self) -> Callable[[Tensor], bool]:
        """Tells whether the model, as it is now, is known to have a parameter in several places."""
        self._model_info.refresh()
        return lambda param: len((self._model_info.info(param) or ParamInfo()).names) > 1

    def route(self, given: UserGroup, path: Path) -> list[RoutedGroup]:
        """Split a group: what no rule takes comes first, and a fallback follows its algorithm."""
        if not all(map(self._model_info.info, given.params)):
            self._model_info.refresh()
        self._model_info.inspect(given.module)
        split = GroupSplit(self._recipe, self._model_info, given, path)
        self._seen += split.infos
        for matches, key in zip(split.matches, split.keys, strict=True):
            self._matched.update(matches)
            self._taken.update(key.rules)
        groups = split.groups()
        self._warnings = (*self._warnings, *split.warnings(groups))
        for key, group in groups.items():
            if not given.typed and group.trains and split.blocks[key.rules].fallback:
                self._main_trains |= not key.falls_back
                if key.falls_back and not self._idle and split.typed_by(key.rules) < 0:
                    self._idle = fallback.idle_warning(given.block, group.options())
        return list(groups.values())

    def route_as_before(self, given: UserGroup, path: Path) -> list[RoutedGroup]:
        """The groups that some checkpoints have, from when a rule could imply an algorithm."""
        if not given.block.fallback or self._recipe.settings.layer_decay != 1:
            return []
        try:
            split = GroupSplit(self._recipe, self._model_info, given, path, implies=True)
            return list(split.groups().values())
        except ConfigError:  # The recipe was refused then, so there is no such checkpoint.
            return []

    def check_every_rule_was_used(self) -> None:
        """Refuse rules that took no parameter, since they are almost always mistakes."""
        problems = Problems()
        for at, rule in enumerate(self._recipe.groups):
            if rule.optional:
                continue
            if not self._matched[at]:
                message = "matches no parameter; correct it, or give the rule optional: true"
                hints = rule.match.suggestions(self._seen)
                problems.add(("groups", at, "match"), f"({rule.match}) {message}. {hints}")
            elif not self._taken[at]:
                message = "matches only what earlier rules took; move it up, or set combine: true"
                problems.add(("groups", at, "match"), f"({rule.match}) {message}")
        problems.check()
        if self._idle and not self._main_trains:
            self._warnings = (self._idle,)

    def warn(self) -> None:
        """Give the warnings about what was routed since the last call."""
        messages, self._warnings = self._warnings, ()
        for message in dict.fromkeys(messages):
            warnings.warn(message, stacklevel=2)
