"""The package as it is shipped, and the examples and docs as they are written."""

import importlib.util
import re
import runpy
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import downslope as ds
from downslope.schedules import registry
from downslope.tools import reference

from support.helpers import ROOT, code_blocks, output_of, start_python

RUN = "import runpy, sys; runpy.run_module(sys.argv.pop(1), run_name='__main__')"


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    output_of(start_python(RUN, "build", "--wheel", "--no-isolation", "-o", tmp_path, cwd=ROOT))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "downslope/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    code = (
        "import torch, downslope as ds; p = torch.ones(1, requires_grad=True); p.grad = p + 0; "
        "ds.SGD([p], lr=0.25, backend='cpu').step(); print(p.item(), ds.__file__)"
    )
    output = output_of(start_python(code, cwd=tmp_path, PYTHONPATH=tmp_path / "site"))
    assert output == f"0.75 {tmp_path / 'site/downslope/__init__.py'}"


def test_the_demo_learns(monkeypatch, capsys):
    from examples import demo

    monkeypatch.setattr(sys, "argv", ["demo", "--steps", "20"])
    demo.main()
    output = capsys.readouterr().out
    after, before = re.search(r"loss: (\S+) .* from (\S+)", output).groups()
    assert "back end: cpu (fused kernels)" in output
    assert float(after) < float(before) - 1.5


def test_the_fine_tuning_example_learns_as_torch_does(tmp_path, monkeypatch, capsys):
    import transformers

    from examples import finetune

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 384}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(finetune, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    monkeypatch.setattr(sys, "argv", ["finetune", "--model", str(tmp_path), "--steps", "20"])
    finetune.main()
    found = re.findall(r"peak memory \d+ MB.* loss (\S+), from (\S+)", capsys.readouterr().out)
    ours, _, in_float32 = (float(before) - float(after) for after, before in found)
    assert in_float32 > 0.03
    assert ours == pytest.approx(in_float32, rel=0.1)


def test_the_example_multiplies_as_a_linear_layer_does(monkeypatch):
    from examples import cpu_matmul

    monkeypatch.setattr(cpu_matmul, "ROWS", 3)
    layer, x, results = torch.nn.Linear(5, 7), torch.randn(2, 4, 5, requires_grad=True), []
    for _ in range(2):
        y = layer(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])])
        cpu_matmul.multiply_in_float32(layer)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ds.__all__)
def test_a_public_name_is_documented(name):
    assert getattr(ds, name).__doc__


def test_the_reference_page_is_current():
    assert (ROOT / "docs/algorithms.md").read_text() == reference.page() + "\n", "run `make docs`"


@pytest.mark.parametrize("name", ["memory", "speed"])
def test_a_picture_shows_the_figures_of_its_table(name):
    from benchmarks import picture

    labels = [it.get_text() for it in getattr(picture, name)().axes[0].texts]
    texts = re.findall(r">([\d.x]+)</text>", (ROOT / f"docs/{name}.svg").read_text())
    assert texts[-len(labels) :] == labels, "run `make docs`"


@pytest.mark.parametrize("name", ds.optimizer_types())
def test_a_reference_entry_is_whole(name):
    labels = re.findall(r"^- (\w+):", reference.entry(name), re.MULTILINE)
    assert labels == ["Use", "Memory", "Tuning", "Pitfalls", "Paper"]


def test_the_site_builds_without_a_broken_link_and_lists_every_public_name(tmp_path):
    output_of(start_python(RUN, "mkdocs", "build", "--site-dir", tmp_path, cwd=ROOT))
    page = (tmp_path / "api.html").read_text()
    assert not [name for name in ds.__all__ if f'id="downslope.{name}"' not in page]


PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


RUN_ELSEWHERE = "docs/extending.md", "docs/distributed.md"
"""By test_extending.py and test_documented_layouts.py."""


@pytest.mark.parametrize(
    "page", [it for it in PAGES if code_blocks(it) and it not in RUN_ELSEWHERE]
)
@pytest.mark.usefixtures("trainers_leave_no_trace")
def test_the_code_in_the_docs_runs(page, monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))
    monkeypatch.chdir(tmp_path)
    for text in code_blocks(page, "yaml")[:1]:
        Path("recipe.yaml").write_text(text)
    blocks = code_blocks(page)
    if page == "docs/tutorial.md":  # Each of its blocks continues the one before.
        blocks = ["\n".join(blocks)]
    for at, code in enumerate(blocks):
        if "from trl" in code and not importlib.util.find_spec("trl"):
            continue  # It cannot be installed beside our oldest dependencies.
        Path(f"block{at}.py").write_text(code)
        runpy.run_path(f"block{at}.py")
