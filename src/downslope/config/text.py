"""Turns a file's bytes into text, however an editor saved it."""

import json
import re
from pathlib import Path

from downslope.errors import ConfigError

MOST_BYTES = 2**20
MOST_DEPTH = 32
TOO_DEEP = f"the content is nested over {MOST_DEPTH} deep, which no recipe is"

_ODD_SPACES = re.compile("[\u00a0\u2007\u2009\u202f\u3000]")
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


def read_text(path: Path) -> str:
    """The file in UTF-8, UTF-16, UTF-32 or Windows-1252, with plain line ends and spaces."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError.at((), f"cannot read the file: {reason}. Check the path") from None
    if len(content) > MOST_BYTES:
        raise ConfigError.at((), "the file is over 1 MB, which no recipe is; check the path")
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8":
            raise ConfigError.at((), f"the file is damaged {encoding}; save it as UTF-8") from None
        text = content.decode("cp1252", errors="replace")
    return _INVISIBLE.sub("", _ODD_SPACES.sub(" ", re.sub(r"\r+\n?", "\n", text)))
