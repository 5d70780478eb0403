"""Copies a producer's frames into pinned memory, while the frames before them run."""

from __future__ import annotations

import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape_media import Frame
from polytape_pipeline._threads import thread
from polytape_pipeline._values import Data, Value, copied, mapped

_SMALL = 1 << 16  # Bytes that upload as fast from anywhere.
_SHARED = (1 << 20) if (os.cpu_count() or 1) >= 4 else float("inf")  # Bytes that two threads copy.
_SPARE = 32


class Staging:
    """A block comes back when nothing refers to its array, since a call waits for its upload."""

    def __init__(self, engine: pt.Engine) -> None:
        self._engine, self._helper = engine, _Helper()
        self._spare: deque[np.ndarray] = deque(maxlen=_SPARE)

    def value(self, data: Data, *, copy: bool) -> Value:
        arrays: Sequence[Any] = data.buffers if isinstance(data, Frame) else [data]
        if not all(isinstance(x, np.ndarray) for x in arrays) or arrays[0].nbytes <= _SMALL:
            return Value(copied(data) if copy else data)
        value = Value(mapped(data, self._copy) if copy else data)
        value.pinned = True
        return value

    def close(self) -> None:
        self._helper.close()
        self._spare.clear()

    def _copy(self, array: np.ndarray) -> np.ndarray:
        block = self._block(array.nbytes)
        # Every view of it has this array as its base.
        lease = np.frombuffer(block.data, np.uint8, array.nbytes)
        weakref.finalize(lease, self._spare.append, block).atexit = False
        copy = lease.view(array.dtype).reshape(array.shape)
        if array.nbytes < _SHARED or not self._helper.shared(copy, array):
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


class _Helper:
    """Copies half of a frame: one core of a server moves some 6 GB/s, and the bus 50.

    More threads, or an executor's futures, lose more in waiting for the GIL than they gain.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._in_use, self._is_closed = threading.Lock(), False

    def shared(self, target: np.ndarray, source: np.ndarray) -> bool:
        """False, with nothing copied, if another producer has the helper."""
        if not self._in_use.acquire(blocking=False):
            return False
        try:
            if self._is_closed:
                return False
            if self._thread is None:
                self._thread = thread("copy", self._serve)
                self._thread.start()
            half, done = len(source) // 2, threading.Lock()
            done.acquire()
            self._jobs.put((target[:half], source[:half], done))
            np.copyto(target[half:], source[half:])
            return done.acquire()
        finally:
            self._in_use.release()

    def close(self) -> None:
        with self._in_use:
            self._is_closed = True
            if self._thread is not None:
                self._jobs.put(None)
                self._thread.join()

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            np.copyto(job[0], job[1])
            done, job = job[2], None  # Else it would hold the frame until the next.
            done.release()
