"""Pauses Python's cyclic garbage collector."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Pause collection while creating many long-lived objects, which it would rescan in vain."""
    was_enabled = gc.isenabled()
    if was_enabled:  # If it is off, another thread may have paused it and will resume it.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
