"""The recipes that ship with the package. Each file's first comment says what it is for."""

from pathlib import Path

from downslope.errors import ConfigError, choices

PREFIX = "preset:"


def _paths() -> dict[str, Path]:
    return {PREFIX + path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def summaries() -> dict[str, str]:
    """Each preset's name and purpose."""
    return {
        name: path.read_text("utf-8").partition("\n")[0].removeprefix("# ")
        for name, path in _paths().items()
    }


def path_of(name: str) -> Path:
    """The file of a preset, such as `preset:pretrain`."""
    if name not in (paths := _paths()):
        raise ConfigError.at((), f"unknown preset {name!r}. {choices(name, paths)}")
    return paths[name]
