"""Paces submissions: close replays share one, and the host gets only so far ahead of the GPU.

A submission costs the host, and the GPU, as much as several small kernels do. Until it is done,
the driver keeps memory for it and for the writes before it, and WebGPU sets no limit to that.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from polytape.plugin import uninterrupted
from polytape_webgpu import _native

_SECONDS = 1e-3  # Work is held back only this soon after a submission, and for about this long.
_MOST = 4
_STRETCH_BYTES = 32 << 20  # At the end of a stretch, the host waits for the one before it.
SUBMISSION_BYTES = 1 << 20  # About what NVIDIA's driver keeps for one.
_WRITE_BYTES = 16 << 10  # The least that a write counts for.


def _nothing(encoder: Any) -> None:
    pass


class _Postponed(threading.local):
    actions: list[Callable[[], None]] | None = None


_postponed = _Postponed()


def outside_submission(action: Callable[[], None]) -> None:
    """For a finalizer that flushes: it may run on a batcher's thread, which then has the lock."""
    if _postponed.actions is None:
        action()
    else:
        _postponed.actions.append(action)


class Batcher:
    """Whatever else uses the queue, or waits for it, must `flush` first."""

    def __init__(self, device: Any) -> None:
        self._device, self._lock = device, threading.Lock()
        self._encoder: Any = None
        self._pass: Any = None  # The encoder's compute pass, while one is open.
        self._held, self._submitted_at, self._watched = 0, 0.0, False
        self._failure: Exception | None = None
        self._kept_bytes = 0
        self._may_be_written = False  # Since the last submission.
        self._stretch_end: int | None = None

    def add(self, encode: Callable[[Any], None]) -> None:
        with self._lock:
            self._encode(encode)
            self._pace()

    def dispatch(self, dispatches: Sequence[_native.Dispatch]) -> None:
        """Consecutive replays share a compute pass, since each pass costs the host time."""
        with self._lock:
            self._hold()
            if self._pass is None:
                self._pass = _native.begin_pass(self._encoder)
            _native.encode_dispatches(dispatches, self._pass)
            self._pace()

    def flush(self, last: Callable[[Any], None] | None = None) -> int | None:
        """Submit what is held, and `last` after it. Gives the submission, if there was one."""
        with self._lock:
            failure, self._failure = self._failure, None
            if failure is not None:
                raise failure
            if last is not None:
                self._encode(last)
            submission = self._submit() if self._held else None
            self._submitted_at = 0.0  # The caller is about to wait, and leave the GPU idle.
            self._may_be_written = True
            return submission

    def send(self) -> int | None:
        """As `flush`, but there is always a submission, which takes pending writes along.

        wgpu's `queue.submit([])` would do that too, but aborts the process if the device is lost.
        """
        return self.flush(_nothing)

    def finish(self) -> None:
        """Wait for all work and writes."""
        self.flush(_nothing if self._may_be_written else None)
        _native.wait(self._device)

    def count(self, nbytes: int) -> None:
        """What the driver keeps for a write or a submission that has just gone to the queue."""
        with self._lock:
            self._may_be_written = True
            self._kept_bytes += max(nbytes, _WRITE_BYTES)
            if self._kept_bytes >= _STRETCH_BYTES:
                self._encode(_nothing)
                self._submit()

    def _pace(self) -> None:
        if self._held >= _MOST or time.perf_counter() - self._submitted_at > _SECONDS:
            self._submit()
        elif not self._watched:
            self._start_watching()

    def _hold(self) -> None:
        if not self._held:
            self._encoder = _native.encoder(self._device)
        self._held += 1

    def _encode(self, encode: Callable[[Any], None]) -> None:
        self._hold()
        if self._pass is not None:
            uninterrupted(self._end_pass)
        encode(self._encoder)

    def _end_pass(self) -> None:
        compute, self._pass = self._pass, None
        _native.end_pass(compute)

    def _submit(self) -> int:
        """What is held includes earlier calls that have returned, so Ctrl-C must not drop it."""
        return uninterrupted(self._submit_held)

    def _submit_held(self) -> int:
        self._held, self._may_be_written = 0, False
        try:
            if self._pass is not None:
                self._end_pass()
            submission = _native.submit(self._device, self._encoder)
            self._kept_bytes += SUBMISSION_BYTES
            if self._kept_bytes >= _STRETCH_BYTES:
                earlier, self._stretch_end, self._kept_bytes = self._stretch_end, submission, 0
                if earlier is not None:
                    _native.wait(self._device, earlier)
            return submission
        finally:
            self._submitted_at = time.perf_counter()

    def _start_watching(self) -> None:
        try:
            threading.Thread(target=self._watch, name="polytape-webgpu", daemon=True).start()
            self._watched = True
        except RuntimeError:  # Python starts no thread while it exits.
            self._submit()

    def _watch(self) -> None:
        """Sends off the end of a burst, and ends with it."""
        time.sleep(2 * _SECONDS)
        while time.perf_counter() - self._submitted_at <= _SECONDS:
            time.sleep(2 * _SECONDS)
        actions: list[Callable[[], None]] = []
        _postponed.actions = actions
        with self._lock:
            self._watched = False
            try:
                if self._held:
                    self._submit()
            except Exception as error:
                self._failure = error
        _postponed.actions = None
        for action in actions:
            action()
