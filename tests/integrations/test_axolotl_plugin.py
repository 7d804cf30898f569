"""The axolotl plugin. Its checks need no axolotl; the last test runs the real one, if installed."""

import importlib.util
import json
import runpy
import sys
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers
import yaml

import downslope as ds

from support.helpers import code_blocks, output_of, start_python
from support.trainers import ROWS, Net, flat

PLUGINS = {"plugins": ["downslope.integrations.axolotl.Plugin"]}
RECIPE = {"type": "adamw", "lr": "1e-3", "weight_decay": 0, "schedule": "linear", "clip": 1.0}


@pytest.fixture
def plugin(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "axolotl.integrations.base", SimpleNamespace(BasePlugin=object)
    )
    return runpy.run_module("downslope.integrations.axolotl")["Plugin"]()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"learning_rate": "2e-5"}, "learning_rate: got '2e-5', but downslope_recipe decides"),
        ({"optimizer": "adamw_torch_fused"}, "optimizer.type"),
        ({"lr_scheduler": "cosine"}, "schedule.type"),
        ({"warmup_ratio": 0.1}, "schedule.warmup"),
        ({"weight_decay": 0.0}, "optimizer.weight_decay"),
        ({"loraplus_lr_ratio": 16}, "set groups in"),
        ({"cosine_min_lr_ratio": 0.1}, "set schedule in"),
        ({"relora": True}, "relora: edits"),
        ({"deepspeed": "zero2.json"}, "FSDP2"),
        ({"downslope": "adamw"}, "Did you mean 'downslope_recipe'"),
        ({"recipe": "adamw"}, "recipe: would be ignored"),
        ({"downslope_recipe": {"type": "adamw", "lr": -1}}, "downslope_recipe.*lr"),
    ],
)
def test_a_key_that_would_go_unused_is_refused(plugin, keys, words):
    with pytest.raises(ds.ConfigError, match=words):
        plugin.register({"downslope_recipe": RECIPE} | keys)


def test_the_rate_is_filled_in_and_a_worker_of_ray_may_register_again(plugin):
    cfg = {"downslope_recipe": RECIPE}
    plugin.register(cfg)
    assert cfg["learning_rate"] == 1e-3
    plugin.register(cfg | {"use_ray": True, "lr_scheduler": "cosine", "learning_rate": "1e-3"})


@pytest.mark.usefixtures("trainers_leave_no_trace")
def test_the_warmup_and_cosine_that_axolotl_adds_yield_to_a_recipe_only(plugin, tmp_path):
    def rates(cfg):
        added = {"warmup_steps": 2, "lr_scheduler_type": "cosine", "learning_rate": 1e-3}
        args = transformers.TrainingArguments(
            tmp_path, max_steps=4, logging_steps=1, use_cpu=True, **added
        )
        trainer = transformers.Trainer(Net(), args, train_dataset=ROWS)
        plugin.post_trainer_create(cfg, trainer)
        trainer.train()
        assert trainer.optimizer.last_step.grad_norm > 0
        return pytest.approx([it["learning_rate"] for it in trainer.state.log_history[:4]])

    assert rates({}) == [0, 5e-4, 1e-3, 5e-4]
    assert rates({"downslope_recipe": RECIPE}) == [1e-3, 7.5e-4, 5e-4, 2.5e-4]


@pytest.mark.usefixtures("trainers_leave_no_trace")
def test_an_optimizer_of_axolotls_own_is_served_if_we_have_it(plugin, tmp_path):
    cfg = {"learning_rate": 1e-3, "weight_decay": 0.1}
    args = transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, **cfg)
    own = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}
    trainer = transformers.Trainer(Net(), args, train_dataset=ROWS, **own)
    with pytest.raises(ds.ConfigError, match="'dion' is axolotl's own"):
        plugin.post_trainer_create(cfg | {"optimizer": "dion"}, trainer)
    plugin.post_trainer_create(cfg | {"optimizer": "came_pytorch", "adam_beta3": 0.99}, trainer)
    trainer.train()
    found = [(it["type"], it["betas"], it["weight_decay"]) for it in trainer.optimizer.param_groups]
    assert found == [("came", (0.9, 0.999, 0.99), decay) for decay in (0.1, 0)]


def test_the_cookbooks_files_are_accepted(plugin):
    blocks = map(yaml.safe_load, code_blocks("docs/cookbook.md", "yaml"))
    files = [it for it in blocks if it.get("plugins") == PLUGINS["plugins"]]
    for cfg in files:
        plugin.register(cfg)
    assert [float(it["learning_rate"]) for it in files] == [2e-4, 2e-4]


LORA = {"adapter": "lora", "lora_r": 2, "lora_alpha": 4, "lora_target_linear": True}
LORA |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}  # GPU only.
OWN_KEYS = {
    "plain": {"lr_scheduler": "linear", "warmup_steps": 0},
    "rates": {"embedding_lr_scale": 0.5, "cosine_min_lr_ratio": 0.2, "weight_decay": 0.1},
    "lora": LORA | {"loraplus_lr_ratio": 8, "lr_scheduler": "rex", "warmup_steps": 2},
}
TRAIN = "import sys, axolotl.cli.train as cli; [cli.do_cli(sys.argv.pop(1)) for _ in sys.argv[1:]]"


@pytest.mark.full
@pytest.mark.skipif(not importlib.util.find_spec("axolotl"), reason="axolotl is not installed")
def test_real_axolotl_trains_as_it_does_without_us(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 384}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "model")
    data = {"path": "synthetic", "type": "_synthetic", "length": 16, "seed": 0, "max_input_id": 300}
    usual = {"base_model": "model", "datasets": [data], "sequence_len": 16, "micro_batch_size": 2}
    usual |= {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "bf16": False, "seed": 0}
    usual |= {"gradient_accumulation_steps": 1, "dataset_num_proc": 1}
    own = {name: keys | {"learning_rate": 1e-3} for name, keys in OWN_KEYS.items()}
    runs = own | {f"our_{name}": keys | PLUGINS for name, keys in own.items()}  # A plugin stays.
    runs["recipe"] = PLUGINS | {"downslope_recipe": RECIPE}
    runs["lower"] = PLUGINS | {"downslope_recipe": RECIPE | {"lr": 1e-4}}
    runs["lower"] |= {
        "downslope_options": "recipe",
        "resume_from_checkpoint": "recipe/checkpoint-3",
    }
    for name, keys in runs.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.dump(usual | keys | {"output_dir": name}))
    files = [f"{name}.yaml" for name in runs]
    output_of(start_python(TRAIN, *files, cwd=tmp_path, AXOLOTL_DO_NOT_TRACK="1"))

    def result(name):
        last = tmp_path / name / "checkpoint-6"
        assert (last / "downslope_recipe.yaml").exists() == (name not in own)
        logs = json.loads((last / "trainer_state.json").read_text())["log_history"]
        weights = safetensors.torch.load_file(next(last.glob("*model.safetensors")))
        return flat(weights), torch.tensor([it["learning_rate"] * 1e3 for it in logs])

    for ours, theirs in [*((f"our_{name}", name) for name in own), ("recipe", "plain")]:
        torch.testing.assert_close(result(ours), result(theirs))
    torch.testing.assert_close(result("lower")[1][3:], result("recipe")[1][3:] / 10)
