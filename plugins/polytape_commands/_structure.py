"""Splits commands into a static structure, which keys the program cache, and run-time scalars."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polytape_commands._parse import SCALARS, Command, CommandError, error_at, parse


class LocatedCommand(NamedTuple):
    """A command, the offset of its buffer, and its scalars' indices in the scalar vector."""

    command: Command
    start: int
    scalars: dict[str, int]


class Structure:
    """The bytes of a sequence of buffers, apart from their run-time scalars.

    The scalars reach the device as one float32 vector. float32 cannot hold every int32, so an int32
    takes two elements: its low and its high 16 bits.
    """

    def __init__(self, buffers: Sequence[bytes]) -> None:
        self.commands: list[LocatedCommand] = []
        fixed, runtime, end, count = ["<"], ["<"], 0, 0
        starts = list(itertools.accumulate(map(len, buffers), initial=0))
        for buffer, command in parse(buffers):
            start = starts[buffer or 0]
            self.commands.append(LocatedCommand(command, start, {}))
            for name, field in command.opcode.fields.items():
                if field.runtime and not _is_specialized(command.operands[name], field.specialized):
                    offset = start + command.operand_offsets[name]
                    fixed.append(f"{offset - end}s4x")
                    runtime.append(f"{offset - end}x{'Hh' if field.wire == 'int' else 'f'}")
                    self.commands[-1].scalars[name] = count
                    end = offset + 4
                    count += 2 if field.wire == "int" else 1
        rest = starts[-1] - end
        self._fixed = struct.Struct("".join(fixed) + f"{rest}s")
        self._read = struct.Struct("".join(runtime)).unpack_from
        self._pack = struct.Struct(f"={count}f").pack
        self._expected = self._fixed.unpack(b"".join(buffers))
        self.key = self._fixed.format, self._expected

    def scalars(self, data: bytes) -> np.ndarray:
        return np.frombuffer(self._pack(*self._read(data)), np.float32)

    def matches(self, data: bytes) -> bool:
        return self._fixed.unpack(data) == self._expected


def error_in(buffers: Sequence[bytes], number: int, reason: object) -> CommandError:
    """Build the error for a command, parsing it again because a cached one has stale scalars."""
    buffer, command = next(itertools.islice(parse(buffers), number, None))
    return error_at(command, reason, buffer)


def _is_specialized(value: float, specialized: tuple[float, ...]) -> bool:
    """Compare bit patterns, because -0.0 == 0.0."""
    return any(SCALARS["float"].pack(value) == SCALARS["float"].pack(each) for each in specialized)
