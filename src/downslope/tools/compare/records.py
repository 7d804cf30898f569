"""The JSON file of a comparison, which also lets an interrupted one resume."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from downslope.config.files import write_file
from downslope.config.recipe import as_json_data
from downslope.errors import ConfigError
from downslope.tools.compare.comparison import Comparison
from downslope.tools.compare.runs import Run

FORMAT_VERSION = 1


def read(path: Path, config: dict[str, Any]) -> list[Run]:
    """The runs that are on file. A file that is about anything else is refused, not replaced."""
    if not path.exists():
        return []
    try:
        data = json.loads(path.read_bytes())
        runs = [Run(**run) for run in (*data["runs"], *data["earlier_runs"])]
        theirs = data["config"] | {"format_version": data["format_version"]}
        differing = [
            key
            for key, value in (config | {"format_version": FORMAT_VERSION}).items()
            if not math.isclose(theirs[key], value, rel_tol=1e-4 * isinstance(value, float))
        ]
        problem = differing and f"is of a comparison with another {differing[0].replace('_', ' ')}"
    except (ValueError, LookupError, TypeError):
        problem = "is not the record of a comparison"
    if problem:
        raise ConfigError.at("output", f"{path} {problem}; choose another name, or delete it")
    return runs


def as_data(comparison: Comparison) -> dict[str, Any]:
    """The results, for JSON."""
    winner = comparison.winner
    ranking = [
        {"name": best.name, "factor": best.factor, "loss": None if best.failure else best.loss}
        for best in comparison.ranking()
    ]
    return {
        "complete": len(comparison.runs) == comparison.planned,
        "winner": winner and as_json_data(winner),
        "ranking": ranking,
        "runs": list(map(asdict, comparison.runs)),
    }


def write(path: Path, config: dict[str, Any], comparison: Comparison, earlier: list[Run]) -> None:
    """`earlier` are runs from the file that this comparison has no use for, or none yet."""
    data = {"format_version": FORMAT_VERSION, "config": config, **as_data(comparison)}
    data["earlier_runs"] = list(map(asdict, earlier))
    write_file(path, json.dumps(data, indent=1, allow_nan=False))
