"""How a DTensor is cut up. torch's distributed modules are imported only once one is met."""

import sys
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from downslope.state.codecs.base import Shape

Box = tuple[slice, ...]
Coordinate = tuple[int, ...]
"""A rank's place in a device mesh."""


def is_dtensor(value: object) -> bool:
    """Whether a value is a DTensor."""
    return hasattr(value, "_local_tensor")


def local(tensor: Any) -> Any:
    """A DTensor's own part; anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def whole(value: Any) -> Any:
    """A DTensor gathered, which all its ranks must ask for; anything else as it is."""
    if not is_dtensor(value):
        return value
    if local(value).is_cpu and (home := value.device_mesh.device_type) != "cpu":
        value = sharded_like(value, local(value).to(home))  # NCCL cannot send paged state.
    return value.full_tensor()


def fsdp_modules(model: torch.nn.Module) -> list[Any]:
    """The model's parts that `fully_shard` has been applied to, outermost first."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [it for it in model.modules() if isinstance(it, fsdp.FSDPModule)] if fsdp else []


def is_flat(param: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed has flattened the parameter, and given this rank a piece."""
    return any(
        getattr(param, mark, None) for mark in ("_is_flat_param", "_fsdp_flattened", "ds_numel")
    )


def coordinates_along(mesh: Any, dims: Container[int]) -> list[Coordinate]:
    """The ranks that differ from this one only in these dimensions of the mesh."""
    own = enumerate(mesh.get_coordinate())
    return list(product(*(range(mesh.size(at)) if at in dims else [it] for at, it in own)))


@dataclass(frozen=True)
class Sharding:
    """A device mesh, and a placement for each of its dimensions."""

    mesh: Any
    placements: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Sharding | None":
        """A DTensor's sharding, or None for a plain tensor."""
        return cls(tensor.device_mesh, tuple(tensor.placements)) if is_dtensor(tensor) else None

    @cached_property
    def cuts(self) -> list[tuple[int, int]]:
        """Each mesh dimension that shards, with the tensor dimension that it cuts, in order.

        FSDP2 cuts what tensor parallelism has already cut, and marks that as a strided shard.
        """
        cuts = [(at, p) for at, p in enumerate(self.placements) if hasattr(p, "dim")]
        return [
            (at, p.dim) for at, p in sorted(cuts, key=lambda cut: hasattr(cut[1], "split_factor"))
        ]

    @cached_property
    def shard_dims(self) -> tuple[Any, tuple[int, ...]]:
        """The mesh, and its dimensions that shard. Tensors on the same ranks agree in this."""
        return self.mesh, tuple(sorted(at for at, _ in self.cuts))

    @cached_property
    def by_rows(self) -> "Sharding":
        """The sharding over the same ranks that cuts the first dimension only."""
        from torch.distributed.tensor import Shard

        cut = self.shard_dims[1]
        return Sharding(
            self.mesh, tuple(Shard(0) if at in cut else p for at, p in enumerate(self.placements))
        )

    def box(self, shape: Shape, coordinate: Any = None) -> Box:
        """The part of a tensor that a rank holds; by default, this rank."""
        coordinate = coordinate or self.mesh.get_coordinate()
        box = [slice(0, size) for size in shape]
        for at, dim in self.cuts:
            start, stop = box[dim].start, box[dim].stop
            chunk = -(-(stop - start) // self.mesh.size(at))
            first = min(stop, start + chunk * coordinate[at])
            box[dim] = slice(first, min(stop, first + chunk))
        return tuple(box)

    def local_shape(self, shape: Shape, coordinate: Any = None) -> Shape:
        """The shape of that part."""
        return tuple(side.stop - side.start for side in self.box(shape, coordinate))

    def part(self, value: Tensor) -> Tensor:
        """This rank's part of a whole tensor, or of a DTensor however that is cut."""
        own: Tensor = (
            local(value) if Sharding.of(value) == self else whole(value)[self.box(value.shape)]
        )
        return own

    def wrap(self, part: Tensor, shape: Shape) -> Tensor:
        """The DTensor of which `part` is this rank's. Unlike `from_local`, it moves nothing."""
        from torch.distributed.tensor import DTensor
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

        meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), part.dtype)
        return DTensor(part, DTensorSpec(self.mesh, self.placements, meta), requires_grad=False)


def sharded_like(param: Tensor, part: Tensor) -> Tensor:
    """The tensor that is sharded as `param` is, and of which `part` is this rank's."""
    sharding = Sharding.of(param)
    return sharding.wrap(part, param.shape) if sharding else part


def local_gradient(param: Tensor, grad: Any) -> Tensor:
    """This rank's part of a gradient. It may need the other ranks."""
    if sharding := Sharding.of(param):
        if is_dtensor(grad) and Sharding.of(grad) != sharding:  # Partial sums, mostly.
            grad = grad.redistribute(placements=sharding.placements)
        grad = sharding.part(grad)
    part: Tensor = grad.wait() if hasattr(grad, "trigger_wait") else grad
    return part
