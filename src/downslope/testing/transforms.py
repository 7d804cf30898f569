"""What each transform does to any algorithm, worked out from a twin that runs without it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor

from downslope.algorithms.options import TRANSFORMS, transform_names
from downslope.algorithms.registry import ALGORITHMS
from downslope.config.groups import GroupConfig
from downslope.errors import ConfigError
from downslope.optimizer import Optimizer, build
from downslope.testing.gradients import GradientContract
from downslope.testing.problem import clones, give_gradients, params_of, train
from downslope.testing.storage import weights
from downslope.testing.variants import Recipe, fullest, long_steps, variants

_STEPS, _DECAY, _THRESHOLD = 6, 0.3, 1e-4
Start = Callable[..., Optimizer]
"""Builds the optimizer under test, with any further options."""


def _assert_close(found: Any, expected: Any) -> None:
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-14)


def _stepped(optimizer: Optimizer, param: Tensor) -> Tensor:
    """What takes the update: the weights, or the `z` of a schedule-free algorithm."""
    entry = optimizer.state.get(param, {})
    has_z = optimizer.recipe.optimizer.algorithm.modes and "z" in entry and entry["step"]
    return (entry["z"] if has_z else param).detach().clone()


def _step_of_twin(optimizer: Optimizer, step: int, **options: Any) -> list[Tensor]:
    """What a copy with these options would subtract from each tensor in this step."""
    twin = copy.deepcopy(optimizer)
    twin.param_groups[0].update(options)
    before = [_stepped(twin, param) for param in params_of(twin)]
    after = [_stepped(twin, param) for param in train(twin, params_of(twin), 1, step)]
    return [old - new for old, new in zip(before, after, strict=True)]


def _twins(optimizer: Optimizer, *changes: Recipe) -> Iterator[tuple[Tensor, ...]]:
    """Along a run, each tensor that moves: its weights, its gradient, and each twin's step."""
    params, moved = params_of(optimizer), False
    for step in range(_STEPS):
        steps = [_step_of_twin(optimizer, step, **options) for options in changes]
        weights = [param.detach().clone() for param in params]
        for found in zip(weights, give_gradients(params, step), *steps, strict=True):
            if found[2].any():
                moved = True
                yield found
        optimizer.step()
    assert moved, f"no weight moved in {_STEPS} steps"


def _factor(scaled: Tensor, plain: Tensor) -> Tensor:
    """The one number by which they differ."""
    factor = (scaled * plain).sum() / (plain * plain).sum()
    _assert_close(scaled, plain * factor)
    return factor


def _check_cautious(start: Start) -> None:
    for _, g, plain, ours in _twins(start(weight_decay=0.0), {"cautious": False}, {}):
        mask = (plain * g > 0).double()
        _assert_close(ours, plain * mask / mask.mean().clamp(min=1e-3))


def _check_cautious_decay(start: Start) -> None:
    optimizer, counts = start(weight_decay=_DECAY), set[bool]()
    block = optimizer.recipe.optimizer
    changes: list[Recipe] = [{"weight_decay": 0.0}, {"cautious_decay": False}, {}]
    for p, _, plain, decayed, ours in _twins(optimizer, *changes):
        decays = plain * p >= 0
        counts.update(decays.flatten().tolist())
        _assert_close(ours[decays], decayed[decays])
        if block.algorithm.decay_mode(block.options) != "in_update":
            _assert_close(ours[~decays], plain[~decays])
        elif not decays.all():  # A trust ratio may count the decay.
            assert _factor(ours[~decays], plain[~decays]) > 0
    assert counts == {False, True}


def _check_update_clip(start: Start) -> None:
    optimizer = start(weight_decay=0.0, update_clip=_THRESHOLD)
    block, clips = optimizer.recipe.optimizer, [None, 1e30, _THRESHOLD / 2, _THRESHOLD]
    changes: list[Recipe] = [{"update_clip": it} for it in clips]
    # A decoupled decay shows the rate, wherever the rule has put that.
    decays = hasattr(block.options, "weight_decay") and not block.algorithm.modes
    if decays and block.algorithm.decay_mode(block.options) == "decoupled":
        changes.append({"weight_decay": _DECAY})
    for p, _, plain, loose, half, ours, *decayed in _twins(optimizer, *changes):
        _assert_close(loose, plain)
        assert 0 < _factor(ours, plain) < 1
        _assert_close(half, ours / 2)
        for it in decayed:
            _assert_close(ours.square().mean().sqrt(), _THRESHOLD * _factor(it - ours, _DECAY * p))


