"""Checks one parameter and its state in full, and records what a kernel needs to know of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from downslope.algorithms.base import Algorithm, Shape, Slots
from downslope.algorithms.options import PLACES, WIDTHS
from downslope.distributed.sharding import Sharding, is_flat, local
from downslope.distributed.state import Placed, local_layout
from downslope.engine.groups import Group, GroupConfig, Place, label
from downslope.errors import StepError
from downslope.state.conform import StateError
from downslope.state.layout import WEIGHT_DTYPES, Format, Layout
from downslope.state.tensors import check_dense, is_dense, is_lazy, overlaps_itself

_storage = attrgetter(*WIDTHS, *PLACES)


def check_flat(config: GroupConfig) -> str | None:
    """Why a group cannot work on pieces of its tensors."""
    if not config.algorithm.elementwise:
        return f"{config.algorithm.name} is not elementwise: it needs each tensor whole"
    if config.options.percentile_clipping < 100:
        return "percentile clipping needs each tensor's whole norm"
    slots = config.algorithm.slots(config.options, (1,)).values()
    if any(getattr(slot, "every", 1) > 1 for slot in slots):
        return "sampled slots need each tensor whole"
    return None


def checked_layout(config: GroupConfig, param: Tensor, name: str) -> Layout:
    """The parameter's layout, if the algorithm can take it."""
    if torch.nn.parameter.is_lazy(param):
        raise StepError(f"{name} has no shape yet; run a forward pass first")
    if param.dtype not in WEIGHT_DTYPES:
        allowed = ", ".join(str(dtype).removeprefix("torch.") for dtype in WEIGHT_DTYPES)
        raise StepError(f"{name} has dtype {param.dtype}; convert it to one of {allowed}")
    if param.is_complex() and config.algorithm.works_on_matrices:
        message = "works on real matrices; use another algorithm for it"
        raise StepError(f"{name} is complex, and {config.algorithm.name} {message}")
    if problem := config.algorithm.check_shape(config.options, tuple(param.shape)):
        raise StepError(f"{name} has shape {tuple(param.shape)}: {problem}")
    if (sharding := Sharding.of(param)) and (
        any(placement.is_partial() for placement in sharding.placements)
        or sharding.local_shape(param.shape) != local(param).shape
    ):
        raise StepError(f"{name} is placed as {sharding.placements}; use Shard and Replicate")
    if is_flat(param) and (problem := check_flat(config)):
        raise StepError(f"{name} is a flat shard, but {problem}. Use FSDP2 or zero")
    return local_layout(config.algorithm, config.options, param)


def conform(
    config: GroupConfig,
    groups: Sequence[Group],
    place: Place,
    entry: Mapping[str, Any],
    *,
    stepping: bool = False,
) -> tuple[Layout, Placed]:
    """A parameter's layout, and its state brought into that layout. Nothing is changed."""
    param, name = groups[place[0]]["params"][place[1]], label(groups, *place)
    layout = checked_layout(config, param, name)
    if problem := check_dense(local(param)):
        raise StepError(f"{name} {problem}")
    if overlaps_itself(local(param)):
        raise StepError(f"{name} has elements that share memory; clone it first")
    try:
        placed = Placed(
            config.algorithm, layout, param, entry, position=place[1], stepping=stepping
        )
    except StateError as error:
        remedy = "Mend it, or call reset_state()"
        raise StepError(f"the state of {name} is unusable: {error}. {remedy}") from None
    return layout, placed


class Requirements(NamedTuple):
    """All that a group's options decide about the state of a parameter of some shape."""

    algorithm: Algorithm[Any]
    storage: tuple[Any, ...]
    has_history: bool
    problem: str | None
    slots: Slots

    @classmethod
    def of(cls, config: GroupConfig, shape: Shape) -> "Requirements":
        """Those of this group, for this shape."""
        algorithm, options = config.algorithm, config.options
        problem = algorithm.check_shape(options, shape)
        slots = {} if problem else algorithm.slots(options, shape)
        return cls(algorithm, _storage(options), options.percentile_clipping < 100, problem, slots)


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


@dataclass(frozen=True, eq=False)
class Form:
    """What parameters of one kind and shape have in common."""

    kind: Kind
    layout: Layout
    shape: Shape
    requirements: Requirements
    compiled: dict[Any, Any] = field(default_factory=dict)
    """The kernels of recent steps, by their stages. All forms of a kind share it."""


class Binding(NamedTuple):
    """What is known of one parameter, for as long as its tensors keep their fingerprints.

    It holds no tensor, so whatever leaves the optimizer is freed.
    """

    form: Form
    entry_keys: tuple[str, ...]
    fingerprints: bytes
    """Of the weight and of each tensor of the state, without their values."""
    grad_digest: int
    """That of a gradient which kernels can read where it lies, or -1 if none has been seen."""
    first_index: int
    """Where a shard's elements start, for the noise of stochastic rounding."""
