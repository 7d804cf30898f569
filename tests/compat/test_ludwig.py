"""Ludwig's files, against rates and defaults that were recorded from Ludwig itself."""

import copy
import json
import math

import pytest
import torch
from torch import nn

import downslope as ds
from downslope.compat.dialects import convert

from support.helpers import ROOT, code_blocks, give_gradients

VECTORS = json.loads((ROOT / "tests/data/ludwig_vectors.json").read_text())
CASES, DEFAULTS = VECTORS["cases"], VECTORS["optimizers"]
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


@pytest.fixture(autouse=True)
def one_worker(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)


def build(trainer, model=None, **lengths):
    return ds.build(model or nn.Linear(3, 2), {"trainer": trainer, "backend": "local"}, **lengths)


def run(case, steps=None):
    """The rate and the momentum of each update."""
    per_epoch, rates, momenta = case["steps_per_epoch"], [], []
    optimizer = build(case["trainer"], steps_per_epoch=per_epoch)
    for step in range(steps or len(case["rates"])):
        group = optimizer.param_groups[0]
        rates.append(group["lr"])
        momenta.append(group["betas"][0] if "betas" in group else group.get("momentum"))
        give_gradients(group["params"], step)
        optimizer.step()
        if "metrics" in case and (step + 1) % per_epoch == 0:
            optimizer.observe(case["metrics"][step // per_epoch])
    return rates, momenta


def native(**trainer):
    return convert({"trainer": trainer}).recipe


def notes(**trainer):
    return "\n".join(ds.Recipe.load({"trainer": trainer}).notes)


def problems(data):
    with pytest.raises(ds.ConfigError) as caught:
        ds.Recipe.load(data)
    return {".".join(map(str, p.path)): p.message for p in caught.value.problems}


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("fault")])
def test_the_rates_are_ludwigs(name):
    rates, momenta = run(CASES[name])
    assert rates == close(CASES[name]["rates"])
    assert momenta == close(CASES[name].get("momenta", [0.9] * len(rates)))
    recipe = ds.Recipe.load({"trainer": CASES[name]["trainer"]})
    assert ds.Recipe.load(recipe.to_dict()) == recipe


@pytest.mark.parametrize(
    ("name", "expected", "note"),
    [
        (
            "polynomial, whole warmup",
            [0.1 * t / 6 for t in range(6)] + [0.09 * (1 - s / 12) ** 2 + 0.01 for s in range(12)],
            "subtracts the warmup twice",
        ),
        (
            "polynomial, fractional warmup",
            [t / 36 for t in range(4)] + [0.09 * (1 - s / 14.4) ** 2 + 0.01 for s in range(14)],
            "subtracts the warmup twice",
        ),
        (
            "one_cycle without max_lr",
            CASES["one_cycle without max_lr, built once"]["rates"],
            "peaks at the learning rate",
        ),
        ("second plateau", [0.1] * 6 + [0.05] * 4 + [0.025] * 8, "Each reduction counts once"),
    ],
)
def test_a_fault_in_the_rates_is_not_followed(name, expected, note):
    case = CASES[f"fault: {name}"]
    assert run(case)[0] == close(expected)
    assert case["rates"] != close(expected)
    assert note in notes(**case["trainer"])


def test_a_length_given_to_build_wins():
    trainer = {"learning_rate_scheduler": {"decay": "linear"}, "gradient_accumulation_steps": 2}
    optimizer = build(trainer | {"train_steps": 1001}, total_steps=5)
    assert optimizer.param_groups[0]["lr"] == close(0.001 * 9 / 10)


@pytest.mark.parametrize(
    ("scheduler", "trainer"),
    [
        ({"decay": "exponential"}, {}),
        ({"decay": "cosine", "t_0": 5}, {}),
        ({"decay": "linear"}, {"train_steps": 10}),
        ({"warmup_evaluations": 1}, {"steps_per_checkpoint": 10}),
    ],
)
def test_only_the_lengths_in_use_are_needed(scheduler, trainer):
    build(trainer | {"learning_rate_scheduler": scheduler})


