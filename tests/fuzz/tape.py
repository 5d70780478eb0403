"""Fuzz target for serialized tapes: decode, verify, print and interpret."""

import functools
import math
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

import polytape as pt
from polytape._base.dtypes import NAMES
from polytape._base.registry import registry
from polytape._base.symbolic.sizes import hint
from polytape._cli.tapes import describe
from polytape._runtime.dynamic import is_dynamic
from polytape._tape.dimensions import all_commands, is_guard, is_read
from polytape._tensor.tensor import take_apart
from polytape.nn import functional as F

MODULES = ("polytape._tape", "polytape._base", "polytape._ops")
_TEXTS = [*NAMES, "leaf", "const", "tuple", "list", "dict", *(op.name for op in registry.all())]
WORDS = [struct.pack("<I", len(text)) + text.encode() for text in _TEXTS]
WORDS += [b"i" + struct.pack("<q", n) for n in (-1, 0, 1, 2**31, 2**62)]
WORDS += [struct.pack("<I", len(x)) + x for x in (b"variable", b"//", b"min", b"max", b">=", b"**")]
WORDS += [
    b"z",
    b"r",
    b"g",
    b"N",
    b"T",
    b"t\0\0\0\0",
    b"t\1\0\0\0",
    b"f" + struct.pack("<d", np.nan),
]
_SMALL = 1 << 12


@functools.cache
def _engine():
    return pt.Engine("reference")


@functools.cache
def seeds():
    x, image = np.ones((2, 3), np.float32), np.ones((1, 2, 4, 4), np.float32)
    with pt.Engine("reference") as engine:
        pt.manual_seed(0)
        total, flags = engine.load("total", x), pt.asarray([True, False, True])
        calls = [
            (lambda x: x, x),
            (lambda x: {"a": (x + 1, None), "b": [x.T, "text", 3, 0.5, pt.int8]}, x),
            (lambda x: total.assign(pt.where(flags, total, x)).sum(axis=0).astype(pt.uint8), x),
            (lambda x: pt.concat([x[:, ::2], pt.sort(x)], axis=1) @ np.ones(5, np.float32), x),
            (lambda x: F.softmax(x + pt.random.uniform((2, 3), seed=1))[pt.argmax(x)], x),
            (lambda x: F.max_pool2d(F.conv2d(x, image[..., :2], padding=1), 2), image),
        ]
        found = [pt.jit(function).tape(x).to_bytes(origins=False) for function, x in calls]
        dynamic = {"x": [pt.Dim("rows", 1, 64), pt.Dim("columns", multiple_of=3)]}
        functions = [
            lambda x: (
                pt.concat([x, x[1:]]).reshape(-1, 3) / x.shape[0] ** 0.5,
                x[:, : x.shape[1] // 2],
            ),
            lambda x: x * 2 if x.shape[0] < 9 else x,
            lambda x: x[x > 0].sum(),
            lambda x: pt.scan(lambda a, b: (a + b, pt.cond(b[0] > 0, abs, pt.exp, a)), x[0], x),
            lambda x: pt.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x),
        ]
        found += [pt.jit(f, dynamic=dynamic).tape(x).to_bytes(origins=False) for f in functions]
    stored = Path(__file__).parent.parent / "tape/data"
    return [*found, *((stored / f"version{n}.tape").read_bytes() for n in (1, 2))]


def sealed(data):
    """Fix the size and checksum fields, so that mutated bytes reach the rest of the decoder."""
    if len(data) < 32:
        return bytes(data)
    body = bytes(data[:20]) + struct.pack("<Q", len(data)) + bytes(data[28:-4])
    return body + struct.pack("<I", zlib.crc32(body))


def check(data):
    with suppress(pt.TapeError):
        pt.Tape.from_bytes(data)
    try:
        tape = pt.Tape.from_bytes(sealed(data))
    except pt.TapeError:
        return
    again = pt.Tape.from_bytes(tape.to_bytes())
    assert (again.to_bytes(), str(again)) == (tape.to_bytes(), str(tape))
    assert len(describe(tape)["outputs"]) == len(tape.outputs)
    graph, commands = hint(tape.graph), list(all_commands(hint(tape.graph)))
    graphs = [graph, *(region.graph for command in commands for region in command.regions)]
    sizes = [max(spec.size, *spec.shape, 0) for each in graphs for spec in each.values]
    steps = math.prod(max(command.attrs.get("length", 1), 1) for command in commands)
    if max(*sizes, steps, 0) > _SMALL or not all(map(_ends_harmlessly, commands)):
        return
    inputs = [np.ones(*graph.values[value]) for value in graph.inputs[: len(tape.arguments)]]
    try:
        results, _ = take_apart(_engine().compile(tape)(*inputs))
    except pt.OutOfMemoryError:
        return
    except pt.ShapeError:
        assert is_dynamic(tape.graph)  # Its examples need not pass its guards.
        return
    finally:
        for name in _engine().names():
            _engine().free(name)
    if not any(map(is_read, commands)):
        assert [x.spec for x in results] == [graph.values[value] for value in graph.outputs]


def _ends_harmlessly(command):
    is_of_sizes = is_guard(command) or is_read(command)
    return command.op.name != "while_loop" and (is_of_sizes or not command.op.effects)
