"""Ludwig's `gradient_clipping` block."""

from collections.abc import Mapping
from typing import Any

from downslope.algorithms.options import NonNegative
from downslope.compat.builder import RecipeBuilder
from downslope.errors import Path
from downslope.validation import Block


class _Clipping(Block):
    clipglobalnorm: NonNegative | None = 0.5
    clipnorm: NonNegative | None = None
    clipvalue: NonNegative | None = None


def read(section: Mapping[str, Any], whole_batch: bool, path: Path, builder: RecipeBuilder) -> None:
    """Put the clipping into the recipe. Two global norms in a row come to the smaller one."""
    data, path = section.get("gradient_clipping", {}), (*path, "gradient_clipping")
    if whole_batch:
        if data:
            builder.note(path, "is not used: as in Ludwig, lbfgs is never clipped")
        return
    if data is None:
        builder.note(
            path, "null turns clipping off. Ludwig clips the global norm at 0.5 all the same"
        )
        return
    clipping = builder.read_block(_Clipping, data, path)
    stages = [f"{key} {limit:g}" for key, limit in clipping if limit]
    if len(stages) > 1:
        builder.note(path, f"{' and '.join(stages)} all apply. Ludwig applies only the first")
    norm = min(filter(None, (clipping.clipglobalnorm, clipping.clipnorm)), default=None)
    limits = {"global_norm": norm, "value": clipping.clipvalue}
    if stages:
        builder.put("clip", {key: limit for key, limit in limits.items() if limit}, path)
