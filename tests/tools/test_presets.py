"""The presets train, and convert to plain recipes."""

import pytest
import torch
import yaml
from click.testing import CliRunner

import downslope as ds
from downslope.config import presets
from downslope.tools.cli.main import main

from support.comparing import compare


@pytest.mark.parametrize("name", presets.summaries())
def test_a_preset_trains_and_converts(name):
    (run,) = compare([name], sweep=[1], steps=30).runs
    assert run.losses[-1] < run.losses[0]
    printed = CliRunner().invoke(main, ["convert", name]).stdout
    assert ds.Recipe.load(yaml.safe_load(printed)) == ds.Recipe.load(name)
    assert name in CliRunner().invoke(main, ["list"]).stdout


@pytest.mark.parametrize(("tied", "rate"), [(False, 0.05), (True, 0.01)])
def test_only_an_untied_embedding_gets_the_higher_rate(tied, rate):
    model = torch.nn.ModuleDict(
        {
            "tokens": torch.nn.Embedding(16, 8),
            "hidden": torch.nn.Linear(8, 8),
            "head": torch.nn.Linear(8, 16),
        }
    )
    if tied:
        model.head.weight = model.tokens.weight
    groups = ds.build(model, "preset:pretrain_fast", total_steps=100).param_groups
    rates = {name: group["initial_lr"] for group in groups for name in group["param_names"]}
    assert rates["tokens.weight"] == pytest.approx(rate)
    assert rates["hidden.weight"] == 0.035
