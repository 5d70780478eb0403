"""The threads of pipelines."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import Any

NAP = 0.25  # Seconds of a wait that may be long: on Windows, Ctrl-C interrupts no lock.


class _Inside(threading.local):
    """How deep this thread is in code that a pipeline may be waiting for."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


inside = _Inside()


def never() -> bool:
    return False


def thread(name: str, function: Callable[..., object], *arguments: Any) -> threading.Thread:
    """It has its maker's current engine, and does not keep Python from ending."""
    run = contextvars.copy_context().run
    return threading.Thread(None, run, f"polytape-{name}", (function, *arguments), daemon=True)
