"""Uploads from pinned memory on a separate stream, so that transfers overlap with kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cupy
from cupy.cuda import runtime

from polytape_cuda import _errors

LARGEST = 32 << 20


@dataclass
class _StagingBuffer:
    """Device memory that receives an upload while kernels may still be reading its target."""

    emptied: Any
    address: int = 0
    size: int = 0


class Uploader:
    """Alternates between two staging buffers."""

    def __init__(self, main: Any) -> None:
        self._main, self._side = main, cupy.cuda.Stream(non_blocking=True)
        self._staging = [_StagingBuffer(cupy.cuda.Event(disable_timing=True)) for _ in range(2)]

    def start(self, target: int, source: int, size: int) -> Any:
        """Start an upload that later work will see. Return the event that frees the source.

        If the device has no room for a staging buffer, queue nothing and return None.
        """
        self._staging.reverse()
        staging, main, side = self._staging[0], self._main, self._side
        if staging.size < size:
            self._free(staging)
            try:
                staging.address, staging.size = runtime.malloc(size), size
            except runtime.CUDARuntimeError as error:
                if error.status != _errors.OUT_OF_MEMORY:
                    raise
                return None
        side.wait_event(staging.emptied)
        runtime.memcpyAsync(staging.address, source, size, runtime.memcpyHostToDevice, side.ptr)
        arrived = side.record(cupy.cuda.Event(disable_timing=True))
        main.wait_event(arrived)
        runtime.memcpyAsync(target, staging.address, size, runtime.memcpyDeviceToDevice, main.ptr)
        main.record(staging.emptied)
        return arrived

    def close(self) -> None:
        for staging in self._staging:
            self._free(staging)

    def _free(self, staging: _StagingBuffer) -> None:
        if staging.size:
            staging.emptied.synchronize()
            staging.size = 0
            runtime.free(staging.address)
