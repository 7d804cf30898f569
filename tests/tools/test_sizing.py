"""`downslope memory`, and the models that it takes."""

import json

import pytest
import torch
import transformers
from click.testing import CliRunner

from downslope.config import presets
from downslope.tools.cli.main import main
from downslope.tools.cli.models import load_model

NET = """\
import torch

def make():
    return torch.nn.Sequential(*(torch.nn.Linear(1000, 1000, bias=False) for _ in range(100)))

def needs_values():
    return torch.nn.Linear(int(torch.ones(())), 1)

lazy, number = torch.nn.LazyLinear(4), 3
small = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
"""
LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 100}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # It also undoes what the command adds.
    (tmp_path / "net.py").write_text(NET)

    def run(line, exit_code=0):
        result = CliRunner().invoke(main, ["memory", *line.split()], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in line else result.output

    return run


def test_the_figures_and_what_fits(run):
    line = "net.py:make adamw --gradients keep --gradients release --dtype bfloat16 --budget 1.1GB"
    report = run(f"{line} --json")
    assert (report["weights"], report["dtypes"]) == (10**8, ["bfloat16"])
    keys = "gradients", "weight_bytes", "gradient_bytes", "fits"
    assert [[it[key] for key in keys] for it in report["recipes"]] == [
        ["keep", 2e8, 2e8, False],
        ["release", 2e8, 4e6, True],
    ]
    assert report["recipes"][0]["peak_bytes"] == pytest.approx(12e8, rel=1e-3)
    rows = [it.split() for it in run(line).splitlines() if it.startswith("adamw")]
    assert [row[-2:] for row in rows] == [["12.00", "no"], ["10.04", "yes"]]
    assert not any(it["fits"] for it in run(f"{line} --accumulating --json")["recipes"])


def test_offload_has_a_column_for_the_host(run):
    line = "net.py:make adamw --gradients offload --dtype bfloat16 --device cuda"
    (record,) = run(f"{line} --json")["recipes"]
    assert record["host_bytes"] == pytest.approx(12e8, rel=1e-3)
    assert record["peak_bytes"] == record["weight_bytes"] + record["gradient_bytes"] < 2.3e8
    assert "peak      host" in run(line)


def test_by_default_it_sizes_common_types_in_each_mode_and_every_preset(run):
    found = {(it["recipe"], it["gradients"]) for it in run("net.py:small --json")["recipes"]}
    assert {name for name, _ in found} > set(presets.summaries())
    assert {("adamw_4bit", "compress"), ("preset:finetune_low_memory", "release")} < found


@pytest.mark.parametrize(
    ("architecture", "head"), [("LlamaForCausalLM", 0), ("LlamaForSequenceClassification", 64)]
)
def test_a_config_gives_its_architecture_without_memory(tmp_path, architecture, head):
    options = {"architectures": [architecture], "tie_word_embeddings": True, "dtype": "bfloat16"}
    transformers.LlamaConfig(**LLAMA, **options, num_attention_heads=2).save_pretrained(tmp_path)
    for given in (tmp_path, tmp_path / "config.json"):
        params = list(load_model(str(given)).parameters())
        assert {(it.device.type, it.dtype) for it in params} == {("meta", torch.bfloat16)}
        assert sum(it.numel() for it in params) == 32 * (100 + 4 * 32 + 3 * 64 + 3) + head


def test_the_code_of_a_model_runs_only_if_it_is_trusted(run, tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("open('ran', 'w').close()")
    assert "add --trust-remote-code" in run(f"{tmp_path} adamw", 2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("net.py", 2, "expected FILE.py:NAME"),
        ("absent.py:make", 2, "a file that exists"),
        ("absent.json", 2, "does not exist"),
        ("net.py:number", 2, "no module called 'number'"),
        ("net.py:needs_values", 2, "put `model = needs_values()` in the file"),
        ("net.py:small --budget 24", 2, "as in 24GB"),
        ("net.py:small --budget muchGB", 2, "as in 24GB"),
        ("net.py:small adamv", 1, "Did you mean"),
        ("net.py:small lbfgs --gradients release", 1, "gradients"),
        ("net.py:lazy adamw", 1, "no shape yet"),
    ],
)
def test_bad_input(run, line, status, message):
    assert message in run(line, status)
