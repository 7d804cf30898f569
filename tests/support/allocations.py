"""Counts the bytes that torch really allocates on the CPU, to check predictions against."""

import gc
from contextlib import nullcontext
from itertools import accumulate

import pytest
import torch
from torch import nn

import downslope as ds


def peak_of(function):
    """What `function` returns, and the most bytes that its tensors have taken at one time."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    gc.collect()
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        result = function()
    events = (it for it in profile.profiler.kineto_results.events() if it.name() == "[memory]")
    sizes = (it.nbytes() for it in sorted(events, key=lambda it: it.start_ns()))
    return result, max(accumulate(sizes, initial=0))


def extra_of(*functions, kept=False):
    """For each in turn: the most bytes that were held, beyond the more of those before and after.

    With `kept`, what it leaves allocated counts too. Only memory that one of them allocated is
    seen to be freed.
    """
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        for function in functions:
            with torch.profiler.record_function("measured"):
                function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda it: it.start_ns())
    runs = []
    for event in events:
        if event.name() == "measured":
            runs.append([0])
        elif event.name() == "[memory]" and runs:
            runs[-1].append(runs[-1][-1] + event.nbytes())
    return [max(run) - (0 if kept else max(0, run[-1])) for run in runs]


def language_model(dtype=torch.bfloat16, width=128, blocks=4):
    sides = blocks * [(width, 3 * width), (3 * width, width)]
    return nn.Sequential(
        nn.Embedding(8 * width, width, dtype=dtype),
        *(nn.Linear(*it, dtype=dtype) for it in sides),
        nn.Linear(width, 8 * width, bias=False, dtype=dtype),
    )


def assert_peak_is_predicted(make, recipe, micro_batches=1, build=ds.build):
    def train():
        model = make()
        optimizer = build(model, recipe)
        memory = optimizer.memory(accumulating=micro_batches > 1)
        for _ in range(3):
            for _ in range(micro_batches - 1):
                with optimizer.accumulating(), getattr(model, "no_sync", nullcontext)():
                    optimizer.backward(model(torch.tensor([1])).square().mean())
            optimizer.backward(model(torch.tensor([1])).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return memory

    memory, peak = peak_of(train)
    assert not memory.notes
    assert memory.peak_bytes == pytest.approx(peak, rel=0.05), (memory.peak_bytes, peak)
