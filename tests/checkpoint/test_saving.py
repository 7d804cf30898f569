"""Checkpoint files: saved atomically, narrowed on request, and readable in every later version.

`python tests/checkpoint/test_saving.py` writes the fixtures that are missing. Never replace one.
"""

import copy
import signal
from collections import OrderedDict
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import downslope as ds

from support.helpers import (
    ROOT,
    assert_equal,
    assert_same_optimizer,
    clones,
    make_params,
    params_of,
    start_python,
    train,
    unchanged,
)

FIXTURES = ROOT / "tests/data/checkpoints"
FORMS = {
    "32-bit": (
        {
            "type": "adamw",
            "percentile_clipping": 90,
            "schedule": {"type": "cosine", "steps": 9, "plateau": {}},
        },
        torch.float32,
    ),
    "16-bit": ({"type": "nadam", "state_bits": 16}, torch.float32),
    "8-bit": ({"type": "prodigy", "state_bits": 8, "d0": 0.01}, torch.float32),
    "stochastic": ({"type": "schedule_free_adamw", "state_bits": 8}, torch.bfloat16),
    "kahan": ({"type": "muon", "rounding": "kahan", "precision": "full"}, torch.bfloat16),
    "master": ({"type": "lion", "paged": True}, torch.float16),
    "arrays": ({"type": "soap", "max_precond_dim": 4}, torch.float64),
}


def build(form):
    recipe, dtype = FORMS[form]
    return ds.build(
        zip("ab", make_params([(3, 40), (5,)], dtype), strict=True),
        recipe | {"min_quantized_size": 9},
    )


def write_fixture(form, path):
    optimizer = build(form)
    before = clones(train(optimizer, params_of(optimizer), 4))
    twin = copy.deepcopy(optimizer)
    after = train(twin, params_of(twin), 2, start=4)
    ds.save(optimizer, path, {"before": [p.data for p in before], "after": [p.data for p in after]})


@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint_of_format_1_opens_whole_and_goes_on(form):
    path, optimizer = FIXTURES / f"v1-{form}.pt", build(form)
    extra = ds.load(optimizer, path)
    assert_equal(optimizer.state_dict()["state"], torch.load(path)["optimizer"]["state"])
    for param, values in zip(params_of(optimizer), extra["before"], strict=True):
        param.data.copy_(values)
    torch.testing.assert_close(train(optimizer, params_of(optimizer), 2, start=4), extra["after"])


KILLED = """
import os, signal, sys, torch, downslope as ds
class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)
ds.save(ds.SGD([torch.ones(1, requires_grad=True)]), sys.argv[1], {"last": Fatal()})
"""


def test_a_process_killed_while_saving_leaves_the_last_checkpoint(tmp_path):
    optimizer, path = build("8-bit"), tmp_path / "run.pt"
    resumed = ds.build(
        zip("ab", clones(train(optimizer, params_of(optimizer), 3)), strict=True), optimizer.recipe
    )
    ds.save(optimizer, path, {"epoch": 3})
    process = start_python(KILLED, path)
    process.communicate(timeout=120)
    assert process.returncode == -signal.SIGKILL
    assert ds.load(resumed, path) == {"epoch": 3}
    assert_same_optimizer(resumed, optimizer)

    path.write_bytes(path.read_bytes()[:-100])
    with unchanged(resumed), pytest.raises(ds.CheckpointError, match="damaged"):
        ds.load(resumed, path)


def test_a_file_that_could_not_be_loaded_is_not_written_and_a_flipped_bit_is_found(tmp_path):
    optimizer, path = build("32-bit"), tmp_path / "run.pt"
    train(optimizer, params_of(optimizer), 2)
    ds.save(optimizer, path, {"loss": np.mean([1.0, 2.0])})
    with pytest.raises(ds.CheckpointError, match="Fraction"):
        ds.save(optimizer, path, {"loss": Fraction(1, 2)})
    assert ds.load(optimizer, path) == {"loss": 1.5}

    content = bytearray(path.read_bytes())
    content[
        content.index(optimizer.state[params_of(optimizer)[0]]["exp_avg"].numpy().tobytes())
    ] ^= 1
    path.write_bytes(content)
    with pytest.raises(ds.CheckpointError, match="damaged"):
        ds.load(optimizer, path)


@pytest.mark.parametrize(("bits", "share"), [(16, 0.52), (8, 0.28)])
def test_saving_at_reduced_precision(bits, share, tmp_path):
    params = make_params([(256, 256)])
    optimizer, resumed = ds.AdamW(params), ds.AdamW(params)
    train(optimizer, params, 3)
    with unchanged(optimizer):
        ds.save(optimizer, tmp_path / "small.pt", state_bits=bits)
    assert (tmp_path / "small.pt").stat().st_size < share * optimizer.memory().total_bytes
    ds.load(resumed, tmp_path / "small.pt")
    for slot in ("exp_avg", "exp_avg_sq"):
        ours, theirs = resumed.state[params[0]][slot], optimizer.state[params[0]][slot]
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_leaving_out_what_does_not_match_takes_an_argument():
    params = make_params([(4,), (5,), (6,)])
    source = ds.AdamW(zip(["kept", "resized", "gone"], params, strict=True))
    train(source, params, 3)
    others = make_params([(7,), (4,), (9,)])
    target = ds.AdamW(zip(["new", "kept", "resized"], others, strict=True))
    with pytest.raises(ds.CheckpointError, match=r"'new'.*strict=False"):
        target.load_state_dict(source.state_dict())
    with pytest.warns(UserWarning, match="afresh: new, resized"):
        target.load_state_dict(source.state_dict(), strict=False)
    assert_equal(list(target.state.values()), [source.state[params[0]]])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_names_hold_through_a_distributed_checkpoint(tmp_path):
    layers = [(name, torch.nn.Linear(4, 4)) for name in "ab"]
    models = [torch.nn.Sequential(OrderedDict(order)) for order in (layers, layers[::-1])]
    source, target = (ds.AdamW(model) for model in models)
    train(source, params_of(source), 2)
    source.zero_grad()
    dcp.save(get_optimizer_state_dict(models[0], source), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(models[1], target)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(models[1], target, state)
    for param in models[0].parameters():
        assert_equal(target.state[param], source.state[param])

    part = ds.AdamW(models[0].a)
    set_optimizer_state_dict(models[0], part, get_optimizer_state_dict(models[0], part))
    assert len(part.state) == 2


def test_what_is_saved_of_torchs_optimizer_loads_back(tmp_path):
    saved, loaded = (torch.optim.AdamW(make_params([(3, 40), (5,)])) for _ in range(2))
    for param in params_of(saved):
        param.grad = torch.randn_like(param)
    saved.step()
    ds.save(saved, tmp_path / "run.pt", {"epoch": 3})
    assert ds.load(loaded, tmp_path / "run.pt") == {"epoch": 3}
    assert_equal(loaded.state_dict(), saved.state_dict())


if __name__ == "__main__":
    for name in FORMS:
        if not (file := FIXTURES / f"v1-{name}.pt").exists():
            write_fixture(name, file)
