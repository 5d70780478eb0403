"""Uploads that a call need not wait for, since the user has promised to leave the array alone."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

_IN_FLIGHT = 4


class Unwaited:
    """The arrays of `pinned(wait=False)`, and their uploads. A few may be under way at a time."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self._waits: deque[Callable[[], object]] = deque()

    def add(self, array: np.ndarray) -> None:
        self._arrays[id(_whole(array))] = _whole(array)

    def __contains__(self, array: np.ndarray) -> bool:
        return id(_whole(array)) in self._arrays

    def started(self, wait: Callable[[], object]) -> None:
        self._waits.append(wait)
        if len(self._waits) > _IN_FLIGHT:
            self._waits.popleft()()

    def finish(self) -> None:
        while self._waits:
            self._waits.popleft()()


def _whole(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
