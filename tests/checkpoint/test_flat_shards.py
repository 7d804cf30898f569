"""Flat shards of a state dict, and parameters that are flat shards."""

import pytest
import torch

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS
from downslope.testing.variants import fullest

from support.helpers import (
    KERNEL_TYPES,
    assert_equal,
    give_gradients,
    make_params,
    through_a_file,
    train,
)

ELEMENTWISE = [name for name in KERNEL_TYPES if ALGORITHMS[name].elementwise]
SHAPES = [(7, 41), (5,), ()]


def piece(tensor, rank):
    flat = tensor.detach().flatten()
    return torch.nn.functional.pad(flat, (0, -len(flat) % 3)).chunk(3)[rank].clone()


@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.float16, 8)])
def test_cutting_and_joining_loses_nothing(name, dtype, bits):
    params = make_params(SHAPES, dtype)
    optimizer = ds.build(
        params, fullest(name) | {"state_bits": bits, "min_quantized_size": 9, "backend": "torch"}
    )
    train(optimizer, params, 3)
    whole = optimizer.state_dict()
    shards = [through_a_file(ds.shard_state(whole, rank, 3)) for rank in (2, 0, 1)]
    joined = ds.join_state(shards)
    assert_equal(joined["state"], whole["state"])
    assert joined["param_groups"] == whole["param_groups"]


@pytest.mark.parametrize("name", [name for name in ELEMENTWISE if name != "prodigy"])
@pytest.mark.parametrize("bits", [32, 8])
def test_a_shard_steps_as_its_piece_of_the_whole(name, bits):
    """Prodigy needs the other ranks' sums, so tests/distributed has it."""
    params, recipe = (
        make_params(SHAPES),
        fullest(name) | {"min_quantized_size": 9, "backend": "torch"},
    )
    optimizer = ds.build(params, recipe | {"state_bits": bits})
    give_gradients(train(optimizer, params, 3), 3)
    pieces = [[piece(param, rank).requires_grad_() for param in params] for rank in range(3)]
    shards = []
    for rank, own in enumerate(pieces):
        flat = ds.build(own, recipe)
        flat.load_state_dict(ds.shard_state(optimizer.state_dict(), rank, 3), convert=True)
        for part, param in zip(own, params, strict=True):
            part.grad = piece(param.grad, rank)
        flat.step()
        shards.append(flat.state_dict())
    optimizer.step()
    assert_equal(pieces, [[piece(param, rank) for param in params] for rank in range(3)])
    if bits == 32:
        assert_equal(ds.join_state(shards)["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("name", sorted(set(ds.optimizer_types()) - set(ELEMENTWISE)))
def test_the_others_are_refused_with_the_reason(name):
    with pytest.raises(ds.CheckpointError, match=f"{name} is not elementwise"):
        ds.shard_state(ds.build(make_params(), name).state_dict(), 0, 2)
    (flat,) = make_params([(12,)])
    flat._is_flat_param = True
    with pytest.raises(ds.ConfigError, match=f"{name} is not elementwise"):
        ds.build([flat], name)


def test_shards_that_do_not_belong_together():
    params = make_params()
    optimizer = ds.AdamW(params)
    first, second = (
        ds.shard_state(train(optimizer, params, 1) and optimizer.state_dict(), rank, 2)
        for rank in (0, 1)
    )
    with pytest.raises(ds.CheckpointError, match="each rank's once"):
        ds.join_state([first, first])
    with pytest.raises(ds.CheckpointError, match="differ in 'step'"):
        ds.join_state([first, second])
