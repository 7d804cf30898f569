"""What axolotl and LLaMA-Factory add to Trainer's arguments."""

import math

import pytest
import torch
from torch import nn

import downslope as ds

from support.helpers import ROOT

AXOLOTL = {"base_model": "any", "learning_rate": 1.0}
FACTORY = {"finetuning_type": "lora", "learning_rate": 1.0}


def rates(source, steps, key="lr", **lengths):
    model = nn.Linear(1, 1, bias=False)
    optimizer, found = ds.build(model, source, **(lengths or {"total_steps": steps})), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0][key])
        model.weight.grad = torch.ones(1, 1)
        optimizer.step()
    return found


def cosine(done, end=0):
    return end + (1 - end) * math.cos(math.pi * done / 2) ** 2


def test_the_four_keys_that_most_files_have():
    data = {"optimizer": "adamw_8bit", "learning_rate": 2e-5, "lr_scheduler": "cosine"}
    recipe = ds.Recipe.load(data | {"warmup_ratio": 0.1})
    assert (recipe.optimizer.options.state_bits, recipe.clip.global_norm) == (8, 1)
    shares = [step / 4 for step in range(4)] + [cosine(step / 36) for step in range(36)]
    assert rates(recipe, 40) == pytest.approx([2e-5 * share for share in shares])


@pytest.mark.parametrize(
    ("keys", "total", "warmup"),
    [
        ({}, 150, 4),
        ({}, 10_000, 100),
        ({}, 30, 0),
        ({"warmup_ratio": 0.1}, 39, 3),
        ({"warmup_ratio": 0.1}, 12, 2),
        ({"warmup_steps": 1}, 50, 2),
        ({"warmup_steps": 0}, 150, 0),
    ],
)
def test_the_length_of_axolotls_warmup(keys, total, warmup):
    assert rates(AXOLOTL | keys, warmup + 2, total_steps=total).index(1) == warmup


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"cosine_min_lr_ratio": 0.2}, [0, 0.5, *(cosine(n / 4, 0.2) for n in range(4))]),
        (
            {"cosine_min_lr_ratio": 0.2, "cosine_constant_lr_ratio": 0.7},
            [0, 0.5, 1, 0.6, 0.2, 0.2],
        ),
        ({"lr_quadratic_warmup": True}, [0, 0.25, *(cosine(n / 4) for n in range(4))]),
        ({"lr_scheduler": "rex"}, [0.5, 1, 30 / 31, 10 / 11, 10 / 13, 0]),
        ({"lr_scheduler": "constant", "optimizer": "schedule_free_adamw"}, [0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_axolotls_own_schedules(keys, expected):
    assert rates(AXOLOTL | {"warmup_steps": 2} | keys, 6) == pytest.approx(expected)


@pytest.mark.parametrize("warmup", [0, 3])
def test_one_cycle_is_torchs(warmup):
    optimizer, expected = torch.optim.AdamW(nn.Linear(1, 1).parameters()), []
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1.0, 12, pct_start=warmup / 12, div_factor=10
    )
    for _ in range(12):
        expected.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"][0]))
        optimizer.step()
        scheduler.step()
    data = AXOLOTL | {"lr_scheduler": "one_cycle", "warmup_steps": warmup}
    data["lr_scheduler_kwargs"] = {"div_factor": 10}
    assert rates(data, 12) == pytest.approx([rate for rate, _ in expected])
    assert [b for b, _ in rates(data, 12, "betas")] == pytest.approx([b for _, b in expected])


def groups(data):
    """Each parameter's rate and decay, in a model with the names that PEFT gives."""
    model = nn.Module()
    model.embed_tokens, model.lm_head = nn.Embedding(2, 2), nn.Linear(2, 2, bias=False)
    model.q_proj, model.ln = nn.Linear(2, 2), nn.LayerNorm(2, bias=False)
    for name in ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"):
        model.add_module(name, nn.Linear(2, 2, bias=False))
    optimizer = ds.build(model, data | {"weight_decay": 0.1}, total_steps=10)
    found = {
        p: (it["lr"], it["weight_decay"]) for it in optimizer.param_groups for p in it["params"]
    }
    named = {name.removesuffix(".weight"): found[p] for name, p in model.named_parameters()}
    return {name: value for name, value in named.items() if value != (1, 0.1)}


NO_DECAY = {"q_proj.bias": (1, 0), "ln": (1, 0)}
LORA_PLUS = {"q_proj.bias": (8, 0), "ln": (8, 0), "lora_B": (8, 0.1)}


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (AXOLOTL, NO_DECAY),
        (AXOLOTL | {"embedding_lr": 3}, NO_DECAY | {"embed_tokens": (3, 0), "lm_head": (3, 0)}),
        (
            AXOLOTL | {"embedding_lr_scale": 0.5},
            NO_DECAY | {"embed_tokens": (0.5, 0), "lm_head": (0.5, 0)},
        ),
        (
            AXOLOTL | {"lr_groups": [{"name": "q", "modules": ["q_proj", "lm_head"], "lr": 2}]},
            NO_DECAY | {"embed_tokens": (1, 0), "lm_head": (1, 0), "q_proj": (2, 0.1)},
        ),
        (
            AXOLOTL | {"loraplus_lr_ratio": 8},
            LORA_PLUS | dict.fromkeys(("lora_embedding_A", "lora_embedding_B"), (1e-6, 0.1)),
        ),
        (
            FACTORY | {"loraplus_lr_ratio": 8, "loraplus_lr_embedding": 0.5},
            LORA_PLUS | {"lora_embedding_B": (0.5, 0.1)},
        ),
    ],
)
def test_the_groups(data, expected):
    assert groups(data) == expected


