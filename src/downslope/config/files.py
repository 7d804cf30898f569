"""Reads a recipe file into plain data."""

from pathlib import Path
from typing import Any

import yaml

from downslope.errors import ConfigError


def read_file(path: Path) -> Any:
    """The content of a YAML file."""
    try:
        return yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise ConfigError.at((), f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise ConfigError.at((), f"{path} is not valid YAML: {error}") from None
