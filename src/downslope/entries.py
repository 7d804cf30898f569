"""One parameter's entry in `optimizer.state`: its layout, checking, saving and loading."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from downslope.algorithms.base import Factor, Shape, works_on_matrices
from downslope.algorithms.declared import slots_of
from downslope.algorithms.options import PLACES, WIDTHS, Options, measures_update, transform_names
from downslope.config.groups import Group, GroupConfig, Place, label
from downslope.distributed.sharding import Sharding, is_dtensor, is_flat, local
from downslope.distributed.state import Placed, local_layout
from downslope.errors import StepError
from downslope.state.choice import stored_keys
from downslope.state.conform import StateError, Taking
from downslope.state.layout import WEIGHT_DTYPES, Layout, Spec
from downslope.state.tensors import as_real, check_dense, overlaps_itself


def check_flat(config: GroupConfig) -> str | None:
    """Why a group cannot work on flat shards, as FSDP1 and DeepSpeed cut them."""
    if not config.algorithm.elementwise:
        return f"{config.algorithm.name} is not elementwise: it needs each tensor whole"
    if config.options.percentile_clipping < 100:
        return "percentile clipping needs each tensor's whole norm"
    if transform := measures_update(config.options):
        return f"{transform} needs a sum over each tensor's whole update"
    slots = config.algorithm.slots(config.options, (1,)).values()
    if any(getattr(slot, "every", 1) > 1 for slot in slots):
        return "state for every n-th weight, as with slice_p above 1, needs each tensor whole"
    return None


def checked_layout(config: GroupConfig, param: Tensor, name: str) -> Layout:
    """The parameter's layout, if the algorithm can take it."""
    if torch.nn.parameter.is_lazy(param):
        raise StepError(f"{name} has no shape yet; run a forward pass first")
    if param.dtype not in WEIGHT_DTYPES:
        allowed = ", ".join(str(dtype).removeprefix("torch.") for dtype in WEIGHT_DTYPES)
        raise StepError(f"{name} has dtype {param.dtype}; convert it to one of {allowed}")
    if param.is_complex() and works_on_matrices(config.algorithm):
        message = "works on real matrices; use another algorithm for it"
        raise StepError(f"{name} is complex, and {config.algorithm.name} {message}")
    if problem := config.algorithm.check_shape(config.options, tuple(param.shape)):
        raise StepError(f"{name} has shape {tuple(param.shape)}: {problem}")
    if (sharding := Sharding.of(param)) and (
        any(placement.is_partial() for placement in sharding.placements)
        or sharding.local_shape(param.shape) != local(param).shape
    ):
        raise StepError(
            f"{name} is a DTensor whose placements {sharding.placements} are partial, or do not "
            "give its local shape; redistribute it to Shard and Replicate placements"
        )
    if is_flat(param) and (problem := check_flat(config)):
        flat = f"{name} is a flat shard of FSDP1 or DeepSpeed"
        raise StepError(f"{flat}, but {problem}. Use FSDP2 or downslope.zero")
    shape, algorithm = tuple(param.shape), config.algorithm
    for key, slot in algorithm.slots(config.options, shape).items():
        if isinstance(slot, Factor) and not (
            algorithm.row_and_column_sums and slot == Factor.of(shape, slot.per)
        ):
            remedy = "make it from the parameter's own shape, and set row_and_column_sums = True"
            raise TypeError(f"{algorithm.name}'s Factor {key!r} does not fit {name}; {remedy}")
    layout = local_layout(config.algorithm, config.options, param)
    return layout._replace(on_host=True) if config.on_host else layout


def check_weight(param: Tensor, name: str) -> None:
    """Refuse a parameter whose memory cannot be read and written."""
    if problem := check_dense(local(param)):
        raise StepError(f"{name} {problem}")
    if overlaps_itself(local(param)):
        raise StepError(f"{name} has elements that share memory; clone it first")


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
    check_weight(param, name)
    try:
        algorithm, (at, position) = config.algorithm, place
        index = position + sum(len(it["params"]) for it in groups[:at]) if algorithm.scalars else 0
        placed = Placed(
            algorithm, layout, param, entry, position=position, index=index, stepping=stepping
        )
    except StateError as error:
        remedy = "Correct optimizer.state, or call reset_state()"
        raise StepError(f"the state of {name} is unusable: {error}. {remedy}") from None
    return layout, placed


