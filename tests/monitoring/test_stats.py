"""`monitor` gives the norms that torch measures around the step, and changes nothing in it."""

import json
import math
import pickle

import pytest
import torch
from torch import nn

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS
from downslope.rules import Algorithm, Options, Pass
from downslope.testing.variants import fullest

from support.helpers import (
    KERNEL_TYPES,
    assert_same_optimizer,
    clones,
    give_gradients,
    make_params,
    params_of,
    train,
)

SHAPES = [(6, 40), (6, 40), (37,)]
CLIP = {"global_norm": 1.0, "value": 0.05}


def norm(tensor):
    dense = tensor.detach().to_dense()
    return torch.linalg.vector_norm(dense.cdouble()).item()


def check_steps(params, recipe, steps=3, give=give_gradients, rel=1e-6):
    """Against torch's norms of the weights around each step, and a twin without `monitor`."""
    named = [(f"p{at}", param) for at, param in enumerate(params)]
    optimizer = ds.build(named, recipe | {"monitor": True})
    twin = ds.build([(name, clones([param])[0]) for name, param in named], recipe)

    def weights():
        is_half = params[0].dtype == torch.bfloat16
        found = optimizer.master_weights() if is_half else dict(named)
        return {name: weight.detach().clone() for name, weight in found.items()}

    for step in range(steps):
        before = weights()
        for each in (optimizer, twin):
            give(params_of(each), step)
            each.step()
        stats, after = optimizer.stats(), weights()
        assert (stats.step, set(stats)) == (step + 1, set(after))
        for name, param in named:
            weight, update = norm(after[name]), norm(after[name] - before[name])
            expected = norm(param.grad), weight, update, update / weight
            assert stats[name] == pytest.approx(expected, rel=rel, abs=0), (name, step)
    assert_same_optimizer(optimizer, twin)


@pytest.mark.parametrize("name", KERNEL_TYPES)
@pytest.mark.parametrize("backend", ["torch", pytest.param("cpu", marks=pytest.mark.full)])
def test_every_algorithm(name, backend):
    check_steps(make_params(SHAPES), fullest(name) | {"clip": CLIP, "backend": backend})


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"type": "prodigy", "slice_p": 3}),
        (torch.complex128, {"maximize": True}),
        (torch.bfloat16, {"rounding": "master", "state_bits": 8, "min_quantized_size": 0}),
    ],
)
def test_storage_in_the_cpu_kernels(dtype, options):
    check_steps(make_params(SHAPES, dtype), {"type": "adamw", **options})


@pytest.mark.full
@pytest.mark.parametrize("bits", [32, 8])
def test_triton_kernels(bits):
    functions = pytest.importorskip("downslope.backends.triton.functions")
    if not functions.is_interpreted():
        pytest.skip("the GPU tests run them")
    recipe = {"type": "adamw", "state_bits": bits, "min_quantized_size": 0, "backend": "triton"}
    check_steps(make_params(SHAPES), recipe | {"clip": CLIP}, steps=2)


@pytest.mark.parametrize(
    "options",
    [
        {"cautious": True, "cautious_decay": True, "update_clip": 0.5, "weight_decay": 1.0},
        {"schedule_free": True},
        {"schedule_free": True, "type": "muon"},
        {"ema": 0.9},
    ],
)
def test_the_update_is_that_after_the_transforms(options):
    check_steps(make_params(SHAPES), {"type": "adamw", "backend": "torch", **options})


def test_stochastic_rounding_draws_the_same_noise_and_is_not_in_the_update():
    params = make_params([(64, 64)], torch.bfloat16)
    optimizer, twin = ds.Lion(params, lr=1e-4, monitor=1), ds.Lion(clones(params), lr=1e-4)
    for each in (optimizer, twin):
        train(each, params_of(each), 3)
    assert_same_optimizer(optimizer, twin)
    (norms,) = optimizer.stats().values()
    assert norms.update_norm == pytest.approx(64 * 1e-4, rel=1e-2)


