"""Static memory planning: temporaries whose lifetimes do not overlap share bytes of an arena.

    launch 0 writes %1      launch 1 reads %1 and writes %2      launch 2 reads %2 and writes %3
    %1 at offset 0          %2 at offset 4096                    %3 at offset 0 again

The allocator is best-fit, and runs over the launches in order.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from polytape._base.dtypes import Spec
from polytape._device_spec import DeviceSpec


def padded(size: int, multiple: int = 16) -> int:
    """Round a size up. A window's size is always a multiple of 16 bytes."""
    return size + -size % multiple


@dataclass(frozen=True)
class MemoryPlan:
    """Where the temporaries lie.

    Attributes:
        arenas: The size of each arena in bytes. Arena 0 is the slab of small temporaries.
        offsets: The arena and the byte offset of each temporary, by buffer id.
    """

    arenas: tuple[int, ...]
    offsets: Mapping[int, tuple[int, int]]


def plan_memory(
    launches: Sequence[Iterable[int]],
    buffers: Sequence[Spec],
    external: Container[int],
    slab: Container[int],
    spec: DeviceSpec,
) -> MemoryPlan:
    """Place the buffers that each launch uses, except for the `external` ones."""
    last_use = {buffer: i for i, used in enumerate(launches) for buffer in used}
    arenas = [_Arena(spec.buffer_bytes)]
    offsets: dict[int, tuple[int, int]] = {}
    freed_after = defaultdict(list)
    for i, used in enumerate(launches):
        for buffer in sorted(used):
            if buffer in external or buffer in offsets:
                continue
            size = padded(max(buffers[buffer].nbytes, 1), spec.alignment)
            number = 0 if buffer in slab else 1
            while True:
                if number == len(arenas):
                    # An oversized tensor gets an arena too, whose allocation reports the error.
                    arenas.append(_Arena(max(spec.buffer_bytes, size)))
                start = arenas[number].allocate(size)
                if start is not None:
                    break
                number += 1
            offsets[buffer] = (number, start)
            freed_after[last_use[buffer]].append((number, start, size))
        for number, start, size in freed_after.pop(i, ()):
            arenas[number].free(start, size)
    return MemoryPlan(tuple(arena.size for arena in arenas), offsets)


class _Arena:
    def __init__(self, capacity: int) -> None:
        self.size = 0
        self._gaps = [(0, capacity)]

    def allocate(self, size: int) -> int | None:
        """Return the start of the smallest gap that fits, or None if none does."""
        fitting = [
            (end - start, i) for i, (start, end) in enumerate(self._gaps) if end - start >= size
        ]
        if not fitting:
            return None
        _, position = min(fitting)
        start, end = self._gaps.pop(position)
        if start + size < end:
            self._gaps.insert(position, (start + size, end))
        self.size = max(self.size, start + size)
        return start

    def free(self, start: int, size: int) -> None:
        end, position = start + size, bisect.bisect(self._gaps, (start, start))
        if position < len(self._gaps) and self._gaps[position][0] == end:
            end = self._gaps.pop(position)[1]
        if position and self._gaps[position - 1][1] == start:
            position -= 1
            start = self._gaps.pop(position)[0]
        self._gaps.insert(position, (start, end))
