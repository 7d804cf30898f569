"""torch.distributed.checkpoint cannot load a checkpoint that lacks a key of today's optimizer.

Running this file against the source of commit 6962f47 wrote the fixture. Never replace it.
"""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS

FOLDER = Path(__file__).parents[1] / "data/checkpoints"
FIXTURE = FOLDER / "v1-keys.json"


def stepped(recipe, params):
    optimizer = ds.build(params, recipe | {"backend": "torch"})
    for param in (it for group in optimizer.param_groups for it in group["params"]):
        param.grad = torch.ones_like(param)
    optimizer.step()
    return optimizer


def keys_of(name):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
    saved = stepped({"type": name}, model).state_dict()
    parts = *saved["param_groups"], *(saved["state"][at] for at in sorted(saved["state"]))
    return [" ".join(sorted(part)) for part in parts]


def test_no_released_algorithm_has_gained_a_key():
    for name, released in json.loads(FIXTURE.read_text()).items():
        for now, then in zip(keys_of(name), released, strict=True):
            assert set(now.split()) <= set(then.split()), name


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("added", [{}, {"cautious": True, "update_clip": 1.0, "ema": 0.9}])
def test_a_distributed_checkpoint_of_the_release_loads(added, tmp_path):
    saved = torch.load(FOLDER / "v1-16-bit.pt")["optimizer"]
    dcp.save(saved, checkpoint_id=tmp_path)
    params = [("a", nn.Parameter(torch.ones(3, 40))), ("b", nn.Parameter(torch.ones(5)))]
    recipe = {"type": "nadam", "state_bits": 16, "min_quantized_size": 9, **added}
    optimizer = stepped(recipe, params)
    target = optimizer.state_dict()
    dcp.load(
        target,
        checkpoint_id=tmp_path,
        planner=dcp.DefaultLoadPlanner(allow_partial_load=bool(added)),
    )
    optimizer.load_state_dict(target)
    for at, (_, param) in enumerate(params):
        for key, value in saved["state"][at].items():
            assert torch.equal(optimizer.state[param][key], value), key
    assert all(optimizer.param_groups[0][key] for key in added)


if __name__ == "__main__":
    names = sorted(set(ALGORITHMS) - {"lbfgs"})
    with FIXTURE.open("x") as file:
        print(json.dumps({name: keys_of(name) for name in names}, indent=1), file=file)
