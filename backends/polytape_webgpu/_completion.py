"""Detects work that the driver has dropped although wgpu reports it as finished.

On Metal, wgpu takes a command buffer that the watchdog has killed for a completed one, and later
ones may run as usual. wgpu makes a command buffer of each compute pass. So each pass ends by
incrementing a counter on the device, and each read compares that with the host's count.
"""

from __future__ import annotations

from typing import Any

import wgpu

from polytape.plugin import Window
from polytape_webgpu import _native

BYTES = 4
_SOURCE = """
@group(0) @binding(0) var<storage, read_write> passes: u32;
@compute @workgroup_size(1) fn main() { passes += 1u; }
"""


def is_needed(adapter: Any) -> bool:
    """Only Vulkan reports a loss. A removed Direct3D 12 device signals all fences as reached."""
    return bool(adapter.info["backend_type"] != "Vulkan")


class PassCounter:
    """Counts the compute passes that have run to their end.

    Attributes:
        window: The counter on the device.
        expected: Its value once everything that has been encoded has run.
    """

    def __init__(self, device: Any) -> None:
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC
        self.window = Window(device.create_buffer(size=BYTES, usage=usage), 0, BYTES)
        self.expected = 0
        stage = {"module": _native.shader_module(device, _SOURCE), "entry_point": "main"}
        pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
        group = device.create_bind_group(
            layout=pipeline.get_bind_group_layout(0),
            entries=[{"binding": 0, "resource": self.window._asdict()}],
        )
        self._increment: list[_native.Dispatch] = [(pipeline, ((0, group),), (1, 1, 1))]

    def increment(self, compute: Any) -> None:
        """Encode the last dispatch of a pass."""
        _native.encode_dispatches(self._increment, compute)
        self.expected = (self.expected + 1) % 2**32
