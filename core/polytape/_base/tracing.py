"""Suspends this thread's trace function, which slows down all Python code that runs under it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# `sys.settrace(None)` would make Python 3.12 and later reinstrument all running code twice.
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend, _resume = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{verb}Tracing", ctypes.pythonapi))
    for verb in ("Enter", "Leave")
)


def without_tracing(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function with tracing suspended.

    Use this inside `sys.call_tracing`, which restores tracing if Ctrl-C interrupts the cleanup.
    """
    state = _thread_state()
    _suspend(state)
    try:
        return function(*arguments)
    finally:
        _resume(state)
