"""A codec with keys, scales and packing of its own needs only its entry among the quantizers."""

import pytest
import torch

import downslope as ds
from downslope.backends.launch import Column
from downslope.backends.torch_backend import TorchKernel
from downslope.ir.graph import BLOCK, Level
from downslope.ir.ops import block_max
from downslope.state import access, choice, layout
from downslope.state.codecs.base import Buffer, Codec

from support.helpers import assert_equal, make_params, through_a_file, train

SHAPE = (3, 34)


class Nibbles(Codec):
    """Fifteen even levels, two to a byte."""

    blocked = True

    def __str__(self):
        return "nibbles"

    def buffers(self, key):
        return (
            Buffer(f"{key}_nibbles", torch.uint8, weights=2),
            Buffer(f"{key}_unit", torch.float32, weights=BLOCK, per_block=True),
            Buffer(f"{key}_spare", torch.int8, weights=BLOCK, per_block=True, optional=True),
        )

    def load(self, graph, key):
        level = graph.load(f"{key}_nibbles", "u8") - 7
        return level.to("f32") * graph.load(f"{key}_unit", "f32", Level.BLOCK)

    def store(self, graph, key, value, noise):
        unit = block_max(abs(value).view("i32")).view("f32") / 7
        graph.store(f"{key}_nibbles", "u8", (value / unit + 7.5).to("i32"))
        graph.store(f"{key}_unit", "f32", unit, Level.BLOCK)
        graph.store(f"{key}_spare", "i8", unit.view("i32") & 1, Level.BLOCK)


class PackingKernel(TorchKernel):
    """Stands for a back end that can load and store half a byte."""

    def __call__(self, extent, columns, arguments):
        packed = {key: it.tensors[0] for key, it in columns.items() if key.endswith("_nibbles")}
        wide = {key: torch.stack([x & 15, x >> 4], -1) for key, x in packed.items()}
        super().__call__(extent, columns | {k: Column.of([x]) for k, x in wide.items()}, arguments)
        for key, x in wide.items():
            packed[key].copy_(x[..., 0] | x[..., 1] << 4)


@pytest.fixture
def use_nibbles(monkeypatch):
    """From the call on, signed slots that ask for 8 bits get nibbles, where those fit."""

    def forget():
        layout._layout.cache_clear()
        choice.stored_keys.cache_clear()

    def use():
        table = {8: {"signed": Nibbles()}, 9: choice.QUANTIZERS[8]}
        monkeypatch.setattr(choice, "QUANTIZERS", table)
        monkeypatch.setattr(access, "TorchKernel", PackingKernel)
        forget()

    yield use
    forget()


def build(bits, shape=SHAPE):
    return ds.AdamW(make_params([shape]), state_bits=bits, min_quantized_size=0)


def first_moment(optimizer):
    return optimizer.read_slot(optimizer.param_groups[0]["params"][0], "exp_avg")


@pytest.fixture(params=[32, 8])
def packed(request, use_nibbles):
    """An optimizer whose state was converted from this many bits."""
    source = build(request.param)
    train(source, source.param_groups[0]["params"], 2)
    values, saved = first_moment(source), through_a_file(source.state_dict())
    use_nibbles()
    optimizer = build(8)
    optimizer.load_state_dict(saved, convert=True)
    units = values.abs().amax(1, keepdim=True) / 7
    torch.testing.assert_close(first_moment(optimizer), (values / units).round() * units)
    return optimizer


def test_the_layout_and_memory_follow_the_declaration(packed):
    assert packed.state_dict()["state"][0]["exp_avg_nibbles"].shape == (3, 17)
    assert packed.memory() == build(8).memory()
    assert packed.memory()["exp_avg"] == 3 * (17 + 4 + 1)
    assert packed.explain().rows[0].storage == "nibbles + 8-bit"
    assert build(8, (3, 35)).explain().rows[0].storage == "8-bit"


def test_it_converts_back_and_only_an_optional_buffer_may_be_missing(packed):
    saved, wide = through_a_file(packed.state_dict()), build(32)
    wide.load_state_dict(saved, convert=True)
    assert_equal(first_moment(wide), first_moment(packed))
    assert wide.memory().keys() == {"step", "exp_avg", "exp_avg_sq"}
    del saved["state"][0]["exp_avg_spare"]
    resumed = build(8)
    resumed.load_state_dict(saved)
    torch.testing.assert_close(first_moment(resumed), first_moment(packed))
    del saved["state"][0]["exp_avg_unit"]
    with pytest.raises(ds.CheckpointError, match="exp_avg_unit"):
        build(8).load_state_dict(saved)


@pytest.mark.parametrize("world_size", [1, 2, 5, 200])
def test_flat_shards_may_cut_through_a_byte(packed, world_size):
    saved, values = packed.state_dict(), first_moment(packed).flatten()
    shards = [ds.shard_state(saved, rank, world_size) for rank in range(world_size)]
    assert_equal(ds.join_state(shards)["state"], saved["state"])

    share = -(-len(values) // world_size)
    values = torch.cat([values, values.new_zeros(share * world_size - len(values))])
    for rank in {0, 1 % world_size, world_size - 1}:
        own = build(32, (share,))
        own.load_state_dict(shards[rank], convert=True)
        assert_equal(first_moment(own), values[rank * share :][:share])
