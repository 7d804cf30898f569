"""The classes that are built from the algorithms, and their stub."""

import inspect
import pickle
import pydoc
import re
import shutil
import typing
from pathlib import Path

import pytest

import downslope as ds
from downslope.algorithms.options import Options
from downslope.algorithms.registry import BUILT_IN
from downslope.classes import CLASSES
from downslope.compat.names import TORCH_FLAGS
from downslope.config.parsing import SECTIONS
from downslope.tools.stub import stub

from support.helpers import ROOT, make_params, output_of, start_python

PACKAGE = Path(ds.__file__).parent
OWN_CLASSES = [CLASSES[type(algorithm).__name__] for algorithm in BUILT_IN.values()]


@pytest.mark.parametrize("kind", OWN_CLASSES, ids=lambda kind: kind.type_name)
def test_a_class_has_its_recipes_options_and_defaults(kind):
    params = make_params()
    optimizer = getattr(ds, kind.__name__)(params)
    assert optimizer.defaults == ds.build(params, kind.type_name).defaults
    own = set(optimizer.defaults) - set(Options.model_fields)
    fixed = {"decoupled_weight_decay"} if kind is ds.AdamW else set()
    assert own - fixed <= set(inspect.signature(kind).parameters)
    assert type(pickle.loads(pickle.dumps(optimizer))) is kind


def test_every_shared_key_of_a_recipe_is_a_typed_keyword():
    (shared,) = typing.get_args(typing.get_type_hints(ds.AdamW.__init__)["shared"])
    assert shared.__optional_keys__ == {*SECTIONS, *TORCH_FLAGS, *Options.model_fields}


def test_help_shows_the_arguments_and_the_algorithm():
    text = pydoc.render_doc(ds.Lion, renderer=pydoc.plaintext)
    assert re.search(r"lr: .* = 0.0001", text)
    assert "It replaces `lion_pytorch.Lion`" in text
    assert "- Tuning:" in text


class Mixin(ds.Optimizer):
    def __init__(self, params, recipe):
        super().__init__(params, recipe | {"eps": 0.5})


class Mine(ds.AdamW, Mixin):
    def __init__(self, params, note, **options):
        super().__init__(params, 0.25, **options)
        self.note = note


def test_a_subclass_may_have_its_own_constructor_and_bases():
    optimizer = pickle.loads(pickle.dumps(Mine(make_params(), "note", weight_decay=0.125)))
    assert type(optimizer) is Mine
    group = optimizer.param_groups[0]
    assert (group["lr"], group["weight_decay"], group["eps"]) == (0.25, 0.125, 0.5)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [((), {}), (([], 0.1), {"lr": 0.1}), (([], 0.1, (0.9, 0.9), 0.0, False, False, 1), {})],
)
def test_a_call_that_does_not_fit_names_the_class(args, kwargs):
    with pytest.raises(TypeError, match=r"^Lion\(\)"):
        ds.Lion(*args, **kwargs)


def test_the_stub_is_current():
    assert (PACKAGE / "_classes.pyi").read_text() == stub() + "\n", "run `make docs`"


USER_PROGRAM = """\
import torch

import downslope as ds
from downslope import Muon

model = torch.nn.Linear(2, 2)
optimizer: ds.AdamW = ds.AdamW(model, 1e-3, betas=(0.9, 0.95), clip={"global_norm": 1.0})
optimizer.memory().total_bytes + Muon(model, fallback=None, state_bits=8).memory().total_bytes
ds.AdamW(model, weight_decai=0.1)  # call-arg
ds.AdamW(model, eps="small")  # arg-type
ds.AdamW(model, state_bits=7)  # arg-type
ds.LBFGS(model, state_bits=8)  # call-arg
ds.AdamV(model)  # attr-defined
"""


def test_mypy_sees_the_signatures(tmp_path):
    (tmp_path / "user.py").write_text(USER_PROGRAM)
    # In the project's folder, it has strict settings and a warm cache.
    code = "import sys, mypy.api; print(mypy.api.run(sys.argv[1:])[0])"
    report = output_of(start_python(code, tmp_path / "user.py", cwd=ROOT, MYPYPATH=PACKAGE.parent))
    found = re.findall(r"user\.py:(\d+): error: .*\[([\w-]+)\]", report)
    lines = enumerate(USER_PROGRAM.splitlines(), 1)
    assert found == [(str(at), line.split("# ")[1]) for at, line in lines if "#" in line], report


NEW_FILE = '''\
from downslope.algorithms.base import Algorithm, Slot, Update
from downslope.algorithms.options import Beta, DecoupledDecay, Options, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.ir.ops import ema, sign


class NewcomerOptions(Options):
    lr: Rate = 1e-3
    momentum: Beta = 0.9
    """Decay of the mean."""
    weight_decay: DecoupledDecay = 0.0


def update(state, hp):
    state.exp_avg = ema(state.exp_avg, state.g, hp.momentum)
    return sign(state.exp_avg)


@register_optimizer
class Newcomer(Algorithm[NewcomerOptions]):
    """Steps along the sign of the mean gradient."""

    name = "newcomer"
    options = NewcomerOptions

    def slots(self, options, shape):
        return {"exp_avg": Slot()}

    def stages(self, options, step):
        return [Update(update)]
'''
WITH_THE_NEW_FILE = """
import inspect, sys, pytest
from downslope import *
from downslope.tools import reference, stub

assert list(inspect.signature(Newcomer).parameters)[1:4] == ["lr", "momentum", "weight_decay"]
assert "class Newcomer(Named)" in stub.stub()
assert "| `momentum` | `0.9` |" in reference.page().partition("## newcomer")[2].partition("##")[0]
pytest.main(["-q", "-rA", "--tb=no", "-p", "no:cacheprovider", *sys.argv[1:]])
"""


def test_one_new_file_gives_a_class_an_entry_and_tests(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "downslope")
    (tmp_path / "downslope/algorithms/newcomer.py").write_text(NEW_FILE)
    files = [__file__, *(f"tests/algorithms/test_{it}.py" for it in ("contract", "references"))]
    chosen = "newcomer and (each_option or resume_is_exact or defaults or has_a_reference)"
    process = start_python(WITH_THE_NEW_FILE, *files, "-k", chosen, cwd=ROOT, PYTHONPATH=tmp_path)
    report = output_of(process)
    assert re.findall(r"^FAILED .*::(\S+)", report, re.M) == [
        "test_an_algorithm_has_a_reference[newcomer]"
    ], report
    assert "1 failed, 5 passed" in report
