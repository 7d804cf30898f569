"""A gradient that lies in host memory."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from downslope.gradients.link import Event, Link
from downslope.gradients.stand_in import Contents
from downslope.state.paging import host_tensor
from downslope.state.tensors import ordinary_tensors


class Links(dict[torch.device, Link]):
    """One optimizer's link to each device."""

    limit = 0

    def __missing__(self, device: torch.device) -> Link:
        return self.setdefault(device, Link(device, self.limit))

    def set_limit(self, limit: int) -> None:
        """The bytes of gradients that may be on their way from each device."""
        self.limit = limit
        for link in self.values():
            link.limit = limit


def _host_buffer_for(grad: Tensor) -> Tensor:
    with ordinary_tensors():
        return host_tensor(torch.empty_like(grad, device="meta"), grad.device)


class HostGradient(Contents):
    """One parameter's gradients since `zero_grad`, summed in their own dtype."""

    mode, is_sum = "offload", True

    def __init__(self, first: Tensor, links: Links, buffer: Tensor) -> None:
        self._links, self._device, self._host = links, first.device, buffer
        self._arrival: Event = links[first.device].send(first, buffer)
        """None while the sum is zero."""

    def on_host(self) -> Tensor:
        """The sum itself, once it has arrived."""
        self._links[self._device].finish_gradients()
        return self._host.zero_() if self._arrival is None else self._host

    def read(self) -> Tensor:
        return self.on_host().to(self._device, copy=True)

    def add_(self, other: Tensor) -> None:
        if other._is_zerotensor():
            return
        link, host = self._links[self._device], self._host
        if other.layout is not torch.strided or other.dtype != host.dtype:
            self._arrival = link.send(self.read().add_(other), host)
            return
        # A later node of the pass may overwrite `other`, before a side stream has read it.
        own = torch.empty_like(host, device=self._device).copy_(other)
        self._arrival = link.send(own, host, adding_to=self._arrival)

    def to(self, device: torch.device, dtype: torch.dtype) -> Contents:
        moved = self.on_host().to(device, dtype, copy=True)
        return HostGradient(moved, self._links, _host_buffer_for(moved))

    def scale_(self, operation: Callable[..., Any], number: float) -> None:
        operation(self.on_host(), number)

    def zero_(self) -> None:
        self._arrival = None

    def unscale(self, found_inf: Tensor, inv_scale: Tensor) -> None:
        found = found_inf.to("cpu", copy=True)
        torch._amp_foreach_non_finite_check_and_unscale_([self.on_host()], found, inv_scale.cpu())
        found_inf.copy_(found)


class HostBuffers:
    """The host memory of each parameter's gradient. Pinning is slow, so it serves every step."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._buffers: dict[int, tuple[object, Tensor, weakref.ref[HostGradient]]] = {}

    def send(self, param: Tensor, grad: Tensor) -> HostGradient:
        """Start a new sum. An earlier one that somebody still holds keeps its memory."""
        layout = grad.shape, grad.stride(), grad.dtype, grad.device
        known = self._buffers.get(id(param))
        is_free = known is not None and known[0] == layout and known[2]() is None
        buffer = known[1] if known and is_free else _host_buffer_for(grad)
        sent = HostGradient(grad, self._links, buffer)
        self._buffers[id(param)] = layout, buffer, weakref.ref(sent)
        return sent

    def keep_only(self, keys: set[int]) -> None:
        """Forget all parameters but those with these `id`s."""
        self._buffers = {key: buffer for key, buffer in self._buffers.items() if key in keys}
