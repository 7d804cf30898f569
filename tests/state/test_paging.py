"""Paged state, in files and on its way through a device."""

import copy
import errno
import gc
import multiprocessing
import os
from pathlib import Path

import pytest
import torch

import downslope as ds
from downslope.backends import torch_backend, transfers
from downslope.state import paging

from support.helpers import (
    assert_equal,
    give_gradients,
    make_params,
    params_of,
    through_a_file,
    train,
    unchanged,
)

SHAPES = [(600, 600), (70, 70), (9,), (0,)]
RECIPE = {"type": "adamw", "clip": {"global_norm": 1.0, "percentile": 90}}
linux = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")


def paged(folder, **options):
    return ds.build(make_params(SHAPES), RECIPE | {"paged": True, "page_dir": folder, **options})


def mapped(folder):
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]


def is_in_files(optimizer, folder):
    ranges = mapped(folder)
    slots = [
        optimizer.state[p][key]
        for p in params_of(optimizer)[:3]
        for key in ("exp_avg", "exp_avg_sq")
    ]
    return all(any(slot.data_ptr() in span for span in ranges) for slot in slots)


@linux
def test_state_lies_in_files_that_go_away_with_it(tmp_path):
    optimizer = paged(tmp_path / "new folder")
    train(optimizer, params_of(optimizer), 2)
    assert is_in_files(optimizer, tmp_path)
    assert not list((tmp_path / "new folder").iterdir())
    del optimizer
    gc.collect()
    assert not mapped(tmp_path)


@linux
def test_it_stays_paged_and_equal_whatever_a_trainer_does(tmp_path):
    runs = ds.build(make_params(SHAPES), RECIPE), paged(tmp_path)
    for optimizer in runs:
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
        for step in range(6):
            train(optimizer, params_of(optimizer), 1, step)
            schedule.step()
            if step == 1:
                optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
                assert optimizer is runs[0] or is_in_files(optimizer.to("meta"), tmp_path)
            elif step == 3:
                for param, entry in optimizer.state.items():
                    optimizer.state[param] = {key: value.clone() for key, value in entry.items()}
    assert is_in_files(runs[1], tmp_path)
    assert_equal(*map(params_of, runs))


def test_a_full_disk_is_a_clear_error_that_changes_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    optimizer = paged(tmp_path)
    give_gradients(params_of(optimizer), 0)
    with monkeypatch.context() as patch, unchanged(optimizer):
        patch.setattr(paging, "_reserve", full)
        with pytest.raises(ds.StepError, match=r"No space left.*page_dir"):
            optimizer.step()
    assert not list(tmp_path.iterdir())
    optimizer.step()


def test_the_space_is_reserved_not_just_promised(tmp_path):
    with (tmp_path / "file").open("wb") as file:
        paging._reserve(file.fileno(), 3 * 2**20)
    assert (tmp_path / "file").stat().st_blocks * 512 >= 3 * 2**20


def test_a_forked_child_does_not_write_to_its_parents_files(tmp_path):
    optimizer = paged(tmp_path)
    train(optimizer, params_of(optimizer), 3)
    child = multiprocessing.get_context("fork").Process(target=optimizer.step)
    with unchanged(optimizer):
        child.start()
        child.join(60)
    assert child.exitcode == 0


def test_a_copy_has_state_of_its_own(tmp_path):
    optimizer = paged(tmp_path)
    train(optimizer, params_of(optimizer), 2)
    twin = copy.deepcopy(optimizer)
    with unchanged(optimizer):
        train(twin, params_of(twin), 2)


@pytest.mark.parametrize("bits", [32, 8, 4])
def test_host_state_passes_through_the_device_in_bounded_pages(bits, tmp_path, monkeypatch):
    """The CPU stands in for a GPU: state is not in files, and every page is a copy."""
    expected = ds.build(make_params(SHAPES), RECIPE | {"state_bits": bits, "backend": "torch"})
    monkeypatch.setattr(torch_backend, "PAGE", 4096)
    train(expected, params_of(expected), 3)

    sizes = []
    monkeypatch.setattr(paging, "uses_files", lambda device: False)
    monkeypatch.setattr(transfers, "is_remote", lambda page, _: sizes.append(page.numel()) or True)
    optimizer = paged(tmp_path, state_bits=bits, backend="torch")
    train(optimizer, params_of(optimizer), 3)
    assert max(sizes) == 4096
    assert_equal(params_of(optimizer), params_of(expected))
    assert_equal(optimizer.state_dict()["state"], expected.state_dict()["state"])


def test_an_xpus_paged_state_is_asked_for_pinned_on_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "empty_strided", lambda *_, **options: options)
    options = paging.allocate(torch.empty(9, device="meta"), tmp_path, torch.device("xpu"))
    assert (options["device"], options["pin_memory"]) == ("cpu", True)


def test_a_folder_without_paging_is_refused(tmp_path):
    with pytest.raises(ds.ConfigError, match=r"page_dir.*paged"):
        ds.AdamW(make_params(), page_dir=tmp_path)


def test_to_moves_the_slots_and_leaves_the_counters():
    params = make_params([(64, 64), ()])
    optimizer = ds.NAdam(params, state_bits=8, percentile_clipping=50)
    train(optimizer, params, 2)
    assert optimizer.to("meta") is optimizer
    for entry in optimizer.state.values():
        assert {key for key in entry if entry[key].is_meta} == {
            key for key in entry if "exp_avg" in key
        }
