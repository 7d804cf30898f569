"""`preset:pretrain_fast` in fewer steps beside a tuned AdamW, on seeds and tasks new to both."""

import argparse
import statistics
from pydoc_data.topics import topics

import torch

import downslope as ds
from benchmarks.presets import STEPS, TUNED_ADAMW
from benchmarks.workloads import hardware, print_header, print_row
from downslope.tools.compare.runs import TrainingLoop
from downslope.tools.compare.task import batches
from downslope.tools.compare.text_task import text_task

CONTENDERS = [(TUNED_ADAMW, STEPS), ("preset:pretrain_fast", round(0.55 * STEPS))]
SEEDS, TIMED_STEPS = 3, 50


def manual():
    """Python's language reference, as training and held-out bytes."""
    texts = sorted(set(topics.values()))
    parts = [text for at, text in enumerate(texts) if at % 10], texts[::10]
    return [torch.tensor(list("".join(part).encode()), dtype=torch.uint8) for part in parts]


# Each task, and the number of its seeds that tuning has seen.
TASKS = {
    "built-in": (text_task, 1),
    "width 192": (lambda: text_task(width=192), 0),
    "English": (lambda: text_task(texts=manual()), 0),
}


def losses(task, seen):
    """For each contender, the mean held-out loss and that of each seed."""
    for recipe, steps in CONTENDERS:
        found = ds.compare(
            [recipe], task, steps=steps, sweep=[1], seeds=seen + SEEDS, evaluations=1, output=None
        )
        last = [run.losses[1] for run in found.runs[seen:]]
        yield f"{statistics.mean(last):.3f} ({', '.join(f'{loss:.3f}' for loss in last)})"


def times(task, _):
    """The milliseconds of a training step for each contender, and the share of a run's time."""
    loops = [TrainingLoop(task, ds.Recipe.load(recipe), steps) for recipe, steps in CONTENDERS]
    data, seconds = batches(task, 0), [[] for _ in loops]
    for _ in range(TIMED_STEPS):
        batch = next(data)
        for loop, record in zip(loops, seconds, strict=True):
            before = loop.seconds
            loop.step([batch])
            record.append(loop.seconds - before)
    adamw, preset = map(statistics.median, seconds)
    share = preset * CONTENDERS[1][1] / (adamw * CONTENDERS[0][1])
    return f"{1e3 * adamw:.1f}", f"{1e3 * preset:.1f}", f"{share:.2f}"


def main():
    parts = {
        "losses": (losses, ["AdamW's loss", "the preset's loss"]),
        "times": (times, ["AdamW, ms a step", "the preset, ms a step", "share of the time"]),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default both")
    chosen = parser.parse_args().part
    measures = [part for name, part in parts.items() if chosen in (None, name)]
    print(hardware(), end="\n\n")
    print_header("task", *(column for _, columns in measures for column in columns))
    for name, (make, seen) in TASKS.items():
        task = make()
        print_row(name, *(cell for measure, _ in measures for cell in measure(task, seen)))


if __name__ == "__main__":
    main()
