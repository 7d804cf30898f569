"""Trainer, Accelerate and Lightning under FSDP2, against a plain loop in one process."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import FullyShardedDataParallelPlugin
from torch.distributed.fsdp import FSDPModule

from downslope.config.names import bare_name
from downslope.distributed.sharding import is_dtensor, local, whole
from downslope.gradients.stand_in import StandIn
from downslope.integrations.accelerate import prepare

from support import ranks
from support import sharded_hosts as hosts
from support.helpers import assert_equal
from support.ranks import ON_ONE_WORKER, Ranks
from support.sharded_hosts import in_accelerate, in_lightning, in_one_process, in_trainer, llama

HAS_FSDP2 = hasattr(FullyShardedDataParallelPlugin, "fsdp_version")
pytestmark = [ON_ONE_WORKER, pytest.mark.skipif(not HAS_FSDP2, reason="Accelerate is too old")]
HOSTS = [in_trainer, in_accelerate, in_lightning]
RECIPE = {
    "optimizer": {
        "type": "muon",
        "lr": 0.02,
        "weight_decay": 0.1,
        "state_bits": 8,
        "ema": 0.7,
        "fallback": {"lr": 0.003},
    },
    "groups": [
        {"name": "norms", "match": {"role": "norm"}, "optimizer": {"weight_decay": 0}},
        {"name": "table", "match": {"role": "embedding"}, "lr_scale": 2},
    ],
    "schedule": "cosine",
    "clip": {"global_norm": 0.5},
    "monitor": {"every": 1},
}
NARROW = 0.01
"""The distance from one process that docs/distributed.md gives for narrow storage."""


@pytest.fixture(scope="module")
def own_ranks(tmp_path_factory):
    """The hosts leave settings behind in their process."""
    with Ranks(2, tmp_path_factory.mktemp("ranks")) as pool:
        yield pool


def weights(model):
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return ranks.weights(model)


def assert_trained_alike(run, expected, make=llama, tolerance=NARROW):
    end = weights(expected.model)
    assert (weights(run.model) - end).norm() < tolerance * (end - weights(make())).norm()
    assert all(map(is_dtensor, run.model.parameters()))
    if not dist.get_rank():
        for key in {key for entry in expected.logs for key in entry}:
            share = tolerance / 10 if key == "eval_loss" else tolerance
            assert run.logged(key) == pytest.approx(expected.logged(key), rel=share), key


def routes(run):
    rows = run.optimizer.explain().rows
    return [(it.shape, it.role, it.group, it.algorithm, it.storage, it.reason) for it in rows]


def train_and_resume(host, recipe, folder, full, make=llama, **options):
    expected = in_one_process(recipe, make=make)
    gc.disable()
    try:
        run = host(recipe, folder, full=full, make=make, **options)
    finally:
        gc.enable()
    assert run.whole_weights_alive == 0
    assert_trained_alike(run, expected, make)
    assert routes(run) == routes(expected)
    if run.exported:
        for name, param in run.model.named_parameters():
            assert_equal(run.exported[bare_name(name)], whole(param.detach()))
    resumed = host(recipe, folder, full=full, resume=True, make=make, **options)
    assert_equal(weights(resumed.model), weights(run.model))
    for it in (run, resumed):
        it.optimizer.train()
    assert_equal(weights(resumed.model), weights(run.model))
    assert resumed.optimizer.last_rates == run.optimizer.last_rates


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    "full", [False, pytest.param(True, marks=pytest.mark.full)], ids=["sharded", "whole"]
)
def test_a_run_is_that_of_one_process_and_resumes_exactly(own_ranks, tmp_path, host, full):
    own_ranks.run(train_and_resume, host, RECIPE, tmp_path, full)


def other(kind, clip=RECIPE["clip"], **options):
    return RECIPE | {"optimizer": {"type": kind, "lr": 0.01, **options}, "clip": clip}


OTHERS = {
    "prodigy": other("prodigy", lr=1.0, d0=1e-3),
    "adafactor": other("adafactor", relative_step=False),
    "galore": other("galore", rank=4),
    "apollo": other("apollo", rank=4),
    "4 bits": other("adamw", state_bits=4),
    "paged": other("adamw", paged=True),
    "percentile": other("adamw", clip={"global_norm": 0.5, "percentile": 50}),
    "schedule_free": other("lion", schedule_free=True),
    "schedule_free_adamw": other("schedule_free_adamw"),
}


@pytest.mark.full
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("full", [False, True], ids=["sharded", "whole"])
@pytest.mark.parametrize("name", OTHERS)
def test_other_kinds_of_state_resume_exactly(own_ranks, tmp_path, host, full, name):
    own_ranks.run(train_and_resume, host, OTHERS[name], tmp_path, full)


@pytest.mark.full
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("full", [False, True], ids=["sharded", "whole"])
def test_adapters_train_beside_frozen_shards(own_ranks, tmp_path, host, full):
    own_ranks.run(train_and_resume, host, RECIPE, tmp_path, full, hosts.lora)


def with_an_unused_weight():
    model = llama()
    model.model.unused = torch.nn.Parameter(torch.ones(4))
    return model


@pytest.mark.full
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("full", [False, True], ids=["sharded", "whole"])
def test_schedule_free_resumes_beside_a_weight_that_never_stepped(own_ranks, tmp_path, host, full):
    recipe = OTHERS["schedule_free_adamw"]
    own_ranks.run(train_and_resume, host, recipe, tmp_path, full, with_an_unused_weight)


@pytest.mark.full
@pytest.mark.parametrize("host", [in_trainer, in_accelerate])
@pytest.mark.parametrize("full", [False, True], ids=["sharded", "whole"])
@pytest.mark.parametrize("option", ["activation_checkpointing", "cpu_ram_efficient_loading"])
def test_options_that_rename_or_replace_parameters(own_ranks, tmp_path, host, full, option):
    own_ranks.run(train_and_resume, host, RECIPE, tmp_path, full, fsdp={option: True})


def train_in_mode(host, mode, folder, accumulation):
    recipe, model, backward, freed = (
        RECIPE | {"gradients": mode},
        llama(),
        torch.Tensor.backward,
        [],
    )
    expected = in_one_process(RECIPE, accumulation=accumulation)

    def watched(*args, **kwargs):
        backward(*args, **kwargs)
        freed.append(isinstance(local(model.lm_head.weight.grad), StandIn))

    with mock.patch.object(torch.Tensor, "backward", watched):
        run = host(recipe, folder, make=lambda: model, accumulation=accumulation)
    assert run.whole_weights_alive == 0
    assert set(freed) == {mode != "keep"}
    tolerance = NARROW
    if mode == "compress":  # Shards draw other noise, which must take them about as far from keep.
        noisy = in_one_process(recipe, accumulation=accumulation)
        end = weights(expected.model)
        tolerance = 1.2 * float(
            (weights(noisy.model) - end).norm() / (end - weights(llama())).norm()
        )
    assert_trained_alike(run, expected, tolerance=tolerance)
    resumed = host(recipe, folder, accumulation=accumulation, resume=True)
    assert_equal(weights(resumed.model), weights(run.model))


@pytest.mark.full
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    ("mode", "accumulation"), [("keep", 2), ("release", 1), ("compress", 2), ("offload", 2)]
)
def test_each_gradient_mode(own_ranks, tmp_path, host, mode, accumulation):
    own_ranks.run(train_in_mode, host, mode, tmp_path, accumulation)


@hosts.launched()
def evaluate_first(host, folder):
    """FSDP2 keeps the root's gathered weights in the model after a pass without backward."""
    model, expected = llama(), in_one_process(RECIPE)
    if host is in_trainer:
        trainer = hosts.trainer_for(model, RECIPE, folder)
        trainer.evaluate()
        trainer.train()
    elif host is in_lightning:
        trainer, module = hosts.lightning_trainer(folder), hosts.Module(model, RECIPE)
        trainer.validate(module, hosts.loader(1), verbose=False)
        trainer.fit(module, hosts.own_loader())
    else:
        accelerator = hosts.accelerator_for()
        with torch.no_grad():
            accelerator.prepare(model)(**next(iter(hosts.loader())))
        _, optimizer, batches = prepare(accelerator, model, RECIPE, hosts.loader(), epochs=2)
        for batch in [*batches] * 2:
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
    assert_trained_alike(hosts.Run(model), hosts.Run(expected.model))


