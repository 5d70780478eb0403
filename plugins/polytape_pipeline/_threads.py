"""Threading helpers."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import Any

# Long waits wake up this often, in seconds, because Ctrl-C cannot interrupt a lock on Windows.
WAIT_SLICE = 0.25


class _CallbackDepth(threading.local):
    """Counts how deeply this thread is nested in code that a pipeline may be waiting for."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


in_callback = _CallbackDepth()


def never() -> bool:
    return False


def thread(name: str, function: Callable[..., object], *arguments: Any) -> threading.Thread:
    """Create a daemon thread that inherits the caller's context, including its current engine."""
    run = contextvars.copy_context().run
    return threading.Thread(None, run, f"polytape-{name}", (function, *arguments), daemon=True)