def _beside_plain(ours: Optimizer, plain: Optimizer) -> Iterator[Tensor]:
    """Step both by the first one's gradients, and give the second one's weights each time."""
    for step in range(_STEPS):
        grads = give_gradients(params_of(ours), step)
        for param, grad in zip(params_of(plain), grads, strict=True):
            param.grad = grad.clone()
        ours.step()
        plain.step()
        yield weights(plain)


def _assert_holds(optimizer: Optimizer, training: Tensor, average: Tensor) -> None:
    _assert_close(weights(optimizer), training)
    with optimizer.eval_weights():
        _assert_close(weights(optimizer), average)


def _check_ema(start: Start) -> None:
    ours, average = start(ema=0.7), None
    for p in _beside_plain(ours, start(ema=False)):
        average = p if average is None else 0.7 * average + 0.3 * p
        _assert_holds(ours, p, average)


def _check_schedule_free(start: Start) -> None:
    ours = start(schedule_free={"momentum": 0.8}, weight_decay=_DECAY)
    plain = start(schedule_free=False, weight_decay=_DECAY)
    most, total, weighted = 0.0, 0.0, torch.zeros_like(weights(ours))
    for z in _beside_plain(ours, plain):
        most = max(most, plain.last_rates[0])
        total, weighted = total + most**2, weighted + most**2 * z
        _assert_holds(ours, 0.8 * weighted / total + 0.2 * z, weighted / total)


class Check(NamedTuple):
    """How to turn a transform on, and to check its maths."""

    value: Any
    maths: Callable[[Start], None]
    averages: bool = False


CHECKS = {
    "cautious": Check(True, _check_cautious),
    "cautious_decay": Check(True, _check_cautious_decay),
    "update_clip": Check(0.3, _check_update_clip),
    "schedule_free": Check(True, _check_schedule_free, averages=True),
    "ema": Check(0.7, _check_ema, averages=True),
}


def _decays_apart(config: GroupConfig) -> bool:
    return hasattr(config.options, "weight_decay") and config.decay_mode != "coupled"


def _first(name: str, suits: Callable[[GroupConfig], bool], what: str) -> Recipe:
    """Options that suit a transform. Without any, the test is skipped."""
    for recipe in (fullest(name), *(it.changed for it in variants(name))):
        with suppress(ConfigError):
            if suits(GroupConfig(recipe, ())):
                return recipe
    pytest.skip(f"{name} lacks {what}")


class TransformContract(GradientContract):
    """The part of the contract that is about transforms."""

    @pytest.fixture(params=TRANSFORMS)
    def transform(self, request: pytest.FixtureRequest) -> str:
        """The option of the transform under test."""
        return str(request.param)

    @pytest.fixture
    def transformed(self, name: str, transform: str) -> Recipe:
        """A recipe with long steps and the transform, if the two go together."""
        if transform not in transform_names(ALGORITHMS[name].options):
            pytest.skip(f"{name} has an option {transform} of its own")
        recipe = fullest(name)
        if transform == "cautious_decay":
            recipe = _first(name, _decays_apart, "a decoupled decay") | {"weight_decay": _DECAY}
        elif CHECKS[transform].averages:
            recipe = _first(name, lambda it: not it.modes, "a form that does not average")
        recipe = recipe | long_steps(name) | {transform: CHECKS[transform].value}
        params = self._params()
        try:
            train(build(params, recipe | {"backend": "torch"}), params, 2)
        except ConfigError as error:
            if "assigns the weights itself" not in str(error):
                raise
            pytest.skip(str(error))
        return recipe | {"backend": self.backend}

    def test_a_transform_does_what_it_says(self, transformed: Recipe, transform: str) -> None:
        algorithm = ALGORITHMS[transformed["type"]]
        params = self._params(algorithm.contract_hints.shapes, torch.float64)

        def start(**options: Any) -> Optimizer:
            known = {k: v for k, v in options.items() if k in algorithm.options.model_fields}
            return build(clones(params), transformed | known)

        CHECKS[transform].maths(start)