def sparse_gradients(params, step):
    """Row 2 comes twice."""
    for param in params:
        values = torch.randn(3, param.shape[1], generator=torch.Generator().manual_seed(step))
        rows, values = [[2, step, 2]], values.to(param.dtype)
        param.grad = torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=True)


@pytest.mark.parametrize(
    "recipe",
    [
        {"type": "sgd"},
        {"type": "adagrad", "clip": 1.0},
        {"type": "adagrad", "backend": "torch"},
        {"type": "sgd", "momentum": 0.9, "backend": "torch"},
    ],
)
def test_sparse_gradients(recipe):
    check_steps(make_params(SHAPES[:2]), recipe | {"lr": 0.1}, give=sparse_gradients)


def test_strided_weights():
    params = make_params([(6, 40)])
    params[0].data = torch.randn(6, 80)[:, ::2]
    for give in (give_gradients, sparse_gradients):
        check_steps(params, {"type": "sgd", "lr": 0.1, "backend": "torch"}, give=give)


class ThereAndBackOptions(Options):
    lr: float = 0.1
    monitor: str = "its own"


def there(state, hp):
    state.p = state.p + 1


def back(state, hp):
    state.p = state.p - 1 - hp.lr


class ThereAndBack(Algorithm):
    """It rests at its first step, never reads the gradient, and moves the weights twice."""

    name, options = "there_and_back", ThereAndBackOptions

    def slots(self, options, shape):
        return {}

    def stages(self, options, step):
        return [Pass(there), Pass(back)] if step.t > 1 else []


@pytest.fixture
def outside():
    ds.register_optimizer(ThereAndBack)
    yield ThereAndBack.name
    del ALGORITHMS[ThereAndBack.name]


def test_an_outside_algorithm_that_assigns_the_weights(outside):
    check_steps(make_params(SHAPES), {"optimizer": {"type": outside}})


def test_an_outside_algorithm_keeps_its_option_of_that_name(outside):
    first, second = make_params(SHAPES[:2])
    groups = [{"params": [first]}, {"params": [second], "monitor": "b"}]
    optimizer = ds.build(groups, {"type": outside, "monitor": "a"})
    assert [group["monitor"] for group in optimizer.param_groups] == ["a", "b"]


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 2))


@pytest.mark.parametrize(
    ("options", "rel"),
    [
        ({"gradients": "release"}, 1e-6),
        ({"gradients": "release", "clip": 0.1}, 1e-6),
        ({"gradients": "release", "type": "prodigy", "d0": 1e-2, "slice_p": 2}, 1e-6),
        ({"gradients": "compress", "min_quantized_size": 0}, 1e-2),
    ],
)
def test_gradient_modes(options, rel):
    model, inputs = small_model(), torch.randn(4, 8)
    optimizer = ds.build(model, {"type": "adamw", "backend": "torch", "monitor": 1, **options})
    for _ in range(2):
        before = small_model()
        before.load_state_dict(model.state_dict())
        before(inputs).square().sum().backward()
        optimizer.backward(model(inputs).square().sum())
        optimizer.step()
        optimizer.zero_grad()
        for (name, new), old in zip(model.named_parameters(), before.parameters(), strict=True):
            found = optimizer.stats()[name]
            assert found.grad_norm == pytest.approx(norm(old.grad), rel=rel)
            assert found[1:3] == pytest.approx((norm(new), norm(new - old)))


def test_a_loss_scale_is_taken_out():
    (param,) = make_params([(9,)])
    optimizer = ds.AdamW([("w", param)], monitor=True, backend="torch")
    param.grad, optimizer.grad_scale = torch.full((9,), 1024.0), torch.tensor(1024.0)
    optimizer.step()
    assert optimizer.stats()["w"].grad_norm == pytest.approx(3)