@pytest.mark.full
@pytest.mark.parametrize("host", HOSTS)
def test_an_evaluation_before_training_changes_nothing(own_ranks, tmp_path, host):
    own_ranks.run(evaluate_first, host, tmp_path)


def against_stock(folder, full):
    options = {"learning_rate": 0.01, "weight_decay": 0.1, "optim": "adamw_torch", "full": full}
    stock = in_trainer(None, folder / "stock", kind=transformers.Trainer, **options)
    ours = in_trainer(None, folder / "ours", **options)
    assert ours.whole_weights_alive == stock.whole_weights_alive == 0
    assert ours.logged("grad_norm") == pytest.approx(stock.logged("grad_norm"), rel=1e-4)
    for run in (ours, in_trainer(None, folder / "ours", resume=True, **options)):
        assert_trained_alike(run, hosts.Run(stock.model), tolerance=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("full", [False, True], ids=["sharded", "whole"])
def test_trainer_without_a_recipe_gives_stock_trainers_weights(own_ranks, tmp_path, full):
    own_ranks.run(against_stock, tmp_path, full)


def in_mixed_precision(host, folder):
    """Accelerate widens 16-bit weights after the optimizer is built."""
    options = {"bf16": True} if host is in_trainer else {"mixed_precision": "bf16"}

    def narrow():
        return llama().bfloat16()

    run = host(RECIPE, folder, make=narrow, **options)
    wide = host(RECIPE, folder / "wide", make=lambda: narrow().float(), **options)
    assert routes(run) == routes(wide)
    assert_equal(weights(run.model), weights(wide.model))
    resumed = host(RECIPE, folder, make=narrow, resume=True, **options)
    assert_equal(weights(resumed.model), weights(run.model))


@pytest.mark.full
@pytest.mark.parametrize("host", [in_trainer, in_accelerate])
def test_widened_weights_train_as_wide_ones(own_ranks, tmp_path, host):
    own_ranks.run(in_mixed_precision, host, tmp_path)


def resume_at_a_new_rate(host, folder, full):
    slower = other("sgd", lr=0.005, momentum=0.9)
    old = host(other("sgd", momentum=0.9), folder, full=full)
    with pytest.raises(UserWarning, match="checkpoint's options replace"):
        host(slower, folder, full=full, resume=True)
    new = host(slower, folder, full=full, resume=True, options="recipe")
    assert new.optimizer.last_rates == pytest.approx([it / 2 for it in old.optimizer.last_rates])


@pytest.mark.full
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("full", [False, True], ids=["sharded", "whole"])
def test_a_resume_takes_the_recipes_rate_only_if_asked(own_ranks, tmp_path, host, full):
    own_ranks.run(resume_at_a_new_rate, host, tmp_path, full)
