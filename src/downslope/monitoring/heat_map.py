"""Draws a history as layers against steps, with its spikes and skips marked."""

import os
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from downslope.errors import ConfigError, choices
from downslope.monitoring.history import History
from downslope.monitoring.stats import NormName

_MOST_LABELS, _MOST_EVENTS, _LONGEST_NAME = 60, 6, 64
_ROW_INCHES = 0.15
_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


class _Event(NamedTuple):
    """Spikes or skips with one culprit."""

    kind: str
    name: str | None
    steps: list[int]

    def __str__(self) -> str:
        more = f" and {len(self.steps) - 4} more" * (len(self.steps) > 4)
        steps = f"step{'s' * (len(self.steps) > 1)} {', '.join(map(str, self.steps[:4]))}{more}"
        return f"{self.kind} at {steps}" + f": {_short(self.name or '')}" * bool(self.name)


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"


def _events(history: History) -> list[_Event]:
    """The earliest first, since later ones often follow from it."""
    steps: dict[tuple[str, str | None], list[int]] = {}
    for step, kind, name in history.events():
        steps.setdefault((kind, name), []).append(step)
    return [_Event(*key, list(dict.fromkeys(its))) for key, its in steps.items()]


def _layer(name: str) -> str:
    """The numbered block that a parameter is in, or else its module."""
    block = re.match(r"(.*?\.)??\d+(?=\.)|param_groups\[\d+\]", name)
    return block[0] if block else name.rpartition(".")[0] or name


def _label_rows(axes: Any, names: Sequence[str]) -> None:
    """Each tensor while they fit, and else each layer that there is room for."""
    layers, start = [], 0
    for layer, members in groupby(names, _layer):
        layers.append((layer, start, start := start + len(list(members))))
    if len(layers) <= 2 * _MOST_LABELS:
        for _, first, _ in layers[1:]:
            axes.axhline(first - 0.5, color="0.55", linewidth=0.4)
    labels = {float(at): name for at, name in enumerate(names)}
    if len(names) > _MOST_LABELS:
        if len(layers) > 3:
            labels = {(first + end - 1) / 2: layer for layer, first, end in layers}
        gap, last = 0.85 * len(names) / _MOST_LABELS, -np.inf
        labels = {(last := at): text for at, text in labels.items() if at - last >= gap}
    axes.set_yticks(list(labels), list(map(_short, labels.values())), fontsize=8, **_TEXT)


def _mark(figure: Any, axes: Any, events: Sequence[_Event], names: Sequence[str]) -> None:
    """A ring or a square around each culprit's cell, and a numbered line for it below the map."""
    from matplotlib.patheffects import withStroke

    halo = {"path_effects": [withStroke(linewidth=3, foreground="w")], "color": "k"}
    rows, handles = {name: at for at, name in enumerate(names)}, []
    for number, event in enumerate(events, 1):
        row = rows.get(event.name or "", -0.5)
        style = {"marker": "o" if event.kind == "spike" else "s", "markersize": 10, **halo}
        where = event.steps, [row] * len(event.steps)
        handles += axes.plot(*where, linestyle="", fillstyle="none", clip_on=False, **style)
        for step in event.steps if event.kind == "skip" else ():
            axes.axvline(step, color="k", linestyle=":", linewidth=0.8)
        if number <= _MOST_EVENTS:
            offset = {"xytext": (-8, 0), "textcoords": "offset points", "va": "center", **halo}
            axes.annotate(str(number), (event.steps[0], row), ha="right", weight="bold", **offset)
    if events:
        lines = [f"{number}  {event}" for number, event in enumerate(events[:_MOST_EVENTS], 1)]
        title = f"The first {len(lines)} of {len(events)}" if len(lines) < len(events) else None
        place = {"loc": "outside lower center", "frameon": False, "labelspacing": 0.8}
        for text in figure.legend(handles[: len(lines)], lines, title=title, **place).get_texts():
            text.set(fontsize=9, **_TEXT)


def _logarithms(values: NDArray[np.float64], *, relative: bool) -> tuple[Any, float, float]:
    """The cells, and the ends of the colour scale. A zero is at its lower end."""
    masked: Any = np.ma
    with np.errstate(divide="ignore"):
        logs = masked.masked_invalid(np.log10(values))
    if relative:
        logs = logs - masked.median(logs, axis=1)[:, None]
        high = float(np.clip(np.abs(logs.filled(0)).max(), np.log10(4), 2))
        low = -high
    else:
        high = float(logs.max()) if logs.count() else 0.0
        low = float(np.clip(logs.filled(high).min(), high - 6, high - 1))
    return masked.where(values == 0, low, logs), low, high


def draw(
    history: History, path: str | os.PathLike[str] | None, norm: NormName, *, relative: bool
) -> Any:
    """The figure, which is saved if there is a path."""
    if norm not in get_args(NormName):
        raise ConfigError.at("norm", f"got {norm!r}. {choices(norm, get_args(NormName))}")
    if not any(history):
        remedy = "take more steps, or lower monitor.every"
        raise ConfigError.at("monitor", f"has seen no gradient yet; {remedy}")
    try:
        from matplotlib import colormaps, colors, figure, ticker
    except ImportError as error:
        raise ImportError("the heat map needs matplotlib: pip install 'downslope[plot]'") from error

    names, events = history.names, _events(history)
    values = np.array([[getattr(it.get(name), norm, np.nan) for it in history] for name in names])
    is_broken = ~np.isfinite(values) & np.array([[name in it for it in history] for name in names])
    cells, low, high = _logarithms(values, relative=relative)

    rows = min(max(len(names), 10), _MOST_LABELS)
    height = 1.2 + _ROW_INCHES * rows + 0.25 * min(len(events), _MOST_EVENTS)
    made = figure.Figure(figsize=(11, height), dpi=130, layout="constrained")
    axes, half = made.subplots(), history.every / 2
    first, last = history[0].step, history[-1].step
    extent = first - half, last + half, len(names) - 0.5, -0.5
    shared: dict[str, Any] = {"aspect": "auto", "extent": extent, "interpolation": "nearest"}
    shades = colormaps["RdBu_r" if relative else "viridis"].with_extremes(bad="0.8")
    image = axes.imshow(10**cells, shades, colors.LogNorm(10**low, 10**high), **shared)
    axes.imshow(np.ma.masked_equal(is_broken, 0), colors.ListedColormap(["magenta"]), **shared)

    bar = made.colorbar(image, extend="both", aspect=4 * height, pad=0.015)
    if relative:
        bar.locator = ticker.LogLocator(subs=(1, 2, 5))
        bar.formatter = ticker.StrMethodFormatter("{x:g}\N{MULTIPLICATION SIGN}")
        bar.minorticks_off()
    keys = ["magenta: not finite"] * bool(is_broken.any())
    keys += ["grey: no gradient"] * bool((np.isnan(values) & ~is_broken).any())
    title = norm + ", over each tensor's median" * relative
    axes.set_title("; ".join([title, *keys]), loc="left", fontsize=11)
    axes.set_xlabel("optimizer step")
    axes.xaxis.set_major_locator(
        ticker.MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    )
    _label_rows(axes, names)
    _mark(made, axes, events, names)
    axes.set_xlim(first - half, max([last, *(step for step, _ in history.skips)]) + half)
    axes.set_ylim(*extent[2:])
    if path is not None:
        made.savefig(path, dpi="figure")
    return made
