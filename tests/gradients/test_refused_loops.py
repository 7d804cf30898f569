"""A loop that a gradient mode cannot serve gets an error that names the remedy."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import downslope as ds

from support.helpers import assert_equal, assert_same_optimizer, clones
from support.loops import batch, build, one_step, trained

NORM = {"clip": {"global_norm": 0.1}}
MODES = ["release", "compress"]
OUTSIDE = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 1.0),
    "data": lambda model: model.first.weight.grad.data.mul_(torch.ones(256)),
    "noise": lambda model: model.first.weight.grad.add_(torch.ones(256, 256), alpha=0.1),
    "row": lambda model: model.first.weight.grad[0].zero_(),
    "log": lambda model: model.first.weight.grad.norm(),
    "assign": lambda model: setattr(model.first.weight.grad, "data", torch.ones(256, 256)),
    "numpy": lambda model: model.first.weight.grad.cpu().numpy(),
    "list": lambda model: model.first.weight.grad.tolist(),
    "dlpack": lambda model: np.from_dlpack(model.first.weight.grad),
    "address": lambda model: model.first.weight.grad.data_ptr(),
    "apply": lambda model: model.first.weight.grad.apply_(abs),
    "torch": lambda model: torch.optim.SGD([model.first.weight], lr=1.0).step(),
}


def fail(grad):
    raise MemoryError


@pytest.mark.parametrize("use", OUTSIDE)
@pytest.mark.parametrize("mode", MODES)
def test_outside_code_does_not_find_nothing(mode, use):
    model, optimizer = build(mode)
    model(batch(0)).backward()
    with pytest.raises(ds.StepError, match="give clip in the recipe"):
        OUTSIDE[use](model)
    optimizer.step()
    assert_same_optimizer(optimizer, trained(mode, steps=1))


def test_a_released_gradient_takes_no_factor_and_no_further_term():
    model, _ = build("release")
    model(batch(0)).backward()
    grad = model.first.weight.grad
    for edit in (lambda: grad.div_(2), lambda: grad.add_(torch.ones(256, 256))):
        with pytest.raises(ds.StepError, match="release has freed this gradient"):
            edit()


def test_a_plain_backward_under_a_global_norm_changes_nothing():
    model, optimizer = build("release", NORM)
    with pytest.raises(ds.StepError, match=r"optimizer\.backward\(loss\)"):
        model(batch(5)).backward()
    one_step(model, optimizer, 0)
    assert_same_optimizer(optimizer, trained("keep", NORM, steps=1))


@pytest.mark.parametrize("second", ["plain", "ours", "cleared", "accumulating"])
def test_a_second_backward_is_no_second_update(second):
    model, optimizer = build("release")
    model(batch(0)).backward()
    weights = clones(model.parameters())
    if second == "cleared":
        model.zero_grad()
    with pytest.raises(ds.StepError, match=r"accumulating\(\)"):
        one_step(model, optimizer, 1, 2 if second == "accumulating" else 1, plain=second != "ours")
    assert_equal(list(model.parameters()), weights)


def test_a_batch_cannot_be_dropped_after_its_update():
    model, optimizer = build("release")
    model(batch(0)).backward()
    with pytest.raises(ds.StepError, match="cannot undo"):
        optimizer.zero_grad()
    model.first.weight.grad = None
    with pytest.raises(ds.StepError, match="was cleared"):
        optimizer.step()


@pytest.mark.parametrize(
    "replace",
    [
        lambda it: it.state.clear(),
        lambda it: setattr(it, "state", type(it.state)(dict)),
        lambda it: it.reset_state(),
    ],
)
def test_state_that_is_replaced_after_backward(replace):
    model, optimizer = build("release")
    model(batch(0)).backward()
    replace(optimizer)
    with pytest.raises(ds.StepError, match="state was replaced between"):
        optimizer.step()


def test_a_plain_backward_under_compiled_autograd_changes_nothing():
    weight = nn.Parameter(torch.zeros(3))
    optimizer = ds.SGD([weight], lr=1.0, gradients="release")
    refused = pytest.raises(ds.StepError, match="compiled autograd")
    with refused, torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        weight.sum().backward()
    optimizer.backward(weight.sum())
    optimizer.step()
    assert weight.tolist() == [-1, -1, -1]


def test_a_hook_that_steps_during_backward():
    model, optimizer = build("release")
    model.first.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(ds.StepError, match="remove the hook"):
        model(batch(0)).backward()


def test_a_gradient_that_is_logged_after_the_step():
    model, optimizer = build("release")
    model(batch(0)).backward()
    optimizer.step()
    with pytest.raises(ds.StepError, match="release has freed this gradient"):
        model.first.weight.grad.norm()


@pytest.mark.parametrize("key", ["initial_lr", "lr_scale", "initial_weight_decay"])
def test_a_schedules_base_that_is_set_after_backward(key):
    schedules = {"schedule": "cosine", "option_schedules": {"weight_decay": "linear"}}
    model, optimizer = build("release", schedules | {"total_steps": 9})
    model(batch(0)).backward()
    optimizer.param_groups[0][key] = 0.5
    with pytest.raises(ds.StepError, match="set it before backward"):
        optimizer.step()


def test_a_rate_that_is_set_after_backward():
    model, optimizer = build("release")
    model(batch(0)).backward()
    rate, optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"], 0.5
    with pytest.raises(ds.StepError, match="set it before backward"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = rate
    optimizer.step()
    assert_same_optimizer(optimizer, trained("keep", steps=1))


@pytest.mark.parametrize(
    "call",
    [
        lambda it: it.state_dict(),
        copy.deepcopy,
        lambda it: it.observe(1.0),
        lambda it: it.to("cpu"),
        lambda it: it.add_param_group({"params": [("new", nn.Parameter(torch.ones(2)))]}),
    ],
)
def test_what_needs_a_whole_step_says_so(call):
    model, optimizer = build("release")
    model(batch(0)).backward()
    with pytest.raises(ds.StepError, match=r"call step\(\) first"):
        call(optimizer)


def test_prodigy_does_not_write_to_a_weight_that_has_moved():
    model, optimizer = build("release", {"type": "prodigy"})
    model(batch(0)).backward()
    model.first.weight.data = model.first.weight.data.clone()
    with pytest.raises(ds.StepError, match="was moved"):
        optimizer.step()


@pytest.mark.parametrize(("through_data", "steps"), [(True, 0), (False, 1)])
def test_a_weight_that_is_restored_after_backward_would_lose_its_update(through_data, steps):
    model, optimizer = build("release")
    for number in range(steps):
        one_step(model, optimizer, number)
    weight = model.first.weight.data if through_data else model.first.weight.detach()
    before = weight.clone()
    model(batch(5)).backward()
    weight.copy_(before)
    with pytest.raises(ds.StepError, match="edited between backward and step"):
        optimizer.step()


def test_a_retained_graph_changes_nothing():
    model, optimizer = build("release")
    with pytest.raises(ds.StepError, match="add the losses up"):
        model(batch(5)).backward(retain_graph=True)
    one_step(model, optimizer, 0)
    assert_same_optimizer(optimizer, trained("keep", steps=1))


def test_a_detached_use_that_begins_later_is_explained():
    model, optimizer = build("release")
    one_step(model, optimizer, 0)
    with pytest.raises(RuntimeError, match="use a clone"):
        optimizer.backward(model.first(model.embed(batch(1)) @ model.first.weight.detach()).sum())


@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("then", ["step", "zero_grad", "state_dict", "again"])
def test_a_backward_pass_that_fails_after_an_update(then, reentrant):
    model, optimizer = build("release", reentrant=reentrant)
    one_step(model, optimizer, 0)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    with model.embed.weight.register_hook(fail), pytest.raises(MemoryError):
        model(batch(1)).backward()
    with pytest.raises(ds.StepError, match="failed"):
        model(batch(1)).backward() if then == "again" else getattr(optimizer, then)()
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    for number in (1, 2):
        one_step(model, optimizer, number)
    assert_same_optimizer(optimizer, trained("keep", reentrant=reentrant))


@pytest.mark.parametrize("mode", MODES)
def test_a_backward_pass_that_fails_before_any_update_can_be_dropped(mode):
    model, optimizer = build(mode, NORM)
    with model.embed.weight.register_hook(fail), pytest.raises(MemoryError):
        optimizer.backward(model(batch(7)))
    optimizer.zero_grad()
    one_step(model, optimizer, 0)
    assert_same_optimizer(optimizer, trained(mode, NORM, steps=1))


def test_a_weight_that_reentrant_checkpoints_share_needs_our_backward():
    model, _optimizer = build("release", reentrant=True)
    with pytest.raises(ds.StepError, match="use_reentrant=False"):
        model(batch(0)).backward()


def test_a_function_that_overwrites_what_it_has_saved():
    class Overwriting(torch.autograd.Function):
        @staticmethod
        def forward(context, loss):
            context.factor = torch.ones(())
            return loss.clone()

        @staticmethod
        def backward(context, grad):
            return context.factor.mul_(grad / 2).clone()

    model, optimizer = build("release", NORM)
    weights = clones(model.parameters())
    with pytest.raises(ds.StepError, match="differs between the two backward passes"):
        optimizer.backward(Overwriting.apply(model(batch(0))))
    assert_equal(list(model.parameters()), weights)


def test_a_scaled_loss_needs_our_backward():
    model, optimizer = build("release")
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(batch(0))).backward()
    with pytest.raises(ds.StepError, match=r"optimizer\.backward\(scaler\.scale\(loss\)\)"):
        scaler.step(optimizer)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("mode", MODES)
def test_create_graph(mode):
    model, optimizer = build(mode)
    with pytest.raises(ds.StepError, match=r"torch\.autograd\.grad"):
        model(batch(0)).backward(create_graph=True)
    assert not optimizer.state


@pytest.mark.parametrize("mode", MODES)
def test_two_optimizers_cannot_both_take_one_gradient(mode):
    model, first = build(mode)
    second = ds.AdamW(model, gradients=mode)
    model(batch(0)).backward()
    second.step()
    with pytest.raises(ds.StepError, match="another optimizer"):
        first.step()


@pytest.mark.parametrize("mode", MODES)
def test_lbfgs_and_flat_shards(mode):
    param = nn.Parameter(torch.ones(3))
    with pytest.raises(ds.ConfigError, match="gradients: does not apply to lbfgs"):
        ds.build([param], {"type": "lbfgs", "gradients": mode})
    param._is_flat_param = True
    with pytest.raises(ds.ConfigError, match="use FSDP2"):
        ds.AdamW([param], gradients=mode)


@pytest.mark.parametrize("mode", ["compress", "offload"])
@pytest.mark.parametrize("broken", [0, 2])
def test_unusable_state_in_any_bucket_is_refused_before_the_first_update(mode, broken):
    params = [nn.Parameter(torch.ones(2**16)) for _ in range(3)]
    optimizer = ds.AdamW(params, gradients=mode)
    optimizer.backward(sum(map(torch.sum, params)))
    optimizer.step()
    before = clones(params)
    optimizer.state[params[broken]]["exp_avg"] = torch.ones(3)
    with pytest.raises(ds.StepError, match="'exp_avg' has shape"):
        optimizer.step()
    assert_equal(params, before)
