"""Divides a program into the loops that the CPU makes over each block, or each strip of elements.

Each block reduction ends a loop, and what depends on it goes into the next one. All stores and sums
wait for the last loop, so nothing is written before a fast path's conditions are known.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from downslope.ir.graph import BLOCK_REDUCTIONS, Level, Node, Program, float32_terms

_LATENCIES = {"sqrt": 24, "div": 15, "cast": 4, "mul": 3, "load": 0}
"""In cycles, roughly. Other operations take 3 on floats and 1 on integers."""
_MOST_SUMS = 2
"""More get a loop of their own, since each takes a quarter of AVX2's registers."""


class Loop(NamedTuple):
    """One loop over a block, or over a strip if the program has no blocks."""

    per_block: list[int]
    """The block-level nodes to compute before it."""
    per_element: list[int]
    restored: set[int]
    """Those of its elements' nodes that an earlier loop has left on the stack."""
    block_reductions: list[int]
    stores: dict[str, int]
    reductions: list[int]


def loops_of(program: Program, nodes: Mapping[int, Node], *, overlap: bool = False) -> list[Loop]:
    """The loops of the program's own nodes, or of its fast path's.

    If vectors `overlap`, the last loop must not load what it stores. So the first one does that,
    and works out all the new values that it can.
    """
    phases = _phases(nodes)
    stores = {n: i for n, i in program.stores.items() if program.buffers[n].level > Level.BLOCK}
    reductions = [index for _, index in program.reductions.values()]
    if not program.blocked and stores and len(reductions) > _MOST_SUMS:
        return _with_sums_apart(nodes, stores, reductions)
    early = [i for i, it in nodes.items() if overlap and it.op == "load" and it.attr in stores]
    early += [i for i in stores.values() if early and phases[i] == 0]
    last = max([*phases.values(), bool(early)])
    loops, kept = [], set[int]()
    for phase in range(last + 1):
        per_block = [i for i in nodes if phases[i] == phase and nodes[i].level is Level.BLOCK]
        folds = [i for i in nodes if phases[i] == phase + 1 and nodes[i].op in BLOCK_REDUCTIONS]
        results = (stores, reductions) if phase == last else ({}, [])
        roots = [*results[0].values(), *results[1], *early * (phase == 0)]
        roots += _noise(nodes) if 1 == phase < last else []
        needed = needs(nodes, roots + [nodes[index].args[0] for index in folds], kept)
        loops.append(Loop(per_block, needed, kept.intersection(needed), folds, *results))
        # Flags are cheaper to compute again than to keep.
        kept.update(i for i in needed if nodes[i].dtype != "bool" and not _is_view(nodes, i))
    return loops


def _with_sums_apart(
    nodes: Mapping[int, Node], stores: dict[str, int], reductions: list[int]
) -> list[Loop]:
    """The first loop leaves the terms on the stack, before they are widened."""
    terms = {(float32_terms(nodes, index) or (index, 1))[0] for index in reductions}
    adding = needs(nodes, reductions, terms)
    return [
        Loop([], needs(nodes, [*stores.values(), *terms]), set(), [], stores, []),
        Loop([], adding, terms.intersection(adding), [], {}, reductions),
    ]


def needs(
    nodes: Mapping[int, Node], roots: Iterable[int], given: Collection[int] = ()
) -> list[int]:
    """The element-level nodes that `roots` depend on, looking no further than `given` ones.

    Those with the longest chain of work after them come first. That interleaves independent chains,
    which a CPU overlaps only if they are near each other.
    """
    chains = dict.fromkeys(roots, 0)
    for index, node in reversed(list(nodes.items())):
        if index in chains and node.level is Level.ELEMENT and index not in given:
            usual = 3 if node.dtype[0] == "f" else 1
            chains[index] += 0 if _is_view(nodes, index) else _LATENCIES.get(node.op, usual)
            chains |= {arg: max(chains.get(arg, 0), chains[index]) for arg in node.args}
    needed = (index for index in chains if nodes[index].level is Level.ELEMENT)
    return sorted(needed, key=lambda index: (-chains[index], index))


def _noise(nodes: Mapping[int, Node]) -> list[int]:
    """The products that need no load. A second loop only searches, so it has registers for them."""
    free = {index for index, node in nodes.items() if node.level is Level.TENSOR}
    for index, node in nodes.items():
        if node.op not in ("load", *BLOCK_REDUCTIONS) and free.issuperset(node.args):
            free.add(index)
    return [i for i in free if nodes[i].op == "mul"]


def _phases(nodes: Mapping[int, Node]) -> dict[int, int]:
    """For each node, how many loops must have ended before it can be computed."""
    phases: dict[int, int] = {}
    for index, node in nodes.items():
        latest = max((phases[arg] for arg in node.args), default=0)
        phases[index] = latest + (node.op in BLOCK_REDUCTIONS)
    return phases


def _is_view(nodes: Mapping[int, Node], index: int) -> bool:
    """Whether a node has the same bits as its argument."""
    op, args, dtype, *_ = nodes[index]
    return op == "bitcast" or (op == "cast" and nodes[args[0]].dtype == dtype)
