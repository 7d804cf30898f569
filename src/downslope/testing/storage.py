"""What every algorithm promises at every state width and weight type."""

import itertools
import zlib
from pathlib import Path

import pytest
import torch
from torch import Tensor

from downslope.algorithms.base import Slot
from downslope.algorithms.registry import ALGORITHMS
from downslope.optimizer import Optimizer, build
from downslope.testing.problem import assert_equal, clones, params_of, random_params, through_a_file
from downslope.testing.subject import Subject
from downslope.testing.variants import Recipe, fullest, long_steps

Stored = tuple[Recipe, torch.dtype]

# A square matrix whose rows end in part of a vector, a long vector, and one too small to narrow.
SHAPES = [(42, 42), (300,), (5,)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
FORMS = list(itertools.product([32, 16, 8, 4], DTYPES))
ROUNDINGS = ["stochastic", "kahan", "master", "nearest"]


def in_form(recipe: Recipe, bits: int, dtype: torch.dtype, turn: int) -> Stored:
    """A recipe at this width, with the rounding whose turn it is."""
    storage = {"state_bits": bits, "min_quantized_size": 100, "rounding": ROUNDINGS[turn % 4]}
    return recipe | storage | {"clip": {"global_norm": 10.0}}, dtype


def gradients_at(step: int) -> list[Tensor]:
    """The same gradients whatever the weights are. Every dtype holds them exactly."""
    generator = torch.Generator().manual_seed(step)
    means = random_params(SHAPES, torch.float32, "cpu")
    noisy = (mean.detach() + torch.randn(mean.shape, generator=generator) for mean in means)
    return [(0.2 * grad).bfloat16().half() for grad in noisy]


def feed(optimizer: Optimizer, steps: range) -> Optimizer:
    for step in steps:
        for param, grad in zip(params_of(optimizer), gradients_at(step), strict=True):
            param.grad = grad.to(param)
        optimizer.step()
    return optimizer


def weights(optimizer: Optimizer) -> Tensor:
    return torch.cat([param.detach().double().flatten() for param in params_of(optimizer)])


class StorageContract(Subject):
    """The part of the contract that is about storage."""

    def _start(self, recipe: Recipe, dtype: torch.dtype) -> Optimizer:
        """Small weights that every dtype holds exactly."""
        small = ((param * 0.05).bfloat16().half().to(dtype) for param in self._params(SHAPES))
        return build(clones(small), recipe)

    @pytest.fixture(params=FORMS, ids=lambda form: f"{form[0]}-{form[1]}")
    def stored(self, name: str, request: pytest.FixtureRequest) -> Stored:
        """A recipe and a dtype. The roundings take turns, as they know nothing of algorithms."""
        turn = zlib.crc32(name.encode()) + FORMS.index(request.param) // len(DTYPES)
        recipe = fullest(name) | long_steps(name) | {"backend": self.backend}
        bits, dtype = request.param
        return in_form(recipe, bits, dtype, turn)

    def test_narrow_storage_follows_full_width(self, stored: Stored) -> None:
        recipe, dtype = stored
        first = weights(self._start(recipe, dtype))
        exact = weights(feed(self._start(recipe | {"state_bits": 32}, torch.float32), range(15)))
        runs = [
            feed(self._start(recipe | {"backend": b}, dtype), range(15))
            for b in (self.backend, "torch")
        ]
        allowed = 0.3 if recipe["state_bits"] == 4 else 0.1
        for optimizer in runs:
            assert (weights(optimizer) - exact).norm() < allowed * (exact - first).norm()
        assert (weights(runs[0]) - weights(runs[1])).norm() < 0.03 * (exact - first).norm()

    def test_a_paged_resume_equals_an_unpaged_run(self, stored: Stored, tmp_path: Path) -> None:
        recipe, dtype = stored
        whole = feed(self._start(recipe, dtype), range(6))
        paged = build(clones(params_of(whole)), recipe | {"paged": True, "page_dir": tmp_path})
        paged.load_state_dict(through_a_file(whole.state_dict()))
        assert_equal(paged.state_dict()["state"], whole.state_dict()["state"], check_device=False)
        for optimizer in (whole, paged):
            feed(optimizer, range(6, 12))
        assert_equal(weights(paged), weights(whole))
        assert_equal(paged.state_dict()["state"], whole.state_dict()["state"], check_device=False)

    def test_memory_is_predicted_and_true(self, stored: Stored) -> None:
        optimizer = self._start(*stored)
        on_meta = [torch.nn.Parameter(param.to("meta")) for param in params_of(optimizer)]
        predicted = build(on_meta, stored[0]).memory()
        feed(optimizer, range(2))
        tensors = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
        assert optimizer.memory() == predicted
        assert predicted.total_bytes == sum(t.untyped_storage().nbytes() for t in tensors)

        wide = self._start(stored[0] | {"state_bits": 32}, stored[1]).memory()
        slots = ALGORITHMS[stored[0]["type"]].slots(optimizer.recipe.optimizer.options, SHAPES[0])
        for key, slot in slots.items():
            if isinstance(slot, Slot) and slot.holds != "weights":
                # These take 8 bits in place of 4: a maximum, and a ratio to a wider slot.
                relative_to = slots.get(slot.second_moment or key)
                is_wider = slot.maximum or getattr(relative_to, "min_bits", 0) > 4
                bits = max(stored[0]["state_bits"], slot.min_bits, 8 * is_wider)
                assert predicted[key] <= 1.02 * wide[key] * {32: 1, 16: 0.5, 8: 0.4, 4: 0.25}[bits]
