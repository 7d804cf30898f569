"""ModelScope's files, against rates that were recorded from ModelScope itself."""

import copy
import json
import math

import pytest
import torch
from torch import nn

import downslope as ds
from downslope.compat.dialects import convert

from support.helpers import ROOT, clones, give_gradients, make_params, train

CASES = json.loads((ROOT / "tests/data/modelscope_vectors.json").read_text())["cases"]
SGD = {"type": "SGD", "lr": 0.01}
STEP = {"type": "StepLR", "step_size": 2}
WARMUP = {"type": "LinearWarmup", "warmup_iters": 3}


def run(source, steps, metrics=None, **lengths):
    """The rate and the momentum of each update."""
    optimizer, rates, momenta = ds.build(nn.Linear(3, 2), source, **lengths), [], []
    for step in range(steps):
        group = optimizer.param_groups[0]
        rates.append(group["lr"])
        momenta.append(group["momentum"])
        give_gradients(group["params"], step)
        optimizer.step()
        if metrics:
            optimizer.observe(metrics[step])
    return rates, momenta


def file(**section):
    return {"train": {"optimizer": SGD, **section}}


def with_options(**options):
    return file(optimizer=SGD | {"options": options})


def scheduled(block=STEP, **options):
    return file(lr_scheduler=block | {"options": options})


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-15)


def problems(data):
    with pytest.raises(ds.ConfigError) as caught:
        ds.Recipe.load(data)
    return {".".join(map(str, p.path)): p.message for p in caught.value.problems}


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("fault")])
def test_the_rates_are_modelscopes(name):
    case = CASES[name]
    recipe = ds.Recipe.load({"train": case["train"]})
    rates, momenta = run(recipe, len(case["rates"]), case.get("metrics"))
    assert rates == close(case["rates"])
    assert momenta == close(case.get("momenta", [0] * len(rates)))
    assert ds.Recipe.load(recipe.to_dict()) == recipe
    assert not any("forgets" in note for note in recipe.notes)


def test_a_decay_inside_the_warmup_is_kept():
    case = CASES["fault: decay inside the warmup"]
    recipe = ds.Recipe.load({"train": case["train"]})
    assert case["rates"] == close([0.001, 0.0004, 0.007, 0.01, 0.01])
    assert run(recipe, 5)[0] == close([0.001, 0.0004, 0.0007, 0.001, 0.001])
    assert "ModelScope forgets" in recipe.notes[0]


def test_a_warmup_over_restarts_ends():
    case = CASES["fault: warmup over restarts"]
    recipe = ds.Recipe.load({"train": case["train"]})
    cosine = [0.005 * (1 + math.cos(math.pi * (tick % 5) / 5)) for tick in range(8)]
    warmed = [rate * min(1, 0.1 + 0.3 * tick) for tick, rate in enumerate(cosine)]
    assert max(case["rates"]) < 0
    assert run(recipe, 8)[0] == close(warmed)
    assert "never ends" in recipe.notes[0]


def test_yamls_no_is_a_strategy():
    assert run(scheduled(lr_strategy=False), 4)[0] == [0.01] * 4


def test_a_function_can_be_given_in_a_mapping():
    block = {"type": "LambdaLR", "lr_lambda": lambda tick: 1 / (tick + 1)}
    assert run(scheduled(block, by_epoch=False), 3)[0] == close([0.01, 0.005, 0.01 / 3])


def test_going_by_epoch_needs_an_epochs_length():
    with pytest.raises(ds.ConfigError, match="steps_per_epoch"):
        run(scheduled(), 1)


def test_a_plateau_names_its_metric_and_needs_no_length():
    hook = {"type": "PlateauLrSchedulerHook", "metric_key": "loss"}
    block = {"type": "ReduceLROnPlateau", "patience": 0, "min_lr": [0.002]}
    recipe = ds.Recipe.load(file(lr_scheduler=block, lr_scheduler_hook=hook))
    assert recipe.schedule.plateau.metric == "loss"
    assert run(recipe, 3, [1, 1, 1])[0] == close([0.01, 0.01, 0.002])


@pytest.mark.parametrize(
    "name", ["Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD"]
)
def test_a_type_has_torchs_defaults(name):
    ours = make_params()
    theirs = clones(ours)
    train(ds.build(ours, file(optimizer={"type": name})), ours, 3)
    torch.testing.assert_close(ours, train(getattr(torch.optim, name)(theirs), theirs, 3))


def test_muon_takes_embeddings_as_torchs_does():
    (group,) = ds.build(nn.Embedding(4, 3), file(optimizer={"type": "Muon"})).param_groups
    assert group["type"] == "muon"


@pytest.mark.parametrize("name", ["ASGD", "Rprop", "SparseAdam", "Adafactor"])
def test_a_refused_type(name):
    assert name in problems(file(optimizer={"type": name}))["train.optimizer.type"]


def test_clipping():
    assert "clip" not in convert(file()).recipe
    clip = {"max_norm": "2", "norm_type": "inf", "error_if_nonfinite": True}
    recipe = ds.Recipe.load(with_options(grad_clip=clip))
    assert (recipe.clip.global_norm, recipe.clip.norm_type) == (2, math.inf)
    assert recipe.settings.nonfinite == "raise"


