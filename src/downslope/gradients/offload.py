"""`gradients: offload`: gradients go to the host during backward, and the CPU steps there."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from downslope.config.groups import label, members
from downslope.distributed.sharding import local, local_gradient, sharded_like
from downslope.engine.base import Engine
from downslope.engine.gradients import usable_gradient
from downslope.engine.step import Step
from downslope.gradients import buckets
from downslope.gradients.base import HookedMode
from downslope.gradients.host_gradient import HostBuffers, HostGradient, Links
from downslope.gradients.link import Event, Link
from downslope.gradients.stand_in import InDDP, contents_of, put_stand_in
from downslope.gradients.surroundings import ddp_modules
from downslope.interrupts import Uninterrupted


class Offload(HookedMode):
    """The sum on the host stands in `.grad`, so whatever clears that clears the sum.

    The weights on the device are the true ones. Each step brings them to the host a bucket at a
    time, and sends them back: one bucket is stepped while the next comes and the last goes.
    """

    name = "offload"

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        super().__init__(optimizer, engine)
        self._links = Links()
        self._host_buffers = HostBuffers(self._links)
        self._ddps: WeakSet[Any] = WeakSet()

    def attach(self) -> None:
        super().attach()
        trainable = [it for it in self.params() if it.requires_grad and id(it) in self.places]
        self._host_buffers.keep_only(set(map(id, trainable)))
        self._links.set_limit(buckets.in_flight_bytes(sum(local(it).nbytes for it in trainable)))

    def _describe(self) -> str:
        return "They go to host memory during backward."

    def notes(self) -> list[str]:
        return [f"{super().notes()[0]} The state lies on the host, and the CPU steps there."]

    def _memory_warnings(self) -> list[str]:
        return []

    def _is_averaged_now(self, param: Tensor) -> bool:
        """Whether DDP is about to take the gradient. A wrong answer costs only time or memory."""
        if id(param) not in self.in_ddp():
            return False
        self._ddps = self._ddps or WeakSet(ddp_modules([param]))
        return all(ddp.require_backward_grad_sync for ddp in self._ddps)

    def _on_gradient(self, param: Tensor) -> None:
        assert param.grad is not None
        if param.grad.layout is not torch.strided:
            return
        grad = local_gradient(param, param.grad)
        if grad._is_zerotensor():
            return
        held = grad if self._is_averaged_now(param) else self._host_buffers.send(param, grad)
        if isinstance(held, Tensor) or id(param) in self.in_ddp():
            put_stand_in(param, grad, InDDP(self.name, held))
        else:
            put_stand_in(param, grad, held)

    def _sent(self, at: int, position: int, param: Tensor) -> HostGradient | Tensor:
        """The gradient, which leaves now if it was assigned, is sparse or was averaged by DDP."""
        held = contents_of(param) or local_gradient(param, param.grad)
        held = held.held if isinstance(held, InDDP) else held
        if isinstance(held, HostGradient):
            return held
        grad = held if isinstance(held, Tensor) else held.read()
        if grad.layout is not torch.strided:
            return grad.cpu()
        config = self.engine.configs_at_hand(self.groups)[at]
        usable = usable_gradient(local(param), grad, config, label(self.groups, at, position))
        assert isinstance(usable, Tensor)
        return self._host_buffers.send(param, usable)

    def _by_link(self, params: Sequence[Tensor]) -> dict[Link, tuple[list[Tensor], list[Tensor]]]:
        """This rank's weights on each device, and their copies on the host."""
        assert self.engine.host_weights is not None
        pairs: dict[Link, tuple[list[Tensor], list[Tensor]]] = {}
        for param in params:
            weights, copies = pairs.setdefault(self._links[local(param).device], ([], []))
            weights.append(local(param).detach())
            copies.append(self.engine.host_weights[id(param)])
        return pairs

    def _upload(self, step: Step) -> None:
        for link, pair in self._by_link(step.take_updated()).items():
            link.upload(*pair)

    def _update(self, params: list[Tensor], loss_scale: float) -> None:
        engine, groups = self.engine, self.groups
        params = [param for param in params if param.grad is not None]
        agreement = engine.agree(groups, self.state, params)
        if engine.allocates_only(groups, self.state, agreement):
            return
        assert engine.host_weights is not None
        step = engine.begin(groups, self.state, loss_scale, agreement=agreement)
        wanted = set(map(id, params))
        placed = [place for place in members(groups) if id(place[2]) in wanted]
        params, configs = [param for _, _, param in placed], engine.configs_at_hand(groups)
        aliased = engine.host_weights.follow(groups, params)
        parts = buckets.for_offload([(param, configs[at]) for at, _, param in placed], aliased)
        sent = {id(place[2]): self._sent(*place) for place in placed}
        downloads: list[dict[Link, Event]] = [
            {link: link.download(*pair) for link, pair in self._by_link(part).items()}
            for part in parts
        ]
        on_host = {key: x if isinstance(x, Tensor) else x.on_host() for key, x in sent.items()}
        grads = {id(param): sharded_like(param, on_host[id(param)]) for param in params}
        # Even without a norm: this checks every parameter before the first is written.
        step.measure(params, list(grads.values()))
        with Uninterrupted():
            try:
                for part, download in zip(parts, downloads, strict=True):
                    for link, event in download.items():
                        link.wait_for(event)
                    step.apply(part, [grads[id(param)] for param in part])
                    self._upload(step)
                step.end()
                self._upload(step)  # Those that waited for all others, as Prodigy's do.
            finally:
                for link in self._links.values():
                    link.finish_uploads()
