"""The `downslope` command."""

import json
from functools import cache

import pytest
from click.testing import CliRunner

import downslope as ds
from downslope.tools.cli import describing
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
    monkeypatch.setattr(describing, "json_schema", cache(ds.json_schema))  # It is slow to make.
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


def test_describe_presets_keys_and_names_that_imply_options(run):
    assert run("describe preset:pretrain") == run("describe pretrain")
    assert "type: muon" in run("describe pretrain")
    recipe = run("describe preset:finetune --json")["recipe"]
    assert ds.Recipe.load(recipe) == ds.Recipe.load("preset:finetune")
    assert "Did you mean 'preset:pretrain'" in run("describe preset:pretrian", 1)
    assert "state_bits = 8, under this name" in run("describe adamw_8bit")
    assert "(a key of a rule)\n\nMultiplies the learning rate" in run("describe lr_scale")
    assert "(a key of a schedule)" in run("describe min_lr")
    assert "global_norm\n    Scale all gradients" in run("describe clip")
    for key in filter(str.isidentifier, ds.json_schema()["properties"]):
        assert run(f"describe {key} --json")["description"] in " ".join(
            run(f"describe {key}").split()
        )


NET = """
from torch import nn

def net():
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False))
"""


def test_check_with_a_model(run, tmp_path):
    (tmp_path / "net.py").write_text(NET)
    assert "matches no parameter" in run("check good.yaml --model net.py:net", 1)
    (tmp_path / "good.yaml").write_text(RECIPE.replace("$x^$", "2.") + "backend: cpu\n")
    groups = run("check good.yaml --model net.py:net --json")["groups"]
    found = [(it["algorithm"], it["schedule"].split()[0], it["weights"]) for it in groups]
    assert found == [("muon", "linear", 16), ("adamw", "linear", 40), ("sgd", "step", 36)]
    assert "2.weight" not in run("check good.yaml --model net.py:net")
    assert "2.weight" in run("check good.yaml --model net.py:net --parameters")
    assert "need --model" in run("check good.yaml --parameters", 2)


def test_check_applies_lbfgs_to_a_model(run, tmp_path):
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "lbfgs.yaml").write_text("optimizer: lbfgs")
    groups = run("check lbfgs.yaml --model net.py:net --json")["groups"]
    assert [it["algorithm"] for it in groups] == ["lbfgs"]


def test_plot_has_scaled_and_combined_rules(run, tmp_path):
    (tmp_path / "scaled.yaml").write_text(
        "optimizer: {type: adamw, lr: 1.0}\n"
        "groups:\n"
        "  - {match: {name: a}, name: fast, lr_scale: 16, optimizer: {type: sgd, lr: 0.5}}\n"
        "  - {match: {name: a}, combine: true, optimizer: {dampening: 0.5}}\n"
    )
    assert run("plot scaled.yaml --total-steps 1 --json")["groups[0] (fast): sgd"] == [8]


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
