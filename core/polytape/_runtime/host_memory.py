"""The memory of a device that takes whole graphs, which is plain host arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polytape._base.errors import OutOfMemoryError
from polytape._device import Memory, Window
from polytape._device_spec import DeviceSpec
from polytape._runtime.host_exchange import HostExchange


class HostMemory(Memory):
    """A buffer is a list of one array, so that it can be freed while references to it remain."""

    spec = DeviceSpec(alignment=64, transfer_alignment=1)
    exchange = HostExchange()

    def allocate(self, size: int) -> list[np.ndarray]:
        try:
            return [np.empty(size, np.uint8)]
        except MemoryError as error:
            raise OutOfMemoryError(str(error)) from None

    def free(self, buffer: list[np.ndarray]) -> None:
        buffer.clear()

    def view(self, window: Window, size: int) -> np.ndarray:
        return window.buffer[0][window.offset : window.offset + size]

    def write(self, window: Window, data: np.ndarray) -> None:
        self.view(window, len(data))[:] = data

    def read(self, window: Window, size: int) -> np.ndarray:
        return self.view(window, size).copy()

    def read_into(self, window: Window, data: np.ndarray) -> None:
        data[:] = self.view(window, len(data))

    def copy(self, pairs: Sequence[tuple[Window, Window]]) -> None:
        for source, target in pairs:
            self.write(target, self.view(source, min(source.size, target.size)))

    def synchronize(self) -> None:
        """Do nothing, since no work is ever queued."""

    def close(self) -> None:
        """Do nothing, since the pool frees the buffers."""
