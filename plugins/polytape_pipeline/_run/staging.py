"""Copies a producer's frames into pinned memory, while the frames before them run."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import polytape as pt
from polytape_media import Frame
from polytape_pipeline._values import Data, Value, copied, mapped

_SMALL = 1 << 16  # Bytes that upload as fast from anywhere.
_SPARE = 32
# One core of a server copies some 4 GB/s, a tenth of what the bus takes.
_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 4)
_PART = 1 << 19  # The least that is worth another thread.


class Staging:
    """A block comes back when nothing refers to its array, since a call waits for its upload."""

    def __init__(self, engine: pt.Engine) -> None:
        self._engine = engine
        self._spare: deque[np.ndarray] = deque(maxlen=_SPARE)
        self._helpers = ThreadPoolExecutor(2 * _THREADS, "polytape-copy")

    def value(self, data: Data, *, copy: bool) -> Value:
        arrays: Sequence[Any] = data.buffers if isinstance(data, Frame) else [data]
        if not all(isinstance(x, np.ndarray) for x in arrays) or arrays[0].nbytes <= _SMALL:
            return Value(copied(data) if copy else data)
        value = Value(mapped(data, self._copy) if copy else data)
        value.pinned = True
        return value

    def close(self) -> None:
        self._helpers.shutdown()

    def _copy(self, array: np.ndarray) -> np.ndarray:
        block = self._block(array.nbytes)
        # Every view of it has this array as its base.
        lease = np.frombuffer(block.data, np.uint8, array.nbytes)
        weakref.finalize(lease, self._spare.append, block).atexit = False
        copy = lease.view(array.dtype).reshape(array.shape)
        parts = max(min(array.nbytes // _PART, _THREADS, len(array)), 1)
        cuts = [slice(k * len(array) // parts, (k + 1) * len(array) // parts) for k in range(parts)]
        helped = []
        with contextlib.suppress(RuntimeError):  # The pipeline or Python is ending.
            for cut in cuts[1:]:
                helped.append(self._helpers.submit(np.copyto, copy[cut], array[cut]))
        for cut in (cuts[0], *cuts[1 + len(helped) :]):
            np.copyto(copy[cut], array[cut])
        for future in helped:
            future.result()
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
