"""Builds a native recipe from another tool's file, and records where each part came from."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from downslope.errors import ConfigError, Path, Problem, did_you_mean
from downslope.validation import B, Problems, brief, validate


def longest_prefix(path: Path, known: Mapping[Path, Any]) -> Path:
    """The longest start of `path` that is in `known`."""
    return next((path[:end] for end in range(len(path), 0, -1) if path[:end] in known), ())


def at_source_key(problem: Problem, origins: Mapping[Path, Path]) -> Problem:
    """A mistake in a converted recipe, at the key of the source that it came from."""
    start = longest_prefix(problem.path, origins)
    return problem._replace(path=origins.get(start, ()) + problem.path[len(start) :])


class RecipeBuilder:
    """The result of an import. Reading goes on past a mistake, to report all of them together."""

    def __init__(self) -> None:
        self.recipe: dict[str, Any] = {}
        self.origins: dict[Path, Path] = {}
        """For a path in the recipe, the path in the source. The longest prefix applies."""
        self.problems = Problems()
        self.notes: list[str] = []
        """The keys that are ignored, and where the run differs from the original tool's."""
        self.warnings: list[str] = []

    def put(self, key: str, value: Any, origin: Path) -> None:
        """Set one of the recipe's top-level keys."""
        self.recipe[key] = value
        self.origins[key,] = origin

    def note(self, path: Path, message: str) -> None:
        """Tell the user something about a key of the source."""
        self.notes.append(str(Problem(path, message)))

    def warn(self, path: Path, message: str) -> None:
        """A note that is also a warning, as the run is not what the key asks for."""
        self.note(path, message)
        self.warnings.append(self.notes[-1])

    def mapping(self, value: Any, path: Path) -> dict[str, Any]:
        """A copy of a block. It is empty if the block is null, or is a mistake."""
        if isinstance(value, Mapping):
            return dict(value)
        if value is not None:
            self.problems.add(path, f"got {brief(value)}; expected a mapping")
        return {}

    def typed_mapping(self, value: Any, path: Path) -> dict[str, Any]:
        """As `mapping`, for a block that may be given as its `type` alone."""
        return {"type": value} if isinstance(value, str) else self.mapping(value, path)

    def pick(self, block: Mapping[str, Any], known: Collection[str], path: Path) -> dict[str, Any]:
        """The known keys of a block. Each of the others gets a note."""
        for key in block:
            if key not in known:
                self.note((*path, str(key)), f"is not used{did_you_mean(key, known, 0.7)}")
        return {key: value for key, value in block.items() if key in known}

    def read(self, model: type[B], block: Mapping[str, Any], path: Path) -> B:
        """The model's keys of a block, checked. After a mistake, the model's defaults."""
        return self.read_scattered(model, block, lambda key: (*path, key))

    def read_block(self, model: type[B], value: Any, path: Path) -> B:
        """As `read`, for a block that should have no other keys. Each of those gets a note."""
        block = self.pick(self.mapping(value, path), model.model_fields, path)
        return self.read(model, block, path)

    def read_scattered(
        self, model: type[B], block: Mapping[str, Any], origin: Callable[[str], Path]
    ) -> B:
        """As `read`, for keys that were gathered from several places."""
        try:
            return validate(model, {key: block[key] for key in block if key in model.model_fields})
        except ConfigError as error:
            for problem in error.problems:
                self.problems.add(origin(str(problem.path[0])), problem.message)
        return model.model_construct()
