"""Rank 0 writes and reads the checkpoints, so the others need not see its disk."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from polytape.plugin import CheckpointRoute
from polytape_distributed._mpi.job import Job


class ThroughRankZero(CheckpointRoute):
    """Files are compared by name, since each machine may have them in another folder."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def save(self, path: str | os.PathLike[str], write: Callable[[], None]) -> None:
        """Nobody waits, so a script may save on every rank or on rank 0 alone."""
        self._job.note_save(Path(path).name)
        if self._job.rank == 0 or not self._job.is_rank:
            write()

    def load(
        self, path: str | os.PathLike[str], read: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """Every rank gets the same contents, or the same error."""
        if not self._job.is_rank:
            return read()
        found: dict[str, Any] | Exception = {}
        if self._job.rank == 0:
            try:
                found = read()
            except Exception as error:
                found = error
        found = self._job.broadcast(found, f"loading the checkpoint {Path(path).name!r}")
        if isinstance(found, Exception):
            raise found
        return found
