"""wgpu's errors as ours. It calls nearly all of them validation errors, so their words decide."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import wgpu

from polytape import DeviceError, OutOfMemoryError


class LostError(DeviceError):
    """Nothing more can run on the device."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the WebGPU device is lost, so open a new engine: {cause}")


def raise_if_of_the_device(error: Exception) -> None:
    """Raise if the device is full or lost, and so what it was asked for is not to blame."""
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
        raise_if_of_the_device(error)
        text = " ".join(str(error).split())
        raise DeviceError(f"the WebGPU device failed, and may be lost: {text}") from None
