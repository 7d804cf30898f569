"""Draws the README's pictures from the tables of docs/memory.md and docs/performance.md."""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
PEAKS = {
    "torch's fused AdamW": "torch\nfused AdamW",
    "optimi's AdamW, with gradient release": "optimi AdamW,\ngradients freed",
    "bitsandbytes' 8-bit AdamW": "bitsandbytes\n8-bit AdamW",
    "`adamw_8bit`": "our 8-bit AdamW",
    "`adamw_8bit`, `release`": "our 8-bit AdamW,\ngradients freed",
    "`adamw_4bit`, `compress`, a global norm, four micro-batches": "our 4-bit AdamW,\naccumulating",
    "`adamw_4bit`, `release`, a global norm": "our 4-bit AdamW,\ngradients freed",
}
MODELS = "99M, no embedding", "SmolLM2-135M"
SPEEDS = {
    ("adamw", "torch fused"): "AdamW\nvs torch fused",
    ("adamw_clip", "clip_grad_norm_ + fused"): "clipped AdamW\nvs torch fused",
    ("adamw_8bit", "torch fused, float32"): "8-bit AdamW\nvs torch fused fp32",
    ("adamw_8bit", "bitsandbytes"): "8-bit AdamW\nvs bitsandbytes",
    ("adamw_bf16", "optimi, Kahan"): "bf16 AdamW\nvs optimi",
    ("prodigy", "prodigyopt"): "Prodigy\nvs prodigyopt",
    ("adafactor", "transformers"): "Adafactor\nvs transformers",
}
WORKLOADS = {"gpt": "34M transformer", "lora": "400 LoRA matrices"}
COLOURS = "#0072b2", "#e69f00"
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8.5}


def _bars(title, rows, series, form, start):
    """Two fit side by side in the README. The white ground keeps them legible on a dark page."""
    figure = Figure(figsize=(4.2, 3.5), layout="constrained", facecolor="white")
    figure.suptitle(title, fontweight="bold", fontsize=9.5)
    axes = figure.subplots()
    for shift, colour, (name, values) in zip((-0.2, 0.2), COLOURS, series.items(), strict=True):
        places, lengths = [at + shift for at in range(len(rows))], [x - start for x in values]
        bars = axes.barh(places, lengths, 0.4, start, color=colour, label=name)
        axes.bar_label(bars, [form.format(x) for x in values], padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.axvline(start, color="black", linewidth=0.8)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure, axes


def memory():
    pattern = r"^\| (.+?) \| ([\d.]+)(?: \(.+?\))? \| ([\d.]+)(?: \(.+?\))? \|$"
    rows = re.findall(pattern, (DOCS / "memory.md").read_text(), re.MULTILINE)
    peaks = {name: values for name, *values in rows}
    series = {model: [float(peaks[row][at]) for row in PEAKS] for at, model in enumerate(MODELS)}
    figure, axes = _bars(
        "Peak memory of bf16 training, on a CPU", PEAKS.values(), series, "{:.1f}", 0
    )
    axes.margins(x=0.13)
    axes.set_xlabel("bytes per weight, without activations")
    for label in axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text().startswith("our") else "normal")
    return figure


def speed():
    pattern = r"^\| (\w+) \| (\w+) \| (.+?) \| [\d.]+ \| [\d.]+ \| ([\d.]+)x \|"
    rows = re.findall(pattern, (DOCS / "performance.md").read_text(), re.MULTILINE)
    ratios = {(name, peer, workload): float(x) for name, workload, peer, x in reversed(rows)}
    series = {name: [ratios[*row, key] for row in SPEEDS] for key, name in WORKLOADS.items()}
    figure, axes = _bars(
        "Speed of our step, on two CPU cores", SPEEDS.values(), series, "{:.1f}x", 1
    )
    shown = [x for values in series.values() for x in values]
    axes.set_xscale("log")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20], [f"{x}x" for x in ticks])
    axes.set_xlim(min(shown) / 2 if min(shown) < 1 else 1, 2.4 * max(shown))
    axes.minorticks_off()
    axes.set_xlabel("times as fast (log scale)")
    return figure


def main():
    with mpl.rc_context(STYLE):
        for draw in memory, speed:
            draw().savefig(DOCS / f"{draw.__name__}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
