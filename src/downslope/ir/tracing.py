"""Runs a rule once on symbolic values, between its codecs and transforms, to record a program."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from downslope.ir.graph import Graph, Level, Program, Value
from downslope.ir.ops import where

# The spaces keep these kernel arguments apart from any name that a rule can use.
SIZES = {"numel": "tensor size", "num_rows": "matrix rows", "num_columns": "matrix columns"}

Flags = tuple[tuple[str, Any], ...]


class State(Protocol):
    """What a rule reads and assigns: `p`, `g`, and each slot and scratch buffer by its name."""

    p: Value
    g: Value
    numel: Value
    """The size of the tensor."""
    num_rows: Value
    """Its last dimension but one."""
    num_columns: Value
    """Its last dimension."""
    resolution: float
    """About how far rounding may move a stored slot's value, as a share of it."""

    def __getattr__(self, name: str) -> Value: ...

    def __setattr__(self, name: str, value: Value) -> None: ...

    def total(self, name: str, value: Value) -> None:
        """Add `value` up over each tensor. Later passes find the sum among their `hp`."""

    def row_sum(self, name: str, value: Value) -> None:
        """Add `value` up along each row. Later passes find the sums in `state`."""

    def column_sum(self, name: str, value: Value) -> None:
        """Add `value` up along each column."""

    def matrix_sum(self, name: str, value: Value) -> None:
        """In a `RowPass` or a `ColumnPass`, add `value` up over each matrix, for later ones."""


class Hyperparameters(Protocol):
    """A rule's view of the options, the pass's values and the sums so far, by name.

    Numbers arrive as `Value`s, and tuples of numbers as tuples of them. Anything else (a bool,
    a string, None) arrives as it is, and selects a kernel.
    """

    def __getattr__(self, name: str) -> Any: ...


class Scaled(NamedTuple):
    """An update with its rate, for a rule that works the rate out itself."""

    update: Value
    lr: Value | float
    decay_lr: Value | None = None
    """The rate of decoupled weight decay, and the unit of `update_clip`, if that is not `lr`."""

    def direction(self) -> Value:
        """The update, with the sign of what will be subtracted from the weights."""
        if not isinstance(self.lr, Value):
            return -self.update if self.lr < 0 else self.update
        return self.update * where(self.lr < 0, -1.0, 1.0)


Rule = Callable[[State, Hyperparameters], Value | Scaled | None]


@dataclass(frozen=True)
class Transform:
    """Maths that serves any rule, traced into the same kernel. One that is off is left out."""

    def weights(self) -> str | None:
        """A slot that the pass reads as `state.p`. Then `moved` must give `p` its real value."""
        return None

    def gradient(self, state: State, hp: Hyperparameters, g: Value) -> Value:
        """The gradient that the rule will see."""
        return g

    def measure(self, state: State, hp: Hyperparameters, step: Scaled) -> None:
        """Take `state.total`s of the rule's own update, which `update` then finds in `hp`.

        That costs a pass before the `Update`, which runs the same rule and stores nothing.
        """

    def update(self, state: State, hp: Hyperparameters, step: Scaled) -> Scaled | None:
        """The update to go on with, or None if this transform has applied it."""
        return step

    def moved(self, state: State, hp: Hyperparameters, before: Value) -> None:
        """Act at the end of a pass that has moved the weights from `before` to `state.p`."""


class Codec(Protocol):
    """How a buffer's values lie in memory."""

    def __hash__(self) -> int: ...

    def load(self, graph: Graph, key: str) -> Value: ...

    def store(self, graph: Graph, key: str, value: Value, noise: Callable[[], Value]) -> None: ...


class Context(NamedTuple):
    """What decides a rule's program, beside its flags."""

    compute: str
    """f32 or f64."""
    gradient: Codec | None
    buffers: tuple[tuple[str, Codec], ...]
    """What the rule may read and assign, and how each is stored."""
    broadcast: tuple[tuple[str, Level], ...]
    """The row and column buffers that it may read."""
    sums: tuple[tuple[str, Level], ...]
    """The methods that fill a row or column buffer, such as `row_sum`."""
    transforms: tuple[Transform, ...]
    returns_update: bool
    resolution: float
    noise: Callable[[Graph], Iterator[Value]]
    relative: tuple[tuple[str, str], ...] = ()
    """The buffers that are coded relative to another, each with that other."""


class _Numbers(NamedTuple):
    """Stands for a tuple of numbers among the flags."""

    length: int


class Values(NamedTuple):
    """Named values, split into kernel arguments and the flags that select a kernel."""

    numbers: dict[str, Any]
    flags: Flags

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Values":
        """Split `values`. Those that no rule could use, such as mappings, are left out."""
        numbers: dict[str, Any] = {}
        flags: list[tuple[str, Any]] = []
        for name, value in values.items():
            if type(value) is float:
                numbers[name] = value
            elif value is None or isinstance(value, _FLAG_TYPES):
                flags.append((name, value))
            elif isinstance(value, _NUMBER_TYPES):
                numbers[name] = value
            elif isinstance(value, tuple) and all(isinstance(x, float | int) for x in value):
                for at, item in enumerate(value):
                    numbers[f"{name}[{at}]"] = item
                flags.append((name, _Numbers(len(value))))
        return cls(numbers, tuple(flags))


