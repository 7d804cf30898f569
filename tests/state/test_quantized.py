"""8-bit and 16-bit state."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import downslope as ds
from benchmarks import drift
from benchmarks.workloads import WORKLOADS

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

NARROW = {"state_bits": 8, "min_quantized_size": 0}


def stored(values, slot, bits=8):
    param = torch.zeros_like(values, requires_grad=True)
    optimizer = ds.Adam([param], state_bits=bits, min_quantized_size=0)
    optimizer.write_slot(param, slot, values)
    return optimizer.read_slot(param, slot)


def tiled(numbers):
    return torch.tensor(numbers * 32).view(1, -1)


@given(
    st.lists(st.floats(0, 2.0**120, width=32), min_size=1, max_size=20), st.sampled_from([8, 16])
)
def test_a_second_moment_keeps_zero_and_sign_and_size(numbers, bits):
    values = tiled(numbers)
    back = stored(values, "exp_avg_sq", bits)
    assert torch.equal(back > 0, values > 0)
    assert (back[values == 0] == 0).all()
    inside = values >= max(1e-37, max(numbers) * 2.0**-40)
    torch.testing.assert_close(back[inside], values[inside], rtol=0.09, atol=0)
    assert_equal(stored(back, "exp_avg_sq", bits), back)


@given(st.lists(st.floats(-(2.0**120), 2.0**120, width=32), min_size=1, max_size=20))
def test_a_first_moment_keeps_zero_and_sign_and_size(numbers):
    values = tiled(numbers)
    back = stored(values, "exp_avg")
    assert (back[values == 0] == 0).all()
    assert (back.sign() * values.sign() >= 0).all()
    torch.testing.assert_close(back, values, rtol=0.07, atol=1e-38 + 2e-6 * max(map(abs, numbers)))


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("slot", ["exp_avg", "exp_avg_sq"])
def test_rounding_in_a_step_has_the_right_mean(bits, slot):
    param = torch.zeros(4000, 64, requires_grad=True)
    param.grad = torch.randn(1, 64).expand(4000, 64).contiguous()
    optimizer = ds.Adam([param], betas=(0, 0), state_bits=bits)
    optimizer.step()
    exact = param.grad[0] ** (2 if slot == "exp_avg_sq" else 1)
    values = optimizer.read_slot(param, slot)
    assert (values[0] - exact).abs().max() > 0
    # Between two codes on either side of a power of two, the mean can be off by a little.
    assert ((values.mean(0) / exact - 1).abs()).median() < {8: 5e-4, 16: 5e-5}[bits]


@pytest.mark.parametrize("stream", drift.STREAMS)
def test_drift(stream):
    (ours,) = drift.drifts(stream, [lambda params: ds.Adam(params, state_bits=8)])
    assert 0 < ours <= 0.10


@pytest.mark.parametrize(("name", "limit"), [("adamw_8bit", 2.1), ("lion_8bit", 1.06)])
def test_bytes_per_weight_in_memory_and_on_disk(name, limit, tmp_path):
    params = [torch.zeros(shape, requires_grad=True) for shape in WORKLOADS["gpt"]]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer, count = ds.build(params, name), sum(param.numel() for param in params)
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "file")
    assert optimizer.memory().total_bytes < (tmp_path / "file").stat().st_size <= limit * count


@pytest.mark.parametrize("bad", [math.inf, math.nan, 1e25])
def test_a_wild_gradient_does_not_spoil_its_block(bad, backend):
    runs = []
    for value in (bad, 1.0):
        runs.append(make_params([(2, 300)]))
        optimizer = ds.AdamW(runs[-1], **NARROW, backend=backend)
        for step in range(10):
            give_gradients(runs[-1], step)
            runs[-1][0].grad[0, 0] = value if step == 3 else 1.0
            optimizer.step()
    wild, calm = (params[0].detach().flatten() for params in runs)
    assert wild[1:].isfinite().all()
    assert not (wild[0] - calm[0]).abs() > 0.1
    if not math.isfinite(bad):
        torch.testing.assert_close(wild[1:], calm[1:], rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["adam", "lion", "rmsprop", "adagrad"])
def test_a_weight_whose_gradient_is_always_zero_does_not_move(name):
    params = make_params([(3, 300)])
    optimizer, start = ds.build(params, {"type": name, **NARROW}), clones(params)
    for step in range(50):
        give_gradients(params, step)
        params[0].grad[:, ::3] = 0
        optimizer.step()
    assert_equal(params[0][:, ::3], start[0][:, ::3])
    assert (params[0][:, 1::3] != start[0][:, 1::3]).float().mean() > 0.9


@pytest.mark.parametrize("bits", [32, 8])
def test_lion_decays_outside_the_sign(bits):
    (param,) = make_params([(64, 64)])
    expected = param.detach() * (1 - 0.1 * 0.5) ** 5
    train(ds.Lion([param], lr=0.1, weight_decay=0.5, state_bits=bits), [param], 5, scale=0)
    torch.testing.assert_close(param.detach(), expected)


def test_centered_rmsprop_survives_a_nearly_constant_gradient():
    param = torch.zeros(64, 64, requires_grad=True)
    optimizer, mean = ds.RMSprop([param], lr=1, centered=True, state_bits=8), torch.randn(64, 64)
    for _ in range(600):
        before, param.grad = param.detach().clone(), mean * (1 + 0.1 * torch.randn(64, 64))
        optimizer.step()
        assert (param - before).abs().max() < 30  # In float32 it is about 10.


def test_what_keeps_wider_state():
    params = make_params([(64, 64), (63, 64), (5000,), (1000, 8), (70, 70)])
    groups = [{"params": params[:-1]}, {"params": params[-1:], "state_bits": 32}]
    optimizer = ds.build(groups, "adamw_8bit")
    train(optimizer, params, 1)
    storage = [row.storage for row in optimizer.explain().rows]
    assert storage == ["8-bit", "float32", "bfloat16", "bfloat16", "float32"]
    assert "exp_avg" not in optimizer.state[params[0]]
    assert optimizer.state[params[2]]["exp_avg"].dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["adamw", "lion", "sgd"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_bits_depend_on_nothing_but_the_run(name, dtype, monkeypatch):
    """Not on threads, back end, page size, layout or torch's generator, which is left alone."""
    monkeypatch.setattr("downslope.backends.torch_backend.PAGE", 4096)
    recipe = {"type": name, **NARROW, "rounding": "stochastic"} | (
        {"momentum": 0.9} if name == "sgd" else {}
    )
    runs = []
    for threads, backend in [(1, "cpu"), (3, "cpu"), (1, "torch")]:
        torch.set_num_threads(threads)
        generator = torch.manual_seed(len(runs)).get_state()
        params = make_params([(301, 333), (2, 4500), (4, 9, 2, 2), (777,)], dtype)
        if threads == 3:
            params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
        runs.append(ds.build(params, recipe | {"backend": backend}))
        train(runs[-1], params, 4)
        assert_equal(torch.get_rng_state(), generator)
    assert_same_optimizer(runs[0], runs[1])
    if name != "adamw":  # torch's square root is not always the correctly rounded one.
        assert_same_optimizer(runs[0], runs[2])


