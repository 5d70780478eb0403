"""Copies a producer's frames into pinned memory, on its own thread."""

from __future__ import annotations

import weakref
from collections import deque

import numpy as np

import polytape as pt
from polytape_pipeline._values import Data, Value, copied, mapped

_SMALL = 1 << 16  # Bytes that upload as fast from anywhere.
_SPARE = 32


class Staging:
    """A block comes back when nothing refers to its array, since a call waits for its upload."""

    def __init__(self, engine: pt.Engine) -> None:
        self._engine = engine
        self._spare: deque[np.ndarray] = deque(maxlen=_SPARE)

    def value(self, data: Data) -> Value:
        arrays = [data] if isinstance(data, np.ndarray | pt.Tensor) else data.buffers
        if not all(isinstance(x, np.ndarray) for x in arrays) or arrays[0].nbytes <= _SMALL:  # type: ignore[union-attr]
            return Value(copied(data))
        value = Value(mapped(data, self._copy))
        value.pinned = True
        return value

    def _copy(self, array: np.ndarray) -> np.ndarray:
        block = self._block(array.nbytes)
        # Every view of it has this array as its base.
        lease = np.frombuffer(block.data, np.uint8, array.nbytes)
        weakref.finalize(lease, self._spare.append, block).atexit = False
        copy = lease.view(array.dtype).reshape(array.shape)
        np.copyto(copy, array)
        return copy

    def _block(self, nbytes: int) -> np.ndarray:
        size = nbytes + -nbytes % (1 << max(nbytes.bit_length() - 3, 0))
        for _ in range(len(self._spare)):
            try:
                block = self._spare.pop()
            except IndexError:  # Another producer has taken it.
                break
            if len(block) == size:
                return block
            self._spare.appendleft(block)
        return self._engine.pinned(size, pt.uint8)
