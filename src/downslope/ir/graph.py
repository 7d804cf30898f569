"""Records elementwise maths as a small graph, which each back end then runs in its own way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, NoReturn

BLOCK = 256
"""Elements that share one block-level value. A block never crosses a row."""

COMPARISONS = frozenset({"lt", "le", "eq"})
BLOCK_REDUCTIONS = frozenset({"block_max", "block_min"})


class Level(IntEnum):
    """How often a value changes along a tensor."""

    TENSOR = 0
    BLOCK = 1
    ELEMENT = 2
    ROW = 3
    """For buffers only: one value for each row of the tensor's matrices. See `Extent.matrices`."""
    COLUMN = 4
    """For buffers only: one value for each column of each of those matrices."""


class Node(NamedTuple):
    """One operation. `args` are earlier nodes; `dtype` is f32, f64, i32 or bool."""

    op: str
    args: tuple[int, ...]
    dtype: str
    level: Level
    attr: str = ""


def float32_terms(nodes: Mapping[int, Node], index: int) -> tuple[int, int] | None:
    """The float32 node and the power, 1 or 2, of which a node is the exact value, if any."""
    node = nodes[index]
    if node.dtype == "f32":
        return index, 1
    if node.op == "cast" and nodes[node.args[0]].dtype == "f32":
        return node.args[0], 1
    if node.op == "mul" and node.args[0] == node.args[1]:
        root = float32_terms(nodes, node.args[0])
        return (root[0], 2) if root and root[1] == 1 else None
    return None


class Buffer(NamedTuple):
    """Memory of each tensor that a program uses.

    `dtype` is f16, f32, f64, u4, i8, u8, i16 or i32. Two u4 elements share a byte, the first in its
    low half. They need a program with blocks, and rows of even length.
    """

    dtype: str
    level: Level


def bits_of(dtype: str) -> int:
    """The width of a buffer's elements."""
    return int(dtype[1:])


_LOADS_AS = {"f16": "f32", "u4": "i32", "i8": "i32", "u8": "i32", "i16": "i32"}


class FastPath(NamedTuple):
    """Cheaper nodes that give the same results, in a block where all the conditions hold."""

    nodes: dict[int, Node]
    conditions: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """A finished graph. It holds no shape and no hyperparameter value."""

    nodes: dict[int, Node]
    buffers: dict[str, Buffer]
    arguments: tuple[str, ...]
    stores: dict[str, int]
    reductions: dict[str, tuple[str, int]]
    sums: dict[str, int]
    """The row and column buffers that a launch fills, each with the node that it adds up."""
    indexed: frozenset[str] = frozenset()
    """The buffers of which a launch touches only the rows that its `ROW_INDICES` column names."""
    fast_path: FastPath | None = None
    """What its shortcuts allow. A back end is free to ignore it."""

    @property
    def blocked(self) -> bool:
        """Whether the program has block-level values, and so needs to know where rows end."""
        return any(node.level is Level.BLOCK for node in self.nodes.values())

    def text(self) -> str:
        """Everything that decides the machine code."""
        results = self.stores, self.reductions, self.sums
        nodes = self.nodes, self.fast_path
        return repr((nodes, self.buffers, self.arguments, results, sorted(self.indexed)))


