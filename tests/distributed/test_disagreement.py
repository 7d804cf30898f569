"""Ranks that would take different steps all get an error, and change nothing."""

import pytest
import torch.distributed as dist

import downslope as ds
from benchmarks.sharding import counting_collectives
from downslope.distributed.sharding import local

from support.helpers import assert_equal
from support.layouts import NAMES, groups_of, line, parameters, spread, take_step
from support.ranks import ON_ONE_WORKER

pytestmark = ON_ONE_WORKER
RECIPE = {"type": "lamb", "backend": "torch", "min_quantized_size": 0}


def sharded(names=NAMES[:2], **options):
    params = parameters(names, lambda _: line())
    return params, ds.build(groups_of(params), RECIPE | options)


def refused(params, optimizer, message, factors=None):
    before = [local(it).clone() for it in params.values()]
    with pytest.raises(ds.StepError, match=message):
        take_step(params, optimizer, 1, factors)
    assert_equal([local(it) for it in params.values()], before)


def other_gradients(mode, clip):
    rank = dist.get_rank()
    params, optimizer = sharded(gradients=mode, clip=clip)
    take_step(params, optimizer, 0)
    refused(params, optimizer, r"has a gradient \(layers.0.router\)", {NAMES[rank]: None})
    refused(params, optimizer, "has a gradient", dict.fromkeys(NAMES * rank))
    take_step(params, optimizer, 2)
    assert [it["step"] for it in optimizer.state.values()] == [2, 2]


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize("mode", ["keep", "release", "compress", "offload"])
def test_gradients_for_other_parameters_or_for_none(two_ranks, mode, clip):
    two_ranks.run(other_gradients, mode, clip)


def other_settings():
    rank = dist.get_rank()
    params, optimizer = sharded()
    take_step(params, optimizer, 0)
    optimizer.state[params[NAMES[1]]]["step"] += rank
    refused(params, optimizer, r"step count \(layers.0.experts.0.weight\)")
    optimizer.state[params[NAMES[1]]]["step"] = "one"
    refused(params, optimizer, "'one'")
    refused(*sharded(type="prodigy", lr=1.0 + rank), r"option \(param_groups\[0\].lr\)")
    refused(*sharded(type="soap", precondition_frequency=2 + rank), "precondition_frequency")
    refused(*sharded(clip=[None, 1.0][rank]), "clip, nonfinite or monitor")
    refused(*sharded(monitor=1 + rank), "clip, nonfinite or monitor")
    refused(*sharded(type=["lamb", "sgd"][rank]), "about the parameters")
    refused(*sharded(NAMES[: 1 + rank]), "about the parameters")


def test_other_counts_options_and_parameters(two_ranks):
    two_ranks.run(other_settings)


def within_one_stage():
    is_odd_one = dist.get_rank() == 3
    run = spread(RECIPE | {"clip": 1.0}, stages=True, experts="plain")
    refused(*run, "has a gradient", {"layers.1.out": None} if is_odd_one else {})
    run = spread(RECIPE | {"clip": 1.0}, experts="sharded")
    refused(*run, "has a gradient", {"layers.1.experts.1.weight": None} if is_odd_one else {})


def test_the_other_stages_and_experts_hear_of_it(four_ranks):
    four_ranks.run(within_one_stage)


def across_stages():
    rank, params = dist.get_rank(), parameters(NAMES[:1])
    optimizer = ds.build(groups_of(params), RECIPE | {"clip": [None, 1.0][rank]})
    optimizer.partition(None)
    refused(params, optimizer, "clip, nonfinite or monitor")
    options = {"gradients": "release", "nonfinite": "skip", "percentile_clipping": 100 - rank}
    optimizer = ds.build(groups_of(params), RECIPE | options)
    optimizer.partition(None)
    refused(params, optimizer, "use gradients: compress")
    params = parameters(NAMES[:3])
    refused(params, ds.zero(groups_of(params), RECIPE), "has a gradient", {NAMES[rank]: None})


def test_stages_and_zero(two_ranks):
    two_ranks.run(across_stages)


def one_collective():
    params, optimizer = sharded(type="adamw")
    take_step(params, optimizer, 0)
    with counting_collectives() as made:
        optimizer.step()
    assert len(made) == 1


def test_the_check_is_one_collective(two_ranks):
    two_ranks.run(one_collective)
