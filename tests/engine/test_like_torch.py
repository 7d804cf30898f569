"""What real programs do around a step, with the result that torch.optim gives them."""

import copy
import gc
import math
import multiprocessing
import pickle
import weakref

import pytest
import torch
from torch import nn

import downslope as ds

from support.helpers import assert_equal, give_gradients, make_params, train, unchanged

IN_TORCH = ["SGD", "Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adagrad", "Adadelta", "RMSprop"]


@pytest.mark.parametrize("name", IN_TORCH)
def test_a_forbidden_transition_stays_forbidden(name):
    runs = []
    for library in (ds, torch.optim):
        runs.append(nn.Parameter(torch.tensor([0, 0, -math.inf])))
        optimizer = getattr(library, name)([runs[-1]], lr=0.1, weight_decay=0)
        for _ in range(3):
            optimizer.zero_grad()
            (runs[-1].logsumexp(0) - runs[-1][0]).backward()
            optimizer.step()
    torch.testing.assert_close(*runs)
    assert runs[0][2] == -math.inf


@pytest.mark.parametrize("cycled", [False, True])
def test_a_momentum_key_means_nothing_to_adamw(cycled):
    runs = []
    for library in (ds, torch.optim):
        runs.append(make_params())
        optimizer = library.AdamW(runs[-1], lr=0.1)
        if cycled:
            torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        optimizer.param_groups[0]["momentum"] = 0.1
        train(optimizer, runs[-1], 5)
    torch.testing.assert_close(*runs)


def test_a_momentum_key_for_muon_leaves_its_fallback_alone():
    runs = [make_params() for _ in "ab"]
    for params, count in zip(runs, (1, 2), strict=True):
        optimizer = ds.Muon(params)
        for group in optimizer.param_groups[:count]:
            group["momentum"] = 0.5
        train(optimizer, params, 3)
    assert_equal(*runs)


@pytest.mark.parametrize("zeros", [1, 150])
def test_percentile_clipping_lets_a_tensor_train_whose_first_gradients_are_zero(zeros):
    (param,) = make_params([(4,)])
    expected, optimizer = param.detach() - 0.3, ds.SGD([param], lr=0.1, percentile_clipping=5)
    for value in [*zeros * [0.0], 1.0, 0.0, 1.0, 50.0]:
        param.grad = torch.full_like(param, value)
        optimizer.step()
    torch.testing.assert_close(param.detach(), expected)


@pytest.mark.parametrize("name", ["adamw_8bit", "prodigy", "muon", "adafactor"])
def test_a_parameter_that_has_left_is_freed_at_once(name):
    """As in Gaussian splatting, which replaces a parameter and its state again and again."""
    model = nn.ParameterDict({"points": make_params([(8, 40)])[0]})
    optimizer, gone = ds.build(model, {"type": name, "clip": {"global_norm": 1.0}}), []
    (params,) = (group["params"] for group in optimizer.param_groups)
    gc.disable()
    try:
        for _ in range(50):
            train(optimizer, params, 2)
            entry = optimizer.state.pop(params[0])
            gone += map(weakref.ref, (params[0], params[0].grad, *entry.values()))
            params[0] = model["points"] = nn.Parameter(params[0].detach().clone())
            optimizer.state[params[0]] = {key: entry.pop(key).clone() for key in list(entry)}
            assert not [reference for reference in gone if reference() is not None]
    finally:
        gc.enable()
    assert optimizer.state[params[0]]["step"] == 100


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_knows_its_own_parameters(clone):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4))
    optimizer = ds.AdamW(model)
    train(optimizer, list(model.parameters()), 1)
    twin = clone(optimizer)
    assert twin.explain() == optimizer.explain()
    twin.param_groups[0]["type"] = "lion"
    with pytest.raises(ds.ConfigError, match="belongs to 'adamw'"):
        twin.step()


def lazy_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 2))


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_lazy_module_before_its_first_call(name):
    runs, batch = [], torch.randn(6, 3)
    for early in (True, False):
        model = lazy_model()
        optimizer = ds.build(model, name) if early else None
        if early:
            assert "no shape yet" in optimizer.explain()
            assert not optimizer.state_dict()["state"]
        model(batch).square().sum().backward()
        (optimizer or ds.build(model, name)).step()
        runs.append(list(model.parameters()))
    assert_equal(*runs)


