"""This process's place among the ranks, and what they do together."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from polytape import PolytapeError
from polytape_distributed._mpi.signals import uninterrupted

T = TypeVar("T")

# Between processes of one machine, pieces that stay in the cache are up to 3 times as fast.
_PIECE_BYTES = 1 << 20
_SPIN_SECONDS, _LONGEST_NAP = 0.005, 0.01
_SHOWN_RANKS = 8
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


class JobError(PolytapeError, RuntimeError):
    """The ranks of an MPI job disagree, or this process is not the rank that it is taken for."""


class Job:
    """MPI pairs collective calls by their order alone, and hangs or mixes data up if that differs.

    So each begins with a meeting, at which the ranks compare what they are `doing`.
    """

    def __init__(self, rank: int, size: int, local_rank: int, mpi: Any, comm: Any) -> None:
        """A process that a rank has started gets no `comm`."""
        self.rank, self.size, self.local_rank = rank, size, local_rank
        self._mpi, self._comm = mpi, comm
        self._process = None if comm is None else os.getpid()
        self._saved: set[str] = set()  # Beyond rank 0, only those that have not been checked.

    @property
    def is_rank(self) -> bool:
        return self._process == os.getpid()

    def barrier(self) -> None:
        with self._together("at a barrier"):
            pass

    def sum(self, array: np.ndarray, doing: str) -> None:
        """Add up a contiguous array over the ranks, in place."""
        flat, step = array.reshape(-1), _PIECE_BYTES // array.itemsize
        with self._together(doing):
            for start in range(0, flat.size if self.size > 1 else 0, step):
                self._comm.Allreduce(self._mpi.IN_PLACE, flat[start : start + step], self._mpi.SUM)

    def broadcast(self, value: T, doing: str) -> T:
        """Rank 0's value. If it cannot be pickled, every rank raises."""
        with self._together(doing):
            if self.rank > 0:
                value, problem = self._comm.bcast(None)
                if problem:
                    raise JobError(f"rank 0 cannot send its value: {problem}")
            elif self.size > 1:
                try:
                    self._comm.bcast((value, None))
                except Exception as error:  # Pickling comes first, so nothing has been sent.
                    self._comm.bcast((None, repr(error)))
                    raise
        return value

    def gather(self, value: T, doing: str) -> list[T]:
        """Each rank's value."""
        with self._together(doing):
            return [value] if self.size == 1 else self._comm.allgather(value)

    def end(self) -> None:
        """Stay until all ranks end. One that still needs this one learns that it is gone."""
        with uninterrupted():
            while len(set(self._meet("ending"))) > 1:
                pass

    def note_save(self, name: str) -> None:
        """Only rank 0 writes, so the next meeting checks that no other meant a file of its own."""
        self._saved.add(name)

    @contextmanager
    def _together(self, doing: str) -> Iterator[None]:
        """Run a block once all ranks are there. If they are not `doing` the same, each raises."""
        if self.size > 1 and not self.is_rank:
            raise JobError(
                f"this process was started by rank {self.rank}, and only the rank itself can be "
                f'{doing}: keep that under `if __name__ == "__main__":`'
            )
        with uninterrupted():
            if self.size > 1:
                _check_alike(self._meet(doing))
            yield

    def _meet(self, doing: str) -> tuple[str, ...]:
        """What each rank is doing, or nothing if all is well."""
        code = zlib.crc32(doing.encode())
        # The largest of these tell whether all codes are one, and whether any save was left out.
        header = np.array([code, -code, self.rank > 0 and bool(self._saved)], np.int64)
        _wait(self._comm.Iallreduce(self._mpi.IN_PLACE, header, self._mpi.MAX))
        if header[0] == -header[1] and not header[2]:
            return ()
        doings, saves = zip(*self._comm.allgather((doing, self._saved)), strict=True)
        if len(set(doings)) == 1:
            if self.rank > 0:
                self._saved.clear()
            _check_saves(saves)
        return doings


joined: Job | None = None


def _wait(request: Any) -> None:
    """MPI's own wait spins, on a core that a slower rank may need."""
    start = time.perf_counter()
    while not request.Test():
        if (waited := time.perf_counter() - start) < _SPIN_SECONDS:
            _give_way()
        else:
            time.sleep(min(waited / 100, _LONGEST_NAP))


def _check_saves(saves: tuple[set[str], ...]) -> None:
    for rank, names in enumerate(saves):
        if lost := names - saves[0]:
            raise JobError(
                f"rank {rank} saved the checkpoint {min(lost)!r} and rank 0, which alone writes "
                "checkpoints, did not: for a rank's own data, use save_safetensors"
            )


def _check_alike(doings: tuple[str, ...]) -> None:
    ranks: dict[str, list[int]] = {}
    for rank, doing in enumerate(doings):
        ranks.setdefault(doing, []).append(rank)
    if len(ranks) > 1:
        found = "; ".join(f"{_subject(some)} {doing}" for doing, some in ranks.items())
        raise JobError(f"the ranks are out of step: {found}. All must make the same calls")


def _subject(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _SHOWN_RANKS} more" * (len(ranks) > _SHOWN_RANKS)
    listed = ", ".join(map(str, ranks[:_SHOWN_RANKS])) + more
    return f"rank {listed} is" if len(ranks) == 1 else f"ranks {listed} are"
