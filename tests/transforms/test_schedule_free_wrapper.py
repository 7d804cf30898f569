"""The option `schedule_free`, against the authors' wrapper around each algorithm's reference."""

import pytest
import torch
from schedulefree import ScheduleFreeWrapper

import downslope as ds

from support.helpers import (
    assert_equal,
    assert_same_optimizer,
    clones,
    make_params,
    through_a_file,
    train,
    unchanged,
)
from support.references import reference

ADAMW = {"type": "adamw", "lr": 0.05, "weight_decay": 0.1}


def compare(recipe, options, theirs, backend="torch"):
    runs = [make_params(dtype=torch.float64) for _ in range(2)]
    ours = ds.build(runs[0], recipe | {"schedule_free": options, "backend": backend})
    wrapper = theirs(runs[1])
    wrapper.train()
    for optimizer, params in zip((ours, wrapper), runs, strict=True):
        for step, factor in enumerate((0.2, 0.6, 1.0, 1.0, 0.5, 0.7, 0.7)):
            optimizer.param_groups[0]["lr"] = recipe["lr"] * factor
            optimizer.zero_grad()
            rests = step % 3 == 2 and recipe["type"] != "lamb"  # Its reference needs all gradients.
            train(optimizer, params[rests:], 1, step)
    torch.testing.assert_close(*runs)
    z = [ours.read_slot(param, "schedule_free_z") for param in runs[0]]
    torch.testing.assert_close(z, [wrapper.state[param]["z"] for param in runs[1]])
    ours.eval()
    wrapper.eval()
    torch.testing.assert_close(*runs)


class Apart(ScheduleFreeWrapper):
    """Most optimizers take any state for a sign that theirs is there, so z is kept apart."""

    state = None

    def __init__(self, base, **options):
        super().__init__(base, **options)
        self.state = {param: {} for param in base.param_groups[0]["params"]}


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (ADAMW, {}),
        (ADAMW, {"momentum": 0.7, "r": 1.5, "weight_lr_power": 0.5}),
        ({"type": "sgd", "lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}, {}),
        ({"type": "lamb", "lr": 0.05, "weight_decay": 0.1}, {}),
    ],
    ids=str,
)
def test_it_is_the_authors_wrapper(recipe, options):
    compare(recipe, options, lambda params: Apart(reference(params, recipe), **options))


def test_decay_at_y_is_the_wrappers_weight_decay_at_y(backend):
    def theirs(params):
        return Apart(reference(params, ADAMW | {"weight_decay": 0}), weight_decay_at_y=0.1)

    compare(ADAMW, {"decay_at_y": True}, theirs, backend)


@pytest.mark.parametrize("slice_p", [1, 3])
def test_prodigy_measures_how_far_z_has_come(slice_p):
    """The wrapper weighs a step by the next step's d, so here the weights are all alike."""
    recipe = {"type": "prodigy", "lr": 1.0, "d0": 0.01, "slice_p": slice_p}
    options = {"weight_lr_power": 0}

    def theirs(params):
        wrapper = Apart(reference(params, recipe), **options)
        wrapper.base.register_step_post_hook(lambda it, *_: it.param_groups[0].update(k=it.k))
        wrapper.base.register_step_pre_hook(
            lambda it, *_: setattr(it, "k", it.param_groups[0]["k"])
        )
        return wrapper

    runs = [make_params(dtype=torch.float64) for _ in range(2)]
    ours = ds.build(runs[0], recipe | {"schedule_free": options, "backend": "torch"})
    wrapper = theirs(runs[1])
    wrapper.train()
    torch.testing.assert_close(
        train(ours, runs[0], 8), train(wrapper, runs[1], 8), rtol=1e-5, atol=1e-6
    )
    assert ours.param_groups[0]["d"] > 0.01


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_resume_on_a_schedule_is_exact_in_either_mode(mode):
    recipe = ADAMW | {"schedule_free": True, "schedule": {"type": "constant", "warmup": 4}}
    params = make_params()
    optimizer = ds.build(params, recipe)
    before = clones(train(optimizer, params, 5))
    with unchanged(optimizer), optimizer.eval_weights():
        assert not torch.equal(params[0], before[0])
    getattr(optimizer, mode)()
    twins = clones(params)
    twin = ds.build(twins, recipe)
    twin.load_state_dict(through_a_file(optimizer.state_dict()))
    for each, its_params in ((optimizer, params), (twin, twins)):
        each.train()
        assert_equal(its_params, before)
        train(each, its_params, 3, 5)
    assert_same_optimizer(optimizer, twin)
