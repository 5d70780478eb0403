"""The protocols that a backend implements for the engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from polytape._base.dlpack import Place, View
from polytape._base.errors import CompileError
from polytape._device_spec import DeviceSpec
from polytape._kernel.ir import TensorMap
from polytape._kernel.printer import Dialect, Source
from polytape._tape.graph import Graph

DeviceKind = Literal["discrete", "integrated", "software", "host"]
Replay = Callable[[], object]
T = TypeVar("T")


@dataclass(frozen=True)
class DeviceInfo:
    """A device, as its backend lists it.

    Attributes:
        backend: The name of the backend.
        index: The device's position in the backend's list.
        name: The name of the device.
        kind: A discrete or integrated GPU, a software device, or the host itself.
        driver: The driver's version. It is part of the cache keys, so it must change whenever
            compiled code may change.
    """

    backend: str
    index: int
    name: str
    kind: DeviceKind
    driver: str = ""

    @property
    def id(self) -> str:
        """The string that selects this device in `Engine` or `--device`."""
        return self.backend if self.kind == "host" else f"{self.backend}:{self.index}"

    def __str__(self) -> str:
        return f"{self.id} ({self.name})"


class Window(NamedTuple):
    """A range of a device buffer: `size` bytes, starting at `offset`."""

    buffer: Any
    offset: int
    size: int


class Launch(NamedTuple):
    """One dispatch of a kernel or of a library call.

    Attributes:
        kernel: A handle from `KernelDevice.compile` or `KernelDevice.load_call`.
        windows: The memory for each of the kernel's slots.
        scalars: The kernel's run-time integers.
        grid: The number of workgroups along each of two axes.
    """

    kernel: Any
    windows: tuple[Window, ...]
    scalars: tuple[int, ...]
    grid: tuple[int, int]


class Cache(Protocol):
    """A disk cache of bytes, such as compiled kernels. An entry may disappear at any time."""

    def get(self, key: str) -> bytes | None:
        """Return exactly the bytes that were stored under the key, or None."""

    def put(self, key: str, data: bytes) -> None:
        """Store the bytes if possible. It never raises."""


class Shared(NamedTuple):
    """Device memory that other processes can open by `handle`. It lives as long as `owner`."""

    address: int
    handle: bytes
    owner: object


class Exchange(Protocol):
    """Zero-copy access to a device's memory for other libraries and processes, and to theirs.

    A window of imported memory is not padded, so `copy` must move only as many bytes as the smaller
    of its two windows has. A buffer that has been exported may be freed after `close`.

    Attributes:
        place: The device type and number, as DLPack names them.
        stream: The device's queue, as DLPack names it.
        alignment: Imported memory is used in place if its address is a multiple of this.
    """

    place: Place
    stream: int | None
    alignment: int

    def address(self, window: Window) -> int:
        """Return the address at which the window starts, as other libraries expect it."""

    def buffer(self, address: int, size: int) -> Any:
        """Return a buffer that wraps imported memory. It is never passed to `free`."""

    def holds(self, address: int) -> bool:
        """Return whether this device's kernels can access the address."""

    def gather(self, view: View, window: Window) -> None:
        """Queue a copy of a strided array on the device into a window, in row-major order."""

    def precede(self, stream: Any) -> bool:
        """Make a stream wait for the queued work. Return True if the two are always ordered."""

    def follow(self, stream: Any) -> None:
        """Make later work wait for the work that is queued on a stream."""

    def wait_for_all(self) -> None:
        """Wait for the work of every library on the device."""

    def mark(self) -> Callable[[bool], bool]:
        """Record an event, and return a function that tells whether it has been reached.

        Called with True, that function waits for the event.
        """

    def share(self, size: int) -> Shared | None:
        """Allocate zeroed memory that other processes can open, or return None if they cannot."""

    def attach(self, handle: bytes, size: int) -> Shared:
        """Open memory that `share` allocated. Raise ArgumentError if that is not possible."""


