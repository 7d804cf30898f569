"""Gradient modes and averaging in Trainer, Lightning and Accelerate, under DDP and FSDP2."""

import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from downslope.distributed.collectives import all_gather_objects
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


def with_lightning(recipe, folder, accumulation, fsdp, resume=None):
    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    return fit(
        Sharded() if fsdp else Module(),
        lambda module: configure(module, recipe),
        ranks=2,
        devices=2,
        strategy=ModelParallelStrategy(2, 1) if fsdp else "ddp",
        accumulate_grad_batches=accumulation,
        resume=folder / "epoch=0.ckpt" if resume else None,
        **{"callbacks": [saving], "enable_checkpointing": True} if resume is False else {},
    )


def with_accelerator(host, recipe, folder, accumulation, fsdp, resume=None):
    """Accelerate chooses FSDP2 only beside a GPU, so here it is told to."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    start = Accelerator.__init__

    def choose_fsdp(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        self.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            state_dict_type="SHARDED_STATE_DICT",
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["Linear"],
        )

    with mock.patch.object(Accelerator, "__init__", choose_fsdp if fsdp else start):
        return host(recipe, folder, accumulation=accumulation, resume=resume)


def with_trainer(*args):
    return with_accelerator(in_trainer, *args)


def with_accelerate(*args):
    return with_accelerator(in_accelerate, *args)


def as_a_launcher_would():
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    warnings.simplefilter("ignore")


def compare_modes(host, recipe, folder, accumulation, fsdp):
    as_a_launcher_would()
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
        assert_equal(*all_gather_objects(None, moves[mode]))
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


def average_and_resume(host, recipe, folder):
    as_a_launcher_would()
    replicated = weights(host(recipe, folder, 1, False).model)
    whole = weights(host(recipe, folder, 1, True, False).model)
    torch.testing.assert_close(whole, replicated, rtol=1e-4, atol=1e-6)
    assert_equal(weights(host(recipe, folder, 1, True, True).model), whole)


@pytest.mark.parametrize("host", [with_trainer, with_lightning, with_accelerate])
@pytest.mark.parametrize("average", [{"ema": 0.8}, {"schedule_free": True}], ids=str)
def test_an_average_resumes_exactly_from_a_sharded_checkpoint(own_ranks, tmp_path, host, average):
    own_ranks.run(average_and_resume, host, SGD | average, tmp_path)
