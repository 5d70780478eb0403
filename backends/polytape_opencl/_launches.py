"""Queues kernels whose arguments are already set."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from polytape.plugin import Launch, prepared_once
from polytape_opencl import _errors, _persistent, _programs

_Sizes = ctypes.c_size_t * 2


@functools.cache
def _direct() -> Any:
    """Return the C function that launches a kernel. pyopencl's wrapper also creates an event.

    Return None on a platform that cannot look up symbols through a module's dependencies.
    """
    try:
        return ctypes.CDLL(cl._cl.__file__).clEnqueueNDRangeKernel
    except (OSError, AttributeError):
        return None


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
    calls, enqueue = prepared_once(lambda x: _bound_kernel(x, counters), launches), _direct()

    def through_pyopencl() -> None:
        for call in calls:
            cl.enqueue_nd_range_kernel(queue, *call)

    if enqueue is None:
        return through_pyopencl
    queue_pointer = ctypes.c_void_p(queue.int_ptr)
    prepared = [
        (
            kernel,
            (
                queue_pointer,
                ctypes.c_void_p(kernel.int_ptr),
                2,
                None,
                _Sizes(*grid),
                _Sizes(*block),
            ),
        )
        for kernel, grid, block in calls
    ]

    def directly() -> None:
        for kernel, arguments in prepared:
            if status := enqueue(*arguments, 0, None, None):
                reason = cl.status_code.to_string(status, "error %d")
                raise _errors.from_status(status, f"it refused {kernel.function_name}: {reason}")

    return directly


def _bound_kernel(launch: Launch, counters: Any) -> tuple[Any, tuple[int, int], tuple[int, int]]:
    """Return a new kernel object with its arguments set, and its global and local sizes."""
    (program, source), windows, scalars, (across, down) = launch
    kernel = _programs.kernel(program, source.name)
    offsets = np.array([window.offset for window in windows], np.uint64)
    numbers = np.array([*scalars, *[0] * (2 - len(scalars) % 2)], np.int32)
    packed = offsets.tobytes() + numbers.tobytes()
    buffers = [window.buffer for window in windows]
    if _persistent.PARAMETER in source.text:
        buffers.append(counters)
    for position, argument in enumerate([*buffers, packed]):
        kernel.set_arg(position, argument)
    return kernel, (across * source.threads, down), (source.threads, 1)