def test_a_rate_for_parameters_that_the_model_lacks_is_refused():
    with pytest.raises(ds.ConfigError, match="matches no parameter"):
        ds.build(nn.Linear(1, 1), AXOLOTL | {"embedding_lr": 0.1}, total_steps=5)


def test_whole_files():
    recipe = ds.Recipe.load(ROOT / "tests/data/axolotl_lora.yaml")
    assert ds.Recipe.load(recipe.to_dict()) == recipe
    options = recipe.optimizer.options
    assert (options.lr, options.state_bits, options.paged) == (2e-4, 8, True)
    assert (recipe.accumulation_steps, recipe.settings.epochs) == (4, 2)
    recipe = ds.Recipe.load(ROOT / "tests/data/llama_factory_sft.yaml")
    assert (recipe.accumulation_steps, recipe.clip.global_norm) == (8, 0.5)
    shares = [0, 0.5, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]  # A third of the last seven are stable.
    assert rates(recipe, 9, steps_per_epoch=9) == pytest.approx([1e-5 * it for it in shares])


def test_axolotls_batch_size_sets_the_accumulation():
    recipe = ds.Recipe.load(AXOLOTL | {"batch_size": 12, "micro_batch_size": 4})
    assert recipe.accumulation_steps == 3


@pytest.mark.parametrize(
    ("data", "key"),
    [
        (FACTORY | {"lr_scheduler_type": "constant", "warmup_steps": 5}, "warmup_steps"),
        (FACTORY | {"warmup_steps": 5, "warmup_ratio": 0.1}, "warmup_ratio"),
        (FACTORY | {"optim": "sgd", "adam_beta1": 0.5}, "adam_beta1"),
        (FACTORY | {"optim_args": "amsgrad=true"}, "optim_args.amsgrad"),
        (FACTORY | {"optim": "sgd", "optim_args": "weight_decay=1"}, "optim_args.weight_decay"),
        (FACTORY | {"optim_target_modules": ["mlp"]}, "optim_target_modules"),
        (FACTORY | {"loraplus_lr_embedding": 0.1}, "loraplus_lr_embedding"),
        (FACTORY | {"deepspeed": {"scheduler": {"type": "WarmupLR"}}}, "deepspeed"),
        (AXOLOTL | {"lr_scheduler": "linear", "cosine_min_lr_ratio": 0.1}, "cosine_min_lr_ratio"),
        (AXOLOTL | {"cosine_constant_lr_ratio": 0.5}, "cosine_constant_lr_ratio"),
        (AXOLOTL | {"loraplus_lr_ratio": 2, "embedding_lr": 0.1}, "embedding_lr"),
        (AXOLOTL | {"embedding_lr_scale": 2, "embedding_lr": 0.1}, "embedding_lr"),
        (AXOLOTL | {"lr_div_factor": 10}, "lr_div_factor"),
        (AXOLOTL | {"batch_size": 8, "gradient_accumulation_steps": 2}, "batch_size"),
    ],
)
def test_a_key_that_the_tool_leaves_unused_warns(data, key):
    with pytest.warns(UserWarning, match=f"^{key}: is not"):
        ds.Recipe.load(data)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"base_model": "any"}, "learning_rate: is missing, so axolotl"),
        ({"finetuning_type": "lora"}, "learning_rate: is missing, so LLaMA-Factory"),
        (AXOLOTL | {"learning_rate": "2,5e-5"}, "learning_rate: .*comma"),
        (AXOLOTL | {"optimizer": "dion"}, "optimizer: in axolotl .*'dion'"),
        (AXOLOTL | {"optimizer": "muon"}, "optimizer: axolotl .*muon"),
        (AXOLOTL | {"relora": True}, "relora: asks axolotl for ReLoRA"),
        (AXOLOTL | {"adam_eps": 1e-6}, "adam_eps: .*'adam_epsilon'"),
        (AXOLOTL | {"lr_scheduler_type": "linear"}, "lr_scheduler_type: .*'lr_scheduler'"),
        (AXOLOTL | {"lr_groups": [{"name": "q", "lr": 1}]}, r"lr_groups\[0\].modules: is missing"),
        (AXOLOTL | {"trl": {"critic_lr": 1e-6}}, "trl.critic_lr: is a rate"),
        (AXOLOTL | {"downslope_recipe": "lion"}, "downslope_recipe: overrides"),
        (FACTORY | {"use_badam": True}, "use_badam: asks LLaMA-Factory for BAdam"),
        (FACTORY | {"vision_lr": 1e-6}, "vision_lr: is not among"),
        (FACTORY | {"wieght_decay": 0.1}, "wieght_decay: .*'weight_decay'"),
        (FACTORY | {"epochs": 5}, "epochs: is not among"),
        (FACTORY | {"optim_args": "fast"}, "optim_args: got 'fast'"),
        (FACTORY | {"optim": "sgd", "optim_args": "momentum=-1"}, "optim_args.momentum: got"),
        (FACTORY | {"lr_scheduler_kwargs": {"min_lr": 0.1}}, "kwargs.min_lr: is not offered"),
        (FACTORY | {"lr_scheduler_kwargs": "{"}, "lr_scheduler_kwargs: got '{'"),
        (FACTORY | {"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr or min_lr_rate"),
    ],
)
def test_a_mistake_is_reported_at_the_tools_key(data, words):
    with pytest.raises(ds.ConfigError, match=words):
        ds.Recipe.load(data)


def test_a_type_of_ours_keeps_its_defaults_and_takes_its_options():
    data = FACTORY | {"optim": "soap", "optim_args": "precondition_frequency=3"}
    options = ds.Recipe.load(data).optimizer.options
    assert (options.betas, options.precondition_frequency) == ((0.95, 0.95), 3)
