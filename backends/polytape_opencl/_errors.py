"""Translates OpenCL's errors into Polytape's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from polytape import CompileError, DeviceError, OutOfMemoryError

# OUT_OF_RESOURCES is left out, because NVIDIA's driver also reports a crashed kernel that way.
NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_BAD_SIZE = (
    cl.status_code.INVALID_WORK_GROUP_SIZE,
    cl.status_code.INVALID_WORK_ITEM_SIZE,
    cl.status_code.INVALID_GLOBAL_WORK_SIZE,
)


def status_of(error: Exception) -> int | None:
    """Return the OpenCL status code, or None for an error that pyopencl raised itself."""
    return getattr(error, "code", None)


def from_status(status: int | None, cause: object) -> DeviceError | CompileError:
    if status in _BAD_SIZE:
        return CompileError(
            f"a launch is too large for the OpenCL driver ({cause}). The device still works: open "
            'it with smaller workgroups, as in Engine(limits={"threads": 64})'
        )
    if status in NO_MEMORY:
        return OutOfMemoryError(f"the OpenCL device is out of memory: {cause}")
    return DeviceError(f"the OpenCL device failed, and may be lost: {cause}")


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise from_status(status_of(error), error) from None
