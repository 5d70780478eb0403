"""Defers Ctrl-C and SIGTERM, so that no rank leaves a collective that the others are in."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_DEFERRED_SIGNALS = signal.SIGINT, signal.SIGTERM


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay the script's signal handlers, which may raise, until the end of the block."""
    handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        installed = {number: signal.getsignal(number) for number in _DEFERRED_SIGNALS}
        handlers = {number: handler for number, handler in installed.items() if callable(handler)}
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
