"""The engines that are open in this process, and what becomes of them at its exit and in a fork."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

from polytape._base.errors import DeviceError
from polytape._engine import devices
from polytape._engine.faults import report_unraised
from polytape._engine.loans import Loans

if TYPE_CHECKING:
    from polytape._engine.engine import Engine

_open: weakref.WeakSet[Engine] = weakref.WeakSet()
_lock = threading.RLock()


def opened(engine: Engine) -> None:
    with _lock:
        _open.add(engine)


def open_engines() -> list[Engine]:
    with _lock:
        return [engine for engine in _open if engine._unusable is None]


@atexit.register
def _finish_work() -> None:
    """llvmpipe crashes the process if it is torn down with work in flight.

    Only daemon threads are left by now, and each ends at its next use of an engine.
    """
    engines = open_engines()
    for engine in engines:
        engine._last_thread = threading.get_ident()
    for engine in engines:
        with suppress(DeviceError), engine._guard():
            report_unraised(engine._faults.drain())
            engine.synchronize()


def _after_fork() -> None:
    global _lock
    _lock, devices.lock = threading.RLock(), threading.RLock()
    for engine in _open:
        engine._lock = threading.RLock()
        if engine._target is not None:
            engine._unusable = devices.FORKED
            engine._release.detach()
            engine._loans = Loans(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
