"""What `explain()` says of the groups."""

import pickle

import pytest
import torch
from torch import nn

import downslope as ds

RECIPE = {
    "optimizer": {"type": "adamw_8bit", "lr": 2e-5, "weight_decay": 0.1},
    "groups": [{"match": {"name": "2.*"}, "optimizer": {"type": "sgd", "lr": 0.5}}],
    "schedule": {"type": "cosine", "warmup": {"steps": 10}},
}


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 128), nn.Linear(128, 2))
    model[0].requires_grad_(False)
    return model


def test_it_opens_with_a_line_for_each_group(model):
    found = ds.build(model, RECIPE, total_steps=100).explain()
    schedule = "cosine (warmup (steps 10))"
    assert found.groups == (
        ("group 0", "adamw", 2e-5, 0.1, schedule, "8-bit", 2, 64 * 128 + 128),
        ("group 1", "sgd", 0.5, 0, schedule, "no slots", 2, 128 * 2 + 2),
    )
    header, first, _, frozen = found.splitlines()[:4]
    columns = "group algorithm rate decay schedule storage tensors weights"
    assert " ".join(header.split()) == columns
    assert " ".join(first.split()) == f"group 0 adamw 2e-05 0.1 {schedule} 8-bit 2 8,320"
    assert frozen == "Frozen: 2 tensors with 576 weights."
    assert found.startswith(found.summary)
    assert pickle.loads(pickle.dumps(found)).groups == found.groups


def test_frozen_tensors_have_rows_but_no_lines(model):
    found = ds.AdamW(model).explain()
    assert [row.name for row in found.rows if row.storage == "frozen"] == ["0.weight", "0.bias"]
    assert "0.weight" not in found
    assert "1.weight" in found


def test_a_group_that_is_all_frozen_has_no_line(model):
    groups = [{"params": model[at].parameters(), "name": it} for at, it in enumerate(["ice", "ok"])]
    found = ds.AdamW(groups).explain()
    assert [group.tensors for group in found.groups] == [0, 2]
    assert "ice" not in found


def test_it_shows_the_options_as_they_are_now(model):
    groups = [{"params": model[1].parameters(), "name": "body", "lr": torch.tensor(0.25)}]
    optimizer = ds.AdamW(groups)
    optimizer.param_groups[0]["weight_decay"] = 0.5
    assert optimizer.explain().groups[0][:5] == ("body", "adamw", 0.25, 0.5, "-")


def test_an_algorithm_without_a_rate_or_a_decay(model):
    assert "its own" in ds.Adafactor(model).explain().summary
    assert ds.LBFGS(model).explain().groups[0].decay is None
