"""Suspends this thread's trace function, which slows down all Python code that runs under it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# `sys.settrace(None)` would have Python 3.12 and later rewrite all running code, twice.
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend, _resume = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{verb}Tracing", ctypes.pythonapi))
    for verb in ("Enter", "Leave")
)


def without_tracing(function: Callable[..., T], *arguments: Any) -> T:
    """Use this within `sys.call_tracing`, which undoes a suspension that Ctrl-C cuts short."""
    state = _thread_state()
    _suspend(state)
    try:
        return function(*arguments)
    finally:
        _resume(state)
