"""The MPI job: this process's rank, and collectives that detect mismatched calls."""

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

# Within one machine, chunks that fit in the CPU cache are reduced up to 3 times as fast.
_CHUNK_BYTES = 1 << 20
_SPIN_SECONDS, _MAX_SLEEP_SECONDS = 0.005, 0.01
_SHOWN_RANKS = 8
_yield_cpu = getattr(os, "sched_yield", lambda: time.sleep(0))


class JobError(PolytapeError, RuntimeError):
    """The ranks of an MPI job disagree, or a process that is not a rank acts as one.

    It is raised in these cases:

    - A rank exits early, or the ranks reach different collectives or compute gradients for
      different tensors. At the next collective, every rank raises an error that says what each of
      them is doing.
    - The ranks get different batches to shard, or their trained weights diverge.
    - A rank saves a checkpoint that rank 0 does not save. The next collective raises.
    - `mpiexec` belongs to another MPI than the one that mpi4py loaded. The import raises.
    - A child process of a rank calls a collective.
    """


class Job:
    """A rank's connection to the other ranks.

    MPI matches collectives by their order alone, and hangs or mixes up data if the order differs.
    Each collective therefore begins with a handshake, in which the ranks compare a description of
    their `activity`.
    """

    def __init__(self, rank: int, size: int, local_rank: int, mpi: Any, comm: Any) -> None:
        """`comm` is None in a job of one rank, and in a child process of a rank."""
        self.rank, self.size, self.local_rank = rank, size, local_rank
        self._mpi, self._comm = mpi, comm
        self._process = None if comm is None else os.getpid()
        # Saved checkpoint names. Ranks other than 0 keep only those that are still unchecked.
        self._saved: set[str] = set()

    @property
    def is_rank(self) -> bool:
        return self._process == os.getpid()

    def barrier(self) -> None:
        with self._collective("at a barrier"):
            pass

    def all_reduce(self, array: np.ndarray, activity: str) -> None:
        """Sum a contiguous array over the ranks, in place."""
        flat, step = array.reshape(-1), _CHUNK_BYTES // array.itemsize
        with self._collective(activity):
            for start in range(0, flat.size if self.size > 1 else 0, step):
                self._comm.Allreduce(self._mpi.IN_PLACE, flat[start : start + step], self._mpi.SUM)

    def broadcast(self, value: T, activity: str) -> T:
        """Return rank 0's value. If it cannot be pickled, every rank raises."""
        with self._collective(activity):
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

    def gather(self, value: T, activity: str) -> list[T]:
        """Return the values of all ranks, in rank order."""
        with self._collective(activity):
            return [value] if self.size == 1 else self._comm.allgather(value)

    def end(self) -> None:
        """Wait until all ranks exit. A rank that is still in a collective gets a JobError."""
        with uninterrupted():
            while len(set(self._handshake("ending"))) > 1:
                pass

    def record_save(self, name: str) -> None:
        """Record a save, so that the next handshake can check that rank 0 made it too."""
        self._saved.add(name)

    @contextmanager
    def _collective(self, activity: str) -> Iterator[None]:
        """Run a block once all ranks have arrived. All of them raise if their activities differ."""
        if self.size > 1 and not self.is_rank:
            raise JobError(
                f"this process was started by rank {self.rank}, and only the rank itself can be "
                f'{activity}. Put that code under `if __name__ == "__main__":`'
            )
        with uninterrupted():
            if self.size > 1:
                _check_same_activity(self._handshake(activity))
            yield

    def _handshake(self, activity: str) -> tuple[str, ...]:
        """Return each rank's activity, or an empty tuple if all agree and no save is unchecked."""
        code = zlib.crc32(activity.encode())
        # One MAX reduction gives the largest code, the smallest code, and whether any save is
        # unchecked.
        header = np.array([code, -code, self.rank > 0 and bool(self._saved)], np.int64)
        _wait(self._comm.Iallreduce(self._mpi.IN_PLACE, header, self._mpi.MAX))
        if header[0] == -header[1] and not header[2]:
            return ()
        activities, saves = zip(*self._comm.allgather((activity, self._saved)), strict=True)
        if len(set(activities)) == 1:
            if self.rank > 0:
                self._saved.clear()
            _check_saves(saves)
        return activities


joined: Job | None = None


def _wait(request: Any) -> None:
    """Wait with backoff. MPI's own wait spins on a core that a slower rank may need."""
    start = time.perf_counter()
    while not request.Test():
        waited = time.perf_counter() - start
        if waited < _SPIN_SECONDS:
            _yield_cpu()
        else:
            time.sleep(min(waited / 100, _MAX_SLEEP_SECONDS))


def _check_saves(saves: tuple[set[str], ...]) -> None:
    for rank, names in enumerate(saves):
        if lost := names - saves[0]:
            raise JobError(
                f"rank {rank} saved the checkpoint {min(lost)!r} but rank 0 did not, and only rank "
                "0 writes checkpoints. Use save_safetensors for a rank's own data"
            )


def _check_same_activity(activities: tuple[str, ...]) -> None:
    ranks: dict[str, list[int]] = {}
    for rank, activity in enumerate(activities):
        ranks.setdefault(activity, []).append(rank)
    if len(ranks) > 1:
        summary = "; ".join(f"{_subject(group)} {activity}" for activity, group in ranks.items())
        raise JobError(f"the ranks are out of step: {summary}. All ranks must make the same calls")


def _subject(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _SHOWN_RANKS} more" if len(ranks) > _SHOWN_RANKS else ""
    listed = ", ".join(map(str, ranks[:_SHOWN_RANKS])) + more
    return f"rank {listed} is" if len(ranks) == 1 else f"ranks {listed} are"
