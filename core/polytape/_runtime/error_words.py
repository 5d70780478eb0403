"""Turns a check that fails on the device into an exception at the next read.

A kernel cannot raise. A failing check stores the number of its site in an *error word* in device
memory, which the host reads together with the next result. Zero means that nothing has failed.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from polytape._base.dtypes import Spec, int32
from polytape._base.errors import PolytapeError
from polytape._compiler.graph.checks import WORD, Site
from polytape._device import Window
from polytape._runtime.storage import Storage, StorageOwner

log = logging.getLogger("polytape")

_COMBINED_READ_BYTES = 4096  # A tensor of up to this size is read in one transfer with the word.


class Checks(NamedTuple):
    """A runner's check sites, numbered from `base + 1`. `base_storage` holds `base`."""

    sites: Sequence[Site]
    base: int
    base_storage: Storage


@dataclass(eq=False)
class _PendingChecks:
    """The checks that one thread has queued since its error word was last read.

    Attributes:
        since: The storage version at the time of the first check.
        users: The identifiers of that thread and of the threads that have used its results.
        sites: The sites of each runner, by their base.
    """

    word: Storage
    thread: threading.Thread
    since: int
    users: set[int]
    sites: dict[int, Sequence[Site]] = field(default_factory=dict)

    def error(self, number: int) -> PolytapeError:
        base = max(base for base in self.sites if base < number)
        error, message, origin = self.sites[base][number - base - 1]
        location = f"at {origin}" if origin else "in a tape without source lines"
        return error(
            f"{message}. The device found this {location}, and what has been computed from that "
            "op's result is not valid"
        )


def log_errors(errors: Iterable[PolytapeError]) -> None:
    """Log the errors of failed checks when there is no caller left to raise them to."""
    for error in errors:
        log.error("%s: %s", type(error).__name__, error)


class ErrorWords:
    """An engine's error words, one for each thread that has `pending` checks.

    The caller of every method holds the engine's lock.
    """

    def __init__(self, owner: StorageOwner) -> None:
        self.pending: dict[int, _PendingChecks] = {}
        self._owner = owner
        # Words that hold zero are reused, because prepared replays contain their addresses.
        self._spare: list[Storage] = []
        self._site_count = 0

    def register(self, sites: Sequence[Site]) -> Checks:
        """Give a runner's sites numbers that are unique on this engine."""
        base = self._site_count
        self._site_count += len(sites)
        return Checks(sites, base, self._owner.upload(np.array(base, int32)))

    def arguments_for(self, checks: Checks, operands: Sequence[Storage]) -> tuple[Storage, Storage]:
        """Return the base and the error word for a run that this thread is about to queue."""
        sites, base, base_storage = checks
        pending = self.pending.get(threading.get_ident())
        if pending is None or len(self.pending) > 1:
            self.track_dependencies(operands)
            pending = pending or self._begin()
        pending.sites[base] = sites
        return base_storage, pending.word

    def track_dependencies(self, operands: Sequence[Storage]) -> None:
        """Make this thread's reads check the word of any thread that produced these operands."""
        thread = threading.get_ident()
        for pending in self.pending.values():
            if thread not in pending.users and any(
                x.writer_thread in pending.users and x.version > pending.since for x in operands
            ):
                pending.users.add(thread)

    def read(self, storage: Storage, spec: Spec) -> np.ndarray:
        """Return `storage.read(spec)`, or raise the error of a failed check."""
        threads = self._threads_to_check(storage)
        if len(threads) != 1 or not 0 < storage.nbytes <= _COMBINED_READ_BYTES:
            self._raise_first(threads)
            return storage.read(spec)
        # Copy the tensor behind the word, so that one transfer brings both to the host.
        memory, buffer = self._owner.memory, self.pending[threads[0]].word.block.buffer
        start, size = self._owner.limits.alignment, storage.window.size
        memory.copy([(storage.window, Window(buffer, start, size))])
        data = memory.read(Window(buffer, 0, start + size), start + storage.nbytes)
        self._end(threads[0], data[: WORD.nbytes].view(int32).item())
        return data[start:].view(spec.dtype).reshape(spec.shape)

    def raise_pending(self, storage: Storage | None = None) -> None:
        """Wait for the checks that affect this thread or this storage, and raise if one failed."""
        self._raise_first(self._threads_to_check(storage))

    def drain(self) -> list[PolytapeError]:
        """Return the errors of all threads. This is for an engine that will not be read again."""
        errors = []
        for thread in list(self.pending):
            try:
                self._raise_first([thread])
            except PolytapeError as error:
                if thread not in self.pending:  # Otherwise the device is lost, and the word too.
                    errors.append(error)
        self.pending.clear()
        self.release_spare()
        return errors

    def release_spare(self) -> None:
        self._spare.clear()

    def _begin(self) -> _PendingChecks:
        owner = self._owner
        if self._spare:
            word = self._spare.pop()
        else:
            word = Storage(owner, owner.limits.alignment + _COMBINED_READ_BYTES)
            word.write(np.zeros(*WORD))
        thread, since = threading.get_ident(), next(owner.storage_versions)
        self.pending[thread] = _PendingChecks(word, threading.current_thread(), since, {thread})
        return self.pending[thread]

    def _threads_to_check(self, storage: Storage | None) -> list[int]:
        """Return the threads whose words a read must check, including any that have exited."""
        if storage is not None:
            self.track_dependencies([storage])
        reader = threading.get_ident()
        return [
            thread
            for thread, pending in self.pending.items()
            if reader in pending.users or not pending.thread.is_alive()
        ]

    def _raise_first(self, threads: Sequence[int]) -> None:
        for thread in threads:
            data = self._owner.memory.read(self.pending[thread].word.window, WORD.nbytes)
            self._end(thread, data.view(int32).item())

    def _end(self, thread: int, number: int) -> None:
        pending = self.pending.pop(thread)
        if number:
            raise pending.error(number)
        self._spare.append(pending.word)
