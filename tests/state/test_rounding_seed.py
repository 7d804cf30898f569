"""The noise of stochastic rounding is new for each new optimizer, yet decided by its inputs."""

import pytest
import torch

import downslope as ds
from downslope.state import seed

from support.helpers import assert_equal, clones, give_gradients, make_params, train


@pytest.mark.parametrize("signs", [(1, 1), (1, -1)], ids=["one way", "both ways"])
@pytest.mark.parametrize("restart", ["new optimizer", "reset_state"])
def test_all_weights_move_when_the_optimizer_restarts_often(restart, signs):
    param = torch.nn.Parameter(torch.full((64, 64), 1.5, dtype=torch.bfloat16))
    param.grad = torch.tensor(signs, dtype=torch.bfloat16).repeat(64, 32)
    optimizer = None
    for _ in range(100):
        if optimizer is None or restart == "new optimizer":
            optimizer = ds.AdamW([param], lr=1e-4, weight_decay=0)
        optimizer.reset_state()
        for _ in range(10):
            optimizer.step()
    moved = (1.5 - param.detach().float()) * param.grad
    assert moved.mean() == pytest.approx(0.1, rel=0.03)
    assert moved.std() == pytest.approx((0.1 * 2**-7) ** 0.5, rel=0.1)  # That of independent draws.
    assert moved.min() > 0


@pytest.mark.parametrize("way", ["reset_state", "allocating step", "checkpoint at step 0"])
def test_only_the_weights_at_the_first_step_decide_the_noise(way):
    params = make_params(dtype=torch.bfloat16)
    start, twins = clones(params), clones(params)
    optimizer = ds.AdamW(params)
    if way == "reset_state":
        train(optimizer, params, 3)
        optimizer.reset_state()
    else:
        for param in params:
            param.data.neg_()
        give_gradients(params, 0, scale=0)
        optimizer.param_groups[0]["lr"] = 0
        optimizer.step()  # As torch.distributed.checkpoint does, before the weights are loaded.
        optimizer.param_groups[0]["lr"] = 1e-3
    if way == "checkpoint at step 0":
        saved, optimizer = optimizer.state_dict(), ds.AdamW(params)
        optimizer.load_state_dict(saved)
        assert_equal(optimizer.state_dict()["state"], saved["state"])
    for param, values in zip(params, start, strict=True):
        param.data.copy_(values)
    assert_equal(train(optimizer, params, 5), train(ds.AdamW(twins), twins, 5))


@pytest.mark.parametrize("shape", [(700,), (9, 70), (1, 5, 130)])
def test_the_checksum_is_the_same_however_the_weights_are_cut(shape, monkeypatch):
    weights = torch.randn(shape).bfloat16()
    whole = seed.checksum(weights)
    assert whole != seed.checksum(weights.flip(-1))
    assert whole == seed.checksum(weights.transpose(0, -1).contiguous().transpose(0, -1))
    for dim, size in enumerate(shape):
        head, tail = weights.tensor_split([size // 3], dim)
        starts = [size // 3 * (at == dim) for at in range(len(shape))]
        assert (seed.checksum(head) + seed.checksum(tail, starts) - whole) % 2**32 == 0
    monkeypatch.setattr(seed, "_PIECE", 50)
    assert seed.checksum(weights) == whole
