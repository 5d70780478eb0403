"""Device memory that is changed in place, at any offset."""

from __future__ import annotations

import operator
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import numpy as np

from polytape._base.dtypes import Spec, as_array, as_array_like, as_dtype, float32, is_plain, kind
from polytape._base.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from polytape._compiler.lower import padded
from polytape._device import Window, optional
from polytape._engine.engine import Engine
from polytape._engine.resources import Resource
from polytape._engine.storage import Storage, as_bytes
from polytape._raw.values import numbers
from polytape._tensor.methods import call
from polytape._tensor.tensor import ArrayLike, Tensor

T = TypeVar("T")


class Buffer(Resource):
    """So many zeros of a dtype, on the engine `device` or else the current one.

    Offsets and counts are in elements. Unlike a tensor's, a buffer's parts can be read and written
    with no kernel.
    """

    kind = "buffer"

    def __init__(self, size: int, dtype: Any = float32, *, device: Engine | None = None) -> None:
        super().__init__(device)
        self.size, self.dtype = _whole(size, "a buffer's size"), as_dtype(dtype)
        with self._use(), self.device.activate():
            zero = np.zeros((), self.dtype)
            self._tensor: Tensor | None = call("broadcast_to", zero, (self.size,))
        self._made()

    @classmethod
    def from_array(cls, data: ArrayLike, *, device: Engine | None = None) -> Buffer:
        """A buffer with the elements of an array or a tensor, in row-major order.

        A structured array gives its bytes, as uint8.
        """
        if isinstance(data, np.ndarray) and data.dtype.names:
            data = as_bytes(data)
        source = data if isinstance(data, Tensor) else as_array(data)
        device = device or (source.device if isinstance(source, Tensor) else None)
        buffer = cls(source.size, source.dtype, device=device)
        buffer.write(source.to(buffer.device) if isinstance(source, Tensor) else source)
        return buffer

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._held().__array__(dtype, copy)

    def __repr__(self) -> str:
        return f"<Buffer {Spec((self.size,), self.dtype)}{', freed' * self.freed}>"

    def tensor(self, shape: int | Sequence[int] = -1) -> Tensor:
        """The present contents. Nothing is copied unless the buffer is written while that lives."""
        return self._held().reshape(shape).detach()

    def write(self, data: ArrayLike | bytes, offset: int = 0) -> None:
        """Put elements in from `offset` on. An array must have the buffer's dtype; bytes have."""
        if isinstance(data, Tensor | Buffer):
            return self.copy_from(data, offset)
        if isinstance(data, bytes | bytearray):
            if len(data) % self.dtype.itemsize:
                raise ShapeError(f"{len(data)} bytes are no whole number of {self.dtype}")
            data = np.frombuffer(data, self.dtype)
        array = as_array_like(data, self.dtype)
        self._check_dtype(array.dtype)
        if is_plain(data) and kind(self.dtype) == "f":
            array = numbers(data, self.dtype, array.shape, "the buffer")  # It checks for overflow.
        start, size = _span(self, offset, array.size)
        with self._use():
            if size:
                self._write(self._window(self._held(), write=True), start, as_bytes(array))

    def read(
        self, count: int | None = None, offset: int = 0, *, out: np.ndarray | None = None
    ) -> np.ndarray:
        """`count` elements from `offset` on, or all the rest. With `out`, as many as fill that."""
        return self._reader(count, offset, out)()

    def read_async(
        self, count: int | None = None, offset: int = 0, *, out: np.ndarray | None = None
    ) -> Coroutine[Any, Any, np.ndarray]:
        """`read`, to `await`. It gives the contents as of this call, whatever is written later."""
        return after_queued(self.device, self._reader(count, offset, out))

    def copy_from(
        self,
        source: Buffer | Tensor,
        offset: int = 0,
        *,
        source_offset: int = 0,
        count: int | None = None,
    ) -> None:
        """Copy `count` elements on the device, or all from `source_offset` on, to `offset`."""
        if not isinstance(source, Buffer | Tensor):
            raise DTypeError(f"copy_from takes a Buffer or a tensor, not {type(source).__name__}")
        self._check_dtype(source.dtype)
        first, size = _span(source, source_offset, count)
        start, _ = _span(self, offset, size // self.dtype.itemsize)
        with self._use():
            tensor = source._held() if isinstance(source, Buffer) else source
            self.device._check_owner(tensor)
            if not size:
                return
            target, origin = self._window(self._held(), write=True), self._window(tensor)
            grain = self._grain
            # What lies behind the last element is padding.
            moved = padded(size, grain) if start + size == self.nbytes else size
            if first % grain or start % grain or moved % grain:
                self._read(origin, first, data := np.empty(size, np.uint8))
                return self._write(target, start, data)
            part = _part(origin, first, moved)
            if origin.buffer is target.buffer:
                between = Storage(self.device, moved)
                self._driver.copy([(part, part := _part(between.window, 0, moved))])
            self._driver.copy([(part, _part(target, start, moved))])

    def _held(self) -> Tensor:
        self._check()
        assert self._tensor is not None
        return self._tensor

    def _release(self) -> None:
        self._tensor = None

    @property
    def _grain(self) -> int:
        return self.device.limits.grain or self.device.limits.alignment

    def _check_dtype(self, dtype: np.dtype) -> None:
        if dtype != self.dtype:
            raise DTypeError(f"the buffer holds {self.dtype}, not {dtype}: convert with astype")

    def _reader(
        self, count: int | None, offset: int, out: np.ndarray | None
    ) -> Callable[[], np.ndarray]:
        if out is not None:
            if not (isinstance(out, np.ndarray) and out.flags.c_contiguous and out.flags.writeable):
                raise ArgumentError("out must be a NumPy array that is contiguous and writable")
            self._check_dtype(out.dtype)
            if count not in (None, out.size):
                raise ShapeError(f"out has {out.size} elements, and count is {count}")
            count = out.size
        start, size = _span(self, offset, count)
        snapshot = self._held().detach()
        snapshot._settled()

        def read() -> np.ndarray:
            array = np.empty(size // self.dtype.itemsize, self.dtype) if out is None else out
            with self.device._guard():
                self.device._raise_faults(snapshot)
                if size:
                    self._read(self._window(snapshot), start, as_bytes(array))
            return array

        return read

    def _read(self, window: Window, start: int, into: np.ndarray) -> None:
        before = start % self._grain
        part = _part(window, start - before, padded(before + len(into), self._grain))
        if before:
            into[:] = self._driver.read(part, before + len(into))[before:]
        else:
            optional(self._driver, "read_into")(part, into)

    def _write(self, window: Window, start: int, data: np.ndarray) -> None:
        """A device writes whole grains, so the ends of those that are cut are read first."""
        end = start + len(data)
        before, after = start % self._grain, min(-end % self._grain, self.nbytes - end)
        if before or after:
            ends = np.empty(before, np.uint8), np.empty(after, np.uint8)
            for at, kept in zip((start - before, end), ends, strict=True):
                if kept.size:
                    self._read(window, at, kept)
            data = np.concatenate([ends[0], data, ends[1]])
        self._driver.write(_part(window, start - before, padded(len(data), self._grain)), data)


def after_queued(engine: Engine, then: Callable[[], T]) -> Coroutine[Any, Any, T]:
    """Waits on another thread, without the engine's lock, for the work that is queued now."""
    import asyncio  # Slow to import.

    with engine._guard():
        wait = optional(engine._memory, "fence")()

    def finish() -> T:
        engine._check_open()
        wait()
        return then()

    return asyncio.to_thread(finish)


def _part(window: Window, start: int, size: int) -> Window:
    return Window(window.buffer, window.offset + start, size)


def _whole(given: int, what: str) -> int:
    try:
        number = operator.index(given)
    except TypeError:
        raise DTypeError(f"{what} must be an integer, not {given!r:.60}") from None
    if number < 0:
        raise ArgumentError(f"{what} cannot be negative, and is {number}")
    return number


def _span(whole: Buffer | Tensor, offset: int, count: int | None) -> tuple[int, int]:
    """The first byte and the size of so many elements."""
    offset = _whole(offset, "an offset")
    count = max(whole.size - offset, 0) if count is None else _whole(count, "a count")
    if offset + count > whole.size:
        raise IndexingError(f"{count} elements from {offset} on do not lie within {whole.size}")
    return offset * whole.dtype.itemsize, count * whole.dtype.itemsize
