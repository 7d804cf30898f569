"""Makes sure that the ranks take the same step, before any other collective and any write.

The ranks that share a tensor's shards must agree about that tensor. The ranks of a partition may
have different groups, and agree only on what they sum. Each rank puts what it sees into a few
numbers, and learns the least and the greatest of each.
"""

import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from downslope.config.groups import Group, State, label, members, params_in, step_count
from downslope.distributed.collectives import (
    Range,
    RankGroup,
    Ranks,
    all_reduce_ranges,
    ranks_of_mesh,
)
from downslope.distributed.sharding import is_dtensor, is_flat
from downslope.engine.base import Engine
from downslope.engine.group_states import joint_keys, shared_options
from downslope.errors import StepError

_FAULTS = {
    "late": (
        "gradients: release has begun a step that does not suit the other ranks, which differ in "
        "percentile clipping, in Prodigy groups or in the monitor's count; use gradients: compress"
    ),
    "overlap": (
        "the group given to partition() holds ranks that share shards or experts, which a norm "
        "would count twice; give it only the group across the pipeline's stages"
    ),
    "gradients": (
        "the ranks disagree about whether a parameter has a gradient{}; give every rank a gradient "
        "for the same ones, of zeros if need be"
    ),
    "counts": "the ranks disagree about a step count{}; load the same checkpoint on all of them",
    "options": "the ranks disagree about an option{}; set it alike on all of them",
    "recipe": (
        "the ranks disagree about clip, nonfinite or monitor; give all of them the same, "
        "whatever their groups"
    ),
    "parameters": (
        "the ranks disagree about the parameters, or about their algorithms; build their "
        "optimizers alike, and name per-rank experts with partition_experts() on all of them"
    ),
}
"""Of several, the last is reported: it is likely to cause the others."""
_CODES = ["", *_FAULTS]
Topic = list[tuple[Any, Any]]
"""Values that must be alike, each with the group and the position or key that it is about."""


class Fault(NamedTuple):
    """A disagreement's place in `_CODES`, and what it is about on this rank."""

    code: int = 0
    where: str = ""


class Facts(NamedTuple):
    """What holds for the step if it holds on any rank."""

    is_real: bool
    """Whether it is more than torch.distributed.checkpoint's call to allocate."""
    in_parts: bool
    has_percentile: bool
    is_joint: bool
    has_replicas: bool
    """Whether a parameter is taken to be the same on ranks that its mesh does not span."""
    reports_norm: bool
    taken: int
    """The steps that a monitor has counted."""


def _meshes(params: Collection[Any]) -> list[Any]:
    """Those that this rank is in."""
    if {nn.Parameter, Tensor}.issuperset(map(type, params)):  # As under DDP.
        return []
    meshes = dict.fromkeys(it.device_mesh for it in params if is_dtensor(it))
    return [mesh for mesh in meshes if mesh.get_coordinate() is not None]


def _digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _deciding(value: Any) -> Any:
    """A float decides what runs only by being 0, or not."""
    if isinstance(value, tuple | list):
        return [_deciding(it) for it in value]
    if hasattr(value, "model_fields_set"):
        return _deciding(list(vars(value).values()))
    return bool(value) if isinstance(value, float) else value


