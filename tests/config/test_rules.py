"""What a rule can say beside options: a scale, a name, and that it combines or may be idle."""

import copy
import pickle

import jsonschema
import pytest
import torch
import transformers as hf
from torch import nn

import downslope as ds

from support.helpers import assert_equal, clones, code_blocks, params_of, through_a_file, train
from support.routing import held, model

FAST = {"match": {"name": "1.*"}, "lr_scale": 16, "name": "fast"}
NO_DECAY = {"match": {"ndim": 1}, "optimizer": {"weight_decay": 0}, "combine": True}


@pytest.mark.parametrize("at", [0, 1])
def test_a_scale_and_a_rule_that_combines_give_torchs_groups_under_a_schedule(at):
    rules = [FAST]
    rules.insert(at, NO_DECAY)
    ours, theirs = model(), model()
    schedule = {"type": "ExponentialLR", "gamma": 0.5}
    optimizer = ds.AdamW(ours, lr=0.01, weight_decay=0.3, groups=rules, schedule=schedule)
    reference = torch.optim.AdamW(
        {"params": p, "lr": 0.16 if name[0] == "1" else 0.01, "weight_decay": 0.3 * (p.dim() > 1)}
        for name, p in theirs.named_parameters()
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(reference, 0.5)
    for step in range(3):
        train(optimizer, list(ours.parameters()), 1, start=step)
        train(reference, list(theirs.parameters()), 1, start=step)
        scheduler.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert not any("lr_scale" in group for group in optimizer.param_groups)


def test_rules_combine_in_order_and_keep_the_algorithm():
    rules = [
        {"match": {"name": "3.*"}, "optimizer": {"type": "sgd", "lr": 1}, "lr_scale": 2},
        {"match": {"name": "3.*"}, "optimizer": {"dampening": 0.1}, "combine": True},
        {"match": {"role": "bias"}, "optimizer": {"lr": 0.25}, "lr_scale": 3, "combine": True},
        {"match": {"name": "[23].bias"}, "optimizer": {"lr": 0.5}, "combine": True},
    ]
    found = held(ds.AdamW(model(), groups=rules), "type", "lr", "dampening")
    assert found["3.weight"] == ("sgd", 2, 0.1)
    assert found["3.bias"] == ("sgd", 3, 0.1)
    assert found["1.bias"] == ("adamw", 0.75, None)
    assert found["1.weight"] == ("adamw", 1e-3, None)


def test_a_scale_reaches_the_fallback_and_every_group_has_its_own_name():
    optimizer = ds.Muon(model(), lr=0.5, fallback={"lr": 0.25}, groups=[FAST])
    found = held(optimizer, "type", "lr", "name")
    assert found["1.weight"] == ("muon", 8, "fast")
    assert found["1.bias"] == ("adamw", 4, "fast.fallback")
    assert found["2.bias"] == ("adamw", 0.25, None)
    for name, extras in (("1.more", {}), ("1.most", {"name": "late", "lr": 1})):
        optimizer.add_param_group({"params": [(name, nn.Parameter(torch.ones(2, 2)))], **extras})
    found = held(optimizer, "lr", "name")
    assert (found["1.more"], found["1.most"]) == ((8, "fast.2"), (16, "late.fast"))


def test_a_scale_multiplies_prodigys_one_estimate():
    optimizer = ds.Prodigy(model(), groups=[FAST])
    train(optimizer, params_of(optimizer), 3)
    assert optimizer.last_rates[1] == 16 * optimizer.last_rates[0] > 0


def test_scales_are_applied_once_across_checkpoints_and_pickles():
    rules = [FAST, NO_DECAY]
    optimizer, resumed = (
        ds.AdamW(model(), groups=rules, layer_decay=0.5, schedule="cosine", total_steps=9)
        for _ in range(2)
    )
    for param, source in zip(
        params_of(resumed), clones(train(optimizer, params_of(optimizer), 2)), strict=True
    ):
        param.data.copy_(source)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    runs = [optimizer, resumed, pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer)]
    for run in runs:
        train(run, params_of(run), 2, start=2)
        assert_equal(params_of(run), params_of(optimizer))
        assert held(run, "lr", "name") == held(optimizer, "lr", "name")


def test_an_optional_rule_waits_for_its_parameters():
    rule = {"match": {"name": "*lora_B*"}, "lr_scale": 4}
    with pytest.raises(ds.ConfigError, match="optional: true"):
        ds.SGD(model(), groups=[rule])
    optimizer = ds.SGD(model(), lr=1, groups=[rule | {"optional": True}])
    optimizer.add_param_group({"params": [("lora_B", nn.Parameter(torch.ones(2)))]})
    assert [group["lr"] for group in optimizer.param_groups] == [1, 4]


def test_the_new_keys_are_in_the_schema_and_are_written_back():
    rules = [FAST | {"optional": True}, NO_DECAY, {"match": {"ndim": 2}, "lr_scale": 1.0}]
    data = {"optimizer": {"type": "adamw"}, "groups": rules, "layer_decay": 0.8, "clip": 1.0}
    jsonschema.validate(data, ds.json_schema())
    assert ds.Recipe.load(data).to_dict() == data | {"clip": {"global_norm": 1.0}}
    assert ds.SGD(model(), clip=2).recipe.clip.global_norm == 2


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ({"groups": [FAST, FAST]}, r"groups\[1\].name.*earlier rule"),
        ({"groups": [FAST | {"lr_scale": -1}]}, r"groups\[0\].lr_scale.*>= 0"),
        ({"groups": [FAST | {"lr_scal": 2}]}, "Did you mean 'lr_scale'"),
        ({"groups": [{"match": {"ndim": 1}, "combine": True}]}, "expected match, with"),
        ({"groups": [NO_DECAY | {"match": {"ndim": 4}}]}, "matches no parameter"),
        ({"groups": [NO_DECAY | {"optimizer": {"momentum": 0.9}}]}, "momentum: unknown option"),
        ({"groups": [FAST], "lr": torch.tensor(0.1)}, "lr_scale.*tensor"),
        ({"groups": [FAST], "type": "adafactor", "lr": None, "relative_step": True}, "own rate"),
        ({"groups": [{"match": {"ndim": 1}, "optimizer": {"lr_scale": 2}}]}, "belongs to a rule"),
        ({"layer_decay": 1.2}, "layer_decay.*<= 1"),
        ({"layer_decay": 0.5, "type": "lbfgs"}, "layer_decay.*lbfgs"),
        *(({"clip": bad}, "clip.*a number > 0, null") for bad in (0, True, "1,0", [1])),
    ],
)
def test_what_is_refused(recipe, words):
    with pytest.raises(ds.ConfigError, match=words):
        ds.build(model(), {"type": "adamw"} | recipe)


@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md"])
def test_the_first_recipe_of_a_page_suits_a_llama(page, load):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=2))
    optimizer = ds.build(llama, load(code_blocks(page, "yaml")[0]), total_steps=1000)
    found = held(optimizer, "type", "weight_decay")
    assert found["model.norm.weight"] == ("adamw", 0)
    assert found["lm_head.weight"] == ("adamw", 0.1)
    assert found["model.layers.0.mlp.up_proj.weight"][0] == "muon"
