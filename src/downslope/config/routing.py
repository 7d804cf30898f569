"""Decides which algorithm, with which options, updates each parameter."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from downslope.config.blocks import OptimizerBlock, parse_block
from downslope.config.parameters import GivenGroup
from downslope.config.recipe import Recipe
from downslope.config.roles import Facts
from downslope.errors import ConfigError, Path
from downslope.validation import Problems


class Route(NamedTuple):
    """Where one parameter goes, and why."""

    param: Tensor
    name: str | None
    role: str
    reason: str


class Routed(NamedTuple):
    """Parameters that go the same way, and so make one group."""

    block: OptimizerBlock
    routes: list[Route]


def _for_fallback(facts: Facts, ndim: int, role_was_asked_for: bool) -> str | None:
    """Why a parameter is no hidden matrix, if it is not."""
    if ndim < 2:
        return "it is no matrix"
    if role_was_asked_for or not facts.roles:
        return None
    if facts.tied:
        return "it is tied"
    return None if "hidden" in facts.roles else f"its role is {facts.roles[0]}"


class Router:
    """Routes the groups of one optimizer, by its recipe and what is known of its model."""

    def __init__(self, recipe: Recipe, known: dict[Tensor, Facts]) -> None:
        self._recipe, self._known = recipe, known
        self._seen: list[Facts] = []
        self._matched, self._taken = Counter[int](), Counter[int]()

    def route(self, given: GivenGroup, path: Path) -> list[Routed]:
        """Split a group: what no rule takes comes first, and a fallback follows its algorithm."""
        rules = () if given.typed else self._recipe.groups
        blocks = [given.block]
        blocks += [
            parse_block(r.optimizer, ("groups", at, "optimizer"), given.block)
            for at, r in enumerate(rules)
        ]
        buckets: dict[tuple[int, bool], Routed] = {}
        for position, param in enumerate(given.params):
            name = given.names[position] if given.names else None
            facts = self._known.get(param) or Facts([name] if name else [])
            self._seen.append(facts)
            at = 0 if given.typed else min(self._matches(facts, param.dim()), default=-1) + 1
            match, block = rules[at - 1].match if at else None, blocks[at]
            self._taken[at - 1] += 1
            reason = (
                f"groups[{at - 1}]: {match}"
                if at
                else "its group's type"
                if given.typed
                else "the main block"
            )
            why = block.fallback and _for_fallback(facts, param.dim(), bool(match and match.role))
            if block.fallback and why:
                block, reason = block.fallback, f"{reason}; {block.type}'s fallback, as {why}"
            if objection := block.algorithm.objection(block.options, tuple(param.shape)):
                what = f"{name or 'the parameter'} has shape {tuple(param.shape)}"
                raise ConfigError.at((*path, "params", position), f"{what}: {objection}")
            route = Route(param, name, ", ".join(facts.roles), reason)
            buckets.setdefault((at, bool(why)), Routed(block, [])).routes.append(route)
        return [buckets[key] for key in sorted(buckets)] or [Routed(given.block, [])]

    def _matches(self, facts: Facts, ndim: int) -> Iterator[int]:
        for at, rule in enumerate(self._recipe.groups):
            if needed := rule.match.lacks(facts):
                message = f"needs {needed}; pass that, or give the parameters a group with a type"
                raise ConfigError.at(("groups", at, "match"), message)
            if rule.match.holds(facts, ndim):
                self._matched[at] += 1
                yield at

    def check_every_rule_was_used(self) -> None:
        """Refuse rules that took no parameter, since they are almost always mistakes."""
        problems = Problems()
        for at, rule in enumerate(self._recipe.groups):
            if not self._matched[at]:
                message = f"({rule.match}) matches no parameter; correct or remove it. "
                problems.add(("groups", at, "match"), message + rule.match.near_misses(self._seen))
            elif not self._taken[at]:
                message = "matches only what earlier rules took; move it up, or remove it"
                problems.add(("groups", at, "match"), f"({rule.match}) {message}")
        problems.check()
