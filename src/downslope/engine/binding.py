"""What a binding records of a parameter, beside numbers: its kind and its form."""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from downslope.algorithms.base import Algorithm, Shape
from downslope.config.groups import GroupConfig
from downslope.distributed.sharding import Sharding, is_flat, local
from downslope.distributed.state import Placed
from downslope.entries import deciding_options, state_needs
from downslope.state.layout import Format, Layout


class Kind(NamedTuple):
    """What the parameters of one launch have in common. It is the same on every rank."""

    algorithm: Algorithm[Any]
    format: Format
    keys: tuple[str, ...]
    """Of the tensors in their state."""
    count_dtype: torch.dtype
    device: torch.device
    grad_dtype: torch.dtype | None
    sharding: Sharding | None
    is_flat: bool
    is_paged: bool
    shape: Shape | None
    """Set if there are scratch buffers, which stack the tensors."""
    is_expert: bool = False
    """Whether other ranks of the stage have other parameters in their place."""

    @classmethod
    def of(
        cls,
        config: GroupConfig,
        param: Tensor,
        layout: Layout,
        placed: Placed,
        grad_dtype: torch.dtype | None,
    ) -> "Kind":
        """The kind of a parameter whose state is in its layout."""
        return cls(
            config.algorithm,
            layout.format,
            tuple(layout.tensors),
            placed.parts["step"].dtype,
            layout.device(local(param)),
            grad_dtype,
            Sharding.of(param),
            is_flat(param),
            layout.page_folder is not None,
            layout.whole_shape if layout.format.scratch else None,
        )


class Form:
    """What parameters of one kind and shape have in common."""

    def __init__(
        self, kind: Kind, kind_number: int, layout: Layout, shape: Shape, config: GroupConfig
    ) -> None:
        self.kind, self.kind_number, self.layout, self.shape = kind, kind_number, layout, shape
        self.deciding_options = frozenset(deciding_options(config, shape))
        self._deciding = attrgetter(*self.deciding_options)
        self._values, self._needs = self._deciding(config.options), state_needs(config, shape)

    def suits(self, config: GroupConfig) -> bool:
        """Whether a group's options ask for this state."""
        return config.algorithm is self.kind.algorithm and (
            self._deciding(config.options) == self._values
            or state_needs(config, self.shape) == self._needs
        )
