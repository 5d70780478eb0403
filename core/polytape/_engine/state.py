"""What a runner knows of its state, so that a run need not look at each tensor."""

from __future__ import annotations

from collections.abc import Sequence

from polytape._base.lru import Lru
from polytape._engine import storage
from polytape._engine.pool import Block
from polytape._engine.storage import prepare_to_write, storage_of
from polytape._tensor import changes
from polytape._tensor.dispatch import Operand
from polytape._tensor.tensor import Tensor


class KnownState:
    """`written` are the positions that a run writes, and `watched` those that its prologue reads.

    `placement` is one object for each recent set of the state's addresses.
    """

    def __init__(self, written: Sequence[int], watched: Sequence[int], placements: int) -> None:
        self._written, self._watched = written, watched
        self._placements: Lru[tuple[Block, ...], object] = Lru(placements)
        self.placement: object = None
        self._tensors: Sequence[Tensor] | None = None
        self._storages: set[int] | None = None
        self._stamp = self._writes = -1
        self._versions: list[int] = []

    def claim(self, state: Sequence[Tensor], *, lasting: bool) -> None:
        """Get ready for a run. A `lasting` sequence is kept, and must not be changed."""
        if self.knows(state):
            return
        self._tensors, self._storages, self._writes = None, None, -1
        stamp = changes.tie(state if lasting else ())
        prepare_to_write(map(state.__getitem__, self._written), repeatedly=lasting)
        self.locate(state)
        self._tensors, self._stamp = state if lasting else None, stamp

    def is_apart(self, state: Sequence[Tensor], arguments: Sequence[Operand]) -> bool:
        """True only if no argument has the storage of a tensor of the state."""
        if state is not self._tensors or self._stamp != changes.latest:
            return False
        for x in arguments:
            if isinstance(x, Tensor) and x._data.tied:
                if self._storages is None:
                    self._storages = {id(tensor._data) for tensor in state}
                if id(x._data) in self._storages:
                    return False
        return True

    def knows(self, state: Sequence[Tensor]) -> bool:
        return state is self._tensors and self._stamp == changes.latest

    def locate(self, state: Sequence[Tensor]) -> None:
        """Bring `placement` up to date."""
        blocks = tuple([tensor._data.block for tensor in state])  # type: ignore[attr-defined]
        self.placement = self._placements.get(blocks) or self._placements.put(blocks, object())

    def versions(self, state: Sequence[Tensor]) -> list[int]:
        """Those of the watched tensors, after `claim`: the same list if nothing was written."""
        if self._writes != storage.last_write:
            watched = [storage_of(state[i]) for i in self._watched]
            # Others write to shared memory without a word.
            self._writes = -1 if any(x.shares for x in watched) else storage.last_write
            self._versions = [x.observe() for x in watched]
        return self._versions
