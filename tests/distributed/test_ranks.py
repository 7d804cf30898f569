"""The ranks that the other tests share report a failure, and serve the next test after it."""

import pytest
import torch.distributed as dist

from support.ranks import ON_ONE_WORKER

pytestmark = [ON_ONE_WORKER, pytest.mark.full]


def meet(absent=None):
    assert dist.get_rank() != absent, "stayed away"
    dist.barrier()


def test_one_ranks_failure_fails_only_its_own_test(two_ranks):
    with pytest.raises(AssertionError, match=r"(?s)rank 1.*stayed away"):
        two_ranks.run(meet, absent=1)
    two_ranks.run(meet)
