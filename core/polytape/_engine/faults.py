"""Error words: how a check that fails on the device becomes an exception at the next read."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from polytape._base.dtypes import Spec, int32
from polytape._base.errors import PolytapeError
from polytape._compiler.checks import WORD, Site
from polytape._device import Window
from polytape._engine.storage import Storage, new_version

if TYPE_CHECKING:
    from polytape._engine.engine import Engine

log = logging.getLogger("polytape")

_RIDE_ALONG_BYTES = 4096  # A tensor of up to this size is read in one transfer with the word.


class Checks(NamedTuple):
    """A runner's sites. They have the numbers after `base`, which `stored` holds on the device."""

    sites: Sequence[Site]
    base: int
    stored: Storage


@dataclass(eq=False)
class _Pending:
    """The checks that one thread has queued since its word was last read.

    `users` are the identifiers of that thread, and of those that have since used its results.
    """

    word: Storage
    thread: threading.Thread
    since: int  # A storage version.
    users: set[int]
    sites: dict[int, Sequence[Site]] = field(default_factory=dict)

    def error(self, number: int) -> PolytapeError:
        base = max(base for base in self.sites if base < number)
        error, message, origin = self.sites[base][number - base - 1]
        place = f"at {origin}" if origin else "in a tape without source lines"
        return error(
            f"{message}. The device found this {place}, and what has been computed from that "
            "op's result is not valid"
        )


def report_unraised(errors: Iterable[PolytapeError]) -> None:
    """For the errors of checks that there is no caller left to raise to."""
    for error in errors:
        log.error("%s: %s", type(error).__name__, error)


class Faults:
    """An engine's error words, one for each thread that has checks `pending`. Hold its lock."""

    def __init__(self) -> None:
        self.pending: dict[int, _Pending] = {}
        self._spare: list[Storage] = []  # Words that hold 0. Prepared replays know their addresses.
        self._sites = 0

    def register(self, engine: Engine, sites: Sequence[Site]) -> Checks:
        """Give a runner's sites numbers that no others of this engine have."""
        base, self._sites = self._sites, self._sites + len(sites)
        return Checks(sites, base, engine._upload(np.array(base, int32)))

    def arguments_for(self, checks: Checks, operands: Sequence[Storage]) -> tuple[Storage, Storage]:
        """The base and the word for a run on these operands that this thread is about to queue."""
        sites, base, stored = checks
        pending = self.pending.get(threading.get_ident())
        if pending is None or len(self.pending) > 1:
            self.follow(operands)
            pending = pending or self._begin(stored.executor)
        pending.sites[base] = sites
        return stored, pending.word

    def follow(self, operands: Sequence[Storage]) -> None:
        """If these may be invalid results of another thread, this one's reads must find out."""
        thread = threading.get_ident()
        for pending in self.pending.values():
            if thread not in pending.users and any(
                x.writer in pending.users and x.version > pending.since for x in operands
            ):
                pending.users.add(thread)

    def read(self, storage: Storage, spec: Spec) -> np.ndarray:
        """`storage.read(spec)`, unless a check has failed."""
        due = self._due(storage)
        if len(due) != 1 or not 0 < storage.nbytes <= _RIDE_ALONG_BYTES:
            self._raise_first(due)
            return storage.read(spec)
        engine, buffer = storage.executor, self.pending[due[0]].word.block.buffer
        start, size = engine.limits.alignment, storage.window.size
        engine._memory.copy([(storage.window, Window(buffer, start, size))])
        data = engine._memory.read(Window(buffer, 0, start + size), start + storage.nbytes)
        self._end(due[0], data[: WORD.nbytes].view(int32).item())
        return data[start:].view(spec.dtype).reshape(spec.shape)

    def raise_pending(self, storage: Storage | None = None) -> None:
        """Wait for the checks that concern this thread or this storage, and raise if one failed."""
        self._raise_first(self._due(storage))

    def drain(self) -> list[PolytapeError]:
        """The errors of all threads, for an engine that will not be read again."""
        errors = []
        for thread in list(self.pending):
            try:
                self._raise_first([thread])
            except PolytapeError as error:
                if thread not in self.pending:  # Else the device is lost, and the word with it.
                    errors.append(error)
        self.pending.clear()
        self.release_spare()
        return errors

    def release_spare(self) -> None:
        self._spare.clear()

    def _begin(self, engine: Engine) -> _Pending:
        if self._spare:
            word = self._spare.pop()
        else:
            word = Storage(engine, engine.limits.alignment + _RIDE_ALONG_BYTES)
            word.write(np.zeros(*WORD))
        thread = threading.get_ident()
        self.pending[thread] = _Pending(word, threading.current_thread(), new_version(), {thread})
        return self.pending[thread]

    def _due(self, storage: Storage | None) -> list[int]:
        """The threads whose words a read has to look at. One that has ended reads no more."""
        if storage is not None:
            self.follow([storage])
        reader = threading.get_ident()
        return [
            thread
            for thread, pending in self.pending.items()
            if reader in pending.users or not pending.thread.is_alive()
        ]

    def _raise_first(self, threads: Sequence[int]) -> None:
        for thread in threads:
            word = self.pending[thread].word
            data = word.executor._memory.read(word.window, WORD.nbytes)
            self._end(thread, data.view(int32).item())

    def _end(self, thread: int, number: int) -> None:
        pending = self.pending.pop(thread)
        if number:
            raise pending.error(number)
        self._spare.append(pending.word)