class Graph:
    """Collects the operations of one program while a rule runs on `Value`s."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[Node, int] = {}
        self._buffers: dict[str, Buffer] = {}
        self._stores: dict[str, int] = {}
        self._reductions: dict[str, tuple[str, int]] = {}
        self._sums: dict[str, int] = {}

    def add(
        self, op: str, args: Iterable[Value], dtype: str, level: Level, attr: str = ""
    ) -> Value:
        """The value of an operation, which is recorded once however often it is asked for."""
        node = Node(op, tuple(arg.index for arg in args), dtype, level, attr)
        if node not in self._known:
            self._known[node] = len(self.nodes)
            self.nodes.append(node)
        return Value(self, self._known[node])

    def argument(self, name: str) -> Value:
        """A float64 that is given at each launch, for all tensors or for each."""
        return self.add("argument", (), "f64", Level.TENSOR, name)

    def constant(self, number: float, dtype: str) -> Value:
        """A literal. Integers wrap into 32 signed bits."""
        number = (int(number) + 2**31) % 2**32 - 2**31 if dtype == "i32" else float(number)
        return self.add("constant", (), dtype, Level.TENSOR, repr(number))

    def position(self) -> Value:
        """The element's index in its tensor, modulo 2**32."""
        return self.add("position", (), "i32", Level.ELEMENT)

    def load(self, name: str, dtype: str, level: Level = Level.ELEMENT) -> Value:
        """What a buffer held before the launch, widened to 32 bits or more.

        Of a row or column buffer, each element gets the value of its row or column.
        """
        self._buffers[name] = Buffer(dtype, level)
        return self.add("load", (), _LOADS_AS.get(dtype, dtype), min(level, Level.ELEMENT), name)

    def store(self, name: str, dtype: str, value: Value, level: Level = Level.ELEMENT) -> None:
        """Write a buffer. Floats round to nearest and integers keep their low bits."""
        self._buffers[name] = Buffer(dtype, level)
        self._stores[name] = value.to(_LOADS_AS.get(dtype, dtype)).index

    def stored(self, name: str, dtype: str, level: Level = Level.ELEMENT) -> Value:
        """The value last stored in a buffer, before any narrowing, or else what it held."""
        if name in self._stores:
            return Value(self, self._stores[name])
        return self.load(name, dtype, level)

    def reduce(self, name: str, kind: str, value: Value) -> None:
        """Return one float64 per tensor: the `sum`, or the `peak` of non-negative values."""
        self._reductions[name] = kind, (value.to("f64") if kind == "sum" else value).index

    def sum_into(self, name: str, level: Level, value: Value) -> None:
        """Fill a row or column buffer, of the value's type, with the value's sums.

        They are added at float64's precision and rounded once. The program cannot load that buffer.
        """
        self._buffers[name] = Buffer(value.dtype, level)
        self._sums[name] = value.index

    def forget_results(self) -> None:
        """Drop the stores and sums so far, and keep their values for other results."""
        self._stores, self._reductions, self._sums = {}, {}, {}

    def finish(self) -> Program:
        """The program, without whatever no result depends on."""
        nodes, _ = self._live(fast=False)
        fast_path = FastPath(*self._live(fast=True))
        used = {node.attr for node in nodes.values() if node.op == "load"}
        used.update(self._stores, self._sums)
        return Program(
            nodes,
            {name: buffer for name, buffer in self._buffers.items() if name in used},
            tuple(node.attr for node in nodes.values() if node.op == "argument"),
            self._stores,
            self._reductions,
            self._sums,
            fast_path=fast_path if fast_path.conditions else None,
        )

    def _live(self, *, fast: bool) -> tuple[dict[int, Node], tuple[int, ...]]:
        """The nodes that the results need, with all shortcuts taken or none, and the conditions."""
        live = {*self._stores.values(), *(index for _, index in self._reductions.values())}
        live.update(self._sums.values())
        nodes, conditions = dict[int, Node](), set[int]()
        for index in reversed(range(len(self.nodes))):
            if index in live:
                node = self.nodes[index]
                if node.op == "shortcut":  # A cast to its own type only passes a value on.
                    value, cheaper, *required = node.args
                    node = node._replace(op="cast", args=(cheaper if fast else value,))
                    conditions.update(required if fast else ())
                nodes[index] = node
                live.update(node.args, conditions)
        return dict(reversed(nodes.items())), tuple(sorted(conditions))


def apply(op: str, *operands: Value | float, condition: Value | None = None) -> Value:
    """Record `op` on operands brought to one type.

    The operands that vary most decide the type. So arithmetic among hyperparameters stays in
    float64, and its result is rounded once, where it meets the elements.
    """
    values = [operand for operand in operands if isinstance(operand, Value)]
    leading = [] if condition is None else [condition]
    if not values and not leading:
        raise TypeError(f"{op} needs an element or a coefficient; use `math` for plain numbers")
    graph = (values + leading)[0].graph
    level = max(value.level for value in values + leading)
    if values:
        dtype = max(values, key=lambda value: (value.level, value.dtype == "f64")).dtype
    else:
        dtype = "f32" if level > Level.TENSOR else "f64"
    if len({value.dtype[0] for value in values}) > 1:
        raise TypeError(f"{op} mixes {' and '.join(value.dtype for value in values)}")
    args = [x.to(dtype) if isinstance(x, Value) else graph.constant(x, dtype) for x in operands]
    return graph.add(op, leading + args, "bool" if op in COMPARISONS else dtype, level)


class Value:
    """A number inside a rule: an element of a tensor, a coefficient, or a result of those."""

    __slots__ = ("graph", "index")

    def __init__(self, graph: Graph, index: int) -> None:
        self.graph = graph
        self.index = index

    @property
    def dtype(self) -> str:
        """f32, f64, i32 or bool."""
        return self.graph.nodes[self.index].dtype

    @property
    def level(self) -> Level:
        """How often the value changes along a tensor."""
        return self.graph.nodes[self.index].level

    def to(self, dtype: str) -> Value:
        """Convert by value. A float becomes an integer by truncation, and must be in range."""
        return self if dtype == self.dtype else self.graph.add("cast", [self], dtype, self.level)

    def view(self, dtype: str) -> Value:
        """The same 32 bits as f32 or i32."""
        return self.graph.add("bitcast", [self], dtype, self.level)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a rule cannot branch on a number, which is only known when the kernel runs: "
            "use where(), or pass a bool to the Pass"
        )

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("use equal(a, b) to compare numbers in a rule")

    def __add__(self, other: Value | float) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Value | float) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Value | float) -> Value:
        return apply("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Value | float) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return apply("div", other, self)

    def __pow__(self, exponent: int) -> Value:
        if not isinstance(exponent, int) or exponent < 1:
            raise TypeError("a rule takes whole positive powers only; use sqrt() for roots")
        return self if exponent == 1 else self * self ** (exponent - 1)

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __lt__(self, other: Value | float) -> Value:
        return apply("lt", self, other)

    def __le__(self, other: Value | float) -> Value:
        return apply("le", self, other)

    def __gt__(self, other: Value | float) -> Value:
        return apply("lt", other, self)

    def __ge__(self, other: Value | float) -> Value:
        return apply("le", other, self)

    def __and__(self, other: Value | int) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Value | int) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Value | int) -> Value:
        return apply("xor", self, other)

    def __lshift__(self, count: int) -> Value:
        return apply("shl", self, count)

    def __rshift__(self, count: int) -> Value:
        """Shifts zeros in."""
        return apply("shr", self, count)
