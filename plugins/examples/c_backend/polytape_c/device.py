"""The device. Buffers are host arrays, and a launch is a synchronous function call."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from polytape import OutOfMemoryError
from polytape.plugin import Cache, DeviceSpec, KernelDevice, Launch, Replay, Source, Window
from polytape_c.compiler import Compiler
from polytape_c.dialect import RUNTIME, THREADS, CDialect


class Buffer:
    """Wraps an array, so that `free` can release it while others still refer to the buffer."""

    def __init__(self, size: int) -> None:
        self.bytes = np.empty(size, np.uint8)


def _bytes(window: Window) -> np.ndarray:
    return window.buffer.bytes[window.offset : window.offset + window.size]


class CDevice(KernelDevice):
    dialect = CDialect
    spec = DeviceSpec(
        threads=THREADS,
        local_bytes=64 << 10,
        grid=2**31 - 1,
        bindings=256,
        scalars=1024,
        cores=1,
        cpu=True,
    )

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler

    def allocate(self, size: int) -> Buffer:
        try:
            return Buffer(size)
        except MemoryError as error:
            raise OutOfMemoryError(str(error)) from None

    def free(self, buffer: Buffer) -> None:
        del buffer.bytes

    def write(self, window: Window, data: np.ndarray) -> None:
        _bytes(window)[: len(data)] = data

    def read(self, window: Window, size: int) -> np.ndarray:
        return _bytes(window)[:size].copy()

    def copy(self, pairs: Sequence[tuple[Window, Window]]) -> None:
        for source, target in pairs:
            self.write(target, _bytes(source))

    def synchronize(self) -> None:
        """Do nothing, since no work is ever queued."""

    def close(self) -> None:
        """Do nothing. The device owns only buffers, which the engine has already freed."""

    def compile(self, sources: Sequence[Source], cache: Cache) -> list[Any]:
        """Build one library for the batch, since starting the compiler is the main cost."""
        library = self._compiler.load("".join([RUNTIME, *(s.text for s in sources)]), cache)
        return [(library, library[source.name]) for source in sources]

    def prepare(self, launches: Sequence[Launch]) -> Replay:
        calls = [(launch.kernel, _arguments(launch)) for launch in launches]

        def replay() -> None:
            for (_, function), arguments in calls:
                if function(*arguments):
                    raise OutOfMemoryError("there is no room for a workgroup's stacks")

        return replay


def _arguments(launch: Launch) -> tuple[Any, Any, int]:
    addresses = [_bytes(window).ctypes.data for window in launch.windows]
    slots = (ctypes.c_void_p * len(addresses))(*addresses)
    scalars = (ctypes.c_int * len(launch.scalars))(*launch.scalars)
    return slots, scalars, launch.grid[0] * launch.grid[1]
