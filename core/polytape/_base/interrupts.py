"""Defers SIGINT and SIGTERM while a replay writes state, so that a step is atomic."""

from __future__ import annotations

import os
import threading
import time

# The public `signal` module converts results to enums, which takes longer than a small step.
from _signal import SIGINT, SIGTERM, getsignal, signal
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_FORCE_AFTER_SECONDS = 1.0  # After this long a second signal is delivered, in case the step hangs.


class _DeferringHandler:
    """Replaces the program's signal handlers during a step on the main thread.

    A nested step finds it already installed, and leaves everything to the outer step.
    """

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.pending: list[tuple[int, float]] = []
        self.active = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        overdue = self.pending and time.monotonic() - self.pending[0][1] > _FORCE_AFTER_SECONDS
        if self.active and not overdue:
            self.pending.append((number, time.monotonic()))
        else:
            self.pending = []
            self.handlers[number](number, frame)


_handler = _DeferringHandler()


def uninterrupted(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function, and defer Python's handlers for SIGINT and SIGTERM until it returns."""
    handler = _handler
    int_handler, term_handler = getsignal(SIGINT), getsignal(SIGTERM)
    if get_ident() != _main or (handler.active and handler in (int_handler, term_handler)):
        return function(*arguments)
    interrupts, terminates = callable(int_handler), callable(term_handler)
    try:
        handler.active = True
        if interrupts:
            if int_handler is not handler:  # It stays installed if a signal interrupts the cleanup.
                handler.handlers[SIGINT] = int_handler
            signal(SIGINT, handler)
        if terminates:
            if term_handler is not handler:
                handler.handlers[SIGTERM] = term_handler
            signal(SIGTERM, handler)
        return function(*arguments)
    finally:
        try:
            if terminates:
                signal(SIGTERM, term_handler)
            if interrupts:
                signal(SIGINT, int_handler)
        finally:
            handler.active = False
        while handler.pending:
            number, _ = handler.pending.pop(0)
            handler.handlers[number](number, None)


def _note_main_thread() -> None:
    global _main
    _main = threading.main_thread().ident


_main = threading.main_thread().ident
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_main_thread)
