"""Very large tensors and very long runs."""

import gc
import sys

import psutil
import pytest
import torch

import downslope as ds

from support.helpers import make_params

RECIPE = {
    "optimizer": {"type": "prodigy_8bit", "min_quantized_size": 0},
    "groups": [{"match": {"ndim": 1}, "optimizer": "lamb"}],
    "schedule": {"type": "cosine", "steps": 10**6, "plateau": {}},
    "clip": {"global_norm": 1.0, "percentile": 90},
}


@pytest.mark.parametrize("steps", [1000, pytest.param(100_000, marks=pytest.mark.full)])
def test_memory_stays_flat(steps):
    """Every hundredth step drops a gradient, which makes a new plan twice."""
    params = make_params([(4, 40), (7,)], torch.bfloat16)
    optimizer = ds.build(params, RECIPE)

    def in_use_after(count):
        for step in range(count):
            for param in params:
                param.grad = torch.full_like(param, (-1) ** step)
            params[1].grad = params[1].grad if step % 100 else None
            optimizer.step()
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4,096 names alive.
        return sys.getallocatedblocks(), psutil.Process().memory_info().rss

    before, after = in_use_after(300), in_use_after(steps)
    assert after[0] - before[0] < 100
    assert after[1] - before[1] < 2**22
    assert optimizer.state[params[0]]["step"] == 300 + steps


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "shape"), [("sgd", (2**31 + 77,)), ("lion_8bit", (2**21 + 1, 1027))]
)
def test_a_tensor_of_more_elements_than_an_int32_counts(name, shape):
    """It takes 11 GB. Both updates are exact in bfloat16, and the last row's is the other way."""
    torch.set_num_threads(2)
    param = torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.full_like(param, 0.5)
    param.grad[-1] = -0.5
    optimizer = ds.build([param], {"type": name, "lr": 0.25, "clip": {"global_norm": 1e9}})
    for _ in range(2):
        optimizer.step()
    moved = 0.25 if name == "sgd" else 0.5
    assert [float(x) for x in param.detach()[:-1].aminmax()] == [1 - moved] * 2
    assert (param[-1] == 1 + moved).all()
    assert optimizer.last_step.grad_norm == pytest.approx(0.5 * param.numel() ** 0.5)
