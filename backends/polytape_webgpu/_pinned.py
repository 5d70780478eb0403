"""Pinned host memory: arrays that the GPU copies from directly.

WebGPU exposes a buffer's memory only while it is mapped, and does not copy from a mapped buffer. On
Vulkan, however, wgpu maps a buffer once for its whole life, so the address stays valid. MAP_WRITE
buffers are across the bus, where host reads are very slow, so these are MAP_READ buffers.

Vulkan keeps the mappings of a lost device valid, and wgpu frees them only when it polls that
device, which `Queue` never lets happen.
"""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import numpy as np
import wgpu

from polytape.plugin import Window
from polytape_webgpu import _native
from polytape_webgpu._queue import Queue

FEATURE = "mappable-primary-buffers"


class Pinned:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def new(self, size: int) -> np.ndarray:
        usage = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_SRC
        buffer = self._queue.device.create_buffer(size=size + -size % 8 + 8, usage=usage)
        first, second = (
            self._queue.while_mapped(buffer, buffer.size, _native.as_integer) for _ in range(2)
        )
        if first != second:
            return np.empty(size, np.uint8)
        owner: Any = (ctypes.c_uint8 * size).from_address(first)
        owner.buffer, self._owners[first] = buffer, owner
        return np.frombuffer(owner, np.uint8)

    def window(self, data: np.ndarray) -> Window | None:
        """Return the window that holds these bytes, if they are pinned and aligned for a copy."""
        if not self._owners:
            return None
        address = data.ctypes.data
        for start, owner in self._owners.items():
            if 0 <= address - start < len(owner) and address % 4 == 0:
                return Window(owner.buffer, address - start, len(data) + -len(data) % 4)
        return None
