"""Replaces a file so that readers, and a crash, find all of the old one or all of the new."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once the block has ended well.

    Without a `mode`, it is as if written in place: a link is followed, and permissions stay.
    """
    old = None
    if mode is None:
        path = Path(os.path.realpath(path))
        with suppress(FileNotFoundError):
            old = path.stat()
        if old and not (stat.S_ISREG(old.st_mode) or stat.S_ISDIR(old.st_mode)):
            raise OSError(f"{path} is a device or a pipe; give the path of a file")
    initial_mode = 0o600 if old else 0o666 if mode is None else mode
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with open(
            temporary, "x+b", opener=lambda name, flags: os.open(name, flags, initial_mode)
        ) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if old:
            _take_permissions(temporary, old)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _take_permissions(path: Path, old: os.stat_result) -> None:
    """As far as the user and the file system allow."""
    for owner in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(path, *owner)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))
