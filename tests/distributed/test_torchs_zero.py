"""torch's own ZeroRedundancyOptimizer, around our classes."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import downslope as ds
from downslope.distributed.collectives import all_gather_objects

from support.ranks import ON_ONE_WORKER, feed, make_model

pytestmark = ON_ONE_WORKER


def groups(model):
    """The second has nothing for one of the ranks."""
    first, *rest = model.parameters()
    return [{"params": rest}, {"params": [first], "lr": 0.5}]


def like_one_process(name, options):
    kind = partial(getattr(ds, name), clip=1.0, backend="torch", **options)
    plain, model = make_model(torch.float64), make_model(torch.float64)
    one = kind(groups(plain))
    many = ZeroRedundancyOptimizer(groups(model), kind)
    torch.testing.assert_close(feed(many, model, range(4)), feed(one, plain, range(4)))
    many.consolidate_state_dict(0)
    saved = all_gather_objects(None, many.state_dict() if dist.get_rank() == 0 else None)[0]
    many = ZeroRedundancyOptimizer(groups(model), kind)
    many.load_state_dict(saved)
    torch.testing.assert_close(feed(many, model, range(4, 6)), feed(one, plain, range(4, 6)))
    assert many.optim.last_step.grad_norm == pytest.approx(one.last_step.grad_norm)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Prodigy", {"d0": 1e-2}),
        pytest.param(
            "AdamW",
            {"schedule": {"type": "linear", "steps": 8}, "ema": 0.9},
            marks=pytest.mark.full,
        ),
        pytest.param("ProdigyPlusScheduleFree", {"d0": 1e-2}, marks=pytest.mark.full),
    ],
)
def test_it_steps_and_resumes_as_one_process(two_ranks, name, options):
    two_ranks.run(like_one_process, name, options)


def refusals():
    params = [torch.nn.Parameter(torch.ones(size)) for size in ((9, 9), (3, 3), (3,))]
    with pytest.raises(ds.ConfigError, match=r"into more groups.*downslope\.zero"):
        ZeroRedundancyOptimizer(params, partial(ds.Muon, fallback="adamw"))
    with pytest.raises(ds.ConfigError, match=r"(?s)clip.*downslope\.zero"):
        ZeroRedundancyOptimizer(params, ds.AdamW, clip=1.0)
    with pytest.raises(ds.StepError, match=r"downslope\.zero"):
        ZeroRedundancyOptimizer(params, ds.AdamW, ema=0.9).optim.eval()


def test_what_needs_the_whole_model_is_refused_on_all_ranks(two_ranks):
    two_ranks.run(refusals)
