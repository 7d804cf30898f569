"""Runs each case in a process of its own, and writes down what it finds as it goes.

A case is a function of a `Setup`. It passes its findings to `note`, and fails by raising.
It gets a process because a fault in a kernel leaves CUDA unusable, and a hang can only be killed.
"""

import json
import multiprocessing
import os
import platform
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing, suppress
from importlib import metadata
from multiprocessing.connection import wait
from typing import NamedTuple

import torch

# Only torch itself is known to leave CUDA alone on import, as a process that forks must.
_PRELOAD = ["torch"]
_DRY_PRELOAD = ["torch._dynamo", "torch.distributed.checkpoint.state_dict", "downslope", "triton"]
_OUTPUT_KEPT = 4000
"""How many of the last characters that a failed case printed go into the findings."""


class Setup(NamedTuple):
    """What the command line tells every case."""

    dry: bool
    seconds: float
    jobs: int
    note: Callable[[dict], None] = print
    """Records a finding at once, so that it outlasts a crash or the time limit."""

    @property
    def device(self):
        return torch.device("cpu" if self.dry else "cuda:0")


class Skip(Exception):
    """A case lacks something optional. The message says what."""


def machine(setup):
    """The hardware and the versions."""
    found = {"device": "dry run" if setup.dry else torch.cuda.get_device_name()}
    found |= {"cores": os.cpu_count(), "python": platform.python_version()}
    found["torch"] = torch.__version__
    for name in ("triton", "bitsandbytes", "torchao", "flashoptim"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _work(case, setup, connection, log):
    os.setpgrp()
    with open(log, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        case(setup._replace(note=connection.send))
        if not setup.dry:
            torch.cuda.synchronize()
        connection.send({"status": "passed"})
    except Skip as skip:
        connection.send({"status": "skipped", "reason": str(skip)})
    except Exception:
        connection.send({"status": "failed", "reason": traceback.format_exc()})


class _Running:
    """A case's process, and the processes that it starts."""

    def __init__(self, context, case, setup, end):
        self.connection, other = context.Pipe(duplex=False)
        self._log = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        self._process = context.Process(target=_work, args=(case, setup, other, self._log.name))
        self._process.start()
        other.close()
        self._start, self._end = time.monotonic(), end

    def findings(self):
        """Those that have come since the last call. The last of all has a `status`."""
        alive = self._process.is_alive()
        with suppress(EOFError):
            while self.connection.poll():
                finding = self.connection.recv()
                if "status" in finding:
                    yield self._ending(finding)
                    return
                yield finding
        if not alive:
            reason = f"the process ended with code {self._process.exitcode}"
            yield self._ending({"status": "failed", "reason": reason})
        elif time.monotonic() > self._end:
            yield self._ending({"status": "timed out"})

    def _ending(self, finding):
        if finding["status"] not in ("passed", "skipped"):
            finding["output"] = self._log.read()[-_OUTPUT_KEPT:]
        return finding | {"seconds": round(time.monotonic() - self._start, 1)}

    def close(self):
        self._process.join(0.5)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(2)
        self.connection.close()
        self._log.close()


def _findings(cases, setup, jobs, limit):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_DRY_PRELOAD if setup.dry else _PRELOAD)
    waiting, running, end = deque(cases), {}, time.monotonic() + limit
    try:
        while running or (waiting and time.monotonic() < end):
            while waiting and len(running) < jobs and (now := time.monotonic()) < end:
                name = waiting.popleft()
                running[name] = _Running(context, cases[name], setup, min(end, now + limit / 2))
            wait([each.connection for each in running.values()], timeout=0.2)
            for name in list(running):
                for finding in running[name].findings():
                    if "status" in finding:
                        running.pop(name).close()
                    yield {"case": name} | finding
    finally:
        for each in running.values():
            each.close()
    for name in waiting:
        yield {"case": name, "status": "not run", "reason": "the step's time was up"}


def _shown(value):
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def run_step(cases, setup, path, jobs, limit):
    """Write a line of JSON to `path` for each finding. True if every case passed or was skipped."""
    statuses = Counter()
    with open(path, "w", buffering=1) as file:

        def record(finding):
            print(json.dumps(finding), file=file)
            if finding.get("outcome") not in ("passed", "skipped"):  # Such tests are too many.
                pairs = (f"{key}={_shown(value)}" for key, value in finding.items())
                print(*pairs, sep="  ", flush=True)

        record({"step": path.stem} | machine(setup))
        with closing(_findings(cases, setup, jobs, limit)) as findings:
            for finding in findings:
                record(finding)
                if "status" in finding:
                    statuses[finding["status"]] += 1
        record({"step": path.stem, "cases": dict(statuses), "findings": str(path)})
    return set(statuses) <= {"passed", "skipped"}
