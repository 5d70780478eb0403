"""Host memory as other libraries and processes reach it."""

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
    """For `HostMemory`. Nothing is ever queued, so there is nothing to order."""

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
            shared = _mapped(memory.buf, memory, memory.name.encode())
            weakref.finalize(shared.owner, _unlink, memory, os.getpid())
            # Else Linux finds the pages at their first use, and kills the process if it cannot.
            if sys.platform == "linux":
                os.posix_fallocate(memory._fd, 0, size)  # type: ignore[attr-defined]
        except OSError as error:
            raise OutOfMemoryError(f"there is no shared memory for {size} bytes: {error}") from None
        return shared

    def attach(self, handle: bytes, size: int) -> Shared:
        try:
            memory, data = _opened(handle.decode())
        except (OSError, ValueError) as error:
            raise ArgumentError(
                f"the shared memory does not open, so its maker may have closed it: {error}"
            ) from None
        if len(data) < size:
            raise ArgumentError(f"the shared memory has {len(data)} bytes, and not {size}")
        return _mapped(data, memory, handle)


class _Mapping:
    """Keeps memory mapped."""

    def __init__(self, memory: object) -> None:
        self.memory = memory


def _mapped(data: Any, memory: object, handle: bytes) -> Shared:
    """By its address alone, since a mapping refuses to close while an array is made from it."""
    return Shared(np.frombuffer(data, np.uint8).ctypes.data, handle, _Mapping(memory))


def _unlink(memory: Any, maker: int) -> None:
    if os.getpid() == maker:
        with suppress(FileNotFoundError):
            memory.unlink()


def _opened(name: str) -> tuple[object, Any]:
    """Python's own class, before 3.13, removes the memory when a process that opened it ends."""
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
