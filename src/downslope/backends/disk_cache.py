"""Compiled kernels on disk. Whatever goes wrong here only costs a compilation."""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

import platformdirs

from downslope.atomic import replacing


def cache_folder() -> Path:
    """`DOWNSLOPE_CACHE_DIR`, or else the user's own cache folder."""
    return Path(os.environ.get("DOWNSLOPE_CACHE_DIR") or platformdirs.user_cache_dir("downslope"))


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _trusted(status: os.stat_result) -> bool:
    """Whether only this user, or root, can have written the file. Its content is going to run."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(key: str) -> bytes | None:
    """The code stored under `key`, if it is there and whole."""
    with suppress(OSError, RuntimeError), (cache_folder() / "kernels" / key).open("rb") as file:
        checksum, code = file.read(32), file.read()
        if _trusted(os.fstat(file.fileno())) and checksum == _checksum(key, code):
            return code
    return None


def write(key: str, code: bytes) -> None:
    """Store code if the folder allows it. Other processes see all of it or nothing."""
    with suppress(OSError, RuntimeError):
        folder = cache_folder() / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(folder / key, mode=0o600) as file:
            file.write(_checksum(key, code) + code)
