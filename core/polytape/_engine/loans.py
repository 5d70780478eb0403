"""Memory that is shared with another library or process, and when each side may let go of it."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from polytape._base.dlpack import View
from polytape._base.errors import ArgumentError, DeviceError
from polytape._base.lru import Lru
from polytape._device import Exchange, Window
from polytape._engine.pool import Block
from polytape._engine.storage import Storage, prepare_to_share, storage_of
from polytape._tensor.tensor import Tensor

if TYPE_CHECKING:
    from polytape._engine.engine import Engine

_IN_FLIGHT = 8  # Arrays of others that are held only because queued work may read them.
_BLOCKS = 256


class Borrowed(Storage):
    """Another's memory. It has no padding, so its window ends with its last byte."""

    __slots__ = ("_owner", "read_only")

    def __init__(self, engine: Engine, view: View, block: Block) -> None:
        super().__init__(engine, view.spec.nbytes, block)
        self._owner, self.read_only = view.owner, view.read_only
        self.shares, self.resident = 1, True

    def __del__(self) -> None:
        self.executor._loans.ended(self._owner)

    @property
    def window(self) -> Window:
        return Window(self.block.buffer, 0, self.nbytes)


class Loan:
    """What another library holds of a storage. Its work is `ordered` with ours, or may not be."""

    def __init__(self, storage: Storage, ordered: bool) -> None:
        self.storage, self.ordered = storage, ordered

    def __del__(self) -> None:
        self.storage.executor._loans.ended(_Returned(self.storage, self.ordered))


class _Returned(NamedTuple):
    storage: Storage
    ordered: bool


class Loans:
    """A finalizer can run at any moment, on any thread, so it only leaves a note for `settle`."""

    def __init__(self, exchange: Exchange | None) -> None:
        self.exchange = exchange
        self.unsettled = self.has_borrowed = False
        self._ended: deque[object] = deque()
        self._in_flight: deque[tuple[Callable[[bool], bool], object]] = deque()
        self._lent: weakref.WeakSet[Storage] = weakref.WeakSet()
        # Replays are prepared for blocks, so an address that comes again must have the same.
        self._blocks: Lru[tuple[int, int], Block] = Lru(_BLOCKS)
        self._open = True

    def lend(self, tensor: Tensor, *, ordered: bool) -> Loan:
        self._lent.add(storage := prepare_to_share(tensor))
        return Loan(storage, ordered)

    def lend_for_good(self, tensor: Tensor) -> None:
        """For a protocol that does not tell when the other side has finished."""
        if not storage_of(tensor).kept:
            self._lent.add(storage := prepare_to_share(tensor))
            storage.kept = True

    def borrow(self, engine: Engine, view: View) -> Tensor:
        assert self.exchange is not None
        key = view.address, view.spec.nbytes
        block = self._blocks.get(key) or self._blocks.put(
            key, Block(self.exchange.buffer(*key), 0, key[1])
        )
        tensor = Tensor(view.spec, Borrowed(engine, view, block))
        tensor._data.tied = self.has_borrowed = True
        return tensor

    def refuse_overlap(self, written: Iterable[object], others: Sequence[object]) -> None:
        """A tape takes its tensors to be apart, so it would miss a write through another."""
        for tensor in written:
            if (own := self._span(tensor)) is not None:
                spans = [self._span(other) for other in others if other is not tensor]
                if any(span and span[0] < own[1] and own[0] < span[1] for span in spans):
                    raise ArgumentError(
                        "a jit function or a program writes a tensor whose memory another of its "
                        "tensors shares: use one tensor for both, or from_dlpack(..., copy=True)"
                    )

    def _span(self, tensor: object) -> tuple[int, int] | None:
        if not (isinstance(tensor, Tensor) and self.exchange and storage_of(tensor).shares):
            return None
        start = self.exchange.address(storage_of(tensor).window)
        return start, start + tensor.spec.nbytes

    def ended(self, held: object) -> None:
        """Note the end of a loan, or keep another's memory until queued work has done with it."""
        is_queued = self.exchange is not None and self.exchange.stream is not None
        if self._open and (is_queued or isinstance(held, _Returned)):
            self._ended.append(held)
            self.unsettled = True

    def settle(self) -> None:
        """Call it, under the engine's lock, before more work is queued."""
        exchange: Any = self.exchange
        self.unsettled, in_flight = False, self._in_flight
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        if any(isinstance(held, _Returned) and not held.ordered for held in ended):
            exchange.wait_for_all()
        for held in ended:
            if isinstance(held, _Returned):
                held.storage.shares -= 1
            else:
                in_flight.append((exchange.mark(), held))
        while in_flight and in_flight[0][0](len(in_flight) > _IN_FLIGHT):
            in_flight.popleft()
        self.unsettled |= bool(in_flight)

    def close(self, engine: Engine) -> None:
        """What others still hold outlives the engine, and is freed when they let go."""
        with suppress(DeviceError):  # A device that is lost must still close.
            engine._memory.synchronize()
            self.settle()
        self._in_flight.clear()
        self._open = self.unsettled = False
        for storage in self._lent:
            if storage.shares and engine._pool.disown(storage.block):
                weakref.finalize(storage, engine._memory.free, storage.block.buffer).atexit = False
