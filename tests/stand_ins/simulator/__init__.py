"""A device that interprets the kernel IR, with the features of an NVIDIA GPU and four cores.

It runs the tensor-core templates without a GPU. It tests their layouts and their synchronization
against the PTX manual's semantics, but not the PTX that the dialects print.
"""

import dataclasses
import uuid
from unittest import mock

import numpy as np

import polytape as pt
from polytape._plugins import devices
from polytape.plugin import DeviceInfo, KernelDevice
from polytape_cuda._dialect import CudaDialect
from tests.backends.properties import cuda_spec
from tests.stand_ins.simulator.workgroup import Workgroup

_KERNELS = {}
_RUN = uuid.uuid4().hex  # As the driver's version, it keeps other processes' cached plans away.
_ARCHITECTURES = {"Hopper": (9, 0), "Ampere": (8, 6)}


class RecordingDialect(CudaDialect):
    def source(self):
        source = super().source()
        _KERNELS[source.name] = self.kernel
        return source


class Backend:
    name = "simulator"

    def devices(self):
        return [DeviceInfo(self.name, i, x, "software", _RUN) for i, x in enumerate(_ARCHITECTURES)]

    def open(self, info):
        return Device(cuda_spec(*_ARCHITECTURES[info.name]))


def _bytes(window):
    return window.buffer[0][window.offset : window.offset + window.size]


class Device(KernelDevice):
    dialect = RecordingDialect

    def __init__(self, spec):
        self.spec = dataclasses.replace(spec, cores=4, libraries=(), dependent_launch=False)

    def allocate(self, size):
        return Buffer([np.full(size, 0xFF, np.uint8)])

    def free(self, buffer):
        buffer.clear()

    def write(self, window, data):
        _bytes(window)[: len(data)] = data

    def read(self, window, size):
        return _bytes(window)[:size].copy()

    def copy(self, pairs):
        for source, target in pairs:
            self.write(target, _bytes(source))

    def synchronize(self):
        pass

    def close(self):
        pass

    def compile(self, sources, cache):
        return [_KERNELS[source.name] for source in sources]

    def prepare(self, launches):
        return lambda: [_run(launch) for launch in launches]


class Buffer(list):
    __hash__ = object.__hash__

    def __eq__(self, other):
        return self is other


def _run(launch):
    kernel = launch.kernel
    slots = [_bytes(w).view(s.dtype) for w, s in zip(launch.windows, kernel.slots, strict=True)]
    with np.errstate(all="ignore"):
        for section in kernel.sections:
            for number in range(section.body.workgroups):
                Workgroup(kernel, section, slots, launch.scalars, number).run()


def open_engine(name, **options):
    """Open one of the simulated devices, without installing the plugin."""
    backends = devices.backends() | {Backend.name: Backend()}
    with mock.patch.object(devices, "backends", lambda: backends):
        return pt.Engine(f"{Backend.name}:{name}", **{"strict": True, "tune": "off", **options})
