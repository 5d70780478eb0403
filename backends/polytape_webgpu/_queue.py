"""Submits to a device and waits for it, without hanging and without touching it once it is lost.

wgpu's blocking poll has no timeout, ignores Ctrl-C, and never returns on Metal if a command buffer
was killed. So a wait is a loop of polls that do not block.

A poll of a lost device either aborts the process or frees all of its buffers, those under users'
pinned arrays included. So each poll follows a check, and no call that could lose the device may
come between the two.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import wgpu

from polytape import DeviceError
from polytape_webgpu import _errors, _native

TIMEOUT_VARIABLE = "POLYTAPE_WEBGPU_TIMEOUT"
_GPU_TIMEOUT_SECONDS, _SOFTWARE_TIMEOUT_SECONDS = 120.0, 3600.0
# How long a wait spins before it sleeps. On one chip, spinning takes power from the GPU.
_DISCRETE_SPIN_SECONDS, _SHARED_SPIN_SECONDS = 10e-3, 1e-3
_MIN_SLEEP_SECONDS, _MAX_SLEEP_SECONDS = 20e-6, 10e-3
_SLEEP_SHARE = 1 / 64  # Of the time waited so far. This bounds what sleeping adds to a wait.


class Queue:
    """A device's queue, and whether the device is lost.

    Attributes:
        lock: Every call that creates a resource, writes, submits or polls holds it, since any of
            them can lose the device.
    """

    def __init__(self, device: Any, kind: str) -> None:
        self.device, self.lock = device, threading.RLock()
        self._timeout = _timeout(kind)
        self._spin_seconds = _DISCRETE_SPIN_SECONDS if kind == "discrete" else _SHARED_SPIN_SECONDS
        # A software device may need the core that spins.
        self._yield = getattr(os, "sched_yield", None) if kind == "software" else None
        self._submit_blocks = kind == "software"
        self._lost: str | None = None  # The cause.
        self._probe = device.create_buffer(size=4, usage=wgpu.BufferUsage.COPY_DST)
        self._unfinished: deque[int] = deque()
        self._on_finished = _native.work_done_callback(device, self._unfinished.popleft)
        self._mapped: Any = None  # The buffer that is mapped, or about to be.
        self._map_statuses: list[int] = []
        self._on_mapped = _native.mapped_callback(device, self._map_statuses.append)

    def raise_if_lost(self) -> None:
        if self._lost is not None:
            raise _errors.LostError(self._lost)

    def lose(self, cause: str) -> NoReturn:
        """Give the device up. It is never released, since wgpu would wait for it first."""
        if self._lost is None:
            _native.leak(self.device)
            self._lost = cause
        raise _errors.LostError(self._lost) from None

    def check(self) -> None:
        """Raise if the device is lost, even if only wgpu knows that so far."""
        self.raise_if_lost()
        if not _native.is_valid(self.device, self._probe):
            self.lose("the driver has reset or removed it")

    def wait_for_turn(self) -> None:
        """Call this before a submission. llvmpipe blocks in it until the previous one has ended."""
        if self._submit_blocks and self._unfinished:
            self.wait()

    def submit(self, encoder: Any) -> int:
        """Return the submission's index. The caller holds the lock and defers Ctrl-C."""
        self.raise_if_lost()  # The commands may use buffers that have been freed since.
        try:
            submission = _native.submit(self.device, encoder)
        except Exception:
            self.check()
            raise
        self._unfinished.append(submission)
        _native.on_work_done(self.device, self._on_finished)
        return submission

    def wait(self, submission: int | None = None, *, spin: bool = True) -> None:
        """Wait for a submission, or for all. Without `spin`, other threads get the core."""
        if submission is not None and self._has_finished(submission):
            return
        # Only sleeps count towards the timeout, so a suspended process does not reach it.
        start, stalled = time.perf_counter(), 0.0
        oldest = self._oldest_unfinished()
        self._poll()
        while not self._has_finished(submission):
            waited = time.perf_counter() - start
            if not spin or waited > self._spin_seconds:
                before, oldest = oldest, self._oldest_unfinished()
                stalled = self._sleep(waited, stalled if oldest == before else 0.0)
            elif self._yield is not None:
                self._yield()
            self._poll()

    def while_mapped(
        self, buffer: Any, size: int, use: Callable[[Any], Any], last_use: int | None = None
    ) -> Any:
        """Map a buffer after the submission `last_use`, and call `use` with the address."""
        try:
            with self.lock:
                self.check()
                self._mapped = buffer
                self._map_statuses.clear()
                # The request comes before the wait, so that the wait's last poll completes it.
                _native.request_mapping(buffer, size, self._on_mapped)
            if last_use is not None:
                self.wait(last_use)
            if not self._map_statuses:
                self._poll()
            return use(_native.mapped_address(buffer, size, self._map_statuses))
        finally:
            self.unmap()

    def unmap(self) -> None:
        """End a mapping that Ctrl-C has left. Submitting a mapped buffer aborts the process."""
        if self._mapped is not None:
            with self.lock:
                _native.unmap(self._mapped)
            self._mapped = None

    def _oldest_unfinished(self) -> int | None:
        try:
            return self._unfinished[0]
        except IndexError:
            return None

    def _has_finished(self, submission: int | None) -> bool:
        oldest = self._oldest_unfinished()
        return oldest is None or (submission is not None and oldest > submission)

    def _poll(self) -> None:
        with self.lock:
            self.check()
            _native.poll(self.device)

    def _sleep(self, waited: float, stalled: float) -> float:
        """Sleep between two polls, and return the new time since a submission last finished."""
        if stalled > self._timeout:
            self.lose(
                f"no work has finished on it for {self._timeout:g} s. If one kernel needs longer, "
                f"set {TIMEOUT_VARIABLE} to more seconds"
            )
        pause = min(max(waited * _SLEEP_SHARE, _MIN_SLEEP_SECONDS), _MAX_SLEEP_SECONDS)
        time.sleep(pause)
        return stalled + pause


def _timeout(kind: str) -> float:
    text = os.environ.get(TIMEOUT_VARIABLE)
    if not text:
        return _SOFTWARE_TIMEOUT_SECONDS if kind == "software" else _GPU_TIMEOUT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise DeviceError(f"{TIMEOUT_VARIABLE} must be seconds above 0, or inf, but is {text!r}")
    return seconds
