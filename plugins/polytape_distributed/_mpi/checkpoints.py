"""Routes checkpoints through rank 0, so that the ranks need no shared file system."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from polytape.plugin import CheckpointRoute
from polytape_distributed._mpi.job import Job


class RankZeroCheckpoints(CheckpointRoute):
    """Saves and loads on rank 0.

    The ranks compare checkpoints by file name only, because the folder may differ between machines.
    """

    def __init__(self, job: Job) -> None:
        self._job = job

    def save(self, path: str | os.PathLike[str], write: Callable[[], None]) -> None:
        """Write on rank 0. No rank waits, so a script may save on all ranks or on rank 0 only."""
        self._job.record_save(Path(path).name)
        if self._job.rank == 0 or not self._job.is_rank:
            write()

    def load(
        self, path: str | os.PathLike[str], read: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """Read on rank 0, and broadcast the contents or the error."""
        if not self._job.is_rank:
            return read()
        contents: dict[str, Any] | Exception = {}
        if self._job.rank == 0:
            try:
                contents = read()
            except Exception as error:
                contents = error
        contents = self._job.broadcast(contents, f"loading the checkpoint {Path(path).name!r}")
        if isinstance(contents, Exception):
            raise contents
        return contents
