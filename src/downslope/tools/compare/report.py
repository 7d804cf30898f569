"""A comparison as one HTML page, with no scripts and nothing to fetch."""

import io
import math
from importlib.resources import files
from itertools import cycle, product
from pathlib import Path
from typing import Any

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from downslope.config.files import write_file
from downslope.tools.compare.comparison import Comparison, Entry

_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"
_DASHES = "solid", "dashed", "dotted"


class _Charts:
    """Each recipe keeps its colour in all of them."""

    def __init__(self, comparison: Comparison) -> None:
        self._sweeps, self._ranking = comparison.sweeps(), comparison.ranking()
        looks = cycle({"linestyle": dash, "color": c} for dash, c in product(_DASHES, _COLOURS))
        self.looks = dict(zip(self._sweeps, looks, strict=False))

    def curves(self, axes: Any, key: str, label: str) -> None:
        """The loss at step 0 would flatten the rest, so the axis starts below it."""
        for best in self._ranking:
            axes.plot(best.curve(key), best.curve("losses"), marker=".", **self.looks[best.name])
        whole = [best for best in self._ranking if not best.failure]
        _fit(axes, [loss for best in whole for loss in best.curve("losses")[1:]], whole)
        axes.set(xlabel=label, ylabel="held-out loss", xlim=(0, None))
        axes.locator_params("x", integer=key == "steps")

    def training(self, axes: Any) -> None:
        for best in self._ranking:
            losses = best.curve("training_losses")
            steps = best.curve("steps")[1 : 1 + len(losses)]
            axes.plot(steps, losses, marker=".", **self.looks[best.name])
        whole = [best for best in self._ranking if not best.failure]
        _fit(axes, [loss for best in whole for loss in best.curve("training_losses")], whole)
        axes.set(xlabel="optimizer steps", ylabel="mean since the point before", xlim=(0, None))
        axes.locator_params("x", integer=True)

    def sweep(self, axes: Any) -> None:
        for name, entries in self._sweeps.items():
            losses = [math.nan if entry.failure else entry.loss for entry in entries]
            axes.plot([entry.factor for entry in entries], losses, marker="o", **self.looks[name])
        entries = [entry for sweep in self._sweeps.values() for entry in sweep]
        factors = {entry.factor: entry.runs[0].rate for entry in entries}
        axes.set(xlabel="factor on the recipe's rates", ylabel="final held-out loss", xscale="log")
        axes.set_xlim(min(factors) / 1.3, max(factors) * 1.3)
        axes.set_xticks(list(factors), list(factors.values()))
        axes.xaxis.set_minor_locator(NullLocator())
        whole = [entry for entry in entries if not entry.failure]
        _fit(axes, [entry.loss for entry in whole], whole)

    def bars(self, axes: Any, values: list[float], label: str) -> None:
        names = [best.name for best in self._ranking]
        bars = axes.barh(range(len(names)), values, color=[self.looks[n]["color"] for n in names])
        axes.bar_label(bars, [f"{value:.3g}" for value in values], padding=3)
        axes.set_yticks(range(len(names)), [_short(name) for name in names])
        axes.set(xlabel=label, xmargin=0.15)
        axes.yaxis.set_inverted(True)
        axes.grid(visible=False, axis="y")

    def all(self) -> dict[str, str]:
        times = [best.step_ms for best in self._ranking]
        sizes = [best.state_bytes / 1e6 for best in self._ranking]
        peaks = [best.peak_bytes / 1e6 or math.nan for best in self._ranking]
        drawings: dict[str, Any] = {
            "Loss against steps": lambda axes: self.curves(axes, "steps", "optimizer steps"),
            "Loss against time": lambda axes: self.curves(axes, "seconds", "seconds of training"),
            "Training loss": self.training,
            "Step time": lambda axes: self.bars(axes, times, "milliseconds in the optimizer"),
            "State memory": lambda axes: self.bars(axes, sizes, "megabytes"),
            "Peak memory": lambda axes: self.bars(axes, peaks, "megabytes, without activations"),
            "The rate sweep": self.sweep,
        }
        return {title: _svg(title, draw) for title, draw in drawings.items()}


def _short(name: str) -> str:
    printable = "".join(c if c.isprintable() else " " for c in name)
    return printable if len(printable) <= 24 else f"…{printable[-23:]}"


def _fit(axes: Any, losses: list[float], entries: list[Entry]) -> None:
    """Leave out what is worse than the start, unless all is."""
    start = max((entry.curve("losses")[0] for entry in entries), default=0)
    shown = [loss for loss in losses if loss <= start] or losses
    if shown and (margin := 0.08 * (max(shown) - min(shown))):
        axes.set_ylim(min(shown) - margin, max(shown) + margin)


def _svg(title: str, draw: Any) -> str:
    with mpl.rc_context(_STYLE | {"svg.hashsalt": title}):
        figure, text = Figure(figsize=(5.4, 3.3), layout="constrained"), io.StringIO()
        draw(figure.subplots())
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def write(path: Path, comparison: Comparison) -> None:
    """Write the page, atomically."""
    source = files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    charts = _Charts(comparison)
    write_file(
        path, template.render(comparison=comparison, charts=charts.all(), looks=charts.looks)
    )
