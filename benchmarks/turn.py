"""A process's side of sharing the device with the others that are being prepared."""

from __future__ import annotations

from collections.abc import Callable


class Turn:
    """`ask` sends a word to the pool and waits for its consent. None means that nothing shares."""

    def __init__(self, ask: Callable[[str], object] | None = None) -> None:
        self._ask, self._held, self._alone = ask, False, False
        self.shared = ask is not None

    def take(self) -> None:
        """Wait until no other process has the turn."""
        if self._ask and not self._held:
            self._ask("take")
            self._held = True

    def give(self) -> None:
        if self._ask and self._held and not self._alone:
            self._ask("give")
            self._held = False

    def be_alone(self) -> None:
        """Have all the other processes stopped, until this one ends."""
        self.take()
        if self._ask and not self._alone:
            self._ask("alone")
            self._alone = True
