"""Where the options of a ModelScope hook stand: in its block's `options`, or in a hook block."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from downslope.compat.builder import RecipeBuilder
from downslope.errors import Path
from downslope.validation import B, brief


class Options(NamedTuple):
    """A hook's options, each with its path in the source."""

    values: dict[str, Any]
    origins: dict[str, Path]
    hook: Any
    """The type of the hook block, if there is one."""

    def read(self, model: type[B], builder: RecipeBuilder) -> B:
        """The model's keys, checked."""
        return builder.read_scattered(model, self.values, self.origins.__getitem__)


class Hook(NamedTuple):
    """One of the two hooks that drive the optimizer and the scheduler."""

    block: str
    """The key of its block. The hook block is the same with `_hook`."""
    keys: Collection[str]
    adding: tuple[str, ...]
    """Hook types whose keys join the `options`."""
    replacing: tuple[str, ...]
    """Hook types whose keys take the place of the `options`."""

    def options(
        self, section: Mapping[str, Any], given: Any, path: Path, builder: RecipeBuilder
    ) -> Options:
        """The options in effect, from the block's `given` ones and the section's hook block."""
        inner, outer = (*path, self.block, "options"), (*path, f"{self.block}_hook")
        own = builder.mapping(given, inner)
        hook = builder.mapping(section.get(str(outer[-1])), outer)
        kind = hook.pop("type", None)
        if kind in self.replacing and own:
            builder.note(inner, f"is not used: as in ModelScope, {kind} takes its place")
            own = {}
        elif kind not in (None, *self.adding, *self.replacing):
            builder.note(outer, f"is not used: {brief(kind)} is code that only ModelScope can run")
            hook = {}
        own, hook = builder.pick(own, self.keys, inner), builder.pick(hook, self.keys, outer)
        origins = {key: (*inner, key) for key in own} | {key: (*outer, key) for key in hook}
        return Options(own | hook, origins, kind)
