"""The WebGPU backend, through wgpu."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from polytape.plugin import DeviceInfo, KernelDevice, hookimpl

if TYPE_CHECKING:
    from polytape_webgpu._shader import Buffer, Sampler, Shader, Texture

__all__ = ["Buffer", "Sampler", "Shader", "Texture"]
POLYTAPE_API = 1


def __getattr__(name: str) -> Any:
    """Every program loads this package for its backend, and few have a shader."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._shader"), name)


class WebGpuBackend:
    name = "webgpu"

    def devices(self) -> list[DeviceInfo]:
        from polytape_webgpu._adapters import list_devices  # Importing wgpu loads its library.

        return list_devices()

    def open(self, info: DeviceInfo) -> KernelDevice:
        from polytape_webgpu._device import WebGpuDevice

        return WebGpuDevice(info)


@hookimpl
def polytape_backends() -> list[WebGpuBackend]:
    return [WebGpuBackend()]
