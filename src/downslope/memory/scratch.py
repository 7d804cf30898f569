"""The temporaries of a step: workspaces, staged copies, and what the back ends take."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from downslope.algorithms.base import Factor, Shape, factor_shape, works_on_matrices
from downslope.backends import torch_backend
from downslope.backends.selection import Backends
from downslope.config.groups import GroupConfig
from downslope.distributed.exchange import sending_device, shard_group
from downslope.distributed.factors import SUM_DTYPE, shared_values
from downslope.distributed.sharding import Sharding, local
from downslope.engine.plan import scratch_elements, scratch_limit, share_of, within_limit
from downslope.engine.waves import Demand, Planner, Wave, region_sizes
from downslope.memory.weights import Weight, nbytes
from downslope.state.codecs.half import Stochastic
from downslope.state.layout import Layout
from downslope.state.seed import checksum_bytes
from downslope.state.tensors import is_dense

_PAGE_VALUES = 5
"""About how many values of a page the torch back end holds at a time, beside one for each slot."""
_ENCODING_VALUES = 5
"""The same, while it encodes one slot."""
_INDEX_BYTES = 17
"""For each element of the one shard whose sample is being picked."""
_LBFGS_VECTORS, _LINE_SEARCH_VECTORS = 5, 3
"""Flat copies that torch's LBFGS makes beside its history."""


