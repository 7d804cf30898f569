"""Checkpoints from when a rule that named a role gave its matrices to Muon.

Running this file against the source of commit 6962f47 wrote the fixture. Never replace it.
"""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import downslope as ds

FIXTURE = Path(__file__).parents[1] / "data/checkpoints/v1-routing.pt"
RULES = {
    "the embedding": {"match": {"role": "embedding"}, "optimizer": {"state_bits": 32}},
    "more groups": {"match": {"role": ["embedding", "norm"]}, "optimizer": {"weight_decay": 0}},
    "fewer groups": {"match": {"role": ["head", "hidden"]}, "optimizer": {"momentum": 0.8}},
    "a fallback": {"match": {"role": "bias"}, "optimizer": {"fallback": {"lr": 0.002}}},
}


def build(rule):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 5))
    fallback = {"type": "lion" if rule == "a fallback" else "adamw", "lr": 0.003}
    main = {"type": "muon", "lr": 0.02, "state_bits": 8, "precision": "full", "fallback": fallback}
    recipe = {"optimizer": main, "groups": [RULES[rule]], "schedule": "cosine"}
    return model, ds.build(model, recipe, total_steps=9)


def train(model, optimizer):
    for _ in range(2):
        model(torch.arange(5)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("rule", RULES)
def test_it_resumes_as_it_was_routed_and_so_do_its_later_checkpoints(rule):
    saved = torch.load(FIXTURE)[rule]
    checkpoint = saved["optimizer"]
    for _ in range(2):
        model, optimizer = build(rule)
        model.load_state_dict(saved["before"])
        with pytest.warns(UserWarning, match="a rule without a type"):
            optimizer.load_state_dict(checkpoint, options="checkpoint")
        checkpoint = copy.deepcopy(optimizer.state_dict())
        torch.testing.assert_close(checkpoint["state"], saved["optimizer"]["state"], rtol=0, atol=0)
        torch.testing.assert_close(train(model, optimizer), saved["after"])


def test_a_damaged_one_leaves_the_groups_as_they_were():
    checkpoint = torch.load(FIXTURE)["more groups"]["optimizer"]
    checkpoint["state"][0]["momentum_buffer"] = torch.ones(1)
    _, optimizer = build("more groups")
    before = optimizer.state_dict()
    with pytest.raises(ds.CheckpointError):
        optimizer.load_state_dict(checkpoint)
    assert optimizer.state_dict() == before


if __name__ == "__main__" and not FIXTURE.exists():
    runs = {}
    for name in RULES:
        pair = build(name)
        runs[name] = {"before": train(*pair), "optimizer": copy.deepcopy(pair[1].state_dict())}
        runs[name]["after"] = train(*pair)
    torch.save(runs, FIXTURE)
