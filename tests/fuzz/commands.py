"""Fuzz target for command buffers: decode, re-encode, lower, and run on the reference."""

import functools
import math

import numpy as np

import polytape as pt
from polytape_commands import CommandBuffer, CommandError, decode, lower, run
from polytape_commands._opcodes import OPCODES
from polytape_commands._parse import parse
from tests.commands.cases import CASES

MODULES = ["polytape_commands"]
ODD = [(), (0,), (1,), (1, 1), (0, 3), (3, 0), (2, 0, 3), (1, 3, 1), (1, 2, 3, 5)]
SHAPES = sorted({*ODD, *(np.shape(x) for case in CASES for x in case.tensors.values())})
# Names have one character, so that mutating a byte usually selects another valid tensor.
LETTERS = [chr(code) for code in range(1, 128)]
NAMES = dict(zip(SHAPES, LETTERS, strict=False))
assert len(NAMES) == len(SHAPES)
TENSORS = {
    name: (np.arange(math.prod(shape), dtype=np.float32) % 5 - 1).reshape(shape)
    for shape, name in NAMES.items()
}
WORDS = [code.to_bytes(4, "little") for code in OPCODES] + [b"\0\0\xc0\x7f", b"\0\0\x80\x3f"]


@functools.cache
def seeds():
    def renamed(x, tensors):
        if isinstance(x, list):
            return [renamed(name, tensors) for name in x]
        return NAMES[np.shape(tensors[x])] if isinstance(x, str) else x

    def seed(case):
        return written(
            (command.opcode, [renamed(x, case.tensors) for x in command.operands.values()])
            for command in case.commands
        )

    return [seed(case) for case in CASES]


def written(commands):
    buffer = CommandBuffer()
    for method, operands in commands:
        getattr(buffer, method)(*operands)
    return bytes(buffer)


def check(data):
    try:
        lines = decode(data).split("\n") if data else []
    except CommandError as error:
        assert 0 <= error.offset < len(data)
        decode(data[: error.offset])
        return
    commands = [command for _, command in parse([data])]
    assert len(lines) == len(commands)
    operands = [x for command in commands for x in command.operands.values()]
    names = {x for found in operands for x in (found if type(found) is list else [found])}
    # The round trip is skipped for empty names, which the methods reject, and for NaN payloads.
    if "" not in names and all(x == x for x in names):
        assert written((x.opcode.name.lower(), x.operands.values()) for x in commands) == data
    tensors = {name: TENSORS[name] for name in names & TENSORS.keys()}
    with pt.Engine("reference") as engine:
        _load(engine, tensors)
        try:
            run(engine, data)
        except CommandError as error:
            assert error.offset in [command.offset for command in commands]
            np.testing.assert_equal(_snapshot(engine), tensors)
            return
        found = _snapshot(engine)
        assert all(found[name].shape == x.shape for name, x in tensors.items())
        _load(engine, tensors)
        engine.run(lower(engine, data).to_bytes())
        np.testing.assert_equal(_snapshot(engine), found)


def _load(engine, tensors):
    for name, array in tensors.items():
        engine.load(name, array)


def _snapshot(engine):
    return {name: engine.retrieve(name) for name in engine.names()}
