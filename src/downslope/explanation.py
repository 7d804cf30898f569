"""Says who updates each parameter, how, and why."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from downslope.config.routing import Route
from downslope.engine.binding import checked_layout
from downslope.engine.engine import Engine
from downslope.engine.groups import Group, label, members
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
    def of(cls, rows: Sequence[Row]) -> Self:
        """The table of these rows."""
        text = cls(table([Row._fields, *rows]))
        text.rows = tuple(rows)
        return text

    def __repr__(self) -> str:
        return str(self)


def explain(engine: Engine, groups: Sequence[Group], routes: Iterable[Route]) -> Explanation:
    """One row for each parameter."""
    configs, rows = engine.configs(groups), []
    known = {id(route.param): route for route in routes}
    for at, position, param in members(groups):
        name, config, route = label(groups, at, position), configs[at], known.get(id(param))
        role, reason = (route.role, route.reason) if route else ("", "put into its group later")
        storage, backend = "torch's own", "torch.optim"
        if not param.requires_grad:
            storage, backend = "frozen", "-"
        elif not config.algorithm.wraps:
            storage = checked_layout(config, param, name).describe()
            backend = engine.backends.name(param.device)
        algorithm = config.algorithm.name
        rows.append(
            Row(name, tuple(param.shape), role or "-", at, algorithm, storage, backend, reason)
        )
    return Explanation.of(rows)
