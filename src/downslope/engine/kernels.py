"""Traces and compiles the passes of a step, and checks that each gets the values that it reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from downslope.algorithms.base import (
    Algorithm,
    ColumnPass,
    Factor,
    GlobalReduce,
    Pass,
    ProjectedPass,
    RowPass,
    TorchStage,
    Update,
)
from downslope.backends.launch import Kernel
from downslope.backends.selection import Backends
from downslope.engine.cohorts import Cohorts, PassKey
from downslope.engine.transforms import refuse_without_update, transforms_of
from downslope.ir.graph import Level, Program
from downslope.ir.tracing import Codec, Context, Rule, Traced, Transform, trace
from downslope.state.codecs import base
from downslope.state.codecs.half import float_codec
from downslope.state.codecs.noise import draws
from downslope.transforms.statistics import GRADIENT, GradientSquares, WeightSquares

_LEVELS = {"row": Level.ROW, "column": Level.COLUMN}
_OVER = {RowPass: "row", ColumnPass: "column", ProjectedPass: "projection"}
_MOST_KEPT = 1024


class Compiled(NamedTuple):
    """A pass that is ready to launch."""

    kernel: Kernel
    program: Program
    over: str
    """What it runs over: `element`, `projection`, `row` or `column`."""
    every: int
    measuring: "Compiled | None" = None
    """The pass that comes just before it, with the same values, to sum its update."""


class Kernels(NamedTuple):
    """A `Compiled` for each pass of a step, and None for each other stage."""

    stages: list[Compiled | None]
    factors: dict[str, str]
    """The buffers that have one value per `row`, `column` or `matrix`: slots and scratch."""
    moves_weights: bool


def _trace(
    key: PassKey,
    cohorts: Cohorts,
    factors: dict[str, str],
    clipping: Sequence[Transform],
    eval_weights: bool,
    again: bool,
    last: Sequence[Transform] = (),
) -> tuple[Traced, str]:
    kind, config = cohorts.batch.kind, cohorts.each[0].config
    plain, slots = base.Plain(kind.format.compute), kind.format.slots
    over = _OVER.get(key.type, "element")
    if over == "element":
        every = 1 if kind.sharding and kind.sharding.cuts else key.every
        weight = base.ParamOnly(kind.format.weight) if eval_weights else kind.format.weight
        buffers: dict[str, Codec] = {"p": weight}
        buffers |= {name: codec for name, it, codec in slots if it.every == every and not it.shape}
        buffers |= dict.fromkeys(kind.format.scratch if every == 1 else (), plain)
        buffers |= cohorts.batch.bucket.form.layout.read_in_samples if every > 1 else ()
        broadcast = {name: _LEVELS[per] for name, per in factors.items() if per in _LEVELS}
        sums = {f"{per}_sum": level for per, level in _LEVELS.items()}
    elif over == "projection":
        buffers = {name: codec for name, slot, codec in slots if slot.shape}
        buffers |= dict.fromkeys(kind.algorithm.projected_scratch, plain)
        broadcast, sums = {}, {}
    else:  # Each matrix's values are one row of this pass's tensor.
        buffers = {name: plain for name, per in factors.items() if per == over}
        broadcast = {name: Level.ROW for name, per in factors.items() if per == "matrix"}
        sums = {"matrix_sum": Level.ROW}
    returns_update, swaps = issubclass(key.type, Update), key.rule in (config.modes or ())
    decays = config.decays if key.decays is None else key.decays
    decays = decays and (returns_update or config.decay_mode == "coupled")
    context = Context(
        base.FLOAT_NAMES[kind.format.compute],
        float_codec(kind.grad_dtype) if kind.grad_dtype and over == "element" else None,
        tuple(buffers.items()),
        tuple(broadcast.items()) if key.every == 1 else (),
        tuple(sums.items()) if kind.algorithm.row_and_column_sums and key.every == 1 else (),
        () if swaps else (*transforms_of(config, clipping, decays=decays, again=again), *last),
        returns_update,
        max(
            (it.resolution for name, _, it in slots if name not in config.added_slots), default=0.0
        ),
        draws,
        tuple((name, codec.relative_to) for name, _, codec in slots if codec.relative_to),
    )
    options = [flag for flag in config.values.flags if flag[0] not in key.numbers]
    return trace(key.rule, (*options, *key.flags), context), over


def _compile(
    cohorts: Cohorts,
    clipping: Sequence[Transform],
    backends: Backends,
    eval_weights: bool,
    monitors: bool,
) -> Kernels:
    batch, first = cohorts.batch, cohorts.each[0]
    algorithm, slots = batch.kind.algorithm, batch.kind.algorithm.slots(first.options, first.shape)
    factors: dict[str, str] = {key: it.per for key, it in slots.items() if isinstance(it, Factor)}
    stages: list[Compiled | None] = []
    given: set[str] | None = set()
    traced: list[Traced] = []

    def compiled(program: Program, over: str, every: int) -> Compiled:
        if batch.indexed:
            program = replace(program, indexed=batch.indexed.intersection(program.buffers))
        return Compiled(backends.kernel(program, batch.kind.device), program, over, every)

    for fields, stage in zip(cohorts.signature, first.stages, strict=True):
        if isinstance(stage, GlobalReduce | TorchStage):
            if isinstance(stage, GlobalReduce) and not algorithm.joint:
                raise TypeError(f"{algorithm.name} has a GlobalReduce; set joint = True on it")
            given = None if given is None or stage.gives is None else given.union(stage.gives)
            stages.append(None)
            continue
        key = PassKey(*fields)
        again = any(it.moves_weights for it in traced)
        result, over = _trace(key, cohorts, factors, clipping, eval_weights, again)
        if monitors and key.every == 1 and not batch.indexed:
            is_summed = any(GRADIENT in it.program.reductions for it in traced)
            head = [GradientSquares()] * ("g" in result.program.buffers and not is_summed)
            head_and_clipping, tail = [*head, *clipping], [WeightSquares()]
            result, _ = _trace(key, cohorts, factors, head_and_clipping, eval_weights, again, tail)
        program = result.program
        traced.append(result)
        copies = (name for name, _ in batch.bucket.form.layout.read_in_samples)
        if key.every > 1 and (result.moves_weights or program.stores.keys() & copies):
            raise TypeError("a Sample cannot assign the weights, or a full-size slot")
        if given is not None:
            known = given.union(key.numbers, first.config.values.numbers)
            for name in program.arguments:
                if " " not in name and name not in known:  # The engine's own have spaces.
                    raise missing_value(key.rule, name)
            given.update(program.reductions)
        for name in program.sums:
            per = program.buffers[name].level.name.lower() if over == "element" else "matrix"
            taken = "p", "g", *slots, *batch.kind.keys, *batch.kind.format.scratch
            if name in taken or factors.setdefault(name, per) != per:
                raise TypeError(f"{algorithm.name} sums into {name!r}, which is taken; rename it")
        measuring = compiled(result.measuring, over, 1) if result.measuring else None
        stages.append(compiled(program, over, key.every)._replace(measuring=measuring))
    modes = first.config.modes or ()
    swaps_weights = any(isinstance(it, Pass) and it.rule in modes for it in first.stages)
    if not swaps_weights and not any(isinstance(stage, Update) for stage in first.stages):
        if any(it.moves_weights for it in traced):
            refuse_without_update(first.config)
            declares_mode = type(algorithm).decay_mode is not Algorithm.decay_mode
            if declares_mode and first.config.decays and first.config.decay_mode != "coupled":
                raise TypeError(f"{algorithm.name} has no Update for its weight decay to act on")
        elif any(it.returned for it in traced):
            raise TypeError(f"{algorithm.name} returns an update from a Pass; make that an Update")
    return Kernels(stages, factors, any(it.moves_weights for it in traced))


def missing_value(rule: Rule, name: str) -> AttributeError:
    """The error for a rule that reads a value which does not exist."""
    message = f"{rule.__name__} uses hp.{name}, which nothing supplies"
    return AttributeError(f"{message}; make it an option, or give it to the Pass")


class Compiler:
    """Keeps the kernels of one optimizer's recent steps."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._kept: dict[tuple[Any, ...], Kernels] = {}

    def kernels(
        self,
        cohorts: Cohorts,
        clipping: tuple[Transform, ...],
        *,
        eval_weights: bool = False,
        monitors: bool = False,
    ) -> Kernels:
        """The kernels of a step. With `eval_weights`, they leave master weights as they are.

        With `monitors`, they also give what they can of each tensor's sums of squares.
        """
        batch, config = cohorts.batch, cohorts.each[0].config
        # A stage's function may hold tensors, so it stays out of the key.
        stages = [it[:2] if it[0] in (GlobalReduce, TorchStage) else it for it in cohorts.signature]
        modes = eval_weights, monitors
        key = batch.bucket.form, config.kernel_key, clipping, batch.indexed, modes, *stages
        if (kernels := self._kept.get(key)) is None:
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            kernels = self._kept[key] = _compile(cohorts, clipping, self._backends, *modes)
        return kernels
