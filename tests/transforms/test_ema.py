"""The moving average of the weights: its maths, its storage, swapping it in, and checkpoints."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS
from downslope.rules import Algorithm, Options, Pass, Update, maximum

from support.averages import MovingAverage
from support.helpers import (
    assert_equal,
    assert_same_optimizer,
    clones,
    give_gradients,
    make_params,
    through_a_file,
    train,
    unchanged,
)

RECIPE = {"type": "adamw", "lr": 0.05, "ema": 0.9}


def follow(optimizer, params, steps, average, start=0, stepped=lambda step, params: params):
    for step in range(start, start + steps):
        optimizer.zero_grad()
        give_gradients(stepped(step, params), step)
        optimizer.step()
        average.update()
        average.check(optimizer)


def now_and_then(step, params):
    """The first rests for three steps in five, and the last starts late."""
    return [p for p, on in zip(params, (step % 5 < 2, True, step > 6), strict=True) if on]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"decay": 0.8},
        {"decay": 0.8, "warmup": True},
        {"warmup": True, "warmup_power": 0.75, "start": 3},
        {"decay": 0.7, "interval": 3, "start": 1},
    ],
    ids=str,
)
def test_the_average_is_right_whether_or_not_a_parameter_has_a_gradient(options, backend):
    params, plain = make_params(dtype=torch.float64), make_params(dtype=torch.float64)
    recipe = {"type": "sgd", "lr": 0.1, "backend": backend}
    optimizer = ds.build(params, recipe | {"ema": options})
    follow(optimizer, params, 15, MovingAverage(params, **options), stepped=now_and_then)
    without = ds.build(plain, recipe)
    for step in range(15):
        without.zero_grad()
        train(without, now_and_then(step, plain), 1, step)
    assert_equal(params, plain)


def test_rows_that_a_sparse_gradient_leaves_out_are_averaged_too():
    table = nn.Embedding(6, 4, sparse=True)
    optimizer = ds.SGD(table, lr=0.5, ema=0.5, backend="torch")
    average = MovingAverage([table.weight], 0.5)
    for rows in ([0, 1], [2, 2], [3], [0]):
        optimizer.zero_grad()
        table(torch.tensor(rows)).square().sum().backward()
        optimizer.step()
        average.update()
        average.check(optimizer)


def test_steps_in_which_the_algorithm_rests_are_averaged_too():
    params = make_params()
    optimizer = ds.Prodigy(params, d0=0.1, ema=0.5, backend="torch")
    average = MovingAverage(params, 0.5)
    for at, rate in enumerate((1.0, 0.0, 1.0)):
        optimizer.param_groups[0]["lr"] = rate
        follow(optimizer, params, 3, average, 3 * at)


def test_a_skipped_step_leaves_the_average_alone():
    params = make_params()
    optimizer = ds.build(params, RECIPE | {"nonfinite": "skip"})
    train(optimizer, params, 3)
    params[0].grad[0, 0] = torch.nan
    with unchanged(optimizer), warnings.catch_warnings(action="ignore"):
        optimizer.step()


@pytest.mark.parametrize("transform", ["ema", "schedule_free"])
def test_an_algorithm_may_move_the_weights_in_several_passes(transform, monkeypatch):
    def floor(state, hp):
        state.p = maximum(state.p, 0.0)

    def both(state, hp):
        state.p = maximum(state.p - state.g * hp.lr, 0.0)

    class Projected(Algorithm):
        name = "projected"

        class options(Options):
            lr: float = 0.1
            apart: bool = True

        def slots(self, options, shape):
            return {}

        def stages(self, options, step):
            return (
                [Update(lambda state, hp: state.g), Pass(floor)] if options.apart else [Pass(both)]
            )

    monkeypatch.setitem(ALGORITHMS, "projected", Projected())
    runs = []
    for apart in (True, False):
        params, on = make_params(), {"ema": 0.5, "schedule_free": True}[transform]
        recipe = {"type": "projected", "apart": apart, transform: on, "backend": "torch"}
        optimizer = ds.build(params, recipe)
        train(optimizer, params, 4)
        optimizer.eval()
        runs.append(params)
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize(("bits", "error"), [(32, 0.005), (16, 0.02)])
def test_it_goes_on_beside_bfloat16_weights_where_torchs_stalls(bits, error):
    model = nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    optimizer = ds.SGD(model, lr=1.0, ema={"decay": 0.999, "bits": bits})
    torchs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    for step in range(301):
        model.weight.grad = torch.full_like(model.weight, -0.5 * (step == 1))
        optimizer.step()
        torchs.update_parameters(model)
    moved = optimizer.ema_weights()["weight"] - 1
    assert moved.mean().item() == pytest.approx(0.5 * (1 - 0.999**300), rel=error)
    assert (torchs.module.weight == 1).all()
    assert optimizer.memory()["ema_weights"] == 64 * 64 * bits // 8


def test_the_average_is_float32_whatever_the_states_width_and_can_be_paged_alone(tmp_path):
    params = make_params([(64, 64)], torch.bfloat16)
    ema = {"decay": 0.5, "paged": True}
    optimizer = ds.AdamW8bit(params, ema=ema, page_dir=tmp_path, backend="torch")
    assert optimizer.memory().paged_bytes == optimizer.memory()["ema_weights"] == 4 * 64 * 64
    assert "ema_weights paged" in optimizer.explain()
    follow_roughly = MovingAverage(params, 0.5)
    for step in range(3):
        train(optimizer, params, 1, step)
        follow_roughly.update()
    follow_roughly.check(optimizer, rtol=2**-7, atol=0)
    state = optimizer.state[params[0]]
    assert [key for key in state if ds.state.paging.is_in_a_file(state[key])] == ["ema_weights"]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float16, {"eps": 1e-4}),
        (torch.bfloat16, {"rounding": "kahan"}),
        (torch.complex64, {"ema": {"decay": 0.9, "bits": 16}, "min_quantized_size": 0}),
    ],
    ids=str,
)
def test_eval_swaps_the_average_in_and_train_undoes_it_to_the_bit(dtype, options):
    params = make_params(dtype=dtype)
    optimizer = ds.build(params, RECIPE | options | {"backend": "torch"})
    for step in range(4):  # The first has rested since, and the last has never been stepped.
        optimizer.zero_grad()
        train(optimizer, now_and_then(step, params), 1, step)
    before, averages = clones(params), optimizer.ema_weights()
    with unchanged(optimizer), torch.inference_mode(), optimizer.eval_weights():
        assert_equal(params, [it.to(dtype) for it in averages.values()])
        assert_equal(optimizer.ema_weights(), averages)
        assert not torch.equal(params[0], before[0])
        with pytest.raises(ds.StepError, match=r"train\(\)"):
            optimizer.step()


def resumed(optimizer, params, recipe, **options):
    twins = clones(params)
    twin = ds.build(twins, recipe)
    twin.load_state_dict(through_a_file(optimizer.state_dict()), **options)
    return twin, twins


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_resume_is_exact_in_either_mode(mode):
    params, recipe = make_params(), RECIPE | {"ema": {"decay": 0.9, "warmup": True}}
    optimizer = ds.build(params, recipe)
    train(optimizer, params, 3)
    optimizer.zero_grad()
    train(optimizer, params[1:], 2, 3)
    getattr(optimizer, mode)()
    runs = (optimizer, params), resumed(optimizer, params, recipe)
    for each, its_params in runs:
        each.train()
        train(each, its_params, 3, 5)
    assert_same_optimizer(optimizer, runs[1][0])


def small_run(recipe=RECIPE):
    model = nn.ParameterList(make_params())
    return model, ds.build(model, recipe)


def load_distributed(path, model, optimizer, planner=None):
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path, planner=planner)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_distributed_checkpoint_resumes_exactly_in_either_mode(mode, tmp_path):
    runs = (model, optimizer), (_, twin) = small_run(), small_run()
    train(optimizer, list(model)[:2], 4)
    optimizer.zero_grad()
    getattr(optimizer, mode)()
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    if mode == "eval":  # It loads only the keys that the optimizer has.
        with pytest.raises(ds.CheckpointError, match=r"call optimizer\.eval\(\) before"):
            load_distributed(tmp_path, *runs[1])
        twin.eval()
    load_distributed(tmp_path, *runs[1])
    for its_model, each in runs:
        each.train()
        train(each, list(its_model), 3, 4)
    assert_same_optimizer(optimizer, twin)


@pytest.mark.parametrize("start", [0, 7])
def test_it_can_be_added_on_resume_and_start_counts_the_runs_steps(start):
    params, ema = make_params(), {"decay": 0.9, "warmup": True, "start": start}
    optimizer = ds.AdamW(params, lr=0.05)
    train(optimizer, params, 5)
    twin, twins = resumed(optimizer, params, RECIPE | {"ema": ema})
    with twin.eval_weights():
        assert_equal(twins, params)
    follow(twin, twins, 6, MovingAverage(twins, **ema, step=5), 5)
    assert_equal(twins, train(optimizer, params, 6, 5))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_it_can_be_added_to_a_distributed_checkpoint(tmp_path):
    (model, optimizer), (twin_model, twin) = small_run({"type": "adamw", "lr": 0.05}), small_run()
    train(optimizer, list(model), 4)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    load_distributed(tmp_path, twin_model, twin, dcp.DefaultLoadPlanner(allow_partial_load=True))
    twins = list(twin_model)
    average = MovingAverage(twins, 0.9, step=4)
    average.check(twin)
    follow(twin, twins, 3, average, 4)


def test_it_can_be_dropped_on_resume_even_from_evaluation_mode():
    params = make_params()
    optimizer = ds.build(params, RECIPE)
    before = clones(train(optimizer, params, 3))
    optimizer.eval()
    twin, twins = resumed(optimizer, params, {"type": "adamw", "lr": 0.05}, options="recipe")
    twin.train()
    assert_equal(twins, before)
    train(twin, twins, 1)
    assert set(twin.state[twins[0]]) == {"step", "exp_avg", "exp_avg_sq"}


def test_a_checkpoint_that_has_lost_its_average_is_refused():
    params = make_params()
    optimizer = ds.build(params, RECIPE)
    train(optimizer, params, 2)
    saved = copy.deepcopy(optimizer.state_dict())
    del saved["state"][1]["ema_weights"]
    with pytest.raises(ds.CheckpointError, match="'ema_weights' is missing"):
        optimizer.load_state_dict(saved)


def test_its_options_can_be_edited_in_place():
    params = make_params()
    optimizer, average = ds.build(params, RECIPE), MovingAverage(params, 0.9)
    follow(optimizer, params, 3, average)
    optimizer.param_groups[0]["ema"]["decay"] = average.decay = 0.5
    follow(optimizer, params, 3, average, 3)
    optimizer.param_groups[0]["ema"] = average.decay = 0.7
    follow(optimizer, params, 3, average, 6)


def test_a_fallback_inherits_it_and_a_rule_can_turn_it_off():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4))
    rule = {"match": {"name": "2.*"}, "optimizer": {"ema": False}}
    recipe = {"optimizer": {"type": "muon", "ema": 0.99}, "groups": [rule]}
    optimizer = ds.build(model, recipe)
    assert sorted(optimizer.ema_weights()) == ["0.bias", "0.weight", "1.bias", "1.weight"]
    assert ds.Recipe.load(optimizer.recipe.to_dict()) == optimizer.recipe
    assert optimizer.recipe.to_dict()["optimizer"]["ema"] == {"decay": 0.99}


@pytest.mark.parametrize("value", [True, 0.99, "teacher"])
def test_a_programs_own_key_in_a_group_stays_its_own(value):
    params = make_params()
    with pytest.warns(UserWarning, match="ema.*has no effect. To average this group, write"):  # noqa: PT031
        optimizer = ds.AdamW([{"params": params, "ema": value}])
        train(optimizer, params, 2)
        optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["ema"] == value
    assert "ema_weights" not in optimizer.state[params[0]]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"ema": 1.0}, r"ema\.decay: got 1\.0; expected a number > 0 and < 1"),
        ({"ema": {"dekay": 0.9}}, r"ema\.dekay: unknown option.*'decay'"),
        ({"ema": {"bits": 8}}, r"ema\.bits: got 8; expected 16 or 32"),
        ({"ema": [0.9]}, r"ema: got \[0\.9\]; expected a mapping or true or false"),
        ({"schedule_free": 0.9}, "schedule_free: got 0.9; expected a mapping or true or false"),
        ({"ema": True, "schedule_free": True}, "ema: cannot go with schedule_free"),
        ({"type": "schedule_free_adamw", "ema": True}, "ema: cannot go with schedule_free_adamw"),
        ({"type": "lbfgs", "ema": True}, "ema: does not apply to lbfgs"),
    ],
)
def test_mistakes_are_named(recipe, message):
    with pytest.raises(ds.ConfigError, match=message):
        ds.build(make_params(), {"type": "adamw"} | recipe)


@pytest.mark.parametrize("off", [None, False, "false"])
def test_there_are_no_averages_to_ask_for_without_it(off):
    with pytest.raises(ds.ConfigError, match="ema: is not on"):
        ds.AdamW(make_params(), ema=off).ema_weights()


def test_at_the_top_of_a_recipe_it_is_pointed_to_the_optimizer():
    with pytest.raises(ds.ConfigError, match="ema: belongs to the optimizer"):
        ds.Recipe.load({"optimizer": "adamw", "ema": 0.999})
