"""Disassembles commands to text, and to JSON for `polytape inspect`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from polytape_commands._opcodes import OPCODES
from polytape_commands._parse import Bytes, Command, as_bytes, check_size, parse


def decode(data: Bytes) -> str:
    """Return a listing with one line for each command: its byte offset, opcode and operands.

    `polytape inspect FILE` prints the same listing for a file that begins with an opcode.

    Example:
        >>> from polytape_commands import CommandBuffer, decode
        >>> print(decode(CommandBuffer().add("a", "b", "c").relu("c", "c")))
         0  ADD(a='a', b='b', c='c')
        13  RELU(x='c', y='c')
    """
    data = as_bytes(data)
    width = len(str(len(data)))
    return "\n".join(f"{x.offset:>{width}}  {x.text()}" for _, x in parse([data]))


def _to_json(command: Command) -> dict[str, Any]:
    operands = {
        name: str(x) if isinstance(x, float) and not math.isfinite(x) else x
        for name, x in command.operands.items()
    }
    opcode = command.opcode
    return {
        "offset": command.offset,
        "opcode": opcode.code,
        "name": opcode.name,
        "operands": operands,
    }


def inspect_file(path: Path) -> tuple[str, dict[str, Any]] | None:
    """List a file that begins with a known opcode. The format has no magic number to test."""
    with path.open("rb") as file:
        data = file.read(4)
        if len(data) < 4 or int.from_bytes(data, "little") not in OPCODES:
            return None
        check_size(path.stat().st_size)
        data += file.read()
    return decode(data), {"bytes": len(data), "commands": [_to_json(x) for _, x in parse([data])]}