@pytest.mark.parametrize("scheduler", [{"decay": "cosine"}, {"warmup_fraction": 0.1}])
def test_a_missing_length_is_named(scheduler):
    with pytest.raises(ds.ConfigError, match="steps_per_epoch"):
        build({"learning_rate_scheduler": scheduler})


def test_one_cycle_takes_an_optimizer_without_momentum():
    case = copy.deepcopy(CASES["one_cycle"])
    case["trainer"]["optimizer"] = {"type": "adagrad"}
    assert run(case) == (close(case["rates"]), [None] * 18)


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
    build({"optimizer": {"type": "muon", "momentum": 0}}, nn.Linear(3, 2, bias=False))


def test_lora_plus_speeds_up_the_b_matrices():
    model = nn.ModuleDict({"lora_A": nn.Linear(3, 2), "lora_B": nn.Linear(2, 3)})
    file = {"adapter": {"type": "lora", "loraplus_lr_ratio": 16}, "trainer": {}}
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


def test_the_older_spellings():
    old = {"decay": True, "decay_steps": 5, "decay_rate": "0.5", "staircase": True}
    new = old | {"decay": "exponential", "warmup_evaluations": 1}
    old["learning_rate_warmup_epochs"] = 1
    for ending, value in [("", True), ("_patience", 2), ("_rate", 0.5)]:
        old[f"reduce_learning_rate_on_plateau{ending}"] = value
        new[f"reduce_on_plateau{ending}"] = value + 0
    assert convert({"training": old}).recipe == native(learning_rate_scheduler=new)


def test_misplaced_keys_are_read():
    assert native(optimizer={"lr": "2e-5"})["optimizer"]["lr"] == 2e-5
    assert native(optimizer={"lr": 0.5}, learning_rate=0.1)["optimizer"]["lr"] == 0.1
    assert native(learning_rate_scheduler={"type": "cosine"})["schedule"]["decay"] == "cosine"
    block = {"type": "adafactor", "relative_step": "false"}
    assert native(optimizer=block, learning_rate=0.1)["optimizer"]["lr"] == 0.1


ADAFACTOR, LBFGS = {"optimizer": {"type": "adafactor"}}, {"optimizer": {"type": "lbfgs"}}


@pytest.mark.parametrize(
    ("trainer", "note"),
    [
        ({"gradient_clipping": None}, "gradient_clipping: null turns clipping off"),
        ({"gradient_clipping": {"clipvalue": 1}}, "clipglobalnorm 0.5 and clipvalue 1 each act"),
        ({"gradient_clipping": {"max_norm": 1}}, "gradient_clipping.max_norm: is not used"),
        ({"optimizer": {"lr": 0.1}}, "optimizer.lr: is used as learning_rate"),
        ({"optimizer": {"lr": 0.1}, "learning_rate": 0.2}, "optimizer.lr: is not used"),
        ({"optimizer": {"beta": 0.1}}, "optimizer.beta: is not used. Did you mean 'betas'?"),
        ({"optimizer": {"type": "muon", "weight_decay": 0.1}}, "weight_decay: is not used"),
        ({"optimizer": {"type": "lamb", "amsgrad": True}}, "optimizer.amsgrad: acts here"),
        (ADAFACTOR | {"learning_rate": 0.1}, "trainer.learning_rate: is not used"),
        (ADAFACTOR | {"decay": True}, "learning_rate_scheduler: is not used"),
        (LBFGS | {"gradient_clipping": {"clipnorm": 1}}, "lbfgs is never clipped"),
        (LBFGS | {"gradient_accumulation_steps": 2}, "lbfgs steps on every batch"),
        ({"learning_rate_scheduler": {"type": "cosine"}}, "scheduler.type: is read as decay"),
        ({"learning_rate_scheduler": {"type": "step"}}, "scheduler.type: is not used"),
        ({"learning_rate_scheduler": {"t_0": 4}}, "t_0: is not used with decay: null"),
        ({"decay": "wsd", "learning_rate_warmup_epochs": 1}, "warmup_epochs: is not used"),
        ({"decay": True, "learning_rate_scheduler": {"decay": None}}, "trainer.decay: is not used"),
        ({"reduce_learning_rate_on_plateau_rate": 0.5}, "as reduce_on_plateau is 0"),
        ({"learning_rat": 0.1}, "Did you mean 'learning_rate'?"),
        ({"regularization_lambda": 0.1}, "up to your loop"),
        ({"effective_batch_size": 64}, "since batch_size is auto"),
        ({"gradient_accumulation_steps": 2, "steps_per_checkpoint": 5}, "an extra update"),
    ],
)
def test_a_note(trainer, note):
    assert note in notes(**trainer)


