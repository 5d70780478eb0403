"""Launches, and the graphs that replay them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from polytape import DeviceError
from polytape.plugin import Launch, Source


class Loaded(NamedTuple):
    """A kernel on the device. One that `waits` can be launched before the one ahead has ended."""

    function: Any
    source: Source
    waits: bool


def plain(launch: Launch, stream: Any) -> Callable[[], None]:
    """A function that queues the launch."""
    addresses = [window.buffer + window.offset for window in launch.windows]
    if not isinstance(launch.kernel, Loaded):
        return functools.partial(launch.kernel, *addresses, stream.ptr)
    function, source, _ = launch.kernel
    arguments = (*map(np.uint64, addresses), *map(np.int32, launch.scalars))
    block = (source.threads,)
    return functools.partial(function, launch.grid, block, arguments, source.local_bytes, stream)


def capture(launches: Sequence[Launch], stream: Any) -> Any:
    """A graph of the launches, in which each overlaps the one before it if both are ours."""
    stream.begin_capture()
    try:
        ours = False
        for launch in launches:
            after_ours, ours = ours, isinstance(launch.kernel, Loaded) and launch.kernel.waits
            _early(launch, stream) if ours and after_ours else plain(launch, stream)()
    finally:
        graph = stream.end_capture()
    return graph


def _early(launch: Launch, stream: Any) -> None:
    function, source, _ = launch.kernel
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *launch.grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = source.threads, 1, 1
    config.sharedMemBytes, config.hStream = source.local_bytes, driver.CUstream(stream.ptr)
    config.attrs, config.numAttrs = [attribute], 1
    # The driver takes the address of each argument. An int32 is the low half of its eight bytes.
    addresses = (window.buffer + window.offset for window in launch.windows)
    values = np.array([*addresses, *launch.scalars], np.int64)
    pointers = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
    kernel = driver.CUfunction(function.ptr)
    (status,) = driver.cuLaunchKernelEx(config, kernel, pointers.ctypes.data, 0)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"the CUDA device refused the kernel {source.name}: {status.name}")
