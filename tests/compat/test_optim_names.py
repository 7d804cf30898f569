"""transformers' `optim` names as recipe types."""

import jsonschema
import pytest
from transformers.training_args import OptimizerNames

import downslope as ds

SERVED = {
    "adamw_torch": ("adamw", 32, False),
    "adamw_torch_fused": ("adamw", 32, False),
    "adamw_torch_xla": ("adamw", 32, False),
    "adamw_torch_npu_fused": ("adamw", 32, False),
    "adamw_apex_fused": ("adamw", 32, False),
    "adamw_torch_4bit": ("adamw", 4, False),
    "adamw_torch_8bit": ("adamw", 8, False),
    "adamw_bnb_8bit": ("adamw", 8, False),
    "adamw_8bit": ("adamw", 8, False),
    "paged_adamw_32bit": ("adamw", 32, True),
    "paged_adamw_8bit": ("adamw", 8, True),
    "lion_32bit": ("lion", 32, False),
    "lion_8bit": ("lion", 8, False),
    "paged_lion_32bit": ("lion", 32, True),
    "paged_lion_8bit": ("lion", 8, True),
    "rmsprop": ("rmsprop", 32, False),
    "rmsprop_bnb": ("rmsprop", 32, False),
    "rmsprop_bnb_8bit": ("rmsprop", 8, False),
    "rmsprop_bnb_32bit": ("rmsprop", 32, False),
    "ademamix": ("ademamix", 32, False),
    "ademamix_8bit": ("ademamix", 8, False),
    "paged_ademamix_32bit": ("ademamix", 32, True),
    "paged_ademamix_8bit": ("ademamix", 8, True),
    "stable_adamw": ("stable_adamw", 32, False),
    "came_pytorch": ("came", 32, False),
    "adopt_adamw": ("adopt", 32, False),
    "adafactor": ("adafactor", 32, False),
    "adagrad": ("adagrad", 32, False),
    "galore_adamw": ("galore", 32, False),
    "galore_adamw_8bit": ("galore", 8, False),
    "apollo_adamw": ("apollo", 32, False),
    "sgd": ("sgd", 32, False),
    "schedule_free_adamw": ("schedule_free_adamw", 32, False),
    "schedule_free_radam": ("schedule_free_radam", 32, False),
    "schedule_free_sgd": ("schedule_free_sgd", 32, False),
    "AdamWScheduleFree": ("schedule_free_adamw", 32, False),
}


def test_each_served_name_means_its_algorithm_and_storage():
    checker = jsonschema.Draft202012Validator(ds.json_schema())
    for name, meant in SERVED.items():
        recipe = ds.Recipe.load({"type": name})
        block = recipe.optimizer
        assert (block.type, block.options.state_bits, block.options.paged) == meant, name
        assert ds.Recipe.load(recipe.to_dict()) == recipe
        assert checker.is_valid({"optimizer": name}), name


def test_every_other_name_is_refused_with_a_remedy():
    others = {name.value for name in OptimizerNames} - SERVED.keys()
    assert "galore_adamw_8bit_layerwise" in others
    for name in others:
        with pytest.raises(ds.ConfigError, match=f"'{name}' is not supported: .* [Uu]se "):
            ds.Recipe.load({"type": name})


def test_a_width_in_the_name_cannot_be_contradicted():
    with pytest.raises(ds.ConfigError, match="paged_adamw_32bit means 32"):
        ds.Recipe.load({"type": "paged_adamw_32bit", "state_bits": 8})
