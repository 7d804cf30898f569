"""`gradients: offload` on a simulated device, whose copies finish late and out of order."""

import inspect
import re
import weakref

import pytest
import torch

import downslope as ds
from downslope.engine.step import Step
from downslope.gradients import buckets, link

from support.helpers import assert_same_optimizer, make_params, params_of
from support.late_device import LateDevice

SHAPES = [(4, 8)] * 6
BYTES = 4 * 8 * 4
RECIPE = {"type": "adamw", "lr": 0.1, "clip": {"global_norm": 1.0}}
WAITS = {
    number: line.strip()
    for number, line in enumerate(inspect.getsource(link).splitlines(), 1)
    if re.search(r"\.(wait|synchronize)\(", line)
}


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "bucket_elements", lambda total: 1)
    monkeypatch.setattr(buckets, "in_flight_bytes", lambda total: 2 * BYTES)


def train(recipe, device=None):
    """Two passes in a step. In each, one gradient comes twice, as under reentrant checkpoints."""
    optimizer = ds.build(params := make_params(SHAPES), recipe)
    for _ in range(2):
        for part in (1, 2):
            if device:
                device.finish_main()
            shared = [
                torch.utils.checkpoint.checkpoint(params[0].mul, x, use_reentrant=True)
                for x in params[1:3]
            ]
            sum((part * it).sin().sum() for it in (*params[3:], *shared)).backward()
        for param in params if device else ():
            device.compute_late(param)  # As if a kernel that edits them were still queued.
        optimizer.step()
        optimizer.zero_grad()
    if device:
        device.finish_main()
    return optimizer


def on_a_late_device(recipe, seed, missing=None):
    with pytest.MonkeyPatch.context() as patch:
        device, send = LateDevice(patch, seed, missing), link.Link.send

        def send_late(self, grad, *args, **kwargs):
            device.compute_late(grad)
            return send(self, grad, *args, **kwargs)

        patch.setattr(link.Link, "send", send_late)
        return train(recipe | {"gradients": "offload"}, device), device


@pytest.mark.parametrize("recipe", [RECIPE, {"type": "sgd", "lr": 0.1, "momentum": 0.9}], ids=str)
def test_any_order_of_the_copies_gives_the_result_of_keep(recipe):
    kept = train(recipe)
    for seed in range(8):
        ours, device = on_a_late_device(recipe, seed)
        assert_same_optimizer(ours, kept)
        assert device.waits == WAITS.keys()


@pytest.mark.parametrize("line", WAITS, ids=WAITS.values())
def test_each_wait_is_needed_and_missing_it_is_caught(line):
    kept = train(RECIPE)

    def try_all_orders():
        for seed in range(8):
            assert_same_optimizer(on_a_late_device(RECIPE, seed, missing=line)[0], kept)

    with pytest.raises(AssertionError):
        try_all_orders()


def test_weights_come_and_go_while_other_buckets_are_stepped(monkeypatch):
    device, apply, seen = LateDevice(monkeypatch, 0), Step.apply, []
    optimizer = ds.SGD(params := make_params(SHAPES), lr=0.1, gradients="offload")

    def watched(step, part, grads):
        _, down, up = device.streams
        seen.append((len(part), bool(down.queue), len(up.queue)))
        apply(step, part, grads)

    monkeypatch.setattr(Step, "apply", watched)
    sum(it.sum() for it in params).backward()
    device.streams[2].speed = 1e-9
    optimizer.step()
    assert seen == [(1, at < 5, at) for at in range(6)]
    assert device.streams[2].queue, "the host does not wait for the last weights"


def test_few_gradients_are_on_the_device_at_once_and_none_after_the_pass(monkeypatch):
    LateDevice(monkeypatch, 0)
    params, storages, alive = make_params(SHAPES), [], []

    def note(param):
        storages.append(weakref.ref(param.grad.untyped_storage()))
        alive.append(sum(it() is not None for it in storages))

    for param in params:
        param.register_post_accumulate_grad_hook(note)
    optimizer = ds.AdamW(params, gradients="offload")
    sum(it.square().sum() for it in params_of(optimizer)).backward()
    assert alive == [1, 2, 3, 3, 3, 3]
    assert not any(it() for it in storages)
