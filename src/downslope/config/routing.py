"""Decides which algorithm, with which options, updates each parameter."""

import weakref
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple, cast

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from downslope.config.blocks import OptimizerBlock, parse_block
from downslope.config.parameters import UserGroup
from downslope.config.recipe import Recipe
from downslope.config.roles import ParamInfo, inspect_model
from downslope.distributed.sharding import is_flat
from downslope.errors import ConfigError, Path
from downslope.schedules.base import Schedule
from downslope.validation import Problems


class Route(NamedTuple):
    """Where one parameter goes, and why."""

    param: Tensor
    name: str | None
    role: str
    reason: str


class RoutedGroup(NamedTuple):
    """Parameters with the same rule and algorithm, which make one group."""

    block: OptimizerBlock
    routes: list[Route]
    schedule: Schedule | None
    schedule_path: Path


def _for_fallback(info: ParamInfo, ndim: int, role_was_asked_for: bool) -> str | None:
    """Why a parameter is no hidden matrix, if it is not."""
    if ndim < 2:
        return "it is no matrix"
    if role_was_asked_for or not info.roles:
        return None
    if info.tied:
        return "it is tied"
    return None if "hidden" in info.roles else f"its role is {info.roles[0]}"


class Router:
    """Routes the groups of one optimizer, by its recipe and what is known of its model."""

    def __init__(self, recipe: Recipe, model: nn.Module | None) -> None:
        self._recipe = recipe
        self._known: dict[int, tuple[weakref.ref[nn.Module], ParamInfo]] = {}
        """By `id`, so that a parameter which leaves the model and the optimizer is freed."""
        self._inspect(model)
        self._seen: list[ParamInfo] = []
        self._matched, self._taken = Counter[int](), Counter[int]()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_known": {}}

    def _inspect(self, model: nn.Module | None) -> None:
        if model is None:
            return
        for param, info in inspect_model(model).items():
            path = info.names[0].split(".")[:-1]
            owner = reduce(lambda module, name: cast(nn.Module, module._modules[name]), path, model)
            self._known[id(param)] = weakref.ref(owner), info

    def _info(self, param: Tensor) -> ParamInfo | None:
        """What is known of a parameter, if its module still has it. Ids are used again."""
        reference, info = self._known.get(id(param), (lambda: None, None))
        owner, name = reference(), info.names[0].rpartition(".")[2] if info else ""
        return info if owner is not None and owner._parameters.get(name) is param else None

    def is_tied(self, param: Tensor) -> bool:
        """Whether the model is known to have the parameter in several places."""
        info = self._info(param)
        return info is not None and len(info.names) > 1

    def route(self, given: UserGroup, path: Path) -> list[RoutedGroup]:
        """Split a group: what no rule takes comes first, and a fallback follows its algorithm."""
        self._inspect(given.module)
        main = RoutedGroup(given.block, [], self._recipe.schedule, ("schedule",))
        if given.schedule:
            main = main._replace(schedule=given.schedule, schedule_path=(*path, "schedule"))
        rules, targets = () if given.typed else self._recipe.groups, {-1: main}
        for at, rule in enumerate(rules):
            block = parse_block(rule.optimizer, ("groups", at, "optimizer"), given.block)
            own = RoutedGroup(block, [], rule.schedule, ("groups", at, "schedule"))
            targets[at] = own if rule.schedule else main._replace(block=block)

        buckets: dict[tuple[int, bool], RoutedGroup] = {}
        for position, param in enumerate(given.params):
            name = given.names[position] if given.names else None
            info = self._info(param) or ParamInfo([name] if name else [])
            self._seen.append(info)
            ndim = self._ndim(param, info, targets, (*path, "params", position))
            at = min(self._matches(info, ndim), default=-1) if rules else -1
            self._taken[at] += 1
            block, match = targets[at].block, rules[at].match if at >= 0 else None
            reason = "its group's type" if given.typed else "the main block"
            reason = f"groups[{at}]: {match}" if match else reason
            if is_flat(param) and not block.algorithm.elementwise:
                message = f"is a flat shard, but {block.type} is not elementwise. Use FSDP2 or zero"
                raise ConfigError.at((*path, "params", position), message)
            why = block.fallback and _for_fallback(info, ndim, bool(match and match.role))
            if block.fallback and why:
                block, reason = block.fallback, f"{reason}; {block.type}'s fallback, as {why}"
            shape = None if is_lazy(param) else tuple(param.shape)
            if shape is not None and (problem := block.algorithm.check_shape(block.options, shape)):
                what = f"{name or 'the parameter'} has shape {shape}"
                raise ConfigError.at((*path, "params", position), f"{what}: {problem}")
            bucket = buckets.setdefault(
                (at, bool(why)), targets[at]._replace(block=block, routes=[])
            )
            bucket.routes.append(Route(param, name, ", ".join(info.roles), reason))
        for at in (
            at for at, is_fallback in list(buckets) if is_fallback and (at, False) not in buckets
        ):
            # Every parameter went to the fallback, so the options apply to that.
            stated = given.block.stated if at < 0 else rules[at].optimizer
            if "type" not in stated:
                options = {key: stated[key] for key in stated if key != "fallback"}
                where = path if at < 0 else ("groups", at, "optimizer")
                target = buckets[at, True]
                buckets[at, True] = target._replace(block=parse_block(options, where, target.block))
        return [buckets[key] for key in sorted(buckets)] or [main]

    def _ndim(
        self, param: Tensor, info: ParamInfo, targets: dict[int, RoutedGroup], path: Path
    ) -> int:
        """A lazy module's parameter has no shape yet, but its role tells whether it is a matrix."""
        if not is_lazy(param):
            return param.dim()
        by_ndim = len(targets) > 1 and any(it.match.ndim is not None for it in self._recipe.groups)
        if by_ndim or (not info.roles and any(it.block.fallback for it in targets.values())):
            message = "has no shape yet, and the recipe goes by shape; run a forward pass first"
            raise ConfigError.at(path, message)
        return 1 if {"norm", "bias"}.intersection(info.roles) else 2

    def _matches(self, info: ParamInfo, ndim: int) -> Iterator[int]:
        for at, rule in enumerate(self._recipe.groups):
            if needed := rule.match.missing_input(info):
                message = f"needs {needed}; pass that, or give the parameters a group with a type"
                raise ConfigError.at(("groups", at, "match"), message)
            if rule.match.matches(info, ndim):
                self._matched[at] += 1
                yield at

    def check_every_rule_was_used(self) -> None:
        """Refuse rules that took no parameter, since they are almost always mistakes."""
        problems = Problems()
        for at, rule in enumerate(self._recipe.groups):
            if not self._matched[at]:
                message = f"({rule.match}) matches no parameter; correct or remove it. "
                problems.add(("groups", at, "match"), message + rule.match.suggestions(self._seen))
            elif not self._taken[at]:
                message = "matches only what earlier rules took; move it up, or remove it"
                problems.add(("groups", at, "match"), f"({rule.match}) {message}")
        problems.check()
