"""The package as it is shipped, and the examples and docs as they are written."""

import re
import runpy
import sys
import zipfile
from pathlib import Path

import pytest

import downslope as ds
from downslope import reference
from downslope.schedules import registry

from helpers import ROOT, code_blocks, output_of, start_python

RUN = "import runpy, sys; runpy.run_module(sys.argv.pop(1), run_name='__main__')"


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    output_of(start_python(RUN, "build", "--wheel", "--no-isolation", "-o", tmp_path, cwd=ROOT))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "downslope/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    code = (
        "import torch, downslope as ds; p = torch.ones(1, requires_grad=True); p.grad = p + 0; "
        "ds.SGD([p], lr=0.25, backend='numba').step(); print(p.item(), ds.__file__)"
    )
    output = output_of(start_python(code, cwd=tmp_path, PYTHONPATH=tmp_path / "site"))
    assert output == f"0.75 {tmp_path / 'site/downslope/__init__.py'}"


def test_the_demo_learns(monkeypatch, capsys):
    from examples import demo

    monkeypatch.setattr(sys, "argv", ["demo", "--steps", "20"])
    demo.main()
    after, before = re.search(r"loss: (\S+) .* from (\S+)", capsys.readouterr().out).groups()
    assert float(after) < float(before) - 1.5


@pytest.mark.parametrize("name", ds.__all__)
def test_a_public_name_is_documented(name):
    assert getattr(ds, name).__doc__


def test_the_reference_page_is_current():
    assert (ROOT / "docs/algorithms.md").read_text() == reference.page() + "\n", "run `make docs`"


@pytest.mark.parametrize("name", ds.optimizer_types())
def test_a_reference_entry_is_whole(name):
    labels = re.findall(r"^- (\w+):", reference.entry(name), re.MULTILINE)
    assert labels == ["Use", "Memory", "Tuning", "Pitfalls", "Paper"]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in ("usage", "schedules", "memory", "checkpoints", "dialects")
        ),
    ],
)
def test_the_code_in_the_docs_runs(page, monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))
    monkeypatch.chdir(tmp_path)
    for text in code_blocks(page, "yaml")[:1]:
        Path("recipe.yaml").write_text(text)
    blocks = code_blocks(page)
    assert blocks
    for at, code in enumerate(blocks):
        Path(f"block{at}.py").write_text(code)
        runpy.run_path(f"block{at}.py")
