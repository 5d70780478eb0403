"""Lets a plugin decide which process writes and reads a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any


class CheckpointRoute:
    """Controls how a process accesses checkpoints. A multi-process plugin subclasses it."""

    def save(self, path: str | os.PathLike[str], write: Callable[[], None]) -> None:
        """Save a checkpoint. Calling `write()` gathers the state and writes the file."""
        write()

    def load(
        self, path: str | os.PathLike[str], read: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """Load a checkpoint. `read()` returns the verified contents as plain data and arrays."""
        return read()


current = CheckpointRoute()


def route_checkpoints(route: CheckpointRoute) -> None:
    """Make this process's `save_checkpoint` and `load_checkpoint` go through `route`."""
    global current
    current = route
