"""The steps of `make gpu`: their dry runs, and what becomes of a case that goes wrong."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from support.helpers import ROOT, output_of, start_python

pytest.importorskip("triton")
from benchmarks.gpu import kernels, runner, speed, systems

MAIN = "from benchmarks.gpu.__main__ import main; main()"


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def having(key, findings):
    return [finding for finding in findings if key in finding]


def statuses(findings):
    return {finding["case"]: finding["status"] for finding in having("status", findings)}


def test_the_four_dry_runs(tmp_path):
    process = start_python(MAIN, "--dry-run", "--seconds=0", "--out", tmp_path, cwd=ROOT)
    output, errors = process.communicate()
    assert process.returncode == 0, output + errors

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
