"""Detects work that the driver has dropped although wgpu reports it as finished.

On Metal, wgpu takes a command buffer that the watchdog has killed for a completed one, and later
ones may run as usual. So the device counts the command buffers that reach their end, and each read
compares that with the host's count.

wgpu makes one command buffer of each compute pass, one of the copies between two passes, and one of
the queue's writes before a submission. Only a pass can add to the counter. The other two kinds end
by setting a flag, which the next pass adds and clears.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import wgpu

from polytape.plugin import Window
from polytape_webgpu import _native

BYTES = 4
_COPIED_OFFSET, _WRITTEN_OFFSET = BYTES, 2 * BYTES
_ONE = np.ones(1, np.uint32).view(np.uint8)
_SOURCE = """
struct State { count: u32, copied: u32, written: u32 }
@group(0) @binding(0) var<storage, read_write> state: State;
@compute @workgroup_size(1) fn main() {
    state = State(state.count + 1u + state.copied + state.written, 0u, 0u);
}
"""


def is_needed(adapter: Any) -> bool:
    """Only Vulkan reports a loss. A removed Direct3D 12 device signals all fences as reached."""
    return bool(adapter.info["backend_type"] != "Vulkan")


class CompletionCounter:
    """Counts the command buffers that have run to their end.

    Every submission must begin with a pass, so that no flag is set twice before it is added.

    Attributes:
        window: The counter on the device.
        expected: Its value after the last pass that has been encoded.
        has_writes: Whether the queue holds writes that the next submission will send.
    """

    def __init__(self, device: Any) -> None:
        usage = wgpu.BufferUsage
        state = device.create_buffer(
            size=3 * BYTES, usage=usage.STORAGE | usage.COPY_SRC | usage.COPY_DST
        )
        one = device.create_buffer_with_data(data=_ONE, usage=usage.COPY_SRC)
        self.window, self.expected, self.has_writes = Window(state, 0, BYTES), 0, True
        self._device, self._has_copied = device, False
        self._set_copied = [(Window(one, 0, BYTES), Window(state, _COPIED_OFFSET, BYTES))]
        stage = {"module": _native.shader_module(device, _SOURCE), "entry_point": "main"}
        pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
        group = device.create_bind_group(
            layout=pipeline.get_bind_group_layout(0),
            entries=[{"binding": 0, "resource": {"buffer": state}}],
        )
        self._increment: list[_native.Dispatch] = [(pipeline, ((0, group),), (1, 1, 1))]

    def end_pass(self, compute: Any) -> None:
        """Encode the last dispatch of a pass."""
        _native.encode_dispatches(self._increment, compute)
        self.expected = (self.expected + 1 + self._has_copied) % 2**32
        self._has_copied = False

    def end_copies(self, encoder: Any) -> None:
        """Encode the last copy before a pass or before the end of a submission."""
        _native.encode_copies(self._set_copied, encoder)
        self._has_copied = True

    def end_writes(self) -> None:
        """Make the last write before a submission, whose first pass then counts it."""
        if self.has_writes:
            _native.write(self._device, self.window.buffer, _WRITTEN_OFFSET, _ONE)
            self.expected, self.has_writes = (self.expected + 1) % 2**32, False
