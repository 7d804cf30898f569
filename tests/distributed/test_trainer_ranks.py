"""The gradient modes in Trainer, Lightning and Accelerate, under DDP and FSDP2."""

import os
import warnings
from unittest import mock

import pytest
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from downslope.distributed.collectives import objects_from
from downslope.distributed.sharding import is_dtensor, local
from downslope.gradients.stand_in import StandIn
from downslope.integrations.lightning import configure
from downslope.optimizer import Optimizer

from support.helpers import assert_equal
from support.hosts import Module, Wide, fit, in_accelerate, in_trainer
from support.ranks import ON_ONE_WORKER, Ranks, weights

pytestmark = [ON_ONE_WORKER, pytest.mark.full]
SGD = {"type": "sgd", "lr": 0.1, "momentum": 0.9}


@pytest.fixture(scope="module")
def own_ranks(tmp_path_factory):
    """The hosts leave settings behind in their process."""
    with Ranks(2, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


class Sharded(Module):
    def configure_model(self):
        for layer in (*self.layers, self):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def with_lightning(recipe, folder, accumulation, fsdp):
    return fit(
        Sharded() if fsdp else Module(),
        lambda module: configure(module, recipe),
        ranks=2,
        devices=2,
        strategy=ModelParallelStrategy(2, 1) if fsdp else "ddp",
        accumulate_grad_batches=accumulation,
    )


def with_accelerator(host, recipe, folder, accumulation, fsdp):
    """Accelerate chooses FSDP2 only beside a GPU, so here it is told to."""
    AcceleratorState._reset_state()
    GradientState._reset_state()
    start = Accelerator.__init__

    def choose_fsdp(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.state.distributed_type = DistributedType.FSDP
        self.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["Linear"],
        )

    with mock.patch.object(Accelerator, "__init__", choose_fsdp if fsdp else start):
        return host(recipe, folder, accumulation=accumulation)


def with_trainer(*args):
    return with_accelerator(in_trainer, *args)


def with_accelerate(*args):
    return with_accelerator(in_accelerate, *args)


def compare_modes(host, recipe, folder, accumulation, fsdp):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    warnings.simplefilter("ignore")
    moves, norms, freed, step = {}, {}, {}, Optimizer.step
    for mode in ("keep", "release", "compress"):

        def watched(self, closure=None, mode=mode):
            loss = closure and closure()
            grad = local(self.param_groups[0]["params"][0].grad)
            freed.setdefault(mode, set()).add(isinstance(grad, StandIn))
            step(self)
            return loss

        with mock.patch.object(Optimizer, "step", watched):
            run = host(recipe | {"gradients": mode}, folder, accumulation, fsdp)
        moves[mode], norms[mode] = weights(run.model) - weights(Wide()), run.norms
        assert_equal(*objects_from(None, moves[mode]))
        assert is_dtensor(run.model.layers[0].weight) == fsdp
    assert_equal(moves["release"], moves["keep"])
    assert norms["release"] == pytest.approx(norms["keep"])
    assert 0 < (moves["compress"] - moves["keep"]).norm() / moves["keep"].norm() < 0.06
    assert freed == {"keep": {False}, "release": {accumulation == 1}, "compress": {True}}


@pytest.mark.parametrize("host", [with_trainer, with_lightning, with_accelerate])
@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp2"])
@pytest.mark.parametrize(("clip", "accumulation"), [(None, 1), (0.1, 1), (0.1, 2)])
def test_the_modes_train_as_keep_does(own_ranks, tmp_path, host, fsdp, clip, accumulation):
    recipe = SGD | {"clip": {"global_norm": clip}}
    own_ranks.run(compare_modes, host, recipe, tmp_path, accumulation, fsdp)
