"""Shares host memory with other libraries and processes."""

from __future__ import annotations

import mmap
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from polytape._base.dlpack import HOST, View
from polytape._base.dtypes import Spec, uint8
from polytape._base.errors import ArgumentError, OutOfMemoryError
from polytape._device import Exchange, Shared, Window


class HostExchange(Exchange):
    """The exchange of `HostMemory`. No work is ever queued, so there is nothing to synchronize."""

    place, stream, alignment = HOST, None, 1

    def address(self, window: Window) -> int:
        return window.buffer[0].ctypes.data + window.offset

    def buffer(self, address: int, size: int) -> list[np.ndarray]:
        return [View(address, Spec((size,), uint8), None).array()]

    def holds(self, address: int) -> bool:
        return True

    def gather(self, view: View, window: Window) -> None:
        View(self.address(window), view.spec, None).array()[...] = view.array()

    def precede(self, stream: Any) -> bool:
        return True

    def follow(self, stream: Any) -> None: ...

    def wait_for_all(self) -> None: ...

    def mark(self) -> Callable[[bool], bool]:
        return lambda wait: True

    def share(self, size: int) -> Shared:
        from multiprocessing.shared_memory import SharedMemory  # Slow to import.

        try:
            memory = SharedMemory(create=True, size=size)
            shared = _as_shared(memory.buf, memory, memory.name.encode())
            weakref.finalize(shared.owner, _unlink, memory, os.getpid())
            # Otherwise Linux allocates pages lazily, and kills the process if it runs out.
            if sys.platform == "linux":
                os.posix_fallocate(memory._fd, 0, size)  # type: ignore[attr-defined]
        except OSError as error:
            raise OutOfMemoryError(f"there is no shared memory for {size} bytes: {error}") from None
        return shared

    def attach(self, handle: bytes, size: int) -> Shared:
        try:
            memory, data = _open_untracked(handle.decode())
        except (OSError, ValueError) as error:
            raise ArgumentError(
                f"the shared memory does not open, so its maker may have closed it: {error}"
            ) from None
        if len(data) < size:
            raise ArgumentError(f"the shared memory has {len(data)} bytes, and not {size}")
        return _as_shared(data, memory, handle)


class _Mapping:
    """Keeps memory mapped."""

    def __init__(self, memory: object) -> None:
        self.memory = memory


def _as_shared(data: Any, memory: object, handle: bytes) -> Shared:
    """Refer to the memory by address, since a mapping cannot close while an array views it."""
    return Shared(np.frombuffer(data, np.uint8).ctypes.data, handle, _Mapping(memory))


def _unlink(memory: Any, creator_pid: int) -> None:
    if os.getpid() == creator_pid:
        with suppress(FileNotFoundError):
            memory.unlink()


def _open_untracked(name: str) -> tuple[object, Any]:
    """Open shared memory without the resource tracker, which would unlink it at our exit."""
    from multiprocessing import shared_memory

    if sys.version_info >= (3, 13):
        memory = shared_memory.SharedMemory(name, track=False)
        return memory, memory.buf
    elif sys.platform == "win32":
        memory = shared_memory.SharedMemory(name)
        return memory, memory.buf
    else:
        descriptor = shared_memory._posixshmem.shm_open(f"/{name}", os.O_RDWR)  # type: ignore[attr-defined]
        try:
            mapping = mmap.mmap(descriptor, os.fstat(descriptor).st_size)
        finally:
            os.close(descriptor)
        return mapping, mapping
