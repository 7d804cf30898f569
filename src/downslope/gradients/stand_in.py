"""What `.grad` holds once the gradient itself has been freed.

With None there, `clip_grad_norm_` and its kin would do nothing, and say nothing. A stand-in takes
no memory. It serves what autograd, `zero_grad`, GradScaler and DDP ask of it, and refuses the rest.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves

from downslope.distributed.sharding import local, sharded_like
from downslope.errors import StepError
from downslope.gradients.autograd import in_backward

aten = torch.ops.aten
IN_A_TRAINER = "With Trainer, Lightning or Accelerate, build through downslope.integrations"
"""The remedy where the loop is not the user's own."""


class Contents(ABC):
    """What is left of one gradient."""

    mode: str
    remedy: ClassVar[str] = "To read gradients, use torch.autograd.grad"
    is_sum: ClassVar[bool] = False
    """Whether it takes a gradient outside backward too, where a pipeline has FSDP2 add one."""

    def refusal(self, operation: object) -> StepError:
        """The error for code that wants the values."""
        return StepError(
            f"gradients: {self.mode} has freed this gradient, so {operation} cannot use it. To "
            "clip, give clip in the recipe in place of clip_grad_norm_, and find the norm in "
            f"last_step.grad_norm. {self.remedy}; or use gradients: keep. {IN_A_TRAINER}"
        )

    def read(self) -> Tensor:
        """The gradient as an ordinary tensor."""
        raise self.refusal("another optimizer")

    def to(self, device: torch.device, dtype: torch.dtype) -> "Contents":
        """A copy, for a model that is being moved or cast."""
        raise self.refusal("a copy")

    def scale_(self, operation: Callable[..., Any], number: float) -> None:
        """Multiply or divide in place, as a pipeline schedule does by its micro-batches."""
        raise self.refusal(operation)

    def copy_to(self, target: Tensor) -> Tensor:
        """Write the values into another tensor."""
        raise self.refusal(aten.copy_.default)

    @abstractmethod
    def add_(self, other: Tensor) -> None:
        """Take the gradient of a further backward pass."""

    @abstractmethod
    def zero_(self) -> None:
        """Forget all that was added."""

    @abstractmethod
    def unscale(self, found_inf: Tensor, inv_scale: Tensor) -> None:
        """As GradScaler does: multiply, and set `found_inf` if any value is not finite."""


class InDDP(Contents):
    """A gradient that DDP averages, which is held only once.

    It is freed when DDP has copied it into its bucket. When DDP would copy the average back, that
    part of the bucket becomes the gradient.
    """

    def __init__(self, mode: str, held: Tensor | Contents) -> None:
        self.mode = mode
        self._held: Tensor | Contents | None = held
        self._is_averaged = False

    @property
    def held(self) -> Tensor | Contents:
        """The gradient, unless DDP has it."""
        if self._held is None:
            raise StepError("a backward pass failed halfway; call zero_grad() and run it again")
        return self._held

    def read(self) -> Tensor:
        return self.held if isinstance(self.held, Tensor) else self.held.read()

    def to(self, device: torch.device, dtype: torch.dtype) -> Contents:
        moved = copy.copy(self)
        moved._held = self.held.to(device, dtype)
        return moved

    def hand_over(self) -> Tensor:
        """The gradient, for DDP's bucket. Nothing comes back if no rank has added to its own."""
        values = self.read()
        if not self._is_averaged:
            self._held = None
        return values

    def take_back(self, average: Tensor) -> None:
        """The reverse of `hand_over`."""
        self._held, self._is_averaged = average, True

    def add_(self, other: Tensor) -> None:
        self.held.add_(other)
        self._is_averaged = False

    def scale_(self, operation: Callable[..., Any], number: float) -> None:
        if isinstance(held := self.held, Tensor):
            operation(held, number)
        else:
            held.scale_(operation, number)

    def zero_(self) -> None:
        self.held.zero_()

    def unscale(self, found_inf: Tensor, inv_scale: Tensor) -> None:
        _unscale([self.held], found_inf, inv_scale)


def _unscale(grads: Sequence[Any], found_inf: Tensor, inv_scale: Tensor) -> None:
    if whole := [it for it in grads if isinstance(it, Tensor)]:
        torch._amp_foreach_non_finite_check_and_unscale_(whole, found_inf, inv_scale)
    for contents in grads:
        if isinstance(contents, Contents):
            contents.unscale(found_inf, inv_scale)


