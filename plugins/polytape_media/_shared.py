"""An output surface that other processes read without a copy."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, Self

import numpy as np

import polytape as pt
from polytape import plugin
from polytape_media._errors import check_integer
from polytape_media._frame import Frame
from polytape_media._fused import fused
from polytape_media._planes import MAX_SIDE

_HANDLE = re.compile(r"polytape-frame-1:(\w+):(\d+):(\d+)x(\d+):((?:[0-9a-f]{2})+)")


class SharedFrame:
    """A BGRA8 surface of shape (H, W, 4) that is allocated once and shared between processes.

    Use `create` in one process and `open` in the others. The `cuda` backend shares it by CUDA IPC,
    which has been tested only on Linux, and the `reference` backend by shared memory. The `webgpu`
    and `opencl` backends cannot share.

    There is no built-in synchronization. Notify the reader of each fill by your own means, such as
    a pipe, and fill again only when it has finished, or double-buffer with two surfaces.

    Attributes:
        handle: A string with which other processes on this machine open the surface.
        width: The width in pixels. Rows have no padding.
        height: The height in pixels.

    Example:
        >>> from polytape_media import SharedFrame
        >>> with SharedFrame.create(2, 2) as surface, SharedFrame.open(surface.handle) as view:
        ...     surface.fill(np.full((2, 2, 4), (1, 2, 3, 4), np.uint8))
        ...     view.numpy()[0, 0].tolist()
        [3, 2, 1, 4]
    """

    def __init__(self, tensor: pt.Tensor, handle: str) -> None:
        self._tensor: pt.Tensor | None = tensor
        self.height, self.width, _ = tensor.shape
        self.handle = handle

    @classmethod
    def create(cls, width: int, height: int, *, device: pt.Engine | None = None) -> Self | None:
        """Allocate a zeroed surface, or return None if the backend cannot share memory.

        Args:
            width: The width in pixels.
            height: The height in pixels.
            device: The engine, by default the current one.
        """
        spec, engine = _spec(width, height), _check_engine(device) or pt.current_engine()
        shared = plugin.share(engine, spec)
        if shared is None:
            return None
        where = f"{engine.device.backend}:{engine.device.index}"
        size = f"{spec.shape[1]}x{spec.shape[0]}"
        return cls(shared[0], f"polytape-frame-1:{where}:{size}:{shared[1].hex()}")

    @classmethod
    def open(cls, handle: str, *, device: pt.Engine | None = None) -> Self:
        """Open a surface that another process has created.

        Args:
            handle: The surface's `handle`.
            device: An engine of the creator's backend. By default it is the current engine if that
                has the same backend, and a new one otherwise.
        """
        found = _HANDLE.fullmatch(handle.strip()) if isinstance(handle, str) else None
        if found is None:
            raise pt.ArgumentError(f"{handle!r:.80} is not the handle of a shared frame")
        backend, index, width, height, memory = found.groups()
        engine = _check_engine(device) or plugin.chosen_engine()
        if device is None and (engine is None or engine.device.backend != backend):
            engine = pt.Engine(f"{backend}:{index}")
        assert engine is not None
        if engine.device.backend != backend:
            raise pt.DeviceError(
                f"the shared frame is on {backend}, and cannot be opened on {engine}"
            )
        tensor = plugin.attach(engine, _spec(int(width), int(height)), bytes.fromhex(memory))
        return cls(tensor, found[0])

    @property
    def tensor(self) -> pt.Tensor:
        """The shared memory itself, which reflects later fills and can be exported by DLPack."""
        if self._tensor is None:
            raise pt.ArgumentError("this shared frame has been closed")
        return self._tensor

    def fill(self, source: Frame | Any) -> None:
        """Write a frame, or an RGBA or RGB image of the same size, with one kernel.

        This waits for the device, so the surface is safe to read when it returns. It therefore
        cannot be called in a `pt.jit` function.
        """
        if plugin.is_recording():
            raise pt.RecordingError("fill waits for the device: call it outside the jit function")
        frame = source if isinstance(source, Frame) else Frame.from_array(source)
        if (frame.width, frame.height) != (self.width, self.height):
            raise pt.ShapeError(
                f"the shared frame is {self.width}x{self.height}, but got {frame!r}"
            )
        fused(_fill, [self.tensor])(self.tensor, frame)
        self.tensor.device.synchronize()

    def numpy(self) -> np.ndarray:
        """Return a copy of the surface on the host."""
        return self.tensor.numpy()

    def close(self) -> None:
        """Release the surface. On CUDA, its creator must be the last to do so."""
        if self._tensor is not None:
            engine, self._tensor = self._tensor.device, None
            with suppress(pt.DeviceError):  # The engine may already be closed.
                engine.synchronize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = ", closed" if self._tensor is None else ""
        return f"<SharedFrame {self.width}x{self.height}{state}>"


def _fill(surface: pt.Tensor, frame: Frame) -> None:
    surface.assign(frame.convert("bgra32").planes[0].data)


def _spec(width: int, height: int) -> pt.op.Spec:
    shape = (
        check_integer(height, "the height", 1, MAX_SIDE),
        check_integer(width, "the width", 1, MAX_SIDE),
        4,
    )
    return pt.op.Spec(shape, pt.uint8)


def _check_engine(device: pt.Engine | None) -> pt.Engine | None:
    if device is not None and not isinstance(device, pt.Engine):
        raise pt.DTypeError(f"device must be an Engine, such as Engine('cuda'), not {device!r}")
    return device
