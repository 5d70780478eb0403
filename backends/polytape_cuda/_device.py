"""A CUDA device. A replay is one graph launch."""

from __future__ import annotations

import functools
import importlib.util
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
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
    Limits,
    Replay,
    Source,
    Window,
)
from polytape_cuda import _errors, _launches, _nvrtc, _uploads
from polytape_cuda._dialect import CudaDialect, OverlappingDialect
from polytape_cuda._exchange import CudaExchange

if TYPE_CHECKING:
    from polytape.raw import Code, Compiled

log = logging.getLogger("polytape")

_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError)
_OVERLAP_DRIVER = 12030  # From CUDA 12.3 on, a graph keeps the overlap of captured launches.
_LARGE = 1 << 30  # Multiplications.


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


class _Current(threading.local):
    """Makes a device current for a block, and turns the driver's errors into ours.

    Each thread has a current device of its own, and a finalizer may come here on any.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._before: list[int] = []

    def __enter__(self) -> None:
        try:
            before = runtime.getDevice()
            runtime.setDevice(self._index)  # The first time, this takes memory for a context.
        except _ERRORS as error:
            raise _errors.ours(error.status, error) from None
        self._before.append(before)

    def __exit__(self, kind: object, error: Any, traceback: object) -> None:
        if (before := self._before.pop()) != self._index:
            runtime.setDevice(before)
        if isinstance(error, _ERRORS):
            raise _errors.ours(error.status, error) from None


@dataclass(frozen=True, eq=False)
class _Product:
    """The handle of a cuBLASLt call. `library` loads that at its first use."""

    library: Callable[[], Any]
    gemm: Gemm

    def planned(self) -> Callable[..., None]:
        return self.library().plan(self.gemm)

    def __call__(self, *addresses: int) -> None:
        self.planned()(*addresses)


class CudaDevice(KernelDevice):
    """A buffer is an address. All work goes through one stream.

    That keeps its order with the default stream, on which PyTorch and CuPy work. Graphs are
    captured on another, or those libraries would fail while a capture lasts.
    """

    exchange: CudaExchange

    def __init__(self, info: DeviceInfo) -> None:
        self._current = _Current(info.index)
        with self._current:
            self._properties = properties = runtime.getDeviceProperties(info.index)
            self._stream, self._capturing = cupy.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
            self._uploader = _uploads.Uploader(self._stream)
        self.exchange = CudaExchange(info.index, self._stream, self._current)
        version = properties["major"], properties["minor"]
        # Hopper's own instructions, such as wgmma, need the target that no later GPU runs.
        self.architecture = "sm_{}{}".format(*version) + "a" * (version == (9, 0))
        overlaps = version >= (9, 0) and runtime.driverGetVersion() >= _OVERLAP_DRIVER
        self.dialect = OverlappingDialect if overlaps else CudaDialect
        self._blas: Any = None
        small = np.empty(4096, np.uint8)
        self._small, self._small_address = small.data, small.ctypes.data
        self.limits = Limits(
            threads=properties["maxThreadsPerBlock"],
            local_bytes=properties["sharedMemPerBlock"],
            grid=properties["maxGridSize"][0],
            bindings=256,  # A kernel's arguments have 4096 bytes.
            scalars=500,
            buffer_bytes=properties["totalGlobalMem"],
            grain=1,
            subgroup=properties["warpSize"],
            tensor_cores=version >= (8, 0),
            overlaps=overlaps,
            cores=properties["multiProcessorCount"],
        )

    def allocate(self, size: int) -> int:
        with self._current:
            return runtime.malloc(size)

    def free(self, buffer: int) -> None:
        # Only a lost device fails here, and then says so at its next use.
        with suppress(DeviceError), self._current:
            self._stream.synchronize()
            runtime.free(buffer)

    def write(self, window: Window, data: np.ndarray) -> None:
        target, size = window.buffer + window.offset, len(data)
        with self._current:
            # Ordinary memory is staged before the call returns, but pinned memory is read later.
            # To copy a few bytes to the first is quicker than to ask where and in which they are.
            if size <= len(self._small):
                self._small[:size] = data.data
                direction = runtime.memcpyHostToDevice
                runtime.memcpyAsync(target, self._small_address, size, direction, self._stream.ptr)
                return
            self._move(target, data.ctypes.data, size)
            if runtime.pointerGetAttributes(data.ctypes.data).type:
                self._stream.synchronize()

    def upload(self, window: Window, data: np.ndarray) -> Callable[[], None]:
        target, source, size = window.buffer + window.offset, data.ctypes.data, len(data)
        with self._current:
            event = None
            if size <= _uploads.LARGEST and runtime.pointerGetAttributes(source).type:
                event = self._uploader.start(target, source, size)
            if event is None:
                self._move(target, source, size)
                event = self._stream.record(cupy.cuda.Event(disable_timing=True))

        def wait() -> None:
            with self._current:
                event.synchronize()

        return wait

    def read(self, window: Window, size: int) -> np.ndarray:
        self.read_into(window, data := np.empty(size, np.uint8))
        return data

    def read_into(self, window: Window, data: np.ndarray) -> None:
        with self._current:
            self._move(data.ctypes.data, window.buffer + window.offset, len(data))
            self._stream.synchronize()

    def copy(self, pairs: Sequence[tuple[Window, Window]]) -> None:
        with self._current:
            for source, target in pairs:
                size = min(source.size, target.size)
                self._move(target.buffer + target.offset, source.buffer + source.offset, size)

    def _move(self, target: int, source: int, size: int) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream.ptr)

    def synchronize(self) -> None:
        with self._current:
            self._stream.synchronize()

    def fence(self) -> Callable[[], object]:
        return functools.partial(self.exchange.mark(), True)

    def close(self) -> None:
        with suppress(DeviceError), self._current:  # A lost device closes too.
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
                sources, _nvrtc.compile_all(sources, self.architecture, cache), strict=True
            ):
                function = _launches.load(cubin, source.name, source.local_bytes)
                waits = OverlappingDialect.WAIT in source.text
                kernels.append(_launches.Loaded(function, source, waits))
        return kernels

    def compile_shader(self, code: Code, cache: Cache) -> Compiled:
        from polytape_cuda._compiled import CompiledShader  # Most programs have no shader.

        with self._current:
            return CompiledShader(code, self.architecture, self._properties, cache)

    def plan_gemm(self, gemm: Gemm) -> Callable[..., None] | None:
        """A cuBLASLt call for this product. The library is slow to load, so it waits for a use.

        A large product of halves may take the call untried, and so finds out now if there is one.
        """
        types = ("float32", "float64", *["float16", "bfloat16"] * self.limits.tensor_cores)
        if gemm.dtype.name not in types or importlib.util.find_spec("nvmath") is None:
            return None
        if gemm.dtype.itemsize == 2 and gemm.batch * gemm.m * gemm.n * gemm.k >= _LARGE:
            try:
                with self._current:
                    self._library().plan(gemm)
            except (CompileError, OutOfMemoryError):
                return None
        return _Product(self._library, gemm)

    def _library(self) -> Any:
        if self._blas is None:
            try:
                from polytape_cuda._cublaslt import Blas

                self._blas = Blas()
            except (*_ERRORS, OutOfMemoryError):
                raise
            except Exception as error:  # nvmath has many ways to say that a library is missing.
                raise CompileError(f"cuBLASLt does not load: {error}") from None
        return self._blas

    def prepare(self, launches: Sequence[Launch]) -> Replay:
        # A product that finds no room for its workspace must fail now, not halfway through a step.
        for launch in launches:
            if isinstance(launch.kernel, _Product):
                with self._current:
                    launch.kernel.planned()
        stream = self._stream
        calls, graph, runs = [_launches.plain(launch, stream) for launch in launches], None, 0

        def replay() -> None:
            nonlocal graph, runs
            with self._current:
                # Capturing pays only for several launches that run again. The first run also
                # lets libraries load their kernels, which they may not do during a capture.
                # One that has failed is tried again at each power of two.
                if graph is None and len(calls) > 1 and runs.bit_count() == 1:
                    graph = self._captured(launches)
                runs += 1
                if graph is not None:
                    graph.launch(stream)
                else:
                    for call in calls:
                        call()

        return replay

    def _captured(self, launches: Sequence[Launch]) -> Any:
        """None if there is no room for a graph, or another thread has spoilt the capture.

        Nothing has run then, and plain launches will meet any other cause again.
        """
        try:
            return _launches.capture(launches, self._capturing)
        except (*_ERRORS, CompileError, DeviceError) as error:
            log.info("a CUDA graph was not captured: %s", error)
            return None
