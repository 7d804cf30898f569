"""What every algorithm promises when its gradients are released, compressed or offloaded."""

from collections.abc import Sequence

import pytest
import torch
from torch import Tensor

from downslope.config.groups import GroupConfig
from downslope.gradients import buckets
from downslope.gradients.stand_in import contents_of
from downslope.optimizer import Optimizer, build
from downslope.testing.problem import assert_same_optimizer, clones, params_of
from downslope.testing.storage import StorageContract, Stored, gradients_at
from downslope.testing.variants import Recipe, fullest

may_hold = pytest.mark.filterwarnings("ignore:.*saves no memory for")


def _loss(optimizer: Optimizer, grads: Sequence[Tensor]) -> Tensor:
    """One that has just these gradients."""
    pairs = zip(params_of(optimizer), grads, strict=True)
    return torch.stack([(param * grad.to(param)).sum() for param, grad in pairs]).sum()


class GradientContract(StorageContract):
    """The part of the contract that is about the gradient modes."""

    @pytest.fixture
    def small_buckets(self, monkeypatch: pytest.MonkeyPatch) -> None:
        """Each tensor is stepped alone, as a large one is."""
        monkeypatch.setattr(buckets, "bucket_elements", lambda total: 1)

    def _assert_release_equals_keep(self, recipe: Recipe, dtype: torch.dtype) -> None:
        runs = [self._start(recipe | {"gradients": it}, dtype) for it in ("release", "keep")]
        for optimizer in runs:
            for step in range(4):
                optimizer.backward(_loss(optimizer, gradients_at(step)))
                optimizer.step()
                optimizer.zero_grad()
        assert_same_optimizer(*runs)

    @may_hold
    @pytest.mark.usefixtures("small_buckets")
    def test_release_in_one_pass_equals_keep(self, name: str) -> None:
        self._assert_release_equals_keep(fullest(name) | {"backend": self.backend}, torch.float32)

    @may_hold
    @pytest.mark.usefixtures("small_buckets")
    def test_release_under_a_global_norm_equals_keep(self, stored: Stored) -> None:
        recipe, dtype = stored
        self._assert_release_equals_keep(recipe | {"clip": {"global_norm": 1.0}}, dtype)

    @pytest.mark.usefixtures("small_buckets")
    def test_offload_equals_keep_on_the_cpu(self, stored: Stored) -> None:
        recipe, dtype = stored
        recipe = recipe | {"clip": {"global_norm": 1.0}, "backend": "cpu"}
        ours = self._start(recipe | {"gradients": "offload"}, dtype)
        kept = build(clones(it.cpu() for it in params_of(ours)), recipe)
        for optimizer in (ours, kept):
            for step in range(3):
                for part in range(1 + step % 2):
                    _loss(optimizer, gradients_at(2 * step + part)).backward()
                optimizer.step()
                optimizer.zero_grad()
            optimizer.eval()
        for param, twin in zip(params_of(ours), params_of(kept), strict=True):
            torch.testing.assert_close(param.cpu(), twin, rtol=0, atol=0)
            torch.testing.assert_close(ours.state[param], kept.state[twin], rtol=0, atol=0)

    @may_hold
    @pytest.mark.usefixtures("small_buckets")
    def test_compress_steps_with_its_sum_as_keep_would(self, stored: Stored) -> None:
        recipe, dtype = stored
        ours, kept = (self._start(recipe | {"gradients": it}, dtype) for it in ("compress", "keep"))
        holds = bool(GroupConfig(ours.param_groups[0], ()).holds_gradients)
        for step in range(3):
            parts = [gradients_at(2 * step + part) for part in range(2)]
            for part in parts:
                _loss(ours, part).backward()
            for param, twin, *terms in zip(params_of(ours), params_of(kept), *parts, strict=True):
                contents = contents_of(param)
                assert (contents is None) == (holds or param.numel() < recipe["min_quantized_size"])
                twin.grad_dtype = None
                twin.grad = total = contents.read() if contents else param.grad
                exact = torch.stack(terms).double().sum(0)
                assert total is not None
                assert (total.cpu() - exact).norm() < 0.03 * exact.norm()
            for optimizer in (ours, kept):
                optimizer.step()
                optimizer.zero_grad()
        assert_same_optimizer(ours, kept)
