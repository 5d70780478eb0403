"""A plugin with backends that stand in for devices which CI does not have.

python -m tests.stand_ins conform --device fastmath -k edge/
"""

import dataclasses
import importlib

from polytape.plugin import hookimpl
from polytape_opencl import OpenClBackend
from polytape_webgpu import WebGpuBackend
from tests.stand_ins import simulator

POLYTAPE_API = 1


class StandIn:
    """Lists the devices of a real backend, and opens them through the module `name`."""

    def __init__(self, name, module, real):
        self.name, self._module, self._real = name, module, real

    def devices(self):
        return [dataclasses.replace(info, backend=self.name) for info in self._real.devices()]

    def open(self, info):
        module = importlib.import_module(f"{__name__}.{self._module}")
        return module.Device(self._real.open(info))


@hookimpl
def polytape_backends():
    return [
        simulator.Backend(),
        StandIn("fastmath", "fast_math", OpenClBackend()),
        StandIn("browser", "browser", WebGpuBackend()),
    ]
