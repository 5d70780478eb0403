"""Fuzz target for serialized tapes: decode, verify, print and interpret."""

import functools
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

import polytape as pt
from polytape._base.dtypes import NAMES
from polytape._base.registry import registry
from polytape._cli.tapes import describe
from polytape._tensor.tensor import take_apart
from polytape.nn import functional as F

MODULES = ("polytape._tape", "polytape._base", "polytape._ops")
_TEXTS = [*NAMES, "leaf", "const", "tuple", "list", "dict", *(op.name for op in registry.all())]
WORDS = [struct.pack("<I", len(text)) + text.encode() for text in _TEXTS]
WORDS += [b"i" + struct.pack("<q", n) for n in (-1, 0, 1, 2**31, 2**62)]
WORDS += [b"N", b"T", b"t\0\0\0\0", b"t\1\0\0\0", b"f" + struct.pack("<d", np.nan)]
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
    return [*found, (Path(__file__).parent.parent / "tape/data/version1.tape").read_bytes()]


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
    graph = tape.graph
    if any(max(spec.size, *spec.shape, 0) > _SMALL for spec in graph.values) or any(
        command.op.effects for command in graph.commands
    ):
        return
    inputs = [np.ones(*graph.values[value]) for value in graph.inputs[: len(tape.arguments)]]
    try:
        results, _ = take_apart(_engine().compile(tape)(*inputs))
    except pt.OutOfMemoryError:
        return
    finally:
        for name in _engine().names():
            _engine().free(name)
    assert [x.spec for x in results] == [graph.values[value] for value in graph.outputs]
