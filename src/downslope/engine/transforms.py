"""Lists the transforms that a group has turned on, in the order in which they act."""

from collections.abc import Sequence

from downslope.config.groups import GroupConfig
from downslope.ir.tracing import Transform
from downslope.transforms.decay import WeightDecay
from downslope.transforms.maximize import Maximize


def transforms_of(
    config: GroupConfig, clipping: Sequence[Transform], *, decays: bool
) -> tuple[Transform, ...]:
    """The transforms of one pass. `decays` says whether weight decay acts in it.

    Options that decide this list must be in the config's `kernel_key`.
    """
    options, transforms = config.options, list(clipping)
    if options.maximize:
        transforms.append(Maximize())
    if decays:
        transforms.append(WeightDecay(config.decay_mode))
    transforms += config.algorithm.update_transforms
    return tuple(transforms)
