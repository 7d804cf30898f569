"""Draws the README's picture from the first table of docs/performance.md."""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
SHOWN = {
    ("adamw", "torch fused"): "AdamW / torch fused",
    ("adamw_clip", "clip_grad_norm_ + fused"): "clipped AdamW / torch fused",
    ("adamw_bf16", "optimi, Kahan"): "bf16 AdamW / optimi",
    ("adamw_8bit", "bitsandbytes"): "8-bit AdamW / bitsandbytes",
    ("lion", "lion-pytorch"): "Lion / lion-pytorch",
    ("prodigy", "prodigyopt"): "Prodigy / prodigyopt",
    ("schedule_free_adamw", "schedulefree"): "schedule-free / schedulefree",
    ("adafactor", "transformers"): "Adafactor / transformers",
}
WORKLOADS = {"gpt": ("34M-weight transformer", "#0072b2"), "lora": ("400 LoRA matrices", "#e69f00")}


def main():
    pattern = r"^\| (\w+) \| (\w+) \| (.+?) \| [\d.]+ \| [\d.]+ \| ([\d.]+)x \|"
    rows = re.findall(pattern, (DOCS / "performance.md").read_text(), re.MULTILINE)
    ratios = {(name, peer, workload): float(x) for name, workload, peer, x in reversed(rows)}
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}):
        figure = Figure(figsize=(7.5, 3.8), layout="constrained")
        axes = figure.subplots()
        for shift, (workload, (label, colour)) in zip((-0.2, 0.2), WORKLOADS.items(), strict=True):
            values = [ratios[*row, workload] for row in SHOWN]
            places = [at + shift for at in range(len(SHOWN))]
            bars = axes.barh(places, [x - 1 for x in values], 0.4, 1, color=colour, label=label)
            axes.bar_label(bars, [f"{x:.1f}x" for x in values], padding=3)
        axes.set_yticks(range(len(SHOWN)), SHOWN.values())
        axes.set(xscale="log", xlim=(1, 1.5 * max(ratios.values())), ylim=(len(SHOWN) - 0.4, -0.6))
        axes.set_xticks(ticks := [1, 2, 5, 10, 20], [f"{x}x" for x in ticks])
        axes.set_xlabel("times as fast as the peer's step, on two CPU cores")
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
