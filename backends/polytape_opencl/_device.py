"""The OpenCL device. A replay is a loop over kernels whose arguments are already set."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from polytape import CompileError, DeviceError
from polytape.plugin import (
    Cache,
    DeviceInfo,
    KernelDevice,
    Launch,
    Replay,
    Source,
    Window,
    in_parallel,
)
from polytape_opencl import _errors, _persistent, _programs, _spec
from polytape_opencl._dialect import dialect_for
from polytape_opencl._launches import enqueuer

if TYPE_CHECKING:
    from polytape.raw import Code, Compiled

# These add options to every build, so they belong to the driver's identity in cache keys.
_BUILD_VARIABLES = (
    "AMD_OCL_BUILD_OPTIONS",
    "AMD_OCL_BUILD_OPTIONS_APPEND",
    "OCLGRIND_BUILD_OPTIONS",
    "POCL_EXTRA_BUILD_FLAGS",
    "PYOPENCL_BUILD_OPTIONS",
)


def _all_devices() -> list[Any]:
    """Return the GPUs, then the CPUs, and then the devices that are off or have no compiler."""
    devices = []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += platform.get_devices()
    devices.sort(key=lambda device: bool(device.type & cl.device_type.CPU))
    return sorted(devices, key=lambda device: not (device.available and device.compiler_available))


def list_devices() -> list[DeviceInfo]:
    infos, forced = [], [f"{x}={os.environ[x]}" for x in _BUILD_VARIABLES if os.environ.get(x)]
    for index, device in enumerate(_all_devices()):
        kind: Any = "software"
        if not device.type & cl.device_type.CPU:
            kind = "discrete"
            with suppress(cl.Error):
                kind = "integrated" if device.host_unified_memory else kind
        driver = ", ".join([f"{device.platform.name} {device.driver_version}", *forced])
        infos.append(DeviceInfo("opencl", index, device.name.strip(), kind, driver))
    if not infos:
        raise DeviceError(
            "no OpenCL driver is installed. Install the GPU vendor's or, for the CPU, PoCL: "
            'apt install pocl-opencl-icd, or pip install "pyopencl[pocl]". PoCL also lists no '
            "device if it cannot write its cache: set POCL_CACHE_DIR to a writable folder"
        )
    return infos


def why_unusable(info: DeviceInfo) -> str | None:
    return _spec.why_unusable(_all_devices()[info.index])


def _wait(event: Any) -> None:
    with _errors.translated():
        event.wait()


class OpenClDevice(KernelDevice):
    def __init__(self, info: DeviceInfo) -> None:
        self._device = device = _all_devices()[info.index]
        self._options = ["-w"]  # Some drivers print warnings to stderr.
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._identity = f"opencl {info.name} {info.driver} {self._options}"
        with _errors.translated():
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
            self._counters = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, _persistent.BYTES)
            cl.enqueue_copy(self._queue, self._counters, np.zeros(_persistent.BYTES, np.uint8))
        self.spec = _spec.device_spec(info, device)
        self.dialect = dialect_for(self.spec)

    def allocate(self, size: int) -> Any:
        with suppress(cl.Error):
            return self._new_buffer(size)
        # Freed memory is reclaimed only after its work has finished. A lost device raises here.
        self.synchronize()
        try:
            return self._new_buffer(size)
        except cl.Error as error:
            if (status := _errors.status_of(error)) == cl.status_code.OUT_OF_RESOURCES:
                status = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
            raise _errors.from_status(status, error) from None

    def _new_buffer(self, size: int) -> Any:
        """Create a buffer and touch it, since drivers allocate lazily and would fail later.

        PoCL aborts the process if a lazy allocation fails, so a CPU device asks for host memory.
        """
        flags = cl.mem_flags.READ_WRITE
        if self.spec.cpu:
            flags |= cl.mem_flags.ALLOC_HOST_PTR
        buffer = cl.Buffer(self._context, flags, size)
        cl.enqueue_fill_buffer(self._queue, buffer, np.uint32(0), 0, 16)
        return buffer

    def free(self, buffer: Any) -> None:
        buffer.release()

    def write(self, window: Window, data: np.ndarray) -> None:
        with _errors.translated():
            cl.enqueue_copy(self._queue, window.buffer, data, dst_offset=window.offset)

    def upload(self, window: Window, data: np.ndarray) -> Callable[[], None]:
        with _errors.translated():
            event = cl.enqueue_copy(
                self._queue, window.buffer, data, dst_offset=window.offset, is_blocking=False
            )

        return partial(_wait, event)

    def pinned(self, size: int) -> np.ndarray:
        """Return the mapping of a buffer in host memory. The array keeps the buffer alive."""
        if self.spec.cpu or not 0 < size <= self.spec.buffer_bytes:
            return np.empty(size, np.uint8)
        with _errors.translated():
            buffer = cl.Buffer(self._context, cl.mem_flags.ALLOC_HOST_PTR, size)
            flags = cl.map_flags.READ | cl.map_flags.WRITE
            return cl.enqueue_map_buffer(self._queue, buffer, flags, 0, (size,), np.uint8)[0]

    def read(self, window: Window, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        self.read_into(window, data)
        return data

    def read_into(self, window: Window, data: np.ndarray) -> None:
        with _errors.translated():
            cl.enqueue_copy(self._queue, data, window.buffer, src_offset=window.offset)

    def copy(self, pairs: Sequence[tuple[Window, Window]]) -> None:
        with _errors.translated():
            for source, target in pairs:
                offsets = {"src_offset": source.offset, "dst_offset": target.offset}
                cl.enqueue_copy(
                    self._queue, target.buffer, source.buffer, byte_count=source.size, **offsets
                )

    def synchronize(self) -> None:
        with _errors.translated():
            self._queue.finish()

    def flush(self) -> None:
        with _errors.translated():
            self._queue.flush()

    def fence(self) -> Callable[[], object]:
        with _errors.translated():
            event = cl.enqueue_marker(self._queue)
            self._queue.flush()
        return partial(_wait, event)

    def close(self) -> None:
        with suppress(DeviceError):  # Closing a lost device must succeed.
            self.synchronize()

    def compile(self, sources: Sequence[Source], cache: Cache) -> list[Any]:
        """On a CPU, build one program for the whole batch: each build has a large fixed cost."""
        with _errors.translated():
            if self.spec.cpu:
                programs = [self._program(sources, cache)] * len(sources)
            else:
                programs = in_parallel(lambda one: self._program([one], cache), sources)
            handles = list(zip(programs, sources, strict=True))
            for program, source in handles:
                _programs.check_limits(program, source, self._device)
        return handles

    def compile_shader(self, code: Code, cache: Cache) -> Compiled:
        from polytape_opencl._compiled import CompiledShader  # Most programs have no shader.

        with _errors.translated():
            return CompiledShader(self._context, self._device, code, self._options)

    def _program(self, sources: Sequence[Source], cache: Cache) -> Any:
        text = "\n".join(source.text for source in sources)
        key, program = f"{self._identity}\n{text}", None
        if binary := cache.get(key):
            with suppress(CompileError, cl.Error):
                stored = cl.Program(self._context, [self._device], [binary])
                program = _programs.built(stored, self._options)
        if program is None:
            program = _programs.built(cl.Program(self._context, text), self._options)
            # PoCL would compile every kernel again to make a binary, and has its own cache.
            if not self.spec.cpu:
                cache.put(key, bytes(program.binaries[0]))
        return program

    def prepare(self, launches: Sequence[Launch]) -> Replay:
        with _errors.translated():
            enqueue = enqueuer(self._queue, launches, self._counters)

        def replay() -> None:
            try:
                enqueue()
            except cl.Error as error:
                raise _errors.from_status(_errors.status_of(error), error) from None

        return replay
