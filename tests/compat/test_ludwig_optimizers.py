"""Ludwig's optimizers, clipping and base rate, against defaults recorded from Ludwig itself."""

import math

import pytest
import torch
from torch import nn

import downslope as ds
from downslope.compat.dialects import convert

from support.ludwig import DEFAULTS, build, native, notes

CHANGED = {
    "adam_w_mode": False,
    "alpha": 0.9,
    "amsgrad": True,
    "betas": [0.8, 0.9],
    "bias_correction": False,
    "block_wise": False,
    "centered": True,
    "dampening": 0.0,
    "eps": 1e-5,
    "history_size": 7,
    "initial_accumulator_value": 0.1,
    "line_search_fn": "strong_wolfe",
    "lr": None,
    "lr_decay": 0.01,
    "max_eval": 4,
    "max_iter": 3,
    "max_unorm": 0.5,
    "momentum": 0.7,
    "momentum_decay": 0.01,
    "nesterov": True,
    "percentile_clipping": 50,
    "relative_step": True,
    "rho": 0.8,
    "scale_parameter": False,
    "tolerance_change": 1e-5,
    "tolerance_grad": 1e-5,
    "warmup_init": True,
    "warmup_steps": 5,
    "weight_decay": 0.05,
}


def test_ludwig_has_31_types():
    assert len(DEFAULTS) == 31


@pytest.mark.parametrize("keys", ["none", "all"])
@pytest.mark.parametrize("name", DEFAULTS)
def test_a_type_steps_with_ludwigs_options(name, keys):
    given = {key: CHANGED[key] for key in DEFAULTS[name]} if keys == "all" else {}
    trainer, model = {"optimizer": {"type": name, **given}}, nn.Linear(3, 2)
    optimizer, before = build(trainer, model), model.weight.detach().clone()
    group = optimizer.param_groups[-1]
    for key, value in ({"lr": 0.001} | DEFAULTS[name] | given).items():
        if key != "block_wise":
            assert group[key] == (tuple(value) if isinstance(value, list) else value), key
    assert (group.get("state_bits") == 8) == name.endswith("8bit")
    assert group.get("paged", False) == name.startswith("paged")
    if name.removeprefix("paged_").removesuffix("_8bit") == "adam":
        assert group["decoupled_weight_decay"] == (name != "adam")
    if "weight_decay" not in DEFAULTS[name]:
        assert not group.get("weight_decay")
    unused = [line for line in notes(**trainer).splitlines() if "not used" in line]
    assert len(unused) == ("block_wise" in given)

    def closure():
        optimizer.zero_grad()
        loss = (model(torch.eye(3)) - 3).square().sum()
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    assert model.weight.isfinite().all()
    assert not torch.equal(model.weight, before)


@pytest.mark.parametrize("given", [lambda model: model, lambda model: model.parameters()])
def test_muon_takes_every_matrix_and_sgd_the_vectors(given):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(4, 4, 2), nn.Linear(4, 2))
    trainer = {"optimizer": {"type": "muon", "momentum": 0.9}, "learning_rate": 0.02}
    vectors, matrices = build(trainer, given(model)).param_groups
    assert [param.dim() for param in matrices["params"]] == [2, 3, 2]
    assert (matrices["type"], matrices["adjust_lr_fn"]) == ("muon", "sqrt_max")
    assert (vectors["type"], len(vectors["params"])) == ("sgd", 2)
    keys = ("lr", "momentum", "nesterov", "weight_decay")
    assert [vectors[key] for key in keys] == [matrices[key] for key in keys] == [0.02, 0.9, True, 0]


def test_muon_needs_neither_vectors_nor_momentum():
    model = nn.Linear(3, 2, bias=False)
    optimizer = build({"optimizer": {"type": "muon", "momentum": 0}}, model)
    assert [(group["type"], group["momentum"]) for group in optimizer.param_groups] == [("muon", 0)]
    for gradient in ([[1.0, 0, 0], [0, 1, 0]], [[0.0, 0, 5], [-1, 0, 0]]):
        before, model.weight.grad = model.weight.detach().clone(), torch.tensor(gradient)
        optimizer.step()
        # Each step follows its own gradient alone, with the singular values evened out.
        update = (before - model.weight.detach()) / (0.001 * math.sqrt(3))
        assert torch.equal(update.sign(), model.weight.grad.sign())
        assert update[update != 0].abs().tolist() == pytest.approx([1, 1], abs=0.35)


