"""Launches, and the graphs that replay them."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from polytape import DeviceError
from polytape.plugin import Launch, Source

_NEAR, _FAR = 1, 16  # In launches: how far ahead weights are fetched.
_SHARE = 3  # They may fill one part in so many of the cache.
_AT_ONCE = 5 << 20
_SHORT = 1024  # Workgroups.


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
    function, source, waits = launch.kernel
    nothing_ahead = (np.uint64(0), np.int32(0), np.int32(0)) * waits
    arguments = (*map(np.uint64, addresses), *map(np.int32, launch.scalars), *nothing_ahead)
    block = (source.threads,)
    return functools.partial(function, launch.grid, block, arguments, source.local_bytes, stream)


def capture(launches: Sequence[Launch], stream: Any, cache_bytes: int) -> Any:
    """A graph of the launches, in which each overlaps the one before it if both are ours."""
    stream.begin_capture()
    try:
        ours = False
        for launch, ahead in zip(launches, _prefetches(launches, cache_bytes), strict=True):
            after_ours, ours = ours, _waits(launch)
            _launch(launch, stream, ahead, early=after_ours) if ours else plain(launch, stream)()
    finally:
        graph = stream.end_capture()
    return graph


def _waits(launch: Launch) -> bool:
    return isinstance(launch.kernel, Loaded) and launch.kernel.waits


def _prefetches(launches: Sequence[Launch], cache_bytes: int) -> Iterator[tuple[int, int]]:
    """For each launch, the address and size of weights that a launch soon after it will stream.

    A chain of short kernels leaves the memory idle, and a kernel's own early loads from there
    would hold up those of its neighbours on the core that are not early.
    """
    coming = deque(
        [i, window.buffer + window.offset, window.size]
        for i, launch in enumerate(launches)
        if _waits(launch)
        for window in map(launch.windows.__getitem__, launch.kernel.source.streams)
    )
    fetched = [0] * len(launches)
    for i, launch in enumerate(launches):
        while coming and (coming[0][0] <= i + _NEAR or not coming[0][2]):
            coming.popleft()
        room = min(cache_bytes // _SHARE - sum(fetched[i : i + _FAR]), _AT_ONCE) // 256 * 256
        short = _waits(launch) and launch.grid[1] == 1 and launch.grid[0] <= _SHORT
        if not (coming and short and room > 0 and coming[0][0] < i + _FAR):
            yield 0, 0
            continue
        user, address, left = coming[0]
        size = min(left, room)
        coming[0][1:], fetched[user] = (address + size, left - size), fetched[user] + size
        yield address, size


def _launch(launch: Launch, stream: Any, ahead: tuple[int, int], *, early: bool) -> None:
    function, source, _ = launch.kernel
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *launch.grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = source.threads, 1, 1
    config.sharedMemBytes, config.hStream = source.local_bytes, driver.CUstream(stream.ptr)
    config.attrs, config.numAttrs = [attribute], int(early)
    # The driver takes the address of each argument. An int32 is the low half of its eight bytes.
    addresses = (window.buffer + window.offset for window in launch.windows)
    share = -(-ahead[1] // (256 * launch.grid[0])) * 256
    values = np.array([*addresses, *launch.scalars, *ahead, share], np.int64)
    pointers = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
    kernel = driver.CUfunction(function.ptr)
    (status,) = driver.cuLaunchKernelEx(config, kernel, pointers.ctypes.data, 0)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"the CUDA device refused the kernel {source.name}: {status.name}")
