"""The CUDA device. It replays a program as one CUDA graph launch."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from polytape import CompileError, DeviceError, OutOfMemoryError
from polytape.plugin import (
    Cache,
    DeviceInfo,
    Gemm,
    KernelDevice,
    Launch,
    Replay,
    Source,
    TensorMap,
    Window,
    prepared_once,
)
from polytape_cuda import _errors, _launches, _nvrtc, _uploads
from polytape_cuda._dialect import DependentLaunchDialect, dialect_for
from polytape_cuda._exchange import CudaExchange
from polytape_cuda._spec import ATTRIBUTES, device_spec

if TYPE_CHECKING:
    from polytape.raw import Code, Compiled

log = logging.getLogger("polytape")

_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError)


def list_devices() -> list[DeviceInfo]:
    try:
        found = [runtime.getDeviceProperties(i) for i in range(runtime.getDeviceCount())]
        versions = f"driver {runtime.driverGetVersion()}, NVRTC {_nvrtc.version()}"
    except RuntimeError as error:
        raise DeviceError(
            f"CUDA does not start ({error}). It needs an NVIDIA GPU, its driver, and the extra "
            "for that driver's version, cuda12 or cuda13"
        ) from None
    return [
        DeviceInfo(
            "cuda", i, p["name"].decode(), "integrated" if p["integrated"] else "discrete", versions
        )
        for i, p in enumerate(found)
    ]


def why_unusable(info: DeviceInfo) -> str | None:
    properties = runtime.getDeviceProperties(info.index)
    return _nvrtc.why_unsupported(properties["major"], properties["minor"])


class _DeviceScope(threading.local):
    """Makes a device current in a `with` block, and translates the driver's errors.

    Each thread has its own current device, and a finalizer may enter this on any thread.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._before: list[int] = []

    def __enter__(self) -> None:
        try:
            before = runtime.getDevice()
            runtime.setDevice(self._index)  # The first call allocates memory for a context.
        except _ERRORS as error:
            raise _errors.from_status(error.status, error) from None
        self._before.append(before)

    def __exit__(self, kind: object, error: Any, traceback: object) -> None:
        if (before := self._before.pop()) != self._index:
            runtime.setDevice(before)
        if isinstance(error, _ERRORS):
            raise _errors.from_status(error.status, error) from None


