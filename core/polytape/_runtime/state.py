"""Caches what a runner knows about its state tensors, so that a run need not check each one."""

from __future__ import annotations

from collections.abc import Sequence

from polytape._base.lru import Lru
from polytape._runtime.pool import Block
from polytape._runtime.storage import StorageOwner, prepare_to_write, storage_of
from polytape._tensor.dispatch import Operand
from polytape._tensor.tensor import Tensor


class StateCache:
    """Remembers the last state that was prepared for a run, until the version counter changes.

    Args:
        owner: The device context.
        written: The positions in the state that a run writes.
        hoisted_inputs: The positions that the hoisted work reads.
        max_placements: How many sets of addresses to remember.

    Attributes:
        placement: A token for the state's current addresses, for use as a cheap cache key.
    """

    def __init__(
        self,
        owner: StorageOwner,
        written: Sequence[int],
        hoisted_inputs: Sequence[int],
        max_placements: int,
    ) -> None:
        self._owner, self._counter = owner, owner.version
        self._written, self._hoisted_inputs = written, hoisted_inputs
        self._placements: Lru[tuple[Block, ...], object] = Lru(max_placements)
        self.placement: object = None
        self._tensors: Sequence[Tensor] | None = None
        self._storage_ids: set[int] | None = None
        self._checked_at = self._last_write = -1
        self._hoisted_input_versions: list[int] = []

    def is_current(self, state: Sequence[Tensor]) -> bool:
        """Return whether this state was prepared and none of its tensors has changed since."""
        return state is self._tensors and self._checked_at == self._counter.value

    def prepare(self, state: Sequence[Tensor], *, cache: bool) -> None:
        """Make the state writable. With `cache`, the sequence is kept and must not be modified."""
        if self.is_current(state):
            return
        self._tensors, self._storage_ids, self._last_write = None, None, -1
        checked_at = self._counter.guard(state if cache else ())
        prepare_to_write(map(state.__getitem__, self._written), repeatedly=cache)
        self.update_placement(state)
        self._tensors = state if cache else None
        self._checked_at = checked_at

    def is_disjoint(self, state: Sequence[Tensor], arguments: Sequence[Operand]) -> bool:
        """Return True only if the state is current and no argument shares storage with it."""
        if state is not self._tensors or self._checked_at != self._counter.value:
            return False
        for x in arguments:
            if isinstance(x, Tensor) and x.impl.guarded:
                if self._storage_ids is None:
                    self._storage_ids = {id(tensor.impl) for tensor in state}
                if id(x.impl) in self._storage_ids:
                    return False
        return True

    def update_placement(self, state: Sequence[Tensor]) -> None:
        blocks = tuple([tensor.impl.block for tensor in state])  # type: ignore[attr-defined]
        self.placement = self._placements.get(blocks) or self._placements.put(blocks, object())

    def hoisted_input_versions(self, state: Sequence[Tensor]) -> list[int]:
        """Return the hoisted inputs' versions, as the same list if none was written."""
        if self._last_write != self._owner.last_write:
            storages = [storage_of(state[i]) for i in self._hoisted_inputs]
            # Other libraries write to shared memory without telling us, so that is never cached.
            is_shared = any(x.external_refs for x in storages)
            self._last_write = -1 if is_shared else self._owner.last_write
            self._hoisted_input_versions = [x.observe_version() for x in storages]
        return self._hoisted_input_versions
