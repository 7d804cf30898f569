"""Everything that code written for torch.optim may do to an optimizer."""

import copy
import inspect

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

import downslope as ds

from support.helpers import (
    assert_equal,
    assert_same_optimizer,
    clones,
    give_gradients,
    make_params,
    params_of,
    train,
    unchanged,
)


def side_by_side(meddle, name="AdamW", steps=6, **options):
    """Run ours and torch's, meddling with both alike before the fourth step."""
    runs = []
    for library in (ds, torch.optim):
        params = make_params()
        optimizer = getattr(library, name)(params, **{"lr": 0.05, **copy.deepcopy(options)})
        train(optimizer, params, 3)
        meddle(optimizer, params)
        runs.append(train(optimizer, params_of(optimizer), steps))
    torch.testing.assert_close(*runs)


def replace_state(optimizer, params):
    optimizer.state[params[0]]["exp_avg"] = torch.ones(20, 9).t()
    optimizer.state[params[1]]["step"] = torch.tensor(50.0)


def edit_state_in_place(optimizer, params):
    optimizer.state[params[0]]["exp_avg_sq"].mul_(9)
    optimizer.state[params[1]]["step"].fill_(1)


def replace_the_data_of_state(optimizer, params):
    optimizer.state[params[0]]["exp_avg"].data = torch.ones(9, 20)
    optimizer.state[params[1]]["step"].data = torch.tensor(50.0)


def replace_an_entry(optimizer, params):
    optimizer.state[params[0]] = {k: 2 * v for k, v in optimizer.state[params[0]].items()}


def delete_state(optimizer, params):
    del optimizer.state[params[0]]
    optimizer.state[params[1]].clear()


def replace_all_state(optimizer, params):
    optimizer.state = type(optimizer.state)(dict)


def move_the_weights(optimizer, params):
    params[0].data = params[0].data * 2
    params[0].grad = None
    torch.utils.swap_tensors(params[1], torch.nn.Parameter(torch.ones(20, 7)))


def swap_the_parameters(optimizer, params):
    optimizer.param_groups[0]["params"] = clones(params)


def add_a_group(optimizer, params):
    optimizer.add_param_group({"params": make_params([(5,)]), "lr": 0.3, "name": "late"})
    assert optimizer.param_groups[1]["name"] == "late"


def change_options(optimizer, params):
    optimizer.param_groups[0].update(lr=0.2, betas=[0.5, 0.6], maximize=True, weight_decay=0)


@pytest.mark.parametrize(
    "meddle",
    [
        replace_state,
        edit_state_in_place,
        replace_the_data_of_state,
        replace_an_entry,
        delete_state,
        replace_all_state,
        move_the_weights,
        swap_the_parameters,
        add_a_group,
        change_options,
    ],
)
def test_meddling_between_steps(meddle):
    side_by_side(meddle)


def test_momentum_can_be_switched_on():
    side_by_side(lambda o, _: o.param_groups[0].update(momentum=0.9), "SGD", dampening=0.5)


def test_a_tensor_rate_stays_live():
    side_by_side(lambda o, _: o.param_groups[0]["lr"].fill_(0.5), lr=torch.tensor(0.1))
    rate = torch.tensor(0.25)
    optimizer = ds.AdamW(make_params(), lr=rate)
    optimizer.load_state_dict(ds.AdamW(make_params(), lr=0.5).state_dict())
    assert optimizer.param_groups[0]["lr"] is rate
    assert rate == 0.5


SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 2),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 9),
    "from zero": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 5),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=12),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, step_size_up=3),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_outside_schedulers(name, scheduler):
    runs = []
    for library in (ds, torch.optim):
        runs.append(make_params())
        optimizer = getattr(library, name)(runs[-1], lr=0.1)
        schedule = SCHEDULERS[scheduler](optimizer)
        for step in range(10):
            train(optimizer, runs[-1], 1, step)
            schedule.step()
    torch.testing.assert_close(*runs)


def test_closure_and_hooks():
    params, calls = make_params(), []
    optimizer = ds.SGD(params, lr=0.5, foreach=True, fused=False)
    for kind in ("step", "state_dict", "load_state_dict"):
        for time in ("pre", "post"):
            register = getattr(optimizer, f"register_{kind}_{time}_hook")
            register(lambda *_, call=f"{time} {kind}": calls.append(call))

    def closure():
        calls.append("closure")
        params[0].square().sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    optimizer.load_state_dict(optimizer.state_dict())
    assert not params[0].any()
    assert calls == [
        "pre step",
        "closure",
        "post step",
        "pre state_dict",
        "post state_dict",
        "pre load_state_dict",
        "post load_state_dict",
    ]


def test_global_hooks_and_the_profiler_see_each_step_once():
    class Mine(ds.SGD):
        def step(self, closure=None):
            return super().step(closure)

    optimizers, calls = [kind(make_params()) for kind in (ds.SGD, Mine)], []
    with register_optimizer_step_pre_hook(lambda _, args, kwargs: calls.append(kwargs)):
        for optimizer in optimizers:
            optimizer.step(closure=None)
    assert calls == 2 * [{"closure": None}]
    with torch.profiler.profile() as profile:
        optimizers[0].step()
    assert [event.name for event in profile.events()].count("Optimizer.step#SGD.step") == 1


