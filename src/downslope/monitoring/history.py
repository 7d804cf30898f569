"""The last monitored steps. Their sums stay on the device until someone reads them."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from downslope.backends import transfers
from downslope.config.settings import Monitoring
from downslope.errors import ConfigError
from downslope.monitoring.roster import Roster
from downslope.monitoring.spikes import WINDOW, find_spike
from downslope.monitoring.stats import Norms, Stats

ABSENT = -1.0
"""In place of the weight's squares, for a parameter that had no gradient."""


@dataclass(eq=False)
class MonitoredStep:
    """The sums of squares of one step: a sample of the run."""

    step: int
    roster: Roster
    members: NDArray[np.intp]
    """Where each column of `squares` stands in the roster."""
    squares: Any
    """A row each for the gradients, the weights and the updates."""
    loss_scale: float

    def norms(self, roster: Roster) -> NDArray[np.float64]:
        """Those rows as norms, once fetched, with a column for each of a roster's parameters."""
        norms = np.full((3, len(self.roster.names) + 1), np.nan)
        with np.errstate(invalid="ignore"):
            norms[:, self.members] = (
                np.where(self.squares[1] == ABSENT, np.nan, self.squares) ** 0.5
            )
        norms[0] /= self.loss_scale
        if roster is self.roster:
            return norms[:, :-1]
        own = {name: at for at, name in enumerate(self.roster.names)}
        return norms[:, [own.get(name, -1) for name in roster.names]]

    def present(self) -> NDArray[np.intp]:
        """Where the parameters that had a gradient stand in the roster, in order."""
        return np.sort(self.members[self.squares[1] != ABSENT])


def _fetch(samples: Sequence[MonitoredStep]) -> None:
    for sample, squares in zip(
        samples, transfers.fetch([it.squares for it in samples]), strict=True
    ):
        sample.squares = squares


class Recorder:
    """Keeps `history` samples, and the few before them that a spike is measured against."""

    def __init__(self, settings: Monitoring) -> None:
        self.settings = settings
        self.samples = deque[MonitoredStep](maxlen=settings.history + WINDOW)
        self.skips = deque[tuple[int, str | None]](maxlen=settings.history)
        self.logged = 0
        """The last step that a trainer has logged."""

    def most_bytes(self, tensors: int) -> int:
        """What the samples of so many tensors grow to: three sums and an index for each."""
        return 32 * tensors * (self.settings.history + WINDOW)

    def _windows(self, count: int) -> list[list[MonitoredStep]]:
        """Each of the last so many samples, fetched, at the end of those that precede it."""
        _fetch(recent := list(islice(reversed(self.samples), WINDOW + count))[::-1])
        ends = range(max(0, len(recent) - count) + 1, len(recent) + 1)
        return [recent[max(0, end - WINDOW - 1) : end] for end in ends]

    def culprit(self) -> str | None:
        """The parameter behind a spike in the last sample, if it has one."""
        return _culprit(self._windows(1)[0], self.settings.spike)

    def stats(self) -> Stats:
        """The norms of the last sample."""
        return _stats(self._windows(1)[0], self.settings.spike) if self.samples else Stats()

    def history(self) -> "History":
        """The norms of all samples that are kept."""
        samples = self.samples
        stats = [_stats(it, self.settings.spike) for it in self._windows(self.settings.history)]
        start = samples[-len(stats) - 1].step if len(stats) < len(samples) else 0
        listed = samples[-1].roster.names if samples else []
        return History(
            stats, [it for it in self.skips if it[0] > start], listed, self.settings.every
        )

    def count_spikes(self, *, after: int) -> int:
        """The spikes among the kept samples of later steps."""
        count = min(self.settings.history, sum(it.step > after for it in self.samples))
        return sum(bool(_culprit(it, self.settings.spike)) for it in self._windows(count))


def require(recorder: Recorder | None) -> Recorder:
    """The recorder, or an error if monitoring is off."""
    if recorder is None:
        raise ConfigError.at("monitor", "is off; give monitor: true, or monitor: {every: 50}")
    return recorder


def _culprit(window: Sequence[MonitoredStep], factor: float) -> str | None:
    roster, present = window[-1].roster, window[-1].present()
    norms = np.stack([it.norms(roster) for it in window])[:, :, present]
    found = find_spike(norms[-1], norms[:-1], factor)
    return None if found is None else roster.names[present[found]]


def _stats(window: Sequence[MonitoredStep], factor: float) -> Stats:
    last = window[-1]
    names, rows = last.roster.names, last.norms(last.roster).T.tolist()
    norms = {names[at]: Norms.of(*rows[at]) for at in last.present().tolist()}
    groups = dict(zip(names, last.roster.groups, strict=True))
    return Stats(norms, groups, last.step, _culprit(window, factor))


class History(Sequence[Stats]):
    """The `Stats` of the last monitored steps, oldest first."""

    def __init__(
        self,
        stats: list[Stats],
        skips: list[tuple[int, str | None]],
        order: Sequence[str],
        every: int,
    ) -> None:
        self._stats, self.every = stats, every
        seen = dict.fromkeys(name for it in stats for name in it)
        self.names = [name for name in dict.fromkeys([*order, *seen]) if name in seen]
        """The parameters that had a gradient in any of them, in the order of the model."""
        self.spikes = [(it.step, it.culprit) for it in stats if it.culprit]
        """The number and the culprit of each step with a spike."""
        self.skips = skips
        """For each skipped step, the number that it would have had, and its culprit."""

    def __len__(self) -> int:
        return len(self._stats)

    @overload
    def __getitem__(self, at: int) -> Stats: ...

    @overload
    def __getitem__(self, at: slice) -> list[Stats]: ...

    def __getitem__(self, at: int | slice) -> Stats | list[Stats]:
        return self._stats[at]

    def records(self) -> list[dict[str, Any]]:
        """A plain dict for each step and parameter."""
        return [record for stats in self for record in stats.records()]

    def events(self) -> list[tuple[int, str, str | None]]:
        """The step, `"skip"` or `"spike"`, and the culprit of each, in the order of time."""
        events = [(step, "skip", name) for step, name in self.skips]
        events += [(step, "spike", name) for step, name in self.spikes]
        return sorted(events, key=lambda event: event[0])

    def __repr__(self) -> str:
        span = f", from {self[0].step} to {self[-1].step}" if self else ""
        lines = (
            f"Step {step}: {kind} at {name or 'no one parameter'}"
            for step, kind, name in self.events()
        )
        return "\n".join([f"Monitored steps: {len(self)}{span}", *lines])
