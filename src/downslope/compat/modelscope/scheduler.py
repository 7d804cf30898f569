"""ModelScope's `lr_scheduler` block: a torch class with its arguments, a strategy and a warmup."""

from collections.abc import Mapping
from typing import Any, Literal

from downslope.algorithms.options import NonNegative
from downslope.compat.builder import RecipeBuilder
from downslope.compat.modelscope.hooks import Hook, Options
from downslope.errors import Path, squeezed
from downslope.schedules.base import Share
from downslope.schedules.modelscope import ModelScope
from downslope.validation import Block

_HOOK = Hook(
    "lr_scheduler",
    keys=("lr_strategy", "by_epoch", "warmup", "metric_key"),
    adding=("PlateauLrSchedulerHook",),
    replacing=("LrSchedulerHook", "NoneLrSchedulerHook"),
)
_CLOSED_FORM = ("onecyclelr", "cycliclr", "lambdalr", "constant")
"""Schedules that never read the last rate, and so lose nothing in ModelScope's warmup."""
_BY_NAME = (
    "has the form {name, warmup_proportion}, which only the trainers of some ModelScope models "
    "read, and we do not. In a native recipe, write a schedule such as {type: linear, warmup: "
    "{share: 0.1}}, with warmup_proportion as the share"
)


class _Stepping(Block):
    lr_strategy: Literal["by_epoch", "by_step", "no"] = "by_epoch"
    by_epoch: bool | None = None
    metric_key: str | None = None


class _Warmup(Block):
    type: Literal["ConstantWarmup", "LinearWarmup", "ExponentialWarmup"]
    warmup_iters: NonNegative
    warmup_ratio: Share = 0.1


def _strategy(given: _Stepping, options: Options, builder: RecipeBuilder) -> str:
    if options.hook == "NoneLrSchedulerHook":
        return "no"
    if given.by_epoch is None:
        return given.lr_strategy
    strategy = "by_epoch" if given.by_epoch else "by_step"
    if "lr_strategy" in options.origins and strategy != given.lr_strategy:
        builder.note(options.origins["lr_strategy"], "is not used: as in ModelScope, by_epoch wins")
    return strategy


def _may_decay_before(block: Mapping[str, Any], tick: float) -> bool:
    """Whether ModelScope's warmup could lose a decay, as it resets the rate at every tick."""
    ticks = block.get("milestones", [block.get("step_size", 1)])
    if squeezed(str(block.get("type"))) in _CLOSED_FORM or not isinstance(ticks, list | tuple):
        return False
    return any(not isinstance(at, int | float) or at < tick for at in ticks)


def _warmup(block: Mapping[str, Any], options: Options, builder: RecipeBuilder) -> dict[str, Any]:
    if (data := options.values.get("warmup")) is None:
        return {}
    path = options.origins["warmup"]
    if options.hook == "NoneLrSchedulerHook":
        builder.note(path, "is not used: as in ModelScope, this hook leaves the scheduler alone")
        return {}
    given = builder.read_block(_Warmup, data, path)
    if not getattr(given, "warmup_iters", 0):
        return {}
    if squeezed(str(block.get("type"))) == "cosineannealingwarmrestarts":
        builder.note(path, "ends after warmup_iters. Over this scheduler, ModelScope's never ends")
    elif _may_decay_before(block, given.warmup_iters):
        builder.note(path, "keeps any decay that falls inside it. ModelScope forgets that")
    kind = given.type.removesuffix("Warmup").lower()
    return {"type": kind, "steps": given.warmup_iters, "ratio": given.warmup_ratio, "overlap": True}


def _plateau(
    block: dict[str, Any], metric: str | None, path: Path, builder: RecipeBuilder
) -> dict[str, Any]:
    """ReduceLROnPlateau as a plateau block, which can name its metric."""
    plateau: dict[str, Any] = {"eps": 1e-8} | {key: block[key] for key in block if key != "type"}
    if isinstance(least := plateau.get("min_lr"), list | tuple) and len(least) == 1:
        plateau["min_lr"] = least[0]
    builder.note(path, f"call optimizer.observe with {metric or 'the metric'} after each epoch")
    builder.origins["schedule", "plateau"] = path
    return plateau | ({"metric": metric} if metric else {})


def _clocked(block: dict[str, Any], strategy: str, k: int) -> dict[str, Any]:
    if strategy == "by_epoch":
        return block | {"interval": "epoch"}
    if strategy == "no":
        return {"type": ModelScope.name, "lr_strategy": "no", "schedule": block}
    if k > 1:
        return {"type": ModelScope.name, "interval": "micro_batch", "schedule": block}
    return block


def read(section: Mapping[str, Any], k: int, train: Path, builder: RecipeBuilder) -> None:
    """Put the schedule into the recipe. `k` is the number of micro-batches per step."""
    data, path = section.get("lr_scheduler"), (*train, "lr_scheduler")
    block = builder.typed_mapping(data, path)
    if not block:
        if section.get("lr_scheduler_hook"):
            builder.note((*train, "lr_scheduler_hook"), "is not used, as there is no lr_scheduler")
        return
    if "type" not in block and ("name" in block or "warmup_proportion" in block):
        builder.problems.add(path, _BY_NAME)
        return
    name = squeezed(str(block.get("type")))
    if name.endswith("warmup"):
        message = "needs a base_scheduler; name that here, and put the warmup in options.warmup"
        builder.problems.add((*path, "type"), message)
        return
    options = _HOOK.options(section, block.pop("options", None), train, builder)
    if options.values.get("lr_strategy") is False:  # What YAML makes of `no`.
        options.values["lr_strategy"] = "no"
    given = options.read(_Stepping, builder)
    strategy, observes = _strategy(given, options, builder), name == "reducelronplateau"
    for key in filter(block.__contains__, ("last_epoch", "verbose")):
        del block[key]
        builder.note((*path, key), "is not used")
    if given.metric_key and not observes:
        builder.note(options.origins["metric_key"], "is not used: it is for ReduceLROnPlateau")
    if strategy == "no":
        builder.note(path, "is never stepped, so the rate stays at its first value")
    if observes and strategy == "by_step":
        builder.note(path, "reduces on a plateau. ModelScope never does, unless it goes by epoch")
    plateau = {}
    if observes:
        if strategy != "no":
            plateau["plateau"] = _plateau(block, given.metric_key, path, builder)
        block = {"type": "constant"}
    if warmup := _warmup(block, options, builder):
        block["warmup"] = warmup
    schedule = block if block == {"type": "constant"} else _clocked(block, strategy, k)
    builder.put("schedule", schedule | plateau, path)
    inner: Path = ("schedule", "schedule") if "schedule" in schedule else ("schedule",)
    builder.origins[inner] = path
    if warmup:
        builder.origins[*inner, "warmup", "ratio"] = (*options.origins["warmup"], "warmup_ratio")
