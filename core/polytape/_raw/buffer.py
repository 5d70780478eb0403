"""Device memory that is read and written in place, at any offset."""

from __future__ import annotations

import operator
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import numpy as np

from polytape._base.dtypes import Spec, as_array, as_array_like, as_dtype, float32, is_plain, kind
from polytape._base.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from polytape._compiler.memory.arenas import padded
from polytape._device import Window, optional
from polytape._engine.engine import Engine
from polytape._raw.resource import Resource
from polytape._raw.values import numbers
from polytape._runtime.storage import Storage, as_bytes
from polytape._tensor.tensor import ArrayLike, Tensor, call

T = TypeVar("T")


class Buffer(Resource):
    """A flat array in device memory, initialized to zeros, on any backend.

    Unlike a tensor, a buffer is mutable, and parts of it can be read and written without a kernel.
    Offsets and counts are in elements.

    WebGPU transfers whole 32-bit words. There, a write or a copy of 8-bit or 16-bit elements that
    starts or ends inside a word waits for the device, and such a copy goes through the host.

    Args:
        size: The number of elements.
        dtype: Their type.
        device: The engine. The default is the current one.

    Example:
        >>> buffer = pt.Buffer(4)
        >>> buffer.write([1, 2], offset=1)
        >>> buffer.read().tolist()
        [0.0, 1.0, 2.0, 0.0]
    """

    kind = "buffer"

    def __init__(self, size: int, dtype: Any = float32, *, device: Engine | None = None) -> None:
        super().__init__(device)
        self.size, self.dtype = _as_count(size, "a buffer's size"), as_dtype(dtype)
        with self.in_use(), self.device.activate():
            zero = np.zeros((), self.dtype)
            self._tensor: Tensor | None = call("broadcast_to", zero, (self.size,))
        self.register()

    @classmethod
    def from_array(cls, data: ArrayLike, *, device: Engine | None = None) -> Buffer:
        """Return a buffer with a copy of an array or a tensor, in row-major order.

        A structured array is copied as its bytes, with dtype uint8.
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
        """The size in bytes."""
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._backing().__array__(dtype, copy)

    def __repr__(self) -> str:
        status = ", freed" if self.freed else ""
        return f"<Buffer {Spec((self.size,), self.dtype)}{status}>"

    def tensor(self, shape: int | Sequence[int] = -1) -> Tensor:
        """Return the current contents as a tensor.

        Nothing is copied unless the buffer is written while the tensor is alive.
        """
        return self._backing().reshape(shape).detach()

    def write(self, data: ArrayLike | bytes, offset: int = 0) -> None:
        """Write elements, starting at `offset`.

        Args:
            data: Python numbers, raw bytes, or an array or a tensor of the buffer's dtype.
            offset: The index of the first element to write.

        Raises:
            IndexingError: If the data does not fit in the buffer.
        """
        if isinstance(data, Tensor | Buffer):
            return self.copy_from(data, offset)
        if isinstance(data, bytes | bytearray):
            if len(data) % self.dtype.itemsize:
                raise ShapeError(
                    f"{len(data)} bytes are not a whole number of {self.dtype} elements"
                )
            data = np.frombuffer(data, self.dtype)
        array = as_array_like(data, self.dtype)
        self._check_dtype(array.dtype)
        if is_plain(data) and kind(self.dtype) == "f":
            array = numbers(data, self.dtype, array.shape, "the buffer")  # It checks for overflow.
        start, size = _byte_range(self, offset, array.size)
        with self.in_use():
            if size:
                self._write(self.window_of(self._backing(), write=True), start, as_bytes(array))

    def read(
        self, count: int | None = None, offset: int = 0, *, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Copy elements to the host.

        Args:
            count: How many elements to read. The default is the size of `out`, or all the rest.
            offset: The index of the first element.
            out: A contiguous array to fill and return, instead of a new one.
        """
        return self._reader(count, offset, out)()

    def read_async(
        self, count: int | None = None, offset: int = 0, *, out: np.ndarray | None = None
    ) -> Coroutine[Any, Any, np.ndarray]:
        """Like `read`, but awaitable. The result is the contents at the time of this call."""
        return after_queued_work(self.device, self._reader(count, offset, out))

    def copy_from(
        self,
        source: Buffer | Tensor,
        offset: int = 0,
        *,
        source_offset: int = 0,
        count: int | None = None,
    ) -> None:
        """Copy elements from a buffer or a tensor on the device. The ranges may overlap.

        Args:
            source: It must have the same dtype and engine.
            offset: The index of the first element to write.
            source_offset: The index of the first element to read.
            count: How many elements to copy. The default is all the rest of the source.
        """
        if not isinstance(source, Buffer | Tensor):
            raise DTypeError(f"copy_from takes a Buffer or a tensor, not {type(source).__name__}")
        self._check_dtype(source.dtype)
        first, size = _byte_range(source, source_offset, count)
        start, _ = _byte_range(self, offset, size // self.dtype.itemsize)
        with self.in_use():
            tensor = source._backing() if isinstance(source, Buffer) else source
            self._context.check_owner(tensor)
            if not size:
                return
            target, origin = self.window_of(self._backing(), write=True), self.window_of(tensor)
            alignment = self._transfer_alignment
            # The bytes after the last element are padding.
            moved = padded(size, alignment) if start + size == self.nbytes else size
            if first % alignment or start % alignment or moved % alignment:
                data = np.empty(size, np.uint8)
                self._read(origin, first, data)
                return self._write(target, start, data)
            part = _subwindow(origin, first, moved)
            if origin.buffer is target.buffer:
                # A device copies only between different buffers.
                temporary = Storage(self._context, moved)
                staged = _subwindow(temporary.window, 0, moved)
                self.driver.copy([(part, staged)])
                part = staged
            self.driver.copy([(part, _subwindow(target, start, moved))])

    def _backing(self) -> Tensor:
        self.check_usable()
        assert self._tensor is not None
        return self._tensor

    def on_free(self) -> None:
        self._tensor = None

    @property
    def _transfer_alignment(self) -> int:
        return self.device.limits.transfer_alignment or self.device.limits.alignment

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
        start, size = _byte_range(self, offset, count)
        snapshot = self._backing().detach()
        snapshot.executor_for_read()

        def read() -> np.ndarray:
            array = np.empty(size // self.dtype.itemsize, self.dtype) if out is None else out
            with self._context.locked():
                self._context.raise_device_errors(snapshot)
                if size:
                    self._read(self.window_of(snapshot), start, as_bytes(array))
            return array

        return read

    def _read(self, window: Window, start: int, into: np.ndarray) -> None:
        before = start % self._transfer_alignment
        part = _subwindow(
            window, start - before, padded(before + len(into), self._transfer_alignment)
        )
        if before:
            into[:] = self.driver.read(part, before + len(into))[before:]
        else:
            optional(self.driver, "read_into")(part, into)

    def _write(self, window: Window, start: int, data: np.ndarray) -> None:
        """Write bytes. Transfers must be aligned, so unaligned edges are read back first."""
        end = start + len(data)
        before, after = (
            start % self._transfer_alignment,
            min(-end % self._transfer_alignment, self.nbytes - end),
        )
        if before or after:
            edges = np.empty(before, np.uint8), np.empty(after, np.uint8)
            for at, edge in zip((start - before, end), edges, strict=True):
                if edge.size:
                    self._read(window, at, edge)
            data = np.concatenate([edges[0], data, edges[1]])
        self.driver.write(
            _subwindow(window, start - before, padded(len(data), self._transfer_alignment)), data
        )


def after_queued_work(engine: Engine, then: Callable[[], T]) -> Coroutine[Any, Any, T]:
    """Return a coroutine that waits for the work queued so far, and then calls `then`.

    It waits on another thread, without holding the engine's lock.
    """
    import asyncio  # Slow to import.

    with engine.context.locked():
        wait = optional(engine.context.memory, "fence")()

    def finish() -> T:
        engine.context.check_open()
        wait()
        return then()

    return asyncio.to_thread(finish)


def _subwindow(window: Window, start: int, size: int) -> Window:
    return Window(window.buffer, window.offset + start, size)


def _as_count(given: int, what: str) -> int:
    try:
        number = operator.index(given)
    except TypeError:
        raise DTypeError(f"{what} must be an integer, not {given!r:.60}") from None
    if number < 0:
        raise ArgumentError(f"{what} cannot be negative, and is {number}")
    return number


def _byte_range(array: Buffer | Tensor, offset: int, count: int | None) -> tuple[int, int]:
    """Return the byte offset and the byte size of a range of elements, after checking it."""
    offset = _as_count(offset, "an offset")
    count = max(array.size - offset, 0) if count is None else _as_count(count, "a count")
    if offset + count > array.size:
        raise IndexingError(f"{count} elements from {offset} on do not lie within {array.size}")
    return offset * array.dtype.itemsize, count * array.dtype.itemsize
