"""What a user makes on an engine beside tensors, and can free by hand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self, TypeVar

from polytape._base.errors import ArgumentError, DeviceError, DTypeError, RecordingError
from polytape._device import Window
from polytape._engine.engine import Engine, current_engine
from polytape._engine.storage import prepare_to_write, storage_of
from polytape._tensor.context import recording
from polytape._tensor.tensor import Tensor

T = TypeVar("T")


class Resource:
    """It is freed by `free`, by the end of a `with` block, with its engine, or as garbage.

    A subclass names its `kind`, by which engines count it, and the `backend` that it needs, if any.
    It calls `_made` once it is whole. The other methods with an underscore are for its use too.
    One that shaders bind has a `_handle`. What they prepare lasts as long as that object does, and
    serves every resource that has it.
    """

    kind: ClassVar[str]
    backend: ClassVar[str | None] = None
    _handle: Any

    def __init__(self, device: Engine | None) -> None:
        if device is not None and not isinstance(device, Engine):
            raise DTypeError(f"device is an Engine, such as Engine('cuda'), and got {device!r}")
        self.device = device or current_engine()
        self.freed = False
        if self.backend not in (None, self.device.device.backend):
            raise DeviceError(
                f"this {self.kind} is for {self.backend}, and not for {self.device}: make it "
                f'in `with polytape.Engine("{self.backend}")`, or give such an engine as device='
            )

    def free(self) -> None:
        """Release it now. Work that is queued still ends well, and any later use is an error."""
        with self.device._lock:
            if not self.freed:
                self.freed = True
                self.device._resources.discard(self)
                self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()

    def _made(self) -> None:
        """From here on the engine counts it, and frees it when it closes."""
        self.device._resources.add(self)

    def _release(self) -> None:
        """Let go of what it holds."""

    @contextmanager
    def _use(self) -> Iterator[None]:
        """For using the device, if it and this can be used."""
        with self.device._lock:
            self.device._check()
            self._check()
            yield

    def _check(self) -> None:
        """Raise unless it can be used."""
        self.device._check_open()
        if self.freed:
            raise ArgumentError(f"this {self.kind} has been freed")
        if recording.get() is not None:
            raise RecordingError(
                f"a {self.kind} cannot be used while a jit function is recorded: use tensors, "
                "and make an op of a shader with as_op"
            )

    def _with_room(self, make: Callable[[], T]) -> T:
        """What `make` gives, at a later try if it is out of memory until caches are released."""
        return self.device._pool.with_room(make, f"a {self.kind}")

    @property
    def _driver(self) -> Any:
        """The device that the backend opened."""
        return self.device._memory

    def _window(self, tensor: Tensor, *, write: bool = False) -> Window:
        """Where a tensor is, until the lock is let go. One to `write` gets memory of its own."""
        self.device._check_owner(tensor)
        if write:
            prepare_to_write([tensor])
        return storage_of(tensor).window
