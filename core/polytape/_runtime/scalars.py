"""A device-side cache of the Python scalars that eager ops receive repeatedly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from polytape._base.lru import Lru
from polytape._runtime.storage import Storage

_MAX_SCALARS = 32


class ScalarCache:
    """Caches a scalar from its second use on.

    A scalar that differs at each use is never cached. Its block goes back to the pool and is
    reused, so the op keeps seeing one address and needs only one prepared replay.
    """

    def __init__(self, capacity: int) -> None:
        # False marks a scalar that has been seen once.
        self._recent: Lru[bytes, Storage | Literal[False]] = Lru(min(capacity, _MAX_SCALARS))

    def find(self, scalar: np.ndarray, upload: Callable[[np.ndarray], Storage]) -> Storage:
        """Return a storage that holds the scalar. The caller must not write to it."""
        key = scalar.tobytes()
        if cached := self._recent.get(key):
            return cached
        storage = upload(scalar)
        self._recent.put(key, False if cached is None else storage)
        return storage

    def clear(self) -> None:
        self._recent.clear()
