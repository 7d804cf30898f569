"""What a subclass of the contract chooses: the algorithm, the device and the back end."""

from typing import ClassVar

import pytest
import torch
from torch import Tensor

from downslope.algorithms.registry import ALGORITHMS
from downslope.errors import choices
from downslope.testing.problem import SHAPES, Shapes, random_params


class Subject:
    """The attributes and fixtures that all parts of the contract share."""

    algorithm: ClassVar[str | None] = None
    """The `name` of a registered algorithm. For several, override the fixture `name` instead."""
    device: ClassVar[str] = "cpu"
    """Where the parameters are."""
    backend: ClassVar[str] = "cpu"
    """The back end whose kernels are under test, such as `triton` for a GPU."""

    @pytest.fixture
    def name(self) -> str:
        """The algorithm under test."""
        if self.algorithm not in ALGORITHMS:
            hint = choices(self.algorithm, ALGORITHMS)
            pytest.fail(f"{type(self).__name__}.algorithm is {self.algorithm!r}. {hint}")
        return self.algorithm

    def _params(self, shapes: Shapes = SHAPES, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return random_params(shapes, dtype, self.device)
