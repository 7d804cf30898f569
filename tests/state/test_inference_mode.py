"""State is made of ordinary tensors, even under `inference_mode`."""

import pytest
import torch

import downslope as ds

from support.helpers import assert_equal, give_gradients, make_params, params_of, train


def clone_state(optimizer):
    for entry in optimizer.state.values():
        entry.update({key: value.clone() for key, value in entry.items()})


def step(optimizer):
    optimizer.step()


def clone_and_step(optimizer):
    clone_state(optimizer)
    optimizer.step()


def load(optimizer):
    clone_state(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())


def write_slot(optimizer):
    param = params_of(optimizer)[0]
    optimizer.write_slot(param, "exp_avg_sq", optimizer.read_slot(param, "exp_avg_sq") * 2)


def allocate_by_saving(optimizer):
    del optimizer.state[params_of(optimizer)[0]]
    optimizer.state_dict()


def evaluate(optimizer):
    optimizer.eval()


@pytest.mark.parametrize("storage", [{}, {"state_bits": 8, "paged": True}], ids=["plain", "paged"])
@pytest.mark.parametrize("name", ["adafactor", "schedule_free_adamw"])
@pytest.mark.parametrize(
    "action", [step, clone_and_step, load, write_slot, allocate_by_saving, evaluate]
)
def test_training_goes_on_outside_it(action, name, storage):
    runs = []
    for mode in (torch.inference_mode, torch.no_grad):
        params = make_params([(40,), (4, 40)], torch.bfloat16)
        optimizer = ds.build(params, {"type": name, "min_quantized_size": 0, **storage})
        train(optimizer, params, 0 if action is step else 2)
        give_gradients(params, 2)
        with mode():
            action(optimizer)
        assert not any(x.is_inference() for it in optimizer.state.values() for x in it.values())
        optimizer.train()
        runs.append(train(optimizer, params, 2, start=3))
    assert_equal(*runs)


def test_moved_state_is_ordinary():
    params = make_params()
    optimizer = ds.AdamW(params)
    train(optimizer, params, 1)
    with torch.inference_mode():
        optimizer.to("meta")
    assert not optimizer.state[params[0]]["exp_avg"].is_inference()
