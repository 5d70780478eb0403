"""Copies a producer's frames into pinned staging buffers while earlier frames are processed."""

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
from polytape_pipeline._values import Data, Value, copy_host_data, map_buffers

_MIN_PINNED_BYTES = 1 << 16  # Up to this many bytes, pinned memory does not speed up an upload.
# Copies of at least this many bytes are split across two threads.
_PARALLEL_COPY_BYTES = (1 << 20) if (os.cpu_count() or 1) >= 4 else float("inf")
_MAX_FREE_BLOCKS = 32


class Staging:
    """A pool of pinned blocks.

    A block is recycled as soon as its array is unreferenced. That is safe because the call that
    reads the array waits for its upload.
    """

    def __init__(self, engine: pt.Engine) -> None:
        self._engine, self._copy_thread = engine, _CopyThread()
        self._free: deque[np.ndarray] = deque(maxlen=_MAX_FREE_BLOCKS)

    def value(self, data: Data, *, copy: bool) -> Value:
        arrays: Sequence[Any] = data.buffers if isinstance(data, Frame) else [data]
        if (
            not all(isinstance(x, np.ndarray) for x in arrays)
            or arrays[0].nbytes <= _MIN_PINNED_BYTES
        ):
            return Value(copy_host_data(data) if copy else data)
        value = Value(map_buffers(data, self._copy) if copy else data)
        value.pinned = True
        return value

    def close(self) -> None:
        self._copy_thread.close()
        self._free.clear()

    def _copy(self, array: np.ndarray) -> np.ndarray:
        block = self._block(array.nbytes)
        # Every view keeps `lease` alive as its base, so the finalizer runs after the last one.
        lease = np.frombuffer(block.data, np.uint8, array.nbytes)
        weakref.finalize(lease, self._free.append, block).atexit = False
        copy = lease.view(array.dtype).reshape(array.shape)
        if array.nbytes < _PARALLEL_COPY_BYTES or not self._copy_thread.copy_in_parallel(
            copy, array
        ):
            np.copyto(copy, array)
        return copy

    def _block(self, nbytes: int) -> np.ndarray:
        size = nbytes + -nbytes % (1 << max(nbytes.bit_length() - 3, 0))
        for _ in range(len(self._free)):
            try:
                block = self._free.pop()
            except IndexError:  # Another producer has taken it.
                break
            if len(block) == size:
                return block
            self._free.appendleft(block)
        return self._engine.pinned(size, pt.uint8)


class _CopyThread:
    """A thread that copies half of a frame, since one core moves about 6 GB/s and the bus 50.

    More threads, or an executor's futures, lose more time waiting for the GIL than they gain.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._in_use, self._is_closed = threading.Lock(), False

    def copy_in_parallel(self, target: np.ndarray, source: np.ndarray) -> bool:
        """Copy with two threads. If another producer is using this one, return False instead."""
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
            done, job = job[2], None  # Release the frame while waiting for the next job.
            done.release()
