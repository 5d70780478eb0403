"""Keeps freed buffers for reuse, up to a bound, and counts memory."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from polytape._base.errors import DeviceError, OutOfMemoryError
from polytape._device import Limits, Memory, optional

T = TypeVar("T")


@dataclass(frozen=True)
class MemoryUse:
    """An engine's memory. `allocations` counts all the buffers ever asked of the driver."""

    live_buffers: int
    live_bytes: int
    cached_bytes: int
    peak_bytes: int
    allocations: int
    device_bytes: int | None
    live_shaders: int = 0
    live_textures: int = 0


@dataclass(eq=False, slots=True)
class Block:
    """A place in a buffer of `end` bytes. Prepared replays are looked up by its identity."""

    buffer: Any
    offset: int
    end: int


class Pool:
    """Hands out the block that came back last, so that a loop keeps seeing the same addresses."""

    def __init__(self, memory: Memory, limits: Limits, capacity: int) -> None:
        self.capacity = capacity
        self.make_room: Callable[[], object] = lambda: None  # Lets go of what others only keep.
        # A finalizer can run at any moment, so all that it does is append here.
        self.returned: deque[Block] = deque()
        self._memory = memory
        self._size_class = functools.lru_cache(1024)(functools.partial(_size_class, limits))
        self._live: set[Block] = set()
        self._cached: dict[Block, None] = {}
        self._by_size: dict[int, list[Block]] = defaultdict(list)
        self._live_bytes = self._cached_bytes = self._peak_bytes = self._allocations = 0

    def take(self, nbytes: int) -> Block:
        size, returned = self._size_class(nbytes), self.returned
        if len(returned) == 1 and returned[0].end == size <= self.capacity:
            return returned.popleft()  # It has not stopped counting as live.
        self._collect()
        if spare := self._by_size.get(size):
            block = spare.pop()
            self._cached.pop(block, None)
            self._cached_bytes -= size
        else:
            block = Block(self._allocate(size), 0, size)
        self._live.add(block)
        self._live_bytes += size
        if self._live_bytes > self._peak_bytes:
            self._peak_bytes = self._live_bytes
        return block

    def use(self) -> MemoryUse:
        self._collect()
        figures = self._live_bytes, self._cached_bytes, self._peak_bytes, self._allocations
        return MemoryUse(len(self._live), *figures, optional(self._memory, "used_bytes")())

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """What is taken and given back within leaves neither a peak nor cached blocks."""
        peak, known = self._peak_bytes, {*self._live, *self._cached}
        try:
            yield
        finally:
            self._collect()
            for block in self._cached.keys() - known:
                self._free(block)
            self._peak_bytes = max(peak, self._live_bytes)

    def disown(self, block: Block) -> bool:
        """Leave it to the caller to free a live block. False if it is not the pool's."""
        if is_live := block in self._live:
            self._live.remove(block)
            self._live_bytes -= block.end
        return is_live

    def release_cached(self) -> None:
        self._collect()
        self._trim(0)

    def with_room(self, make: Callable[[], T], what: str) -> T:
        """What `make` gives, at a later try if the device has no room until caches are released."""
        with suppress(OutOfMemoryError):
            return make()
        self.release_cached()
        self._memory.synchronize()
        with suppress(OutOfMemoryError):
            return make()
        self.make_room()
        self.release_cached()
        self._memory.synchronize()
        try:
            return make()
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"the device has no room for {what} beside the {self._live_bytes} bytes that this "
                f"engine holds ({error}): free tensors, or use smaller ones"
            ) from None

    def close(self) -> None:
        self.returned.extend(self._live)
        with suppress(DeviceError):  # What a lost device held is gone already.
            self.release_cached()
        self._memory.close()

    def _allocate(self, size: int) -> Any:
        buffer = self.with_room(lambda: self._memory.allocate(size), f"{size} bytes")
        self._allocations += 1
        return buffer

    def _collect(self) -> None:
        while self.returned:
            block = self.returned.popleft()
            if block in self._live:
                self._live.remove(block)
                self._live_bytes -= block.end
                self._cached[block] = None
                self._by_size[block.end].append(block)
                self._cached_bytes += block.end
        if self._cached_bytes > self.capacity:
            self._trim(self.capacity)

    def _trim(self, capacity: int) -> None:
        while self._cached and self._cached_bytes > capacity:
            self._free(next(iter(self._cached)))

    def _free(self, block: Block) -> None:
        del self._cached[block]
        with suppress(ValueError):  # Ctrl-C may have come between the updates of the two tables.
            self._by_size[block.end].remove(block)
        self._cached_bytes -= block.end
        self._memory.free(block.buffer)


def _size_class(limits: Limits, nbytes: int) -> int:
    """Eight classes to each power of two waste at most an eighth, and never over 2 MiB."""
    step, limit = limits.alignment, limits.buffer_bytes
    exact = max(nbytes + -nbytes % step, step)
    if exact > limit:
        raise OutOfMemoryError(f"{nbytes} bytes do not fit one buffer, which holds {limit}")
    step = max(step, 1 << min(max(nbytes.bit_length() - 4, 0), 21))
    rounded = exact + -exact % step
    return rounded if rounded <= limit else exact
