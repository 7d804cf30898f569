"""What surrounds an optimizer, and tells it nothing: torch's ZeRO, pipelines and Lightning."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import torch.distributed as dist

from downslope.config.groups import Group, members, params_in
from downslope.distributed.collectives import RankGroup, Ranks
from downslope.engine.base import Engine
from downslope.engine.clipping import Clipper
from downslope.errors import ConfigError
from downslope.gradients.surroundings import instances_of

Method = TypeVar("Method", bound=Callable[..., Any])
USE_ZERO = "use downslope.zero(model, recipe) in place of torch's ZeroRedundancyOptimizer"


def enclosing_zero() -> Any:
    """The ZeroRedundancyOptimizer of several ranks that is now building its local optimizer."""
    if (module := sys.modules.get("torch.distributed.optim")) is None:
        return None
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "_init_local_optimizer":
            zero = frame.f_locals.get("self")
            if isinstance(zero, module.ZeroRedundancyOptimizer) and zero.world_size > 1:
                return zero
        frame = frame.f_back
    return None


@contextmanager
def zero_groups_checked(zero: Any, optimizer: Any) -> Iterator[None]:
    """A block that makes the groups. Under torch's ZeRO, all ranks raise if any one does."""
    if zero is None:
        yield
        return
    ranks = Ranks(partition=zero.process_group)
    try:
        yield
    except ConfigError as error:
        ranks.any(True)
        cause = "torch's ZeRO gives each rank some parameters, with its keywords in the groups"
        error.add_note(f"{cause}; {USE_ZERO}")
        raise
    if ranks.any(len(optimizer.param_groups) != len(zero.param_groups)):
        problem = "the recipe splits them into more groups, but each rank sees only some of them"
        raise ConfigError.at("params", f"{problem}; {USE_ZERO}")


def warn_of_stages(engine: Engine, groups: Sequence[Group]) -> None:
    """Warn if a sum that should span a pipeline will stop at this stage."""
    module = sys.modules.get("torch.distributed.pipelining.stage")
    if module is None or engine.recipe.optimizer.algorithm.wraps:
        return
    configs = engine.configs(groups)
    clipper = Clipper(engine.recipe, configs, engine.backends, 1.0)
    if clipper.needs_all or any(it.algorithm.joint for it in configs):
        own = {id(param) for _, _, param in members(groups)}
        known = frozenset() if engine.partition is None else RankGroup.of(engine.partition).ranks
        for stage in instances_of(module._PipelineStageBase, params_in(groups)):
            if stage.group_size == 1 or own.isdisjoint(map(id, stage.submod.parameters())):
                continue
            if not RankGroup.of(stage.group or dist.group.WORLD).ranks <= known:
                warnings.warn(
                    "these parameters are one stage of a pipeline, and the global norm, the skip "
                    "decision and Prodigy's estimate see that stage alone; use build, and "
                    "call optimizer.partition(process_group) with the pipeline's group",
                    stacklevel=2,
                )
                return


def unwrapped(method: Method) -> Method:
    """Runs a method on the optimizer itself, even if it was called on Lightning's wrapper.

    That wrapper inherits from the optimizer's class, and forwards only the attributes that it
    lacks. So it would see the class's defaults, and keep what the method assigns.
    """

    @wraps(method)
    def on_itself(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method(self._itself(), *args, **kwargs)

    return cast(Method, on_itself)
