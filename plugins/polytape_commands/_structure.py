"""Splits commands into their structure, which selects a program, and their run-time scalars."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polytape_commands._parse import SCALARS, Command, CommandError, error_at, parse


class Placed(NamedTuple):
    """A command, its buffer's start, and where its run-time scalars are among all."""

    command: Command
    start: int
    scalars: dict[str, int]


class Structure:
    """Of buffers that run one after another. It matches any with the same bytes but for scalars.

    The scalars are read as numbers that float32 holds, so an int32 is its low and its high half.
    """

    def __init__(self, buffers: Sequence[bytes]) -> None:
        self.commands: list[Placed] = []
        fixed, live, end, count = ["<"], ["<"], 0, 0
        starts = list(itertools.accumulate(map(len, buffers), initial=0))
        for buffer, command in parse(buffers):
            start = starts[buffer or 0]
            self.commands.append(Placed(command, start, {}))
            for name, field in command.opcode.fields.items():
                if field.live and not _is_baked(command.operands[name], field.baked):
                    offset = start + command.places[name]
                    fixed.append(f"{offset - end}s4x")
                    live.append(f"{offset - end}x{'Hh' if field.wire == 'int' else 'f'}")
                    self.commands[-1].scalars[name] = count
                    end, count = offset + 4, count + 1 + (field.wire == "int")
        rest = starts[-1] - end
        self._fixed = struct.Struct("".join(fixed) + f"{rest}s")
        self._read = struct.Struct("".join(live)).unpack_from
        self._pack = struct.Struct(f"={count}f").pack
        self._expected = self._fixed.unpack(b"".join(buffers))
        self.key = self._fixed.format, self._expected

    def scalars(self, data: bytes) -> np.ndarray:
        return np.frombuffer(self._pack(*self._read(data)), np.float32)

    def matches(self, data: bytes) -> bool:
        return self._fixed.unpack(data) == self._expected


def error_in(buffers: Sequence[bytes], number: int, reason: object) -> CommandError:
    """The command is read again, since a structure shows the scalars of its first buffers."""
    buffer, command = next(itertools.islice(parse(buffers), number, None))
    return error_at(command, reason, buffer)


def _is_baked(value: float, baked: tuple[float, ...]) -> bool:
    """By its bits, since -0.0 == 0.0."""
    return any(SCALARS["float"].pack(value) == SCALARS["float"].pack(each) for each in baked)
