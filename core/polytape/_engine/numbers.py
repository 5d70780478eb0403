"""Keeps on the device the numbers that eager ops are given again and again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from polytape._base.lru import Lru
from polytape._engine.storage import Storage

_KEPT = 32


class Numbers:
    """A number is kept from its second use on.

    One that changes at each use then goes through the pool, and so stays at one address.
    """

    def __init__(self, capacity: int) -> None:
        self._recent: Lru[bytes, Storage | Literal[False]] = Lru(min(capacity, _KEPT))

    def find(self, number: np.ndarray, upload: Callable[[np.ndarray], Storage]) -> Storage:
        """A storage with these bytes, which must not be written."""
        if kept := self._recent.get(key := number.tobytes()):
            return kept
        storage = upload(number)
        self._recent.put(key, False if kept is None else storage)
        return storage

    def clear(self) -> None:
        self._recent.clear()
