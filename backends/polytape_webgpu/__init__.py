"""The WebGPU backend, built on wgpu."""

from __future__ import annotations

from typing import TYPE_CHECKING

from polytape.plugin import DeviceInfo, DeviceSpec, Dialect, KernelDevice, hookimpl, lazy_exports

if TYPE_CHECKING:
    from polytape_webgpu._shader import Buffer, Sampler, Shader, Texture
else:
    # There is no `__dir__`, because pluggy reads every attribute that it lists.
    __getattr__, _ = lazy_exports(__name__, "_shader")

__all__ = ["Buffer", "Sampler", "Shader", "Texture"]
POLYTAPE_API = 1


class WebGpuBackend:
    name = "webgpu"

    def devices(self) -> list[DeviceInfo]:
        from polytape_webgpu._adapters import list_devices  # Importing wgpu loads its library.

        return list_devices()

    def open(self, info: DeviceInfo) -> KernelDevice:
        from polytape_webgpu._device import WebGpuDevice

        return WebGpuDevice(info)

    def dialect(self, spec: DeviceSpec) -> type[Dialect]:
        from polytape_webgpu._dialect import dialect_for

        return dialect_for(spec)


@hookimpl
def polytape_backends() -> list[WebGpuBackend]:
    return [WebGpuBackend()]
