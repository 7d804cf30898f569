"""The runs of a comparison, and the ranking that follows from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median
from typing import Any

from downslope.config.recipe import Recipe
from downslope.tables import table
from downslope.tools.compare.runs import Run


@dataclass(frozen=True)
class Entry:
    """One recipe at one rate, over the seeds."""

    runs: Sequence[Run]

    @property
    def name(self) -> str:
        """The recipe's name."""
        return self.runs[0].name

    @property
    def factor(self) -> float:
        """What its rates were multiplied by."""
        return self.runs[0].factor

    @property
    def recipe(self) -> Recipe:
        """The recipe with those rates."""
        return Recipe.load(self.runs[0].recipe)

    @property
    def failure(self) -> str | None:
        """Why one of its runs stopped early."""
        return next((run.failure for run in self.runs if run.failure), None)

    @property
    def loss(self) -> float:
        """The mean final held-out loss, which is infinite if a run stopped early."""
        return math.inf if self.failure else self.curve("losses")[-1]

    @property
    def spread(self) -> float:
        """The distance between the best and the worst seed."""
        finals = [run.losses[-1] for run in self.runs if not run.failure]
        return max(finals, default=0) - min(finals, default=0)

    @property
    def step_ms(self) -> float:
        """The time of the optimizer's step."""
        return median(run.step_ms for run in self.runs)

    @property
    def state_bytes(self) -> int:
        """The size of the optimizer's state."""
        return self.runs[0].state_bytes

    @property
    def peak_bytes(self) -> int:
        """Of weights, gradients, state and scratch, without activations."""
        return self.runs[0].peak_bytes

    def curve(self, key: str) -> list[float]:
        """The mean of one of the runs' lists, such as `losses`, as far as all runs came."""
        return [mean(values) for values in zip(*(getattr(r, key) for r in self.runs), strict=False)]


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. Printing it gives a table."""

    steps: int
    planned: int
    """The number of runs, had none been interrupted."""
    runs: Sequence[Run]

    def sweeps(self) -> dict[str, list[Entry]]:
        """Each recipe's entries, by rising rate. Only seeds that all entries have are counted."""
        grouped: dict[str, dict[float, list[Run]]] = {}
        for run in self.runs:
            grouped.setdefault(run.name, {}).setdefault(run.factor, []).append(run)
        seeds = min((len(runs) for rates in grouped.values() for runs in rates.values()), default=0)
        return {
            name: [Entry(rates[factor][:seeds]) for factor in sorted(rates)]
            for name, rates in grouped.items()
        }

    def ranking(self) -> list[Entry]:
        """Each recipe at its best rate, the lowest loss first."""
        best = (min(sweep, key=lambda entry: entry.loss) for sweep in self.sweeps().values())
        return sorted(best, key=lambda entry: entry.loss)

    @property
    def winner(self) -> Recipe | None:
        """The best recipe at its best rate, or None if no run finished."""
        return next((entry.recipe for entry in self.ranking() if not entry.failure), None)

    def note(self, best: Entry) -> str:
        """What to know about a recipe's best entry."""
        factors = [entry.factor for entry in self.sweeps()[best.name]]
        notes = []
        if len(factors) > 1 and best.factor in (factors[0], factors[-1]):
            notes.append(
                f"a {'lower' if best.factor == factors[0] else 'higher'} rate may do better"
            )
        if len(best.runs) > 1 and not best.spread:
            notes.append("the seed changes nothing: shuffle the data, or give a model function")
        return best.failure or "; ".join(notes)

    def rows(self) -> list[list[Any]]:
        """The ranking as text, under a header."""
        header = ["recipe", "rate", "held-out loss", "seeds' spread", "seconds", "step, ms"]
        rows = [[*header, "state, MB", "peak, MB", "training loss", "peak rates", "note"]]
        for best in self.ranking():
            results = f"{best.loss:.4f}", f"{best.spread:.4f}" if len(best.runs) > 1 else "-"
            seconds = f"{max(best.curve('seconds'), default=0):.1f}"
            costs = f"{best.step_ms:.2f}", f"{best.state_bytes / 1e6:.2f}"
            cells = ["-"] * 3 if best.failure else [*results, seconds]
            training = [] if best.failure else best.curve("training_losses")
            # A run from an older JSON file lacks these.
            peak = f"{best.peak_bytes / 1e6:.2f}" if best.peak_bytes else "-"
            seen = peak, f"{training[-1]:.4f}" if training else "-", best.runs[0].real_rates
            rows.append([best.name, best.runs[0].rate, *cells, *costs, *seen, self.note(best)])
        return rows

    def __str__(self) -> str:
        return table(self.rows())
