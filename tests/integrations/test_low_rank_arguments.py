"""GaLore and APOLLO from the keys of transformers and LLaMA-Factory."""

import pytest
import torch
import transformers
from torch import nn

import downslope as ds
from downslope.integrations.transformers import Trainer

from support.helpers import train
from support.trainers import ROWS, Net, flat

pytestmark = pytest.mark.filterwarnings("ignore:::torch")
FACTORY = {"finetuning_type": "full", "learning_rate": 0.01, "lr_scheduler_type": "constant"}
GALORE = {"optim": "galore_adamw", "optim_target_modules": ["attn"]}


@pytest.mark.usefixtures("trainers_leave_no_trace")
@pytest.mark.filterwarnings("ignore:This implementation of AdamW", "ignore:.*saves no memory")
@pytest.mark.parametrize(
    "options",
    [
        {"optim": "galore_adamw", "optim_target_modules": "all-linear"},
        {"optim": "apollo_adamw", "optim_target_modules": ["s.0"], "adam_beta2": 0.9},
        {"optim": "galore_adamw_layerwise", "optim_target_modules": r"layers\.2$"},
    ],
    ids=lambda it: it["optim"],
)
def test_it_trains_as_stock_trainer_does(tmp_path, options):
    usual = {"max_steps": 5, "learning_rate": 0.02, "save_strategy": "no", "disable_tqdm": True}
    if options["optim"].endswith("layerwise"):  # Stock Trainer's schedule misses these optimizers.
        usual["lr_scheduler_type"] = "constant"
    runs = []
    for kind in (Trainer, transformers.Trainer):
        args = transformers.TrainingArguments(
            tmp_path, use_cpu=True, optim_args="rank=2, update_proj_gap=3", **usual, **options
        )
        kind(model := Net(), args, train_dataset=ROWS).train()
        runs.append(flat(model.state_dict()))
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)


def language_model(tied=False):
    torch.manual_seed(0)
    block = {"attn": nn.Linear(8, 8), "norm": nn.LayerNorm(8), "mlp": nn.Linear(8, 8)}
    parts = {"embed": nn.Embedding(30, 8), **block, "lm_head": nn.Linear(8, 30, bias=False)}
    if tied:
        parts["lm_head"].weight = parts["embed"].weight
    return nn.ModuleDict(parts)


@pytest.mark.parametrize(
    ("targets", "tied", "expected"),
    [
        ("all-linear", False, ["attn", "mlp", "lm_head"]),
        ("all_linear", True, ["attn", "mlp"]),
        (["tt", "norm", "m.p"], False, ["attn", "mlp"]),
        ("^(mlp|att)$", False, ["mlp"]),
    ],
)
def test_the_targets_are_trainers(targets, tied, expected):
    recipe = ds.Recipe.from_training_arguments(GALORE | {"optim_target_modules": targets})
    group = ds.build(language_model(tied), recipe, total_steps=9).param_groups[-1]
    assert group["param_names"] == [f"{name}.weight" for name in expected]
    assert [group[key] for key in ("type", "rank", "scale", "eps")] == ["galore", 128, 0.25, 1e-6]


def test_the_8bit_name_has_its_classes_defaults():
    arguments = GALORE | {"optim": "galore_adamw_8bit_layerwise", "weight_decay": 0.1}
    with pytest.warns(UserWarning, match="weight_decay: is not used.* by 0.01"):
        recipe = ds.Recipe.from_training_arguments(arguments)
    assert (recipe.settings.gradients, recipe.clip.global_norm) == ("release", None)
    for group in ds.build(language_model(), recipe, total_steps=9).param_groups:
        assert [group[key] for key in ("state_bits", "weight_decay", "eps")] == [8, 0.01, 1e-8]


@pytest.mark.parametrize("name", ["galore", "apollo"])
def test_llama_factory(name):
    """It gives the authors' class three groups, and Adam's keys."""
    import apollo_torch
    import galore_torch

    keys = {f"use_{name}": True, f"{name}_update_interval": 2, "max_grad_norm": 0}
    ours, theirs = (language_model().double() for _ in "ab")
    optimizer = ds.build(ours, FACTORY | keys | {"weight_decay": 0.5})
    own = {"rank": 16, "update_proj_gap": 2, "scale": 2.0, "proj_type": "std"}
    own |= {"scale": 32.0, "proj": "random", "scale_type": "channel"} if name == "apollo" else {}
    groups = [
        {"params": [p for p in theirs.parameters() if p.dim() == 1], "weight_decay": 0},
        {"params": [theirs.embed.weight, theirs.lm_head.weight]},
        {"params": [theirs.attn.weight, theirs.mlp.weight], **own},
    ]
    kind = galore_torch.GaLoreAdamW if name == "galore" else apollo_torch.APOLLOAdamW
    other = kind(groups, 0.01, eps=1e-8, weight_decay=0.5, no_deprecation_warning=True)
    train(optimizer, list(ours.parameters()), 5)
    train(other, list(theirs.parameters()), 5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"optim": "apollo_adamw"}, "optim_target_modules: is missing"),
        (GALORE | {"optim_target_modules": "("}, "optim_target_modules.*regular expression"),
        (GALORE | {"optim_args": "rank=0"}, "optim_args.rank"),
        (GALORE | {"optim": "galore_adafactor_layerwise"}, "lacks GaLore on Adafactor"),
        (
            GALORE | {"optim": "galore_adamw_layerwise", "gradient_accumulation_steps": 2},
            "gradient_accumulation_steps: must be 1",
        ),
        (FACTORY | {"use_galore": True, "galore_rank": 0}, "galore_rank"),
        (FACTORY | {"use_galore": True, "optim": "adafactor"}, "optim: .*use_galore runs with"),
        (FACTORY | {"use_galore": True, "use_apollo": True}, "use_apollo: cannot go with"),
        (FACTORY | {"use_apollo": True, "loraplus_lr_ratio": 4}, "loraplus_lr_ratio: cannot"),
    ],
)
def test_what_cannot_run_is_refused_at_its_key(data, message):
    with pytest.raises(ds.ConfigError, match=message):
        ds.Recipe.load(data)


@pytest.mark.parametrize(
    ("data", "key"),
    [(FACTORY | {"galore_rank": 8}, "galore_rank"), (GALORE | {"adam_beta2": 0.9}, "adam_beta2")],
)
def test_what_the_tool_leaves_unused_is_named(data, key):
    with pytest.warns(UserWarning, match=f"{key}: is not used"):
        ds.Recipe.load(data)