_FLAG_TYPES, _NUMBER_TYPES = (bool, str, np.bool_), (float, int, np.number, np.ndarray)


class _Hyperparameters:
    def __init__(self, graph: Graph, flags: Flags) -> None:
        self.__graph, self.__flags = graph, dict(flags)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__flags:
            return self.__graph.argument(name)
        if isinstance(flag := self.__flags[name], _Numbers):
            return tuple(self.__graph.argument(f"{name}[{at}]") for at in range(flag.length))
        return flag


class _State:
    """Loads each buffer when the rule first reads it, and notes what the rule assigns."""

    def __init__(self, graph: Graph, context: Context) -> None:
        vars(self).update(_graph=graph, _context=context, _codecs=dict(context.buffers))
        vars(self).update(_assigned={}, resolution=context.resolution)

    def __getattr__(self, name: str) -> Any:
        graph, context = self._graph, self._context
        if name in self._assigned:
            return self._assigned[name]
        if name in self._codecs:
            if name == "p":
                name = next(filter(None, (it.weights() for it in context.transforms)), name)
            return self._codecs[name].load(graph, name).to(context.compute)
        if level := dict(context.broadcast).get(name):
            return graph.load(name, context.compute, level)
        if level := dict(context.sums).get(name):
            return partial(self._sum, level)
        if name in SIZES:
            return graph.argument(SIZES[name])
        raise self._unknown(name)

    def __setattr__(self, name: str, value: Value) -> None:
        if name not in self._codecs:
            raise self._unknown(name)
        if not isinstance(value, Value):
            value = self._graph.constant(value, self._context.compute)
        self._assigned[name] = value.to(self._context.compute)

    def _unknown(self, name: str) -> AttributeError:
        fixed = ["g"] * ("g" in vars(self)) + [key for key, _ in self._context.broadcast]
        reads = f"read {', '.join(fixed)}, and " * bool(fixed)
        usable = ", ".join(self._codecs)
        return AttributeError(f"this pass can {reads}read or assign {usable}; not {name!r}")

    def _sum(self, level: Level, name: str, value: Value) -> None:
        self._graph.sum_into(name, level, value.to(self._context.compute))

    def total(self, name: str, value: Value) -> None:
        self._graph.reduce(name, "sum", value)


def _scaled(hp: Hyperparameters, update: Any) -> Scaled:
    if not isinstance(update, Value | Scaled):
        raise TypeError(f"the rule of an Update must return the update, not {update!r}")
    return update if isinstance(update, Scaled) else Scaled(update, hp.lr)


def _apply(state: State, hp: Hyperparameters, update: Any, context: Context) -> None:
    step: Scaled | None = _scaled(hp, update)
    for transform in context.transforms:
        step = step and transform.update(state, hp, step)
    if step:
        state.p = state.p - step.update * step.lr


class Traced(NamedTuple):
    """A rule's program, and what the rule did."""

    program: Program
    moves_weights: bool
    returned: bool
    measuring: Program | None = None
    """What must run first, to take the transforms' sums of the update."""


def _run(rule: Rule, flags: Flags, context: Context) -> tuple[Graph, Any, Hyperparameters, Any]:
    graph = Graph()
    state: Any = _State(graph, context)
    hp = _Hyperparameters(graph, flags)
    if context.gradient is not None:
        g = context.gradient.load(graph, "g")
        g = g.to(max(g.dtype, context.compute))
        for transform in context.transforms:
            g = transform.gradient(state, hp, g)
        vars(state)["g"] = g.to(context.compute)
    return graph, state, hp, rule(state, hp)


def _measuring(rule: Rule, flags: Flags, context: Context) -> Program | None:
    transforms = [it for it in context.transforms if type(it).measure is not Transform.measure]
    if not (context.returns_update and transforms):
        return None
    graph, state, hp, result = _run(rule, flags, context)
    graph.forget_results()
    for transform in transforms:
        transform.measure(state, hp, _scaled(hp, result))
    return graph.finish()


@lru_cache(1024)
def trace(rule: Rule, flags: Flags, context: Context) -> Traced:
    """Decode, transform the gradient, run the rule, transform and apply its update, and encode."""
    graph, state, hp, result = _run(rule, flags, context)
    if context.returns_update:
        _apply(state, hp, result, context)
    if "p" in state._assigned:
        before = state._codecs["p"].load(graph, "p").to(context.compute)
        for transform in context.transforms:
            transform.moved(state, hp, before)
    noise, assigned = context.noise(graph), dict(state._assigned)
    for key, other in context.relative:
        if other in assigned:  # Its new codes change what this one's mean, so this one follows.
            assigned.pop(key, None)
            assigned[key] = getattr(state, key)
    for key, value in assigned.items():
        state._codecs[key].store(graph, key, value, noise.__next__)
    moves, returned = "p" in state._assigned, isinstance(result, Value | Scaled)
    return Traced(graph.finish(), moves, returned, _measuring(rule, flags, context))
