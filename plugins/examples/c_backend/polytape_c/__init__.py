"""A Polytape backend that prints kernels as plain C, and builds them with the system's compiler."""

from __future__ import annotations

import platform

from polytape.plugin import DeviceInfo, DeviceSpec, Dialect, KernelDevice, hookimpl
from polytape_c.compiler import Compiler
from polytape_c.device import CDevice
from polytape_c.dialect import CDialect

POLYTAPE_API = 1


class CBackend:
    name = "c"

    def devices(self) -> list[DeviceInfo]:
        # The engine uses a software device only when it is requested by name.
        name = f"{platform.machine()} processor"
        return [DeviceInfo(self.name, 0, name, "software", Compiler().version)]

    def open(self, info: DeviceInfo) -> KernelDevice:
        return CDevice(Compiler())

    def dialect(self, spec: DeviceSpec) -> type[Dialect]:
        return CDialect


@hookimpl
def polytape_backends() -> list[CBackend]:
    return [CBackend()]
