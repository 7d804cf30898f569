"""Reads parameter groups, which users and schedulers may edit between any two steps."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from itertools import compress, starmap
from operator import iadd, is_not, itemgetter, ne
from typing import Any, get_args

import numpy as np
from torch import Tensor

from downslope.algorithms.declared import (
    scalars_of,
    stateful_transforms,
    transforms_group_state,
)
from downslope.algorithms.options import TRANSFORMS, Options, transform_option
from downslope.algorithms.registry import ALGORITHMS
from downslope.config.transforms import check_cautious_decay, check_one_average, users_keys
from downslope.errors import ConfigError, Path, choices
from downslope.ir.tracing import Values
from downslope.schedules.bound import STEP
from downslope.transforms.decay import DecayMode
from downslope.validation import validate, with_floats

Group = dict[str, Any]
State = dict[Tensor, dict[str, Any]]
Place = tuple[int, int]
"""A group's number, and a position in its `params`."""
_DECAY_MODES = get_args(DecayMode)
_IMMUTABLE = {type(None), bool, int, float, str}


def _is_immutable(value: object) -> bool:
    return type(value) in _IMMUTABLE or (type(value) is tuple and all(map(_is_immutable, value)))


def _is_flat_dict(value: object) -> bool:
    return type(value) is dict and all(map(_is_immutable, value.values()))


@lru_cache(256)
def _view(
    options: type[Options], held: frozenset[Any]
) -> tuple[list[str], list[str], Callable[[Mapping[str, Any]], Any]]:
    """Of the keys that matter, those that a group has and those that it lacks; and what reads the
    former into a tuple."""
    keys = dict.fromkeys(("type", "momentum", *options.model_fields))
    present = ["type", *(key for key in keys if key in held)]  # Of one key, it would give no tuple.
    return present, [key for key in keys if key not in held], itemgetter(*present)


class GroupConfig:
    """The algorithm and the checked options that a group held at one moment.

    torch's schedulers that cycle momentum write one key to all groups. In a mixture of algorithms
    that is `momentum`, which then stands for the first beta of a group that has betas.
    """

    def __init__(
        self,
        group: Mapping[str, Any],
        path: Path,
        *,
        mixture: bool = False,
        on_host: bool = False,
        ours: Container[str] = (),
    ) -> None:
        self.on_host = on_host
        """Whether the state lies on the host and is stepped there, wherever the parameters are."""
        if "type" not in group:
            message = "is missing; add groups with add_param_group(), which fills in every option"
            raise ConfigError.at((*path, "type"), message)
        if not isinstance(name := group.get("type"), str) or name not in ALGORITHMS:
            raise ConfigError.at((*path, "type"), f"got {name!r}. {choices(name, ALGORITHMS)}")
        self.algorithm = algorithm = ALGORITHMS[name]
        fields = algorithm.options.model_fields
        self.users_keys = users_keys(group, algorithm.options, path, ours)
        stated = {key: group[key] for key in fields if key in group and key not in self.users_keys}
        cycled = mixture and "max_momentum" in group and "momentum" in group
        if cycled and "momentum" not in fields and isinstance(stated.get("betas"), tuple | list):
            stated["betas"] = (group["momentum"], *stated["betas"][1:])
        self._keys, self._absent, self._look = _view(algorithm.options, frozenset(group))
        options = validate(algorithm.options, stated, path)
        check_cautious_decay(algorithm, options, path)
        check_one_average(algorithm, options, path)
        self.stateful = stateful = stateful_transforms(options)
        """The transforms with state that are on, by their options' names."""
        self.added_slots = {k: x for it in stateful.values() for k, x in it.slots().items()}
        self.added_group_state = transforms_group_state(options)
        self.scalars = scalars_of(algorithm, options)
        self.modes = next((it.modes for it in stateful.values()), algorithm.modes_for(options))
        """The rules to evaluation weights and back, if it takes rules."""
        self.moved: set[str] = set()
        """The configs that come from `updated` share this set, and differ only in these options."""
        self._values: Values | None = Values.of(vars(options))
        self._flags = self._values.flags
        self._flags += tuple((name, it.transform()) for name, it in stateful.items())
        self.options, self._seen = options, self._look(group)
        self.initial_state = self._initial_state()
        self.decays, self.decay_mode = _, mode = self._decay()
        if mode not in _DECAY_MODES:
            modes = ", ".join(_DECAY_MODES)
            raise TypeError(f"{algorithm.name}'s decay_mode gave {mode!r}; expected {modes}")
        self.kernel_key = self.decays, mode, self._flags
        """Groups that agree in this differ only in the numbers that kernels take as arguments."""
        self._mappings = [(it, dict(it)) for it in self._seen if _is_flat_dict(it)]
        """Options that may be edited in place, with what they held."""
        fixed = (_is_immutable(it) or _is_flat_dict(it) for it in self._seen)
        self._is_frozen = not cycled and all(fixed)

    def _initial_state(self) -> dict[str, Any]:
        own = self.algorithm.init_group_state(self.options)
        return own | self.added_group_state if self.stateful else own

    def _decay(self) -> tuple[bool, DecayMode]:
        options = self.options
        return bool(options.__dict__.get("weight_decay")), self.algorithm.decay_mode(options)

    @property
    def values(self) -> Values:
        """The options as a rule sees them."""
        if self._values is None:
            self._values = Values.of(vars(self.options))
        return self._values

    def updated(self, group: Group) -> "GroupConfig | None":
        """The group's config now, if at most some numbers have moved, as under a schedule."""
        if not self._is_frozen or (self._mappings and any(starmap(ne, self._mappings))):
            return None
        try:
            seen = self._look(group)
        except KeyError:
            return None
        if not group.keys().isdisjoint(self._absent):
            return None
        if not (changed := list(compress(self._keys, map(is_not, seen, self._seen)))):
            return self
        if (options := with_floats(self.options, changed, group)) is None:
            return None
        new = object.__new__(GroupConfig)
        new.__dict__ = self.__dict__ | {"options": options, "_seen": seen, "_values": None}
        if (initial_state := new._initial_state()) != self.initial_state:
            new.initial_state = initial_state
        self.moved.update(changed)
        return new if new._decay() == (self.decays, self.decay_mode) else None

    @property
    def holds_gradients(self) -> str | None:
        """If the gradients are needed until the end of the step, what to change."""
        algorithm, options = self.algorithm, self.options
        waits = transform_option(options, "cautious") and algorithm.updates_last(options)
        remedies = algorithm.holds_gradients(options), "turn cautious off" if waits else None
        return ", and ".join(filter(None, remedies)) or None


