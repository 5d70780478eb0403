"""Uploads from pinned memory on a stream of their own, so that they run beside the kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cupy
from cupy.cuda import runtime

from polytape_cuda import _errors

LARGEST = 32 << 20


@dataclass
class _Landing:
    """Device memory that takes an upload while kernels may still read the target."""

    emptied: Any
    address: int = 0
    size: int = 0


class Uploader:
    def __init__(self, main: Any) -> None:
        self._main, self._side = main, cupy.cuda.Stream(non_blocking=True)
        self._landings = [_Landing(cupy.cuda.Event(disable_timing=True)) for _ in range(2)]

    def start(self, target: int, source: int, size: int) -> Any:
        """Gives the event after which the source may change. Later work sees the bytes.

        None if the device has no room for a landing, and nothing has been queued.
        """
        self._landings.reverse()
        landing, main, side = self._landings[0], self._main, self._side
        if landing.size < size:
            self._free(landing)
            try:
                landing.address, landing.size = runtime.malloc(size), size
            except runtime.CUDARuntimeError as error:
                if error.status != _errors.OUT_OF_MEMORY:
                    raise
                return None
        side.wait_event(landing.emptied)
        runtime.memcpyAsync(landing.address, source, size, runtime.memcpyHostToDevice, side.ptr)
        main.wait_event(arrived := side.record(cupy.cuda.Event(disable_timing=True)))
        runtime.memcpyAsync(target, landing.address, size, runtime.memcpyDeviceToDevice, main.ptr)
        main.record(landing.emptied)
        return arrived

    def close(self) -> None:
        for landing in self._landings:
            self._free(landing)

    def _free(self, landing: _Landing) -> None:
        if landing.size:
            landing.emptied.synchronize()
            landing.size = 0
            runtime.free(landing.address)
