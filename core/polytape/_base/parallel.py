"""Work that waits for a compiler, on all cores."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def in_parallel(function: Callable[..., T], *items: Sequence[Any]) -> list[T]:
    """`map` on a thread for each core, for a function that lets go of the interpreter's lock."""
    try:
        from concurrent.futures import ThreadPoolExecutor  # Slow to import.

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = pool.map(function, *items)
    except RuntimeError:  # Python starts no pool once its main thread has ended.
        results = map(function, *items)
    return list(results)