def read_configs(
    groups: Sequence[Group],
    earlier: Sequence[GroupConfig] = (),
    *,
    mixture: bool = False,
    on_host: bool = False,
) -> list[GroupConfig]:
    """Each group's config. Only what differs from `earlier` is checked again."""
    return [
        (at < len(earlier) and earlier[at].updated(group))
        or GroupConfig(
            group, ("param_groups", at), mixture=mixture, on_host=on_host, ours=_on(earlier, at)
        )
        for at, group in enumerate(groups)
    ]


def _on(configs: Sequence[GroupConfig], at: int) -> list[str]:
    """The transforms that a group had turned on."""
    return [
        it for it in TRANSFORMS if at < len(configs) and transform_option(configs[at].options, it)
    ]


def entries_in(state: State) -> list[Mapping[str, Any]]:
    """The parameters' entries that hold anything. Wrappers keep other things in the state too."""
    return [entry for key, entry in state.items() if isinstance(key, Tensor) and entry]


def step_count(entry: Mapping[str, Any]) -> int:
    """An entry's `step`. An unusable one counts as 1, until the check of the entry refuses it."""
    try:
        return int(count) if (count := entry.get("step")) is not None else 0
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return 1


def steps_taken(groups: Sequence[Group], state: State) -> int:
    """By the schedules, or else by the state."""
    counts = [group[STEP] for group in groups if STEP in group]
    counts = counts or list(map(step_count, entries_in(state)))
    return int(max(counts, default=0))


def identity(objects: Collection[object]) -> bytes:
    """The `id` of each object, in a form that is quick to make and to compare."""
    return np.fromiter(objects, object, len(objects)).tobytes()


def ids_in(packed: bytes) -> list[int]:
    """The reverse of `identity`."""
    return memoryview(packed).cast("P").tolist()


def group_names(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """What reports and logs call each group: its `name`, or else its number."""
    return [str(group.get("name") or f"group {at}") for at, group in enumerate(groups)]


def label(groups: Sequence[Mapping[str, Any]], at: int, position: int) -> str:
    """What messages call a parameter: its name, or else its place."""
    names = groups[at].get("param_names", ())
    if len(names) == len(groups[at]["params"]):
        return str(names[position])
    return f"param_groups[{at}].params[{position}]"


def params_in(groups: Sequence[Group]) -> list[Tensor]:
    """The groups' parameters in one list. It is quicker than `members`, and keeps any repeats."""
    return reduce(iadd, map(itemgetter("params"), groups), [])


def members(groups: Sequence[Group]) -> Iterator[tuple[int, int, Tensor]]:
    """Group number, position and parameter. One that is listed twice comes once."""
    seen: set[int] = set()
    for at, group in enumerate(groups):
        for position, param in enumerate(group["params"]):
            if id(param) not in seen:
                seen.add(id(param))
                yield at, position, param
