"""Runs the contract over every registered algorithm."""

import inspect

import pytest

import downslope as ds
from downslope.classes import Named

from support.contract import Contract
from support.helpers import KERNEL_TYPES, make_params

CLASSES = {kind.type_name: kind for kind in Named.__subclasses__()}


class TestBuiltIn(Contract):
    @pytest.fixture(params=KERNEL_TYPES)
    def name(self, request):
        return request.param


@pytest.mark.parametrize("name", sorted(CLASSES))
def test_a_class_has_its_recipes_options_and_defaults(name):
    from downslope.algorithms.options import Options

    params = make_params()
    optimizer = getattr(ds, CLASSES[name].__name__)(params)
    assert optimizer.defaults == ds.build(params, name).defaults
    own = set(optimizer.defaults) - set(Options.model_fields)
    fixed = {"decoupled_weight_decay"} if name == "adamw" else set()
    assert own - fixed <= set(inspect.signature(CLASSES[name]).parameters)
