"""`build_scheduler`: our schedules and warmups around any torch optimizer."""

import pytest
import torch
from torch.optim import lr_scheduler as torchs

import downslope as ds

from support.helpers import (
    by_torch,
    make_params,
    through_a_file,
)


def warmed(optimizer, milestones=(4, 6)):
    base = ds.build_scheduler(
        {"type": "MultiStepLR", "milestones": milestones}, optimizer=optimizer
    )
    return ds.build_scheduler({"type": "LinearWarmup", "warmup_iters": 3}, base_scheduler=base)


def test_a_warmup_wraps_a_scheduler_and_keeps_a_decay_inside_it():
    assert [0.1, 0.4, 0.7, 1, 0.1, 0.1, 0.01] == by_torch(warmed, 7)  # noqa: SIM300
    assert [0.1, 0.04, 0.07, 0.1] == by_torch(lambda o: warmed(o, [1]), 4)  # noqa: SIM300


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "make",
    [
        warmed,
        lambda o: ds.build_scheduler(
            {"type": "cosine", "warmup": {"steps": 4}}, optimizer=o, total_steps=9
        ),
    ],
)
def test_optimizer_and_scheduler_restore_in_either_order(make, order):
    first, second = ((o := torch.optim.SGD(make_params(), lr=1.0), make(o)) for _ in "ab")
    assert isinstance(first[1], torchs.LRScheduler)
    for step in range(8):
        if step == 2:
            for source, target in list(zip(first, second, strict=True))[::order]:
                target.load_state_dict(through_a_file(source.state_dict()))
        if step >= 2:
            assert second[1].get_last_lr() == first[1].get_last_lr()
        for part in (*first, *second[: 2 * (step >= 2)]):
            part.step()
    assert first[1].get_last_lr()[0] < 0.1


@pytest.mark.parametrize(
    ("config", "missing"),
    [({"type": "LinearWarmup", "warmup_iters": 1}, "base_scheduler"), ("constant", "optimizer")],
)
def test_the_builder_names_what_is_missing(config, missing):
    with pytest.raises(ds.ConfigError, match=f"^{missing}: is missing"):
        ds.build_scheduler(config)
