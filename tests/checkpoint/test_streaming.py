"""Loads that never hold the state twice, and files as torch's settings and users leave them."""

import copy
import os
import stat
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils.serialization import config

import downslope as ds
from downslope.checkpoint.save import on_one_device
from downslope.state import paging
from downslope.testing.variants import fullest

from support.allocations import extra_of
from support.helpers import (
    KERNEL_TYPES,
    assert_equal,
    assert_same_optimizer,
    clones,
    make_params,
    output_of,
    params_of,
    start_python,
    train,
    unchanged,
)

SHAPE, TENSOR = (64, 256), 64 * 256 * 4
OFFLOAD = {"gradients": "offload"}
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs its limits and file modes")


def trained(recipe="adamw", count=2, steps=2):
    optimizer = ds.build(make_params(count * [SHAPE]), recipe)
    train(optimizer, params_of(optimizer), steps)
    return optimizer


def fresh(optimizer):
    return ds.build(clones(params_of(optimizer)), optimizer.recipe)


@pytest.mark.parametrize("count", [3, 12])
@pytest.mark.parametrize(
    "options", [{}, {"state_bits": 8}, {"paged": True}, {"ema": 0.9}, OFFLOAD], ids=str
)
def test_a_load_takes_one_tensor_beside_the_state(options, count, tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "_SHARED_FILE", 2**12)  # So that each tensor has a file.
    source = trained({"type": "adamw", **options}, count)
    ds.save(source, path := tmp_path / "run.pt")
    saved = source.state_dict()
    for load in (lambda it: ds.load(it, path), lambda it: it.load_state_dict(saved)):
        target = fresh(source)
        first, second = extra_of(*2 * [lambda: load(target)])  # noqa: B023
        assert first < 0.1 * TENSOR
        assert second < 1.1 * TENSOR
        assert_same_optimizer(target, source)
        paged = [paging.is_in_a_file(x) for it in target.state.values() for x in it.values()]
        assert sum(paged) == 2 * count * ("paged" in options)


@pytest.mark.parametrize("count", [3, 12])
def test_a_load_converts_one_parameter_at_a_time(count, tmp_path):
    ds.save(trained("adamw", count), tmp_path / "run.pt", state_bits=8)
    target = trained("adamw", count)
    assert max(extra_of(*2 * [lambda: ds.load(target, tmp_path / "run.pt")])) < 12 * TENSOR


@pytest.mark.full
@pytest.mark.parametrize("name", KERNEL_TYPES)
def test_a_load_over_state_gives_what_a_load_into_none_does(name, tmp_path):
    recipe = fullest(name) | {"state_bits": 8, "min_quantized_size": 0, "backend": "torch"}
    used = ds.build(make_params([(8, 32), (5,)], torch.bfloat16), recipe)
    for bits in (None, 32, 4):
        train(used, params_of(used), 1)
        ds.save(used, tmp_path / "run.pt", state_bits=bits)
        train(used, params_of(used), 1)
        new = fresh(used)
        ds.load(used, tmp_path / "run.pt")
        new.load_state_dict(torch.load(tmp_path / "run.pt")["optimizer"])
        assert_same_optimizer(used, new)


def test_a_distributed_checkpoint_is_not_copied_out_of_the_tensors_that_it_filled():
    model = torch.nn.ParameterList(make_params(6 * [SHAPE]))
    optimizer = ds.AdamW(model, percentile_clipping=90)
    train(optimizer, params_of(optimizer), 2)
    state = get_optimizer_state_dict(model, optimizer)
    with unchanged(optimizer):
        (extra,) = extra_of(lambda: set_optimizer_state_dict(model, optimizer, state), kept=True)
    assert extra < 0.1 * TENSOR


def test_a_state_dict_from_before_a_load_keeps_its_values():
    optimizer = trained()
    before = optimizer.state_dict()
    expected = copy.deepcopy(before["state"])
    for saved in (before, trained(steps=5).state_dict()):
        optimizer.load_state_dict(saved)
        train(optimizer, params_of(optimizer), 1)
        assert_equal(before["state"], expected)


