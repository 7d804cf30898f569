"""Keeps Ctrl-C from cutting a write in half."""

import importlib
import threading
from signal import SIGINT
from types import FrameType
from typing import Any

# The `signal` module wraps these in enum look-ups that cost as much as a small tensor's update.
_signal = importlib.import_module("_signal")


class Uninterrupted:
    """Holds back SIGINT until the block ends, then hands it to the handler that was set."""

    def __enter__(self) -> None:
        self._held: list[FrameType | None] = []
        self._handler: Any = _signal.getsignal(SIGINT)
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            _signal.signal(SIGINT, lambda _, frame: self._held.append(frame))
        else:
            self._handler = None

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(SIGINT, self._handler)
            if self._held:
                self._handler(SIGINT, self._held[0])
