"""Draws rates, in the terminal or as an image."""

from pathlib import Path

_HEIGHT = 8
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def as_text(steps: list[int], rates: dict[str, list[float]], *, ascii_only: bool) -> str:
    """One bar chart for each group, with a column for each step."""
    marks = "    #####" if ascii_only else _EIGHTHS
    charts = []
    for name, values in rates.items():
        top = max(values)
        heights = [round(8 * _HEIGHT * value / top) if top else 0 for value in values]
        labels = {_HEIGHT - 1: f"{top:.3g}", 0: "0"}
        rows = [
            f"{labels.get(row, ''):>9} |"
            + "".join(marks[min(8, max(0, h - 8 * row))] for h in heights)
            for row in reversed(range(_HEIGHT))
        ]
        axis = f"{'step':>9}  0{steps[-1]:>{max(2, len(steps) - 1)}}"
        title = f"{name}, from {values[0]:.3g} to {values[-1]:.3g}"
        charts.append("\n".join([title, *map(str.rstrip, rows), axis]))
    return "\n\n".join(charts)


def save_image(steps: list[int], rates: dict[str, list[float]], path: Path, *, log: bool) -> None:
    """One panel for each group, since their rates can be orders of magnitude apart."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.6 + 2 * len(rates)), layout="constrained")
    panels = figure.subplots(len(rates), sharex=True, squeeze=False)[:, 0]
    for panel, (name, values) in zip(panels, rates.items(), strict=True):
        panel.plot(steps, values)
        panel.set_title(name, loc="left", fontsize="medium", parse_math=False)
        panel.set(ylabel="learning rate", yscale="log" if log else "linear")
        panel.set_ylim(bottom=None if log else 0)
        panel.grid(alpha=0.3)
    panels[-1].set_xlabel("optimizer step")
    figure.savefig(path, dpi=120)
