"""Loops that are not the textbook's still give the result of `keep`."""

import copy
import gc
import signal

import pytest
import torch
from torch import nn

import downslope as ds

from support.helpers import assert_equal, assert_same_optimizer
from support.loops import Model, batch, build, one_step, trained

NORM = {"clip": {"global_norm": 0.1}}


def weighted_loss(model, optimizer):
    optimizer.backward(torch.tensor(0.5) * model(batch(0)))


def noisy_hook(model, optimizer):
    model.first.weight.register_hook(lambda grad: grad + 1e-4 * torch.randn_like(grad))
    optimizer.backward(model(batch(0)))
    return torch.rand(1)


def retained_gradient(model, optimizer):
    for number in range(2):
        optimizer.step()
        hidden = model.embed(batch(number))
        hidden.retain_grad()
        optimizer.backward(model.first(hidden).square().sum())
    return hidden.grad


def detached_weight(model, optimizer):
    hidden = model.embed(batch(0)) @ model.first.weight.detach() @ model.shared.weight.data
    optimizer.backward(model.shared(model.first(hidden)).square().sum())


def briefly_frozen_weight(model, optimizer):
    hidden = model.first.requires_grad_(False)(model.embed(batch(0)))
    optimizer.backward(model.first.requires_grad_()(hidden).square().sum())


def shared_weight_unfrozen_later(model, optimizer):
    model.reentrant = True
    model.shared.requires_grad_(False)
    one_step(model, optimizer, 0)
    model.shared.requires_grad_()
    optimizer.backward(model(batch(1)))


@pytest.mark.parametrize(
    ("loop", "recipe"),
    [
        (weighted_loss, {}),
        (noisy_hook, NORM),
        (retained_gradient, NORM),
        (detached_weight, {}),
        (detached_weight, NORM),
        (briefly_frozen_weight, {}),
        (shared_weight_unfrozen_later, {}),
    ],
)
def test_release_follows_keep(loop, recipe):
    runs = []
    for mode in ("release", "keep"):
        model, optimizer = build(mode, recipe)
        optimizer.register_step_post_hook(lambda it, *_: it.zero_grad())
        seen = loop(model, optimizer)
        optimizer.step()
        runs.append([*model.parameters(), *([] if seen is None else [seen])])
    assert_equal(*runs)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_ordinary_weight_does_not_wait_for_the_end_of_the_pass(compiled):
    first, last = (nn.Linear(256, 256, bias=False) for _ in "ab")
    optimizer, waited = ds.SGD([first.weight, last.weight], lr=1.0, gradients="release"), []
    first.weight.register_hook(lambda _: waited.append(type(last.weight.grad) is torch.Tensor))
    block = torch.compile(last, backend="aot_eager") if compiled else last
    optimizer.backward(block(first(torch.ones(2, 256))).sum())
    assert waited == [False]


def test_gradients_that_the_model_has_cleared_do_not_cost_the_saving():
    model, optimizer = build("release")
    with optimizer.accumulating():
        model(batch(9)).backward()
    model.zero_grad()
    optimizer.backward(model(batch(0)))
    assert optimizer.state[model.first.weight]["step"] == 1


@pytest.mark.parametrize("mode", ["release", "compress"])
def test_frozen_integer_weights(mode):
    model = Model()
    model.head.codes = nn.Parameter(torch.ones(3, dtype=torch.uint8), requires_grad=False)
    one_step(model, ds.AdamW(model, gradients=mode), 0)
    assert_equal(list(model.parameters())[:-1], trained(mode, steps=1).param_groups[0]["params"])


def test_ctrl_c_leaves_a_whole_step_to_save():
    model, optimizer = build("release")
    model.first.weight.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.backward(model(batch(0)))
    finally:
        signal.signal(signal.SIGINT, before)
    assert_same_optimizer(copy.deepcopy(optimizer), trained("keep", steps=1))


def test_an_older_optimizer_that_keeps_takes_its_gradients_back():
    model, old = build("keep")
    new = ds.AdamW(model, gradients="release")
    old.zero_grad()
    one_step(model, old, 0, plain=True)
    assert_same_optimizer(old, trained("keep", steps=1))
    assert not new.state


def test_a_model_is_cast_with_its_compressed_sums():
    runs = []
    for casts in (True, False):
        model, optimizer = build("compress")
        model(batch(0)).backward()
        if casts:
            assert model.double().first.weight.grad.dtype == torch.float64
            model.float()
        model(batch(1)).backward()
        optimizer.step()
        runs.append(optimizer)
    assert_same_optimizer(*runs)


def test_a_sum_that_is_zeroed_in_place_gets_new_noise():
    model, optimizer = build("compress")
    for number in range(3):
        model(batch(number)).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert_same_optimizer(optimizer, trained("compress"))


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_wrapper_sees_which_weights_the_step_has_moved(micro_batches):
    model, optimizer = build("release")
    moved = set()

    def after_the_step(*_):  # As Lookahead picks its weights.
        moved.update(name for name, it in model.named_parameters() if it.grad is not None)

    optimizer.register_step_post_hook(after_the_step)
    one_step(model, optimizer, 0, micro_batches)
    assert moved == {"embed.weight", "first.weight", "first.bias", "shared.weight", "shared.bias"}
    assert all(it.grad is None for it in model.parameters())


@pytest.mark.parametrize(
    "between",
    [lambda _: None, lambda it: it.zero_grad(set_to_none=False), lambda it: it.double().float()],
)
def test_a_released_gradient_does_not_carry_over(between):
    model, optimizer = build("release")
    for number in range(3):
        model(batch(number)).backward()
        optimizer.step()
        between(model)
    assert_same_optimizer(optimizer, trained("keep"))
    del optimizer
    gc.collect(0)
    assert all(it.grad is None for it in model.parameters())


@pytest.mark.parametrize("mode", ["release", "compress", "offload"])
def test_weights_are_shared_and_copied_before_zero_grad(mode):
    weight = torch.zeros(64, 128, requires_grad=True)  # Unlike a Parameter's, its copy has `.grad`.
    optimizer = ds.SGD([weight], lr=1.0, gradients=mode)
    weight.sum().backward()
    optimizer.step()
    weight.grad.share_memory_()
    twin, twins_optimizer = copy.deepcopy((weight, optimizer))
    for it, its_optimizer in ((twin, twins_optimizer), (weight, optimizer)):
        it.sum().backward()
        its_optimizer.step()
        expected = torch.full_like(it, -2 if mode == "release" else -3)
        torch.testing.assert_close(it, expected, rtol=0.02 * (mode == "compress"), atol=0)
