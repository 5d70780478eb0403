"""Versioned, copy-on-write storage: the device bytes behind a tensor."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.errors import OutOfMemoryError
from polytape._compiler.memory.arenas import padded
from polytape._device import Memory, Window, optional
from polytape._device_spec import DeviceSpec
from polytape._runtime.pool import Block, Pool
from polytape._runtime.uploads import AsyncUploads
from polytape._tensor.context import Data, Executor
from polytape._tensor.tensor import Tensor

# Up to this size, a synchronous `write` is faster than starting an `upload` and waiting for it.
SYNC_WRITE_BYTES = 1 << 16


class StorageOwner(Executor, Protocol):
    """The part of `DeviceContext` that storage depends on.

    Attributes:
        storage_versions: Supplies an ever higher version for each new or written storage.
        last_write: The version of the most recently written storage.
    """

    memory: Memory
    limits: DeviceSpec
    pool: Pool
    async_uploads: AsyncUploads
    storage_versions: Iterator[int]
    last_write: int

    def locked(self) -> AbstractContextManager[None]: ...

    def upload(self, array: np.ndarray) -> Storage: ...


class Storage(Data):
    """A block from the pool, or a part of a slab.

    Attributes:
        version: Identifies the contents. Each write gets a new version.
        writer_thread: The thread that produced this version.
        version_is_stale: A replay overwrites the storage without giving it a new version.
        resident: A program writes it in place, so its prepared replays depend on its address.
        external_refs: How many references other libraries or processes hold. While there are
            any, the storage never moves and has one reference: a second tensor gets a copy.
        exported_forever: It was exported by a protocol that never reports its release.
        slab: The larger storage that this one is a part of, if any.
        members: For a slab, every storage that has been a part of it.
    """

    __slots__ = (
        "__weakref__",
        "block",
        "exported_forever",
        "external_refs",
        "members",
        "nbytes",
        "resident",
        "slab",
        "version",
        "version_is_stale",
        "writer_thread",
    )
    executor: StorageOwner
    members: weakref.WeakSet[Storage]
    read_only = False

    def __init__(self, owner: StorageOwner, nbytes: int, block: Block | None = None) -> None:
        self.executor, self.refcount, self.external_refs = owner, 0, 0
        self.nbytes, self.version = nbytes, next(owner.storage_versions)
        self.writer_thread = threading.get_ident()
        self.guarded = self.resident = self.version_is_stale = self.exported_forever = False
        self.slab: Storage | None = None
        self.block = block or owner.pool.take(nbytes)

    def __del__(self) -> None:
        try:
            if self.slab is None:
                self.executor.pool.returned.append(self.block)
        except AttributeError:  # The allocation failed, so there is no block.
            pass

    def reference_added(self, tensor: Tensor) -> None:
        self.executor.version.bump()
        if self.external_refs and self.refcount > 1:
            with self.executor.locked():
                if self.external_refs:  # Locking may have processed the last export's release.
                    tensor.set_impl(self.copy())

    def copy(self) -> Storage:
        duplicate = Storage(self.executor, self.nbytes)
        self.executor.memory.copy([(self.window, duplicate.window)])
        return duplicate

    def observe_version(self) -> int:
        """Return a version that will never be observed for different contents."""
        if self.external_refs:  # Another library may write at any time.
            return next(self.executor.storage_versions)
        if self.version_is_stale:
            self.version_is_stale = False
            self.executor.version.bump()  # The next replay then assigns a new version.
        return self.version

    @property
    def window(self) -> Window:
        return Window(self.block.buffer, self.block.offset, padded(self.nbytes or 1))

    def write(self, array: np.ndarray) -> None:
        if not self.nbytes:
            return
        memory, data = self.executor.memory, as_bytes(array)
        try:
            return memory.write(self.window, data)
        except OutOfMemoryError:  # A driver may need staging memory for the transfer.
            pass
        self.executor.pool.retry_on_oom(lambda: memory.write(self.window, data), "an upload")

    def start_write(self, array: np.ndarray, waits: list[Callable[[], object]]) -> None:
        """Start an upload. The array must not change until the functions in `waits` are called."""
        upload, data = optional(self.executor.memory, "upload"), as_bytes(array)
        try:
            wait = upload(self.window, data)
        except OutOfMemoryError:
            return self.write(array)
        async_uploads = self.executor.async_uploads
        register = async_uploads.started if data in async_uploads else waits.append
        register(lambda: (wait(), data))  # `data` may be a copy, which must outlive the upload.

    def read(self, spec: Spec) -> np.ndarray:
        if not self.nbytes:
            return np.empty(*spec)
        data = self.executor.memory.read(self.window, self.nbytes)
        return data.view(spec.dtype).reshape(spec.shape)


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def storage_of(tensor: Tensor) -> Storage:
    assert isinstance(tensor.impl, Storage)
    return tensor.impl


def prepare_to_write(tensors: Iterable[Tensor], *, repeatedly: bool = False) -> None:
    """Make each tensor the only reference to its storage, and give that storage a new version.

    The writer keeps its address, so that prepared replays stay valid, and the other references move
    to a copy. With `repeatedly`, the tensors are guarded and may be written again without this
    call for as long as the version counter is unchanged.
    """
    for tensor in tensors:
        storage: Storage = tensor.impl  # type: ignore[assignment]
        if storage.refcount > 1:
            old, storage = storage, storage.copy()
            old.block, storage.block = storage.block, old.block
            old.slab, storage.slab, old.resident = None, old.slab, False
            if storage.slab is not None:
                storage.slab.members.add(storage)
            storage.guarded = old.guarded
            tensor.set_impl(storage)
        elif storage.read_only:
            storage = storage.copy()
            tensor.set_impl(storage)
            storage.guarded = repeatedly
        owner = storage.executor
        storage.version = owner.last_write = next(owner.storage_versions)
        storage.writer_thread, storage.resident = threading.get_ident(), True
        if repeatedly:
            storage.version_is_stale = True


def prepare_to_export(tensor: Tensor) -> Storage:
    """Give the tensor a buffer of its own at a fixed address, and count an external reference."""
    prepare_to_write([tensor])
    storage = storage_of(tensor)
    if storage.slab is not None:
        storage = storage.copy()
        tensor.set_impl(storage)
        storage.resident = True
    elif storage.guarded and not storage.external_refs:
        storage.executor.version.bump()
    storage.external_refs += 1
    storage.guarded = True
    return storage


def pack_into_slab(storages: Sequence[Storage], limits: DeviceSpec) -> None:
    """Move the storages into one buffer, unless they already share one.

    The other members of their old slabs move too if they fit. Otherwise two programs that share
    part of their state would take it from each other at every run.
    """
    slabs = {storage.slab for storage in storages}
    if len(slabs) == 1 and None not in slabs:
        return
    owner = storages[0].executor
    others = [s for slab in slabs if slab is not None for s in slab.members if s.slab is slab]
    for group in ([*storages, *others], storages):
        members = list(dict.fromkeys(group))
        sizes = [padded(storage.nbytes, limits.alignment) for storage in members]
        if sum(sizes) <= min(limits.binding_bytes, limits.buffer_bytes):
            break
    slab = Storage(owner, sum(sizes))
    slab.members = weakref.WeakSet(members)
    blocks = [
        Block(slab.block.buffer, offset, slab.nbytes)
        for offset in itertools.accumulate(sizes[:-1], initial=0)
    ]
    moves = list(zip(members, blocks, strict=True))
    owner.memory.copy([(s.window, Window(b.buffer, b.offset, s.window.size)) for s, b in moves])
    for storage, block in moves:
        if storage.slab is None:
            owner.pool.returned.append(storage.block)
        storage.block, storage.slab = block, slab
    owner.version.bump()
