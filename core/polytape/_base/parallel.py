"""A parallel map, for compiling several kernels at once."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def in_parallel(function: Callable[..., T], *items: Sequence[Any]) -> list[T]:
    """Map a function over sequences with one thread per core. It should release the GIL."""
    try:
        from concurrent.futures import ThreadPoolExecutor  # Slow to import.

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = pool.map(function, *items)
    except RuntimeError:  # Python refuses to start a pool once the main thread has ended.
        results = map(function, *items)
    return list(results)
