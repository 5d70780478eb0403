"""An OpenCL device. A replay is a loop over kernels whose arguments are already set."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyopencl as cl

from polytape import CompileError, DeviceError, OutOfMemoryError
from polytape.plugin import Cache, DeviceInfo, KernelDevice, Launch, Limits, Replay, Source, Window
from polytape_opencl.dialect import OpenClDialect

log = logging.getLogger("polytape")


def _found() -> list[Any]:
    devices = []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += [
                    d for d in platform.get_devices() if d.available and d.compiler_available
                ]
    return sorted(devices, key=lambda device: bool(device.type & cl.device_type.CPU))


def list_devices() -> list[DeviceInfo]:
    infos = []
    for index, device in enumerate(_found()):
        kind: Any = "software"
        if not device.type & cl.device_type.CPU:
            kind = "discrete"
            with suppress(cl.Error):
                kind = "integrated" if device.host_unified_memory else kind
        driver = f"{device.platform.name} {device.driver_version}"
        infos.append(DeviceInfo("opencl", index, device.name.strip(), kind, driver))
    if not infos:
        raise DeviceError(
            "no OpenCL driver is installed. Install the GPU vendor's or, for the CPU, PoCL: "
            "apt install pocl-opencl-icd, or pip install 'pyopencl[pocl]'"
        )
    return infos


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except cl.MemoryError as error:
        raise OutOfMemoryError(str(error)) from None
    except cl.Error as error:
        raise DeviceError(f"the OpenCL device failed, and may be lost: {error}") from None


class OpenClDevice(KernelDevice):
    dialect = OpenClDialect

    def __init__(self, info: DeviceInfo) -> None:
        self._device = device = _found()[info.index]
        self._options = ["-w"]  # Some drivers print warnings to stderr.
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._identity = f"opencl {info.name} {info.driver} {self._options}"
        with _errors():
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        lacking = set() if device.double_fp_config else {"float64", "complex128"}
        self.limits = Limits(
            threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            local_bytes=min(device.local_mem_size, 48 << 10) - 64,  # NVIDIA keeps a few bytes.
            grid=1 << 22,
            # Three quarters of the arguments' bytes are for slots, at 16 bytes each.
            bindings=device.max_parameter_size * 3 // 64,
            scalars=device.max_parameter_size // 16,
            buffer_bytes=device.max_mem_alloc_size,
            cores=device.max_compute_units,
            cpu=info.kind == "software",
            # PoCL 3.1 corrupts memory when the branches of a kernel have barriers of their own.
            branch_barriers="Portable Computing Language" not in info.driver,
            dtypes=Limits.dtypes - lacking,
        )

    def allocate(self, size: int) -> Any:
        with _errors():
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
            # A driver finds the memory only at first use; a failure is better had now.
            cl.enqueue_fill_buffer(self._queue, buffer, np.uint32(0), 0, 16)
            return buffer

    def free(self, buffer: Any) -> None:
        buffer.release()

    def write(self, window: Window, data: np.ndarray) -> None:
        with _errors():
            cl.enqueue_copy(self._queue, window.buffer, data, dst_offset=window.offset)

    def read(self, window: Window, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        with _errors():
            cl.enqueue_copy(self._queue, data, window.buffer, src_offset=window.offset)
        return data

    def copy(self, pairs: Sequence[tuple[Window, Window]]) -> None:
        with _errors():
            for source, target in pairs:
                offsets = {"src_offset": source.offset, "dst_offset": target.offset}
                cl.enqueue_copy(
                    self._queue, target.buffer, source.buffer, byte_count=source.size, **offsets
                )

    def synchronize(self) -> None:
        with _errors():
            self._queue.finish()

    def close(self) -> None:
        self.synchronize()

    def compile(self, sources: Sequence[Source], cache: Cache) -> list[Any]:
        """One program for all, since a build costs much the same however small it is."""
        text = "\n".join(source.text for source in sources)
        key, program = f"{self._identity}\n{text}", None
        if binary := cache.get(key):
            with suppress(CompileError, cl.Error):
                program = self._build(cl.Program(self._context, [self._device], [binary]))
        if program is None:
            program = self._build(cl.Program(self._context, text))
            # PoCL would compile every kernel again to make a binary, and has a cache of its own.
            if not self.limits.cpu:
                cache.put(key, bytes(program.binaries[0]))
        return [(program, source) for source in sources]

    def _build(self, program: Any) -> Any:
        with warnings.catch_warnings(record=True) as messages:
            warnings.simplefilter("always")
            try:
                program.build(self._options, cache_dir=False)
            except cl.Error as error:
                raise CompileError(f"the OpenCL compiler refused it: {error}") from None
        for message in messages:
            log.debug("OpenCL: %s", message.message)
        return program

    def prepare(self, launches: Sequence[Launch]) -> Replay:
        queue, enqueue = self._queue, cl.enqueue_nd_range_kernel
        with _errors():
            calls = [_call(launch) for launch in launches]

        def replay() -> None:
            with _errors():
                for kernel, grid, workgroup in calls:
                    enqueue(queue, kernel, grid, workgroup)

        return replay


def _call(launch: Launch) -> tuple[Any, tuple[int, int], tuple[int, int]]:
    """A kernel object of the launch's own, with its global and local sizes."""
    (program, source), windows, scalars, (across, down) = launch
    kernel = cl.Kernel(program, source.name)
    arguments = [x for window in windows for x in (window.buffer, np.uint64(window.offset))]
    for position, argument in enumerate([*arguments, *map(np.int32, scalars)]):
        kernel.set_arg(position, argument)
    return kernel, (across * source.threads, down), (source.threads, 1)
