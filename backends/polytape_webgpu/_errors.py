"""Translates wgpu's errors by their text, since it reports nearly all as validation errors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import wgpu

from polytape import DeviceError, OutOfMemoryError


class LostError(DeviceError):
    """The device is lost, and nothing more can run on it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the WebGPU device is lost, so open a new engine: {cause}")


def raise_if_device_failed(error: Exception) -> None:
    """Raise if the error means that the device is full or lost, not that the request was bad."""
    # The cause is the last line. Those before it may quote a user's source.
    cause = str(error).strip().rpartition("\n")[2].strip()
    if isinstance(error, wgpu.GPUOutOfMemoryError) or cause.startswith("Not enough memory"):
        raise OutOfMemoryError(f"the WebGPU device is out of memory: {cause}") from None
    if cause.startswith("Parent device is lost"):
        raise LostError(cause) from None


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except wgpu.GPUError as error:
        raise_if_device_failed(error)
        text = " ".join(str(error).split())
        raise DeviceError(f"the WebGPU device failed, and may be lost: {text}") from None
