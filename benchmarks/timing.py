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