def test_a_file_whose_last_tensor_does_not_fit_changes_nothing(tmp_path):
    saved, optimizer = trained(steps=4).state_dict(), trained()
    saved["state"][1]["exp_avg_sq"][-1, -2:] = torch.tensor([torch.nan, -1])
    torch.save(saved, tmp_path / "run.pt")
    with unchanged(optimizer), pytest.raises(ds.CheckpointError, match="negative"):
        ds.load(optimizer, tmp_path / "run.pt")


@pytest.mark.parametrize("room", [0, 5])
def test_a_load_that_runs_out_of_room_changes_nothing_or_stops_the_run(room, monkeypatch):
    optimizer, allocate = trained({"type": "adamw", "paged": True}), paging.allocate
    saved, before, left = optimizer.state_dict(), copy.deepcopy(optimizer), list(range(room))

    def until_full(*args):
        if not left:
            raise paging.PagingError("full")
        left.pop()
        return allocate(*args)

    with monkeypatch.context() as patch, pytest.raises(ds.StepError, match="full"):  # noqa: PT012
        patch.setattr(paging, "allocate", until_full)
        optimizer.load_state_dict(saved)
    if room:
        with pytest.raises(ds.StepError, match="load failed midway"):
            optimizer.step()
        optimizer.load_state_dict(saved)
    assert_same_optimizer(optimizer, before)


LITTLE_MEMORY = """
import re, resource, sys, torch, downslope as ds
torch.set_num_threads(1)
params = [torch.ones(2**20, requires_grad=True) for _ in range(40)]
optimizer = ds.AdamW(params, paged=True, page_dir=sys.argv[1])
for param in params:
    param.grad = param.detach()
optimizer.step()
expected = float(optimizer.state[params[-1]]["exp_avg"][-1])
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 150_000_000, resource.RLIM_INFINITY))
ds.save(optimizer, sys.argv[1] + "/run.pt")
optimizer.step()
ds.load(optimizer, sys.argv[1] + "/run.pt")
assert optimizer.state[params[-1]]["exp_avg"][-1] == expected
optimizer.step()
extra = {"all": [it["exp_avg"] for it in optimizer.state.values()]}
ds.save(optimizer, sys.argv[1] + "/run.pt", extra)
try:
    ds.load(optimizer, sys.argv[1] + "/run.pt")
except RuntimeError as error:
    print(error)
"""


@ON_LINUX
@pytest.mark.full
def test_paged_state_resumes_with_less_memory_than_it_has_bytes(tmp_path):
    assert "allocate memory" in output_of(start_python(LITTLE_MEMORY, tmp_path))


@pytest.mark.parametrize("error", [MemoryError(), OSError(12, "no memory")])
def test_only_damage_is_called_damage(error, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise error

    ds.save(optimizer := trained(), tmp_path / "run.pt")
    monkeypatch.setattr(torch, "load", fail)
    with pytest.raises(type(error)):
        ds.load(optimizer, tmp_path / "run.pt")


def zipped_again(path, compression):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, data)


REWRITTEN = {
    "as saved": lambda _: None,
    "stored": lambda path: zipped_again(path, zipfile.ZIP_STORED),
    "deflated": lambda path: zipped_again(path, zipfile.ZIP_DEFLATED),
    "no zip": lambda path: torch.save(
        torch.load(path, mmap=False), path, _use_new_zipfile_serialization=False
    ),
}


@pytest.mark.parametrize("form", REWRITTEN)
@pytest.mark.parametrize(
    "setting",
    [{"save.compute_crc32": False}, {"load.mmap": True}, {"save.storage_alignment": 4096}],
    ids=str,
)
def test_a_sound_file_loads_whatever_torch_is_set_to(setting, form, tmp_path):
    source, path = trained(), tmp_path / "run.pt"
    with config.patch(setting if form == "as saved" or "load.mmap" in setting else {}):
        ds.save(source, path, {"epoch": 3})
        REWRITTEN[form](path)
        target = fresh(source)
        assert ds.load(target, path) == {"epoch": 3}
    assert_same_optimizer(target, source)


