"""Holds back Ctrl-C while a replay writes state, so that a step happens whole or not at all."""

from __future__ import annotations

import _signal  # `signal` converts to enums, which takes longer than a small step.
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_SIGNALS = (_signal.SIGINT, _signal.SIGTERM)
_PATIENCE = 1.0  # Seconds after which a second signal gets through, as a step may hang.


class _Held(list[tuple[int, float]]):
    """The signals that have come, each with its time. It is their handler while it is `active`."""

    __slots__ = ("active", "handlers")
    active: bool
    handlers: dict[int, Any]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.active and not (self and time.monotonic() - self[0][1] > _PATIENCE):
            self.append((number, time.monotonic()))
        else:
            self.clear()
            self.handlers[number](number, frame)


def uninterrupted(function: Callable[..., T], *arguments: Any) -> T:
    """Call the function, and only then Python's handlers of the signals that came meanwhile."""
    if threading.get_ident() != threading.main_thread().ident:
        return function(*arguments)
    held = _Held()
    held.active = True
    held.handlers = handlers = {}
    try:
        for number in _SIGNALS:
            if callable(handler := _signal.getsignal(number)):
                handlers[number] = handler
                _signal.signal(number, held)
        return function(*arguments)
    finally:
        try:
            for number in reversed(handlers):
                _signal.signal(number, handlers[number])
        finally:
            held.active = False
        for number, _ in held:
            handlers[number](number, None)