def _unwrapped(value: Any) -> Any:
    return value.contents if isinstance(value, StandIn) else value


def _refused(name: str) -> Any:
    def method(self: "StandIn", *args: Any, **kwargs: Any) -> NoReturn:
        raise self.contents.refusal(name)

    return method


class StandIn(Tensor):
    """A tensor with a gradient's shape, dtype and device, and its `contents`."""

    contents: Contents
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(
        cls, like: Tensor, contents: Contents, device: torch.device | None = None
    ) -> "StandIn":
        made: StandIn = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device or like.device
        )
        made.contents = contents
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a gradient of shape {tuple(self.shape)}, under gradients: {self.contents.mode}>"

    @property
    def data(self) -> Tensor:
        """Assignment does not reach `__torch_dispatch__`, and would leave the contents in use."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, StandIn):
            raise self.contents.refusal("an assignment to .data")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.contents = value.contents

    # These reach for the memory without `__torch_dispatch__`, and some would crash the process.
    numpy = _refused("numpy")
    tolist = _refused("tolist")
    apply_ = _refused("apply_")
    data_ptr = _refused("data_ptr")
    __dlpack__ = _refused("DLPack")

    def share_memory_(self) -> Self:
        """There is no memory to share, so each process has gradients of its own."""
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        return StandIn(self, self.contents.to(self.device, self.dtype))

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if func is aten.detach.default:
            return StandIn(first, first.contents)
        if func is aten._to_copy.default:
            like = torch.empty_strided(
                first.shape, first.stride(), dtype=first.dtype, device="meta"
            )
            like = func(like, **kwargs | {"device": None})
            device = kwargs.get("device", first.device)
            if like.is_complex() == first.is_complex():
                return StandIn(like, first.contents.to(device, like.dtype), device)
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            return _unscale([*map(_unwrapped, first)], *args[1:])
        if func in (aten.zero_.default, aten._foreach_zero_.default):
            for grad in first if isinstance(first, list) else [first]:
                _unwrapped(grad).zero_()
            return None if isinstance(first, list) else first
        if func in (aten.mul_.Tensor, aten.div_.Tensor) and isinstance(args[1], int | float):
            first.contents.scale_(func, args[1])
            return first
        if func is aten.add_.Tensor and not kwargs and _is_further_gradient(*args):
            first.contents.add_(args[1])
            return first
        ours = [it.contents for it in tree_leaves((args, kwargs)) if type(it) is StandIn]
        if in_backward() and len(ours) == 1:
            (contents,), is_first = ours, isinstance(first, StandIn)
            if func is aten.add_.Tensor and is_first and not kwargs:
                contents.add_(args[1])
                return first
            if isinstance(contents, InDDP) and func is aten.copy_.default and is_first:
                contents.take_back(args[1])
                return first
            if isinstance(contents, InDDP) and func in (aten.copy_.default, aten.mul.out):
                given = [contents.hand_over() if type(it) is StandIn else it for it in args]
                return func(*given, **kwargs)
            if func is aten.mul.out:
                raise StepError(
                    f"with gradients: {contents.mode}, DDP must wrap the model before the first "
                    "backward pass; wrap it earlier, or build a new optimizer afterwards"
                )
        if func is aten.copy_.default and not isinstance(first, StandIn):
            return ours[0].copy_to(first)
        raise ours[0].refusal(func)


def _is_further_gradient(total: Tensor, other: Any) -> bool:
    if not (isinstance(total, StandIn) and total.contents.is_sum and type(other) is Tensor):
        return False
    return other.shape == total.shape and other.dtype == total.dtype


def put_stand_in(param: Tensor, part: Tensor, contents: Contents) -> None:
    """Replace the parameter's gradient, of which `part` is this rank's."""
    param.grad = sharded_like(param, StandIn(part, contents))


def contents_of(param: Tensor) -> Contents | None:
    """What stands in for the parameter's gradient, if anything does."""
    part = local(param.grad)
    return part.contents if isinstance(part, StandIn) else None


def has_whole_gradient(param: Tensor) -> bool:
    """Whether `.grad` is an ordinary gradient."""
    return param.grad is not None and not isinstance(local(param.grad), StandIn)


def readable_gradient(param: Tensor) -> Tensor | None:
    """The gradient, decoded if need be, unless it has been freed."""
    try:
        return contents.read() if (contents := contents_of(param)) else param.grad
    except StepError:
        return None
