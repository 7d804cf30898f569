"""The code of docs/extending.md, held to the same contract as the built-in algorithms."""

import sys
from types import ModuleType

import pytest
import torch

import downslope as ds
from downslope import rules
from downslope.algorithms.registry import ALGORITHMS
from downslope.testing import Contract

from support.helpers import code_blocks, make_params, train, unchanged


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The page as a module in a file, from which the options' docstrings are read."""
    path = tmp_path_factory.mktemp("page") / "ademamix.py"
    path.write_text(code_blocks("docs/extending.md")[0])
    module = sys.modules["ademamix"] = ModuleType("ademamix")
    module.__file__ = str(path)
    exec(compile(path.read_text(), path, "exec"), vars(module))
    yield module
    del ALGORITHMS["ademamix"], sys.modules["ademamix"]


@pytest.mark.usefixtures("page")
class TestAdEMAMix(Contract):
    algorithm = "ademamix"

    @pytest.mark.xfail(strict=True, reason="the page's rule multiplies the weight by a decay of 0")
    def test_a_weight_of_minus_infinity_stays_and_harms_no_other(self, recipe, any_backend):
        super().test_a_weight_of_minus_infinity_stays_and_harms_no_other(recipe, any_backend)


def test_it_matches_another_implementation(page):
    from pytorch_optimizer import AdEMAMix

    ours, theirs = make_params(dtype=torch.float64), make_params(dtype=torch.float64)
    train(ds.build(ours, {"type": "ademamix", "weight_decay": 0.1}), ours, 100)
    train(AdEMAMix(theirs, weight_decay=0.1, weight_decouple=True), theirs, 100)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["ademamix", "Mine", "mine_8bit", None])
def test_a_name_that_cannot_be_used(page, name):
    with pytest.raises(ds.ConfigError, match="name"):
        ds.register_optimizer(type("Mine", (page.AdEMAMix,), {"name": name}))


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda x, k: setattr(x, "p", x.p if k.lr else x.g), "cannot branch"),
        (lambda x, k: setattr(x, "p", x.exp_avgg), "not 'exp_avgg'"),
        (lambda x, k: setattr(x, "g", x.p), "not 'g'"),
        (lambda x, k: setattr(x, "p", x.p * k.rate), "rate, which nothing supplies"),
    ],
)
def test_a_mistake_in_a_rule_is_named_before_any_write(page, monkeypatch, rule, words):
    monkeypatch.setattr(page.AdEMAMix, "stages", lambda *_: [rules.Pass(rule)])
    params = make_params()
    optimizer = ds.build(params, "ademamix")
    with unchanged(optimizer), pytest.raises((TypeError, AttributeError), match=words):
        train(optimizer, params, 1)
