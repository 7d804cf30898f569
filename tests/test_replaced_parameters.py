"""What an optimizer knows of parameters that a host replaces, as Accelerate does for FSDP2."""

import copy
import weakref

import pytest
import torch
from torch import nn

import downslope as ds

RECIPE = {
    "optimizer": "muon",
    "groups": [{"match": {"role": "bias"}, "lr_scale": 2}],
    "gradients": "release",
}


def tied():
    model = nn.Sequential(nn.Embedding(90, 64), nn.Linear(64, 64), nn.Linear(64, 90))
    model[2].weight = model[0].weight
    return model


def replace_parameters(model, optimizer):
    new = {it: nn.Parameter(it.detach().clone()) for it in model.parameters()}
    for module in model.modules():
        module._parameters.update({name: new[it] for name, it in module._parameters.items()})
    for group in optimizer.param_groups:
        group["params"] = [new[it] for it in group["params"]]


@pytest.mark.parametrize("then", [lambda it: it, copy.deepcopy], ids=["itself", "copy"])
def test_the_old_ones_are_freed_and_the_new_ones_have_their_roles(then):
    model = tied()
    optimizer = ds.build(model, RECIPE)
    rows, old = optimizer.explain().rows, [weakref.ref(it) for it in model.parameters()]
    for _ in range(2):  # The second ones may get the ids of the first.
        replace_parameters(model, optimizer)
    assert all(it() is None for it in old)
    assert then(optimizer).explain().rows == rows


def test_the_predicted_peak_still_counts_tied_weights():
    model = tied()
    optimizer = ds.build(model, RECIPE)
    before = str(optimizer.memory())
    replace_parameters(model, optimizer)
    assert str(optimizer.memory()) == before


def test_a_later_group_is_routed_by_role():
    model = tied()
    optimizer = ds.build(model, RECIPE)
    biases = next(it for it in optimizer.param_groups if it["params"][0].dim() == 1)
    optimizer.param_groups[:] = [it for it in optimizer.param_groups if it is not biases]
    replace_parameters(model, optimizer)
    optimizer.add_param_group({"params": [("1.bias", model[1].bias)]})
    assert [it.role for it in optimizer.explain().rows] == ["hidden", "embedding, head", "bias"]


def test_one_that_moves_keeps_its_role_and_a_stranger_has_none():
    optimizer = ds.build(tied(), RECIPE | {"gradients": "keep"})
    params = next(it for it in optimizer.param_groups if it["params"][0].dim() == 1)["params"]
    params[:] = [nn.Parameter(torch.ones(3)), *reversed(params)]
    rows = [(it.shape, it.role) for it in optimizer.explain().rows[-3:]]
    assert rows == [((3,), "-"), ((90,), "bias"), ((64,), "bias")]
