"""4-bit state, beside a reader of its format that shares no code with the codecs."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import downslope as ds
from benchmarks import drift

from support.helpers import (
    assert_equal,
    assert_same_optimizer,
    clones,
    give_gradients,
    make_params,
    params_of,
    through_a_file,
    train,
    unchanged,
)

FOUR = {"state_bits": 4, "min_quantized_size": 0}
SLOTS = "exp_avg", "exp_avg_sq"
SGD = {"type": "sgd", "momentum": 0.9}


def floats(patterns):
    return patterns.astype(np.uint32).view(np.float32).astype(np.float64)


def unpacked(state, key, *scales):
    """Each weight's code, and the scales of its block."""
    pairs = state[key].flatten(1).numpy().astype(np.int64)
    codes = np.stack([pairs % 16, pairs // 16], -1).reshape(len(pairs), -1)
    block = np.arange(codes.shape[1]) // 256
    return codes, *(state[name].numpy().astype(np.int64)[:, block] for name in scales)


def signed(state, key, unit):
    codes, units = unpacked(state, key, unit)
    return np.where(codes > 7, codes - 16, codes) * floats(units), floats(units)


def adam_moments(state):
    """Both moments, and how far rounding may have moved each."""
    names = (f"exp_avg_sq_{name}" for name in ("levels", "low", "stride", "peak"))
    codes, low, stride, peak = unpacked(state, *names)
    cases, level = [codes == 0, codes == 15], low + (codes - 1) * stride
    square = np.select(cases, [0, floats(peak)], floats(level))
    gap = np.select(cases, [0, 0], floats(level + stride) - floats(level))
    halved = np.where(codes == 15, peak // 2, low // 2 + (codes - 1) * (stride // 2))
    root = floats(halved + 0x1FC00000)
    ratio, unit = signed(state, "exp_avg_ratios", "exp_avg_ratio_unit")
    return (ratio * root, unit * root), (square, gap)


def test_each_step_is_adams_on_the_stored_moments_and_rounds_to_a_neighbour(backend):
    (param,) = make_params([(5, 300)])
    optimizer = ds.Adam([param], lr=0.1, **FOUR, backend=backend)
    scale = torch.randn(param.shape, generator=torch.Generator().manual_seed(0)).exp()
    mean = square = 0
    for step in range(1, 7):
        give_gradients([param], step)
        grad, before = param.grad.mul_(scale).double().numpy(), param.detach().double().numpy()
        optimizer.step()
        exact = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        update = exact[0] / (1 - 0.9**step) / (np.sqrt(exact[1] / (1 - 0.999**step)) + 1e-8)
        np.testing.assert_allclose(param.detach(), before - 0.1 * update, rtol=1e-4, atol=1e-5)
        found = adam_moments(optimizer.state[param])
        for slot, wanted, (values, gap) in zip(SLOTS, exact, found, strict=True):
            np.testing.assert_allclose(optimizer.read_slot(param, slot), values, rtol=1e-6)
            is_raised = (values > wanted) & (wanted < 2.0**-26 * wanted.max(1, keepdims=True))
            assert ((abs(values - wanted) <= gap + 1e-4 * abs(wanted)) | is_raised).all()
        (mean, _), (square, _) = found


def written(recipe, slot, numbers):
    values = torch.tensor(numbers * 32).view(1, -1)[:, :256]
    param = torch.zeros_like(values, requires_grad=True)
    optimizer = ds.build([param], recipe | FOUR)
    optimizer.write_slot(param, slot, values)
    return values, optimizer.read_slot(param, slot), optimizer.state[param]


@given(st.lists(st.floats(0, 2.0**120, width=32) | st.just(math.inf), min_size=1, max_size=20))
def test_a_second_moment_keeps_zero_and_its_peak_and_its_size(numbers):
    values, back, _ = written({"type": "rmsprop"}, "square_avg", numbers)
    assert torch.equal(back > 0, values > 0)
    assert (back[values == values.max()] == values.max()).all()
    second = values.where(values < values.max(), 0).max()
    ratios = (back / values)[(values >= max(1e-37, second * 2.0**-26)) & values.isfinite()]
    assert ((ratios > 0.39) & (ratios < 2.51)).all()  # Halfway between levels a factor of 4 apart.


@given(st.lists(st.floats(-(2.0**120), 2.0**120, width=32), min_size=1, max_size=20))
def test_a_signed_value_takes_the_nearest_seventh_of_the_largest(numbers):
    values, back, state = written(SGD, "momentum_buffer", numbers)
    expected, _ = signed(state, "momentum_buffer_steps", "momentum_buffer_unit")
    np.testing.assert_allclose(back, expected, rtol=1e-6)
    assert (back[values == 0] == 0).all()
    assert (back - values).abs().max() <= 1.001 * values.abs().max() / 14 + 1e-32


@pytest.mark.parametrize(
    ("recipe", "slot"),
    [*(({"type": "adam", "betas": (0, 0)}, slot) for slot in SLOTS), (SGD, "momentum_buffer")],
)
def test_rounding_has_the_right_mean(recipe, slot):
    param = torch.zeros(8000, 64, requires_grad=True)
    row = torch.linspace(0.3, 3, 64) * torch.tensor([1, -1]).repeat(32)
    param.grad = row.expand_as(param).contiguous()
    optimizer = ds.build([param], recipe | FOUR)
    optimizer.step()
    values, exact = optimizer.read_slot(param, slot).double(), row ** (1 + (slot == SLOTS[1]))
    assert values.std(0).median() > 0
    assert ((values.mean(0) - exact).abs() <= 4.5 * values.std(0) / 8000**0.5 + 1e-4).all()


@pytest.mark.parametrize(
    ("stream", "limit"),
    [("plain", 0.09), ("spread", 0.5), ("outlier", 0.1)],
)
def test_drift(stream, limit):
    (ours,) = drift.drifts(stream, [lambda params: ds.Adam(params, state_bits=4)])
    assert 0 < ours <= limit


@pytest.mark.parametrize("columns", [512, 576, 768, 1536, 4096])
def test_adamw_takes_at_most_1_1_bytes_per_weight(columns):
    params = make_params([(64, columns)])
    optimizer = ds.build(params, "adamw_4bit")
    train(optimizer, params, 1)
    stored = sum(tensor.nbytes for tensor in optimizer.state[params[0]].values())
    assert stored == optimizer.memory().total_bytes <= 1.1 * params[0].numel()


@pytest.mark.parametrize(
    ("recipe", "shape", "storage"),
    [
        ({"type": "adamw"}, (64, 64), "4-bit"),
        ({"type": "adamw"}, (64, 8, 3, 3), "4-bit"),
        ({"type": "adamw"}, (64, 65), "8-bit"),
        ({"type": "adamw"}, (5000,), "bfloat16"),
        ({"type": "adamw", "amsgrad": True}, (64, 64), "8-bit + bfloat16"),
        ({"type": "adadelta"}, (64, 64), "8-bit"),
        ({"type": "lion"}, (64, 64), "8-bit"),
        ({"type": "muon"}, (64, 64), "8-bit"),
        ({"type": "adamax"}, (64, 64), "8-bit + 4-bit"),
        ({"type": "prodigy"}, (64, 64), "4-bit + 8-bit + float32"),
        ({"type": "rmsprop", "centered": True}, (64, 64), "8-bit"),
    ],
    ids=str,
)
def test_explain_shows_what_stays_wider(recipe, shape, storage):
    optimizer = ds.build(make_params([shape]), recipe | {"state_bits": 4})
    assert optimizer.explain().rows[0].storage == storage


@pytest.mark.parametrize("bad", [math.inf, math.nan, 1e25])
def test_a_wild_gradient_does_not_spoil_its_block(bad, backend):
    runs = []
    for value in (bad, 1.0):
        runs.append(make_params([(2, 300)]))
        optimizer = ds.AdamW(runs[-1], **FOUR, backend=backend)
        for step in range(10):
            give_gradients(runs[-1], step)
            runs[-1][0].grad[0, 0] = value if step == 3 else 1.0
            optimizer.step()
    wild, calm = (params[0].detach().flatten()[1:] for params in runs)
    torch.testing.assert_close(wild, calm, rtol=0, atol=3e-3)


@pytest.mark.parametrize("recipe", [{"type": "adam"}, SGD])
def test_a_weight_whose_gradient_is_always_zero_does_not_move(recipe):
    params = make_params([(5, 300)])
    optimizer, start = ds.build(params, recipe | FOUR), clones(params)
    for step in range(50):
        give_gradients(params, step)
        params[0].grad[:, ::3] = 0
        optimizer.step()
    assert_equal(params[0][:, ::3], start[0][:, ::3])
    assert (params[0][:, 1::3] != start[0][:, 1::3]).float().mean() > 0.8


def test_the_bits_depend_on_neither_back_end_nor_threads_nor_pages_nor_layout(monkeypatch):
    monkeypatch.setattr("downslope.backends.torch_backend.PAGE", 4096)
    runs = []
    for threads, backend in [(1, "cpu"), (3, "cpu"), (1, "torch")]:
        torch.set_num_threads(threads)
        params = make_params([(301, 334), (2, 4500), (4, 6, 3, 3)])
        if threads == 3:
            params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
        runs.append(ds.Adam(params, **FOUR, backend=backend))
        train(runs[-1], params, 4)
    assert_same_optimizer(runs[0], runs[1])
    assert_same_optimizer(runs[0], runs[2])


def trained(bits=4):
    optimizer = ds.Adam(make_params([(64, 64)]), state_bits=bits)
    train(optimizer, params_of(optimizer), 20)
    return optimizer, params_of(optimizer)[0]


@pytest.mark.parametrize(("saved", "loaded"), [(4, 32), (4, 16), (4, 8), (32, 4), (16, 4), (8, 4)])
def test_widths_convert_on_request_only(saved, loaded):
    source, param = trained(saved)
    target, checkpoint = ds.Adam([param], state_bits=loaded), through_a_file(source.state_dict())
    with unchanged(target), pytest.raises(ds.CheckpointError, match=r"state_bits.*convert=True"):
        target.load_state_dict(checkpoint)
    target.load_state_dict(checkpoint, convert=True)
    assert_equal(source.state_dict(state_bits=loaded)["state"], target.state_dict()["state"])
    for slot in SLOTS:
        ours, theirs = (each.read_slot(param, slot) for each in (target, source))
        assert (ours - theirs).norm() <= {32: 0, 16: 0.004, 8: 0.02, 4: 0.12}[
            loaded
        ] * theirs.norm()


@pytest.mark.parametrize("change", ["write_slot", "assign", "amsgrad"])
def test_the_first_moment_outlasts_a_change_to_the_second(change):
    optimizer, param = trained()
    mean, square = (optimizer.read_slot(param, slot) for slot in SLOTS)
    if change == "write_slot":
        optimizer.write_slot(param, "exp_avg_sq", 100 * square)
    elif change == "assign":
        optimizer.state[param]["exp_avg_sq"] = 100 * square
    else:
        optimizer.param_groups[0]["amsgrad"] = True
    train(optimizer, [param], 1, scale=0)
    assert (optimizer.read_slot(param, "exp_avg") - 0.9 * mean).norm() < 0.2 * mean.norm()


def test_rows_of_codes_that_are_zeroed_read_as_zero():
    optimizer, param = trained()
    for key in ("exp_avg_ratios", "exp_avg_sq_levels"):
        optimizer.state[param][key][3] = 0
    assert not any(optimizer.read_slot(param, slot)[3].any() for slot in SLOTS)


@pytest.mark.parametrize("lost", ["exp_avg_ratio_unit", "exp_avg_sq_levels", "exp_avg_sq_peak"])
@pytest.mark.parametrize("bits", [4, 32])
def test_a_checkpoint_without_part_of_its_codes_is_refused(lost, bits):
    source, param = trained()
    target, checkpoint = ds.Adam([param], state_bits=bits), through_a_file(source.state_dict())
    del checkpoint["state"][0][lost]
    with unchanged(target), pytest.raises(ds.CheckpointError, match=lost):
        target.load_state_dict(checkpoint, convert=True)


def test_sparse_rows_leave_the_other_rows_codes_alone():
    table = torch.nn.Embedding(50, 300, sparse=True)
    optimizer = ds.build(table, "adagrad_4bit")
    for rows in ([1, 2], [2, 3]):
        before = optimizer.read_slot(table.weight, "sum")
        optimizer.zero_grad()
        table(torch.tensor(rows)).sum().backward()
        optimizer.step()
    assert_equal(optimizer.read_slot(table.weight, "sum"), before + table.weight.grad.to_dense())


@pytest.mark.parametrize("world_size", [2, 5, 200])
def test_flat_shards_may_cut_through_a_byte(world_size):
    params = make_params([(3, 34)])
    optimizer = ds.Adam(params, **FOUR)
    train(optimizer, params, 3)
    saved, share = optimizer.state_dict(), -(-102 // world_size)
    shards = [ds.shard_state(saved, rank, world_size) for rank in range(world_size)]
    assert_equal(ds.join_state(shards)["state"], saved["state"])
    for rank in {0, 1, world_size - 1}:
        own = ds.Adam(make_params([(share,)]))
        own.load_state_dict(shards[rank], convert=True)
        for slot in SLOTS:
            whole = torch.cat([optimizer.read_slot(params[0], slot).flatten(), torch.zeros(200)])
            assert_equal(own.read_slot(params_of(own)[0], slot), whole[rank * share :][:share])
