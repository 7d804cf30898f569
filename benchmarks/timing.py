"""Times steps, interleaved in one process, and has the peers that need only torch."""

import statistics
import time

import torch


def fused_adamw(params):
    return torch.optim.AdamW(params, fused=True)


class ClippedAdamW:
    def __init__(self, params):
        self._params, self._optimizer = params, fused_adamw(params)

    def step(self):
        torch.nn.utils.clip_grad_norm_(self._params, 1.0)
        self._optimizer.step()


def _time_step(params, stepper, pool):
    for param, values in zip(params, pool, strict=True):
        param.grad = values.clone()
    if hasattr(stepper, "prepare"):
        stepper.prepare()
    start = time.perf_counter()
    stepper.step()
    return time.perf_counter() - start


def median_times(contenders, seconds, period=1, patience=30):
    """The median milliseconds per step of each (parameters, stepper), with new gradients each step.

    After two steps of warm-up, measuring lasts for `seconds`, and for one period at least. A
    contender whose first step takes over `patience` seconds has only that step timed.
    """
    pool = [0.01 * torch.randn_like(param) for param in contenders[0][0]]
    times = [_time_step(*contender, pool) for contender in contenders]
    quick = {at: [] for at, first in enumerate(times) if first < patience}
    for at in quick:
        _time_step(*contenders[at], pool)
    end = time.perf_counter() + seconds
    while not quick[0] or time.perf_counter() < end:
        for _ in range(period):
            for at, record in quick.items():
                record.append(_time_step(*contenders[at], pool))
    for at, record in quick.items():
        periods = range(0, len(record), period)
        times[at] = statistics.median(statistics.mean(record[i : i + period]) for i in periods)
    return [1e3 * seconds for seconds in times]


def add_arguments(parser):
    parser.add_argument("--runs", type=int, default=3, help="how often each line is measured")
    parser.add_argument("--seconds", type=float, default=1, help="least time for each run")


def in_runs(lines, measure, runs):
    """Each line with its results. All take turns, so that a line's runs lie far apart in time."""
    earlier = [[measure(line) for line in lines] for _ in range(runs - 1)]
    for at, line in enumerate(lines):
        yield line, [*(run[at] for run in earlier), measure(line)]


COMPARISON = "ours, ms", "peer, ms", "ratio", "range"


def comparison(ours, peer):
    """The cells of `COMPARISON`, from each run's times."""
    ratios = [theirs / own for own, theirs in zip(ours, peer, strict=True)]
    own, theirs, ratio = (f"{statistics.median(it):.2f}" for it in (ours, peer, ratios))
    return own, theirs, f"{ratio}x", f"{min(ratios):.2f}-{max(ratios):.2f}" * (len(ratios) > 1)
