"""Splits one torch-style group by the rules, the fallback and depth."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.nn.parameter import is_lazy

from downslope.config import fallback
from downslope.config.blocks import OptimizerBlock, parse_block
from downslope.config.model_info import ModelInfo
from downslope.config.parameters import UserGroup
from downslope.config.recipe import Recipe
from downslope.config.roles import ParamInfo
from downslope.config.routes import Route, RoutedGroup
from downslope.distributed.sharding import is_flat
from downslope.errors import ConfigError, Path


class _Key(NamedTuple):
    """What the parameters of one group share. Groups are made in this order."""

    rules: tuple[int, ...]
    """The rule that takes them, or -1, and then those that combine."""
    falls_back: bool
    layers_above: int


class GroupSplit:
    """One torch-style group, sorted by the rules, the fallback and depth.

    With `implies`, a rule need not state a type: naming a role gives its matrices to the
    algorithm, and a fallback without a type is the default one.
    """

    def __init__(
        self,
        recipe: Recipe,
        model_info: ModelInfo,
        given: UserGroup,
        path: Path,
        *,
        implies: bool = False,
    ) -> None:
        self._recipe, self._given, self._path, self._implies = recipe, given, path, implies
        self._rules = () if given.typed else recipe.groups
        self._decay = 1.0 if given.typed else recipe.settings.layer_decay
        above = model_info.layers_above() if self._decay != 1 else {}
        self._top = max(above.values(), default=0)
        self.infos: list[ParamInfo] = []
        self.matches: list[list[int]] = []
        self.keys: list[_Key] = []
        self._fallback_reasons: list[str | None] = []
        self.blocks: dict[tuple[int, ...], OptimizerBlock] = {}
        """By the rules that apply. They hold only types until the parameters are sorted."""
        for position, param in enumerate(given.params):
            names = [given.names[position]] if given.names else []
            info = model_info.info(param) or ParamInfo(names)
            ndim = self._ndim(position, info)
            matches = list(self._matching(info, ndim))
            first = next((at for at in matches if not self._rules[at].combine), -1)
            rules = (first, *(at for at in matches if self._rules[at].combine))
            if rules not in self.blocks:
                self.blocks[rules] = self._types(rules)
            why = None
            if self.blocks[rules].fallback:
                if is_lazy(param) and not info.roles:
                    raise self._shapeless(position)
                typed_rule = first if implies else self.typed_by(rules)
                asked = typed_rule >= 0 and self._rules[typed_rule].match.role is not None
                why = fallback.why_fallback(info, ndim, asked) or self._why_unselected(rules)
            self.infos.append(info)
            self.matches.append(matches)
            self._fallback_reasons.append(why)
            self.keys.append(_Key(rules, bool(why), above.get(id(param), 0)))
        self._with_matrices = {
            at
            for key in set(self.keys)
            if self.blocks[key.rules].fallback and not key.falls_back
            for at in (-1, *key.rules)
        }
        """The rules with a parameter that does not fall back. -1 stands for the group itself."""
        self.blocks = {rules: self._block(rules) for rules in self.blocks}

    def typed_by(self, rules: tuple[int, ...]) -> int:
        """The last of these rules that states a type, or -1."""
        typed = [at for at in rules if at >= 0 and "type" in self._rules[at].optimizer]
        return typed[-1] if typed else -1

    def _why_unselected(self, rules: tuple[int, ...]) -> str | None:
        """For an algorithm that torch-style groups ask for by an option: that this one has not."""
        given, option = self._given, self.blocks[rules].algorithm.selected_by
        if not (option and given.listed) or given.typed or self.typed_by(rules) >= 0:
            return None
        stated = [given.block.given, *(self._rules[at].optimizer for at in rules if at >= 0)]
        return None if any(option in it for it in stated) else f"its group has no {option}"

    def _ndim(self, position: int, info: ParamInfo) -> int:
        """A lazy module's parameter has no shape yet, but its role tells whether it is a matrix."""
        if not is_lazy(param := self._given.params[position]):
            return param.dim()
        if any(rule.match.ndim is not None for rule in self._rules):
            raise self._shapeless(position)
        return 1 if {"norm", "bias"}.intersection(info.roles) else 2

    def _shapeless(self, position: int) -> ConfigError:
        message = "has no shape yet, and the recipe needs its shape; run a forward pass first"
        return ConfigError.at((*self._path, "params", position), message)

    def _matching(self, info: ParamInfo, ndim: int) -> Iterator[int]:
        for at, rule in enumerate(self._rules):
            if needed := rule.match.missing_input(info):
                message = f"needs {needed}; pass that, or give the parameters a group with a type"
                raise ConfigError.at(("groups", at, "match"), message)
            if rule.match.matches(info, ndim):
                yield at

    def _overrides(self, rules: tuple[int, ...]) -> Iterator[tuple[int, Mapping[str, Any], Path]]:
        """What the group states, and then each rule."""
        block = self._given.block
        own = {key: block.given.get(key, value) for key, value in block.stated.items()}
        own |= {"fallback": block.stated["fallback"]} if "fallback" in own else {}
        found: list[tuple[int, Mapping[str, Any], Path]] = [(-1, own, self._path)]
        found += [
            (at, self._rules[at].optimizer, ("groups", at, "optimizer")) for at in rules if at >= 0
        ]
        for at, stated, path in found:
            if self._implies and block.fallback and stated.get("fallback"):
                typed = {"type": block.algorithm.fallback, **stated["fallback"]}
                stated = {**stated, "fallback": typed}
            yield at, stated, path

    def _types(self, rules: tuple[int, ...]) -> OptimizerBlock:
        block = self._given.block
        for _, stated, path in self._overrides(rules):
            if types := {key: stated[key] for key in ("type", "fallback") if key in stated}:
                block = parse_block(types, path, block)
        return block

    def _block(self, rules: tuple[int, ...]) -> OptimizerBlock:
        block = self._given.block
        for at, stated, path in self._overrides(rules):
            if stated and (at >= 0 or block.fallback):
                all_fall_back = at not in self._with_matrices
                block = fallback.overridden(block, stated, path, all_fall_back=all_fall_back)
        return block

    def groups(self) -> dict[_Key, RoutedGroup]:
        """The groups, with their parameters in the order given."""
        if not self.keys:
            self.blocks[-1,] = self._given.block
        keys = sorted(set(self.keys)) or [_Key((-1,), False, 0)]
        groups = {key: self._group(key, keys) for key in keys}
        for position, (param, key) in enumerate(zip(self._given.params, self.keys, strict=True)):
            name = self._given.names[position] if self._given.names else None
            owner, block = self.blocks[key.rules], groups[key].block
            where = (*self._path, "params", position)
            if is_flat(param) and not owner.algorithm.elementwise:
                message = f"is a flat shard, but {owner.type} is not elementwise"
                raise ConfigError.at(where, f"{message}. Use FSDP2 or downslope.zero")
            shape = None if is_lazy(param) else tuple(param.shape)
            if shape is not None and (problem := block.algorithm.check_shape(block.options, shape)):
                what = f"{name or 'the parameter'} has shape {shape}"
                raise ConfigError.at(where, f"{what}: {problem}")
            role = ", ".join(self.infos[position].roles)
            groups[key].routes.append(Route(param, name, role, self._reason(position)))
        return groups

    def _group(self, key: _Key, keys: list[_Key]) -> RoutedGroup:
        block = self.blocks[key.rules]
        block = block.fallback if key.falls_back and block.fallback else block
        rules = tuple(at for at in key.rules if at >= 0)
        group = RoutedGroup(block, [], self._recipe.schedule, ("schedule",), rules=rules)
        if schedule := self._given.schedule:
            group = group._replace(schedule=schedule, schedule_path=(*self._path, "schedule"))
        names = []
        for at, rule in ((at, self._rules[at]) for at in rules):
            if rule.schedule:
                path = ("groups", at, "schedule")
                group = group._replace(schedule=rule.schedule, schedule_path=path)
            group = group.scaled(rule.lr_scale, ("groups", at, "lr_scale"))
            names += [rule.name] if rule.name else []
        group = group.scaled(self._decay**key.layers_above, ("layer_decay",))
        if not names:
            return group
        if key.falls_back and any(it.rules == key.rules and not it.falls_back for it in keys):
            names.append("fallback")
        if any(it.rules == key.rules and it.layers_above != key.layers_above for it in keys):
            names.append(f"layer_{self._top - key.layers_above}")
        own = self._given.extras.get("name")
        return group._replace(name=".".join([str(own), *names] if own else names))

    def _reason(self, position: int) -> str:
        key, why = self.keys[position], self._fallback_reasons[position]
        steps = ["its group's type" if self._given.typed else "the main block"] * (key.rules[0] < 0)
        for at, rule in ((at, self._rules[at]) for at in key.rules if at >= 0):
            scale = f" (lr_scale {rule.lr_scale:g})" if rule.lr_scale != 1 else ""
            steps.append(f"groups[{at}]: {rule.match}{scale}")
        if why:
            steps.append(f"{self.blocks[key.rules].type}'s fallback, as {why}")
        if self._decay != 1:
            layer = f"layer {self._top - key.layers_above} of {self._top}"
            steps.append(f"{layer} (layer_decay {self._decay**key.layers_above:.3g})")
        return "; ".join(steps)

    def warnings(self, groups: Mapping[_Key, RoutedGroup]) -> Iterator[str]:
        """Where an algorithm and its fallback may not share the work as the user expects."""
        busy = {
            self.typed_by(key.rules)
            for key, group in groups.items()
            if group.trains and self.blocks[key.rules].fallback and not key.falls_back
        }
        for key, group in groups.items():
            block, typed_rule = self.blocks[key.rules], self.typed_by(key.rules)
            if not (key.falls_back and group.trains):
                continue
            if typed_rule not in busy and (typed_rule >= 0 or self._given.typed):
                yield fallback.idle_warning(block, group.options())
            elif message := fallback.rate_warning(block, rate_is_later=self._rate_is_later(key)):
                yield message
        bare = [
            (route, self.blocks[key.rules])
            for key, group in groups.items()
            if self.blocks[key.rules].fallback and not key.falls_back
            for route in group.routes
            if not route.role and route.param.requires_grad
        ]
        tables = set(map(id, fallback.likely_vocabularies(self._given.params))) if bare else set()
        for route, block in (it for it in bare if id(it[0].param) in tables):
            yield (
                f"{block.type} updates {route.name or 'a matrix'} of shape "
                f"{tuple(route.param.shape)}, which looks like an embedding or a head. Pass the "
                "model itself, so that those go to the fallback, or set fallback to null"
            )

    def _rate_is_later(self, key: _Key) -> bool:
        """Whether the last rate that a group or rule states is for the algorithm alone."""
        is_later = False
        for at, stated, _ in self._overrides(key.rules):
            if "lr" in (stated.get("fallback") or ()):
                is_later = False
            elif "lr" in stated:
                is_later = at in self._with_matrices
        return is_later
