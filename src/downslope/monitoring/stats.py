"""The norms of one monitored step, as users read them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self

from downslope.tables import table

NormName = Literal["grad_norm", "weight_norm", "update_norm", "update_ratio"]


class Norms(NamedTuple):
    """The L2 norms of a whole tensor, or of a group's tensors together."""

    grad_norm: float
    """Before any clipping, and without a loss scale."""
    weight_norm: float
    """After the step."""
    update_norm: float
    """Of the change of the weights, with their decay."""
    update_ratio: float
    """`update_norm` over `weight_norm`."""

    @classmethod
    def of(cls, grad: float, weight: float, update: float) -> Self:
        """These norms, with their ratio."""
        return cls(
            grad, weight, update, update / weight if weight else update and update * math.inf
        )

    @classmethod
    def joined(cls, parts: Iterable["Norms"]) -> Self:
        """The norms of several tensors together."""
        grads, weights, updates, _ = zip(*parts, strict=True)
        return cls.of(math.hypot(*grads), math.hypot(*weights), math.hypot(*updates))


class Stats(dict[str, Norms]):
    """The `Norms` of each parameter that had a gradient, by name. It prints as a table."""

    def __init__(
        self,
        norms: Mapping[str, Norms] = {},
        group_of: Mapping[str, str] = {},
        step: int = 0,
        culprit: str | None = None,
    ) -> None:
        super().__init__(norms)
        self._group_of = group_of
        self.step = step
        """The step's number, from 1, or 0 if none has been monitored yet."""
        self.culprit = culprit
        """The parameter behind a spike in this step, or None."""

    @property
    def groups(self) -> dict[str, Norms]:
        """The norms of each parameter group, by its name in `explain()`."""
        parts: dict[str, list[Norms]] = {}
        for name, norms in self.items():
            parts.setdefault(self._group_of[name], []).append(norms)
        return {group: Norms.joined(each) for group, each in parts.items()}

    def records(self) -> list[dict[str, Any]]:
        """A plain dict for each parameter, for pandas, `csv` or `json`."""
        return [
            {"step": self.step, "name": name, "group": self._group_of[name], **norms._asdict()}
            for name, norms in self.items()
        ]

    def __repr__(self) -> str:
        if not self.step:
            return "No step has been monitored yet."
        rows = [
            (name, self._group_of[name], *(f"{x:.3e}" for x in norms))
            for name, norms in self.items()
        ]
        title = f"Step {self.step}" + f", with a spike at {self.culprit}" * bool(self.culprit)
        return f"{title}\n{table([('parameter', 'group', *Norms._fields), *rows])}"