def test_a_lazy_module_is_refused_where_the_shape_decides():
    rule = {"match": {"ndim": 1}, "optimizer": {"weight_decay": 0}}
    with pytest.raises(ds.ConfigError, match="forward pass first"):
        ds.build(lazy_model(), {"optimizer": "adamw", "groups": [rule]})
    with pytest.raises(ds.ConfigError, match="forward pass first"):
        ds.Muon(lazy_model().parameters())


def test_grad_scaler_with_float16_weights_and_the_fused_flag():
    """The reference is torch's on float32 copies, which `master` rounding keeps too."""
    halves = make_params(dtype=torch.float16)
    wide = [nn.Parameter(param.detach().float()) for param in halves]
    ours = ds.SGD(halves, lr=0.5, fused=True, clip={"global_norm": 10.0})
    theirs, scaler = torch.optim.SGD(wide, lr=0.5), torch.amp.GradScaler("cpu", init_scale=64)
    for size in (1.0, math.inf, 0.125):
        ours.zero_grad()
        scaler.scale(size * sum(param.float().sum() for param in halves)).backward()
        scaler.step(ours)
        scaler.update()
        assert ours.last_step.skipped == (size == math.inf)
        if size < math.inf:
            for param in wide:
                param.grad = torch.full_like(param, size)
            norm = nn.utils.clip_grad_norm_(wide, 10.0)
            theirs.step()
            assert ours.last_step.grad_norm == pytest.approx(norm.item())
    torch.testing.assert_close(list(ours.master_weights().values()), [p.detach() for p in wide])


def test_the_fused_flag_changes_nothing_for_other_weights():
    assert not ds.AdamW(make_params(), fused=True)._step_supports_amp_scaling


def test_processes_that_share_state_all_count():
    """Another process's whole step falls inside ours, which is where counts can get lost."""
    params = make_params()
    optimizer = ds.AdamW(params)
    train(optimizer, params, 1)
    for param in params:
        for tensor in (param, *optimizer.state[param].values()):
            tensor.share_memory_()
    step = optimizer._engine.begin(optimizer.param_groups, optimizer.state)
    prepared = step.prepare(params)
    other = multiprocessing.get_context("fork").Process(target=train, args=(optimizer, params, 3))
    other.start()
    other.join(60)
    step.write(prepared)
    step.end()
    assert [optimizer.state[param]["step"] for param in params] == 3 * [5]


@pytest.mark.parametrize("clip", [{}, {"global_norm": 0.5}, {"value": 0.5}])
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sparse_rows_that_repeat_equal_the_dense_gradient(name, clip, backend):
    runs, rows = [], torch.tensor([[3, 0, 3, 3, 8]])
    for dense in (False, True):
        params = make_params([(9, 40), (9, 5), (9, 2, 3)])
        params[1].data = params[1].data.t().contiguous().t()
        optimizer = getattr(ds, name)(params, lr=0.1, clip=clip, backend=backend)
        for step in range(3):
            give_gradients(params, step)
            for param in params[: 3 - step % 2]:
                values = param.grad[:5]
                grad = torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=True)
                param.grad = grad.to_dense() if dense else grad
            optimizer.step()
        runs.append(params)
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize("row", [-1, 9])
def test_a_sparse_row_outside_the_table_is_refused(row):
    (param,) = make_params([(9, 4)])
    optimizer = ds.SGD([param])
    with unchanged(optimizer):
        parts = torch.tensor([[row]]), torch.ones(1, 4), (9, 4)
        param.grad = torch.sparse_coo_tensor(*parts, check_invariants=False)
        with pytest.raises(ds.StepError, match="names a row"):
            optimizer.step()


def test_a_saved_recipe_keeps_the_fused_flag():
    recipe = ds.Recipe.load({"type": "adamw", "fused": True, "clip": {"percentile": 5}})
    optimizer = ds.build(make_params(dtype=torch.float16), recipe.to_dict())
    assert optimizer._step_supports_amp_scaling


def test_a_parameter_that_comes_back_keeps_its_role():
    layers = [nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 4)]
    optimizer = ds.build(nn.ModuleList(layers), "muon")
    for group in optimizer.param_groups:
        group["params"] = [p for p in group["params"] if p is not layers[0].weight]
    optimizer.add_param_group({"params": [layers[0].weight]})
    assert optimizer.param_groups[-1]["type"] == "adamw"
