"""Takes an object from a Python file of the user's, given as FILE.py:NAME."""

import runpy
import sys
from pathlib import Path
from typing import Any

import click


def find_in_file(given: str, param_hint: str) -> Any:
    """Run the file, as Python would run it but for its name. None if it lacks the object."""
    file, _, name = given.rpartition(":")
    if not (file and Path(file).is_file()):
        raise click.BadParameter(
            f"expected FILE.py:NAME, with a file that exists; got {given}", param_hint=param_hint
        )
    sys.path.insert(0, str(Path(file).resolve().parent))
    return runpy.run_path(file).get(name)
