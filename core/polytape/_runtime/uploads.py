"""Asynchronous uploads from arrays that the user has promised to leave unchanged."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

_MAX_IN_FLIGHT = 4


class AsyncUploads:
    """Tracks the arrays from `Engine.pinned(wait=False)` and their unfinished uploads."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self._waits: deque[Callable[[], object]] = deque()

    def add(self, array: np.ndarray) -> None:
        """Allow asynchronous uploads from this array and its views."""
        self._arrays[id(_base_array(array))] = _base_array(array)

    def __contains__(self, array: np.ndarray) -> bool:
        return id(_base_array(array)) in self._arrays

    def started(self, wait: Callable[[], object]) -> None:
        """Track a new upload, and wait for the oldest one if too many are in flight."""
        self._waits.append(wait)
        if len(self._waits) > _MAX_IN_FLIGHT:
            self._waits.popleft()()

    def finish(self) -> None:
        """Wait for all uploads."""
        while self._waits:
            self._waits.popleft()()


def _base_array(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
