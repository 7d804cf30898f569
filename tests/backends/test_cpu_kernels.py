"""Compiling, caching and threading, mostly as other processes meet them."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import downslope as ds
from downslope.backends import disk_cache, selection
from downslope.backends.cpu import threads

from support.helpers import assert_equal, make_params, output_of, start_python, train

STEP = """
import sys, torch, downslope as ds
p = torch.ones(100, requires_grad=True)
p.grad = torch.ones(100)
ds.SGD([p], lr=0.25, backend="cpu").step()
print(p.sum().item(), "compiled" if "downslope.backends.cpu.body" in sys.modules else "loaded")
"""


def test_the_cache_serves_racing_processes_and_heals(tmp_path):
    def start():
        return start_python(STEP, DOWNSLOPE_CACHE_DIR=tmp_path)

    assert {output_of(process).split()[0] for process in [start(), start()]} == {"75.0"}
    assert output_of(start()) == "75.0 loaded"
    files = list((tmp_path / "kernels").iterdir())
    whole = [file.read_bytes() for file in files]
    for file, content in zip(files, whole, strict=True):
        file.write_bytes(content[:200] + bytes(100) + content[300:-1])
    assert output_of(start()) == "75.0 compiled"
    assert [file.stat().st_size for file in files] == list(map(len, whole))


@pytest.mark.full
def test_many_processes_on_a_cold_cache(tmp_path):
    processes = [start_python(STEP, DOWNSLOPE_CACHE_DIR=tmp_path) for _ in range(12)]
    assert {output_of(process).split()[0] for process in processes} == {"75.0"}
    assert output_of(start_python(STEP, DOWNSLOPE_CACHE_DIR=tmp_path)) == "75.0 loaded"


def test_a_home_that_cannot_be_written_on_the_plainest_cpu(tmp_path):
    """A file stands for the home, since root can write to any folder."""
    (home := tmp_path / "home").touch()
    unset = dict.fromkeys(["DOWNSLOPE_CACHE_DIR", "XDG_CACHE_HOME"], "")
    process = start_python(STEP, HOME=home, DOWNSLOPE_CPU_NAME="generic", **unset)
    assert output_of(process) == "75.0 compiled"


def test_code_that_others_could_have_written_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("DOWNSLOPE_CACHE_DIR", str(tmp_path))
    disk_cache.write("key", b"code")
    assert disk_cache.read("key") == b"code"
    (tmp_path / "kernels" / "key").chmod(0o666)
    assert disk_cache.read("key") is None


def test_when_a_kernel_fails_auto_warns_once_and_cpu_refuses(monkeypatch):
    expected = make_params()
    train(ds.AdamW(expected, backend="torch"), expected, 3)
    monkeypatch.setattr(selection, "_cpu_kernel", lambda program: 1 / 0)
    params = make_params()
    with pytest.raises(ds.ConfigError, match=r"backend.*ZeroDivisionError"):
        train(ds.AdamW(params, backend="cpu"), params, 1)
    with pytest.warns(UserWarning, match="slower torch back end") as caught:
        train(ds.AdamW([{"params": params[:1]}, {"params": params[1:]}]), params, 3)
    assert len(caught) == 1
    assert_equal(params, expected)


def big_run(_=None):
    """It uses no threaded torch operation, since those hang in a forked child."""
    torch.set_num_threads(1)
    params = [torch.ones(30_000, requires_grad=True) for _ in range(20)]
    for param in params:
        param.grad = torch.arange(30_000.0)
    optimizer = ds.AdamW(params, clip={"global_norm": 1.0})
    torch.set_num_threads(2)
    for _ in range(20):
        optimizer.step()
    return [param[::1000].tolist() for param in params]


def test_threads_forks_and_the_plain_pool_agree(monkeypatch):
    expected = big_run()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(big_run, range(2))) == 2 * [expected]
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply_async(big_run).get(timeout=120) == expected
    monkeypatch.setattr(threads, "_openmp", lambda *_: None)
    assert big_run() == expected


def test_data_loader_workers_come_and_go_between_threaded_steps():
    expected = big_run()
    for found in torch.utils.data.DataLoader(
        range(2), num_workers=1, collate_fn=big_run, timeout=60
    ):
        assert found == big_run() == expected


def test_the_torch_back_end_across_pages(monkeypatch):
    from downslope.backends import torch_backend

    runs = []
    for page in (2**20, 256):
        monkeypatch.setattr(torch_backend, "PAGE", page)
        params = make_params([(30, 70)], torch.float64)
        runs.append(train(ds.Prodigy(params, backend="torch", clip={"value": 1}), params, 9))
    torch.testing.assert_close(*runs)


def test_new_shapes_and_values_compile_nothing():
    from downslope.backends.cpu import machine

    params = make_params()
    train(ds.AdamW(params), params, 1)
    loaded, params = len(machine._loaded), make_params([(3, 3, 3), (1000,)])
    train(ds.AdamW(params, lr=0.3, betas=(0.1, 0.2), weight_decay=0.5), params, 2)
    assert len(machine._loaded) == loaded


@pytest.mark.parametrize("name", ["adamw", "adamw_8bit", "prodigy_8bit", "lamb"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_elementwise_step_runs_no_torch_operation_and_so_allocates_nothing(name, dtype):
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert operation.namespace == "profiler"
            return operation(*args, **kwargs or {})

    params = make_params([(64, 64), (9,)], dtype)
    recipe = {"type": name, "clip": {"global_norm": 1.0}, "schedule": "cosine"}
    optimizer = ds.build(params, recipe, total_steps=9)
    train(optimizer, params, 3)
    with Refuse():
        optimizer.step()
    assert optimizer.state[params[0]]["step"] == 4


def test_numba_is_another_name_for_the_cpu_back_end():
    expected, params = make_params(), make_params()
    train(ds.AdamW(expected, backend="cpu"), expected, 2)
    optimizer = ds.build(params, {"type": "adamw", "backend": "numba"})
    train(optimizer, params, 2)
    assert_equal(params, expected)
    assert "cpu" in str(optimizer.explain())
    assert "numba" not in str(optimizer.explain())


@pytest.mark.parametrize("prefix", ["DOWNSLOPE", "NUMBA"])
def test_the_environment_narrows_the_cpu(prefix, monkeypatch):
    from downslope.backends.cpu import machine

    monkeypatch.setenv(f"{prefix}_CPU_NAME", "haswell")
    monkeypatch.setenv(f"{prefix}_CPU_FEATURES", "")
    assert machine._cpu.__wrapped__() == ("haswell", "")
