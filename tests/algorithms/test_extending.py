"""The code of docs/extending.md, held to the same contract as the built-in algorithms."""

import sys
from types import ModuleType

import pytest
import torch

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS
from downslope.rules import GlobalReduce, Pass, TorchStage, Update
from downslope.testing import Contract

from support.helpers import code_blocks, make_params, train, unchanged


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The page as a module in a file, from which the options' docstrings are read."""
    path = tmp_path_factory.mktemp("page") / "adabelief.py"
    path.write_text(code_blocks("docs/extending.md")[0])
    module = sys.modules["adabelief"] = ModuleType("adabelief")
    module.__file__ = str(path)
    exec(compile(path.read_text(), path, "exec"), vars(module))
    yield module
    del ALGORITHMS["adabelief"], sys.modules["adabelief"]


@pytest.mark.usefixtures("page")
class TestAdaBelief(Contract):
    algorithm = "adabelief"


def test_it_matches_another_implementation(page):
    from pytorch_optimizer import AdaBelief

    ours, theirs = make_params(dtype=torch.float64), make_params(dtype=torch.float64)
    train(ds.build(ours, {"type": "adabelief", "weight_decay": 0.1}), ours, 100)
    train(AdaBelief(theirs, weight_decay=0.1, weight_decouple=True), theirs, 100)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["adabelief", "Mine", "mine_8bit", None])
def test_a_name_that_cannot_be_used(page, name):
    with pytest.raises(ds.ConfigError, match="name"):
        ds.register_optimizer(type("Mine", (page.AdaBelief,), {"name": name}))


def moves(state, hp):
    state.exp_avg = state.g
    state.total("size", state.g**2)
    state.p = state.p - state.g


def misspelt(state, hp):
    state.p = state.p * hp.sise


MISTAKES = {
    "cannot branch": [Update(lambda state, hp: state.p if hp.lr else state.g)],
    "not 'exp_avgg'": [Update(lambda state, hp: state.exp_avgg)],
    "not 'g'": [Pass(lambda state, hp: setattr(state, "g", state.p))],
    "hp.rate, which nothing supplies": [Update(lambda state, hp: state.g * hp.rate)],
    "misspelt uses hp.sise": [Pass(moves), Pass(misspelt)],
    "uses hp.sise, which": [Pass(moves), TorchStage(print, gives=("other",)), Pass(misspelt)],
    "hp.sise, which nothing": [Pass(moves), GlobalReduce(print, gives=()), Pass(misspelt)],
    "must return the update": [Update(moves)],
    "make that an Update": [Pass(lambda state, hp: state.g)],
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_in_a_rule_is_named_before_any_write(page, monkeypatch, words):
    monkeypatch.setattr(page.AdaBelief, "stages", lambda *_: MISTAKES[words])
    monkeypatch.setattr(page.AdaBelief, "joint", True)
    params = make_params()
    optimizer = ds.build(params, "adabelief")
    with unchanged(optimizer), pytest.raises((TypeError, AttributeError), match=words):
        train(optimizer, params, 1)


def by_width(state, hp):
    return state.g / hp.width


def test_stages_that_read_the_shape_get_each_parameters_own(page, monkeypatch):
    stages = lambda self, options, step: [Update(by_width, width=step.shape[-1])]  # noqa: E731
    monkeypatch.setattr(page.AdaBelief, "stages", stages)
    params = [torch.zeros(4, width, requires_grad=True) for width in (8, 64, 8)]
    for param in params:
        param.grad = torch.ones_like(param)
    ds.build(params, {"type": "adabelief", "lr": 1}).step()
    assert [param.sum().item() for param in params] == [-4, -4, -4]


@pytest.mark.parametrize(
    ("mode", "words"), [("l2", "expected coupled"), ("in_update", "no Update")]
)
def test_a_decay_that_cannot_act_is_refused(page, monkeypatch, mode, words):
    monkeypatch.setattr(page.AdaBelief, "stages", lambda *_: [Pass(moves)])
    monkeypatch.setattr(page.AdaBelief, "decay_mode", lambda *_: mode)
    params = make_params()
    with pytest.raises(TypeError, match=words):
        train(ds.build(params, {"type": "adabelief", "weight_decay": 0.5}), params, 1)
