"""A device wrapper that detects out-of-bounds accesses and uninitialized memory.

New buffers are filled with NaN ("poisoned"), and each launch runs between guard regions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from polytape.plugin import KernelDevice, Launch, Replay, Window

POISON = 0xFF  # NaN in every float dtype.
_GUARD_BYTES = 4096


class OutOfBoundsWrite(Exception):
    """A kernel wrote outside the buffer ranges that it was given."""


class GuardedDevice:
    """Runs each launch on copies of its buffer ranges, with a guard region on both sides.

    A write to a guard region raises OutOfBoundsWrite, and a read from one gives NaN. A range is
    its tensor's size rounded up to 16 bytes, all of which a kernel may use.
    """

    def __init__(self, device: KernelDevice) -> None:
        self._device = device
        self._names: dict[int, str] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def allocate(self, size: int) -> Any:
        buffer = self._device.allocate(size)
        self._device.write(Window(buffer, 0, size), np.full(size, POISON, np.uint8))
        return buffer

    def compile(self, sources: Sequence[Any], cache: Any) -> list[Any]:
        handles = self._device.compile(sources, cache)
        self._names.update((id(h), source.name) for h, source in zip(handles, sources, strict=True))
        return handles

    def prepare(self, launches: Sequence[Launch]) -> Replay:
        def replay() -> None:
            for launch in launches:
                self._run(launch)

        return replay

    def _run(self, launch: Launch) -> None:
        device, spans, size = self._device, _merge_overlapping(launch.windows), 0
        guard = max(_GUARD_BYTES, device.spec.alignment)
        starts = []
        for span in spans:
            starts.append(size + guard)
            size += guard + span.size + -span.size % guard
        whole = Window(self.allocate(size + guard), 0, size + guard)
        try:
            pairs = [
                (s, Window(whole.buffer, at, s.size)) for s, at in zip(spans, starts, strict=True)
            ]
            device.copy(pairs)
            windows = tuple(_relocate(window, pairs) for window in launch.windows)
            device.prepare([launch._replace(windows=windows)])()
            touched = device.read(whole, whole.size) != POISON
            device.copy([pair[::-1] for pair in pairs])
            device.synchronize()
        finally:
            device.free(whole.buffer)
        for window in windows:
            touched[window.offset : window.offset + window.size] = False
        if touched.any():
            raise OutOfBoundsWrite(self._describe(launch, windows, int(touched.argmax())))

    def _describe(self, launch: Launch, windows: Sequence[Window], byte: int) -> str:
        def distance(window: Window) -> int:
            return max(window.offset - byte, byte - window.offset - window.size)

        nearest = min(windows, key=distance)
        return (
            f"the kernel {self._names.get(id(launch.kernel), 'of a library')} wrote to a guard "
            f"region, at byte {byte - nearest.offset} of its slot {windows.index(nearest)}, "
            f"which has {nearest.size}"
        )


def _overlap(a: Window, b: Window) -> bool:
    return a.buffer == b.buffer and a.offset < b.offset + b.size and b.offset < a.offset + a.size


def _merge_overlapping(windows: Sequence[Window]) -> list[Window]:
    """Merge the windows that overlap."""
    spans: list[Window] = []
    for window in sorted(windows, key=lambda window: window.offset):
        for i, span in enumerate(spans):
            if _overlap(span, window):
                spans[i] = span._replace(
                    size=max(span.size, window.offset + window.size - span.offset)
                )
                break
        else:
            spans.append(window)
    return spans


def _relocate(window: Window, pairs: Sequence[tuple[Window, Window]]) -> Window:
    old, new = next(pair for pair in pairs if _overlap(pair[0], window))
    return Window(new.buffer, new.offset + window.offset - old.offset, window.size)
