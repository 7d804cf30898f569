"""What every trainer promises. A subclass supplies `run`, which trains as a user would."""

import math
from dataclasses import dataclass, field

import pytest
import schedulefree
import torch
from torch import nn

import downslope as ds

from support.averages import with_average
from support.helpers import assert_equal

EPOCHS, PER_EPOCH, ACCUMULATION, BATCH = 3, 4, 2, 4
STEPS = EPOCHS * PER_EPOCH
RECIPE = {
    "optimizer": {"type": "adamw", "lr": 0.05, "weight_decay": 0.1},
    "schedule": {"type": "cosine", "warmup": {"epochs": 1, "ratio": 0.25}},
    "clip": {"global_norm": 3.0},
}
FREE = {"type": "schedule_free_adamw", "lr": 0.05, "warmup_steps": 3, "weight_decay": 0.1}
_DATA = torch.randn(
    PER_EPOCH * ACCUMULATION * BATCH, 40, generator=torch.Generator().manual_seed(0)
)
ROWS = [{"x": x, "labels": 4 * x[:2]} for x in _DATA]


def loader():
    return torch.utils.data.DataLoader(ROWS, BATCH)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(40, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, x, labels):
        return {"loss": (self.layers(x).float() - labels).square().mean()}


def loss_of(model):
    with torch.no_grad():
        return sum(model(**batch)["loss"].item() for batch in loader()) / len(loader())


def flat(weights):
    return torch.cat([weights[key].flatten() for key in sorted(weights)])


@dataclass
class Result:
    weights: torch.Tensor = None
    saved: torch.Tensor = None
    """The weights in the checkpoint from after the first epoch."""
    rates: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    losses: list = field(default_factory=list)
    """Evaluated after each epoch."""


def by_hand(make, *, autocast=False, clip=math.inf, factor=lambda step: 1):
    """A plain loop, with nothing of ours in it."""
    model, result = Net(), Result()
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for epoch in range(EPOCHS):
        getattr(optimizer, "train", model.train)()
        for at, batch in enumerate(loader(), 1):
            with torch.autocast("cpu", enabled=autocast):
                loss = model(**batch)["loss"]
            (loss / ACCUMULATION).backward()
            if at % ACCUMULATION == 0:
                result.norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip).item())
                optimizer.step()
                group = optimizer.param_groups[0]
                result.rates.append(group.get("scheduled_lr", group["lr"]))
                scheduler.step()
                optimizer.zero_grad()
        getattr(optimizer, "eval", model.eval)()
        result.losses.append(loss_of(model))
        result.weights = flat(model.state_dict())
        result.saved = result.saved if epoch else result.weights
    return result


def warm_cosine(step):
    if step < PER_EPOCH:
        return 0.25 + 0.75 * step / PER_EPOCH
    return (1 + math.cos(math.pi * (step - PER_EPOCH) / (STEPS - PER_EPOCH))) / 2


class Promises:
    def run(self, recipe, folder, *, bf16=False, resume=False):
        """Train for `EPOCHS`, or go on from the first epoch's checkpoint. Returns a `Result`."""
        raise NotImplementedError

    @pytest.mark.parametrize("bf16", [False, True])
    def test_the_recipe_alone_schedules_and_clips_and_the_logs_are_true(self, tmp_path, bf16):
        expected = by_hand(
            lambda params: torch.optim.AdamW(params, 0.05, weight_decay=0.1),
            autocast=bf16,
            clip=3.0,
            factor=warm_cosine,
        )
        assert min(expected.norms) > 1, "a trainer's own clipping at 1 must show"
        assert max(expected.norms) > 3
        found = self.run(RECIPE, tmp_path, bf16=bf16)
        torch.testing.assert_close(found.weights, expected.weights, rtol=1e-4, atol=1e-5)
        assert found.rates == pytest.approx(expected.rates)
        assert found.norms == pytest.approx(expected.norms, rel=1e-4)

    def test_schedule_free_is_evaluated_saved_and_left_with_evaluation_weights(self, tmp_path):
        options = {key: value for key, value in FREE.items() if key != "type"}
        expected = by_hand(lambda it: schedulefree.AdamWScheduleFree(it, **options))
        found = self.run(FREE, tmp_path)
        torch.testing.assert_close((found.weights, found.saved), (expected.weights, expected.saved))
        assert found.losses == pytest.approx(expected.losses, rel=1e-5)
        assert found.rates == pytest.approx(expected.rates)

    def test_the_moving_average_is_evaluated_saved_and_left_in_the_model(self, tmp_path):
        expected = by_hand(lambda it: with_average(torch.optim.AdamW(it, 0.05), decay=0.8))
        found = self.run({"type": "adamw", "lr": 0.05, "ema": 0.8}, tmp_path)
        ours, theirs = ((it.weights, it.saved) for it in (found, expected))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        assert found.losses == pytest.approx(expected.losses, rel=1e-5)

    @pytest.mark.parametrize("block", [FREE, {"type": "prodigy_8bit", "d0": 1e-3, "ema": 0.8}])
    def test_resume_is_exact(self, tmp_path, block):
        recipe = RECIPE | {"optimizer": block | {"min_quantized_size": 0}}
        whole = self.run(recipe, tmp_path, bf16=True)
        resumed = self.run(recipe, tmp_path, bf16=True, resume=True)
        assert_equal(resumed.weights, whole.weights)
        assert resumed.rates[PER_EPOCH - STEPS :] == whole.rates[PER_EPOCH:]

    def test_evaluations_reach_the_plateau(self, tmp_path):
        plateau = {"threshold": 0.99, "patience": 0, "factor": 0.5}  # Only the first is a gain.
        recipe = RECIPE | {"schedule": {"type": "constant", "plateau": plateau}}
        assert self.run(recipe, tmp_path).rates[::PER_EPOCH] == [0.05, 0.05, 0.025]

    def test_another_accumulation_is_refused(self, tmp_path):
        with pytest.raises(ds.ConfigError, match="accumulation_steps: is 3, but the trainer"):
            self.run(RECIPE | {"accumulation_steps": 3}, tmp_path)
