"""`downslope.testing` as an outside author uses it: in a project of their own."""

import re

from support.helpers import output_of, start_python

THEIR_TESTS = '''
import downslope as ds
from downslope import rules
from downslope.testing import Contract


class PlainOptions(rules.Options):
    lr: rules.NonNegative = 0.01
    """The learning rate."""
    unused: bool = False


def update(state, hp):
    return state.g


@ds.register_optimizer
class Plain(rules.Algorithm[PlainOptions]):
    name = "plain"
    options = PlainOptions

    def slots(self, options, shape):
        return {}

    def stages(self, options, step):
        return [rules.Update(update)]


class TestPlain(Contract):
    algorithm = "plain"
'''
RUN = """
import sys, downslope
assert "pytest" not in sys.modules
import pytest
left_out = "16- or 8- or float16 or float64 or (with_a_transform and not ema)"
pytest.main(["-q", "--tb=line", "-k", f"not ({left_out})"])
"""


def test_it_finds_just_the_faults_of_an_outside_algorithm(tmp_path):
    (tmp_path / "test_plain.py").write_text(THEIR_TESTS)
    report = output_of(start_python(RUN, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1))
    assert re.findall(r"^(?:FAILED|ERROR) .*?::.*?::(\w+)", report, re.M) == [
        "test_each_option_changes_the_result",
        "test_each_option_is_described",
    ], report
    assert "plain-unused=True changes nothing" in report
    assert int(re.search(r"(\d+) passed", report)[1]) > 20