@pytest.mark.parametrize("odd", [{}, {"sparse": torch.eye(2).to_sparse()}], ids=list)
def test_extra_comes_back_as_it_was_and_apart_from_the_file(odd, tmp_path):
    model, table, path = torch.nn.BatchNorm1d(2), torch.rand(SHAPE), tmp_path / "run.pt"
    tensors = {"table": table, "view": table[1:].T, "none": torch.ones(0, 2), **odd}
    tensors |= {"weight": model.weight, "half": table.bfloat16(), "flag": torch.tensor(True)}
    ds.save(trained(), path, {"model": model.state_dict(), "loss": np.float32(2), "more": tensors})
    extra = ds.load(trained(), path)
    path.write_bytes(b"")
    assert (extra["loss"], extra["model"]._metadata) == (2, model.state_dict()._metadata)
    assert_equal(more := extra["more"], tensors, check_stride=True)
    assert (type(more["weight"]), more["weight"].requires_grad) == (torch.nn.Parameter, True)
    assert more["view"].data_ptr() == more["table"][1].data_ptr()


def test_a_hook_can_edit_the_state_that_a_file_holds(tmp_path):
    def edit(_, saved):
        saved["state"][0]["exp_avg"].zero_()
        saved["state"][1] = copy.deepcopy(saved["state"][1]) | {"step": 7}

    ds.save(optimizer := trained(), tmp_path / "run.pt")
    optimizer.register_load_state_dict_pre_hook(edit)
    ds.load(optimizer, tmp_path / "run.pt")
    first, second = optimizer.state.values()
    assert (first["exp_avg"].any(), second["step"]) == (False, 7)


def test_a_wrappers_keys_in_the_state_round_trip(tmp_path):
    source, other = trained(steps=0), {"n": 1, "slow": {"step": "x", "a": [2]}, 99: 0.5}
    source.state.update(other)
    assert source.state_dict()["state"] == other
    train(source, params_of(source), 2)
    assert source.memory().total_bytes == trained().memory().total_bytes
    ds.save(source, tmp_path / "run.pt")
    ds.load(target := fresh(source), tmp_path / "run.pt")
    assert {key: target.state[key] for key in other} == other
    assert_equal(*(train(it, params_of(it), 2) for it in (source, target)))
    joined = ds.join_state([ds.shard_state(target.state_dict(), rank, 2) for rank in range(2)])
    assert {key: joined["state"][key] for key in other} == other


def test_state_whose_ids_have_become_text_is_not_taken_for_a_wrappers():
    saved = (optimizer := trained()).state_dict()
    saved["state"] = {str(key): entry for key, entry in saved["state"].items()}
    with unchanged(optimizer), pytest.raises(ds.CheckpointError, match="no group lists"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("library", [ds, torch.optim])
def test_an_optimizer_without_names_takes_the_checkpoints(library):
    params = make_params()
    optimizer = ds.AdamW(params)
    optimizer.load_state_dict(library.AdamW(zip("abc", params, strict=True)).state_dict())
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["a", "b", "c"]


@ON_LINUX
def test_saving_keeps_a_link_and_the_files_mode(tmp_path):
    optimizer, link, file = trained(), tmp_path / "last.pt", tmp_path / "runs/3.pt"
    file.parent.mkdir()
    link.symlink_to("runs/3.pt")
    ds.save(optimizer, link)
    for mode in (0o600, 0o664):
        file.chmod(mode)
        ds.save(optimizer, link, {"mode": mode})
        assert (link.is_symlink(), stat.S_IMODE(file.stat().st_mode)) == (True, mode)
        assert ds.load(optimizer, file) == {"mode": mode}
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe"):
        ds.save(optimizer, tmp_path / "pipe")


@pytest.mark.parametrize("paged", [False, True])
def test_a_state_dict_has_all_but_scalars_on_one_device(paged):
    """Fake tensors stand in for a GPU's."""
    with FakeTensorMode():
        entry = {"step": torch.ones(()), "grad_norm_history": torch.ones(100)}
        entry["exp_avg"] = torch.empty(4, device="cuda")
        entries = [entry, {"exp_avg": torch.empty(4, device="cpu" if paged else "cuda")}]
        on_one_device(entries)
    devices = {x.device.type for it in entries for x in it.values() if x.dim()}
    assert (devices, entry["step"].device.type) == ({"cpu" if paged else "cuda"}, "cpu")
