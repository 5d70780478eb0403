"""The example C backend, with one fault planted in each of its devices."""

import dataclasses

import numpy as np

from polytape.plugin import Local, hookimpl
from polytape_c import CBackend
from polytape_c.compiler import Compiler
from polytape_c.device import CDevice
from polytape_c.dialect import CDialect

POLYTAPE_API = 1
FAULTS = {}


def planted(cls):
    is_dialect = issubclass(cls, CDialect)
    FAULTS[cls.__name__] = type("Device", (CDevice,), {"dialect": cls}) if is_dialect else cls
    return cls


def respelt(name, **ops):
    ops = {key.replace("__", ":"): form for key, form in ops.items()}
    planted(type(name, (CDialect,), {"OPS": {**CDialect.OPS, **ops}}))


planted(type("sound", (CDevice,), {}))
respelt("wrong_tie", rint__float32="roundf({0})")
respelt("unstable_merge", less_equal__uint32="{0} < {1}")
respelt(
    "lost_precision", multiply__float32="BITCAST(float, int, BITCAST(int, float, {0}) & ~127) * {1}"
)
respelt("narrowed_doubles", exp__float64="expf({0})")
respelt("truncated_halves", to_half="BITCAST(uint16_t, _Float16, (_Float16)({0} * 0.9996f))")
respelt("dropped_nan", maximum__f="fmax({0}, {1})")
respelt("refuses_float32", exp__float32=None)
respelt("lacks_a_double_function", exp__float64=None)
respelt("crash", sqrt__float32="(abort(), {0})")
planted(type("leak", (CDevice,), {"free": lambda self, buffer, kept=[]: kept.append(buffer)}))
planted(type("no_barrier", (CDialect,), {"BARRIER": ";"}))


@planted
class overrun(CDialect):
    """The results are all right, and one more element is written."""

    def write(self, memory, index, values):
        lines = super().write(memory, index, values)
        if not isinstance(memory, Local):
            lines.append(f"slot{memory}[({index} + 1) * {len(values)}] = 0;")
        return lines


@planted
class unwritten_tail(CDialect):
    def frame(self, name, body):
        return super().frame(name, ["if (launch_id == 1 && thread_id >= 44) return;", *body])


@planted
class sloppy_copy(CDevice):
    def copy(self, pairs):
        super().copy(
            [(a._replace(size=a.size + 16), b._replace(size=b.size + 16)) for a, b in pairs]
        )


@planted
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


@hookimpl
def polytape_backends():
    return [Backend()]
