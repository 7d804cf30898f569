"""The CPU's fast path for blocks, beside the torch back end, which has none."""

import math

import pytest
import torch

import downslope as ds

from support.helpers import give_gradients, make_params

SHAPES = [(40, 64), (40, 34), (40, 62), (9, 288), (9, 290), (9, 260), (5, 1330)]
"""Rows of whole vectors, rows whose last vector overlaps, and rows that need a mask."""


def state_and_weights(bits, dtype, backend):
    params = make_params(SHAPES, dtype)
    optimizer = ds.AdamW(params, state_bits=bits, min_quantized_size=0, backend=backend)
    for step in range(4):
        give_gradients(params, step)
        if step == 3:  # A second moment that was above zero can then become zero.
            optimizer.param_groups[0]["betas"] = 0.9, 0.0
        for param in params:  # Each of these takes only a few blocks off the fast path.
            param.grad[0, -1] = 0 if step < 2 else 1
            param.grad[1, 0] = 1 if step < 3 else 0
            param.grad[-1, 0] = [1, math.inf, 1, 1][step]
            param.grad[len(param) // 2, -2] = [1, 1, 1e30, math.nan][step]
        optimizer.step()
    return optimizer.state_dict()["state"], params


@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.float32), (4, torch.bfloat16)])
def test_ordinary_and_unusual_blocks_give_the_same_bits(bits, dtype):
    ours, expected = (state_and_weights(bits, dtype, backend) for backend in ("cpu", "torch"))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)
