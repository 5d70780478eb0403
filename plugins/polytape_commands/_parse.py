"""Parses bytes into commands."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsBytes

import numpy as np

import polytape as pt
from polytape_commands._opcodes import OPCODES
from polytape_commands._registry import Field, Opcode

Bytes = bytes | bytearray | memoryview | SupportsBytes
SCALARS = {"int": struct.Struct("<i"), "float": struct.Struct("<f"), "bool": struct.Struct("<B")}
MAX_BYTES = 64 << 20  # This limit and the next apply to all buffers of a call together.
MAX_COMMANDS = 250_000
MAX_NAMES = 65_536  # In one list.
_MIN_COMMAND_BYTES = 6  # An opcode and an empty name.
_SHOWN_NAMES = 8


class CommandError(pt.TapeError):
    """A command is invalid. It is raised before any tensor has changed.

    The causes are a truncated buffer, one that exceeds a size limit, an unknown opcode, a missing
    tensor, a wrong shape or dtype, and a scalar out of range. Sizes, rows, Adam's step and betas,
    and the dropout rate have ranges; other floats are used as they are.

    Attributes:
        offset: The byte at which the command begins in its buffer.
        command: The opcode's name, or None if it is unknown.
        buffer: The index of the buffer among those passed to the call.
    """

    offset: int
    command: str | None
    buffer: int


class Command(NamedTuple):
    """A parsed command. `operand_offsets` maps each operand to its byte offset."""

    offset: int
    opcode: Opcode
    operands: Mapping[str, Any]
    operand_offsets: Mapping[str, int]

    def text(self, *, brief: bool = False) -> str:
        operands = (
            f"{name}={_format_operand(value, brief)}" for name, value in self.operands.items()
        )
        return f"{self.opcode.name}({', '.join(operands)})"


def _format_operand(value: Any, brief: bool) -> str:
    if isinstance(value, list) and brief and len(value) > _SHOWN_NAMES:
        return f"{value[:_SHOWN_NAMES]} and {len(value) - _SHOWN_NAMES} more"
    return str(np.float32(value)) if isinstance(value, float) else repr(value)


def error_at(at: Command | int, reason: object, buffer: int | None = None) -> CommandError:
    """Build the error for a command or a byte offset. `buffer` is None if there is only one."""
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
        return np.asarray(data).tobytes()  # `bytes()` would read a 0-d array as a length.
    raise pt.DTypeError(f"commands must be a CommandBuffer or bytes, not {type(data).__name__}")


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.offset = data, 0

    def take(self, count: int) -> bytes:
        if self.offset + count > len(self.data):
            raise ValueError(f"is truncated: the buffer ends at byte {len(self.data)}")
        self.offset += count
        return self.data[self.offset - count : self.offset]

    def scalar(self, wire: str) -> Any:
        (value,) = SCALARS[wire].unpack(self.take(SCALARS[wire].size))
        if wire == "bool" and value > 1:
            raise ValueError(f"is a bool, but its byte is {value}")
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
        count = self.scalar("int")
        if not 0 <= count <= MAX_NAMES:
            raise ValueError(f"has a count of {count}, but a list has 0 to {MAX_NAMES:,} names")
        return [self.name() for _ in range(count)]


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise error_at(MAX_BYTES, f"commands can have at most {MAX_BYTES:,} bytes, not {size:,}")


def parse(buffers: Sequence[bytes]) -> Iterator[tuple[int | None, Command]]:
    """Iterate over (buffer index, command). The index is None if there is only one buffer.

    The limit on commands is checked before the first is yielded, so a caller never stores too many.
    """
    size = sum(map(len, buffers))
    check_size(size)
    if size > MAX_COMMANDS * _MIN_COMMAND_BYTES:
        for buffer, command in itertools.islice(_parse_buffers(buffers), MAX_COMMANDS, None):
            raise error_at(command, f"one call takes at most {MAX_COMMANDS:,} commands", buffer)
    return _parse_buffers(buffers)


def _parse_buffers(buffers: Sequence[bytes]) -> Iterator[tuple[int | None, Command]]:
    for number, data in enumerate(buffers):
        buffer = number if len(buffers) > 1 else None
        yield from ((buffer, command) for command in _parse_buffer(data, buffer))


def _parse_buffer(data: bytes, buffer: int | None) -> Iterator[Command]:
    reader = _Reader(data)
    while reader.offset < len(data):
        start = reader.offset
        try:
            code = reader.scalar("int")
        except ValueError as error:
            raise error_at(start, f"the opcode {error}", buffer) from None
        if code not in OPCODES:
            raise error_at(start, f"the opcode {code} is unknown", buffer)
        operands, operand_offsets = dict[str, Any](), dict[str, int]()
        command = Command(start, OPCODES[code], operands, operand_offsets)
        for name, field in command.opcode.fields.items():
            operand_offsets[name] = reader.offset
            try:
                operands[name] = reader.operand(field)
            except ValueError as error:
                raise error_at(command, f"the operand {name} {error}", buffer) from None
        yield command
