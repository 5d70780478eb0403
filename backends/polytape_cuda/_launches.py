"""Launches kernels, either one at a time or captured in a CUDA graph."""

from __future__ import annotations

import array
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
from cuda.bindings import driver

from polytape import CompileError
from polytape.plugin import Launch, Source
from polytape_cuda import _errors, _tensor_maps

# Synchronizing the whole device while any thread captures is an error, and invalidates the capture.
no_capture = threading.RLock()
_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES.


class Loaded(NamedTuple):
    """A loaded kernel. If it `waits` for earlier kernels itself, it can be launched early."""

    function: Any
    source: Source
    waits: bool


def load(cubin: bytes, symbol: str, shared_bytes: int = 0) -> Any:
    """Load a cubin, and return CuPy's function object, which keeps the module loaded."""
    module = cupy.cuda.function.Module()
    try:
        module.load(cubin)
        function = module.get_function(symbol)
        if shared_bytes:
            allow_shared_bytes(function, shared_bytes)
    except cupy.cuda.driver.CUDADriverError as error:
        if error.status == _errors.OUT_OF_MEMORY or error.status in _errors.LOST:
            raise _errors.from_status(error.status, error) from None
        raise CompileError(f"the CUDA driver refused it: {error}") from None
    return function


def allow_shared_bytes(function: Any, size: int) -> None:
    cupy.cuda.driver.funcSetAttribute(function.ptr, _DYNAMIC_SHARED_BYTES, size)


def launcher(launch: Launch, stream: Any) -> Callable[[], None]:
    """Return a function that queues the launch."""
    addresses = [window.buffer + window.offset for window in launch.windows]
    if not isinstance(launch.kernel, Loaded):
        return functools.partial(launch.kernel, *addresses, stream.ptr)
    function, source, _ = launch.kernel
    if source.tensor_maps:  # CuPy cannot pass them.
        return _driver_launcher(launch, stream, [])
    arguments = (*map(np.uint64, addresses), *map(np.int32, launch.scalars))
    block = (source.threads,)
    return functools.partial(function, launch.grid, block, arguments, source.local_bytes, stream)


def capture(launches: Sequence[Launch], stream: Any) -> Any:
    """Capture a graph, with programmatic dependent launch between kernels that support it."""
    with no_capture:
        stream.begin_capture()  # In CuPy's relaxed mode, which lets other threads allocate.
        try:
            previous_waits = False
            calls: dict[tuple[int, bool], Callable[[], None]] = {}  # A loop repeats its launches.
            for launch in launches:
                waits = isinstance(launch.kernel, Loaded) and launch.kernel.waits
                key = id(launch), waits and previous_waits
                if key not in calls and key[1]:
                    calls[key] = _driver_launcher(launch, stream, [_dependent_launch()])
                elif key not in calls:
                    calls[key] = launcher(launch, stream)
                calls[key]()
                previous_waits = waits
        finally:
            graph = stream.end_capture()
    return graph


def _dependent_launch() -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _driver_launcher(launch: Launch, stream: Any, attributes: list[Any]) -> Callable[[], None]:
    function, source, _ = launch.kernel
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *launch.grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = source.threads, 1, 1
    config.sharedMemBytes, config.hStream = source.local_bytes, driver.CUstream(stream.ptr)
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    # The driver takes the address of each argument. An int32 is the low half of its eight bytes.
    addresses = [window.buffer + window.offset for window in launch.windows]
    values = array.array("q", [*addresses, *launch.scalars])
    maps = [_tensor_maps.encode(x, addresses[x.memory]) for x in source.tensor_maps]
    first, count = values.buffer_info()
    pointers = array.array("Q", [*range(first, first + 8 * count, 8), *(x.getPtr() for x in maps)])
    kernel, (parameters, _) = driver.CUfunction(function.ptr), pointers.buffer_info()

    def call(alive: object = (values, maps, pointers)) -> None:
        (status,) = driver.cuLaunchKernelEx(config, kernel, parameters, 0)
        if status != driver.CUresult.CUDA_SUCCESS:
            message = f"it refused the kernel {source.name}: {status.name}"
            raise _errors.from_status(int(status), message)

    return call
