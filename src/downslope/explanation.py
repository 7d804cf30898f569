"""Says who updates each parameter, how, and why."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from torch.nn.parameter import is_lazy

from downslope.config.groups import Group, label, members
from downslope.engine.base import Engine
from downslope.tables import table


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


class Explanation(str):
    """A printable table, whose `rows` are there for programs."""

    rows: tuple[Row, ...]

    @classmethod
    def of(cls, rows: Sequence[Row], notes: Sequence[str] = ()) -> Self:
        """The table of these rows, with any notes below it."""
        text = cls("\n\n".join([table([Row._fields, *rows]), *notes]))
        text.rows = tuple(rows)
        return text

    def __repr__(self) -> str:
        return str(self)


def explain(
    engine: Engine,
    groups: Sequence[Group],
    routes: Mapping[int, tuple[str, str]],
    notes: Sequence[str] = (),
) -> Explanation:
    """One row for each parameter. `routes` has its role and the reason for its group, by `id`."""
    configs, rows = engine.configs(groups), []
    for at, position, param in members(groups):
        name, algorithm = label(groups, at, position), configs[at].algorithm.name
        role, reason = routes.get(id(param), ("", "put into its group later"))
        if is_lazy(param):
            shape, storage, backend = tuple[int, ...](), "no shape yet", "-"
        else:
            shape, storage, backend = tuple(param.shape), "frozen", "-"
            if param.requires_grad:
                backend = engine.backends.name(param.device)
                storage, backend = engine.entries.describe(configs[at], param, name, backend)
        rows.append(Row(name, shape, role or "-", at, algorithm, storage, backend, reason))
    return Explanation.of(rows, [*notes, *engine.notes()])