class CudaDevice(KernelDevice):
    """A CUDA device. A buffer is a device address, and all work goes through one stream.

    That stream is ordered with the default stream, which PyTorch and CuPy use. Graphs are captured
    on a second stream, because those libraries would otherwise fail during a capture.
    """

    exchange: CudaExchange

    def __init__(self, info: DeviceInfo) -> None:
        self._current = _DeviceScope(info.index)
        with self._current:
            self._properties = properties = runtime.getDeviceProperties(info.index)
            for name, number in ATTRIBUTES.items():
                properties[name] = runtime.deviceGetAttribute(number, info.index)
            self._stream, self._capturing = cupy.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
            self._uploader = _uploads.Uploader(self._stream)
        self.exchange = CudaExchange(info.index, self._stream, self._current)
        has_cublaslt = importlib.util.find_spec("nvmath") is not None
        self.spec = device_spec(
            info, properties, runtime.driverGetVersion(), has_cublaslt=has_cublaslt
        )
        self.dialect = dialect_for(self.spec)
        self._blas: Any = None
        small = np.empty(4096, np.uint8)
        self._small, self._small_address = small.data, small.ctypes.data

    def allocate(self, size: int) -> int:
        with self._current:
            return runtime.malloc(size)

    def free(self, buffer: int) -> None:
        # This fails only if the device is lost, which its next use reports.
        with suppress(DeviceError), self._current:
            self._stream.synchronize()
            runtime.free(buffer)

    def write(self, window: Window, data: np.ndarray) -> None:
        target, size = window.buffer + window.offset, len(data)
        with self._current:
            # The driver stages pageable memory before it returns, but reads pinned memory later.
            # For small data, a copy into pageable memory is faster than asking which kind it is.
            if size <= len(self._small):
                self._small[:size] = data.data
                direction = runtime.memcpyHostToDevice
                runtime.memcpyAsync(target, self._small_address, size, direction, self._stream.ptr)
                return
            self._memcpy(target, data.ctypes.data, size)
            if runtime.pointerGetAttributes(data.ctypes.data).type:
                self._stream.synchronize()

    def upload(self, window: Window, data: np.ndarray) -> Callable[[], None]:
        target, source, size = window.buffer + window.offset, data.ctypes.data, len(data)
        with self._current:
            event = None
            if size <= _uploads.LARGEST and runtime.pointerGetAttributes(source).type:
                event = self._uploader.start(target, source, size)
            if event is None:
                self._memcpy(target, source, size)
                event = self._stream.record(cupy.cuda.Event(disable_timing=True))

        def wait() -> None:
            with self._current:
                event.synchronize()

        return wait

    def read(self, window: Window, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        self.read_into(window, data)
        return data

    def read_into(self, window: Window, data: np.ndarray) -> None:
        with self._current:
            self._memcpy(data.ctypes.data, window.buffer + window.offset, len(data))
            self._stream.synchronize()

    def copy(self, pairs: Sequence[tuple[Window, Window]]) -> None:
        with self._current:
            for source, target in pairs:
                size = min(source.size, target.size)
                self._memcpy(target.buffer + target.offset, source.buffer + source.offset, size)

    def _memcpy(self, target: int, source: int, size: int) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream.ptr)

    def synchronize(self) -> None:
        with self._current:
            self._stream.synchronize()

    def flush(self) -> None:
        """Windows' driver batches launches, and sends the batch when a stream is queried."""
        with self._current:
            runtime.streamQuery(self._stream.ptr)

    def fence(self) -> Callable[[], object]:
        return functools.partial(self.exchange.mark(), True)

    def close(self) -> None:
        with suppress(DeviceError), self._current:  # Closing a lost device must succeed.
            self._stream.synchronize()
            self._uploader.close()
            if self._blas is not None:
                self._blas.close()

    def pinned(self, size: int) -> np.ndarray:
        with self._current:
            memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(max(size, 1)), 0)
        return np.frombuffer(memory, np.uint8, size)

    def used_bytes(self) -> int:
        with self._current:
            free, total = runtime.memGetInfo()
        return total - free

    def compile(self, sources: Sequence[Source], cache: Cache) -> list[Any]:
        kernels = []
        with self._current:
            for source, cubin in zip(
                sources, _nvrtc.compile_all(sources, self.spec.architecture, cache), strict=True
            ):
                function = _launches.load(cubin, source.name, source.local_bytes)
                waits = DependentLaunchDialect.WAIT in source.text
                kernels.append(_launches.Loaded(function, source, waits))
        return kernels

    def compile_shader(self, code: Code, cache: Cache) -> Compiled:
        from polytape_cuda._compiled import CompiledShader  # Most programs have no shader.

        with self._current:
            return CompiledShader(code, self.spec.architecture, self._properties, cache)

    def load_call(self, name: str, handle: Any) -> Any:
        """Plan a cuBLASLt call. The library is slow to load, so it is loaded at the first one."""
        if not isinstance(handle, Gemm):
            return handle
        try:
            with self._current:
                return self._library().plan(handle)
        except OutOfMemoryError as error:  # A generated kernel needs no workspace.
            raise CompileError(f"cuBLASLt has no room for its workspace: {error}") from None

    def with_tensor_maps(self, kernel: Any, tensor_maps: tuple[TensorMap, ...]) -> Any:
        return kernel._replace(source=dataclasses.replace(kernel.source, tensor_maps=tensor_maps))

    def _library(self) -> Any:
        if self._blas is None:
            try:
                from polytape_cuda._cublaslt import Blas

                self._blas = Blas()
            except (*_ERRORS, OutOfMemoryError):
                raise
            except Exception as error:  # nvmath raises many different errors for a missing library.
                raise CompileError(f"cuBLASLt does not load: {error}") from None
        return self._blas

    def prepare(self, launches: Sequence[Launch]) -> Replay:
        stream = self._stream
        calls = prepared_once(functools.partial(_launches.launcher, stream=stream), launches)
        graph, runs = None, 0

        def replay() -> None:
            nonlocal graph, runs
            with self._current:
                # A graph pays off only for several launches that run repeatedly. The first run also
                # lets libraries load their kernels, which is not allowed during a capture. A failed
                # capture is retried whenever the number of runs is a power of two.
                if graph is None and len(calls) > 1 and runs.bit_count() == 1:
                    graph = self._try_capture(launches)
                runs += 1
                if graph is not None:
                    graph.launch(stream)
                else:
                    for call in calls:
                        call()

        return replay

    def _try_capture(self, launches: Sequence[Launch]) -> Any:
        """Return a graph, or None if memory is short or another thread invalidated the capture.

        Nothing has run in that case, and the individual launches will report any other cause.
        """
        try:
            return _launches.capture(launches, self._capturing)
        except (*_ERRORS, CompileError, DeviceError) as error:
            log.info("a CUDA graph was not captured: %s", error)
            return None
