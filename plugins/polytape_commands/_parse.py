"""Reading bytes as commands."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsBytes

import numpy as np

import polytape as pt
from polytape_commands._opcodes import OPCODES
from polytape_commands._table import Field, Opcode

Bytes = bytes | bytearray | memoryview | SupportsBytes
SCALARS = {"int": struct.Struct("<i"), "float": struct.Struct("<f"), "bool": struct.Struct("<B")}
MOST_BYTES = 64 << 20  # These two are of all the buffers of one call.
MOST_COMMANDS = 250_000
MOST_NAMES = 65_536  # In one list.
_SHORTEST = 6  # The bytes of an opcode and an empty name.
_SHOWN = 8


class CommandError(pt.TapeError):
    """A command cannot be run. It begins at the byte `offset` of its buffer.

    `command` is its opcode's name, if that is known, and `buffer` counts those given, from 0.
    """

    offset: int
    command: str | None
    buffer: int


class Command(NamedTuple):
    """`places` holds the offset of each operand."""

    offset: int
    opcode: Opcode
    operands: Mapping[str, Any]
    places: Mapping[str, int]

    def text(self, *, brief: bool = False) -> str:
        operands = (f"{name}={_shown(value, brief)}" for name, value in self.operands.items())
        return f"{self.opcode.name}({', '.join(operands)})"


def _shown(value: Any, brief: bool) -> str:
    if isinstance(value, list) and brief and len(value) > _SHOWN:
        return f"{value[:_SHOWN]} and {len(value) - _SHOWN} more"
    return str(np.float32(value)) if isinstance(value, float) else repr(value)


def error_at(at: Command | int, reason: object, buffer: int | None = None) -> CommandError:
    """`buffer` is given if there are several."""
    offset, name = (at, None) if isinstance(at, int) else (at.offset, at.opcode.name)
    place = f"byte {offset}" if buffer is None else f"buffer {buffer}, byte {offset}"
    shown = "" if isinstance(at, int) else f"{at.text(brief=True)}: "
    error = CommandError(f"{place}: {shown}{reason}")
    error.offset, error.command, error.buffer = offset, name, buffer or 0
    return error


def as_bytes(data: Bytes) -> bytes:
    if hasattr(data, "__bytes__"):
        return data.__bytes__()
    if isinstance(data, bytearray | memoryview):
        return bytes(data)
    if getattr(data, "dtype", None) == np.uint8:
        return np.asarray(data).tobytes()  # `bytes` would take one with no axes for a length.
    raise pt.DTypeError(f"commands are a CommandBuffer or bytes, not {type(data).__name__}")


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.offset = data, 0

    def take(self, count: int) -> bytes:
        if self.offset + count > len(self.data):
            raise ValueError(f"is cut off: the buffer ends at byte {len(self.data)}")
        self.offset += count
        return self.data[self.offset - count : self.offset]

    def scalar(self, wire: str) -> Any:
        (value,) = SCALARS[wire].unpack(self.take(SCALARS[wire].size))
        if wire == "bool" and value > 1:
            raise ValueError(f"is a bool, and its byte is {value}")
        return bool(value) if wire == "bool" else value

    def name(self) -> str:
        try:
            return self.take(int.from_bytes(self.take(2), "little")).decode()
        except UnicodeDecodeError:
            raise ValueError("is not UTF-8") from None

    def operand(self, field: Field) -> Any:
        if field.wire == "name":
            return self.name() or (None if field.optional else "")
        if field.wire != "names":
            return self.scalar(field.wire)
        if not 0 <= (count := self.scalar("int")) <= MOST_NAMES:
            raise ValueError(f"has a count of {count}, and a list has 0 to {MOST_NAMES:,} names")
        return [self.name() for _ in range(count)]


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise error_at(MOST_BYTES, f"commands have at most {MOST_BYTES:,} bytes, not {size:,}")


def parse(buffers: Sequence[bytes]) -> Iterator[tuple[int | None, Command]]:
    """Each command, after the number of its buffer if there are several.

    Too many are refused before the first is given, and so before a caller has kept any.
    """
    check_size(size := sum(map(len, buffers)))
    if size > MOST_COMMANDS * _SHORTEST:
        for buffer, command in itertools.islice(_all_of(buffers), MOST_COMMANDS, None):
            raise error_at(command, f"one call takes at most {MOST_COMMANDS:,} commands", buffer)
    return _all_of(buffers)


def _all_of(buffers: Sequence[bytes]) -> Iterator[tuple[int | None, Command]]:
    for number, data in enumerate(buffers):
        buffer = number if len(buffers) > 1 else None
        yield from ((buffer, command) for command in _commands(data, buffer))


def _commands(data: bytes, buffer: int | None) -> Iterator[Command]:
    reader = _Reader(data)
    while (start := reader.offset) < len(data):
        try:
            code = reader.scalar("int")
        except ValueError as error:
            raise error_at(start, f"the opcode {error}", buffer) from None
        if code not in OPCODES:
            raise error_at(start, f"the opcode {code} is unknown", buffer)
        operands, places = dict[str, Any](), dict[str, int]()
        command = Command(start, OPCODES[code], operands, places)
        for name, field in command.opcode.fields.items():
            places[name] = reader.offset
            try:
                operands[name] = reader.operand(field)
            except ValueError as error:
                raise error_at(command, f"the operand {name} {error}", buffer) from None
        yield command
