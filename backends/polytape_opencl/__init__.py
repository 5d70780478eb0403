"""The OpenCL backend, built on pyopencl."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from polytape import DeviceError
from polytape.plugin import DeviceInfo, DeviceSpec, Dialect, KernelDevice, hookimpl, lazy_exports

if TYPE_CHECKING:
    from polytape_opencl._shader import Buffer, Shader
else:
    # There is no `__dir__`, because pluggy reads every attribute that it lists.
    __getattr__, _ = lazy_exports(__name__, "_shader")

__all__ = ["Buffer", "Shader"]
POLYTAPE_API = 1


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

    def why_unusable(self, info: DeviceInfo) -> str | None:
        return _driver().why_unusable(info)

    def open(self, info: DeviceInfo) -> KernelDevice:
        return _driver().OpenClDevice(info)

    def dialect(self, spec: DeviceSpec) -> type[Dialect]:
        from polytape_opencl._dialect import dialect_for

        return dialect_for(spec)


@hookimpl
def polytape_backends() -> list[OpenClBackend]:
    return [OpenClBackend()]
