"""Says what each group does, and who updates each parameter, how, and why."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch.nn.parameter import is_lazy

from downslope.algorithms.options import transform_names
from downslope.config.groups import Group, GroupConfig, group_names, label, members
from downslope.engine.base import Engine
from downslope.tables import table
from downslope.validation import as_data, plain

_FROZEN = "frozen"


class Row(NamedTuple):
    """Who updates one parameter, how, and why."""

    name: str
    shape: tuple[int, ...]
    role: str
    group: int
    algorithm: str
    storage: str
    backend: str
    reason: str


class GroupRow(NamedTuple):
    """What one group does. Its frozen parameters are not counted."""

    name: str
    algorithm: str
    rate: float | None
    """The one that a schedule starts from, or None if the algorithm sets its own."""
    decay: float | None
    schedule: str
    storage: str
    """That of most of its weights."""
    tensors: int
    weights: int


class Explanation(str):
    """Printable tables of the groups and the parameters. Programs read `groups` and `rows`."""

    rows: tuple[Row, ...]
    groups: tuple[GroupRow, ...]
    summary: str
    """The text without the table of parameters."""

    @classmethod
    def of(
        cls, rows: Sequence[Row], notes: Sequence[str] = (), groups: Sequence[GroupRow] = ()
    ) -> Self:
        """The tables of these groups and rows, with any notes below them."""
        frozen = [row for row in rows if row.storage == _FROZEN]
        active = [group for group in groups if group.tensors] or groups
        lines = [table([("group", *GroupRow._fields[1:]), *map(_cells, active)])]
        if frozen:
            tensors = f"{len(frozen):,} tensor{'s' * (len(frozen) > 1)}"
            lines.append(f"Frozen: {tensors} with {_weights(frozen):,} weights.")
        trained = table([Row._fields, *(row for row in rows if row.storage != _FROZEN)])
        text = cls("\n\n".join(["\n".join(lines), trained, *notes]))
        text.rows, text.groups = tuple(rows), tuple(groups)
        text.summary = "\n\n".join(["\n".join(lines), *notes])
        return text

    def __repr__(self) -> str:
        return str(self)


def _weights(rows: Sequence[Row]) -> int:
    return sum(math.prod(row.shape) for row in rows)


def _cells(group: GroupRow) -> GroupRow:
    numbers: dict[str, Any] = {
        "rate": "its own" if group.rate is None else f"{group.rate:.4g}",
        "decay": "-" if group.decay is None else f"{group.decay:.4g}",
        "weights": f"{group.weights:,}",
    }
    return group._replace(**numbers)


def _in_words(data: Any) -> str:
    """Part of a recipe on one line, as in `cosine (warmup (steps 100))`."""
    if isinstance(data, list | tuple):
        return f"[{', '.join(map(_in_words, data))}]"
    if not isinstance(data, Mapping):
        return f"{data:g}" if isinstance(data, float) else str(data)
    options = ", ".join(f"{key} {_in_words(it)}" for key, it in data.items() if key != "type")
    return " ".join(filter(None, [data.get("type"), options and f"({options})"]))


def _group_row(engine: Engine, name: str, group: Group, rows: Sequence[Row]) -> GroupRow:
    storages = Counter[str]()
    for row in rows:
        storages[row.storage] += math.prod(row.shape)
    schedule = engine.scheduler.schedule_of(group)
    options = engine.scheduler.option_schedules_of(group)
    schedules = [_in_words(as_data(schedule))] if schedule else []
    schedules += [f"{key}: {_in_words(it.data)}" for key, it in options.items()]
    return GroupRow(
        name,
        group["type"],
        engine.scheduler.base_rate(group) if schedule else plain(group.get("lr")),
        plain(group.get("weight_decay")),
        "; ".join(schedules) or "-",
        max(storages, key=storages.__getitem__, default="-"),
        len(rows),
        _weights(rows),
    )


def _transforms(names: Sequence[str], configs: Sequence[GroupConfig]) -> list[str]:
    """A note with a line for each transform that is on, and where."""
    places: dict[str, list[str]] = {}
    for name, config in zip(names, configs, strict=True):
        for key in transform_names(type(config.options)):
            if value := getattr(config.options, key):
                words = "" if value is True else _in_words(as_data(value))
                places.setdefault(f"{key} {words}".strip(), []).append(name)
    lines = [
        f"{what}: {'all groups' if len(where) == len(names) else ', '.join(where)}"
        for what, where in places.items()
    ]
    return ["\n".join(lines)] if lines else []


def explain(
    engine: Engine,
    groups: Sequence[Group],
    routes: Mapping[int, tuple[str, str]],
    notes: Sequence[str] = (),
) -> Explanation:
    """`routes` has each parameter's role and the reason for its group, by `id`."""
    configs, rows = engine.configs(groups), []
    trained: list[list[Row]] = [[] for _ in groups]
    for at, position, param in members(groups):
        name, algorithm = label(groups, at, position), configs[at].algorithm.name
        role, reason = routes.get(id(param), ("", "put into its group later"))
        if is_lazy(param):
            shape, storage, backend = tuple[int, ...](), "no shape yet", "-"
        else:
            shape, storage, backend = tuple(param.shape), _FROZEN, "-"
            if param.requires_grad:
                backend = engine.backends.name(engine.device_for(param.device))
                storage, backend = engine.entries.describe(configs[at], param, name, backend)
        rows.append(Row(name, shape, role or "-", at, algorithm, storage, backend, reason))
        trained[at] += [rows[-1]] * (storage != _FROZEN)
    each = zip(group_names(groups), groups, trained, strict=True)
    notes = [*_transforms(group_names(groups), configs), *notes, *engine.notes()]
    return Explanation.of(rows, notes, [_group_row(engine, *it) for it in each])
