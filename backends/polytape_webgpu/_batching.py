"""Batches replays into submissions, and limits how far the host runs ahead of the GPU.

A submission costs both the host and the GPU as much as several small kernels, so replays that
follow each other closely share one. The driver holds memory for each unfinished submission and for
the writes before it, and WebGPU puts no limit on that memory.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from polytape.plugin import uninterrupted
from polytape_webgpu import _native
from polytape_webgpu._completion import CompletionCounter
from polytape_webgpu._queue import Queue

_SECONDS = 1e-3  # Work is batched only this soon after a submission, and for about this long.
_MAX_BATCH = 8
_THROTTLE_BYTES = 32 << 20  # After each such amount, the host waits for the previous one.
_SUBMISSION_BYTES = 1 << 20  # Roughly what NVIDIA's driver holds for a submission.
_HELD_BYTES = 256 << 10  # For each replay or copy of a submission, if that comes to more.
_WRITE_BYTES = 16 << 10  # A smaller write is counted as this size.


def _encode_nothing(encoder: Any) -> None:
    pass


class _Postponed(threading.local):
    actions: list[Callable[[], None]] | None = None


_postponed = _Postponed()


def outside_submission(action: Callable[[], None]) -> None:
    """Run an action that flushes, deferring it if this thread holds a batcher's lock.

    That happens when the garbage collector runs a finalizer on the batcher's timer thread.
    """
    if _postponed.actions is None:
        action()
    else:
        _postponed.actions.append(action)


class Batcher:
    """Collects commands for one queue. Any other use of the queue must call `flush` first."""

    def __init__(self, queue: Queue, counter: CompletionCounter | None) -> None:
        self._queue, self._lock, self._counter = queue, queue.lock, counter
        self._encoder: Any = None
        self._pass: Any = None  # The encoder's compute pass, while one is open.
        self._held, self._submitted_at, self._has_timer = 0, 0.0, False
        self._failure: Exception | None = None
        self._in_flight_bytes = 0
        self._writes_pending = False  # Since the last submission.
        self._throttle_submission: int | None = None

    def add(self, encode: Callable[[Any], None]) -> None:
        with self._lock:
            self._encode(encode)
            self._pace()

    def dispatch(self, dispatches: Sequence[_native.Dispatch]) -> None:
        """Add a replay. Consecutive replays share a compute pass, since a pass costs host time."""
        with self._lock:
            self._open_batch()
            if self._pass is None:
                self._end_copies()
                self._pass = _native.begin_pass(self._encoder)
            _native.encode_dispatches(dispatches, self._pass)
            self._pace()

    def flush(self, last: Callable[[Any], None] | None = None) -> int | None:
        """Submit the batch, followed by `last`. Return the submission's index, if there is one."""
        with self._lock:
            failure, self._failure = self._failure, None
            if failure is not None:
                raise failure
            self._queue.raise_if_lost()
            if last is not None:
                self._encode(last)
            submission = self._submit() if self._held else None
            self._submitted_at = 0.0  # The caller will wait, so submit the next work at once.
            self._writes_pending = True
            return submission

    def send(self) -> int | None:
        """Like `flush`, but always submit, which also sends the pending writes.

        wgpu's `queue.submit([])` would do the same, but aborts the process if the device is lost.
        """
        return self.flush(_encode_nothing)

    def finish(self) -> None:
        """Wait for all work and writes."""
        self.flush(_encode_nothing if self._writes_pending else None)
        self._queue.wait()

    def validate(self, dispatch: _native.Dispatch) -> None:
        """Raise any error that a dispatch would, from a submission that holds no other work."""
        with self._lock:
            if self._counter is not None and self._counter.has_writes:
                self._submit_writes()  # They would go uncounted with that submission.
            self._queue.wait_for_turn()
            _native.validate(self._queue.device, dispatch)

    def count(self, nbytes: int) -> None:
        """Account for a write that was just queued, and for the driver's memory for it."""
        with self._lock:
            self._writes_pending = True
            if self._counter is not None:
                self._counter.has_writes = True
            self._in_flight_bytes += max(nbytes, _WRITE_BYTES)
            if self._in_flight_bytes >= _THROTTLE_BYTES:
                self._submit_writes()

    def _submit_writes(self) -> None:
        self._open_batch()
        self._submit()

    def _pace(self) -> None:
        if self._held >= _MAX_BATCH or time.perf_counter() - self._submitted_at > _SECONDS:
            self._submit()
        elif not self._has_timer:
            self._start_timer()

    def _open_batch(self) -> None:
        if not self._held:
            self._queue.raise_if_lost()
            self._encoder = _native.encoder(self._queue.device)
            # Only a pass adds to the counter, so a submission of copies or writes gets one too.
            self._pass = None if self._counter is None else _native.begin_pass(self._encoder)
        self._held += 1

    def _encode(self, encode: Callable[[Any], None]) -> None:
        self._open_batch()
        if self._pass is not None:
            uninterrupted(self._end_pass)
        encode(self._encoder)

    def _end_pass(self) -> None:
        compute, self._pass = self._pass, None
        if self._counter is not None:
            self._counter.end_pass(compute)
        _native.end_pass(compute)

    def _end_copies(self) -> None:
        if self._counter is not None:
            self._counter.end_copies(self._encoder)

    def _submit(self) -> int:
        """Submit the batch. It holds calls that have returned, so Ctrl-C must not drop it."""
        self._queue.wait_for_turn()
        nbytes = max(_SUBMISSION_BYTES, self._held * _HELD_BYTES)
        submission = uninterrupted(self._submit_held)
        self._in_flight_bytes += nbytes
        if self._in_flight_bytes >= _THROTTLE_BYTES:
            earlier, self._throttle_submission = self._throttle_submission, submission
            self._in_flight_bytes = 0
            if earlier is not None:
                self._queue.wait(earlier, spin=False)  # The device has much more work queued.
        self._submitted_at = time.perf_counter()
        return submission

    def _submit_held(self) -> int:
        self._held, self._writes_pending = 0, False
        if self._pass is not None:
            self._end_pass()
        else:
            self._end_copies()
        if self._counter is not None:
            self._counter.end_writes()
        return self._queue.submit(self._encoder)

    def _start_timer(self) -> None:
        try:
            threading.Thread(
                target=self._submit_after_burst, name="polytape-webgpu", daemon=True
            ).start()
            self._has_timer = True
        except RuntimeError:  # Python cannot start a thread while it is exiting.
            self._submit()

    def _submit_after_burst(self) -> None:
        """Wait on the timer thread for a burst of replays to end, and submit what remains."""
        time.sleep(2 * _SECONDS)
        while time.perf_counter() - self._submitted_at <= _SECONDS:
            time.sleep(2 * _SECONDS)
        actions: list[Callable[[], None]] = []
        _postponed.actions = actions
        with self._lock:
            self._has_timer = False
            try:
                if self._held:
                    self._submit()
            except Exception as error:
                self._failure = error
        _postponed.actions = None
        for action in actions:
            action()