def state_needs(config: GroupConfig, shape: Shape) -> object:
    """All that a group's options decide about the state of a parameter of this shape."""
    algorithm, options = config.algorithm, config.options
    storage = [getattr(options, name) for name in (*WIDTHS, *PLACES)]
    slots = algorithm.check_shape(options, shape) or slots_of(algorithm, options, shape)
    return storage, options.percentile_clipping < 100, measures_update(options), slots


class _RecordingOptions:
    """A proxy for options that records which of them are read."""

    __slots__ = ("_names", "_options")

    def __init__(self, options: Options, names: set[str]) -> None:
        self._options, self._names = options, names

    def __getattr__(self, name: str) -> Any:
        fields = vars(self._options)
        self._names.update([name] if name in fields else fields)
        return getattr(self._options, name)


def deciding_options(config: GroupConfig, shape: Shape) -> list[str]:
    """The options that `state_needs` reads. Comparing those is quicker than calling it."""
    algorithm, names = config.algorithm, {"percentile_clipping", *WIDTHS, *PLACES}
    names.update(transform_names(type(config.options)))
    reads, slots = _RecordingOptions(config.options, names), algorithm.slots(config.options, shape)
    with suppress(TypeError):  # The algorithm may not accept a proxy.
        if not algorithm.check_shape(reads, shape) and algorithm.slots(reads, shape) == slots:
            return sorted(names)
    return list(vars(config.options))


def _is_full_tensor(saved: Any, part: Tensor) -> bool:
    return type(saved) is Tensor and saved.dtype == part.dtype and not check_dense(saved)


def _has_negatives(values: Tensor) -> bool:
    """The minimum takes no memory, but a NaN hides it."""
    return bool(values.numel() and not values.amin() >= 0 and (values < 0).any())


class Entries:
    """What reports and checkpoints ask of the entries that our own kernels step."""

    def specs(self, config: GroupConfig, param: Tensor, name: str) -> Mapping[str, Spec]:
        """The tensors that a parameter's state will have."""
        return checked_layout(config, param, name).tensors

    def describe(
        self, config: GroupConfig, param: Tensor, name: str, backend: str
    ) -> tuple[str, str]:
        """How a parameter's state is stored, and what steps it."""
        return checked_layout(config, param, name).describe(), backend

    def export_entry(
        self, config: GroupConfig, groups: Sequence[Group], place: Place, entry: Any, convert: bool
    ) -> tuple[dict[str, Any], set[str]]:
        """A parameter's state for a checkpoint, and the keys that its options need but it lacks."""
        entry = conform(config, groups, place, entry)[1].state if convert else dict(entry)
        specs = self.specs(config, groups[place[0]]["params"][place[1]], label(groups, *place))
        return entry, {key for key in specs if entry.get(key) is None}

    def import_entry(
        self,
        config: GroupConfig,
        groups: Sequence[Group],
        place: Place,
        entry: Any,
        pending: Any,
        taking: Taking,
    ) -> dict[str, Any]:
        """Saved state, checked, in which only the keys in `pending` may be missing."""
        param = groups[place[0]]["params"][place[1]]
        layout = checked_layout(config, param, label(groups, *place))
        placed = Placed(config.algorithm, layout, param, entry, position=place[1], taking=taking)
        new = {key for slot in placed.new for key in stored_keys(slot)}
        needed = {key for key, spec in layout.tensors.items() if not spec.optional}
        if missing := (new & needed).difference(pending):
            raise StateError(f"{min(missing)!r} is missing")
        for key, slot, _ in layout.format.slots:
            values = placed.parts.get(key) if slot.holds == "positive" else None
            if is_dtensor(param) and values is not None and _is_full_tensor(entry.get(key), values):
                values = entry[key]  # So that all ranks raise, or none.
            if values is not None and not values.is_meta and _has_negatives(as_real(values)):
                raise StateError(f"{key!r} has negative values")
        kept = {key: x for key, x in placed.state.items() if key not in new or key not in pending}
        if taking != "copy":
            return kept
        return {key: deepcopy(x) if x is entry.get(key) else x for key, x in kept.items()}