class Memory(Protocol):
    """A device's memory. Calls take effect in the order in which they are made.

    A window's offset is a multiple of `spec.alignment`, and its size is a multiple of 16. For
    `write`, `read` and `copy`, both may instead be multiples of `spec.transfer_alignment`.

    Attributes:
        spec: The device's limits, features and costs. The engine fills in its `backend`, `name`
            and `driver` from the `DeviceInfo`.
        exchange: Optional support for sharing memory with other libraries and processes.
    """

    spec: DeviceSpec
    exchange: Exchange | None = None

    def allocate(self, size: int) -> Any:
        """Return a new buffer, which can be any object. Raise OutOfMemoryError if none fits."""

    def free(self, buffer: Any) -> None:
        """Release a buffer once the queued work has finished using it."""

    def write(self, window: Window, data: np.ndarray) -> None:
        """Copy bytes to the start of a window. The caller may modify `data` afterwards."""

    def upload(self, window: Window, data: np.ndarray) -> Callable[[], None]:
        """Start an asynchronous `write`. The returned function waits until `data` may change."""
        self.write(window, data)
        return lambda: None

    def read(self, window: Window, size: int) -> np.ndarray:
        """Return the first `size` bytes of a window in a new array."""

    def read_into(self, window: Window, data: np.ndarray) -> None:
        """Like `read`, but fill an existing array of bytes."""
        data[:] = self.read(window, len(data))

    def copy(self, pairs: Sequence[tuple[Window, Window]]) -> None:
        """Copy each (source, target) pair. The two have one size and are in different buffers."""

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def fence(self) -> Callable[[], object]:
        """Return a function that waits, on any thread, for the work that is queued so far."""
        self.synchronize()
        return lambda: None

    def close(self) -> None:
        """Release the device."""

    def pinned(self, size: int) -> np.ndarray:
        """Allocate host bytes that upload as fast as possible, such as page-locked memory.

        The array must stay valid after the device is closed or lost.
        """
        return np.empty(size, np.uint8)

    def used_bytes(self) -> int | None:
        """Return the device memory that all processes use, or None if the driver cannot tell."""
        return None


def optional(memory: Memory, name: str) -> Any:
    """Return a device's optional method, or the default if the device does not define it."""
    return getattr(memory, name, None) or getattr(KernelDevice, name).__get__(memory)


class KernelDevice(Memory, Protocol):
    """A device that runs the kernels which the compiler prints.

    The engine makes one call at a time, but from any thread. A call that runs out of memory raises
    `OutOfMemoryError` and leaves the device usable; the engine then releases its caches and tries
    again. Any other failure of the driver is a `DeviceError`.

    The methods that have a default are optional. A device may also define
    `compile_shader(code, cache)`, which returns a `raw.Compiled` for a user's own source, with its
    `Parameter`s. Its `call` gives the kernel of a launch. Users then need only a subclass of
    `raw.Shader` that names the backend.

    Attributes:
        dialect: The subclass of `Dialect` that prints this device's kernels.
    """

    dialect: type[Dialect]

    def compile(self, sources: Sequence[Source], cache: Cache) -> list[Any]:
        """Compile a batch of kernels, and return a handle for each.

        `in_parallel` can spread the batch over the host's cores.

        Raises:
            CompileError: The driver refused at least one of them.
        """

    def load_call(self, name: str, handle: Any) -> Any:
        """Turn the handle of a `Call`, unless it is a `Source`, into a `Launch.kernel`.

        Raises:
            CompileError: The device cannot make this call. The compiler takes another candidate.
        """
        return handle

    def with_tensor_maps(self, kernel: Any, tensor_maps: tuple[TensorMap, ...]) -> Any:
        """Return the kernel with other sizes in its `Source.tensor_maps`, for a dynamic plan.

        Only a device with `spec.bulk_copies` needs this.
        """
        return CompileError("the device cannot change the sizes of a tensor map")

    def prepare(self, launches: Sequence[Launch]) -> Replay:
        """Return a function that queues these launches, in order, each time it is called.

        Do as much as possible here, since the function runs on every replay.
        """

    def flush(self) -> None:
        """Send the queued work to the device as a submission of its own, without waiting.

        If `spec.submission_seconds` is set, the engine calls this before the work that it has
        queued since the last call would exceed it.
        """
        return None


@runtime_checkable
class TapeDevice(Protocol):
    """A device that runs whole graphs on host arrays, without Polytape's compiler."""

    def run(self, graph: Graph, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Return the graph's outputs, followed by its updates. The inputs must not be modified."""


class Backend(Protocol):
    """Lists and opens devices. It must not load a driver before `devices` or `open` is called.

    It may also define `why_unusable(info)`, which returns None, or the reason and the fix if one of
    its devices cannot work. Such a device keeps its number, but is neither listed nor chosen.
    """

    name: str

    def devices(self) -> Sequence[DeviceInfo]:
        """Return at least one device, or raise a DeviceError that gives the reason and a fix."""

    def open(self, info: DeviceInfo) -> KernelDevice | TapeDevice:
        """Open a device for the exclusive use of one engine, or raise DeviceError."""

    def dialect(self, spec: DeviceSpec) -> type[Dialect]:
        """Return the dialect for a spec of this backend, without importing any driver.

        A backend of tape devices does not need this method.
        """


def prepared_once(prepare: Callable[[Launch], T], launches: Sequence[Launch]) -> list[T]:
    """Map a function over launches. A loop repeats the same objects, which then share a result."""
    distinct = {id(launch): launch for launch in launches}
    prepared = {key: prepare(launch) for key, launch in distinct.items()}
    return [prepared[id(launch)] for launch in launches]
