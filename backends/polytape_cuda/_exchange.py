"""Shares CUDA memory with other libraries, and with other processes through CUDA IPC."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from polytape import ArgumentError
from polytape.plugin import Exchange, Shared, View, Window
from polytape_cuda._launches import no_capture

_DLPACK_CUDA = 2
_LEGACY, _UNORDERED = 1, -1  # DLPack's numbers for the default stream and for no stream.
_HOST_MEMORY, _MANAGED_MEMORY = 1, 3
_PAGE = 2 << 20  # An IPC handle exposes whole pages, so they must hold nothing else.
_HANDLE_BYTES = 64


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size


# CUDA cannot open a handle in the process that created it, so those are looked up here.
_mappings: weakref.WeakValueDictionary[bytes, _Mapping] = weakref.WeakValueDictionary()


class CudaExchange(Exchange):
    """The device's stream is a blocking one, which the driver orders with the default stream."""

    alignment = 256  # cuBLASLt's plans assume this alignment.

    def __init__(self, index: int, stream: Any, current: AbstractContextManager[object]) -> None:
        self.place, self.stream = (_DLPACK_CUDA, index), stream.ptr
        self._stream, self._current = stream, current

    def address(self, window: Window) -> int:
        return window.buffer + window.offset

    def buffer(self, address: int, size: int) -> int:
        return address

    def holds(self, address: int) -> bool:
        with self._current:
            found = runtime.pointerGetAttributes(address)
        anywhere = found.type in (_HOST_MEMORY, _MANAGED_MEMORY)
        return anywhere or bool(found.type and found.device == self.place[1])

    def gather(self, view: View, window: Window) -> None:
        target, (shape, dtype) = self.address(window), view.spec
        with self._current:
            if view.is_dense:
                size, kind = view.spec.nbytes, runtime.memcpyDefault
                runtime.memcpyAsync(target, view.address, size, kind, self.stream)
                return
            raw = "c16" if dtype.itemsize == 16 else f"u{dtype.itemsize}"
            with self._stream:
                source = self._array(view.address, shape, raw, view.strides)
                cupy.copyto(self._array(target, shape, raw, None), source)

    def _array(self, address: int, shape: tuple[int, ...], dtype: str, strides: Any) -> Any:
        memory = cupy.cuda.UnownedMemory(address, 0, None, self.place[1])  # 0 is an unknown size.
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)

    def precede(self, stream: Any) -> bool:
        if stream is not None and (not isinstance(stream, int) or stream < _UNORDERED):
            raise ArgumentError(f"a CUDA stream is given by its address, not as {stream!r}")
        if stream in (None, 0, _LEGACY, self.stream):
            return True
        if stream != _UNORDERED:
            self._make_wait(self.stream, stream)
        return False

    def follow(self, stream: Any) -> None:
        if stream not in (0, _LEGACY, self.stream):
            self._make_wait(stream, self.stream)

    def _make_wait(self, first: int, second: int) -> None:
        with self._current:
            event = cupy.cuda.Event(disable_timing=True)
            runtime.eventRecord(event.ptr, first)
            runtime.streamWaitEvent(second, event.ptr)

    def wait_for_all(self) -> None:
        with self._current, no_capture:
            runtime.deviceSynchronize()

    def mark(self) -> Callable[[bool], bool]:
        with self._current:
            event = self._stream.record(cupy.cuda.Event(disable_timing=True))

        def is_reached(wait: bool) -> bool:
            with self._current:
                if wait:
                    event.synchronize()
                return event.done

        return is_reached

    def share(self, size: int) -> Shared | None:
        size += -size % _PAGE
        with self._current:
            mapping = self._track(runtime.malloc(size), size, runtime.free)
            runtime.memsetAsync(mapping.address, 0, size, self.stream)
            self._stream.synchronize()
            try:
                handle = runtime.ipcGetMemHandle(mapping.address) + self._pci_bus_id()
            except runtime.CUDARuntimeError:  # Some platforms and devices have no IPC.
                return None
        _mappings[handle] = mapping
        return Shared(mapping.address, handle, mapping)

    def attach(self, handle: bytes, size: int) -> Shared:
        with self._current:
            if handle[_HANDLE_BYTES:] != self._pci_bus_id():
                raise ArgumentError(
                    f"the shared memory is on the GPU at {handle[_HANDLE_BYTES:]!r}, and this "
                    f"engine's is at {self._pci_bus_id()!r}"
                )
            mapping = _mappings.get(handle) or self._open(handle[:_HANDLE_BYTES])
        if mapping.size < size:
            raise ArgumentError(f"the shared memory has {mapping.size} bytes, and not {size}")
        _mappings[handle] = mapping
        return Shared(mapping.address, handle, mapping)

    def _open(self, handle: bytes) -> _Mapping:
        try:
            address = runtime.ipcOpenMemHandle(handle)
        except runtime.CUDARuntimeError as error:
            raise ArgumentError(
                f"the shared memory does not open, so its maker may have closed it: {error}"
            ) from None
        size = driver.cuMemGetAddressRange(address)[2] or 0
        return self._track(address, size, runtime.ipcCloseMemHandle)

    def _track(self, address: int, size: int, release: Callable[[int], None]) -> _Mapping:
        mapping, process, current = _Mapping(address, size), os.getpid(), self._current

        def finish() -> None:
            if os.getpid() == process:
                with current, no_capture:
                    runtime.deviceSynchronize()  # Other libraries may have work queued on it.
                    release(address)

        weakref.finalize(mapping, finish).atexit = False
        return mapping

    def _pci_bus_id(self) -> bytes:
        return runtime.deviceGetPCIBusId(self.place[1]).encode()
