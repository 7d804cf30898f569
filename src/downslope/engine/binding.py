"""What a binding records of a parameter, beside numbers: its kind and its form."""

from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from downslope.algorithms.base import Algorithm, Shape
from downslope.algorithms.options import PLACES, WIDTHS, Options
from downslope.config.groups import GroupConfig
from downslope.distributed.sharding import Sharding, is_flat, local
from downslope.distributed.state import Placed
from downslope.state.layout import Format, Layout
from downslope.state.tensors import is_dense, is_lazy


class _Reads:
    """Stands for options, and notes which of them are read."""

    __slots__ = ("_names", "_options")

    def __init__(self, options: Options, names: set[str]) -> None:
        self._options, self._names = options, names

    def __getattr__(self, name: str) -> Any:
        fields = vars(self._options)
        self._names.update([name] if name in fields else fields)
        return getattr(self._options, name)


def _deciding_options(config: GroupConfig, shape: Shape) -> list[str]:
    """The options on which it depends what state a parameter of this shape has."""
    algorithm, names = config.algorithm, {"percentile_clipping", *WIDTHS, *PLACES}
    reads, slots = _Reads(config.options, names), algorithm.slots(config.options, shape)
    with suppress(TypeError):  # It may need the real thing.
        if not algorithm.check_shape(reads, shape) and algorithm.slots(reads, shape) == slots:
            return sorted(names)
    return list(vars(config.options))


class Kind(NamedTuple):
    """What the parameters of one launch have in common."""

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
    is_staged: bool
    """Whether kernels cannot walk the weights in step with their state, and work on a copy."""
    shape: Shape | None
    """Set if the algorithm has scratch buffers, which stack the tensors."""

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
        weight = local(param)
        usable = weight.is_contiguous() if layout.ordered else is_dense(weight)
        return cls(
            config.algorithm,
            layout.format,
            tuple(layout.tensors),
            placed.parts["step"].dtype,
            weight.device,
            grad_dtype,
            Sharding.of(param),
            is_flat(param),
            layout.page_folder is not None,
            not usable or is_lazy(weight),
            layout.whole_shape if config.algorithm.scratch else None,
        )


class Form:
    """What parameters of one kind and shape have in common."""

    def __init__(
        self, kind: Kind, kind_number: int, layout: Layout, shape: Shape, config: GroupConfig
    ) -> None:
        self.kind, self.kind_number, self.layout, self.shape = kind, kind_number, layout, shape
        self._deciding = attrgetter(*_deciding_options(config, shape))
        self._values = self._deciding(config.options)

    def suits(self, config: GroupConfig) -> bool:
        """Whether a group's options ask for this state."""
        same_type = config.algorithm is self.kind.algorithm
        return same_type and self._deciding(config.options) == self._values
