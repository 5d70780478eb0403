"""The contract between the engine and a backend: protocols and limits, no logic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from polytape._base.dlpack import Place, View
from polytape._base.dtypes import NAMES
from polytape._kernel.printer import Dialect, Source
from polytape._tape.graph import Graph

DeviceKind = Literal["discrete", "integrated", "software", "host"]
Replay = Callable[[], object]


@dataclass(frozen=True)
class DeviceInfo:
    """One device, as its backend lists it. `driver` must change when compiled code may."""

    backend: str
    index: int
    name: str
    kind: DeviceKind
    driver: str = ""

    @property
    def id(self) -> str:
        """What to pass to `Engine` or `--device` to get this device."""
        return self.backend if self.kind == "host" else f"{self.backend}:{self.index}"

    def __str__(self) -> str:
        return f"{self.id} ({self.name})"


@dataclass(frozen=True)
class Limits:
    """What a device can do. Every kernel and allocation is checked against these first."""

    threads: int = 256  # in a workgroup
    local_bytes: int = 16384  # of workgroup memory
    grid: int = 65535  # workgroups on one axis
    bindings: int = 8  # windows of a kernel
    dear_bindings: bool = False  # whether each one makes a launch take longer on the host
    scalars: int = 64  # run-time integers of a kernel
    binding_bytes: int = 2**62  # of one window
    buffer_bytes: int = 2**62  # of one allocation
    alignment: int = 256  # of a window's offset, in bytes
    grain: int = 0  # of the offset and size of a transfer, where that is finer than the alignment
    iterations: int = 2**62  # of all of a thread's loops together
    subgroup: int = 1  # neighbouring threads that can shuffle values
    tensor_cores: bool = False  # whether a subgroup multiplies halves as NVIDIA's `mma.sync` does
    cores: int = 32  # workgroups that run at once without sharing a processor
    chain: int = 0  # short routines that can wait for each other inside one launch
    overlaps: bool = False  # whether a launch starts while the one before it ends
    cpu: bool = False  # whether barriers are dear and threads few
    branch_barriers: bool = True  # whether workgroups of one kernel can take different barriers
    dtypes: frozenset[str] = frozenset(NAMES)  # that kernels can compute with


class Window(NamedTuple):
    """`size` bytes of a buffer, from `offset` on."""

    buffer: Any
    offset: int
    size: int


class Launch(NamedTuple):
    """One dispatch of what `compile` returned, or of the handle of a library call."""

    kernel: Any
    windows: tuple[Window, ...]
    scalars: tuple[int, ...]
    grid: tuple[int, int]


class Cache(Protocol):
    """Bytes on disk by key. An entry may vanish at any time."""

    def get(self, key: str) -> bytes | None:
        """Exactly what was put under the key, or None."""

    def put(self, key: str, data: bytes) -> None:
        """Keep the bytes if that is possible. It never fails."""


class Shared(NamedTuple):
    """Memory that other processes can open by `handle`, and that lasts while `owner` does."""

    address: int
    handle: bytes
    owner: object


class Exchange(Protocol):
    """How other libraries and processes reach a device's memory, and it theirs.

    `place` and `stream` are the device and its queue as DLPack names them. Memory from elsewhere
    is used where it is if its address is a multiple of `alignment`. Its window is not padded, so
    a `copy` must move the smaller of its two windows. A buffer that is lent can be freed after
    `close`.
    """

    place: Place
    stream: int | None
    alignment: int

    def address(self, window: Window) -> int:
        """Where the window starts, as other libraries take it."""

    def buffer(self, address: int, size: int) -> Any:
        """A buffer over memory from elsewhere. It is never freed."""

    def holds(self, address: int) -> bool:
        """Whether kernels can reach this address."""

    def gather(self, view: View, window: Window) -> None:
        """Queue a copy of an array on the device, with any strides, into row-major order."""

    def precede(self, stream: Any) -> bool:
        """Make a stream wait for the queued work. True if the two always keep their order."""

    def follow(self, stream: Any) -> None:
        """Make later work wait for what is queued on a stream."""

    def wait_for_all(self) -> None:
        """Wait for the work of every library on the device."""

    def mark(self) -> Callable[[bool], bool]:
        """A function that tells if what is queued now has ended. Given True, it waits for that."""

    def share(self, size: int) -> Shared | None:
        """New zeros that other processes can open, or None if they cannot."""

    def attach(self, handle: bytes, size: int) -> Shared:
        """What `share` made, or an ArgumentError."""


class Memory(Protocol):
    """A device's memory. Calls take effect in the order in which they are made.

    Offsets are multiples of the alignment, and window sizes multiples of 16. For `write`, `read`
    and `copy`, both may be multiples of the grain.
    """

    limits: Limits
    exchange: Exchange | None = None

    def allocate(self, size: int) -> Any:
        """A new buffer, or an OutOfMemoryError."""

    def free(self, buffer: Any) -> None:
        """Give a buffer back once the work that is queued has finished with it."""

    def write(self, window: Window, data: np.ndarray) -> None:
        """Put bytes at the start of a window. The caller may change `data` afterwards."""

    def upload(self, window: Window, data: np.ndarray) -> Callable[[], None]:
        """Start a `write`, and give the function that waits until `data` may change."""
        self.write(window, data)
        return lambda: None

    def read(self, window: Window, size: int) -> np.ndarray:
        """The first `size` bytes of a window, in a new array."""

    def read_into(self, window: Window, data: np.ndarray) -> None:
        """`read`, into these bytes."""
        data[:] = self.read(window, len(data))

    def copy(self, pairs: Sequence[tuple[Window, Window]]) -> None:
        """Copy each (source, target): windows of one size in different buffers."""

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def fence(self) -> Callable[[], object]:
        """A function that waits, on any thread, for the work that is queued now."""
        self.synchronize()
        return lambda: None

    def close(self) -> None:
        """Release the device."""

    def pinned(self, size: int) -> np.ndarray:
        """Host bytes that `write` uploads fastest."""
        return np.empty(size, np.uint8)

    def used_bytes(self) -> int | None:
        """The device memory in use by all processes, if the driver tells."""
        return None


def optional(memory: Memory, name: str) -> Any:
    """A method of `Memory` that has a default, which a device need not have derived from it."""
    return getattr(memory, name, None) or getattr(Memory, name).__get__(memory)


class KernelDevice(Memory, Protocol):
    """A device that runs kernels."""

    dialect: type[Dialect]

    def compile(self, sources: Sequence[Source], cache: Cache) -> list[Any]:
        """A handle for each source, or a CompileError if any of them fails."""

    def prepare(self, launches: Sequence[Launch]) -> Replay:
        """A function that queues these launches, in order, each time that it is called."""


@runtime_checkable
class TapeDevice(Protocol):
    """A device that takes whole graphs and host arrays."""

    def run(self, graph: Graph, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The graph's outputs, then its updates. It must not change the inputs."""


class Backend(Protocol):
    """Lists and opens devices. Until then it touches no driver."""

    name: str

    def devices(self) -> Sequence[DeviceInfo]:
        """At least one device, or a DeviceError with the reason and the remedy."""

    def open(self, info: DeviceInfo) -> KernelDevice | TapeDevice:
        """A device of its own for one engine, or a DeviceError."""
