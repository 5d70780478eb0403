"""Pauses Python's cycle collector."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """For work that makes many objects which all stay alive, and would be scanned over and over."""
    was_enabled = gc.isenabled()
    if was_enabled:  # Else another thread may have paused it, and will start it again.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
