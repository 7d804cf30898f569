"""The steps of `make gpu`: their dry runs, and what becomes of a case that goes wrong."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest
import torch

import downslope as ds

from support.helpers import ROOT, output_of, start_python

pytest.importorskip("triton")
from benchmarks.gpu import kernels, odd_shapes, runner, speed, systems

MAIN = "from benchmarks.gpu.__main__ import main; main()"


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def having(key, findings):
    return [finding for finding in findings if key in finding]


def statuses(findings):
    return {finding["case"]: finding["status"] for finding in having("status", findings)}


def dry_run(folder, *arguments):
    process = start_python(MAIN, "--dry-run", "--seconds=0", "--out", folder, *arguments, cwd=ROOT)
    output, errors = process.communicate()
    assert process.returncode == 0, output + errors


def test_the_recipes_of_the_steps_are_valid():
    for recipe, *_ in (*odd_shapes.RECIPES.values(), *speed.ROWS.values()):
        assert ds.Recipe.load(recipe).optimizer.algorithm.name in recipe["type"]


def test_a_dry_run_of_each_kind_of_case(tmp_path):
    passing = {
        "kernels": ["adamw_ema", "demo"],
        "speed": ["beside torch", "64 registers", "host paged", "host offload"],
        "systems": ["paged adamw_4bit", "fsdp2_compress muon", "fsdp2_offload adamw_4bit"],
        "contract": ["part 1/2"],
    }
    dry_run(tmp_path, *(f"--only={case}" for cases in passing.values() for case in cases))
    for step, cases in passing.items():
        found = statuses(read(tmp_path / f"{step}.jsonl"))
        assert {case for case, status in found.items() if status == "passed"} == set(cases)
    assert having("distance", read(tmp_path / "kernels.jsonl"))[0]["same_bits"]
    assert {it["row"] for it in having("ratio", read(tmp_path / "speed.jsonl"))} == set(speed.ROWS)


def test_odd_shapes(capsys):
    odd_shapes.main("cuda" if torch.cuda.is_available() else "cpu", "adamw_bf16")
    assert capsys.readouterr().out == "adamw_bf16: distance 0\n"


@pytest.mark.full
def test_the_four_dry_runs(tmp_path):
    dry_run(tmp_path)
    found = read(tmp_path / "kernels.jsonl")
    assert statuses(found) == dict.fromkeys([*kernels.COMPARISONS, "demo"], "passed")
    assert all(finding["same_bits"] for finding in having("distance", found))

    found = read(tmp_path / "speed.jsonl")
    timed = {(finding["case"], finding["row"]) for finding in having("ratio", found)}
    for package in ("torch", "bitsandbytes"):
        assert timed >= {(f"beside {package}", row) for row in speed.PEERS[package]}
    assert [finding["row"] for finding in having("registers", found)] == list(speed.SWEPT_ROWS)
    assert [it["on_the_host"] for it in having("on_the_host", found)] == ["paged", "offload"]

    found = read(tmp_path / "systems.jsonl")
    passed = [case.split()[0] for case, status in statuses(found).items() if status == "passed"]
    assert sorted(passed) == sorted(systems.WAYS)
    assert having("report", found)[0]["report"].count("distance 0\n") >= 2

    tests = having("test", read(tmp_path / "contract.jsonl"))
    assert {finding["outcome"] for finding in tests} == {"passed"}
    assert len(tests) == len({finding["test"] for finding in tests}) > 2


FAULTY = """
import os, subprocess, sys, time
from pathlib import Path
from benchmarks.gpu import runner

def fail(setup):
    print("last words")
    raise ValueError("wrong")

def crash(setup):
    setup.note({"before": "the crash"})
    os.abort()

def hang(setup):
    setup.note({"child": subprocess.Popen(["sleep", "600"]).pid})
    time.sleep(600)

def work(setup):
    pass

def main():
    setup = runner.Setup(dry=True, seconds=0, jobs=1)
    cases = {"fail": fail, "crash": crash, "work": work}
    assert not runner.run_step(cases, setup, Path("faults"), 1, 600)
    cases = {"hang": hang, "work": work, "hang again": hang, "late": work}
    assert not runner.run_step(cases, setup, Path("hangs"), 1, 6)
"""


def test_a_step_goes_on_after_a_fault_and_keeps_its_findings_at_the_time_limit(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    code, path = "import faulty; faulty.main()", os.pathsep.join([str(ROOT), *sys.path])
    output_of(start_python(code, cwd=tmp_path, PYTHONPATH=path))

    found = read(tmp_path / "faults")
    assert statuses(found) == {"fail": "failed", "crash": "failed", "work": "passed"}
    failure = having("status", found)[0]
    assert "ValueError: wrong" in failure["reason"]
    assert "last words" in failure["output"]
    assert {"case": "crash", "before": "the crash"} in found

    found = read(tmp_path / "hangs")
    assert list(statuses(found).values()) == ["timed out", "passed", "timed out", "not run"]
    child = having("child", found)[0]["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("errors", "code"), [(0, 0), (2, 1), (2, 0), (0, 1)])
def test_the_sanitizers_verdict_decides(errors, code, tmp_path, monkeypatch):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(f'#!/bin/sh\necho "$@ ERROR SUMMARY: {errors} errors"\nexit {code}\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    notes = []
    setup = runner.Setup(dry=False, seconds=0, jobs=1, note=notes.append)
    if errors or code:
        with pytest.raises(AssertionError):
            systems.sanitize(setup, ["adamw"])
    else:
        systems.sanitize(setup, ["adamw"])
    assert "odd_shapes cuda:0 adamw" in notes[0]["report"]