@pytest.mark.parametrize(
    "options",
    [
        {"type": "adagrad", "initial_accumulator_value": 0.1},
        {"type": "prodigy", "slice_p": 3, "d0": 0.01},
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_slots_that_start_elsewhere_or_are_sampled(options, dtype):
    start, narrow, wide = (make_params([(40, 40)], dtype) for _ in range(3))
    optimizer = ds.build(narrow, options | NARROW)
    train(optimizer, narrow, 10)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, narrow, 10, start=10)
    train(ds.build(wide, options), wide, 20)
    assert 0 < (narrow[0] - wide[0]).norm() < 0.05 * (wide[0] - start[0]).norm()


def test_sparse_rows_leave_the_other_rows_codes_alone():
    table = torch.nn.Embedding(50, 300, sparse=True)
    optimizer = ds.build(table, "adagrad_8bit")
    for rows in ([1, 2], [2, 3]):
        before = optimizer.read_slot(table.weight, "sum")
        optimizer.zero_grad()
        table(torch.tensor(rows)).square().sum().backward()
        optimizer.step()
    after = optimizer.read_slot(table.weight, "sum")
    assert_equal(after[1], before[1])
    torch.testing.assert_close(after, before + table.weight.grad.to_dense() ** 2, rtol=0.12, atol=0)


def test_floats_put_into_the_state_are_encoded():
    (param,) = make_params([(64, 64)])
    optimizer = ds.Lion([param], state_bits=8)
    train(optimizer, [param], 2)
    optimizer.state[param]["exp_avg"] = torch.full((64, 64), 100.0)
    train(optimizer, [param], 1, scale=0)
    assert optimizer.read_slot(param, "exp_avg").mean() == pytest.approx(99, rel=1e-4)
    with unchanged(optimizer):
        with pytest.raises(ds.ConfigError, match="'exp_avg'"):
            optimizer.read_slot(param, "exp_avgg")
        with pytest.raises(ds.StepError, match="shape"):
            optimizer.write_slot(param, "exp_avg", torch.zeros(3))


@pytest.mark.parametrize(("saved", "loaded"), [(8, 32), (32, 8), (16, 8), (8, 16)])
def test_widths_convert_on_request_only(saved, loaded):
    params = make_params([(64, 64)])
    source, target = (ds.AdamW(params, state_bits=bits) for bits in (saved, loaded))
    train(source, params, 5)
    with unchanged(target), pytest.raises(ds.CheckpointError, match=r"state_bits.*convert=True"):
        target.load_state_dict(source.state_dict())
    target.load_state_dict(source.state_dict(), convert=True)
    for slot in ("exp_avg", "exp_avg_sq"):
        ours, theirs = (each.read_slot(params[0], slot) for each in (target, source))
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert target.memory() == ds.AdamW(params, state_bits=loaded).memory()


def test_torchs_checkpoint_loads_at_the_optimizers_width():
    params = make_params([(64, 64)])
    theirs, ours = torch.optim.AdamW(params), ds.build(params, "adamw_8bit")
    train(theirs, params, 3)
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[params[0]]["exp_avg_codes"].dtype == torch.int8


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop("exp_avg_base"),
        lambda state: state.update(exp_avg_spacing=torch.zeros(3, 1, dtype=torch.int32)),
        lambda state: state.update(exp_avg_codes=state["exp_avg_codes"].float()),
    ],
)
def test_damaged_codes_are_refused(damage):
    params = make_params([(64, 64)])
    optimizer = ds.build(params, "lion_8bit")
    train(optimizer, params, 3)
    checkpoint = through_a_file(optimizer.state_dict())
    for state in (checkpoint["state"][0], optimizer.state[params[0]]):
        damage(state)
    with pytest.raises(ds.CheckpointError, match="exp_avg_"):
        optimizer.load_state_dict(checkpoint)
    with pytest.raises(ds.StepError, match="exp_avg_"):
        optimizer.step()


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"{name}_8bit"
            for name in ("sgd", "adam", "adamw", "adagrad", "rmsprop", "lamb", "lars", "lion")
        ),
        *(f"paged_{name}{end}" for name in ("adam", "adamw", "lion") for end in ("", "_8bit")),
        "PagedAdamW8bit",
    ],
)
def test_shorthands(name):
    params = make_params([(64, 64)])
    optimizer = ds.build(params, name)
    options = optimizer.recipe.optimizer.options
    assert (options.is_8bit, options.is_paged) == ("8bit" in name, "paged" in name.lower())
    train(optimizer, params, 2)
    coded = any(key.endswith("_codes") for key in optimizer.state[params[0]])
    assert coded == (options.is_8bit and name != "sgd_8bit")


def test_storage_is_inherited_across_types_and_conflicts_are_refused():
    optimizer = ds.build(make_params(), "paged_muon_8bit")
    assert [(g["type"], g["state_bits"], g["paged"]) for g in optimizer.param_groups] == [
        ("muon", 8, True),
        ("adamw", 8, True),
    ]
    for recipe in (
        {"type": "adam_8bit", "state_bits": 16},
        {"type": "adam", "state_bits": 2},
        "lbfgs_8bit",
    ):
        with pytest.raises(ds.ConfigError, match="state_bits"):
            ds.build(make_params(), recipe)