def test_grad_scaler():
    ours, theirs = make_params(), make_params()
    for params, optimizer in ((ours, ds.AdamW(ours)), (theirs, torch.optim.AdamW(theirs))):
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1.0, float("inf"), 1.0):
            optimizer.zero_grad()
            scaler.scale(factor * sum(param.square().sum() for param in params)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[params[0]]["step"] == 2
    torch.testing.assert_close(ours, theirs)


def test_autograd_sees_the_write():
    (param,) = make_params([(4,)])
    loss = param.square().sum()
    train(ds.SGD([param]), [param], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_weight_listed_twice_is_updated_once():
    once, twice = make_params(), make_params()
    assert_equal(train(ds.AdamW(once), once, 3), train(ds.AdamW(twice + twice[:1]), twice, 3))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::2]])
def test_weights_that_share_memory_are_updated_in_turn(view):
    torch.set_num_threads(2)
    runs = []
    for library in (ds, torch.optim):
        runs.append(torch.ones(600_000))
        params = [torch.nn.Parameter(view(runs[-1])) for _ in range(2)]
        train(library.AdamW(params, lr=0.1, foreach=False), params, 3)
    torch.testing.assert_close(*runs)


def test_state_follows_a_change_of_dtype():
    model = torch.nn.Linear(4, 3)
    optimizer = ds.AdamW(model)
    train(optimizer, list(model.parameters()), 2)
    model.double()
    twin = torch.optim.AdamW(clones(model.parameters()))
    twin.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    runs = [train(each, params_of(each), 2) for each in (optimizer, twin)]
    torch.testing.assert_close(*runs)


def test_a_gradient_of_another_dtype(backend):
    (param,) = make_params([(40,)])
    expected = param.detach() - 0.5
    param.grad_dtype = torch.float64
    param.grad = torch.ones(40, dtype=torch.float64)
    ds.SGD([param], lr=0.5, backend=backend).step()
    assert_equal(param.detach(), expected)


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"lr_decay": 0.1})]
)
def test_sparse_gradients(name, options, backend):
    runs = []
    for make in (getattr(ds, name), getattr(torch.optim, name)):
        torch.manual_seed(0)
        table = torch.nn.Embedding(10, 5, sparse=True)
        extra = {"backend": backend} if not runs else {}
        optimizer = make(table.parameters(), lr=0.1, **options, **extra)
        for rows in ([1, 1, 7], [7, 2], [], [9]):
            optimizer.zero_grad()
            table(torch.tensor(rows, dtype=torch.long)).square().sum().backward()
            optimizer.step()
        runs.append(table.weight)
    torch.testing.assert_close(*runs)


def test_a_sparse_gradient_is_refused_where_torch_refuses_it():
    table = torch.nn.Embedding(10, 5, sparse=True)
    table(torch.tensor([1])).sum().backward()
    optimizer = ds.AdamW(table)
    with unchanged(optimizer), pytest.raises(ds.StepError, match=r"weight.*sparse=False"):
        optimizer.step()


def test_the_count_goes_on_where_float32_ends():
    params = make_params()
    optimizer = ds.AdamW(params)
    train(optimizer, params, 2)
    for param in params:
        optimizer.state[param]["step"].fill_(2**24 - 2)
    train(optimizer, params, 5)
    assert optimizer.state[params[0]]["step"].item() == 2**24 + 3


def test_under_torch_compile():
    ours, theirs = (ds.AdamW(make_params()) for _ in range(2))
    compiled = torch.compile(ours.step, backend="eager")
    for step in range(3):
        give_gradients(params_of(ours), step)
        compiled()
    train(theirs, params_of(theirs), 3)
    assert_same_optimizer(ours, theirs)


@pytest.mark.parametrize("name", [name for name in ds.__all__ if hasattr(torch.optim, name)])
def test_torchs_arguments_are_taken_in_torchs_order(name):
    if name in ("Optimizer", "Adafactor"):
        pytest.skip("not the same thing as torch's")
    theirs = list(inspect.signature(getattr(torch.optim, name)).parameters.values())[1:]
    params = make_params([(3, 3)])
    positional = [p.default for p in theirs if p.kind is p.POSITIONAL_OR_KEYWORD]
    ours = list(inspect.signature(getattr(ds, name)).parameters)[1:]
    assert ours[: len(positional)] == [p.name for p in theirs[: len(positional)]]
    optimizer = getattr(ds, name)(params, **{p.name: p.default for p in theirs})
    assert optimizer.defaults == getattr(ds, name)(params).defaults


def test_a_gradient_that_autograd_knows_to_be_zero():
    runs = [make_params([(4,)]) for _ in "ab"]
    for (param,), library in zip(runs, (ds, torch.optim), strict=True):
        param.sgn().sum().backward()
        library.AdamW([param]).step()
    torch.testing.assert_close(*runs)


def test_a_new_group_takes_edited_defaults():
    optimizer = ds.SGD(make_params())
    optimizer.defaults["lr"] = 0.5
    optimizer.add_param_group({"params": make_params(), "layer_decay": 1, "max_momentum": 1})
    assert optimizer.param_groups[1]["lr"] == 0.5


def test_a_slot_written_before_the_first_step_counts():
    params = make_params([(4,)])
    optimizer = ds.SGD(params, momentum=0.5)
    optimizer.write_slot(params[0], "momentum_buffer", torch.ones(4))
    train(optimizer, params, 1, scale=0)
    assert_equal(optimizer.read_slot(params[0], "momentum_buffer"), torch.full((4,), 0.5))


def test_a_group_that_is_appended_by_hand_is_told_the_way():
    optimizer = ds.AdamW(make_params())
    optimizer.param_groups.append({**optimizer.defaults, "params": make_params()})
    with pytest.raises(ds.ConfigError, match=r"param_groups\[1\].type: .* add_param_group"):
        optimizer.step()
