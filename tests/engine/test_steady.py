"""A step that reuses the last one's batches equals a step that sorts and binds afresh."""

import gc
import weakref
from collections import UserDict

import pytest
import torch

import downslope as ds
from downslope.engine.guards import Guards

from support.helpers import (
    ONE_OF_EACH_KIND,
    assert_equal,
    assert_same_optimizer,
    give_gradients,
    make_params,
    params_of,
    train,
    unchanged,
)

FEW, MANY = [(8, 8), (9, 20), (8, 8), (5, 3)], [(8, 8), (9, 20), (8, 8)] * 18


@pytest.fixture
def sorted_afresh(monkeypatch):
    """Has an item for each step that was not steady."""
    calls, batches = [], Guards.batches
    monkeypatch.setattr(Guards, "batches", lambda *given: calls.append(1) or batches(*given))
    return calls


def build(shapes=FEW, name="adamw", **settings):
    """The first parameter never gets a gradient from `go_on`."""
    params = make_params([(4, 4), *shapes])
    groups = [{"params": params[:3]}, {"params": params[3:], "lr": 0.02}]
    return ds.build(groups, {"optimizer": name, **settings})


def go_on(optimizer, steps, start=0):
    train(optimizer, params_of(optimizer)[1:], steps, start)


@pytest.mark.parametrize("name", [*ONE_OF_EACH_KIND, "adamw_8bit"])
def test_moving_numbers_keep_a_step_steady(name, sorted_afresh):
    settings = {"clip": 1.0, "schedule": "cosine", "total_steps": 9, "monitor": 2}
    if name == "adafactor":
        name = {"type": name, "relative_step": False, "lr": 0.01}
    ours, twin = (build(name=name, **settings) for _ in range(2))
    go_on(ours, 6)
    assert len(sorted_afresh) == 2
    for step in range(6):
        twin._engine._guards = None
        go_on(twin, 1, step)
    assert_same_optimizer(ours, twin)
    assert ours.stats() == twin.stats()


def moved(tensor):
    tensor.data = tensor.data.clone()


def swap_entries(optimizer, params):
    state = optimizer.state
    state[params[1]], state[params[3]] = state[params[3]], state[params[1]]


def swap_keys(optimizer, params):
    """The entries stay in their order."""
    state, other = optimizer.state, {params[1]: params[3], params[3]: params[1]}
    entries = {other.get(param, param): entry for param, entry in state.items()}
    state.clear()
    state.update(entries)


def regroup(optimizer, params):
    first, second = (group["params"] for group in optimizer.param_groups)
    second.insert(0, first.pop())


def widen_gradient(optimizer, params):
    params[-1].grad_dtype = None
    params[-1].grad = params[-1].grad.double()


EDITS = {
    "move weight": lambda it, params: moved(params[-1]),
    "swap weight": lambda it, params: torch.utils.swap_tensors(
        params[-1], make_params([params[-1].shape])[0]
    ),
    "transpose weight": lambda it, params: setattr(params[1], "data", params[1].data.t()),
    "move state": lambda it, params: moved(it.state[params[-1]]["exp_avg"]),
    "swap entries": swap_entries,
    "swap keys": swap_keys,
    "drop entry": lambda it, params: it.state.pop(params[-1]),
    "other mapping": lambda it, params: it.state.update({params[2]: UserDict(it.state[params[2]])}),
    "reorder state": lambda it, params: it.state.update({params[1]: it.state.pop(params[1])}),
    "clear entry": lambda it, params: it.state[params[-1]].clear(),
    "count from 0": lambda it, params: it.state[params[2]]["step"].zero_(),
    "other count": lambda it, params: it.state[params[2]]["step"].fill_(50),
    "last float32 count": lambda it, params: it.state[params[2]]["step"].fill_(2**24 - 1),
    "drop gradient": lambda it, params: setattr(params[-1], "grad", None),
    "thaw": lambda it, params: give_gradients(params[:1], 0),
    "transpose gradient": lambda it, params: params[1].grad.t_(),
    "negate gradient": lambda it, params: setattr(params[1], "grad", params[1].grad._neg_view()),
    "widen gradient": widen_gradient,
    "regroup": regroup,
    "reorder": lambda it, params: it.param_groups[1]["params"].reverse(),
    "flag": lambda it, params: it.param_groups[1].update(maximize=True),
    "no decay": lambda it, params: it.param_groups[1].update(weight_decay=0.0),
    "other state": lambda it, params: it.param_groups[0].update(amsgrad=True),
    "other threshold": lambda it, params: it.param_groups[0].update(
        state_bits=8, min_quantized_size=0
    ),
}


@pytest.mark.parametrize("shapes", [FEW, MANY], ids=["one thread", "a team"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect_in_a_steady_run(edit, shapes, sorted_afresh):
    torch.set_num_threads(1 if shapes is FEW else 2)
    runs = build(shapes), build(shapes)
    for optimizer in runs:
        go_on(optimizer, 3)
    assert len(sorted_afresh) == 4
    for step in range(3, 7):
        runs[1]._engine._guards = None
        for optimizer in runs:
            give_gradients(params_of(optimizer)[1:], step)
            if step == 3:
                EDITS[edit](optimizer, params_of(optimizer))
            optimizer.step()
    for ours, twins in zip(*map(params_of, runs), strict=True):
        assert_equal(dict(runs[0].state.get(ours, {})), dict(runs[1].state.get(twins, {})))
    assert_same_optimizer(*runs)


def test_floats_put_beside_codes_replace_them_in_a_steady_run():
    go_on(optimizer := build([(64, 64)] * 3, "adamw_8bit"), 3)
    param = params_of(optimizer)[-1]
    param.grad.zero_()
    optimizer.state[param]["exp_avg"] = torch.full((64, 64), 10.0)
    optimizer.step()
    assert "exp_avg" not in optimizer.state[param]
    assert optimizer.read_slot(param, "exp_avg").mean() == pytest.approx(9, rel=0.02)


@pytest.mark.parametrize("pick", [lambda it, p: p.grad, lambda it, p: it.state[p]["exp_avg_sq"]])
def test_a_steady_step_refuses_freed_memory(pick):
    go_on(optimizer := build(), 3)
    storage = pick(optimizer, params_of(optimizer)[-1]).untyped_storage()
    kept = storage.clone()
    with unchanged(optimizer):
        storage.resize_(0)
        with pytest.raises(ds.StepError, match=r"param_groups\[1\]"):
            optimizer.step()
        storage.resize_(kept.nbytes()).copy_(kept)


@pytest.mark.parametrize("is_found", [True, False])
def test_steady_batches_hold_no_tensor_between_steps(is_found):
    go_on(optimizer := build(), 3)
    param = optimizer.param_groups[1]["params"][-1]
    if not is_found:
        moved(param)
    optimizer.step()
    gone = [weakref.ref(it) for it in (param, param.grad, *optimizer.state.pop(param).values())]
    gc.disable()
    try:
        del param, optimizer.param_groups[1]["params"][-1]
        assert [it() for it in gone] == 5 * [None]
    finally:
        gc.enable()


def test_a_steady_step_tells_autograd_that_the_weights_have_changed():
    go_on(optimizer := build(), 3)
    frozen, *stepped = (param.square().sum() for param in params_of(optimizer))
    optimizer.step()
    frozen.backward()
    for loss in stepped:
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()