class _Stack(NamedTuple):
    """Parameters of one group, dtype and shape, which torch code gets as one stack."""

    config: GroupConfig
    layout: Layout
    device: torch.device
    sharding: Sharding | None
    length: int
    sample_bytes: int
    """Of one parameter."""
    home: torch.device

    def bytes_of(self, *shapes: Shape) -> int:
        """Of tensors of these shapes, in the dtype that the maths is done in."""
        return sum(map(math.prod, shapes)) * self.layout.format.compute.itemsize

    def buffers(self, layout: Layout) -> int:
        """The scratch buffers of one parameter."""
        projected = [layout.projected or ()] * len(self.config.algorithm.projected_scratch)
        return self.bytes_of(*[layout.shape] * len(layout.format.scratch), *projected)

    @property
    def has_factors(self) -> bool:
        """Whether kernels sum its rows and columns."""
        shape = self.layout.whole_shape
        if not self.config.algorithm.row_and_column_sums or len(shape) < 2:
            return False
        slots = self.config.algorithm.slots(self.config.options, shape).values()
        # Without a factor, it is not taken for a stack of matrices, such as a convolution's 3 by 3.
        return len(shape) == 2 or any(isinstance(slot, Factor) for slot in slots)

    @property
    def factors(self) -> int:
        """The sums of one parameter, or of this rank's part of it, for each pair of factors."""
        shapes = (factor_shape(self.layout.shape, per) for per in ("row", "column", "matrix"))
        pairs = max(1, len(self.layout.factors) // 2)
        return pairs * self.bytes_of(*shapes) if self.has_factors else 0

    @property
    def in_one_batch(self) -> int:
        """How many of them are stepped at a time, unless they are sharded."""
        size = scratch_elements(self.layout)
        return min(self.length, max(1, scratch_limit(self.device) // max(1, size)))


def _stacks(weights: Sequence[Weight]) -> Iterator[_Stack]:
    alike: dict[Any, list[Weight]] = {}
    for weight in weights:
        param = weight.param
        key = id(weight.config), param.shape, param.dtype, weight.device, Sharding.of(param)
        alike.setdefault(key, []).append(weight)
    for first, *rest in alike.values():
        config, layout, sharding = first.config, first.layout, _sharding(first)
        if layout and (works_on_matrices(config.algorithm) or (sharding and layout.sampled)):
            yield _Stack(
                config, layout, first.device, sharding, 1 + len(rest), _samples(first), first.home
            )


def _sharding(weight: Weight) -> Sharding | None:
    sharding = Sharding.of(weight.param)
    return sharding if sharding and sharding.cuts else None


class Scratch:
    """Predicts the temporaries of one optimizer's steps."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._rehearsed: dict[Any, int] = {}
        self._planner = Planner()
        self.device_buffers = 0
        """The most that collectives have taken on a device where nothing is stepped."""
        self.notes: dict[str, None] = {}
        """What could not be predicted, in order."""

    def of_update(self, weights: Sequence[Weight]) -> int:
        """The most bytes that updating these parameters together takes, as a step's next part."""
        stepped = [weight for weight in weights if weight.layout]
        if any(weight.config.algorithm.wraps for weight in stepped):
            return sum(map(_lbfgs_vectors, stepped))
        stacks = list(_stacks(stepped))
        whole = [stack for stack in stacks if not stack.sharding]
        held, passing = self._sharded([stack for stack in stacks if stack.sharding])
        held += max((it.in_one_batch * it.buffers(it.layout) for it in whole), default=0)
        held += sum(it.length * it.factors for it in whole) + sum(map(_copies, stepped))
        for stack in whole:
            copies = stack.in_one_batch > 1 or _pages_to_device(stack.layout, stack.device)
            passing = max(passing, self._temporaries(stack, stack.in_one_batch, copies))
        return held + max(passing, self._pages(stepped))

    def kept(self, weights: Sequence[Weight]) -> int:
        """The CPU kernels' room for column sums, which stays allocated between steps."""
        from downslope.backends.cpu.scheduling import accumulator_bytes

        launches = Counter[Any]()
        for stack in _stacks(weights):
            shape = stack.layout.shape
            if stack.factors and 0 not in shape and self._backends.name(stack.device) == "cpu":
                launches[stack.layout.format] += stack.length * accumulator_bytes(shape)
        return max(launches.values(), default=0)

    def _demands(self, stack: _Stack) -> Iterator[Demand]:
        """What each of the jobs that a sharded stack is cut into asks of its wave."""
        sharding, layout, torch_stages = stack.sharding, stack.layout, 0
        assert sharding
        ranks, lengths = len(shard_group(sharding).members), [1] * stack.length
        share = share_of(layout, ranks)
        if layout.format.scratch:
            from downslope.memory.rehearsal import most_torch_stages

            torch_stages = self._rehearse(most_torch_stages, stack, layout.of_whole)
            runs = within_limit([share] * stack.length, stack.device, ranks)
            lengths = [len(lengths[run]) for run in runs]
        sums = stack.has_factors * shared_values(sharding, layout.shape) * SUM_DTYPE.itemsize
        scratch = stack.buffers(layout) + stack.factors
        # A prediction for another device takes the mesh to be there too.
        wire = sending_device(sharding, stack.home) if stack.home.type == "cpu" else stack.home
        job = sharding, stack.config.algorithm, layout, stack.device, wire
        for count in lengths:
            yield Demand(*job, count, torch_stages, count * share, count * scratch, count * sums)

    def waves(self, weights: Sequence[Weight]) -> list[Wave]:
        """Those in which the sharded ones among these parameters are updated."""
        stacks = (stack for stack in _stacks(weights) if stack.sharding)
        return Planner().waves([demand for stack in stacks for demand in self._demands(stack)])

    def _sharded(self, stacks: Sequence[_Stack]) -> tuple[int, int]:
        """The room of the waves, and the most that one of them takes beside it."""
        jobs = [(stack, demand) for stack in stacks for demand in self._demands(stack)]
        waves, passing = self._planner.waves([demand for _, demand in jobs]), 0
        for wave in waves:
            members = [(jobs[at][0], it.length) for at, it in wave.demands.items()]
            samples = sum(length * stack.sample_bytes for stack, length in members)
            shards = [math.prod(stack.layout.shape) for stack, _ in members if stack.sample_bytes]
            passing = max(passing, samples + _INDEX_BYTES * max(shards, default=0))
            for at in wave.owners:
                stack = jobs[at][0]
                whole = stack._replace(layout=stack.layout.of_whole or stack.layout)
                passing = max(passing, self._temporaries(whole, wave.owned(at), False))
        regions = region_sizes(it for wave in waves for it in wave.places())
        stepping = {stack.device for stack in stacks}
        apart = sum(size for (_, device, _), size in regions.items() if device not in stepping)
        self.device_buffers = max(self.device_buffers, apart)
        return regions.total() - apart, passing

    def _temporaries(self, stack: _Stack, count: int, copies: bool) -> int:
        if not (count and stack.layout.format.scratch):
            return 0
        from downslope.memory.rehearsal import temporaries  # Fake tensors are slow to import.

        return self._rehearse(temporaries, stack, stack.layout, count, stack.device, copies)

    def _rehearse(self, function: Any, stack: _Stack, layout: Any, *arguments: Any) -> int:
        config = stack.config
        options = repr(vars(config.options) | {"lr": None, "weight_decay": None})
        key = function, config.algorithm, options, layout.shape, layout.format, *arguments
        if key not in self._rehearsed:
            try:
                self._rehearsed[key] = function(config, layout, *arguments)
            except Exception as error:  # An outside algorithm's code may need real values.
                name, cause = config.algorithm.name, type(error).__name__
                note = (
                    f"{name}'s temporaries are left out: it does not run on fake tensors ({cause})."
                )
                self._rehearsed[key], self.notes[note] = 0, None
        return self._rehearsed[key]

    def _pages(self, weights: Sequence[Weight]) -> int:
        """The pages that the torch back end works on, or the paged state in transit to a GPU."""
        alike, paged = Counter[Any](), Counter[torch.device]()
        for weight in weights:
            alike[weight.device, weight.numel] += weight.numel
            paged[weight.device] += weight.paged_bytes
        most = 0
        for weight in weights:
            layout, device = weight.layout, weight.device
            assert layout
            if self._backends.name(device) == "torch":
                values = _PAGE_VALUES + len(layout.format.slots)
                most = max(most, values * _page_bytes(layout, alike[device, weight.numel], device))
            elif _pages_to_device(layout, device):
                from downslope.backends.triton.offload import ELEMENTS_IN_TRANSIT

                in_transit = ELEMENTS_IN_TRANSIT * weight.paged_bytes // max(1, weight.numel)
                most = max(most, min(paged[device], in_transit))
        return most


def _pages_to_device(layout: Layout, device: torch.device) -> bool:
    return layout.page_folder is not None and device.type != "cpu"


def _page_bytes(layout: Layout, elements: int, device: torch.device) -> int:
    page = torch_backend.PAGE if device.type == "cpu" else torch_backend.DEVICE_PAGE
    return min(page, elements) * layout.format.compute.itemsize


def _lbfgs_vectors(weight: Weight) -> int:
    searches = vars(weight.config.options)["line_search_fn"] is not None
    return (_LBFGS_VECTORS + searches * _LINE_SEARCH_VECTORS) * nbytes(weight.param)


def _copies(weight: Weight) -> int:
    """Of a weight and its gradient: staged where kernels cannot walk them, and sampled."""
    assert weight.layout
    own, both = local(weight.param), nbytes(weight.param) + weight.gradient_bytes
    is_staged = not (own.is_contiguous() if weight.layout.ordered else is_dense(own))
    return both * is_staged + (0 if _sharding(weight) else _samples(weight))


def _samples(weight: Weight) -> int:
    """The sampled copies of a weight and its gradient. A shard's samples have its full size."""
    assert weight.layout
    master = sum(nbytes(weight.state[key]) for key in weight.layout.format.weight.keys("p")[1:])
    size, strides = nbytes(weight.param) + weight.gradient_bytes + master, weight.layout.sampled
    return sum(size if _sharding(weight) else size // every for every in set(strides.values()))


def of_allocation(weights: Sequence[Weight]) -> int:
    """How far the first step goes above the whole state, while it makes each entry in turn."""
    most = later = 0
    for weight in reversed(weights):
        if (layout := weight.layout) is None:
            continue
        for _, slot, codec in layout.format.slots:
            if slot.initial:  # It starts as floats, which are then encoded.
                floats = weight.numel * layout.format.compute.itemsize
                pages = _ENCODING_VALUES * _page_bytes(layout, weight.numel, weight.device)
                most = max(most, floats + pages * codec.blocked - later)
        later += weight.state_bytes - weight.paged_bytes
        if isinstance(layout.format.weight, Stochastic):
            most = max(most, checksum_bytes(weight.numel) - later)
    return most
