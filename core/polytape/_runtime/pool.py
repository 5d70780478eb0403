"""A caching allocator for device buffers, with memory statistics."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from polytape._base.errors import DeviceError, OutOfMemoryError
from polytape._device import Memory, optional
from polytape._device_spec import DeviceSpec

T = TypeVar("T")


@dataclass(frozen=True)
class MemoryUse:
    """An engine's memory statistics, as `Engine.memory` returns them.

    Only `device_bytes` includes the scratch memory of autotuning and profiling, textures, shared
    frames, other libraries' arrays and the drivers' own buffers.

    Attributes:
        live_buffers: The number of allocations that tensors, buffers and programs hold.
        live_bytes: Their total size. Each is rounded up by at most an eighth or 2 MiB.
        cached_bytes: Freed memory that the pool keeps for reuse.
        peak_bytes: The highest value that `live_bytes` has had.
        allocations: How many buffers the pool has requested from the driver so far.
        device_bytes: The memory in use on the whole device on CUDA, and None elsewhere.
        live_shaders: The number of shaders that have not been freed.
        live_textures: The number of textures that have not been freed.
    """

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
    """An offset into a buffer of `end` bytes. Prepared replays are keyed by its identity."""

    buffer: Any
    offset: int
    end: int


class Pool:
    """Reuses the most recently freed block first, so that a loop keeps its addresses."""

    def __init__(self, memory: Memory, limits: DeviceSpec, capacity: int) -> None:
        self.capacity = capacity
        self.reclaim: Callable[[], object] = lambda: None  # Frees caches outside the pool.
        # A finalizer can run at any moment, so it only appends its block here.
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
            return returned.popleft()  # The block is still counted as live.
        self._collect()
        if cached := self._by_size.get(size):
            block = cached.pop()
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
    def temporary(self) -> Iterator[None]:
        """Make the blocks used inside leave no trace in the peak or in the cache."""
        peak, known = self._peak_bytes, {*self._live, *self._cached}
        try:
            yield
        finally:
            self._collect()
            for block in self._cached.keys() - known:
                self._free(block)
            self._peak_bytes = max(peak, self._live_bytes)

    def disown(self, block: Block) -> bool:
        """Make the caller responsible for freeing a live block. Return False if it is not ours."""
        is_live = block in self._live
        if is_live:
            self._live.remove(block)
            self._live_bytes -= block.end
        return is_live

    def release_cached(self) -> None:
        self._collect()
        self._trim(0)

    def retry_on_oom(self, make: Callable[[], T], what: str) -> T:
        """Call `make`. If the device is out of memory, free caches and retry, up to twice."""
        with suppress(OutOfMemoryError):
            return make()
        self.release_cached()
        self._memory.synchronize()
        with suppress(OutOfMemoryError):
            return make()
        self.reclaim()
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
        with suppress(DeviceError):  # A lost device's memory is already gone.
            self.release_cached()
        self._memory.close()

    def _allocate(self, size: int) -> Any:
        buffer = self.retry_on_oom(lambda: self._memory.allocate(size), f"{size} bytes")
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


def _size_class(limits: DeviceSpec, nbytes: int) -> int:
    """Round up to one of eight sizes per power of two, wasting at most an eighth or 2 MiB."""
    step, limit = limits.alignment, limits.buffer_bytes
    exact = max(nbytes + -nbytes % step, step)
    if exact > limit:
        raise OutOfMemoryError(f"{nbytes} bytes do not fit one buffer, which holds {limit}")
    step = max(step, 1 << min(max(nbytes.bit_length() - 4, 0), 21))
    rounded = exact + -exact % step
    return rounded if rounded <= limit else exact
