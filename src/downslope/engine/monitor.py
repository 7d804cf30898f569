"""Says which steps are monitored, and joins the sums of their batches, shards and ranks."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import maths_of
from downslope.config.groups import Group, Place, State, members, steps_taken
from downslope.config.settings import Monitoring
from downslope.distributed.collectives import Ranks, from_all_shards
from downslope.distributed.sharding import Sharding, is_flat, local
from downslope.monitoring.history import ABSENT, Recorder, Sample
from downslope.monitoring.roster import Roster
from downslope.transforms.statistics import SQUARES

Part = tuple[NDArray[np.intp], Sharding | None, dict[str, Any]]
"""A batch's rows in the table of bindings, its sharding, and its sums."""


class Monitor(Recorder):
    """One optimizer's. It counts the steps itself, from where the state stands at its first."""

    def __init__(self, settings: Monitoring) -> None:
        super().__init__(settings)
        self._taken: int | None = None
        self._places: Sequence[Place] | None = None

    def _next(self, groups: Sequence[Group], state: State, partition: Any) -> int:
        if self._taken is None:  # A rank of a partition may have no state.
            self._taken = max(Ranks([], partition).each(steps_taken(groups, state)))
        return self._taken + 1

    def is_due(self, groups: Sequence[Group], state: State, partition: Any) -> bool:
        """Whether the step that begins is monitored."""
        return self._next(groups, state, partition) % self.settings.every == 0

    def note(self) -> str:
        """What `explain()` says."""
        settings = self.settings
        steps = "every step" if settings.every == 1 else f"one step in {settings.every}"
        return (
            f"monitor: each tensor's norms are recorded at {steps}, and the last "
            f"{settings.history} are kept. A spike is {settings.spike:g} times the usual gradient."
        )

    def note_skip(self, groups: Sequence[Group], state: State, culprit: str | None) -> None:
        """A step was skipped, perhaps on this rank alone."""
        taken = steps_taken(groups, state) if self._taken is None else self._taken
        self.skips.append((taken + 1, culprit))

    def count(self) -> int:
        """A step has ended. Returns its number."""
        assert self._taken is not None
        self._taken += 1
        return self._taken

    def follow(
        self, places: Sequence[Place], groups: Sequence[Group], listed: Iterable[str]
    ) -> None:
        """Take the place of each row of the bindings, which are new whenever the groups change."""
        if places is not self._places:
            self._places, self._roster = places, Roster.of(groups, listed)
            order = {place: at for at, place in enumerate(self._roster.places)}
            self._members = np.array([order[place] for place in places], np.intp)
            params = [param for _, _, param in members(groups)]
            self._device = local(params[0]).device if params else torch.device("cpu")
            self._is_flat = any(map(is_flat, params))

    def record(
        self, step: int, parts: Sequence[Part], loss_scale: float, ranks: Ranks, shares_list: bool
    ) -> None:
        """`shares_list` says that the ranks of the partition list the same parameters."""
        rows, squares = _joined(parts)
        columns = self._members[rows]
        if ranks.partition is not None and (shares_list or self._is_flat):
            columns, squares = (
                np.arange(len(self._roster.names)),
                self._pool(columns, squares, ranks),
            )
        self.samples.append(Sample(step, self._roster, columns, squares, loss_scale))

    def _pool(self, columns: NDArray[np.intp], squares: Any, ranks: Ranks) -> Any:
        """The sums of all ranks, for all parameters."""
        device = squares.device if isinstance(squares, Tensor) else self._device
        own, where = transfers.upload(squares, device), transfers.upload(columns, device)
        table = own.new_zeros(4, len(self._roster.names))
        table.index_copy_(1, where, torch.cat([own, own.new_ones(1, len(columns))]))
        total = ranks.numbers(table).sum(0)
        return torch.where(total[3] > 0, total[:3], ABSENT)


def _joined(parts: Sequence[Part]) -> tuple[NDArray[np.intp], Any]:
    """The rows of all parts, and a table of their whole tensors' sums."""
    if not parts:
        return np.zeros(0, np.intp), np.zeros((3, 0))
    items = [(sharding, sums[name]) for name in SQUARES for _, sharding, sums in parts]
    arrays = [sums for _, sums in items]
    if any(sharding for _, sharding, _ in parts):
        arrays = [table.sum(0) for table in from_all_shards(items)]
    if Tensor in map(type, arrays):
        arrays = transfers.together(arrays)
    rows = np.concatenate([rows for rows, _, _ in parts]) if len(parts) > 1 else parts[0][0]
    return rows, maths_of(arrays[0]).concatenate(arrays).reshape(3, -1)
