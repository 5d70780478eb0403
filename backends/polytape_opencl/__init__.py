"""The OpenCL backend, through pyopencl."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from polytape import DeviceError
from polytape.plugin import DeviceInfo, KernelDevice, hookimpl

if TYPE_CHECKING:
    from polytape_opencl._shader import Buffer, Shader

__all__ = ["Buffer", "Shader"]
POLYTAPE_API = 1


def __getattr__(name: str) -> Any:
    """Every program loads this package for its backend, and few have a shader."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._shader"), name)


def _driver() -> ModuleType:
    try:
        from polytape_opencl import _device
    except ImportError as error:
        raise DeviceError(
            f"pyopencl cannot be imported ({error}). Install the opencl extra: "
            'pip install ".[opencl]" in Polytape\'s source folder'
        ) from None
    return _device


class OpenClBackend:
    name = "opencl"

    def devices(self) -> list[DeviceInfo]:
        return _driver().list_devices()

    def open(self, info: DeviceInfo) -> KernelDevice:
        return _driver().OpenClDevice(info)


@hookimpl
def polytape_backends() -> list[OpenClBackend]:
    return [OpenClBackend()]
