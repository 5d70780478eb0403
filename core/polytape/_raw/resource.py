"""The base class of buffers, shaders, textures and samplers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self, TypeVar

from polytape._base.errors import ArgumentError, DeviceError, DTypeError, RecordingError
from polytape._device import Window
from polytape._engine.engine import Engine, current_engine
from polytape._runtime.storage import prepare_to_write, storage_of
from polytape._tensor.context import recording
from polytape._tensor.tensor import Tensor

T = TypeVar("T")


class Resource:
    """A device object that is not a tensor and can be freed explicitly.

    A resource is freed by `free`, at the end of a `with` block, when its engine closes, or when
    nothing refers to it.

    A subclass sets `kind`, by which the engine counts it, and `backend` if it needs a particular
    one. Its constructor calls `register` last. The methods other than `free` are meant for
    subclasses. A resource that shaders can bind has a `handle`. Prepared dispatches last as long as
    that object, and serve every resource that has it.

    Args:
        device: The engine. The default is the current one.

    Attributes:
        device: The engine that the resource lives on.
        freed: Whether it has been freed.
    """

    kind: ClassVar[str]
    backend: ClassVar[str | None] = None
    handle: Any

    def __init__(self, device: Engine | None) -> None:
        if device is not None and not isinstance(device, Engine):
            raise DTypeError(f"device is an Engine, such as Engine('cuda'), and got {device!r}")
        self.device = device or current_engine()
        self._context = self.device.context
        self.freed = False
        if self.backend not in (None, self.device.device.backend):
            raise DeviceError(
                f"this {self.kind} is for {self.backend}, and not for {self.device}: make it "
                f'in `with polytape.Engine("{self.backend}")`, or give such an engine as device='
            )

    def free(self) -> None:
        """Release the resource. Queued work still completes, and any later use raises an error."""
        with self._context.lock:
            if not self.freed:
                self.freed = True
                self._context.resources.discard(self)
                self.on_free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()

    def register(self) -> None:
        """Register with the engine, which counts the resource and frees it when it closes."""
        self._context.resources.add(self)

    def on_free(self) -> None:
        """Release what the resource holds. `free` calls this once."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold the engine's lock, after checking that the engine and the resource are usable."""
        with self._context.lock:
            self._context.make_ready()
            self.check_usable()
            yield

    def check_usable(self) -> None:
        """Raise if the resource is freed, its engine is closed, or a recording is in progress."""
        self._context.check_open()
        if self.freed:
            raise ArgumentError(f"this {self.kind} has been freed")
        if recording.get() is not None:
            raise RecordingError(
                f"a {self.kind} cannot be used while a jit function is recorded: use tensors, "
                "and make an op of a shader with as_op"
            )

    def retry_on_oom(self, make: Callable[[], T]) -> T:
        """Call `make`. If the device is out of memory, free caches and retry."""
        return self._context.pool.retry_on_oom(make, f"a {self.kind}")

    @property
    def driver(self) -> Any:
        """The kernel device that the backend opened."""
        return self._context.memory

    def window_of(self, tensor: Tensor, *, write: bool = False) -> Window:
        """Return a tensor's memory, valid while the lock is held. `write` does copy-on-write."""
        self._context.check_owner(tensor)
        if write:
            prepare_to_write([tensor])
        return storage_of(tensor).window
