"""Finds the temporaries of an algorithm's torch code, by running it on tensors without memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from downslope.algorithms.base import TorchStage
from downslope.config.groups import GroupConfig
from downslope.state.layout import Layout

_STEPS = 1, 2, 3
"""These run every stage, under the options of the algorithm's `all_stages` hint."""
_LAPACK_MATRICES = {"_linalg_eigh": 2, "_linalg_svd": 1}
"""How many matrices of its argument's size an operation takes as a workspace."""


class _Counter(TorchDispatchMode):
    """The most bytes that the results of torch's operations have taken at one time."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.most = 0
        self._live: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        given, made = _storages((args, kwargs)), _storages(result)
        self._live = {key: size for key, size in self._live.items() if not key.expired()}
        self._live |= {key: size for key, size in made.items() if key not in given}
        matrices = _LAPACK_MATRICES.get(func.overloadpacket.__name__)
        workspace = matrices * args[0][(0,) * (args[0].dim() - 2)].nbytes if matrices else 0
        self.most = max(self.most, sum(self._live.values()) + workspace)
        return result


def _storages(values: Any) -> dict[StorageWeakRef, int]:
    storages = (x.untyped_storage() for x in tree_leaves(values) if isinstance(x, Tensor))
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


class _Step:
    """The `Step` of `count` whole tensors of one shape."""

    keeps_gradients = False

    def __init__(
        self, config: GroupConfig, layout: Layout, count: int, device: torch.device, copies: bool
    ) -> None:
        algorithm, like = config.algorithm, {"dtype": layout.format.compute, "device": device}
        self.t, self.shape, self._copies = 1, layout.shape, copies
        self.options = config.options.model_copy(update=algorithm.contract_hints.all_stages)
        self.group, self.scalars = dict(config.initial_state), dict(algorithm.scalars)
        shapes = dict.fromkeys(layout.format.scratch, layout.shape)
        shapes |= dict.fromkeys(algorithm.projected_scratch, layout.projected or ())
        shapes |= {key: layout.tensors[key].shape for key in layout.arrays}
        empty: Callable[..., Tensor] = torch.empty
        self._stacks = {key: empty(count, *shape, **like) for key, shape in shapes.items()}
        self.values: dict[str, Any] = defaultdict(lambda: empty(count, **like))

    def is_new(self, slot: str) -> bool:
        return self.t == 1

    def scratch(self, name: str) -> Tensor:
        return self._stacks[name]

    def read(self, slot: str) -> Tensor:
        return self._stacks[slot].clone() if self._copies else self._stacks[slot]

    def write(self, slot: str, stacked: Tensor) -> None:
        pass


def temporaries(
    config: GroupConfig, layout: Layout, count: int, device: torch.device, copies: bool
) -> int:
    """The most that any `TorchStage` takes for `count` tensors, beside its scratch buffers.

    `copies` says whether reading an `Array` slot makes a copy.
    """
    if device.type != "cpu" and not torch.get_device_module(device).is_available():
        device = torch.device("meta")
    counter = _Counter()
    with FakeTensorMode(allow_non_fake_inputs=True) as fakes:
        step = _Step(config, layout, count, device, copies)
    for stages in _torch_stages(config, step):
        for stage in stages:
            with fakes, torch.autocast("cpu", enabled=False), counter:
                stage.function(step)
    return counter.most


def most_torch_stages(config: GroupConfig, layout: Layout) -> int:
    """How many a step can have."""
    step = _Step(config, layout, 1, torch.device("meta"), copies=False)
    return max(map(len, _torch_stages(config, step)))


def _torch_stages(config: GroupConfig, step: _Step) -> Iterator[list[TorchStage]]:
    for step.t in _STEPS:
        config.algorithm.update_group_state([(step.options, step.group)])
        stages = config.algorithm.stages(step.options, step)
        yield [stage for stage in stages if isinstance(stage, TorchStage)]
