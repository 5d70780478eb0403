"""The pinned host memory that an engine lends to ops which work in place."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from polytape._base.errors import OutOfMemoryError
from polytape._compiler.lower import padded
from polytape._device import Memory, optional

Upload = tuple[Callable[[], object], np.ndarray]  # The wait for one, and the bytes that it reads.
_ALIGNMENT = 64


class Scratch:
    """One array, as large as the most that was asked for. Pinning takes longer than a transfer."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._kept: np.ndarray | None = None

    @contextmanager
    def lend(self, sizes: Sequence[int]) -> Iterator[tuple[list[np.ndarray], list[Upload]]]:
        """Bytes of these sizes, and a list for the uploads that the block's end waits for."""
        *starts, total = itertools.accumulate((padded(n, _ALIGNMENT) for n in sizes), initial=0)
        # Taken away meanwhile, since the op may run another on this engine.
        whole, self._kept = self._kept, None
        if whole is None or len(whole) < total:
            del whole
            try:
                whole = optional(self._memory, "pinned")(total)
            except MemoryError as error:
                raise OutOfMemoryError(f"the host has no room for {total} bytes: {error}") from None
        uploads: list[Upload] = []
        try:
            yield [whole[i : i + n] for i, n in zip(starts, sizes, strict=True)], uploads
        finally:
            for wait, _ in uploads:
                wait()
            self._kept = whole

    def clear(self) -> None:
        self._kept = None
