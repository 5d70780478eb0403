"""An output surface that another process reads without a copy."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, Self

import numpy as np

import polytape as pt
from polytape import plugin
from polytape_media._errors import whole
from polytape_media._frame import Frame
from polytape_media._fused import fused
from polytape_media._planes import LARGEST

_HANDLE = re.compile(r"polytape-frame-1:(\w+):(\d+):(\d+)x(\d+):((?:[0-9a-f]{2})+)")


class SharedFrame:
    """BGRA8 of (H, W, 4) with no padding, allocated once. Make one by `create` or `open`.

    `handle` is a string, by which other processes on this machine open it.
    """

    def __init__(self, tensor: pt.Tensor, handle: str) -> None:
        self._tensor: pt.Tensor | None = tensor
        self.height, self.width, _ = tensor.shape
        self.handle = handle

    @classmethod
    def create(cls, width: int, height: int, *, device: pt.Engine | None = None) -> Self | None:
        """A surface of zeros on an engine, or the current one. None if its backend cannot share."""
        spec, engine = _spec(width, height), _checked(device) or pt.current_engine()
        if (shared := plugin.share(engine, spec)) is None:
            return None
        where = f"{engine.device.backend}:{engine.device.index}"
        size = f"{spec.shape[1]}x{spec.shape[0]}"
        return cls(shared[0], f"polytape-frame-1:{where}:{size}:{shared[1].hex()}")

    @classmethod
    def open(cls, handle: str, *, device: pt.Engine | None = None) -> Self:
        """The surface behind a handle, on an engine of its maker's device.

        That is `device`, or the current engine if it is such, or else a new one.
        """
        if not isinstance(handle, str) or not (found := _HANDLE.fullmatch(handle.strip())):
            raise pt.ArgumentError(f"{handle!r:.80} is no handle of a shared frame")
        backend, index, width, height, memory = found.groups()
        engine = _checked(device) or plugin.chosen_engine()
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
        """The surface itself, which shows every later fill and can be handed on by DLPack."""
        if self._tensor is None:
            raise pt.ArgumentError("this shared frame has been closed")
        return self._tensor

    def fill(self, source: Frame | Any) -> None:
        """Write a frame, or RGBA or RGB of its size, in one kernel. It can be read on return."""
        if plugin.is_recording():
            raise pt.RecordingError("fill waits for the device: call it outside the jit function")
        frame = source if isinstance(source, Frame) else Frame.from_array(source)
        if (frame.width, frame.height) != (self.width, self.height):
            raise pt.ShapeError(
                f"the shared frame is {self.width}x{self.height}, and got {frame!r}"
            )
        fused(_fill, [self.tensor])(self.tensor, frame)
        self.tensor.device.synchronize()

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        return self.tensor.numpy()

    def close(self) -> None:
        """Let go of the surface. The maker must be the last to do so."""
        if self._tensor is not None:
            engine, self._tensor = self._tensor.device, None
            with suppress(pt.DeviceError):  # It may have been closed first.
                engine.synchronize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<SharedFrame {self.width}x{self.height}{', closed' * (self._tensor is None)}>"


def _fill(surface: pt.Tensor, frame: Frame) -> None:
    surface.assign(frame.convert("bgra32").planes[0].data)


def _spec(width: int, height: int) -> pt.op.Spec:
    shape = whole(height, "the height", 1, LARGEST), whole(width, "the width", 1, LARGEST), 4
    return pt.op.Spec(shape, pt.uint8)


def _checked(device: pt.Engine | None) -> pt.Engine | None:
    if device is not None and not isinstance(device, pt.Engine):
        raise pt.DTypeError(f"device is an Engine, such as Engine('cuda'), and got {device!r}")
    return device
