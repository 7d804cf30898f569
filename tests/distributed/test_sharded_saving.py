"""Saving and loading sharded state: in bounded memory, and whole or not at all."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import downslope as ds
from downslope.distributed import gathering
from downslope.distributed.sharding import Sharding, local, whole

from support.allocations import extra_of
from support.helpers import assert_equal
from support.ranks import ON_ONE_WORKER, feed, make_model
from support.sharded import by_columns, fsdp, unsharded

pytestmark = ON_ONE_WORKER

TENSOR = 128 * 128 * 4
WAYS = {"fsdp": (fsdp, ds.build), "zero": (unsharded, ds.zero)}


def layers(count):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(count)))


def stepped(model, recipe="adamw", make=ds.build, steps=2):
    optimizer = make(model, recipe)
    feed(optimizer, model, range(steps))
    return optimizer


def own_state(optimizer):
    return [{key: local(x) for key, x in it.items()} for it in optimizer.state.values() if it]


def bounded(folder, way, count):
    (shard, make), path = WAYS[way], folder / "run.pt"
    optimizer, target = (
        stepped(shard(layers(count)), make=make),
        make(shard(layers(count)), "adamw"),
    )
    pickled = dist.distributed_c10d._object_to_tensor
    sizes = []

    def noted(*args):
        result = pickled(*args)
        sizes.append(len(result[0]))
        return result

    with mock.patch.object(dist.distributed_c10d, "_object_to_tensor", noted):
        (peak,) = extra_of(lambda: ds.save(optimizer, path), kept=True)
    assert 0 < max(sizes) < 0.1 * TENSOR
    assert peak < 0.25 * TENSOR + (dist.get_rank() == 0) * 2 * count * TENSOR
    assert max(extra_of(*2 * [lambda: ds.load(target, path)])) < 1.1 * TENSOR
    assert_equal(own_state(target), own_state(optimizer))
    assert_equal(
        torch.load(path)["optimizer"]["state"], stepped(layers(count)).state_dict()["state"]
    )


@pytest.mark.parametrize("count", [4, 12])
@pytest.mark.parametrize("way", WAYS)
def test_only_the_writers_host_holds_more_than_one_tensor(two_ranks, way, count, tmp_path):
    two_ranks.run(bounded, tmp_path, way, count)


def over_state(folder, name):
    for shard in (fsdp, by_columns):
        optimizer = stepped(model := shard(make_model()), name)
        ds.save(optimizer, folder / "run.pt")
        before = copy.deepcopy(own_state(optimizer))
        feed(optimizer, model, range(1))
        ds.load(optimizer, folder / "run.pt")
        assert_equal(own_state(optimizer), before)


@pytest.mark.full
@pytest.mark.parametrize("name", ["adafactor", "soap", "galore"])
def test_slots_with_shapes_of_their_own_come_back(two_ranks, name, tmp_path):
    two_ranks.run(over_state, tmp_path, name)


def any_dtensor(folder):
    mesh, table = init_device_mesh("cpu", (3,)), torch.arange(14.0).view(2, 7)
    model = by_columns(make_model(torch.bfloat16))
    optimizer = stepped(model, {"type": "adamw", "paged": True, "percentile_clipping": 90})
    optimizer.state["n"] = 1
    extra = {
        "model": model.state_dict(),
        "rows": distribute_tensor(table, mesh, [Shard(0)]),
        "columns": distribute_tensor(table, mesh, [Shard(1)]),
        "replica": distribute_tensor(table, mesh, [Replicate()]),
        "sum": DTensor.from_local(table, mesh, [Partial()]),
    }
    ds.save(optimizer, folder / f"{dist.get_rank()}.pt", extra)
    assert [path.name for path in folder.iterdir()] == ["0.pt"]
    state = own_state_of_params(optimizer)
    back = ds.load(optimizer, folder / "0.pt")
    assert_equal(own_state_of_params(optimizer), state)
    assert back["model"]._metadata == extra["model"]._metadata
    assert_equal(back.pop("model"), {key: whole(x) for key, x in extra.pop("model").items()})
    assert_equal(back, {key: whole(x) for key, x in extra.items()})


def own_state_of_params(optimizer):
    assert optimizer.state.pop("n") == 1
    return own_state(optimizer)


def test_dtensors_of_any_placement_are_saved_whole(three_ranks, tmp_path):
    three_ranks.run(any_dtensor, tmp_path)


def one_ranks_trouble(folder, way):
    (shard, make), path, rank = WAYS[way], folder / "run.pt", dist.get_rank()
    optimizer = stepped(shard(layers(2)), make=make)
    with pytest.raises(Exception, match="lambda"):
        ds.save(optimizer, path, {"bad": lambda: 0} if rank == 1 else {})
    with pytest.raises(FileNotFoundError):
        ds.save(optimizer, folder / "no such folder/run.pt")
    assert not path.exists()

    saved, before = stepped(layers(2), steps=4).state_dict(), own_state(optimizer)
    saved["state"][1]["exp_avg_sq"][-1, -1] = -1
    with pytest.raises(ds.CheckpointError, match="negative"):
        optimizer.load_state_dict(saved)
    assert_equal(own_state(optimizer), before)


@pytest.mark.parametrize("way", WAYS)
def test_one_ranks_trouble_is_an_error_on_all(two_ranks, way, tmp_path):
    two_ranks.run(one_ranks_trouble, tmp_path, way)


def zero_state_dicts(folder):
    recipe = {"type": "adamw_8bit", "min_quantized_size": 0, "rounding": "kahan"}
    one = stepped(make_model(torch.bfloat16), recipe)
    many = stepped(make_model(torch.bfloat16), recipe, ds.zero)
    one.state["n"] = many.state["n"] = 1
    assert_equal(many.state_dict()["state"], one.state_dict()["state"])
    ds.save(many, folder / "run.pt", state_bits=16)
    saved = torch.load(folder / "run.pt")["optimizer"]
    assert_equal(saved["state"], one.state_dict(state_bits=16)["state"])
    torchs = ZeroRedundancyOptimizer(make_model().parameters(), torch.optim.AdamW)
    with pytest.raises(ds.CheckpointError, match="this rank's shard"):
        ds.save(torchs, folder / "run.pt")


def test_zero_gathers_the_one_process_state_dict(three_ranks, tmp_path):
    three_ranks.run(zero_state_dicts, tmp_path)


def stages(folder):
    """Rank 2 is a stage of its own, with the same names and shapes as that of ranks 0 and 1."""
    rank, pair = dist.get_rank(), dist.new_group([0, 1])
    stage, model, plain = rank // 2, layers(2), layers(2)
    if stage == 0:
        fully_shard(model, mesh=dist.DeviceMesh.from_group(pair, "cpu"))
    optimizer = stepped(model, steps=1 + stage)
    optimizer.partition(None)
    with pytest.raises(ds.CheckpointError, match="its own path"):
        ds.save(optimizer, folder / "run.pt")
    ds.save(optimizer, folder / f"{stage}.pt")
    assert sorted(path.name for path in folder.iterdir()) == ["0.pt", "1.pt"]
    saved = torch.load(folder / f"{stage}.pt")["optimizer"]["state"]
    assert_equal(saved, stepped(plain, steps=1 + stage).state_dict()["state"])


def test_each_pipeline_stage_has_a_file_of_its_own(three_ranks, tmp_path):
    three_ranks.run(stages, tmp_path)


def meshes_of_their_own(folder):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "shard"))["shard"]
    replicas, stages = (
        stepped(fully_shard(layers(2), mesh=mesh), steps=1 + it * dist.get_rank()) for it in (0, 1)
    )
    with pytest.raises(ds.CheckpointError, match=r"different values for 0\.weight"):
        ds.save(stages, folder / "run.pt")
    assert not (folder / "run.pt").exists()
    ds.save(replicas, folder / "run.pt")
    assert len(torch.load(folder / "run.pt")["optimizer"]["state"]) == 2


def test_stages_that_were_not_declared_are_told_from_replicas(two_ranks, tmp_path):
    two_ranks.run(meshes_of_their_own, tmp_path)


def experts(folder):
    path, rank = folder / "run.pt", dist.get_rank()
    model = nn.Sequential(fsdp(layers(1)), layers(1))
    optimizer, expert = stepped(model), model[1][0].weight
    expert.data.mul_(1 + 1e-3 * rank)
    ds.save(optimizer, folder / "replicas.pt")
    optimizer.state[expert]["exp_avg"].mul_(1 - 2 * rank)
    with pytest.raises(ds.CheckpointError, match=r"different values for 1\.0\.weight"):
        ds.save(optimizer, path)
    optimizer.partition_experts(None, [expert])
    with pytest.raises(ds.CheckpointError, match=r"different experts.*torch\.save"):
        ds.save(optimizer, folder / f"{rank}.pt")
    before = own_state(optimizer)
    torch.save(optimizer.state_dict(), folder / f"{rank}.pt")
    ds.load(optimizer, folder / f"{rank}.pt")
    assert_equal(own_state(optimizer), before)

    optimizer = stepped(model := layers(2))
    optimizer.partition_experts(None, model[1].parameters())
    with pytest.raises(ds.CheckpointError, match="its own path"):
        ds.save(optimizer, path)
    assert not path.exists()


def test_one_ranks_experts_are_not_passed_off_as_all(two_ranks, tmp_path):
    two_ranks.run(experts, tmp_path)


def paged_shards_of_another_device():
    """The meta device stands in for a GPU, and mocks for its back end."""
    mesh, sent = init_device_mesh("cpu", (2,)), []
    shard = Sharding(mesh, (Shard(0),)).wrap(torch.ones(2, 3), (4, 3))
    with (
        mock.patch.object(type(mesh), "device_type", "meta"),
        mock.patch.object(DTensor, "full_tensor", local),
        mock.patch.object(gathering, "device_type_of", return_value="meta"),
        mock.patch.object(dist, "batch_isend_irecv", lambda batch: sent.extend(batch) or []),
    ):
        assert whole(shard).is_meta
        gathering.gather_shards(shard, None, 1 - dist.get_rank())
    assert [(it.tensor.device.type, it.tensor.nbytes) for it in sent] == [("meta", 24)]


def test_paged_shards_travel_from_the_device_of_their_mesh(two_ranks):
    two_ranks.run(paged_shards_of_another_device)
