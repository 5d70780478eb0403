"""Holds back Ctrl-C while a replay writes state, so that a step happens whole or not at all."""

from __future__ import annotations

import os
import threading
import time

# `signal` converts its results to enums, which takes longer than a small step.
from _signal import SIGINT, SIGTERM, getsignal, signal
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_PATIENCE = 1.0  # Seconds after which a second signal gets through, as a step may hang.


class _Holder:
    """The handler that stands in for the program's own during a step. Only the main thread has one.

    A step inside another finds it installed, and leaves all to the outer one.
    """

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.held: list[tuple[int, float]] = []
        self.active = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.active and not (self.held and time.monotonic() - self.held[0][1] > _PATIENCE):
            self.held.append((number, time.monotonic()))
        else:
            self.held = []
            self.handlers[number](number, frame)


_holder = _Holder()


def uninterrupted(function: Callable[..., T], *arguments: Any) -> T:
    """Call the function, and only then Python's handlers of the signals that came meanwhile."""
    holder = _holder
    on_interrupt, on_terminate = getsignal(SIGINT), getsignal(SIGTERM)
    if get_ident() != _main or (holder.active and holder in (on_interrupt, on_terminate)):
        return function(*arguments)
    interrupts, terminates = callable(on_interrupt), callable(on_terminate)
    try:
        holder.active = True
        if interrupts:
            if on_interrupt is not holder:  # It is left there if a signal cuts the clean-up short.
                holder.handlers[SIGINT] = on_interrupt
            signal(SIGINT, holder)
        if terminates:
            if on_terminate is not holder:
                holder.handlers[SIGTERM] = on_terminate
            signal(SIGTERM, holder)
        return function(*arguments)
    finally:
        try:
            if terminates:
                signal(SIGTERM, on_terminate)
            if interrupts:
                signal(SIGINT, on_interrupt)
        finally:
            holder.active = False
        while holder.held:
            number, _ = holder.held.pop(0)
            holder.handlers[number](number, None)


def _note_main_thread() -> None:
    global _main
    _main = threading.main_thread().ident


_main = threading.main_thread().ident
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_main_thread)