def test_steps_are_counted_through_a_resume_and_the_history_is_bounded():
    params, recipe = make_params(SHAPES), {"type": "adamw", "monitor": {"every": 3, "history": 4}}
    optimizer = ds.build(params, recipe)
    train(optimizer, params, 2)
    assert (optimizer.stats(), optimizer.stats().step) == ({}, 0)
    train(optimizer, params, 138)
    assert [it.step for it in optimizer.stats_history()] == [129, 132, 135, 138]
    assert len(optimizer._engine.monitor.samples) < 40
    resumed, copied = ds.build(clones(params), recipe), pickle.loads(pickle.dumps(optimizer))
    resumed.load_state_dict(optimizer.state_dict())
    assert copied.stats() == optimizer.stats()
    for each in (optimizer, resumed, copied):
        train(each, params_of(each), 1)
        assert (each.stats().step, each.stats()) == (141, optimizer.stats())
    optimizer.reset_state()
    assert not optimizer.stats_history()


def test_the_table_the_records_and_the_groups_follow_the_model():
    model = small_model()
    rule = {"match": {"ndim": 1}, "name": "vectors"}
    optimizer = ds.AdamW(model, groups=[rule], monitor=True)
    train(optimizer, list(model.parameters())[:3], 1)
    stats = optimizer.stats()
    assert list(stats) == ["0.weight", "0.bias", "2.weight"]
    matrices = math.hypot(norm(model[0].weight.grad), norm(model[2].weight.grad))
    assert stats.groups["group 0"].grad_norm == pytest.approx(matrices)
    assert stats.groups["vectors"] == pytest.approx(stats["0.bias"])
    record = {"step": 1, "name": "0.bias", "group": "vectors", **stats["0.bias"]._asdict()}
    assert json.loads(json.dumps(optimizer.stats_history().records()))[1] == record
    figures = [f"{value:.3e}" for value in stats["0.bias"]]
    assert str(stats).splitlines()[3].split() == ["0.bias", "vectors", *figures]


def test_a_group_that_joins_later_may_repeat_a_name():
    first, second = make_params(SHAPES[:2])
    optimizer = ds.AdamW([("w", first)], monitor=True)
    train(optimizer, [first], 1)
    optimizer.add_param_group({"params": [("w", second)]})
    train(optimizer, [first, second], 1)
    weights = [it.weight_norm for it in optimizer.stats().values()]
    assert weights == pytest.approx([norm(first), norm(second)])
    assert [len(it) for it in optimizer.stats_history()] == [1, 2]


@pytest.mark.parametrize(
    ("given", "every"), [(True, 1), (7, 7), ("7", 7), ({}, 1), ({"every": 7}, 7), (False, None)]
)
def test_the_forms_of_the_setting(given, every):
    recipe = ds.Recipe.load({"optimizer": "adamw", "monitor": given})
    assert getattr(recipe.settings.monitoring, "every", None) == every
    assert ds.Recipe.load(recipe.to_dict()) == recipe


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"monitor": -1}, "^monitor: got -1; expected a mapping or a whole number >= 1"),
        ({"monitor": {"every": 0}}, "^monitor.every: got 0"),
        ({"monitor": {"evry": 2}}, "^monitor.evry.*Did you mean 'every'"),
        ({"monitor": {}, "optimizer": "lbfgs"}, "^monitor: does not apply to lbfgs"),
    ],
)
def test_mistakes(recipe, message):
    with pytest.raises(ds.ConfigError, match=message):
        ds.Recipe.load({"optimizer": "adamw"} | recipe)


def test_reports_say_whether_it_is_on():
    with pytest.raises(ds.ConfigError, match="monitor: true"):
        ds.AdamW(make_params()).stats()
    optimizer = ds.AdamW(make_params(), monitor=50)
    assert "one step in 50" in optimizer.explain()
    assert "history of monitor" in str(optimizer.memory())
