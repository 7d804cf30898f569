"""The examples of docs/distributed.md, on four ranks."""

import ast
import contextlib
import math
import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS, BUILT_IN
from downslope.distributed.collectives import all_gather_objects
from downslope.distributed.sharding import local, whole

from support.helpers import ROOT, assert_equal, code_blocks
from support.ranks import ON_ONE_WORKER

pytestmark = ON_ONE_WORKER
PAGE = "docs/distributed.md"


def state_of(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    entries = [optimizer.state.get(param, {}) for param in params]
    return [local(entry[key]).clone() for entry in entries for key in sorted(entry)]


def definitions(code):
    tree = ast.parse(code)
    tree.body = [it for it in tree.body if not isinstance(it, ast.Assign | ast.Expr)]
    return ast.unparse(tree)


def run_examples(folder, first):
    start, *examples = code_blocks(PAGE)
    names = {}
    exec(start, names)
    names["recipe"] |= {"backend": "torch", "d0": 1e-2}
    for code in examples[:first]:
        exec(definitions(code), names)
    for code in examples[first:]:
        with contextlib.chdir(folder):
            exec(code, names)
            model, optimizer = names["model"], names["optimizer"]
            # The copies of a gradient have one norm, and no two gradients do.
            own = {whole(param.grad).double().norm().item() for param in model.parameters()}
            norm = math.hypot(*set().union(*all_gather_objects(None, own)))
            assert optimizer.last_step.grad_norm == pytest.approx(norm), code
            assert len(set(all_gather_objects(None, optimizer.last_rates))) == 1, code
            state = state_of(optimizer)
            optimizer.reset_state()
            ds.load(optimizer, names["path"])
            assert_equal(state_of(optimizer), state)
        dist.barrier()


@pytest.mark.parametrize(
    "first", [pytest.param(-1, id="last"), pytest.param(0, id="all", marks=pytest.mark.full)]
)
def test_each_layout_has_the_whole_norm_and_resumes(four_ranks, tmp_path, first):
    four_ranks.run(run_examples, tmp_path, first)


def an_undeclared_stage():
    layer = torch.nn.Linear(2, 2)
    stage = PipelineStage(layer, dist.get_rank(), 2, torch.device("cpu"))
    with pytest.warns(UserWarning, match="one stage of a pipeline"):
        ds.build(stage.submod, {"type": "sgd", "clip": 1.0}).step()


def test_a_stage_without_a_partition_warns(two_ranks):
    two_ranks.run(an_undeclared_stage)


def test_the_page_lists_the_algorithms_that_are_not_elementwise():
    table = (ROOT / PAGE).read_text().split("are not elementwise:")[1].split("\n\n")[1]
    expected = {name for name in BUILT_IN if not ALGORITHMS[name].elementwise}
    assert set(re.findall(r"`(\w+)`", table)) == expected
