"""What an algorithm may tell the contract tests about itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ContractHints:
    """What `downslope.testing` cannot work out from an algorithm's options. Most need none."""

    needs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For an option, the other options without which it has no effect or is refused."""
    values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """For an option, values that change the result. An empty list leaves it to your own tests."""
    shapes: Sequence[tuple[int, ...]] = ((9, 20), (20, 7), (37,), (3, 4, 5))
    """Parameter shapes on which every option has an effect."""
    long_steps: Mapping[str, Any] | None = None
    """Options that make steps far longer than bfloat16's rounding. By default, ten times `lr`."""
    all_stages: Mapping[str, Any] = field(default_factory=dict)
    """Options under which the first three steps run every stage. `memory()` reads this too."""
