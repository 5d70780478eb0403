"""Translates CUDA's error codes, which are the same in the runtime and the driver API."""

from __future__ import annotations

from polytape import DeviceError, OutOfMemoryError

OUT_OF_MEMORY = 2
# Sticky errors (ECC failure, a kernel's fault or timeout): every later call in the process fails.
LOST = frozenset({214, 700, 702, 710, 714, 715, 716, 717, 718, 719})


def from_status(status: int, cause: object) -> DeviceError:
    if status == OUT_OF_MEMORY:
        return OutOfMemoryError(f"the CUDA device is out of memory: {cause}")
    if status in LOST:
        return DeviceError(f"the CUDA device is lost until this process ends: {cause}")
    return DeviceError(f"the CUDA device failed, and may be lost: {cause}")
