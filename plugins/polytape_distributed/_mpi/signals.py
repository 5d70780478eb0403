"""Keeps Ctrl-C from taking one rank out of a call that the others are in."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HELD = signal.SIGINT, signal.SIGTERM


@contextmanager
def uninterrupted() -> Iterator[None]:
    """The script's handlers, which may raise, run at the end of the block."""
    on_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {
        n: h for n in _HELD if on_main and callable(h := signal.getsignal(n))
    }
    arrived: dict[int, Any] = {}
    try:
        for number in handlers:
            signal.signal(number, arrived.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived.items():
            handlers[number](number, frame)
