"""Says which steps are monitored, and joins the sums of their batches, shards and ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import maths_of
from downslope.config.groups import Group, Place, State, steps_taken
from downslope.config.settings import Monitoring
from downslope.distributed.collectives import Ranks, all_gather_by_shard
from downslope.distributed.sharding import Sharding, local
from downslope.engine.rosters import Listing, whole_roster
from downslope.monitoring.history import ABSENT, MonitoredStep, Recorder
from downslope.transforms.statistics import SQUARES

Part = tuple[NDArray[np.intp], Sharding | None, dict[str, Any]]
"""A batch's rows in the table of bindings, its sharding, and its sums."""


class Monitor(Recorder):
    """One optimizer's. It counts the steps itself, from where the state stands at its first."""

    def __init__(self, settings: Monitoring) -> None:
        super().__init__(settings)
        self._taken: int | None = None
        self._places: Sequence[Place] | None = None
        self._is_whole = True

    def taken(self, groups: Sequence[Group], state: State) -> int:
        """The steps so far, as this rank sees it."""
        return steps_taken(groups, state) if self._taken is None else self._taken

    def is_due(self, groups: Sequence[Group], state: State, agreed: int | None) -> bool:
        """Whether the step that begins is monitored. Ranks go by the count that they `agreed`."""
        self._taken = self.taken(groups, state) if agreed is None else agreed
        return (self._taken + 1) % self.settings.every == 0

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
        self.skips.append((self.taken(groups, state) + 1, culprit))

    def count(self) -> int:
        """A step has ended. Returns its number."""
        assert self._taken is not None
        self._taken += 1
        return self._taken

    def follow(self, places: Sequence[Place], listing: Listing, ranks: Ranks) -> None:
        """Take the place of each row of the bindings, which are new whenever the groups change."""
        is_stale = places is not self._places or listing.is_whole != self._is_whole
        if is_stale if listing.is_whole else ranks.any(is_stale):
            self._places, self._is_whole = places, listing.is_whole
            self._roster, order = whole_roster(listing, ranks)
            self._members = np.array([order[place] for place in places], np.intp)
            params = [listing.groups[at]["params"][position] for at, position in places]
            self._device = local(params[0]).device if params else torch.device("cpu")
            is_first = ranks.experts is None or torch.distributed.get_rank(ranks.experts) == 0
            self._adds = np.array([is_first or id(it) in listing.experts for it in params], bool)
            """Whether this rank adds a row's sums to those of the others."""

    def record(self, step: int, parts: Sequence[Part], loss_scale: float, ranks: Ranks) -> None:
        """Keep the sums of the whole model."""
        rows, squares = _joined(parts)
        columns = self._members[rows]
        if ranks.is_split:
            columns, squares = np.arange(len(self._roster.names)), self._pool(rows, squares, ranks)
        self.samples.append(MonitoredStep(step, self._roster, columns, squares, loss_scale))

    def _pool(self, rows: NDArray[np.intp], squares: Any, ranks: Ranks) -> Any:
        """The sums of all ranks, for all parameters."""
        device = squares.device if isinstance(squares, Tensor) else self._device
        own = transfers.upload(squares, device).double()
        own = torch.cat([own, own.new_ones(1, len(rows))])
        own = own.where(transfers.upload(self._adds[rows], device), 0)
        table = own.new_zeros(4, len(self._roster.names))
        table.index_copy_(1, transfers.upload(self._members[rows], device), own)
        total = ranks.add_up(table)
        return torch.where(total[3] > 0, total[:3], ABSENT)


def _joined(parts: Sequence[Part]) -> tuple[NDArray[np.intp], Any]:
    """The rows of all parts, and a table of their whole tensors' sums."""
    if not parts:
        return np.zeros(0, np.intp), np.zeros((3, 0))
    items = [(sharding, sums[name]) for name in SQUARES for _, sharding, sums in parts]
    arrays = [sums for _, sums in items]
    if any(sharding for _, sharding, _ in parts):
        arrays = [table.sum(0) for table in all_gather_by_shard(items)]
    if Tensor in map(type, arrays):
        arrays = transfers.together(arrays)
    rows = np.concatenate([rows for rows, _, _ in parts]) if len(parts) > 1 else parts[0][0]
    return rows, maths_of(arrays[0]).concatenate(arrays).reshape(3, -1)
