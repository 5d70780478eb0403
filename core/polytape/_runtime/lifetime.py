"""Tracks the process's device contexts, for out-of-memory recovery, process exit and fork."""

from __future__ import annotations

import atexit
import functools
import gc
import os
import threading
import weakref
from contextlib import suppress

from polytape._base.errors import DeviceError
from polytape._plugins import devices
from polytape._runtime.context import DeviceContext
from polytape._runtime.error_words import log_errors

_contexts: weakref.WeakSet[DeviceContext] = weakref.WeakSet()
_lock = threading.RLock()


def register(context: DeviceContext) -> None:
    """Track a new context, and let its pool reclaim memory from the others."""
    context.pool.reclaim = functools.partial(_reclaim_memory, weakref.ref(context))
    with _lock:
        _contexts.add(context)


def open_contexts() -> list[DeviceContext]:
    with _lock:
        return [context for context in _contexts if context.is_open]


def _reclaim_memory(requester: weakref.ref[DeviceContext]) -> None:
    """Free the requester's cached values, all garbage, and the pools of idle engines."""
    if (context := requester()) is not None:
        context.drop_cached_values()
    gc.collect()
    for other in open_contexts():
        if other.compiler is not None and other.lock.acquire(blocking=False):
            try:
                if other.is_open:
                    other.pool.release_cached()
                    other.memory.synchronize()
            finally:
                other.lock.release()


@atexit.register
def _finish_work() -> None:
    """Wait for queued work, because llvmpipe crashes if it is torn down with work in flight.

    Only daemon threads are left at this point. Each exits at its next use of an engine.
    """
    contexts = open_contexts()
    for context in contexts:
        context.restrict_to_current_thread()
    for context in contexts:
        with suppress(DeviceError), context.locked():
            log_errors(context.error_words.drain())
            context.synchronize()


def _after_fork() -> None:
    global _lock
    _lock, devices.lock = threading.RLock(), threading.RLock()
    for context in _contexts:
        context.reset_after_fork(devices.FORKED)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
