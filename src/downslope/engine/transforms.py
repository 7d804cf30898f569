"""Lists the transforms that a group has turned on, in the order in which they act."""

from collections.abc import Sequence

from downslope.algorithms.options import transform_option
from downslope.config.groups import GroupConfig
from downslope.errors import ConfigError
from downslope.ir.tracing import Transform
from downslope.transforms.cautious import Cautious
from downslope.transforms.cautious_decay import CautiousDecay
from downslope.transforms.decay import WeightDecay
from downslope.transforms.maximize import Maximize
from downslope.transforms.update_clip import UpdateClip


def transforms_of(
    config: GroupConfig, clipping: Sequence[Transform], *, decays: bool, again: bool = False
) -> tuple[Transform, ...]:
    """The transforms of one pass. `decays` says whether weight decay acts in it.

    `again` says whether an earlier pass of the step moves the weights.
    Options that decide this list must be in the config's `kernel_key`.
    """
    options, transforms = config.options, list(clipping)
    if options.maximize:
        transforms.append(Maximize())
    if transform_option(options, "update_clip"):
        transforms.append(UpdateClip())
    if transform_option(options, "cautious"):
        transforms.append(Cautious())
    if decays:
        decay = CautiousDecay if transform_option(options, "cautious_decay") else WeightDecay
        transforms.append(decay(config.decay_mode))
    transforms += config.algorithm._update_transforms
    transforms += [it.transform(again=again) for it in config.stateful.values()]
    return tuple(transforms)


def refuse_without_update(config: GroupConfig) -> None:
    """Refuse the transforms that need an `Update`, for a step that assigns the weights itself."""
    names = "cautious", "cautious_decay", "update_clip"
    for name in (it for it in names if transform_option(config.options, it)):
        raise ConfigError.at(
            name,
            f"{config.algorithm.name} assigns the weights itself, so there is no update for this "
            "to act on. Turn it off, or have the algorithm's rule return its update in an Update",
        )
