"""Writing recipe files."""

import math
import pickle

import pytest
import yaml

import downslope as ds

RICH = {
    "optimizer": {
        "type": "paged_muon_8bit",
        "fallback": {"type": "prodigy", "growth_rate": math.inf, "eps": 1e-8},
        "adjust_lr_fn": "sqrt_max",
    },
    "groups": [
        {
            "match": {
                "name": ["1e3", "yes", "1:30", "2024-01-01", "09", "a:\u3000b", "\u00e9 # x"],
                "ndim": 2,
            },
            "optimizer": {"adjust_lr_fn": None, "fallback": None},
        },
        {
            "match": {"regex": r"\.\d+"},
            "optimizer": "Lion",
            "schedule": {"type": "MultiStepLR", "milestones": [1, 2]},
        },
    ],
    "schedule": {
        "type": "sequence",
        "phases": [{"type": "linear", "steps": "10%"}, "wsd"],
        "plateau": {"patience": 2},
    },
    "clip": {"global_norm": 1 / 3, "norm_type": math.inf, "percentile": 90},
    "nonfinite": "raise",
    "epochs": 2,
}


@pytest.mark.parametrize("suffix", ["yaml", "json", "toml"])
def test_a_recipe_is_written_back_without_loss(suffix, tmp_path):
    recipe, path = ds.Recipe.load(RICH), tmp_path / f"recipe.{suffix}"
    recipe.save(path)
    again = ds.Recipe.load(path)
    assert again == recipe
    assert again.to_dict() == recipe.to_dict()
    assert "Infinity" not in path.read_text()


def test_a_function_cannot_be_saved_and_the_old_file_stays(tmp_path):
    (tmp_path / "recipe.yaml").write_text("type: sgd")
    recipe = ds.Recipe.load({"type": "sgd", "schedule": {"type": "LambdaLR", "lr_lambda": abs}})
    with pytest.raises(ds.ConfigError, match=r"schedule\.lr_lambda"):
        recipe.save(tmp_path / "recipe.yaml")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["type: sgd"]


def test_a_yaml_1_1_reader_finds_the_same_data():
    recipe = ds.Recipe.load(RICH)
    assert yaml.safe_load(recipe.dumps()) == recipe.to_dict()


def test_a_recipe_can_be_pickled():
    recipe = ds.Recipe.load(RICH)
    assert pickle.loads(pickle.dumps(recipe)) == recipe
