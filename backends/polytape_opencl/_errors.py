"""OpenCL's errors as ours."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from polytape import DeviceError, OutOfMemoryError

# Not OUT_OF_RESOURCES, which is also how NVIDIA's driver says that a kernel has crashed.
NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


def status_of(error: Exception) -> int | None:
    """An error that pyopencl raises by itself has none."""
    return getattr(error, "code", None)


def ours(status: int | None, cause: object) -> DeviceError:
    if status in NO_MEMORY:
        return OutOfMemoryError(f"the OpenCL device is out of memory: {cause}")
    return DeviceError(f"the OpenCL device failed, and may be lost: {cause}")


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise ours(status_of(error), error) from None
