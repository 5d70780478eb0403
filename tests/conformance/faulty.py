"""The example C backend, with a different fault injected into each of its devices."""

import dataclasses

import numpy as np

from polytape.plugin import Local, hookimpl
from polytape_c import CBackend
from polytape_c.compiler import Compiler
from polytape_c.device import CDevice
from polytape_c.dialect import CDialect

POLYTAPE_API = 1
FAULTS = {}


def add_device(cls):
    is_dialect = issubclass(cls, CDialect)
    FAULTS[cls.__name__] = type("Device", (CDevice,), {"dialect": cls}) if is_dialect else cls
    return cls


def add_device_with_ops(name, **ops):
    ops = {key.replace("__", ":"): form for key, form in ops.items()}
    add_device(type(name, (CDialect,), {"OPS": {**CDialect.OPS, **ops}}))


add_device(type("correct", (CDevice,), {}))
add_device_with_ops("wrong_tie", rint__float32="roundf({0})")
add_device_with_ops("unstable_merge", less_equal__uint32="{0} < {1}")
add_device_with_ops(
    "lost_precision", multiply__float32="BITCAST(float, int, BITCAST(int, float, {0}) & ~127) * {1}"
)
add_device_with_ops("narrowed_doubles", exp__float64="expf({0})")
add_device_with_ops(
    "truncated_fp16", to_half="BITCAST(uint16_t, _Float16, (_Float16)({0} * 0.9996f))"
)
add_device_with_ops("dropped_nan", maximum__f="fmax({0}, {1})")
add_device_with_ops("refuses_float32", exp__float32=None)
add_device_with_ops("lacks_a_double_function", exp__float64=None)
add_device_with_ops("crash", sqrt__float32="(abort(), {0})")
add_device(type("leak", (CDevice,), {"free": lambda self, buffer, kept=[]: kept.append(buffer)}))
add_device(type("no_barrier", (CDialect,), {"BARRIER": ";"}))


@add_device
class overrun(CDialect):
    """Computes correct results, but writes one element past the end."""

    def write(self, memory, index, values):
        lines = super().write(memory, index, values)
        if not isinstance(memory, Local):
            lines.append(f"slot{memory}[({index} + 1) * {len(values)}] = 0;")
        return lines


@add_device
class unwritten_tail(CDialect):
    def frame(self, name, body):
        return super().frame(name, ["if (launch_id == 1 && thread_id >= 44) return;", *body])


@add_device
class sloppy_copy(CDevice):
    def copy(self, pairs):
        super().copy(
            [(a._replace(size=a.size + 16), b._replace(size=b.size + 16)) for a, b in pairs]
        )


@add_device
class changed_input(CDevice):
    def prepare(self, launches):
        replay = super().prepare(launches)
        return lambda: (replay(), self.write(launches[0].windows[0], np.zeros(4, np.uint8)))


class Backend(CBackend):
    name = "faulty"

    def devices(self):
        (info,) = super().devices()
        return [dataclasses.replace(info, index=i, name=name) for i, name in enumerate(FAULTS)]

    def open(self, info):
        return FAULTS[info.name](Compiler())

    def dialect(self, spec):
        return FAULTS[spec.name].dialect


@hookimpl
def polytape_backends():
    return [Backend()]
