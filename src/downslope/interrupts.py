"""Keeps Ctrl-C from cutting a write in half."""

# `signal` wraps these functions in enum look-ups, which take most of their time.
import _signal as signal  # type: ignore[import-not-found]
import threading
from types import FrameType
from typing import Any


class Uninterrupted:
    """Holds back SIGINT until the block ends, then hands it to the handler that was set."""

    def __enter__(self) -> None:
        self._held: list[FrameType | None] = []
        self._handler: Any = signal.getsignal(signal.SIGINT)
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            held = self._held
            signal.signal(signal.SIGINT, lambda _, frame: held.append(frame))
        else:
            self._handler = None

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._held:
                self._handler(signal.SIGINT, self._held[0])