def test_a_hook_block_joins_the_options_or_replaces_them():
    options = {"cumulative_iters": 2, "grad_clip": {"max_norm": 1}}
    for kind, norm in [("TorchAMPOptimizerHook", 1), ("OptimizerHook", None)]:
        hook = {"type": kind, "cumulative_iters": 4}
        recipe = ds.Recipe.load(file(optimizer=SGD | {"options": options}, optimizer_hook=hook))
        assert (recipe.accumulation_steps, recipe.clip.global_norm) == (4, norm)
    for kind, last in [("LrSchedulerHook", 0.001), ("NoneLrSchedulerHook", 0.01)]:
        source = file(lr_scheduler=STEP, lr_scheduler_hook={"type": kind, "by_epoch": False})
        assert run(source, 3)[0] == close([0.01, 0.01, last])


@pytest.mark.parametrize(
    ("data", "note"),
    [
        (file(optimizer=SGD | {"fused": True}), "optimizer.fused: is not used"),
        (with_options(loss_keys="loss"), "options.loss_keys: is not used"),
        (with_options(grad_clip={"max_norm": 1, "foreach": True}), "foreach: is not used"),
        (file(optimizer_hook={"type": "MyHook"}), "optimizer_hook: is not used"),
        (file(lr_scheduler_hook={"type": "LrSchedulerHook"}), "there is no lr_scheduler"),
        (scheduled(STEP | {"last_epoch": -1}), "lr_scheduler.last_epoch: is not used"),
        (scheduled(STEP | {"verbose": True}), "lr_scheduler.verbose: is not used"),
        (scheduled(by_epochs=True), "Did you mean 'by_epoch'?"),
        (scheduled(by_epoch=True, lr_strategy="no"), "by_epoch wins"),
        (scheduled(lr_strategy="no"), "is never stepped"),
        (scheduled(warmup=WARMUP | {"last_epoch": -1}), "warmup.last_epoch: is not used"),
        (scheduled({"type": "ReduceLROnPlateau"}, by_epoch=False), "ModelScope never does"),
        (with_options(cumulative_iters=2)["train"] | {"train_iters_per_epoch": 7}, "as 4 steps"),
    ],
)
def test_a_note(data, note):
    assert note in "\n".join(ds.Recipe.load(data).notes)


def test_a_native_section_at_the_top_of_a_file_warns():
    with pytest.warns(UserWarning, match="clip: is ignored"):
        assert "clip: is ignored" in ds.Recipe.load(file() | {"clip": {"value": 1}}).notes[0]


@pytest.mark.parametrize(
    ("data", "path"),
    [
        ({"framework": "pytorch", "task": "ocr"}, "train"),
        ({"train": {"max_epochs": 1}}, "train.optimizer"),
        (file(optimizer={"lr": 0.1}), "train.optimizer.type"),
        (file(optimizer=SGD | {"momentun": 0.9}), "train.optimizer.momentun"),
        (with_options(grad_clip={}), "train.optimizer.options.grad_clip.max_norm"),
        (file(lr_scheduler=WARMUP), "train.lr_scheduler.type"),
        (scheduled({"type": "StepLR"}, lr_strategy="no"), "train.lr_scheduler.step_size"),
        (scheduled({"type": "ReduceLROnPlateau", "factor": 2}), "train.lr_scheduler.factor"),
        (scheduled(warmup=WARMUP | {"type": "Slow"}), "train.lr_scheduler.options.warmup.type"),
        (
            scheduled(warmup={"type": "ExponentialWarmup", "warmup_iters": 1, "warmup_ratio": 0}),
            "train.lr_scheduler.options.warmup.warmup_ratio",
        ),
    ],
)
def test_a_mistake(data, path):
    assert list(problems(data)) == [path]


def test_all_mistakes_come_at_once():
    data = file(
        max_epochs="many",
        optimizer={"type": "SGD", "lr": -1, "options": {"cumulative_iters": 0}},
        lr_scheduler={"type": "StepRL", "options": {"lr_strategy": "by_batch"}},
    )
    assert problems(data).keys() == {
        "train.max_epochs",
        "train.optimizer.lr",
        "train.optimizer.options.cumulative_iters",
        "train.lr_scheduler.type",
        "train.lr_scheduler.options.lr_strategy",
    }


def test_a_bare_section_is_recognised_and_left_alone():
    data = scheduled(STEP | {"verbose": True}, lr_strategy=False, warmup=WARMUP)
    before = copy.deepcopy(data)
    assert convert(data["train"]).recipe == convert(data).recipe
    assert data == before
    assert convert({"optimizer": SGD}) is None


def test_a_whole_file():
    recipe = ds.Recipe.load(ROOT / "tests/data/modelscope_images.json")
    assert (recipe.accumulation_steps, recipe.clip.global_norm, recipe.notes) == (2, 2, ())
    rates, _ = run(recipe, 14, steps_per_epoch=2)
    assert rates[::2] == rates[1::2] == close([0.001, 0.004, 0.007, 0.01, 0.001, 0.001, 0.0001])
