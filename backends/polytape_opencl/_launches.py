"""Queues kernels whose arguments are already set."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import pyopencl as cl

from polytape.plugin import Launch, prepared_once
from polytape_opencl import _errors, _persistent, _programs

_Pointer, _Sizes = ctypes.c_void_p, ctypes.c_size_t * 2
_POINTER_BYTES = ctypes.sizeof(_Pointer)


@functools.cache
def _library() -> Any:
    """Return OpenCL's C functions, or None if symbols of a module's dependencies are not found.

    pyopencl's wrappers create an event for each launch, and read a database for each kernel object.
    """
    try:
        library = ctypes.CDLL(cl._cl.__file__)
        library.clCreateKernel.restype = ctypes.c_void_p
        library.clSetKernelArg.argtypes = _Pointer, ctypes.c_uint, ctypes.c_size_t, _Pointer
    except (OSError, AttributeError):
        return None
    return library


def enqueuer(queue: Any, launches: Sequence[Launch], counters: Any) -> Callable[[], None]:
    """Return a function that queues the launches in order."""
    parts: list[Callable[[], None]] = []
    for is_shader, run in itertools.groupby(launches, lambda x: hasattr(x.kernel, "shader")):
        if is_shader:
            parts += [x.kernel.shader.bound(x.kernel, x.windows, queue) for x in run]
        else:
            parts.append(_enqueuer_for_generated(queue, list(run), counters))

    def enqueue_all() -> None:
        for part in parts:
            part()

    return parts[0] if len(parts) == 1 else enqueue_all


def _enqueuer_for_generated(
    queue: Any, launches: Sequence[Launch], counters: Any
) -> Callable[[], None]:
    if (library := _library()) is None:
        return _through_pyopencl(queue, launches, counters)
    queue_pointer, enqueue = _Pointer(queue.int_ptr), library.clEnqueueNDRangeKernel
    kernels: list[ctypes.c_void_p] = []

    def bind(launch: Launch) -> tuple[Launch, tuple[Any, ...]]:
        (program, source), status = launch.kernel, ctypes.c_int()
        name = source.name.encode()
        kernel = _Pointer(
            library.clCreateKernel(_Pointer(program.int_ptr), name, ctypes.byref(status))
        )
        _check(status.value, launch)
        kernels.append(kernel)
        *buffers, packed = _arguments(launch, counters)
        handles = (x.int_ptr.to_bytes(_POINTER_BYTES, sys.byteorder) for x in buffers)
        for position, data in enumerate([*handles, packed]):
            _check(library.clSetKernelArg(kernel, position, len(data), data), launch)
        grid, block = _work_sizes(launch)
        return launch, (
            queue_pointer,
            kernel,
            2,
            None,
            _Sizes(*grid),
            _Sizes(*block),
            0,
            None,
            None,
        )

    def directly() -> None:
        for launch, arguments in prepared:
            if status := enqueue(*arguments):
                _check(status, launch)

    weakref.finalize(directly, _release, kernels).atexit = False
    prepared = prepared_once(bind, launches)
    return directly


def _release(kernels: list[ctypes.c_void_p]) -> None:
    for kernel in kernels:
        _library().clReleaseKernel(kernel)


def _check(status: int, launch: Launch) -> None:
    if status:
        reason = cl.status_code.to_string(status, "error %d")
        raise _errors.from_status(status, f"it refused {launch.kernel[1].name}: {reason}")


def _through_pyopencl(queue: Any, launches: Sequence[Launch], counters: Any) -> Callable[[], None]:
    def bind(launch: Launch) -> tuple[Any, ...]:
        program, source = launch.kernel
        kernel = _programs.kernel(program, source.name)
        for position, argument in enumerate(_arguments(launch, counters)):
            kernel.set_arg(position, argument)
        return kernel, *_work_sizes(launch)

    calls = prepared_once(bind, launches)

    def enqueue() -> None:
        for call in calls:
            cl.enqueue_nd_range_kernel(queue, *call)

    return enqueue


def _arguments(launch: Launch, counters: Any) -> list[Any]:
    """Return the buffers, and then the bytes of their offsets and of the scalars."""
    (_, source), windows, scalars, _ = launch
    buffers = [window.buffer for window in windows]
    if _is_persistent(source.text):
        buffers.append(counters)
    layout = f"={len(windows)}Q{len(scalars)}i{4 * (2 - len(scalars) % 2)}x"
    return [*buffers, struct.pack(layout, *(window.offset for window in windows), *scalars)]


@functools.lru_cache(1024)
def _is_persistent(text: str) -> bool:
    return _persistent.PARAMETER in text


def _work_sizes(launch: Launch) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the global and the local size."""
    threads, (across, down) = launch.kernel[1].threads, launch.grid
    return (across * threads, down), (threads, 1)
