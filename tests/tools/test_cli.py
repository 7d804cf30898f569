"""The `downslope` command."""

import json

import pytest
from click.testing import CliRunner

import downslope as ds
from downslope.tools.cli.main import main

RECIPE = """\
optimizer: {type: muon, lr: 1.0}
groups:
  - match: {name: "$x^$*"}
    optimizer: {type: sgd, lr: 2.0}
    schedule: {type: step, period: 2, gamma: 0.5}
schedule: linear
"""
LUDWIG = """\
trainer:
  optimizer: {type: adamw_8bit, block_wise: true}
  learning_rate_scheduler: {decay: linear}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "good": RECIPE,
        "bad": RECIPE.replace("2.0", "-2"),
        "ludwig": LUDWIG,
    }.items():
        (tmp_path / f"{name}.yaml").write_text(text)

    def run(line, exit_code=0):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in line else result.output

    return run


def test_list_and_describe_every_type(run):
    types = run("list --json")
    assert [*types["optimizers"], *types["schedules"]] == ds.optimizer_types() + ds.schedule_types()
    assert all(name in run("list") for name in ("soap", "wsd", "OneCycleLR"))
    assert "amsgrad = False" in run("describe AdamW_8bit")
    assert "step_size = required" in run("describe steplr")
    assert run("describe lion --json")["properties"]["lr"]["default"] == 1e-4
    assert "Did you mean 'prodigy'" in run("describe prodgy", 1)


def test_check(run):
    assert "good.yaml is valid.\nNote: schedule: needs the length" in run("check good.yaml")
    assert run("check good.yaml --total-steps 5 --json") == {
        "ok": True,
        "problems": [],
        "notes": [],
    }
    assert "bad.yaml:4: groups[0].optimizer.lr: got -2" in run("check bad.yaml", 1)
    (problem,) = run("check bad.yaml --json", 1)["problems"]
    assert (problem["line"], problem["path"]) == (4, ["groups", 0, "optimizer", "lr"])
    assert "cannot read" in run("check absent.yaml", 1)


@pytest.mark.parametrize("suffix", ["yaml", "json", "toml"])
def test_convert(run, suffix):
    assert "block_wise" in run(f"convert ludwig.yaml -o native.{suffix}")
    assert ds.Recipe.load(f"native.{suffix}") == ds.Recipe.load("ludwig.yaml")


def test_convert_prints_its_notes_and_keeps_its_source(run):
    assert run("convert ludwig.yaml").startswith("# ")
    assert run("convert ludwig.yaml --json")["notes"] == list(ds.Recipe.load("ludwig.yaml").notes)
    assert "would replace" in run("convert ludwig.yaml -o ./ludwig.yaml", 2)
    assert "No such file" in run("convert ludwig.yaml -o absent/native.yaml", 1)


def test_schema(run):
    assert json.loads(run("schema")) == ds.json_schema()


def test_plot(run, tmp_path):
    main_rates, fallback, rule = run("plot good.yaml --total-steps 4 --json").values()
    assert (main_rates, fallback[2], rule) == ([1, 0.75, 0.5, 0.25], 5e-4, [2, 2, 1, 1])
    assert "        0 |████\n" in run("plot good.yaml --total-steps 4")
    run("plot good.yaml --total-steps 400 -o rates.png --log")
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")
    assert "--total-steps" in run("plot good.yaml", 2)
    assert "not supported" in run("plot good.yaml --total-steps 4 -o rates.doc", 2)
