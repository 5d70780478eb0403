"""Tracks the lifetime of memory that is exported to, or borrowed from, another library."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from polytape._base.dlpack import View
from polytape._base.errors import ArgumentError, DeviceError
from polytape._base.lru import Lru
from polytape._device import Exchange, Memory, Window
from polytape._runtime.pool import Block, Pool
from polytape._runtime.storage import Storage, StorageOwner, prepare_to_export, storage_of
from polytape._tensor.tensor import Tensor

_MAX_IN_FLIGHT = 8  # Borrowed arrays that are kept alive only because queued work may read them.
_MAX_BLOCKS = 256


class _ReleasedExport(NamedTuple):
    storage: Storage
    ordered: bool


class Borrows:
    """One engine's exports and borrows.

    A finalizer can run at any moment on any thread, so it only queues a release. The engine calls
    `process_releases` under its lock before it queues more work.

    Attributes:
        exchange: The backend's interface for sharing memory, or None if it cannot share.
        has_releases: Whether `process_releases` has work to do.
        has_borrowed: Whether any tensor has ever used another library's memory.
    """

    def __init__(self, exchange: Exchange | None) -> None:
        self.exchange = exchange
        self.has_releases = self.has_borrowed = False
        self._released: deque[object] = deque()
        self._in_flight: deque[tuple[Callable[[bool], bool], object]] = deque()
        self._exported: weakref.WeakSet[Storage] = weakref.WeakSet()
        # Prepared replays are keyed by block, so an address that recurs must get the same block.
        self._blocks: Lru[tuple[int, int], Block] = Lru(_MAX_BLOCKS)
        self._open = True

    def export(self, tensor: Tensor, *, ordered: bool) -> Export:
        """Fix the tensor's address until the returned object is garbage."""
        storage = prepare_to_export(tensor)
        self._exported.add(storage)
        return Export(self, storage, ordered)

    def export_forever(self, tensor: Tensor) -> None:
        """Export through a protocol that never reports when the consumer has finished."""
        if not storage_of(tensor).exported_forever:
            storage = prepare_to_export(tensor)
            self._exported.add(storage)
            storage.exported_forever = True

    def borrow(self, owner: StorageOwner, view: View) -> Tensor:
        """Return a tensor over another library's memory."""
        assert self.exchange is not None
        key = view.address, view.spec.nbytes
        block = self._blocks.get(key) or self._blocks.put(
            key, Block(self.exchange.buffer(*key), 0, view.spec.nbytes)
        )
        tensor = Tensor(view.spec, BorrowedStorage(self, owner, view, block))
        tensor.impl.guarded = self.has_borrowed = True
        return tensor

    def check_no_overlap(self, written: Iterable[object], others: Sequence[object]) -> None:
        """Raise ArgumentError if a written tensor overlaps another, since tapes assume none do."""
        for tensor in written:
            own = self._address_range(tensor)
            if own is None:
                continue
            ranges = [self._address_range(other) for other in others if other is not tensor]
            if any(other and other[0] < own[1] and own[0] < other[1] for other in ranges):
                raise ArgumentError(
                    "a jit function or a program writes a tensor whose memory another of its "
                    "tensors shares: use one tensor for both, or from_dlpack(..., copy=True)"
                )

    def _address_range(self, tensor: object) -> tuple[int, int] | None:
        if not (isinstance(tensor, Tensor) and self.exchange and storage_of(tensor).external_refs):
            return None
        start = self.exchange.address(storage_of(tensor).window)
        return start, start + tensor.spec.nbytes

    def release(self, reference: object) -> None:
        """Queue the end of an export, or keep a borrowed array until queued work has finished."""
        is_async = self.exchange is not None and self.exchange.stream is not None
        if self._open and (is_async or isinstance(reference, _ReleasedExport)):
            self._released.append(reference)
            self.has_releases = True

    def process_releases(self) -> None:
        """Act on the queued releases. The caller holds the engine's lock."""
        exchange: Any = self.exchange
        self.has_releases = False
        released = [self._released.popleft() for _ in range(len(self._released))]
        if any(isinstance(x, _ReleasedExport) and not x.ordered for x in released):
            exchange.wait_for_all()
        for reference in released:
            if isinstance(reference, _ReleasedExport):
                reference.storage.external_refs -= 1
            else:
                self._in_flight.append((exchange.mark(), reference))
        while self._in_flight:
            has_finished, _ = self._in_flight[0]
            must_wait = len(self._in_flight) > _MAX_IN_FLIGHT
            if not has_finished(must_wait):
                self.has_releases = True
                break
            self._in_flight.popleft()

    def close(self, memory: Memory, pool: Pool) -> None:
        """Let exported memory outlive the engine. It is freed when its consumer releases it."""
        with suppress(DeviceError):  # A lost device must still close.
            memory.synchronize()
            self.process_releases()
        self._in_flight.clear()
        self._open = self.has_releases = False
        for storage in self._exported:
            if storage.external_refs and pool.disown(storage.block):
                weakref.finalize(storage, memory.free, storage.block.buffer).atexit = False


class Export:
    """Another library's reference to a storage.

    `ordered` is true if the consumer's stream always stays in order with the engine's.
    """

    def __init__(self, borrows: Borrows, storage: Storage, ordered: bool) -> None:
        self._borrows, self.storage, self.ordered = borrows, storage, ordered

    def __del__(self) -> None:
        self._borrows.release(_ReleasedExport(self.storage, self.ordered))


class BorrowedStorage(Storage):
    """Another library's memory. It has no padding, so its window ends at its last byte."""

    __slots__ = ("_array", "_borrows", "read_only")

    def __init__(self, borrows: Borrows, owner: StorageOwner, view: View, block: Block) -> None:
        super().__init__(owner, view.spec.nbytes, block)
        self._borrows, self._array, self.read_only = borrows, view.owner, view.read_only
        self.external_refs, self.resident = 1, True

    def __del__(self) -> None:
        self._borrows.release(self._array)

    @property
    def window(self) -> Window:
        return Window(self.block.buffer, 0, self.nbytes)
