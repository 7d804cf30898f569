"""Slots that keep a maximum, which must not keep the upward roundings of narrow storage."""

import math

import pytest
import torch

import downslope as ds
from downslope.state.access import decode, encode
from downslope.state.codecs.quantized import MaximumQuantizer, PositiveQuantizer

from support.helpers import assert_equal, make_params, train

SHAPE = (4, 256)


@pytest.mark.parametrize(
    ("name", "options", "slot", "steps"),
    [("Adam", {"amsgrad": True}, "max_exp_avg_sq", 10_000), ("Adamax", {}, "exp_inf", 3000)],
)
def test_a_narrow_maximum_ends_near_torchs(name, options, slot, steps):
    exact, *narrow = (torch.zeros(SHAPE, requires_grad=True) for _ in range(3))
    reference = getattr(torch.optim, name)([exact], **options)
    groups = [{"params": [p], "state_bits": bits} for p, bits in zip(narrow, (16, 8), strict=True)]
    optimizer = getattr(ds, name)(groups, min_quantized_size=0, **options)
    scale = torch.exp(1.5 * torch.randn(SHAPE))
    for _ in range(steps):
        exact.grad = narrow[0].grad = narrow[1].grad = scale * torch.randn(SHAPE)
        reference.step()
        optimizer.step()
    for param in narrow:
        ratio = optimizer.read_slot(param, slot) / reference.state[exact][slot]
        assert (ratio - 1).abs().mean() < 0.1
        assert ratio.mean() == pytest.approx(1, abs=0.06)


def stored(values, codec=MaximumQuantizer()):  # noqa: B008
    shape = values.shape
    buffers = {it.key: torch.empty(it.shape(shape), dtype=it.dtype) for it in codec.buffers("x")}
    encode(codec, "x", buffers, values)
    return decode(codec, "x", buffers, shape, values.device)


def test_a_rising_neighbour_does_not_drag_a_maximum_along():
    start = torch.exp(3 * torch.randn(SHAPE))
    values = stored(start)
    for step in range(300):
        values[:, 0] = 1e4 * 1.01**step
        values = stored(values)
    assert (values / start)[:, 1:].mean() == pytest.approx(1, abs=0.01)
    assert (values / start - 1)[:, 1:].abs().max() < 0.2


def test_a_maximum_keeps_zeros_infinities_and_tiny_values():
    values = torch.tensor(
        [[0, 1e-45, 1e-38, math.inf], [0, 0, 0, 0], [3, 3, 3, 3], [1e-30, 1, 2, 4]]
    )
    found = stored(values)
    assert_equal(found == 0, values == 0)
    assert_equal(found.isinf(), values.isinf())
    assert_equal(found[1:, 1:], values[1:, 1:])


def test_amsgrad_state_with_an_8_bit_second_moment_loads():
    """As earlier versions wrote it."""
    params = make_params([(64, 64)])
    optimizer, plain = ds.Adam(params, amsgrad=True, state_bits=8), ds.Adam(params, state_bits=8)
    train(plain, params, 3)
    saved = plain.state_dict()
    saved["param_groups"][0]["amsgrad"] = True
    entry = saved["state"][0]
    entry |= {f"max_{key}": entry[key] for key in PositiveQuantizer().keys("exp_avg_sq")}
    optimizer.load_state_dict(saved)
    squares = plain.read_slot(params[0], "exp_avg_sq")
    assert_equal(optimizer.read_slot(params[0], "max_exp_avg_sq"), squares)
    assert_equal(optimizer.read_slot(params[0], "exp_avg_sq"), squares.bfloat16().float())
