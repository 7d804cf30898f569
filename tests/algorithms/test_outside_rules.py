"""Unusual outside algorithms give the right result, or are refused before any write."""

import weakref
from enum import StrEnum
from functools import cached_property

import pytest
import torch

import downslope as ds
from downslope import rules
from downslope.algorithms.registry import ALGORITHMS
from downslope.rules import Array, Factor, GlobalReduce, Pass, TorchStage, Update

from support.helpers import unchanged


class Way(StrEnum):
    PLAIN = "plain"
    DOUBLE = "double"


class OddOptions(rules.Options):
    lr: float = 1.0
    weight_decay: float = 0.0
    way: Way = Way.PLAIN
    factors: tuple[float, ...] = (1.0,)

    @cached_property
    def twice(self):
        return 2 * self.lr


@pytest.fixture
def build():
    """Builds an optimizer of an algorithm with these members, over weights of 1."""

    def make(groups=({},), shape=(2, 3), **members):
        members = {"name": "odd", "options": OddOptions, "slots": lambda *_: {}} | members
        ds.register_optimizer(type("Odd", (rules.Algorithm,), members))
        params = [torch.ones(shape, requires_grad=True) for _ in groups]
        for param in params:
            param.grad = torch.ones(shape)
        pairs = zip(params, groups, strict=True)
        return ds.build([{"params": [param], **group} for param, group in pairs], "odd")

    yield make
    ALGORITHMS.pop("odd", None)


def stepped(optimizer):
    optimizer.step()
    return [group["params"][0].mean().item() for group in optimizer.param_groups]


def scaled(state, hp):
    return state.g * sum(hp.factors) * (2 if hp.way == "double" else 1)


def test_an_enum_and_a_tuples_length_select_the_kernel(build):
    optimizer = build([{}, {"way": "double"}], stages=lambda *_: [Update(scaled)])
    assert stepped(optimizer) == [0, -1]
    optimizer.param_groups[0]["factors"] = 1.0, 4.0
    assert stepped(optimizer) == [-5, -3]


def test_a_cached_property_follows_its_option(build):
    optimizer = build(stages=lambda _, options, step: [Update(scaled, lr=options.twice)])
    optimizer.param_groups[0]["way"] = "plain"
    assert stepped(optimizer) == [-1]
    optimizer.param_groups[0]["lr"] = 3.0
    assert stepped(optimizer) == [-7]


def test_a_stages_decay_replaces_the_options(build):
    stages = lambda *_: iter([Update(scaled, weight_decay=0.5)])  # noqa: E731
    assert stepped(build(stages=stages)) == [-0.5]


def fill(state, hp):
    state.work = state.g


def from_work(state, hp):
    return state.work


def test_a_closure_over_the_step_works_and_keeps_no_gradient(build):
    def stages(self, options, step):
        count = step.read("count") + 1

        def scale(_):
            step.scratch("work").mul_(count)
            step.write("count", count)

        return [Pass(fill), TorchStage(scale, gives=[]), Update(from_work)]

    optimizer = build(stages=stages, scratch=("work",), slots=lambda *_: {"count": Array((1,))})
    assert [stepped(optimizer), stepped(optimizer)] == [[0], [-2]]
    gradient = weakref.ref(optimizer.param_groups[0]["params"][0].grad)
    optimizer.zero_grad()
    assert gradient() is None


def annotate(steps):
    for step in steps:
        step.values.update(note="text", lr=step.options.lr * len(steps))


def test_a_global_reduce_may_leave_any_value(build):
    stages = lambda *_: [GlobalReduce(annotate), Update(scaled)]  # noqa: E731
    assert stepped(build([{}, {"lr": 2.0}], stages=stages, joint=True)) == [-1, -3]


@pytest.mark.parametrize(
    ("slot", "name", "words"),
    [
        (Factor.of((8, 36), "row"), "sums", "does not fit"),
        (Factor.of((8, 4, 3, 3), "column"), "slot", "is taken"),
        (Array((2,)), "slot", "is taken"),
        (Array((2,)), "p", "is taken"),
    ],
)
def test_a_sum_cannot_overrun_a_slot(build, slot, name, words):
    members = {"row_and_column_sums": True, "slots": lambda *_: {"slot": slot}}
    stages = [Pass(lambda state, hp: state.row_sum(name, state.g)), Update(scaled)]
    optimizer = build(shape=(8, 4, 3, 3), stages=lambda *_: stages, **members)
    with unchanged(optimizer), pytest.raises(TypeError, match=words):
        optimizer.step()


def test_options_may_have_the_names_of_our_own_helpers(build):
    class Named(OddOptions):
        transform: str = "dct"
        transforms: int = 2
        measures_update: bool = True

    def rule(state, hp):
        return state.g * hp.transforms * (hp.transform == "dct" and hp.measures_update)

    assert stepped(build(options=Named, stages=lambda *_: [Update(rule)])) == [-1.0]
