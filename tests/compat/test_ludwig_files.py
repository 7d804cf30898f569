"""How Ludwig files are recognised, and their notes and errors."""

import copy

import pytest
from torch import nn

import downslope as ds
from downslope.compat.dialects import convert

from support.helpers import ROOT, code_blocks
from support.ludwig import close, native, notes


def problems(data):
    with pytest.raises(ds.ConfigError) as caught:
        ds.Recipe.load(data)
    return {".".join(map(str, p.path)): p.message for p in caught.value.problems}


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
        ({"gradient_clipping": {"clipvalue": 1}}, "clipglobalnorm 0.5 and clipvalue 1 all apply"),
        ({"gradient_clipping": {"max_norm": 1}}, "gradient_clipping.max_norm: is not used"),
        ({"optimizer": {"lr": 0.1}}, "optimizer.lr: is used as learning_rate"),
        ({"optimizer": {"lr": 0.1}, "learning_rate": 0.2}, "optimizer.lr: is not used"),
        ({"optimizer": {"beta": 0.1}}, "optimizer.beta: is not used. Did you mean 'betas'?"),
        ({"optimizer": {"type": "muon", "weight_decay": 0.1}}, "weight_decay: is not used"),
        ({"optimizer": {"type": "lamb", "amsgrad": True}}, "optimizer.amsgrad: is applied here"),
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