def test_lora_plus_speeds_up_the_b_matrices():
    model = nn.ModuleDict({"lora_A": nn.Linear(3, 2), "lora_B": nn.Linear(2, 3)})
    file = {
        "model_type": "llm",
        "adapter": {"type": "lora", "loraplus_lr_ratio": 16},
        "trainer": {},
    }
    assert [group["lr"] for group in ds.build(model, file).param_groups] == [0.001, 0.016]


def test_a_type_that_ludwig_lacks_keeps_our_options():
    block = {"type": "prodigy", "d_coef": 2}
    assert native(optimizer=block)["optimizer"] == block
    assert native(optimizer=block, learning_rate=0.5)["optimizer"]["lr"] == 0.5


@pytest.mark.parametrize(
    ("block", "clip"),
    [
        ({}, {"global_norm": 0.5}),
        (None, None),
        ({"clipglobalnorm": 0}, None),
        ({"clipglobalnorm": None, "clipnorm": "2"}, {"global_norm": 2}),
        ({"clipglobalnorm": 3, "clipnorm": 2}, {"global_norm": 2}),
        ({"clipglobalnorm": None, "clipvalue": 0.1}, {"value": 0.1}),
        ({"clipvalue": 0.1}, {"global_norm": 0.5, "value": 0.1}),
    ],
)
def test_clipping(block, clip):
    assert native(gradient_clipping=block).get("clip") == clip


def test_gradients_are_clipped_by_default():
    param = nn.Parameter(torch.zeros(2))
    param.grad = torch.tensor([3.0, 4.0])
    build({"optimizer": {"type": "sgd"}, "learning_rate": 1}, [param]).step()
    assert param.tolist() == pytest.approx([-0.3, -0.4], rel=1e-5)


@pytest.mark.parametrize(
    ("features", "defaults", "lr"),
    [
        ([{"type": "number"}, {"type": "audio", "encoder": {"type": "whisper"}}], {}, 1e-3),
        ([{"type": "text"}], {}, 1e-4),
        ([{"type": "image", "encoder": {"type": "resnet", "use_pretrained": False}}], {}, 1e-4),
        ([{"type": "image", "encoder": {"type": "resnet"}}], {}, 1e-5),
        ([{"type": "text", "encoder": "bert", "trainable": True}], {}, 1e-5),
        ([{"type": "text", "encoder": {"type": "bert"}}], {}, 2e-5),
        ([{"type": "text"}], {"text": {"encoder": {"type": "bert"}}}, 2e-5),
        ([{"type": "text", "encoder": "rnn"}], {"text": {"encoder": {"type": "bert"}}}, 1e-4),
    ],
)
def test_the_automatic_rate(features, defaults, lr):
    file = {"input_features": features, "defaults": defaults, "trainer": {"learning_rate": "auto"}}
    assert convert(file).recipe["optimizer"]["lr"] == lr


@pytest.mark.parametrize(("scaling", "factor"), [("linear", 2), ("sqrt", 2**0.5), ("constant", 1)])
def test_workers_scale_the_rate_and_share_the_batch(monkeypatch, scaling, factor):
    monkeypatch.setenv("WORLD_SIZE", "2")
    recipe = native(learning_rate_scaling=scaling, batch_size=4, effective_batch_size=32)
    assert math.isclose(recipe["optimizer"]["lr"], 0.001 * factor)
    assert recipe["accumulation_steps"] == 4


def test_an_llm_has_batches_of_one():
    file = {"model_type": "llm", "trainer": {"type": "finetune", "effective_batch_size": 8}}
    assert ds.Recipe.load(file).accumulation_steps == 8
    assert ds.Recipe.load(file["trainer"]).accumulation_steps == 8