def test_all_mistakes_come_at_once_under_the_files_own_keys():
    trainer = {
        "epochs": 0,
        "decay_steps": "many",
        "optimizer": {"type": "adamm"},
        "gradient_clipping": [1],
        "learning_rate_scheduler": {"decay": "cosin"},
    }
    found = problems({"training": trainer})
    assert found.keys() == {
        "training.epochs",
        "training.decay_steps",
        "training.optimizer.type",
        "training.gradient_clipping",
        "training.learning_rate_scheduler.decay",
    }
    assert "'cosine'" in found["training.learning_rate_scheduler.decay"]


@pytest.mark.parametrize(
    ("data", "path"),
    [
        ({"trainer": {"optimizer": {"eps": -1}}}, "trainer.optimizer.eps"),
        ({"trainer": "fast"}, "trainer"),
        ({"trainer": {}, "training": {}}, "training"),
        ({"trainer": {}, "model_type": "gbm"}, "model_type"),
        ({"steps_per_checkpoint": 1, "checkpoints_per_epoch": 1}, "checkpoints_per_epoch"),
        (
            {"reduce_learning_rate_on_plateau": 1, "reduce_learning_rate_eval_metric": "acuracy"},
            "reduce_learning_rate_eval_metric",
        ),
    ],
)
def test_a_mistake(data, path):
    assert list(problems(data)) == [path]


def test_what_is_recognised():
    default = {"optimizer": {"type": "adam", "lr": 1e-3}, "clip": {"global_norm": 0.5}}
    for data in [{"input_features": []}, {"trainer": None}, {"training": {}}, {"batch_size": 8}]:
        assert convert(data).recipe == default | {"epochs": 100}
    for data in [{"type": "adam", "learning_rate": 0.1}, {"optimizer": "adam", "epochs": 3}]:
        assert convert(data) is None
    assert convert({"optimizer": "adam", "learning_rate": 0.1, "clip": {}}) is None


def test_the_input_is_left_alone():
    trainer = {"optimizer": {"type": "lion", "lr": 1, "block_wise": True}, "decay_steps": 3}
    file = {"model_type": "llm", "trainer": trainer | {"learning_rate_scheduler": {"type": "wsd"}}}
    before = copy.deepcopy(file)
    convert(file)
    assert file == before


def test_a_whole_file():
    recipe = ds.Recipe.load(ROOT / "tests/data/ludwig_reviews.yaml")
    assert (recipe.accumulation_steps, recipe.clip.global_norm) == (2, 1)
    assert list(recipe.notes) == [
        "trainer.learning_rate: auto is 1e-05, as a pretrained encoder is trainable"
    ]
    group = ds.build(nn.Linear(3, 2), recipe, steps_per_epoch=4).param_groups[0]
    assert (group["lr"], group["eps"], group["weight_decay"]) == close((1e-5 / 4, 1e-6, 0.01))


def test_the_example_in_the_docs_runs():
    (code,) = code_blocks("docs/dialects.md")
    exec(code, {})
