"""Versioned, copy-on-write storage: the bytes behind tensors on an engine."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from polytape._base.dtypes import Spec
from polytape._compiler.lower import padded
from polytape._device import Limits, Window
from polytape._engine.pool import Block
from polytape._tensor import changes
from polytape._tensor.context import Data
from polytape._tensor.tensor import Tensor

if TYPE_CHECKING:
    from polytape._engine.engine import Engine

_versions = itertools.count()
last_write = next(_versions)  # Changes whenever a storage gets a new version.


class Storage(Data):
    """A block from the pool, or a part of the storage `slab`.

    A `resident` storage is written in place by a program, whose prepared replays last for as long
    as its address does. One that is `rewritten` gets no new version at each such run.
    """

    __slots__ = (
        "__weakref__",
        "block",
        "members",
        "nbytes",
        "resident",
        "rewritten",
        "slab",
        "version",
    )
    executor: Engine
    members: weakref.WeakSet[Storage]  # Of a slab: all that have been in it.

    def __init__(self, engine: Engine, nbytes: int) -> None:
        self.executor, self.holders = engine, 0
        self.nbytes, self.version = nbytes, next(_versions)
        self.tied = self.resident = self.rewritten = False
        self.slab: Storage | None = None
        self.block = engine._pool.take(nbytes)

    def __del__(self) -> None:
        try:
            if self.slab is None:
                self.executor._pool.returned.append(self.block)
        except AttributeError:  # There was no room for it.
            pass

    def observe(self) -> int:
        """A version that no other contents have been or will be observed with."""
        if self.rewritten:
            self.rewritten = False
            changes.note()
        return self.version

    @property
    def window(self) -> Window:
        return Window(self.block.buffer, self.block.offset, padded(self.nbytes or 1))

    def write(self, array: np.ndarray) -> None:
        if self.nbytes:
            self.executor._memory.write(self.window, as_bytes(array))

    def start_write(self, array: np.ndarray, waits: list[Callable[[], object]]) -> None:
        """As `write`, but the array must not change until what is added to `waits` has returned."""
        # A device need not derive from the protocol, and then has none of its defaults.
        if (upload := getattr(self.executor._memory, "upload", None)) is None:
            return self.write(array)
        data = as_bytes(array)
        wait, unwaited = upload(self.window, data), self.executor._unwaited
        keep = unwaited.started if data in unwaited else waits.append
        keep(lambda: (wait(), data))  # The bytes may be a copy, which has to last as long.

    def read(self, spec: Spec) -> np.ndarray:
        if not self.nbytes:
            return np.empty(*spec)
        data = self.executor._memory.read(self.window, self.nbytes)
        return data.view(spec.dtype).reshape(spec.shape)


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def storage_of(tensor: Tensor) -> Storage:
    assert isinstance(tensor._data, Storage)
    return tensor._data


def prepare_to_write(tensors: Iterable[Tensor], *, repeatedly: bool = False) -> None:
    """Make each tensor the only holder of its storage, which gets a new version.

    It is the other holders that move to the copy. The writer keeps its address. With
    `repeatedly` the tensors are tied, and can be written again until `changes` notes something.
    """
    global last_write
    for tensor in tensors:
        storage: Storage = tensor._data  # type: ignore[assignment]
        if storage.holders > 1:
            old, storage = storage, Storage(storage.executor, storage.nbytes)
            storage.executor._memory.copy([(old.window, storage.window)])
            old.block, storage.block = storage.block, old.block
            old.slab, storage.slab, old.resident = None, old.slab, False
            if storage.slab is not None:
                storage.slab.members.add(storage)
            storage.tied = old.tied
            tensor._hold(storage)
        storage.version = last_write = next(_versions)
        storage.resident = True
        if repeatedly:
            storage.rewritten = True


def gather(storages: Sequence[Storage], limits: Limits) -> None:
    """Move the storages into one new slab, unless they are in one already.

    Their neighbours come along if there is room. Else two programs that share a part of their
    state would take it from each other at every run.
    """
    slabs = {storage.slab for storage in storages}
    if len(slabs) == 1 and None not in slabs:
        return
    others = [s for slab in slabs if slab is not None for s in slab.members if s.slab is slab]
    for group in ([*storages, *others], storages):
        storages, engine = list(dict.fromkeys(group)), group[0].executor
        sizes = [padded(storage.nbytes, limits.alignment) for storage in storages]
        if sum(sizes) <= min(limits.binding_bytes, limits.buffer_bytes):
            break
    slab = Storage(engine, sum(sizes))
    slab.members = weakref.WeakSet(storages)
    blocks = [
        Block(slab.block.buffer, offset, slab.nbytes)
        for offset in itertools.accumulate(sizes[:-1], initial=0)
    ]
    moves = list(zip(storages, blocks, strict=True))
    engine._memory.copy([(s.window, Window(b.buffer, b.offset, s.window.size)) for s, b in moves])
    for storage, block in moves:
        if storage.slab is None:
            engine._pool.returned.append(storage.block)
        storage.block, storage.slab = block, slab
    changes.note()
