"""Versioned, copy-on-write storage: the bytes behind tensors on an engine."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.errors import OutOfMemoryError
from polytape._compiler.lower import padded
from polytape._device import Limits, Window, optional
from polytape._engine.pool import Block
from polytape._tensor import changes
from polytape._tensor.context import Data
from polytape._tensor.tensor import Tensor

if TYPE_CHECKING:
    from polytape._engine.engine import Engine

QUEUED_BYTES = 1 << 16  # Up to this size, a `write` is quicker than an `upload` and its wait.
_versions = itertools.count()
last_write = next(_versions)  # Changes whenever a storage gets a new version.


def new_version() -> int:
    """A version above that of every storage so far."""
    return next(_versions)


class Storage(Data):
    """A block from the pool, or a part of the storage `slab`.

    A `resident` storage is written in place by a program, whose prepared replays last for as long
    as its address does. One that is `rewritten` gets no new version at each such run.

    One with `shares` is memory that others can reach, and is `kept` so if they never give it back.
    It has one holder and never moves: a tensor that would hold it too gets a copy.
    """

    __slots__ = (
        "__weakref__",
        "block",
        "kept",
        "members",
        "nbytes",
        "resident",
        "rewritten",
        "shares",
        "slab",
        "version",
        "writer",
    )
    executor: Engine
    members: weakref.WeakSet[Storage]  # Of a slab: all that have been in it.
    read_only = False

    def __init__(self, engine: Engine, nbytes: int, block: Block | None = None) -> None:
        self.executor, self.holders, self.shares = engine, 0, 0
        self.nbytes, self.version = nbytes, next(_versions)
        self.writer = threading.get_ident()  # The thread that gave it this version.
        self.tied = self.resident = self.rewritten = self.kept = False
        self.slab: Storage | None = None
        self.block = block or engine._pool.take(nbytes)

    def __del__(self) -> None:
        try:
            if self.slab is None:
                self.executor._pool.returned.append(self.block)
        except AttributeError:  # There was no room for it.
            pass

    def joined(self, tensor: Tensor) -> None:
        changes.note()
        if self.shares and self.holders > 1:
            with self.executor._guard():
                if self.shares:  # The guard has settled the loans that had ended.
                    tensor._hold(self.copy())

    def copy(self) -> Storage:
        twin = Storage(self.executor, self.nbytes)
        self.executor._memory.copy([(self.window, twin.window)])
        return twin

    def observe(self) -> int:
        """A version that no other contents have been or will be observed with."""
        if self.shares:
            return next(_versions)
        if self.rewritten:
            self.rewritten = False
            changes.note()
        return self.version

    @property
    def window(self) -> Window:
        return Window(self.block.buffer, self.block.offset, padded(self.nbytes or 1))

    def write(self, array: np.ndarray) -> None:
        if not self.nbytes:
            return
        memory, data = self.executor._memory, as_bytes(array)
        try:
            return memory.write(self.window, data)
        except OutOfMemoryError:  # A driver may need memory of its own for the transfer.
            pass
        self.executor._pool.with_room(lambda: memory.write(self.window, data), "an upload")

    def start_write(self, array: np.ndarray, waits: list[Callable[[], object]]) -> None:
        """As `write`, but the array must not change until what is added to `waits` has returned."""
        upload, data = optional(self.executor._memory, "upload"), as_bytes(array)
        try:
            wait, unwaited = upload(self.window, data), self.executor._unwaited
        except OutOfMemoryError:
            return self.write(array)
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
            old, storage = storage, storage.copy()
            old.block, storage.block = storage.block, old.block
            old.slab, storage.slab, old.resident = None, old.slab, False
            if storage.slab is not None:
                storage.slab.members.add(storage)
            storage.tied = old.tied
            tensor._hold(storage)
        elif storage.read_only:
            tensor._hold(storage := storage.copy())
            storage.tied = repeatedly
        storage.version = last_write = next(_versions)
        storage.writer, storage.resident = threading.get_ident(), True
        if repeatedly:
            storage.rewritten = True


def prepare_to_share(tensor: Tensor) -> Storage:
    """Give the tensor a buffer of its own, with one share more. It must stay where it is now."""
    prepare_to_write([tensor])
    storage = storage_of(tensor)
    if storage.slab is not None:
        tensor._hold(storage := storage.copy())
        storage.resident = True
    elif storage.tied and not storage.shares:
        changes.note()
    storage.shares += 1
    storage.tied = True
    return storage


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
