"""A worker's side of the lock that keeps concurrent benchmarks from disturbing each other."""

from __future__ import annotations

from collections.abc import Callable


class DeviceLock:
    """Requests the device from the pool.

    `ask` sends a request and blocks until it is granted. It is None if no other worker is running.
    """

    def __init__(self, ask: Callable[[str], object] | None = None) -> None:
        self._ask, self._held, self._exclusive = ask, False, False
        self.shared = ask is not None

    def acquire(self) -> None:
        """Wait until no other worker holds the lock."""
        if self._ask and not self._held:
            self._ask("acquire")
            self._held = True

    def release(self) -> None:
        if self._ask and self._held and not self._exclusive:
            self._ask("release")
            self._held = False

    def pause_others(self) -> None:
        """Acquire the lock, and pause all other workers until this one exits."""
        self.acquire()
        if self._ask and not self._exclusive:
            self._ask("pause_others")
            self._exclusive = True
