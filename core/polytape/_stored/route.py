"""Lets a plugin decide which process writes and reads a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any


class CheckpointRoute:
    """How a process gets to its checkpoints. A plugin for several processes overrides this."""

    def save(self, path: str | os.PathLike[str], write: Callable[[], None]) -> None:
        """`write()` gathers the state and writes the file."""
        write()

    def load(
        self, path: str | os.PathLike[str], read: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """`read()` gives the file's checked contents, as plain data and arrays."""
        return read()


current = CheckpointRoute()


def route_checkpoints(route: CheckpointRoute) -> None:
    """Send this process's `save_checkpoint` and `load_checkpoint` that way."""
    global current
    current = route