class Agreement:
    """One step's. `check` is a collective, which every rank calls until `is_closed`."""

    def __init__(self, engine: Engine, groups: Sequence[Group], state: State, ranks: Ranks) -> None:
        self._engine, self._groups, self._state, self.ranks = engine, groups, state, ranks
        self._configs, self._members = engine.configs(groups), list(members(groups))
        self._teams = ranks.within_stage()
        self._span = frozenset[int]().union(*(team.ranks for team in self._teams))
        self.is_closed = self.has_same_list = False
        """Whether the last check is done; and whether it found all ranks to list the same."""
        own = (it for *_, it in self._members if id(it) not in engine.others)
        meshes = {getattr(it, "device_mesh", None) for it in own}
        self.facts = Facts(
            is_real=True,
            in_parts=False,
            has_percentile=any(it.options.percentile_clipping < 100 for it in self._configs),
            is_joint=any(it.algorithm.joint for it in self._configs),
            has_replicas=any(map(self.is_replica, meshes)),
            reports_norm=engine.reports_norm,
            taken=engine.monitor.taken(groups, state) if engine.monitor else 0,
        )
        """This rank's, until a check makes them everyone's."""
        self._assumed: dict[str, int] | None = None
        self._skips = False

    @classmethod
    def of(cls, engine: Engine, groups: Sequence[Group], state: State) -> "Agreement | None":
        """None where the step needs no other rank. It goes by the parameters that are listed."""
        if not (dist.is_available() and dist.is_initialized()):
            return None
        ranks = Ranks(_meshes(params_in(groups)), engine.partition, engine.expert_group)
        return None if ranks.is_alone else cls(engine, groups, state, ranks)

    def is_replica(self, mesh: Any) -> bool:
        """Whether ranks of the stage lie outside a tensor's mesh. A plain tensor's is None."""
        return bool(self._span) and (mesh is None or not self._span <= ranks_of_mesh(mesh))

    @property
    def compares_replicas(self) -> bool:
        """Whether the step would go wrong if those were no replicas, but per-rank experts."""
        sums = self._engine.recipe.clip.global_norm is not None or self.facts.is_joint
        return bool(self.facts.has_replicas and sums)

    def _relied_on(self) -> dict[str, int]:
        facts = self.facts
        return {
            "percentile": facts.has_percentile,
            "comparing": self.compares_replicas,
            "reporting": facts.reports_norm,
            "count": facts.taken,
        }

    def begin_early(self, *, skips: bool) -> None:
        """The step begins before the gradients are known, and relies on this rank's `facts`."""
        self._assumed, self._skips = self._relied_on(), skips

    def check(
        self,
        params: Sequence[Tensor],
        *,
        is_last: bool = True,
        is_real: bool = True,
        apart: Collection[Tensor] = (),
    ) -> None:
        """Raise on all ranks, unless they agree about these parameters, which have gradients.

        `apart` are those among them that will be stepped in later parts. Until `is_last`, only
        ranks that share their shards take part, as another stage may still wait for backward.
        """
        experts = self._engine.experts
        are_experts = {id(it) in experts for it in params if is_dtensor(it)}
        ways = dict.fromkeys(map(id, params), 1) | dict.fromkeys(map(id, apart), 2)
        fault = Fault()
        if (meshes := _meshes(experts.values())) and (is_last or True in are_experts):
            topics = self._topics(ways, is_last, of_experts=True)
            fault, _ = self._compare(Ranks(meshes).within_stage(), topics, {})
        if not (is_last or fault.code or False in are_experts):
            return
        own: dict[str, int | None] = {"fault": max(fault.code, self._overlap())}
        own |= self.facts._replace(is_real=is_real, in_parts=bool(apart))._asdict()
        own |= {"recipe": self._recipe(), **self._list(ways)}
        own |= self._assumed or dict.fromkeys(self._relied_on())
        topics = self._topics(ways, is_last, of_experts=False)
        found, ranges = self._compare(self._teams, topics, own)
        code = max(found.code, self._take(ranges))
        if (is_last or code) and self.ranks.partition is not None:
            ranges["fault"] = Range.of(code)
            code = self._take(all_reduce_ranges([self.ranks.across_stages()], ranges))
        self.is_closed = is_last
        if code:
            where = next((it.where for it in (found, fault) if it.code == code), "")
            message = _FAULTS[_CODES[code]].format(where)
            raise StepError(message + ". Nothing changed" * (not self._engine.partially_updated))

    def _take(self, ranges: dict[str, Range]) -> int:
        """Take the facts of the ranks that have been heard. Returns the code of their fault."""
        self.facts = Facts._make(ranges[name].high for name in Facts._fields)
        self.has_same_list = ranges["list"].low == ranges["list"].high >= 0
        faults = {
            "recipe": ranges["recipe"].differs,
            "gradients": self.has_same_list and ranges["having"].differs,
            "late": any(ranges[name].low < it for name, it in self._relied_on().items()),
        }
        return max(ranges["fault"].high, *(_CODES.index(name) * it for name, it in faults.items()))

    def _compare(
        self, teams: Sequence[RankGroup], topics: dict[str, Topic], numbers: dict[str, int | None]
    ) -> tuple[Fault, dict[str, Range]]:
        """The first topic in which the teams differ, and the ranges of some other numbers."""
        own = {name: _digest([value for _, value in it]) for name, it in topics.items()} | numbers
        ranges = all_reduce_ranges(teams, {name: Range.of(it) for name, it in own.items()})
        differing = [name for name in topics if ranges.pop(name).differs]
        if not differing:
            return Fault(), ranges
        name, where = differing[0], ""
        if name != "parameters":  # The lists are alike, so a second look finds the place.
            digests = {place: Range.of(_digest(it)) for place, it in topics[name]}
            each = all_reduce_ranges(teams, digests)
            if place := next(place for place, it in each.items() if it.differs):
                at, key = place
                is_option = isinstance(key, str)
                where = f"param_groups[{at}].{key}" if is_option else label(self._groups, at, key)
        return Fault(_CODES.index(name), where and f" ({where})"), ranges

    def _topics(self, ways: dict[int, int], is_last: bool, *, of_experts: bool) -> dict[str, Topic]:
        """What decides the collectives of DTensors. If the first agrees, so do the lengths."""
        experts, configs, state = self._engine.experts, self._configs, self._state
        own: list[Any] = [
            it for it in self._members if is_dtensor(it[2]) and (id(it[2]) in experts) == of_experts
        ]
        order = {at: n for n, at in enumerate(dict.fromkeys(at for at, _, _ in own))}
        listed = [(order[at], it.shape, it.dtype, it.placements) for at, _, it in own]
        types = [(configs[at].algorithm.name, *configs[at].stateful) for at in order]
        counts = [
            ((at, position), step_count(state.get(it, {})) if id(it) in ways else None)
            for at, position, it in own
        ]
        return {
            "parameters": [(None, (listed, types, self.ranks.experts is None))],
            "options": [it for at in order for it in self._options(at)],
            "gradients": [((at, position), ways.get(id(it))) for at, position, it in own]
            + [(None, (is_last, self._assumed is None) if own else None)],
            "counts": counts,
        }

    def _options(self, at: int) -> Iterator[tuple[Any, Any]]:
        """An estimate must also be the same number on all ranks."""
        group, config = self._groups[at], self._configs[at]
        kept = {key: group.get(key, start) for key, start in config.initial_state.items()}
        for key, value in (shared_options(config) | kept).items():
            is_exact = config.algorithm.joint and key not in kept
            yield (at, key), value if is_exact else _deciding(value)

    def _recipe(self) -> int:
        clip, settings = self._engine.recipe.clip, self._engine.recipe.settings
        limits = [it is not None for it in (clip.global_norm, clip.tensor_norm, clip.value)]
        nonfinite = settings.nonfinite or ("skip" if any(limits[:2]) else None)
        every = settings.monitoring and settings.monitoring.every
        return _digest((limits, clip.norm_type, "skip" if self._skips else nonfinite, every))

    def _list(self, ways: dict[int, int]) -> dict[str, int | None]:
        """Where all ranks may list the same parameters: the list, and which have a gradient.

        A rank that has gradients for its own share alone says nothing about them.
        """
        engine, params = self._engine, [param for *_, param in self._members]
        if self.ranks.experts is not None or not (engine.shares_list or any(map(is_flat, params))):
            return {"list": -1, "having": None}
        names = [group.get("param_names", len(group["params"])) for group in self._groups]
        has = [it.grad is not None for it in params]
        is_own_alone = 0 < len(ways) == sum(has) < len(has)
        tells = engine.shares_list and not (self._assumed or is_own_alone)
        return {
            "list": _digest((names, joint_keys(self._groups, self._configs))),
            "having": _digest(has) if tells else None,
        }

    def _overlap(self) -> int:
        engine, facts = self._engine, self.facts
        sums = engine.recipe.clip.global_norm or facts.is_joint or engine.monitor
        if self.ranks.partition is None or not (sums or facts.reports_norm):
            return 0
        return _CODES.index("overlap") * (len(self.ranks.across_stages().ranks & self._span) > 1)
