"""The presets train, and convert to plain recipes."""

import pytest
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
