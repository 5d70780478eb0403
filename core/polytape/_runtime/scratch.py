"""Pinned host memory for the host ops that work in place."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from polytape._base.errors import OutOfMemoryError
from polytape._compiler.memory.arenas import padded
from polytape._device import Memory, optional

Upload = tuple[Callable[[], object], np.ndarray]  # Its wait function, and the bytes it reads.
_ALIGNMENT = 64


class PinnedScratch:
    """One reusable array that grows on demand, since pinning takes longer than a transfer."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._array: np.ndarray | None = None

    @contextmanager
    def borrow(self, sizes: Sequence[int]) -> Iterator[tuple[list[np.ndarray], list[Upload]]]:
        """Yield byte arrays of these sizes, and a list of uploads to wait for at the end."""
        *starts, total = itertools.accumulate((padded(n, _ALIGNMENT) for n in sizes), initial=0)
        # The array is taken out while in use, since the op may run another op on this engine.
        array, self._array = self._array, None
        if array is None or len(array) < total:
            del array
            try:
                array = optional(self._memory, "pinned")(total)
            except MemoryError as error:
                raise OutOfMemoryError(f"the host has no room for {total} bytes: {error}") from None
        uploads: list[Upload] = []
        try:
            yield [array[i : i + n] for i, n in zip(starts, sizes, strict=True)], uploads
        finally:
            for wait, _ in uploads:
                wait()
            self._array = array

    def clear(self) -> None:
        self._array = None
