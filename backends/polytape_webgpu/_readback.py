"""Reads device memory through a staging buffer, after checking that all earlier work has run."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import wgpu

from polytape import OutOfMemoryError
from polytape.plugin import Window
from polytape_webgpu import _completion, _errors, _native
from polytape_webgpu._batching import Batcher
from polytape_webgpu._queue import Queue

CHUNK_BYTES = 32 << 20  # Transfers go through staging memory, at most this much at a time.
_MIN_BYTES = 1 << 16
# The completion counter has a place of its own, where no stale data can be mistaken for it.
_HEADER_BYTES = 256


class Reader:
    def __init__(
        self, queue: Queue, batcher: Batcher, counter: _completion.CompletionCounter | None
    ) -> None:
        self._queue, self._batcher, self._counter = queue, batcher, counter
        self._resize(_MIN_BYTES)

    def read_into(self, window: Window, data: np.ndarray) -> None:
        needed = min(len(data), CHUNK_BYTES)
        if self._capacity < needed:
            with suppress(OutOfMemoryError):  # A full device is read in smaller chunks.
                self._resize(1 << (needed - 1).bit_length())
        for start in range(0, len(data), self._capacity):
            chunk = data[start : start + self._capacity]
            size = len(chunk) + -len(chunk) % 4
            source = Window(window.buffer, window.offset + start, size)
            self._fetch([(source, Window(self._staging, _HEADER_BYTES, size))], chunk)

    def synchronize(self) -> None:
        """Wait for all work, and raise if any was dropped."""
        if self._counter is None:
            self._batcher.finish()
        else:
            self._fetch([], np.empty(0, np.uint8))

    def close(self) -> None:
        self._counter = None  # Submitting a copy to the destroyed buffer would abort the process.
        self._staging.destroy()

    def _resize(self, capacity: int) -> None:
        usage = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
        with self._queue.lock, _errors.translated():
            staging = self._queue.device.create_buffer(size=_HEADER_BYTES + capacity, usage=usage)
        self._staging, self._capacity = staging, capacity

    def _fetch(self, copies: list[tuple[Window, Window]], into: np.ndarray) -> None:
        counter = self._counter
        if counter is not None:  # It is copied last, so that it vouches for the data too.
            copies = [*copies, (counter.window, Window(self._staging, 0, _completion.BYTES))]

        def copy_out(address: Any) -> None:
            if counter is not None and _native.word_at(address) != counter.expected:
                self._queue.lose(
                    "the driver dropped some of its work, as a watchdog does with a long kernel"
                )
            _native.copy_from(address, _HEADER_BYTES, into)

        self._queue.unmap()
        submission = self._batcher.flush(lambda x: _native.encode_copies(copies, x))
        size = _HEADER_BYTES + len(into) + -len(into) % 8
        self._queue.while_mapped(self._staging, size, copy_out, submission)
