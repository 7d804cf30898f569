"""What ranks decide together, and how often they talk."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import downslope as ds
from benchmarks.sharding import counting_collectives
from downslope.algorithms import muon
from downslope.distributed.collectives import all_gather_objects

from support.ranks import ON_ONE_WORKER
from support.sharded import (
    CLIP,
    fsdp,
    one_bad_gradient_skips_all,
    unsharded,
)

pytestmark = ON_ONE_WORKER


@pytest.mark.parametrize("options", [{}, {"type": "prodigy", "backend": "torch"}])
@pytest.mark.parametrize(("shard", "make"), [(fsdp, ds.build), (unsharded, ds.zero)])
def test_one_bad_gradient_skips_the_step_on_all_ranks(ranks, shard, make, options):
    ranks.run(one_bad_gradient_skips_all, shard, make, **options)


def work_is_shared_and_collectives_are_few():
    counts, matrices, iterate = [], [], muon.newton_schulz
    muon.newton_schulz = lambda x, o: matrices.append(len(x)) or iterate(x, o)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for many in (1, 6):
        groups = [
            {
                "params": [
                    torch.nn.Parameter(distribute_tensor(torch.ones(7 + i, 5), mesh, [Shard(0)]))
                    for i in range(many)
                ],
                "type": name,
            }
            for name in ("muon", "lamb", "prodigy", "adafactor")
        ]
        optimizer = ds.build(groups, {"type": "sgd", "clip": CLIP})
        for param in (param for group in groups for param in group["params"]):
            param.grad = torch.ones_like(param)
        matrices.clear()
        with counting_collectives() as made:
            optimizer.step()
        counts.append(len(made))
    muon.newton_schulz = iterate
    assert 0 < counts[0] == counts[1] < 15
    assert (
        all_gather_objects(None, sum(matrices))
        == [6 // dist.get_world_size()] * dist.get_world_size()
    )


def test_work_is_shared_and_collectives_are_few(ranks):
    ranks.run(work_is_shared_and_collectives_are_few)
